"""Numbers a checkpoint's tensors, so that the ranks can speak of them without opening it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import torch

from ckptmgr.devices import tensor_over
from ckptmgr.distributed.steps import Key
from ckptmgr.index.paths import KeyPath
from ckptmgr.index.tensors import bytes_of, tie_of
from ckptmgr.loading.assignment import FilePosition, Stored
from ckptmgr.serialization.lazy import (
    Base,
    LazyTensor,
    StoredChunk,
    TensorReader,
    fill,
    read,
    read_all,
)
from ckptmgr.serialization.walk import walk


class StoredTensors:
    """The tensors of a checkpoint that this rank has opened, by number."""

    def __init__(self, tensors: list[LazyTensor]) -> None:
        self._tensors = tensors
        self._chunks: dict[int, list[StoredChunk]] = {}

    def table(self) -> list[tuple[Stored, list[FilePosition]]]:
        """Return how each tensor is cut into chunks, and where those lie in the files."""
        table = []
        for number, tensor in enumerate(self._tensors):
            chunks = self._chunks_of(number)
            stored = Stored(tuple(tensor.shape), tensor.dtype, tuple(box for box, _ in chunks))
            table.append((stored, [each.reader.position(each) for _, each in chunks]))
        return table

    def as_bytes(self, tree: object) -> Any:
        """Read a part of the numbered tree, in a form that can be sent. See `from_bytes`."""
        real = read(fill(tree, lambda numbered: self._tensors[numbered.address]))
        return walk(real, torch.Tensor, lambda _, tensor: _SmallTensor.of(tensor))

    def chunk(self, chunk: Key) -> StoredChunk:
        """Return one chunk's box, and the lazy tensor with its values."""
        number, index = chunk
        return self._chunks_of(number)[index]

    def size_of(self, chunk: Key) -> int:
        """Return the bytes in one chunk."""
        return self.chunk(chunk).tensor.nbytes

    def read(self, chunks: Iterable[Key]) -> dict[Key, torch.Tensor]:
        """Return the values of some chunks."""
        tensors = {chunk: self.chunk(chunk).tensor for chunk in chunks}
        values = read_all(tensors.values())
        return {chunk: values[tensor].detach() for chunk, tensor in tensors.items()}

    def _chunks_of(self, number: int) -> list[StoredChunk]:
        if number not in self._chunks:
            tensor = self._tensors[number]
            self._chunks[number] = tensor.reader.chunks(tensor)
        return self._chunks[number]


@dataclass(frozen=True)
class _SmallTensor:
    """A small tensor. torch cannot unpickle a tensor of every dtype by itself."""

    data: bytes
    shape: torch.Size
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        return cls(bytes_of(tensor), tensor.shape, tensor.dtype)

    def tensor(self) -> torch.Tensor:
        return tensor_over(memoryview(bytearray(self.data)), self.shape, self.dtype)


def from_bytes(tree: object) -> Any:
    """Return a tree with a real tensor for each that `StoredTensors.as_bytes` has read."""
    return walk(tree, _SmallTensor, lambda _, each: each.tensor())


class _InMemory(TensorReader):
    """The tensors that were read as the checkpoint was opened, as a trusted file's are."""

    def read(self, tensors: list[LazyTensor]) -> list[torch.Tensor]:
        return [tensor.address for tensor in tensors]


class _Numbered(LazyTensor):
    """It is the same tensor wherever it has the same number, though it came in two messages."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Numbered) and self.address == other.address

    def __hash__(self) -> int:
        number: int = self.address
        return number


def number_tensors(tree: object) -> tuple[Any, StoredTensors]:
    """Return a tree whose lazy tensors have only a number for an address, and what they stand for.

    Sparse tensors and other rare kinds are read now, and travel inside the tree.
    """
    stored: list[LazyTensor] = []
    numbered: dict[object, LazyTensor] = {}
    nowhere = TensorReader()
    memory = _InMemory()

    def numbered_as(key: object, tensor: LazyTensor) -> LazyTensor:
        if key not in numbered:
            numbered[key] = _Numbered(
                tensor.shape, tensor.dtype, nowhere, len(stored), True, tensor.stride, tensor.wrap
            )
            numbered[key].saved_from = tensor.saved_from
            stored.append(tensor)
        return numbered[key]

    def number(_: KeyPath, tensor: LazyTensor | torch.Tensor) -> object:
        key: object = tensor
        if isinstance(tensor, torch.Tensor):
            if type(tensor) is not torch.Tensor or tensor.requires_grad or tensor.is_quantized:
                return tensor
            key = tie_of(tensor)
            is_dense = tensor.layout is torch.strided
            tensor = LazyTensor(tensor.shape, tensor.dtype, memory, tensor, is_dense)
        if not tensor.is_dense:
            return read(tensor)
        result = numbered_as(key, tensor)
        if tensor.base is not None:
            run, offset = tensor.base
            result.base = Base(numbered_as(run, run), offset)
        return result

    kinds: Any = (LazyTensor, torch.Tensor)
    return walk(tree, kinds, number), StoredTensors(stored)
