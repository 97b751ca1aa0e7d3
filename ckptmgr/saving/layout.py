"""Where each tensor lies in a checkpoint's files, and which rank writes each chunk."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Literal, NamedTuple

from ckptmgr.archive.limits import MAX_DIRECTORY_BYTES, MAX_PICKLE_BYTES
from ckptmgr.archive.writer import RecordPlace, end_of, lay_out
from ckptmgr.formats.shards import StoredShard
from ckptmgr.index.boxes import Box
from ckptmgr.index.entries import SMALL_BYTES, JobIndex, Role, TensorEntry
from ckptmgr.index.holders import Cell, Ranks, equal_runs

WriteMode = Literal["main", "node", "all", "sharded"]
ChunkSize = Callable[[int], int]
"""Returns the chunk size that a store prefers for a file of some size."""

_MOST_HEADER_BYTES = 256


class Layout(NamedTuple):
    """How the ranks are to write. It is the same on all of them."""

    mode: WriteMode = "main"
    world_size: int = 1
    leaders: Sequence[int] = (0,)
    is_stable: bool = False
    """Whether tensors that are likely to stay the same should lie together."""


class Record(NamedTuple):
    """The values in one record of a file."""

    entry: TensorEntry
    box: Box


class FileMap(NamedTuple):
    """The tensors of one file. The pickle and the directory follow them."""

    records: list[Record]
    places: list[RecordPlace]
    chunk_bytes: int

    @property
    def chunk_count(self) -> int:
        """How many chunks reach into the records. The last may have none of their bytes."""
        return end_of(self.places) // self.chunk_bytes + 1

    def chunks_of(self, record: int, elements: range | None = None) -> range:
        """Return the chunks that hold some elements of a record, by default all of them."""
        _, _, start, end = self.places[record]
        if elements is not None:
            itemsize = self.records[record].entry.dtype.itemsize
            end = start + elements.stop * itemsize
            start += elements.start * itemsize
        if start >= end:
            return range(0)
        return range(start // self.chunk_bytes, (end - 1) // self.chunk_bytes + 1)

    def boxes_in(self, record: int, chunk: int) -> Iterable[Box]:
        """Return the boxes of a record that lie in one chunk."""
        entry, box = self.records[record]
        _, _, start, end = self.places[record]
        first = max(chunk * self.chunk_bytes, start) - start
        stop = min((chunk + 1) * self.chunk_bytes, end) - start
        return box.runs(first // entry.dtype.itemsize, stop // entry.dtype.itemsize)


class Writers:
    """Says which ranks write each chunk of `checkpoint-N.pth`."""

    def __init__(self, layout: Layout, chunk_count: int) -> None:
        self._layout = layout
        self._shares = layout.world_size if layout.mode == "all" else 1
        self._starts = [chunk_count * share // self._shares for share in range(self._shares + 1)]

    @property
    def most_chunks(self) -> int:
        """How many chunks the busiest writer has."""
        return -(-self._starts[-1] // self._shares)

    def chunks_of(self, rank: int) -> range | None:
        """Return a rank's run of chunks, or None if it is no writer."""
        if self._layout.mode == "all":
            share = (rank - 1) % self._shares  # rank 0 has the pickle, so it writes the end
            return range(self._starts[share], self._starts[share + 1])
        if rank in self._layout.leaders:
            return range(self._starts[-1])
        return None

    def of(self, chunk: int) -> Sequence[int]:
        """Return the ranks that write a chunk."""
        if self._layout.mode == "all":
            return (bisect_right(self._starts, chunk) % self._shares,)
        return self._layout.leaders


def main_entries(index: JobIndex, layout: Layout) -> list[TensorEntry]:
    """Return the entries of `checkpoint-N.pth`, in order.

    An object's entries stay together, so that a resume can free its memory at once.
    """
    entries = [entry for entry in index if not entry.in_shards]
    if layout.is_stable:
        entries = _stable_first(entries)
    if layout.mode == "all":  # one rank reads all the small ones, in few requests
        entries.sort(key=lambda entry: entry.nbytes < SMALL_BYTES)
    return entries


def chunk_bytes_for(index: JobIndex, chunk_size: ChunkSize) -> int:
    """Return the size of the chunks of `checkpoint-N.pth`."""
    return chunk_size(_most_bytes(entry.nbytes for entry in index if not entry.in_shards))


def map_main_file(index: JobIndex, layout: Layout, chunk_bytes: int) -> FileMap:
    """Return the map of `checkpoint-N.pth`."""
    whole = cache(Box.whole)
    entries = main_entries(index, layout)
    records = [Record(entry, whole(entry.shape)) for entry in entries]
    return FileMap(records, _places(entry.nbytes for entry in entries), chunk_bytes)


def map_shard_file(index: JobIndex, rank: int, chunk_size: ChunkSize) -> FileMap:
    """Return the map of one rank's shard file."""
    dealt = _deal(index, lambda entry: index[entry].held_by(entry.shape, rank))
    records = dealt.get(rank, [])
    sizes = [box.numel * entry.dtype.itemsize for entry, box in records]
    return FileMap(records, _places(sizes), chunk_size(_most_bytes(sizes)))


def stored_shards(index: JobIndex) -> dict[TensorEntry, list[StoredShard]]:
    """Return where every rank's shard file has each box, which the commit record must list."""
    stored: dict[TensorEntry, list[StoredShard]] = {e: [] for e in index if e.in_shards}
    for rank, records in _deal(index, lambda entry: index[entry].cells(entry.shape)).items():
        for number, (entry, box) in enumerate(records):
            stored[entry].append(StoredShard(rank, number, box))
    for shards in stored.values():
        shards.sort(key=lambda shard: shard.box)
    return stored


def _places(sizes: Iterable[int]) -> list[RecordPlace]:
    return lay_out((f"data/{number}", size) for number, size in enumerate(sizes))


def _most_bytes(sizes: Iterable[int]) -> int:
    """Return a bound on the size of a file with such records."""
    records = sum(size + _MOST_HEADER_BYTES for size in sizes)
    return records + MAX_PICKLE_BYTES + MAX_DIRECTORY_BYTES


def _stable_first(entries: list[TensorEntry]) -> list[TensorEntry]:
    # Modules come first. An optimizer's state appears after its first step, and that shifts
    # everything behind it.
    positions: dict[object, int] = {}
    for entry in sorted(entries, key=lambda entry: entry.role < Role.FROZEN):
        positions.setdefault(entry.path[:1], len(positions))

    def order(entry: TensorEntry) -> tuple[int, bool, int]:
        keeps_its_place = entry.role in (Role.OTHER, Role.OPTIMIZER_STATE)
        size = 0 if keeps_its_place else entry.nbytes
        return positions[entry.path[:1]], entry.role != Role.FROZEN, -size

    return sorted(entries, key=order)


def _deal(
    index: JobIndex, cells_of: Callable[[TensorEntry], list[Cell]]
) -> dict[int, list[Record]]:
    """Share out some cells' slabs. Ranks that hold the same ones get equal runs of them.

    What a rank gets depends on its own cells alone, so it need not look at any others.
    """
    groups: dict[Ranks, list[tuple[int, Record]]] = defaultdict(list)
    for number, entry in enumerate(index):
        if entry.in_shards:
            for box, ranks in cells_of(entry):
                slabs = box.slabs(entry.dtype.itemsize)
                groups[ranks] += ((number, Record(entry, slab)) for slab in slabs)
    dealt: dict[int, list[tuple[int, Record]]] = defaultdict(list)
    for ranks, numbered in groups.items():
        sizes = [box.numel * entry.dtype.itemsize for _, (entry, box) in numbered]
        for each, share in zip(numbered, equal_runs(sizes, len(ranks)), strict=True):
            dealt[ranks[share]].append(each)
    return {
        rank: [record for _, record in sorted(numbered, key=lambda each: (each[0], each[1].box))]
        for rank, numbered in dealt.items()
    }
