"""The two phases of a save that put every rank's state together as one checkpoint."""

import os
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

from ckptmgr import devices
from ckptmgr.archive.reader import PICKLE
from ckptmgr.distributed.phases import Phase, Result
from ckptmgr.formats.shards import commit_records
from ckptmgr.index.entries import JobIndex, TensorEntry, TensorIndex, Tensors
from ckptmgr.index.shards import held_by
from ckptmgr.logs import Notice
from ckptmgr.objects.capture import Capture
from ckptmgr.objects.registry import FILE_KEYS, OWN_KEY
from ckptmgr.ranks.comparison import Compared, Comparison
from ckptmgr.ranks.reports import Report, Requests, Summary, digest_of, requests_for
from ckptmgr.ranks.stale import Originals
from ckptmgr.ranks.view import RankView
from ckptmgr.run import Run
from ckptmgr.saving.finite import check_finite
from ckptmgr.saving.layout import ChunkSize, Layout, chunk_bytes_for, main_entries, stored_shards
from ckptmgr.serialization.pickling import pickle_tree

Tail = Callable[[], Mapping[str, bytes]]
"""Returns the records that follow the tensors. It uses no live object, so any thread may run it."""


@dataclass(frozen=True)
class Assembly:
    """What one rank needs in order to write its share of a checkpoint."""

    index: JobIndex
    """It is the same object as in the last save, unless it has changed."""
    chunk_bytes: int
    tensors: Tensors
    tail: Tail | None
    """Only a leader has one."""
    notices: list[Notice]
    local_keys: list[str]
    """On rank 0, the model's keys whose values on the other ranks are needed too."""


class _Surveyed(NamedTuple):
    """One rank's state, and what the ranks will know of each other once the phase has ended."""

    view: RankView
    measured: dict[TensorEntry, bytes]
    requests: Result[Requests]
    summaries: Result[dict[int, Summary]]


@dataclass(frozen=True)
class _Reply:
    """What rank 0 tells a rank once it has compared them all."""

    index: JobIndex | None
    """None if it is that of the last save."""
    chunk_bytes: int
    tail: Tail | None = None
    notice: Notice | None = None
    local_keys: tuple[str, ...] = ()


class Assembler:
    """Captures each save on every rank, and has rank 0 join them."""

    def __init__(self, run: Run, originals: Originals) -> None:
        self._registry = run.registry
        self._extras = run.extras
        self._coordinator = run.coordinator
        self._frozen = run.frozen
        self._check_finite = run.config.check_finite
        self._originals = originals
        self._comparison = Comparison()
        self._own_index: tuple[TensorIndex, bytes] | None = None
        self._job_index: JobIndex | None = None

    def assemble(self, number: int, layout: Layout, chunk_size: ChunkSize) -> Assembly:
        """Capture the state on every rank, and lay out checkpoint N=`number`."""
        coordinator = self._coordinator
        # On every rank, since a `state_dict` may need the others to take part.
        with coordinator.phase("capture", has_collectives=True) as phase:
            self._registry.refresh()
            self._extras.refresh()
            capture = Capture(self._registry, self._extras, coordinator.rank)
            left_out = phase.reduce(capture.left_out or None, _of_lowest_rank)
            self._frozen.leave_out(capture)
            frozen = self._frozen.survey(phase, capture)
            notices = capture.warnings() if coordinator.rank == 0 else []
            surveyed = self._survey(phase, capture, layout)
        notices += left_out.value
        if self._frozen.record(frozen):
            with coordinator.phase("capture again") as phase:
                self._frozen.leave_out(capture)
                surveyed = self._survey(phase, capture, layout)

        last = self._job_index
        self._job_index = None
        with coordinator.phase("plan") as phase:
            view = surveyed.view
            report = view.report(surveyed.requests.value, surveyed.measured, self._originals)
            has_last = last is not None
            join = partial(self._join, number, layout, chunk_size, surveyed, last)
            replies = phase.scatter((report, has_last), join)
        joined = replies.value
        self._job_index = last if joined.index is None else joined.index
        assert self._job_index is not None
        if joined.notice is not None:
            notices.append(joined.notice)
        return Assembly(
            self._job_index,
            joined.chunk_bytes,
            view.tensors,
            joined.tail,
            notices,
            [*joined.local_keys],
        )

    def _survey(self, phase: Phase, capture: Capture, layout: Layout) -> _Surveyed:
        coordinator = self._coordinator
        for_shards = layout.mode == "sharded"
        view = RankView(capture, self._registry, coordinator.rank, coordinator.size, for_shards)
        devices.synchronize(held_by(view.tensors.values()))
        threads = max((os.cpu_count() or 1) // coordinator.ranks_on_host, 1)
        measured = view.measure(threads)
        summary = view.summary(measured, self._digest_of(view.index))
        ask = partial(requests_for, known_indexes=self._comparison.known_indexes())
        return _Surveyed(view, measured, phase.reduce(summary, ask), phase.gather(summary))

    def _digest_of(self, index: TensorIndex) -> bytes:
        if self._own_index is None or [*index.items()] != [*self._own_index[0].items()]:
            is_alone = self._coordinator.size == 1
            self._own_index = index, secrets.token_bytes() if is_alone else digest_of(index)
        return self._own_index[1]

    def _join(
        self,
        number: int,
        layout: Layout,
        chunk_size: ChunkSize,
        surveyed: _Surveyed,
        last: JobIndex | None,
        posts: dict[int, tuple[Report, bool]],
    ) -> list[_Reply]:
        """On rank 0, compare the ranks, and return what each needs of the outcome."""
        view = surveyed.view
        reports = {rank: report for rank, (report, _) in posts.items()}
        compared = self._comparison.compare(surveyed.summaries.value, reports, view.shard_shapes())
        if self._check_finite:
            for entry, values in compared.carried.items():
                if values:
                    check_finite(memoryview(values), [(entry, 0, len(values))])
        index = compared.index
        is_known = False
        if last is not None and last == index and all(has_last for _, has_last in posts.values()):
            index = last
            is_known = True
        data = _file_data(number, compared, view.tree)
        tail: Tail = cache(partial(_tail, data, index, layout, compared.carried))
        if len(layout.leaders) > 1:
            tail = partial(dict, tail())
        common = _Reply(None if is_known else index, chunk_bytes_for(index, chunk_size))
        replies = [common] * len(posts)
        for leader in layout.leaders:
            replies[leader] = replace(common, tail=tail)
        model = compared.objects.get("model")
        local_keys = tuple(model.metadata.get("local", ())) if model else ()
        replies[0] = replace(replies[0], notice=compared.notice, local_keys=local_keys)
        return replies


def _of_lowest_rank(notices: dict[int, list[Notice]]) -> list[Notice]:
    return notices[min(notices)] if notices else []


def _file_data(number: int, compared: Compared, tree: dict[str, Any]) -> dict[str, Any]:
    """Return the dict that `torch.load` is to give."""
    objects = compared.objects
    data = {FILE_KEYS.get(name, name): saved.value for name, saved in objects.items()}
    data["epoch"] = number
    if "args" in tree:
        data["args"] = tree["args"]
    about = {name: saved.metadata for name, saved in objects.items()}
    data[OWN_KEY] = {"about": about, "ranks": compared.ranks}
    return data


def _tail(
    data: dict[str, Any], index: JobIndex, layout: Layout, carried: dict[TensorEntry, bytes]
) -> dict[str, bytes]:
    entries = [*main_entries(index, layout), *carried]
    keys = {entry: str(number) for number, entry in enumerate(entries)}
    records = {f"data/{keys[entry]}": values for entry, values in carried.items()}
    if layout.mode == "sharded":
        return records | commit_records(data, stored_shards(index), keys)
    return records | {PICKLE: pickle_tree(data, keys)}
