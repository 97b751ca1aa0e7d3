"""The kinds of value that are stored as plain containers, though they are none."""

import dataclasses
import sys
from argparse import Namespace
from collections import Counter, deque
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from pydantic import BaseModel

from ckptmgr.index.paths import KeyPath
from ckptmgr.index.shards import PLAIN_TENSORS, is_sharded

Note = tuple[KeyPath, str, Any]
"""Where a value was converted, from what kind, and what else is needed to undo that."""

FACTORIES: dict[str, Callable[[], object]] = {
    kind.__name__: kind for kind in (int, float, str, list, dict, set, deque, Counter)
}
"""The factories of a `defaultdict` that a note can name."""


def is_record(value: object) -> bool:
    """Tell whether `value` is a dataclass or the like, which keeps its items as attributes."""
    kind = type(value)
    has_fields = hasattr(kind, "__dataclass_fields__") or hasattr(kind, "__attrs_attrs__")
    return has_fields or isinstance(value, Namespace | SimpleNamespace | BaseModel)


def is_wrapper_subclass(value: object) -> bool:
    """Tell whether `value` is a tensor that is made of other tensors, as torchao's are."""
    kind = type(value)
    if kind in PLAIN_TENSORS:
        return False
    return hasattr(kind, "__tensor_flatten__") and not is_sharded(value)


def settings_of(value: object) -> Mapping[Any, object] | list[object] | None:
    """Return the items of a config container, or None if `value` is not one."""
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    if isinstance(value, BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    attrs_fields = getattr(type(value), "__attrs_attrs__", None)
    if attrs_fields:
        return {field.name: getattr(value, field.name) for field in attrs_fields}
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is None or not omegaconf.OmegaConf.is_config(value):
        return None
    try:
        items = omegaconf.OmegaConf.to_container(value, resolve=True)
    except omegaconf.errors.OmegaConfBaseException:  # an interpolation that has no value here
        items = omegaconf.OmegaConf.to_container(value)
    return items if isinstance(items, dict | list) else None
