"""Takes every rank through a resume: open, plan, verify, check, load."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

from ckptmgr.catalog import CheckpointInfo, names
from ckptmgr.catalog.folders import RunFolders
from ckptmgr.catalog.listing import CatalogEntry
from ckptmgr.catalog.position import Tracker
from ckptmgr.config.manager import CheckpointConfig
from ckptmgr.distributed import Coordinator
from ckptmgr.distributed.coordinator import Phase, Result
from ckptmgr.errors import (
    CheckpointError,
    DamagedError,
    MismatchError,
    NotFoundError,
    StorageError,
    join_truncated,
)
from ckptmgr.formats import open_checkpoint
from ckptmgr.frozen.base import FrozenBase
from ckptmgr.loading.choice import Adoption, Candidate, FolderView, ResumeSource, RunListing
from ckptmgr.loading.drift import drift
from ckptmgr.loading.fetch import Fetch
from ckptmgr.loading.foreign import ForeignReader, Translation
from ckptmgr.loading.restore import Restore
from ckptmgr.loading.selection import RankStates, for_rank, select
from ckptmgr.logs import log
from ckptmgr.objects import digests, stages
from ckptmgr.objects.frozen import hash_shards
from ckptmgr.objects.handlers.modules import ModuleHandler
from ckptmgr.objects.metadata import RankState, Saved
from ckptmgr.objects.registry import EXTRAS, Registry
from ckptmgr.serialization.lazy import read
from ckptmgr.serialization.unpickling import untrusted
from ckptmgr.stats import CheckpointStats, OnStats, report
from ckptmgr.storage import open_parent
from ckptmgr.threads import collector_paused
from ckptmgr.versions import library_versions

_MOST_LISTINGS = 20


class Options(NamedTuple):
    """The arguments of one resume."""

    source: ResumeSource = None
    skip: Collection[str] = ()
    allow_missing: Collection[str] = ()
    trust: bool = False
    needs_mirror: bool = False
    start: int | None = None


class _Opened(NamedTuple):
    candidate: Candidate
    file: CatalogEntry
    number: int
    data: dict[Any, Any]
    """The checkpoint's dict without the per-rank state, which is sent to each rank separately."""
    translation: Translation | None


class Resume:
    """One call of `resume` or `rollback`, made on every rank together."""

    def __init__(
        self,
        config: CheckpointConfig,
        registry: Registry,
        coordinator: Coordinator,
        folders: RunFolders,
        tracker: Tracker,
        options: Options,
    ) -> None:
        self._config, self._registry, self._coordinator = config, registry, coordinator
        self._folders, self._tracker, self._options = folders, tracker, options
        self._foreign = ForeignReader(registry, options.skip, options.allow_missing)
        self._started = perf_counter()
        self._listings = 0
        self._failure: tuple[Candidate, CheckpointError] | None = None

    def restore(self, on_stats: OnStats | None, base: FrozenBase) -> CheckpointInfo | None:
        """Restore the checkpoint that the source stands for. Return None for a new run."""
        info = None
        while info is None:
            with collector_paused():
                info = self._try_next(base)
        if isinstance(info, Adoption):
            self._adopt(info)
            if self._options.start:
                self._coordinator.warn(
                    "start-without-source", "start= needs a source, so this run begins at N=0."
                )
            return None
        seconds = perf_counter() - self._started
        if self._coordinator.rank == 0:
            stats = CheckpointStats(
                action="resume",
                number=info.number,
                path=info.path,
                size=info.size,
                blocked_s=seconds,
                total_s=seconds,
            )
            report(stats, on_stats)
        return info

    def start_mirror(self) -> None:
        """Let the mirror catch up with what was resumed."""
        self._listing.start_mirror(self._adoption)

    def warn_if_forked(self) -> None:
        """Warn if what was restored is not where the folder's history ends."""
        if self._coordinator.rank == 0:
            self._listing.warn_if_forked(self._tracker.position.number)

    def _try_next(self, base: FrozenBase) -> CheckpointInfo | Adoption | None:
        """Load the next candidate. Return None if it failed, and for a new run the `Adoption`."""
        with ExitStack() as stack:
            fetch = Fetch(self._coordinator, self._registry.device())
            opened, ranks, is_staged = self._open(stack, fetch, base)
            if isinstance(opened, _Opened) and self._load(stack, fetch, opened, ranks, is_staged):
                return opened.file.info(opened.number)
        return opened if isinstance(opened, Adoption) else None

    def _list(self) -> RunListing:
        self._listings += 1
        self._listing = RunListing(self._folders, self._config.ranking)
        if self._options.needs_mirror:
            self._listing.refuse_outage(f"rollback({self._options.source})")
        return self._listing

    def _next_candidate(self, views: Mapping[int, FolderView]) -> Candidate | None:
        """On rank 0, deal with the last candidate's failure, and choose the next."""
        if self._failure is None:
            self._listing.choose(self._options.source, views)
        elif self._was_pruned(self._failure[0]):
            self._list().choose(self._options.source, views)
        elif isinstance(self._failure[1], DamagedError):
            self._listing.reject(*self._failure)  # type: ignore[arg-type]
        else:
            raise self._failure[1]
        return self._listing.candidate()

    def _was_pruned(self, candidate: Candidate) -> bool:
        """Tell whether another process has deleted a checkpoint since it was listed."""
        can_list_again = len(self._coordinator.leaders) == 1 and self._listings < _MOST_LISTINGS
        if candidate.is_outside or not can_list_again:
            return False
        folder, name = open_parent(
            candidate.location, self._folders.options_for(candidate.location)
        )
        with suppress(NotFoundError), folder.open(name):
            return False
        return True

    def _open(
        self, stack: ExitStack, fetch: Fetch, base: FrozenBase
    ) -> tuple[object, RankStates, bool]:
        """Return the next candidate, its failure, or for a new run the `Adoption`."""
        coordinator, candidate = self._coordinator, None
        is_main, by_node = coordinator.rank == 0, len(coordinator.leaders) > 1
        if by_node:
            with coordinator.phase("choose") as phase:
                view = None if self._listings else self._list().view
                chosen = phase.reduce(view, self._next_candidate)
            candidate = chosen.value
        with coordinator.phase("open") as phase:
            survey = base.survey_as_built(phase)
            if not self._listings:
                self._list()
            if is_main and not by_node:
                candidate = self._next_candidate({})
            found: object = None
            ranks = None
            if candidate is None and is_main:
                found = self._listing.adoption(None)
            elif candidate and candidate.home.rank == coordinator.rank:
                try:
                    found, ranks = self._read_tree(stack, fetch, candidate)
                except (DamagedError, NotFoundError, StorageError) as error:
                    found = candidate, error
            outcome = phase.reduce(found, lambda some: next(iter(some.values())))
            own = phase.scatter(ranks, partial(_deal_states, coordinator.size))
            members = stages.members_of(self._registry) if coordinator.size > 1 else {}
            staged = phase.reduce(stages.key_digests(members), stages.differ)
        base.record(survey)
        if type(outcome.value) is tuple:
            self._failure = outcome.value
        return outcome.value, own.value, staged.value

    def _read_tree(
        self, stack: ExitStack, fetch: Fetch, candidate: Candidate
    ) -> tuple[_Opened, list[object]]:
        location, options = candidate.location, self._folders.options_for(candidate.location)
        reader = stack.enter_context(
            open_checkpoint(location, options, trust=self._options.trust, newest=True)
        )
        name, metadata = reader.location.rstrip("/").rpartition("/")[2], reader.metadata
        size = reader.size - sum(metadata.shards.values() if metadata else ())
        file = CatalogEntry(name, reader.location, size, reader.write_id, metadata)
        data, translation = reader.tree, None
        is_numbered = not candidate.is_outside and names.number_of(name) is not None
        start = None if is_numbered else self._options.start
        if metadata is None or metadata.number is None:
            data, translation = self._foreign.translate(reader, start, is_numbered)
        elif reader.unknown:
            raise CheckpointError(untrusted(reader.location, reader.unknown))
        elif start is not None and candidate.is_outside:
            data = {**data, "epoch": start - 1}
        number = _number_in(data, file, is_inside=not candidate.is_outside)
        data = _numbered(fetch, data, reader.size)
        return _Opened(candidate, file, number, data, translation), data[EXTRAS].pop("ranks", [])

    def _load(
        self, stack: ExitStack, fetch: Fetch, opened: _Opened, ranks: RankStates, is_staged: bool
    ) -> bool:
        """Load an opened checkpoint, unless it proves damaged or gone. Tell whether it was."""
        coordinator, (candidate, file, number, data, translation) = self._coordinator, opened
        elsewhere = stages.held_elsewhere(coordinator, self._registry) if is_staged else {}
        restore, warnings = Restore(self._registry, file.path, self._options.skip), list[str]()
        optional = {*self._options.allow_missing}
        try:
            with coordinator.phase("plan", has_collectives=True) as phase:
                if translation:
                    self._foreign.fit(data, translation, file.path, warnings)
                    optional.update(translation.never_saved)
                elif coordinator.rank != candidate.home.rank:
                    self._offer_to_read(stack, fetch, file)
                selection = select(
                    self._registry, data, ranks, file.path, self._options.skip, optional, elsewhere
                )
                fetch.plan(phase, candidate.home.rank, restore, selection.found)
                frozen = self._hash_frozen_shards(phase, selection.found)
                resumed, is_main = (candidate, file, number), coordinator.rank == 0
                adoption = phase.broadcast(self._listing.adoption(resumed) if is_main else None)
                left_out = phase.broadcast(
                    [*selection.left_out, *(translation or Translation()).dropped]
                )
            fetch.verify()
        except (DamagedError, NotFoundError, StorageError) as error:
            self._failure = candidate, error.with_traceback(None)
            return False
        if coordinator.rank == 0:
            self._listing.warn_of_fallback(file.path)
        for name, handler in self._registry.handlers.items():
            if isinstance(handler, ModuleHandler):
                handler.digests = {
                    key: d for (owner, key), d in frozen.value.items() if owner == name
                }
        fetch.load(self._tracker.loading)
        self._adopt(adoption.value, left_out.value)
        if coordinator.rank == 0:
            for message in (*warnings, *selection.warnings, *restore.warnings):
                log.warning("%s", message)
            self._warn_of_drift(file, data.get("args"))
        return True

    def _hash_frozen_shards(
        self, phase: Phase, found: Mapping[str, Saved]
    ) -> Result[dict[tuple[str, str], str]]:
        """Have the ranks add up the digests of the sharded parameters that were left out."""
        hashes: dict[tuple[str, str], digests.Hashes] = {}
        for name, (_, metadata) in found.items():
            handler, left_out = self._registry.handlers[name], metadata.get("frozen")
            if left_out and isinstance(handler, ModuleHandler):
                hashes |= {
                    (name, k): h for k, h in hash_shards(left_out, handler.live_state()).items()
                }
        return phase.reduce(hashes or None, digests.join)

    def _offer_to_read(self, stack: ExitStack, fetch: Fetch, file: CatalogEntry) -> None:
        """If all ranks are to read, open the checkpoint. A rank that cannot is sent its values."""
        if file.shards or self._config.write_on == "all":
            with suppress(CheckpointError):
                options = self._folders.options_for(file.path)
                reader = stack.enter_context(open_checkpoint(file.path, options))
                if reader.write_id == file.write_id:
                    _numbered(fetch, reader.tree, reader.size)

    def _adopt(self, adoption: Adoption, left_out: Collection[str] = ()) -> None:
        self._adoption = adoption
        self._listing.adopt(adoption)
        self._tracker.resume_at(adoption.position, left_out)

    def _warn_of_drift(self, file: CatalogEntry, saved_args: object) -> None:
        args, size = self._registry.args, self._coordinator.size
        if found := drift(file.metadata, saved_args, args, library_versions(), size):
            log.warning(
                "Since %s was saved, things have changed: %s.", file.path, join_truncated(found, 50)
            )


def _numbered(fetch: Fetch, data: Mapping[Any, object], size: int) -> dict[object, Any]:
    """Return a checkpoint's dict for all ranks. Its `args` are read now, to be compared."""
    numbered = fetch.number({key: value for key, value in data.items() if key != "args"}, size)
    args = {"args": read(data["args"])} if "args" in data else {}
    return {**numbered, **args, EXTRAS: dict(numbered.get(EXTRAS) or {})}


def _deal_states(world_size: int, found: dict[int, list[RankState]]) -> list[RankStates]:
    saved = next(iter(found.values()), [])
    return [for_rank(saved, rank, world_size) for rank in range(world_size)]


def _number_in(data: object, file: CatalogEntry, is_inside: bool) -> int:
    """Return a file's N."""
    in_name = names.number_of(file.name)
    number = data.get("epoch", in_name) if isinstance(data, Mapping) else None
    if type(number) is not int:
        raise MismatchError(
            f"Cannot resume {file.path}: it has no whole number under 'epoch'. To begin a new run "
            "from its weights, pass it as init_from=, or to load_weights."
        )
    if is_inside and in_name not in (None, number):
        raise MismatchError(
            f"{file.path} holds epoch {number}, not {in_name}. Rename it to "
            f"{names.file_name(number)}, or move it out of the folder."
        )
    return number
