"""Stopping for a signal or a deadline, and warning if the loop would notice one too late."""

from time import monotonic, time

from ckptmgr.catalog.folders import RunFolders
from ckptmgr.config.manager import CheckpointConfig
from ckptmgr.distributed import Coordinator
from ckptmgr.errors import CheckpointError
from ckptmgr.logs import log
from ckptmgr.saving.signals import StopSignals

_USUAL_GRACE_S = 30.0  # by default, torchrun's and Kubernetes's
_SAFETY_FACTOR = 1.25
_MOST_MARGIN_S = 30.0


class Stopping:
    """Follows a stop from the signal or deadline until every rank knows that its save is done."""

    def __init__(self, config: CheckpointConfig, coordinator: Coordinator, folders: RunFolders):
        self._config, self._coordinator, self._folders = config, coordinator, folders
        self.signals = StopSignals(config.stop_signals)
        self.is_possible = bool(config.stop_signals) or config.deadline is not None
        self.is_done = False
        self.has_waited = False
        """Whether a stop has already waited for the mirror since the last save."""
        self._is_watching = bool(config.stop_signals)
        self._margin_s = min(max((config.deadline or 0) - time(), 0) / 20, _MOST_MARGIN_S)
        self._save_s: float | None = None
        self._unit_s = 0.0
        self._calls = 0
        self._last_call = monotonic()

    @property
    def is_pending(self) -> bool:
        """Whether this rank has had a signal, or is rank 0 and finds the deadline too close."""
        if self.signals.pending or (deadline := self._config.deadline) is None:
            return self.signals.pending
        unit_s = max(self._unit_s, monotonic() - self._last_call)
        mirror = self._folders.fed_mirror
        # A background save may have to wait for the one before it.
        save_s = (self._save_s or 0) * (1 + self._config.async_save) + (
            mirror.cost_s if mirror else 0
        )
        needed_s = _SAFETY_FACTOR * (unit_s + save_s) + self._margin_s
        return self._coordinator.rank == 0 and time() + needed_s >= deadline

    @property
    def needs_timing(self) -> bool:
        """Whether a deadline calls for an early save, to learn what one costs."""
        return self._config.deadline is not None and self._calls == 1 and self._save_s is None

    def note_call(self, *, ended: bool = False) -> None:
        """Time the work between two calls. Warn, once, if a signal would be noticed too late."""
        if not self.is_possible:
            return
        last, self._last_call = self._last_call, monotonic()
        if ended:
            return
        gap_s, self._calls = self._last_call - last, self._calls + 1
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

    def note_save(self, total_s: float) -> None:
        """Note how long a save took until it was durable."""
        self._save_s = max(self._save_s or 0, total_s)

    def is_asked(self) -> bool:
        """Tell whether any rank has cause to stop."""
        if not self.is_possible:
            return False
        with self._coordinator.phase("check for a stop") as phase:
            is_asked = phase.reduce(self.is_pending or None, bool)
        return is_asked.value

    def complete(self) -> None:
        """Once the stop's save is durable, wait for the mirror, and tell the loop to stop."""
        if self._folders.mirror:
            with self._coordinator.phase("wait for the mirror"):
                try:
                    if mirror := self._folders.fed_mirror:
                        mirror.wait(limit_s=self._config.timeout)
                except CheckpointError as error:  # `close` raises it; the loop must still end
                    log.warning("%s", error)
        self.signals.pending, self.is_done, self.has_waited = False, True, True
