"""Reads and sets what lies directly inside a live object, apart from libraries' bookkeeping."""

from collections import deque
from collections.abc import Collection
from enum import Enum
from types import MemberDescriptorType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from ckptmgr.index.shards import is_a
from ckptmgr.objects.derived import derived_names
from ckptmgr.objects.fsdp import BOOKKEEPING, flat_views
from ckptmgr.objects.internals import (
    MODULE_INTERNALS,
    own_buffers,
    own_children,
    own_tensors,
    unsaved_names,
)
from ckptmgr.objects.walk import attributes


class _Absent(Enum):
    ABSENT = "absent"


ABSENT = _Absent.ABSENT
"""Stands for an attribute or an item that is not there."""

# These say what a library has done to the object in this process, which a new one must do again.
_OF_MODULES = frozenset(
    {
        *MODULE_INTERNALS,
        *BOOKKEEPING,
        # torch's recurrent layers
        "_flat_weights",
        "_flat_weight_refs",
        # Hugging Face
        "_is_accelerate_prepared",
        "_is_hf_initialized",
        # Lightning
        "_trainer",
        "_current_fx_name",
        "_metric_attributes",
        "_compile_kwargs",
    }
)
_OF_METRICS = ("_computed", "_forward_cache")  # results, which follow from the states
_OF_OPTIMIZERS = (
    "state",
    "param_groups",
    "defaults",
    "step",
    "_opt_called",
    "_accelerate_step_called",
    "_numel_cache",
    "_warned_capturable_if_run_uncaptured",
    "_zero_grad_profile_name",
)
_OPTIMIZER_HOOKS = "_optimizer_"


def attributes_of(value: object, *, with_weights: bool) -> dict[Any, object]:
    """Return an object's attributes. `with_weights` adds what a module's state dict holds."""
    if isinstance(value, nn.Module):
        return _of_module(value, with_weights)
    found = attributes(value)
    if isinstance(value, torch.optim.Optimizer):
        return {
            name: each
            for name, each in found.items()
            if name not in _OF_OPTIMIZERS and not name.startswith(_OPTIMIZER_HOOKS)
        }
    if isinstance(value, LRScheduler):  # its optimizer is not its to save
        found.pop("optimizer", None)
    return found


def items_in(container: Any) -> dict[Any, object]:
    """Return a container's items, by key or by position."""
    if isinstance(container, dict):
        return dict(container.items())
    if isinstance(container, np.ndarray):
        return dict(enumerate(container.flat))
    return dict(enumerate(container))


def metric_states(value: object) -> Collection[str]:
    """Return the attributes that a metric of torchmetrics has declared as its states."""
    states = vars(value).get("_defaults") if isinstance(value, nn.Module) else None
    return states if isinstance(states, dict) and is_a(value, "Metric") else ()


def is_buffer(holder: object, name: object) -> bool:
    """Tell whether a module has a non-persistent buffer of this name."""
    return isinstance(holder, nn.Module) and name in unsaved_names(holder)


def set_attribute(holder: object, name: str, value: Any, *, as_buffer: bool = False) -> None:
    """Set an attribute, or delete it if `value` is `ABSENT`. No code of the object's own runs."""
    slot = getattr(type(holder), name, None)
    if isinstance(slot, MemberDescriptorType):
        if value is not ABSENT:
            slot.__set__(holder, value)
        elif name in attributes(holder):
            slot.__delete__(holder)
        return
    table = vars(holder)
    if isinstance(holder, nn.Module):
        if as_buffer and name not in own_buffers(holder):
            table.pop(name, None)
            nn.Module.register_buffer(holder, name, None, persistent=False)
        if name in own_buffers(holder):
            table = own_buffers(holder)
        elif name in own_children(holder):
            table = own_children(holder)
    set_item(table, name, value)


def set_item(container: Any, key: object, value: object) -> None:
    """Set an item of a container, or delete it if `value` is `ABSENT`."""
    if value is ABSENT:
        container.pop(key, None)
    elif isinstance(container, np.ndarray):
        container[np.unravel_index(key, container.shape)] = value  # type: ignore[call-overload]
    else:
        container[key] = value


def refill(container: Any, contents: Any) -> None:
    """Give a container the items of another of its kind."""
    if isinstance(container, np.ndarray):
        container[...] = contents
        return
    container.clear()
    if isinstance(container, list | deque | bytearray):
        container.extend(contents)
    elif isinstance(container, dict):
        for key, item in contents.items():  # a Counter's `update` would add
            container[key] = item
    else:
        container.update(contents)


def _of_module(module: nn.Module, with_weights: bool) -> dict[Any, object]:
    found = {name: value for name, value in vars(module).items() if name not in _OF_MODULES}
    for name in (*derived_names(module), *flat_views(module)):
        found.pop(name, None)
    if "_defaults" in found and metric_states(module):
        for name in _OF_METRICS:
            found.pop(name, None)
    if with_weights:
        found.update(own_tensors(module))
    unsaved = unsaved_names(module)
    if unsaved:
        found.update(item for item in own_buffers(module).items() if item[0] in unsaved)
    found.update(own_children(module).items())
    return found
