"""Records the run's settings as plain data, with secrets masked. No value is refused."""

from collections import OrderedDict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ckptmgr.errors import CheckpointError
from ckptmgr.index.shards import is_a
from ckptmgr.secrets import MASK, mask_text, mask_urls, mask_words, names_a_secret
from ckptmgr.serialization.plain import MAX_DEPTH, settings_of, to_plain


def record_args(args: object) -> OrderedDict[object, object]:
    """Return `args` so that `["lr"]`, `.lr` and `vars()` all work after a default `torch.load`."""
    items = args if isinstance(args, Mapping) else _items_of(args)
    if not isinstance(items, Mapping):
        raise CheckpointError(
            "args must be a Namespace, mapping, dataclass, or an attrs, pydantic, OmegaConf or "
            f"ml_collections config, not a {type(args).__name__}."
        )
    record = OrderedDict(_clean_items(items, is_secret=False, parents=(id(items),)))
    for key, value in record.items():
        if isinstance(key, str) and not hasattr(OrderedDict, key):
            setattr(record, key, value)
    return record


def _items_of(value: Any) -> object:
    if is_a(value, "ConfigDict"):
        return dict(value.items())
    return settings_of(value)


def _clean(value: object, is_secret: bool, parents: tuple[int, ...]) -> object:
    if id(value) in parents or len(parents) >= MAX_DEPTH:
        return "..."
    parents = (*parents, id(value))
    items = _items_of(value)
    if items is not None:
        value = items
    elif isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping):
        return _clean_items(value, is_secret, parents)
    if isinstance(value, list | tuple | deque) and not isinstance(value, torch.Size):
        cleaned = mask_words(_clean(item, is_secret, parents) for item in value)
        return tuple(cleaned) if isinstance(value, tuple) else cleaned
    return _clean_leaf(value, is_secret)


def _clean_items(
    items: Mapping[object, object], is_secret: bool, parents: tuple[int, ...]
) -> dict[object, object]:
    cleaned: dict[object, object] = {}
    for key, item in items.items():
        name = key if type(key) is int else mask_urls(str(key))
        cleaned[name] = _clean(item, is_secret or names_a_secret(str(name)), parents)
    return cleaned


def _clean_leaf(value: object, is_secret: bool) -> object:
    try:
        if type(value) is not bytes:  # long ones would become a tensor, which is not masked
            value, _ = to_plain(value, "args")
    except CheckpointError:  # named, not shown: its repr could hold a credential
        name = getattr(value, "__qualname__", type(value).__qualname__)
        return f"<{name}>"
    if is_secret and not isinstance(value, bool | None):
        return MASK
    if isinstance(value, str):
        return mask_text(value)
    if isinstance(value, bytes):
        return mask_text(value.decode("latin-1")).encode("latin-1")
    if isinstance(value, set):
        return {mask_text(each) if isinstance(each, str) else each for each in value}
    return value
