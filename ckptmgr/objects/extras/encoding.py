"""Turns a live value into what `to_plain` takes.

What is no plain container becomes a dict with its kind under `"@"`. docs/format.md lists them.
"""

import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ckptmgr import devices
from ckptmgr.index.paths import KeyPath
from ckptmgr.index.shards import held_by
from ckptmgr.objects.extras.baseline import Baseline, Node
from ckptmgr.objects.extras.places import Places
from ckptmgr.objects.extras.standard import FORMS
from ckptmgr.objects.kinds import (
    Kind,
    Packages,
    are_constants,
    can_rebuild,
    is_bystander,
    is_constant,
    is_handle,
    is_stock_container,
    kind_of,
)
from ckptmgr.objects.random_streams import generator_state
from ckptmgr.objects.walk import attributes
from ckptmgr.secrets import names_a_secret
from ckptmgr.serialization.plain import MAX_DEPTH

TAG = "@"


class Derived(Exception):
    """The value is inside an autograd graph, so the next forward pass makes it again."""


class NotData(Exception):
    """The value is, or holds, a function or a handle."""


class Unstorable(NotData):
    """The value may well be state, but no file can hold it. The message says why."""


class Encoder:
    """Encodes some values of one object. What two of them share, they share after a resume."""

    def __init__(self, baseline: Baseline, places: Places) -> None:
        self.baseline = baseline
        self.places = places
        self.earlier: dict[int, tuple[KeyPath, int]] = {}
        """By id, the key of the value in which each container or object came up, and its number."""
        self.referred: list[Node] = []
        """What the script built, and the values only refer to."""

    def encode(
        self,
        key: KeyPath,
        path: KeyPath,
        value: object,
        packages: Packages,
        *,
        is_in_layer: bool,
        filled: Node | None = None,
    ) -> object:
        """Return a value, or the contents of the node that is `filled`, or raise why not."""
        encoding = _Encoding(self, key, packages, is_in_layer, filled)
        encoded = encoding.contents(value, path) if filled else encoding.value(value, path)
        self.earlier |= encoding.numbered
        self.referred += encoding.referred
        return encoded


def is_secret(key: object, value: object) -> bool:
    """Tell whether a value is a text under a name that credentials have."""
    return isinstance(value, str | bytes) and isinstance(key, str) and names_a_secret(key)


class _Encoding:
    """Numbers containers and objects in the order in which `decoding` will meet them."""

    def __init__(
        self,
        encoder: Encoder,
        key: KeyPath,
        packages: Packages,
        is_in_layer: bool,
        filled: Node | None,
    ) -> None:
        self._earlier = encoder.earlier
        self._baseline = encoder.baseline
        self._places = encoder.places
        self._key = key
        self._packages = packages
        self._is_in_layer = is_in_layer
        self._filled = filled
        self._detached: dict[int, object] = {}
        self.numbered: dict[int, tuple[KeyPath, int]] = {}
        self.referred: list[Node] = []

    def value(self, value: Any, path: KeyPath) -> object:
        if is_constant(value):
            return value
        if type(value) in FORMS:
            plain = FORMS[type(value)].encode(value)
            return {TAG: "standard", "class": type(value).__name__, "value": plain}
        if len(path) > 2 * MAX_DEPTH:
            raise Unstorable("it nests too deep")
        name = self._places.name_of(value)
        if name is not None:
            return {TAG: "registered", "name": name}
        node = self._baseline.node_of(value)
        if node is not None and not self._is_part_of_what_is_filled(node):
            self.referred.append(node)
            return {TAG: "built", "path": node.path}
        earlier = self.numbered.get(id(value)) or self._earlier.get(id(value))
        if earlier is not None:
            return {TAG: "same", "key": earlier[0], "number": earlier[1]}
        kind = kind_of(value)
        if kind is Kind.TENSOR:
            return self._new_tensor(value)
        if kind is Kind.GENERATOR:
            return self._generator(value)
        if kind is Kind.CONTAINER and not is_stock_container(value):
            raise Unstorable(f"a {type(value).__qualname__} cannot be rebuilt")
        if kind in (Kind.CONTAINER, Kind.ARRAY):
            return self.contents(value, path)
        return self._object(value, path)

    def contents(self, value: Any, path: KeyPath) -> object:
        """Return what is in a tensor, an array, a generator or a container."""
        kind = kind_of(value)
        if kind is Kind.TENSOR:
            return self._tensor(value)
        if kind is Kind.ARRAY:
            return value
        if kind is Kind.GENERATOR:
            return generator_state(value)
        if isinstance(value, tuple):
            return self._tuple(value, path)
        if isinstance(value, frozenset):
            return {TAG: "frozenset", "items": self._items(value, path)}
        self._number(value)
        if isinstance(value, dict):
            return self._dict(value, path)
        if isinstance(value, np.ndarray):
            items = self._items(list(value.flat), path)
            return {TAG: "objects", "shape": value.shape, "items": items}
        if isinstance(value, set):
            return {TAG: "set", "items": self._items(value, path)}
        if isinstance(value, deque):
            return deque(self._items(value, path), value.maxlen)
        return value if isinstance(value, bytearray) else self._items(value, path)

    def _is_part_of_what_is_filled(self, node: Node) -> bool:
        """Such data is stored whole, since the next launch may build fewer items, or others."""
        filled = self._filled
        if filled is None or node is filled or node.is_shared or node.owner != filled.owner:
            return False
        if node.kind is Kind.OTHER or isinstance(node.get(), torch.nn.Parameter):
            return False
        return node.path[: len(filled.path)] == filled.path

    def _number(self, value: object) -> None:
        self.numbered[id(value)] = self._key, len(self.numbered)

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.grad_fn is None:
            return tensor
        if self._is_in_layer:
            raise Derived
        return tensor.detach()

    def _new_tensor(self, tensor: torch.Tensor) -> object:
        if id(tensor) not in self._detached:
            stored = self._tensor(tensor)
            if self._places.is_borrowed(tensor):  # a copy would no longer follow that memory
                raise NotData
            device = devices.holding(held_by([stored]))
            tagged = {TAG: "device", "kind": device and device.type, "value": stored}
            self._detached[id(tensor)] = tagged if device else stored
        return self._detached[id(tensor)]

    def _generator(self, generator: Any) -> object:
        self._number(generator)
        if isinstance(generator, torch.Generator):
            library = f"torch.{generator.device.type}"
        elif isinstance(generator, random.Random):
            library = "python"
        else:
            library = "numpy" if isinstance(generator, np.random.Generator) else "legacy"
        return {TAG: "generator", "library": library, "state": generator_state(generator)}

    def _items(self, items: Any, path: KeyPath) -> list[object]:
        if are_constants(items):
            return list(items)
        return [self.value(item, (*path, position)) for position, item in enumerate(items)]

    def _tuple(self, value: tuple[object, ...], path: KeyPath) -> object:
        items = self._items(value, path)
        if type(value) is tuple:
            return tuple(items)
        return {TAG: "namedtuple", "class": _name_of(type(value)), "items": items}

    def _dict(self, value: dict[Any, object], path: KeyPath) -> object:
        result = _empty_like(value)
        if TAG not in value and are_constants(value) and not any(map(self._places.name_at, value)):
            for key, item in self._kept(value, path):
                result[key] = self.value(item, (*path, key))
            return result
        pairs: list[tuple[object, object]] = []
        for key, item in self._kept(value, path):
            name = self._places.name_at(key)
            encoded_key = {TAG: "id", "name": name} if name else self.value(key, path)
            pairs.append((encoded_key, self.value(item, (*path, len(pairs)))))
        return {TAG: "pairs", "empty": result, "items": pairs}

    def _object(self, value: object, path: KeyPath) -> object:
        kind = type(value)
        if is_handle(value) or self._is_bystander(value):
            raise NotData
        if not can_rebuild(kind, self._packages):
            raise Unstorable(f"a {kind.__qualname__} cannot be rebuilt")
        self._number(value)
        found = self._kept(attributes(value), path)
        encoded = {name: self.value(item, (*path, name)) for name, item in found}
        return {TAG: "object", "class": _name_of(kind), "attributes": encoded}

    def _is_bystander(self, value: object) -> bool:
        if kind_of(value) is not Kind.OBJECT or can_rebuild(type(value), self._packages):
            return False
        places = self._places
        return is_bystander(value, self._packages, places.is_model, places.is_registered)

    def _kept(self, items: dict[Any, object], path: KeyPath) -> Iterator[tuple[Any, object]]:
        for key, item in items.items():
            if not is_secret(key, item) and not self._baseline.is_excluded((*path, key)):
                yield key, item


def _empty_like(value: dict[Any, object]) -> dict[Any, Any]:
    if isinstance(value, defaultdict):
        return defaultdict(value.default_factory)
    if isinstance(value, OrderedDict) and type(value) is OrderedDict:
        empty: dict[Any, Any] = OrderedDict()
        vars(empty).update(vars(value))  # a module's state dict has its versions there
        return empty
    return Counter() if isinstance(value, Counter) else {}


def _name_of(kind: type) -> tuple[str, str]:
    return kind.__module__, kind.__qualname__
