"""Tells a slow rank from a dead one, for as long as a call lasts.

Every rank beats. Rank 0 listens to all the others, and they listen to rank 0 alone, whose beat
names the ranks that it has missed. So the load on the key-value store is linear in the ranks.
"""

import heapq
import math
import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from time import monotonic
from typing import NamedTuple

from ckptmgr.distributed.keyvalues import KeyValues, Unreachable

_BEAT_S = 2.5
_MOST_NAMED = 5


class _Beat(NamedTuple):
    call: int
    serial: int
    missed_s: dict[int, float]
    """From rank 0, the ranks that have been silent for longest."""


class Heartbeat:
    """One rank's beats in one call, and what it has heard of the other ranks.

    Args:
        call: A number that is the same for this call on all ranks.
        all_have_arrived: Whether every rank is already known to be making this call.
    """

    def __init__(
        self,
        keys: KeyValues,
        rank: int,
        size: int,
        call: int,
        timeout_s: Callable[[], float],
        *,
        all_have_arrived: bool = False,
    ) -> None:
        self._rank = rank
        self._peers = range(1, size) if rank == 0 else range(1)
        self._call = call
        self._timeout_s = timeout_s
        self._keys = keys.within(self._request_timeout_s)
        self._done = threading.Event()
        self._all_have_arrived = all_have_arrived
        self._all_heard_at = monotonic()
        self._listened_at = self._all_heard_at
        self._heard_at: dict[int, float] = {}
        self._beats: dict[int, _Beat] = {}
        self.failure: Unreachable | None = None
        """What has ended the beats early."""

    @contextmanager
    def beating(self) -> Iterator[None]:
        """Show the other ranks that this one is at work, however long that takes."""
        thread = threading.Thread(target=self._run, name="ckptmgr-heartbeat", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._done.set()
            thread.join()

    def note_round(self) -> None:
        """Note that every rank has just taken part in a round."""
        self._all_have_arrived = True
        self._all_heard_at = monotonic()

    def has_arrived(self, rank: int) -> bool:
        """Tell whether a rank is known to have entered this call."""
        beat = self._beats.get(rank)
        return self._all_have_arrived or (beat is not None and beat.call == self._call)

    def silent_peers(self) -> list[int]:
        """Return those of the ranks that this one listens to that have timed out."""
        timeout_s = self._timeout_s()
        if self._listened_at - self._all_heard_at <= timeout_s:
            return []
        return [rank for rank in self._peers if self._silent_s(rank) > timeout_s]

    def silent_ranks(self) -> list[int]:
        """Return the ranks that have timed out, as far as this rank or rank 0 has heard."""
        silent = self.silent_peers()
        beat = self._beats.get(0)
        if silent or beat is None or beat.call != self._call:
            return silent
        timeout_s = self._timeout_s()
        return sorted(rank for rank, silent_s in beat.missed_s.items() if silent_s > timeout_s)

    def _silent_s(self, rank: int) -> float:
        """Count only up to the last listen, so that our own stall is not held against a rank."""
        heard_at = max(self._all_heard_at, self._heard_at.get(rank, self._all_heard_at))
        return self._listened_at - heard_at

    def _request_timeout_s(self) -> float:
        """Outlast a frozen key-value store, which the call itself reports, but not the call."""
        return 0 if self._done.is_set() else math.inf

    def _run(self) -> None:
        serials = count()
        try:
            while not self._done.wait(min(self._timeout_s() / 5, _BEAT_S)):
                asked_at = monotonic()
                self._listen()
                self._listened_at = asked_at
                beat = _Beat(self._call, next(serials), self._missed_s())
                self._keys.set(f"beat/{self._rank}", pickle.dumps(beat))
        except Unreachable as failure:
            self.failure = failure

    def _listen(self) -> None:
        ranks = list(self._peers)
        keys = [f"beat/{rank}" for rank in ranks]
        if not self._keys.has_all(keys):
            are_set = self._keys.has_each(keys)
            ranks = [rank for rank, is_set in zip(ranks, are_set, strict=True) if is_set]
            keys = [f"beat/{rank}" for rank in ranks]
        if not keys:
            return
        for rank, value in zip(ranks, self._keys.get_all(keys), strict=True):
            beat: _Beat = pickle.loads(value)
            before = self._beats.get(rank)
            self._beats[rank] = beat
            is_left_over = before is None and beat.call != self._call
            if beat != before and not is_left_over:
                self._heard_at[rank] = monotonic()

    def _missed_s(self) -> dict[int, float]:
        if self._rank != 0:
            return {}
        ranks = heapq.nlargest(_MOST_NAMED, self._peers, key=self._silent_s)
        return {rank: self._silent_s(rank) for rank in ranks}
