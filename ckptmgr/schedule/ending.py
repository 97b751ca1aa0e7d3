"""Decides what `finish` must still save."""

from typing import NamedTuple

from ckptmgr.catalog.names import file_name
from ckptmgr.run import Run
from ckptmgr.saving.destination import SaveRequest


class Ending(NamedTuple):
    """What a rank knows of its run when training ends."""

    latest: SaveRequest | None
    """The last call of `maybe_save`."""
    last_save: SaveRequest | None
    """The last numbered save of this manager."""
    saved: int | None
    """The newest N that was saved or resumed."""
    has_stepped: bool
    """Whether training has taken a step since the later of those calls."""

    @property
    def is_unsaved(self) -> bool:
        """Whether `maybe_save` was given an N that it did not save."""
        return self.latest is not None and (self.saved is None or self.saved < self.latest.number)


def final_save(run: Run, ending: Ending) -> SaveRequest | None:
    """On every rank, return the save that is still needed, if any.

    That is the last N given to `maybe_save` if it is unsaved, or the last save if its file is gone.
    If training has gone on since, the state belongs to no N, and gets a name instead.
    """
    coordinator = run.coordinator
    folders = run.folders
    latest, last_save, saved, has_stepped = ending
    with coordinator.phase("look for the last checkpoint") as phase:
        is_expected = last_save is not None and last_save.number == saved and not ending.is_unsaved
        is_missing = False
        if is_expected and saved is not None and coordinator.is_leader:
            is_missing = file_name(saved) not in folders.history.folder.sizes()
        is_gone = phase.reduce(is_missing or None, bool)
        any_has_stepped = phase.reduce(has_stepped or None, bool)
    request = latest if ending.is_unsaved or last_save is None else last_save
    if request is None:
        return None
    if is_gone.value:
        text = f"{file_name(request.number)} is gone, so the state is saved again."
        coordinator.warn("checkpoint-gone", text)
    if any_has_stepped.value and (latest is not None or is_gone.value):
        number = max(request.number, saved or 0)
        name = f"after-{number}"
        location = folders.history.folder.locate(file_name(number, name))
        coordinator.warn(
            "trained-after-last-n",
            f"Training went on after N={number}, so the last state goes into {location}, which "
            "resume() does not pick by itself. Call maybe_save before you leave the loop.",
        )
        return SaveRequest(number, name=name)
    return request if ending.is_unsaved or is_gone.value else None
