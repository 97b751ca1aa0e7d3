"""The manager that `manage` returns."""

import signal
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ckptmgr.catalog import CheckpointInfo
from ckptmgr.config.manager import CheckpointConfig, read_config
from ckptmgr.config.policy import Keep, rules
from ckptmgr.errors import CheckpointError
from ckptmgr.integrations.lightning.hooking import Trainer, callbacks_of
from ckptmgr.integrations.lightning.model_checkpoints import ModelCheckpoints
from ckptmgr.loading.request import ResumeSource
from ckptmgr.manager import CheckpointManager
from ckptmgr.schedule.signals import StopSignals
from ckptmgr.storage import Location, options_for

if TYPE_CHECKING:
    from ckptmgr.deploy import Artifact

_NEED_TRAINING = (
    "init_from",
    "export",
    "process_group",
    "solo",
    "stop_signals",
    "state",
    "rank_state",
)

Winner = Literal["script", "checkpoint"] | None


class Outcome(NamedTuple):
    """What a spawned rank tells the script's process of a `fit`."""

    resumed_from: CheckpointInfo | None
    should_stop: bool


class FitManager(CheckpointManager):
    """A Trainer has no model, and may have no other ranks, until `fit`. So this is built anew then.

    Before that it can list the run. `resume`, `rollback` and `restart` say how `fit` is to begin.
    """

    _spawned: Outcome | None

    def __init__(
        self, directory: Location, keywords: Mapping[str, Any], callbacks: ModelCheckpoints
    ) -> None:
        self.directory = directory
        self._keywords = keywords
        self._callbacks = callbacks
        self._resume_arguments: dict[str, Any] = {}
        self._opening: Callable[[CheckpointManager], object] | None = None
        self._listen()

    def __getstate__(self) -> dict[str, object]:
        """A spawned rank gets the Trainer by pickle, and with it this."""
        names = ("directory", "_keywords", "_callbacks", "_resume_arguments", "_opening")
        return {name: vars(self)[name] for name in names}

    def __setstate__(self, state: Mapping[str, object]) -> None:
        vars(self).update(state)
        self._listen()

    @property
    def resumed_from(self) -> CheckpointInfo | None:
        return super().resumed_from if self._spawned is None else self._spawned.resumed_from

    @property
    def should_stop(self) -> bool:
        return super().should_stop if self._spawned is None else self._spawned.should_stop

    @property
    def policy(self) -> CheckpointConfig:
        """The settings that the script has passed."""
        fields = CheckpointConfig.model_fields
        given = {name: value for name, value in self._keywords.items() if name in fields}
        return read_config({"directory": self.directory, **given})

    @property
    def has_source(self) -> bool:
        """Whether the script has said where `fit` is to begin."""
        return self._opening is not None or self._resume_arguments.get("source") not in (None, "")

    @property
    def will_restart(self) -> bool:
        """Whether the script has asked for a new run."""
        return self._opening is _restart

    @property
    def has_every(self) -> bool:
        """Whether the script has said when to save."""
        return "every" in self._keywords

    @property
    def ranked_metrics(self) -> list[str]:
        """The metrics by which checkpoints are kept."""
        return [
            rule.metric for rule in rules(self._config.keep) if rule.metric and not rule.pending
        ]

    def resume(
        self,
        source: ResumeSource = None,
        *,
        start: int | None = None,
        skip: Iterable[str] = (),
        allow_missing: Iterable[str] = (),
        settings: Winner = None,
        trust: bool = False,
    ) -> int:
        """Have `fit` resume with these arguments. Return the N after the newest checkpoint."""
        self._resume_arguments = {
            "source": source,
            "start": start,
            "skip": skip,
            "allow_missing": allow_missing,
            "settings": settings,
            "trust": trust,
        }
        return max((info.number + 1 for info in self.checkpoints()), default=0)

    def rollback(
        self,
        n: int,
        *,
        skip: Iterable[str] = (),
        allow_missing: Iterable[str] = (),
        settings: Winner = None,
    ) -> int:
        """Have the next `fit` begin with this rollback, and return the next N."""
        self._opening = partial(
            CheckpointManager.rollback,
            n=n,
            skip=skip,
            allow_missing=allow_missing,
            settings=settings,
        )
        return n + 1

    def restart(self) -> None:
        """Have the next `fit` set the run's checkpoints aside, and begin a new run."""
        self._opening = _restart

    def finish(self) -> "dict[str, Artifact]":
        if self._spawned is not None and self.policy.export and not self.should_stop:
            raise CheckpointError(
                "The model was trained in other processes, so finish() cannot export it. Use "
                "strategy='ddp', or call ckptmgr.export on the module."
            )
        return super().finish()

    def close(self) -> None:
        self._early_signals.restore()
        super().close()

    def __exit__(self, *details: Any) -> None:
        self._early_signals.restore()
        super().__exit__(*details)

    def rebuild(self, trainer: Trainer, state: Mapping[str, object]) -> None:
        """Begin afresh with the objects that the Trainer has now, and some of our own."""
        given = self._keywords.get("state", {})
        if isinstance(given, Mapping):  # or the constructor refuses it
            if taken := given.keys() & state.keys():
                raise CheckpointError(f"state cannot use {min(taken)!r}, which manage does.")
            given = {**given, **state}
        keywords = _defaults(trainer) | dict(self._keywords) | _objects(trainer)
        keywords["keep"] = self._keep()
        keywords["state"] = given
        super().close()
        super().__init__(self.directory, **keywords)
        self._spawned = None
        # Most saves fall between two validations. `Saves` warns if the metric is never logged.
        self._saver.warnings.mute("no-score")
        self._early_signals.restore()
        if self._early_signals.pending:  # tell the new manager
            self._early_signals.pending = False
            signal.raise_signal(min(self._early_signals.numbers))

    def begin(self, source: ResumeSource) -> None:
        """Resume as the script has asked. `source` is what it has passed to `fit`."""
        opening = self._opening
        self._opening = None
        arguments = dict(self._resume_arguments)
        if source is not None:
            arguments["source"] = source
        if opening is None:
            super().resume(**arguments)
        else:
            opening(self)

    def outcome(self) -> Outcome:
        """Return how this process's `fit` has gone."""
        return Outcome(self.resumed_from, self.should_stop)

    def adopt(self, outcome: Outcome) -> None:
        """Take on the outcome of a `fit` that has run in other processes."""
        self._spawned = outcome
        self._opening = None

    def best_for(self, metric: str | None) -> CheckpointInfo | None:
        """Return the best by a metric, or by the run's own. If none ranks, return the newest."""
        metrics = [rule.metric for rule in rules(self._config.keep) if rule.metric]
        best = self.best(metric if metric in metrics else None) if metrics else None
        return best or self.newest()

    def newest(self) -> CheckpointInfo | None:
        """Return the checkpoint with the highest N."""
        return next(reversed(self.checkpoints()), None)

    def options_for(self, location: Location) -> Mapping[str, object]:
        """Return the storage options that apply to a location."""
        places = [self.directory, self._keywords.get("mirror")]
        return options_for(location, places, self._keywords.get("storage_options"))

    def _listen(self) -> None:
        """Become a manager of no objects, which checks the policy and can list the run."""
        keywords = {k: v for k, v in self._keywords.items() if k not in _NEED_TRAINING}
        super().__init__(self.directory, solo=True, **keywords)
        self._spawned = None
        self._early_signals = StopSignals(self.policy.stop_signals)

    def _keep(self) -> tuple[Keep, ...]:
        """Return the script's rules or else `ModelCheckpoint`'s, and the best that it monitors."""
        own = rules(self.policy.keep)
        if not self._keywords.keys() & {"keep", "every"}:
            own = (self._callbacks.newest_to_keep(),)
        metrics = {rule.metric for rule in own}
        return (
            *own,
            *(rule for rule in self._callbacks.best_to_keep() if rule.metric not in metrics),
        )


def _restart(manager: CheckpointManager) -> None:
    CheckpointManager.restart(manager)
    CheckpointManager.resume(manager)  # which applies `init_from`


def _defaults(trainer: Trainer) -> dict[str, Any]:
    defaults: dict[str, Any] = {"args": dict(trainer.lightning_module.hparams) or None}
    for callback in callbacks_of(trainer, "WeightAveraging")[:1]:
        defaults["model_ema"] = callback._average_model
    return defaults


def _objects(trainer: Trainer) -> dict[str, Any]:
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    return {
        "model": trainer.strategy.model,
        "optimizer": _one_or_all(trainer.optimizers),
        "scheduler": _one_or_all(schedulers),
        "scaler": getattr(trainer.precision_plugin, "scaler", None),
    }


def _one_or_all(objects: list[object]) -> object:
    if len(objects) > 1:
        return list(objects)
    return objects[0] if objects else None
