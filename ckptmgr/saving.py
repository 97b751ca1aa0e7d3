"""The path of a save: objects, plain data, chunks, storage; then retention."""

import platform
from collections.abc import Mapping
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np
import torch

from ckptmgr import policy
from ckptmgr.archive.buffers import BufferPool
from ckptmgr.archive.metadata import Metadata, Ranking
from ckptmgr.archive.writer import ArchiveWriter
from ckptmgr.catalog.names import file_name, number_of
from ckptmgr.errors import CheckpointError, log
from ckptmgr.run import Progress, Run
from ckptmgr.state.pickling import pickle_data, to_bytes
from ckptmgr.state.registry import EXTRAS, unowned_parameters
from ckptmgr.state.unpickling import from_bytes
from ckptmgr.threads import Background


def check_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    """Return metrics as floats. A value of None counts as absent."""
    if not isinstance(metrics, Mapping | None):
        raise CheckpointError(
            f"metrics must map names to numbers, as in {{'val_loss': 0.5}}; got {metrics!r}."
        )
    result = {}
    for name, value in (metrics or {}).items():
        try:
            if not isinstance(name, str) or isinstance(value, str | bytes):
                raise TypeError
            if value is not None:
                result[name] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            raise CheckpointError(
                f"metrics[{name!r}] is a {type(value).__name__}. Each metric must be one number "
                "under a string; put anything else in state."
            ) from None
    return result


@cache
def library_versions() -> dict[str, str]:
    """Return the versions that a file records."""
    try:
        own = version("ckptmgr")
    except PackageNotFoundError:  # run from a source tree
        own = "unknown"
    python = platform.python_version()
    return {"ckptmgr": own, "python": python, "torch": torch.__version__, "numpy": np.__version__}


class Saver:
    """Writes a run's checkpoints, one at a time."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._pool = BufferPool()
        self.background = Background()
        self._before: Progress | None = None  # what stands if the save in flight fails
        self._warned: set[str] = set()

    def save(self, number: int, metrics: Mapping[str, Any] | None, name: str | None) -> str:
        """Save on every rank together, and return the file's location."""
        run, team = self._run, self._run.team
        call = f"save({number})" if name is None else f"save({number}, name={name!r})"
        self.settle(call)
        data: dict[str, Any] = {}

        def plan() -> tuple[Metadata, str, str] | None:
            file = file_name(number, name)
            if team.writes:
                run.history.precheck(number, file)
            if team.rank != 0:
                return None
            metadata = self._metadata(number, check_metrics(metrics), numbered=name is None)
            return metadata, file, run.history.folder.locate(file)

        def capture() -> Any:
            # On every rank, since a `state_dict` may need the others to take part.
            own = run.registry.capture_rank()
            data.update(run.registry.capture_shared(number))
            if team.rank == 0:
                for message in unowned_parameters(data):
                    self._warn_once(message)
            return own if team.size == 1 else to_bytes(own)

        def write() -> None:
            if team.writes:
                states = [ranks[rank] for rank in range(team.size)]
                data[EXTRAS]["ranks"] = states if team.size == 1 else [*map(from_bytes, states)]
                self._write(data, file, metadata)

        metadata, file, location = team.agree(call, plan)[0]
        ranks = team.agree(call, capture, for_writers=True)
        team.agree(call, write)
        if name is None:
            self._before = run.progress
            record = metadata.ranking.record if metadata.ranking else None
            run.advance(run.progress._replace(number=number, record=record))
        if not run.config.async_save:
            self._conclude(call)
        return location

    def settle(self, call: str) -> None:
        """Wait for the save in flight, and raise its error on every rank."""
        try:
            self._run.team.agree(call, self.background.wait)
        except CheckpointError:
            self._run.progress, self._before = self._before or self._run.progress, None
            raise
        self._conclude(call)

    def release(self) -> None:
        """Free the staging buffers."""
        self._pool.clear()

    def _conclude(self, call: str) -> None:
        """Every writer has committed, which is what nodes wait for before they prune."""
        run, team = self._run, self._run.team
        before, self._before = self._before, None
        if before is not None and len(team.writers) > 1:
            team.agree(call, lambda: run.history.prune(run.config.keep) if team.writes else None)

    def _metadata(self, number: int, metrics: dict[str, float], numbered: bool) -> Metadata:
        run, keep = self._run, self._run.config.keep
        ranking = None
        if keep.metric:
            score = policy.score(keep, metrics) if numbered else None
            record = (
                score if policy.beats(keep, score, run.progress.record) else run.progress.record
            )
            ranking = Ranking(metric=keep.metric, mode=keep.mode, record=record)
            if numbered and score is None:
                self.warn_unranked(metrics)
        return Metadata(
            number=number,
            metrics=metrics,
            ranking=ranking,
            origin=run.progress.origin,
            world_size=run.team.size,
            versions=library_versions(),
        )

    def warn_unranked(self, metrics: Mapping[str, float]) -> None:
        """Say, once for each cause, that `metrics` has no score."""
        metric = self._run.config.keep.metric
        cause = "is NaN" if metric in metrics else f"is not among the metrics {sorted(metrics)}"
        self._warn_once(f"The score {metric!r} {cause}. Such a checkpoint never ranks as best.")

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)

    def _write(self, data: dict[str, Any], file: str, metadata: Metadata) -> None:
        records, allocator = pickle_data(data)
        writer = ArchiveWriter(records, metadata, self._run.history.folder, self._pool, allocator)
        store = partial(self._store, writer, file, metadata)
        if self._run.config.async_save:
            writer.snapshot()
            self.background.start(store)
        else:
            store()

    def _store(self, writer: ArchiveWriter, file: str, metadata: Metadata) -> None:
        run, history = self._run, self._run.history
        with history.folder.create(file, writer.size) as upload:
            writer.write(upload)
            history.commit(upload, file, writer.size, metadata)
        if run.team.rank == 0:
            log.info("Saved %s (%.1f MB).", history.folder.locate(file), writer.size / 1e6)
        if len(run.team.writers) == 1 and number_of(file) is not None:
            history.prune(run.config.keep)
