"""What checkpoint files are called."""

import re
from collections.abc import Iterable

from ckptmgr.errors import CheckpointError

PREFIX = "checkpoint-"

_FILE = re.compile(rf"{PREFIX}(.+)\.pth")
_NUMBER = re.compile(r"[0-9]+")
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


def numbered(files: Iterable[str]) -> list[tuple[int, str]]:
    """Return the numbered checkpoints among `files`, in rising order."""
    return sorted((number, file) for file in files if (number := number_of(file)) is not None)


def named(files: Iterable[str]) -> list[str]:
    """Return the named checkpoints among `files`."""
    return sorted(file for file in files if _FILE.fullmatch(file) and number_of(file) is None)
