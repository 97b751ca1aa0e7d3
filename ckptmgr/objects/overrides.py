"""Copes with a module that overrides one of torch's methods, and takes fewer arguments."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from torch import nn


def accepts(function: Callable[..., object], *keywords: str) -> bool:
    """Tell whether a function takes all these keyword arguments."""
    try:
        inspect.signature(function).bind_partial(**dict.fromkeys(keywords))
    except (TypeError, ValueError):
        return False
    return True


def overrides(module: nn.Module, method: str) -> bool:
    """Tell whether a module's class has its own version of one of torch's methods."""
    return getattr(type(module), method) is not getattr(nn.Module, method)


@contextmanager
def standing_in(method: str, stand_ins: list[tuple[nn.Module, object]]) -> Iterator[None]:
    """Give some modules another function for a method, for a moment. Their parents then call it."""
    before: list[Mapping[str, object]] = []
    for module, function in stand_ins:
        before.append({key: value for key, value in vars(module).items() if key == method})
        vars(module)[method] = function
    try:
        yield
    finally:
        for (module, _), own in zip(stand_ins, before, strict=True):
            del vars(module)[method]
            vars(module).update(own)
