"""Hashes each value that can be reached from some objects, without changing them."""

from collections import deque
from collections.abc import Iterator, Mapping

import numpy as np
import torch
import xxhash
from torch import nn

from ckptmgr.data.position import can_follow
from ckptmgr.index.paths import KeyPath
from ckptmgr.index.shards import as_sharded, is_a, is_sharded
from ckptmgr.objects.digests import digest
from ckptmgr.objects.extras.baseline import Baseline
from ckptmgr.objects.extras.members import attributes_of
from ckptmgr.objects.extras.tracking import Extras
from ckptmgr.objects.inner_optimizers import inner_optimizers, state_of
from ckptmgr.objects.kinds import Kind, is_constant, kind_of
from ckptmgr.objects.packed import inner_tensors
from ckptmgr.objects.random_streams import generator_state
from ckptmgr.objects.walk import ATOMS, Found, Members, members, walk
from ckptmgr.objects.wrappers import is_stateful, unwrap
from ckptmgr.serialization.plain import is_wrapper_subclass

_LOWEST_ADDRESS = 1 << 40


def value_hashes(objects: object, extras: Extras) -> dict[str, str]:
    """Return a hash for each value, by its dotted path. Shallow paths win for shared objects.

    It looks where a manager looks for extras, and passes over what that one's `exclude` names.
    """
    baselines = {id(each.handler.bare): each.baseline for each in extras.tracked.values()}

    def inside(found: Found) -> Members:
        return () if _is_excluded(found, baselines) else _state_inside(found)

    hashes = {}
    for found in walk(objects, inside):
        value_hash = _hash(found.value)
        if value_hash is not None and not _is_excluded(found, baselines):
            hashes[found.dotted_path] = value_hash
    return hashes


def _is_excluded(found: Found, baselines: Mapping[int, Baseline]) -> bool:
    path: KeyPath = ()
    while found.parent is not None:
        path = (found.key, *path)
        found = found.parent
        baseline = baselines.get(id(unwrap(found.value)))
        if baseline is not None and baseline.is_excluded(path):
            return True
    return False


def _hash(value: object) -> str | None:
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
        is_frozen = isinstance(value, nn.Parameter) and not value.requires_grad
        return (digest(value.detach()) or "unread") + " frozen" * is_frozen
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return xxhash.xxh3_128_hexdigest(value.tobytes())
    return None


def _state_inside(found: Found) -> Members:
    """Return what counts as an object's state."""
    value = unwrap(found.value)
    kind = kind_of(value)
    if found.parent is None:
        return members(value)
    if kind is Kind.GENERATOR:
        return [("state", generator_state(value))]
    if isinstance(value, nn.Module):
        return attributes_of(value, with_weights=True).items()
    if isinstance(value, torch.optim.Optimizer):
        return _optimizer_state(value)
    if can_follow(value):  # to ask for its state would start a pass
        return ()
    state: dict[object, object] = {}
    if is_stateful(value):
        state.update(members(value.state_dict()))
    if kind is Kind.OBJECT and not type(value).__module__.startswith("torch.amp."):
        return (attributes_of(value, with_weights=True) | state).items()
    if isinstance(value, Mapping | list | tuple | deque) and not state:
        return _by_steady_keys(value)
    return state.items()


def _by_steady_keys(container: object) -> Iterator[tuple[object, object]]:
    """A parameter as a key, or its `id`, is another one in each run."""
    for position, (key, item) in enumerate(members(container)):
        is_address = type(key) is int and key >= _LOWEST_ADDRESS
        yield (key if is_constant(key) and not is_address else f"#{position}"), item


def _optimizer_state(optimizer: torch.optim.Optimizer) -> Iterator[tuple[str, object]]:
    outer = unwrap(optimizer)
    for depth, each in enumerate([outer, *inner_optimizers(outer)]):  # as ZeRO and SAM have it
        tensors = (tensor for group in each.param_groups for tensor in group["params"])
        yield "inner." * depth + "state", [state_of(each).get(tensor) for tensor in tensors]
    yield "param_groups", [group | {"params": None} for group in optimizer.param_groups]
    if not is_a(outer, "ZeroRedundancyOptimizer"):  # which has only caches
        yield from attributes_of(outer, with_weights=True).items()
