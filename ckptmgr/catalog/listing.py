"""What a folder holds, read from the files themselves: there is no index to go stale."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import NamedTuple

from ckptmgr.archive.metadata import Metadata, Ranking
from ckptmgr.archive.reader import ArchiveReader, read_archive
from ckptmgr.catalog import names
from ckptmgr.catalog.scores import Scores
from ckptmgr.config.policy import Keep, Metrics, Mode, ranked
from ckptmgr.errors import (
    CheckpointError,
    DamagedError,
    NotFoundError,
    StorageError,
    join_truncated,
)
from ckptmgr.logs import warn
from ckptmgr.storage import Folder, Item, Location, open_folder, protocol_of
from ckptmgr.storage.base import UNREACHABLE
from ckptmgr.threads import run_parallel

_MOST_LISTINGS = 100


@dataclass(frozen=True, kw_only=True)
class CheckpointInfo:
    """What is known of a checkpoint without loading it.

    Attributes:
        number: N, the index of the last finished epoch or step.
        path: Its path or URL.
        size: Its size in bytes, with any shards.
        metrics: What was given to `save` and to `add_metrics`.
        time: When it was saved, in UTC. None for a file from `torch.save`.
        write_id: The same for copies of one checkpoint, and for no other file.
        problem: Why its metadata cannot be read, or None. Listing does not check tensor data.
    """

    number: int
    path: str
    size: int
    metrics: dict[str, float] = field(default_factory=dict, hash=False)
    time: datetime | None = None
    write_id: str | None = None
    problem: str | None = None


class CatalogEntry(NamedTuple):
    """A file as the catalog saw it.

    `write_id` is None if the file has not been read yet, or could not be. In the second case it has
    a `problem`.
    """

    name: str
    path: str
    size: int
    write_id: str | None
    metadata: Metadata | None
    problem: str | None = None
    added: Metrics | None = None
    """What `add_metrics` has given it, if that has been looked up."""

    @classmethod
    def unread(
        cls, folder: Folder, name: str, size: int, problem: str | None = None
    ) -> "CatalogEntry":
        """Return the entry of a file that is known from a listing alone."""
        return cls(name, folder.locate(name), size, None, None, problem)

    @property
    def number(self) -> int | None:
        """The N in its name, or None for a named checkpoint."""
        return names.number_of(self.name)

    @property
    def is_read(self) -> bool:
        """Whether its metadata has been read, or tried."""
        return self.write_id is not None or self.problem is not None

    @property
    def metrics(self) -> dict[str, float]:
        """Its metrics, if it has any."""
        saved = self.metadata.metrics if self.metadata else {}
        return {**saved, **self.added} if self.added else saved

    @property
    def run_id(self) -> str | None:
        """What all checkpoints of one run have in common."""
        return self.metadata.run_id if self.metadata else None

    @property
    def shards(self) -> dict[str, int]:
        """The size of each of its shards, by name."""
        return self.metadata.shards if self.metadata else {}

    def scored(self, scores: Scores) -> "CatalogEntry":
        """Return it with the metrics that were added to it."""
        added = scores.of(self.write_id)
        return self._replace(added=added) if added else self

    def age(self) -> tuple[int, float]:
        """Return its N, or -1 for a named file, and its time. The later checkpoint is greater."""
        number = -1 if self.number is None else self.number
        timestamp = self.metadata.time.timestamp() if self.metadata else 0
        return number, timestamp

    def info(self, number: int) -> CheckpointInfo:
        """Return the public view of this file as checkpoint `number`."""
        return CheckpointInfo(
            number=number,
            path=self.path,
            size=self.size + sum(self.shards.values()),
            metrics=dict(self.metrics),
            time=self.metadata.time if self.metadata else None,
            write_id=self.write_id,
            problem=self.problem,
        )


def identify(name: str, archive: ArchiveReader) -> CatalogEntry:
    """Return the entry for an open file."""
    return CatalogEntry(name, archive.location, archive.size, archive.write_id, archive.metadata)


def describe(folder: Folder, name: str) -> CatalogEntry:
    """Read one file's metadata."""
    try:
        return read_archive(folder, name, partial(identify, name))
    except StorageError as error:
        if error.errno != UNREACHABLE:
            require_present(folder, name)
        raise


def write_id_of(folder: Folder, name: str) -> str | None:
    """Return the write id of the file that has a name now, or None if it is gone or damaged."""
    try:
        return describe(folder, name).write_id
    except (NotFoundError, DamagedError):
        return None


def require_present(folder: Folder, name: str) -> None:
    """Raise `NotFoundError` if a file is gone. Deleted during a read, it can fail in any way."""
    with suppress(StorageError), folder.open(name):
        pass


def read_entries(folder: Folder, files: Iterable[CatalogEntry]) -> dict[str, CatalogEntry]:
    """Read some files' metadata, leaving out any that is gone. A bad file gets a `problem`."""
    found: dict[str, CatalogEntry] = {}

    def visit(file: CatalogEntry) -> None:
        try:
            with suppress(NotFoundError):
                found[file.name] = describe(folder, file.name)
        except CheckpointError as error:
            found[file.name] = file._replace(problem=str(error))

    run_parallel((partial(visit, file) for file in files), folder.workers)
    return found


def file_sizes(items: Mapping[str, Item]) -> dict[str, int]:
    """Return the size of each file in a listing, leaving out the subfolders."""
    return {name: item.size for name, item in items.items() if not item.is_folder}


def newest_number(items: Mapping[str, Item]) -> int:
    """Return the highest N in a listing, or -1."""
    numbers = (names.number_of(name) for name, item in items.items() if not item.is_folder)
    return max((number for number in numbers if number is not None), default=-1)


def settled_items(folder: Folder) -> dict[str, Item]:
    """List a folder in which another process may be saving and pruning.

    A listing is not atomic: it can miss both the file that a save adds and the one that the save
    then deletes. So this lists again until the highest N has not fallen since the listing before. A
    folder counts as empty only after three empty listings.
    """
    newest = [newest_number(folder.items())]
    while True:
        items = folder.items()
        newest.append(newest_number(items))
        if newest[-1] >= max(newest[-2], 0) or newest[-3:] == [-1] * 3:
            return items


class Listing:
    """A folder's checkpoints, numbered and named. Only the newest is read unless more is asked."""

    def __init__(self, folder: Folder, *, read_all: bool = False) -> None:
        self.folder = folder
        self.files: dict[str, CatalogEntry] = {}
        gone_before: set[str] = set()
        for _ in range(_MOST_LISTINGS):
            self.items = settled_items(folder)
            sizes = file_sizes(self.items)
            self.files = {
                name: self.files.get(name) or CatalogEntry.unread(folder, name, sizes[name])
                for name in names.checkpoints(sizes)
            }
            newest_first = [name for _, name in reversed(names.numbered(sizes))]
            wanted = [*newest_first, *names.named(sizes)] if read_all else newest_first[:1]
            if self.read(wanted):
                return
            # Something was pruned, so something newer or better has come that is not listed.
            gone = {name for name in wanted if not self.files[name].is_read}
            for name in gone & gone_before:
                problem = f"{folder.locate(name)} is listed, but cannot be opened."
                self.files[name] = self.files[name]._replace(problem=problem)
            gone_before |= gone
        raise StorageError(
            f"The checkpoints in {folder.url} are pruned faster than they can be read. Have the "
            "job that saves there keep more of them."
        )

    def read(self, files: Iterable[str]) -> bool:
        """Read any of `files` that is unread, and tell whether all are still there."""
        unread = [self.files[name] for name in files if not self.files[name].is_read]
        found = read_entries(self.folder, unread)
        self.files.update(found)
        return len(found) == len(unread)


def scan(folder: Folder, scores: Scores | None = None) -> dict[str, CatalogEntry]:
    """Describe every checkpoint, numbered or named. One bad file does not hide the others.

    The folder's added metrics are read into `scores`, which may already have another location's.
    """
    listing = Listing(folder, read_all=True)
    scores = scores or Scores()
    scores.read(folder, listing.items)
    return {name: file.scored(scores) for name, file in listing.files.items()}


def scores_beside(
    checkpoints: Iterable[tuple[str, str]], options: Mapping[str, object] | None
) -> Scores:
    """Return what was added to some checkpoints, each given by its location and write id."""
    scores = Scores()
    ids: dict[str, set[str]] = defaultdict(set)
    for location, write_id in checkpoints:
        if protocol_of(location) != "http":  # which has no listings
            ids[location.rpartition("/")[0]].add(write_id)
    for parent, wanted in ids.items():
        folder = open_folder(f"{parent}/", options)
        try:
            found = names.scores(folder.file_names())
        except StorageError as error:  # reading a file takes fewer rights than listing its folder
            warn_of_unlisted_scores(error)
            continue
        scores.read(folder, (name for name, key in found.items() if key.write_id in wanted))
    return scores


def warn_of_unlisted_scores(error: StorageError) -> None:
    """Say that a checkpoint's folder could not be listed for its score files."""
    warn("scores-not-listed", f"Leaving out any scores that were added later. {error}")


def ranking_for(
    records: Iterable[Metadata | None], metric: str | None, mode: Mode | None
) -> tuple[str | None, Mode | None]:
    """Fill in an unset metric or mode from the newest file that records one. Guess nothing."""
    for ranking in recorded_rankings(records):
        metric = metric or ranking.metric
        recorded = ranking.mode_of(metric)
        if recorded:
            return metric, mode or recorded
    return metric, mode


def recorded_rankings(records: Iterable[Metadata | None]) -> list[Ranking]:
    """Return how the run ranked its checkpoints at each save, newest first."""
    newest_first = sorted(filter(None, records), key=lambda record: record.time, reverse=True)
    return [record.ranking for record in newest_first if record.ranking]


def best_of(
    files: Collection[CatalogEntry],
    metric: str | None,
    mode: Mode | None,
    url: str,
    mode_option: str = "mode",
) -> CheckpointInfo:
    """Return the best numbered checkpoint. What is unset is taken from how the run ranks.

    `mode_option` is what an error calls the argument `mode`.
    """
    metric, mode = ranking_for((file.metadata for file in files), metric, mode)
    numbered = {file.number: file for file in files if file.number is not None}
    rule = Keep(metric=metric, mode=mode or "min")
    order = ranked(rule, {number: file.metrics for number, file in numbered.items()})
    if not order:
        known = sorted({name for file in numbered.values() for name in file.metrics})
        for_metric = f" for {metric!r}" if metric else ""
        raise NotFoundError(
            f"{url} has no best checkpoint, since none has a score{for_metric}. Its metrics: "
            f"{join_truncated(known, 20) or 'none'}."
        )
    if mode is None:
        raise CheckpointError(
            f"The run does not rank by {metric!r}. "
            f"Say whether low or high is best, with {mode_option} min or max."
        )
    return numbered[order[0]].info(order[0])


def list_checkpoints(
    directory: Location, *, storage_options: Mapping[str, object] | None = None
) -> list[CheckpointInfo]:
    """Return a run's numbered checkpoints in rising order, without importing torch.

    A missing folder has none. A listing that fails raises `StorageError`.
    """
    found = scan(open_folder(directory, storage_options))
    return [found[name].info(number) for number, name in names.numbered(found)]
