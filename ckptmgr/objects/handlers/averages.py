"""Moving averages that wrap a copy of the model, or keep a list of its parameters."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from ckptmgr import devices
from ckptmgr.index.paths import KeyPath
from ckptmgr.objects.averages import SHADOWS, average_in, has_shadows, shadow_names
from ckptmgr.objects.handler import Registration, Watched
from ckptmgr.objects.handlers.modules import ModuleHandler
from ckptmgr.objects.handlers.stateful import StatefulHandler
from ckptmgr.objects.homes import homes_of, host_paths
from ckptmgr.objects.internals import MODULE_INTERNALS, own_buffers
from ckptmgr.objects.loads import Action, Load, LoadContext, Mismatch
from ckptmgr.objects.metadata import ObjectMetadata, Saved
from ckptmgr.objects.own_loads import OwnLoad
from ckptmgr.objects.saved_values import own_copy
from ckptmgr.objects.settings.averages import AverageSettings

_COUNTER_TYPES = (int, float, np.number, torch.Tensor)


class AverageHandler(ModuleHandler):
    """An `AveragedModel` or timm-style wrapper: its copy of the model, and its own numbers."""

    def __init__(self, registration: Registration) -> None:
        super().__init__(registration)
        self.is_average = True
        attribute = _attribute_with_copy(registration)
        assert attribute is not None
        self._attribute = attribute

    @classmethod
    def takes(cls, registration: Registration) -> bool:
        return _attribute_with_copy(registration) is not None

    @property
    def module(self) -> nn.Module:
        module: nn.Module = getattr(self.bare, self._attribute)  # a warm-up may replace it
        return module

    def watched(self) -> dict[KeyPath, Watched]:
        return {**super().watched(), ("wrapper",): Watched(self.bare, set(self._counters()))}

    def describe(self) -> ObjectMetadata:
        counters = self._counters()
        metadata: ObjectMetadata = {**super().describe(), "counters": counters}
        if devices.holding(self.module.parameters()) is not None:
            metadata["counters_on_host"] = host_paths(counters)
        return metadata

    def settings(self) -> AverageSettings:
        return AverageSettings(self.bare)

    def prepare(self, saved: Saved, context: LoadContext) -> Load:
        load = super().prepare(saved, context)
        found = saved.metadata.get("counters", {})
        known = {name: value for name, value in found.items() if hasattr(self.bare, name)}
        on_host = saved.metadata.get("counters_on_host", [])
        home_of = homes_of(Saved(known, {**saved.metadata, "on_host": on_host}))
        counters = own_copy(known, self._counters(), home_of=home_of)

        def apply() -> None:
            load.apply()
            self._set_counters(counters)

        return replace(load, apply=apply)

    def make_undo(self, spared: Collection[int] = ()) -> Action:
        undo_weights = super().make_undo(spared)
        counters = own_copy(self._counters())

        def undo() -> None:
            undo_weights()
            self._set_counters(counters)

        return undo

    def _counters(self) -> dict[str, object]:
        attributes = dict(vars(self.bare))
        if isinstance(self.bare, nn.Module):
            attributes.update(own_buffers(self.bare))
        return {
            name: value
            for name, value in attributes.items()
            if isinstance(value, _COUNTER_TYPES) and name not in MODULE_INTERNALS
        }

    def _set_counters(self, counters: Mapping[str, object]) -> None:
        live = self._counters()
        for name, value in counters.items():
            current = live.get(name)
            if isinstance(value, torch.Tensor) and isinstance(current, torch.Tensor):
                current.detach().copy_(value)
            else:
                setattr(self.bare, name, value)


class ShadowsHandler(StatefulHandler):
    """An average that is a list. Its own load may take a list of any length and shapes."""

    def __init__(self, registration: Registration) -> None:
        super().__init__(registration)
        self._names: list[list[str]] | None = None

    @classmethod
    def takes(cls, registration: Registration) -> bool:
        return registration.has_state_dict and has_shadows(registration.bare)

    def watched(self) -> dict[KeyPath, Watched]:
        return {(): Watched(self.bare, [SHADOWS])}

    def note_built(self) -> None:
        self._names = shadow_names(self.bare, self.peers.model())

    def describe(self) -> ObjectMetadata:
        return {"shadows": self._names}

    def _own_load(self) -> OwnLoad:
        return OwnLoad(self.bare, self.live_state, lends=True)

    def prepare(self, saved: Saved, context: LoadContext) -> Load:
        found = saved.value.get(SHADOWS) if isinstance(saved.value, Mapping) else None
        if not isinstance(found, list | tuple):
            raise Mismatch(f"the file has no list of {SHADOWS}")
        live = getattr(self.bare, SHADOWS)
        if len(found) != len(live):
            raise Mismatch(f"it averages {len(found)} parameters in the file and {len(live)} here")
        for index, (one, other) in enumerate(zip(found, live, strict=True)):
            if one.shape != other.shape:
                raise Mismatch(
                    f"{SHADOWS}[{index}] is {tuple(one.shape)} in the file and "
                    f"{tuple(other.shape)} here"
                )
        return super().prepare(saved, context)


def _attribute_with_copy(registration: Registration) -> str | None:
    """Return where an average holds its copy of the model. None for any other object."""
    wrapper = registration.bare
    if isinstance(wrapper, AveragedModel):
        return "module"
    if registration.is_data:
        return None
    is_unmistakable = not registration.has_state_dict and hasattr(wrapper, "decay")
    if registration.keyword == "model_ema" or is_unmistakable:
        return average_in(wrapper, registration.peers.model())
    return None
