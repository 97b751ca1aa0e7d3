"""`ckptmgr verify`. It imports torch only for another writer's file, or to name a tensor."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import NamedTuple

from rich.text import Text

from ckptmgr.archive.copier import check_whole, expected_crc
from ckptmgr.archive.metadata import Metadata
from ckptmgr.archive.reader import ArchiveReader, read_archive
from ckptmgr.catalog import names
from ckptmgr.catalog.foreign_names import other_checkpoints
from ckptmgr.catalog.listing import settled_items
from ckptmgr.catalog.scores import read_scores
from ckptmgr.catalog.shards import MissingShard, read_shard
from ckptmgr.cli import output
from ckptmgr.cli.runs import Best, Options, is_file, source_of
from ckptmgr.errors import CheckpointError, DamagedError, NotFoundError, join_truncated
from ckptmgr.progress import progress
from ckptmgr.storage import Folder, open_folder, open_parent

_PARTS = (".index.json", ".distcp", "optimizer.pt", "optimizer.bin")
_MOST_ROUNDS = 20


@dataclass(frozen=True)
class Verdict:
    """What a check of one checkpoint found."""

    path: str
    problem: str | None = None
    damaged_tensors: list[str] = field(default_factory=list)
    has_checksums: bool = True


class _Identity(NamedTuple):
    metadata: Metadata | None
    """None unless it is one of our files, with every byte where we put it."""
    has_checksums: bool


def verify(location: str, best: Best | None, as_json: bool) -> None:
    """Check a checkpoint, or each one in a run."""
    config = source_of(location, best)
    outcomes = []
    for outcome in _outcomes(config.directory, config.storage_options):
        outcomes.append(outcome)
        if not as_json:
            output.show(_line(outcome))
    if as_json:
        output.show_json([asdict(each) | {"ok": not each.problem} for each in outcomes])
    if any(outcome.problem for outcome in outcomes):
        raise SystemExit(1)


def _outcomes(location: str, options: Options) -> Iterator[Verdict]:
    """Check each checkpoint. If a job prunes one meanwhile, check what it has saved instead."""
    seen: set[str] = set()
    for _ in range(_MOST_ROUNDS):
        paths = [path for path in checkpoints_at(location, options) if path not in seen]
        seen.update(paths)
        pruned = []
        for path in paths:
            outcome = check(path, options)
            if outcome.problem and path != location and _is_gone(path, options):
                pruned.append(path)
            else:
                yield outcome
        if not pruned:
            break
    else:
        raise NotFoundError(
            f"{pruned[-1]} was pruned before it could be checked, as were those before it. Have "
            "the job keep more checkpoints, or verify when it has ended."
        )
    if location not in seen:  # so it is a run
        yield from _damaged_scores(open_folder(location, options))


def _is_gone(location: str, options: Options) -> bool:
    folder, name = open_parent(location, options)
    return name not in folder.items()


def _damaged_scores(folder: Folder) -> Iterator[Verdict]:
    for name in names.scores(folder.sizes()):
        try:
            with suppress(NotFoundError):
                read_scores(folder, name)
        except CheckpointError as error:
            yield Verdict(folder.locate(name), str(error))


def checkpoints_at(location: str, options: Options) -> list[str]:
    """Return each checkpoint in a run, or else the one that `location` is."""
    if is_file(location, options):
        return [location]
    folder = open_folder(location, options)
    items = settled_items(folder)
    found = names.checkpoints(items)
    others = other_checkpoints(items)
    # Trainer's and accelerate's files, or a model's shards, are one checkpoint together.
    is_one = any(name.endswith(_PARTS) for name in items) and not found
    found += [name for name in others if items[name].is_folder or not is_one]
    return [folder.locate(name) for name in found] or [location]


def require_sound(location: str, options: Options, consequence: str) -> None:
    """Raise unless a checkpoint passes its checks."""
    if problem := check(location, options).problem:
        raise DamagedError(f"{problem} {consequence}")


def check(location: str, options: Options) -> Verdict:
    """Read all of one checkpoint."""
    identity = _identify(location, options)
    if identity.metadata is None:
        return _check_tensors(location, options, identity.has_checksums)
    try:
        _check_ours(location, options, identity.metadata)
    except CheckpointError as error:
        outcome = Verdict(location, str(error), has_checksums=identity.has_checksums)
        if isinstance(error, DamagedError) and not isinstance(error, MissingShard):
            tensors = _check_tensors(location, options, identity.has_checksums).damaged_tensors
            return replace(outcome, damaged_tensors=tensors)
        return outcome
    return Verdict(location, has_checksums=identity.has_checksums)


def _identify(location: str, options: Options) -> _Identity:
    def read(archive: ArchiveReader) -> _Identity:
        is_as_written = expected_crc(archive) is not None
        has_checksums = any(entry.crc for entry in archive.entries)
        return _Identity(archive.metadata if is_as_written else None, has_checksums)

    try:
        folder, name = open_parent(location, options)
        return read_archive(folder, name, read)
    except CheckpointError:  # `_check_tensors` then reports the error
        return _Identity(None, has_checksums=True)


def _check_ours(location: str, options: Options, metadata: Metadata) -> None:
    """Check every byte of a file of ours and of its shards, the headers included."""
    folder, name = open_parent(location, options)
    read_archive(folder, name, partial(_check_file, folder))
    for rank in range(len(metadata.shards)):
        read_shard(folder, metadata, location, rank, partial(_check_file, folder))


def _check_file(folder: Folder, archive: ArchiveReader) -> None:
    with progress("Verifying", archive.size) as advance:
        check_whole(archive, folder, lambda view, _: advance(len(view)))


def _check_tensors(location: str, options: Options, has_checksums: bool) -> Verdict:
    from ckptmgr.cli.trees import damaged_tensors
    from ckptmgr.formats import open_checkpoint
    from ckptmgr.formats.numbering import require_finished

    try:
        with open_checkpoint(location, options) as source:
            require_finished(source)
            has_checksums = has_checksums and source.format in ("zip", "dcp")
            problem, tensors = damaged_tensors(source.tree)
    except CheckpointError as error:
        return Verdict(location, str(error), has_checksums=has_checksums)
    return Verdict(location, problem, tensors, has_checksums)


def _line(outcome: Verdict) -> Text:
    if not outcome.problem:
        note = "" if outcome.has_checksums else " (it reads whole, but lacks checksums)"
        return output.text("ok    ", "green") + output.text(outcome.path + note)
    problem = outcome.problem
    if outcome.damaged_tensors:
        problem = f"{outcome.path} is damaged in {join_truncated(outcome.damaged_tensors, 10)}."
    return output.text("FAIL  ", "red") + output.text(problem)
