"""Tells which changes an object's own state dict holds already.

A wrong "no" only stores a value twice, and a wrong "yes" loses it. So the evidence must be good.
"""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ckptmgr.index.paths import KeyPath
from ckptmgr.index.shards import is_plain_dense
from ckptmgr.index.tensors import tie_of
from ckptmgr.objects.extras.changes import Alteration
from ckptmgr.objects.extras.keys import (
    STATE_DICT,
    path_of,
)
from ckptmgr.objects.extras.members import ABSENT
from ckptmgr.objects.handler import Handler
from ckptmgr.objects.inner_optimizers import inner_optimizers, state_of
from ckptmgr.objects.kinds import Kind, are_constants, are_same_constants, is_constant
from ckptmgr.objects.walk import Found, Members, items_of, walk
from ckptmgr.serialization.walk import find, only_scalars

_ARRAYS = (torch.Tensor, np.ndarray)
_SEQUENCES = (list, tuple, deque)
_SEARCHED_DEPTH = 3
_MOST_SEARCHED = 10_000  # items of one container
_LONG = 100  # items, which two sequences do not share by chance


def not_held(changes: Sequence[Alteration], handler: Handler, state: object) -> list[Alteration]:
    """Return the changes that a state dict does not hold."""
    left = [change for change in changes if not _is_held_by_name(change, handler, state)]
    others = [change for change in left if _may_have_another_name(change)]
    if not others or handler.module is not None:
        return left
    in_state = {_identity(found.value) for found in walk(state, _shallow)}
    # A load sets one attribute. If two have the same value, nothing tells which.
    uses = Counter(_identity(change.value) for change in others)
    held = {each for each, count in uses.items() if count == 1 and each in in_state}
    return [
        change
        for change in left
        if not (_may_have_another_name(change) and _identity(change.value) in held)
    ]


def _is_held_by_name(change: Alteration, handler: Handler, state: object) -> bool:
    if change.label == STATE_DICT:
        return _holds_optimizer(handler, state, change.value)
    if _is_only_referred_to(change):
        return False
    found = _value_at(state, path_of(change.key))
    value = change.value
    if found is ABSENT or value is ABSENT:
        return False
    if found is value or are_same_constants(found, value):
        return True
    if isinstance(found, _ARRAYS) and isinstance(value, _ARRAYS):
        return tuple(found.shape) == tuple(value.shape)
    if isinstance(found, _SEQUENCES) and isinstance(value, _SEQUENCES):
        return len(found) == len(value) and (not found or type(found[-1]) is type(value[-1]))
    if isinstance(found, Mapping) and isinstance(value, Mapping):
        return len(found) == len(value) and all(key in found for key in value)
    return isinstance(found, set) and isinstance(value, set) and found == value


def _value_at(state: Any, path: KeyPath) -> Any:
    """Follow a path into a state dict, in which one key may be several steps with dots between."""
    if not path:
        return state
    if isinstance(state, _SEQUENCES):
        is_there = type(path[0]) is int and 0 <= path[0] < len(state)
        return _value_at(state[path[0]], path[1:]) if is_there else ABSENT
    if not isinstance(state, Mapping):
        return ABSENT
    if path[0] in state:
        return _value_at(state[path[0]], path[1:])
    for length in range(len(path), 1, -1):
        key = ".".join(map(str, path[:length]))
        if key in state:
            return _value_at(state[key], path[length:])
    return ABSENT


def _holds_optimizer(handler: Handler, state: object, inner: torch.optim.Optimizer) -> bool:
    """Whatever its layout, a state dict with an inner optimizer has a tensor for each of its."""
    outer = handler.optimizer
    if not _tensors_of(inner):  # its groups are all that it has
        groups = outer.param_groups if outer is not None else ()
        return list(map(id, inner.param_groups)) == list(map(id, groups))
    if outer is not None and state_of(inner) is state_of(outer):
        return True
    if handler.module is not None:
        return False
    held = find(state, torch.Tensor)
    if set(map(_identity, _tensors_of(inner))) <= set(map(_identity, held)):
        return True
    everyone = [handler.bare, inner, *inner_optimizers(handler.bare)]
    needed = {id(tensor): tensor for each in everyone for tensor in _tensors_of(each)}
    return Counter(each.shape for each in needed.values()) <= Counter(each.shape for each in held)


def _tensors_of(optimizer: object) -> list[torch.Tensor]:
    return find(list(state_of(optimizer).values()), torch.Tensor)


def _may_have_another_name(change: Alteration) -> bool:
    if change.label == STATE_DICT or _is_only_referred_to(change):
        return False
    return change.value is not ABSENT and not is_constant(change.value)


def _is_only_referred_to(change: Alteration) -> bool:
    """A file has only the path of a generator that the script built and put into a state dict."""
    return change.holder.kind is Kind.GENERATOR


def _identity(value: Any) -> object:
    """Return what a value has in common with its `detach()`, its `numpy()` or its shallow copy."""
    if is_plain_dense(value) and value.numel() and not value.is_meta:
        return (value.data_ptr(), value.nbytes) if value.is_cpu else tie_of(value)
    if isinstance(value, np.ndarray) and value.size:
        return value.ctypes.data, value.nbytes
    if isinstance(value, _SEQUENCES) and len(value) > _LONG and not is_constant(value[-1]):
        return len(value), id(value[0]), id(value[-1])
    if type(value) is dict and len(value) <= _MOST_SEARCHED and not are_constants(value.values()):
        return tuple(map(id, value.values()))
    return id(value)


def _shallow(found: Found) -> Members:
    value = found.value
    if not isinstance(value, (Mapping, *_SEQUENCES)):
        return ()
    if found.depth >= _SEARCHED_DEPTH or len(value) > _MOST_SEARCHED:
        return ()
    items = items_of(value)
    return () if only_scalars(items.values()) else items.items()
