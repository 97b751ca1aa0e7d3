"""The errors that ckptmgr raises."""

from collections.abc import Iterable

from ckptmgr.secrets import mask_urls


def join_truncated(items: Iterable[object], most: int = 5) -> str:
    """Return the first few items, and how many more there are."""
    texts = [str(item) for item in items]
    more = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + more


class CheckpointError(Exception):
    """The base of every ckptmgr error. Bad input raises this class itself."""

    def __init__(self, message: str) -> None:
        super().__init__(mask_urls(message))
        self._has_rank = False

    def _blame(self, rank: int) -> None:
        """Say which other rank raised this error, unless it already says so."""
        if not self._has_rank:
            self.args = (f"On rank {rank}: {self}",)
            self._has_rank = True


class NotFoundError(CheckpointError):
    """The checkpoint that was asked for does not exist."""


class DamagedError(CheckpointError):
    """A file failed a checksum or structure check, and failed again on a second read."""


class MismatchError(CheckpointError):
    """A checkpoint is sound, but does not fit the objects that it was to be loaded into."""


class WorldSizeError(MismatchError):
    """Some state belongs to each rank, and the number of ranks has changed. It is not public."""


class ConflictError(CheckpointError):
    """A save would overwrite or fork the history that the folder already holds."""


class DivergedError(CheckpointError):
    """A save was refused because parameters hold NaN or infinity, or optimizer state holds NaN."""


class RankError(CheckpointError):
    """Another rank never arrived, went silent or made a different call."""


class StorageError(CheckpointError):
    """The disk or store refused or failed. `errno` is the system's code, where there is one."""

    def __init__(self, message: str, errno: int | None = None) -> None:
        super().__init__(message)
        self.errno = errno
