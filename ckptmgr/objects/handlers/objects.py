"""Objects with `state_dict`: schedulers, scalers and the script's own."""

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from ckptmgr.errors import join_truncated
from ckptmgr.index.shards import is_a, is_sharded
from ckptmgr.objects.handlers.base import Handler, check_stock_class, own_copy
from ckptmgr.objects.loads import Mismatch
from ckptmgr.objects.metadata import ObjectMetadata
from ckptmgr.objects.wrappers import unwrap
from ckptmgr.serialization.plain import map_tensors, tensors_in

_PROGRESS = {"last_epoch", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i"}


class StatefulHandler(Handler):
    """An object whose saved state can be checked only by calling its `load_state_dict`."""

    checked = False

    def __init__(self, target: Any) -> None:
        self._target = target

    def capture(self) -> Any:
        return self._target.state_dict()

    def prepare(self, saved: Any, metadata: ObjectMetadata) -> Callable[[], object]:
        try:
            live = self.capture()
        except Exception:  # some objects have no state until they are used or loaded
            live = None
        value = own_copy(saved, metadata.get("types", []), live)
        # A load may take its containers apart, and may run twice.
        return lambda: self._target.load_state_dict(map_tensors(value, None, lambda t, _: t))

    def warnings(self, name: str, state: object, metadata: ObjectMetadata) -> list[str]:
        if state is not None and not (isinstance(state, Mapping) and not state):
            return []
        kinds = (torch.Tensor, np.ndarray, int, float)
        attributes = getattr(self._target, "__dict__", {}).items()
        held = [
            key
            for key, value in attributes
            if not isinstance(value, bool)
            if isinstance(value, kinds) or (isinstance(value, list | dict | set | deque) and value)
        ]
        if not held:
            return []
        return [
            f"{name} has {join_truncated(held)}, but its state_dict() is empty. Have that return "
            "what a resume should bring back."
        ]

    def require_pattern(self, is_sharded_run: bool) -> None:
        """Raise if the state was saved as DTensors, and no live one shows how to shard it."""
        if is_sharded_run and not any(is_sharded(t) for _, t in tensors_in(self.capture())):
            raise Mismatch(
                "it held DTensors, and has none yet that show how to shard them. If it wraps an "
                "optimizer, register that optimizer itself"
            )


class ScalerHandler(StatefulHandler):
    """A gradient scaler. A disabled one saves `{}`, on which an enabled one would raise."""

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        with suppress(Exception):  # the save reports it
            self.is_optional = not target.state_dict()

    def warnings(self, name: str, state: object, metadata: ObjectMetadata) -> list[str]:
        return []

    def prepare(self, saved: object, metadata: ObjectMetadata) -> Callable[[], object]:
        if isinstance(saved, Mapping) and not saved:
            return lambda: None
        return super().prepare(saved, metadata)


class SchedulerHandler(StatefulHandler):
    """A learning-rate scheduler. torch's own load would accept any other scheduler's state."""

    def capture(self) -> Any:
        state = super().capture()
        if is_a(self._target, "SWALR"):  # torch 2.8 leaves a function in, which the script rebuilds
            state.pop("anneal_func", None)
        return state

    def drives(self, optimizer: object) -> bool:
        """Tell whether it sets the rates of this optimizer."""
        return unwrap(getattr(self._target, "optimizer", None)) is optimizer

    def apply_rates(self) -> None:
        """Give its optimizer the rates that it last set. Most schedulers go on from those."""
        groups, rates = self._target.optimizer.param_groups, getattr(self._target, "_last_lr", ())
        for group, rate in zip(groups, rates, strict=False):
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate

    def describe(self) -> ObjectMetadata:
        return {"class": type(self._target).__name__}

    def settings(self) -> dict[str, object]:
        return _scheduler_settings(self.capture())

    def prepare(self, saved: Any, metadata: ObjectMetadata) -> Callable[[], object]:
        name = type(self._target).__name__
        if isinstance(saved, Mapping) and metadata.get("class") != name:
            lacking = {key for key in self.settings() if "." not in key} - saved.keys()
            lacking -= {"default_min_lr", "verbose"}  # these vary with torch's version
            # A script's own class may have gained a setting, unless the file has others instead.
            is_stock = hasattr(torch.optim.lr_scheduler, name)
            if lacking and (is_stock or _scheduler_settings(saved).keys() - self.settings().keys()):
                raise Mismatch(
                    f"it was saved by {metadata.get('class', 'another scheduler')}, and lacks "
                    f"{join_truncated(sorted(lacking))}, which {name} needs"
                )
        check_stock_class(torch.optim.lr_scheduler, name, metadata.get("class"))
        rates = saved.get("base_lrs", ()) if isinstance(saved, Mapping) else ()
        groups: Any = getattr(getattr(self._target, "optimizer", None), "param_groups", rates)
        if len(rates) not in (0, len(groups), len(getattr(self._target, "base_lrs", rates))):
            raise Mismatch(f"it has rates for {len(rates)} parameter groups, not {len(groups)}")
        return super().prepare(saved, metadata)


def _scheduler_settings(state: object) -> dict[str, object]:
    if not isinstance(state, Mapping):
        return {}
    public = {k: v for k, v in state.items() if isinstance(k, str) and not k.startswith("_")}
    settings = {key: value for key, value in public.items() if key not in _PROGRESS}
    if "_milestones" in state:
        settings["milestones"] = state["_milestones"]
    for index, inner in enumerate(state.get("_schedulers") or ()):
        settings |= {f"[{index}].{k}": v for k, v in _scheduler_settings(inner).items()}
    return settings
