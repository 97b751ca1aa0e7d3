"""Calls an object's own `load_state_dict` without a second copy of its state on a device.

An optimizer's state is filled in place, and the load gets those very tensors. Nothing shows that it
is safe to fill any other object's. So its load first gets host tensors, as after a `torch.load`
with `map_location="cpu"`, and most loads copy or move those. One that just keeps them has thereby
freed the old ones, and runs again with tensors on the device.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from ckptmgr import devices
from ckptmgr.index.entries import SMALL_BYTES
from ckptmgr.index.shards import Shard, ShardedTensor, is_plain_dense
from ckptmgr.objects.homes import HomeOf
from ckptmgr.objects.inner_optimizers import groups_kept
from ckptmgr.objects.loads import Action, do_nothing
from ckptmgr.objects.metadata import Saved
from ckptmgr.objects.optimizer_loads import lent, refilled
from ckptmgr.objects.saved_values import as_plain_as_it_goes, own_copy, with_new_containers
from ckptmgr.serialization.lazy import LazyTensor
from ckptmgr.serialization.plain import map_tensors, revive
from ckptmgr.serialization.walk import find


class _FirstTry(NamedTuple):
    """A saved value with its tensors at their homes, except those that would be a second copy."""

    value: object
    state: object
    """The same in its original types."""
    moves: dict[int, torch.device]
    """The homes of the others, by id."""


@dataclass(frozen=True)
class OwnLoad:
    """Loads plain data into one object, as often as it is asked to."""

    owner: Any
    live_state: Callable[[], object]
    lends: bool = False
    """Whether the load is known to deep-copy its state dict only in order to own the tensors."""

    def run(self, saved: Saved, home_of: HomeOf, owned: Collection[int] = ()) -> None:
        """Load a value. The tensors whose ids are in `owned` need no copy."""
        first = self._place(saved, home_of, owned)
        if not first.moves:
            self._load(first.state)
            return
        with suppress(Exception):  # it may not work on the host, and any other error comes again
            self._load(with_new_containers(first.state))
            if not self._keeps_on_host(first):
                return
        live = self.live_state()
        placed = {id(tensor) for tensor in find(first.value, torch.Tensor)}
        value = own_copy(first.value, live, placed, lambda tensor, _: first.moves.get(id(tensor)))
        self._load(revive(value, saved.metadata.get("types", []), live))

    def make_undo(self) -> Action:
        """Copy the object's state to the host, and return the action that puts it back."""
        live = self.live_state()
        if live is None:  # an object that has no state yet has none to lose
            return do_nothing
        state, notes = as_plain_as_it_goes(live)
        copies: dict[int, torch.Tensor] = {}
        homes: dict[int, torch.device] = {}

        def host_copy(tensor: torch.Tensor, _: object) -> torch.Tensor:
            if id(tensor) not in copies:
                copies[id(tensor)] = _host_copy(tensor)
                homes[id(copies[id(tensor)])] = tensor.device
            return copies[id(tensor)]

        saved = Saved(map_tensors(state, None, host_copy), {"types": notes})
        return partial(self.run, saved, lambda tensor, _: homes.get(id(tensor)), homes.keys())

    def _place(self, saved: Saved, home_of: HomeOf, owned: Collection[int]) -> _FirstTry:
        live = self.live_state()
        filled = refilled(saved.value, live, self.owner)
        value = own_copy(filled, live, owned, first_homes(home_of, live))
        moves = {}

        def note_move(tensor: torch.Tensor, like: object) -> None:
            if isinstance(like, torch.Tensor) and _would_double(tensor, like):
                moves[id(tensor)] = like.device

        if _is_heavy(live):
            map_tensors(value, live, note_move)
        return _FirstTry(value, revive(value, saved.metadata.get("types", []), live), moves)

    def _load(self, state: object) -> None:
        with groups_kept(self.owner):
            self.owner.load_state_dict(lent(state) if self.lends else state)

    def _keeps_on_host(self, first: _FirstTry) -> bool:
        kept = []

        def look(tensor: torch.Tensor, now: object) -> None:
            if id(tensor) in first.moves and not devices.is_on_a_device(now):
                kept.append(tensor)

        map_tensors(first.value, self.live_state(), look)
        return bool(kept)


def first_homes(home_of: HomeOf, live: object) -> HomeOf:
    """Return where tensors go for the first try of `OwnLoad.run`."""

    def sparing(tensor: torch.Tensor | LazyTensor, like: object) -> torch.device | None:
        return None if _would_double(tensor, like) else home_of(tensor, like)

    return sparing if _is_heavy(live) else home_of


def _host_copy(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, ShardedTensor):
        shards = [Shard(box, _host_copy(values)) for box, values in tensor.shards]
        return ShardedTensor.of(tensor.shape, tensor.dtype, shards)
    return tensor.detach().to("cpu", copy=True).requires_grad_(tensor.requires_grad)


def _is_heavy(live: object) -> bool:
    """Tell whether a second copy of a state's device tensors would matter."""
    if not devices.exist():
        return False
    tensors = [each for each in find(live, torch.Tensor) if is_plain_dense(each)]
    return sum(tensor.nbytes for tensor in tensors if devices.is_on_a_device(tensor)) >= SMALL_BYTES


def _would_double(saved: torch.Tensor | LazyTensor, live: object) -> bool:
    if not (is_plain_dense(live) and live.ndim > 0):
        return False
    return devices.is_on_a_device(live) and not devices.is_on_a_device(saved)
