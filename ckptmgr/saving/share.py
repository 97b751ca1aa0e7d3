"""One rank's values for one file, live or copied, and the chunks that they become."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import torch

from ckptmgr import devices
from ckptmgr.archive.buffers import BufferPool
from ckptmgr.archive.writer import Chunk, pieces
from ckptmgr.distributed.exchange import Exchange
from ckptmgr.distributed.steps import Key, Step
from ckptmgr.index.entries import Tensors
from ckptmgr.index.shards import Shard, held_by, shards_of
from ckptmgr.saving.filling import Filling, shards_over
from ckptmgr.saving.plan import FilePlan
from ckptmgr.threads import Task, run_parallel

_COPY_THREADS = 8


class Share:
    """Carries out a rank's plan for one file with the live tensors.

    Args:
        plan: Which chunks the rank fills, and what it exchanges for them.
        tensors: The rank's own values.
        pool: Where the buffers come from.
    """

    def __init__(self, plan: FilePlan, tensors: Tensors, pool: BufferPool) -> None:
        self.plan = plan
        self.pool = pool
        self._tensors = tensors

    @property
    def snapshot_bytes(self) -> int:
        """The memory that `snapshot` takes."""
        size = self.plan.file.chunk_bytes
        supplied = sum(devices.aligned(slot.nbytes) for slot in self.plan.supplied)
        return (len(self._own_chunks()) + -(-supplied // size)) * size

    def chunks(self, exchange: Exchange | None = None) -> Iterator[Chunk]:
        """Take every step, and yield the chunks that this rank writes as their turn comes."""
        self._prepare_pool()
        for numbers, step in self.plan.steps():
            mixed = {}
            if step is not None:
                assert exchange is not None
                mixed = self._exchange(exchange, step, numbers)
            for number in numbers:
                yield mixed.pop(number) if number in mixed else self._own_chunk(number)
        if exchange is not None:
            exchange.finish()

    def snapshot(self) -> "Snapshot":
        """Copy what this rank has for the file, without any other rank."""
        self._prepare_pool()
        copy = Snapshot(self.plan, self.pool)

        def completions() -> Iterator[Task]:
            for number in self._own_chunks():
                yield copy.keep(self._own_chunk(number))
            yield from self._copy_supplied(copy)

        _complete_all(completions(), self.snapshot_bytes // self.plan.file.chunk_bytes)
        return copy

    def gather(self, exchange: Exchange) -> "Snapshot":
        """Copy this rank's chunks whole, with the other ranks' values."""
        copy = Snapshot(FilePlan(self.plan.file, self.plan.chunks), self.pool)
        _complete_all(map(copy.keep, self.chunks(exchange)), len(self.plan.chunks or ()))
        return copy

    def release(self) -> None:
        """Let go of the values."""
        self._tensors = {}

    def _prepare_pool(self) -> None:
        self.pool.resize(self.plan.file.chunk_bytes)
        self.pool.use(devices.allocator_for(held_by(self._tensors.values())))

    def _own_chunks(self) -> list[int]:
        return [each for each in self.plan.chunks or () if each not in self.plan.mixed_chunks]

    def _tensor(self, record: int) -> torch.Tensor:
        entry = self.plan.file.records[record].entry
        return self._tensors[entry._replace(variant=0) if entry.variant else entry]

    def _sources(self, key: Key) -> Sequence[Shard]:
        return shards_of(self._tensor(key[0]))

    def _own_chunk(self, number: int) -> Chunk:
        file = self.plan.file
        offset = number * file.chunk_bytes
        buffer = self.pool.take()
        filling = Filling(devices.Copies())
        for record, piece, at in pieces(file.places, offset, buffer):
            if piece:
                entry, box = file.records[record]
                filling.add(piece, entry, self._tensor(record), box, at)
        return Chunk(offset, buffer, filling.completion())

    def _exchange(self, exchange: Exchange, step: Step, numbers: Sequence[int]) -> dict[int, Chunk]:
        """Take a step, and return the chunks that it has filled."""
        file = self.plan.file
        buffers = {each: self.pool.take() for each in numbers if each in self.plan.mixed_chunks}
        targets: dict[Key, list[Shard]] = {}
        for number, buffer in buffers.items():
            for record, piece, at in pieces(file.places, number * file.chunk_bytes, buffer):
                entry, box = file.records[record]
                targets[record, number] = shards_over(piece, box, at, entry.dtype)
        exchange.step(step, self._sources, targets.__getitem__)
        wait = exchange.copies.mark()
        return {
            number: Chunk(number * file.chunk_bytes, buffer, wait)
            for number, buffer in buffers.items()
        }

    def _copy_supplied(self, copy: "Snapshot") -> Iterator[Task]:
        """Pack the slots that this rank supplies into buffers, and yield each one's completion."""
        free = memoryview(b"")
        filling = Filling(devices.Copies())
        for slot in self.plan.supplied:
            record = slot.key[0]
            entry = self.plan.file.records[record].entry
            at = 0
            while at < slot.nbytes:
                if not free:
                    yield filling.completion()
                    filling = Filling(devices.Copies())
                    free = copy.take_buffer()
                piece = free[: slot.nbytes - at]
                filling.add(piece, entry, self._tensor(record), slot.box, at)
                copy.supplied[slot.key].append(
                    partial(shards_over, piece, slot.box, at, slot.dtype)
                )
                free = free[devices.aligned(len(piece)) :]
                at += len(piece)
        yield filling.completion()


class Snapshot(Share):
    """A share that no longer depends on the live tensors. It can be written more than once."""

    def __init__(self, plan: FilePlan, origin: BufferPool) -> None:
        # Its own buffers are not pinned, since pinning on its thread would break the capture of a
        # CUDA graph.
        super().__init__(plan, {}, BufferPool())
        self._origin = origin
        self._buffers: list[memoryview] = []
        self._chunks: dict[int, Chunk] = {}
        self.supplied: dict[Key, list[partial[list[Shard]]]] = defaultdict(list)
        """Functions that return the copies, since making tensors of them can wait."""

    def keep(self, chunk: Chunk) -> Task:
        """Take over a chunk, and return its completion."""
        self._buffers.append(chunk.buffer)
        number = chunk.offset // self.plan.file.chunk_bytes
        self._chunks[number] = Chunk(chunk.offset, chunk.buffer, is_kept=True)
        return chunk.complete

    def take_buffer(self) -> memoryview:
        """Return a buffer that belongs to this snapshot."""
        self._buffers.append(self._origin.take())
        return self._buffers[-1]

    def release(self) -> None:
        """Hand the buffers back."""
        self._chunks.clear()
        self.supplied.clear()
        self.pool.clear()
        while self._buffers:
            self._origin.give(self._buffers.pop())

    def _sources(self, key: Key) -> Sequence[Shard]:
        return [shard for make in self.supplied[key] for shard in make()]

    def _own_chunk(self, number: int) -> Chunk:
        return self._chunks[number]


def _complete_all(completions: Iterator[Task], count: int) -> None:
    run_parallel(completions, min(_COPY_THREADS, 2 * (os.cpu_count() or 1), max(count, 1)))
