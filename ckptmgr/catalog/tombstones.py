"""Records of a rollback or restart, so that a disk which missed it cannot undo it."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from ckptmgr.catalog.listing import CatalogEntry
from ckptmgr.catalog.scores import put_small_file
from ckptmgr.storage import Folder

_NAME = re.compile(r"set-aside-([0-9a-f]+)-([0-9]+)-from-([0-9]+)\.txt")
_TEXT = b"Marks a rollback or restart, so that an old disk cannot undo it. Its name says all.\n"

EVERY_GENERATION = 0


class Tombstone(NamedTuple):
    """The run's checkpoints from N=`first` on were set aside, if of an earlier generation."""

    run_id: str
    generation: int
    first: int

    def supersedes(self, file: CatalogEntry) -> bool:
        """Tell whether `file` belongs to what was set aside."""
        metadata = file.metadata
        if metadata is None or metadata.run_id != self.run_id:
            return False
        is_earlier = self.generation == EVERY_GENERATION or metadata.generation < self.generation
        return is_earlier and (metadata.number or 0) >= self.first

    def write(self, folder: Folder) -> None:
        """Record in `folder` that its superseded files have been set aside."""
        name = f"set-aside-{self.run_id}-{self.generation}-from-{self.first}.txt"
        put_small_file(folder, name, _TEXT)


def tombstones_in(files: Iterable[str]) -> set[Tombstone]:
    """Return the tombstones among a folder's `files`."""
    matches = filter(None, map(_NAME.fullmatch, files))
    return {Tombstone(match[1], int(match[2]), int(match[3])) for match in matches}
