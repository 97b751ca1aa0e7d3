"""What counts as data, which objects the walk enters, and which classes a file may name."""

import io
import logging
import multiprocessing.process
import os
import queue
import random
import socket
import sys
import sysconfig
import threading
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from enum import Enum, auto
from functools import lru_cache
from itertools import islice
from pathlib import Path, PurePath
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader
from torch.utils.hooks import RemovableHandle

from ckptmgr.objects.random_streams import Generator
from ckptmgr.objects.walk import Found, Members, attributes, members, walk
from ckptmgr.objects.wrappers import unwrap
from ckptmgr.serialization.plain.kinds import FACTORIES, settings_of

Packages = frozenset[str]
"""Where some classes come from: an installed package's name, or the folder of a script's code."""

ANY_FOLDER = os.sep
"""Among `Packages`, it stands for all code that is not installed."""


class Kind(Enum):
    """What a live value is."""

    CONSTANT = auto()
    TENSOR = auto()
    ARRAY = auto()
    GENERATOR = auto()
    CONTAINER = auto()
    OBJECT = auto()
    """Its attributes are data. Modules and optimizers are such objects."""
    OTHER = auto()
    """A function, a class, a handle, or whatever else is not data."""


_SCALARS = frozenset({type(None), bool, int, float, str, bytes, torch.Size, torch.dtype})
_CONSTANTS = (int, float, complex, str, bytes, Enum, np.generic, PurePath, torch.device)
_CONTAINERS = (dict, list, deque, set, tuple, frozenset, bytearray)
_NAMESPACES = (Namespace, SimpleNamespace)
_RESOURCES = (
    io.IOBase,
    socket.socket,
    threading.Thread,
    threading.Condition,
    threading.Event,
    type(threading.Lock()),
    type(threading.RLock()),
    multiprocessing.process.BaseProcess,
    queue.Queue,
)
HANDLES = (*_RESOURCES, RemovableHandle, logging.Filterer, DataLoader, ModuleType)
"""The classes that stand for something outside the state."""

_NEVER_ENTERED = (*HANDLES, type, torch.jit.ScriptModule)
# The rest of torch's objects are machinery: graphs, meshes, process groups and the like.
_ENTERED_IN_TORCH = (
    "torch.optim.",
    "torch.amp.",
    "torch.distributed.algorithms.",
    "torch.utils.data.sampler",
    "torch.utils.data.distributed",
)
_CLOSED_PACKAGES = ("ckptmgr", "torch", "numpy", "omegaconf")
_BYSTANDERS = ("Dataset", "Logger", "Trainer")  # how their classes' names end
_GLOBAL_STREAMS: tuple[Any, ...] = (random.random, np.random.random)
_SEARCHED_DEPTH = 4
_MOST_SEARCHED = 2000
_MOST_ITEMS_SEARCHED = 100


def kind_of(value: object) -> Kind:
    """Tell what a value is."""
    own_class: type = type(value)
    kind = _kind_of_class(own_class)
    if kind is Kind.CONTAINER and own_class in (tuple, frozenset) and is_constant(value):
        return Kind.CONSTANT
    if kind is Kind.ARRAY and isinstance(value, np.ndarray) and value.dtype == object:
        return Kind.CONTAINER
    if kind is Kind.GENERATOR and _is_global_stream(value):
        return Kind.OTHER
    return kind


def is_constant(value: Any) -> bool:
    """Tell whether a value is data that cannot change: a number, a text, or a tuple of those."""
    kind = type(value)
    if kind in _SCALARS:
        return True
    if kind is tuple or kind is frozenset:
        return are_constants(value)
    return isinstance(value, _CONSTANTS)


def are_constants(values: Collection[object]) -> bool:
    """Tell whether `is_constant` holds for all of them, quickly if they are scalars."""
    return _SCALARS.issuperset(map(type, values)) or all(map(is_constant, values))


def are_same_constants(first: object, second: object) -> bool:
    """Tell whether two values are constants of one type and value. NaN is the same as NaN."""
    if type(first) is not type(second) or not (is_constant(first) and is_constant(second)):
        return False
    return bool(first == second) or repr(first) == repr(second)


def is_stock_container(container: object) -> bool:
    """Tell whether a file can say all that there is to a container's class."""
    if type(container) is defaultdict:
        return container.default_factory in (None, *FACTORIES.values())
    is_named_tuple = isinstance(container, tuple) and hasattr(container, "_fields")
    return is_named_tuple or type(container) in (*_CONTAINERS, OrderedDict, Counter, np.ndarray)


def is_code_or_object(value: object) -> bool:
    """Tell whether a value is a function, a class or an object, and so no plain data."""
    kind = kind_of(value)
    if kind is Kind.OBJECT:
        return not isinstance(value, Mapping) and settings_of(value) is None
    return kind is Kind.OTHER and callable(value)


def is_handle(value: object) -> bool:
    """Tell whether a value is a function or stands for something that lies outside the state."""
    if isinstance(value, HANDLES):
        return True
    return callable(value) and kind_of(value) is Kind.OTHER


def is_bystander(
    value: object,
    packages: Packages,
    is_model: Callable[[object], bool],
    is_known: Callable[[object], bool],
) -> bool:
    """Tell whether an object takes part in training, and yet is no state of the one that holds it.

    Those are datasets, loggers, and objects that hold the model, as a Trainer does. An object from
    another package that has a file or a thread counts as a logger. What it holds only by way of an
    object that `is_known`, such as its parent, does not count.
    """
    if any(each.__name__.endswith(_BYSTANDERS) for each in type(value).__mro__):
        return True
    is_foreign = packages.isdisjoint(packages_of(value))

    def nearby(found: Found) -> Members:
        return () if is_known(found.value) else _nearby(found)

    for found in islice(walk(value, nearby), _MOST_SEARCHED):
        if is_model(found.value) or (is_foreign and isinstance(found.value, _RESOURCES)):
            return True
    return False


def can_rebuild(kind: type, packages: Packages) -> bool:
    """Tell whether an object may be made from its attributes alone, inside one from `packages`."""
    if kind in _NAMESPACES:
        return True
    if _kind_of_class(kind) is not Kind.OBJECT or issubclass(
        kind, nn.Module | torch.optim.Optimizer
    ):
        return False
    # With either, it has more to it than its attributes, and a file could have that code run.
    if kind.__new__ is not object.__new__ or hasattr(kind, "__del__"):
        return False
    package = _package_of(kind.__module__)
    return package in packages or (ANY_FOLDER in packages and os.path.isabs(package))


def imported_class(module: str, qualified_name: str) -> type | None:
    """Return the class with this name, if the script has imported or defined it."""
    found: object = sys.modules.get(module)
    for part in qualified_name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type):
        return found
    # It was defined in a function, or is a named tuple under another name. The newest is last.
    classes: list[type] = [object]
    matches = []
    for each in classes:  # it grows meanwhile
        subclasses: list[type] = type.__subclasses__(each)
        classes += [below for below in subclasses if below.__base__ is each]
        if each.__qualname__ == qualified_name and each.__module__ == module:
            matches.append(each)
    return matches[-1] if matches else None


def packages_of(value: object) -> Packages:
    """Return the packages of an object's class and of its bases, apart from Python's own."""
    kind: type = type(value)
    return _packages_of_class(kind)


@lru_cache(4096)
def _packages_of_class(kind: type) -> Packages:
    packages = {_package_of(str(each.__module__)) for each in kind.__mro__}
    return frozenset(packages - sys.stdlib_module_names)


@lru_cache(4096)
def _kind_of_class(kind: type) -> Kind:
    if kind in _SCALARS or issubclass(kind, _CONSTANTS):
        return Kind.CONSTANT
    if issubclass(kind, torch.Tensor):
        return Kind.TENSOR
    if kind is np.ndarray:  # a subclass may be a file that is mapped into memory
        return Kind.ARRAY
    if issubclass(kind, Generator) and not issubclass(kind, random.SystemRandom):
        return Kind.GENERATOR
    if issubclass(kind, _CONTAINERS):
        return Kind.CONTAINER
    return Kind.OBJECT if _has_data_in_attributes(kind) else Kind.OTHER


def _has_data_in_attributes(kind: type) -> bool:
    if issubclass(kind, _NEVER_ENTERED):
        return False
    if issubclass(kind, (nn.Module, torch.optim.Optimizer, *_NAMESPACES)):
        return True
    module = str(kind.__module__)
    if module.partition(".")[0] in _CLOSED_PACKAGES:
        return module.startswith(_ENTERED_IN_TORCH)
    has_attributes = kind.__dictoffset__ != 0 or hasattr(kind, "__slots__")
    return has_attributes and _package_of(module) not in sys.stdlib_module_names


@lru_cache(4096)
def _package_of(module: str) -> str:
    """The files of a script count as one package, though each is imported by itself."""
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is None:
        return os.getcwd() if module == "__main__" else module.partition(".")[0]
    path = Path(file).resolve()
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    if is_installed or path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve()):
        return module.partition(".")[0]
    depth = module.count(".") + (path.stem == "__init__")
    return str(path.parents[min(depth, len(path.parents) - 1)])


def _is_global_stream(value: object) -> bool:
    return value is torch.default_generator or any(value is f.__self__ for f in _GLOBAL_STREAMS)


def _nearby(found: Found) -> Members:
    value = found.value
    if found.depth >= _SEARCHED_DEPTH or isinstance(unwrap(value), nn.Module):
        return ()
    if kind_of(value) is Kind.OBJECT:
        return attributes(value).items()
    if isinstance(value, dict | list | tuple) and len(value) <= _MOST_ITEMS_SEARCHED:
        return members(value)
    return ()
