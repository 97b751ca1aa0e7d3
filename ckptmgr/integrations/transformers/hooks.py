"""The methods of a Trainer that `manage` wraps or replaces, in the order in which they run."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from functools import partial, update_wrapper
from numbers import Real
from typing import Any, cast

from transformers import EarlyStoppingCallback, Trainer, TrainerState
from transformers.trainer_utils import has_length

from ckptmgr.data.bookmarks import change_notice, is_at_end
from ckptmgr.data.position import can_follow
from ckptmgr.data.randomness import Generators, States
from ckptmgr.errors import CheckpointError
from ckptmgr.integrations.transformers.manager import TrainerManager, warn_of_new_batching
from ckptmgr.integrations.transformers.progress import RankProgress, Unlogged
from ckptmgr.loading.request import ResumeSource
from ckptmgr.logs import warn

METHODS = {
    "train": "resume_from_checkpoint trial ignore_keys_for_eval",
    "set_initial_training_values": "args dataloader",
    "_init_training_state": (
        "max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint trial"
    ),
    "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
    "_run_epoch": (
        "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial "
        "ignore_keys_for_eval start_time resume_from_checkpoint epochs_trained "
        "steps_trained_in_current_epoch"
    ),
    "get_resumed_dataloader": "dataloader num_batches",
    "get_batch_samples": "epoch_iterator num_batches device",
    "_load_rng_state": "checkpoint",
    "_maybe_log_save_evaluate": (
        "tr_loss grad_norm model trial epoch ignore_keys_for_eval start_time learning_rate"
    ),
    "get_eval_dataloader": "eval_dataset",
    "_evaluate": "trial ignore_keys_for_eval skip_scheduler",
    "_save_checkpoint": "model trial",
    "_finalize_training": "trial num_train_samples start_time",
    "_load_best_model": "",
}
"""Their parameters in the releases that these hooks were written for."""

Method = Callable[..., Any]


class Hooks:
    """Each hook has the name of one of `METHODS`, and takes the Trainer's own method first."""

    def __init__(self, trainer: Trainer, manager: TrainerManager) -> None:
        self._trainer = trainer
        self._manager = manager
        self._source: ResumeSource | bool = None
        self._loader: Iterable[object] | None = None
        self._length: int | None = None  # of an epoch, in batches
        self._prepared: object = None  # what `_prepare_for_training` has returned ahead of time
        self._progress = RankProgress()
        self._streams: States | None = None  # as restored, until the resumed epoch has ended
        self._step = 0  # the last that has been logged, evaluated and offered for saving
        self._metrics: dict[str, float] = {}  # from that step's evaluation
        self._is_unoffered = False  # whether `maybe_save` has yet to hear of that step
        self._rest_of_epoch: Iterable[object] | None = None  # unless Trainer must skip batches
        self._skips_as_usual = (
            type(trainer).get_resumed_dataloader is Trainer.get_resumed_dataloader
        )

    def install(self) -> None:
        """Put the hooks on this one Trainer, around any overrides that its class has."""
        for name in METHODS:
            own = getattr(self._trainer, name)
            hook = partial(getattr(self, name), own)
            setattr(self._trainer, name, update_wrapper(hook, own))

    def train(
        self,
        own: Method,
        resume_from_checkpoint: ResumeSource | bool = None,
        trial: object = None,
        *args: object,
        **kwargs: object,
    ) -> object:
        if trial is not None:
            raise CheckpointError(
                "The trials of a hyperparameter search would resume one another. Search with a "
                "Trainer that is not managed."
            )
        self._source = resume_from_checkpoint
        if args:
            return own(None, None, *args, **kwargs)
        return own(**kwargs)

    def set_initial_training_values(
        self, own: Method, args: object, dataloader: Iterable[object]
    ) -> object:
        self._loader = dataloader
        return own(args, dataloader)

    def _init_training_state(
        self, own: Method, max_steps: int, per_epoch: int, *rest: object
    ) -> object:
        """Resume, and return the epoch to begin with and how many of its batches to skip.

        Trainer asks for those before it builds the optimizer, so that is done here, ahead of time.
        """
        trainer = self._trainer
        own(max_steps, per_epoch, *rest)
        self._prepared = None  # so that the hook calls Trainer's own method
        self._prepared = trainer._prepare_for_training(max_steps, self._loader, None)
        self._progress = RankProgress()
        self._length = len(cast(Sized, self._loader)) if has_length(self._loader) else None
        self._manager.rebuild(self._progress, self._length)
        self._manager.resume_training(self._source)

        resumed = self._manager.resumed_from
        self._metrics = dict(resumed.metrics) if resumed else {}
        self._step = trainer.state.global_step
        self._streams = Generators().get() if self._step else None
        return self._place_in_the_data(per_epoch)

    def _place_in_the_data(self, steps_per_epoch: int) -> tuple[int, int]:
        """Return the epoch to begin with, and how many of its batches to skip."""
        args = self._trainer.args
        progress = self._progress
        batching = [self._trainer._train_batch_size, args.gradient_accumulation_steps, self._length]
        if progress.batching != batching or args.ignore_data_skip:  # reckon as Trainer does
            if progress.batching and not args.ignore_data_skip:
                warn_of_new_batching(self._trainer, "batch size, accumulation or dataset")
            epoch, steps = divmod(self._step, steps_per_epoch)
            batches = 0 if args.ignore_data_skip else steps * args.gradient_accumulation_steps
            fresh = RankProgress(batching, epoch, batches, has_ended=True)
            progress.load_state_dict(fresh.state_dict())
        if progress.is_exhausted and progress.has_ended:
            return progress.epoch + 1, 0
        return progress.epoch, progress.batches

    def _prepare_for_training(self, own: Method, *args: object) -> object:
        return self._prepared or own(*args)

    def _run_epoch(self, own: Method, **kwargs: Any) -> None:
        progress = self._progress
        if self._streams is not None:
            Generators().set(self._streams)
            self._restore_sums()
            if self._is_over():
                self._trainer.control.should_training_stop = True
                if progress.has_ended:
                    return
            if self._is_over() or (progress.is_exhausted and not progress.has_ended):
                kwargs["num_update_steps_per_epoch"] = 0  # only the end of the epoch is left
            kwargs["resume_from_checkpoint"] = "ckptmgr"  # any name makes it skip the batches
        if self._streams is None or not kwargs["steps_trained_in_current_epoch"]:
            progress.epoch = kwargs["epoch"]
            progress.batches = 0
        self._rest_of_epoch = self._follow(kwargs["train_dataloader"], progress.batches)
        own(**kwargs)
        self._streams = None
        self._rest_of_epoch = None

    def _follow(self, loader: Iterable[object], batches: int) -> Iterable[object] | None:
        """Return what gives the epoch without its first batches, or None if we cannot."""
        if not (self._skips_as_usual and can_follow(loader)):
            return None
        position, bookmark = self._progress.loaders.follow("train", loader)
        if bookmark is None and batches:
            position.skip(batches)
        if bookmark is not None and self._trainer.is_world_process_zero():
            notice = change_notice("Trainer's loader", bookmark["setup"], position.setup())
            if notice is not None:
                warn(*notice)
        if not batches:
            position.end_pass(runs_out=False)
        elif batches == self._length or (bookmark is not None and is_at_end(bookmark)):
            return []
        return loader

    def get_resumed_dataloader(self, own: Method, dataloader: object, num_batches: int) -> object:
        if self._is_over():
            return []
        if self._rest_of_epoch is None:
            return own(dataloader, num_batches)
        return self._rest_of_epoch

    def get_batch_samples(self, own: Method, *args: object, **kwargs: object) -> object:
        result = own(*args, **kwargs)
        self._progress.batches += len(result[0])
        return result

    def _load_rng_state(self, own: Method, checkpoint: str) -> None:
        """Restore the random streams after Trainer has skipped batches, which may draw on them."""
        if self._streams is not None and self._rest_of_epoch is None:
            Generators().set(self._streams)

    def _maybe_log_save_evaluate(self, own: Method, *args: object, **kwargs: object) -> None:
        """Trainer calls this after every step, and once more at the end of an epoch."""
        if self._manager.should_stop:  # the next launch ends the epoch, if it was due to end
            return
        progress = self._progress
        control = self._trainer.control
        step = self._trainer.state.global_step
        is_new_step = step != self._step
        is_cut_short = control.should_training_stop and progress.batches != self._length
        progress.has_ended = not is_new_step
        progress.is_exhausted = control.should_epoch_stop or not (is_new_step or is_cut_short)
        if is_new_step:
            self._step = step
            self._metrics = {}
        self._is_unoffered = is_new_step

        own(*args, **kwargs)
        if self._is_unoffered:
            self._save(is_due=False)
        if self._manager.should_stop:
            self._trainer.control.should_training_stop = True

    def get_eval_dataloader(self, own: Method, *args: object, **kwargs: object) -> object:
        """Trainer keeps a loader with persistent workers, whose streams then run on."""
        loader = own(*args, **kwargs)
        for key, kept in getattr(self._trainer, "_eval_dataloaders", {}).items():
            if kept is loader and can_follow(loader):
                position, _ = self._progress.loaders.follow(f"eval {key}", loader)
                position.end_pass(runs_out=False)
        return loader

    def _evaluate(self, own: Method, *args: object, **kwargs: object) -> object:
        if kwargs.get("skip_scheduler") and self._streams is not None:
            return {}  # the first launch has done `eval_on_start`, and callbacks have counted it
        metrics = own(*args, **kwargs)
        self._metrics |= _numbers(metrics)
        return metrics

    def _save_checkpoint(self, own: Method, model: object, trial: object = None) -> None:
        self._save(is_due=True)

    def _finalize_training(self, own: Method, *args: object) -> object:
        trainer = self._trainer
        self._manager.wait()
        self._loader = None
        self._prepared = None
        if not self._manager.should_stop:
            trainer.state.best_model_checkpoint = self._manager.find_best()
        elif trainer.is_world_process_zero():
            warn(
                "training-unfinished",
                f"Training is unfinished: a stop signal ended it after step "
                f"{trainer.state.global_step} of {trainer.state.max_steps}, which is saved. Run it "
                "again to go on.",
            )
        with _unset(trainer.args, "save_total_limit"):  # or Trainer deletes its own old folders
            return own(*args)

    def _load_best_model(self, own: Method) -> None:
        if self._manager.should_stop:
            return
        # Rebuild the manager, or `finish` would save the best weights as the last step's.
        self._manager.rebuild(self._progress, self._length)
        self._manager.load_model(self._trainer.state.best_model_checkpoint)

    def _save(self, *, is_due: bool) -> None:
        """Save if Trainer finds it due, or the manager's `every` or a stop signal does."""
        trainer = self._trainer
        state = trainer.state
        number = state.global_step - 1
        metrics = _logged_loss(state) | self._metrics
        self._progress.unlogged = Unlogged(
            loss=trainer._tr_loss,
            since_step=trainer._globalstep_last_logged,
            flos=trainer.current_flos,
        )
        earlier_best = state.best_model_checkpoint
        if state.best_global_step == state.global_step:  # the file must say that it is the best
            state.best_model_checkpoint = self._manager.location_of(number)

        is_saved = self._is_unoffered and self._manager.maybe_save(number, metrics=metrics)
        self._is_unoffered = False
        if is_saved:
            return
        if is_due:
            self._manager.save(number, metrics=metrics)
        else:
            state.best_model_checkpoint = earlier_best

    def _restore_sums(self) -> None:
        trainer = self._trainer
        if unlogged := self._progress.unlogged:
            trainer._tr_loss += unlogged["loss"].item()
            trainer._total_loss_scalar -= unlogged["loss"].item()  # which is for this launch alone
            trainer._globalstep_last_logged = unlogged["since_step"]
            trainer.current_flos = unlogged["flos"]

    def _is_over(self) -> bool:
        """Tell whether the run had taken its last step when it was saved.

        A callback that stops it for another reason, such as a time limit, expects it to go on.
        """
        state = self._trainer.state
        if state.global_step >= state.max_steps:
            return True
        return any(map(_has_stopped_early, self._trainer.callback_handler.callbacks))


def _has_stopped_early(callback: object) -> bool:
    if not isinstance(callback, EarlyStoppingCallback):
        return False
    patience = max(callback.early_stopping_patience, 1)
    return bool(callback.early_stopping_patience_counter >= patience)


def _logged_loss(state: TrainerState) -> dict[str, float]:
    for entry in reversed(state.log_history):
        if entry.get("step") != state.global_step:
            break
        if "loss" in entry:
            return {"loss": entry["loss"]}
    return {}


def _numbers(metrics: Mapping[str, object]) -> dict[str, float]:
    return {name: float(value) for name, value in metrics.items() if isinstance(value, Real)}


@contextmanager
def _unset(settings: object, name: str) -> Iterator[None]:
    value = getattr(settings, name)
    setattr(settings, name, None)
    try:
        yield
    finally:
        setattr(settings, name, value)
