"""`ckptmgr cp`."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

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
from ckptmgr.errors import CheckpointError, ConflictError, StorageError
from ckptmgr.logs import warn
from ckptmgr.progress import progress
from ckptmgr.storage import Folder, open_folder, open_parent, protocol_of

# These files mark a checkpoint of several files as complete, so they are copied last.
_SEALS = (".pth", ".metadata", ".index.json", "trainer_state.json")


class _Facts(NamedTuple):
    """What one of our files says of itself. Another tool's file has neither."""

    crc: int | None = None
    """The CRC-32 that the whole file must have."""
    shards: tuple[str, ...] = ()


class _CrcAndSize(NamedTuple):
    crc: int
    size: int


def cp(source: str, destination: str, best: Best | None) -> None:
    """Copy a file with its shards and scores, or a folder's files."""
    if source.endswith(".index.json"):
        raise CheckpointError(f"{source} only lists other files. Copy its folder.")
    config = source_of(source, best)
    source = config.directory
    options = config.storage_options
    mirrors = [open_folder(config.mirror, options)] if config.mirror else []
    for location in checkpoints_at(source, options):
        if not _is_ours(location, options):  # ours are checked as they are copied
            require_sound(location, options, "Nothing was copied.")
    if is_file(source, options):
        _copy_one(source, destination, mirrors, options)
    else:
        _copy_run(open_folder(source, options), open_folder(destination, options), mirrors)


def _is_ours(location: str, options: Options) -> bool:
    if not is_file(location, options):
        return False
    folder, name = open_parent(location, options)
    return _facts(folder, name).crc is not None


def _copy_one(source: str, destination: str, mirrors: list[Folder], options: Options) -> None:
    folder, name = open_parent(source, options)
    has_suffix = "." in destination.rpartition("/")[2]
    if has_suffix and not is_folder(destination, options):
        target, new_name = open_parent(destination, options)
    else:
        target = open_folder(destination, options)
        new_name = name
    if names.number_of(new_name) is not None:
        _require_one_run([describe(folder, name)], target)
    _copy_checkpoint(folder, name, target, new_name)
    _copy_scores([folder, *mirrors], target, [new_name])


def _copy_run(folder: Folder, target: Folder, mirrors: list[Folder]) -> None:
    if f"{target.url}/".startswith(f"{folder.url}/"):
        raise CheckpointError(f"Cannot copy {folder.url} into itself.")
    _require_one_run(scan(folder).values(), target)
    _copy_folder(folder, target)
    if mirrors:
        _copy_scores(mirrors, target, names.checkpoints(target.file_names()))


def _require_one_run(files: Iterable[CatalogEntry], target: Folder) -> None:
    """Refuse to mix two runs, since a resume takes the highest N of either."""
    ours = {file.run_id for file in files if file.run_id}
    for file in scan(target).values():
        if ours and file.number is not None and file.run_id and file.run_id not in ours:
            raise ConflictError(f"{file.path} is another run's. Use another folder.")


def _copy_folder(folder: Folder, target: Folder) -> None:
    items = folder.items()
    for name in sorted(name for name, item in items.items() if item.is_folder):
        if name.startswith(f"{DAMAGED}-"):
            url = folder.locate(name)
            warn("damaged-not-copied", f"Leaving out {url}, which holds damaged files.")
        else:
            _copy_folder(folder.subfolder(name), target.subfolder(name))
    files = {name for name, item in items.items() if name and not item.is_folder}
    companions = names.companions(files)
    wanted = [name for name in files if name not in companions and not name.endswith(".tmp")]
    for name in sorted(wanted, key=_copy_order):
        _copy_checkpoint(folder, name, target, name)
    scored = {companions[name].file for name in names.scores(files)}
    if scored:
        _copy_scores([folder], target, {*names.checkpoints(files), *(scored & files)})


def _copy_order(name: str) -> tuple[bool, int, str]:
    number = names.number_of(name)
    return name.endswith(_SEALS), -1 if number is None else number, name


def _copy_scores(folders: Iterable[Folder], target: Folder, copies: Collection[str]) -> None:
    """Put the metrics that were added in `folders` beside the `copies` of their checkpoints."""
    entries = read_entries(target, [CatalogEntry.unread(target, name, 0) for name in copies])
    files = {file.write_id: file.name for file in entries.values() if file.write_id}
    for folder in folders:
        if not files or protocol_of(folder.url) == "http":  # which has no listings
            continue
        try:
            listed = names.scores(folder.sizes())
        except StorageError as error:  # reading a file takes fewer rights than listing its folder
            warn_of_unlisted_scores(error)
            continue
        for name, key in listed.items():
            if key.write_id in files:
                put_small_file(target, key.name(files[key.write_id]), read_scores(folder, name))


def _copy_checkpoint(folder: Folder, name: str, target: Folder, new_name: str) -> None:
    facts = _facts(folder, name)
    if target.size_of(new_name) is None:
        verb = "Copied"
        size = _copy_shards(folder, name, facts.shards, target)
        size += _copy_file(folder, name, target, new_name, facts.crc)
    else:  # it is compared first, so that a refusal leaves no shards behind
        verb = "Already there:"
        size = _copy_file(folder, name, target, new_name, facts.crc)
        size += _copy_shards(folder, name, facts.shards, target)
    output.show(f"{verb} {target.locate(new_name)} ({output.size(size)})")


def _copy_shards(folder: Folder, file: str, shards: Iterable[str], target: Folder) -> int:
    size = 0
    for shard in shards:
        crc = _facts(folder, shard).crc
        if crc is None:
            raise damaged(folder.locate(file), f"its shard {shard} is missing or cannot be read")
        size += _copy_file(folder, shard, target, shard, crc)
    return size


def _facts(folder: Folder, name: str) -> _Facts:
    def read(archive: ArchiveReader) -> _Facts:
        shards = tuple(archive.metadata.shards) if archive.metadata else ()
        return _Facts(expected_crc(archive), shards)

    try:
        return read_archive(folder, name, read)
    except CheckpointError:
        return _Facts()


def _copy_file(folder: Folder, name: str, target: Folder, new_name: str, crc: int | None) -> int:
    """Copy a file unless it is there already, and return its size."""
    location = target.locate(new_name)
    if target.size_of(new_name) is not None:
        there = _read(target, new_name)
        expected = _read(folder, name).crc if crc is None else crc
        if there.crc != expected:
            raise ConflictError(f"{location} exists and differs, so it was left as it is.")
        return there.size
    sent = _send(folder, name, target, new_name, crc)
    if _read(target, new_name) == sent:
        return sent.size
    if write_id_of(target, new_name) not in (None, write_id_of(folder, name)):
        raise ConflictError(f"A job has just replaced {location}, which was left as it is.")
    target.delete(new_name)
    raise StorageError(f"{location} did not read back as it was written, and was deleted.")


def _send(folder: Folder, name: str, target: Folder, new_name: str, crc: int | None) -> _CrcAndSize:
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
    return _CrcAndSize(sent, file.size)


def _read(folder: Folder, name: str) -> _CrcAndSize:
    with folder.open(name) as file, progress("Verifying", file.size) as advance:
        crc = read_through(file, folder, lambda view, _: advance(len(view)))
    return _CrcAndSize(crc, file.size)
