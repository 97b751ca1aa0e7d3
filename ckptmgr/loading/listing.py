"""What a resume finds in all the folders that hold the run."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

from ckptmgr.catalog import names
from ckptmgr.catalog.folders import RunFolders
from ckptmgr.catalog.listing import CatalogEntry, Listing
from ckptmgr.catalog.tombstones import Tombstone, tombstones_in
from ckptmgr.config.policy import Keep
from ckptmgr.errors import StorageError
from ckptmgr.storage import Folder


class Home(NamedTuple):
    """Where a candidate is stored: a leader's own folder, or the mirror, which rank 0 reads."""

    is_mirror: bool
    rank: int


MAIN = Home(is_mirror=False, rank=0)
MIRROR = Home(is_mirror=True, rank=0)


class Candidate(NamedTuple):
    """A checkpoint to try. The rank of its home can reach it at `location`."""

    home: Home
    name: str
    location: str
    is_outside: bool = False
    """Whether it is not one of the run's own. Its location may then be a folder's."""

    @property
    def number(self) -> int | None:
        """The N in its name."""
        return names.number_of(self.name)


class FolderView(NamedTuple):
    """What one folder holds."""

    files: dict[str, CatalogEntry]
    tombstones: set[Tombstone]

    def superseded(self, tombstones: set[Tombstone]) -> dict[str, CatalogEntry]:
        """Return the files that a rollback or restart would have moved, had it reached here."""
        missed = tombstones - self.tombstones
        return {
            name: file
            for name, file in self.files.items()
            if any(tombstone.supersedes(file) for tombstone in missed)
        }


class OwnFolders(NamedTuple):
    """The folders that one rank has listed: a leader's own, and on rank 0 the mirror."""

    here: Home
    listings: dict[Home, Listing]
    views: dict[Home, FolderView]
    outage: str | None
    """Why the mirror could not be listed."""

    @property
    def view(self) -> FolderView:
        """What this rank's own folder holds. Nothing, unless it is a leader."""
        return self.views.get(self.here, FolderView({}, set()))


def list_own_folders(folders: RunFolders, ranking: Keep) -> OwnFolders:
    """List the folders that this rank is responsible for."""
    here = Home(is_mirror=False, rank=folders.process.rank)
    listings: dict[Home, Listing] = {}
    outage = None

    def listed(home: Home, folder: Folder) -> Listing:
        # Read every file now if rank 0 cannot read it later, because it is on another node's disk,
        # or if `keep` has a metric, because any file may hold the record score.
        listing = Listing(folder, read_all=bool(home.rank or ranking.metric))
        if ranking.metric:
            folders.history.scores.read(folder, listing.items)
        return listing

    if folders.process.is_leader:
        listings[here] = listed(here, folders.history.folder)
    mirror = folders.fed_mirror
    if mirror:
        mirror.pause()
        try:
            listings[MIRROR] = listed(MIRROR, mirror.history.folder)
        except StorageError as error:
            outage = str(error)
    views = {}
    for home, listing in listings.items():
        tombstones = tombstones_in(listing.items) if folders.has_copies else set()
        views[home] = FolderView(listing.files, tombstones)
    return OwnFolders(here, listings, views, outage)


class RunListing:
    """The run's checkpoints in all its folders. Only rank 0 has one, so none is sent to all ranks.

    A file's metadata is read only when a decision depends on it.
    """

    def __init__(self, own: OwnFolders, other_leaders: Mapping[int, FolderView]) -> None:
        self.own = own
        self._views = dict(own.views)
        for rank, view in other_leaders.items():
            self._views[Home(is_mirror=False, rank=rank)] = view
        self.tombstones = {each for view in self._views.values() for each in view.tombstones}
        for home, listing in own.listings.items():
            if self.tombstones - self._views[home].tombstones:
                listing.read(listing.files)
        self._superseded = {
            home: view.superseded(self.tombstones) for home, view in self._views.items()
        }
        numbered = [each for each in self.candidates() if each.number is not None]
        self.numbered = sorted(numbered, key=lambda each: -(each.number or 0))
        """The numbered checkpoints, by falling N."""

    def superseded(self) -> list[CatalogEntry]:
        """Return the files that a later rollback or restart has set aside in another folder."""
        return [file for files in self._superseded.values() for file in files.values()]

    def candidates(self) -> Iterator[Candidate]:
        """Yield the files that are not superseded, those of the nearest home first."""
        for home in sorted(self._views):
            for name, file in self._views[home].files.items():
                if name not in self._superseded[home]:
                    yield Candidate(home, file.name, file.path)

    def file(self, candidate: Candidate) -> CatalogEntry:
        """Return what is known of one of the run's own checkpoints."""
        return self._views[candidate.home].files[candidate.name]

    def in_order(self, candidates: Iterable[Candidate]) -> Iterator[Candidate]:
        """Yield candidates. Of the copies of one N, the latest comes first, then the nearest."""
        for _, group in groupby(candidates, key=lambda each: each.number):
            copies = list(group)
            if copies[0].is_outside:
                yield from copies
                continue
            for copy in copies:
                if copy.home in self.own.listings:
                    self.own.listings[copy.home].read([copy.name])
            yield from sorted(copies, key=self._precedence)

    def _precedence(self, candidate: Candidate) -> tuple[int, float]:
        file = self.file(candidate)
        _, written_at = file.age()
        # A file that cannot be read may be the newest of its number, so it is not passed over.
        if file.problem and not candidate.home.is_mirror:
            return 0, -written_at
        return 1, -written_at
