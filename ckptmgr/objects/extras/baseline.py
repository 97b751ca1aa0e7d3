"""One registered object as the script built it.

Each thing in it that can change has a `Node`, under the first path that led to it. That path is its
name in a checkpoint, wherever training moves it, and means the same thing at the next launch.
"""

import copy
import math
import weakref
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from ckptmgr.index.paths import KeyPath
from ckptmgr.index.patterns import KeyPatterns
from ckptmgr.index.shards import is_sharded
from ckptmgr.index.tensors import why_unsavable
from ckptmgr.objects.extras.groups import sizes_of
from ckptmgr.objects.extras.keys import (
    dotted,
)
from ckptmgr.objects.extras.members import attributes_of, is_buffer, items_in, metric_states
from ckptmgr.objects.extras.places import Places
from ckptmgr.objects.extras.prints import Print, take_prints
from ckptmgr.objects.handler import Handler, Watched
from ckptmgr.objects.internals import hook_ids, own_children
from ckptmgr.objects.kinds import (
    ANY_FOLDER,
    Kind,
    Packages,
    are_constants,
    is_bystander,
    is_constant,
    kind_of,
    packages_of,
)
from ckptmgr.objects.walk import attributes, item_at
from ckptmgr.objects.wrappers import unwrap
from ckptmgr.serialization.plain import MAX_DEPTH

WITH_VALUES = (Kind.TENSOR, Kind.ARRAY, Kind.GENERATOR)
"""The kinds whose nodes have a `Print`."""

_LARGE_CONTAINER = 1000  # items
_LARGE_VALUES = 4096  # elements
_LABEL_TYPES = frozenset({str, int, float, bool, type(None)})


@dataclass(eq=False, slots=True)
class Node:
    """A value that the script built."""

    kind: Kind
    path: KeyPath
    get: Callable[[], Any]
    """Returns the value, or None if nothing else holds it any more."""
    built_as: type
    owner: KeyPath
    """The path of the nearest object that has attributes, which may be this one."""
    packages: Packages
    """Those of the objects on the way to it."""
    is_in_layer: bool
    """Whether it hangs on a module, as activations and caches do."""
    members: dict[Any, object] = field(default_factory=dict)
    """By label, a constant or a node for each attribute or item that it had."""
    keys: dict[str, object] | None = None
    """In a dict, the keys that no file can hold, such as parameters, by their labels."""
    copy: Any = None
    """For a container that is compared as a whole, all of it. It then has no `members`."""
    print: Print | None = None
    group_sizes: Sequence[int] = ()
    """For an optimizer inside the registered object, how many tensors each group had."""
    hooks: Collection[int] = ()
    skipped: Collection[str] = ()
    with_weights: bool = True
    """False for a module whose weights a registered state dict holds."""
    is_shared: bool = False
    """Whether several paths lead to it."""

    @property
    def is_optimizer(self) -> bool:
        """Whether it is an optimizer inside the registered object."""
        return bool(self.group_sizes)


class Baseline:
    """The nodes of one registered object."""

    def __init__(self, handler: Handler, places: Places, excluded: KeyPatterns) -> None:
        self.name = handler.name
        self.excluded = excluded if excluded.may_match_in(handler.name) else KeyPatterns()
        self.packages = packages_of(handler.bare) or frozenset({ANY_FOLDER})
        self.nodes: dict[KeyPath, Node] = {}
        self.registered_layers: list[nn.Module] = []
        """The modules inside it that are also registered by themselves."""
        self._by_id: dict[int, Node] = {}
        self.roots = _Noting(self, handler, places).roots(handler.watched())
        with_values = [node for node in self.nodes.values() if node.kind in WITH_VALUES]
        prints = take_prints([node.get() for node in with_values])
        for node, taken in zip(with_values, prints, strict=True):
            node.print = taken
        self._let_go_of_what_is_large(with_values)

    def node_of(self, value: object) -> Node | None:
        """Return the node of a value that the script built."""
        node = self._by_id.get(id(value))
        return node if node is not None and node.get() is value else None

    def add(self, node: Node, value: object) -> None:
        """Take in the node of a value."""
        self.nodes[node.path] = node
        self._by_id[id(value)] = node

    def point(self, node: Node, value: object) -> None:
        """Have a node stand for this value from now on."""
        node.get = _getter(value)
        self._by_id[id(value)] = node

    def members_of(self, node: Node, value: object) -> dict[Any, object]:
        """Return what an object or a container holds now, by label."""
        if node.kind is Kind.OBJECT:
            found = attributes_of(value, with_weights=node.with_weights)
        else:
            found = items_in(value)
        if node.keys:
            labels = {_identity(key): label for label, key in node.keys.items()}
            found = {labels.get(_identity(key), key): item for key, item in found.items()}
        for name in node.skipped:
            found.pop(name, None)
        if self.excluded:
            found = {k: v for k, v in found.items() if not self.is_excluded((*node.path, k))}
        return found

    def is_excluded(self, path: KeyPath) -> bool:
        """Tell whether the user's `exclude` names a path."""
        return bool(self.excluded) and self.excluded.matches(dotted(self.name, path))

    def _let_go_of_what_is_large(self, with_values: list[Node]) -> None:
        """A list cannot be held weakly, and would keep its tensors alive once it is replaced."""
        sizes: Counter[KeyPath] = Counter()
        for node in with_values:
            size = math.prod(node.print.shape) if node.print else 0
            for length in range(1, len(node.path)):
                sizes[node.path[:length]] += size
        for path, size in sizes.items():
            holder = self.nodes.get(path)
            parent = self.nodes.get(path[:-1])
            if size < _LARGE_VALUES or holder is None or parent is None or holder in self.roots:
                continue
            getter = _getter_through(parent, holder)
            if not isinstance(holder.get, weakref.ref) and getter() is not None:
                holder.get = getter


def _getter_through(parent: Node, node: Node) -> Callable[[], Any]:
    """Find a value where it was built. If another has its address there, that one may stand in."""
    label = node.path[-1]
    key: Any = (parent.keys or {}).get(label, label)
    address = id(node.get())

    def get() -> Any:
        holder = parent.get()
        if holder is None:
            return None
        if parent.kind is Kind.OBJECT:
            value = attributes(holder).get(key)
        else:
            value = item_at(holder, (key,))
        return value if id(value) == address and type(value) is node.built_as else None

    return get


def is_label(key: object, places: Places) -> bool:
    """Tell whether a dict's key can be part of a path in a file."""
    if type(key) is tuple:
        return all(is_label(each, places) for each in key)
    return type(key) in _LABEL_TYPES and places.name_at(key) is None


def are_labels(keys: Collection[object], places: Places) -> bool:
    """Tell whether `is_label` holds for all of them."""
    return set(map(type, keys)) <= {str} or all(is_label(key, places) for key in keys)


class _Noting:
    """Makes the nodes, shallow ones first, so that each gets its shortest path."""

    def __init__(self, baseline: Baseline, handler: Handler, places: Places) -> None:
        self._baseline = baseline
        self._module = unwrap(handler.module)
        self._places = places
        self._pending: deque[tuple[Node, object]] = deque()

    def roots(self, watched: Mapping[KeyPath, Watched]) -> list[Node]:
        roots = []
        for path, (value, skipped) in watched.items():
            kind = kind_of(value)
            if kind is Kind.CONSTANT or self._baseline.is_excluded(path):
                continue
            if kind is Kind.CONTAINER and not path:  # its items are its handler's
                kind = Kind.OBJECT
            root = self._baseline.node_of(value) or self._add(kind, path, value, None)
            root.skipped = skipped
            root.with_weights = value is not self._module
            roots.append(root)
        while self._pending:
            node, value = self._pending.popleft()
            if node.kind is Kind.OBJECT:
                self._enter_object(node, value)
            else:
                self._enter_container(node, value)
        return roots

    def _add(self, kind: Kind, path: KeyPath, value: object, parent: Node | None) -> Node:
        packages = parent.packages if parent else self._baseline.packages
        owner = parent.owner if parent else path
        is_in_layer = parent is not None and parent.is_in_layer
        if kind is Kind.OBJECT:
            owner = path
            is_in_layer = is_in_layer or isinstance(value, nn.Module)
            own = packages_of(value)
            if not own <= packages:
                packages = packages | own
        node = Node(kind, path, _getter(value), type(value), owner, packages, is_in_layer)
        self._baseline.add(node, value)
        if kind in (Kind.OBJECT, Kind.CONTAINER):
            self._pending.append((node, value))
        return node

    def _enter_object(self, node: Node, value: object) -> None:
        layers: Collection[str] = ()
        if isinstance(value, nn.Module):
            node.hooks = hook_ids(value)
            layers = () if node.with_weights else own_children(value)
        elif isinstance(value, torch.optim.Optimizer) and node.path:
            node.group_sizes = sizes_of(value)
        for label, member in self._baseline.members_of(node, value).items():
            if is_constant(member):
                node.members[label] = member
            elif label in layers:
                node.members[label] = self._layer(node, label, unwrap(member))
            else:
                is_own = isinstance(member, torch.Tensor) and is_buffer(value, label)
                node.members[label] = self._member(node, label, member, is_own=is_own)
        for label in metric_states(value):
            state = node.members.get(label)
            if isinstance(state, Node):
                state.is_in_layer = False

    def _enter_container(self, node: Node, value: Any) -> None:
        if not self._baseline.excluded.may_match_in(dotted(self._baseline.name, node.path)):
            node.copy = self._copy_of(value)
            if node.copy is not None:
                return
        if isinstance(value, dict) and not are_labels(value, self._places):
            node.keys = {
                f"#{position}": key
                for position, key in enumerate(value)
                if not is_label(key, self._places)
            }
        for label, member in self._baseline.members_of(node, value).items():
            if is_constant(member):
                node.members[label] = member
            else:
                node.members[label] = self._member(node, label, member)

    def _copy_of(self, value: Any) -> object:
        """Return a copy of a container that `==` can compare with it quickly, or else None."""
        if isinstance(value, np.ndarray | tuple | frozenset):
            return None
        if isinstance(value, dict):
            is_flat = are_constants(value.values())
            if not are_labels(value, self._places):
                return None
            shallow: object = dict(value)
        else:
            is_flat = isinstance(value, bytearray) or are_constants(value)
            shallow = set(value) if isinstance(value, set) else list(value)
        if is_flat:
            return shallow
        if len(value) > _LARGE_CONTAINER and _is_literal(shallow, 0):
            return copy.deepcopy(shallow)
        return None

    def _layer(self, parent: Node, label: object, layer: Any) -> Node:
        """Return the node of a child of a registered module."""
        node = self._baseline.node_of(layer)
        if node is not None and node.kind is Kind.OBJECT:
            node.is_shared = True
            return node
        kind = kind_of(layer)
        if self._places.is_registered(layer):
            self._baseline.registered_layers.append(layer)
            kind = Kind.OTHER
        node = self._add(kind, (*parent.path, label), layer, parent)
        node.with_weights = False
        return node

    def _member(self, parent: Node, label: object, member: object, *, is_own: bool = False) -> Node:
        value = unwrap(member)
        node = self._baseline.node_of(value)
        if node is not None:
            node.is_shared = True
            return node
        kind = kind_of(value)
        if len(parent.path) >= MAX_DEPTH or not self._is_data(kind, value, parent, is_own):
            kind = Kind.OTHER
        return self._add(kind, (*parent.path, label), value, parent)

    def _is_data(self, kind: Kind, value: Any, parent: Node, is_own: bool) -> bool:
        places = self._places
        if places.is_registered(value):
            return False
        if kind is Kind.TENSOR:
            if why_unsavable(value) and not is_sharded(value):
                return False
            return is_own or not (places.name_of(value) or places.is_borrowed(value))
        if isinstance(value, nn.Module):
            return places.name_of(value) is None
        if kind is Kind.OBJECT and not isinstance(value, torch.optim.Optimizer):
            return not is_bystander(value, parent.packages, places.is_model, self._is_known)
        return True

    def _is_known(self, value: object) -> bool:
        node = self._baseline.node_of(value)
        return self._places.is_registered(value) or (node is not None and node.kind is Kind.OBJECT)


def _getter(value: Any) -> Callable[[], Any]:
    """Hold weakly what may be large, so that training can still free it."""
    if isinstance(value, torch.Tensor | nn.Module | np.ndarray):
        return weakref.ref(value)
    if kind_of(value) is Kind.OTHER and type(value).__weakrefoffset__:
        return weakref.ref(value)
    return lambda: value


def _identity(key: object) -> object:
    return key if is_constant(key) else id(key)


def _is_literal(value: Any, depth: int) -> bool:
    if type(value) not in (dict, list, tuple, set) or depth > MAX_DEPTH:
        return is_constant(value)
    items: Iterable[object] = value
    if type(value) is dict:
        items = [*value, *value.values()]
    return are_constants(items) or all(_is_literal(item, depth + 1) for item in items)  # type: ignore[arg-type]
