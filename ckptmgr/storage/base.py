"""The contract that every back end keeps. Storage sees names and bytes, nothing else."""

import errno
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple, Protocol, TypeVar

from ckptmgr.errors import (
    CheckpointError,
    ConflictError,
    NotFoundError,
    StorageError,
    join_truncated,
)
from ckptmgr.secrets import mask_urls, without_password

MIB = 1 << 20
may_retry = ContextVar("may_retry", default=True)
STALE_AFTER_S = 3600.0
"""An upload that has made no progress for this long has no live job behind it."""

UNREACHABLE = errno.EHOSTUNREACH
"""The `errno` of a store that has not answered for a long time. Asking again only adds a wait."""

MANY_WRITERS_ADVICE = (
    'write_on="all" needs S3 or a shared filesystem, and all ranks must share the folder. '
    'Otherwise use write_on="main".'
)

_TEMPORARY_STEM = 48  # characters, so that the whole name stays within a filesystem's limit


class Item(NamedTuple):
    """A file or subfolder in a listing. Not every store says when a file was written."""

    size: int = 0
    time: datetime | None = None
    is_folder: bool = False


class Reader(Protocol):
    """One version of a file, readable from `Folder.workers` threads at once."""

    size: int

    def read_into(self, view: memoryview, offset: int) -> None:
        """Fill all of `view` from `offset`."""


@dataclass(frozen=True)
class Ticket:
    """What another process needs to join an upload. It is picklable, and small for any file."""

    name: str
    size: int
    upload_id: str


@dataclass(frozen=True)
class Receipt:
    """Says which ranges of an upload one share has made durable. It is picklable."""

    upload_id: str
    ranges: tuple[range, ...]


R = TypeVar("R", bound=Receipt)


class UploadShare(Protocol):
    """One process's part of an upload that several write."""

    def write(self, view: memoryview, offset: int) -> None:
        """Write one chunk, as `Upload.write` does. A local folder takes any range."""

    def finish(self) -> Receipt:
        """Make what was written durable, and return the receipt for `Upload.accept`."""


class Upload(Protocol):
    """A file that nobody sees until it is committed."""

    def write(self, view: memoryview, offset: int) -> None:
        """Write one chunk. Each but the last is `Folder.chunk_size` long."""

    def ticket(self) -> Ticket:
        """Hand the writing over to shares, which `Folder.join` opens. `write` is then not used."""

    def accept(self, receipts: Iterable[Receipt]) -> None:
        """Before the commit, raise `StorageError` unless the shares add up to the file."""

    def commit(self, *, replace: bool) -> None:
        """Make the whole file durable, then visible in one step.

        Unless `replace`, raise `ConflictError` if the name is taken.
        """


class Folder(ABC):
    """A folder on some store. Building one touches nothing, and its errors are all ours."""

    workers = 1
    """How many transfers to run at once. Unless it `takes_many_writers`, start chunks in order."""

    reuses_chunks = False
    """Whether a chunk that equals the previous file's at the same offset costs no transfer."""

    takes_many_writers = False
    """Whether several processes can write one file, through `Upload.ticket` and `join`."""

    needs_probe = False
    """Whether a test write is needed to show that the store keeps every writer's bytes."""

    def __init__(self, url: str) -> None:
        self.url = url

    def locate(self, name: str) -> str:
        """Return the path or URL of a file in this folder."""
        return f"{self.url}{'' if self.url.endswith('/') else '/'}{name}"

    def chunk_size(self, file_size: int) -> int:
        """Return how many bytes to transfer at a time: a power of two."""
        return 8 * MIB

    def sizes(self) -> dict[str, int]:
        """Return each file's size by name."""
        return {name: item.size for name, item in self.items().items() if not item.is_folder}

    def file_names(self, *, prefix: str = "", known: Collection[str] = ()) -> set[str]:
        """Return the names of its files that start with `prefix`.

        Those in `known` were files in an earlier listing, which may save a look at them.
        """
        return {name for name in self.sizes() if name.startswith(prefix)}

    def size_of(self, name: str) -> int | None:
        """Return a file's size without a listing, or None if it is not there."""
        try:
            with self.open(name) as file:
                return file.size
        except NotFoundError:
            return None

    def written_at(self, names: Collection[str]) -> dict[str, datetime]:
        """Return when each of some files was written by the store's clock, where that is known."""
        wanted = set(names)
        return {n: item.time for n, item in self.items().items() if n in wanted and item.time}

    def remove_if_empty(self) -> None:  # noqa: B027
        """Remove the folder itself if it is empty, on a store where an empty folder exists."""

    def join(self, ticket: Ticket) -> AbstractContextManager[UploadShare]:
        """Write a share of an upload. Leaving without `finish` leaves the upload to its owner."""
        raise one_writer_only(self.url)

    @abstractmethod
    def subfolder(self, name: str) -> "Folder":
        """Return a folder inside this one, which shares its connections."""

    @abstractmethod
    def items(self) -> dict[str, Item]:
        """Return its files and subfolders by name. Only a missing folder counts as empty."""

    @abstractmethod
    def open(self, name: str) -> AbstractContextManager[Reader]:
        """Open a file, or raise `NotFoundError`."""

    @abstractmethod
    def create(self, name: str, size: int) -> AbstractContextManager[Upload]:
        """Start a file, and the folder if need be. Leaving without a commit discards it."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Delete a file, if it is there."""

    @abstractmethod
    def sweep(self, prefix: str) -> None:
        """Discard what dead jobs left of uploads whose names start with `prefix`."""

    @abstractmethod
    def move(self, name: str, subfolder: str) -> None:
        """Move a file, if it is there, into a subfolder. It is never absent from both."""


@contextmanager
def without_retries() -> Iterator[None]:
    """Have this thread's requests fail at once where they would wait for a store to come back."""
    token = may_retry.set(False)
    try:
        yield
    finally:
        may_retry.reset(token)


def temporary_name(name: str, machine: str = "0" * 8) -> str:
    """Return a hidden, unique name for a file that is on its way to being `name`."""
    return f".{name[:_TEMPORARY_STEM]}.{machine}-{secrets.token_hex(8)}.tmp"


def machine_of(temporary: str, prefix: str) -> str | None:
    """Return who wrote a file from `temporary_name`. None if it is no such file for `prefix`."""
    match = re.fullmatch(
        rf"\.{re.escape(prefix)}.*\.([0-9a-f]{{8}})-[0-9a-f]{{16}}\.tmp", temporary
    )
    return match[1] if match else None


def is_temporary_of(temporary: str, name: str) -> bool:
    """Tell whether a file is on its way to being `name`."""
    return machine_of(temporary, name[:_TEMPORARY_STEM]) is not None


def merge_ranges(ranges: Iterable[range]) -> tuple[range, ...]:
    """Sort ranges and join those that touch. Any that overlap stay apart."""
    merged: list[range] = []
    for each in sorted(filter(None, ranges), key=lambda each: each.start):
        if merged and merged[-1].stop == each.start:
            merged[-1] = range(merged[-1].start, each.stop)
        else:
            merged.append(each)
    return tuple(merged)


def check_receipts(ticket: Ticket, receipts: Iterable[Receipt], kind: type[R]) -> list[R]:
    """Return the receipts, if all are for this upload and they cover each byte exactly once."""
    checked = []
    for receipt in receipts:
        if not isinstance(receipt, kind) or receipt.upload_id != ticket.upload_id:
            raise OSError("one of the shares belongs to another upload")
        checked.append(receipt)
    covered = merge_ranges(each for receipt in checked for each in receipt.ranges)
    if covered != merge_ranges([range(ticket.size)]):
        found = join_truncated(f"{each.start} to {each.stop}" for each in covered) or "nothing"
        raise OSError(f"the shares must cover bytes 0 to {ticket.size} once, and cover {found}")
    return checked


def one_writer_only(location: str) -> StorageError:
    """Return the error for a store on which several processes cannot write one file."""
    return StorageError(
        f"{location} is on a store that takes only one writer for a file. {MANY_WRITERS_ADVICE}"
    )


def taken(location: str) -> ConflictError:
    """Return the error for a create-only commit that found its name in use."""
    return ConflictError(
        f"{location} already exists and was left as it is. Another job seems to be saving to this "
        "folder: stop one of the two, then call resume()."
    )


def missing(location: str) -> NotFoundError:
    """Return the error for a file that is not there."""
    return NotFoundError(f"{location} does not exist. Check the path.")


@contextmanager
def reporting(action: str, location: str) -> Iterator[None]:
    """Turn whatever a filesystem raises into a `StorageError` that says where and why."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        reason = str(error) or type(error).__name__
        code = error.errno if isinstance(error, OSError) else None
        masked = without_password(reason, location)
        # A traceback shows the cause too, so one that quotes a secret is dropped.
        cause = error if mask_urls(masked) == reason else None
        raise StorageError(f"Cannot {action} {location}: {masked}", code) from cause
