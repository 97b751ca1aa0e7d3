"""The one traversal of plain data: every container that a save writes or a safe load makes."""

import copy
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeVar

import torch

from ckptmgr.index.paths import KeyPath

T = TypeVar("T")

Kind = type[T] | tuple[type[T], ...]
"""What `isinstance` takes."""

SCALARS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.Size})

_SEQUENCES = frozenset({list, tuple, set, frozenset, deque})
_MAPPINGS = frozenset({dict, OrderedDict, Counter, defaultdict})


@dataclass(frozen=True, eq=False, repr=False)
class Unknown:
    """Stands for an object whose class was not imported, with what the file says of it."""

    name: str
    arguments: tuple[object, ...] = ()
    state: Any = None

    def __repr__(self) -> str:
        return f"<{self.name}, not loaded>"


def walk(
    tree: object, kind: Kind[T], change: Callable[[KeyPath, T], object], path: KeyPath = ()
) -> object:
    """Return a copy of `tree` with `change(path, value)` for each value of a kind.

    A container that occurs twice is copied once, so what is shared stays so.
    """
    return _Walk(kind, change).visit(path, tree)


def leaves(tree: Any, kind: Kind[T], path: KeyPath = ()) -> list[tuple[KeyPath, T]]:
    """Return each value of a kind in `tree`, with its key path."""
    found: list[tuple[KeyPath, T]] = []
    walk(tree, kind, lambda path, value: found.append((path, value)), path)
    return found


def find(tree: Any, kind: Kind[T]) -> list[T]:
    """Return each value of a kind in `tree`, once."""
    found: dict[int, T] = {}
    walk(tree, kind, lambda _, value: found.setdefault(id(value), value))
    return [*found.values()]


def only_scalars(values: Iterable[object]) -> bool:
    """Tell, far faster than a loop could, whether a container needs no walk."""
    return SCALARS.issuperset(map(type, values))


def map_children(
    value: Any, change: Callable[[KeyPath, object], object], path: KeyPath = ()
) -> Any:
    """Return a copy of a container with `change(path, child)` for each child that is no scalar."""
    kind = type(value)
    if kind in _MAPPINGS:
        result = copy.copy(value) if kind is defaultdict else kind()
        for key, item in kind.items(value):  # a file may have given it an attribute `items`
            result[key if type(key) in SCALARS else change((*path, None), key)] = (
                item if type(item) in SCALARS else change((*path, key), item)
            )
    elif kind in _SEQUENCES:
        items = value
        if not only_scalars(value):
            items = [change((*path, index), item) for index, item in enumerate(value)]
        return deque(items, value.maxlen) if kind is deque else kind(items)
    elif kind is Unknown:
        return Unknown(value.name, *map_children((value.arguments, value.state), change, path))
    elif kind is Namespace or kind is SimpleNamespace:
        result = kind()
    else:
        return value
    if kind is not dict and getattr(value, "__dict__", None):  # such as a state dict's `_metadata`
        vars(result).update(map_children(vars(value), change, path))
    return result


class _Walk:
    def __init__(self, kind: type | tuple[type, ...], change: Callable[..., object]) -> None:
        self._kind, self._change = kind, change
        self._copies: dict[int, object] = {}

    def visit(self, path: KeyPath, value: object) -> object:
        if isinstance(value, self._kind):
            return self._change(path, value)
        if id(value) not in self._copies:
            self._copies[id(value)] = map_children(value, self.visit, path)
        return self._copies[id(value)]
