"""The `.ckpt` files that Lightning itself lays out."""

from collections.abc import Iterable, Mapping
from typing import Any

from ckptmgr.errors import DamagedError, MismatchError, join_truncated
from ckptmgr.formats import open_checkpoint
from ckptmgr.logs import warn
from ckptmgr.serialization.lazy import read
from ckptmgr.serialization.walk import Unknown, find
from ckptmgr.storage import Location, open_folder

Options = Mapping[str, object] | None

_UNUSED_BY_A_RESUME = ("hyper_parameters", "hparams_type")


def read_own_file(path: Location, options: Options, *, trust: bool) -> dict[str, Any]:
    """Read and verify one. Only with `trust` does that run code that it names."""
    with open_checkpoint(path, options, trust=trust) as source:
        data = dict(read(source.tree))
    needed = [value for key, value in data.items() if not key.endswith(_UNUSED_BY_A_RESUME)]
    if names := sorted({unknown.name for unknown in find(needed, Unknown)}):
        raise MismatchError(
            f"{source.location} needs {join_truncated(names)}, and ckptmgr runs no code that a "
            "file names. If you trust the file, pass weights_only=False to the Trainer's call."
        )
    return data


def newest_own_file(folders: Iterable[tuple[Location, Options]]) -> str | None:
    """Return the sound `.ckpt` that has come furthest. Its name may say nothing of that.

    Raises:
        DamagedError: If there are some, and all are damaged.
    """
    found = []
    damaged = []
    for location, options in folders:
        folder = open_folder(location, options)
        for name in sorted(folder.items()):
            if not name.endswith(".ckpt"):
                continue
            try:
                progress = _progress_of(folder.locate(name), options)
            except DamagedError as error:
                damaged.append(error)
                continue
            if progress is not None:
                found.append((progress, folder.locate(name), options))

    sound = None
    for _, location, options in sorted(found, key=lambda each: each[0], reverse=True):
        try:
            _verify(location, options)
        except DamagedError as error:
            damaged.append(error)
            continue
        sound = location
        break
    if damaged and sound is None:
        raise damaged[0]
    for each in damaged:
        warn("damaged-checkpoint", f"{each} Falling back to {sound}.")
    return sound


def _progress_of(location: str, options: Options) -> tuple[int, int] | None:
    """Return its counts of steps and epochs, or None if training cannot go on from it."""
    with open_checkpoint(location, options) as source:
        data = source.tree
        if not isinstance(data, Mapping):
            return None
        if source.format == "dcp":  # Lightning keeps a sharded checkpoint's counts beside it
            return _progress_of(f"{location}/meta.pt", options)
        if "global_step" not in data or "lr_schedulers" not in data:
            return None
        return data["global_step"], data["epoch"]


def _verify(location: str, options: Options) -> None:
    with open_checkpoint(location, options) as source:
        if source.format == "dcp":  # it has no checksums
            return
        for value in source.tree.values():
            read(value)
