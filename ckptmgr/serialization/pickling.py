"""Turns an indexed tree into the pickle that `torch.load` expects."""

import copyreg
import io
import operator
import pickle
from collections import OrderedDict
from collections.abc import Mapping
from functools import lru_cache
from itertools import accumulate

import torch

from ckptmgr.archive.limits import MAX_PICKLE_BYTES, check_limit
from ckptmgr.index.entries import TensorEntry
from ckptmgr.serialization.indexing import Rebuild, TensorRef

STORAGE_NAMES = {
    torch.float64: "DoubleStorage",
    torch.float32: "FloatStorage",
    torch.float16: "HalfStorage",
    torch.bfloat16: "BFloat16Storage",
    torch.int64: "LongStorage",
    torch.int32: "IntStorage",
    torch.int16: "ShortStorage",
    torch.int8: "CharStorage",
    torch.uint8: "ByteStorage",
    torch.bool: "BoolStorage",
    torch.complex128: "ComplexDoubleStorage",
    torch.complex64: "ComplexFloatStorage",
    torch.qint8: "QInt8Storage",
    torch.qint32: "QInt32Storage",
    torch.quint8: "QUInt8Storage",
}
"""The dtypes that have a storage class. Newer ones are stored as untyped bytes."""

_STORAGE_TYPES = {dtype: getattr(torch, name) for dtype, name in STORAGE_NAMES.items()}


def pickle_tree(tree: object, keys: Mapping[TensorEntry, str]) -> bytes:
    """Return `data.pkl` for a tree whose entries lie in the records `data/{key}`."""
    hooks: OrderedDict[object, object] = OrderedDict()
    storage: object = None  # what `torch.load` is told of the record of the tensor being pickled

    def reduce_tensor(ref: TensorRef) -> tuple[object, tuple[object, ...]]:
        nonlocal storage
        key, size, dtype = keys[ref.entry], ref.entry.nbytes, ref.dtype
        if kind := _STORAGE_TYPES.get(dtype):
            storage = "storage", kind, key, "cpu", size // dtype.itemsize
        else:
            storage = "storage", torch.UntypedStorage, key, "cpu", size
        view = storage, ref.offset, ref.shape, ref.stride or row_major_strides(ref.shape)
        if kind is None:
            return torch._utils._rebuild_tensor_v3, (*view, ref.requires_grad, hooks, dtype)
        if ref.quantizer is not None:
            return torch._utils._rebuild_qtensor, (*view, ref.quantizer, False, hooks)
        return torch._utils._rebuild_tensor_v2, (*view, ref.requires_grad, hooks)

    class Pickler(pickle.Pickler):
        def persistent_id(self, obj: object) -> object:
            return obj if obj is storage else None

    pickler = Pickler(file := io.BytesIO(), protocol=2)
    reducers = {TensorRef: reduce_tensor, Rebuild: operator.attrgetter("function", "arguments")}
    pickler.dispatch_table = copyreg.dispatch_table | reducers  # type: ignore[assignment]
    pickler.dump(tree)
    check_limit("The state to be saved", "its pickle's size", file.tell(), MAX_PICKLE_BYTES)
    return file.getvalue()


@lru_cache(4096)
def row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the strides that torch gives a new tensor."""
    if len(shape) < 2:
        return (1,) * len(shape)
    return tuple(accumulate((max(n, 1) for n in shape[:0:-1]), operator.mul, initial=1))[::-1]
