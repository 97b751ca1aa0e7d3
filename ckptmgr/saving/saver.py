"""Takes every rank through a save: arrive, capture, plan, write; then retention."""

import secrets
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from time import perf_counter
from typing import NamedTuple

from ckptmgr.archive.metadata import Metadata, Ranking
from ckptmgr.catalog.folders import RunFolders
from ckptmgr.catalog.names import file_name, number_of
from ckptmgr.catalog.position import Position, Tracker
from ckptmgr.config import policy
from ckptmgr.config.manager import CheckpointConfig
from ckptmgr.distributed import Coordinator
from ckptmgr.distributed.transfers import Transfer, TransferPlan, needs_relay, relay_device
from ckptmgr.errors import CheckpointError, RankError
from ckptmgr.logs import log
from ckptmgr.objects.registry import Registry
from ckptmgr.objects.step_watch import StepWatch
from ckptmgr.saving.assembly import Assembler
from ckptmgr.saving.plan import Layout, Mode
from ckptmgr.saving.staging import Staging
from ckptmgr.saving.stopping import Stopping
from ckptmgr.saving.writer import Write, probe
from ckptmgr.stats import CheckpointStats, OnStats, report
from ckptmgr.storage import Folder, open_folder
from ckptmgr.storage.base import one_writer_only
from ckptmgr.threads import Background, collector_paused
from ckptmgr.versions import library_versions


class Request(NamedTuple):
    """The arguments of one save."""

    number: int
    metrics: Mapping[str, object] | None = None
    name: str | None = None
    mirror: bool = True


class _Destination(NamedTuple):
    """What rank 0 has decided about a save."""

    url: str
    location: str
    file: str
    metadata: Metadata


class Saver:
    """Writes a run's checkpoints, one at a time."""

    def __init__(
        self,
        config: CheckpointConfig,
        registry: Registry,
        coordinator: Coordinator,
        folders: RunFolders,
        tracker: Tracker,
        on_stats: OnStats | None,
    ) -> None:
        self._config, self._registry, self._coordinator = config, registry, coordinator
        self._folders, self._tracker, self._on_stats = folders, tracker, on_stats
        self.assembler = Assembler(config, registry, coordinator)
        self.staging = Staging(config, registry, coordinator, folders.history.folder)
        self.stopping = Stopping(config, coordinator, folders)
        self.background = Background()
        self.steps = StepWatch(registry)
        self.is_settled = True
        """Whether all ranks know that no save is still running."""
        self._last: Request | None = None
        self.cost_s = 0.0
        """About how long a save blocks training."""
        self._before: Position | None = None  # restored if the running save fails
        self._has_failed = False
        self._shared_folder: Folder | None = None

    def save(self, request: Request) -> str:
        """Save on every rank together, and return the file's location."""
        stopping, (number, _, name, mirror) = self.stopping, request
        with self._coordinator.call(f"save({number}{'' if name is None else f', name={name!r}'})"):
            location = self._save(request)
            stopping.has_waited = False
            stopping.note_call(ended=True)
            # A stop is checked for afterwards, so that this save also answers a signal that came
            # while it ran. A named save does not count: a requeued job would not resume it, and it
            # may hold weights that were swapped in for the moment.
            if name is None and stopping.is_asked():
                if self._folders.mirror and not mirror:
                    self._save(request._replace(mirror=True))
                self.settle()
                stopping.complete()
        return location

    def settle(self) -> None:
        """Wait for the other ranks and for the running save, and raise its error on every rank."""
        self._arrive(None)

    def conclude_run(self, latest: Request | None) -> None:
        """Save the last N given to `maybe_save` if unsaved, or the last save if it is gone."""
        saved, last = self._tracker.position.number, self._last
        is_unsaved = latest is not None and (saved is None or saved < latest.number)
        request = latest if is_unsaved or last is None else last
        with self._coordinator.phase("look for the last checkpoint") as phase:
            is_gone = False
            if last and not is_unsaved and last.number == saved and self._coordinator.is_leader:
                is_gone = file_name(saved) not in self._folders.history.folder.sizes()
            found = phase.reduce((is_gone, self.steps.has_moved()), _any_of)
        is_gone, has_moved = found.value
        if request is None:
            return
        if is_gone:
            self._coordinator.warn(
                "checkpoint-gone",
                f"{file_name(request.number)} is gone, so the state is saved again.",
            )
        if has_moved and (latest or is_gone):
            number = max(request.number, saved or 0)
            location = self.save(Request(number, name=f"after-{number}"))
            self._coordinator.warn(
                "trained-after-last-n",
                f"Training went on after N={number}, so the last state is in {location}, which "
                "resume() does not pick by itself. Call maybe_save before you leave the loop.",
            )
        elif is_unsaved or is_gone:
            self.save(request)

    def warn_unranked(self, metrics: Mapping[str, float]) -> None:
        """Say, once for each cause, that `metrics` has no score."""
        metric = self._config.ranking.metric
        cause = "is NaN" if metric in metrics else f"is not among the metrics {sorted(metrics)}"
        if policy.warns_of_unscored(self._config.keep):
            message = f"The score {metric!r} {cause}. Such a checkpoint never ranks as best."
            self.assembler.warn_once(message)

    def _save(self, request: Request) -> str:
        config, coordinator, tracker = self._config, self._coordinator, self._tracker
        started = perf_counter()
        destination = self._arrive(request)
        assert destination
        metadata = destination.metadata
        tracker.position = tracker.position._replace(run_id=metadata.run_id)  # even if this fails
        is_alone = coordinator.size == 1 and not config.sharded
        mode: Mode = "sharded" if config.sharded else "main" if is_alone else config.write_on
        folder, pool = self._folder_for(destination.url, mode), self.staging.pool()
        reuses = any(each.folder.reuses_chunks for each in self._folders.histories)
        layout = Layout(folder.chunk_size, mode, coordinator.leaders, reuses and not config.sharded)
        with collector_paused():
            assembly = self.assembler.assemble(request.number, layout, pool)
            transfer = self._transfer(assembly.plan.transfers, assembly.is_new_plan)
            write = Write(
                *(assembly, mode, self._folders, folder),
                *(destination.file, metadata, pool, config.check_finite),
            )
            is_deferred = config.async_save and assembly.fits_memory
            if is_deferred:
                with coordinator.phase("snapshot", has_collectives=True):
                    write.snapshot(transfer)
                self.is_settled = False
            elif config.async_save:
                pool.clear()
                if coordinator.rank == 0:
                    message = "Host memory cannot hold a copy of the state, so saving blocks."
                    self.assembler.warn_once(message)
            del assembly  # the background must not keep the live tensors from being freed
            blocked_s = perf_counter() - started if is_deferred else None
            on_commit = partial(self._committed, destination, started, blocked_s)
            if not is_deferred:
                write.run(coordinator, transfer, on_commit)
            elif mode in ("all", "sharded") or coordinator.is_leader:
                ranks = coordinator.background if mode in ("all", "sharded") else None
                call = f"the background write of {destination.file}"
                self.background.start(partial(_run_alone, write, ranks, call, on_commit))
            del write  # or the garbage collector would look through all that it holds
        cost_s = perf_counter() - started
        self.cost_s = (cost_s + (self.cost_s or cost_s)) / 2
        if request.name is None:
            self._before, self._last = tracker.position, request
            self.steps.note()
            record = metadata.ranking.record if metadata.ranking else None
            tracker.advance(tracker.position._replace(number=request.number, record=record))
        if not is_deferred:
            self._conclude()
        return destination.location

    def _arrive(self, request: Request | None) -> _Destination | None:
        """Wait for the save in flight. Given a request, have rank 0 decide on the next file."""
        coordinator = self._coordinator
        try:
            with coordinator.phase("arrive") as phase:
                try:
                    self.background.wait()
                except Exception:
                    self._has_failed = True
                    raise
                destination = phase.broadcast(request and self._destination(request))
                failed = phase.reduce(self._has_failed or None, bool)
        except RankError:  # the ranks may be out of step, so the next call deals with any failure
            raise
        except CheckpointError as error:
            with coordinator.phase("recover") as phase:
                failed = phase.reduce(self._has_failed or None, bool)
            self._note_failure(failed.value)
            if not (failed.value and request and request.name is None and self.stopping.is_asked()):
                raise
            log.warning("An earlier save failed, and the one for this stop goes ahead. %s", error)
            return self._arrive(request)
        self._note_failure(failed.value)
        self.is_settled = True
        self._conclude()
        return destination.value

    def _note_failure(self, has_failed: bool) -> None:
        """If the save that was in flight has failed on any rank, the run is where it was before."""
        if has_failed:
            self._tracker.position = self._before or self._tracker.position
            self._before, self._has_failed = None, False

    def _conclude(self) -> None:
        """Prune each node's disk. That must wait until every node has committed."""
        before, self._before = self._before, None
        if before is not None and len(self._coordinator.leaders) > 1:
            self._folders.prune()

    def _destination(self, request: Request) -> _Destination | None:
        file, history = file_name(request.number, request.name), self._folders.history
        if self._config.write_on == "all" and not history.folder.takes_many_writers:
            raise one_writer_only(history.folder.url)
        self._tracker.check_save(number_of(file))
        if self._coordinator.is_leader:
            history.precheck(request.number, file)
        if self._coordinator.rank != 0:
            return None
        metrics, numbered = policy.check_metrics(request.metrics), request.name is None
        position, keep, ranking = self._tracker.position, self._config.ranking, None
        if keep.metric:
            score = policy.score(keep, metrics) if numbered else None
            record = score if policy.beats(keep, score, position.record) else position.record
            ranking = Ranking.of(self._config.keep, record)
            if numbered and score is None:
                self.warn_unranked(metrics)
        metadata = Metadata(
            number=request.number,
            metrics=metrics,
            ranking=ranking,
            run_id=position.run_id or secrets.token_hex(16),
            generation=position.generation,
            local_only=not request.mirror,
            origin=position.origin,
            world_size=self._coordinator.size,
            versions=library_versions(),
        )
        return _Destination(history.folder.url, history.folder.locate(file), file, metadata)

    def _folder_for(self, url: str, mode: Mode) -> Folder:
        """Return the folder that this rank writes to. Where all ranks write, it is rank 0's."""
        folder = self._folders.history.folder
        if mode in ("all", "sharded") and self._shared_folder is None:
            if folder.url != url:
                folder = open_folder(url, self._config.storage_options)
            if mode == "all" and folder.needs_probe:
                probe(self._coordinator, folder)
            self._shared_folder = folder
        return self._shared_folder or folder

    def _transfer(self, plan: TransferPlan, is_new: bool) -> Transfer:
        coordinator = self._coordinator
        if not (plan.is_collective and needs_relay(coordinator)):
            return Transfer(coordinator, plan)
        with coordinator.phase("find the relay") if is_new else nullcontext():
            relay = relay_device(coordinator, self._registry.device())
        return Transfer(coordinator, plan, relay)

    def _committed(
        self, destination: _Destination, started: float, blocked_s: float | None, size: int
    ) -> None:
        total_s = perf_counter() - started
        self.stopping.note_save(total_s)
        if len(self._coordinator.leaders) == 1 and number_of(destination.file) is not None:
            self._folders.prune()
        if self._coordinator.rank == 0:
            stats = CheckpointStats(
                action="save",
                number=destination.metadata.number or 0,
                path=destination.location,
                size=size,
                blocked_s=perf_counter() - started if blocked_s is None else blocked_s,
                total_s=total_s,
            )
            report(stats, self._on_stats)


def _any_of(found: dict[int, tuple[bool, bool]]) -> list[bool]:
    return [any(column) for column in zip(*found.values(), strict=True)]


def _run_alone(
    write: Write, ranks: Coordinator | None, call: str, on_commit: Callable[[int], object]
) -> None:
    """Write a snapshot without using the training thread or its process group."""
    coordinator = ranks or Coordinator(solo=True)
    with coordinator.call(call):
        write.run(coordinator, Transfer(coordinator, TransferPlan()), on_commit)
