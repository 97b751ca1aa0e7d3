"""Stopping for a signal or a deadline, and warning if the loop would notice one too late."""

from time import monotonic, time

from ckptmgr.errors import CheckpointError
from ckptmgr.logs import warn
from ckptmgr.run import Run
from ckptmgr.saving.destination import SaveRequest
from ckptmgr.saving.saver import Saver
from ckptmgr.schedule.signals import StopSignals

_USUAL_GRACE_S = 30.0  # by default, torchrun's and Kubernetes's
_SAFETY_FACTOR = 1.25
_MOST_MARGIN_S = 30.0


class Stopping:
    """Follows a stop from the signal or deadline until every rank knows that its save is done."""

    def __init__(self, run: Run, saver: Saver, signals: StopSignals) -> None:
        config = run.config
        self._config = config
        self._coordinator = run.coordinator
        self._folders = run.folders
        self._saver = saver
        self._signals = signals
        self.is_possible = bool(config.stop_signals) or config.deadline is not None
        self.is_done = False
        self.has_waited = False
        """Whether a stop has already waited for the mirror since the last save."""
        self._is_watching = bool(config.stop_signals)
        time_left_s = max((config.deadline or 0) - time(), 0)
        self._margin_s = min(time_left_s / 20, _MOST_MARGIN_S)
        self._unit_s = 0.0
        self._calls = 0
        self._last_call = monotonic()

    def is_pending(self) -> bool:
        """Tell whether this rank has had a signal, or is rank 0 and finds the deadline close."""
        if self._signals.pending:
            return True
        deadline = self._config.deadline
        if deadline is None or self._coordinator.rank != 0:
            return False
        unit_s = max(self._unit_s, monotonic() - self._last_call)
        save_s = self._saver.longest_s or 0
        if self._config.async_save:
            save_s *= 2  # it may have to wait for the one before it
        if self._folders.fed_mirror:
            save_s += self._folders.fed_mirror.cost_s
        return time() + _SAFETY_FACTOR * (unit_s + save_s) + self._margin_s >= deadline

    def needs_timing(self) -> bool:
        """Tell whether a deadline calls for an early save, to learn what one costs."""
        has_deadline = self._config.deadline is not None
        return has_deadline and self._calls == 1 and self._saver.longest_s is None

    def note_call(self) -> None:
        """Time the work since the last call. Warn, once, if a signal would be noticed too late."""
        if not self.is_possible:
            return
        gap_s = monotonic() - self._last_call
        self._last_call += gap_s
        self._calls += 1
        # The first unit counts only until there is a second, since it includes the warm-up.
        self._unit_s = gap_s if self._calls <= 2 else max(self._unit_s, gap_s)
        if self._is_watching and self._calls > 1 and gap_s > _USUAL_GRACE_S:
            self._is_watching = False
            self._coordinator.warn(
                "slow-to-stop",
                f"{gap_s:.0f} s passed without a call of save or maybe_save, and by default a job "
                f"is often killed {_USUAL_GRACE_S:.0f} s after its stop signal. Call maybe_save "
                "every step, pass a deadline, or give the job longer, as torchrun's "
                "--shutdown-timeout does.",
            )

    def note_return(self) -> None:
        """Note the end of a long call, whose time is not the loop's."""
        self._last_call = monotonic()

    def note_save(self) -> None:
        """Note the end of a save."""
        self.has_waited = False
        self.note_return()

    def stop_if_asked(self, saved: SaveRequest) -> None:
        """If any rank has cause to stop, see the last save into the mirror, and end the loop."""
        if not self._is_asked():
            return
        if self._folders.mirror and not saved.mirror:
            self._saver.save(saved._replace(mirror=True), self.is_pending)
        self._saver.wait()
        if self._folders.mirror:
            with self._coordinator.phase("wait for the mirror"):
                self._wait_for_mirror()
        self._signals.pending = False
        self.is_done = True
        self.has_waited = True

    def _is_asked(self) -> bool:
        if not self.is_possible:
            return False
        with self._coordinator.phase("check for a stop") as phase:
            is_asked = phase.reduce(self.is_pending() or None, bool)
        return is_asked.value

    def _wait_for_mirror(self) -> None:
        mirror = self._folders.fed_mirror
        if mirror is None:
            return
        try:
            mirror.wait(limit_s=self._config.timeout)
        except CheckpointError as error:  # `close` raises it; the loop must still end
            warn("stop-before-mirror", str(error))
