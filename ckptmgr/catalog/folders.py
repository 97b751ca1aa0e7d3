"""The locations that hold one run: a rank's own folder, and the mirror."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, Protocol

from ckptmgr.catalog.history import History
from ckptmgr.catalog.listing import CatalogEntry, CheckpointInfo, scan
from ckptmgr.catalog.mirror import Mirror
from ckptmgr.catalog.position import Position
from ckptmgr.catalog.scores import Scores
from ckptmgr.catalog.tombstones import EVERY_GENERATION, Tombstone
from ckptmgr.config import policy
from ckptmgr.config.manager import CheckpointConfig
from ckptmgr.errors import CheckpointError, StorageError
from ckptmgr.logs import warn
from ckptmgr.storage import open_folder, options_for, same_folder


class Process(Protocol):
    """This process, as one of the ranks."""

    @property
    def rank(self) -> int:
        """Its rank. Rank 0 feeds the mirror."""

    @property
    def is_leader(self) -> bool:
        """Whether it is responsible for its folder: lists it, commits to it and prunes it."""


class Alone(NamedTuple):
    """A process that has no other ranks."""

    rank: int = 0
    is_leader: bool = True


class RunFolders:
    """One rank's view of where its run is stored. Building one touches no storage."""

    def __init__(self, config: CheckpointConfig, process: Process) -> None:
        self._config = config
        self.process = process
        self.history = History(open_folder(config.directory, config.storage_options))
        self.mirror: Mirror | None = None
        if config.mirror:
            folder = open_folder(config.mirror, self.options_for(config.mirror))
            if same_folder(folder, self.history.folder):
                raise CheckpointError(f"The mirror must be another location than {folder.url}.")
            self.mirror = Mirror(self.history, folder, config.keep)
        self._superseded_ids: Collection[str | None] = ()

    @property
    def has_copies(self) -> bool:
        """Whether the run lies in several locations, of which one may be out of date."""
        return self.mirror is not None or self._config.write_on == "node"

    @property
    def fed_mirror(self) -> Mirror | None:
        """The mirror, on the one rank that feeds it."""
        return self.mirror if self.process.rank == 0 else None

    @property
    def histories(self) -> list[History]:
        """The folders that this rank is responsible for, the mirror first."""
        mirror = self.fed_mirror
        histories = [mirror.history] if mirror else []
        if self.process.is_leader:
            histories.append(self.history)
        return histories

    def options_for(self, location: object) -> Mapping[str, object]:
        """Return `storage_options`, unless they are meant for another kind of store."""
        config = self._config
        return options_for(location, [config.directory, config.mirror], config.storage_options)

    def adopt(
        self,
        files: Mapping[str, CatalogEntry],
        position: Position,
        unusable: Mapping[str, str],
        superseded_ids: Collection[str | None],
    ) -> None:
        """Take over the `files` in this rank's folder, after a resume at `position`.

        The next commit moves each `unusable` file to a subfolder with the label that it maps to.
        `superseded_ids` are the write ids, in any location, that a rollback or restart left over.
        """
        self._superseded_ids = superseded_ids
        self.history.adopt(files, position.number, position.run_id, unusable)

    def checkpoints(self) -> list[CheckpointInfo]:
        """Return the numbered checkpoints committed so far, here or in the mirror, in order."""
        scores = Scores()
        files = [*scan(self.history.folder, scores).values()]
        if self.mirror:
            try:
                files += scan(self.mirror.history.folder, scores).values()
            except StorageError as error:
                warn("mirror-left-out", f"Leaving out the mirror. {error}")
        found = [file.scored(scores).info(file.number) for file in files if file.number is not None]
        infos: dict[int, CheckpointInfo] = {}
        for info in sorted(found, key=lambda info: (info.number, bool(info.problem))):
            if info.write_id not in self._superseded_ids:
                infos.setdefault(info.number, info)
        return list(infos.values())

    def best(self, metric: str | None = None) -> CheckpointInfo | None:
        """Return the best committed checkpoint by one of `keep`'s metrics, by default the first."""
        keep = policy.ranking(self._config.keep, metric)
        if metric not in (None, keep.metric):
            raise CheckpointError(
                f"No rule says whether a low or a high {metric!r} is best. Add one to keep, as in "
                f"Keep(best=1, metric={metric!r}, mode='min'), or use find_checkpoint with a mode."
            )
        if keep.metric is None:
            raise CheckpointError("best() needs a metric: pass keep=Keep(metric='val_loss').")
        infos = {info.number: info for info in self.checkpoints()}
        order = policy.ranked(keep, {number: info.metrics for number, info in infos.items()})
        return infos[order[0]] if order else None

    def publish(self, damaged: Collection[CatalogEntry]) -> None:
        """Start to mirror the file just committed, and restore `damaged` files from the mirror."""
        if self.fed_mirror:
            self.fed_mirror.offer()
            self.fed_mirror.repair(damaged)

    def prune(self) -> None:
        """Apply retention to this rank's own folder."""
        if self.fed_mirror:
            self.fed_mirror.prune_source()
        elif self.process.is_leader:
            self.history.prune(self._config.keep)

    def make_room(self) -> bool:
        """Free what retention and the sweep allow on a full disk, and tell whether any was freed.

        Call it only while no rank is writing.
        """
        if not self.process.is_leader:
            return False
        before = self.history.folder.file_names()
        mirror = self.fed_mirror

        def has_freed() -> bool:
            return bool(before - self.history.folder.file_names())

        self.history.clear_litter()
        self.prune()
        if mirror is None or has_freed():
            return has_freed()
        return mirror.release_space() or has_freed()

    def run_ids(self) -> set[str | None]:
        """Pause the mirror, and return the runs that a rollback or restart needs tombstones for."""
        if self.fed_mirror:
            self.fed_mirror.pause()
        if not self.has_copies:
            return set()
        return {file.run_id for each in self.histories for file in scan(each.folder).values()}

    def set_aside(
        self, history: History, above: int | None, run_ids: Iterable[str | None], generation: int
    ) -> None:
        """Move one folder's checkpoints after N=`above`, or all of them, into a subfolder."""
        history.set_aside(above)
        for run_id in filter(None, run_ids):
            if above is None:
                Tombstone(run_id, EVERY_GENERATION, 0).write(history.folder)
            else:
                Tombstone(run_id, generation, above + 1).write(history.folder)

    def begin_again(self) -> None:
        """Forget the run's checkpoints, which a restart has set aside."""
        self.history.adopt({}, None)
        if self.mirror:
            self.mirror.begin(None, {})
