"""Decides whether `maybe_save` saves, with the same answer on every rank."""

import math
from collections.abc import Mapping
from typing import Literal

from ckptmgr.config import policy
from ckptmgr.config.policy import Every
from ckptmgr.distributed import Alarm
from ckptmgr.errors import CheckpointError
from ckptmgr.run import Run
from ckptmgr.saving.destination import SaveRequest, unranked
from ckptmgr.saving.saver import Saver
from ckptmgr.schedule.stopping import Stopping

_Answer = Literal["stop", "failed", "due"]


class Schedule:
    """Decides on a save with as little communication as each rule allows.

    Every rank can check a step count by itself. Only rank 0 has the metric, so that rule takes a
    phase at each call. Clocks, signals and failures are watched by an `Alarm`, which costs the
    training thread nothing until one of them is due.

    `fallback` applies if the run has no `every`, stop signal or deadline.
    """

    def __init__(self, run: Run, saver: Saver, stopping: Stopping, fallback: Every) -> None:
        config = run.config
        self._config = config
        self._coordinator = run.coordinator
        self._tracker = run.tracker
        self._saver = saver
        self._stopping = stopping
        has_rule = config.every != Every() or stopping.is_possible
        self._every = config.every if has_rule else fallback
        self._alarm: Alarm | None = None
        self._has_started = False
        self._resumed = -1
        self._last_decided: int | None = None
        """The N before some calls that were put off."""
        self.latest: SaveRequest | None = None
        """The last call since the last resume."""

    def start_from(self, number: int | None) -> None:
        """Note a resume or restart."""
        self.latest = None
        self._last_decided = None
        self._resumed = -1 if number is None else number

    def put_off(self, number: int, metrics: Mapping[str, object] | None) -> None:
        """Note that N=`number` is finished, and leave any save that is due to the next call."""
        self._last_decided = self._note(number, metrics)

    def is_due(self, number: int, metrics: Mapping[str, object] | None) -> bool:
        """Note that N=`number` is finished, and tell whether to save it."""
        previous = self._note(number, metrics)
        self._last_decided = None
        reaches_count = policy.reaches_multiple(self._every.count, previous, number)
        if self._has_started:
            is_urgent = self._alarm_rings()  # every rank's alarm must count every call
            if reaches_count or not (is_urgent or self._every.best):
                return reaches_count
        with self._coordinator.call(f"maybe_save({number})"):
            with self._coordinator.phase("decide") as phase:
                answers = phase.reduce(self._answer(metrics), lambda each: {*each.values()})
            self._start()
            if "failed" in answers.value and "stop" not in answers.value:
                self._saver.wait()
        return reaches_count or bool(answers.value & {"due", "stop"})

    def stop(self) -> None:
        """Stop watching for the other ranks."""
        if self._alarm is not None:
            self._alarm.stop()

    def _note(self, number: int, metrics: Mapping[str, object] | None) -> int:
        """Remember a call, and return the last N that was decided on."""
        previous = self._previous(number)
        # Copied but not converted: reading a GPU tensor would stall every step.
        self.latest = SaveRequest(number, dict(metrics) if isinstance(metrics, dict) else metrics)
        return previous if self._last_decided is None else self._last_decided

    def _previous(self, number: int) -> int:
        """Return the N that this one follows."""
        if self.latest is None:
            saved = self._tracker.position.number
            return self._resumed if saved is None else saved
        previous = self.latest.number
        if number <= previous:
            raise CheckpointError(
                f"maybe_save({number}) follows maybe_save({previous}), but N must rise from call "
                "to call. Pass the global step, not the step within the epoch."
            )
        return previous

    def _start(self) -> None:
        if self._has_started:
            return
        self._has_started = True
        channel = self._coordinator.channel
        has_clock = self._every.minutes or self._every.overhead
        if channel and (has_clock or self._config.async_save or self._stopping.is_possible):
            self._alarm = Alarm(channel, self._is_urgent, self._coordinator.timeout_s)

    def _alarm_rings(self) -> bool:
        if self._alarm is not None:
            return self._alarm.rings()
        return self._coordinator.size == 1 and self._is_urgent()

    def _is_urgent(self) -> bool:
        return self._stopping.is_pending() or self._saver.has_error or self._is_overdue()

    def _is_overdue(self) -> bool:
        if self._coordinator.rank != 0:
            return False
        # While a write is in flight, another save would also cost the wait for it.
        cost_s = math.inf if self._saver.is_busy else self._saver.cost_s
        return policy.overdue(self._every, self._tracker.elapsed_s, cost_s)

    def _answer(self, metrics: Mapping[str, object] | None) -> _Answer | None:
        if self._stopping.is_pending():
            return "stop"
        if self._saver.has_error:
            return "failed"
        if self._stopping.needs_timing() or self._is_overdue() or self._is_record(metrics):
            return "due"
        return None

    def _is_record(self, metrics: Mapping[str, object] | None) -> bool:
        if not self._every.best or self._coordinator.rank != 0 or metrics is None:
            return False
        values = policy.check_metrics(metrics)
        if values:
            self._saver.warnings.warn(unranked(self._config, values))
        keep = self._config.ranking
        return policy.beats(keep, policy.score(keep, values), self._tracker.position.record)
