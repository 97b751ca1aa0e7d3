"""A Trainer's `ModelCheckpoint` callbacks, which under `manage` ask for saves but write nothing."""

from typing import Any

from ckptmgr.catalog import CheckpointInfo
from ckptmgr.config.policy import Keep
from ckptmgr.integrations.lightning.hooking import Method, Trainer, callbacks_of, hook

_SAVES = ("_save_topk_checkpoint", "_save_last_checkpoint", "_save_checkpoint")
_COUNTERS = (None, "step", "epoch")  # to monitor one of these is to keep the newest
_LEAST_TO_KEEP = 2  # so that there is one to fall back to


class ModelCheckpoints:
    """Stands between those callbacks and the manager."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._is_asked = False

    @property
    def callbacks(self) -> list[Any]:
        """All but those that save weights alone. These cannot resume a run, and are left to it."""
        found = callbacks_of(self._trainer, "ModelCheckpoint")
        return [callback for callback in found if not callback.save_weights_only]

    def folder(self) -> str | None:
        """Return the `dirpath` that the script has given one."""
        return next((each.dirpath for each in self.callbacks if each.dirpath), None)

    def newest_to_keep(self) -> Keep:
        """Return the rule that `save_top_k` stands for, apart from the best."""
        counts = [callback.save_top_k for callback in self.callbacks]
        if not counts or min(counts) < 0:
            return Keep()
        newest = [each.save_top_k for each in self.callbacks if each.monitor in _COUNTERS]
        return Keep(last=max([_LEAST_TO_KEEP, *newest]))

    def best_to_keep(self) -> list[Keep]:
        """Return a rule for each that monitors a metric."""
        return [
            Keep(best=max(each.save_top_k, 1), metric=each.monitor, mode=each.mode)
            for each in self.callbacks
            if each.monitor not in _COUNTERS
        ]

    def take_over(self) -> None:
        """Have each note that it wants a save, in place of saving."""
        for callback in self.callbacks:
            for name in _SAVES:
                hook(callback, name, self._ask)

    def take_request(self) -> bool:
        """Tell whether one has wanted a save since the last call."""
        is_asked = self._is_asked
        self._is_asked = False
        return is_asked

    def note_step(self) -> None:
        """Keep them from asking again for this step, as they would during accumulation."""
        for callback in self.callbacks:
            callback._last_global_step_saved = self._trainer.global_step

    def tell(self, callback: Any, best: CheckpointInfo | None, last: CheckpointInfo | None) -> None:
        """Fill in what scripts read from a callback after training."""
        if last is not None:
            callback.last_model_path = last.path
        if best is not None:
            callback.best_model_path = best.path
        if best is not None and callback.monitor in best.metrics:
            callback.best_model_score = callback.kth_value.new_tensor(
                best.metrics[callback.monitor]
            )

    def _ask(self, own: Method, *args: object) -> None:
        self._is_asked = True
