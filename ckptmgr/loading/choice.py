"""Decides which files a `resume` tries, among all the locations that hold the run."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

from ckptmgr.archive.metadata import Origin
from ckptmgr.catalog import CheckpointInfo, names
from ckptmgr.catalog.aside import DAMAGED, SET_ASIDE
from ckptmgr.catalog.folders import RunFolders
from ckptmgr.catalog.foreign_names import other_checkpoints
from ckptmgr.catalog.listing import CatalogEntry, Listing
from ckptmgr.catalog.position import Position
from ckptmgr.catalog.scores import Scores
from ckptmgr.catalog.tombstones import Tombstone, tombstones_in
from ckptmgr.config import policy
from ckptmgr.errors import (
    CheckpointError,
    DamagedError,
    NotFoundError,
    StorageError,
    join_truncated,
)
from ckptmgr.formats import open_checkpoint
from ckptmgr.logs import log
from ckptmgr.secrets import mask_urls
from ckptmgr.storage import Folder, Location, open_folder, open_parent, same_folder

ResumeSource = int | CheckpointInfo | Location | None


class Home(NamedTuple):
    """Where a candidate is stored: a leader's own folder, or the mirror, which rank 0 reads."""

    is_mirror: bool
    rank: int


_MAIN, _MIRROR = Home(is_mirror=False, rank=0), Home(is_mirror=True, rank=0)


class Candidate(NamedTuple):
    """A checkpoint to try. The rank of its home can reach it at `location`."""

    home: Home
    name: str
    location: str
    is_outside: bool = False
    """Whether it is not one of the run's own. Its location may then be a folder's."""


class FolderView(NamedTuple):
    """What one folder holds."""

    files: dict[str, CatalogEntry]
    tombstones: set[Tombstone]

    def superseded(self, tombstones: set[Tombstone]) -> dict[str, CatalogEntry]:
        """Return the files that a rollback or restart would have moved, had it reached here."""
        missed = tombstones - self.tombstones
        return {n: f for n, f in self.files.items() if any(t.supersedes(f) for t in missed)}


class Adoption(NamedTuple):
    """What every rank must know of the run once a resume has succeeded. It is small."""

    position: Position
    resumed: tuple[Home, CatalogEntry] | None
    tombstones: set[Tombstone]
    superseded_ids: set[str | None]
    damaged: list[Candidate]


class RunListing:
    """What one resume found in the run's folders.

    Every rank builds one, which lists the folders that the rank is responsible for. Rank 0 also
    gets the other leaders' views and makes every decision, so no listing is sent to all ranks. A
    file's metadata is read only when a decision depends on it.
    """

    def __init__(self, folders: RunFolders, keep: policy.Retention) -> None:
        self._folders, self._keep = folders, policy.ranking(keep)
        self._here = Home(is_mirror=False, rank=folders.process.rank)
        self._listings: dict[Home, Listing] = {}
        self._views: dict[Home, FolderView] = {}
        self._scores: Scores = folders.history.scores
        if folders.process.is_leader:
            self._list(self._here, folders.history.folder)
        self.view = self._views.get(self._here) if folders.process.rank else None
        """On a leader other than rank 0, what rank 0 must know of its folder."""
        self._outage: str | None = None
        self._damaged: dict[Candidate, str] = {}
        self._candidates: list[Candidate] = []
        self.is_explicit = False
        """Whether the user named the checkpoint."""
        if mirror := folders.fed_mirror:
            mirror.pause()
            try:
                self._list(_MIRROR, mirror.history.folder)
            except StorageError as error:
                self._outage = str(error)

    def refuse_outage(self, call: str) -> None:
        """Raise if the mirror is out of reach."""
        if self._outage:
            raise StorageError(f"{call} needs the mirror. {self._outage}")

    def choose(self, source: ResumeSource, views: Mapping[int, FolderView]) -> None:
        """On rank 0, work out what `source` stands for, given the other leaders' views."""
        self._views |= {Home(False, rank): view for rank, view in views.items() if view}
        self._tombstones = set[Tombstone]().union(*(v.tombstones for v in self._views.values()))
        for home, listing in self._listings.items():
            if self._tombstones - self._views[home].tombstones:
                listing.read(listing.files)
        self._superseded = {h: v.superseded(self._tombstones) for h, v in self._views.items()}
        self._numbered = self._newest_first(None)
        if not self._numbered:
            self._require_mirror()
        self._candidates, self.is_explicit = self._candidates_for(source)
        if paths := [file.path for files in self._superseded.values() for file in files.values()]:
            log.warning(
                "Passing over %s, which a later rollback or restart set aside.",
                join_truncated(paths),
            )

    def candidate(self) -> Candidate | None:
        """On rank 0, return the checkpoint to try next, or None for a new run.

        Raises:
            DamagedError: If all have been rejected.
        """
        untried = (each for each in self._in_order(self._candidates) if each not in self._damaged)
        if (found := next(untried, None)) or not self._candidates:
            return found
        self._require_mirror()
        newest = next(iter(self._damaged.values()))
        if self.is_explicit:
            raise DamagedError(newest)
        raise DamagedError(
            f"Every checkpoint in {self._folders.history.folder.url} is damaged, so there is "
            "nothing to resume. Restore one from a backup, or begin again with restart(). The "
            f"newest: {newest}"
        )

    def reject(self, candidate: Candidate, error: DamagedError) -> None:
        """Note that a candidate proved damaged."""
        self._damaged[candidate] = str(error)

    def warn_of_fallback(self, location: str) -> None:
        """On rank 0, say why the checkpoint at `location` may not be the run's newest."""
        for problem in self._damaged.values():
            log.warning("%s Falling back to %s.", problem, location)
        if self._outage:
            log.warning("Resuming %s, though the mirror may be ahead. %s", location, self._outage)

    def adoption(self, resumed: tuple[Candidate, CatalogEntry, int] | None) -> Adoption:
        """On rank 0, return where the run stands after resuming a candidate, its file and its N."""
        position, inside = Position(), None
        if resumed and resumed[0].is_outside:
            origin = Origin(location=mask_urls(resumed[0].location), write_id=resumed[1].write_id)
            position = Position(origin=origin)
        elif resumed:
            candidate, file, number = resumed
            self._views[candidate.home].files[candidate.name] = file
            position, inside = self._position(file, number), (candidate.home, file)
        ids = {file.write_id for files in self._superseded.values() for file in files.values()}
        return Adoption(position, inside, self._tombstones, ids, [*self._damaged])

    def adopt(self, adoption: Adoption) -> None:
        """On every rank, take over the files that the resumed run may extend and prune."""
        view = self._views.get(self._here, FolderView({}, set()))
        superseded = view.superseded(adoption.tombstones)
        files = dict(view.files if adoption.resumed else superseded)
        if adoption.resumed and adoption.resumed[0] == self._here:
            files[adoption.resumed[1].name] = adoption.resumed[1]
        unusable = dict.fromkeys(superseded, SET_ASIDE)
        unusable |= {bad.name: DAMAGED for bad in adoption.damaged if bad.home == self._here}
        self._folders.adopt(files, adoption.position, unusable, adoption.superseded_ids)

    def start_mirror(self, adoption: Adoption) -> None:
        """Let the mirror catch up with what was resumed."""
        if mirror := self._folders.fed_mirror:
            bad = [each.name for each in adoption.damaged if each.home == _MIRROR]
            resumed = adoption.resumed[1] if adoption.resumed else None
            mirror.begin(resumed, {name: self._views[_MIRROR].files[name] for name in bad})
            mirror.offer()

    def warn_if_forked(self, number: int | None) -> None:
        """On rank 0, warn if N=`number` is not where the folder's history ends."""
        for candidate in self._numbered:
            is_later = number is None or self._file(candidate).age()[0] > number
            if is_later and candidate not in self._damaged:
                log.warning(
                    "The run has reached %s, which is not what was resumed. Saving there will be "
                    "refused until rollback(n) or restart() sets it aside.",
                    candidate.location,
                )
                return

    def _list(self, home: Home, folder: Folder) -> None:
        # Read every file now if rank 0 cannot read it later, because it is on another node's disk,
        # or if `keep` has a metric, because any file may hold the record score.
        listing = Listing(folder, read_all=bool(home.rank or self._keep.metric))
        if self._keep.metric:
            self._scores.read(folder, listing.items)
        tombstones = tombstones_in(listing.items) if self._folders.has_copies else set()
        self._listings[home], self._views[home] = listing, FolderView(listing.files, tombstones)

    def _file(self, candidate: Candidate) -> CatalogEntry:
        return self._views[candidate.home].files[candidate.name]

    def _listed(self) -> Iterator[tuple[Home, CatalogEntry]]:
        """Yield the files that are not superseded, those of the nearest home first."""
        for home, view in sorted(self._views.items()):
            yield from ((home, f) for n, f in view.files.items() if n not in self._superseded[home])

    def _newest_first(self, name: str | None) -> list[Candidate]:
        """Return the files of one name, or all that are numbered, by falling N."""
        found = (
            Candidate(home, file.name, file.path)
            for home, file in self._listed()
            if (file.name == name if name else names.number_of(file.name) is not None)
        )
        return sorted(found, key=lambda each: -(names.number_of(each.name) or 0))

    def _in_order(self, candidates: Iterable[Candidate]) -> Iterator[Candidate]:
        """Yield candidates. Of the copies of one N, the latest comes first, then the nearest."""

        def key(candidate: Candidate) -> tuple[bool, float]:
            file = self._file(candidate)
            # A file that cannot be read may be the newest of its number, so it is not passed over.
            return candidate.home.is_mirror or not file.problem, -file.age()[1]

        for _, group in groupby(candidates, key=lambda each: names.number_of(each.name)):
            if (copies := [*group])[0].is_outside:
                yield from copies
                continue
            for home, name, *_ in copies:
                if home in self._listings:
                    self._listings[home].read([name])
            yield from sorted(copies, key=key)

    def _candidates_for(self, source: ResumeSource) -> tuple[list[Candidate], bool]:
        folder, numbered = self._folders.history.folder, self._numbered
        if isinstance(source, CheckpointInfo):
            source = source.path
        if isinstance(source, str) and source.isdecimal():  # as a command line gives it
            source = int(source)
        if source is None or source == "":
            if not numbered:  # warn, in case this is another tool's run
                others = names.named({file.name for _, file in self._listed()})
                if others := others + other_checkpoints(self._listings[_MAIN].items):
                    log.warning(
                        "%s holds %s but no numbered checkpoint, so this is a new run. To go on "
                        "from one, pass its path to resume().",
                        *(folder.url, join_truncated(others)),
                    )
            return numbered, False
        if isinstance(source, str | os.PathLike):
            return self._candidates_at(source)
        if isinstance(source, bool) or not hasattr(source, "__index__"):
            raise CheckpointError(
                f"Cannot resume from {source!r}. Pass a number, a CheckpointInfo, a path or a URL, "
                "or nothing for the newest checkpoint."
            )
        if wanted := [each for each in numbered if names.number_of(each.name) == int(source)]:
            return wanted, True
        present = join_truncated(dict.fromkeys(each.name for each in numbered)) or "none"
        raise NotFoundError(f"{folder.url} has no checkpoint {source}. It has {present}.")

    def _candidates_at(self, source: Location) -> tuple[list[Candidate], bool]:
        def is_own(folder: Folder) -> bool:
            return any(same_folder(folder, history.folder) for history in self._folders.histories)

        options, numbered = self._folders.options_for(source), self._numbered
        whole = open_folder(source, options)  # this also makes a file's path absolute
        location, name = whole.url, whole.url.rpartition("/")[2]
        if numbered and is_own(whole):
            return numbered, False
        copies = self._newest_first(name) if name else []
        if copies and is_own(open_parent(location, options)[0]):
            return copies, True
        if self._descends_from(location, options):
            log.info("The run already descends from %s, so it continues.", location)
            return numbered, False
        return [Candidate(_MAIN, name, location, is_outside=True)], True

    def _descends_from(self, location: str, options: Mapping[str, object]) -> bool:
        files = map(self._file, self._in_order(self._numbered))
        newest = next((file for file in files if not file.problem), None)
        if newest is None or not newest.is_read:
            # The unreadable checkpoints may descend from it, and starting over would hide them.
            return bool(self._numbered)
        if not (newest.metadata and (origin := newest.metadata.origin)):
            return False
        # The location first: the source may have been deleted or overwritten since.
        if origin.location == mask_urls(location):
            return True
        with open_checkpoint(location, options, newest=True) as reader:
            return origin.write_id == reader.write_id

    def _require_mirror(self) -> None:
        if self._outage:
            raise StorageError(
                f"{self._folders.history.folder.url} has no good checkpoint, and the mirror, which "
                f"may have one, is out of reach. {self._outage}"
            )

    def _position(self, resumed: CatalogEntry, number: int) -> Position:
        keep, metadata = self._keep, resumed.metadata
        same_run = [file for _, file in self._listed() if file.run_id == resumed.run_id]
        generations = [file.metadata.generation for file in same_run if file.metadata]
        generations += [t.generation for t in self._tombstones if t.run_id == resumed.run_id]
        ranking = metadata.ranking if metadata else None
        same_rule = ranking and (ranking.metric, ranking.mode) == (keep.metric, keep.mode)
        record = ranking.record if ranking and same_rule else None
        for file in same_run:
            score = policy.score(keep, file.scored(self._scores).metrics)
            if 0 <= file.age()[0] <= number and policy.beats(keep, score, record):
                record = score
        origin = metadata.origin if metadata else None
        return Position(number, record, origin, resumed.run_id, max(generations, default=0))
