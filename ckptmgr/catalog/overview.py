"""Finds the runs below a folder, and sums each one up in a few requests."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import partial
from typing import NamedTuple

from ckptmgr.catalog import aside, names
from ckptmgr.catalog.foreign_names import natural_order, other_checkpoints
from ckptmgr.catalog.listing import (
    CatalogEntry,
    Listing,
    file_sizes,
    ranking_for,
    read_entries,
    scan,
)
from ckptmgr.config import policy
from ckptmgr.config.policy import Keep, Mode
from ckptmgr.errors import StorageError
from ckptmgr.logs import warn
from ckptmgr.storage import Folder, Item
from ckptmgr.storage.base import UNREACHABLE
from ckptmgr.threads import run_parallel

_DEEPEST = 3


class BestScore(NamedTuple):
    """The best score that a run has reached. Its checkpoint may have been pruned since."""

    metric: str
    score: float


class RunSummary(NamedTuple):
    """One run, at a glance."""

    name: str
    """Its path below the folder that was searched."""
    url: str
    newest: CatalogEntry | None
    """None if it has only named checkpoints."""
    time: datetime | None
    size: int
    """Of all its checkpoints, with their shards and scores."""
    best: BestScore | None


class _Listed(NamedTuple):
    name: str
    folder: Folder
    items: Mapping[str, Item]


def runs_below(
    folder: Folder, items: Mapping[str, Item], metric: str | None, mode: Mode | None
) -> list[RunSummary]:
    """Return the runs on the nearest level below a listed folder that has any.

    Each is ranked by `metric` and `mode`, or else as it ranks itself.
    """
    level = [_Listed("", folder, items)]
    for _ in range(_DEEPEST):
        level = _subfolders(level, folder.workers)
        runs = [each for each in level if names.checkpoints(file_sizes(each.items))]
        if runs:
            return _summaries(runs, metric, mode, folder.workers)
    return []


def _subfolders(parents: Iterable[_Listed], workers: int) -> list[_Listed]:
    found = []

    def visit(parent: _Listed, name: str) -> None:
        folder = parent.folder.subfolder(name)
        path = f"{parent.name}/{name}".removeprefix("/")
        try:
            found.append(_Listed(path, folder, folder.items()))
        except StorageError as error:
            if error.errno == UNREACHABLE:
                raise
            warn("folder-not-listed", f"Leaving out a folder. {error}")

    visits = (partial(visit, each, name) for each in parents for name in _may_be_runs(each.items))
    run_parallel(visits, workers)
    return found


def _may_be_runs(items: Mapping[str, Item]) -> list[str]:
    checkpoints = set(other_checkpoints(items))
    folders = [name for name, item in items.items() if item.is_folder and name not in checkpoints]
    return [name for name in folders if name and not (name.startswith(".") or aside.label_of(name))]


def _summaries(
    runs: Iterable[_Listed], metric: str | None, mode: Mode | None, workers: int
) -> list[RunSummary]:
    found = []

    def visit(run: _Listed) -> None:
        found.append(_summary(run, metric, mode))

    run_parallel((partial(visit, run) for run in runs), workers)
    return sorted(found, key=lambda run: natural_order(run.name))


def _summary(run: _Listed, metric: str | None, mode: Mode | None) -> RunSummary:
    sizes = file_sizes(run.items)
    own = names.checkpoints_and_companions(sizes)
    newest = _newest(run)
    if newest and newest.metadata:
        time: datetime | None = newest.metadata.time
    else:
        time = max(filter(None, (run.items[name].time for name in own)), default=None)
    best = _best(run, newest, metric, mode) if newest else None
    size = sum(sizes[name] for name in own)
    return RunSummary(run.name, run.folder.url, newest, time, size, best)


def _newest(run: _Listed) -> CatalogEntry | None:
    numbered = names.numbered(file_sizes(run.items))
    if not numbered:
        return None
    _, name = numbered[-1]
    found = read_entries(run.folder, [CatalogEntry.unread(run.folder, name, run.items[name].size)])
    if name not in found:  # the job has saved and pruned since the listing
        found = Listing(run.folder).files
    return next((found[each] for _, each in names.newest_first(found)), None)


def _best(
    run: _Listed, newest: CatalogEntry, metric: str | None, mode: Mode | None
) -> BestScore | None:
    """Return the newest file's record score. For added scores or another rule, read every file."""
    metric, mode = ranking_for([newest.metadata], metric, mode)
    if metric is None or mode is None:
        return None
    rule = Keep(metric=metric, mode=mode)
    ranking = newest.metadata.ranking if newest.metadata else None
    is_recorded = ranking is not None and (ranking.metric, ranking.mode) == (metric, mode)
    record = ranking.record if ranking and is_recorded else None
    if not is_recorded or names.scores(run.items):
        for file in scan(run.folder).values():
            score = policy.score(rule, file.metrics)
            if file.number is not None and policy.beats(rule, score, record):
                record = score
    return None if record is None else BestScore(metric, record)
