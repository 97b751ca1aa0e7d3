"""Makes real tensors of verified records, as a pickle has described them."""

import operator
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from ckptmgr.archive.reader import PICKLE, damaged
from ckptmgr.errors import CheckpointError
from ckptmgr.serialization.lazy import LazyTensor, fill
from ckptmgr.serialization.walk import find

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

# Smaller records are copied out, so that an optimizer's step counts do not pin whole buffers.
_ADOPT_BYTES = 1 << 10

Strides = tuple[int, ...]


class Storage(NamedTuple):
    """A record's memory, and the dtype that the pickle gives it."""

    data: torch.UntypedStorage
    dtype: torch.dtype

    def typed(self) -> torch.TypedStorage:
        """Return it as torch's own builders want it."""
        return torch.TypedStorage(wrap_storage=self.data, dtype=self.dtype, _internal=True)


class RecordView(NamedTuple):
    """The address of a dense tensor: a view of a record, in elements."""

    record: str
    record_bytes: int
    offset: int
    stride: Strides


class Recipe(NamedTuple):
    """The address of any other tensor: `build(*arguments)`, once their lazy tensors are real."""

    build: Callable[..., object]
    arguments: tuple[object, ...]


Address = RecordView | Recipe | str
"""Where a pickle's lazy tensor is. A bare storage has its record's name."""


@lru_cache(4096)
def row_major_strides(shape: tuple[int, ...]) -> Strides:
    """Return the strides that torch gives a new tensor."""
    if not shape:
        return ()
    sizes_from_last = [max(size, 1) for size in reversed(shape[1:])]
    return tuple(accumulate(sizes_from_last, operator.mul, initial=1))[::-1]


def records_for(tensors: list[LazyTensor]) -> Collection[str]:
    """Return the records that tensors of one pickle are made of."""
    names: list[str] = []
    seen: set[LazyTensor] = set()
    pending = list(tensors)
    for tensor in pending:  # which grows meanwhile
        address: Address = tensor.address
        if isinstance(address, RecordView):
            names.append(address.record)
        elif isinstance(address, str):
            names.append(address)
        else:
            parts = set(find(address.arguments, LazyTensor)) - seen
            pending += parts
            seen |= parts
    return dict.fromkeys(names)  # in order, which saves the reader most of its sorting


def assemble(
    tensors: list[LazyTensor], records: Mapping[str, memoryview], location: str
) -> list[Any]:
    """Return the real tensors."""
    maker = _Maker(records)
    with as_damage(location, PICKLE):
        if not all(type(tensor.address) is RecordView for tensor in tensors):
            return [maker.make(tensor) for tensor in tensors]
        uses = Counter([tensor.address.record for tensor in tensors])
        made: list[object] = []
        for tensor in tensors:
            # Nearly every tensor is all of a record of its own, and then takes few calls.
            record, record_bytes, offset, _ = tensor.address
            data = records[record]
            is_all = 0 < tensor.nbytes == record_bytes == len(data) and not offset
            if is_all and uses[record] == 1 and tensor.stride is None and tensor.wrap is None:
                values = _values_over(data, tensor.dtype)
                made.append(values if len(tensor.shape) == 1 else values.resize_(tensor.shape))
            else:
                made.append(maker.make(tensor))
        return made


@contextmanager
def as_damage(location: str, record: str) -> Iterator[None]:
    """Report whatever goes wrong with the pickle in `record` as damage."""
    try:
        yield
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        raise damaged(location, f"{record} does not unpickle ({error!r})") from error


class Storages:
    """Makes each record's storage once."""

    def __init__(self, records: Mapping[str, memoryview]) -> None:
        self._records = records
        self._made: dict[str, torch.UntypedStorage] = {}

    def get(self, name: str, dtype: torch.dtype, length: int) -> Storage:
        """Return a record that the pickle says has `length` elements of `dtype`."""
        data = self._records[name]
        if type(length) is not int or len(data) != length * dtype.itemsize:
            raise ValueError(f"{name} has {len(data)} bytes, which is not what the pickle says")
        if name not in self._made:
            self._made[name] = _storage_over(data)
        return Storage(self._made[name], dtype)


class _Maker:
    """Makes each lazy tensor once, so that what is shared stays so."""

    def __init__(self, records: Mapping[str, memoryview]) -> None:
        self._storages = Storages(records)
        self._made: dict[LazyTensor, object] = {}

    def make(self, tensor: LazyTensor) -> object:
        if tensor not in self._made:
            self._made[tensor] = self._make(tensor, tensor.address)
        return self._made[tensor]

    def _make(self, tensor: LazyTensor, address: Address) -> object:
        if isinstance(address, str):
            return self._storages.get(address, tensor.dtype, tensor.shape[0])
        if isinstance(address, Recipe):
            return address.build(*fill(address.arguments, self.make))
        storage = self._storages.get(address.record, torch.uint8, address.record_bytes)
        values = dense(storage, tensor.dtype, address.offset, tensor.shape, address.stride)
        return tensor.wrap(values) if tensor.wrap else values


def dense(
    storage: Storage,
    dtype: torch.dtype,
    offset: int,
    size: Sequence[int],
    stride: Sequence[int],
    requires_grad: bool = False,
    flags: Mapping[str, bool] | None = None,
) -> torch.Tensor:
    """Return a view of a storage. `flags` say whether it is a conjugate or negative one."""
    _check_bounds(Storage(storage.data, dtype), offset, size, stride)
    tensor = torch.empty(0, dtype=dtype, device="cpu")
    tensor.set_(storage.data, offset, size, stride)
    if flags and flags.get("conj"):
        tensor = tensor.conj().resolve_conj()
    if flags and flags.get("neg"):
        tensor = -tensor
    return tensor.requires_grad_() if requires_grad else tensor


def quantized(
    storage: Storage, offset: int, size: Sequence[int], stride: Sequence[int], quantizer: object
) -> object:
    """Return a quantized view of a storage."""
    _check_bounds(storage, offset, size, stride)
    data = storage.typed()
    return torch._utils._rebuild_qtensor(
        data, offset, size, stride, quantizer, False, OrderedDict()
    )


def sparse(layout: torch.layout, parts: Sequence[Any]) -> torch.Tensor:
    """Return a sparse tensor, from its indices, values and shape."""
    check = bool(torch.sparse.check_sparse_tensor_invariants.is_enabled())  # as torch.load does
    if layout is not torch.sparse_coo:
        return torch.sparse_compressed_tensor(
            *parts, layout=layout, device="cpu", check_invariants=check
        )
    indices, values, shape = parts[:3]
    is_coalesced = parts[3] if len(parts) > 3 else None
    return torch.sparse_coo_tensor(
        indices, values, shape, device="cpu", check_invariants=check, is_coalesced=is_coalesced
    )


def _check_bounds(
    storage: Storage, offset: int, size: Sequence[int], stride: Sequence[int]
) -> None:
    """`set_` would grow a storage that is too small, with whatever was in memory."""
    if any(type(number) is not int for number in (offset, *size, *stride)):
        raise TypeError("a tensor's strides are not whole numbers")
    if all(size):
        last = offset + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
        if (last + 1) * storage.dtype.itemsize > storage.data.nbytes():
            raise ValueError(f"a tensor of shape {tuple(size)} reaches past its record")


def _storage_over(data: memoryview) -> torch.UntypedStorage:
    if not data:
        return torch.UntypedStorage(0, device="cpu")
    return _values_over(data, torch.uint8).untyped_storage()


def _values_over(data: memoryview, dtype: torch.dtype) -> torch.Tensor:
    values = torch.frombuffer(data, dtype=dtype)
    if len(data) >= _ADOPT_BYTES and values.data_ptr() % 16 == 0:
        return values
    return values.clone()
