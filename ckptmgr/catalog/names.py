"""What checkpoint files are called."""

import re
from collections.abc import Collection, Iterable

from ckptmgr.errors import CheckpointError

PREFIX = "checkpoint-"

_FILE = re.compile(rf"{PREFIX}(.+)\.pth")
_NUMBER = re.compile(r"[0-9]+")
_SHARD = re.compile(rf"({PREFIX}.+)\.([0-9a-f]{{32}})\.[0-9]+\.shard")
_NAME = re.compile(r"\w[\w.=+-]{0,127}")


def file_name(number: int, name: str | None = None) -> str:
    """Return the file name of checkpoint N, or of a named checkpoint."""
    if name is None:
        return f"{PREFIX}{number}.pth"
    if not isinstance(name, str) or not _NAME.fullmatch(name) or name.isdecimal():
        raise CheckpointError(
            f"{name!r} cannot name a checkpoint. Use up to 128 letters, digits and '_.=+-', as in "
            "'best'. Digits alone would pass for a numbered checkpoint."
        )
    return f"{PREFIX}{name}.pth"


def number_of(file: str) -> int | None:
    """Return N if `file` is exactly `checkpoint-N.pth`."""
    match = _FILE.fullmatch(file)
    return int(match[1]) if match and _NUMBER.fullmatch(match[1]) else None


def shard_name(file: str, write_id: str, rank: int) -> str:
    """Return the file name of one rank's shard of one save."""
    return f"{file.removesuffix('.pth')}.{write_id}.{rank}.shard"


def shards(files: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Return the shards among `files`, each with the file name and write id of its save."""
    matches = filter(None, map(_SHARD.fullmatch, files))
    return {match[0]: (f"{match[1]}.pth", match[2]) for match in matches}


def numbered(files: Iterable[str]) -> list[tuple[int, str]]:
    """Return the numbered checkpoints among `files`, in rising order."""
    return sorted((number, file) for file in files if (number := number_of(file)) is not None)


def named(files: Iterable[str]) -> list[str]:
    """Return the named checkpoints among `files`."""
    return sorted(file for file in files if _FILE.fullmatch(file) and number_of(file) is None)


def checkpoints(files: Collection[str]) -> list[str]:
    """Return the numbered checkpoints among `files` in rising order, and then the named ones."""
    return [*(file for _, file in numbered(files)), *named(files)]
