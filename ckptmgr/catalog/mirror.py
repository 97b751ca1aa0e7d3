"""Keeps a second location in step with a run's folder, in the background."""

import threading
from collections.abc import Collection, Mapping
from datetime import timedelta
from time import monotonic

from ckptmgr.catalog import names
from ckptmgr.catalog.backlog import Backlog
from ckptmgr.catalog.history import DAMAGED, History, retained_files
from ckptmgr.catalog.listing import CatalogEntry, Listing, describe
from ckptmgr.catalog.tombstones import tombstones_in
from ckptmgr.config import policy
from ckptmgr.errors import CheckpointError, ConflictError, DamagedError, NotFoundError, StorageError
from ckptmgr.logs import log
from ckptmgr.storage import Folder, Item
from ckptmgr.threads import fail_at_exit, script_has_ended, start_abandonable

_FIRST_RETRY_S, _LONGEST_RETRY_S = 5.0, 120.0
_STALL_S = 30.0
_CLOCK_GRAIN = timedelta(seconds=1)  # S3 rounds its times down to this


class _Paused(CheckpointError):
    pass


class Mirror:
    """Copies what retention keeps, and goes on trying through an outage.

    It compares the two locations instead of keeping a queue. So it skips checkpoints that retention
    has dropped during a slow upload, and catches up after a restart. Score files are copied both
    ways.
    """

    def __init__(self, source: History, folder: Folder, keep: policy.Retention) -> None:
        self._source, self._keep = source, keep
        self.history = History(folder, source.scores)
        self._changed = threading.Condition()
        self._worker: threading.Event | None = None  # set to let the script exit without it
        self._hurry = self._pausing = self._offered = False
        self._progress_at = self._sending_since = self._longest_s = 0.0
        self._problem: Exception | None = None
        self.begin(None, {})

    @property
    def cost_s(self) -> float:
        """About how long a checkpoint that is saved now takes to get there."""
        if self._sending is None:
            return self._longest_s
        so_far_s = monotonic() - self._sending_since
        return 2 * max(self._longest_s, so_far_s)  # it may have to wait for this one

    def begin(self, resumed: CatalogEntry | None, damaged: Mapping[str, CatalogEntry]) -> None:
        """Start afresh from the resumed checkpoint. `damaged` are the mirror's bad files."""
        self.history.adopt({}, None)
        self._is_listed, self._damaged = False, damaged
        if resumed and resumed.metadata:  # a named one stands for its N
            resumed = resumed._replace(name=names.file_name(resumed.metadata.number or 0))
        self._inherited = [*self._source.files.values(), *filter(None, [resumed])]
        self._backlog = Backlog(self._source, self.history, self._keep)
        self._spared: dict[str, float] = {}  # with the time when retention first chose to delete it
        self._sending: CatalogEntry | None = None
        self._scores_wanted_at = self._scores_seen_at = 0.0

    def offer(self) -> None:
        """Note what the source holds now, and start on whatever the mirror lacks."""
        with self._changed:
            self._backlog.refresh()
            self._offered, self._pausing = True, False
            if self._worker is None and self._has_work():
                self._backlog.restart_turns()
                self._worker = start_abandonable(self._work, "ckptmgr-mirror")
                if self._worker is None:
                    self._problem = RuntimeError("no thread could be started")
                    fail_at_exit(self, True)

    def prune_source(self) -> None:
        """Apply retention to the source, but spare the files that the mirror still needs.

        Those are the file being sent, the one to be sent next, and any that an evaluator may have
        scored in the mirror.
        """
        if policy.keeps_everything(self._keep):
            return
        with self._changed:
            self.offer()
            urgent = {self._sending and self._sending.name, self._backlog.urgent()}
            before, self._spared = self._spared, {}

            def spare(file: CatalogEntry) -> bool:
                since = before.get(file.name) or monotonic()
                if is_unsure := self._may_be_scored_there(file) and since > self._scores_seen_at:
                    self._scores_wanted_at = max(self._scores_wanted_at, since)
                if is_unsure or file.name in urgent:
                    self._spared[file.name] = since
                return file.name in self._spared

            self._source.prune(self._keep, spare)
            self.offer()  # of what is left

    def wait(self, limit_s: float | None = None) -> None:
        """Try once more without delay, and raise if something that is kept is still not there.

        With `limit_s`, give up after that long, or sooner if the upload stalls. Only the newest
        checkpoint and the named ones then count.
        """
        with self._changed:
            started = self._progress_at = monotonic()
            if limit_s != 0 and self._backlog.wanted:
                self._hurry = True
                if limit_s is None:
                    self._scores_wanted_at = started
                self.offer()
            while self._worker is not None:
                now = monotonic()
                if limit_s is not None and (
                    now - started >= limit_s or now - self._progress_at >= _STALL_S
                ):
                    self._pausing, self._problem = True, TimeoutError("the upload took too long")
                    self._worker.set()
                    break
                self._changed.wait(0.1)
            self._hurry = False
            fail_at_exit(self, False)
            lacking = self._backlog.urgent()
            if not lacking and limit_s is None:
                lacking = next((file.name for file in self._backlog.due()), None)
            if lacking:
                raise self._behind(lacking) from self._problem
            if self._worker is None and self._spared:
                self._source.prune(self._keep, self._is_still_wanted)

    def release_space(self) -> bool:
        """On a full disk, delete the files that are kept only because the mirror lacks them.

        First wait for one of them to be sent, for as long as the uploads make progress. Tell
        whether that wait has freed a file.
        """

        def holding() -> set[str | None]:
            files, urgent = self._source.files, self._backlog.urgent()
            held = {files[urgent].write_id} if urgent in self._spared and urgent in files else set()
            if file := self._sending:  # an open file takes space even once it has been replaced
                is_replaced = file.name not in files or files[file.name].write_id != file.write_id
                held |= {file.write_id} if is_replaced or file.name in self._spared else set()
            return held

        with self._changed:
            started, problem = monotonic(), self._problem
            if held := holding():
                log.warning("The disk is full, so this save waits for an upload to the mirror.")
            while held and held <= holding() and self._worker and self._problem is problem:
                if monotonic() - max(started, self._progress_at) >= _STALL_S:
                    break
                self._changed.wait(0.1)
            has_freed = not held <= holding()
            if has_freed:
                self.prune_source()
            else:
                sending = self._sending and self._sending.name
                self._source.prune(self._keep, lambda file: file.name == sending)
                self.offer()
            return has_freed

    def pause(self) -> None:
        """Stop at the next chunk, until the next `offer`."""
        with self._changed:
            self._pausing = True
            self._changed.wait_for(lambda: self._worker is None)

    def repair(self, damaged: Collection[CatalogEntry]) -> None:
        """Bring back the mirror's copies of the source's damaged files, if retention wants them."""
        for file in damaged:
            try:
                copy = describe(self.history.folder, file.name)
                files, scores = self._source.files, self._source.scores
                scores.read(self.history.folder, self.history.companions.list())
                reasons = retained_files(self._keep, files | {file.name: copy}, scores)
                is_same = file.write_id in (None, copy.write_id)
                if reasons.get(file.name) and file.name not in files and is_same:
                    self._source.copy_from(self.history.folder, copy, lambda: None)
            except CheckpointError as error:
                log.warning("Could not replace %s from the mirror. %s", file.path, error)

    def _may_be_scored_there(self, file: CatalogEntry) -> bool:
        if not policy.awaits_score(self._keep, file.metrics):
            return False
        if self._is_listed:
            return file.name in self.history.files
        return file.write_id not in self._source.written

    def _is_still_wanted(self, file: CatalogEntry) -> bool:
        """Tell whether a file must wait for the next save's prune, though the mirror is idle."""
        if (since := self._spared.get(file.name)) is None:
            return True
        return self._may_be_scored_there(file) and since > self._scores_seen_at

    def _has_work(self) -> bool:
        is_asked = self._scores_wanted_at > self._scores_seen_at
        return is_asked or bool(self._backlog.due() or self._backlog.scores_due())

    def _work(self) -> None:
        pause_s = _FIRST_RETRY_S
        while True:
            is_last_try, failed = self._hurry or script_has_ended(), False
            try:
                self._step()
                pause_s = _FIRST_RETRY_S
            except _Paused:
                pass
            except Exception as error:
                self._problem, failed = error, True
                log.warning("The mirror %s is behind. %s", self.history.folder.url, error)
            with self._changed:
                self._sending = None
                if self._pausing or (failed and is_last_try) or not self._has_work():
                    unheard = not (self._pausing or self._hurry) and self._backlog.urgent()
                    fail_at_exit(self, bool(unheard))
                    self._worker = None
                    self._changed.notify_all()
                    return
                if failed:
                    self._rest(pause_s)
                    pause_s = min(2 * pause_s, _LONGEST_RETRY_S)

    def _step(self) -> None:
        self._note_progress()
        self._sending_since = monotonic()
        if not self._is_listed:
            self._take_over()
        with self._changed:
            file = self._sending = self._backlog.take_turn(newest_first=self._hurry)
        if file and not file.is_read:
            self._read_source([file.name])
        elif file:
            self._send(file)
        try:
            self._exchange_scores()
        except StorageError:
            with self._changed:
                if not self._backlog.due():  # or else the checkpoints would wait for the scores
                    raise

    def _send(self, file: CatalogEntry) -> None:
        try:
            self.history.copy_from(self._source.folder, file, self._note_progress)
            self._longest_s = max(self._longest_s, monotonic() - self._sending_since)
        except (DamagedError, NotFoundError):
            self._backlog.unreadable.add(file.write_id)
            raise
        finally:
            with self._changed:
                self._sending = None
        self._backlog.note_sent(file)
        if self._source.written:  # only after a save: resuming deletes nothing
            self.history.prune(self._keep)

    def _exchange_scores(self) -> None:
        """Give each location the score files that the other has for its checkpoints."""
        wanted_at, ranks = self._scores_wanted_at, policy.ranking(self._keep).metric
        for history in (self._source, self.history) if ranks else (self._source,):
            if history.companions.listed_at < wanted_at:
                history.companions.list()
        for name, source, target in self._backlog.scores_due():
            self._note_progress()
            target.read(file for file, _ in names.companions([name]).values())
            if self._backlog.takes_scores(target.files, name):
                source.companions.copy_scores(name, target.companions)
        self._scores_seen_at = wanted_at

    def _read_source(self, files: Collection[str]) -> None:
        self._source.read(files)
        with self._changed:
            self._backlog.refresh()

    def _take_over(self) -> None:
        """Adopt what the mirror holds, unless that is another run, or ahead of what was resumed."""
        self._read_source(names.named(self._backlog.wanted))
        listing, here = Listing(self.history.folder), self._source.folder.items()
        files, tombstones = listing.files, tombstones_in(listing.items)
        if tombstones - tombstones_in(here):
            self._read_source(self._backlog.wanted)
        if any(t.supersedes(file) for t in tombstones for file in self._backlog.wanted.values()):
            raise ConflictError(
                "The run was rolled back or restarted there since this disk's checkpoints were "
                "saved, so it is left as it is. Call resume() to go on from that."
            )
        shared = files.keys() & here.keys()
        unsure = [name for name in shared if _may_differ(name, here[name], listing.items[name])]
        self._read_source(unsure)
        listing.read({*unsure, *(self._damaged.keys() & files.keys())})
        damaged = [n for n, f in self._damaged.items() if files.get(n, f).write_id == f.write_id]
        ours = [file for file in self._inherited if names.number_of(file.name) is not None]
        head = max(ours, key=CatalogEntry.age, default=None)
        for _, name in names.newest_first(files.keys() - damaged):
            listing.read([name])
            self._read_source([name])
            theirs = files[name]
            is_older = head is not None and theirs.age() <= head.age()
            if theirs.write_id is None and is_older:
                continue
            if theirs.write_id is None:
                raise StorageError(theirs.problem or f"{theirs.path} went while it was read.")
            copies = [*ours, *filter(None, [self._source.files.get(name)])]
            is_ours = any(file.write_id == theirs.write_id for file in copies)
            if is_ours or (is_older and head and head.run_id and head.run_id == theirs.run_id):
                break
            raise ConflictError(
                f"It holds {name}, which this run did not resume from, and is left as it is. Call "
                "resume() to go on from the newest in either place, or use another mirror."
            )
        number, run_id = (head.age()[0], head.run_id) if head else (None, None)
        self.history.adopt(files, number, run_id, dict.fromkeys(damaged, DAMAGED))
        self.history.companions.note(_files_in(listing.items))
        self._source.companions.note(_files_in(here))
        self._is_listed = True

    def _note_progress(self) -> None:
        self._progress_at = monotonic()
        if self._pausing:
            raise _Paused("paused")

    def _rest(self, seconds: float) -> None:
        until, self._offered = monotonic() + seconds, False
        while monotonic() < until and not (self._offered or self._pausing or self._hurry):
            if script_has_ended():
                return
            self._changed.wait(0.1)

    def _behind(self, name: str) -> CheckpointError:
        kind = ConflictError if isinstance(self._problem, ConflictError) else StorageError
        return kind(
            f"{name} is saved in {self._source.folder.url}, but is not in the mirror "
            f"{self.history.folder.url}: {self._problem}"
        )


def _files_in(items: Mapping[str, Item]) -> set[str]:
    return {name for name, item in items.items() if not item.is_folder}


def _may_differ(name: str, original: Item, copy: Item) -> bool:
    """Tell from two listings whether a checkpoint may have been replaced since it was copied."""
    is_newer = bool(original.time and copy.time and original.time - copy.time > _CLOCK_GRAIN)
    return is_newer or original.size != copy.size or names.number_of(name) is None
