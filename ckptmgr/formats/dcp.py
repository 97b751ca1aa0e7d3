"""The folders of `torch.distributed.checkpoint`: a pickled index, and `torch.save`d chunks.

DCP's own reader would run any code in those pickles, so this one follows the index itself.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from ckptmgr.archive.limits import MAX_NESTING, MAX_PICKLE_BYTES, check_limit
from ckptmgr.archive.reader import damaged
from ckptmgr.archive.sniffing import read_bytes, short_digest
from ckptmgr.errors import CheckpointError
from ckptmgr.formats.reader import CheckpointReader, OpenFile, is_plain_name
from ckptmgr.formats.torch_save import open_zip
from ckptmgr.index.boxes import Box
from ckptmgr.serialization.lazy import LazyTensor, StoredChunk, TensorReader, read
from ckptmgr.serialization.unpickling import unpickle_lazily
from ckptmgr.serialization.walk import Unknown
from ckptmgr.storage import Folder, Reader
from ckptmgr.threads import run_parallel

T = TypeVar("T")

INDEX = ".metadata"

_MOST_GAPS = 64


class _ItemFile(NamedTuple):
    """One `torch.save` file inside a rank's file. `where` is its position in the whole tensor."""

    file: str
    offset: int
    length: int
    where: tuple[slice, ...] = ()


class _Embedded:
    """A chunk, read as the file that it is."""

    def __init__(self, reader: Reader, chunk: _ItemFile) -> None:
        self._reader = reader
        self._offset = chunk.offset
        self.size = chunk.length

    def read_into(self, view: memoryview, offset: int) -> None:
        self._reader.read_into(view, self._offset + offset)


_ChunkKey = tuple[str, tuple[int, ...]]
"""A value's name, and the offsets of one of its chunks."""


def open_dcp(folder: Folder, sizes: dict[str, int], trust: bool) -> CheckpointReader:
    """Open a folder. Its tensors come out whole, however they were sharded."""
    data = _read_index(folder, sizes)
    location = folder.locate(INDEX)
    reader = _Chunks(folder)
    index = unpickle_lazily(data, location, reader).tree
    unknown: set[str] = set()

    def take(name: str, chunk: _ItemFile, item: CheckpointReader) -> None:
        values[name] = read(item.tree)
        unknown.update(item.unknown)

    try:
        chunks = _chunks_in(index.state["storage_data"], folder, sizes)
        values: dict[str, object] = {}
        others = []
        for name, item in index.state["state_dict_metadata"].items():
            if item.name.endswith(".TensorStorageMetadata"):
                values[name] = _tensor(name, item.state, chunks, reader)
            else:
                values[name] = None
                others.append((chunks[name, ()], name))
        _visit(folder, others, take, trust)
        paths = index.state.get("planner_data") or {}
        tree = _nest([(paths.get(name, (name,)), value) for name, value in values.items()])
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise damaged(location, f"it is not a valid index ({error!r})") from error
    return CheckpointReader(
        location=folder.url,
        format="dcp",
        tree=tree,
        size=sum(sizes.values()),
        write_id=short_digest(data),
        unknown=sorted(unknown),
    )


def _read_index(folder: Folder, sizes: dict[str, int]) -> bytes:
    if INDEX in sizes:
        check_limit(folder.locate(INDEX), "its pickle's size", sizes[INDEX], MAX_PICKLE_BYTES)
        with folder.open(INDEX) as file:
            return read_bytes(file, 0, file.size)
    if any(name.endswith(INDEX) for name in sizes):
        raise CheckpointError(
            f"{folder.url} has an index for each rank, as DCP writes with use_collectives=False, "
            "which ckptmgr does not read. Load it with DCP, and save it again without that."
        )
    raise damaged(folder.url, f"it has no {INDEX}, so its save never finished")


def _chunks_in(
    storage_data: Mapping[Unknown, Unknown], folder: Folder, sizes: dict[str, int]
) -> dict[_ChunkKey, _ItemFile]:
    chunks = {}
    for key, info in storage_data.items():
        chunk = _ItemFile(info.state["relative_path"], info.state["offset"], info.state["length"])
        if info.state.get("transform_descriptors"):
            raise CheckpointError(
                f"{folder.url} was written through a stream transform, such as compression, which "
                "ckptmgr does not read. Load it with DCP, and save it again without."
            )
        if not is_plain_name(chunk.file) or min(chunk.offset, chunk.length) < 0:
            raise ValueError("it points outside the folder")
        if chunk.offset + chunk.length > sizes.get(chunk.file, 0):
            raise damaged(folder.url, f"{chunk.file} is missing or cut short")
        offsets = tuple(key.state.get("offset") or ())
        chunks[key.state["fqn"], offsets] = chunk
    return chunks


def _tensor(
    name: str, fields: Mapping[str, Any], chunks: dict[_ChunkKey, _ItemFile], reader: TensorReader
) -> LazyTensor:
    parts = []
    count = 0
    for box in fields["chunks"]:
        offsets = box.state["offsets"]
        shape = box.state["sizes"]
        if math.prod(shape):
            where = tuple(slice(at, at + n) for at, n in zip(offsets, shape, strict=True))
            parts.append(chunks[name, tuple(offsets)]._replace(where=where))
            count += math.prod(shape)
    properties = fields["properties"].state
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    tensor = LazyTensor(fields["size"], dtype, reader, parts)
    stored_bytes = sum(part.length for part in parts)
    if count * dtype.itemsize != tensor.nbytes or tensor.nbytes > stored_bytes:
        raise ValueError(f"the chunks of {name} do not add up to it")
    return tensor


def _nest(items: list[tuple[tuple[object, ...], object]], depth: int = 0) -> object:
    """Undo DCP's flattening, in which a number in a path is a position in a list."""
    if depth > MAX_NESTING:
        raise ValueError("it nests too deep")
    if len(items) == 1 and len(items[0][0]) == depth:
        return items[0][1]
    groups: dict[Any, list[Any]] = {}
    for item in items:
        groups.setdefault(item[0][depth], []).append(item)
    nested = {key: _nest(group, depth + 1) for key, group in groups.items()}
    if nested and all(type(key) is int and 0 <= key < len(nested) + _MOST_GAPS for key in nested):
        return [nested.get(position, {}) for position in range(max(nested) + 1)]  # it drops each {}
    return nested


class _Chunks(TensorReader):
    """A tensor's address is the list of its chunks."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def read(self, tensors: list[LazyTensor]) -> list[torch.Tensor]:
        wholes = [torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu") for tensor in tensors]
        chunks = []
        for tensor, whole in zip(tensors, wholes, strict=True):
            chunks += [(chunk, whole) for chunk in tensor.address]
        _visit(self._folder, chunks, _place, trust=False)
        return wholes

    def chunks(self, tensor: LazyTensor) -> list[StoredChunk]:
        chunks = []
        for chunk in tensor.address:
            offsets = tuple(each.start for each in chunk.where)
            sizes = tuple(each.stop - each.start for each in chunk.where)
            box = Box(offsets, sizes)
            alone = LazyTensor(box.sizes, tensor.dtype, self, [chunk._replace(where=())])
            chunks.append(StoredChunk(box, alone))
        return chunks

    def position(self, tensor: LazyTensor) -> tuple[str, int]:
        return tensor.address[0].file, tensor.address[0].offset


def _place(whole: torch.Tensor, chunk: _ItemFile, item: CheckpointReader) -> None:
    part = whole[chunk.where]
    found = item.tree
    if not isinstance(found, LazyTensor) or (found.shape, found.dtype) != (part.shape, part.dtype):
        raise damaged(item.location, f"the chunk at byte {chunk.offset} is not the one listed")
    part.copy_(read(found).detach())


def _visit(
    folder: Folder,
    chunks: list[tuple[_ItemFile, T]],
    use: Callable[[T, _ItemFile, CheckpointReader], None],
    trust: bool,
) -> None:
    """Open each chunk and call `use`. One file is open at a time, since there may be thousands."""

    def visit(reader: Reader, chunk: _ItemFile, owner: T) -> None:
        use(owner, chunk, open_zip(OpenFile(folder, chunk.file, _Embedded(reader, chunk)), trust))

    by_file: dict[str, list[tuple[_ItemFile, T]]] = {}
    for chunk, owner in chunks:
        by_file.setdefault(chunk.file, []).append((chunk, owner))
    for name, pairs in by_file.items():
        with folder.open(name) as reader:
            run_parallel((partial(visit, reader, *pair) for pair in pairs), folder.workers)
