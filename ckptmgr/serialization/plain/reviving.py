"""From plain data back to state, with the help of the live value that it is to replace."""

import copy
import sys
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from ckptmgr.index.paths import KeyPath
from ckptmgr.serialization.plain.kinds import (
    FACTORIES,
    Note,
    is_record,
    is_wrapper_subclass,
    settings_of,
)
from ckptmgr.serialization.walk import items_of, leaves, walk, with_items

T = TypeVar("T")


@dataclass(slots=True)
class _Notes:
    """The notes at one key path, and those below it."""

    here: list[tuple[str, object]] = field(default_factory=list)
    below: dict[object, "_Notes"] = field(default_factory=dict)


def revive(value: Any, notes: Iterable[Note], live: object = None) -> Any:
    """Undo `to_plain`. No class is imported: those that a file cannot name come from `live`."""
    root = _Notes()
    for path, kind, detail in notes:
        node = root
        for key in path:
            if key not in node.below:
                node.below[key] = _Notes()
            node = node.below[key]
        node.here.append((kind, detail))
    return _undo(value, root, live)


def replace_at(value: object, replacements: Iterable[tuple[KeyPath, object]]) -> object:
    """Return plain data with other values at some key paths."""
    return revive(value, [(path, "replaced", item) for path, item in replacements])


def rebuild_subclass(inner: dict[str, Any], detail: Mapping[str, Any], live: Any) -> Any:
    """Return the tensor that `describe_subclass` described, around these inner tensors."""
    module, name = detail["class"]
    kind = _loaded_class(module, name, live)
    is_known = isinstance(kind, type) and issubclass(kind, torch.Tensor)
    if not is_known or not ("context" in detail or type(live) is kind):
        raise TypeError(f"it holds a {name}, and there is no live one to rebuild it from")
    context = None
    if type(live) is kind:
        _, context = live.__tensor_flatten__()
    if "context" in detail:
        saved, notes = detail["context"]
        context = revive(saved, notes, context)
    stride = torch.empty(detail["shape"], device="meta").stride()
    return kind.__tensor_unflatten__(inner, context, detail["shape"], stride)


def child_of(live: object, key: object) -> object:
    """Return what stands at `key` in a live container, or else something like it, or None."""
    if live is None:
        return None
    if isinstance(live, defaultdict) and key not in live and live.default_factory:
        return live.default_factory()
    if isinstance(live, Mapping):
        return live.get(key)
    if isinstance(live, list | tuple | deque):
        if not (live and isinstance(key, int)):
            return None
        return live[min(key, len(live) - 1)]
    if is_wrapper_subclass(live):
        return getattr(live, key, None) if isinstance(key, str) else None
    settings = settings_of(live)
    return settings.get(key) if isinstance(settings, Mapping) else None


def tensors_in(value: object, path: KeyPath = ()) -> list[tuple[KeyPath, torch.Tensor]]:
    """Return each tensor in plain data, with its key path."""
    return leaves(value, torch.Tensor, path)


def map_tensors(
    value: object,
    live: object,
    change: Callable[[T, object], object],
    kind: type[T] = torch.Tensor,  # type: ignore[assignment]
) -> Any:
    """Return plain data with `change(tensor, what stands there in live)` for each tensor."""
    if live is None:
        return walk(value, kind, lambda _, tensor: change(tensor, None))
    return walk(value, kind, lambda path, tensor: change(tensor, reduce(child_of, path, live)))


def _undo(value: object, notes: _Notes, live: object) -> object:
    if notes.below:
        items = items_of(value)
        changed = {}
        for key, below in notes.below.items():
            if key in items:  # a caller may have left some out
                changed[key] = _undo(items[key], below, child_of(live, key))
        if changed:
            value = with_items(value, changed)
    for kind, detail in notes.here:
        value = _REVIVERS[kind](value, detail, live)
    return value


def _loaded_class(module: str, qualified_name: str, live: object) -> Any:
    """Return what a name stands for among the classes that the script has imported, or None."""
    if type(live).__qualname__ == qualified_name:
        return type(live)
    kind: object = sys.modules.get(module)
    for part in qualified_name.split("."):
        kind = getattr(kind, "__dict__", {}).get(part)
    return kind


def _revive_array(value: object, dtype: str, live: object) -> object:
    if isinstance(value, torch.Tensor):
        value = value.numpy()
    return np.array(value, dtype=dtype)


def _revive_defaultdict(value: Any, name: str, live: object) -> object:
    factory = FACTORIES.get(name) or getattr(live, "default_factory", None)
    return defaultdict(factory, value)


def _revive_enum(value: object, detail: tuple[str, str, str], live: object) -> object:
    module, qualified_name, member = detail
    kind = _loaded_class(module, qualified_name, live)
    if isinstance(kind, type) and issubclass(kind, Enum):
        return kind.__members__.get(member, value)
    return value


def _revive_keys(value: Any, changed: list[tuple[object, list[Note]]], live: object) -> object:
    example = None
    if isinstance(live, Mapping | set | frozenset):
        example = next(iter(live), None)
    keys = {key: revive(key, notes, example) for key, notes in changed}
    if isinstance(value, set):
        return {keys.get(key, key) for key in value}
    return type(value)({keys.get(key, key): item for key, item in value.items()})


def _revive_namedtuple(value: Any, detail: None, live: Any) -> object:
    if hasattr(live, "_fields") and len(live) == len(value):
        return live._make(value)
    return value


def _revive_settings(value: Any, is_namespace: bool, live: object) -> object:
    if is_record(live) and not isinstance(live, Namespace):
        result = copy.copy(live)
        for key, item in value.items():
            with suppress(AttributeError):  # a field that a class with slots has lost
                object.__setattr__(result, key, item)
        return result
    return Namespace(**value) if is_namespace else value


_REVIVERS: dict[str, Callable[[Any, Any, object], object]] = {
    "array": _revive_array,
    "defaultdict": _revive_defaultdict,
    "deque": lambda value, maxlen, live: deque(value, maxlen),
    "enum": _revive_enum,
    "frozenset": lambda value, detail, live: frozenset(value),
    "keys": _revive_keys,
    "namedtuple": _revive_namedtuple,
    "path": lambda value, detail, live: Path(value),
    "replaced": lambda value, replacement, live: replacement,
    "scalar": lambda value, dtype, live: np.dtype(dtype).type(value),
    "settings": _revive_settings,
    "subclass": rebuild_subclass,
}
