"""Hashes each value that can be reached from some objects, without changing them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn

from ckptmgr.data.position import can_follow
from ckptmgr.index.shards import as_sharded, is_sharded
from ckptmgr.objects.digests import digest
from ckptmgr.objects.inner_optimizers import inner_optimizers, state_of
from ckptmgr.objects.internals import own_children, own_tensors
from ckptmgr.objects.packed import inner_tensors
from ckptmgr.objects.random_streams import Generator, generator_state
from ckptmgr.objects.walk import ATOMS, Found, Members, members, module_members, walk
from ckptmgr.objects.wrappers import unwrap
from ckptmgr.serialization.plain import is_wrapper_subclass

_WITHOUT_STATE = ("ckptmgr.", "torch.", "logging", "threading")


def value_hashes(objects: object) -> dict[str, str]:
    """Return a hash for each value, by its dotted path. Shallow paths win for shared objects."""
    hashes = {}
    for found in walk(objects, _state_inside):
        value_hash = _hash(found.value)
        if value_hash is not None:
            hashes[found.dotted_path] = value_hash
    return hashes


def _hash(value: Any) -> str | None:
    """Return None for what holds other values, and for text, since paths and ids vary."""
    if isinstance(value, ATOMS):
        return repr(value)
    if isinstance(value, set | frozenset):
        return repr(sorted(filter(None, map(_hash, value))))
    if is_sharded(value):
        return repr([digest(shard.values) for shard in as_sharded(value).shards])
    if is_wrapper_subclass(value):
        return repr([_hash(inner) for inner in inner_tensors(value).values()])
    if isinstance(value, torch.Tensor):
        if nn.parameter.is_lazy(value):
            return "lazy"
        return digest(value.detach()) or "unread"
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return xxhash.xxh3_128_hexdigest(value.tobytes())
    return None


def _state_inside(found: Found) -> Members:
    """Return what counts as an object's state."""
    value = found.value
    if found.parent is None:
        return members(value)
    if isinstance(value, Generator):
        return [("state", generator_state(value))]
    if isinstance(value, nn.Module):
        return _module_state(unwrap(value))
    if isinstance(value, torch.optim.Optimizer):
        return _optimizer_state(value)
    if can_follow(value):  # to ask for its state would start a pass
        return ()
    if callable(getattr(value, "state_dict", None)):
        return members(value.state_dict())
    if type(value).__module__.startswith(_WITHOUT_STATE):
        return ()
    return members(value)


def _module_state(module: nn.Module) -> Members:
    """Leave out private attributes, which are mostly caches."""
    registered = {name for name, _ in (*own_tensors(module), *own_children(module).items())}
    return [
        (name, value)
        for name, value in module_members(module)
        if name in registered or not name.startswith("_")
    ]


def _optimizer_state(optimizer: torch.optim.Optimizer) -> Iterator[tuple[str, object]]:
    outer = unwrap(optimizer)
    for depth, each in enumerate([outer, *inner_optimizers(outer)]):  # as ZeRO and SAM have it
        tensors = (tensor for group in each.param_groups for tensor in group["params"])
        yield "inner." * depth + "state", [state_of(each).get(tensor) for tensor in tensors]
    yield "param_groups", [group | {"params": None} for group in optimizer.param_groups]
