"""`ckptmgr cp`."""

from collections.abc import Iterable
from contextlib import suppress

from ckptmgr.archive.copier import expected_crc, read_through
from ckptmgr.archive.reader import ArchiveReader, damaged, read_archive
from ckptmgr.catalog import names
from ckptmgr.catalog.aside import DAMAGED
from ckptmgr.catalog.listing import (
    CatalogEntry,
    describe,
    read_entries,
    scan,
    warn_of_unlisted_scores,
    write_id_of,
)
from ckptmgr.catalog.scores import put_small_file, read_scores
from ckptmgr.cli import output
from ckptmgr.cli.runs import Best, Options, is_file, is_folder, source_of
from ckptmgr.cli.verifying import checkpoints_at, require_sound
from ckptmgr.errors import CheckpointError, ConflictError, NotFoundError, StorageError
from ckptmgr.logs import warn
from ckptmgr.progress import progress
from ckptmgr.storage import Folder, open_folder, open_parent, protocol_of

# These files mark a checkpoint of several files as complete, so they are copied last.
_SEALS = (".pth", ".metadata", ".index.json", "trainer_state.json")


def cp(source: str, destination: str, best: Best | None) -> None:
    """Copy a file with its shards and scores, or a folder's files."""
    if source.endswith(".index.json"):
        raise CheckpointError(f"{source} only lists other files. Copy its folder.")
    config = source_of(source, best)
    mirrors = [open_folder(config.mirror, config.storage_options)] if config.mirror else []
    source, options = config.directory, config.storage_options
    for location in checkpoints_at(source, options):
        is_ours = is_file(location, options) and _facts(*open_parent(location, options))[0]
        if not is_ours:  # ckptmgr's own files are checked as they are copied
            require_sound(location, options, "Nothing was copied.")
    if not is_file(source, options):
        folder, target = open_folder(source, options), open_folder(destination, options)
        if f"{target.url}/".startswith(f"{folder.url}/"):
            raise CheckpointError(f"Cannot copy {folder.url} into itself.")
        _require_one_run(scan(folder).values(), target)
        _copy_folder(folder, target, options)
        return _copy_scores(mirrors, target, scan(target).values() if mirrors else ())
    folder, name = open_parent(source, options)
    if is_folder(destination, options) or "." not in destination.rpartition("/")[2]:
        target, new_name = open_folder(destination, options), name
    else:
        target, new_name = open_parent(destination, options)
    if names.number_of(new_name) is not None:
        _require_one_run([describe(folder, name)], target)
    _copy_checkpoint(folder, name, target, new_name)
    copies = read_entries(target, [CatalogEntry.unread(target, new_name, 0)])
    return _copy_scores([folder, *mirrors], target, copies.values())


def _copy_scores(folders: Iterable[Folder], target: Folder, copies: Iterable[CatalogEntry]) -> None:
    """Put the metrics that were added in `folders` beside the `copies` of their checkpoints."""
    files = {file.write_id: file.name for file in copies if file.write_id}
    for folder in (each for each in folders if files and protocol_of(each.url) != "http"):
        try:
            listed = names.scores(folder.sizes())
        except StorageError as error:  # reading a file takes fewer rights than listing its folder
            warn_of_unlisted_scores(error)
            continue
        for name, key in listed.items():
            if key.write_id in files:
                put_small_file(target, key.name(files[key.write_id]), read_scores(folder, name))


def _require_one_run(files: Iterable[CatalogEntry], target: Folder) -> None:
    """Refuse to mix two runs, since a resume takes the highest N of either."""
    ours = {file.run_id for file in files}
    there = scan(target)
    for _, name in names.numbered(there):
        if there[name].run_id and there[name].run_id not in ours and any(ours):
            raise ConflictError(f"{target.locate(name)} is another run's. Use another folder.")


def _copy_folder(folder: Folder, target: Folder, options: Options) -> None:
    items = folder.items()
    for name in sorted(name for name, item in items.items() if item.is_folder):
        if name.startswith(f"{DAMAGED}-"):
            warn(
                "damaged-not-copied",
                f"Leaving out {folder.locate(name)}, which holds damaged files.",
            )
        else:
            inner = open_folder(folder.locate(name), options)
            _copy_folder(inner, open_folder(target.locate(name), options), options)
    files = [name for name, item in items.items() if name and not item.is_folder]
    numbers, shards = {name: number for number, name in names.numbered(files)}, names.shards(files)
    scores = names.scores(files)
    wanted = (n for n in files if n not in shards and n not in scores and not n.endswith(".tmp"))
    for name in sorted(wanted, key=lambda n: (n.endswith(_SEALS), numbers.get(n, -1), n)):
        _copy_checkpoint(folder, name, target, name)
    if scores:
        owners = {file for file, _ in names.companions(scores).values()} & {*files}
        unread = (CatalogEntry.unread(target, n, 0) for n in {*names.checkpoints(files), *owners})
        _copy_scores([folder], target, read_entries(target, unread).values())


def _copy_checkpoint(folder: Folder, name: str, target: Folder, new_name: str) -> None:
    crc, shards = _facts(folder, name)
    is_new = not _holds(target, new_name)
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
    if _holds(target, new_name):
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
        if write_id_of(target, new_name) not in (None, write_id_of(folder, name)):
            raise ConflictError(f"A job has just replaced {location}, which was left as it is.")
        target.delete(new_name)
        raise StorageError(f"{location} did not read back as it was written, and was deleted.")
    return file.size


def _holds(folder: Folder, name: str) -> bool:
    with suppress(NotFoundError), folder.open(name):
        return True
    return False


def _read(folder: Folder, name: str) -> tuple[int, int]:
    with folder.open(name) as file, progress("Verifying", file.size) as advance:
        return read_through(file, folder, lambda view, _: advance(len(view))), file.size
