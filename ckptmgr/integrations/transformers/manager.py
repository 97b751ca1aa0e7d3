"""The manager that `manage` returns, and the checkpoints that a Trainer asks it for."""

import glob
import re
import signal
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast
from uuid import uuid4

from accelerate.utils import broadcast_object_list
from torch.distributed.tensor import DTensor
from transformers import Trainer

from ckptmgr.catalog import CheckpointInfo, names
from ckptmgr.config.manager import read_config
from ckptmgr.errors import CheckpointError, MismatchError
from ckptmgr.integrations.transformers.progress import Progress, RankProgress
from ckptmgr.loading.choice import ResumeSource
from ckptmgr.logs import log
from ckptmgr.manager import CheckpointManager
from ckptmgr.secrets import mask_urls
from ckptmgr.storage import Location, open_folder, open_parent, options_for
from ckptmgr.weights import load_weights

# The first is also the name that a Trainer's own trainer_state.json is read under.
_STATE, _RANK_STATE = "trainer_state", "trainer_rank"


def best_metric(trainer: Trainer) -> str | None:
    """Return the key of `metric_for_best_model` among an evaluation's metrics."""
    name = trainer.args.metric_for_best_model
    return name and f"eval_{name.removeprefix('eval_')}"


class TrainerManager(CheckpointManager):
    """A Trainer has no optimizer until it trains, so this manager is built anew at that point.

    Before then it holds only the model. It still reports mistakes in the policy, and can list,
    restart or roll back the run.
    """

    def __init__(self, trainer: Trainer, directory: Location, keywords: Mapping[str, Any]) -> None:
        self._trainer, self._directory_given, self._keywords = trainer, directory, keywords
        self._run_folder = open_folder(directory, self._options_for(directory))
        self._request: dict[str, Any] = {"source": None, "skip": [], "allow_missing": []}
        self._train_resumed_from: CheckpointInfo | None = None
        policy = {"directory": directory, "stop_signals": keywords.get("stop_signals")}
        self._stop_signals = read_config(policy).stop_signals
        self._build(Progress(trainer), RankProgress(), model=trainer.model)
        # A stop signal that comes before the rebuilding would be forgotten, so this notes it too.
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
        trust: bool = False,
    ) -> int:
        """Restore the model now, and have `train` resume all else with the same arguments."""
        skip, allow_missing = ([n] if isinstance(n, str) else [*n] for n in (skip, allow_missing))
        request: dict[str, Any] = {"source": source, "allow_missing": allow_missing, "trust": trust}
        request["start"] = start
        later = ["optimizer", "scheduler", "scaler", _STATE, _RANK_STATE]
        number = super().resume(**request, skip=[*skip, *later])
        self._request = request | {"skip": skip}
        return number

    def close(self) -> None:
        if listener := self._listener:
            self._listener = None
            listener.close()
        super().close()

    def carry(self, progress: Progress, rank_progress: RankProgress) -> None:
        """Begin afresh with the objects that the Trainer has now."""
        trainer = self._trainer
        super().close()
        self._build(
            progress,
            rank_progress,
            model=trainer.model_wrapped,
            optimizer=trainer.optimizer,
            scheduler=trainer.lr_scheduler,
            scaler=trainer.accelerator.scaler,
        )
        if listener := self._listener:
            if listener.maybe_save(0):
                signal.raise_signal(signal.Signals[self._stop_signals[0]])
            self._listener = None
            listener.close()

    def resume_training(self, source: ResumeSource | bool) -> None:
        """Resume what `resume_from_checkpoint` stands for."""
        request, in_output_dir = dict(self._request), source is True
        if not isinstance(source, bool) and source not in (None, ""):
            request["source"] = source
        if request["source"] in (None, ""):
            request["source"] = self._ask_rank_zero(lambda: self._trainers_own(in_output_dir))
        request["allow_missing"] = [*request["allow_missing"], "scaler", _RANK_STATE]
        try:
            super().resume(**request)
        except MismatchError:
            # The number of ranks may have changed. If the cause is another, this raises it again.
            request["skip"] = [*request["skip"], _RANK_STATE]
            super().resume(**request)
        self._train_resumed_from = super().resumed_from

    def location_of(self, number: int) -> str:
        """Return where checkpoint N is written."""
        return self._run_folder.locate(names.file_name(number))

    def find_best(self) -> str | None:
        """Return the location of the weights that `load_best_model_at_end` should load."""
        return self._ask_rank_zero(self._best_location)

    def load_model(self, location: str) -> None:
        """Put a checkpoint's weights into the Trainer's model."""
        model, options = self._trainer.model_wrapped, self._options_for(location)
        # One rank alone cannot check the sharded parameters that `skip_frozen` has left out.
        frozen = [
            glob.escape(key.replace("_orig_mod.", ""))
            for key, value in model.state_dict(keep_vars=True).items()
            if isinstance(value, DTensor) and not value.requires_grad
        ]
        load_weights(model, location, ignore_missing=frozen, storage_options=options)

    def _build(self, progress: Progress, rank_progress: RankProgress, **objects: object) -> None:
        keywords, state = {**self._keywords, **objects}, dict[str, object]({_STATE: progress})
        if getattr(self._trainer.args, "sync_ref_model", False):  # TRL then updates that too
            state["ref_model"] = getattr(self._trainer, "ref_model", None) or {}
        for keyword, ours in ("state", state), ("rank_state", {_RANK_STATE: rank_progress}):
            if isinstance(given := keywords.get(keyword, {}), Mapping):  # or else it is refused
                if taken := given.keys() & ours.keys():
                    raise CheckpointError(
                        f"{keyword} cannot use {min(taken)!r}, which manage does."
                    )
                keywords[keyword] = {**given, **ours}
        super().__init__(self._directory_given, **keywords)

    def _ask_rank_zero(self, find: Callable[[], str | None]) -> str | None:
        found = find() if self._trainer.is_world_process_zero() else None
        return cast(str | None, broadcast_object_list([found])[0])

    def _best_location(self) -> str | None:
        state, metric = self._trainer.state, best_metric(self._trainer)
        noted: str | None = state.best_model_checkpoint
        own = self.best(metric) if metric else None
        if metric and own and own.metrics[metric] == state.best_metric:
            return own.path  # the folder may have moved since Trainer noted it
        # It may be from the run that this one continues.
        if noted and not (own and self._is_ours(noted)):
            if self._exists(noted):
                return noted
            log.warning("The best checkpoint, %s, is gone.", noted)
        return own.path if own else None

    def _is_ours(self, location: str) -> bool:
        number = names.number_of(location.rpartition("/")[2])
        return number is not None and mask_urls(location) == mask_urls(self.location_of(number))

    def _exists(self, location: str) -> bool:
        folder, name = open_parent(location, self._options_for(location))
        return name in folder.items()

    def _trainers_own(self, in_output_dir: bool) -> str | None:
        """Return the newest finished `checkpoint-STEP/`, unless the run has checkpoints of ours."""
        folders = [self._run_folder]
        if in_output_dir and self._trainer.args.output_dir:
            folders.append(open_folder(self._trainer.args.output_dir))
        found = [
            (int(match[1]), folder.locate(name))
            for folder in folders
            for name, item in folder.items().items()
            if item.is_folder and (match := re.fullmatch(r"checkpoint-([0-9]+)", name))
        ]
        for _, location in sorted(found, reverse=True) if found and not self.checkpoints() else ():
            options = self._options_for(location)
            if "trainer_state.json" in open_folder(location, options).sizes():
                return location
            log.warning("Passing over %s: it has no trainer_state.json.", location)
        return None

    def _options_for(self, location: Location) -> Mapping[str, object]:
        places = [self._directory_given, self._keywords.get("mirror")]
        return options_for(location, places, self._keywords.get("storage_options"))
