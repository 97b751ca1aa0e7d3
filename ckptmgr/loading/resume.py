"""A whole resume or rollback, which every rank goes through together."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from time import perf_counter
from typing import NamedTuple

import torch

from ckptmgr.catalog import CheckpointInfo
from ckptmgr.loading import adoption, choice
from ckptmgr.loading.adoption import Adoption
from ckptmgr.loading.drift import drift_warnings
from ckptmgr.loading.opening import NewRun, Opened, open_next
from ckptmgr.loading.outcome import check_outcome
from ckptmgr.loading.planning import ResumePlan, plan_resume
from ckptmgr.loading.request import ResumeRequest
from ckptmgr.loading.search import UNREADABLE, Failure, Search
from ckptmgr.logs import Notice
from ckptmgr.objects.random_streams import get_streams, set_streams
from ckptmgr.run import Run
from ckptmgr.stats import CheckpointStats, OnStats, report
from ckptmgr.threads import collector_paused
from ckptmgr.versions import library_versions


class Resumed(NamedTuple):
    """How a resume has ended."""

    info: CheckpointInfo | None
    """None for a new run."""
    duration_s: float
    search: Search
    adoption: Adoption


@collector_paused()
def resume(run: Run, request: ResumeRequest) -> Resumed:
    """Restore the checkpoint that the request stands for, if there is one."""
    started = perf_counter()
    failure: Failure | None = None
    plan: ResumePlan | None
    while True:  # once for each candidate
        with ExitStack() as files:
            opened = open_next(run, request, failure, files)
            if isinstance(opened, NewRun):
                _begin_new_run(run, request, opened)
                return Resumed(None, perf_counter() - started, opened.search, opened.adoption)
            if isinstance(opened, Failure):
                failure = opened
                continue

            try:
                plan = plan_resume(run, request, opened, files)
                verified = plan.restore.verify(plan.planned)
            except UNREADABLE as error:
                # The next candidate needs the memory that the plan and the frames hold.
                plan = None
                failure = Failure(opened.search, error.with_traceback(None))
                continue
            _warn_of_fallback(opened)

            with _streams_kept_on_error(opened.device):
                checked = plan.restore.check(verified, plan.frozen, plan.extras.settle)

            # Until here a failure has changed nothing. From here on nothing can be undone.
            plan.extras.commit()
            with run.tracker.loading(), plan.restore.applying(checked) as exchange:
                plan.restore.apply(checked, exchange)
                of_settings = plan.extras.finish(checked.settled)
                for average in plan.averages:
                    average.start()
                outcome = check_outcome(run.registry, plan.before, checked.values, opened.file.path)
                outcome += plan.extras.warnings(checked.values)

        _adopt(run, opened.search, plan.adoption, plan.left_out)
        _warn(run, opened, [*plan.warnings, *of_settings, *outcome])
        info = opened.file.info(opened.number)
        return Resumed(info, perf_counter() - started, opened.search, plan.adoption)


def report_stats(run: Run, resumed: Resumed, on_stats: OnStats | None) -> None:
    """On rank 0, log what was resumed, and tell `on_stats`."""
    info = resumed.info
    if info is None or run.coordinator.rank != 0:
        return
    stats = CheckpointStats(
        action="resume",
        number=info.number,
        path=info.path,
        size=info.size,
        blocked_s=resumed.duration_s,
        total_s=resumed.duration_s,
    )
    report(stats, on_stats)


def warn_if_forked(resumed: Resumed) -> None:
    """Warn if what was restored is not where the folder's history ends."""
    if resumed.search.choice is not None:
        choice.warn_if_forked(resumed.search.choice, resumed.adoption.position.number)


def start_mirror(run: Run, resumed: Resumed) -> None:
    """Let the mirror catch up with what was resumed."""
    adoption.start_mirror(run.folders, resumed.search.own, resumed.adoption)


@contextmanager
def _streams_kept_on_error(device: torch.device | None) -> Iterator[None]:
    """Asking an object for its state, or trying its load, may draw from the global streams."""
    streams = get_streams(device)
    try:
        yield
    except BaseException:
        set_streams(streams, device)
        raise


def _begin_new_run(run: Run, request: ResumeRequest, new: NewRun) -> None:
    _adopt(run, new.search, new.adoption)
    if request.start:
        text = "start= needs a source, so this run begins at N=0."
        run.coordinator.warn("start-without-source", text)


def _warn_of_fallback(opened: Opened) -> None:
    if opened.search.choice is not None:
        choice.warn_of_fallback(opened.search.choice, opened.file.path)


def _adopt(run: Run, search: Search, adopted: Adoption, left_out: Collection[str] = ()) -> None:
    adoption.adopt(run.folders, search.own, adopted)
    run.tracker.resume_at(adopted.position, left_out)


def _warn(run: Run, opened: Opened, notices: list[Notice]) -> None:
    if run.coordinator.rank != 0:
        return
    drift = drift_warnings(
        opened.file,
        saved_args=opened.data.get("args"),
        args=run.registry.args,
        versions=library_versions(),
        world_size=run.coordinator.size,
    )
    for notice in (*notices, *drift):
        run.coordinator.warn(*notice)
