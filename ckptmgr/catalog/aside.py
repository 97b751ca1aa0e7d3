"""The subfolders that hold what a rollback, a restart or damage has taken out of a run."""

import re
import secrets
from collections.abc import Collection, Iterable
from datetime import UTC, datetime

from ckptmgr.catalog import names
from ckptmgr.catalog.companions import Companions
from ckptmgr.catalog.listing import Listing
from ckptmgr.storage import Folder

DAMAGED = "damaged"
SET_ASIDE = "set-aside"

_NAME = re.compile(rf"({DAMAGED}|{SET_ASIDE})-[0-9]{{8}}T[0-9]{{6}}Z-[0-9a-f]{{4}}")


def label_of(subfolder: str) -> str | None:
    """Return `DAMAGED` or `SET_ASIDE` if this is the name of such a subfolder."""
    match = _NAME.fullmatch(subfolder)
    return match[1] if match else None


def checkpoints_after(folder: Folder, above: int | None) -> list[str]:
    """Return the numbered and named checkpoints after N=`above`, or all of them.

    The highest comes first, so that an interrupted move leaves a history without holes.
    """
    listing = Listing(folder)
    numbers = {name: number for number, name in names.numbered(listing.files)}
    named = names.named(listing.files)
    listing.read(named)
    for name in named:
        metadata = listing.files[name].metadata
        numbers[name] = metadata.number if metadata and metadata.number is not None else -1
    highest_first = sorted(numbers, key=numbers.__getitem__, reverse=True)
    return [name for name in highest_first if above is None or numbers[name] > above]


class Aside:
    """A new subfolder, into which checkpoints move with their companions."""

    def __init__(self, folder: Folder, companions: Companions, label: str) -> None:
        self._folder = folder
        self._companions = companions
        self._name = f"{label}-{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{secrets.token_hex(2)}"
        self.url = folder.locate(self._name)

    def take_checkpoint(self, file: str, spared_ids: Collection[str]) -> None:
        """Move a file, and its listed shards other than those of the saves in `spared_ids`."""
        # Shards first: if an interruption left them behind, they would be deleted as litter.
        for name, owner in names.shards(self._companions.of(file)).items():
            if owner.write_id not in spared_ids:
                self._folder.move(name, self._name)
        self._folder.move(file, self._name)

    def take_scores(self, files: Iterable[str]) -> None:
        """Move the listed score files of checkpoints that it has taken.

        They go last, since a checkpoint that is left without its scores could be pruned, even if it
        is the best.
        """
        for file in files:
            for name in names.scores(self._companions.of(file)):
                self._folder.move(name, self._name)
