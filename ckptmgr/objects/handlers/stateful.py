"""Objects with `state_dict` and `load_state_dict`: gradient scalers, and the script's own."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from ckptmgr.index.paths import KeyPath
from ckptmgr.index.shards import is_sharded
from ckptmgr.objects.averages import looks_like_average
from ckptmgr.objects.handler import Handler, Registration, Watched
from ckptmgr.objects.homes import homes_of
from ckptmgr.objects.loads import Action, Load, LoadContext, Mismatch, do_nothing
from ckptmgr.objects.metadata import Saved
from ckptmgr.objects.own_loads import OwnLoad, first_homes
from ckptmgr.objects.settings.averages import AverageSettings
from ckptmgr.objects.settings.base import Settings
from ckptmgr.objects.settings.optimizers import OptimizerSettings
from ckptmgr.objects.targets import Targets
from ckptmgr.serialization.lazy import LazyTensor
from ckptmgr.serialization.plain import tensors_in
from ckptmgr.serialization.walk import find


class StatefulHandler(Handler):
    """An object whose saved state can be checked only by calling its `load_state_dict`."""

    always_binds = True

    @classmethod
    def takes(cls, registration: Registration) -> bool:
        return registration.has_state_dict

    def settings(self) -> Settings | None:
        if self.keyword == "model_ema" or looks_like_average(self.bare):
            return AverageSettings(self.bare)
        wrapped = self.stepped_optimizers()
        return OptimizerSettings(wrapped[0]) if wrapped else None

    def watched(self) -> dict[KeyPath, Watched]:
        return {(): Watched(self.bare)}

    def capture(self) -> Any:
        return self.bare.state_dict()

    def bind(self, saved: Saved, targets: Targets) -> object:
        if not find(saved.value, LazyTensor):
            return saved.value
        live = self.live_state()
        return targets.new_memory(saved, live, first_homes(homes_of(saved), live))

    def prepare(self, saved: Saved, context: LoadContext) -> Load:
        if saved.metadata.get("sharded"):
            self._require_live_shards()
        owned = context.claims.placed.values
        return self.trial(partial(self._own_load().run, saved, homes_of(saved), owned))

    def make_undo(self) -> Action:
        return self._own_load().make_undo()

    def _own_load(self) -> OwnLoad:
        return OwnLoad(self.bare, self.live_state)

    def _require_live_shards(self) -> None:
        """Raise if the state was saved as DTensors, and no live one shows how to shard it."""
        if not self.peers.inventory().is_sharded:
            return
        if not any(is_sharded(tensor) for _, tensor in tensors_in(self.capture())):
            raise Mismatch(
                "it held DTensors, and has none yet that show how to shard them. If it wraps an "
                "optimizer, register that optimizer itself"
            )


class ScalerHandler(StatefulHandler):
    """A gradient scaler. A disabled one saves `{}`, on which an enabled one would raise."""

    def __init__(self, registration: Registration) -> None:
        super().__init__(registration)
        with suppress(Exception):  # the save reports it
            self.is_optional = not self.capture()

    @classmethod
    def takes(cls, registration: Registration) -> bool:
        if not registration.has_state_dict:
            return False
        return registration.keyword == "scaler" or isinstance(
            registration.bare, torch.amp.GradScaler
        )

    def watched(self) -> dict[KeyPath, Watched]:
        return {}  # torch's keeps its state in other forms than its state dict has

    def prepare(self, saved: Saved, context: LoadContext) -> Load:
        if isinstance(saved.value, Mapping) and not saved.value:
            return Load(do_nothing)
        return super().prepare(saved, context)
