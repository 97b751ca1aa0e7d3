"""Has the ranks agree on which checkpoint to try, and on the next if that one cannot be read."""

from contextlib import suppress
from typing import NamedTuple

from ckptmgr.distributed.phases import Phase, Result
from ckptmgr.errors import CheckpointError, DamagedError, NotFoundError, StorageError
from ckptmgr.loading.adoption import Adoption, new_run
from ckptmgr.loading.choice import Choice, choose, next_candidate
from ckptmgr.loading.listing import Candidate, OwnFolders, RunListing, list_own_folders
from ckptmgr.loading.request import ResumeRequest, Run
from ckptmgr.storage import open_parent

_MOST_LISTINGS = 20


class Search(NamedTuple):
    """How far a resume has come among the run's checkpoints."""

    found: Candidate | Adoption
    """The checkpoint to try now. If there is none, where the new run stands."""
    own: OwnFolders
    choice: Choice | None
    """Only rank 0 has it."""
    listings: int


def start_search(run: Run, request: ResumeRequest) -> Search:
    """List the run's folders, and pick the first checkpoint to try."""
    coordinator = run.coordinator
    with coordinator.phase("list") as phase:
        survey = run.base.survey_as_built(phase)  # while the objects are still untouched
        own = _list(run, request)
        is_other_leader = coordinator.is_leader and coordinator.rank != 0
        other_leaders = phase.gather(own.view if is_other_leader else None)
    run.base.record(survey)
    choice = None
    with coordinator.phase("choose") as phase:
        if coordinator.rank == 0:
            choice = choose(run.folders, RunListing(own, other_leaders.value), request.source)
        found = _announce(run, phase, choice)
    return Search(found.value, own, choice, listings=1)


def search_on(
    run: Run, request: ResumeRequest, search: Search, failed: Candidate, error: CheckpointError
) -> Search:
    """Pick the checkpoint to try after one that could not be read, or raise its error."""
    _, own, choice, listings = search
    with run.coordinator.phase("choose") as phase:
        if choice is not None:
            if listings < _MOST_LISTINGS and _was_pruned(run, failed):
                own = _list(run, request)
                listings += 1
                choice = choose(run.folders, RunListing(own, {}), request.source)
            elif isinstance(error, DamagedError):
                choice = choice.without(failed, error)
            else:
                raise error
        found = _announce(run, phase, choice)
    return Search(found.value, own, choice, listings)


def _list(run: Run, request: ResumeRequest) -> OwnFolders:
    own = list_own_folders(run.folders, run.config.ranking)
    if request.is_rollback and own.outage:
        raise StorageError(f"rollback({request.source}) needs the mirror. {own.outage}")
    return own


def _announce(run: Run, phase: Phase, choice: Choice | None) -> Result[Candidate | Adoption]:
    found: Candidate | Adoption | None = None
    if choice is not None:
        found = next_candidate(run.folders, choice) or new_run(choice)
    return phase.broadcast(found)


def _was_pruned(run: Run, candidate: Candidate) -> bool:
    """Tell whether another process has deleted a checkpoint, and rank 0 alone can list again."""
    if candidate.is_outside or len(run.coordinator.leaders) > 1:
        return False
    folder, name = open_parent(candidate.location, run.folders.options_for(candidate.location))
    with suppress(NotFoundError), folder.open(name):
        return False
    return True
