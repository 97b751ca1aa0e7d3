"""How far a Trainer has come: its loops' counts, its metrics, and its callbacks' state."""

from collections.abc import Mapping
from typing import Any

from ckptmgr.data.randomness import States
from ckptmgr.data.wrappers import length_of
from ckptmgr.integrations.lightning.hooking import Method, Trainer, callbacks_of, hook, package_of

_SUMS = ("value", "cumulated_batch_size")


class Progress:
    """Registered with the manager. A load only notes the state, and `apply` hands it out.

    That is because Lightning's hooks expect the weights to be there when they are called.
    """

    def __init__(self, trainer: Trainer, without: list[object]) -> None:
        """`without` are the callbacks whose state the manager has in another way."""
        self._trainer = trainer
        self._without = without
        self._sums: dict[str, dict[str, Any]] = {}
        self.loaded: Mapping[str, Any] | None = None
        self.streams_at_loaders: States = {}
        """The random streams as `train_dataloader()` was last called."""

    def epoch_length(self) -> int | None:
        """Return the length of the loader, from which a module may derive its schedule."""
        combined = self._trainer.fit_loop._combined_loader
        if combined is None:  # so the module has not asked for it
            return None
        return max((length_of(loader) or 0 for loader in combined.flattened), default=0) or None

    def state_dict(self) -> dict[str, object]:
        trainer = self._trainer
        fit_loop = trainer.fit_loop
        loops = fit_loop.epoch_loop.state_dict(prefix="epoch_loop.")
        loops["epoch_progress"] = fit_loop.epoch_progress.state_dict()
        callbacks = {each.state_key: each.state_dict() for each in self._callbacks()}
        datamodule = trainer.datamodule
        return {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "loops": loops,
            "loaders_from_epoch": max(fit_loop._last_train_dl_reload_epoch, 0),
            "streams_at_loaders": self.streams_at_loaders,
            "callback_metrics": dict(trainer._logger_connector._callback_metrics),
            "sums": self._sums | _epoch_sums(fit_loop.epoch_loop._results),
            "callbacks": {key: state for key, state in callbacks.items() if state},
            "datamodule": {} if datamodule is None else datamodule.state_dict(),
            "added": self._added_by_hooks(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loaded = state

    def apply(self, state: Mapping[str, Any]) -> None:
        """Give the Trainer and its parts a loaded state."""
        trainer = self._trainer
        _load_loops(trainer.fit_loop, state["loops"])
        self.streams_at_loaders = state["streams_at_loaders"]
        device = trainer.strategy.root_device
        for name, value in state["callback_metrics"].items():
            trainer._logger_connector._callback_metrics[name] = value.to(device)
        self._sums = dict(state["sums"])
        if self._sums:
            hook(trainer.fit_loop.epoch_loop._results, "update_metrics", self._add_to_sums)

        if hooked := self._with_hook("on_load_checkpoint"):
            checkpoint = self._lightnings_own() | state["added"]
            for each in hooked:
                each.on_load_checkpoint(*self._arguments_for(each), checkpoint)
        if trainer.datamodule is not None and state["datamodule"]:
            trainer.datamodule.load_state_dict(state["datamodule"])
        for callback in self._callbacks():
            if callback.state_key in state["callbacks"]:
                callback.load_state_dict(state["callbacks"][callback.state_key])
        for callback in callbacks_of(trainer, "StochasticWeightAveraging"):
            _bring_back_scheduler(trainer, callback)

    def forget_sums(self) -> None:
        """Drop those that the resumed epoch has not added to."""
        self._sums = {}

    def _add_to_sums(self, own: Method, key: str, *args: object) -> None:
        """Lightning makes the entry for a metric only when that is first logged."""
        metric = self._trainer.fit_loop.epoch_loop._results[key]
        for name, value in self._sums.pop(key, {}).items():
            setattr(metric, name, value.to(metric.value.device))
        own(key, *args)

    def _callbacks(self) -> list[Any]:
        return [each for each in self._trainer.callbacks if each not in self._without]

    def _added_by_hooks(self) -> dict[str, object]:
        """Return the entries that `on_save_checkpoint` adds to a checkpoint."""
        hooked = self._with_hook("on_save_checkpoint")
        if not hooked:
            return {}
        checkpoint = self._lightnings_own()
        own_keys = set(checkpoint)
        for each in reversed(hooked):  # the module comes last
            each.on_save_checkpoint(*self._arguments_for(each), checkpoint)
        return {key: value for key, value in checkpoint.items() if key not in own_keys}

    def _with_hook(self, name: str) -> list[Any]:
        """Return the module and the callbacks, if they override a hook."""
        package = package_of(self._trainer)
        stock = (getattr(package.LightningModule, name), getattr(package.Callback, name))
        averages = callbacks_of(self._trainer, "WeightAveraging")[:1]  # that one is `model_ema`
        parts = [self._trainer.lightning_module, *self._callbacks()]
        return [
            part
            for part in parts
            if getattr(type(part), name) not in stock and part not in averages
        ]

    def _arguments_for(self, part: object) -> tuple[object, ...]:
        module = self._trainer.lightning_module
        return () if part is module else (self._trainer, module)

    def _lightnings_own(self) -> dict[str, object]:
        """Return what such a hook expects to find in a checkpoint. No tensor is copied."""
        trainer = self._trainer
        package = package_of(trainer)
        return {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "pytorch-lightning_version": package.__version__,
            "state_dict": trainer.lightning_module.state_dict(),
            "loops": trainer._checkpoint_connector._get_loops_state_dict(),
            "callbacks": {each.state_key: each.state_dict() for each in self._callbacks()},
            "optimizer_states": [_state_of(optimizer) for optimizer in trainer.optimizers],
            "lr_schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
            "hyper_parameters": dict(trainer.lightning_module.hparams),
        }


def _bring_back_scheduler(trainer: Trainer, averaging: Any) -> None:
    """SWA swaps its own in as an epoch begins, and building that changes the learning rate."""
    if averaging._scheduler_state is None or trainer.current_epoch > averaging.swa_end:
        return
    groups = trainer.optimizers[0].param_groups
    rates = [group["lr"] for group in groups]
    averaging.on_train_epoch_start(trainer, trainer.lightning_module)
    for group, rate in zip(groups, rates, strict=True):
        group["lr"] = rate


def _state_of(optimizer: Any) -> object:
    """ZeRO's `state_dict` would raise, so its hooks see this rank's share."""
    return getattr(optimizer, "optim", optimizer).state_dict()


def _load_loops(fit_loop: Any, state: Mapping[str, Any]) -> None:
    fit_loop.load_state_dict(dict(state))
    # We save only between two batches or epochs, so Lightning has nothing to correct for.
    epoch_loop = fit_loop.epoch_loop
    for loop in (fit_loop, epoch_loop, epoch_loop.val_loop):
        loop.on_iteration_done()


def _epoch_sums(results: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return what `self.log(on_epoch=True)` has summed up in the epoch so far."""
    return {
        key: {name: getattr(metric, name) for name in _SUMS if hasattr(metric, name)}
        for key, metric in results.items()
        if metric.is_tensor and metric.meta.on_epoch and not metric.has_reset
    }
