"""What a job beside the trainer needs: to score checkpoints, and to find the best."""

from collections.abc import Mapping

from ckptmgr.catalog import names
from ckptmgr.catalog.listing import (
    CheckpointInfo,
    Listing,
    best_of,
    describe,
    scan,
)
from ckptmgr.catalog.scores import Scores, write_scores
from ckptmgr.config.policy import Mode, check_metrics
from ckptmgr.errors import CheckpointError, NotFoundError
from ckptmgr.logs import warn
from ckptmgr.storage import Folder, Location, open_folder, open_parent


def add_metrics(
    checkpoint: CheckpointInfo | Location,
    metrics: Mapping[str, object],
    *,
    storage_options: Mapping[str, object] | None = None,
) -> None:
    """Add scores to a committed checkpoint, from any process, without importing torch.

    They are written beside the file, which does not change. Retention, `best` and every listing
    then count them as if `save` had been given them. A later value replaces an earlier one.

    Args:
        checkpoint: A `CheckpointInfo` or a location. Prefer the first: it identifies one file, so
            the scores cannot go to another that took the same N after a rollback. A location means
            whichever file is there now.
        metrics: Numbers by name. Nested names are joined, as in `val/loss`.
        storage_options: For the remote filesystem.

    Raises:
        NotFoundError: If the checkpoint has been pruned or replaced. Nothing is left behind.
    """
    values = check_metrics(metrics)
    if isinstance(checkpoint, CheckpointInfo):
        folder, name = open_parent(checkpoint.path, storage_options)
        write_id = _write_id(folder, name, checkpoint.write_id)
    else:
        folder, name = open_parent(checkpoint, storage_options)
        write_id = _write_id(folder, name, None)
    if not values:
        return
    written = write_scores(folder, name, write_id, values)
    try:
        _write_id(folder, name, write_id)
    except NotFoundError:
        folder.delete(written)
        raise


def _write_id(folder: Folder, name: str, expected: str | None) -> str:
    try:
        found = describe(folder, name).write_id
    except NotFoundError:
        found = None
    if found is None or expected not in (None, found):
        what = "is now another checkpoint" if found else "does not exist, or has been pruned"
        raise NotFoundError(
            f"Cannot add metrics: {folder.locate(name)} {what}. To have checkpoints wait for "
            "their scores, train with Keep(pending=...)."
        )
    return found


def find_checkpoint(
    directory: Location,
    *,
    best: str | None = None,
    mode: Mode | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> CheckpointInfo:
    """Return a run's newest numbered checkpoint, or its best, without importing torch.

    Args:
        directory: The run's folder or its mirror.
        best: The metric to rank by.
        mode: Whether the lowest (`"min"`) or highest (`"max"`) score is the best. By default, as
            the run's `Keep` has it.
        storage_options: For the remote filesystem.

    Raises:
        NotFoundError: If the run has no checkpoint, or none with a score for `best`.
    """
    folder = open_folder(directory, storage_options)
    if not (best is None or (isinstance(best, str) and best)):
        raise CheckpointError(f"best must name a metric, as in best='val_loss', not {best!r}.")
    if best:
        return best_of(scan(folder).values(), best, mode, folder.url)
    if mode is not None:
        raise CheckpointError("mode needs a metric to rank by, as in best='val_loss'.")
    listing = Listing(folder)
    for number, name in reversed(names.numbered(listing.files)):
        if not listing.read([name]):
            return find_checkpoint(directory, storage_options=storage_options)
        file = listing.files[name]
        if file.problem:
            warn("unreadable-checkpoint", f"Passing over a checkpoint. {file.problem}")
            continue
        scores = Scores()
        scores.read(folder, names.scores_of(file.write_id, listing.items))
        return file.scored(scores).info(number)
    raise NotFoundError(f"{folder.url} has no checkpoint-N.pth that can be read.")
