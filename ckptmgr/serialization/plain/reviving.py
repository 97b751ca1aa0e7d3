"""From plain data back to state, with the help of the live value that it is to replace."""

import copy
import sys
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from ckptmgr.index.paths import KeyPath
from ckptmgr.serialization.plain.buffers import as_array, as_bytes, as_element
from ckptmgr.serialization.plain.kinds import (
    FACTORIES,
    Note,
    is_record,
    is_wrapper_subclass,
    settings_of,
)
from ckptmgr.serialization.walk import (
    CONTAINERS,
    SCALARS,
    items_of,
    leaves,
    map_children,
    walk,
    with_items,
)

T = TypeVar("T")


_NESTING = ("again", "items")
"""The kinds of note that hold other notes."""

Reviver = Callable[[Any, Any, object], object]
"""Undoes one kind of conversion, given the plain value, the note's detail and the live value."""


def revive(value: object, notes: Iterable[Note], live: object = None) -> Any:
    """Undo `to_plain`. No class is imported: those that a file cannot name come from `live`."""
    return revive_with(_REVIVERS, value, notes, live)


def revive_with(
    revivers: Mapping[str, Reviver], value: object, notes: Iterable[Note], live: object = None
) -> Any:
    """Act on some kinds of note, and leave the rest of `value` as plain data."""
    reviving = _Reviving(revivers)
    return reviving.undo(value, reviving.sorted_by_path(notes), live)


def rebuild_subclass(inner: dict[str, Any], detail: Mapping[str, Any], live: Any) -> Any:
    """Return the tensor that `describe_subclass` described, around these inner tensors."""
    module, name = detail["class"]
    kind = _loaded_class(module, name, live)
    is_known = isinstance(kind, type) and issubclass(kind, torch.Tensor)
    if not is_known or not ("context" in detail or type(live) is kind):
        raise TypeError(f"it holds a {name}, and there is no live one to rebuild it from")
    context = None
    if type(live) is kind:
        _, context = live.__tensor_flatten__()
    if "context" in detail:
        saved, notes = detail["context"]
        context = revive(saved, notes, context)
    stride = torch.empty(detail["shape"], device="meta").stride()
    return kind.__tensor_unflatten__(inner, context, detail["shape"], stride)


def child_of(live: object, key: object) -> object:
    """Return what stands at `key` in a live container, or else something like it, or None."""
    if live is None:
        return None
    if isinstance(live, defaultdict) and key not in live and live.default_factory:
        return live.default_factory()
    if isinstance(live, Mapping):
        return live.get(key)
    if isinstance(live, list | tuple | deque):
        if not (live and isinstance(key, int)):
            return None
        return live[min(key, len(live) - 1)]
    if is_wrapper_subclass(live):
        return getattr(live, key, None) if isinstance(key, str) else None
    settings = settings_of(live)
    return settings.get(key) if isinstance(settings, Mapping) else None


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
    return _mapped(value, live, change, kind, {})


def _mapped(
    value: object,
    live: object,
    change: Callable[[T, object], object],
    kind: type[T],
    made: dict[int, object],
) -> object:
    """As a closure this would be a cycle, and keep device memory until the collector next runs."""
    if isinstance(value, kind):
        return change(value, live)
    if type(value) not in CONTAINERS:
        return value
    if id(value) not in made:
        inside = _with_quick_lookup(live)

        def visit(path: KeyPath, child: object) -> object:
            return _mapped(child, child_of(inside, path[0]), change, kind, made)

        made[id(value)] = map_children(value, visit)
    return made[id(value)]


def _with_quick_lookup(live: object) -> object:
    """Return a container for many calls of `child_of`. A deque is slow to index in its middle."""
    return list(live) if isinstance(live, deque) else live


@dataclass(slots=True)
class _Notes:
    """The notes at one key path, and those below it."""

    here: list[tuple[str, Any]] = field(default_factory=list)
    below: dict[object, "_Notes"] = field(default_factory=dict)


class _Reviving:
    """Undoes each conversion of a value once, however often the value occurs."""

    def __init__(self, revivers: Mapping[str, Reviver]) -> None:
        self._revivers = revivers
        self._with_items: dict[int, object] = {}
        self._revived: dict[object, object] = {}
        self._repeated: dict[int, _Notes] = {}
        self._held: list[object] = []  # so that no id is used again

    def sorted_by_path(self, notes: Iterable[Note]) -> _Notes:
        root = _Notes()
        for path, kind, detail in notes:
            if kind not in _NESTING and kind not in self._revivers:
                continue
            node = root
            for key in path:
                if key not in node.below:
                    node.below[key] = _Notes()
                node = node.below[key]
            if kind != "items":
                node.here.append((kind, detail))
                continue
            for position, own in enumerate(detail):
                if own:
                    node.below[position] = self._sorted_once(own)
        return root

    def _sorted_once(self, notes: list[Note]) -> _Notes:
        if id(notes) not in self._repeated:
            self._repeated[id(notes)] = self.sorted_by_path(notes)
        return self._repeated[id(notes)]

    def undo(self, value: object, notes: _Notes, live: object) -> object:
        if notes.below:
            if id(value) not in self._with_items:
                self._with_items[id(value)] = self._undo_items(value, notes, live)
            value = self._with_items[id(value)]
        for kind, detail in notes.here:
            if kind == "again":
                value = self.undo(value, self._sorted_once(detail), live)
            else:
                value = self._undo_one(value, kind, detail, live)
        return value

    def _undo_items(self, value: object, notes: _Notes, live: object) -> object:
        items = items_of(value)
        inside = _with_quick_lookup(live)
        changed = {}
        for key, below in notes.below.items():
            if key in items:  # a caller may have left some out
                changed[key] = self.undo(items[key], below, child_of(inside, key))
        self._held.append(value)
        return with_items(value, changed) if changed else value

    def _undo_one(self, value: object, kind: str, detail: object, live: object) -> object:
        if type(value) in SCALARS or kind == "enum":
            return self._revivers[kind](value, detail, live)
        # Arrays of two dtypes may have the same bytes.
        key = id(value), kind, repr(detail) if kind == "array" else None
        # A dataclass that has stayed a dict may yet meet a live one.
        if key not in self._revived or self._revived[key] is value:
            self._revived[key] = self._revivers[kind](value, detail, live)
            self._held.append(value)
        return self._revived[key]


def _loaded_class(module: str, qualified_name: str, live: object) -> Any:
    """Return what a name stands for among the classes that the script has imported, or None."""
    if type(live).__qualname__ == qualified_name:
        return type(live)
    kind: object = sys.modules.get(module)
    for part in qualified_name.split("."):
        kind = getattr(kind, "__dict__", {}).get(part)
    return kind


def _revive_defaultdict(value: Any, name: str, live: object) -> object:
    factory = FACTORIES.get(name) or getattr(live, "default_factory", None)
    return defaultdict(factory, value)


def _revive_enum(value: object, detail: tuple[str, str, str], live: object) -> object:
    module, qualified_name, member = detail
    kind = _loaded_class(module, qualified_name, live)
    if isinstance(kind, type) and issubclass(kind, Enum):
        return kind.__members__.get(member, value)
    return value


def _revive_keys(value: Any, changed: list[tuple[object, list[Note]]], live: object) -> object:
    example = None
    if isinstance(live, Mapping | set | frozenset):
        example = next(iter(live), None)
    keys = {key: revive(key, notes, example) for key, notes in changed}
    if isinstance(value, set):
        return {keys.get(key, key) for key in value}
    return type(value)({keys.get(key, key): item for key, item in value.items()})


def _revive_namedtuple(value: Any, name: tuple[str, str] | None, live: object) -> object:
    kind = type(live)
    if name is not None and not _is_namedtuple(kind, len(value)):
        kind = _loaded_class(*name, live)
    if not _is_namedtuple(kind, len(value)):
        return value
    return tuple.__new__(kind, value)  # type: ignore[type-var]


def _is_namedtuple(kind: object, length: int) -> bool:
    if not (isinstance(kind, type) and issubclass(kind, tuple)):
        return False
    fields = getattr(kind, "_fields", None)
    return fields is not None and len(fields) == length


def _revive_settings(value: Any, is_namespace: bool, live: object) -> object:
    if is_record(live) and not isinstance(live, Namespace):
        result = copy.copy(live)
        for key, item in value.items():
            with suppress(AttributeError):  # a field that a class with slots has lost
                object.__setattr__(result, key, item)
        return result
    return Namespace(**value) if is_namespace else value


_REVIVERS: dict[str, Reviver] = {
    "array": lambda value, dtype, live: as_array(value, dtype),
    "bytearray": lambda value, detail, live: as_bytes(value, bytearray),
    "bytes": lambda value, detail, live: as_bytes(value, bytes),
    "defaultdict": _revive_defaultdict,
    "deque": lambda value, maxlen, live: deque(value, maxlen),
    "element": lambda value, detail, live: as_element(value),
    "enum": _revive_enum,
    "frozenset": lambda value, detail, live: frozenset(value),
    "kept": lambda value, detail, live: live,
    "keys": _revive_keys,
    "namedtuple": _revive_namedtuple,
    "object": lambda value, detail, live: live,  # only a resume rebuilds one
    "path": lambda value, detail, live: Path(value),
    "scalar": lambda value, dtype, live: np.dtype(dtype).type(value),
    "settings": _revive_settings,
    "subclass": rebuild_subclass,
}
