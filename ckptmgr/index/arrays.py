"""Numpy arrays and bytes as tensors over the same memory, so that they take the tensors' path."""

from collections.abc import Callable, Mapping
from types import EllipsisType
from typing import Any, Self

import numpy as np
import torch

from ckptmgr.index.boxes import Box
from ckptmgr.index.tensors import flat_view

Array = np.ndarray[Any, np.dtype[Any]]
Buffer = Array | bytes | bytearray

_LONG_DOUBLES = "gG"
_USUAL_DTYPES = set(map(np.dtype, ("?", "u1", "i4", "i8", "f2", "f4", "f8")))
_ABOUT_LAYOUT = {"__get__", "data_ptr", "is_conj", "is_neg", "numel", "storage_offset", "stride"}


def is_numeric(dtype: np.dtype[Any]) -> bool:
    """Tell whether torch has a dtype with the same values."""
    return dtype.kind in "biufc" and dtype.char not in _LONG_DOUBLES


def as_tensor(buffer: Buffer) -> torch.Tensor:
    """Return a tensor that reads and writes a buffer's own memory.

    If an array's elements are not numbers, the tensor has their bytes along one more axis.
    """
    if isinstance(buffer, np.ndarray):
        array = np.asarray(buffer)
    else:
        array = np.frombuffer(buffer, np.uint8)
    if array.dtype in _USUAL_DTYPES and array.flags.carray and min(array.shape, default=2) > 1:
        return torch.from_numpy(array)  # an axis of one element may have any stride
    if not is_numeric(array.dtype):
        array = array[..., None].view(np.uint8)
    if not is_viewable(array):
        return ArrayTensor.of(array)
    if not array.flags.writeable or array.dtype.char == "Q":
        # torch warns of the first, and knows the second only by its other name.
        address, _ = array.__array_interface__["data"]
        array = np.asarray(_Memory(array.__array_interface__, address, array))
    return torch.from_numpy(array)


def is_viewable(array: Array) -> bool:
    """Tell whether a plain tensor can have an array's layout."""
    if not (array.dtype.isnative and array.flags.aligned):
        return False
    return all(step >= 0 and not step % array.itemsize for step in array.strides)


def have_same_bits(first: Array, second: Array) -> bool:
    """Compare two arrays of one shape a slab at a time, so that neither is copied whole."""
    if first.dtype != second.dtype:
        return False
    for offsets, sizes in Box.whole(first.shape).slabs(first.itemsize):
        slices = [slice(at, at + size) for at, size in zip(offsets, sizes, strict=True)]
        slab: tuple[slice | EllipsisType, ...] = (*slices, ...)
        if first[slab].tobytes() != second[slab].tobytes():
            return False
    return True


def run_over(tensors: list[torch.Tensor], length: int) -> torch.Tensor:
    """Return `length` elements from the start of the first of some tensors, which cover them.

    Tensors that were made of arrays overlap in memory without having one storage.
    """
    first = tensors[0]
    stored = first.untyped_storage().nbytes() // first.itemsize
    if first.storage_offset() + length <= stored:
        return flat_view(first, length)
    interface = {"version": 3, "shape": (length * first.itemsize,), "typestr": "|u1"}
    array = np.asarray(_Memory(interface, first.data_ptr(), tensors))
    return torch.from_numpy(array).view(first.dtype)


class _Memory:
    """Shows numpy some memory as writable, and keeps its owner alive."""

    def __init__(self, interface: Mapping[str, object], address: int, owner: object) -> None:
        self.__array_interface__ = {**interface, "data": (address, False)}
        self._owner = owner


class ArrayTensor(torch.Tensor):
    """Stands for an array that torch cannot view, such as a reversed or byte-swapped one.

    A slice of it is another, and `copy_` converts just that slice, in either direction. Any other
    operation gets a copy of all its values.
    """

    array: Array

    @classmethod
    def of(cls, array: Array) -> Self:
        """Return one that refers to `array`, without copying it."""
        element = torch.from_numpy(np.zeros((), _native(array.dtype)))
        tensor = element.expand(array.shape).as_subclass(cls)
        tensor.array = array
        return tensor

    def is_contiguous(self, memory_format: object = None) -> bool:
        return False

    def detach(self) -> Self:
        return self

    def __getitem__(self, slices: Any) -> Self:
        return self.of(self.array[slices])

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        if function.__name__ in _ABOUT_LAYOUT:
            return super().__torch_function__(function, (), args, kwargs)  # type: ignore[no-untyped-call]
        if function is torch.Tensor.copy_ and isinstance(args[0], cls):
            args[0].array[...] = args[1].numpy(force=True)
            return args[0]
        return function(*map(_with_values, args), **(kwargs or {}))


def _with_values(value: object) -> object:
    if not isinstance(value, ArrayTensor):
        return value
    return torch.from_numpy(np.array(value.array, _native(value.array.dtype), order="C"))


def _native(dtype: np.dtype[Any]) -> str:
    return dtype.newbyteorder("=").str
