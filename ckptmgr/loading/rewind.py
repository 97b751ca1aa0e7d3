"""Sets checkpoints aside, in every location that holds the run."""

from ckptmgr.run import Run


def set_aside(run: Run, above: int | None) -> None:
    """Move the checkpoints after N=`above`, or all of them, into subfolders."""
    coordinator = run.coordinator
    folders = run.folders
    tracker = run.tracker
    generation = tracker.position.generation + 1
    with coordinator.phase("list the runs") as phase:
        run_ids = phase.reduce(folders.run_ids(), _union)
    # The mirror first, or a new machine could resume from it what was set aside here.
    with coordinator.phase("set aside in the mirror"):
        if folders.fed_mirror:
            folders.set_aside(folders.fed_mirror.history, above, run_ids.value, generation)
    if above is not None:  # from here on, a save of the old generation would count as superseded
        tracker.position = tracker.position._replace(generation=generation)
    with coordinator.phase("set aside"):
        if coordinator.is_leader:
            folders.set_aside(folders.history, above, run_ids.value, generation)


def _union(run_ids: dict[int, set[str | None]]) -> set[str | None]:
    return {run_id for some in run_ids.values() for run_id in some}
