"""Wraps a method of one object of Lightning's, in a way that survives the pickling of a Trainer."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from ckptmgr.errors import CheckpointError

Trainer = Any
"""From either of Lightning's two packages."""
Method = Callable[..., Any]

PACKAGES = ("lightning.pytorch", "pytorch_lightning")


class _Hook:
    def __init__(self, owner: object, name: str, around: Method) -> None:
        self._owner = owner
        self._name = name
        self._around = around

    def __call__(self, *args: object, **kwargs: object) -> object:
        own = partial(getattr(type(self._owner), self._name), self._owner)
        return self._around(own, *args, **kwargs)


def hook(owner: object, name: str, around: Method) -> None:
    """Have an object call `around` in place of a method. It is given that method first."""
    vars(owner)[name] = _Hook(owner, name, around)


def is_hooked(owner: object, name: str) -> bool:
    """Tell whether `hook` has been called for a method."""
    return isinstance(vars(owner).get(name), _Hook)


def package_of(trainer: object) -> ModuleType:
    """Return the package that a Trainer comes from."""
    for kind in type(trainer).__mro__:
        package = kind.__module__.removesuffix(".trainer.trainer")
        if package in PACKAGES:
            return import_module(package)
    raise CheckpointError(f"manage takes a Lightning Trainer, not a {type(trainer).__name__}.")


def callbacks_of(trainer: Trainer, *kinds: str) -> list[Any]:
    """Return a Trainer's callbacks that are of some of Lightning's classes."""
    package = package_of(trainer)
    classes = tuple(getattr(package.callbacks, kind) for kind in kinds)
    return [callback for callback in trainer.callbacks if isinstance(callback, classes)]
