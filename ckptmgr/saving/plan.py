"""One rank's plan for a file: the chunks that it writes, and the boxes that it sends and receives.

Each rank works out its own plan from the `JobIndex`, without any other process or any tensor.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckptmgr.archive.writer import records_in
from ckptmgr.distributed import steps
from ckptmgr.distributed.steps import Slot, Step
from ckptmgr.index.entries import JobIndex
from ckptmgr.index.holders import Holders, Ranks, includes
from ckptmgr.saving.layout import ChunkSize, FileMap, Layout, Writers, map_main_file, map_shard_file


class FilePlan:
    """The plan of a rank that writes a run of chunks from its own tensors, or that writes none."""

    def __init__(self, file: FileMap, chunks: range | None) -> None:
        self.file = file
        self.chunks = chunks
        """The chunks that this rank writes. None if it is no writer."""
        self.mixed_chunks: set[int] = set()
        """Those of them that have other ranks' values too. Slots fill these."""
        self.supplied: list[Slot] = []
        """All that this rank puts into the mixed chunks of any writer."""

    @property
    def needs_exchange(self) -> bool:
        """Whether any bytes pass between any ranks."""
        return False

    def steps(self) -> Iterator[tuple[Sequence[int], Step | None]]:
        """Yield the chunks that this rank fills in each step, and what it exchanges for them."""
        for chunk in self.chunks or ():
            yield [chunk], None


class WritePlan(NamedTuple):
    """What one rank does for `checkpoint-N.pth`, and for its shard file if it has one."""

    main: FilePlan
    shard: FilePlan | None = None


def plan_write(
    index: JobIndex, layout: Layout, rank: int, chunk_bytes: int, *, is_background: bool = False
) -> FilePlan:
    """Return a rank's plan for `checkpoint-N.pth`.

    In a background save, every rank copies a share of what is replicated, even if it is no writer.
    """
    file = map_main_file(index, layout, chunk_bytes)
    writers = Writers(layout, file.chunk_count)
    if layout.world_size > 1:
        shares_replicas = is_background and layout.mode == "main"
        sources = _Sources(file, index, writers, shares_replicas)
        if sources.remote_records:
            return _ExchangePlan(file, sources, writers, rank)
    return FilePlan(file, writers.chunks_of(rank))


def plan_shard(index: JobIndex, rank: int, chunk_size: ChunkSize) -> FilePlan:
    """Return a rank's plan for its own shard file."""
    file = map_shard_file(index, rank, chunk_size)
    return FilePlan(file, range(file.chunk_count))


class _Sources:
    """Says which rank supplies each box of each chunk."""

    def __init__(
        self, file: FileMap, index: JobIndex, writers: Writers, shares_replicas: bool
    ) -> None:
        self._file = file
        self._writers = writers
        self._shares_replicas = shares_replicas
        self.holders: list[Holders] = [index[entry] for entry, _ in file.records]
        self.remote_records = {
            record for record in range(len(file.records)) if self._is_remote(record)
        }
        """The records of which some writer does not supply all of its own part."""

    def pick(self, ranks: Ranks, writer: int, chunk: int) -> int:
        """Return which of the ranks that hold a box is to supply it."""
        if includes(ranks, writer) and not self._shares_replicas:
            return writer
        return ranks[chunk % len(ranks)]

    def has_whole(self, record: int, writer: int, chunk: int) -> bool:
        """Tell whether a writer itself supplies all that a chunk has of a record."""
        ranks = self.holders[record].of_whole
        return bool(ranks) and self.pick(ranks, writer, chunk) == writer

    def _is_remote(self, record: int) -> bool:
        return not all(
            self.has_whole(record, writer, chunk)
            for chunk in self._file.chunks_of(record)
            for writer in self._writers.of(chunk)
        )


class _ExchangePlan(FilePlan):
    """A plan in which some ranks send values to the writers.

    What this rank sends is listed at once. What it receives is worked out step by step, since the
    only writer of a file receives every rank's boxes.
    """

    def __init__(self, file: FileMap, sources: _Sources, writers: Writers, rank: int) -> None:
        super().__init__(file, writers.chunks_of(rank))
        self._sources = sources
        self._writers = writers
        self._rank = rank
        self._chunks_per_step = max(steps.STEP_BYTES // file.chunk_bytes, 1)
        self._turns: dict[int, dict[int, int]] = {}
        self._sends: dict[int, dict[int, list[Slot]]] = defaultdict(lambda: defaultdict(list))
        self.mixed_chunks = self._find_mixed_chunks()
        self._list_sends()

    @property
    def needs_exchange(self) -> bool:
        return True

    def steps(self) -> Iterator[tuple[Sequence[int], Step | None]]:
        order = list(self._turns_of(self._rank))
        for number, first in enumerate(range(0, self._writers.most_chunks, self._chunks_per_step)):
            chunks = order[first : first + self._chunks_per_step]
            yield chunks, Step(self._sends.get(number, {}), self._receives(chunks), {})

    def _records_in(self, chunk: int) -> list[int]:
        start = chunk * self.file.chunk_bytes
        records = records_in(self.file.places, start, start + self.file.chunk_bytes)
        return [record for record in records if chunk in self.file.chunks_of(record)]

    def _find_mixed_chunks(self) -> set[int]:
        own = self.chunks or range(0)
        mixed: set[int] = set()
        for record in self._sources.remote_records:
            chunks = self.file.chunks_of(record)
            for chunk in range(max(chunks.start, own.start), min(chunks.stop, own.stop)):
                if not self._sources.has_whole(record, self._rank, chunk):
                    mixed.add(chunk)
        return mixed

    def _list_sends(self) -> None:
        records = set(self._sources.remote_records)
        for record in range(len(self.file.records)):  # one may share a chunk with a remote one
            chunks = self.file.chunks_of(record)
            if chunks and not self.mixed_chunks.isdisjoint((chunks[0], chunks[-1])):
                records.add(record)
        supplied: dict[Slot, None] = {}
        for record in sorted(records):
            for writer, slot in self._supplies_of(record):
                turn = self._turns_of(writer)[slot.key[1]]
                self._sends[turn // self._chunks_per_step][writer].append(slot)
                supplied[slot] = None
        self.supplied = list(supplied)

    def _supplies_of(self, record: int) -> Iterator[tuple[int, Slot]]:
        """Yield the slots of a record that this rank supplies, each with its writer."""
        entry = self.file.records[record].entry
        for held, ranks in self._sources.holders[record].held_by(entry.shape, self._rank):
            for chunk in self.file.chunks_of(record, held.extent_in(entry.shape)):
                for writer in self._writers.of(chunk):
                    if self._sources.pick(ranks, writer, chunk) != self._rank:
                        continue
                    if writer == self._rank and chunk not in self.mixed_chunks:
                        continue
                    for run in self.file.boxes_in(record, chunk):
                        shared = held.overlap(run)
                        if shared.numel:
                            yield writer, Slot((record, chunk), shared, entry.dtype)

    def _receives(self, chunks: Sequence[int]) -> dict[int, list[Slot]]:
        receives: dict[int, list[Slot]] = defaultdict(list)
        for chunk in self.mixed_chunks.intersection(chunks):
            for record in self._records_in(chunk):
                entry = self.file.records[record].entry
                holders = self._sources.holders[record]
                for run in self.file.boxes_in(record, chunk):
                    for box, ranks in holders.overlapping(entry.shape, run):
                        source = self._sources.pick(ranks, self._rank, chunk)
                        receives[source].append(Slot((record, chunk), box, entry.dtype))
        receives.pop(self._rank, None)
        return receives

    def _turns_of(self, writer: int) -> dict[int, int]:
        """Return each of a writer's chunks with its turn, in the order of their turns."""
        if writer not in self._turns:
            order = list(self._writers.chunks_of(writer) or ())
            if len(order) < self.file.chunk_count:
                self._interleave(order, writer)
            self._turns[writer] = {chunk: turn for turn, chunk in enumerate(order)}
        return self._turns[writer]

    def _interleave(self, order: list[int], writer: int) -> None:
        """Reorder the chunks inside each large record, so that they come from its holders in turn.

        In the file's own order, all writers might wait for one rank's link at the same time.
        """
        if len(order) < 2:
            return
        run = range(order[0], order[-1] + 1)
        size = self.file.chunk_bytes
        for record in records_in(self.file.places, run.start * size, run.stop * size):
            lanes = self._sources.holders[record].run_count
            chunks = self.file.chunks_of(record)
            if not 1 < lanes < len(chunks):
                continue
            # A record's last chunk has its checksum, so that one stays last.
            inner = range(max(chunks.start + 1, run.start), min(chunks.stop - 1, run.stop))
            keys = {}
            for chunk in inner:
                lane, offset = divmod((chunk - chunks.start) * lanes, len(chunks))
                keys[chunk] = offset // lanes, (writer - lane) % lanes
            if keys:
                reordered = sorted(inner, key=keys.__getitem__)
                order[inner.start - run.start : inner.stop - run.start] = reordered
