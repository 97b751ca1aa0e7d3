"""`CheckpointManager`, the one object that owns a run's save and resume policy.

It builds the parts, and orders the calls. A save itself is `Saver.save` in `saving/saver.py`, and a
resume is `resume` in `loading/resume.py`.
"""

import operator
import os
import sys
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self

import torch

from ckptmgr.catalog import CheckpointInfo
from ckptmgr.catalog.folders import RunFolders
from ckptmgr.catalog.position import Position, Tracker
from ckptmgr.config.export import ExportConfig
from ckptmgr.config.manager import CheckpointConfig, read_config
from ckptmgr.config.policy import Every, Keep
from ckptmgr.config.weights import InitFrom
from ckptmgr.distributed import Coordinator, is_distributed
from ckptmgr.distributed.routes import Links
from ckptmgr.errors import CheckpointError
from ckptmgr.frozen.base import FrozenBase
from ckptmgr.loading.request import (
    ResumeRequest,
    ResumeSource,
    read_request,
)
from ckptmgr.loading.resume import Resumed, report_stats, resume, start_mirror, warn_if_forked
from ckptmgr.loading.rewind import set_aside
from ckptmgr.objects.deepspeed.progress import Accumulation
from ckptmgr.objects.extras.tracking import Extras
from ckptmgr.objects.registry import Registry
from ckptmgr.objects.step_watch import StepWatch
from ckptmgr.provenance import this_launch
from ckptmgr.ranks.stale import Originals
from ckptmgr.ranks.stored import only_rank_0s
from ckptmgr.run import Run
from ckptmgr.saving.destination import SaveRequest
from ckptmgr.saving.saver import Saver
from ckptmgr.saving.staging import Staging
from ckptmgr.schedule.ending import Ending, final_save
from ckptmgr.schedule.schedule import Schedule
from ckptmgr.schedule.signals import StopSignals
from ckptmgr.schedule.stopping import Stopping
from ckptmgr.stats import OnStats
from ckptmgr.storage import Location
from ckptmgr.storage.reach import Reach
from ckptmgr.weights.loading import initialize

if TYPE_CHECKING:
    from ckptmgr.deploy import Artifact

Modules = torch.nn.Module | Mapping[str, torch.nn.Module] | Sequence[torch.nn.Module]


class CheckpointManager:
    """Saves and resumes one training run, on one process or under `torchrun`.

    Every checkpoint has a number N: the 0-based index of the last finished epoch or step.

    In a distributed job, every rank must make every call except `checkpoints` and `best`. Only rank
    0's directory, metrics and clock are used. Building a manager writes nothing.

    Args:
        directory: The run's folder, as a path or fsspec URL.
        model: A module, or a list or dict of modules. It may be wrapped in DDP, FSDP, tensor
            parallelism, `torch.compile` or activation checkpointing. A DeepSpeed engine brings its
            optimizer, scheduler and counts along.
        optimizer: An optimizer or an object that wraps one, or a list or dict of optimizers.
        scheduler: A learning-rate scheduler, in the same forms as `optimizer`.
        scaler: A gradient scaler, in the same forms.
        loss_balancer: An object that weighs several losses, in the same forms.
        model_ema: A weight average: a copy of the model, an `AveragedModel`, or the EMA of timm,
            ema-pytorch, torch_ema or diffusers.
        state: Further objects by name. They need no `state_dict`, and are restored in place. Each
            rank gets back what it had.
        rank_state: Objects that must never go to another rank, so that a resume on another number
            of ranks raises. The global random streams are always included.
        args: The run's settings. They are recorded with secrets masked, and never restored.
        keep: Which checkpoints to keep: one rule, or a list whose union is kept. By default, all.
        every: When `maybe_save` saves. By default that is for a stop signal or a deadline, or if
            there is neither, 30 minutes after the last save.
        async_save: Return from `save` once the state is copied, and write in the background.
        mirror: A second location that receives the checkpoints in the background.
        storage_options: Credentials and settings for the store. On S3 they have s3fs's names, such
            as `endpoint_url`, `key`, `secret`, `token`, `profile`, `client_kwargs`, `config_kwargs`
            and `s3_additional_kwargs`.
        write_on: Which ranks write. With `"main"`, rank 0 writes the file. With `"all"`, every rank
            writes and reads a share of it. With `"node"`, each node's first rank writes a whole
            copy to that node's own disk.
        sharded: Let each rank write its own shards, beside a small `checkpoint-N.pth` that lists
            them. All ranks must see the folder.
        skip_frozen: Leave out frozen parameters that have not changed since `resume`. The script
            must then load the same base weights before it resumes, or `resume` raises. `True` still
            stores sharded parameters, and `"all"` leaves those out too.
        exclude: Patterns such as `"model.cache*"`, for the keys and attributes that are neither
            saved nor restored.
        init_from: Weights that `resume` puts into the model and EMA if the run has no checkpoint: a
            location, or an `InitFrom` or mapping with `source` and `load_weights`' options.
        check_finite: Refuse a save with NaN or infinity in parameters, or NaN in optimizer state.
        stop_signals: Signals such as `["SIGTERM"]` that make the next `maybe_save` or `save` save
            durably and set `should_stop`.
        deadline: When the job will be killed, as a `datetime` or Unix time. It acts as a stop
            signal early enough for one more unit of work and a save.
        export: What `finish` exports. Mistakes in it are reported when the manager is built.
        on_stats: Called on rank 0 with the `CheckpointStats` of each save and resume. For a
            background save, that happens on the background thread.
        process_group: The ranks that share this manager. By default, all.
        solo: Act alone, though this process is part of a distributed job.
        timeout: Seconds to wait for a rank that does not arrive; 1800 by default. A rank that is
            busy inside a call of the manager never times out.
    """

    _FALLBACK_EVERY = Every(minutes=30)

    def __init__(
        self,
        directory: Location,
        *,
        model: Modules | None = None,
        optimizer: object = None,
        scheduler: object = None,
        scaler: object = None,
        loss_balancer: object = None,
        model_ema: object = None,
        state: Mapping[str, object] | None = None,
        rank_state: Mapping[str, object] | None = None,
        args: object = None,
        keep: Keep | Sequence[Keep] | None = None,
        every: Every | None = None,
        async_save: bool = False,
        mirror: Location | None = None,
        storage_options: Mapping[str, object] | None = None,
        write_on: Literal["main", "node", "all"] = "main",
        sharded: bool = False,
        skip_frozen: bool | Literal["all"] = False,
        exclude: str | Iterable[str] | None = None,
        init_from: Location | CheckpointInfo | InitFrom | Mapping[str, Any] | None = None,
        check_finite: bool = True,
        stop_signals: Iterable[str | int] | None = None,
        deadline: datetime | float | str | None = None,
        export: ExportConfig | Mapping[str, Any] | None = None,
        on_stats: OnStats | None = None,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        solo: bool = False,
        timeout: float | timedelta | None = None,
    ) -> None:
        config = read_config(
            {
                "directory": directory,
                "keep": keep,
                "every": every,
                "async_save": async_save,
                "storage_options": storage_options,
                "write_on": write_on,
                "sharded": sharded,
                "skip_frozen": skip_frozen,
                "exclude": exclude,
                "init_from": init_from,
                "check_finite": check_finite,
                "mirror": mirror,
                "stop_signals": stop_signals,
                "deadline": deadline,
                "export": export,
                "timeout": timeout,
            }
        )
        keywords = {
            "model": model,
            "optimizer": optimizer,
            "scheduler": scheduler,
            "scaler": scaler,
            "loss_balancer": loss_balancer,
            "model_ema": model_ema,
        }
        if config.init_from and model is None:
            raise CheckpointError("init_from needs a model to put the weights into: pass model=.")
        registry = Registry(keywords, state, rank_state, args)
        coordinator = Coordinator(
            process_group,
            solo=solo,
            timeout_s=config.timeout,
            policy=config.shared_policy(),
            by_node=config.write_on == "node",
        )
        if not (on_stats is None or callable(on_stats)):
            raise CheckpointError(f"on_stats must be a function, not {on_stats!r}.")
        self._config = config
        self._registry = registry
        self._coordinator = coordinator
        self._folders = RunFolders(config, coordinator)
        self._tracker = Tracker()
        self._on_stats = on_stats
        self._exporter = None
        if config.export:
            from ckptmgr.deploy.finish import Exporter  # only a run that exports pays for deploy/

            self._exporter = Exporter(
                config.export, config.keep, self._folders, coordinator, model, model_ema
            )
        self._extras = Extras(registry, config.exclude)
        self._unwatch_gradients = weakref.finalize(self, self._extras.gradients.detach)
        self._run = Run(
            config=config,
            registry=registry,
            extras=self._extras,
            frozen=FrozenBase(registry, config.skip_frozen, self._always_stored()),
            coordinator=coordinator,
            links=Links(),
            folders=self._folders,
            tracker=self._tracker,
            reach=Reach(),
        )
        self._originals = Originals(registry)
        self._steps = StepWatch(registry)
        self._accumulation = Accumulation(registry.engines())
        self._staging = Staging(self._run)
        self._saver = Saver(self._run, self._staging, self._originals, on_stats)
        signals = StopSignals(config.stop_signals)
        self._stopping = Stopping(self._run, self._saver, signals)
        self._schedule = Schedule(self._run, self._saver, self._stopping, self._FALLBACK_EVERY)
        self._restore_signals = weakref.finalize(self, signals.restore)
        self._stop_threads = weakref.finalize(self, self._schedule.stop)
        self._remove_hooks = weakref.finalize(self, self._steps.detach)
        self._resumed_from: CheckpointInfo | None = None
        self._last_save: SaveRequest | None = None
        self._closed = False
        if is_distributed() and not solo:
            self._originals.note()
        self._staging.warm(may_block=False)

    @classmethod
    def from_config(
        cls,
        config: CheckpointConfig | Mapping[str, Any] | str | os.PathLike[str],
        /,
        **keywords: Any,
    ) -> Self:
        """Build a manager from a `CheckpointConfig`, a mapping, or a TOML, YAML or JSON file.

        `keywords` are the constructor's: the objects to save, and any setting to override.
        Environment variables such as `CKPTMGR_KEEP__LAST` override a file, and keywords override
        both.
        """
        return cls(**(dict(read_config(config)) | keywords))

    @property
    def resumed_from(self) -> CheckpointInfo | None:
        """The checkpoint that was restored, or None."""
        return self._resumed_from

    @property
    def should_stop(self) -> bool:
        """Whether a stop signal or deadline has been answered by a save, so the loop should end."""
        return self._stopping.is_done

    def save(
        self,
        n: int,
        *,
        metrics: Mapping[str, Any] | None = None,
        name: str | None = None,
        mirror: bool = True,
    ) -> str:
        """Write `checkpoint-{n}.pth`, apply `keep`, and return the file's location.

        The file is durable on return, unless `async_save` is on. With `name`, the file is
        `checkpoint-{name}.pth` and replaces any earlier one of that name. Such a file is never
        pruned, and is resumed only if you pass its path. `mirror=False` keeps this checkpoint out
        of the mirror.

        Raises:
            DivergedError: If the state holds NaN or infinity; see `check_finite`.
            ConflictError: If the folder holds checkpoints that this save does not follow from.
        """
        self._require_open()
        self._stopping.note_call()
        return self._save(SaveRequest(_check_number(n), metrics, name, mirror))

    def maybe_save(self, n: int, *, metrics: Mapping[str, Any] | None = None) -> bool:
        """Save if `every`, a stop signal or the deadline says so, and return whether it did.

        `n` must rise from one call to the next.
        """
        self._require_open()
        number = _check_number(n)
        is_mid_step = self._accumulation.goes_on()
        self._accumulation.note()
        # A DeepSpeed engine is saved where its step ends, unless a score is for these very weights.
        if is_mid_step and not self._config.ranking.metric:
            self._schedule.put_off(number, metrics)
            self._steps.note()
            return False
        self._stopping.note_call()
        is_due = self._schedule.is_due(number, metrics)
        self._steps.note()
        if is_due:
            self._save(SaveRequest(number, metrics))
        return is_due

    def resume(
        self,
        source: ResumeSource = None,
        *,
        start: int | None = None,
        skip: Iterable[str] = (),
        allow_missing: Iterable[str] = (),
        settings: Literal["script", "checkpoint"] | None = None,
        trust: bool = False,
    ) -> int:
        """Restore all state, and return the next N: 0 for a new run.

        Args:
            source: A number, `CheckpointInfo`, path or URL, which may be another tool's checkpoint.
                By default, or given `""` or `"latest"`, the newest good checkpoint. A source
                outside the run's folder is loaded only until the run has a checkpoint of its own,
                so a requeued job can run the same command.
            start: The next N, for a `source` outside the run's folder. It overrides any N in that
                file, and is ignored once the run goes on from a checkpoint of its own.
            skip: Names of objects to leave as they are; `"rng"` is the global random streams.
            allow_missing: Names of objects that the file need not have, and key patterns such as
                `"model.head.*"` for tensors that are new, or have gained rows.
            settings: Who wins where the script has changed a setting, such as the learning rate.
                By default the script does, unless the number of ranks or a loader's length has
                changed too, or the file is another tool's.
            trust: Unpickle another tool's file in full, which runs whatever code it names.

        Raises:
            NotFoundError: If `source` does not exist.
            DamagedError: If `source` is damaged, or every checkpoint in the folder is.
            MismatchError: If the checkpoint does not fit the objects, which are left unchanged.
        """
        start = None if start is None else _check_number(start)
        self._note_new_objects()
        request = read_request(
            self._registry,
            source,
            skip=skip,
            allow_missing=allow_missing,
            settings=settings,
            trust=trust,
            start=start,
        )
        with self._call("resume()"):
            resumed = self._resume(request)
            warn_if_forked(resumed)
            start_mirror(self._run, resumed)
        return self._resumed_from.number + 1 if self._resumed_from else 0

    def rollback(
        self,
        n: int,
        *,
        skip: Iterable[str] = (),
        allow_missing: Iterable[str] = (),
        settings: Literal["script", "checkpoint"] | None = None,
    ) -> int:
        """Resume checkpoint `n`, move the later ones into a subfolder, and return the next N.

        Nothing moves unless `n` loads. The keywords are as for `resume`.
        """
        number = _check_number(n)
        self._note_new_objects()
        request = read_request(
            self._registry,
            number,
            skip=skip,
            allow_missing=allow_missing,
            settings=settings,
            is_rollback=True,
        )
        with self._call(f"rollback({number})"):
            resumed = self._resume(request)
            set_aside(self._run, above=number)
            start_mirror(self._run, resumed)
        return number + 1

    def restart(self) -> None:
        """Move every checkpoint into a subfolder, so that a new run can begin in the folder."""
        with self._call("restart()"):
            set_aside(self._run, above=None)
        self._folders.begin_again()
        # If an outside source was just resumed, the new run descends from it.
        position = self._tracker.position
        if position.number is not None:
            position = Position()
            self._resumed_from = None
        self._tracker.advance(position)
        self._schedule.start_from(self._resumed_from.number if self._resumed_from else None)

    def checkpoints(self) -> list[CheckpointInfo]:
        """Return the numbered checkpoints committed so far, here or in the mirror, in order."""
        return self._folders.checkpoints()

    def best(self, metric: str | None = None) -> CheckpointInfo | None:
        """Return the best committed checkpoint, or None if none has a score.

        `metric` must be one that a rule of `keep` names. By default it is the first.
        """
        return self._folders.best(metric)

    def wait(self) -> None:
        """Wait until the last save is durable and in the mirror, and raise its error if not."""
        if not self._closed:
            self._drain("wait()")

    def close(self) -> None:
        """Wait as `wait` does, then free the buffers and restore the earlier signal handlers.

        Closing twice is harmless.
        """
        try:
            if not self._closed and self._coordinator.joined:
                if sys.exception() is not None:  # as in a `finally`: the others may never come
                    self._coordinator.hurry()
                self._drain("close()")
        finally:
            self._release()

    def finish(self) -> "dict[str, Artifact]":
        """End training: save the last N given to `maybe_save` if unsaved, wait, export and close.

        Return the artifacts by format. If it fails, the manager stays open, so the call can be
        tried again. After a stop signal it exports nothing.
        """
        if self._closed or not (self._coordinator.joined or self._exporter):
            self.close()
            return {}
        if self.should_stop:
            if self._ending().is_unsaved:
                self._save_what_is_left()
            self.close()
            return {}
        self._save_what_is_left()
        self._staging.release()  # the model's copy needs the room
        artifacts = self._exporter.export(self._tracker.position.number) if self._exporter else {}
        if artifacts and self._saver.local_keys:
            text = only_rank_0s("the model", self._saver.local_keys)
            self._coordinator.warn("rank-0-weights", text)
        self._release()
        return artifacts

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            return self.close()
        # The other ranks may never arrive, so this holds no phase with them.
        try:
            self._coordinator.hurry()
            self._saver.wait_alone()
        except Exception:  # it has been logged, and must not hide the error that is on its way
            if isinstance(error, SystemExit) and not error.code:
                raise
        finally:
            self._release()
        return None

    def _always_stored(self) -> Collection[str]:
        """Return the model's keys that `skip_frozen` must not leave out. It is for subclasses."""
        return ()

    def _require_open(self) -> None:
        if self._closed:
            raise CheckpointError("This manager is closed. Build a new one, and call resume().")

    @contextmanager
    def _call(self, name: str) -> Iterator[None]:
        """Enclose a call that every rank makes, with no save in flight."""
        self._require_open()
        with self._coordinator.call(name):
            if not self._saver.is_idle:
                self._saver.wait()
            yield

    def _save(self, request: SaveRequest) -> str:
        number = request.number
        name = request.name
        stopping = self._stopping
        # A named save does not answer a stop: a requeued job would not resume it, and it may hold
        # weights that were swapped in for the moment.
        if name is not None:
            with self._coordinator.call(f"save({number}, name={name!r})"):
                location = self._saver.save(request, wants_to_stop=lambda: False)
                stopping.note_save()
            return location
        with self._coordinator.call(f"save({number})"):
            location = self._saver.save(request, stopping.is_pending)
            stopping.note_save()
            self._last_save = request
            self._steps.note()
            stopping.stop_if_asked(request)  # afterwards, so that a signal during the save counts
        return location

    def _ending(self) -> Ending:
        saved = self._tracker.position.number
        return Ending(self._schedule.latest, self._last_save, saved, self._steps.has_moved())

    def _save_what_is_left(self) -> None:
        with self._call("finish()"):
            self._tracker.check_save(None)
            request = final_save(self._run, self._ending())
            if request is not None:
                self._save(request)
            self._drain("finish()")

    def _drain(self, call: str) -> None:
        with self._coordinator.call(call):
            self._saver.wait()
            if self._folders.mirror:
                with self._coordinator.phase("wait for the mirror"):
                    if mirror := self._folders.fed_mirror:
                        # A stop has had its wait for the mirror, and the job's time is running out.
                        mirror.wait(0 if self._stopping.has_waited else None)

    def _note_new_objects(self) -> None:
        """Before a resume, take in what the script has added to its objects and containers."""
        self._registry.refresh(is_resume=True)
        self._extras.refresh(is_resume=True)

    def _resume(self, request: ResumeRequest) -> Resumed:
        self._staging.release()  # the file needs the room
        if self._coordinator.rank == 0:
            this_launch()  # now, before the code is edited during a long run
        resumed = resume(self._run, request)
        report_stats(self._run, resumed, self._on_stats)
        self._resumed_from = resumed.info
        if resumed.info is None and self._config.init_from:
            initialize(self._run, self._config.init_from, request.skip)
        self._schedule.start_from(resumed.info.number if resumed.info else None)
        self._accumulation.note()
        if self._coordinator.size > 1:
            self._originals.note()
        self._staging.warm(may_block=True)
        self._stopping.note_return()
        return resumed

    def _release(self) -> None:
        self._closed = True
        self._stop_threads()
        self._restore_signals()
        self._remove_hooks()
        self._unwatch_gradients()
        if not self._saver.is_busy:
            self._run.links.close()
        self._staging.release()


def _check_number(n: int) -> int:
    with suppress(TypeError):
        if not isinstance(n, bool) and (number := operator.index(n)) >= 0:
            return number
    raise CheckpointError(f"N must be the 0-based index of a finished epoch or step, not {n!r}.")
