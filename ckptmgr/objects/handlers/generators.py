"""Random streams: generators that a script registers, and this process's global ones."""

import copy
from functools import partial

import torch

from ckptmgr.objects import random_streams
from ckptmgr.objects.handler import Handler, Registration
from ckptmgr.objects.loads import Load, LoadContext, Mismatch, Turn
from ckptmgr.objects.metadata import Saved
from ckptmgr.objects.random_streams import Generator, generator_state, set_generator_state
from ckptmgr.objects.saved_values import revived


class GeneratorHandler(Handler):
    """A torch, Python or numpy generator."""

    @classmethod
    def takes(cls, registration: Registration) -> bool:
        is_state = registration.keyword in ("state", "rank_state") or registration.is_inside
        return is_state and isinstance(registration.bare, Generator)

    def capture(self) -> object:
        return generator_state(self.bare)

    def prepare(self, saved: Saved, context: LoadContext) -> Load:
        state = revived(saved)
        if isinstance(self.bare, torch.Generator):
            twin = torch.Generator(self.bare.device)
        else:
            twin = copy.deepcopy(self.bare)
        try:
            set_generator_state(twin, state)
        except Exception as error:
            raise Mismatch(f"it is the state of another kind of generator ({error})") from error
        return Load(partial(set_generator_state, self.bare, state))


class GlobalStreamsHandler(Handler):
    """The global streams of Python, numpy, torch's CPU and this process's accelerators."""

    turn = Turn.RANDOM_STREAMS

    def capture(self) -> object:
        return random_streams.get_streams(self.peers.inventory().device)

    def prepare(self, saved: Saved, context: LoadContext) -> Load:
        inventory = self.peers.inventory()
        device = inventory.device
        if "branch" in saved.metadata:  # a new rank, which must not repeat the saved one's draws
            label = saved.metadata["branch"]
            return Load(partial(random_streams.branch_streams, saved.value, label, device))
        if inventory.holding_device is None:
            return Load(partial(random_streams.set_streams_before_the_move, revived(saved), device))
        return Load(partial(random_streams.set_streams, revived(saved), device))
