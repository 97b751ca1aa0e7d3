"""The files that belong to a checkpoint and lie beside it: its shards and its score files."""

import threading
from collections.abc import Iterable
from time import monotonic

from ckptmgr.catalog import names
from ckptmgr.catalog.names import Owner
from ckptmgr.catalog.scores import put_small_file, read_scores
from ckptmgr.errors import DamagedError, NotFoundError
from ckptmgr.storage import Folder


class Companions:
    """The shards and score files in a folder's last listing. Any thread may use it."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._listed: set[str] = set()
        self._listed_at = 0.0
        self._owners: dict[str, Owner] = {}
        self._by_file: dict[str, set[str]] = {}
        self._scores: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._owners

    def owners(self) -> dict[str, Owner]:
        """Return the checkpoint that each belongs to, by name."""
        with self._lock:
            return self._owners.copy()

    def of(self, file: str) -> dict[str, Owner]:
        """Return those that are named after one checkpoint's file, whatever their write id."""
        with self._lock:
            return {name: self._owners[name] for name in self._by_file.get(file, ())}

    def score_files(self, file: str | None = None) -> set[str]:
        """Return the names of the score files: all, or those beside one checkpoint."""
        with self._lock:
            if file is None:
                return self._scores.copy()
            return self._scores.intersection(self._by_file.get(file, ()))

    def list(self) -> set[str]:
        """List the folder, and return the names of all its files."""
        started = monotonic()
        listed = self._folder.file_names(known=self._listed)
        self.note(listed)
        self._listed_at = started
        return listed

    def list_unless_done_since(self, moment: float) -> None:
        """List the folder, if the last listing began before a `monotonic` time."""
        if self._listed_at < moment:
            self.list()

    def note(self, listed: set[str]) -> None:
        """Take in the names of the folder's files, from a listing made for another purpose."""
        with self._lock:
            self._remove(self._listed - listed)
            self._add(listed - self._listed)

    def note_deleted(self, deleted: Iterable[str]) -> None:
        """Forget files that have been deleted since the listing."""
        with self._lock:
            self._remove(deleted)

    def copy_scores(self, name: str, target: "Companions") -> None:
        """Copy one score file to another location, unless it is gone or damaged."""
        try:
            put_small_file(target._folder, name, read_scores(self._folder, name))
        except NotFoundError:
            self.note_deleted([name])
        except DamagedError:  # whoever reads the scores warns of it
            with self._lock:
                self._scores.discard(name)
        else:
            with target._lock:
                target._add({name})

    def _add(self, added: set[str]) -> None:
        self._listed |= added
        for name, owner in names.companions(added).items():
            self._owners[name] = owner
            self._by_file.setdefault(owner.file, set()).add(name)
            if name.endswith(names.SCORES_SUFFIX):
                self._scores.add(name)

    def _remove(self, removed: Iterable[str]) -> None:
        for name in removed:
            self._listed.discard(name)
            self._scores.discard(name)
            owner = self._owners.pop(name, None)
            if owner is None:
                continue
            self._by_file[owner.file].remove(name)
            if not self._by_file[owner.file]:
                del self._by_file[owner.file]
