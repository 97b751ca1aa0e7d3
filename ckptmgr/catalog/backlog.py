"""What a mirror lacks, and in which order to send it."""

import heapq
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from ckptmgr.catalog import names
from ckptmgr.catalog.history import History
from ckptmgr.catalog.listing import CatalogEntry
from ckptmgr.catalog.retention import retained_files
from ckptmgr.config.policy import Retention

_PASSING = {"last", "pending"}


class _Queues(NamedTuple):
    """The names of the files to send, other than the newest. Some may be dealt with by now."""

    stand_in: deque[str]
    """The newest that can be sent, if the very newest cannot."""
    named: deque[str]
    lasting: deque[str]
    """Those that retention keeps for good."""
    passing: deque[str]
    """Those that it keeps for a while."""


class Backlog:
    """Compares a run's folder with its mirror, from the changes to their histories.

    On a slow link there is always a newer checkpoint to send. So that the others get there too, the
    newest takes turns with the named checkpoints and with those that retention keeps for good. The
    queues are sorted once, and again only for news, so a long catch-up takes linear time. Hold the
    mirror's lock while using this class.
    """

    def __init__(self, source: History, mirror: History, keep: Retention) -> None:
        self._source = source
        self._mirror = mirror
        self._keep = keep
        self._wanted: dict[str, CatalogEntry] = {}
        self._held: dict[str, CatalogEntry] = {}
        self._lacking: dict[str, CatalogEntry] = {}
        self._unreadable: set[str | None] = set()
        self._by_falling_number: list[tuple[int, str]] = []  # a heap, over both locations
        self._queues: _Queues | None = None
        self._scores_when_sorted = 0
        self._has_changed_since_sorted = False
        self._turn = 0
        self._last_sent: dict[str, int] = {}  # when each named file last had its turn
        self._sent_count = 0
        source.known.mark_all_changed()
        mirror.known.mark_all_changed()

    def wanted(self) -> dict[str, CatalogEntry]:
        """Return the source's files that belong in the mirror, or may once they are read."""
        return self._wanted.copy()

    def newest(self) -> str | None:
        """Return the newest sound checkpoint in either location."""
        heap = self._by_falling_number
        while heap and not self._is_sound(heap[0][1]):
            heapq.heappop(heap)
        return heap[0][1] if heap else None

    def refresh(self) -> None:
        """Note what the source holds now."""
        while changes := self._source.known.take_changes():
            for name, file in changes.items():
                if file and _may_belong_in_mirror(file):
                    self._wanted[name] = file
                else:
                    self._wanted.pop(name, None)
            self._compare(changes)
            newest = self.newest()
            if newest in self._wanted:
                self._source.known.read([newest])

    def urgent(self) -> str | None:
        """Return the newest checkpoint, or else a named one, if the mirror lacks it."""
        self._note_copies()
        newest = self.newest()
        if newest in self._lacking:
            return newest
        return next(iter(names.named(self._lacking)), None)

    def first_due(self) -> CatalogEntry | None:
        """Return one of the files that should be sent, if there is any."""
        return next(filter(None, self._fronts()), None)

    def restart_turns(self) -> None:
        """Give the next turn to the newest checkpoint."""
        self._turn = 0

    def take_turn(self, newest_first: bool) -> CatalogEntry | None:
        """Return the file whose turn it is."""
        *rivals, passing = self._fronts()
        first = 0 if newest_first else self._turn
        for step in range(len(rivals)):
            turn = (first + step) % len(rivals)
            if rivals[turn]:
                self._turn = (turn + 1) % len(rivals)
                return rivals[turn]
        return passing

    def note_sent(self, file: CatalogEntry) -> None:
        """Move a named file to the back of its queue, so that it cannot starve the others."""
        if file.number is not None:
            return
        self._sent_count += 1
        self._last_sent[file.name] = self._sent_count
        if self._queues and self._queues.named and self._queues.named[0] == file.name:
            self._queues.named.rotate(-1)

    def note_unreadable(self, file: CatalogEntry) -> None:
        """Give up on a file that turned out to be damaged or gone while it was sent."""
        self._unreadable.add(file.write_id)
        if self._queues and file.name in (self.newest(), *self._queues.stand_in):
            self._queues = None

    def _note_copies(self) -> None:
        changes = self._mirror.known.take_changes()
        for name, copy in changes.items():
            if copy:
                self._held[name] = copy
            else:
                self._held.pop(name, None)
            if name not in self._wanted:  # it takes part in retention
                self._queues = None
        self._compare(changes)

    def _compare(self, changed: Iterable[str]) -> None:
        for name in changed:
            self._has_changed_since_sorted = True
            file = self._wanted.get(name)
            if file and self._lacks(file):
                if name not in self._lacking:
                    self._queues = None
                self._lacking[name] = file
            else:
                self._lacking.pop(name, None)
            number = names.number_of(name)
            if number is not None and self._is_sound(name):
                heapq.heappush(self._by_falling_number, (-number, name))

    def _lacks(self, file: CatalogEntry) -> bool:
        copy = self._held.get(file.name)
        if copy is None:
            return True
        if file.write_id == copy.write_id:
            return False
        is_later = file.is_read and copy.is_read and file.age() > copy.age()
        return is_later or file.write_id in self._source.written

    def _is_sound(self, name: str) -> bool:
        file = self._wanted.get(name) or self._held.get(name)
        return file is not None and not file.problem

    def _sendable(self, name: str | None) -> CatalogEntry | None:
        file = self._lacking.get(name) if name else None
        return file if file and file.write_id not in self._unreadable else None

    def _fronts(self) -> list[CatalogEntry | None]:
        """Return the next to send of the newest, the named, the lasting and the passing."""
        self._note_copies()
        if self._queues is None or self._scores_when_sorted != self._source.scores.count:
            self._queues = self._sort()
        fronts = [self._front(queue) for queue in self._queues]
        if not any(fronts) and self._has_changed_since_sorted:
            self._queues = self._sort()
            fronts = [self._front(queue) for queue in self._queues]
        fronts[0] = self._sendable(self.newest()) or fronts[0]
        return fronts

    def _front(self, queue: deque[str]) -> CatalogEntry | None:
        while queue and not self._sendable(queue[0]):
            queue.popleft()
        return self._lacking[queue[0]] if queue else None

    def _sort(self) -> _Queues:
        self._scores_when_sorted = self._source.scores.count
        self._has_changed_since_sorted = False
        newest = self.newest()
        sendable = [name for name in self._lacking if name != newest and self._sendable(name)]
        named = sorted(names.named(sendable), key=lambda name: self._last_sent.get(name, 0))
        queues = _Queues(deque(), deque(named), deque(), deque())
        older = [name for _, name in names.numbered(sendable)]
        if not older:
            return queues
        reasons = retained_files(self._keep, self._held | self._wanted, self._source.scores)
        kept = [name for name in older if reasons[name]]
        for name in kept:
            if set(reasons[name]) <= _PASSING:
                queues.passing.appendleft(name)
            else:
                queues.lasting.append(name)
        if newest in self._lacking and not self._sendable(newest):
            queues.stand_in.extend(kept[-1:])
        return queues


def _may_belong_in_mirror(file: CatalogEntry) -> bool:
    if file.metadata:
        return not file.metadata.local_only
    return not file.is_read
