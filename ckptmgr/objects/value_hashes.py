"""Hashes each value that can be reached from some objects, without changing them."""

import enum
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn

from ckptmgr.index.shards import as_sharded, is_sharded
from ckptmgr.objects.digests import digest
from ckptmgr.objects.handlers.loaders import stateful_loader_in
from ckptmgr.objects.handlers.rng import GENERATOR_TYPES, GeneratorHandler
from ckptmgr.objects.inner_optimizers import nested, state_of
from ckptmgr.objects.internals import MODULE_INTERNALS, own_children, own_tensors
from ckptmgr.objects.wrappers import unwrap
from ckptmgr.serialization.plain import is_wrapper_subclass

_ATOMS = (type(None), bool, int, float, complex, enum.Enum, np.generic)
_LEAVES = (*_ATOMS, set, frozenset, torch.Tensor, np.ndarray)
_MAX_DEPTH = 30


def members(objects: object) -> Iterable[tuple[Any, object]]:
    """Return the items of a container, or else the attributes of an object."""
    if isinstance(objects, Mapping):
        return objects.items()
    if hasattr(objects, "_asdict"):
        return members(objects._asdict())
    if isinstance(objects, list | tuple | deque):
        return enumerate(objects)
    slots = (name for kind in type(objects).__mro__ for name in vars(kind).get("__slots__", ()))
    found = {name: getattr(objects, name, None) for name in slots if not name.startswith("__")}
    return (found | getattr(objects, "__dict__", {})).items()


def reachable(
    objects: object, inside: Callable[[object], Iterable[tuple[object, object]]]
) -> Iterator[tuple[str, object]]:
    """Yield each value that `inside` leads to, by its dotted path. Shallow paths come first."""
    pending = deque((str(key), value, 0) for key, value in members(objects))
    seen: dict[int, object] = {id(objects): objects}  # holds each, so that its id is not used again
    while pending:
        path, value, depth = pending.popleft()
        yield path, value
        if not isinstance(value, _LEAVES) and id(value) not in seen and depth < _MAX_DEPTH:
            seen[id(value)] = value
            pending += ((f"{path}.{key}", item, depth + 1) for key, item in inside(value))


def fingerprints(objects: object) -> dict[str, str]:
    """Return a hash for each value, by its dotted path. Shallow paths win for shared objects."""
    found = ((path, _leaf(value)) for path, value in reachable(objects, _inside))
    return {path: leaf for path, leaf in found if leaf is not None}


def _leaf(value: Any) -> str | None:
    if isinstance(value, _ATOMS):
        return repr(value)
    if isinstance(value, set | frozenset):
        return repr(sorted(filter(None, map(_leaf, value))))
    if is_sharded(value):
        return repr([digest(part.values) for part in as_sharded(value).shards])
    if is_wrapper_subclass(value):
        return repr([_leaf(getattr(value, name)) for name in value.__tensor_flatten__()[0]])
    if isinstance(value, torch.Tensor):
        return "lazy" if nn.parameter.is_lazy(value) else digest(value.detach()) or "unread"
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return xxhash.xxh3_128_hexdigest(value.tobytes())
    return None


def _inside(value: Any) -> Iterator[tuple[object, Any]]:
    """Yield what counts as an object's state. Text does not, since paths and ids vary."""
    if isinstance(value, GENERATOR_TYPES):
        yield "state", GeneratorHandler(value).capture()
    elif isinstance(value, nn.Module):
        module = unwrap(value)
        yield from (*own_tensors(module), *own_children(module).items())
        public = (item for item in vars(module).items() if not item[0].startswith("_"))
        yield from (item for item in public if item[0] not in MODULE_INTERNALS)
    elif isinstance(value, torch.optim.Optimizer):
        for depth, each in enumerate(nested(unwrap(value))):  # as ZeRO and SAM keep their state
            tensors = (tensor for group in each.param_groups for tensor in group["params"])
            yield "inner." * depth + "state", [state_of(each).get(tensor) for tensor in tensors]
        yield "param_groups", [group | {"params": None} for group in value.param_groups]
    elif stateful_loader_in(value) is not None or isinstance(value, type | types.ModuleType):
        return
    elif callable(getattr(value, "state_dict", None)):
        yield from members(value.state_dict())
    elif not type(value).__module__.startswith(("ckptmgr.", "torch.", "logging", "threading")):
        yield from members(value)
