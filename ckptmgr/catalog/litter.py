"""Deletes the shards and score files of checkpoints that are gone, or will never come.

Shards are written before the record that lists them. So a shard that no checkpoint claims may be a
dead job's, or a live job's that is about to commit, and it looks the same either way. It is deleted
only on evidence that its write id is finished with.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial

from ckptmgr.catalog import names
from ckptmgr.catalog.companions import Companions
from ckptmgr.catalog.known import KnownFiles
from ckptmgr.catalog.listing import describe, write_id_of
from ckptmgr.catalog.names import Owner
from ckptmgr.errors import CheckpointError, NotFoundError
from ckptmgr.storage import Folder
from ckptmgr.storage.base import STALE_AFTER_S, is_temporary_of
from ckptmgr.threads import run_parallel


class Litter:
    """Finds and deletes one folder's unclaimed companions."""

    def __init__(self, folder: Folder, known: KnownFiles, companions: Companions) -> None:
        self._folder = folder
        self._known = known
        self._companions = companions
        self._retired: set[str | None] = set()

    def retire(self, write_ids: Iterable[str | None]) -> None:
        """Note write ids that were pruned or replaced, or whose commit would now be refused."""
        self._retired.update(write_ids)

    def delete(self, head: int, committed: str | None) -> None:
        """Delete what is litter among the companions of N up to `head`, and of `committed`.

        A score file is written after its checkpoint, so one that is unclaimed is litter. Shards
        must be retired, or else be an hour older than `committed`, the file just committed.
        """

        def is_behind(owner: Owner) -> bool:
            number = names.number_of(owner.file)
            return owner.file == committed or (number is not None and number <= head)

        if self._suspects(is_behind):
            self._known.read(names.named(self._known.usable()))  # one may be somebody's kept copy
            listed = self._companions.list()
            unclaimed = self._unclaimed(self._suspects(is_behind), listed)
            shards = names.shards(unclaimed)
            unproven = {
                n: owner for n, owner in shards.items() if owner.write_id not in self._retired
            }
            stale = self._stale(unproven, committed) if unproven and committed else set()
            self._delete(unclaimed.keys() - (unproven.keys() - stale))
        self._retired.clear()

    def delete_abandoned(self, is_abandoned: Callable[[Owner], bool]) -> None:
        """Delete the unclaimed companions of any N, if their save `is_abandoned` or is retired."""
        self._known.read(owner.file for owner in self._companions.owners().values())
        listed = self._companions.list()
        temporaries = [name for name in listed if name.startswith(".")]

        def is_litter(owner: Owner) -> bool:
            if any(is_temporary_of(name, owner.file) for name in temporaries):
                return False  # its record is being written
            return owner.write_id in self._retired or is_abandoned(owner)

        self._delete(self._unclaimed(self._suspects(is_litter), listed))

    def _suspects(self, is_eligible: Callable[[Owner], bool]) -> dict[str, Owner]:
        """Return the eligible companions in the last listing that no known checkpoint claims."""
        suspects = {}
        for name, owner in self._companions.owners().items():
            file = self._known.get_usable(owner.file)
            may_be_claimed = file and (file.write_id == owner.write_id or not file.is_read)
            if not may_be_claimed and is_eligible(owner):
                suspects[name] = owner
        if not suspects:
            return {}
        claimed = {file.write_id for file in self._known.usable().values()}
        return {name: owner for name, owner in suspects.items() if owner.write_id not in claimed}

    def _unclaimed(self, suspects: Mapping[str, Owner], listed: set[str]) -> dict[str, Owner]:
        """Return the suspects that no other file claims either.

        Somebody may have renamed or copied a checkpoint to keep it, or replaced one.
        """
        if not suspects:
            return {}
        suspect_files = {owner.file for owner in suspects.values()}
        claimed = set()
        unreadable = set()
        for name in listed:
            file = self._known.get_usable(name)
            is_accounted_for = file and not file.problem and name not in suspect_files
            if is_accounted_for or not name.endswith(".pth"):
                continue
            try:
                claimed.add(describe(self._folder, name).write_id)
            except NotFoundError:
                continue
            except CheckpointError:
                unreadable.add(name)
        claimed |= {owner.write_id for owner in suspects.values() if owner.file in unreadable}
        return {name: owner for name, owner in suspects.items() if owner.write_id not in claimed}

    def _stale(self, shards: Mapping[str, Owner], committed: str) -> set[str]:
        """Return the shards of the saves that have long been idle, by the store's own clock."""
        times = self._folder.written_at([*shards, committed])
        now = times.get(committed)
        if now is None:
            return set()
        active = {
            owner.write_id
            for name, owner in shards.items()
            if (now - times.get(name, now)).total_seconds() <= STALE_AFTER_S
        }
        return {name for name, owner in shards.items() if owner.write_id not in active}

    def _delete(self, litter: Collection[str]) -> None:
        by_owner: dict[Owner, list[str]] = {}
        for name, owner in names.companions(litter).items():
            by_owner.setdefault(owner, []).append(name)

        def deletions() -> Iterator[Callable[[], None]]:
            for owner, group in by_owner.items():
                # While a long list is deleted, a mirror may copy one of its checkpoints back.
                if write_id_of(self._folder, owner.file) != owner.write_id:
                    yield from (partial(self._delete_file, name) for name in group)

        run_parallel(deletions(), self._folder.workers)

    def _delete_file(self, name: str) -> None:
        self._folder.delete(name)
        self._companions.note_deleted([name])
