"""Where a run stands after a resume, and which of its files it may extend and prune."""

from typing import NamedTuple

from ckptmgr.catalog.aside import DAMAGED, SET_ASIDE
from ckptmgr.catalog.folders import RunFolders
from ckptmgr.catalog.listing import CatalogEntry
from ckptmgr.catalog.position import Position
from ckptmgr.catalog.tombstones import Tombstone
from ckptmgr.config import policy
from ckptmgr.loading.choice import Choice
from ckptmgr.loading.listing import MIRROR, Candidate, Home, OwnFolders
from ckptmgr.provenance import origin_of


class Adoption(NamedTuple):
    """What every rank must know of the run once a resume has succeeded. It is small."""

    position: Position
    tombstones: set[Tombstone]
    superseded_ids: set[str | None]
    damaged: list[Candidate]
    home: Home | None = None
    file: CatalogEntry | None = None
    """What was resumed, if it is one of the run's own."""


def new_run(choice: Choice) -> Adoption:
    """On rank 0, return where a run stands that has resumed nothing."""
    superseded_ids = {file.write_id for file in choice.listing.superseded()}
    return Adoption(Position(), choice.listing.tombstones, superseded_ids, list(choice.damaged))


def resumed_run(
    folders: RunFolders,
    ranking: policy.Keep,
    choice: Choice,
    candidate: Candidate,
    file: CatalogEntry,
    number: int,
) -> Adoption:
    """On rank 0, return where a run stands after resuming `candidate`, read as `file`."""
    if candidate.is_outside:
        origin = origin_of(candidate.location, file.path, file.write_id, number, weights_only=False)
        return new_run(choice)._replace(position=Position(origin=origin))
    listing = choice.listing
    others = [listing.file(each) for each in listing.candidates() if each != candidate]
    same_run = [each for each in (file, *others) if each.run_id == file.run_id]
    generations = [each.metadata.generation for each in same_run if each.metadata]
    generations += [each.generation for each in listing.tombstones if each.run_id == file.run_id]

    record = _saved_record(file, ranking)
    for each in same_run:
        saved_number, _ = each.age()
        score = policy.score(ranking, each.scored(folders.history.scores).metrics)
        if 0 <= saved_number <= number and policy.beats(ranking, score, record):
            record = score

    saved_origin = file.metadata.origin if file.metadata else None
    position = Position(number, record, saved_origin, file.run_id, max(generations, default=0))
    return new_run(choice)._replace(position=position, home=candidate.home, file=file)


def adopt(folders: RunFolders, own: OwnFolders, adoption: Adoption) -> None:
    """On every rank, take over the files that the resumed run may extend and prune."""
    superseded = own.view.superseded(adoption.tombstones)
    if adoption.file is None:
        files = dict(superseded)
    else:
        files = dict(own.view.files)
        if adoption.home == own.here:
            files[adoption.file.name] = adoption.file
    unusable = dict.fromkeys(superseded, SET_ASIDE)
    for candidate in adoption.damaged:
        if candidate.home == own.here:
            unusable[candidate.name] = DAMAGED
    folders.adopt(files, adoption.position, unusable, adoption.superseded_ids)


def start_mirror(folders: RunFolders, own: OwnFolders, adoption: Adoption) -> None:
    """Let the mirror catch up with what was resumed."""
    mirror = folders.fed_mirror
    if not mirror:
        return
    names = [candidate.name for candidate in adoption.damaged if candidate.home == MIRROR]
    mirror.begin(adoption.file, {name: own.views[MIRROR].files[name] for name in names})
    mirror.offer()


def _saved_record(file: CatalogEntry, ranking: policy.Keep) -> float | None:
    """Return the record score that a file notes, if the run still ranks by the same rule."""
    saved = file.metadata.ranking if file.metadata else None
    if saved is None or saved.metric != ranking.metric or saved.mode != ranking.mode:
        return None
    return saved.record
