"""What a job beside the trainer needs: to follow a run, score its checkpoints and find the best."""

import errno
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from ckptmgr.catalog import names
from ckptmgr.catalog.history import DAMAGED, SET_ASIDE
from ckptmgr.catalog.listing import (
    CatalogEntry,
    CheckpointInfo,
    Listing,
    best_of,
    describe,
    newest_number,
    scan,
    settled_items,
)
from ckptmgr.catalog.scores import Scores, write_scores
from ckptmgr.config.base import Count, NotBool, Settings
from ckptmgr.config.policy import Mode, check_metrics
from ckptmgr.errors import CheckpointError, NotFoundError, StorageError
from ckptmgr.logs import log
from ckptmgr.storage import Folder, Item, Location, open_folder, open_parent
from ckptmgr.threads import run_parallel

_SHORTEST_POLL_S, _LONGEST_POLL_S = 0.1, 10.0
_FIRST_LISTING_S = 10.0
_LASTING = (errno.EACCES, errno.EPERM, errno.ENOENT, errno.ENOTDIR, errno.EISDIR)


def add_metrics(
    checkpoint: CheckpointInfo | Location,
    metrics: Mapping[str, Any],
    *,
    storage_options: Mapping[str, object] | None = None,
) -> None:
    """Add scores to a committed checkpoint, from any process, without importing torch.

    They are written beside the file, which does not change. Retention, `best` and every listing
    then count them as if `save` had been given them. A later value replaces an earlier one.

    Args:
        checkpoint: A `CheckpointInfo` or a location. Prefer the first: it identifies one file, so
            the scores cannot go to another that took the same N after a rollback. A location means
            whichever file is there now.
        metrics: Numbers by name. Nested names are joined, as in `val/loss`.
        storage_options: For the remote filesystem.

    Raises:
        NotFoundError: If the checkpoint has been pruned or replaced. Nothing is left behind.
    """
    values = check_metrics(metrics)
    info = checkpoint if isinstance(checkpoint, CheckpointInfo) else None
    location = checkpoint.path if isinstance(checkpoint, CheckpointInfo) else checkpoint
    folder, name = open_parent(location, storage_options)
    write_id = _write_id(folder, name, info.write_id if info else None)
    if not values:
        return
    written = write_scores(folder, name, write_id, values)
    try:
        _write_id(folder, name, write_id)
    except NotFoundError:
        folder.delete(written)
        raise


def _write_id(folder: Folder, name: str, expected: str | None) -> str:
    try:
        found = describe(folder, name).write_id
    except NotFoundError:
        found = None
    if found is None or expected not in (None, found):
        what = "is now another checkpoint" if found else "does not exist, or has been pruned"
        raise NotFoundError(
            f"Cannot add metrics: {folder.locate(name)} {what}. To have checkpoints wait for "
            "their scores, train with Keep(pending=...)."
        )
    return found


def find_checkpoint(
    directory: Location,
    *,
    best: str | None = None,
    mode: Mode | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> CheckpointInfo:
    """Return a run's newest numbered checkpoint, or its best, without importing torch.

    Args:
        directory: The run's folder or its mirror.
        best: The metric to rank by.
        mode: Whether the lowest (`"min"`) or highest (`"max"`) score is the best. By default, as
            the run's `Keep` has it.
        storage_options: For the remote filesystem.

    Raises:
        NotFoundError: If the run has no checkpoint, or none with a score for `best`.
    """
    folder = open_folder(directory, storage_options)
    if not (best is None or (isinstance(best, str) and best)):
        raise CheckpointError(f"best must name a metric, as in best='val_loss', not {best!r}.")
    if best:
        return best_of(scan(folder).values(), best, mode, folder.url)
    if mode is not None:
        raise CheckpointError("mode needs a metric to rank by, as in best='val_loss'.")
    listing = Listing(folder)
    for number, name in reversed(names.numbered(listing.files)):
        if not listing.read([name]):
            return find_checkpoint(directory, storage_options=storage_options)
        if not (file := listing.files[name]).problem:
            (scores := Scores()).read(folder, names.scores_of(file.write_id, listing.items))
            return file.scored(scores).info(number)
        log.warning("Passing over a checkpoint. %s", file.problem)
    raise NotFoundError(f"{folder.url} has no checkpoint-N.pth that can be read.")


class Follow(Settings):
    """The options of `follow`."""

    unscored: str | None = Field(min_length=1)
    newest: bool
    until: Count | None = Field(ge=0)
    timeout: Annotated[float, NotBool] | None = Field(ge=0)


def follow(
    directory: Location,
    *,
    unscored: str | None = None,
    newest: bool = False,
    until: int | None = None,
    timeout: float | timedelta | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> Iterator[CheckpointInfo]:
    """Yield each of a run's numbered checkpoints once, in order, waiting for new ones.

    It imports no torch. The folder need not exist yet. After a rollback, the files that take the
    old numbers are new checkpoints. A checkpoint may be pruned at any time after it is yielded.

    Args:
        directory: The run's folder or its mirror.
        unscored: Skip checkpoints that already have this metric.
        newest: Skip any backlog, and yield only the newest checkpoint each time.
        until: End once the run has reached this N. No later checkpoint is yielded.
        timeout: End after this many seconds without a new checkpoint. By default, wait for ever.
        storage_options: For the remote filesystem.

    Raises:
        StorageError: If no listing works in the first ten seconds, or if an outage outlasts
            `timeout`.
    """
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    options = Follow(unscored=unscored, newest=newest, until=until, timeout=seconds)
    return _Follower(open_folder(directory, storage_options), options).checkpoints()


class _Follower:
    """Reads a file only when the listing shows that it is new or has changed."""

    def __init__(self, folder: Folder, options: Follow) -> None:
        self._folder, self._options, self._scores = folder, options, Scores()
        self._items: dict[str, Item] | None = None
        self._files: dict[str, CatalogEntry] = {}
        self._done: set[tuple[str, str | None]] = set()
        self._idle_since = 0.0
        self._has_ended = self._is_stale = False

    def checkpoints(self) -> Iterator[CheckpointInfo]:
        timeout_s = math.inf if self._options.timeout is None else self._options.timeout
        outage: StorageError | None = None
        self._idle_since = time.monotonic()
        while True:
            self._is_stale = False
            try:
                found, outage = self._poll(), None
            except StorageError as error:
                # A wrong bucket, endpoint or key cannot always be told from an outage.
                is_late = time.monotonic() - self._idle_since >= _FIRST_LISTING_S
                if self._items is None and (is_late or error.errno in _LASTING):
                    raise
                if outage is None:
                    log.warning("Cannot follow the run for now, and will try again. %s", error)
                found, outage = None, error
            if found:
                yield found
                self._idle_since = time.monotonic()
            if self._has_ended:
                return
            if not (found or self._is_stale):
                if (idle_s := time.monotonic() - self._idle_since) >= timeout_s:
                    if outage:
                        raise outage
                    return
                pause_s = min(max(idle_s / 10, _SHORTEST_POLL_S), _LONGEST_POLL_S)
                time.sleep(min(pause_s, timeout_s - idle_s))

    def _poll(self) -> CheckpointInfo | None:
        """List the folder, and return the next checkpoint to yield."""
        options, items = self._options, self._list()
        numbered = names.numbered(name for name, item in items.items() if not item.is_folder)
        until = math.inf if options.until is None else options.until
        wanted = [(number, name) for number, name in numbered if number <= until]
        if options.newest:
            wanted.reverse()
        for index, (number, name) in enumerate(wanted):
            if name not in self._files:
                ahead = 1 if options.newest else self._folder.workers
                self._read([each for _, each in wanted[index : index + ahead]], items)
            if (file := self._files.get(name)) is None:  # pruned, so there is a newer one
                self._files[name] = CatalogEntry.unread(self._folder, name, 0, "It is gone.")
                self._is_stale = True
                return None
            if file.problem:
                continue
            found = self._take(file, number, items)
            self._has_ended = number == until
            if found:
                return found
            if options.newest:
                break
        self._has_ended |= newest_number(items) > until
        return None

    def _list(self) -> dict[str, Item]:
        before, items = self._items or {}, self._folder.items()
        if newest_number(items) < newest_number(before):  # a rollback, or a race with a prune
            items = settled_items(self._folder)
        # Not every store gives times, and a file that took an old N may have the old size.
        moved = (f"{SET_ASIDE}-", f"{DAMAGED}-")
        if any(name.startswith(moved) for name in items.keys() - before.keys()):
            self._files = {}
        self._files = {n: file for n, file in self._files.items() if items.get(n) == before[n]}
        self._items = items
        return items

    def _read(self, files: list[str], items: Mapping[str, Item]) -> None:
        def read(name: str) -> None:
            try:
                with suppress(NotFoundError):
                    self._files[name] = describe(self._folder, name)
            except CheckpointError as error:
                if isinstance(error, StorageError) and error.errno not in _LASTING:
                    raise
                # Another tool may still be writing it. If so, the listing will change.
                log.warning("Passing over a checkpoint until its file changes. %s", error)
                self._files[name] = CatalogEntry.unread(self._folder, name, 0, str(error))

        new = (name for name in files if name not in self._files)
        run_parallel((partial(read, name) for name in new), self._folder.workers)
        ids = {self._files[name].write_id for name in files if name in self._files}
        beside = (name for name, key in names.scores(items).items() if key.write_id in ids)
        self._scores.read(self._folder, beside)

    def _take(
        self, file: CatalogEntry, number: int, items: Mapping[str, Item]
    ) -> CheckpointInfo | None:
        """Return a checkpoint the first time that it is seen, unless it has its score."""
        if (file.name, file.write_id) in self._done:
            return None
        self._idle_since = time.monotonic()
        if self._options.unscored not in file.scored(self._scores).metrics:
            self._scores.read(self._folder, names.scores_of(file.write_id, items))
        self._done.add((file.name, file.write_id))
        info = file.scored(self._scores).info(number)
        return None if self._options.unscored in info.metrics else info
