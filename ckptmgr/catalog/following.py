"""`follow`: yields a run's checkpoints to a job beside the trainer, as they come."""

import errno
import math
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from datetime import timedelta
from functools import partial
from itertools import islice
from typing import Annotated

from pydantic import Field

from ckptmgr.catalog import aside, names
from ckptmgr.catalog.listing import (
    CatalogEntry,
    CheckpointInfo,
    describe,
    file_sizes,
    newest_number,
    settled_items,
)
from ckptmgr.catalog.scores import Scores
from ckptmgr.config.base import ConfigModel, Count, NotBool
from ckptmgr.errors import CheckpointError, NotFoundError, StorageError
from ckptmgr.logs import warn
from ckptmgr.storage import Folder, Item, Location, open_folder
from ckptmgr.threads import run_parallel

_SHORTEST_POLL_S = 0.1
_LONGEST_POLL_S = 10.0
_FIRST_LISTING_S = 10.0
_LASTING = (errno.EACCES, errno.EPERM, errno.ENOENT, errno.ENOTDIR, errno.EISDIR)

# A backlog is listed again once the checkpoints yielded since have paid for it: by their number, or
# by the time that the caller has spent on them.
_ITEMS_PER_YIELD = 8
_LISTING_SHARE = 0.1
_SHORTEST_USE_S = 1.0


class Follow(ConfigModel):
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
            `timeout`. On S3, one listing may itself wait a minute for the store.
    """
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    options = Follow(unscored=unscored, newest=newest, until=until, timeout=seconds)
    return _Follower(open_folder(directory, storage_options), options).checkpoints()


class _Follower:
    """Reads a file only when the listing shows that it is new or has changed."""

    def __init__(self, folder: Folder, options: Follow) -> None:
        self._folder = folder
        self._options = options
        self._until = math.inf if options.until is None else options.until
        self._scores = Scores()
        self._files: dict[str, CatalogEntry] = {}
        self._done: set[tuple[str, str | None]] = set()
        self._idle_since = 0.0
        self._has_ended = False
        # From the last listing:
        self._items: dict[str, Item] | None = None
        self._score_files: dict[str | None, list[str]] = {}
        self._queue: deque[tuple[int, str]] = deque()
        self._yields = 0
        self._expires_at = 0.0

    def checkpoints(self) -> Iterator[CheckpointInfo]:
        timeout_s = math.inf if self._options.timeout is None else self._options.timeout
        outage: StorageError | None = None
        self._idle_since = time.monotonic()
        while not self._has_ended:
            try:
                found = self._poll()
                outage = None
            except StorageError as error:
                self._bear(error, is_first=outage is None)
                found = None
                outage = error
            if found:
                yield found
                self._idle_since = time.monotonic()
            elif not self._has_ended:
                idle_s = time.monotonic() - self._idle_since
                if idle_s >= timeout_s:
                    break
                pause_s = min(max(idle_s / 10, _SHORTEST_POLL_S), _LONGEST_POLL_S)
                time.sleep(min(pause_s, timeout_s - idle_s))
        if outage:
            raise outage

    def _bear(self, error: StorageError, is_first: bool) -> None:
        """Warn of an outage, or raise. A wrong bucket or key cannot always be told from one."""
        is_late = time.monotonic() - self._idle_since >= _FIRST_LISTING_S
        if self._items is None and (is_late or error.errno in _LASTING):
            raise error
        self._queue.clear()
        if is_first:
            warn("follow-outage", f"Cannot follow the run for now, and will try again. {error}")

    def _poll(self) -> CheckpointInfo | None:
        """Return the next checkpoint to yield, or None if a new listing shows none."""
        while True:
            if self._needs_listing():
                self._list()
            try:
                found = self._next_in_queue()
            except NotFoundError:  # pruned or replaced, so there is something newer
                self._queue.clear()
                continue
            if found:
                self._yields += 1
                return found
            if self._has_ended:
                return None
            if self._yields == 0:
                self._has_ended = newest_number(self._items or {}) > self._until
                return None

    def _needs_listing(self) -> bool:
        if not self._queue or time.monotonic() >= self._expires_at:
            return True
        return self._yields * _ITEMS_PER_YIELD >= len(self._items or ())

    def _list(self) -> None:
        started = time.monotonic()
        before = self._items or {}
        items = self._folder.items()
        if newest_number(items) < newest_number(before):  # a rollback, or a race with a prune
            items = settled_items(self._folder)
        # Not every store gives times, and a file that took an old N may have the old size.
        if any(aside.label_of(name) for name in items.keys() - before.keys()):
            self._files = {}
        self._files = {n: file for n, file in self._files.items() if items.get(n) == before[n]}
        self._items = items
        self._score_files = defaultdict(list)
        for name, key in names.scores(items).items():
            self._score_files[key.write_id].append(name)
        numbered = names.numbered(file_sizes(items))
        self._queue = deque((number, name) for number, name in numbered if number <= self._until)
        if self._options.newest:
            self._queue.reverse()
        self._yields = 0
        now = time.monotonic()
        self._expires_at = now + max((now - started) / _LISTING_SHARE, _SHORTEST_USE_S)

    def _next_in_queue(self) -> CheckpointInfo | None:
        """Go on through the listing. Raise `NotFoundError` if it proves to be out of date."""
        while self._queue:
            file = self._read_first()
            number, _ = self._queue.popleft()
            if file.problem:
                continue
            found = self._take(file, number)
            self._has_ended = number == self._until
            if self._options.newest:
                self._queue.clear()
            if found:
                return found
        return None

    def _read_first(self) -> CatalogEntry:
        """Return the first file in the queue. If it is unread, read the next few along with it."""
        _, first = self._queue[0]
        if first not in self._files:
            ahead = 1 if self._options.newest else self._folder.workers
            batch = [name for _, name in islice(self._queue, ahead) if name not in self._files]
            run_parallel((partial(self._read, name) for name in batch), self._folder.workers)
            self._read_scores([self._files[name] for name in batch if name in self._files])
        if first not in self._files:
            self._files[first] = CatalogEntry.unread(self._folder, first, 0, "It is gone.")
            raise NotFoundError(f"{first} is gone.")
        return self._files[first]

    def _read(self, name: str) -> None:
        try:
            self._files[name] = describe(self._folder, name)
        except NotFoundError:
            return
        except CheckpointError as error:
            if isinstance(error, StorageError) and error.errno not in _LASTING:
                raise
            # Another tool may still be writing it. If so, the listing will change.
            warn(
                "unreadable-checkpoint",
                f"Passing over a checkpoint until its file changes. {error}",
            )
            self._files[name] = CatalogEntry.unread(self._folder, name, 0, str(error))

    def _read_scores(self, files: list[CatalogEntry]) -> None:
        beside = [name for file in files for name in self._score_files.get(file.write_id, ())]
        self._scores.read(self._folder, beside)

    def _take(self, file: CatalogEntry, number: int) -> CheckpointInfo | None:
        """Return a checkpoint the first time that it is seen, unless it has its score."""
        if (file.name, file.write_id) in self._done:
            return None
        self._idle_since = time.monotonic()
        self._read_scores([file])
        info = file.scored(self._scores).info(number)
        is_wanted = self._options.unscored not in info.metrics
        if is_wanted and self._yields:  # the caller has had time since the listing
            self._require_unchanged(file)
        self._done.add((file.name, file.write_id))
        return info if is_wanted else None

    def _require_unchanged(self, file: CatalogEntry) -> None:
        del self._files[file.name]
        self._read(file.name)
        now = self._files.get(file.name)
        if now is None or now.write_id != file.write_id:
            raise NotFoundError(f"{file.name} is gone, or has been replaced.")
