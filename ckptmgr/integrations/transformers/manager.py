"""The manager that `manage` returns, and the checkpoints that a Trainer asks it for."""

import glob
import re
import signal
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar, cast
from uuid import uuid4

from accelerate.utils import broadcast_object_list, gather_object
from transformers import Trainer

from ckptmgr.catalog import CheckpointInfo, names
from ckptmgr.config.manager import read_config
from ckptmgr.config.policy import Every
from ckptmgr.errors import CheckpointError, ConflictError, WorldSizeError
from ckptmgr.index.shards import is_sharded
from ckptmgr.integrations.transformers.base_model import keys_outside_base
from ckptmgr.integrations.transformers.processor import processor_files
from ckptmgr.integrations.transformers.progress import Progress, RankProgress
from ckptmgr.loading.request import ResumeSource
from ckptmgr.logs import warn
from ckptmgr.manager import CheckpointManager
from ckptmgr.objects.fsdp import is_trainable
from ckptmgr.objects.module_state import bare_parameters
from ckptmgr.objects.settings.settling import Winner
from ckptmgr.secrets import mask_urls
from ckptmgr.storage import Location, open_folder, open_parent, options_for
from ckptmgr.weights import load_weights

T = TypeVar("T")

_STATE = "trainer_state"  # also the name that a Trainer's own trainer_state.json is read under
_RANK_STATE = "trainer_rank"
_BUILT_BY_TRAIN = ("optimizer", "scheduler", "scaler", _STATE, _RANK_STATE)
_TRAINERS_FOLDER = re.compile(r"checkpoint-([0-9]+)")


def best_metric(trainer: Trainer) -> str | None:
    """Return the key of `metric_for_best_model` among an evaluation's metrics."""
    name = trainer.args.metric_for_best_model
    if not name:
        return None
    return f"eval_{name.removeprefix('eval_')}"


def warn_of_new_batching(trainer: Trainer, change: str) -> None:
    """Say that the place in the data is only worked out from the step."""
    if trainer.is_world_process_zero():
        warn(
            "loader-changed",
            f"This launch has another {change}, so it does not resume exactly. Its place in the "
            "data is worked out from the step, as Trainer does, so samples may repeat or be "
            "missed. In a loop of your own, an ElasticLoader would keep its exact position.",
        )


class _ResumeArguments(NamedTuple):
    source: ResumeSource = None
    start: int | None = None
    skip: tuple[str, ...] = ()
    allow_missing: tuple[str, ...] = ()
    settings: Winner | None = None
    trust: bool = False

    def skipping(self, *more: str) -> "_ResumeArguments":
        return self._replace(skip=(*self.skip, *more))

    def allowing(self, *more: str) -> "_ResumeArguments":
        return self._replace(allow_missing=(*self.allow_missing, *more))


class TrainerManager(CheckpointManager):
    """A Trainer has no optimizer until it trains, so this manager is built anew at that point.

    Before then it holds only the model. It still reports mistakes in the policy, and can list,
    restart or roll back the run.
    """

    _FALLBACK_EVERY = Every()  # never, since Trainer's own arguments say when to save

    def __init__(self, trainer: Trainer, directory: Location, keywords: Mapping[str, Any]) -> None:
        self._trainer = trainer
        self._directory_given = directory
        self._keywords = keywords
        self._run_folder = open_folder(directory, self._options_for(directory))
        self._scripts_resume = _ResumeArguments()
        self._train_resumed_from: CheckpointInfo | None = None
        self._outside_base: Collection[str] = ()
        if keywords.get("skip_frozen"):  # now, since sharding and resuming erase the evidence
            self._outside_base = keys_outside_base(trainer.model)
        self._build(Progress(trainer, {}, None), RankProgress(), model=trainer.model)

        # A stop signal that comes before the rebuilding would be forgotten, so this notes it too.
        policy = {"directory": directory, "stop_signals": keywords.get("stop_signals")}
        self._stop_signals = read_config(policy).stop_signals
        self._listener: CheckpointManager | None = None
        if self._stop_signals:
            scratch = f"memory://{uuid4()}"
            self._listener = CheckpointManager(scratch, stop_signals=self._stop_signals, solo=True)

    @property
    def resumed_from(self) -> CheckpointInfo | None:
        return super().resumed_from or self._train_resumed_from

    def resume(
        self,
        source: ResumeSource = None,
        *,
        start: int | None = None,
        skip: Iterable[str] = (),
        allow_missing: Iterable[str] = (),
        settings: Winner | None = None,
        trust: bool = False,
    ) -> int:
        """Restore the model now, and have `train` resume all else with the same arguments."""
        arguments = _ResumeArguments(
            source, start, _names(skip), _names(allow_missing), settings, trust
        )
        number = self._resume_with(arguments.skipping(*_BUILT_BY_TRAIN))
        self._scripts_resume = arguments
        return number

    def close(self) -> None:
        self._close_listener()
        super().close()

    def rebuild(self, rank_progress: RankProgress, epoch_length: int | None) -> None:
        """Begin afresh with the objects that the Trainer has now."""
        trainer = self._trainer
        super().close()
        # Under FSDP, rank 0 may be the only one to have loaded the base.
        self._outside_base = self._ask_rank_zero(lambda: self._outside_base)
        self._build(
            Progress(trainer, processor_files(trainer), epoch_length),
            rank_progress,
            model=trainer.model_wrapped,
            optimizer=trainer.optimizer,
            scheduler=trainer.lr_scheduler,
            scaler=trainer.accelerator.scaler,
        )
        if self._listener and self._listener.maybe_save(0):
            signal.raise_signal(signal.Signals[self._stop_signals[0]])
        self._close_listener()

    def resume_training(self, resume_from_checkpoint: ResumeSource | bool) -> None:
        """Resume what that argument of `train` stands for."""
        source = self._source_for(resume_from_checkpoint)
        arguments = self._scripts_resume._replace(source=source).allowing("scaler", _RANK_STATE)
        try:
            self._resume_with(arguments)
        except WorldSizeError:  # each rank then works out its place in the data, as Trainer does
            self._resume_with(arguments.skipping(_RANK_STATE))
            warn_of_new_batching(self._trainer, "number of ranks")
        self._train_resumed_from = super().resumed_from

    def location_of(self, number: int) -> str:
        """Return where checkpoint N is written."""
        return self._run_folder.locate(names.file_name(number))

    def find_best(self) -> str | None:
        """Return the location of the weights that `load_best_model_at_end` should load."""
        return self._ask_rank_zero(self._best_location)

    def load_model(self, location: str) -> None:
        """Put a checkpoint's weights into the Trainer's model."""
        model = self._trainer.model_wrapped
        # One rank alone cannot check the sharded parameters that `skip_frozen` has left out.
        frozen = [
            glob.escape(key)
            for key, parameter in bare_parameters(model)
            if is_sharded(parameter) and not is_trainable(parameter)
        ]
        options = self._options_for(location)
        load_weights(model, location, ignore_missing=frozen, storage_options=options)

    def _always_stored(self) -> Collection[str]:
        return self._outside_base

    def _build(self, progress: Progress, rank_progress: RankProgress, **objects: object) -> None:
        state: dict[str, object] = {_STATE: progress}
        if getattr(self._trainer.args, "sync_ref_model", False):  # TRL then updates that too
            state["ref_model"] = getattr(self._trainer, "ref_model", None) or {}
        keywords = {**self._keywords, **objects}
        keywords["state"] = self._beside_the_scripts("state", state)
        keywords["rank_state"] = self._beside_the_scripts(
            "rank_state", {_RANK_STATE: rank_progress}
        )
        super().__init__(self._directory_given, **keywords)

    def _beside_the_scripts(self, keyword: str, ours: Mapping[str, object]) -> object:
        """Return what the script passed as `keyword`, with our own objects added."""
        given = self._keywords.get(keyword, {})
        if not isinstance(given, Mapping):
            return given  # for the constructor to refuse
        if taken := given.keys() & ours.keys():
            raise CheckpointError(f"{keyword} cannot use {min(taken)!r}, which manage does.")
        return {**given, **ours}

    def _close_listener(self) -> None:
        if self._listener:
            self._listener.close()
            self._listener = None

    def _resume_with(self, arguments: _ResumeArguments) -> int:
        return super().resume(**arguments._asdict())

    def _source_for(self, resume_from_checkpoint: ResumeSource | bool) -> ResumeSource:
        if resume_from_checkpoint is False:
            self._require_new_run()
            return None  # a resume then finds nothing, and applies `init_from`
        in_output_dir = resume_from_checkpoint is True
        if not in_output_dir and resume_from_checkpoint not in (None, ""):
            return resume_from_checkpoint
        if self._scripts_resume.source not in (None, ""):
            return self._scripts_resume.source
        return self._ask_rank_zero(lambda: self._newest_of_trainers_own(in_output_dir))

    def _require_new_run(self) -> None:
        if self._keywords.get("write_on") == "node":
            has_a_folder = self._trainer.is_local_process_zero()
        else:
            has_a_folder = self._trainer.is_world_process_zero()
        own = self.checkpoints() if has_a_folder else []
        if paths := gather_object([info.path for info in own[-1:]]):
            raise ConflictError(
                f"resume_from_checkpoint=False asks for a new run, but there is one already, which "
                f"has reached {paths[0]}. To set its checkpoints aside, call restart() on the "
                "manager that manage returns, before train(). To continue it, drop the argument."
            )

    def _ask_rank_zero(self, find: Callable[[], T]) -> T:
        found = find() if self._trainer.is_world_process_zero() else None
        return cast(T, broadcast_object_list([found])[0])

    def _best_location(self) -> str | None:
        state = self._trainer.state
        metric = best_metric(self._trainer)
        own = self.best(metric) if metric else None
        if metric and own and own.metrics[metric] == state.best_metric:
            return own.path  # the folder may have moved since Trainer noted it

        # What Trainer has noted may be from the run that this one continues.
        noted: str | None = state.best_model_checkpoint
        if noted and not (own and self._is_ours(noted)):
            if self._exists(noted):
                return noted
            warn("best-checkpoint-gone", f"The best checkpoint, {noted}, is gone.")
        return own.path if own else None

    def _is_ours(self, location: str) -> bool:
        number = names.number_of(location.rpartition("/")[2])
        return number is not None and mask_urls(location) == mask_urls(self.location_of(number))

    def _exists(self, location: str) -> bool:
        folder, name = open_parent(location, self._options_for(location))
        return name in folder.items()

    def _newest_of_trainers_own(self, in_output_dir: bool) -> str | None:
        """Return the newest finished `checkpoint-STEP/`, unless the run has checkpoints of ours."""
        folders = [self._run_folder]
        if in_output_dir and self._trainer.args.output_dir:
            folders.append(open_folder(self._trainer.args.output_dir))
        found = []
        for folder in folders:
            for name, item in folder.items().items():
                match = _TRAINERS_FOLDER.fullmatch(name)
                if match and item.is_folder:
                    found.append((int(match[1]), folder.locate(name)))
        if not found or self.checkpoints():
            return None

        for _, location in sorted(found, reverse=True):
            if "trainer_state.json" in open_folder(location, self._options_for(location)).sizes():
                return location
            warn(
                "trainer-folder-unfinished",
                f"Passing over {location}: it has no trainer_state.json.",
            )
        return None

    def _options_for(self, location: Location) -> Mapping[str, object]:
        places = [self._directory_given, self._keywords.get("mirror")]
        return options_for(location, places, self._keywords.get("storage_options"))


def _names(given: Iterable[str]) -> tuple[str, ...]:
    if isinstance(given, str):
        return (given,)
    return tuple(given)
