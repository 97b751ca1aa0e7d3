"""Takes every rank through a save. `Saver.save` shows the whole sequence."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import NamedTuple

from ckptmgr.archive.metadata import Ranking
from ckptmgr.catalog.names import number_of
from ckptmgr.catalog.position import Position
from ckptmgr.distributed import Coordinator
from ckptmgr.distributed.exchange import Routes, exchanging
from ckptmgr.distributed.routes import JobGroup
from ckptmgr.errors import CheckpointError, RankError
from ckptmgr.index.entries import JobIndex
from ckptmgr.logs import Notice, OnlyOnce, warn
from ckptmgr.ranks.stale import Originals
from ckptmgr.run import Run
from ckptmgr.saving.assembly import Assembler, Assembly
from ckptmgr.saving.checkpoint import CheckpointWrite, Shares
from ckptmgr.saving.destination import Destination, Destinations, SaveRequest, unranked
from ckptmgr.saving.layout import Layout
from ckptmgr.saving.plan import WritePlan, plan_shard, plan_write
from ckptmgr.saving.staging import Staging
from ckptmgr.stats import CheckpointStats, OnStats, report
from ckptmgr.storage import Folder
from ckptmgr.threads import Background, collector_paused


class _Arrival(NamedTuple):
    destination: Destination | None
    is_stopping: bool
    """Whether any rank has cause to stop."""


@dataclass(frozen=True)
class _LastPlan:
    index: JobIndex
    is_background: bool
    plan: WritePlan


class Saver:
    """Writes a run's checkpoints, one at a time."""

    def __init__(
        self, run: Run, staging: Staging, originals: Originals, on_stats: OnStats | None
    ) -> None:
        self._config = run.config
        self._registry = run.registry
        self._coordinator = run.coordinator
        self._folders = run.folders
        self._tracker = run.tracker
        self._links = run.links
        self._staging = staging
        self._on_stats = on_stats
        self._destinations = Destinations(run)
        self._assembler = Assembler(run, originals)
        self._background = Background()
        self._last_plan: _LastPlan | None = None
        self._before: Position | None = None  # restored if the running save fails
        self._has_failed = False
        self.warnings = OnlyOnce()
        self.is_idle = True
        """Whether all ranks know that no save is still running."""
        self.cost_s = 0.0
        """About how long a save blocks training."""
        self.longest_s: float | None = None
        """On a leader, the longest that a save has taken until it was durable."""
        self.local_keys: list[str] = []
        """On rank 0, the model's keys that were experts' in the last save."""

    @property
    def is_busy(self) -> bool:
        """Whether this rank is still at work on a background save."""
        return self._background.busy

    @property
    def has_error(self) -> bool:
        """Whether a background save has failed here, and no call has raised that yet."""
        return self._background.failed

    def save(self, request: SaveRequest, wants_to_stop: Callable[[], bool]) -> str:
        """Save on every rank together, and return the file's location.

        If any rank `wants_to_stop`, the save blocks, and an earlier one's failure does not stop it.
        """
        started = perf_counter()
        destination, is_stopping = self._arrive(request, wants_to_stop)
        assert destination is not None
        self._tracker.name_run(destination.metadata.run_id)
        layout = destination.layout
        folder = self._destinations.folder_for(destination)
        wants_background = self._config.async_save and not is_stopping

        with collector_paused():
            assembly = self._assembler.assemble(request.number, layout, folder.chunk_size)
            self._warn(request, destination, assembly.notices)
            self.local_keys = assembly.local_keys
            plan = self._plan(assembly, layout, folder, wants_background)
            routes = self._open_routes(plan)
            shares = Shares.live(plan, assembly.tensors, self._staging.pool())
            write = CheckpointWrite(
                destination, self._folders, folder, assembly.tail, self._config.check_finite
            )
            copies = self._snapshot(shares, routes) if wants_background else None
            if copies is None:  # so the save blocks
                on_commit = partial(self._committed, destination, started, None)
                write.run(self._coordinator, shares, routes, on_commit)
            else:
                on_commit = partial(self._committed, destination, started, perf_counter() - started)
                self._write_in_background(write, copies, on_commit)
            del assembly, shares, write  # or the garbage collector would look through all they hold

        self._note_cost(perf_counter() - started)
        if request.name is None:
            self._advance(request.number, destination.metadata.ranking)
        if copies is None:
            self._prune_nodes()
        return destination.location

    def wait(self) -> None:
        """Wait for the other ranks and for the running save, and raise its error on every rank."""
        self._arrive(None, lambda: False)

    def wait_alone(self) -> None:
        """Wait for this rank's part of the running save, without holding a phase."""
        self._background.wait()

    def _arrive(self, request: SaveRequest | None, wants_to_stop: Callable[[], bool]) -> _Arrival:
        """Wait for the running save. Given a request, have rank 0 decide on the next file."""
        try:
            with self._coordinator.phase("arrive") as phase:
                self._wait_for_background()
                destination = phase.broadcast(
                    self._destinations.decide(request) if request else None
                )
                has_failed = phase.reduce(self._has_failed or None, bool)
                is_stopping = phase.reduce(wants_to_stop() or None, bool)
        except RankError:  # the ranks may be out of step, so the next call deals with any failure
            raise
        except CheckpointError as error:
            with self._coordinator.phase("recover") as phase:
                has_failed = phase.reduce(self._has_failed or None, bool)
                is_stopping = phase.reduce(wants_to_stop() or None, bool)
            if not has_failed.value:
                raise
            self._go_back()
            if not is_stopping.value:
                raise
            warn(
                "earlier-save-failed",
                f"An earlier save failed, and the one for this stop goes ahead. {error}",
            )
            return self._arrive(request, wants_to_stop)
        if has_failed.value:
            self._go_back()
        self.is_idle = True
        self._prune_nodes()
        return _Arrival(destination.value, is_stopping.value)

    def _wait_for_background(self) -> None:
        try:
            self._background.wait()
        except Exception:
            self._has_failed = True
            raise

    def _note_cost(self, blocked_s: float) -> None:
        earlier_s = self.cost_s or blocked_s
        self.cost_s = (blocked_s + earlier_s) / 2

    def _advance(self, number: int, ranking: Ranking | None) -> None:
        """Move the run to N=`number`, though a background save may yet fail."""
        self._before = self._tracker.position
        record = ranking.record if ranking else None
        self._tracker.advance(self._before._replace(number=number, record=record))

    def _go_back(self) -> None:
        """The running save has failed on some rank, so the run is where it was before that."""
        self._tracker.position = self._before or self._tracker.position
        self._before = None
        self._has_failed = False

    def _prune_nodes(self) -> None:
        """Prune each node's disk. That must wait until every node has committed."""
        has_saved = self._before is not None
        self._before = None
        if has_saved and len(self._coordinator.leaders) > 1:
            self._folders.prune()

    def _warn(self, request: SaveRequest, destination: Destination, notices: list[Notice]) -> None:
        if self._coordinator.rank == 0:
            if request.name is None:
                self.warnings.warn(unranked(self._config, destination.metadata.metrics))
            self.warnings.warn(notices)

    def _plan(
        self, assembly: Assembly, layout: Layout, folder: Folder, wants_background: bool
    ) -> WritePlan:
        """Return this rank's plan. The last one serves as long as the index stays the same."""
        index = assembly.index
        is_background = wants_background and not self._links.has_failed
        last = self._last_plan
        if last is not None and last.index is index and last.is_background == is_background:
            return last.plan
        rank = self._coordinator.rank
        main = plan_write(index, layout, rank, assembly.chunk_bytes, is_background=is_background)
        shard = plan_shard(index, rank, folder.chunk_size) if layout.mode == "sharded" else None
        self._last_plan = _LastPlan(index, is_background, WritePlan(main, shard))
        return self._last_plan.plan

    def _open_routes(self, plan: WritePlan) -> Routes:
        if not plan.main.needs_exchange:
            return Routes()
        self._links.connect(self._coordinator)
        if self._links.is_connected:
            return Routes(links=self._links)
        with self._coordinator.phase("find the relay"):
            job = JobGroup(self._coordinator, self._registry.device())
        return Routes(job=job)

    def _snapshot(self, shares: Shares, routes: Routes) -> Shares | None:
        """Copy what a background write needs. Return None if any rank lacks the memory."""
        if routes.job is None:
            copies = self._copy_own_values(shares)
        else:
            copies = self._copy_whole_chunks(shares, routes)
        self._staging.pool().clear()  # free the buffers that were prepared but are not needed
        if copies is None and self._coordinator.rank == 0:
            text = "Host memory cannot hold a copy of the state, so saving blocks."
            self.warnings.warn([Notice("no-room-for-snapshot", text)])
        return copies

    def _copy_own_values(self, shares: Shares) -> Shares | None:
        with self._coordinator.phase("snapshot") as phase:
            fits = self._staging.has_room(shares.snapshot_bytes)
            copies = shares.snapshot() if fits else None
            all_fit = phase.reduce(fits, lambda each: all(each.values()))
        return copies if all_fit.value else None

    def _copy_whole_chunks(self, shares: Shares, routes: Routes) -> Shares | None:
        """No other thread may use the job's own group, so the exchange cannot wait until later."""
        plan = shares.main.plan
        needed = len(plan.chunks or ()) * plan.file.chunk_bytes
        needed += shares.shard.snapshot_bytes if shares.shard else 0
        with self._coordinator.phase("look for memory") as phase:
            fits = self._staging.has_room(needed, is_only_writer=self._config.write_on == "main")
            all_fit = phase.reduce(fits, lambda each: all(each.values()))
        if not all_fit.value:
            return None
        with exchanging(self._coordinator, "snapshot", routes) as (_, exchange):
            main = shares.main.gather(exchange)
            shard = shares.shard.snapshot() if shares.shard else None
        return Shares(main, shard)

    def _write_in_background(
        self, write: CheckpointWrite, copies: Shares, on_commit: Callable[[int], object]
    ) -> None:
        """Write a snapshot without using the training thread or its process group."""
        self.is_idle = False
        needs_exchange = copies.main.plan.needs_exchange
        if needs_exchange or write.destination.layout.mode in ("all", "sharded"):
            coordinator = self._coordinator.background
        elif self._coordinator.is_leader:
            coordinator = Coordinator(solo=True)
        else:
            return
        routes = Routes(links=self._links) if needs_exchange else Routes()

        def run() -> None:
            with coordinator.call(f"the background write of {write.destination.file}"):
                write.run(coordinator, copies, routes, on_commit)

        self._background.start(run)

    def _committed(
        self, destination: Destination, started: float, blocked_s: float | None, size: int
    ) -> None:
        total_s = perf_counter() - started
        self.longest_s = max(self.longest_s or 0, total_s)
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
