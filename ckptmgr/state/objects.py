"""All other state: anything with `state_dict`, and containers and tensors restored in place."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from ckptmgr.state.holder import About, Holder, Misfit, listing, own_copy

IN_PLACE_TYPES = (torch.Tensor, np.ndarray, MutableMapping, list, deque, set)
_PROGRESS = {"last_epoch", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i"}


class StatefulHolder(Holder):
    """An object that only its own `load_state_dict` can judge a state for."""

    checked = False

    def __init__(self, target: Any) -> None:
        self._target = target

    def capture(self) -> Any:
        return self._target.state_dict()

    def prepare(self, saved: Any, about: About) -> Callable[[], object]:
        try:
            live = self.capture()
        except Exception:  # some objects have no state until they are used or loaded
            live = None
        value = own_copy(saved, about.get("types", []), live)
        return lambda: self._target.load_state_dict(value)


class ScalerHolder(StatefulHolder):
    """A gradient scaler. A disabled one saves `{}`, on which an enabled one would raise."""

    def prepare(self, saved: Any, about: About) -> Callable[[], object]:
        if isinstance(saved, Mapping) and not saved:
            return lambda: None
        return super().prepare(saved, about)


class SchedulerHolder(StatefulHolder):
    """A learning-rate scheduler. torch's would take any other scheduler's state in silence."""

    def describe(self) -> dict[str, Any]:
        return {"class": type(self._target).__name__}

    def settings(self) -> dict[str, Any]:
        return _scheduler_settings(self.capture())

    def prepare(self, saved: Any, about: About) -> Callable[[], object]:
        name = type(self._target).__name__
        if isinstance(saved, Mapping) and about.get("class") != name:
            lacking = {key for key in self.settings() if "." not in key} - saved.keys()
            if lacking := lacking - {"default_min_lr", "verbose"}:  # vary with torch's version
                raise Misfit(
                    f"it was saved by {about.get('class', 'another scheduler')}, and lacks "
                    f"{listing(sorted(lacking))}, which {name} needs"
                )
        return super().prepare(saved, about)


def _scheduler_settings(state: Any) -> dict[str, Any]:
    if not isinstance(state, Mapping):
        return {}
    public = {k: v for k, v in state.items() if isinstance(k, str) and not k.startswith("_")}
    settings = {key: value for key, value in public.items() if key not in _PROGRESS}
    if "_milestones" in state:
        settings["milestones"] = state["_milestones"]
    for index, inner in enumerate(state.get("_schedulers") or ()):
        settings |= {f"[{index}].{k}": v for k, v in _scheduler_settings(inner).items()}
    return settings


class InPlaceHolder(Holder):
    """A tensor, array or container that the script goes on referring to."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def capture(self) -> Any:
        return self._target

    def parameters(self) -> Iterable[tuple[str, torch.Tensor]]:
        items = _items(self._target) or [("", self._target)]
        return [(str(key), value) for key, value in items if isinstance(value, torch.Tensor)]

    def prepare(self, saved: Any, about: About) -> Callable[[], object]:
        value = own_copy(saved, about.get("types", []), self._target)
        if not _fits(self._target, value):
            raise Misfit(f"expected {_summary(self._target)}, found {_summary(value)}")
        return lambda: _restore(self._target, value)


def _items(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list | deque) else []


def _summary(value: Any) -> str:
    is_array = isinstance(value, torch.Tensor | np.ndarray)
    return f"a {type(value).__name__}" + (f" of shape {tuple(value.shape)}" if is_array else "")


def _fits(live: Any, value: Any) -> bool:
    for kind in (torch.Tensor, np.ndarray):
        if isinstance(live, kind):
            return isinstance(value, kind) and live.shape == value.shape
    kinds: tuple[Any, ...] = (MutableMapping, (list, deque), set)
    return any(isinstance(live, kind) and isinstance(value, kind) for kind in kinds)


def _restore(live: Any, value: Any) -> Any:
    """Make `live` equal to `value`, keeping the identity of whatever fits, at any depth."""
    if isinstance(live, torch.Tensor):
        live.detach().copy_(value)
    elif isinstance(live, np.ndarray):
        live[...] = value
    elif isinstance(live, set):
        live.clear()
        live.update(value)
    else:
        old, reused = dict(_items(live)), set()
        new = dict(_items(value))
        for key, item in new.items():
            current = old.get(key)
            # `[torch.zeros(3)] * 2` holds one tensor, and it cannot take two values.
            if id(current) not in reused and _is_reusable(current, item):
                reused.add(id(current))
                new[key] = _restore(current, item)
        live.clear()
        if isinstance(live, MutableMapping):
            for key, item in new.items():
                live[key] = item
        else:
            live.extend(new.values())
    return live


def _is_reusable(live: Any, value: Any) -> bool:
    same_dtype = getattr(live, "dtype", None) == getattr(value, "dtype", None)
    return _fits(live, value) and (same_dtype or isinstance(live, torch.nn.Parameter))
