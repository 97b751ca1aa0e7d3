"""Limits on a file's size and structure. They are far above real use, and apply to saves too."""

from ckptmgr.errors import CheckpointError

MAX_RECORDS = 2_000_000
MAX_DIRECTORY_BYTES = 256 << 20
MAX_METADATA_BYTES = 16 << 20
MAX_PICKLE_BYTES = 1 << 30
MAX_NESTING = 200
MAX_HEADER_BYTES = 100_000_000


class LimitError(CheckpointError):
    """A file, or state that was to be saved, is past a limit. It is not damage."""


def most_values(pickle_bytes: int) -> int:
    """Return how many values a pickle may stand for, repeats included."""
    return 10_000_000 + 32 * pickle_bytes


def most_inflated_bytes(file_bytes: int) -> int:
    """Return how large a compressed file's records may be in all."""
    return (64 << 20) + 100 * file_bytes


def check_limit(location: str, what: str, amount: int, limit: int) -> None:
    """Refuse an amount past its limit."""
    if amount > limit:
        raise LimitError(
            f"{location} is past a limit of ckptmgr: {what} is {amount:,}, and at most {limit:,} "
            "is allowed. Keep bulk data in a few large tensors."
        )


def check_measures(location: str, depth: int, size: int, most: int) -> None:
    """Refuse a value that is too deep, or too large when written out in full."""
    check_limit(location, "its nesting", depth, MAX_NESTING)
    check_limit(location, "its count of values, repeats included,", size, most)
