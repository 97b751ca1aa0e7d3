"""Stubs for the classes that a pickle names, so that none is imported or run.

A stub records what the pickle does to it. `resolving` then turns the records into plain data.
"""

from collections.abc import Callable
from typing import Any, Self, TypeGuard

import numpy as np

from ckptmgr.serialization.lazy import LazyTensor
from ckptmgr.serialization.walk import find

ARRAY = "numpy._core.multiarray._reconstruct"
ARRAY_OVER_BUFFER = "numpy._core.numeric._frombuffer"
VERSION = "torch.torch_version.TorchVersion"
SCRIPTED = "__torch__."  # how TorchScript begins the name of each class
SCRIPTED_CONTAINER = "torch.jit._pickle."

_CONFIG_PACKAGES = {
    "addict",
    "easydict",
    "jsonargparse",
    "ml_collections",
    "munch",
    "omegaconf",
    "yacs",
}
_TYPES_OF_FIELDS = ("bool", "dict", "float", "int", "list", "long", "str", "tuple", "unicode")
# These lose nothing that matters as plain data. Config containers note their fields' types.
_UNREMARKABLE = {ARRAY, ARRAY_OVER_BUFFER, VERSION, "numpy.dtype", "numpy.ndarray", "typing.Any"}
_UNREMARKABLE |= {f"builtins.{name}" for name in _TYPES_OF_FIELDS}
_NUMBERS_OR_TEXT = "biufcSU"


class Instance:
    """What a pickle gets for building or calling something that it named."""

    name = ""
    arguments: tuple[Any, ...]
    state: Any
    pairs: list[tuple[object, object]]
    members: list[object]

    def __new__(cls, *arguments: object, **keywords: object) -> Self:
        self = super().__new__(cls)
        self.arguments = arguments
        self.state = None
        self.pairs = []
        self.members = []
        return self

    def __call__(self, *arguments: object) -> Self:
        return type(self)(*arguments)

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        self.pairs.append((key, value))

    def append(self, member: object) -> None:
        self.members.append(member)

    add = append


class Stubs:
    """The stubs of one pickle."""

    def __init__(self) -> None:
        self._classes: dict[str, type[Instance]] = {}

    @property
    def are_used(self) -> bool:
        """Whether the pickle has asked for any."""
        return bool(self._classes)

    @property
    def unknown(self) -> list[str]:
        """The names that a user should be told were not imported."""
        return sorted(name for name in self._classes if not _is_plain(name))

    def stub(self, name: str) -> object:
        """Return what to hand a pickle that asks for a class or function."""
        if name == "builtins.getattr":  # how protocol 2 spells a nested class, or a bound method
            return lambda owner, attribute: self._attribute(owner, attribute)
        if name not in self._classes:
            self._classes[name] = type("StandIn", (Instance,), {"name": name})
        return self._classes[name]

    def _attribute(self, owner: object, attribute: object) -> object:
        if is_stub(owner) and isinstance(attribute, str):
            return self.stub(f"{owner.name[:200]}.{attribute}")
        return self.stub("an attribute")


def is_stub(value: object) -> TypeGuard[type[Instance]]:
    """Tell whether `value` stands for a class or function."""
    return isinstance(value, type) and issubclass(value, Instance)


def is_config(name: str) -> bool:
    """Tell whether a class is a container of settings from a library that we know."""
    return name.partition(".")[0] in _CONFIG_PACKAGES or name.endswith(".AttributeDict")


def tensor_of_class(
    build: Callable[..., object], kind: object, arguments: tuple[object, ...], state: object
) -> object:
    """Return a tensor without its class, unless that keeps more tensors, such as its scales."""
    tensor = build(*arguments)
    if not (is_stub(kind) and find(state, LazyTensor)):
        return tensor
    instance = kind(tensor)
    instance.state = state
    return instance


def numpy_scalar(kind: Instance, data: object) -> object:
    """Return the Python number or string for a pickled numpy scalar."""
    dtype = numpy_dtype(kind)
    if dtype is None:
        return type(kind)(kind, data)
    if not dtype.itemsize:
        return dtype.type().item()
    return np.frombuffer(_raw(data), dtype)[0].item()


def numpy_array(instance: Instance) -> "np.ndarray[Any, Any] | None":
    """Return a pickled array, if it is one of numbers or text."""
    if instance.name == ARRAY_OVER_BUFFER:
        data, kind, shape, order = instance.arguments[:4]
    else:
        shape, kind, is_fortran, data = instance.state[-4:]
        order = "F" if is_fortran else "C"
    dtype = numpy_dtype(kind)
    if dtype is None or order not in ("C", "F"):
        return None
    return np.frombuffer(_raw(data), dtype).reshape(shape, order=order).copy(order)


def numpy_dtype(kind: Instance) -> "np.dtype[Any] | None":
    """Return a dtype of numbers or text. numpy's own unpickling would take Python objects too."""
    if kind.state is None:
        return None
    code = kind.arguments[0]
    if code[0] not in _NUMBERS_OR_TEXT:
        return None
    byte_order = kind.state[1]
    dtype: np.dtype[Any] = np.dtype(byte_order + code)
    return dtype if dtype.kind in _NUMBERS_OR_TEXT else None


def _raw(data: object) -> Any:
    return data.encode(errors="surrogateescape") if isinstance(data, str) else data


def _is_plain(name: str) -> bool:
    is_scripted = name.startswith((SCRIPTED, SCRIPTED_CONTAINER))
    return is_scripted or name in _UNREMARKABLE or is_config(name)
