"""From state to plain data."""

from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from sys import intern
from typing import Any

import numpy as np
import torch

from ckptmgr.errors import CheckpointError
from ckptmgr.index.arrays import Array, as_tensor, is_numeric
from ckptmgr.index.paths import KeyPath, show_path
from ckptmgr.index.shards import PLAIN_TENSORS, ShardedTensor, as_sharded, is_sharded
from ckptmgr.index.tensors import why_unsavable
from ckptmgr.serialization.plain.buffers import describe_dtype
from ckptmgr.serialization.plain.folding import LONG, LongSequence, folded
from ckptmgr.serialization.plain.kinds import FACTORIES, Note, is_wrapper_subclass, settings_of
from ckptmgr.serialization.walk import SCALARS, only_scalars

MAX_DEPTH = 50  # in pickle a level can count three times against the reader's limit

_MAX_INT_BITS = 2039  # past this, pickle needs an opcode that torch.load refuses
_ATOMS = (SCALARS - {int}) | {complex, torch.device, torch.layout, torch.qscheme}
_ONLY_TEXT = frozenset({str})

# Bytes and arrays of text are what `torch.load` gives back only if they lie in the pickle, which
# every rank holds several times over. So only short ones do, and the first of the longer ones.
_SHORT_BYTES = 256
_MOST_PICKLED_BYTES = 1 << 20


def to_plain(
    value: object, name: str, sharded: dict[int, ShardedTensor] | None = None
) -> tuple[Any, list[Note]]:
    """Return `value` with every container copied, and the notes. What is shared stays so.

    Tensors are not copied, and arrays become tensors over the same memory.

    `name` starts the key path in an error. Sharded tensors are refused unless `sharded` is given,
    which then collects a `ShardedTensor` for each of them, by id.
    """
    converter = _Converter(name, sharded)
    plain = converter.convert(value, ())
    return plain, folded(converter.notes, converter.long_sequences)


def describe_subclass(tensor: Any) -> dict[str, Any]:
    """Return all that `rebuild_subclass` needs beside the inner tensors, as plain data."""
    kind = type(tensor)
    detail = {"class": (kind.__module__, kind.__qualname__), "shape": tensor.shape}
    with suppress(CheckpointError):  # it then comes from the live tensor
        _, context = tensor.__tensor_flatten__()
        detail["context"] = to_plain(context, "context")
    return detail


@dataclass(slots=True)
class _Converted:
    """A value that may occur again."""

    original: object
    """It is held, so that its id is not used again."""
    plain: object
    depth: int
    first_note: int
    note_count: int
    own_notes: list[Note] | None = None
    """Its notes with paths that begin at itself, once it has occurred again."""


class _Converter:
    def __init__(self, name: str, sharded: dict[int, ShardedTensor] | None) -> None:
        self._name = name
        self._sharded = sharded
        self._converted: dict[int, _Converted] = {}
        self._pickled_bytes = 0
        self.notes: list[Note] = []
        self.long_sequences: list[LongSequence] = []

    def convert(self, value: Any, path: KeyPath) -> Any:
        kind = type(value)
        if kind in _ATOMS or (kind is int and value.bit_length() <= _MAX_INT_BITS):
            return value
        if kind is bytes and len(value) < _SHORT_BYTES:
            return value
        if id(value) in self._converted:
            return self._again(self._converted[id(value)], path)
        first_note = len(self.notes)
        plain = self._first_time(value, path)
        note_count = len(self.notes) - first_note
        self._converted[id(value)] = _Converted(value, plain, len(path), first_note, note_count)
        return plain

    def _again(self, converted: _Converted, path: KeyPath) -> object:
        """Each occurrence gets a note, since a load may take some key paths and leave others."""
        if converted.note_count == 1:
            first_path, kind, detail = self.notes[converted.first_note]
            self.notes.append((path + first_path[converted.depth :], kind, detail))
        elif converted.note_count:
            self.notes.append((path, "again", self._own_notes(converted)))
        return converted.plain

    def _own_notes(self, converted: _Converted) -> list[Note]:
        if converted.own_notes is None:
            notes = self.notes[converted.first_note : converted.first_note + converted.note_count]
            depth = converted.depth
            converted.own_notes = [(path[depth:], kind, detail) for path, kind, detail in notes]
        return converted.own_notes

    def _first_time(self, value: object, path: KeyPath) -> object:
        if isinstance(value, np.ndarray):
            return self._array(value, path)
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if len(path) > MAX_DEPTH:
            raise self._refusal(path[:4], f"it holds itself, or nests over {MAX_DEPTH} deep")
        if isinstance(value, dict):
            return self._mapping(value, path)
        if isinstance(value, list | tuple | deque):
            return self._sequence(value, path)
        if isinstance(value, set | frozenset):
            members = set(self._keys(value, path))
            if isinstance(value, frozenset):
                self.notes.append((path, "frozenset", None))
            return members
        return self._other(value, path)

    def _tensor(self, tensor: torch.Tensor, path: KeyPath) -> object:
        reason = why_unsavable(tensor)
        if reason is None:
            return tensor
        if self._sharded is not None and is_wrapper_subclass(tensor):
            return self._subclass(tensor, path)
        if self._sharded is None or not is_sharded(tensor):
            raise self._refusal(path, reason)
        if id(tensor) not in self._sharded:
            self._sharded[id(tensor)] = self._as_sharded(tensor, path)
        return self._sharded[id(tensor)]

    def _as_sharded(self, tensor: torch.Tensor, path: KeyPath) -> ShardedTensor:
        if any(placement.is_partial() for placement in getattr(tensor, "placements", ())):
            raise self._refusal(path, "it is a DTensor that has yet to be reduced")
        sharded = as_sharded(tensor)
        for box, values in sharded.shards:
            reason = why_unsavable(values)
            if reason is not None:
                raise self._refusal(path, reason)
            if values.shape != box.sizes:
                raise self._refusal(path, "its local tensor is not the shard that it claims to be")
        return sharded

    def _subclass(self, tensor: Any, path: KeyPath) -> dict[str, object]:
        names, _ = tensor.__tensor_flatten__()
        result = self._mapping({name: getattr(tensor, name) for name in names}, path)
        self.notes.append((path, "subclass", describe_subclass(tensor)))
        return result

    def _mapping(self, value: Mapping[Any, Any], path: KeyPath) -> dict[Any, object]:
        result = {} if type(value) is dict else self._empty_like(value, path)
        for key, item in zip(self._keys(value, path), value.values(), strict=True):
            if type(item) in PLAIN_TENSORS and why_unsavable(item) is None:  # as nearly all are
                result[key] = item
            else:
                result[key] = self.convert(item, (*path, key))
        if isinstance(value, defaultdict):
            self.notes.append((path, "defaultdict", _name_of_factory(value.default_factory)))
        return result

    def _empty_like(self, value: Mapping[Any, object], path: KeyPath) -> dict[Any, Any]:
        if isinstance(value, Counter):
            return Counter()
        if not isinstance(value, OrderedDict):
            return {}
        result: OrderedDict[object, object] = OrderedDict()
        if type(value) is OrderedDict:  # a module's state has its versions in `_metadata`
            attributes, _ = to_plain(vars(value), show_path(self._name, path))
            vars(result).update(attributes)
        return result

    def _keys(self, keys: Collection[object], path: KeyPath) -> Collection[object]:
        if _ONLY_TEXT.issuperset(map(type, keys)):
            return keys
        result = []
        changed = []
        for key in keys:
            is_small_int = type(key) is int and key.bit_length() <= _MAX_INT_BITS
            if is_small_int or type(key) in (str, bytes):
                result.append(key)
                continue
            plain, notes = to_plain(key, f"a key of {show_path(self._name, path)}")
            if not _is_key(plain):
                raise self._refusal(path, f"one of its keys is a {type(key).__name__}")
            result.append(plain)
            if notes:
                changed.append((plain, notes))
        if len(set(result)) != len(result):
            raise self._refusal(path, "two of its keys have the same plain value")
        if changed:
            self.notes.append((path, "keys", changed))
        return result

    def _sequence(self, value: Collection[object], path: KeyPath) -> object:
        if only_scalars(value) and not _has_huge_int(value):
            items = list(value)
        else:
            first_note = len(self.notes)
            items = [self.convert(item, (*path, index)) for index, item in enumerate(value)]
            # A load may renumber an optimizer's groups, and their notes with them.
            if len(items) >= LONG and path != ("param_groups",):
                notes = range(first_note, len(self.notes))
                self.long_sequences.append(LongSequence(path, len(items), notes))
        if isinstance(value, deque):
            self.notes.append((path, "deque", value.maxlen))
        elif hasattr(value, "_fields"):
            self.notes.append((path, "namedtuple", _name_of_class(type(value))))
        return tuple(items) if isinstance(value, tuple) else items

    def _other(self, value: object, path: KeyPath) -> object:
        if isinstance(value, Enum):
            plain, _ = to_plain(value.value, show_path(self._name, path))
            return self._noted(plain, path, "enum", _name_of_member(type(value), value.name))
        if isinstance(value, np.generic):
            return self._numpy_scalar(value, path)
        if isinstance(value, bytes | bytearray):
            return self._bytes(value, path)
        if isinstance(value, PurePath):
            return self._noted(str(value), path, "path", None)
        settings = settings_of(value)
        if settings is not None:
            plain = self.convert(settings, path)
            return self._noted(plain, path, "settings", isinstance(value, Namespace))
        if isinstance(value, Mapping):
            return self._mapping(value, path)
        return self._as_builtin(value, path)

    def _as_builtin(self, value: object, path: KeyPath) -> object:
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, float):
            return float(value)
        if not isinstance(value, int):
            raise self._refusal(path, f"a {type(value).__qualname__} is not plain data")
        if value.bit_length() > _MAX_INT_BITS:
            raise self._refusal(path, f"torch.load reads no int over {_MAX_INT_BITS} bits")
        return int(value)

    def _array(self, array: Array, path: KeyPath) -> object:
        dtype = array.dtype
        description = describe_dtype(dtype)
        if description is None or type(array).__name__ == "MaskedArray":
            raise self._refusal(path, f"a {type(array).__name__} of {dtype} is not plain data")
        self.notes.append((path, "array", description))
        if dtype.kind in "SU" and self._fits_in_pickle(array.nbytes):
            return array.tolist()
        return as_tensor(array)

    def _numpy_scalar(self, value: np.generic, path: KeyPath) -> object:
        if is_numeric(value.dtype) or value.dtype.kind in "SU":
            return self._noted(value.item(), path, "scalar", intern(value.dtype.str))
        return self._noted(self._array(np.array(value), path), path, "element", None)

    def _bytes(self, value: bytes | bytearray, path: KeyPath) -> object:
        kind = bytes if isinstance(value, bytes) else bytearray
        if self._fits_in_pickle(len(value)):
            return kind(value)
        return self._noted(as_tensor(value), path, kind.__name__, None)

    def _fits_in_pickle(self, size: int) -> bool:
        if size < _SHORT_BYTES:
            return True
        if self._pickled_bytes + size > _MOST_PICKLED_BYTES:
            return False
        self._pickled_bytes += size
        return True

    def _noted(self, plain: object, path: KeyPath, kind: str, detail: object) -> object:
        self.notes.append((path, kind, detail))
        return plain

    def _refusal(self, path: KeyPath, reason: str) -> CheckpointError:
        return CheckpointError(
            f"Cannot save {show_path(self._name, path)}: {reason}. Leave it out, or turn it into "
            "tensors, numbers, strings, lists and dicts."
        )


@lru_cache(256)  # so that a buffer's many notes have one in common
def _name_of_class(kind: type) -> tuple[str, str]:
    return kind.__module__, kind.__qualname__


@lru_cache(256)
def _name_of_member(kind: type, name: str) -> tuple[str, str, str]:
    return *_name_of_class(kind), name


def _name_of_factory(factory: object) -> str | None:
    for name, known in FACTORIES.items():
        if known is factory:
            return name
    return None


def _has_huge_int(values: Iterable[Any]) -> bool:
    ints = filter(int.__instancecheck__, values)
    return max(map(int.bit_length, ints), default=0) > _MAX_INT_BITS


def _is_key(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_key, value))
    return type(value) in (int, bytes) or type(value) in _ATOMS
