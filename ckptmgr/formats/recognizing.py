"""Tells from its keys and values what kind of state an entry of another tool's file is."""

import math
import re
from argparse import Namespace
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any, TypeGuard

import torch

from ckptmgr.formats import keys
from ckptmgr.formats.optimizers import is_optimizer
from ckptmgr.objects.averages import COPY, SHADOWS
from ckptmgr.objects.registry import OWN_KEY
from ckptmgr.serialization.lazy import LazyTensor, is_tensor
from ckptmgr.serialization.walk import find, only_scalars

DIFFUSERS_SETTINGS = (
    "decay",
    "min_decay",
    "optimization_step",
    "update_after_step",
    "use_ema_warmup",
    "inv_gamma",
    "power",
)
"""What the state of diffusers' `EMAModel` has beside its weights."""

_AVERAGE = re.compile(r"(?<![a-z])ema(?![a-z])|Ema(?![a-z])|EMA")
_COUNT = "n_averaged"
_ALWAYS_SEARCHED = 2  # levels


def as_state(value: object) -> Any:
    """Return a module's or a namespace's entries, and anything else as it is."""
    if isinstance(value, torch.nn.Module):  # in a trusted file
        return value.state_dict()
    if isinstance(value, Namespace):
        return vars(value)
    return value


def is_weights(value: object) -> TypeGuard[Mapping[str, Any]]:
    """Tell whether `value` looks like a module's state dict."""
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        return False
    tensor_keys = []
    nested = []
    for key, item in value.items():
        if is_tensor(item):
            tensor_keys.append(key)
        elif isinstance(item, Mapping) and "_extra_state" not in key:
            nested.append(item)
    if len(tensor_keys) <= len(nested) or any(map(is_optimizer, nested)):
        return False
    if any("." in key for key in tensor_keys):
        return True
    # A stray dict does not hide the weights, unless the weights may be in it.
    return not find(nested, (LazyTensor, torch.Tensor))


def is_average(value: object) -> bool:
    """Tell whether an entry shows by its keys that it is a moving average."""
    if not isinstance(value, Mapping):
        return False
    is_pair = "step" in value and any(str(key).startswith(f"{COPY}.") for key in value)
    return is_pair or SHADOWS in value or _COUNT in value


def without_count(average: object) -> tuple[Any, dict[str, object]]:
    """Split an average that has its model's keys into its weights and its own numbers."""
    if not is_weights(average):
        return average, {}
    if _COUNT in average:
        counters = {_COUNT: average[_COUNT]}
    elif type(average.get("optimization_step")) is int:
        counters = {key: average[key] for key in DIFFUSERS_SETTINGS if key in average}
        # Without a count, an `AveragedModel` would begin again.
        counters[_COUNT] = torch.tensor(average["optimization_step"], device="cpu")
    else:
        return average, {}
    weights = {key: value for key, value in average.items() if key not in counters}
    return weights, counters


def by_shape(
    data: Mapping[object, object], key: str, taken: Collection[str], module: torch.nn.Module | None
) -> dict[str, object]:
    """Return the entries, of any name, whose contents look like what belongs under `key`.

    The entries in `taken` are left out. If there are several, those that fit `module` are
    preferred. The search goes below two levels only until it has found something.
    """
    seen = {id(data[name]) for name in taken if name in data}
    pending = deque((str(name), value, 1) for name, value in data.items() if name != OWN_KEY)
    found: dict[str, Any] = {}
    deepest = math.inf
    while pending:
        name, entry, depth = pending.popleft()
        if id(entry) in seen or depth > deepest:
            continue
        seen.add(id(entry))
        value = as_state(entry)
        if isinstance(value, list | tuple) and not only_scalars(value):
            value = dict(enumerate(value))
        if not isinstance(value, Mapping):
            continue
        kind = _kind_of(name, value)
        if kind == key:
            found[name] = value
            deepest = max(depth, _ALWAYS_SEARCHED)
        elif kind is None:
            pending.extend((f"{name}.{inner}", item, depth + 1) for inner, item in value.items())
    if module is None or len(found) < 2:
        return found
    shapes = keys.shapes_in(module)
    fitting = {name: value for name, value in found.items() if _has_shapes(value, shapes)}
    return fitting or found


def _kind_of(name: str, value: Mapping[str, object]) -> str | None:
    if is_optimizer(value):
        return "optimizer"
    if is_average(value):
        return "model_ema"
    if "last_epoch" in value:
        return "lr_scheduler"
    if "growth_factor" in value:
        return "scaler"
    if is_weights(value) and any(map(_may_be_a_weight, value.values())):
        return "model_ema" if _AVERAGE.search(name) else "model"
    return None


def _may_be_a_weight(value: object) -> bool:
    return is_tensor(value) and value.dtype.is_floating_point and len(value.shape) > 0


def _has_shapes(saved: Mapping[str, object], shapes: Mapping[str, torch.Size]) -> bool:
    names = keys.unwrapped(saved, shapes)
    return {new: getattr(saved[old], "shape", None) for old, new in names.items()} == shapes
