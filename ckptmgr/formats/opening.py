"""Finds which checkpoint a location stands for, and opens it."""

import errno
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from ckptmgr.archive.reader import damaged
from ckptmgr.archive.sniffing import HEAD_BYTES, format_of, read_bytes
from ckptmgr.catalog import CheckpointInfo, names
from ckptmgr.catalog.foreign_names import SUFFIXES, other_checkpoints
from ckptmgr.errors import CheckpointError, NotFoundError, StorageError, join_truncated
from ckptmgr.formats import dcp
from ckptmgr.formats.files import DCP_PART_SUFFIX, Files
from ckptmgr.formats.reader import CheckpointReader, ListedFolder, Options
from ckptmgr.formats.training_folders import WEIGHTS, open_training_folder
from ckptmgr.storage import Location, open_parent, protocol_of
from ckptmgr.threads import run_parallel

_COUNTED = re.compile(r"(?:checkpoint|ckpt|epoch|step|iter)[_=-]?([0-9]+)")
_ONE_OF_SEVERAL = re.compile(r"-[0-9]+-of-0*(?!1\.)[1-9][0-9]*\.")
_MOST_SNIFFED = 200


@contextmanager
def open_checkpoint(
    location: Location | CheckpointInfo,
    options: Options = None,
    *,
    trust: bool = False,
    newest: bool = False,
) -> Iterator[CheckpointReader]:
    """Open the checkpoint in a file or folder, and read no tensor yet.

    With `trust`, pickles are run in full, and their tensors are read at once. A run's folder
    stands for its last checkpoint, unless it has weights of its own and `newest` is off.
    """
    path = location.path if isinstance(location, CheckpointInfo) else location
    with ExitStack() as stack:
        yield _open(Files(stack, trust), path, options, newest)


def _open(files: Files, location: Location, options: Options, newest: bool) -> CheckpointReader:
    protocol = protocol_of(location)
    try:
        parent, name = open_parent(location, options)
    except CheckpointError:  # it has no name, as "run/" and a bucket have none
        return _open_folder(files, ListedFolder.of(location, options), newest)
    try:
        file = files.open(parent, name)
    except StorageError as error:
        if error.errno != errno.EISDIR:
            raise
        return _open_folder(files, ListedFolder.of(location, options), newest)
    except NotFoundError:
        if protocol in ("file", "http"):
            raise
        # An object store has no folders, only files whose names begin alike.
        listing = ListedFolder.of(location, options)
        if not listing.items:
            raise
        return _open_folder(files, listing, newest)
    return files.any_file(file)


def _open_folder(files: Files, listing: ListedFolder, newest: bool) -> CheckpointReader:
    folder = listing.folder
    sizes = listing.sizes
    has_own = dcp.INDEX in sizes or any(name in sizes for name in WEIGHTS)
    numbered = names.numbered(sizes)
    if numbered and (newest or not has_own):
        _, name = numbered[-1]
        return files.part(folder, name)
    subfolders = [name for name in other_checkpoints(listing.items) if name not in sizes]
    if newest and subfolders:  # as Trainer and accelerate lay a run out
        return _open(files, folder.locate(subfolders[-1]), listing.options, newest)
    if dcp.INDEX in sizes or any(name.endswith(DCP_PART_SUFFIX) for name in sizes):
        return dcp.open_dcp(folder, sizes, files.trust)
    checkpoint = open_training_folder(files, listing)
    if checkpoint is not None:
        return checkpoint
    candidates = _candidates(listing)
    if subfolders and len(candidates) != 1:
        return _open(files, folder.locate(subfolders[-1]), listing.options, newest)
    return files.any_file(files.open(folder, _only_one(listing, candidates)))


def _only_one(listing: ListedFolder, candidates: list[str]) -> str:
    """Return the one file that a folder stands for."""
    url = listing.folder.url
    if not candidates:
        raise NotFoundError(
            f"{url} is a folder with no checkpoint in it (its files: "
            f"{join_truncated(sorted(listing.items)) or 'none'}). Name a checkpoint's own file or "
            "folder, such as Trainer's checkpoint-500."
        )
    candidates = _newest(candidates)
    if all(map(_ONE_OF_SEVERAL.search, candidates)):
        raise damaged(url, f"it has {join_truncated(candidates)}, but no index of all the parts")
    if len(candidates) > 1:
        raise CheckpointError(
            f"{url} is a folder with several checkpoints: {join_truncated(candidates, 8)}. "
            "Name one."
        )
    return candidates[0]


def _newest(files: list[str]) -> list[str]:
    """Return only the last file, if the names differ only in numbers and count epochs or steps."""
    by_number = {}
    for name in files:
        match = _COUNTED.search(name)
        if match:
            by_number[int(match[1])] = name
    patterns = {re.sub(r"[0-9]+", "", name) for name in files}
    if len(by_number) == len(files) and len(patterns) == 1:
        return [by_number[max(by_number)]]
    return files


def _candidates(listing: ListedFolder) -> list[str]:
    """Return the files that begin as checkpoints do, or are named so and will say what is wrong."""
    folder = listing.folder
    files = [name for name in listing.sizes if not name.startswith(".")]
    indexes = [name for name in files if name.endswith(".index.json")]
    if indexes:
        return sorted(indexes)
    found = [name for name in files if name.endswith(SUFFIXES)]

    def sniff(name: str) -> None:
        with folder.open(name) as file:
            head = read_bytes(file, 0, HEAD_BYTES)
        kind = format_of(head)
        if kind in ("legacy", "safetensors") or (kind == "zip" and b"/data" in head):
            found.append(name)

    others = [name for name in files if not name.endswith(SUFFIXES) and name != "training_args.bin"]
    run_parallel((partial(sniff, name) for name in others[:_MOST_SNIFFED]), folder.workers)
    return sorted(found)
