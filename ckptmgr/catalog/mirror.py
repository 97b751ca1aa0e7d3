"""Keeps a second location in step with a run's folder, in the background."""

import threading
from collections.abc import Collection, Mapping
from time import monotonic

from ckptmgr.catalog.backlog import Backlog
from ckptmgr.catalog.history import History
from ckptmgr.catalog.listing import CatalogEntry, describe
from ckptmgr.catalog.retention import retained_files
from ckptmgr.catalog.score_exchange import exchange_scores, has_scores_to_exchange
from ckptmgr.catalog.takeover import Takeover
from ckptmgr.config import policy
from ckptmgr.errors import CheckpointError, ConflictError, DamagedError, NotFoundError, StorageError
from ckptmgr.logs import warn
from ckptmgr.storage import Folder
from ckptmgr.threads import fail_at_exit, script_has_ended, start_abandonable

_FIRST_RETRY_S = 5.0
_LONGEST_RETRY_S = 120.0
_STALL_S = 30.0
_POLL_S = 0.1


class _Paused(CheckpointError):
    pass


class Mirror:
    """Copies what retention keeps, and goes on trying through an outage.

    It compares the two locations instead of keeping a queue. So it skips checkpoints that retention
    has dropped during a slow upload, and catches up after a restart. Score files are copied both
    ways.
    """

    def __init__(self, source: History, folder: Folder, keep: policy.Retention) -> None:
        self._source = source
        self._keep = keep
        self.history = History(folder, source.scores)
        self._changed = threading.Condition()
        self._worker: threading.Event | None = None  # set to let the script exit without it
        self._is_awaited = False
        self._is_pausing = False
        self._has_new_offer = False
        self._progress_at = 0.0
        self._sending_since = 0.0
        self._longest_s = 0.0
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
        self._takeover: Takeover | None = Takeover(self._source, self.history, resumed, damaged)
        self._backlog = Backlog(self._source, self.history, self._keep)
        self._spared: dict[str, float] = {}  # with the time when retention first chose to delete it
        self._sending: CatalogEntry | None = None
        self._owes_prune = False
        self._scores_wanted_at = 0.0
        self._scores_seen_at = 0.0

    def offer(self) -> None:
        """Note what the source holds now, and start on whatever the mirror lacks."""
        with self._changed:
            self._backlog.refresh()
            self._has_new_offer = True
            self._is_pausing = False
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
            urgent = {self._name_being_sent(), self._backlog.urgent()}
            spared_before = self._spared
            self._spared = {}

            def spare(file: CatalogEntry) -> bool:
                since = spared_before.get(file.name) or monotonic()
                is_unsure = self._may_have_unseen_score(file, since)
                if is_unsure:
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
            started = monotonic()
            self._progress_at = started
            if limit_s != 0 and self._backlog.wanted():
                self._is_awaited = True
                if limit_s is None:
                    self._scores_wanted_at = started
                self.offer()
            self._join_worker(started, limit_s)
            self._is_awaited = False
            fail_at_exit(self, False)
            lacking = self._backlog.urgent()
            if lacking is None and limit_s is None:
                due = self._backlog.first_due()
                lacking = due.name if due else None
            if lacking:
                raise self._behind(lacking) from self._problem
            if self._worker is None and self._spared:
                self._source.prune(self._keep, self._is_still_wanted)

    def release_space(self) -> bool:
        """On a full disk, delete the files that are kept only because the mirror lacks them.

        First wait for one of them to be sent, for as long as the uploads make progress. Tell
        whether that wait has freed a file.
        """
        with self._changed:
            started = monotonic()
            problem = self._problem
            held = self._held_for_mirror()
            if held:
                warn(
                    "disk-full", "The disk is full, so this save waits for an upload to the mirror."
                )
            while held and held <= self._held_for_mirror():
                has_stalled = monotonic() - max(started, self._progress_at) >= _STALL_S
                if has_stalled or self._worker is None or self._problem is not problem:
                    break
                self._changed.wait(_POLL_S)
            if held - self._held_for_mirror():
                self.prune_source()
                return True
            sending = self._name_being_sent()
            self._source.prune(self._keep, lambda file: file.name == sending)
            self.offer()
            return False

    def pause(self) -> None:
        """Stop at the next chunk, until the next `offer`."""
        with self._changed:
            self._is_pausing = True
            self._changed.wait_for(lambda: self._worker is None)

    def repair(self, damaged: Collection[CatalogEntry]) -> None:
        """Bring back the mirror's copies of the source's damaged files, if retention wants them."""
        for file in damaged:
            try:
                self._repair(file)
            except CheckpointError as error:
                warn("repair-failed", f"Could not replace {file.path} from the mirror. {error}")

    def _repair(self, file: CatalogEntry) -> None:
        copy = describe(self.history.folder, file.name)
        files = self._source.files
        self._source.scores.read(self.history.folder, self.history.companions.list())
        reasons = retained_files(self._keep, files | {file.name: copy}, self._source.scores)
        is_same = file.write_id in (None, copy.write_id)
        if reasons.get(file.name) and file.name not in files and is_same:
            self._source.copy_from(self.history.folder, copy, lambda: None)

    def _join_worker(self, started: float, limit_s: float | None) -> None:
        while self._worker is not None:
            now = monotonic()
            has_stalled = now - self._progress_at >= _STALL_S
            if limit_s is not None and (has_stalled or now - started >= limit_s):
                self._is_pausing = True
                self._problem = TimeoutError("the upload took too long")
                self._worker.set()
                return
            self._changed.wait(_POLL_S)

    def _name_being_sent(self) -> str | None:
        return self._sending.name if self._sending else None

    def _held_for_mirror(self) -> set[str | None]:
        """Return the write ids of the files that take space in the source only for the mirror."""
        held = set()
        urgent = self._backlog.urgent()
        file = self._source.known.get_usable(urgent) if urgent in self._spared else None
        if file:
            held.add(file.write_id)
        if self._sending:  # an open file takes space even once it has been replaced
            current = self._source.known.get_usable(self._sending.name)
            is_replaced = current is None or current.write_id != self._sending.write_id
            if is_replaced or self._sending.name in self._spared:
                held.add(self._sending.write_id)
        return held

    def _may_have_unseen_score(self, file: CatalogEntry, unwanted_since: float) -> bool:
        """Tell whether an evaluator may have scored the mirror's copy, unknown to us."""
        if unwanted_since <= self._scores_seen_at:
            return False
        if not policy.awaits_score(self._keep, file.metrics):
            return False
        if self._takeover:  # the mirror has yet to be listed
            return file.write_id not in self._source.written
        return self.history.known.get_usable(file.name) is not None

    def _is_still_wanted(self, file: CatalogEntry) -> bool:
        """Tell whether a file must wait for the next save's prune, though the mirror is idle."""
        since = self._spared.get(file.name)
        return since is None or self._may_have_unseen_score(file, since)

    def _has_work(self) -> bool:
        if self._scores_wanted_at > self._scores_seen_at or self._backlog.first_due():
            return True
        return has_scores_to_exchange(self._source, self.history)

    def _behind(self, name: str) -> CheckpointError:
        kind = ConflictError if isinstance(self._problem, ConflictError) else StorageError
        return kind(
            f"{name} is saved in {self._source.folder.url}, but is not in the mirror "
            f"{self.history.folder.url}: {self._problem}"
        )

    # What follows runs on the mirror's own thread.

    def _work(self) -> None:
        pause_s = _FIRST_RETRY_S
        is_catching_up = False
        while True:
            is_last_try = self._is_awaited or script_has_ended()
            has_failed = False
            try:
                self._step(is_catching_up)
                pause_s = _FIRST_RETRY_S
            except _Paused:
                pass
            except Exception as error:
                self._problem = error
                has_failed = True
                warn("mirror-behind", f"The mirror {self.history.folder.url} is behind. {error}")
            is_catching_up = not has_failed
            with self._changed:
                self._sending = None
                if self._is_pausing or (has_failed and is_last_try) or not self._has_work():
                    self._retire_worker()
                    return
                if has_failed:
                    self._rest(pause_s)
                    pause_s = min(2 * pause_s, _LONGEST_RETRY_S)

    def _retire_worker(self) -> None:
        is_watched = self._is_pausing or self._is_awaited
        fail_at_exit(self, not is_watched and self._backlog.urgent() is not None)
        self._worker = None
        self._changed.notify_all()

    def _step(self, is_catching_up: bool) -> None:
        self._note_progress()
        self._sending_since = monotonic()
        if self._takeover:
            self._takeover.run(self._wanted)
            self._takeover = None
        with self._changed:
            self._backlog.refresh()
            file = self._backlog.take_turn(newest_first=self._is_awaited)
            self._sending = file
            is_newest = file is not None and file.name == self._backlog.newest()
        if file and file.is_read:
            self._send(file, is_catching_up)
        elif file:
            self._source.known.read([file.name])
        with self._changed:
            self._backlog.refresh()
            is_done = self._backlog.first_due() is None
        # What looks at every file waits for the end of a catch-up, or for a new checkpoint.
        is_thorough = is_done or is_newest
        if is_thorough and self._owes_prune:
            self._owes_prune = False
            self.history.prune(self._keep)
        try:
            self._exchange_scores(None if is_thorough else file)
        except StorageError:
            with self._changed:
                if not self._backlog.first_due():  # or the checkpoints would wait for the scores
                    raise

    def _wanted(self) -> dict[str, CatalogEntry]:
        with self._changed:
            self._backlog.refresh()
            return self._backlog.wanted()

    def _send(self, file: CatalogEntry, is_catching_up: bool) -> None:
        try:
            self.history.copy_from(
                self._source.folder, file, self._note_progress, is_catching_up=is_catching_up
            )
        except (DamagedError, NotFoundError) as error:
            with self._changed:
                self._backlog.note_unreadable(file)
                is_older = file.number is not None and file.name != self._backlog.newest()
            if is_older and isinstance(error, NotFoundError):  # as after `ckptmgr prune`
                return
            raise
        finally:
            with self._changed:
                self._sending = None
        self._longest_s = max(self._longest_s, monotonic() - self._sending_since)
        self._owes_prune = bool(self._source.written)  # only after a save: resuming deletes nothing
        with self._changed:
            self._backlog.note_sent(file)

    def _exchange_scores(self, only: CatalogEntry | None) -> None:
        """Exchange the score files of one checkpoint, or all. If asked for, list them first."""
        wanted_at = self._scores_wanted_at
        if wanted_at > self._scores_seen_at:
            only = None
            self._source.companions.list_unless_done_since(wanted_at)
            if policy.ranking(self._keep).metric:
                self.history.companions.list_unless_done_since(wanted_at)
        exchange_scores(self._source, self.history, only and only.name, self._note_progress)
        self._scores_seen_at = wanted_at

    def _note_progress(self) -> None:
        self._progress_at = monotonic()
        if self._is_pausing:
            raise _Paused("paused")

    def _rest(self, seconds: float) -> None:
        until = monotonic() + seconds
        self._has_new_offer = False
        while monotonic() < until:
            if self._has_new_offer or self._is_pausing or self._is_awaited or script_has_ended():
                return
            self._changed.wait(_POLL_S)
