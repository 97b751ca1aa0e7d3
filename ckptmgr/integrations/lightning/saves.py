"""Decides which steps of a `fit` are saved, and with which metrics."""

from ckptmgr.integrations.lightning.hooking import Trainer
from ckptmgr.integrations.lightning.manager import FitManager
from ckptmgr.integrations.lightning.model_checkpoints import ModelCheckpoints
from ckptmgr.logs import Notice, OnlyOnce, warn


class Saves:
    """Offers each step to the manager, once all that belongs to the step has happened."""

    def __init__(self, trainer: Trainer, manager: FitManager, callbacks: ModelCheckpoints) -> None:
        self._trainer = trainer
        self._manager = manager
        self._callbacks = callbacks
        self._every = manager.policy.every
        self._offered = trainer.global_step
        resumed = manager.resumed_from
        self._offered_metrics: dict[str, object] = dict(resumed.metrics) if resumed else {}
        self._metrics_before = dict(self._logged())
        self._has_validated = False
        """Since the last step that was offered."""
        self._warnings = OnlyOnce()
        callbacks.note_step()

    @property
    def should_stop(self) -> bool:
        """Whether a stop signal has been answered by a save."""
        return self._manager.should_stop

    def note_validation(self) -> None:
        """Note that a validation has ended."""
        if not self._trainer.sanity_checking:
            self._has_validated = True

    def after_batch(self, *, is_last: bool) -> None:
        """Offer the step that a batch has completed, if any. The run's last is always saved."""
        if self._trainer.global_step != self._offered or is_last:
            self._offer(is_last=is_last, is_scored=self._has_validated)

    def after_epoch(self, *, is_last: bool) -> None:
        """Offer an epoch's last step."""
        if self._has_validated or not self._trainer.enable_validation:
            self._check_metrics()
        self._offer(is_last=is_last, is_scored=True)

    def finish(self) -> None:
        """Wait for the last save, and tell the script's callbacks where the best one is."""
        trainer = self._trainer
        manager = self._manager
        manager.wait()
        for callback in self._callbacks.callbacks:
            found = None
            if trainer.is_global_zero:
                found = (manager.best_for(callback.monitor), manager.newest())
            self._callbacks.tell(callback, *trainer.strategy.broadcast(found))
        if self.should_stop and trainer.is_global_zero:
            warn(
                "training-unfinished",
                f"Training is unfinished: a stop signal ended it after step {trainer.global_step}, "
                "which is saved. Run it again to go on.",
            )

    def _offer(self, *, is_last: bool, is_scored: bool) -> None:
        step = self._trainer.global_step
        if not step:
            return
        # Lightning keeps a metric until it is logged again, but it says nothing of later weights.
        logged = self._logged()
        metrics = {k: v for k, v in logged.items() if v is not self._metrics_before.get(k)}
        is_due = self._is_due(is_scored and self._has_score(metrics)) or is_last
        if step == self._offered:  # the epoch or the run has ended without a further step
            metrics = self._offered_metrics | metrics
        is_saved = step != self._offered and self._manager.maybe_save(step - 1, metrics=metrics)
        if is_due and not is_saved:
            self._manager.save(step - 1, metrics=metrics)
        self._offered = step
        self._offered_metrics = metrics
        self._metrics_before = dict(logged)
        self._has_validated = False
        self._callbacks.note_step()

    def _has_score(self, metrics: dict[str, object]) -> bool:
        """Rank 0 decides, since a metric may be logged there alone."""
        ranked = self._manager.ranked_metrics
        if not ranked or self._every.best:
            return False
        has_score = any(name in metrics for name in ranked)
        return bool(self._trainer.strategy.broadcast(has_score))

    def _is_due(self, has_score: bool) -> bool:
        is_asked = self._callbacks.take_request()
        return has_score or (is_asked and not self._manager.has_every)

    def _check_metrics(self) -> None:
        logged = self._logged()
        if not self._trainer.is_global_zero:
            return
        for name in self._manager.ranked_metrics:
            if name not in logged:
                text = (
                    f"The score {name!r} is not among the logged metrics {sorted(logged)}. Such a "
                    "checkpoint never ranks as best."
                )
                self._warnings.warn([Notice("no-score", text)])

    def _logged(self) -> dict[str, object]:
        metrics: dict[str, object] = self._trainer._logger_connector._callback_metrics
        return metrics
