"""Finds the objects inside a sampler, dataset or collator."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from logging import Logger
from types import ModuleType

import torch

_MOST_PARTS = 2000
_MOST_ITEMS = 64  # a longer container holds samples, and no transforms
_NOT_ENTERED = (type, ModuleType, Logger, torch.Tensor)


def parts_of(roots: Mapping[str, object], avoid: object = None) -> Iterator[tuple[str, object]]:
    """Yield each root and what it holds, by dotted path, shallow ones first."""
    pending = deque(roots.items())
    seen = {id(None), id(avoid)}
    while pending and len(seen) < _MOST_PARTS:
        path, part = pending.popleft()
        if id(part) in seen or isinstance(part, str | bytes | int | float):
            continue
        seen.add(id(part))
        yield path, part
        for key, child in _children(part):
            pending.append((f"{path}.{key}", child))


def _children(part: object) -> Iterable[tuple[object, object]]:
    if isinstance(part, _NOT_ENTERED):
        return ()
    if not isinstance(part, dict | list | tuple):
        return list(getattr(part, "__dict__", {}).items())
    if len(part) > _MOST_ITEMS:
        return ()
    return list(part.items() if isinstance(part, dict) else enumerate(part))
