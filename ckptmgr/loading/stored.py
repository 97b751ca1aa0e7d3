"""Numbers a checkpoint's tensors, so that the ranks can speak of them without opening it."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ckptmgr.index.paths import KeyPath
from ckptmgr.index.tensors import tie_of
from ckptmgr.loading.plan import ChunkEntry, ChunkId
from ckptmgr.serialization.lazy import LazyTensor, StoredChunk, TensorReader, read, read_all
from ckptmgr.serialization.walk import walk


class StoredTensors:
    """The tensors of a checkpoint that this rank has opened, by number."""

    def __init__(self, tensors: list[LazyTensor]) -> None:
        self._tensors = tensors
        self._chunks: dict[int, list[StoredChunk]] = {}

    def entries(self) -> Iterator[ChunkEntry]:
        """Yield each chunk of each tensor, with its place in the files."""
        for number in range(len(self._tensors)):
            for index, (box, tensor) in enumerate(self._chunks_of(number)):
                yield ChunkEntry(tensor.reader.position(tensor), (number, index), box, tensor.dtype)

    def chunk(self, chunk: ChunkId) -> StoredChunk:
        """Return one chunk's box, and the lazy tensor with its values."""
        number, index = chunk
        return self._chunks_of(number)[index]

    def size_of(self, chunk: ChunkId) -> int:
        """Return the bytes in one chunk."""
        return self.chunk(chunk).tensor.nbytes

    def read(self, chunks: Iterable[ChunkId]) -> dict[ChunkId, torch.Tensor]:
        """Return the values of some chunks."""
        tensors = {chunk: self.chunk(chunk).tensor for chunk in chunks}
        values = read_all(tensors.values())
        return {chunk: values[tensor].detach() for chunk, tensor in tensors.items()}

    def _chunks_of(self, number: int) -> list[StoredChunk]:
        if number not in self._chunks:
            tensor = self._tensors[number]
            self._chunks[number] = tensor.reader.chunks(tensor)
        return self._chunks[number]


class _InMemory(TensorReader):
    """The tensors that were read as the checkpoint was opened, as a trusted file's are."""

    def read(self, tensors: list[LazyTensor]) -> list[torch.Tensor]:
        return [tensor.address for tensor in tensors]


def number_tensors(tree: object) -> tuple[Any, StoredTensors]:
    """Return a tree whose lazy tensors have only a number for an address, and what they stand for.

    Sparse tensors and other rare kinds are read now, and travel inside the tree.
    """
    stored: list[LazyTensor] = []
    numbered: dict[object, LazyTensor] = {}
    nowhere = TensorReader()
    memory = _InMemory()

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
        if key not in numbered:
            numbered[key] = tensor.at(nowhere, len(stored))
            stored.append(tensor)
        return numbered[key]

    kinds: Any = (LazyTensor, torch.Tensor)
    return walk(tree, kinds, number), StoredTensors(stored)
