"""`ckptmgr cp`."""

import os
from contextlib import suppress

from ckptmgr.archive.copier import expected_crc, read_through
from ckptmgr.archive.reader import ArchiveReader, damaged, read_archive
from ckptmgr.catalog import names
from ckptmgr.catalog.others import other_checkpoints
from ckptmgr.cli import output
from ckptmgr.cli.runs import is_file
from ckptmgr.cli.verifying import checkpoints_at, require_sound
from ckptmgr.errors import CheckpointError, ConflictError, StorageError
from ckptmgr.progress import progress
from ckptmgr.storage import Folder, open_folder, open_parent

# What says that a checkpoint of several files is whole, and so is copied last.
_SEALS = (".pth", ".metadata", ".index.json", "trainer_state.json")


def cp(source: str, destination: str) -> None:
    """Copy a file with its shards, or a folder's files."""
    for location in checkpoints_at(source, {}):
        if not (is_file(location) and _facts(*open_parent(location))[0] is not None):
            require_sound(location, None, "Nothing was copied.")  # ours are checked on their way
    if not is_file(source):
        return _copy_folder(open_folder(source), open_folder(destination))
    folder, name = open_parent(source)
    is_folder = os.path.isdir(destination) or "." not in destination.rpartition("/")[2]
    target, new_name = (open_folder(destination), name) if is_folder else open_parent(destination)
    return _copy_checkpoint(folder, name, target, new_name)


def _copy_folder(folder: Folder, target: Folder) -> None:
    files = folder.sizes()
    for name in other_checkpoints(folder.items()):
        if name not in files:
            _copy_folder(open_folder(folder.locate(name)), open_folder(target.locate(name)))
    numbers = {name: number for number, name in names.numbered(files)}
    wanted = (n for n in files.keys() - names.shards(files).keys() if not n.endswith(".tmp"))
    for name in sorted(wanted, key=lambda n: (n.endswith(_SEALS), numbers.get(n, -1), n)):
        _copy_checkpoint(folder, name, target, name)


def _copy_checkpoint(folder: Folder, name: str, target: Folder, new_name: str) -> None:
    crc, shards = _facts(folder, name)
    is_new = not is_file(target.locate(new_name))
    size = 0
    if not is_new:  # first, so that a refusal leaves no shards behind
        size = _copy_file(folder, name, target, new_name, crc)
    for shard in shards:
        if (shard_crc := _facts(folder, shard)[0]) is None:
            raise damaged(folder.locate(name), f"its shard {shard} is missing or cannot be read")
        size += _copy_file(folder, shard, target, shard, shard_crc)
    if is_new:
        size += _copy_file(folder, name, target, new_name, crc)
    verb = "Copied" if is_new else "Already there:"
    output.show(f"{verb} {target.locate(new_name)} ({output.size(size)})")


def _facts(folder: Folder, name: str) -> tuple[int | None, list[str]]:
    """Return the CRC-32 that a file of ours must have, and its shards."""

    def read(archive: ArchiveReader) -> tuple[int | None, list[str]]:
        return expected_crc(archive), [*archive.metadata.shards] if archive.metadata else []

    with suppress(CheckpointError):
        return read_archive(folder, name, read)
    return None, []


def _copy_file(folder: Folder, name: str, target: Folder, new_name: str, crc: int | None) -> int:
    location = target.locate(new_name)
    if is_file(location):
        found, size = _read(target, new_name)
        if found != (_read(folder, name)[0] if crc is None else crc):
            raise ConflictError(f"{location} exists and differs, so it was left as it is.")
        return size
    with (
        folder.open(name) as file,
        target.create(new_name, file.size) as upload,
        progress("Copying", file.size) as advance,
    ):

        def write(view: memoryview, offset: int) -> None:
            upload.write(view, offset)
            advance(len(view))

        sent = read_through(file, target, write)
        if crc not in (None, sent):
            raise damaged(folder.locate(name), "its bytes do not match its checksums")
        upload.commit(replace=False)
    if _read(target, new_name)[0] != sent:
        target.delete(new_name)
        raise StorageError(f"{location} did not read back as it was written, and was deleted.")
    return file.size


def _read(folder: Folder, name: str) -> tuple[int, int]:
    with folder.open(name) as file, progress("Verifying", file.size) as advance:
        return read_through(file, folder, lambda view, _: advance(len(view))), file.size
