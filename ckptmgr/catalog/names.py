"""What checkpoint files are called."""

import re
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from ckptmgr.errors import CheckpointError

PREFIX = "checkpoint-"
SCORES_SUFFIX = ".scores.json"

_FILE = re.compile(rf"{PREFIX}(.+)\.pth")
_NUMBER = re.compile(r"[0-9]+")
_SHARD = re.compile(rf"({PREFIX}.+)\.([0-9a-f]{{32}})\.[0-9]+\.shard")
_SCORES = re.compile(r"(.+)\.([0-9a-f]{32})\.([0-9]+)-([0-9a-f]{8})\.scores\.json")
_NAME = re.compile(r"\w[\w.=+-]{0,127}")

# Every save lists its folder, and most names are the same as last time.
_remembered = lru_cache(maxsize=1 << 16)


class Owner(NamedTuple):
    """The checkpoint that a shard or score file belongs to, as its name says."""

    file: str
    write_id: str

    def number_is_in(self, numbers: range) -> bool:
        """Tell whether it is a numbered checkpoint with one of these N."""
        number = number_of(self.file)
        return number is not None and number in numbers


class ScoreFile(NamedTuple):
    """What a score file's name says: its checkpoint, its order among others, and its CRC-32."""

    write_id: str
    stamp: int
    crc: int

    def name(self, file: str) -> str:
        """Return its name beside the checkpoint called `file`."""
        return f"{companion_prefix(file, self.write_id)}{self.stamp}-{self.crc:08x}{SCORES_SUFFIX}"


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


@_remembered
def number_of(file: str) -> int | None:
    """Return N if `file` is exactly `checkpoint-N.pth`."""
    match = _FILE.fullmatch(file)
    return int(match[1]) if match and _NUMBER.fullmatch(match[1]) else None


def companion_prefix(file: str, write_id: str) -> str:
    """Return how the names of a checkpoint's shards and score files begin."""
    return f"{file.removesuffix('.pth')}.{write_id}."


def shard_name(file: str, write_id: str, rank: int) -> str:
    """Return the file name of one rank's shard of one save."""
    return f"{companion_prefix(file, write_id)}{rank}.shard"


def shards(files: Iterable[str]) -> dict[str, Owner]:
    """Return the shards among `files`, each with the file name and write id of its save."""
    return companions(name for name in files if name.endswith(".shard"))


def scores(files: Iterable[str]) -> dict[str, ScoreFile]:
    """Return the score files among `files`."""
    return {name: key for name in files if (key := _score_file(name))}


def scores_of(write_id: str | None, files: Iterable[str]) -> list[str]:
    """Return the score files among `files` that belong to one checkpoint."""
    return [name for name, key in scores(files).items() if key.write_id == write_id]


def companions(files: Iterable[str]) -> dict[str, Owner]:
    """Return the shards and score files among `files`, each with its file name and write id."""
    return {name: owner for name in files if (owner := _owner(name))}


@_remembered
def _score_file(name: str) -> ScoreFile | None:
    match = _SCORES.fullmatch(name)
    return ScoreFile(match[2], int(match[3]), int(match[4], 16)) if match else None


@_remembered
def _owner(name: str) -> Owner | None:
    match = _SHARD.fullmatch(name) or _SCORES.fullmatch(name)
    return Owner(f"{match[1]}.pth", match[2]) if match else None


@_remembered
def _position(file: str) -> int:
    """Return N, or -1 so that any other file sorts first."""
    number = number_of(file)
    return -1 if number is None else number


def numbered(files: Iterable[str]) -> list[tuple[int, str]]:
    """Return the numbered checkpoints among `files`, in rising order."""
    files = [*files]
    pairs = sorted(zip(map(_position, files), files, strict=True))
    return pairs[bisect_left(pairs, (0, "")) :]


def newest_first(files: Collection[str]) -> Iterator[tuple[int, str]]:
    """Yield the numbered checkpoints among `files` in falling order, sorting only if need be."""
    newest = max(files, key=_position, default="")
    highest = number_of(newest)
    if highest is None:
        return
    yield highest, newest
    for number, name in reversed(numbered(files)):
        if name != newest:
            yield number, name


def named(files: Iterable[str]) -> list[str]:
    """Return the named checkpoints among `files`."""
    return sorted(file for file in files if number_of(file) is None and _FILE.fullmatch(file))


def checkpoints(files: Collection[str]) -> list[str]:
    """Return the numbered checkpoints among `files` in rising order, and then the named ones."""
    return [*(file for _, file in numbered(files)), *named(files)]


def checkpoints_and_companions(files: Collection[str]) -> list[str]:
    """Return the checkpoints among `files`, and then the shards and score files."""
    return [*checkpoints(files), *companions(files)]
