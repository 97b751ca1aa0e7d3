"""Turns an indexed tree into the pickle that `torch.load` expects, if it can be read again."""

import copyreg
import io
import math
import pickle
import secrets
from collections import OrderedDict
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import NamedTuple

import torch

from ckptmgr.archive.limits import (
    MAX_NESTING,
    MAX_PICKLE_BYTES,
    LimitError,
    check_limit,
    most_values,
)
from ckptmgr.errors import CheckpointError
from ckptmgr.index.entries import TensorEntry
from ckptmgr.serialization.indexing import Rebuild, TensorRef
from ckptmgr.serialization.lazy import TensorReader
from ckptmgr.serialization.rebuilding import STORAGE_NAMES, row_major_strides
from ckptmgr.serialization.unpickling import unpickle_lazily
from ckptmgr.serialization.walk import CONTAINERS, SCALARS, children

_SUBJECT = "The state to be saved"
_STORAGE_TYPES = {dtype: getattr(torch, name) for dtype, name in STORAGE_NAMES.items()}

# Upper bounds on what the reader counts, for a tensor or any other leaf, and for a container.
_LEAF_DEPTH = 20
_LEAF_VALUES = 512
_CONTAINER_DEPTH = 3
_CONTAINER_VALUES = 8
_SINGLE_VALUES = SCALARS - {torch.Size}
_LEAVES = {TensorRef, bytes, bytearray, complex, torch.device, torch.layout, torch.qscheme}

_Reduction = tuple[Callable[..., object], tuple[object, ...]]


def pickle_tree(tree: object, keys: Mapping[TensorEntry, str]) -> bytes:
    """Return `data.pkl` for a tree whose entries lie in the records `data/{key}`.

    Raises:
        LimitError: If a load would refuse it.
    """
    data = _dump(tree, keys)
    check_limit(_SUBJECT, "its pickle's size", len(data), MAX_PICKLE_BYTES)
    bound = _bound(tree, 0, {})
    if bound.depth > MAX_NESTING or bound.values > most_values(len(data)):
        _read_back(data)
    return data


def _dump(tree: object, keys: Mapping[TensorEntry, str]) -> bytes:
    """Pickle a tree, in which each tensor's storage is a persistent id, as `torch.load` expects.

    The pickler's own hook for such ids would be called for every value, and double its time. So
    each storage is followed by a random number, which then gives way to the opcode for an id.
    """
    marker = secrets.randbits(128) | 1 << 128
    hooks: OrderedDict[object, object] = OrderedDict()
    rebuild_dense = torch._utils._rebuild_tensor_v2

    def reduce_tensor(ref: TensorRef) -> _Reduction:
        entry = ref.entry
        kind = _STORAGE_TYPES.get(ref.dtype)
        if kind is None:
            storage = "storage", torch.UntypedStorage, keys[entry], "cpu", entry.nbytes
        else:
            storage = "storage", kind, keys[entry], "cpu", entry.nbytes // ref.dtype.itemsize
        view = storage, marker, ref.offset, ref.shape, ref.stride or row_major_strides(ref.shape)
        if kind is None:
            return torch._utils._rebuild_tensor_v3, (*view, ref.requires_grad, hooks, ref.dtype)
        if ref.quantizer is not None:
            return torch._utils._rebuild_qtensor, (*view, ref.quantizer, False, hooks)
        return rebuild_dense, (*view, ref.requires_grad, hooks)

    file = io.BytesIO()
    pickler = pickle.Pickler(file, protocol=2)
    reducers = {TensorRef: reduce_tensor, Rebuild: attrgetter("function", "arguments")}
    pickler.dispatch_table = copyreg.dispatch_table | reducers  # type: ignore[assignment]
    pickler.dump(tree)
    pickled_marker = pickle.dumps(marker, protocol=2)[2:-1]  # without the protocol and the stop
    return file.getvalue().replace(pickled_marker, pickle.BINPERSID)


class _Bound(NamedTuple):
    depth: float
    values: float


_UNBOUNDED = _Bound(math.inf, math.inf)


def _bound(value: object, level: int, known: dict[int, _Bound]) -> _Bound:
    """Return a bound on what the reader will measure, in a small part of the time that it takes.

    Ordinary state is far inside the limits, so the bound settles the matter.
    """
    kind = type(value)
    if kind in _SINGLE_VALUES or kind in _LEAVES:
        return _Bound(_LEAF_DEPTH, _LEAF_VALUES)
    if isinstance(value, torch.Size):
        return _Bound(_CONTAINER_DEPTH, _CONTAINER_VALUES + len(value))
    if isinstance(value, Rebuild):
        inside = children(value.arguments)
    elif kind in CONTAINERS and level < MAX_NESTING:
        inside = children(value)
    else:
        return _UNBOUNDED
    depth: float = _LEAF_DEPTH
    values: float = _CONTAINER_VALUES + 2 * len(inside)
    if not _SINGLE_VALUES.issuperset(map(type, inside)):
        for child in inside:
            if type(child) in _LEAVES:
                values += _LEAF_VALUES
            elif type(child) not in _SINGLE_VALUES:
                if id(child) not in known:
                    known[id(child)] = _bound(child, level + 1, known)
                depth = max(depth, known[id(child)].depth)
                values += known[id(child)].values
    return _Bound(depth + _CONTAINER_DEPTH, values)


def _read_back(data: bytes) -> None:
    """Let the reader itself judge a pickle."""
    try:
        unpickle_lazily(data, _SUBJECT, TensorReader())
    except LimitError:
        raise
    except CheckpointError:
        pass  # it has objects that the caller has chosen to pickle, for a load with `trust`
