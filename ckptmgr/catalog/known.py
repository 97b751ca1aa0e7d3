"""What one manager knows of the checkpoints in one folder."""

import threading
from collections.abc import Collection, Iterable, Mapping

from ckptmgr.catalog.listing import CatalogEntry, read_entries
from ckptmgr.storage import Folder


class KnownFiles:
    """The checkpoints that a manager wrote or adopted. Any thread may use it.

    An adopted file is read only when a decision depends on it, so an old run costs no more than a
    young one.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._files: dict[str, CatalogEntry] = {}
        self._unusable: dict[str, str] = {}
        self._run_id: str | None = None
        self._changes: set[str] = set()
        self._surprises = 0

    @property
    def surprises(self) -> int:
        """How many changes there have been, other than a new newest file and a prune."""
        return self._surprises

    def get(self, name: str) -> CatalogEntry | None:
        """Return one file, whether or not it is usable."""
        return self._files.get(name)

    def get_usable(self, name: str) -> CatalogEntry | None:
        """Return one file, unless it is unusable."""
        return None if name in self._unusable else self._files.get(name)

    def usable(self) -> dict[str, CatalogEntry]:
        """Return the files that are not waiting to be moved aside."""
        with self._lock:
            files = self._files.copy()
            for name in self._unusable:
                files.pop(name, None)
        return files

    def unusable(self) -> dict[str, str]:
        """Return the files that are waiting to be moved aside, each with its subfolder's label."""
        with self._lock:
            return {name: label for name, label in self._unusable.items() if name in self._files}

    def adopt(
        self, listing: Mapping[str, CatalogEntry], run_id: str | None, unusable: Mapping[str, str]
    ) -> None:
        """Start again from a listing, less the files that are another run's."""
        with self._lock:
            self._unusable = dict(unusable)
            self._run_id = run_id
            self._changes.update(self._files, listing)
            self._files = {name: file for name, file in listing.items() if self._is_ours(file)}
            self._surprises += 1

    def add(self, file: CatalogEntry, *, is_surprise: bool) -> None:
        """Note a file that has been committed."""
        with self._lock:
            self._files[file.name] = file
            self._changes.add(file.name)
            if is_surprise:
                self._surprises += 1

    def mark_usable(self, name: str) -> None:
        """Note that the unusable file of this name has been moved or replaced."""
        with self._lock:
            self._unusable.pop(name, None)

    def forget(self, name: str, *, is_surprise: bool) -> None:
        """Note that a file is gone."""
        with self._lock:
            self._files.pop(name, None)
            self._changes.add(name)
            if is_surprise:
                self._surprises += 1

    def forget_unlisted(self, listed: Collection[str]) -> list[CatalogEntry]:
        """Forget the files that a new listing lacks, and return them."""
        with self._lock:
            gone = [self._files[name] for name in self._files.keys() - listed]
        for file in gone:
            self.forget(file.name, is_surprise=True)
        return gone

    def read(self, names: Iterable[str]) -> bool:
        """Read the metadata of any of `names` that is unread, and tell whether there was one.

        Those that prove to be gone, or another run's, are forgotten.
        """
        unread = [file for file in map(self.get, names) if file and not file.is_read]
        found = read_entries(self._folder, unread)
        with self._lock:
            for file in unread:
                if self._files.get(file.name) is file:  # no other thread has replaced it meanwhile
                    self._note_read(file.name, found.get(file.name))
        return bool(unread)

    def mark_all_changed(self) -> None:
        """Have the next `take_changes` give every file."""
        with self._lock:
            self._changes.update(self._files)

    def take_changes(self) -> dict[str, CatalogEntry | None]:
        """Return how `usable` has changed since the last call. None stands for a file that went."""
        with self._lock:
            changes = {name: self.get_usable(name) for name in self._changes}
            self._changes = set()
        return changes

    def _note_read(self, name: str, found: CatalogEntry | None) -> None:
        self._changes.add(name)
        if found is None or not self._is_ours(found):
            del self._files[name]
            self._surprises += 1
            return
        self._files[name] = found
        if found.problem:
            self._surprises += 1

    def _is_ours(self, file: CatalogEntry) -> bool:
        if file.name in self._unusable or self._run_id is None:
            return True
        return file.run_id in (None, self._run_id)
