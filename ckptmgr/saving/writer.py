"""The one protocol by which every file is written: create, fill, join and commit."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import NamedTuple

from ckptmgr.archive.metadata import Metadata
from ckptmgr.archive.writer import ArchiveWriter, PartialCrcs, RecordRange, Sink, join_crcs
from ckptmgr.distributed import Coordinator
from ckptmgr.distributed.exchange import Exchange, Routes, exchanging
from ckptmgr.saving.finite import check_finite
from ckptmgr.saving.share import Share
from ckptmgr.storage import Folder, Receipt, Upload
from ckptmgr.storage.base import Ticket


class NewFile(NamedTuple):
    """What only the rank that owns a file knows of it."""

    tail: Callable[[], Mapping[str, bytes]]
    """Returns the records that follow the tensors."""
    metadata: Metadata
    create: Callable[[int], AbstractContextManager[Upload]]
    commit: Callable[[Upload, int], object]
    """Like `create`, it is given the file's size."""


class FileWrite:
    """One rank's part in one attempt to write a file.

    Args:
        share: The rank's values.
        folder: The file's folder, as this rank reaches it.
        file: None unless this rank creates and commits the file.
        is_guarded: Whether to refuse NaN in parameters and optimizer state.
    """

    def __init__(
        self, share: Share, folder: Folder, file: NewFile | None, *, is_guarded: bool = False
    ) -> None:
        self._share = share
        self._folder = folder
        self._file = file
        self._is_guarded = is_guarded

    def write_alone(self, exchange: Exchange | None = None) -> int:
        """Write all of the file, and return its size. Other ranks may send values for it."""
        assert self._file is not None
        writer = self._new_writer()
        with self._file.create(writer.size) as upload:
            self._fill(writer, self._in_parts(upload.write, writer.size), exchange)
            self._file.commit(upload, writer.size)
        return writer.size

    def write_by_owners(self, coordinator: Coordinator, routes: Routes, phase_name: str) -> None:
        """Have each rank that owns the file write all of it, with what the others send."""
        with exchanging(coordinator, phase_name, routes) as (_, exchange):
            if self._file is not None:
                self.write_alone(exchange)
            else:
                for _chunk in self._share.chunks(exchange):
                    pass

    def write_together(self, coordinator: Coordinator, routes: Routes) -> None:
        """Have every rank write its own chunks of one file, which rank 0 owns."""
        file = self._file
        folder = self._folder
        upload = None
        with ExitStack() as stack:
            with coordinator.phase("create") as phase:
                writer = self._new_writer()
                if file is not None:
                    upload = stack.enter_context(file.create(writer.size))
                opened = phase.broadcast(upload.ticket() if upload else None)
            ticket: Ticket = opened.value

            with exchanging(coordinator, "write", routes) as (phase, exchange):
                part = stack.enter_context(folder.join(ticket))
                sink = self._in_parts(part.write, ticket.size)
                self._fill(writer, sink, exchange)
                crcs = phase.reduce(writer.crcs, _join_in_order)

            def commit(receipts: dict[int, Receipt]) -> None:
                assert file is not None
                assert upload is not None
                upload.accept(receipts.values())
                file.commit(upload, writer.size)

            with coordinator.phase("commit") as phase:
                writer.finish(crcs.value, sink, folder.workers)
                phase.reduce(part.finish(), commit)

    def _new_writer(self) -> ArchiveWriter:
        plan = self._share.plan
        assert plan.chunks is not None
        size = plan.file.chunk_bytes
        offsets = range(plan.chunks.start * size, plan.chunks.stop * size, size)
        records = plan.file.records

        def check(buffer: memoryview, parts: list[RecordRange]) -> None:
            check_finite(buffer, [(records[at].entry, start, stop) for at, start, stop in parts])

        guard = check if self._is_guarded else None
        writer = ArchiveWriter(plan.file.places, offsets, self._share.pool, guard)
        if self._file is not None:
            writer.end_with(self._file.tail(), self._file.metadata)
        return writer

    def _fill(self, writer: ArchiveWriter, sink: Sink, exchange: Exchange | None) -> None:
        writer.write(self._share.chunks(exchange), sink, self._folder.workers)

    def _in_parts(self, sink: Sink, file_size: int) -> Sink:
        """Return a sink that cuts chunks to the store's size, which may be a fraction of ours."""
        size = self._folder.chunk_size(file_size)

        def write(view: memoryview, offset: int) -> None:
            for start in range(0, len(view), size):
                sink(view[start : start + size], offset + start)

        return write


def _join_in_order(shares: dict[int, PartialCrcs]) -> dict[int, int]:
    first, *others = shares.values()
    return join_crcs([*others, first])  # rank 0 has the end of the file
