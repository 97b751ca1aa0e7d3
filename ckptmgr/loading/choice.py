"""On rank 0, works out which checkpoints the `source` of a resume stands for."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from ckptmgr.catalog import CheckpointInfo, names
from ckptmgr.catalog.folders import RunFolders
from ckptmgr.catalog.foreign_names import other_checkpoints
from ckptmgr.errors import (
    CheckpointError,
    DamagedError,
    NotFoundError,
    StorageError,
    join_truncated,
)
from ckptmgr.formats import open_checkpoint
from ckptmgr.loading.listing import MAIN, Candidate, RunListing
from ckptmgr.loading.request import ResumeSource
from ckptmgr.logs import log, warn
from ckptmgr.secrets import mask_urls
from ckptmgr.storage import Folder, Location, open_folder, open_parent, same_folder


class Choice(NamedTuple):
    """The checkpoints that a resume may try, and how those that it has tried have failed."""

    listing: RunListing
    candidates: list[Candidate]
    is_explicit: bool
    """Whether the user named the checkpoint."""
    damaged: Mapping[Candidate, str] = {}

    def without(self, candidate: Candidate, error: DamagedError) -> "Choice":
        """Return the choice that is left once a candidate has proved damaged."""
        return self._replace(damaged={**self.damaged, candidate: str(error)})


def choose(folders: RunFolders, listing: RunListing, source: ResumeSource) -> Choice:
    """Return the checkpoints that `source` stands for. There are none for a new run."""
    if not listing.numbered:
        _require_mirror(folders, listing)
    choice = _choice_for(folders, listing, source)
    superseded = [file.path for file in listing.superseded()]
    if superseded:
        warn(
            "superseded-checkpoint",
            f"Passing over {join_truncated(superseded)}, which a later rollback or restart set "
            "aside.",
        )
    return choice


def next_candidate(folders: RunFolders, choice: Choice) -> Candidate | None:
    """Return the checkpoint to try next, or None for a new run.

    Raises:
        DamagedError: If all have proved damaged.
    """
    if not choice.candidates:
        return None
    for candidate in choice.listing.in_order(choice.candidates):
        if candidate not in choice.damaged:
            return candidate
    _require_mirror(folders, choice.listing)
    newest = next(iter(choice.damaged.values()))
    if choice.is_explicit:
        raise DamagedError(newest)
    raise DamagedError(
        f"Every checkpoint in {folders.history.folder.url} is damaged, so there is nothing to "
        f"resume. Restore one from a backup, or begin again with restart(). The newest: {newest}"
    )


def warn_of_fallback(choice: Choice, location: str) -> None:
    """Say why the checkpoint at `location` may not be the run's newest."""
    for problem in choice.damaged.values():
        warn("damaged-checkpoint", f"{problem} Falling back to {location}.")
    outage = choice.listing.own.outage
    if outage:
        warn(
            "mirror-may-be-ahead", f"Resuming {location}, though the mirror may be ahead. {outage}"
        )


def warn_if_forked(choice: Choice, number: int | None) -> None:
    """Warn if N=`number` is not where the folder's history ends."""
    for candidate in choice.listing.numbered:
        saved_number, _ = choice.listing.file(candidate).age()
        is_later = number is None or saved_number > number
        if is_later and candidate not in choice.damaged:
            warn(
                "not-the-newest",
                f"The run has reached {candidate.location}, which is not what was resumed. Saving "
                "there will be refused until rollback(n) or restart() sets it aside.",
            )
            return


def _choice_for(folders: RunFolders, listing: RunListing, source: ResumeSource) -> Choice:
    url = folders.history.folder.url
    if isinstance(source, CheckpointInfo):
        source = source.path
    if isinstance(source, str) and source.isdecimal():  # as a command line gives it
        source = int(source)
    if source is None or source == "" or _means_latest(source):
        if not listing.numbered:
            _warn_of_other_names(url, listing)
        return Choice(listing, listing.numbered, is_explicit=False)
    if isinstance(source, str | os.PathLike):
        return _choice_at(folders, listing, source)
    if isinstance(source, bool) or not hasattr(source, "__index__"):
        raise CheckpointError(
            f"Cannot resume from {source!r}. Pass a number, a CheckpointInfo, a path or a URL, "
            "or nothing for the newest checkpoint."
        )
    copies = [each for each in listing.numbered if each.number == int(source)]
    if not copies:
        present = join_truncated(dict.fromkeys(each.name for each in listing.numbered))
        raise NotFoundError(f"{url} has no checkpoint {source}. It has {present or 'none'}.")
    return Choice(listing, copies, is_explicit=True)


def _means_latest(source: object) -> bool:
    """Tell whether a source is the word that many scripts' flags take, and not a file's name."""
    is_word = isinstance(source, str | os.PathLike) and os.fspath(source) == "latest"
    return is_word and not os.path.lexists("latest")


def _warn_of_other_names(url: str, listing: RunListing) -> None:
    """Warn that a folder with no numbered checkpoint may hold another tool's run."""
    others = names.named({each.name for each in listing.candidates()})
    others += other_checkpoints(listing.own.listings[MAIN].items)
    if others:
        warn(
            "no-numbered-checkpoint",
            f"{url} holds {join_truncated(others)} but no numbered checkpoint, so this is a new "
            "run. To go on from one, pass its path to resume().",
        )


def _choice_at(folders: RunFolders, listing: RunListing, source: Location) -> Choice:
    options = folders.options_for(source)
    whole = open_folder(source, options)  # this also makes a file's path absolute
    location = whole.url
    name = location.rpartition("/")[2]
    if listing.numbered and _is_own(folders, whole):
        return Choice(listing, listing.numbered, is_explicit=False)
    copies = [each for each in listing.candidates() if each.name == name]
    if copies:
        parent, _ = open_parent(location, options)
        if _is_own(folders, parent):
            return Choice(listing, copies, is_explicit=True)
    if _descends_from(listing, location, options):
        log.info("The run already descends from %s, so it continues.", location)
        return Choice(listing, listing.numbered, is_explicit=False)
    outside = Candidate(MAIN, name, location, is_outside=True)
    return Choice(listing, [outside], is_explicit=True)


def _is_own(folders: RunFolders, folder: Folder) -> bool:
    return any(same_folder(folder, history.folder) for history in folders.histories)


def _descends_from(listing: RunListing, location: str, options: Mapping[str, object]) -> bool:
    files = map(listing.file, listing.in_order(listing.numbered))
    newest = next((file for file in files if not file.problem), None)
    if newest is None or not newest.is_read:
        # The unreadable checkpoints may descend from it, and starting over would hide them.
        return bool(listing.numbered)
    if newest.metadata is None or newest.metadata.origin is None:
        return False
    origin = newest.metadata.origin
    if origin.weights_only:
        return False
    # The location first: the source may have been deleted or overwritten since.
    if origin.location == mask_urls(location):
        return True
    with open_checkpoint(location, options, newest=True) as reader:
        return origin.write_id == reader.write_id


def _require_mirror(folders: RunFolders, listing: RunListing) -> None:
    if listing.own.outage:
        raise StorageError(
            f"{folders.history.folder.url} has no good checkpoint, and the mirror, which may have "
            f"one, is out of reach. {listing.own.outage}"
        )
