"""Keeps a folder to one history, without locks.

A manager may add to a folder only while the newest good checkpoint there is one that it wrote or
resumed. A commit fails if its name is taken, so when two jobs race for one name, the loser gets an
error.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from time import monotonic

from ckptmgr.archive.copier import copy_verified
from ckptmgr.archive.metadata import Metadata
from ckptmgr.archive.reader import ArchiveReader, read_archive
from ckptmgr.catalog import names
from ckptmgr.catalog.aside import DAMAGED, SET_ASIDE, Aside, checkpoints_after
from ckptmgr.catalog.companions import Companions
from ckptmgr.catalog.known import KnownFiles
from ckptmgr.catalog.listing import CatalogEntry, describe, write_id_of
from ckptmgr.catalog.litter import Litter
from ckptmgr.catalog.retention import Selector
from ckptmgr.catalog.scores import Scores
from ckptmgr.catalog.shards import copy_shards, require_shards
from ckptmgr.config import policy
from ckptmgr.config.policy import Retention
from ckptmgr.errors import ConflictError, DamagedError, NotFoundError, StorageError
from ckptmgr.logs import log, warn
from ckptmgr.storage import Folder, Upload

_SWEEP_EVERY_S = 3600.0
_NO_HEAD = -1  # below every N


class History:
    """The checkpoints in a folder that one manager is responsible for.

    `scores` may be shared with another location of the run.
    """

    def __init__(self, folder: Folder, scores: Scores | None = None) -> None:
        self.folder = folder
        self.scores = scores or Scores()
        self.known = KnownFiles(folder)
        self.companions = Companions(folder)
        self._litter = Litter(folder, self.known, self.companions)
        self._selector = Selector(self.known, self.scores)
        self._next_sweep = 0.0
        self.adopt({}, None)

    @property
    def files(self) -> dict[str, CatalogEntry]:
        """The usable checkpoints that it wrote or adopted. Any thread may ask."""
        return self.known.usable()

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
        self.known.adopt(listing, run_id, unusable or {})
        self._head = _NO_HEAD if head is None else head
        self._is_checked = False  # whether the last check found the history to be ours
        self._newest: CatalogEntry | None = None  # as of that check, and our commits since
        self._attempts: set[str] = set()  # the write ids of commits whose outcome is unknown
        self._begun: list[str] = []  # the files of the saves since the last commit
        self._inherited_ids: set[str] | None = None  # those with companions at the first check
        self.written: set[str | None] = set()
        """The write ids of the files that it has committed since."""

    def precheck(self, number: int, file: str) -> None:
        """Raise if a save is bound to be refused. Once a check has passed, this does no I/O."""
        if not self._is_checked:
            self._check_folder()
        if number < self._head and names.number_of(file) is not None:
            raise ConflictError(
                f"Cannot save N={number} in {self.folder.url}: the run is already at "
                f"N={self._head}. Count on from what resume() returns, go back with rollback(n), "
                "or begin again with restart()."
            )
        self._begun.append(file)

    def create(self, file: str, size: int) -> AbstractContextManager[Upload]:
        """Start a file. Now and then, first free the room that dead jobs' uploads take."""
        if monotonic() >= self._next_sweep:
            self._sweep()
        return self.folder.create(file, size)

    def commit(
        self, upload: Upload, file: str, size: int, metadata: Metadata
    ) -> list[CatalogEntry]:
        """Make `upload` visible as `file`, provided that the history is still ours.

        Return the damaged files that were moved aside for it.
        """
        entry = CatalogEntry(file, self.folder.locate(file), size, metadata.write_id, metadata)
        # Remembered first: the commit may land though it raises, or land from another node.
        self._attempts.add(metadata.write_id)
        damaged = self._clear_the_way()
        unlisted = [name for name in metadata.shards if name not in self.companions]
        require_shards(self.folder, unlisted, file)
        outdated = self._outdated_by(entry)
        self._publish(upload, entry, replace=entry.number is None or bool(self.known.get(file)))
        self._begun.clear()
        self._litter.retire(outdated | self._attempts)
        self._delete_litter(file)
        return damaged

    def copy_from(
        self,
        folder: Folder,
        file: CatalogEntry,
        after_chunk: Callable[[], object],
        *,
        is_catching_up: bool = False,
    ) -> None:
        """Commit a verified copy of one of our files in another folder.

        With `is_catching_up`, it follows on another copy, and a file that only fills a gap in the
        history costs no listing.
        """

        def copy(archive: ArchiveReader) -> None:
            if archive.metadata is None or archive.write_id != file.write_id:
                raise NotFoundError(f"{file.path} has been replaced by another file.")
            if file.shards:
                if not (is_catching_up and self._is_gap(file)):
                    self._clear_the_way()  # a damaged copy's shards have the same names
                copy_shards(folder, self.folder, archive.metadata, file.path, after_chunk)
            with self.create(file.name, archive.size) as upload:
                copy_verified(archive, self.folder, upload, after_chunk)
                if is_catching_up and self._is_gap(file) and self._still_has_newest():
                    self._fill_gap(upload, file)
                else:
                    self.commit(upload, file.name, archive.size, archive.metadata)

        if not self._is_checked:
            self._check_folder()
        read_archive(folder, file.name, copy)

    def prune(
        self, keep: Retention, spare: Callable[[CatalogEntry], bool] = lambda file: False
    ) -> None:
        """Delete what `keep` has no reason to keep. `spare` is asked just before each deletion."""
        if policy.keeps_everything(keep):
            return
        try:
            unwanted = self._unwanted(keep)
            if any(policy.awaits_score(keep, file.metrics) for file in unwanted):
                self.companions.list()  # a score may have come since the commit's listing
                unwanted = self._unwanted(keep)
        except StorageError as error:
            _warn_of_failed_prune(error)
            return
        has_deleted = False
        for file in unwanted:
            if spare(file) or self.scores.is_in_doubt(file.write_id):
                continue
            try:
                self.folder.delete(file.name)
            except StorageError as error:  # the new checkpoint is safe, so training goes on
                _warn_of_failed_prune(error)
                continue
            self.known.forget(file.name, is_surprise=False)
            self._litter.retire([file.write_id])
            has_deleted = True
        if has_deleted:
            self._delete_litter(None)

    def clear_litter(self) -> None:
        """Delete what unfinished saves of any N have left: our own, and those of earlier jobs.

        Shards that another process has written since our first check may be a live job's, and stay.
        """
        self._sweep()
        self._check_folder()
        abandoned_ids = self._inherited_ids or set()
        failed_files = self._begun[:-1]  # the last save is the one that needs the room
        del self._begun[:-1]
        self._litter.delete_abandoned(
            lambda owner: owner.write_id in abandoned_ids or owner.file in failed_files
        )

    def set_aside(self, above: int | None) -> None:
        """Move the checkpoints after N=`above`, or all of them, into a subfolder."""
        files = checkpoints_after(self.folder, above)
        if files:
            url = self._move(files, SET_ASIDE)
            what = files[0] if len(files) == 1 else f"{len(files)} checkpoints"
            warn("moved-aside", f"Moved {what} to {url}.")

    def _publish(self, upload: Upload, file: CatalogEntry, *, replace: bool) -> None:
        try:
            upload.commit(replace=replace)
        except ConflictError:
            if write_id_of(self.folder, file.name) != file.write_id:
                self._is_checked = False
                raise
        self._attempts -= {file.write_id}
        self.known.mark_usable(file.name)
        self._note_written(file)

    def _note_written(self, file: CatalogEntry) -> None:
        self.written.add(file.write_id)
        self.known.add(file, is_surprise=file.number is not None and file.number <= self._head)
        if file.number is not None:
            self._head = max(file.number, self._head)
            if self._newest is None or file.age() >= self._newest.age():
                self._newest = file

    def _is_gap(self, file: CatalogEntry) -> bool:
        """Tell whether committing a file would replace none, and leave the newest as it is."""
        if not self._is_checked or self._newest is None or self.known.unusable():
            return False
        return self.known.get(file.name) is None and file.age() < self._newest.age()

    def _still_has_newest(self) -> bool:
        """Tell whether there has been no rollback or restart, which move the newest file first."""
        newest = self._newest
        return newest is not None and write_id_of(self.folder, newest.name) == newest.write_id

    def _fill_gap(self, upload: Upload, file: CatalogEntry) -> None:
        assert file.write_id
        self._attempts.add(file.write_id)
        require_shards(self.folder, file.shards, file.name)
        copy = file._replace(path=self.folder.locate(file.name), added=None)
        self._publish(upload, copy, replace=False)

    def _outdated_by(self, file: CatalogEntry) -> set[str | None]:
        """Return the write ids that are finished with once `file` has been committed."""
        if file.number is not None and file.number > self._head:
            # Any other save of these N began before this commit, so its own check will refuse it.
            overtaken = range(self._head + 1, file.number + 1)
            owners = self.companions.owners().values()
            return {each.write_id for each in owners if each.number_is_in(overtaken)}
        owners_of_name = self.companions.of(file.name).values()
        if any(owner.write_id != file.write_id for owner in owners_of_name):
            return {write_id_of(self.folder, file.name)}  # the file that it replaces
        return set()

    def _unwanted(self, keep: Retention) -> list[CatalogEntry]:
        if policy.goes_by_scores(keep):
            self.scores.read(self.folder, self.companions.score_files())
        return self._selector.unwanted(keep)

    def _delete_litter(self, committed: str | None) -> None:
        try:
            self._litter.delete(self._head, committed)
        except StorageError as error:
            _warn_of_failed_prune(error)

    def _sweep(self) -> None:
        self._next_sweep = monotonic() + _SWEEP_EVERY_S
        try:
            self.folder.sweep(names.PREFIX)
        except StorageError as error:  # it takes rights that saving does not
            log.debug("%s", error)

    def _clear_the_way(self) -> list[CatalogEntry]:
        """Check the folder, and move the unusable files aside. Return the damaged ones."""
        labels = dict.fromkeys(self._check_folder(), DAMAGED) | self.known.unusable()
        damaged = [self.known.get(name) for name in labels if labels[name] == DAMAGED]
        for label in set(labels.values()):
            url = self._move([name for name in labels if labels[name] == label], label)
            warn("moved-aside", f"Moved {label} checkpoints to {url}.")
        return [file for file in damaged if file]

    def _check_folder(self) -> list[str]:
        """Raise unless the newest good checkpoint is ours. Return the bad files above it."""
        self._is_checked = False
        self._newest = None
        listed = self.companions.list()
        self._litter.retire(file.write_id for file in self.known.forget_unlisted(listed))
        if self._inherited_ids is None:
            self._inherited_ids = {owner.write_id for owner in self.companions.owners().values()}
        bad = []
        for number, name in names.newest_first(listed):
            self.known.read([name])
            try:
                found = describe(self.folder, name)
            except NotFoundError:
                continue
            except DamagedError:
                if self.known.get(name) is None:
                    raise self._conflict(name) from None
                bad.append(name)
                continue
            if self._is_usable(found, number):
                self._newest = found
                break
            bad.append(name)
        self._is_checked = True
        return bad

    def _is_usable(self, found: CatalogEntry, number: int) -> bool:
        """Tell whether the history may go on from a readable file. Raise if it is not ours."""
        known = self.known.get(found.name)
        is_same = known is not None and known.write_id == found.write_id
        if found.write_id in self._attempts:
            if not is_same:  # another node has dealt with any unusable file of that name
                self.known.mark_usable(found.name)
            self._note_written(found)
            return True
        if known is None:
            raise self._conflict(found.name)
        if self.known.get_usable(found.name) is None:
            if not is_same:
                raise self._conflict(found.name)
            return False
        # A file that could not be read when it was listed has no id to compare.
        if number > self._head or not (is_same or known.problem):
            raise self._conflict(found.name)
        return True

    def _conflict(self, name: str) -> ConflictError:
        return ConflictError(
            f"Cannot save in {self.folder.url}: it holds {name}, which this manager neither wrote "
            "nor resumed. Continue that run with resume(), set later checkpoints aside with "
            "rollback(n), or set all aside with restart(). If another job is saving there, stop it."
        )

    def _move(self, files: list[str], label: str) -> str:
        """Move checkpoints into a new subfolder, and return its location."""
        aside = Aside(self.folder, self.companions, label)
        self.companions.list()
        for name in files:
            aside.take_checkpoint(name, spared_ids=self._attempts)
            self.known.forget(name, is_surprise=True)
            self.known.mark_usable(name)
            aside.take_scores([name])
        self.companions.list()
        aside.take_scores(files)  # any that were added meanwhile
        return aside.url


def _warn_of_failed_prune(error: StorageError) -> None:
    warn("prune-failed", f"{error} The next save tries again.")
