"""Makes tensors of verified records, at once or lazily, as a pickle describes them."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from operator import methodcaller
from typing import Any, NamedTuple

import torch

from ckptmgr.archive.reader import PICKLE, damaged
from ckptmgr.errors import CheckpointError
from ckptmgr.serialization.lazy import LazyTensor, TensorReader, fill, sizes_of
from ckptmgr.serialization.pickling import row_major_strides
from ckptmgr.serialization.walk import find

# Smaller records are copied out, so that an optimizer's step counts do not pin whole buffers.
_ADOPT_BYTES = 1 << 10

Strides = tuple[int, ...]


class Storage(NamedTuple):
    """A record's memory, and the dtype that the pickle gives it."""

    data: torch.UntypedStorage
    dtype: torch.dtype


class RecordView(NamedTuple):
    """The address of a dense tensor: a view of a record, in elements."""

    record: str
    record_bytes: int
    offset: int
    stride: Strides


def records_for(tensors: list[LazyTensor]) -> Collection[str]:
    """Return the records that tensors of one pickle are made of."""
    names, seen, pending = list[str](), set[LazyTensor](), [*tensors]
    for tensor in pending:
        if type(address := tensor.address) is RecordView:
            names.append(address.record)
        elif isinstance(address, str):
            names.append(address)
        else:
            pending += (parts := {*find(address, LazyTensor)} - seen)
            seen |= parts
    return dict.fromkeys(names)  # in order, which saves the reader most of its sorting


def assemble(
    tensors: list[LazyTensor], records: Mapping[str, memoryview], location: str
) -> list[Any]:
    """Return the real tensors."""
    make = partial(_make, storages_in(records), {})
    uses = Counter([each.address.record for each in tensors if type(each.address) is RecordView])

    def make_window(tensor: LazyTensor) -> object:
        """Make a tensor that is all of its record, as nearly all are, in few calls."""
        record, record_bytes, offset, _ = tensor.address
        is_plain = uses[record] == 1 and not (offset or tensor.wrap) and tensor.stride is None
        if not (is_plain and 0 < tensor.nbytes == record_bytes == len(data := records[record])):
            return make(tensor)
        values = _values_over(data, tensor.dtype)
        return values if len(tensor.shape) == 1 else values.resize_(tensor.shape)

    with as_damage(location, PICKLE):
        return [*map(make_window if uses.total() == len(tensors) else make, tensors)]


def _make(
    storage: Callable[..., Storage], made: dict[LazyTensor, object], tensor: LazyTensor
) -> object:
    if isinstance(tensor.address, str):
        return storage(tensor.address, tensor.dtype, tensor.shape[0])
    if tensor not in made and type(window := tensor.address) is RecordView:
        data = storage(window.record, torch.uint8, window.record_bytes).data
        values = _dense(Storage(data, tensor.dtype), window.offset, tensor.shape, window.stride)
        made[tensor] = tensor.wrap(values) if tensor.wrap else values
    elif tensor not in made:
        build, arguments = tensor.address
        made[tensor] = build(*fill(arguments, partial(_make, storage, made)))
    return made[tensor]


@contextmanager
def as_damage(location: str, root: str) -> Iterator[None]:
    """Report whatever goes wrong with the pickle `root` as damage."""
    try:
        yield
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        raise damaged(location, f"{root} does not unpickle ({error!r})") from error


def storages_in(records: Mapping[str, memoryview]) -> Callable[..., Storage]:
    """Return a function that makes each record's storage once, given its name, dtype and length."""
    made: dict[str, torch.UntypedStorage] = {}

    def storage(name: str, dtype: torch.dtype, length: int) -> Storage:
        data = records[name]
        if type(length) is not int or len(data) != length * dtype.itemsize:
            raise ValueError(f"{name} has {len(data)} bytes, which is not what the pickle says")
        if name not in made:
            made[name] = _storage_over(data)
        return Storage(made[name], dtype)

    return storage


def typed(storage: Storage) -> torch.TypedStorage:
    """Return a storage as torch's own builders want it."""
    return torch.TypedStorage(wrap_storage=storage.data, dtype=storage.dtype, _internal=True)


def _storage_over(data: memoryview) -> torch.UntypedStorage:
    if not data:
        return torch.UntypedStorage(0, device="cpu")
    return _values_over(data, torch.uint8).untyped_storage()


def _values_over(data: memoryview, dtype: torch.dtype) -> torch.Tensor:
    values = torch.frombuffer(data, dtype=dtype)
    return values if len(data) >= _ADOPT_BYTES and values.data_ptr() % 16 == 0 else values.clone()


def deferred(
    build: Callable[..., object],
    store: TensorReader,
    views: dict[object, LazyTensor],
    *arguments: Any,
) -> object:
    """Return a lazy tensor. Equal views of one record, which is what ties are, become one."""
    first = arguments[0]
    if build is _sparse:
        values, shape = arguments[1][1:3] if first is torch.sparse_coo else arguments[1][2:4]
        return LazyTensor(shape, values.dtype, store, (build, arguments), False)
    if not isinstance(first, LazyTensor):  # a parameter that wraps some other class
        return first
    if build is _parameter and first.is_dense:
        parameter = first.at(store, first.address)
        parameter.wrap = partial(torch.nn.Parameter, requires_grad=bool(arguments[1:2] != (False,)))
        return parameter
    if build is _parameter:
        return LazyTensor(first.shape, first.dtype, store, (build, arguments[:2]), False)
    dtype, flags = (
        (arguments[6], arguments[7:]) if build is _dense_untyped else (first.dtype, arguments[6:])
    )
    tensor, size = LazyTensor(arguments[2], dtype, store, (build, arguments), False), first.nbytes
    if build is _quantized or any(flags) or type(first.address) is not str or tensor.nbytes > size:
        return tensor
    offset, stride, tensor.stride = _layout(tensor.shape, arguments[1], *arguments[3])
    tensor.address, tensor.is_dense = RecordView(first.address, size, offset, stride), True
    if len(arguments) > 4 and arguments[4]:
        tensor.wrap = methodcaller("requires_grad_")
        return tensor
    return views.setdefault((tensor.address, tensor.shape, dtype), tensor)


@lru_cache(4096)
def _layout(shape: torch.Size, *numbers: int) -> tuple[int, Strides, Strides | None]:
    """Return a tensor's offset, its strides, and those again unless they are row-major."""
    checked = tuple(sizes_of(numbers)[0])
    return checked[0], checked[1:], None if checked[1:] == row_major_strides(shape) else checked[1:]


def _check_bounds(storage: Storage, offset: int, size: Any, stride: Any) -> None:
    """`set_` would grow a storage that is too small, with whatever was in memory."""
    if any(type(number) is not int for number in (offset, *size, *stride)):
        raise TypeError("a tensor's layout is not in whole numbers")
    if all(size):
        last = offset + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
        if (last + 1) * storage.dtype.itemsize > storage.data.nbytes():
            raise ValueError(f"a tensor of shape {tuple(size)} reaches past its record")


def _dense(
    storage: Storage,
    offset: int,
    size: Any,
    stride: Any,
    requires_grad: bool = False,
    hooks: object = None,
    flags: Mapping[str, bool] | None = None,
) -> torch.Tensor:
    _check_bounds(storage, offset, size, stride)
    tensor = torch.empty(0, dtype=storage.dtype, device="cpu")
    tensor.set_(storage.data, offset, size, stride)
    if flags:
        tensor = tensor.conj().resolve_conj() if flags.get("conj") else tensor
        tensor = -tensor if flags.get("neg") else tensor
    return tensor.requires_grad_() if requires_grad else tensor


def _dense_untyped(storage: Storage, *arguments: Any) -> torch.Tensor:
    *window, dtype = arguments[:6]
    return _dense(Storage(storage.data, dtype), *window, *arguments[6:])


def _quantized(
    storage: Storage, offset: int, size: object, stride: object, *rest: object
) -> object:
    _check_bounds(storage, offset, size, stride)
    data = typed(storage)
    return torch._utils._rebuild_qtensor(data, offset, size, stride, rest[0], False, OrderedDict())


def _sparse(layout: torch.layout, parts: Any) -> torch.Tensor:
    check = bool(torch.sparse.check_sparse_tensor_invariants.is_enabled())  # as torch.load does
    if layout is torch.sparse_coo:
        coalesced = parts[3] if len(parts) > 3 else None
        return torch.sparse_coo_tensor(
            *parts[:3], device="cpu", check_invariants=check, is_coalesced=coalesced
        )
    return torch.sparse_compressed_tensor(
        *parts, layout=layout, device="cpu", check_invariants=check
    )


def _parameter(
    data: torch.Tensor, requires_grad: bool = True, *hooks_and_attributes: object
) -> torch.Tensor:
    return torch.nn.Parameter(data, requires_grad)


TENSOR_BUILDERS: dict[str, Callable[..., object]] = {
    "torch._utils._rebuild_tensor": _dense,
    "torch._utils._rebuild_tensor_v2": _dense,
    "torch._utils._rebuild_tensor_v3": _dense_untyped,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch.nn.parameter.Parameter": _parameter,
}
