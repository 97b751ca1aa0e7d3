"""Metrics that were added to a checkpoint after its commit, in small files beside it.

Each `add_metrics` writes a file of its own that never changes. So two writers cannot lose each
other's metrics, a reader needs each file once, and two locations merge by copying what they lack.
"""

import json
import threading
import time
from collections.abc import Iterable
from functools import partial

from isal.isal_zlib import crc32
from pydantic import BaseModel, ConfigDict

from ckptmgr.archive.limits import MAX_METADATA_BYTES, check_limit
from ckptmgr.archive.sniffing import read_bytes
from ckptmgr.catalog import names
from ckptmgr.config.policy import Metrics
from ckptmgr.errors import CheckpointError, DamagedError, NotFoundError
from ckptmgr.logs import warn
from ckptmgr.storage import Folder
from ckptmgr.threads import run_parallel


class _ScoreFile(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings", defer_build=True)

    metrics: dict[str, float]


class Scores:
    """The added metrics that have been read so far, from any location. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._added: dict[str, dict[names.ScoreFile, Metrics]] = {}  # by write id
        self._merged: dict[str | None, Metrics] = {}
        self._unreadable: set[names.ScoreFile] = set()
        self._names: set[str] = set()

    @property
    def count(self) -> int:
        """How many score files have been read."""
        return len(self._names)

    def of(self, write_id: str | None) -> Metrics:
        """Return what was added to one checkpoint. Of two values for a name, the later counts."""
        return self._merged.get(write_id, {})

    def is_in_doubt(self, write_id: str | None) -> bool:
        """Tell whether a checkpoint has scores that could not be read."""
        return any(each.write_id == write_id for each in self._unreadable.copy())

    def read(self, folder: Folder, files: Iterable[str]) -> None:
        """Read the score files among `files` that are new. A bad one draws a warning."""
        new = names.scores(set(files) - self._names)
        reads = (partial(self._read, folder, name, key) for name, key in new.items())
        run_parallel(reads, folder.workers)

    def _read(self, folder: Folder, name: str, key: names.ScoreFile) -> None:
        try:
            metrics = _parse(read_scores(folder, name), folder.locate(name))
        except NotFoundError:  # pruned since the listing
            return
        except CheckpointError as error:
            if key not in self._unreadable:
                warn(
                    "unreadable-scores",
                    f"Leaving out some scores, and keeping their checkpoint. {error}",
                )
            self._unreadable.add(key)
            return
        with self._lock:
            added = self._added.setdefault(key.write_id, {})
            added[key] = metrics
            merged: dict[str, float] = {}
            for each in sorted(added):
                merged.update(added[each])
            self._merged[key.write_id] = merged
            self._unreadable.discard(key)
            self._names.add(name)


def write_scores(folder: Folder, file: str, write_id: str, metrics: Metrics) -> str:
    """Put `metrics` beside a checkpoint, and return the new file's name."""
    data = _ScoreFile(metrics=dict(metrics)).model_dump_json().encode()
    check_limit(folder.locate(file), "its added metrics' size", len(data), MAX_METADATA_BYTES)
    beside = folder.file_names(prefix=names.companion_prefix(file, write_id))
    earlier = names.scores(beside).values()
    # Sort after the earlier files, even if the machine that wrote them had a faster clock.
    stamp = max([time.time_ns() // 1000, *(key.stamp + 1 for key in earlier)])
    name = names.ScoreFile(write_id, stamp, crc32(data)).name(file)
    if not names.scores([name]):
        raise CheckpointError(f"{folder.locate(file)} has no valid write id to bind scores to.")
    put_small_file(folder, name, data)
    return name


def read_scores(folder: Folder, name: str) -> bytes:
    """Return a score file's bytes, checked against the CRC-32 in its name."""
    with folder.open(name) as file:
        data = read_bytes(file, 0, MAX_METADATA_BYTES + 1)
    if crc32(data) != names.scores([name])[name].crc:
        raise _damaged(folder.locate(name))
    return data


def put_small_file(folder: Folder, name: str, data: bytes) -> None:
    """Write a file whose name determines its contents, so that replacing it is harmless."""
    step = folder.chunk_size(len(data))
    with folder.create(name, len(data)) as upload:
        for offset in range(0, len(data), step):
            upload.write(memoryview(data)[offset : offset + step], offset)
        upload.commit(replace=True)


def _parse(data: bytes, location: str) -> Metrics:
    try:
        return _ScoreFile.model_validate(json.loads(data)).metrics
    except (ValueError, RecursionError):
        raise _damaged(location) from None


def _damaged(location: str) -> DamagedError:
    return DamagedError(
        f"{location} is damaged: it is not what add_metrics wrote. Delete it, and add the scores "
        "again."
    )
