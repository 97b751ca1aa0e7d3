"""Records the run's settings as plain data, with secrets masked. No value is refused."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ckptmgr.errors import CheckpointError
from ckptmgr.index.shards import is_a
from ckptmgr.secrets import MASK, mask_urls, names_a_secret
from ckptmgr.serialization.plain import MAX_DEPTH, settings_of, to_plain


def record_args(args: object) -> OrderedDict[object, object]:
    """Return `args` so that `["lr"]`, `.lr` and `vars()` all work after a default `torch.load`."""
    items = args if isinstance(args, Mapping) else _items_of(args)
    if not isinstance(items, Mapping):
        raise CheckpointError(
            "args must be a Namespace, mapping, dataclass, or an attrs, pydantic, OmegaConf or "
            f"ml_collections config, not a {type(args).__name__}."
        )
    record = OrderedDict(_clean(items, secret=False, parents=()))
    for key, value in record.items():
        if isinstance(key, str) and not hasattr(OrderedDict, key):
            setattr(record, key, value)
    return record


def _items_of(value: Any) -> object:
    return dict(value.items()) if is_a(value, "ConfigDict") else settings_of(value)


def _clean(value: object, secret: bool, parents: tuple[int, ...]) -> Any:
    if id(value) in parents or len(parents) >= MAX_DEPTH:
        return "..."
    parents = (*parents, id(value))
    if (items := _items_of(value)) is not None:
        value = items
    elif isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {
            key if type(key) is int else str(key): _clean(
                item, secret or names_a_secret(str(key)), parents
            )
            for key, item in value.items()
        }
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        cleaned = [_clean(item, secret, parents) for item in value]
        return cleaned if isinstance(value, list) else tuple(cleaned)
    try:
        value = to_plain(value, "args")[0]
    except CheckpointError:  # named, not shown: its repr could hold a credential
        kind = value if hasattr(value, "__qualname__") else type(value)
        return f"<{kind.__qualname__}>"
    if secret and not (value is None or isinstance(value, bool)):
        return MASK
    return mask_urls(value) if isinstance(value, str) else value
