"""Turns state into the types that `torch.load` accepts by default, and back.

Each conversion leaves a note, `(key path, kind, detail)`, from which `revive` undoes it.
"""

import copy
import dataclasses
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from enum import Enum
from functools import reduce
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from pydantic import BaseModel

from ckptmgr.errors import CheckpointError
from ckptmgr.index.paths import KeyPath, show_path
from ckptmgr.index.shards import PLAIN_TENSORS, ShardedTensor, as_sharded, is_sharded
from ckptmgr.index.tensors import why_unsavable
from ckptmgr.serialization.walk import leaves, only_scalars, walk

T = TypeVar("T")

Note = tuple[KeyPath, str, Any]

MAX_DEPTH = 50  # in pickle a level can count three times against the reader's limit
_MAX_INT_BITS = 2039  # past this, pickle needs an opcode that torch.load refuses
_ATOMS = {type(None), bool, float, complex, str, bytes, torch.Size, torch.dtype, torch.device}
_ATOMS |= {torch.layout, torch.qscheme}
_FACTORIES = {kind.__name__: kind for kind in (int, float, str, list, dict, set, deque, Counter)}


def to_plain(
    value: object, name: str, sharded: dict[int, ShardedTensor] | None = None
) -> tuple[Any, list[Note]]:
    """Return `value` with every container copied, and the notes. Tensors are not copied.

    `name` starts the key path in an error. Sharded tensors are refused unless `sharded` is given,
    which then collects a `ShardedTensor` for each of them, by id.
    """
    converter = _Converter(name, sharded)
    return converter.convert(value, ()), converter.notes


def is_record(value: object) -> bool:
    """Tell whether `value` is a dataclass or the like, which keeps its items as attributes."""
    kind = type(value)
    has_fields = hasattr(kind, "__dataclass_fields__") or hasattr(kind, "__attrs_attrs__")
    return has_fields or isinstance(value, Namespace | SimpleNamespace | BaseModel)


def is_wrapper_subclass(value: object) -> bool:
    """Tell whether `value` is a tensor that is made of other tensors, as torchao's are."""
    kind = type(value)
    return (
        kind not in PLAIN_TENSORS and hasattr(kind, "__tensor_flatten__") and not is_sharded(value)
    )


def describe_subclass(tensor: Any) -> dict[str, Any]:
    """Return all that `rebuild_subclass` needs beside the inner tensors, as plain data."""
    kind = type(tensor)
    detail = {"class": (kind.__module__, kind.__qualname__), "shape": tensor.shape}
    with suppress(CheckpointError):  # it then comes from the live tensor
        return detail | {"context": to_plain(tensor.__tensor_flatten__()[1], "context")}
    return detail


def rebuild_subclass(inner: dict[str, Any], detail: Mapping[str, Any], live: Any) -> Any:
    """Return the tensor that `describe_subclass` described, around these inner tensors."""
    kind = _loaded_class(detail["class"][0], detail["class"][1], live)
    is_known = isinstance(kind, type) and issubclass(kind, torch.Tensor)
    if not is_known or not ("context" in detail or type(live) is kind):
        raise TypeError(
            f"it holds a {detail['class'][1]}, and there is no live one to rebuild it from"
        )
    context = live.__tensor_flatten__()[1] if type(live) is kind else None
    if "context" in detail:
        context = revive(detail["context"][0], detail["context"][1], context)
    stride = torch.empty(detail["shape"], device="meta").stride()
    return kind.__tensor_unflatten__(inner, context, detail["shape"], stride)


def settings_of(value: object) -> Mapping[Any, object] | list[Any] | None:
    """Return the items of a config container, or None if `value` is not one."""
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    if isinstance(value, BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if fields := getattr(type(value), "__attrs_attrs__", None):
        return {field.name: getattr(value, field.name) for field in fields}
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and omegaconf.OmegaConf.is_config(value):
        try:
            items = omegaconf.OmegaConf.to_container(value, resolve=True)
        except omegaconf.errors.OmegaConfBaseException:  # an interpolation that has no value here
            items = omegaconf.OmegaConf.to_container(value)
        return items if isinstance(items, dict | list) else None
    return None


class _Converter:
    def __init__(self, name: str, sharded: dict[int, ShardedTensor] | None) -> None:
        self._name, self._sharded = name, sharded
        self.notes: list[Note] = []

    def convert(self, value: Any, path: KeyPath) -> Any:
        kind = type(value)
        if kind in _ATOMS or (kind is int and value.bit_length() <= _MAX_INT_BITS):
            return value
        if isinstance(value, torch.Tensor):
            if not (reason := why_unsavable(value)):
                return value
            if self._sharded is not None and is_wrapper_subclass(value):
                return self._subclass(value, path)
            if self._sharded is None or not is_sharded(value):
                raise self._refusal(path, reason)
            if id(value) not in self._sharded:
                self._sharded[id(value)] = self._as_sharded(value, path)
            return self._sharded[id(value)]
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

    def _as_sharded(self, tensor: object, path: KeyPath) -> ShardedTensor:
        if any(placement.is_partial() for placement in getattr(tensor, "placements", ())):
            raise self._refusal(path, "it is a DTensor that has yet to be reduced")
        sharded = as_sharded(tensor)
        for box, values in sharded.shards:
            if reason := why_unsavable(values):
                raise self._refusal(path, reason)
            if values.shape != box.sizes:
                raise self._refusal(path, "its local tensor is not the shard that it claims to be")
        return sharded

    def _subclass(self, tensor: Any, path: KeyPath) -> dict[str, object]:
        inner = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
        result = self._mapping(inner, path)
        self.notes.append((path, "subclass", describe_subclass(tensor)))
        return result

    def _mapping(self, value: Mapping[Any, object], path: KeyPath) -> dict[Any, object]:
        result: dict[object, Any] = {}
        if isinstance(value, Counter):
            result = Counter()
        elif isinstance(value, OrderedDict):
            result = OrderedDict()
            if type(value) is OrderedDict:  # a module's state has its versions in `_metadata`
                vars(result).update(to_plain(vars(value), show_path(self._name, path))[0])
        for key, item in zip(self._keys(value, path), value.values(), strict=True):
            result[key] = self.convert(item, (*path, key))
        if isinstance(value, defaultdict):
            factory = [name for name, kind in _FACTORIES.items() if kind is value.default_factory]
            self.notes.append((path, "defaultdict", factory[0] if factory else None))
        return result

    def _keys(self, keys: Iterable[object], path: KeyPath) -> list[object]:
        result, changed = list(keys), []
        for index, key in enumerate(result):
            if type(key) is not str and (type(key) is not int or key.bit_length() > _MAX_INT_BITS):
                plain, notes = to_plain(key, f"a key of {show_path(self._name, path)}")
                if not _is_key(plain):
                    raise self._refusal(path, f"one of its keys is a {type(key).__name__}")
                result[index] = plain
                if notes:
                    changed.append((plain, notes))
        if len(set(result)) != len(result):
            raise self._refusal(path, "two of its keys have the same plain value")
        if changed:
            self.notes.append((path, "keys", changed))
        return result

    def _sequence(self, value: Any, path: KeyPath) -> object:
        if only_scalars(value) and not _has_huge_int(value):
            items = list(value)
        else:
            items = [self.convert(item, (*path, index)) for index, item in enumerate(value)]
        if isinstance(value, deque):
            self.notes.append((path, "deque", value.maxlen))
        elif hasattr(value, "_fields"):
            self.notes.append((path, "namedtuple", None))
        return tuple(items) if isinstance(value, tuple) else items

    def _other(self, value: object, path: KeyPath) -> object:
        note: tuple[str, object]
        if isinstance(value, Enum):
            note = "enum", (type(value).__module__, type(value).__qualname__, value.name)
            result = to_plain(value.value, show_path(self._name, path))[0]
        elif isinstance(value, np.generic | np.ndarray):
            note = "array" if isinstance(value, np.ndarray) else "scalar", value.dtype.str
            result = self._numpy(value, path)
        elif isinstance(value, PurePath):
            note, result = ("path", None), str(value)
        elif (items := settings_of(value)) is not None:
            note, result = ("settings", isinstance(value, Namespace)), self.convert(items, path)
        elif isinstance(value, Mapping):
            return self._mapping(value, path)
        elif isinstance(value, bytearray):
            return bytearray(value)
        elif isinstance(value, str):
            return str.__str__(value)
        elif isinstance(value, float):
            return float(value)
        elif isinstance(value, int):
            if value.bit_length() > _MAX_INT_BITS:
                raise self._refusal(path, f"torch.load reads no int over {_MAX_INT_BITS} bits")
            return int(value)
        else:
            raise self._refusal(path, f"a {type(value).__qualname__} is not plain data")
        self.notes.append((path, note[0], note[1]))
        return result

    def _numpy(self, value: Any, path: KeyPath) -> object:
        dtype = value.dtype
        if (
            type(value).__name__ == "MaskedArray"
            or dtype.kind not in "biufcSU"
            or dtype.char in "gG"
        ):
            raise self._refusal(path, f"a {type(value).__name__} of {dtype} is not plain data")
        if dtype.kind in "SU" or isinstance(value, np.generic):
            return value.tolist()
        return torch.from_numpy(np.array(value, dtype=dtype.newbyteorder("=").str, order="C"))

    def _refusal(self, path: KeyPath, reason: str) -> CheckpointError:
        return CheckpointError(
            f"Cannot save {show_path(self._name, path)}: {reason}. Leave it out, or turn it into "
            "tensors, numbers, strings, lists and dicts."
        )


def _has_huge_int(values: Iterable[Any]) -> bool:
    return max(map(abs, filter(int.__instancecheck__, values)), default=0) >> _MAX_INT_BITS > 0


def _is_key(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_key, value))
    return type(value) is int or type(value) in _ATOMS


def revive(value: Any, notes: list[Note], live: object = None) -> Any:
    """Undo `to_plain`. No class is imported: those that a file cannot name come from `live`."""
    steps: dict[KeyPath, list[tuple[str, object]]] = {}
    for path, kind, detail in notes:
        for depth in range(len(path) + 1):
            steps.setdefault(path[:depth], [])
        steps[path].append((kind, detail))

    def visit(value: Any, live: object, path: KeyPath) -> Any:
        if path not in steps:
            return value
        if isinstance(value, dict):
            value = copy.copy(value)
            for key, item in value.items():
                value[key] = visit(item, child_of(live, key), (*path, key))
        elif type(value) in (list, tuple):
            items = enumerate(value)
            value = type(value)(visit(item, child_of(live, i), (*path, i)) for i, item in items)
        for kind, detail in steps[path]:
            value = _REVIVERS[kind](value, detail, live)
        return value

    return visit(value, live, ())


def child_of(live: object, key: object) -> object:
    """Return what stands at `key` in a live container, or None."""
    if isinstance(live, defaultdict) and key not in live and live.default_factory:
        return live.default_factory()
    if isinstance(live, list | tuple | deque):
        return live[min(key, len(live) - 1)] if live and isinstance(key, int) else None
    if is_wrapper_subclass(live):
        return getattr(live, key, None) if isinstance(key, str) else None
    items = live if isinstance(live, Mapping) else settings_of(live)
    return items.get(key) if isinstance(items, Mapping) else None


def _revive_array(value: object, dtype: str, live: object) -> object:
    return np.array(value.numpy() if isinstance(value, torch.Tensor) else value, dtype=dtype)


def _revive_defaultdict(value: Any, factory: str, live: object) -> object:
    return defaultdict(_FACTORIES.get(factory) or getattr(live, "default_factory", None), value)


def _loaded_class(module: str, qualified_name: str, live: object) -> Any:
    """Return what a name stands for among the classes that the script has imported, or None."""
    if type(live).__qualname__ == qualified_name:
        return type(live)
    kind: object = sys.modules.get(module)
    for part in qualified_name.split("."):
        kind = getattr(kind, "__dict__", {}).get(part)
    return kind


def _revive_enum(value: object, detail: tuple[str, str, str], live: object) -> object:
    module, qualified_name, member = detail
    kind = _loaded_class(module, qualified_name, live)
    is_enum = isinstance(kind, type) and issubclass(kind, Enum)
    return kind.__members__.get(member, value) if is_enum else value


def _revive_keys(value: Any, changed: list[tuple[object, list[Note]]], live: object) -> object:
    example = next(iter(live), None) if isinstance(live, Mapping | set | frozenset) else None
    keys = {key: revive(key, notes, example) for key, notes in changed}
    if isinstance(value, set):
        return {keys.get(key, key) for key in value}
    return type(value)({keys.get(key, key): item for key, item in value.items()})


def _revive_namedtuple(value: Any, detail: None, live: Any) -> object:
    return live._make(value) if hasattr(live, "_fields") and len(live) == len(value) else value


def _revive_settings(value: Any, is_namespace: bool, live: object) -> object:
    if is_record(live) and not isinstance(live, Namespace):
        result = copy.copy(live)
        for key, item in value.items():
            with suppress(AttributeError):  # a field that a class with slots has lost
                object.__setattr__(result, key, item)
        return result
    return Namespace(**value) if is_namespace else value


_REVIVERS: dict[str, Callable[[object, Any, object], object]] = {
    "array": _revive_array,
    "defaultdict": _revive_defaultdict,
    "deque": lambda value, maxlen, live: deque(value, maxlen),
    "enum": _revive_enum,
    "frozenset": lambda value, detail, live: frozenset(value),
    "keys": _revive_keys,
    "namedtuple": _revive_namedtuple,
    "path": lambda value, detail, live: Path(value),
    "replaced": lambda value, replacement, live: replacement,
    "scalar": lambda value, dtype, live: np.dtype(dtype).type(value),
    "settings": _revive_settings,
    "subclass": rebuild_subclass,
}


def replace_at(value: object, replacements: Iterable[tuple[KeyPath, object]]) -> object:
    """Return plain data with other values at some key paths."""
    return revive(value, [(path, "replaced", item) for path, item in replacements])


def tensors_in(value: object, path: KeyPath = ()) -> list[tuple[KeyPath, torch.Tensor]]:
    """Return each tensor in plain data, with its key path."""
    return leaves(value, torch.Tensor, path)


def map_tensors(
    value: object,
    live: object,
    change: Callable[[T, object], object],
    kind: type[T] = torch.Tensor,  # type: ignore[assignment]
) -> Any:
    """Return plain data with `change(tensor, what stands there in live)` for each tensor."""
    if live is None:
        return walk(value, kind, lambda _, tensor: change(tensor, None))
    return walk(value, kind, lambda path, tensor: change(tensor, reduce(child_of, path, live)))
