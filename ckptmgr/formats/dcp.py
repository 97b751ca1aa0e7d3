"""The folders of `torch.distributed.checkpoint`: a pickled index, and `torch.save`d chunks.

DCP's own reader would run any code in those pickles, so this one follows the index itself.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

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
from ckptmgr.storage import Folder, Reader
from ckptmgr.threads import run_parallel

INDEX = ".metadata"

_MOST_GAPS = 64


class _Chunk(NamedTuple):
    """One `torch.save` file inside a rank's file. `where` is its position in the whole tensor."""

    file: str
    offset: int
    length: int
    where: tuple[slice, ...] = ()


class _Embedded:
    def __init__(self, reader: Reader, chunk: _Chunk) -> None:
        self._reader, self._offset, self.size = reader, chunk.offset, chunk.length

    def read_into(self, view: memoryview, offset: int) -> None:
        self._reader.read_into(view, self._offset + offset)


def open_dcp(folder: Folder, sizes: dict[str, int], trust: bool) -> CheckpointReader:
    """Open a folder. Its tensors come out whole, however they were sharded."""
    location = folder.locate(INDEX)
    check_limit(location, "its pickle's size", sizes[INDEX], MAX_PICKLE_BYTES)
    with folder.open(INDEX) as file:
        data = read_bytes(file, 0, file.size)
    store = _Chunks(folder)
    index = unpickle_lazily(data, location, store).tree
    unknown: set[str] = set()

    def take(name: str, chunk: _Chunk, item: CheckpointReader) -> None:
        values[name] = read(item.tree)
        unknown.update(item.unknown)

    try:
        values = _items(index.state, store, folder, sizes)
        others = [(value, name) for name, value in values.items() if isinstance(value, _Chunk)]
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


def _items(
    index: Any, store: TensorReader, folder: Folder, sizes: dict[str, int]
) -> dict[str, Any]:
    """Return a `LazyTensor` for each tensor, and a `_Chunk` for each other value."""
    chunks = {}
    for key, info in index["storage_data"].items():
        chunk = _Chunk(info.state["relative_path"], info.state["offset"], info.state["length"])
        if info.state.get("transform_descriptors"):
            raise CheckpointError(
                f"{folder.url} was written through a stream transform, such as compression, which "
                "ckptmgr does not read. Load it with DCP, and save it again without."
            )
        if not is_plain_name(chunk.file) or min(chunk.offset, chunk.length) < 0:
            raise ValueError("it points outside the folder")
        if chunk.offset + chunk.length > sizes.get(chunk.file, 0):
            raise damaged(folder.url, f"{chunk.file} is missing or cut short")
        chunks[key.state["fqn"], tuple(key.state.get("offset") or ())] = chunk
    items: dict[str, object] = {}
    for name, item in index["state_dict_metadata"].items():
        if not item.name.endswith(".TensorStorageMetadata"):
            items[name] = chunks[name, ()]
            continue
        parts, count = [], 0
        for box in item.state["chunks"]:
            offsets, shape = box.state["offsets"], box.state["sizes"]
            if math.prod(shape):
                where = tuple(slice(at, at + n) for at, n in zip(offsets, shape, strict=True))
                parts.append(chunks[name, tuple(offsets)]._replace(where=where))
                count += math.prod(shape)
        properties = item.state["properties"].state
        dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
        items[name] = tensor = LazyTensor(item.state["size"], dtype, store, parts)
        if count * dtype.itemsize != tensor.nbytes or tensor.nbytes > sum(p.length for p in parts):
            raise ValueError(f"the chunks of {name} do not add up to it")
    return items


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
        chunks = [(p, whole) for t, whole in zip(tensors, wholes, strict=True) for p in t.address]
        _visit(self._folder, chunks, _place, False)
        return wholes

    def chunks(self, tensor: LazyTensor) -> list[StoredChunk]:
        chunks = []
        for chunk in tensor.address:
            box = Box(
                tuple(s.start for s in chunk.where), tuple(s.stop - s.start for s in chunk.where)
            )
            alone = LazyTensor(box.sizes, tensor.dtype, self, [chunk._replace(where=())])
            chunks.append(StoredChunk(box, alone))
        return chunks

    def position(self, tensor: LazyTensor) -> tuple[str, int]:
        return tensor.address[0].file, tensor.address[0].offset


def _place(whole: torch.Tensor, chunk: _Chunk, item: CheckpointReader) -> None:
    part, found = whole[chunk.where], item.tree
    if not isinstance(found, LazyTensor) or (found.shape, found.dtype) != (part.shape, part.dtype):
        raise damaged(item.location, f"the chunk at byte {chunk.offset} is not the one listed")
    part.copy_(read(found).detach())


def _visit(
    folder: Folder,
    chunks: list[tuple[_Chunk, Any]],
    use: Callable[[Any, _Chunk, CheckpointReader], None],
    trust: bool,
) -> None:
    """Open each chunk and call `use`. One file is open at a time, since there may be thousands."""

    def visit(reader: Reader, chunk: _Chunk, owner: object) -> None:
        use(owner, chunk, open_zip(OpenFile(folder, chunk.file, _Embedded(reader, chunk)), trust))

    by_file: dict[str, list[tuple[_Chunk, object]]] = {}
    for pair in chunks:
        by_file.setdefault(pair[0].file, []).append(pair)
    for name, pairs in by_file.items():
        with folder.open(name) as reader:
            run_parallel((partial(visit, reader, *pair) for pair in pairs), folder.workers)
