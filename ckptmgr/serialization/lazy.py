"""Lazy tensors, which stand for a checkpoint's unread ones, and reading a tree of them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn, TypeGuard, TypeVar

import torch

from ckptmgr.archive.slices import Evidence
from ckptmgr.index.boxes import Box
from ckptmgr.serialization.walk import find, walk

T = TypeVar("T")

_BATCH_BYTES = 32 << 20


class LazyTensor:
    """A tensor that has not been read. `address` means something to its `reader` alone.

    Attributes:
        nbytes: The size of its values.
        is_dense: Whether its values, shape and strides are all that there is to it.
        stride: Its strides, unless it is row-major.
        wrap: A function that makes it a parameter or sets `requires_grad`, if the file says so.
        base: The memory that it is a view of, if it shares that or is not row-major.
        saved_from: The kind of accelerator that `torch.save` has recorded for it, if any.
    """

    __slots__ = (
        "address", "base", "dtype", "is_dense", "nbytes", "reader", "saved_from", "shape", "stride",
        "wrap",
    )  # fmt: skip

    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        reader: "TensorReader",
        address: Any,
        is_dense: bool = True,
        stride: tuple[int, ...] | None = None,
        wrap: Callable[[torch.Tensor], torch.Tensor] | None = None,
        base: "Base | None" = None,
        saved_from: str | None = None,
    ) -> None:
        if type(shape) is not tuple:
            if not isinstance(shape, list | tuple):
                raise ValueError("a tensor's shape is not valid")
            shape = tuple(shape)
        self.shape, self.nbytes = _measures(shape, dtype)
        self.dtype = dtype
        self.reader = reader
        self.address = address
        self.is_dense = is_dense
        self.stride = stride
        self.wrap = wrap
        self.base = base
        self.saved_from = saved_from

    def at(self, reader: "TensorReader", address: object) -> "LazyTensor":
        """Return the same tensor, to be read by another reader, without its `base`."""
        tensor = LazyTensor(self.shape, self.dtype, reader, address, True, self.stride, self.wrap)
        tensor.saved_from = self.saved_from
        return tensor

    def slabs(self, address_of: Callable[[int], object]) -> list["StoredChunk"]:
        """Cut a row-major tensor into chunks. `address_of` turns a byte offset into an address."""
        chunks = []
        offset = 0
        for box in Box.whole(self.shape).slabs(self.dtype.itemsize):
            slab = LazyTensor(box.sizes, self.dtype, self.reader, address_of(offset))
            chunks.append(StoredChunk(box, slab))
            offset += slab.nbytes
        return chunks

    def __repr__(self) -> str:
        return f"<{self.dtype} {list(self.shape)}>"

    def __reduce__(self) -> tuple[object, ...]:
        values = self.reader, self.address, self.is_dense, self.stride, self.wrap, self.base
        return type(self), (tuple(self.shape), self.dtype, *values, self.saved_from)

    def __setstate__(self, state: object) -> NoReturn:
        raise TypeError("a pickle may not alter a tensor")


class Base(NamedTuple):
    """A flat tensor that can be read in place of its views, and where one view begins in it."""

    run: LazyTensor
    offset: int


class StoredChunk(NamedTuple):
    """A box of a tensor that can be read by itself."""

    box: Box
    tensor: LazyTensor


class TensorReader:
    """Reads the tensors of one file, and checks them as far as its format allows."""

    def read(self, tensors: list[LazyTensor]) -> list[torch.Tensor]:
        """Return the values of some tensors, which are best read together."""
        raise NotImplementedError

    def chunks(self, tensor: LazyTensor) -> list[StoredChunk]:
        """Return the smallest parts of a dense tensor that can be read by themselves."""
        return [StoredChunk(Box.whole(tensor.shape), tensor)]

    def position(self, tensor: LazyTensor) -> tuple[str, int]:
        """Return a chunk's file and offset. Chunks with the same position must be read together."""
        return "", id(tensor)

    def evidence(self) -> Iterable[Evidence]:
        """Return the checksums of the chunks that were read but cannot be checked alone."""
        return ()

    def forget(self) -> None:
        """Drop the evidence, so that a chunk need no longer read as it did before."""


def sizes_of(values: tuple[int, ...]) -> tuple[torch.Size, int]:
    """Return a shape or strides from a file, and their product. Raise if they are not valid."""
    if not all(type(value) is int and value >= 0 for value in values):
        raise ValueError("a tensor's shape or layout is not in whole numbers")
    return torch.Size(values), math.prod(values)


@lru_cache(4096)  # a model has few shapes, and every tensor asks
def _measures(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[torch.Size, int]:
    if not isinstance(dtype, torch.dtype):
        raise ValueError("a tensor's dtype is not valid")
    size, count = sizes_of(shape)
    return size, count * dtype.itemsize


def is_tensor(value: object) -> TypeGuard[LazyTensor | torch.Tensor]:
    """Tell whether `value` is a tensor, read or not. A trusted file's tree has real ones."""
    return isinstance(value, LazyTensor | torch.Tensor)


def read_all(tensors: Iterable[LazyTensor]) -> dict[LazyTensor, torch.Tensor]:
    """Return the values of some tensors from any files."""
    by_reader: dict[TensorReader, list[LazyTensor]] = {}
    for tensor in tensors:
        by_reader.setdefault(tensor.reader, []).append(tensor)
    real: dict[LazyTensor, torch.Tensor] = {}
    for reader, some in by_reader.items():
        real.update(zip(some, reader.read(some), strict=True))
    return real


def read(tree: Any) -> Any:
    """Return any part of any checkpoint's tree with real tensors. Only those are read."""
    real = read_all(find(tree, LazyTensor))
    return fill(tree, real.__getitem__) if real else tree


def read_each(items: Mapping[T, object]) -> Iterator[tuple[T, Any]]:
    """Yield the items with real tensors, holding only a few at a time."""

    def size_of(key: T) -> int:
        return sum(tensor.nbytes for tensor in find(items[key], LazyTensor))

    for keys in batches(items, size_of):
        yield from zip(keys, read([items[key] for key in keys]), strict=True)


def batches(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Yield runs of `items` that are small enough to hold, unless one item alone is larger."""
    batch: list[T] = []
    total = 0
    for item in items:
        size = size_of(item)
        if batch and total + size > _BATCH_BYTES:
            yield batch
            batch = []
            total = 0
        total += size
        batch.append(item)
    if batch:
        yield batch


def fill(tree: object, real: Callable[[LazyTensor], object]) -> Any:
    """Return a copy of `tree` with `real(tensor)` for each lazy tensor."""
    return walk(tree, LazyTensor, lambda _, tensor: real(tensor))
