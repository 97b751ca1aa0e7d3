"""The contract that every back end keeps. Storage sees names and bytes, nothing else."""

import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime
from typing import NamedTuple, Protocol

from ckptmgr.errors import CheckpointError, ConflictError, NotFoundError, StorageError

MIB = 1 << 20
STALE_AFTER_S = 3600.0
"""An upload that has made no progress for this long has no live job behind it."""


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


class Upload(Protocol):
    """A file that nobody sees until it is committed."""

    def write(self, view: memoryview, offset: int) -> None:
        """Write one chunk. Each but the last is `Folder.chunk_size` long."""

    def commit(self, *, replace: bool) -> None:
        """Make the whole file durable, then visible in one step.

        Unless `replace`, raise `ConflictError` if the name is taken.
        """


class Folder(ABC):
    """A folder on some store. Building one touches nothing, and its errors are all ours."""

    workers = 1
    """How many transfers to run at once. With 1, chunks are written in order."""

    reuses_chunks = False
    """Whether a chunk that equals the previous file's at the same offset costs no transfer."""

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


def temporary_name(name: str, machine: str = "0" * 8) -> str:
    """Return a hidden, unique name for a file that is on its way to being `name`."""
    return f".{name[:48]}.{machine}-{secrets.token_hex(8)}.tmp"


def machine_of(temporary: str, prefix: str) -> str | None:
    """Return who wrote a file from `temporary_name`. None if it is no such file for `prefix`."""
    match = re.fullmatch(
        rf"\.{re.escape(prefix)}.*\.([0-9a-f]{{8}})-[0-9a-f]{{16}}\.tmp", temporary
    )
    return match[1] if match else None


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
        errno = error.errno if isinstance(error, OSError) else None
        raise StorageError(f"Cannot {action} {location}: {reason}", errno) from error
