"""The tensors of a module that `load_state_dict` cannot fill, and how to fill them in place.

A tensor subclass is stored as its inner tensors, under keys such as `weight.qdata`. A 4-bit weight
of bitsandbytes writes such keys itself, and then refuses them in a load.
"""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from ckptmgr.index.shards import PLAIN_TENSORS, is_plain_dense
from ckptmgr.objects.loads import Action, Mismatch
from ckptmgr.serialization.plain import describe_subclass, is_wrapper_subclass, rebuild_subclass

_DETAIL = "_extra_state"  # torch's name for a non-tensor entry, so other tools ignore it


class Unpacked(NamedTuple):
    """A saved state dict, split into what `load_state_dict` can load and what it cannot."""

    rest: dict[str, Any]
    taken: set[str]
    """The module's keys that `rest` lacks."""
    fills: list[Action]
    """They load what is not in `rest`."""


def flattened(state: dict[str, Any]) -> dict[str, Any]:
    """Return a state dict with each tensor subclass taken apart."""
    if PLAIN_TENSORS.issuperset(map(type, state.values())):
        return state
    result = copy.copy(state)
    for key, tensor in state.items():
        if is_wrapper_subclass(tensor):
            del result[key]
            inner = {f"{key}.{name}": each for name, each in inner_tensors(tensor).items()}
            result.update(flattened(inner))
            result[f"{key}.{_DETAIL}"] = describe_subclass(tensor)
    return result


def inner_tensors(subclass: Any) -> dict[str, torch.Tensor]:
    """Return the tensors that a tensor subclass is made of."""
    names, _ = subclass.__tensor_flatten__()
    return {name: getattr(subclass, name) for name in names}


def is_packed(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor is stored under several keys that begin with its own."""
    return is_wrapper_subclass(tensor) or hasattr(tensor, "quant_state")


def has_any_shape(key: str) -> bool:
    """Tell whether the value under a key may differ in shape from the live one, and still fit."""
    return key.endswith(_DETAIL) or ".quant_state." in key


def unpack(live: Mapping[str, Any], saved: dict[str, Any]) -> Unpacked:
    """Split off what `load_state_dict` cannot load. `saved` is flattened, and `live` is not."""
    rest = copy.copy(saved)
    taken: set[str] = set()
    fills: list[Action] = []
    for key, tensor in live.items():
        keys = _quantization_keys(key, live)
        if keys and all(each in rest for each in keys):
            values = {each.removeprefix(f"{key}."): rest.pop(each) for each in keys}
            fills.append(partial(_requantize, tensor, values))
    for key, tensor in live.items():
        if is_wrapper_subclass(tensor) and flattened({key: tensor}).keys() <= rest.keys():
            fills += _take_subclass(key, tensor, rest)
            taken.add(key)
        elif is_expanded(tensor) and getattr(rest.get(key), "shape", None) == tensor.shape:
            fills.append(partial(fill, tensor, rest[key]))
            rest[key] = tensor  # copying a tensor to itself does nothing
    return Unpacked(rest, taken, fills)


def is_expanded(tensor: object) -> bool:
    """Tell whether several elements of a plain tensor lie at one address."""
    if not is_plain_dense(tensor) or tensor.is_nested:
        return False
    return 0 in tensor.stride() and not tensor.is_contiguous()


def fill(live: torch.Tensor, saved: torch.Tensor) -> None:
    """Copy values into a tensor. One that is expanded stays so, if the values allow it."""
    if not is_expanded(live):
        live.detach().copy_(saved)
        return
    once = tuple(slice(None) if step else slice(1) for step in live.stride())
    if torch.equal(saved[once].expand_as(saved), saved):
        live.detach()[once].copy_(saved[once])
    else:
        live.data = saved.to(live, copy=True)


def _quantization_keys(key: str, live: Mapping[str, object]) -> list[str]:
    """Return the keys that say how a weight is quantized, if it is a 4-bit one."""
    state = getattr(live[key], "quant_state", None)
    if state is None or not hasattr(state, "from_dict"):
        return []
    keys = (f"{key}.{name}" for name in state.as_dict(packed=True))
    return [each for each in keys if each in live]


def _requantize(weight: Any, values: Mapping[str, torch.Tensor]) -> None:
    copies = {name: value.clone() for name, value in values.items()}
    state = weight.quant_state  # the layer refers to it too
    vars(state).update(vars(state.from_dict(copies, weight.device)))


def _take_subclass(key: str, live: torch.Tensor, rest: dict[str, Any]) -> list[Action]:
    """Remove a subclass's keys from `rest`, and return the actions that load them."""
    inner = inner_tensors(live)
    fills: list[Action] = []
    for name, tensor in inner.items():
        if is_wrapper_subclass(tensor):
            fills += _take_subclass(f"{key}.{name}", tensor, rest)
            continue
        value = rest.pop(f"{key}.{name}")
        is_recoded = value.dtype != tensor.dtype and min(value.itemsize, tensor.itemsize) == 1
        if value.shape != tensor.shape or is_recoded:
            raise Mismatch(f"{key} is quantized in another way in the file")
        fills.append(partial(fill, tensor, value))
    saved = rest.pop(f"{key}.{_DETAIL}")
    here = describe_subclass(live)
    if _kind(saved) != _kind(here):
        raise Mismatch(f"{key} is a {_kind(saved)} in the file, and a {_kind(here)} here")
    if repr(saved.get("context")) != repr(here.get("context")):  # such as a scale that is a float
        rebuilt = rebuild_subclass(inner, saved, live)
        fills.append(partial(vars(live).update, vars(rebuilt)))
    return fills


def _kind(detail: Mapping[str, Any]) -> str:
    _, class_name = detail["class"]
    return f"{class_name} of {tuple(detail['shape'])}"
