"""The tensors of a module that `load_state_dict` cannot fill, and how to fill them in place.

A tensor subclass is stored as its inner tensors, under keys such as `weight.qdata`. A 4-bit weight
of bitsandbytes writes such keys itself, and then refuses them in a load.
"""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from ckptmgr.index.shards import PLAIN_TENSORS, is_plain_dense
from ckptmgr.objects.loads import Mismatch
from ckptmgr.serialization.plain import describe_subclass, is_wrapper_subclass, rebuild_subclass

_DETAIL = "_extra_state"  # torch's name for a non-tensor entry, so other tools ignore it


def flattened(state: Any) -> Any:
    """Return a state dict with each tensor subclass taken apart."""
    if PLAIN_TENSORS.issuperset(map(type, state.values())):
        return state
    result = copy.copy(state)
    for key, tensor in state.items():
        if is_wrapper_subclass(tensor):
            del result[key]
            inner = {f"{key}.{n}": getattr(tensor, n) for n in tensor.__tensor_flatten__()[0]}
            result.update(flattened(inner) | {f"{key}.{_DETAIL}": describe_subclass(tensor)})
    return result


def is_packed(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor is stored under several keys that begin with its own."""
    return is_wrapper_subclass(tensor) or hasattr(tensor, "quant_state")


def has_any_shape(key: str) -> bool:
    """Tell whether the value under a key may differ in shape from the live one, and still fit."""
    return key.endswith(_DETAIL) or ".quant_state." in key


def _quantization_keys(live: Mapping[str, object]) -> dict[str, list[str]]:
    """Return the keys that say how each 4-bit weight is quantized, by that weight's key."""
    states = {key: getattr(value, "quant_state", None) for key, value in live.items()}
    return {
        key: [own for name in state.as_dict(packed=True) if (own := f"{key}.{name}") in live]
        for key, state in states.items()
        if state is not None and hasattr(state, "from_dict")
    }


def take_packed(
    live: Mapping[str, Any], saved: Any
) -> tuple[Any, set[str], list[Callable[[], object]]]:
    """Split off what `load_state_dict` cannot load.

    `live` is not flattened, and `saved` is. Returns the rest of `saved`, the keys of `live` that
    it now lacks, and the functions that load those.
    """
    rest, taken, loads = copy.copy(saved), set(), list[Callable[[], object]]()
    for key, keys in _quantization_keys(live).items():
        if keys and all(each in rest for each in keys):
            values = {each.removeprefix(f"{key}."): rest.pop(each) for each in keys}
            loads.append(partial(_requantize, live[key], values))
    for key, tensor in live.items():
        if is_wrapper_subclass(tensor) and flattened({key: tensor}).keys() <= rest.keys():
            loads += _take_subclass(key, tensor, rest)
            taken.add(key)
        elif is_expanded(tensor) and getattr(rest.get(key), "shape", None) == tensor.shape:
            loads.append(partial(fill, tensor, rest[key]))
            rest[key] = tensor  # copying a tensor to itself does nothing
    return rest, taken, loads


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
    once = tuple(slice(None if step else 1) for step in live.stride())
    if torch.equal(saved[once].expand_as(saved), saved):
        live.detach()[once].copy_(saved[once])
    else:
        live.data = saved.to(live, copy=True)


def _requantize(weight: Any, values: Mapping[str, torch.Tensor]) -> None:
    copies = {name: value.clone() for name, value in values.items()}
    state = weight.quant_state  # the layer refers to it too
    vars(state).update(vars(state.from_dict(copies, weight.device)))


def _take_subclass(key: str, live: Any, rest: dict[str, Any]) -> list[Callable[[], object]]:
    inner = {name: getattr(live, name) for name in live.__tensor_flatten__()[0]}
    loads: list[Callable[[], object]] = []
    for name, tensor in inner.items():
        if is_wrapper_subclass(tensor):
            loads += _take_subclass(f"{key}.{name}", tensor, rest)
        elif (value := rest.pop(f"{key}.{name}")).shape != tensor.shape or (
            value.dtype != tensor.dtype and min(value.itemsize, tensor.itemsize) == 1
        ):
            raise Mismatch(f"{key} is quantized in another way in the file")
        else:
            loads.append(partial(fill, tensor, value))
    saved, here = rest.pop(f"{key}.{_DETAIL}"), describe_subclass(live)
    if (saved["class"][1], saved["shape"]) != (here["class"][1], here["shape"]):
        raise Mismatch(
            f"{key} is a {saved['class'][1]} of {tuple(saved['shape'])} in the file, and a "
            f"{here['class'][1]} of {tuple(here['shape'])} here"
        )
    if repr(saved.get("context")) != repr(here.get("context")):  # such as a scale that is a float
        loads.append(partial(vars(live).update, vars(rebuild_subclass(inner, saved, live))))
    return loads
