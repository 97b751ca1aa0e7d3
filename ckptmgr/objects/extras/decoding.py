"""Undoes `encoding`. It imports nothing, and calls no constructor that a file names."""

import copy
import random
from collections import deque
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ckptmgr import devices
from ckptmgr.index.paths import KeyPath
from ckptmgr.objects.extras.baseline import Baseline
from ckptmgr.objects.extras.encoding import TAG
from ckptmgr.objects.extras.keys import (
    dotted,
)
from ckptmgr.objects.extras.members import set_attribute
from ckptmgr.objects.extras.places import Places
from ckptmgr.objects.extras.standard import FORMS_BY_NAME
from ckptmgr.objects.kinds import (
    Packages,
    are_constants,
    can_rebuild,
    imported_class,
    is_constant,
)
from ckptmgr.objects.loads import Mismatch
from ckptmgr.objects.random_streams import set_generator_state

_Tagged = Mapping[str, Any]

_COPIED_BYTES = 1 << 20  # a smaller tensor may lie in the buffer that many were read into


class Decoder:
    """Decodes some values of one object, in the order in which they were encoded."""

    def __init__(self, baseline: Baseline, places: Places) -> None:
        self._baseline = baseline
        self._places = places
        self._made: dict[KeyPath, list[object]] = {}
        self._tensors: dict[object, tuple[object, torch.Tensor]] = {}
        self._classes: dict[object, type | None] = {}

    def decode(
        self, key: KeyPath, encoded: object, packages: Packages, filled: object = None
    ) -> Any:
        """Return a new value, or new contents for what is to be `filled`.

        Raises:
            Mismatch: If it refers to a value or a class that this launch does not have.
        """
        made: list[object] = []
        self._made[key] = made
        try:
            return _Decoding(self, made, packages, filled).value(encoded)
        except Mismatch:
            del self._made[key]
            raise

    def placed(self, tensor: torch.Tensor, device: torch.device | None) -> torch.Tensor:
        """Return a tensor that an object may keep, on a device or else where it is."""
        key = id(tensor), device
        if key not in self._tensors:
            is_small = tensor.layout is not torch.strided or tensor.nbytes < _COPIED_BYTES
            placed = tensor.detach().to(device or tensor.device, copy=is_small)
            if isinstance(tensor, torch.nn.Parameter):
                placed = torch.nn.Parameter(placed, requires_grad=False)
            self._tensors[key] = tensor, placed.requires_grad_(tensor.requires_grad)
        return self._tensors[key][1]

    def device(self, kind: str) -> torch.device | None:
        """Return the device that stands for one of this kind in the saved run."""
        if kind == "cpu":
            return None
        return self._places.registry.device() or devices.own_of_kind(kind)

    def imported(self, name: tuple[str, str]) -> type:
        """Return a class that the script has imported."""
        if name not in self._classes:
            self._classes[name] = imported_class(*name)
        kind = self._classes[name]
        if kind is None:
            raise Mismatch(f"it holds a {name[1]}, so import {name[0]} before resume()")
        return kind

    def registered(self, name: str) -> object:
        """Return a registered object, or one of its layers or weights."""
        return _required(self._places.named(name), name)

    def built(self, path: KeyPath) -> object:
        """Return what the script built at a path."""
        node = self._baseline.nodes.get(path)
        return _required(node.get() if node else None, dotted(self._baseline.name, path))

    def same(self, key: KeyPath, number: int) -> object:
        """Return a container or an object that has been decoded already."""
        made = self._made.get(key)
        return _required(made[number] if made else None, dotted(self._baseline.name, key))


class _Decoding:
    def __init__(
        self, decoder: Decoder, made: list[object], packages: Packages, filled: object
    ) -> None:
        self._decoder = decoder
        self._made = made
        self._packages = packages
        self._filled = filled

    def value(self, encoded: Any) -> Any:
        if isinstance(encoded, torch.Tensor):
            return self._decoder.placed(encoded, None)
        if is_constant(encoded) or isinstance(encoded, np.ndarray):
            return encoded
        if isinstance(encoded, tuple):
            return tuple(self._items(encoded))
        if not isinstance(encoded, dict):
            result = self._numbered(_empty_like(encoded))
            result.extend(self._items(encoded))
            return result
        if TAG in encoded:
            return _TAGS[encoded[TAG]](self, encoded)
        result = self._numbered(_empty_like(encoded))
        for key, item in encoded.items():
            result[key] = self.value(item)
        return result

    def registered(self, tagged: _Tagged) -> object:
        return self._decoder.registered(tagged["name"])

    def address(self, tagged: _Tagged) -> object:
        return id(self._decoder.registered(tagged["name"]))

    def built(self, tagged: _Tagged) -> object:
        return self._decoder.built(tagged["path"])

    def same(self, tagged: _Tagged) -> object:
        return self._decoder.same(tagged["key"], tagged["number"])

    def standard(self, tagged: _Tagged) -> object:
        return FORMS_BY_NAME[tagged["class"]].decode(tagged["value"])

    def on_device(self, tagged: _Tagged) -> object:
        return self._decoder.placed(tagged["value"], self._decoder.device(tagged["kind"]))

    def pairs(self, tagged: _Tagged) -> object:
        result = self._numbered(_empty_like(tagged["empty"]))
        for key, item in tagged["items"]:
            decoded_key = self.value(key)  # first, as in the encoding
            result[decoded_key] = self.value(item)
        return result

    def of_set(self, tagged: _Tagged) -> object:
        result = self._numbered(set())
        result.update(self._items(tagged["items"]))
        return result

    def of_frozenset(self, tagged: _Tagged) -> object:
        return frozenset(self._items(tagged["items"]))

    def array_of_objects(self, tagged: _Tagged) -> object:
        result = self._numbered(np.empty(tagged["shape"], object))
        flat = result.reshape(-1)
        for position, item in enumerate(self._items(tagged["items"])):
            flat[position] = item
        return result

    def named_tuple(self, tagged: _Tagged) -> object:
        kind = self._decoder.imported(tagged["class"])
        items = self._items(tagged["items"])
        is_alike = issubclass(kind, tuple) and len(getattr(kind, "_fields", ())) == len(items)
        if not is_alike or hasattr(kind, "__del__"):
            raise Mismatch(f"it holds a {kind.__qualname__} with other fields")
        return tuple.__new__(kind, items)

    def plain_object(self, tagged: _Tagged) -> object:
        kind = self._decoder.imported(tagged["class"])
        if not can_rebuild(kind, self._packages):
            raise Mismatch(f"it holds a {kind.__qualname__}, which may not be made from a file")
        result = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
        self._numbered(result)
        for name, item in tagged["attributes"].items():
            set_attribute(result, name, self.value(item))
        return result

    def generator(self, tagged: _Tagged) -> object:
        library = tagged["library"]
        state = tagged["state"]
        result: Any
        if library.startswith("torch."):
            result = torch.Generator(self._decoder.device(library.removeprefix("torch.")) or "cpu")
        elif library == "python":
            result = random.Random()
        elif library == "numpy":
            result = np.random.Generator(_bit_generator(state))
        else:
            result = np.random.RandomState(_bit_generator(state))
        set_generator_state(result, state)
        return self._numbered(result)

    def _items(self, items: Any) -> Any:
        return items if are_constants(items) else [self.value(item) for item in items]

    def _numbered(self, value: Any) -> Any:
        """Whatever refers to the contents of a container that is filled must get that container."""
        is_filled = not self._made and self._filled is not None
        self._made.append(self._filled if is_filled else value)
        return value


_TAGS: dict[str, Callable[[_Decoding, _Tagged], object]] = {
    "built": _Decoding.built,
    "device": _Decoding.on_device,
    "frozenset": _Decoding.of_frozenset,
    "generator": _Decoding.generator,
    "id": _Decoding.address,
    "namedtuple": _Decoding.named_tuple,
    "object": _Decoding.plain_object,
    "objects": _Decoding.array_of_objects,
    "pairs": _Decoding.pairs,
    "registered": _Decoding.registered,
    "same": _Decoding.same,
    "set": _Decoding.of_set,
    "standard": _Decoding.standard,
}


def _empty_like(container: Any) -> Any:
    if isinstance(container, deque):
        return deque(maxlen=container.maxlen)
    if not isinstance(container, dict):
        return type(container)()
    empty = copy.copy(container)  # it may have a factory, or attributes
    empty.clear()
    return empty


def _bit_generator(state: Mapping[str, Any]) -> Any:
    kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
    return _required(kinds.get(state["bit_generator"]), state["bit_generator"])()


def _required(value: Any, name: str) -> Any:
    if value is None:
        raise Mismatch(f"it refers to {name}, which this launch does not have")
    return value
