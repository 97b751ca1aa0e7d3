"""Keeps a folder to one history, without locks.

A manager may add to a folder only while the newest good checkpoint there is one that it wrote or
resumed. A commit fails if its name is taken, so when two jobs race for one name, the loser gets an
error.
"""

import secrets
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from itertools import pairwise
from time import monotonic

from ckptmgr.archive.copier import copy_verified
from ckptmgr.archive.metadata import Metadata
from ckptmgr.archive.reader import ArchiveReader, read_archive
from ckptmgr.catalog import names
from ckptmgr.catalog.companions import Companions
from ckptmgr.catalog.listing import CatalogEntry, Listing, describe, read_entries
from ckptmgr.catalog.scores import Scores
from ckptmgr.catalog.shards import copy_shards
from ckptmgr.config import policy
from ckptmgr.config.policy import Retention
from ckptmgr.errors import ConflictError, DamagedError, NotFoundError, StorageError
from ckptmgr.logs import log
from ckptmgr.storage import Folder, Upload

DAMAGED, SET_ASIDE = "damaged", "set-aside"

_SWEEP_EVERY_S = 3600.0
_NO_METRICS: policy.Metrics = {}


def retained_files(
    keep: Retention, files: Mapping[str, CatalogEntry], scores: Scores
) -> dict[str, list[str]]:
    """Return the reasons to keep each numbered file, in rising order.

    A file with a `problem` gets no entry. It may be the best, so it must not be deleted, and it
    must not count as one of the good files that are kept either.
    """
    sound = names.numbered([name for name, file in files.items() if not file.problem])
    metrics: dict[int, policy.Metrics] = dict.fromkeys(dict(sound), _NO_METRICS)
    if any(rule.best or rule.pending for rule in policy.rules(keep)):
        metrics = {number: files[name].scored(scores).metrics for number, name in sound}
    reasons = policy.retained(keep, metrics)
    return {name: reasons[number] for number, name in sound}


class History:
    """The checkpoints in a folder that one manager is responsible for.

    A file that it adopted is read only when a decision depends on it, so an old run costs no more
    than a young one. `scores` may be shared with another location of the run.
    """

    def __init__(self, folder: Folder, scores: Scores | None = None) -> None:
        self.folder, self.scores = folder, scores or Scores()
        self.companions = Companions(folder)
        self._lock = threading.Lock()  # for `_known`, which the mirror's thread fills in too
        self._next_sweep = 0.0
        self._known: dict[str, CatalogEntry] = {}
        self._changes: set[str] = set()
        self._surprises = 0  # changes other than a new newest file and a prune
        self._settled: tuple[object, set[str]] = None, set()
        self.adopt({}, None)

    @property
    def files(self) -> dict[str, CatalogEntry]:
        """The usable checkpoints that it wrote or adopted. Any thread may ask."""
        files = self._known.copy()
        for name in self._unusable.copy():
            files.pop(name, None)
        return files

    def adopt(
        self,
        listing: Mapping[str, CatalogEntry],
        head: int | None,
        run_id: str | None = None,
        unusable: Mapping[str, str] | None = None,
    ) -> None:
        """Take over this run's files from the listing of a `resume` that went on from N=`head`.

        The next commit moves each `unusable` file to a subfolder with the label that it maps to.
        """
        self._unusable, self._head, self._run_id = dict(unusable or {}), head, run_id
        with self._lock:
            self._changes |= {*self._known, *listing}
            self._known = {name: file for name, file in listing.items() if self._is_ours(file)}
            self._surprises += 1
        self._attempts: set[str] = set()
        self._extends = False
        self.written: set[str | None] = set()
        """The write ids of the files that it has committed since."""

    def mark_all_changed(self) -> None:
        """Have the next `take_changes` give every file."""
        with self._lock:
            self._changes.update(self._known)

    def take_changes(self) -> dict[str, CatalogEntry | None]:
        """Return how `files` has changed since the last call. None stands for one that is gone."""
        with self._lock:
            changes, self._changes = self._changes, set()
            return {n: None if n in self._unusable else self._known.get(n) for n in changes}

    def read(self, files: Iterable[str]) -> bool:
        """Read the metadata of any of `files` that is unread, and tell whether there was one.

        Those that prove to be gone, or another run's, are forgotten. Any thread may call it.
        """
        unread = [file for file in map(self._known.get, files) if file and not file.is_read]
        found = read_entries(self.folder, unread)
        with self._lock:
            for file in (file for file in unread if self._known.get(file.name) is file):
                if file.name in found and self._is_ours(found[file.name]):
                    self._known[file.name] = found[file.name]
                else:
                    del self._known[file.name]
                self._changes.add(file.name)
                self._surprises += file.name not in self._known or bool(found[file.name].problem)
        return bool(unread)

    def precheck(self, number: int, file: str) -> None:
        """Raise if a save is bound to be refused. Once a check has passed, this does no I/O."""
        if not self._extends:
            self._check_folder()
        if self._head is not None and number < self._head and names.number_of(file) is not None:
            raise ConflictError(
                f"Cannot save N={number} in {self.folder.url}: the run is already at "
                f"N={self._head}. Count on from what resume() returns, go back with rollback(n), "
                "or begin again with restart()."
            )

    def create(self, file: str, size: int) -> AbstractContextManager[Upload]:
        """Start a file. Now and then, first free the room that dead jobs' uploads take."""
        if monotonic() >= self._next_sweep:
            self._sweep()
        return self.folder.create(file, size)

    def clear_litter(self) -> None:
        """Delete what unfinished saves of any N have left. No save may be under way."""
        self._sweep()
        self._check_folder()
        self.read(file for file, _ in self.companions.owners.values())
        self.companions.delete_unclaimed(self.files, lambda file: True)

    def commit(
        self, upload: Upload, file: str, size: int, metadata: Metadata
    ) -> list[CatalogEntry]:
        """Make `upload` visible as `file`, provided that the history is still ours.

        Return the damaged files that were moved aside for it.
        """
        # Remembered first: the commit may land though it raises, or land from another node.
        self._attempts.add(metadata.write_id)
        damaged = self._clear_the_way()
        number = names.number_of(file)
        try:
            upload.commit(replace=number is None or file in self._known)
        except ConflictError:
            if self._write_id(file) != metadata.write_id:
                self._extends = False
                raise
        self._attempts.discard(metadata.write_id)
        self._unusable.pop(file, None)
        self._note_written(
            CatalogEntry(file, self.folder.locate(file), size, metadata.write_id, metadata)
        )
        if number is not None:
            self._head = max(number, self._head or 0)
        self._delete_companions(file)
        return damaged

    def copy_from(
        self, folder: Folder, file: CatalogEntry, after_chunk: Callable[[], object]
    ) -> None:
        """Commit a verified copy of one of our files in another folder."""

        def copy(archive: ArchiveReader) -> None:
            if archive.metadata is None or archive.write_id != file.write_id:
                raise NotFoundError(f"{file.path} has been replaced by another file.")
            if file.shards:
                self._clear_the_way()  # a damaged copy's shards have the same names
                copy_shards(folder, self.folder, archive.metadata, file.path, after_chunk)
            with self.create(file.name, archive.size) as upload:
                copy_verified(archive, self.folder, upload, after_chunk)
                self.commit(upload, file.name, archive.size, archive.metadata)

        if not self._extends:
            self._check_folder()
        read_archive(folder, file.name, copy)

    def prune(
        self, keep: Retention, spare: Callable[[CatalogEntry], bool] = lambda file: False
    ) -> None:
        """Delete what `keep` has no reason to keep, unless `spare` says so."""
        try:
            unwanted = self._unwanted(keep)
            if any(policy.awaits_score(keep, file.metrics) for file in unwanted):
                self.companions.list()  # a score may have come since the commit's listing
                unwanted = self._unwanted(keep)
        except StorageError as error:
            log.warning("%s The next save tries again.", error)
            return
        doomed = [f for f in unwanted if not (spare(f) or self.scores.is_in_doubt(f.write_id))]
        for file in doomed:
            try:
                self.folder.delete(file.name)
                self._forget([file.name], is_prune=True)
            except StorageError as error:  # the new checkpoint is safe, so training goes on
                log.warning("%s The next save tries again.", error)
        if doomed:
            self._delete_companions(None)

    def set_aside(self, above: int | None) -> None:
        """Move the checkpoints after N=`above`, or all of them, into a subfolder."""
        listing = Listing(self.folder)
        numbers = {name: number for number, name in names.numbered(listing.files)}
        listing.read(named := names.named(listing.files))
        for name in named:
            metadata = listing.files[name].metadata
            numbers[name] = metadata.number if metadata and metadata.number is not None else -1
        # Highest first, so that an interruption leaves a history without holes.
        files = sorted(numbers, key=numbers.__getitem__, reverse=True)
        if files := [name for name in files if above is None or numbers[name] > above]:
            what = files[0] if len(files) == 1 else f"{len(files)} checkpoints"
            log.warning("Moved %s to %s.", what, self._move(files, SET_ASIDE))

    def _is_ours(self, file: CatalogEntry) -> bool:
        run_ids = (self._run_id, file.run_id)
        return file.name in self._unusable or None in run_ids or file.run_id == self._run_id

    def _note_written(self, file: CatalogEntry) -> None:
        with self._lock:
            self.written.add(file.write_id)
            self._known[file.name] = file
            self._changes.add(file.name)
            self._surprises += 0 <= file.age()[0] <= (-1 if self._head is None else self._head)

    def _forget(self, files: Iterable[str], *, is_prune: bool = False) -> None:
        with self._lock:
            for name in files:
                self._known.pop(name, None)
                self._changes.add(name)
                self._surprises += not is_prune

    def _unwanted(self, keep: Retention) -> list[CatalogEntry]:
        """Return what `keep` has no reason to keep, having read every file that this rests on."""
        if policy.keeps_everything(keep):
            return []
        is_ranked = any(rule.best or rule.pending for rule in policy.rules(keep))
        if is_ranked:
            self.scores.read(self.folder, self.companions.scores)
        while True:
            # A milestone (a file kept by `every`) that is followed by another stays kept, and
            # affects no other file, as long as the run only grows and gets no scores. Skipping
            # those keeps the cost from growing with the run's age.
            basis = keep, self._surprises, self.scores.count
            settled = self._settled[1] if self._settled[0] == basis else set()
            known = self.files
            files = {name: known[name] for name in known.keys() - settled}
            if is_ranked and self.read(files):
                continue
            reasons = retained_files(keep, files, self.scores)
            unwanted = [name for name, why in reasons.items() if not why]
            # An unwanted file was displaced by one of the newest, or by the milestone before it.
            # Those must prove readable before it is deleted.
            decisive = [name for name, why in reasons.items() if "last" in why and unwanted]
            decisive += [before for before, name in pairwise(reasons) if not reasons[name]]
            if not self.read({*unwanted, *decisive}):
                break
        settled.update(a for a, b in pairwise(reasons) if reasons[a] == reasons[b] == ["every"])
        self._settled = basis, settled
        return [files[name].scored(self.scores) for name in unwanted]

    def _sweep(self) -> None:
        self._next_sweep = monotonic() + _SWEEP_EVERY_S
        try:
            self.folder.sweep(names.PREFIX)
        except StorageError as error:  # it takes rights that saving does not
            log.debug("%s", error)

    def _clear_the_way(self) -> list[CatalogEntry]:
        """Check the folder, and move the unusable files aside. Return the damaged ones."""
        labels = {name: self._unusable.get(name, DAMAGED) for name in self._check_folder()}
        damaged = [self._known[name] for name, label in labels.items() if label == DAMAGED]
        for label in set(labels.values()):
            aside = self._move([name for name in labels if labels[name] == label], label)
            log.warning("Moved %s checkpoints to %s.", label, aside)
        return damaged

    def _delete_companions(self, committed: str | None) -> None:
        def is_settled(file: str) -> bool:  # no other save of it can be committed any more
            number = names.number_of(file)
            head = -1 if self._head is None else self._head
            return file == committed or (number is not None and number <= head)

        try:
            if self._extends and self.companions.unclaimed(self.files, is_settled):
                self.read(names.named(self.files))  # one may be a copy that somebody has kept
                self.companions.delete_unclaimed(self.files, is_settled)
        except StorageError as error:
            log.warning("%s The next save tries again.", error)

    def _check_folder(self) -> list[str]:
        """Raise unless the newest good checkpoint is ours. Return the files to move aside."""
        self._extends = False
        listed = self.companions.list()
        self._forget(self._known.copy().keys() - listed)
        damaged = []
        for number, name in names.newest_first(listed):
            self.read([name])
            known = self._known.get(name)
            try:
                found = describe(self.folder, name)
            except NotFoundError:
                continue
            except DamagedError:
                if known is None:
                    raise self._conflict(name) from None
                damaged.append(name)
                continue
            if found.write_id in self._attempts:
                if known is None or known.write_id != found.write_id:
                    self._unusable.pop(name, None)  # another node has dealt with it
                self._note_written(found)
                self._head = max(number, self._head or 0)
                break
            # A file that could not be read when it was listed has no id to compare.
            unread = known and known.problem and name not in self._unusable
            if known is None or not (unread or known.write_id == found.write_id):
                raise self._conflict(name)
            if name in self._unusable:
                damaged.append(name)
            elif self._head is None or number > self._head:
                raise self._conflict(name)
            else:
                break
        self._extends = True
        return damaged + [
            name for name in self._unusable if name in self._known and name not in damaged
        ]

    def _conflict(self, name: str) -> ConflictError:
        return ConflictError(
            f"Cannot save in {self.folder.url}: it holds {name}, which this manager neither wrote "
            "nor resumed. Continue that run with resume(), set later checkpoints aside with "
            "rollback(n), or set all aside with restart(). If another job is saving there, stop it."
        )

    def _write_id(self, name: str) -> str | None:
        try:
            return describe(self.folder, name).write_id
        except (NotFoundError, DamagedError):
            return None

    def _move(self, files: list[str], label: str) -> str:
        subfolder = f"{label}-{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{secrets.token_hex(2)}"
        listed = self.companions.list()
        shards = names.shards(listed)
        for name in files:
            # Shards first: if an interruption left them behind, they would be deleted as orphans.
            for shard, (file, write_id) in shards.items():
                if file == name and write_id not in self._attempts:
                    self.folder.move(shard, subfolder)
            self.folder.move(name, subfolder)
            self._forget([name])
            self._unusable.pop(name, None)
            # Scores last: a checkpoint left behind without its scores could be pruned, even if it
            # is the best.
            self._move_scores(listed, {name}, subfolder)
        self._move_scores(self.companions.list(), set(files), subfolder)  # any added meanwhile
        return self.folder.locate(subfolder)

    def _move_scores(self, listed: Iterable[str], files: set[str], subfolder: str) -> None:
        for name, (file, _) in names.companions(names.scores(listed)).items():
            if file in files:
                self.folder.move(name, subfolder)
