"""The decay of a moving average, and the other numbers that its constructor takes."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import nn

from ckptmgr.objects.internals import own_buffers
from ckptmgr.objects.loads import Action
from ckptmgr.objects.metadata import Saved
from ckptmgr.objects.settings.base import Changes, Setting, Settings, Values
from ckptmgr.objects.settings.functions import Functions, Place
from ckptmgr.objects.settings.values import argument_names, copied, put_into

_FUNCTIONS = ("avg_fn", "multi_avg_fn", "decay")
_COUNTS = {"step", "steps", "updates", "num_updates", "n_averaged", "iteration", "training"}


class AverageSettings(Settings):
    """They are its attributes, whether its state has them or, as in ema-pytorch, not."""

    def __init__(self, average: object) -> None:
        self._average = average
        attributes = getattr(average, "__dict__", {})
        places = [Place(name, attributes, name) for name in _FUNCTIONS if name in attributes]
        self._functions = Functions(average, places)
        arguments = argument_names(type(average))
        built = {
            name: Setting(copied(value))
            for name, value in self._numbers().items()
            if name not in _COUNTS and (name.lstrip("_") in arguments or name.endswith("decay"))
        }
        super().__init__(built | self._functions.settings)

    def latest_in(self, saved: Saved) -> Values:
        state = saved.value if isinstance(saved.value, Mapping) else {}
        found = {**state, **saved.metadata.get("counters", {})}
        live = self._numbers()
        latest = {}
        for name in found.keys() & live.keys():
            is_yet_to_be_filled = torch.is_tensor(live[name]) and found[name] is live[name]
            if _is_number(found[name]) and not is_yet_to_be_filled:
                latest[name] = found[name]
        return latest

    def is_loaded(self, key: str, saved: Saved) -> bool:
        is_in_state = isinstance(saved.value, Mapping) and key in saved.value
        return is_in_state or super().is_loaded(key, saved)

    def after_load(self, saved: Saved, applied: Changes, overruled: Changes) -> Action:
        values = {key: change.new for key, change in applied.items()}
        for key in self._overruled:  # by an earlier resume of this launch
            if not self.is_loaded(key, saved):
                values[key] = self.built[key].value
        for key, change in overruled.items():
            if not self.is_loaded(key, saved):
                values[key] = change.old
        of_functions = overruled.keys() & self._functions.settings.keys()
        return partial(self._set, values, {key: values[key] for key in of_functions})

    def _set(self, values: Values, of_functions: Values) -> None:
        live = self._numbers()
        for name in values.keys() & live.keys():
            setattr(self._average, name, put_into(live[name], values[name]))
        self._functions.give(of_functions)

    def _numbers(self) -> dict[str, object]:
        attributes = dict(getattr(self._average, "__dict__", {}))
        if isinstance(self._average, nn.Module):
            attributes.update(own_buffers(self._average))
        return {name: value for name, value in attributes.items() if _is_number(value)}


def _is_number(value: object) -> bool:
    if type(value) is torch.Tensor:
        return value.ndim == 0 and not value.is_meta
    return isinstance(value, int | float | np.number)
