"""Picks the checkpoint that a resume tries first, and the next if that one cannot be read."""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from ckptmgr.errors import CheckpointError, DamagedError, NotFoundError, StorageError
from ckptmgr.loading.choice import Choice, choose, next_candidate
from ckptmgr.loading.listing import Candidate, FolderView, OwnFolders, RunListing, list_own_folders
from ckptmgr.loading.request import ResumeRequest
from ckptmgr.run import Run
from ckptmgr.storage import open_parent

UNREADABLE = (DamagedError, NotFoundError, StorageError)
"""The errors after which a resume may go on to another checkpoint."""

_MOST_LISTINGS = 20


class Search(NamedTuple):
    """How far a resume has come among the run's checkpoints."""

    own: OwnFolders
    choice: Choice | None = None
    """Only rank 0 has it."""
    candidate: Candidate | None = None
    """The checkpoint to try now, on the ranks that may have to open it. None for a new run."""
    listings: int = 1


class Failure(NamedTuple):
    """Why the last candidate of a search could not be read."""

    search: Search
    error: CheckpointError


def pick(run: Run, request: ResumeRequest, failure: Failure | None) -> Search:
    """Pick a candidate without a word between the ranks, as rank 0 can if it is the only leader."""
    if failure is None:
        return _first(run, request, _list(run, request), {})
    return _next(run, request, failure)


def pick_among_nodes(run: Run, request: ResumeRequest, failure: Failure | None) -> Search:
    """Have the ranks agree on a candidate, which may lie on any node's own disk."""
    coordinator = run.coordinator
    if failure is None:
        with coordinator.phase("list") as phase:
            own = _list(run, request)
            is_other_leader = coordinator.is_leader and coordinator.rank != 0
            views = phase.gather(own.view if is_other_leader else None)
    with coordinator.phase("choose") as phase:
        if failure is None:
            search = _first(run, request, own, views.value)
        else:
            search = _next(run, request, failure)
        candidate = phase.broadcast(search.candidate)
    return search._replace(candidate=candidate.value)


def _list(run: Run, request: ResumeRequest) -> OwnFolders:
    own = list_own_folders(run.folders, run.config.ranking)
    if request.is_rollback and own.outage:
        raise StorageError(f"rollback({request.source}) needs the mirror. {own.outage}")
    return own


def _first(
    run: Run, request: ResumeRequest, own: OwnFolders, other_leaders: Mapping[int, FolderView]
) -> Search:
    if run.coordinator.rank != 0:
        return Search(own)
    choice = choose(run.folders, RunListing(own, other_leaders), request.source)
    return Search(own, choice, next_candidate(run.folders, choice))


def _next(run: Run, request: ResumeRequest, failure: Failure) -> Search:
    """Pass over a candidate that was pruned or is damaged. Raise any other error."""
    search, error = failure
    if search.choice is None or search.candidate is None:
        return search
    if search.listings < _MOST_LISTINGS and _was_pruned(run, search.candidate):
        afresh = _first(run, request, _list(run, request), {})
        return afresh._replace(listings=search.listings + 1)
    if not isinstance(error, DamagedError):
        raise error
    choice = search.choice.without(search.candidate, error)
    return search._replace(choice=choice, candidate=next_candidate(run.folders, choice))


def _was_pruned(run: Run, candidate: Candidate) -> bool:
    """Tell whether another process has deleted a checkpoint, and rank 0 alone can list again."""
    if candidate.is_outside or len(run.coordinator.leaders) > 1:
        return False
    folder, name = open_parent(candidate.location, run.folders.options_for(candidate.location))
    with suppress(NotFoundError), folder.open(name):
        return False
    return True
