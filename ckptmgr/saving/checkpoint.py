"""One rank's part in writing all the files of one checkpoint."""

import errno
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ckptmgr.archive.buffers import BufferPool
from ckptmgr.archive.metadata import Metadata
from ckptmgr.archive.reader import PICKLE
from ckptmgr.catalog.folders import RunFolders
from ckptmgr.catalog.names import shard_name
from ckptmgr.catalog.shards import shard_metadata
from ckptmgr.distributed import Coordinator
from ckptmgr.distributed.exchange import Routes
from ckptmgr.distributed.routes import Links
from ckptmgr.errors import CheckpointError, NotFoundError, RankError, StorageError
from ckptmgr.index.entries import Tensors
from ckptmgr.saving.assembly import Tail
from ckptmgr.saving.destination import Destination
from ckptmgr.saving.plan import WritePlan
from ckptmgr.saving.share import Share
from ckptmgr.saving.writer import FileWrite, NewFile
from ckptmgr.serialization.pickling import pickle_tree
from ckptmgr.storage import Folder, Upload
from ckptmgr.threads import run_parallel

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class Shares(NamedTuple):
    """A rank's values for `checkpoint-N.pth`, and for its shard file if it has one."""

    main: Share
    shard: Share | None

    @classmethod
    def live(cls, plan: WritePlan, tensors: Tensors, pool: BufferPool) -> "Shares":
        """Return shares that read the live tensors."""
        if plan.shard is None:
            return cls(Share(plan.main, tensors, pool), None)
        small = BufferPool()  # for the commit record, so that `pool` keeps its chunk size
        return cls(Share(plan.main, tensors, small), Share(plan.shard, tensors, pool))

    @property
    def snapshot_bytes(self) -> int:
        """The memory that `snapshot` takes."""
        return sum(share.snapshot_bytes for share in self if share is not None)

    def snapshot(self) -> "Shares":
        """Return shares that no longer depend on the live tensors."""
        return Shares(self.main.snapshot(), self.shard.snapshot() if self.shard else None)

    def release(self) -> None:
        """Let go of the values."""
        for share in self:
            if share is not None:
                share.release()


class CheckpointWrite(NamedTuple):
    """Writes and commits a checkpoint."""

    destination: Destination
    folders: RunFolders
    """Where a leader commits."""
    folder: Folder
    """Where this rank writes. If all ranks write, that is rank 0's folder."""
    tail: Tail | None
    is_guarded: bool
    """Whether to refuse a state that has diverged."""

    def run(
        self,
        coordinator: Coordinator,
        shares: Shares,
        routes: Routes,
        on_commit: Callable[[int], object],
    ) -> None:
        """Write on every rank together. A leader calls `on_commit` with the checkpoint's size."""
        try:
            while True:
                try:
                    self._attempt(coordinator, shares, routes, on_commit)
                    return
                except RankError:
                    raise
                except CheckpointError as error:
                    if not self._can_try_again(coordinator, error, routes.links):
                        raise
        finally:
            shares.release()

    def _attempt(
        self,
        coordinator: Coordinator,
        shares: Shares,
        routes: Routes,
        on_commit: Callable[[int], object],
    ) -> None:
        metadata = self.destination.metadata
        if shares.shard is not None:
            sizes = self._write_shard(coordinator, shares.shard)
            metadata = metadata.model_copy(update={"shards": sizes})
        file = self._main_file(metadata, on_commit)
        write = FileWrite(shares.main, self.folder, file, is_guarded=self.is_guarded)
        if self.destination.layout.mode == "all":
            write.write_together(coordinator, routes)
        else:
            write.write_by_owners(coordinator, routes, "commit" if shares.shard else "write")

    def _can_try_again(
        self, coordinator: Coordinator, error: CheckpointError, links: Links | None
    ) -> bool:
        """After a failed attempt, free some room if the disk was full. Tell whether that worked."""
        if self.destination.layout.mode in ("all", "sharded"):
            with coordinator.phase("discard"):  # until every rank has discarded its attempt
                pass
        if not (isinstance(error, StorageError) and error.errno in _DISK_FULL):
            return False
        with coordinator.phase("make room") as phase:
            has_freed = phase.reduce(self.folders.make_room() or None, bool)
        if has_freed.value and links is not None:  # the failure has closed them
            links.connect(coordinator)
            return links.is_connected
        return has_freed.value

    def _write_shard(self, coordinator: Coordinator, share: Share) -> dict[str, int]:
        """Write every rank's shard file. On rank 0, return their sizes by name."""
        main_name = self.destination.file
        metadata = self.destination.metadata
        names = [shard_name(main_name, metadata.write_id, rank) for rank in range(coordinator.size)]
        name = names[coordinator.rank]
        file = NewFile(
            tail=lambda: {PICKLE: pickle_tree(None, {})},
            metadata=shard_metadata(metadata, coordinator.rank),
            create=partial(self.folder.create, name),
            commit=lambda upload, _: upload.commit(replace=True),
        )
        write = FileWrite(share, self.folder, file, is_guarded=self.is_guarded)
        try:
            with coordinator.phase("write") as phase:
                sizes = phase.gather(write.write_alone())
        except CheckpointError:
            with suppress(StorageError):  # on a full disk, the next try needs the room
                self.folder.delete(name)
            raise
        return {names[rank]: size for rank, size in sizes.value.items()}

    def _main_file(self, metadata: Metadata, on_commit: Callable[[int], object]) -> NewFile | None:
        if self.tail is None:
            return None
        history = self.folders.history
        name = self.destination.file

        def commit(upload: Upload, size: int) -> None:
            checks = (
                partial(_require_seen, self.folder, *each) for each in metadata.shards.items()
            )
            run_parallel(checks, self.folder.workers)
            self.folders.publish(history.commit(upload, name, size, metadata))
            on_commit(size + sum(metadata.shards.values()))

        return NewFile(self.tail, metadata, partial(history.create, name), commit)


def _require_seen(folder: Folder, name: str, size: int) -> None:
    with suppress(NotFoundError), folder.open(name) as file:
        if file.size == size:
            return
    raise StorageError(
        f"Rank 0 cannot see {folder.locate(name)}, which its rank has written, so the checkpoint "
        "was not committed. With sharded=True, all ranks must share the folder."
    )
