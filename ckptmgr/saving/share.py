"""Carries out one rank's plan for one file: from tensors to chunks, and on to the store."""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from functools import partial

import torch

from ckptmgr import devices
from ckptmgr.archive.buffers import BufferPool, copy
from ckptmgr.archive.writer import ArchiveWriter, Chunk, Sink, pieces
from ckptmgr.distributed.transfers import Lookup, Transfer
from ckptmgr.index.boxes import Box
from ckptmgr.index.entries import TensorEntry
from ckptmgr.index.shards import Shard, ShardedTensor, held_by, overlaps, shards_of
from ckptmgr.index.tensors import flat_view, host_bytes
from ckptmgr.saving.finite import check_finite
from ckptmgr.saving.plan import FilePlan
from ckptmgr.storage import Folder
from ckptmgr.threads import run_parallel

_COPY_THREADS = 8


def sources_in(tensors: Mapping[TensorEntry, torch.Tensor]) -> Lookup:
    """Return a function that finds this rank's shards of an entry."""
    return lambda entry: shards_of(tensors[entry])  # type: ignore[index]


def in_parts(sink: Sink, folder: Folder, file_size: int) -> Sink:
    """Return a sink that cuts chunks to the store's size, since the plan's may be a multiple."""
    size = folder.chunk_size(file_size)

    def write(view: memoryview, offset: int) -> None:
        for start in range(0, len(view), size):
            sink(view[start : start + size], offset + start)

    return write


class Share:
    """One rank's chunks of one file.

    Args:
        plan: Which chunks, and what lies in them.
        tensors: The live values of the entries that this rank has.
        pool: Where the buffers come from.
        guarded: Whether to refuse NaN in parameters and optimizer state.
    """

    def __init__(
        self,
        plan: FilePlan,
        tensors: Mapping[TensorEntry, torch.Tensor],
        pool: BufferPool,
        guarded: bool = False,
    ) -> None:
        self._plan, self._tensors, self._pool, self._guarded = plan, tensors, pool, guarded
        self._snapshot: list[Chunk] | None = None

    def snapshot(self, transfer: Transfer | None = None) -> None:
        """Copy every chunk now, so that the write no longer depends on the live tensors."""
        if self._snapshot is not None:
            return
        taken: list[Chunk] = []

        def completions() -> Iterator[partial[object]]:
            for chunk in self._fill(transfer):
                taken.append(Chunk(chunk.offset, chunk.buffer, is_kept=True))
                yield partial(chunk.complete)

        threads = min(_COPY_THREADS, 2 * (os.cpu_count() or 1), len(self._plan.span) or 1)
        run_parallel(completions(), threads)
        self._snapshot, self._tensors = taken, {}
        self._pool.clear()  # free any buffers that were prepared but not needed

    def writer(self) -> ArchiveWriter:
        """Return a writer for one attempt."""
        records, pool = self._plan.records, self._pool
        check = (lambda at, piece: check_finite(records[at][0], piece)) if self._guarded else None
        if self._snapshot is not None:  # pinning on its thread would break a CUDA graph's capture
            pool = BufferPool()
            pool.resize(self._plan.span.step)
        return ArchiveWriter(self._plan.places, self._plan.span, pool, check)

    def write(
        self,
        writer: ArchiveWriter,
        sink: Sink,
        folder: Folder,
        file_size: int,
        transfer: Transfer | None = None,
    ) -> None:
        """Send the snapshot's chunks, or else fill each as its turn comes."""
        chunks = self._fill(transfer) if self._snapshot is None else self._snapshot
        writer.write(chunks, in_parts(sink, folder, file_size), folder.workers)

    def release(self) -> None:
        """Hand the snapshot's buffers back."""
        for chunk in self._snapshot or ():
            self._pool.give(chunk.buffer)
        self._snapshot, self._tensors = [], {}

    def _fill(self, transfer: Transfer | None) -> Iterator[Chunk]:
        plan, sources = self._plan, sources_in(self._tensors)
        self._pool.resize(plan.span.step)
        self._pool.use(devices.allocator_for(held_by(self._tensors.values())))
        copies = transfer.copies if transfer else devices.Copies()
        count = plan.chunks_per_step if transfer and transfer.has_steps else 1
        for first in range(0, len(plan.span), count):
            targets: dict[Hashable, list[Shard]] = defaultdict(list)
            filled = []
            for offset in plan.span[first : first + count]:
                buffer, later = self._pool.take(), []
                for index, piece, at in pieces(plan.places, offset, buffer):
                    entry, box = plan.records[index]
                    if not piece:
                        continue
                    if index in plan.remote:
                        targets[entry] += _shards_over(piece, at, box, entry.dtype)
                        continue
                    values = self._row_major(entry, box)
                    if values is not None and devices.is_host(values):
                        later.append((piece, values, at))
                    elif values is not None and devices.has_bytes(values):
                        flat = flat_view(values, values.numel()).view(torch.uint8)
                        copies.add(
                            torch.frombuffer(piece, dtype=torch.uint8), flat[at : at + len(piece)]
                        )
                    else:
                        wanted = _shards_over(piece, at, box, entry.dtype)
                        for target, source in overlaps(wanted, sources(entry)):
                            copies.add(target, source)
                filled.append((offset, buffer, later))
            if transfer:
                transfer.step(sources, targets.__getitem__)
            wait = copies.mark()
            for offset, buffer, later in filled:
                yield Chunk(offset, buffer, partial(_complete, later, wait))
        if transfer:
            transfer.finish(sources)

    def _row_major(self, entry: TensorEntry, box: Box) -> torch.Tensor | None:
        """Return a record's values, if they lie in memory as they will in the file."""
        values: torch.Tensor | None = self._tensors[entry]
        is_unresolved = entry.is_unresolved  # asking the tensor would hand the GIL to a worker
        if isinstance(values, ShardedTensor) or box.sizes != entry.shape:
            shards = shards_of(self._tensors[entry])
            values = next((s.cut(box) for s in shards if s.box.overlap(box) == box), None)
            is_unresolved = values is not None and (values.is_conj() or values.is_neg())
        return None if values is None or is_unresolved or not values.is_contiguous() else values


def _shards_over(piece: memoryview, at: int, box: Box, dtype: torch.dtype) -> list[Shard]:
    """Return a record's bytes from `at` on as shards of its tensor."""
    shards = []
    for run in box.runs(at // dtype.itemsize, (at + len(piece)) // dtype.itemsize):
        shards.append(Shard(run, devices.tensor_over(piece, run.sizes, dtype)))
        piece = piece[run.numel * dtype.itemsize :]
    return shards


def _complete(later: list[tuple[memoryview, torch.Tensor, int]], wait: devices.Wait) -> None:
    """Finish a chunk's copies on a worker thread, so that the calling thread need not wait."""
    for piece, values, at in later:
        copy(piece, host_bytes(values, len(piece), at))
    later.clear()
    wait()
