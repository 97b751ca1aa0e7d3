"""Tensors, arrays and containers, restored in place because the script refers to them."""

import copy
from argparse import Namespace
from collections import Counter, deque
from collections.abc import (
    Callable,
    Collection,
    Iterable,
    Iterator,
    KeysView,
    Mapping,
    MutableMapping,
)
from functools import reduce
from typing import Any

import numpy as np
import torch

from ckptmgr.index.paths import KeyPath
from ckptmgr.index.shards import is_sharded
from ckptmgr.objects.handlers.base import Handler, bind_shards, own_copy
from ckptmgr.objects.loads import Mismatch
from ckptmgr.objects.metadata import ObjectMetadata
from ckptmgr.objects.packed import fill
from ckptmgr.objects.targets import Targets, can_stream
from ckptmgr.serialization.lazy import LazyTensor
from ckptmgr.serialization.plain import MAX_DEPTH, is_record, is_wrapper_subclass, settings_of
from ckptmgr.serialization.walk import only_scalars, walk

IN_PLACE_TYPES = (torch.Tensor, np.ndarray, MutableMapping, list, deque, set)
_KEYED = (MutableMapping, Namespace)


class Claims:
    """What one restore has written, so that an object with two names is written only once."""

    def __init__(self) -> None:
        self.reset([])
        self.count([])

    def count(self, registered: Iterable[torch.Tensor]) -> None:
        """Note the tensors of all registered objects, before any is bound."""
        self._uses = Counter(map(_storage_of, registered))

    def is_alone(self, tensor: torch.Tensor) -> bool:
        """Tell whether no other registered tensor shares this one's memory."""
        return self._uses[_storage_of(tensor)] == 1

    def reset(self, restored: Iterable[torch.Tensor]) -> None:
        """Start a restore in which these tensors have their values already."""
        self._storages = {_storage_of(tensor) for tensor in restored}
        self._written: dict[object, object] = {}  # holds each, so that its id is not used again

    def claim(self, live: object) -> bool:
        """Tell whether `live` is still free to be written, and note that it no longer is."""
        key: object = id(live)
        if isinstance(live, torch.Tensor) and (storage := _storage_of(live)) is not None:
            if storage in self._storages:
                return False
            key = storage, live.storage_offset()
        is_free = key not in self._written
        self._written[key] = live
        return is_free


class InPlaceHandler(Handler):
    """Restores an object, and whatever fits inside it at any depth, without replacing them."""

    def __init__(self, target: Any, claims: Claims) -> None:
        self._target, self._claims = target, claims
        self.apart: Collection[KeyPath] = ()
        """The paths of the objects in it that have their own handlers. `None` is saved there."""
        self._built: dict[KeyPath, set[object]] = {}
        self._removed: set[str] = set()

    def note_built(self) -> None:
        found = inside(self._target, lambda value: isinstance(value, _KEYED))
        self._built = {path: set(_keys(value)) for path, value in found}

    def capture(self) -> Any:
        return reduce(_without, self.apart, self._target)

    def describe(self) -> ObjectMetadata:
        """Name the script's keys that the run has removed, to tell them from keys that are new."""
        removed = set(self._removed)
        for path, keys in self._built.items():
            if isinstance(now := reduce(_child, path, self._target), _KEYED):
                removed.update(repr((*path, key)) for key in keys - _keys(now))
        return {"removed": sorted(removed)}

    def parameters(self) -> Iterable[tuple[str, torch.Tensor]]:
        found = inside(self.capture(), torch.is_tensor)
        return [(".".join(map(str, path)), tensor) for path, tensor in found]

    def bind(self, saved: object, metadata: ObjectMetadata, targets: Targets) -> Any:
        arrays = {path for path, kind, _ in metadata.get("types", []) if kind == "array"}

        def target(path: KeyPath, value: LazyTensor) -> object:
            live = reduce(_child, path, self._target)
            is_alike = can_stream(value, live) and live.dtype == value.dtype and path not in arrays
            if is_alike and self._claims.is_alone(live):
                return targets.stream(value, live)
            return bind_shards(targets, value, live)

        return walk(saved, LazyTensor, target)

    def prepare(self, saved: object, metadata: ObjectMetadata) -> Callable[[], object]:
        target = self.capture()
        value = own_copy(saved, metadata.get("types", []), target)
        if not (_fits(target, value) or (isinstance(target, tuple) and isinstance(value, tuple))):
            raise Mismatch(f"expected {_summary(target)}, found {_summary(value)}")
        kept = {*self.apart, *self._gained(value, metadata)}
        # An optimizer holds a parameter, so replacing or dropping one would go unnoticed.
        for path, live in inside(target, lambda item: isinstance(item, torch.nn.Parameter)):
            found = reduce(_child, path, value)
            if not _fits(live, found) and kept.isdisjoint(_beginnings(path)):
                key = ".".join(map(str, path))
                raise Mismatch(f"expected {_summary(live)} at {key}, found {_summary(found)}")
        for path in kept:
            value = _with(value, self._target, path)

        def load() -> None:
            self._removed = set(metadata.get("removed", ()))
            self._claims.claim(self._target)
            self._write(self._target, value)

        return load

    def _gained(self, value: object, metadata: ObjectMetadata) -> Iterator[KeyPath]:
        """Yield the keys that the script has and the saved run never had."""
        if "removed" not in metadata:  # the file cannot tell
            return
        removed = set(metadata["removed"])
        for path, keys in self._built.items():
            saved, live = reduce(_child, path, value), reduce(_child, path, self._target)
            if isinstance(saved, _KEYED) and isinstance(live, _KEYED):
                # Numeric keys are data and not new settings, if the file has other keys instead.
                has_others = not _keys(saved) <= keys
                yield from (
                    (*path, key)
                    for key in _keys(live)
                    if key in keys and key not in _keys(saved) and repr((*path, key)) not in removed
                    if not (has_others and str(key)[:1].isdigit())
                )

    def _restored(self, live: Any, value: object) -> object:
        """Restore `value` into `live` and return `live`. If it does not fit, return `value`."""
        if live is value:
            return live
        is_array = isinstance(live, torch.Tensor | np.ndarray)
        same_dtype = not is_array or live.dtype == getattr(value, "dtype", None)
        if isinstance(live, tuple) and type(live) is type(value) and len(live) == len(value):
            return _like(live, map(self._restored, live, value))
        if not _fits(live, value) or not (same_dtype or isinstance(live, torch.nn.Parameter)):
            return value
        if not self._claims.claim(live):
            return live if _equal(live, value) else value
        self._write(live, value)
        return live

    def _write(self, live: object, value: Any) -> None:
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
            old = _items(live)
            new = {key: self._restored(old.get(key), item) for key, item in _items(value).items()}
            if isinstance(live, MutableMapping | list | deque) or hasattr(live, "__dict__"):
                _drop_others(live, new)
            if isinstance(live, list | deque):
                live.extend(new.values())
            elif not isinstance(live, tuple):
                for key, item in new.items():
                    _set(live, key, item)


def inside(
    value: object,
    is_wanted: Callable[[object], bool],
    path: KeyPath = (),
    parents: tuple[int, ...] = (),
) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the wanted values inside containers and dataclasses: the live ones, not copies."""
    if is_wanted(value):
        yield path, value
    if isinstance(value, list | tuple | deque) and only_scalars(value):
        return
    items = _items(value)
    if len(path) < MAX_DEPTH and id(value) not in parents and not only_scalars(items.values()):
        for key, item in items.items():
            yield from inside(item, is_wanted, (*path, key), (*parents, id(value)))


def _child(value: object, key: object) -> object:
    if isinstance(value, list | tuple | deque):
        return value[key] if isinstance(key, int) and key < len(value) else None
    return (value if isinstance(value, Mapping) else _items(value)).get(key)


def _keys(value: Mapping[object, object] | Namespace) -> KeysView[object]:
    return (vars(value) if isinstance(value, Namespace) else value).keys()


def _items(value: object) -> dict[Any, object]:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    is_fields = is_record(value) and not isinstance(value, torch.nn.Module)
    return dict(settings_of(value) or {}) if is_fields else {}


def _set(container: object, key: Any, item: object) -> None:
    if isinstance(container, MutableMapping | list | deque):
        container[key] = item
    else:
        object.__setattr__(container, key, item)  # it may be frozen


def _drop_others(live: object, new: Mapping[object, object]) -> None:
    if isinstance(live, MutableMapping | list | deque):
        live.clear()
    else:
        for key in _items(live).keys() - new.keys():
            del vars(live)[key]


def _like(pattern: object, items: Iterable[object]) -> object:
    return pattern._make(items) if hasattr(pattern, "_make") else tuple(items)


def _changed(container: object, key: Any, item: object) -> object:
    """Return a copy of a container with another item at one key."""
    if isinstance(container, tuple):
        return _like(container, (_items(container) | {key: item}).values())
    result = copy.copy(container) if not isinstance(container, Mapping) else _copy_of(container)
    if isinstance(result, list | deque):
        result.extend([None] * (key + 1 - len(result)))
    _set(result, key, item)
    return result


def _copy_of(mapping: Mapping[object, object]) -> object:
    return copy.copy(mapping) if isinstance(mapping, dict) else dict(mapping)


def _without(container: object, path: KeyPath) -> object:
    if not path:
        return None
    return _changed(container, path[0], _without(_child(container, path[0]), path[1:]))


def _with(value: object, live: object, path: KeyPath) -> object:
    """Return `value` with what `live` has at a path."""
    if not path or not (
        _fits(live, value) or (isinstance(live, tuple) and isinstance(value, tuple))
    ):
        return live
    key = path[0]
    return _changed(value, key, _with(_child(value, key), _child(live, key), path[1:]))


def _beginnings(path: KeyPath) -> Iterator[KeyPath]:
    return (path[:length] for length in range(len(path) + 1))


def _storage_of(tensor: torch.Tensor) -> object:
    if tensor.layout is not torch.strided or torch.nn.parameter.is_lazy(tensor):
        return None
    if is_sharded(tensor) or is_wrapper_subclass(tensor):  # these have no storage of their own
        return id(tensor)
    return tensor.device, tensor.untyped_storage().data_ptr()


def _summary(value: Any) -> str:
    is_array = isinstance(value, torch.Tensor | np.ndarray)
    return f"a {type(value).__name__}" + (f" of shape {tuple(value.shape)}" if is_array else "")


def _fits(live: object, value: object) -> bool:
    for kind in (torch.Tensor, np.ndarray):
        if isinstance(live, kind):
            return isinstance(value, kind) and live.shape == value.shape
    if is_record(live) and not isinstance(live, MutableMapping):
        return type(live) is type(value)
    kinds: tuple[Any, ...] = (MutableMapping, (list, deque), set)
    return any(isinstance(live, kind) and isinstance(value, kind) for kind in kinds)


def _equal(live: object, value: Any) -> bool:
    if isinstance(live, torch.Tensor | np.ndarray) or isinstance(value, torch.Tensor | np.ndarray):
        return _fits(live, value) and bool((live == value).all())
    if (first := _items(live)) and (second := _items(value)):
        return first.keys() == second.keys() and all(_equal(first[k], second[k]) for k in first)
    return bool(live == value)
