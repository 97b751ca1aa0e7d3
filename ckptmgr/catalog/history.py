"""Keeps a folder to one history, without locks.

A manager may add to a folder only while the newest good checkpoint there is one that it wrote or
resumed. Commits are create-only, so of two jobs that race for one name, one is told.
"""

import secrets
from collections.abc import Collection, Mapping
from datetime import UTC, datetime

from ckptmgr.archive.metadata import Metadata
from ckptmgr.catalog import names
from ckptmgr.catalog.listing import Listed, describe, survey
from ckptmgr.errors import ConflictError, DamagedError, NotFoundError, StorageError, log
from ckptmgr.policy import Keep, retained
from ckptmgr.storage import Folder, Upload


class History:
    """The part of a folder that one manager answers for."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.adopt({}, None)

    def adopt(
        self, listing: Mapping[str, Listed], head: int | None, damaged: Collection[str] = ()
    ) -> None:
        """Take over what `resume` listed. It went on from N=`head`, past the `damaged` files."""
        self._known = {name: listing[name] for _, name in names.numbered(listing)}
        self._head = head
        self._damaged = set(damaged)
        self._attempts: set[str] = set()
        self._extends = False

    def precheck(self, number: int, file: str) -> None:
        """Raise if a save is bound to be refused. Once a check has passed, this does no I/O."""
        if not self._extends:
            self._check_folder()
        self._check_order(number, file)

    def commit(self, upload: Upload, file: str, size: int, metadata: Metadata) -> None:
        """Make `upload` visible as `file`, provided that it extends the history."""
        assert metadata.number is not None
        # Remembered first: the commit may land though it raises, or land from another node.
        self._attempts.add(metadata.write_id)
        damaged = self._check_folder()
        self._check_order(metadata.number, file)
        if damaged:
            log.warning("Moved damaged checkpoints to %s.", self._move(damaged, "damaged"))
        is_named = names.number_of(file) is None
        try:
            upload.commit(replace=is_named or file in self._known)
        except ConflictError:
            self._extends = False
            if self._write_id(file) != metadata.write_id:
                raise
        self._attempts.discard(metadata.write_id)
        if not is_named:
            path = self.folder.locate(file)
            self._known[file] = Listed(file, path, size, metadata.write_id, metadata)
            self._head = metadata.number

    def prune(self, keep: Keep) -> None:
        """Delete what `keep` has no reason to keep. Call it only after a commit."""
        # A file that could not be read may be the best one, and cannot stand in for a good one.
        sound = names.numbered(name for name, file in self._known.items() if not file.problem)
        reasons = retained(keep, {number: self._known[name].metrics for number, name in sound})
        for number, name in sound:
            if not reasons[number]:
                try:
                    self.folder.delete(name)
                    del self._known[name]
                except StorageError as error:  # the new checkpoint is safe, so training goes on
                    log.warning("%s The next save tries again.", error)

    def set_aside(self, above: int | None) -> None:
        """Move the checkpoints after N=`above`, or all of them, into a subfolder."""
        listing = survey(self.folder)
        numbers = {name: number for number, name in names.numbered(listing)}
        for name in names.named(listing):
            metadata = listing[name].metadata
            numbers[name] = metadata.number if metadata and metadata.number is not None else -1
        # Highest first, so that an interruption leaves a history without holes.
        files = sorted(numbers, key=numbers.__getitem__, reverse=True)
        if files := [name for name in files if above is None or numbers[name] > above]:
            log.warning("Moved %d checkpoints to %s.", len(files), self._move(files, "set-aside"))

    def _check_folder(self) -> list[str]:
        """Raise unless the newest good checkpoint is ours. Return the damaged files above it."""
        self._extends = False
        sizes = self.folder.sizes()
        self._known = {name: file for name, file in self._known.items() if name in sizes}
        damaged = []
        for number, name in reversed(names.numbered(sizes)):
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
                self._known[name], self._head = found, number
                break
            if known is None or known.write_id != found.write_id:
                raise self._conflict(name)
            if name in self._damaged:
                damaged.append(name)
            elif self._head is None or number > self._head:
                raise self._conflict(name)
            else:
                break
        self._extends = True
        return damaged

    def _check_order(self, number: int, file: str) -> None:
        if self._head is not None and number < self._head and names.number_of(file) is not None:
            raise ConflictError(
                f"Cannot save N={number} in {self.folder.url}: the run is already at "
                f"N={self._head}. Count on from what resume() returns, go back with rollback(n), "
                "or begin again with restart()."
            )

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
        for name in files:
            self.folder.move(name, subfolder)
            self._known.pop(name, None)
            self._damaged.discard(name)
        return self.folder.locate(subfolder)
