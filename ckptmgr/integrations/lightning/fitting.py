"""One call of `fit`: how it takes up a saved epoch, and when it saves.

A save falls between two batches, after any validation, or between two epochs. So a resume only has
to set the loops' counts, and to leave out what Lightning does as an epoch begins.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch

from ckptmgr.data.internals import lent
from ckptmgr.data.randomness import Generators
from ckptmgr.integrations.lightning.hooking import Method, Trainer, callbacks_of
from ckptmgr.integrations.lightning.loaders import Loaders
from ckptmgr.integrations.lightning.progress import Progress
from ckptmgr.integrations.lightning.saves import Saves
from ckptmgr.objects.random_streams import Streams, get_streams, set_streams, streams_kept

# What these do as an epoch begins is not saved, and may be done twice.
_SET_UP_BY_EPOCH = ("ProgressBar", "GradientAccumulationScheduler")


class Fit:
    """A method that takes `own` stands for one of a loop's, which that is."""

    def __init__(self, trainer: Trainer, progress: Progress, *, expects_resume: bool) -> None:
        self.progress = progress
        self.loaders = Loaders(trainer)
        self.saves: Saves | None = None
        """None until training proper begins. A learning-rate finder runs the loops before that."""
        self._trainer = trainer
        self._is_resuming = expects_resume
        """Until the first epoch has its data, Lightning must not start a pass over the loaders."""
        self._streams: Streams | None = None
        self._batches: int | None = None
        """How far the resumed epoch had come, if it had begun."""
        self._setting_up = ExitStack()

    def take_up(self, saved: Mapping[str, Any]) -> None:
        """Bring the Trainer to where a checkpoint was saved, whose objects have been loaded."""
        trainer = self._trainer
        fit_loop = trainer.fit_loop
        self._is_resuming = True
        self._streams = get_streams(self._device())
        self.progress.apply(saved)
        epochs = fit_loop.epoch_progress.current
        if epochs.started > epochs.processed:
            self._batches = fit_loop.epoch_loop.batch_progress.current.ready
        stoppers = callbacks_of(trainer, "EarlyStopping")
        has_stopped = any(stopper.stopping_reason_message for stopper in stoppers)
        trainer.should_stop = trainer.strategy.reduce_boolean_decision(has_stopped, all=False)

        # The loaders are built from the restored datamodule, and the streams that they first had.
        fit_loop._combined_loader = None
        Generators().set(self.progress.streams_at_loaders)
        fit_loop.setup_data()
        fit_loop._last_train_dl_reload_epoch = saved["loaders_from_epoch"]

    def run(self, own: Method) -> None:
        fit_loop = self._trainer.fit_loop
        if self.saves is not None and self._is_resuming and fit_loop.skip:  # it had finished
            fit_loop.on_run_start()
            fit_loop.on_run_end()  # where a callback may put averaged weights into the model
        else:
            own()

    def set_up_training_data(self, own: Method) -> None:
        fit_loop = self._trainer.fit_loop
        before = fit_loop._combined_loader
        streams = Generators().get()
        if before is not None and self._streams is not None:  # a reload waits for its epoch
            return
        with self._setting_up:
            own()
        if fit_loop._combined_loader is not before:
            self.progress.streams_at_loaders = streams

    def before_first_pass(self, own: Method) -> None:
        """Lightning has built the loaders for training, and is about to iterate over them."""
        own()
        self._batches = self.loaders.follow_training(self._batches)
        if self._batches is not None:
            counts = self._trainer.fit_loop.epoch_loop.batch_progress.current
            vars(counts).update(dict.fromkeys(vars(counts), self._batches))
        if self._is_resuming:
            self._setting_up.enter_context(self.loaders.unopened())

    def set_up_validation_data(self, own: Method) -> None:
        own()
        self.loaders.follow_validation()

    def begin_epoch(self, own: Method) -> None:
        trainer = self._trainer
        if self._streams is not None:
            set_streams(self._streams, self._device())
            self._streams = None
            self._is_resuming = self._batches is not None or not self._is_reload_due()
        if self._batches is None:
            own()
            return
        with lent(trainer.fit_loop, _restart_stage="restarted_mid_epoch"):
            own()
        for callback in callbacks_of(trainer, *_SET_UP_BY_EPOCH):
            callback.on_train_epoch_start(trainer, trainer.lightning_module)

    def reset_counts(self, own: Method) -> None:
        if self._batches is None:
            own()

    def open_data(self, own: Method, fetcher: Any) -> None:
        if self._batches is not None:
            with streams_kept(self._device()):
                self.loaders.take_up(fetcher, self._batches)
            with lent(self._trainer.fit_loop.epoch_loop, _restarting=True):  # or it starts anew
                own(fetcher)
        else:
            if self._is_resuming and self._trainer.current_epoch == 0:  # else Lightning does it
                iter(fetcher)
            own(fetcher)
        self._is_resuming = False
        self._batches = None

    def validate(self, own: Method) -> object:
        outputs = own()
        if self.saves is not None:
            self.saves.note_validation()
        return outputs

    def end_batch(self, own: Method, fetcher: object) -> None:
        own(fetcher)
        epoch_loop = self._trainer.fit_loop.epoch_loop
        if self.saves is None or epoch_loop._num_ready_batches_reached():
            return  # the epoch ends first
        self.saves.after_batch(is_last=epoch_loop.done)
        if self.saves.should_stop:
            raise StopIteration  # which is how one leaves Lightning's loops

    def end_epoch(self, own: Method) -> None:
        saves = self.saves
        if saves is not None and saves.should_stop:  # the next launch ends this epoch
            raise StopIteration
        epoch_loop = self._trainer.fit_loop.epoch_loop
        is_cut_short = epoch_loop.done and not epoch_loop._num_ready_batches_reached()
        own()
        self.progress.forget_sums()
        if saves is None or is_cut_short:  # it is saved in its middle, for a longer run to go on
            return
        saves.after_epoch(is_last=self._is_over())
        if saves.should_stop:
            raise StopIteration

    def end_training(self, own: Method) -> None:
        if self.saves is not None:
            self.saves.finish()
        own()

    def _is_over(self) -> bool:
        """As the fit loop's `done`, which would print why."""
        trainer = self._trainer
        has_all_steps = 0 <= trainer.max_steps <= trainer.global_step
        has_all_epochs = 0 <= trainer.max_epochs <= trainer.current_epoch
        is_stopped = trainer.should_stop and trainer.fit_loop._can_stop_early
        return bool(has_all_steps or has_all_epochs or is_stopped)

    def _is_reload_due(self) -> bool:
        return bool(self._trainer.fit_loop._should_reload_train_dl)

    def _device(self) -> torch.device | None:
        device: torch.device = self._trainer.strategy.root_device
        return None if device.type == "cpu" else device
