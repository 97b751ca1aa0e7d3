"""The general walk over plain data: every container that a save writes or a safe load makes."""

import copy
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeVar

import torch

from ckptmgr.index.paths import KeyPath

T = TypeVar("T")

Kind = type[T] | tuple[type[T], ...]
"""What `isinstance` takes. It cannot be one of the scalars, which a walk passes over."""

SCALARS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.Size})

_SHORT = 64
_SEQUENCES = frozenset({list, tuple, set, frozenset, deque})
_INDEXED = (list, tuple, deque)
_MAPPINGS = frozenset({dict, OrderedDict, Counter, defaultdict})
_NAMESPACES = frozenset({Namespace, SimpleNamespace})


@dataclass(frozen=True, eq=False, repr=False)
class Unknown:
    """Stands for an object whose class was not imported, with what the file says of it."""

    name: str
    arguments: tuple[object, ...] = ()
    state: Any = None

    def __repr__(self) -> str:
        return f"<{self.name}, not loaded>"


CONTAINERS = _SEQUENCES | _MAPPINGS | _NAMESPACES | {Unknown}


def walk(
    tree: object, kind: Kind[T], change: Callable[[KeyPath, T], object], path: KeyPath = ()
) -> object:
    """Return a copy of `tree` with `change(path, value)` for each value of a kind.

    A container that occurs twice is copied once, so what is shared stays so.
    """
    return _Walk(kind, change).visit(path, tree)


def leaves(tree: object, kind: Kind[T], path: KeyPath = ()) -> list[tuple[KeyPath, T]]:
    """Return each value of a kind in `tree`, with its key path."""
    found: list[tuple[KeyPath, T]] = []
    walk(tree, kind, lambda path, value: found.append((path, value)), path)
    return found


def find(tree: object, kind: Kind[T]) -> list[T]:
    """Return each value of a kind in `tree`, once. This copies nothing."""
    found: dict[int, T] = {}
    _search([tree], kind, found, set())
    return list(found.values())


def without_repeats(
    tree: object, change_leaf: Callable[[object], object] = lambda leaf: leaf
) -> tuple[object, list[tuple[KeyPath, KeyPath]]]:
    """Return a copy of `tree` in which no container occurs twice, and the paths of those that did.

    Each later occurrence gives way to the path of the first, and is listed after that path. Short
    tuples of scalars do not count, since it is chance whether equal ones are one object.
    """
    first_paths: dict[int, KeyPath] = {}
    repeats: list[tuple[KeyPath, KeyPath]] = []

    def visit(path: KeyPath, value: Any) -> object:
        kind = type(value)
        if kind not in CONTAINERS:
            return change_leaf(value)
        if kind is tuple and len(value) <= _SHORT and only_scalars(value):
            return value
        if id(value) in first_paths:
            repeats.append((first_paths[id(value)], path))
            return Ellipsis, first_paths[id(value)]
        first_paths[id(value)] = path
        return map_children(value, visit, path)

    return visit((), tree), repeats


def replace_at(tree: object, replacements: Iterable[tuple[KeyPath, object]]) -> object:
    """Return a copy of `tree` with other values at some key paths.

    A container that occurs twice needs only one of its paths.
    """
    changes: dict[int, dict[object, object]] = defaultdict(dict)
    for (*way, last), replacement in replacements:
        container: Any = tree
        for key in way:
            container = container[key]
        changes[id(container)][last] = replacement
    copies: dict[int, object] = {}

    def visit(_: KeyPath, value: object) -> object:
        if id(value) not in copies:
            copied = map_children(value, visit)
            own = changes.get(id(value))
            copies[id(value)] = with_items(copied, own) if own else copied
        return copies[id(value)]

    return visit((), tree)


def only_scalars(values: Iterable[object]) -> bool:
    """Tell, far faster than a loop could, whether a container needs no walk."""
    return SCALARS.issuperset(map(type, values))


def children(value: Any) -> Collection[object]:
    """Return all that a container holds: its items, its keys and its attributes."""
    kind = type(value)
    inside: Collection[object] = ()
    if kind is dict:
        inside = [*value.values(), *value]
    elif kind in _SEQUENCES:
        inside = value
    elif kind in _MAPPINGS:  # a file may have given it an attribute `values`
        inside = [*kind.values(value), *value, *_attributes(value).values()]
    elif kind in _NAMESPACES:
        inside = _attributes(value).values()
    elif kind is Unknown:
        inside = value.arguments, value.state
    return inside


def items_of(value: object) -> Mapping[Any, object]:
    """Return what lies one step of a key path below `value`, by key or by position."""
    if isinstance(value, dict):
        return dict(type(value).items(value))  # a file may have given it an attribute `items`
    if isinstance(value, _INDEXED):
        return dict(enumerate(value))
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    return {}


def with_items(value: Any, changed: Mapping[Any, object]) -> object:
    """Return a copy of a container in which some of its `items_of` are others."""
    if isinstance(value, tuple):
        return tuple(map(changed.get, range(len(value)), value))
    result = copy.copy(value)
    items = vars(result) if isinstance(result, Namespace | SimpleNamespace) else result
    for key, item in changed.items():
        items[key] = item
    return result


def map_children(
    value: Any, change: Callable[[KeyPath, object], object], path: KeyPath = ()
) -> Any:
    """Return a copy of a container with `change(path, child)` for each child that is no scalar.

    Anything else is returned as it is. A key has no path of its own, so it gets the step None.
    """
    kind = type(value)
    if kind in _MAPPINGS:
        result = defaultdict(value.default_factory) if kind is defaultdict else kind()
        for key, item in kind.items(value):  # a file may have given it an attribute `items`
            if type(item) not in SCALARS:
                item = change((*path, key), item)
            if type(key) not in SCALARS:
                key = change((*path, None), key)
            result[key] = item
    elif kind in _SEQUENCES:
        items = value
        if not only_scalars(value):
            items = list(value)
            for position, item in enumerate(items):
                if type(item) not in SCALARS:
                    items[position] = change((*path, position), item)
        return deque(items, value.maxlen) if kind is deque else kind(items)
    elif kind in _NAMESPACES:
        result = kind()
    elif kind is Unknown:
        arguments, state = map_children((value.arguments, value.state), change, path)
        return Unknown(value.name, arguments, state)
    else:
        return value
    if kind is not dict and _attributes(value):
        vars(result).update(map_children(vars(value), change, path))
    return result


class _Walk:
    def __init__(self, kind: type | tuple[type, ...], change: Callable[..., object]) -> None:
        self._kind = kind
        self._change = change
        self._copies: dict[int, object] = {}

    def visit(self, path: KeyPath, value: object) -> object:
        if isinstance(value, self._kind):
            return self._change(path, value)
        if type(value) not in CONTAINERS:
            return value
        key = id(value)
        if key not in self._copies:
            self._copies[key] = map_children(value, self.visit, path)
        return self._copies[key]


def _attributes(value: object) -> dict[str, object]:
    """Return a container's attributes, such as a state dict's `_metadata`."""
    return getattr(value, "__dict__", {})


def _search(values: Iterable[object], kind: Kind[T], found: dict[int, T], seen: set[int]) -> None:
    for value in values:
        if type(value) in SCALARS:
            continue
        if isinstance(value, kind):
            found[id(value)] = value
        elif type(value) in CONTAINERS and id(value) not in seen:
            seen.add(id(value))
            inside = children(value)
            if not only_scalars(inside):
                _search(inside, kind, found, seen)
