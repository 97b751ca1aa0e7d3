"""Stubs for the classes that a pickle names, so that none is imported or run.

A stub records what the pickle does to it. Afterwards it becomes plain data if its meaning is clear,
as for numpy arrays, config containers and modules. Otherwise it becomes an `Unknown`.
"""

from collections import OrderedDict
from typing import Any, Self

import numpy as np

from ckptmgr.archive.limits import most_values
from ckptmgr.errors import CheckpointError
from ckptmgr.serialization.lazy import is_tensor
from ckptmgr.serialization.pickle_scan import Scan, check_measures
from ckptmgr.serialization.walk import SCALARS, Unknown, map_children

_ARRAY, _BUFFER = "numpy._core.multiarray._reconstruct", "numpy._core.numeric._frombuffer"
_VERSION = "torch.torch_version.TorchVersion"
_SCRIPTED = "__torch__."  # how TorchScript begins the name of each class
_CONFIG_PACKAGES = {"addict", "easydict", "jsonargparse", "ml_collections", "munch", "omegaconf"}
_CONFIG_PACKAGES |= {"yacs"}
# These lose nothing that matters as plain data. Config containers note their fields' types.
_UNREMARKABLE = {_ARRAY, _BUFFER, _VERSION, "numpy.dtype", "numpy.ndarray", "typing.Any"}
_UNREMARKABLE |= {
    f"builtins.{name}"
    for name in ("bool", "dict", "float", "int", "list", "long", "str", "tuple", "unicode")
}


class _Instance:
    """What a pickle gets for building or calling something that it named."""

    name = ""
    arguments: tuple[Any, ...]
    state: Any
    pairs: list[tuple[object, Any]]
    members: list[object]

    def __new__(cls, *arguments: object, **keywords: object) -> Self:
        self = super().__new__(cls)
        self.arguments, self.state, self.pairs, self.members = arguments, None, [], []
        return self

    def __call__(self, *arguments: object) -> Self:
        return type(self)(*arguments)

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        self.pairs.append((key, value))

    def append(self, member: Any) -> None:
        self.members.append(member)

    add = append


class Stubs:
    """The stubs of one pickle."""

    def __init__(self, location: str) -> None:
        self._location = location
        self._classes: dict[str, type[_Instance]] = {}

    @property
    def unknown(self) -> list[str]:
        """The names that a user should be told were not imported."""
        return sorted(name for name in self._classes if not _is_plain(name))

    def stub(self, name: str) -> object:
        """Return what to hand a pickle that asks for a class or function."""
        if name == "builtins.getattr":  # how protocol 2 spells a nested class, or a bound method
            return lambda owner, attribute: self._attribute(owner, attribute)
        if name not in self._classes:
            self._classes[name] = type("StandIn", (_Instance,), {"name": name})
        return self._classes[name]

    def settle(self, tree: object, scan: Scan) -> object:
        """Return the pickle's result without stubs or cycles."""
        if not (self._classes or scan.tangled):
            return tree
        return _Settling(self._location, most_values(scan.end)).visit(tree)

    def _attribute(self, owner: Any, attribute: object) -> object:
        is_named = _is_stub(owner) and isinstance(attribute, str)
        return self.stub(f"{owner.name[:200]}.{attribute}" if is_named else "an attribute")


class _Settling:
    """Replaces the stubs, and checks the depth and size that `scan_pickle` could not be sure of."""

    def __init__(self, location: str, most: int) -> None:
        self._location, self._most = location, most
        self._done: dict[int, tuple[object, int, int]] = {}
        self._open: dict[int, int] = {}  # with how many instances were open around each
        self._instances = 0
        self._depth = self._size = 0

    def visit(self, value: object) -> Any:
        if type(value) in SCALARS or type(value) is bytes:
            self._size += 1
            return value
        if id(value) in self._open:
            if self._open[id(value)] == self._instances:
                raise CheckpointError(f"{self._location} holds a container that holds itself.")
            return Unknown(value.name if isinstance(value, _Instance) else "an enclosing value")
        if id(value) not in self._done:
            self._done[id(value)] = self._measure(value)
        result, depth, size = self._done[id(value)]
        self._depth, self._size = max(self._depth, depth), self._size + size
        return result

    def _measure(self, value: Any) -> tuple[object, int, int]:
        outer = self._depth, self._size, self._instances
        self._open[id(value)] = self._instances
        self._depth = self._size = 0
        check_measures(self._location, len(self._open), 0, self._most)
        if isinstance(value, _Instance):
            self._instances += 1
            result = self._convert(value)
        elif _is_stub(value):
            result = Unknown(value.name)
        else:
            self._size += len(value) if isinstance(value, list | tuple | dict | set) else 0
            result = map_children(value, lambda _, child: self.visit(child))
        depth, size = self._depth + 1, self._size + 1
        check_measures(self._location, depth, size, self._most)
        del self._open[id(value)]
        self._depth, self._size, self._instances = outer
        return result, depth, size

    def _convert(self, instance: _Instance) -> object:
        name, state = instance.name, instance.state
        fields = state if type(state) is dict else {}
        if name == "numpy.dtype" and (dtype := _dtype(instance)) is not None:
            return dtype
        if name in (_ARRAY, _BUFFER) and (array := _array(instance)) is not None:
            return array
        if name == _VERSION:
            return self.visit(instance.arguments[0])
        if instance.pairs:
            return {self.visit(key): self.visit(item) for key, item in instance.pairs}
        if instance.members:
            return self.visit(instance.members)
        if _is_config(name):
            inside = (fields[k] for k in ("_content", "_val", "_fields", "_value") if k in fields)
            return self.visit(next(inside, {} if state is None else state))
        if name.startswith(_SCRIPTED) and fields:
            return _scripted_state(self.visit(fields))
        if {"_parameters", "_buffers", "_modules"} <= fields.keys():
            return self._state_dict(fields)
        return Unknown(name, self.visit(instance.arguments), self.visit(state))

    def _state_dict(self, module: dict[str, Any]) -> OrderedDict[str, object]:
        own = {**self.visit(module["_parameters"]), **self.visit(module["_buffers"])}
        unsaved = module.get("_non_persistent_buffers_set", ())
        state = OrderedDict((k, v) for k, v in own.items() if v is not None and k not in unsaved)
        for name, child in self.visit(module["_modules"]).items():
            if isinstance(child, dict):
                state.update((name + "." + key, value) for key, value in child.items())
        return state


def _scripted_state(fields: dict[str, object]) -> OrderedDict[str, object]:
    """Return a TorchScript module's tensors. Its children are state dicts already."""
    state = OrderedDict((name, value) for name, value in fields.items() if is_tensor(value))
    for name, child in fields.items():
        if type(child) is OrderedDict:
            state.update((f"{name}.{key}", value) for key, value in child.items())
    return state


def numpy_scalar(kind: Any, data: object) -> object:
    """Return the Python number or string for a pickled numpy scalar."""
    if (dtype := _dtype(kind)) is None:
        return type(kind)(kind, data)
    return np.frombuffer(_raw(data), dtype)[0].item() if dtype.itemsize else dtype.type().item()


def _array(instance: _Instance) -> Any:
    if instance.name == _BUFFER:
        data, kind, shape, order = instance.arguments[:4]
    else:
        shape, kind, is_fortran, data = instance.state[-4:]
        order = "F" if is_fortran else "C"
    if (dtype := _dtype(kind)) is None or order not in ("C", "F"):
        return None
    return np.frombuffer(_raw(data), dtype).reshape(shape, order=order).copy(order)


def _dtype(kind: Any) -> "np.dtype[Any] | None":
    """Return a dtype of numbers or text. numpy's own unpickling would take Python objects too."""
    if kind.state is None or (code := kind.arguments[0])[0] not in "biufcSU":
        return None
    dtype: np.dtype[Any] = np.dtype(kind.state[1] + code)
    return dtype if dtype.kind in "biufcSU" else None


def _raw(data: object) -> Any:
    return data.encode(errors="surrogateescape") if isinstance(data, str) else data


def _is_stub(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, _Instance)


def _is_config(name: str) -> bool:
    return name.partition(".")[0] in _CONFIG_PACKAGES or name.endswith(".AttributeDict")


def _is_plain(name: str) -> bool:
    return (
        name in _UNREMARKABLE
        or _is_config(name)
        or name.startswith((_SCRIPTED, "torch.jit._pickle."))
    )
