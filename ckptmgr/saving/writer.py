"""The phases of a save that write the planned files and commit them."""

import errno
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

from ckptmgr.archive.buffers import BufferPool
from ckptmgr.archive.metadata import Metadata
from ckptmgr.archive.reader import PICKLE
from ckptmgr.archive.writer import PartialCrcs, join_crcs
from ckptmgr.catalog.folders import RunFolders
from ckptmgr.catalog.names import file_name, shard_name
from ckptmgr.catalog.shards import shard_metadata
from ckptmgr.distributed import Coordinator
from ckptmgr.distributed.transfers import Lookup, Transfer
from ckptmgr.errors import CheckpointError, NotFoundError, RankError, StorageError
from ckptmgr.saving.assembly import Assembly
from ckptmgr.saving.plan import Mode
from ckptmgr.saving.share import Share, in_parts, sources_in
from ckptmgr.serialization.pickling import pickle_tree
from ckptmgr.storage import Folder, Receipt, Upload
from ckptmgr.threads import run_parallel

_PROBE_BYTES = 4096


class Write:
    """One rank's part in writing one checkpoint.

    Args:
        assembly: The plan, and the values.
        mode: How the ranks share the work.
        folders: Where a leader commits.
        folder: Rank 0's folder as this rank reaches it.
        file: The checkpoint's name.
        metadata: The contents of its `ckptmgr.json`.
        pool: Where the buffers come from.
        guarded: Whether to refuse a state that has diverged.
    """

    def __init__(
        self,
        assembly: Assembly,
        mode: Mode,
        folders: RunFolders,
        folder: Folder,
        file: str,
        metadata: Metadata,
        pool: BufferPool,
        guarded: bool,
    ) -> None:
        plan, tensors, self._tail = assembly.plan, assembly.tensors, assembly.tail
        self._mode, self._folders, self._folder, self._file = mode, folders, folder, file
        self._metadata = metadata.model_copy(update={"format": assembly.format})
        self._sources: Lookup | None = sources_in(tensors)
        self._shard = plan.shard and Share(plan.shard, tensors, pool, guarded)
        pool = BufferPool() if plan.shard else pool  # the commit record is small
        self._share = plan.file and Share(plan.file, tensors, pool, guarded)
        self._on_commit: Callable[[int], object] = int

    def snapshot(self, transfer: Transfer) -> None:
        """Copy this rank's part, so that the write can go on while training does."""
        with transfer.running():
            self._gather(transfer)
            if self._shard:
                self._shard.snapshot()
        self._sources = None

    def run(
        self, coordinator: Coordinator, transfer: Transfer, on_commit: Callable[[int], object]
    ) -> None:
        """Write and commit. A leader then calls `on_commit` with the checkpoint's size."""
        write = {"all": self._write_shares, "sharded": self._write_shards}.get(self._mode)
        self._on_commit = on_commit
        try:
            while True:
                try:
                    return (write or self._write_whole)(coordinator, transfer)
                except RankError:
                    raise
                except CheckpointError as error:
                    if write:  # wait until every rank has discarded its attempt
                        with coordinator.phase("discard"):
                            pass
                    if getattr(error, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
                        raise
                    with coordinator.phase("make room") as phase:
                        has_freed = phase.reduce(self._folders.make_room() or None, bool)
                    if not has_freed.value:
                        raise
        finally:
            for share in filter(None, (self._share, self._shard)):
                share.release()

    def _gather(self, transfer: Transfer) -> None:
        if self._share:
            self._share.snapshot(transfer)
        if self._sources:
            transfer.finish(self._sources)

    def _write_whole(self, coordinator: Coordinator, transfer: Transfer) -> None:
        with coordinator.phase("write", has_collectives=True), transfer.running():
            if self._share:
                self._write_and_commit(self._metadata, transfer)
            else:
                self._gather(transfer)

    def _write_shares(self, coordinator: Coordinator, transfer: Transfer) -> None:
        assert self._share
        writer, folder, upload = self._share.writer(), self._folder, None
        with ExitStack() as stack:
            with coordinator.phase("open") as phase:
                if self._tail:
                    writer.end_with(self._tail(), self._metadata)
                    upload = stack.enter_context(
                        self._folders.history.create(self._file, writer.size)
                    )
                ticket = phase.broadcast(upload.ticket() if upload else None)
            with coordinator.phase("write", has_collectives=True) as phase, transfer.running():
                share = stack.enter_context(folder.join(ticket.value))
                self._share.write(writer, share.write, folder, ticket.value.size, transfer)
                crcs = phase.reduce(writer.crcs, _join_in_order)

            def commit(receipts: dict[int, Receipt]) -> None:
                assert upload
                upload.accept(receipts.values())
                self._commit(upload, writer.size, self._metadata)

            with coordinator.phase("commit") as phase:
                writer.finish(
                    crcs.value, in_parts(share.write, folder, ticket.value.size), folder.workers
                )
                phase.reduce(share.finish(), commit)

    def _write_shards(self, coordinator: Coordinator, transfer: Transfer) -> None:
        assert self._shard
        folder, metadata, writer = self._folder, self._metadata, self._shard.writer()
        names = [shard_name(self._file, metadata.write_id, r) for r in range(coordinator.size)]
        try:
            with coordinator.phase("write", has_collectives=True) as phase, transfer.running():
                self._gather(transfer)
                own = shard_metadata(metadata, coordinator.rank)
                writer.end_with({PICKLE: pickle_tree(None, {})}, own)
                with folder.create(names[coordinator.rank], writer.size) as upload:
                    self._shard.write(writer, upload.write, folder, writer.size)
                    upload.commit(replace=True)
                sizes = phase.gather(writer.size)
        except CheckpointError:
            with suppress(StorageError):  # on a full disk, the next try needs the room
                folder.delete(names[coordinator.rank])
            raise
        with coordinator.phase("commit"):
            if shards := {names[rank]: size for rank, size in sizes.value.items()}:
                run_parallel(
                    (partial(_check_seen, folder, *s) for s in shards.items()), folder.workers
                )
                self._write_and_commit(metadata.model_copy(update={"shards": shards}), None)

    def _write_and_commit(self, metadata: Metadata, transfer: Transfer | None) -> None:
        assert self._share
        assert self._tail
        writer, history = self._share.writer(), self._folders.history
        writer.end_with(self._tail(), metadata)
        with history.create(self._file, writer.size) as upload:
            self._share.write(writer, upload.write, history.folder, writer.size, transfer)
            self._commit(upload, writer.size, metadata)

    def _commit(self, upload: Upload, size: int, metadata: Metadata) -> None:
        self._folders.publish(self._folders.history.commit(upload, self._file, size, metadata))
        self._on_commit(size + sum(metadata.shards.values()))


def probe(coordinator: Coordinator, folder: Folder) -> None:
    """Have all ranks write one small file together, and raise unless rank 0 reads it back."""
    with ExitStack() as stack:
        with coordinator.phase("open the probe") as phase:
            creating = folder.create(file_name(0, "probe"), _PROBE_BYTES * coordinator.size)
            upload = stack.enter_context(creating) if coordinator.rank == 0 else None
            ticket = phase.broadcast(upload.ticket() if upload else None)
        with coordinator.phase("write the probe") as phase, folder.join(ticket.value) as share:
            block = f"rank {coordinator.rank} ".encode().ljust(_PROBE_BYTES, b".")
            share.write(memoryview(block), coordinator.rank * _PROBE_BYTES)
            phase.reduce(
                share.finish(), lambda got: upload.accept(got.values()) if upload else None
            )


def _join_in_order(shares: dict[int, PartialCrcs]) -> dict[int, int]:
    first, *others = shares.values()
    return join_crcs([*others, first])  # rank 0 has the end of the file


def _check_seen(folder: Folder, name: str, size: int) -> None:
    with suppress(NotFoundError), folder.open(name) as file:
        if file.size == size:
            return
    raise StorageError(
        f"Rank 0 cannot see {folder.locate(name)}, which its rank has written, so the checkpoint "
        "was not committed. With sharded=True, all ranks must share the folder."
    )
