"""The general walk over live objects. It yields the objects themselves, and changes none of them.

Plain data, such as a checkpoint's tree, has its own walk in `serialization/`.
"""

import enum
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ckptmgr.index.paths import KeyPath
from ckptmgr.objects.internals import MODULE_INTERNALS, own_children, own_tensors
from ckptmgr.objects.wrappers import unwrap
from ckptmgr.serialization.plain import MAX_DEPTH, is_record, settings_of
from ckptmgr.serialization.walk import SCALARS, only_scalars

ATOMS = (type(None), bool, int, float, complex, enum.Enum, np.generic)
"""The values that have nothing inside them, apart from text."""

_LEAVES = (*ATOMS, str, bytes, set, frozenset, torch.Tensor, np.ndarray, type, types.ModuleType)
_SEQUENCES = (list, tuple, deque)
_BUFFERS = frozenset({bytes, np.ndarray, torch.Tensor})

Members = Iterable[tuple[Any, object]]
"""What lies directly inside a value, each with its key, index or attribute name."""


class Found(NamedTuple):
    """A value that a walk has reached, and the way to it."""

    value: Any
    key: object = None
    parent: "Found | None" = None
    position: int = 0
    """Its place among the parent's children."""
    depth: int = 0

    def way(self) -> list["Found"]:
        """Return each step from the root to here, without the root."""
        steps = []
        step = self
        while step.parent is not None:
            steps.append(step)
            step = step.parent
        return steps[::-1]

    @property
    def path(self) -> KeyPath:
        """The keys that lead from the root to here."""
        return tuple(step.key for step in self.way())

    @property
    def dotted_path(self) -> str:
        """The same keys, as a message shows them."""
        return ".".join(map(str, self.path))


def items_of(value: object) -> Mapping[Any, object]:
    """Return the items of a container, or the fields of a dataclass or the like. Else nothing."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if is_record(value) and not isinstance(value, nn.Module):
        fields = settings_of(value)
        if isinstance(fields, Mapping):
            return fields
    return {}


def item_at(value: object, path: KeyPath) -> Any:
    """Return what nested containers and dataclasses hold at a path, or None."""
    for key in path:
        if not isinstance(value, list | tuple | deque):
            value = items_of(value).get(key)
        elif isinstance(key, int) and key < len(value):
            value = value[key]
        else:
            return None
    return value


def members(value: object) -> Members:
    """Return the items of a container, or else the attributes of an object."""
    if isinstance(value, Mapping):
        return value.items()
    if hasattr(value, "_asdict"):
        return members(value._asdict())
    if isinstance(value, list | tuple | deque):
        return enumerate(value)
    return attributes(value).items()


def attributes(value: object) -> dict[str, object]:
    """Return what an object has in its slots and in its `__dict__`. None of its code runs."""
    found = {}
    for name, slot in _slots(type(value)):  # type: ignore[arg-type]
        with suppress(AttributeError):  # it has not been set
            found[name] = slot.__get__(value)
    if type(value).__dictoffset__:
        found.update(object.__getattribute__(value, "__dict__"))
    return found


def module_members(module: nn.Module) -> Members:
    """Return a module's own tensors, its children, and the attributes that its class has added."""
    bare = unwrap(module)
    added = [item for item in vars(bare).items() if item[0] not in MODULE_INTERNALS]
    return [*own_tensors(bare), *own_children(bare).items(), *added]


def children(found: Found) -> Members:
    """Return all that lies directly inside a value. A caller that wants less wraps this."""
    if isinstance(found.value, nn.Module):
        return module_members(found.value)
    return members(found.value)


def walk(
    root: object, children: Callable[[Found], Members] = children, *, every_path: bool = False
) -> Iterator[Found]:
    """Yield `root` and each value that `children` leads to, shallow ones first.

    An object is yielded wherever it occurs, but is entered only at its first path. With
    `every_path` it is entered at each path, unless that leads through the object itself.
    """
    pending = deque([Found(root)])
    entered: dict[int, object] = {}  # holds each, so that its id is not used again
    while pending:
        found = pending.popleft()
        yield found
        if isinstance(found.value, _LEAVES) or found.depth >= MAX_DEPTH:
            continue
        if id(found.value) in entered and (not every_path or _holds_itself(found)):
            continue
        entered[id(found.value)] = found.value
        for position, (key, value) in enumerate(children(found)):
            pending.append(Found(value, key, found, position, found.depth + 1))


def contents(
    container: object,
    is_wanted: Callable[[object], bool],
    *,
    enters_wanted: bool = True,
    every_path: bool = True,
) -> list[tuple[KeyPath, Any]]:
    """Return the wanted values in nested containers and dataclasses, in the order they stand in.

    The container itself may be one. No scalar is looked at. Without `every_path`, a container that
    occurs twice is entered only once.
    """
    search = _ContentsSearch(is_wanted, enters_wanted, every_path)
    search.visit(container, ())
    return search.wanted


@dataclass
class _ContentsSearch:
    is_wanted: Callable[[object], bool]
    enters_wanted: bool
    every_path: bool
    wanted: list[tuple[KeyPath, Any]] = field(default_factory=list)
    closed: dict[int, object] = field(default_factory=dict)
    """What need not be entered again. Each is held, so that its id is not used again."""

    def visit(self, value: object, path: KeyPath) -> None:
        if self.is_wanted(value):
            self.wanted.append((path, value))
            if not self.enters_wanted:
                return
        if type(value) in _BUFFERS or id(value) in self.closed or len(path) >= MAX_DEPTH:
            return
        items: Members
        if isinstance(value, _SEQUENCES):
            items = () if only_scalars(value) else enumerate(value)
        else:
            fields = items_of(value)
            items = () if only_scalars(fields.values()) else fields.items()
        self.closed[id(value)] = value
        count = len(self.wanted)
        for key, item in items:
            if type(item) not in SCALARS:
                self.visit(item, (*path, key))
        if self.every_path and len(self.wanted) > count:
            del self.closed[id(value)]


@lru_cache(4096)
def _slots(kind: type) -> list[tuple[str, types.MemberDescriptorType]]:
    return [
        (name, slot)
        for each in kind.__mro__
        if "__slots__" in vars(each)
        for name, slot in vars(each).items()
        if isinstance(slot, types.MemberDescriptorType) and not name.endswith("__")
    ]


def _holds_itself(found: Found) -> bool:
    parent = found.parent
    while parent is not None and parent.value is not found.value:
        parent = parent.parent
    return parent is not None
