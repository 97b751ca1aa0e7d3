"""The stored form of a sharded checkpoint: raw boxes in each shard, and a record that maps them."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from ckptmgr.archive.buffers import allocate
from ckptmgr.archive.metadata import Metadata
from ckptmgr.archive.reader import PICKLE, ArchiveReader, damaged
from ckptmgr.catalog.shards import read_shard
from ckptmgr.devices import tensor_over
from ckptmgr.index.boxes import Box
from ckptmgr.index.entries import TensorEntry
from ckptmgr.index.paths import KeyPath
from ckptmgr.index.shards import Shard
from ckptmgr.objects.registry import OWN_KEY
from ckptmgr.serialization.indexing import TensorRef
from ckptmgr.serialization.lazy import LazyTensor, StoredChunk, TensorReader, batches, read_all
from ckptmgr.serialization.pickling import pickle_tree
from ckptmgr.serialization.walk import replace_at, walk
from ckptmgr.storage import Folder

SHARD_MAP = "shards.json"

_NOTE = "This file only lists its shards. ckptmgr.load(path) returns the whole checkpoint."


class StoredShard(NamedTuple):
    """A box of a tensor, and which record of which rank's file has its values."""

    rank: int
    record: int
    box: Box


class _PlacedChunk(NamedTuple):
    """One of a tensor's several chunks, and where in that tensor its values go."""

    chunk: LazyTensor
    target: torch.Tensor


def commit_records(
    data: Mapping[str, object],
    stored: Mapping[TensorEntry, Sequence[StoredShard]],
    keys: Mapping[TensorEntry, str],
) -> dict[str, bytes]:
    """Return the commit record's last entries, for `data` whose large tensors are `stored`."""
    numbers = {entry: number for number, entry in enumerate(stored)}
    places: list[tuple[KeyPath, int]] = []

    def take_out(path: KeyPath, value: TensorRef) -> TensorRef | None:
        if not value.entry.in_shards:
            return value
        places.append((path, numbers[value.entry]))
        return None

    outline = {
        "tree": walk(data, TensorRef, take_out),
        "places": places,
        "tensors": [(torch.Size(entry.shape), entry.dtype) for entry in stored],
    }
    # No `model` at the top, so that a script which calls torch.load cannot take this for whole.
    top = {"epoch": data["epoch"], OWN_KEY: {"note": _NOTE, "outline": outline}}
    shard_map = json.dumps(list(stored.values()), separators=(",", ":"))
    return {PICKLE: pickle_tree(top, keys), SHARD_MAP: shard_map.encode()}


class ShardReader(TensorReader):
    """Reads a sharded checkpoint's tensors, whole or a box at a time. It needs no process group."""

    def __init__(self, folder: Folder, metadata: Metadata, location: str) -> None:
        self._folder = folder
        self._metadata = metadata
        self._location = location

    def tree(self, record: Any, shard_map: memoryview | None) -> object:
        """Return the data as one file would hold it, given the commit record's."""
        try:
            outline = record[OWN_KEY]["outline"]
            all_shards = json.loads(bytes(shard_map or b""))
            tensors = []
            for (shape, dtype), shards in zip(outline["tensors"], all_shards, strict=True):
                tensors.append(LazyTensor(shape, dtype, self, shards))
            places = [(path, tensors[number]) for path, number in outline["places"]]
            return replace_at(outline["tree"], places)
        except (LookupError, TypeError, ValueError):
            raise damaged(self._location, "it does not say what its shards hold") from None

    def chunks(self, tensor: LazyTensor) -> list[StoredChunk]:
        if isinstance(tensor.address, StoredShard):  # it is a chunk already
            return [StoredChunk(Box.whole(tensor.shape), tensor)]
        chunks = []
        for rank, record, (offsets, sizes) in tensor.address:
            box = Box(tuple(offsets), tuple(sizes))
            stored = LazyTensor(box.sizes, tensor.dtype, self, StoredShard(rank, record, box))
            chunks.append(StoredChunk(box, stored))
        whole = Box.whole(tensor.shape)
        if sum(whole.overlap(chunk.box).numel for chunk in chunks) != whole.numel:
            raise damaged(self._location, "its shards do not make up a whole tensor")
        return chunks

    def position(self, tensor: LazyTensor) -> tuple[str, int]:
        shard: StoredShard = tensor.address
        return f"{self._location}.{shard.rank:09}", shard.record

    def read(self, tensors: list[LazyTensor]) -> list[torch.Tensor]:
        found: dict[LazyTensor, torch.Tensor] = {}
        # By rank, the tensors that are one chunk each, and so are kept as they are read.
        single: dict[int, dict[LazyTensor, LazyTensor]] = defaultdict(dict)
        parts: list[_PlacedChunk] = []
        for tensor in tensors:
            chunks = self.chunks(tensor)
            if len(chunks) == 1:
                only = chunks[0].tensor
                single[only.address.rank][tensor] = only
                continue
            found[tensor] = tensor_over(allocate(tensor.nbytes), tensor.shape, tensor.dtype)
            whole = Shard.whole(found[tensor])
            parts += [_PlacedChunk(chunk.tensor, whole.cut(chunk.box)) for chunk in chunks]
        for rank, some in single.items():
            read = partial(_read_chunks, some)
            found |= read_shard(self._folder, self._metadata, self._location, rank, read)
        parts.sort(key=lambda part: part.chunk.address)
        for batch in batches(parts, lambda part: part.chunk.nbytes):
            values = read_all(part.chunk for part in batch)
            for part in batch:
                part.target.copy_(values[part.chunk])
        return [found[tensor] for tensor in tensors]


def _read_chunks(
    chunks: Mapping[LazyTensor, LazyTensor], archive: ArchiveReader
) -> dict[LazyTensor, torch.Tensor]:
    names = {tensor: f"data/{chunk.address.record}" for tensor, chunk in chunks.items()}
    records = archive.read({*names.values()})
    return {t: tensor_over(records[name], t.shape, t.dtype) for t, name in names.items()}
