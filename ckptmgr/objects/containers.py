"""Copies and fills the script's own containers, dataclasses, tensors and arrays."""

import copy
from collections import deque
from collections.abc import Collection, Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ckptmgr.index.arrays import have_same_bits
from ckptmgr.index.paths import KeyPath
from ckptmgr.index.shards import is_plain_dense
from ckptmgr.index.tensors import tie_of
from ckptmgr.objects.claims import Claims
from ckptmgr.objects.packed import fill
from ckptmgr.objects.walk import item_at, items_of
from ckptmgr.serialization.plain import is_record
from ckptmgr.serialization.walk import SCALARS, only_scalars

_FILLED_IN_PLACE = (torch.Tensor, np.ndarray, MutableMapping, list, deque, set)
_ARRAYS = (torch.Tensor, np.ndarray)
_CLEARABLE = (MutableMapping, list, deque)


class Sharing(NamedTuple):
    """What a checkpoint says of the values that occur twice in a container."""

    is_recorded: bool = False
    """Whether two values that are apart in the file were apart at the save."""
    repointed: Collection[int] = ()
    """The ids of the live values whose places the saved run had given to others of its values."""


_UNRECORDED = Sharing()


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
    return _without(container, paths, {})


def _without(value: object, paths: Collection[KeyPath], copies: dict[object, object]) -> object:
    if not paths:
        return value
    if () in paths:
        return None
    key = id(value), *paths
    if key not in copies:
        changes = {}
        for first, rest in _by_first_key(paths).items():
            changes[first] = _without(item_at(value, (first,)), rest, copies)
        copies[key] = _changed(value, changes)
    return copies[key]


def with_live(value: object, live: object, paths: Collection[KeyPath]) -> object:
    """Put into a revived `value` what `live` has at some paths, and return it."""
    if not paths:
        return value
    if () in paths or not are_alike(live, value):
        return live
    changes = {}
    for key, rest in _by_first_key(paths).items():
        changes[key] = with_live(item_at(value, (key,)), item_at(live, (key,)), rest)
    return _updated(value, changes)


def write(live: object, value: object, claims: Claims, sharing: Sharing = _UNRECORDED) -> None:
    """Fill `live` with a revived `value`, and likewise whatever fits inside it, at any depth.

    What occurs twice in `value` is one object afterwards too.
    """
    if live is not value:
        writing = _Writing(claims, sharing)
        writing.find_homes(live, value)
        writing.restored(live, value)


class _Writing:
    """Gives each saved container a live one as its home, where one fits, and then fills them."""

    def __init__(self, claims: Claims, sharing: Sharing) -> None:
        self._claims = claims
        self._sharing = sharing
        self._homes: dict[int, object] = {}
        self._occupied: set[int] = set()
        self._searched: set[tuple[int, int]] = set()
        self._second_choices: list[tuple[object, object]] = []
        self._restored: dict[int, object] = {}

    def find_homes(self, live: object, value: object) -> None:
        """Choose all homes first, since only a later occurrence of a value may have one."""
        self._move_in(live, value)
        for pair in self._second_choices:  # which may grow meanwhile
            self._try_home(*pair)

    def restored(self, live: object, value: object) -> object:
        """Return what is to stand where `live` does."""
        if live is value or type(value) in SCALARS:
            return value
        home = self._homes.get(id(value))
        is_rival = live is not None and live is not home and _is_like(live, value)
        if is_rival and self._stays(live, value, home):
            return live
        if home is None and live is None and len(self._homes) == 1:
            return value  # nothing in it can have a home
        if id(value) not in self._restored:
            self._restored[id(value)] = value if home is None else home
            if home is None:
                self._restored[id(value)] = self._with_restored_items(live, value)
            else:
                self._fill(home, value)
        return self._restored[id(value)]

    def _move_in(self, live: object, value: object) -> None:
        self._homes[id(value)] = live
        self._occupied.add(id(live))
        self._look_inside(live, value)

    def _look_inside(self, live: object, value: object) -> None:
        old = items_of(live)
        if only_scalars(old.values()):
            return
        for key, item in items_of(value).items():
            if type(item) in SCALARS or key not in old or old[key] is item:
                continue
            if id(old[key]) in self._sharing.repointed:
                self._second_choices.append((old[key], item))
            else:
                self._try_home(old[key], item)

    def _try_home(self, live: object, value: object) -> None:
        if _are_alike_tuples(live, value):
            if (id(live), id(value)) not in self._searched:
                self._searched.add((id(live), id(value)))
                self._look_inside(live, value)
            return
        has_home = id(value) in self._homes or id(value) in self._claims.placed.final
        if not has_home and _can_take(live, value) and self._claims.claim(live):
            self._move_in(live, value)

    def _stays(self, live: Any, value: Any, home: object) -> bool:
        """Tell whether `live`, which fits, keeps its place though it is not the value's home."""
        if _is_same_view(live, value):
            return True
        if _cannot_be_replaced(live, value if home is None else home):
            if self._claims.claim(live):
                fill(live, value)
                return True
        elif home is not None or id(value) in self._claims.placed.final:
            return False
        elif self._sharing.is_recorded and id(live) in self._occupied:
            return False  # the two places had a value each at the save
        return _equal(live, value)

    def _fill(self, live: Any, value: Any) -> None:
        if isinstance(live, torch.Tensor):
            fill(live, value)
        elif isinstance(live, np.ndarray):
            live[...] = value
        elif isinstance(live, set):
            live.clear()
            live.update(value)
        elif isinstance(live, list | deque) and only_scalars(value):
            live.clear()
            live.extend(value)
        else:
            old = items_of(live)
            new = {key: self.restored(old.get(key), item) for key, item in items_of(value).items()}
            _replace_items(live, new)

    def _with_restored_items(self, live: object, value: object) -> object:
        if type(value) in _ARRAYS:
            return value
        old = items_of(live) if _are_alike_tuples(live, value) else {}
        changes = {}
        for key, item in items_of(value).items():
            restored = self.restored(old.get(key), item)
            if restored is not item:
                changes[key] = restored
        return _updated(value, changes) if changes else value


def _are_alike_tuples(live: object, value: object) -> bool:
    return isinstance(live, tuple) and type(live) is type(value) and len(live) == len(value)


def _is_like(live: Any, value: Any) -> bool:
    # An optimizer holds a parameter, so that alone is kept whatever its dtype.
    is_replaceable = isinstance(live, _ARRAYS) and not isinstance(live, torch.nn.Parameter)
    return fits(live, value) and (not is_replaceable or live.dtype == value.dtype)


def _can_take(live: object, value: object) -> bool:
    is_read_only = isinstance(live, np.ndarray) and not live.flags.writeable
    return _is_like(live, value) and not is_read_only


def _cannot_be_replaced(live: object, other: Any) -> bool:
    if isinstance(live, torch.nn.Parameter):
        return True
    return isinstance(live, torch.Tensor) and live.device != other.device


def _is_same_view(live: object, value: Any) -> bool:
    if isinstance(live, np.ndarray):
        return bool(live.__array_interface__ == value.__array_interface__)
    return is_plain_dense(live) and is_plain_dense(value) and tie_of(live) == tie_of(value)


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
    if isinstance(container, Mapping) and not isinstance(container, dict):
        return _updated(dict(container), changes)
    return _updated(copy.copy(container), changes)


def _updated(container: object, changes: Mapping[Any, object]) -> object:
    """Return a container with other items at some keys. Only a tuple is copied."""
    if isinstance(container, tuple):
        return _tuple_like(container, {**items_of(container), **changes}.values())
    if isinstance(container, list | deque):
        container.extend([None] * (max(changes) + 1 - len(container)))
    for key, item in changes.items():
        _set(container, key, item)
    return container


def _set(container: object, key: Any, item: object) -> None:
    if isinstance(container, _CLEARABLE):
        container[key] = item
    else:
        object.__setattr__(container, key, item)  # it may be frozen


def _tuple_like(pattern: object, items: Iterable[object]) -> object:
    return pattern._make(items) if hasattr(pattern, "_make") else tuple(items)


def _equal(live: object, value: Any) -> bool:
    if isinstance(live, np.ndarray):
        return fits(live, value) and have_same_bits(live, value)
    if isinstance(live, torch.Tensor) or isinstance(value, _ARRAYS):
        return fits(live, value) and bool((live == value).all())
    first = items_of(live)
    second = items_of(value)
    if first and second:
        return first.keys() == second.keys() and all(_equal(first[k], second[k]) for k in first)
    return bool(live == value)
