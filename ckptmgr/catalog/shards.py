"""The files beside a sharded checkpoint. They count only while its commit record lists them."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from ckptmgr.archive.copier import copy_verified
from ckptmgr.archive.metadata import Metadata
from ckptmgr.archive.reader import ArchiveReader, damaged, read_archive
from ckptmgr.catalog.listing import require_present
from ckptmgr.errors import DamagedError, NotFoundError, StorageError
from ckptmgr.storage import Folder
from ckptmgr.threads import run_parallel

T = TypeVar("T")


class MissingShard(DamagedError):
    """A whole shard is missing, so no single tensor can be named as damaged."""


def shard_metadata(record: Metadata, rank: int) -> Metadata:
    """Return a shard's own metadata, which ties it to one rank of one save."""
    return Metadata(write_id=f"{record.write_id}.{rank}", time=record.time)


def read_shard(
    folder: Folder, record: Metadata, location: str, rank: int, read: Callable[[ArchiveReader], T]
) -> T:
    """Apply `read` to one shard of the checkpoint at `location`."""
    name = [*record.shards][rank]

    def checked(archive: ArchiveReader) -> T:
        if archive.write_id != shard_metadata(record, rank).write_id:
            raise DamagedError("it is not the file that was written under this name")
        return read(archive)

    try:
        return read_archive(folder, name, checked)
    except NotFoundError:
        require_present(folder, location.rpartition("/")[2])  # a prune takes the record first
        raise MissingShard(str(damaged(location, f"its shard {name} is missing"))) from None


def copy_shards(
    source: Folder,
    target: Folder,
    record: Metadata,
    location: str,
    after_chunk: Callable[[], object],
) -> None:
    """Make a verified copy of each shard that `target` lacks."""

    def copy(name: str, archive: ArchiveReader) -> None:
        with target.create(name, archive.size) as upload:
            copy_verified(archive, target, upload, after_chunk)
            upload.commit(replace=True)

    for rank, (name, size) in enumerate(record.shards.items()):
        if target.size_of(name) != size:
            read_shard(source, record, location, rank, partial(copy, name))


def require_shards(folder: Folder, shards: Iterable[str], file: str) -> None:
    """Raise unless `shards` are there. A record must never be committed without them."""

    def require(name: str) -> None:
        if folder.size_of(name) is None:
            raise StorageError(
                f"Cannot commit {folder.locate(file)}: its shard {name} is not there. Another "
                "process may have moved or deleted it. Save again."
            )

    run_parallel((partial(require, name) for name in shards), folder.workers)
