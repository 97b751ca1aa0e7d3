"""The methods of a Trainer and its parts that `manage` wraps, in the order in which they run."""

import os
import pickle
import signal
from collections.abc import Iterator, Mapping
from functools import partial
from operator import attrgetter
from typing import Any

from ckptmgr.errors import NotFoundError
from ckptmgr.integrations.lightning.fitting import Fit
from ckptmgr.integrations.lightning.hooking import Method, Trainer, callbacks_of, hook, package_of
from ckptmgr.integrations.lightning.manager import FitManager
from ckptmgr.integrations.lightning.model_checkpoints import ModelCheckpoints
from ckptmgr.integrations.lightning.own_files import newest_own_file, read_own_file
from ckptmgr.integrations.lightning.progress import Progress
from ckptmgr.integrations.lightning.saves import Saves
from ckptmgr.loading.request import ResumeSource
from ckptmgr.storage import Location
from ckptmgr.weights import load_weights

_HOOKS = {
    "_checkpoint_connector._select_ckpt_path": "select_path",
    "strategy.setup_environment": "join_ranks",
    "_checkpoint_connector._restore_modules_and_callbacks": "restore_modules",
    "strategy.load_checkpoint": "load_own_file",
    "_checkpoint_connector.restore_training_state": "rebuild",
    "_signal_connector.register_signal_handlers": "keep_stop_signals",
    "_run_sanity_check": "resume",
}
_FITS_HOOKS = {
    "fit_loop.run": "run",
    "fit_loop.setup_data": "set_up_training_data",
    "fit_loop._load_combined_loader_states": "before_first_pass",
    "fit_loop.on_advance_start": "begin_epoch",
    "fit_loop.epoch_loop.reset": "reset_counts",
    "fit_loop.epoch_loop.on_run_start": "open_data",
    "fit_loop.epoch_loop.val_loop.setup_data": "set_up_validation_data",
    "fit_loop.epoch_loop.val_loop.run": "validate",
    "fit_loop.epoch_loop.on_advance_end": "end_batch",
    "fit_loop.on_advance_end": "end_epoch",
    "fit_loop.on_run_end": "end_training",
}
_NEWEST = (None, "last", "hpc")


def missing_methods(trainer: Trainer) -> Iterator[str]:
    """Yield those that this release of Lightning lacks."""
    for path in (*_HOOKS, *_FITS_HOOKS):
        try:
            attrgetter(path)(trainer)
        except AttributeError:
            yield path


class Hooks:
    """Each hook takes Lightning's own method first."""

    def __init__(self, trainer: Trainer, manager: FitManager, callbacks: ModelCheckpoints) -> None:
        self._trainer = trainer
        self._manager = manager
        self._callbacks = callbacks
        self._asked_for: ResumeSource = None
        self._own_file: str | None = None
        self._fit: Fit | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_fit": None}

    def install(self) -> None:
        """Put the hooks on this one Trainer."""
        arounds = {path: getattr(self, name) for path, name in _HOOKS.items()}
        arounds |= {path: partial(self.in_fit, name) for path, name in _FITS_HOOKS.items()}
        for path, around in arounds.items():
            owner, _, name = path.rpartition(".")
            hook(attrgetter(owner)(self._trainer) if owner else self._trainer, name, around)
        launcher = self._trainer.strategy.launcher
        if hasattr(launcher, "get_extra_results"):  # it runs the ranks in other processes
            hook(launcher, "get_extra_results", self.send_outcome)
            hook(launcher, "update_main_process_results", self.receive_outcome)

    def in_fit(self, name: str, own: Method, *args: object) -> object:
        if self._fit is None:
            return own(*args)
        return getattr(self._fit, name)(own, *args)

    def select_path(self, own: Method, stage: str, path: ResumeSource, **known: bool) -> object:
        """Keep `fit`'s `ckpt_path` for later, and find the run's checkpoints for other calls."""
        if self._is_fitting():
            connector = self._trainer._checkpoint_connector
            is_set_on_trainer = path is None and connector._user_managed
            self._asked_for = self._trainer.ckpt_path if is_set_on_trainer else path
            return None
        wants_best = path == "best" or (path is None and not known["model_provided"])
        if not wants_best and path != "last":
            return own(stage, path, **known)
        monitor = next((callback.monitor for callback in self._callbacks.callbacks), None)
        info = self._manager.best_for(monitor) if wants_best else self._manager.newest()
        if info is None:
            raise NotFoundError(f"{self._manager.directory} has no checkpoint yet.")
        return info.path

    def join_ranks(self, own: Method) -> None:
        """Find out what `fit` will go on from, now that the ranks can agree."""
        own()
        trainer = self._trainer
        self._fit = None
        self._own_file = None
        if not self._is_fitting():
            return
        self._callbacks.take_over()
        has_a_folder = trainer.is_global_zero
        if self._manager.policy.write_on == "node":
            has_a_folder = trainer.local_rank == 0
        has_run = has_a_folder and self._manager.newest() is not None
        has_run = trainer.strategy.reduce_boolean_decision(has_run, all=False)
        if not has_run and not self._manager.has_source:
            self._own_file = self._find_own_file()
        progress = Progress(trainer, without=self._callbacks.callbacks)
        expects_resume = has_run and not self._manager.will_restart
        self._fit = Fit(trainer, progress, expects_resume=expects_resume)

    def restore_modules(
        self, own: Method, path: Location | None = None, weights_only: bool | None = None
    ) -> None:
        if self._fit is not None:
            own(path or self._own_file, weights_only)
        elif path is None or not _is_ours(path):
            own(path, weights_only)
        else:
            load_weights(
                self._trainer.lightning_module,
                path,
                use_ema=bool(callbacks_of(self._trainer, "WeightAveraging")),
                storage_options=self._manager.options_for(path),
            )

    def load_own_file(
        self, own: Method, path: Location, weights_only: bool | None = None
    ) -> object:
        is_stock = type(self._trainer.strategy).load_checkpoint.__qualname__.startswith("Strategy.")
        if path != self._own_file or not is_stock:
            return own(path, weights_only=weights_only)
        return read_own_file(path, self._manager.options_for(path), trust=weights_only is False)

    def rebuild(self, own: Method) -> None:
        """This comes before Lightning restores a file of its own, to see the script's settings."""
        if self._fit is not None:
            state = {"trainer": self._fit.progress, "loaders": self._fit.loaders}
            self._manager.rebuild(self._trainer, state)
        own()

    def keep_stop_signals(self, own: Method) -> None:
        """Lightning's handler for SIGTERM would end the job without a save."""
        numbers = [signal.Signals[name] for name in self._manager.policy.stop_signals]
        handlers = {number: signal.getsignal(number) for number in numbers}
        own()
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def resume(self, own: Method) -> None:
        """This is the last thing before the loop, and after Lightning has cleared the gradients."""
        fit = self._fit
        if fit is None:
            own()
            return
        if self._own_file is None:
            is_newest = self._asked_for in _NEWEST or _is_lightnings(self._asked_for)
            self._manager.begin(None if is_newest else self._asked_for)
        resumed = self._manager.resumed_from
        if resumed is not None and fit.progress.loaded is not None:
            package_of(self._trainer).utilities.rank_zero_info(f"Resumed from {resumed.path}")
            fit.take_up(fit.progress.loaded)
        else:
            own()
        fit.saves = Saves(self._trainer, self._manager, self._callbacks)

    def send_outcome(self, own: Method, trainer: Trainer) -> object:
        outcome = self._manager.outcome() if self._is_fitting() else None
        return own(trainer) | {"ckptmgr": pickle.dumps(outcome)}  # or Lightning takes it apart

    def receive_outcome(self, own: Method, trainer: Trainer, results: Mapping[str, Any]) -> None:
        own(trainer, results)
        outcome = pickle.loads(results["ckptmgr"])
        if outcome is not None:
            self._manager.adopt(outcome)

    def _is_fitting(self) -> bool:
        return self._trainer.state.fn == "fit" and not self._trainer.fast_dev_run

    def _find_own_file(self) -> str | None:
        """Return the file of Lightning's own that a run with none of ours goes on from."""
        if _is_lightnings(self._asked_for):
            return str(self._asked_for)
        if self._asked_for not in _NEWEST:
            return None
        folders = [self._manager.directory]
        if self._asked_for == "last" and self._callbacks.folder():
            folders.append(str(self._callbacks.folder()))
        found: str | Exception | None = None
        if self._trainer.is_global_zero:
            try:
                found = newest_own_file((each, self._manager.options_for(each)) for each in folders)
            except Exception as error:  # for every rank to raise
                found = error
        shared: str | Exception | None = self._trainer.strategy.broadcast(found)
        if isinstance(shared, Exception):
            raise shared
        return shared


def _is_lightnings(source: ResumeSource) -> bool:
    return isinstance(source, str | os.PathLike) and os.fspath(source).rstrip("/").endswith(".ckpt")


def _is_ours(path: Location) -> bool:
    return os.fspath(path).endswith(".pth")
