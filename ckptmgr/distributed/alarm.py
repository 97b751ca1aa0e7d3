"""Lets any rank bring all ranks into a phase, at no cost to the steps in between.

A thread on each rank watches the key-value store. When one rank raises the alarm, every rank's
thread posts a pledge: the number of its rank's next call. All ranks then enter the phase at the
highest pledge, which none of them can have passed yet.
"""

import threading
from collections.abc import Callable

from ckptmgr.distributed import failures
from ckptmgr.distributed.channel import Channel
from ckptmgr.distributed.keyvalues import Lost, Unreachable
from ckptmgr.distributed.rounds import LEAVING_TIMEOUT_S
from ckptmgr.errors import RankError, join_truncated

_CALL = "maybe_save"


class Alarm:
    """Turns a condition on any one rank into the same answer from `rings` on every rank."""

    def __init__(self, channel: Channel, condition: Callable[[], bool], timeout_s: float) -> None:
        """Every rank must build it right after the same phase."""
        self._keys = channel.fork("alarm").keys(self._request_timeout_s)
        self._rank = channel.rank
        self._size = channel.size
        self._condition = condition
        self._timeout_s = timeout_s
        self._poll_s = max(0.1, channel.size / 2000)  # bounds the load on the key-value store
        self._changed = threading.Condition()
        self._calls = 0
        self._turn = 0
        self._has_pledged = False
        self._target: int | None = None
        self._failure: Unreachable | None = None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="ckptmgr-alarm", daemon=True)
        self._thread.start()

    def rings(self) -> bool:
        """Count one call, and tell whether all ranks enter the phase in this call."""
        with self._changed:
            self._calls += 1
            if not self._has_pledged and self._failure is None:
                return False
            self._changed.wait_for(self._is_decided, self._timeout_s)
            if self._target is None:
                raise self._no_answer()
            if self._calls < self._target:
                return False
            self._has_pledged = False
            self._target = None
            self._changed.notify_all()
            return True

    def stop(self) -> None:
        """End the thread."""
        self._stopped.set()
        with self._changed:
            self._changed.notify_all()
        if threading.current_thread() is not self._thread:
            self._thread.join(self._timeout_s)

    def _request_timeout_s(self) -> float:
        if self._stopped.is_set():
            return min(self._timeout_s, LEAVING_TIMEOUT_S)
        return self._timeout_s

    def _is_decided(self) -> bool:
        return self._target is not None or self._failure is not None or self._stopped.is_set()

    def _no_answer(self) -> RankError:
        ranks = range(self._size)
        with failures.reporting_unreachable(self._rank, _CALL):
            if self._failure is not None:
                raise self._failure
            are_set = self._keys.has_each([self._key(f"pledge/{rank}") for rank in ranks])
        silent = [rank for rank, is_set in zip(ranks, are_set, strict=True) if not is_set]
        who = f"Rank {join_truncated(silent)}" if silent else "A rank"
        return RankError(
            f"{who} did not answer {_CALL} within {self._timeout_s:g} s. It has died, is frozen or "
            "has closed its manager. Look at its log."
        )

    def _watch(self) -> None:
        try:
            while self._take_turn():
                self._turn += 1
        except Unreachable as failure:
            # Its host may simply have finished first. But a job that trains on must be told, since
            # it would never save again.
            if isinstance(failure, Lost) and not self._has_pledged:
                self._stopped.wait(self._timeout_s)
            with self._changed:
                self._failure = failure
                self._changed.notify_all()

    def _take_turn(self) -> bool:
        """Wait for the alarm, agree on a call, and wait for that. Return False once stopped."""
        self._wait_for_alarm()
        # A rank that is leaving pledges too, so that those still running do not wait for it.
        self._pledge()
        target = self._wait_for_target()
        if target is None:
            return False
        self._keys.delete([self._key(f"pledge/{self._rank}")])
        with self._changed:
            self._target = target
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._has_pledged or self._stopped.is_set())
            return not self._has_pledged

    def _wait_for_alarm(self) -> None:
        raised = self._key("raised")
        while not self._stopped.wait(self._poll_s):
            if self._keys.has_all([raised]):
                return
            if self._condition():
                self._keys.set(raised, b"")
                return

    def _pledge(self) -> None:
        """Post this rank's pledge. The last rank to do so posts the highest."""
        with self._changed:
            self._has_pledged = True
            pledge = self._calls + 1
        self._keys.set(self._key(f"pledge/{self._rank}"), b"%d" % pledge)
        if self._keys.count(self._key("pledged")) < self._size:
            return
        pledges = self._keys.get_all([self._key(f"pledge/{rank}") for rank in range(self._size)])
        self._keys.set(self._key("target"), max(pledges, key=int))
        self._keys.delete([f"{self._turn - 1}/{name}" for name in ("raised", "pledged", "target")])

    def _wait_for_target(self) -> int | None:
        while True:
            target = self._keys.get(self._key("target"))
            if target is not None:
                return int(target)
            if self._stopped.wait(self._poll_s / 10):
                return None

    def _key(self, name: str) -> str:
        return f"{self._turn}/{name}"
