"""The settings of a function, such as a scheduler's `lr_lambda`, which no state dict shows.

They are found without calling it, since a call may draw random numbers or move a counter.
"""

import sys
from collections.abc import Collection, Iterator, Mapping, Sized
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ckptmgr.objects.settings.base import Setting, Values
from ckptmgr.objects.settings.values import are_same, as_recorded, is_recordable
from ckptmgr.secrets import names_a_secret
from ckptmgr.serialization.plain.kinds import settings_of

# Each version of Python compiles the same source differently, so each has a key of its own.
_CODE = f"code-{sys.implementation.cache_tag}"
_DEEPEST = 4
_SCALARS = (int, float, np.number, str)


class Place(NamedTuple):
    """Where an object keeps a function: among its attributes, or in a list."""

    key: str
    holder: Any
    at: object


class Functions:
    """The functions that an object holds, as the script built them."""

    def __init__(self, owner: object, places: Collection[Place]) -> None:
        self._places: dict[str, list[Place]] = {}
        self._originals: dict[str, object] = {}
        self._replaced: set[str] = set()
        self.settings: dict[str, Setting] = {}
        keys: dict[int, str] = {}
        for place in places:
            function = place.holder[place.at]
            if not callable(function):
                continue
            key = keys.setdefault(id(function), place.key)  # groups often share one
            self._places.setdefault(key, []).append(place)
            if key == place.key:
                self._originals[key] = function
                self.settings |= _settings_of(key, function, owner)

    def give(self, values: Values) -> None:
        """Have the functions go by other values than the script's. The originals stay unchanged."""
        for key, original in self._originals.items():
            own = _below(key, values)
            if not own and key not in self._replaced:
                continue
            self._replaced.add(key)
            function = _with_arguments(original, own) if own else original
            for _, holder, index in self._places[key]:
                holder[index] = function


def _settings_of(key: str, function: object, owner: object) -> dict[str, Setting]:
    found = {key: Setting(_name_of(function), can_set=False)}
    reader = _Reader(owner)
    reader.read("", function, frozenset(), depth=0)
    for name, value in reader.values.items():
        argument = _argument_at(function, name)
        can_set = _is_scalar(argument) and are_same(argument, value)
        found[f"{key}.{name}"] = Setting(value, can_set=can_set)
    found[f"{key}.{_CODE}"] = Setting(reader.digest.hexdigest(), can_set=False)
    return found


def _name_of(function: object) -> str:
    if isinstance(function, partial):
        return _name_of(function.func)
    return getattr(function, "__name__", type(function).__name__)


class _Reader:
    """Collects the values that a function's code names, such as `epochs` or `args.epochs`."""

    def __init__(self, owner: object) -> None:
        self.values: dict[str, object] = {}
        self.digest = xxhash.xxh32()
        self._seen = {id(owner): owner}  # the owner's attributes are settings in their own right

    def read(self, path: str, value: object, names: frozenset[str], depth: int) -> None:
        if _is_scalar(value) or _is_table(value):
            if not names_a_secret(path):
                self.values[path] = as_recorded(value)
            return
        if depth > _DEEPEST or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, FunctionType):
            names = self._note_code(value.__code__)
        elif isinstance(value, MethodType) and isinstance(value.__func__, FunctionType):
            names = self._note_code(value.__func__.__code__)
        with suppress(Exception):  # the script's objects may do anything when they are looked at
            if "len" in names and isinstance(value, Sized):
                self.values[f"len({path})"] = len(value)
        with suppress(Exception):
            for name, item in _named_by(value, names).items():
                inner = ".".join(filter(None, (path, name)))
                self.read(inner, item, names, depth + 1)

    def _note_code(self, code: CodeType) -> frozenset[str]:
        """Add some code to the digest. Return the attributes, keys and globals that it names."""
        names = set(code.co_names)
        self.digest.update(code.co_code + repr(code.co_names).encode())
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                names |= self._note_code(constant)
            elif isinstance(constant, frozenset):  # its order differs from launch to launch
                self.digest.update(repr(sorted(map(repr, constant))).encode())
            else:
                self.digest.update(repr(constant).encode())
            if isinstance(constant, str):
                names.add(constant)
        return frozenset(names)


def _named_by(value: object, names: frozenset[str]) -> dict[str, object]:
    """Return those parts of a value that code with some names can reach."""
    if isinstance(value, partial):
        return {"": value.func, **_arguments_of(value)}
    if isinstance(value, MethodType):
        return {"self": value.__self__, **_named_by(value.__func__, names)}
    if isinstance(value, FunctionType):
        used = _among(value.__globals__, names)
        return {**_of_same_module(used, value), **_arguments_of(value)}
    if isinstance(value, ModuleType | type):
        return {}
    items = value if isinstance(value, Mapping) else settings_of(value)
    if not isinstance(items, Mapping):
        attributes = getattr(value, "__dict__", {})
        # A property such as Lightning's `hparams` has its value under the name with an underscore.
        items = {name.removeprefix("_"): item for name, item in attributes.items()} | attributes
    return _among(items, names)


def _among(items: Mapping[Any, object], names: frozenset[str]) -> dict[str, object]:
    return {name: items[name] for name in sorted(names) if name in items}


def _of_same_module(used: Mapping[str, object], function: FunctionType) -> dict[str, object]:
    """Leave out the functions of libraries, which change without the script."""
    return {
        name: value
        for name, value in used.items()
        if not isinstance(value, FunctionType) or value.__globals__ is function.__globals__
    }


def _arguments_of(function: object) -> dict[str, object]:
    """Return the values that were bound to a function as it was made."""
    if isinstance(function, partial):
        positional = {f"args[{at}]": value for at, value in enumerate(function.args)}
        return positional | function.keywords
    if not isinstance(function, FunctionType):
        return {}
    found = dict(_defaults_of(function)) | (function.__kwdefaults__ or {})
    for name, cell in _cells_of(function):
        with suppress(ValueError):  # the script has yet to assign it
            found[name] = cell.cell_contents
    return found


def _argument_at(function: object, path: str) -> object:
    """Return an argument of a function, or of one that it wraps, as a decorator does."""
    found = function
    for name in path.split("."):
        found = _arguments_of(found).get(name)
    return found


def _below(key: str, values: Values) -> dict[str, object]:
    prefix = f"{key}."
    return {k.removeprefix(prefix): value for k, value in values.items() if k.startswith(prefix)}


def _with_arguments(function: object, given: Values) -> object:
    values = dict(given)
    for name, argument in _arguments_of(function).items():
        if _below(name, given):
            values[name] = _with_arguments(argument, _below(name, given))
    if isinstance(function, partial):
        args = [values.get(f"args[{at}]", value) for at, value in enumerate(function.args)]
        keywords = {name: values.get(name, value) for name, value in function.keywords.items()}
        return partial(function.func, *args, **keywords)
    assert isinstance(function, FunctionType)
    # New cells, since the old ones are the script's own variables.
    cells = [CellType(values[n]) if n in values else cell for n, cell in _cells_of(function)]
    defaults = [values.get(name, value) for name, value in _defaults_of(function)]
    code = function.__code__
    copy = FunctionType(code, function.__globals__, None, tuple(defaults), tuple(cells))
    keywords = function.__kwdefaults__ or {}
    copy.__kwdefaults__ = {name: values.get(name, value) for name, value in keywords.items()}
    return copy


def _cells_of(function: FunctionType) -> Iterator[tuple[str, CellType]]:
    return zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)


def _defaults_of(function: FunctionType) -> Iterator[tuple[str, object]]:
    code = function.__code__
    defaults = function.__defaults__ or ()
    names = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
    return zip(names, defaults, strict=True)


def _is_scalar(value: object) -> bool:
    """Only a word counts among strings. Any other may be a path, or hold a secret."""
    if isinstance(value, str):
        return value.replace("-", "").isalpha() or value.isidentifier()
    return isinstance(value, _SCALARS)


def _is_table(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf" and is_recordable(value)
    if not isinstance(value, list | tuple):
        return False
    return all(isinstance(item, int | float | np.number) for item in value)
