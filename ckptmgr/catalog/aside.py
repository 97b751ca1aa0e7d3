"""The subfolders that hold what a rollback, a restart or damage has taken out of a run."""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from ckptmgr.catalog import names
from ckptmgr.catalog.companions import Companions
from ckptmgr.catalog.listing import Listing, file_sizes
from ckptmgr.storage import Folder, Item
from ckptmgr.threads import run_parallel

DAMAGED = "damaged"
SET_ASIDE = "set-aside"

_NAME = re.compile(rf"({DAMAGED}|{SET_ASIDE})-[0-9]{{8}}T.*")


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


class AsideSummary(NamedTuple):
    """One such subfolder, as it was listed."""

    name: str
    label: str
    folder: Folder
    files: list[str]
    """Its checkpoints, and then their companions."""
    size: int
    time: datetime | None
    """When the newest of them was written."""

    def delete(self) -> None:
        """Delete those files, and then the subfolder unless somebody has put more into it."""
        for name in self.files:  # in order, so that no checkpoint is left without its shards
            self.folder.delete(name)
        self.folder.remove_if_empty()


def asides_in(folder: Folder, items: Mapping[str, Item]) -> list[AsideSummary]:
    """Return such subfolders of a listed folder, in order of name."""
    found = []

    def measure(name: str, label: str) -> None:
        subfolder = folder.subfolder(name)
        inside = subfolder.items()
        files = names.checkpoints_and_companions(file_sizes(inside))
        size = sum(inside[each].size for each in files)
        time = max(filter(None, (inside[each].time for each in files)), default=None)
        found.append(AsideSummary(name, label, subfolder, files, size, time))

    labels = {name: label_of(name) for name, item in items.items() if item.is_folder}
    tasks = (partial(measure, name, label) for name, label in labels.items() if label)
    run_parallel(tasks, folder.workers)
    return sorted(found, key=lambda each: each.name)
