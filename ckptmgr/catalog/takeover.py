"""A manager's first look at its mirror: whose history is there, and what is out of date."""

from collections.abc import Callable, Collection, Mapping
from datetime import timedelta

from ckptmgr.catalog import names
from ckptmgr.catalog.aside import DAMAGED
from ckptmgr.catalog.history import History
from ckptmgr.catalog.listing import CatalogEntry, Listing, file_sizes
from ckptmgr.catalog.tombstones import tombstones_in
from ckptmgr.errors import ConflictError, StorageError
from ckptmgr.storage import Item

_CLOCK_GRAIN = timedelta(seconds=1)  # S3 rounds its times down to this

Wanted = Callable[[], Mapping[str, CatalogEntry]]
"""Returns the source's files that belong in the mirror, as far as they have been read."""


class Takeover:
    """Has the mirror's history adopt what its folder holds.

    Args:
        source: The run's own history, just after a resume.
        mirror: The mirror's history.
        resumed: The checkpoint that was resumed, in either location.
        damaged: The mirror's files that the resume found to be bad.
    """

    def __init__(
        self,
        source: History,
        mirror: History,
        resumed: CatalogEntry | None,
        damaged: Mapping[str, CatalogEntry],
    ) -> None:
        self._source = source
        self._mirror = mirror
        self._damaged = damaged
        inherited = [*source.files.values()]
        if resumed and resumed.metadata:  # a named one stands for its N
            inherited.append(resumed._replace(name=names.file_name(resumed.metadata.number or 0)))
        elif resumed:
            inherited.append(resumed)
        self._inherited = [file for file in inherited if file.number is not None]
        self._head = max(self._inherited, key=CatalogEntry.age, default=None)

    def run(self, wanted: Wanted) -> None:
        """Adopt the mirror's files. Raise if they are another run's, or ahead of the resume."""
        self._source.known.read(names.named(wanted()))
        listing = Listing(self._mirror.folder)
        here = self._source.folder.items()
        self._check_tombstones(listing, here, wanted)
        shared = listing.files.keys() & here.keys()
        unsure = [name for name in shared if _may_differ(name, here[name], listing.items[name])]
        self._source.known.read(unsure)
        listing.read({*unsure, *(self._damaged.keys() & listing.files.keys())})
        damaged = [
            name
            for name, bad in self._damaged.items()
            if listing.files.get(name, bad).write_id == bad.write_id
        ]
        self._check_newest(listing, damaged)
        number = self._head.number if self._head else None
        run_id = self._head.run_id if self._head else None
        self._mirror.adopt(listing.files, number, run_id, dict.fromkeys(damaged, DAMAGED))
        self._mirror.companions.note(set(file_sizes(listing.items)))
        self._source.companions.note(set(file_sizes(here)))

    def _check_tombstones(self, listing: Listing, here: Mapping[str, Item], wanted: Wanted) -> None:
        tombstones = tombstones_in(listing.items)
        if tombstones - tombstones_in(here):
            self._source.known.read(wanted())
        for file in wanted().values():
            if any(tombstone.supersedes(file) for tombstone in tombstones):
                raise ConflictError(
                    "The run was rolled back or restarted there since this disk's checkpoints were "
                    "saved, so it is left as it is. Call resume() to go on from that."
                )

    def _check_newest(self, listing: Listing, damaged: Collection[str]) -> None:
        """Raise unless the mirror's newest readable checkpoint is part of our history."""
        head = self._head
        for _, name in names.newest_first(listing.files.keys() - damaged):
            listing.read([name])
            self._source.known.read([name])
            theirs = listing.files[name]
            is_older = head is not None and theirs.age() <= head.age()
            if theirs.write_id is None:
                if is_older:
                    continue
                raise StorageError(theirs.problem or f"{theirs.path} went while it was read.")
            is_same_run = head is not None and head.run_id and head.run_id == theirs.run_id
            if (is_older and is_same_run) or self._is_copy(theirs):
                return
            raise ConflictError(
                f"It holds {name}, which this run did not resume from, and is left as it is. Call "
                "resume() to go on from the newest in either place, or use another mirror."
            )

    def _is_copy(self, theirs: CatalogEntry) -> bool:
        ours = [*self._inherited, self._source.known.get_usable(theirs.name)]
        return any(file and file.write_id == theirs.write_id for file in ours)


def _may_differ(name: str, original: Item, copy: Item) -> bool:
    """Tell from two listings whether a checkpoint may have been replaced since it was copied."""
    if original.size != copy.size or names.number_of(name) is None:
        return True
    if original.time is None or copy.time is None:
        return False
    return original.time - copy.time > _CLOCK_GRAIN
