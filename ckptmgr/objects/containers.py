"""Copies and fills the script's own containers, dataclasses, tensors and arrays."""

import copy
from collections import deque
from collections.abc import Collection, Iterable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from ckptmgr.index.paths import KeyPath
from ckptmgr.objects.claims import Claims
from ckptmgr.objects.packed import fill
from ckptmgr.objects.walk import item_at, items_of
from ckptmgr.serialization.plain import is_record
from ckptmgr.serialization.walk import only_scalars

_FILLED_IN_PLACE = (torch.Tensor, np.ndarray, MutableMapping, list, deque, set)
_ARRAYS = (torch.Tensor, np.ndarray)
_CLEARABLE = (MutableMapping, list, deque)


def can_fill(value: object) -> bool:
    """Tell whether a value is data that can take other contents, and stay the same object."""
    return isinstance(value, _FILLED_IN_PLACE) or is_record(value)


def is_container(value: object) -> bool:
    """Tell whether a value can be filled, or is a tuple, whose items may be."""
    return can_fill(value) or isinstance(value, tuple)


def fits(live: object, value: object) -> bool:
    """Tell whether `live` can be filled with `value`."""
    for array in _ARRAYS:
        if isinstance(live, array):
            return isinstance(value, array) and live.shape == value.shape
    if isinstance(live, MutableMapping):
        return isinstance(value, MutableMapping)
    if is_record(live):
        return type(live) is type(value)
    if isinstance(live, list | deque):
        return isinstance(value, list | deque)
    return isinstance(live, set) and isinstance(value, set)


def are_alike(live: object, value: object) -> bool:
    """Tell whether `value` fits `live`, or both are tuples."""
    return fits(live, value) or (isinstance(live, tuple) and isinstance(value, tuple))


def without(container: object, paths: Collection[KeyPath]) -> object:
    """Return a container with None at some paths. Only what lies on the way to them is copied."""
    if not paths:
        return container
    if () in paths:
        return None
    changes = {}
    for key, rest in _by_first_key(paths).items():
        changes[key] = without(item_at(container, (key,)), rest)
    return _changed(container, changes)


def with_live(value: object, live: object, paths: Collection[KeyPath]) -> object:
    """Return `value` with what `live` has at some paths."""
    if not paths:
        return value
    if () in paths or not are_alike(live, value):
        return live
    changes = {}
    for key, rest in _by_first_key(paths).items():
        changes[key] = with_live(item_at(value, (key,)), item_at(live, (key,)), rest)
    return _changed(value, changes)


def write(live: object, value: Any, claims: Claims) -> None:
    """Fill `live` with `value`, and likewise whatever fits inside it, at any depth."""
    if isinstance(live, torch.Tensor):
        fill(live, value)
    elif isinstance(live, np.ndarray):
        live[...] = value
    elif isinstance(live, set):
        live.clear()
        live.update(value)
    elif isinstance(live, list | deque) and live is not value and only_scalars(value):
        live.clear()
        live.extend(value)
    else:
        old = items_of(live)
        new = {key: _restored(old.get(key), item, claims) for key, item in items_of(value).items()}
        _replace_items(live, new)


def _restored(live: Any, value: Any, claims: Claims) -> object:
    """Fill `live` with `value` and return `live`. If it does not fit, return `value`."""
    if live is value:
        return live
    if isinstance(live, tuple) and type(live) is type(value) and len(live) == len(value):
        items = [_restored(old, new, claims) for old, new in zip(live, value, strict=True)]
        return _tuple_like(live, items)
    if not fits(live, value):
        return value
    # An optimizer holds a parameter, so that alone is kept whatever its dtype.
    is_replaceable = isinstance(live, _ARRAYS) and not isinstance(live, torch.nn.Parameter)
    if is_replaceable and live.dtype != value.dtype:
        return value
    if claims.claim(live):
        write(live, value, claims)
        return live
    return live if _equal(live, value) else value


def _replace_items(live: object, new: Mapping[object, object]) -> None:
    if isinstance(live, tuple):
        return
    if isinstance(live, _CLEARABLE):
        live.clear()
    elif hasattr(live, "__dict__"):
        for key in items_of(live).keys() - new.keys():
            del vars(live)[key]
    if isinstance(live, list | deque):
        live.extend(new.values())
        return
    for key, item in new.items():
        _set(live, key, item)


def _by_first_key(paths: Iterable[KeyPath]) -> dict[object, list[KeyPath]]:
    groups: dict[object, list[KeyPath]] = {}
    for path in paths:
        groups.setdefault(path[0], []).append(path[1:])
    return groups


def _changed(container: object, changes: Mapping[Any, object]) -> object:
    """Return a copy of a container with other items at some keys."""
    if isinstance(container, tuple):
        return _tuple_like(container, {**items_of(container), **changes}.values())
    result: object
    if isinstance(container, Mapping) and not isinstance(container, dict):
        result = dict(container)
    else:
        result = copy.copy(container)
    if isinstance(result, list | deque):
        result.extend([None] * (max(changes) + 1 - len(result)))
    for key, item in changes.items():
        _set(result, key, item)
    return result


def _set(container: object, key: Any, item: object) -> None:
    if isinstance(container, _CLEARABLE):
        container[key] = item
    else:
        object.__setattr__(container, key, item)  # it may be frozen


def _tuple_like(pattern: object, items: Iterable[object]) -> object:
    return pattern._make(items) if hasattr(pattern, "_make") else tuple(items)


def _equal(live: object, value: Any) -> bool:
    if isinstance(live, _ARRAYS) or isinstance(value, _ARRAYS):
        return fits(live, value) and bool((live == value).all())
    first = items_of(live)
    second = items_of(value)
    if first and second:
        return first.keys() == second.keys() and all(_equal(first[k], second[k]) for k in first)
    return bool(live == value)
