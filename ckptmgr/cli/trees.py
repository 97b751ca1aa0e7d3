"""Walks a checkpoint's tree, whatever containers its writer used."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ckptmgr.errors import DamagedError
from ckptmgr.index.paths import KeyPath
from ckptmgr.progress import progress
from ckptmgr.secrets import MASK, mask_text, mask_words, names_a_secret
from ckptmgr.serialization.lazy import LazyTensor, batches, is_tensor, read
from ckptmgr.serialization.walk import Unknown, items_of

_SLICE = 1 << 20
_MOST_CHARACTERS = 200


def children(value: object) -> dict[Any, object]:
    """Return what a container holds. A short row of numbers or strings counts as one value."""
    if isinstance(value, Unknown) and (value.arguments or value.state is not None):
        inside = children(value.state) or {"state": value.state}
        return {"arguments": value.arguments, **inside} if value.arguments else inside
    if isinstance(value, list | tuple | deque) and all(map(_is_number_or_text, value)):
        return {}
    found: dict[object, object] = {}
    for key, item in items_of(value).items():
        if isinstance(key, Unknown):  # it equals no other key, so use its name
            key = f"{key.name} {len(found)}" if key.name in found else key.name
        found[key] = item
    return found


def _is_number_or_text(value: object) -> bool:
    return isinstance(value, int | float | str | None)


def leaves(value: object, path: KeyPath = ()) -> Iterator[tuple[KeyPath, object]]:
    """Yield each value that has no children, with its key path."""
    inside = children(value)
    if not inside:
        yield path, value
    for key, item in inside.items():
        yield from leaves(item, (*path, key))


def tensors_of(tree: object) -> dict[KeyPath, torch.Tensor | LazyTensor]:
    """Return a tree's tensors by key path, each once."""
    first: dict[int, tuple[KeyPath, torch.Tensor | LazyTensor]] = {}
    for path, value in leaves(tree):
        if is_tensor(value):
            first.setdefault(id(value), (path, value))
    return dict(first.values())


def damaged_tensors(tree: object) -> tuple[str | None, list[str]]:
    """Read all of a tree's tensors. Return the first damage, and the labels of those it is in."""
    tensors = tensors_of(tree)
    problem = None
    labels = []
    with progress("Verifying", sum(tensor.nbytes for tensor in tensors.values())) as advance:
        for batch in batches(tensors, lambda path: tensors[path].nbytes):
            damage = _damage_in([tensors[path] for path in batch])
            if damage:
                problem = problem or damage
                labels += [label(path) for path in batch if _damage_in(tensors[path])]
            advance(sum(tensors[path].nbytes for path in batch))
    return problem, labels


def _damage_in(tensors: object) -> str | None:
    try:
        read(tensors)
    except DamagedError as error:
        return str(error)
    return None


def label(path: KeyPath) -> str:
    """Return a key path with dots."""
    return ".".join(map(str, path))


def shown(path: KeyPath, value: object) -> object:
    """Return a non-tensor value as plain data, or a mask if its name suggests a secret."""
    if path[:1] in [("args",), ("config",), ("hyper_parameters",)]:  # another writer masks nothing
        is_secret = any(names_a_secret(str(key)) for key in path)
        if is_secret and not isinstance(value, bool | None):
            return MASK
        if isinstance(value, str):
            return mask_text(value)
        if isinstance(value, list | tuple | deque):
            return mask_words(value)
    if isinstance(value, np.ndarray):
        return f"<numpy {value.dtype} {list(value.shape)}>"
    if isinstance(value, np.generic):
        value = value.item()
    return list(value) if isinstance(value, tuple | deque) else value


def brief(value: object) -> str:
    """Return the start of a value's text."""
    text = repr(value)
    return text if len(text) <= _MOST_CHARACTERS else f"{text[: _MOST_CHARACTERS - 3]}..."


def kind(tensor: torch.Tensor | LazyTensor) -> str:
    """Return a tensor's dtype and shape."""
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def slices(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield a tensor's values in double precision, a few at a time."""
    tensor = tensor.detach()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return (part.to(wide) for part in tensor.reshape(-1).split(_SLICE))
