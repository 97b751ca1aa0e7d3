"""Turns what a pickle built of stubs into plain data without cycles.

An instance becomes plain data if its meaning is clear, as for numpy arrays, config containers and
modules, and if that loses none of its weights. Otherwise it becomes an `Unknown`.
"""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, NamedTuple

from ckptmgr.archive.limits import LimitError, check_measures, most_values
from ckptmgr.serialization import stubs
from ckptmgr.serialization.lazy import LazyTensor
from ckptmgr.serialization.stubs import Instance
from ckptmgr.serialization.walk import SCALARS, Unknown, find, map_children

_CONFIG_CONTENTS = ("_content", "_val", "_fields", "_value")
_MODULE_FIELDS = {"_parameters", "_buffers", "_modules"}

_StateDict = OrderedDict[str, object]


def resolve_stubs(tree: object, location: str, pickle_bytes: int) -> object:
    """Replace the stubs, and check the depth and size that `scan_pickle` could not be sure of."""
    return _Resolver(location, most_values(pickle_bytes)).visit(tree)


@dataclass(slots=True)
class _Open:
    """A value whose children are being visited, and their measures so far."""

    instances: int
    """How many instances enclose its children."""
    depth: int = 0
    size: int = 0


class _Resolved(NamedTuple):
    value: object
    depth: int
    size: int


class _Resolver:
    def __init__(self, location: str, most: int) -> None:
        self._location = location
        self._most = most
        self._done: dict[int, _Resolved] = {}
        self._stack = [_Open(0)]
        self._instances_around: dict[int, int] = {}  # for each value on the stack

    def visit(self, value: object) -> Any:
        parent = self._stack[-1]
        if type(value) in SCALARS or type(value) is bytes:
            parent.size += 1
            return value
        if id(value) in self._instances_around:
            if self._instances_around[id(value)] == parent.instances:
                raise LimitError(f"{self._location} holds a container that holds itself.")
            return Unknown(value.name if isinstance(value, Instance) else "an enclosing value")
        if id(value) not in self._done:
            self._done[id(value)] = self._resolve(value, parent.instances)
        resolved = self._done[id(value)]
        parent.depth = max(parent.depth, resolved.depth)
        parent.size += resolved.size
        return resolved.value

    def _resolve(self, value: object, instances_around: int) -> _Resolved:
        check_measures(self._location, len(self._stack), 0, self._most)
        inside = _Open(instances_around)
        self._stack.append(inside)
        self._instances_around[id(value)] = instances_around
        if isinstance(value, Instance):
            inside.instances += 1
            result = self._convert(value)
        elif stubs.is_stub(value):
            result = Unknown(value.name)
        else:
            if isinstance(value, list | tuple | dict | set):
                inside.size += len(value)
            result = map_children(value, lambda _, child: self.visit(child))
        del self._instances_around[id(value)]
        self._stack.pop()
        resolved = _Resolved(result, inside.depth + 1, inside.size + 1)
        check_measures(self._location, resolved.depth, resolved.size, self._most)
        return resolved

    def _convert(self, instance: Instance) -> object:
        name = instance.name
        fields = instance.state if type(instance.state) is dict else {}
        plain: object = None
        if name == "numpy.dtype":
            plain = stubs.numpy_dtype(instance)
        elif name in (stubs.ARRAY, stubs.ARRAY_OVER_BUFFER):
            plain = stubs.numpy_array(instance)
        elif name == stubs.VERSION or name.startswith(stubs.SCRIPTED_CONTAINER):
            return self.visit(instance.arguments[0])
        elif instance.pairs or instance.members:
            return self._container(instance)
        elif stubs.is_config(name):
            return self.visit(_contents_of_config(instance.state))
        elif name.startswith(stubs.SCRIPTED) and fields:
            plain = _scripted_state(self.visit(fields))
        elif fields.keys() >= _MODULE_FIELDS:
            plain = self._state_dict(fields)
        if plain is not None:
            return plain
        return Unknown(name, self.visit(instance.arguments), self.visit(instance.state))

    def _container(self, instance: Instance) -> object:
        """Return the items of a subclass of dict or list, unless its attributes hold tensors."""
        if instance.pairs:
            items = {self.visit(key): self.visit(item) for key, item in instance.pairs}
        else:
            items = self.visit(instance.members)
        in_attributes = find(instance.state, LazyTensor)
        if in_attributes and not set(in_attributes) <= set(find(items, LazyTensor)):
            return Unknown(instance.name, (items,), self.visit(instance.state))
        return items

    def _state_dict(self, fields: dict[str, Any]) -> _StateDict | None:
        """Return a pickled module's state dict, or None if it keeps some weights its own way."""
        if any(map(_is_packed, fields.values())):
            return None
        own = {**self.visit(fields["_parameters"]), **self.visit(fields["_buffers"])}
        unsaved = fields.get("_non_persistent_buffers_set", ())
        state = _StateDict()
        for name, value in own.items():
            if value is not None and name not in unsaved:
                state[name] = value
        for name, child in self.visit(fields["_modules"]).items():
            if isinstance(child, dict):
                state.update((name + "." + key, value) for key, value in child.items())
            elif find(child, LazyTensor):
                return None
        return state


def _contents_of_config(state: object) -> object:
    if type(state) is dict:
        for key in _CONFIG_CONTENTS:
            if key in state:
                return state[key]
    return {} if state is None else state


def _is_packed(value: object) -> bool:
    """Tell whether a module's attribute is one of torch's C++ objects, as quantized weights are."""
    return isinstance(value, Instance) and value.name.endswith(".ScriptObject")


def _scripted_state(fields: dict[str, object]) -> _StateDict | None:
    """Return a TorchScript module's tensors by name, or None if some are packed in an object.

    Its children are state dicts already.
    """
    state = _StateDict()
    for name, value in fields.items():
        if isinstance(value, LazyTensor):
            state[name] = value
    containers = {}
    for name, value in fields.items():
        if type(value) is OrderedDict:
            state.update((f"{name}.{key}", item) for key, item in value.items())
        elif name not in state:
            containers[name] = value
    for name, value in containers.items():
        if any(find(packed, LazyTensor) for packed in find(value, Unknown)):
            return None
        tensors = set(find(value, LazyTensor))
        if tensors and not tensors <= set(find(state, LazyTensor)):  # an RNN lists its own again
            state[name] = value
    return state
