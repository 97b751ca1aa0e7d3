"""Decides whether a save may go ahead, what its metadata says, and where each rank writes."""

import secrets
from collections.abc import Mapping
from typing import NamedTuple

from ckptmgr.archive.metadata import FORMAT_VERSION, Metadata, Ranking
from ckptmgr.catalog.names import file_name, number_of
from ckptmgr.config import policy
from ckptmgr.config.manager import CheckpointConfig
from ckptmgr.logs import Notice
from ckptmgr.provenance import launch_without
from ckptmgr.run import Run
from ckptmgr.saving.layout import Layout, WriteMode
from ckptmgr.saving.probe import probe
from ckptmgr.storage import Folder, open_folder
from ckptmgr.storage.base import one_writer_only
from ckptmgr.versions import library_versions


class SaveRequest(NamedTuple):
    """The arguments of one save."""

    number: int
    metrics: Mapping[str, object] | None = None
    name: str | None = None
    mirror: bool = True


class Destination(NamedTuple):
    """What rank 0 has decided about a save."""

    url: str
    """Of rank 0's folder."""
    location: str
    file: str
    metadata: Metadata
    layout: Layout


class Destinations:
    """Works out each save's destination."""

    def __init__(self, run: Run) -> None:
        self._config = run.config
        self._coordinator = run.coordinator
        self._folders = run.folders
        self._tracker = run.tracker
        self._shared_folder: Folder | None = None

    def decide(self, request: SaveRequest) -> Destination | None:
        """Raise if this rank must refuse a save. On rank 0, return its destination."""
        file = file_name(request.number, request.name)
        history = self._folders.history
        if self._config.write_on == "all" and not history.folder.takes_many_writers:
            raise one_writer_only(history.folder.url)
        self._tracker.check_save(number_of(file))
        if self._coordinator.is_leader:
            history.precheck(request.number, file)
        if self._coordinator.rank != 0:
            return None
        location = history.folder.locate(file)
        return Destination(
            history.folder.url, location, file, self._metadata(request), self._layout()
        )

    def folder_for(self, destination: Destination) -> Folder:
        """On every rank, return the folder that it writes to. If all write, that is rank 0's."""
        folder = self._folders.history.folder
        mode = destination.layout.mode
        if mode not in ("all", "sharded"):
            return folder
        if self._shared_folder is None:
            if folder.url != destination.url:
                folder = open_folder(destination.url, self._config.storage_options)
            if mode == "all" and folder.needs_probe:
                probe(self._coordinator, folder)
            self._shared_folder = folder
        return self._shared_folder

    def _layout(self) -> Layout:
        coordinator = self._coordinator
        if self._config.sharded:
            return Layout("sharded", coordinator.size)
        mode: WriteMode = self._config.write_on if coordinator.size > 1 else "main"
        reuses_chunks = any(each.folder.reuses_chunks for each in self._folders.histories)
        return Layout(mode, coordinator.size, coordinator.leaders, is_stable=reuses_chunks)

    def _metadata(self, request: SaveRequest) -> Metadata:
        position = self._tracker.position
        metrics = policy.check_metrics(request.metrics)
        return Metadata(
            format=FORMAT_VERSION,
            number=request.number,
            metrics=metrics,
            ranking=self._ranking(metrics if request.name is None else {}),
            run_id=position.run_id or secrets.token_hex(16),
            generation=position.generation,
            local_only=not request.mirror,
            origin=position.origin,
            launch=launch_without(self._config.storage_options),
            world_size=self._coordinator.size,
            versions=library_versions(),
        )

    def _ranking(self, metrics: Mapping[str, float]) -> Ranking | None:
        keep = self._config.ranking
        if keep.metric is None:
            return None
        record = self._tracker.position.record
        score = policy.score(keep, metrics)
        if policy.beats(keep, score, record):
            record = score
        return Ranking.of(self._config.keep, record)


def unranked(config: CheckpointConfig, metrics: Mapping[str, float]) -> list[Notice]:
    """Return a warning if `metrics` lacks the score that the run expects."""
    keep = config.ranking
    if policy.score(keep, metrics) is not None or not policy.warns_of_unscored(config.keep):
        return []
    cause = "is NaN" if keep.metric in metrics else f"is not among the metrics {sorted(metrics)}"
    text = f"The score {keep.metric!r} {cause}. Such a checkpoint never ranks as best."
    return [Notice("no-score", text)]
