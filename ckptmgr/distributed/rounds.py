"""One round of all ranks, held over the process group's key-value store.

Each rank posts to rank 0, which decides the outcome and replies. Unlike a collective, a round can
name the rank that is missing, tell slow from dead, work the same under gloo and NCCL, and serve a
background thread without disturbing training's collectives.
"""

import pickle
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from ckptmgr.distributed import failures
from ckptmgr.distributed.failures import Label, SilentRankError
from ckptmgr.distributed.heartbeat import Heartbeat
from ckptmgr.distributed.keyvalues import KeyValues, Unreachable
from ckptmgr.errors import CheckpointError, RankError

LEAVING_TIMEOUT_S = 10.0

_PART_BYTES = 4 << 20  # a TCPStore drops a connection that sends over 8 MiB at once
_INTERRUPT_SPREAD_S = 0.5

Blob = bytes | list[str]
"""A pickle, or the keys that hold the parts of a large one."""


class Patience(NamedTuple):
    """How to wait for other ranks. Both are functions, so that they can change during a wait."""

    timeout_s: Callable[[], float]
    sleep: Callable[[float], None] = time.sleep


class Attendance(NamedTuple):
    """One rank's presence in one call, which all the rounds of that call share."""

    rank: int
    size: int
    keys: KeyValues
    heartbeat: Heartbeat
    patience: Patience

    def check(self, label: Label) -> None:
        """Raise if a rank or the key-value store has timed out. This makes no request."""
        with failures.reporting_unreachable(self.rank, label):
            self.keys.check_alive()
            if self.heartbeat.failure is not None:
                raise self.heartbeat.failure
        silent = self.heartbeat.silent_ranks()
        if silent:
            raise failures.went_silent(silent, label, self.patience.timeout_s())


class Received(NamedTuple):
    """What a rank has at the end of a round that succeeded."""

    common: object
    own: object
    interrupt: KeyboardInterrupt | None = None
    """One that came too late to fail the round."""


class Replies(NamedTuple):
    """What rank 0 sends to all ranks, and what it sends to each."""

    common: object = None
    each: Mapping[int, object] | None = None
    """By rank. It has either every rank or only rank 0."""

    def for_rank_0(self) -> Received:
        """Return what rank 0 receives, which does not travel."""
        return Received(self.common, self.each[0] if self.each else None)


Decide = Callable[[list[object]], Replies]
"""Turns every rank's post into the replies, on rank 0."""


class _Post(NamedTuple):
    label: Label
    error: CheckpointError | None
    value: Blob = b""


class _Outcome(NamedTuple):
    error: CheckpointError | None = None
    culprit: int | None = None
    """The rank that raised `error`."""
    all_came: bool = False
    common: Blob = b""
    has_each: bool = False
    is_interrupt: bool = False


class _Verdict(NamedTuple):
    """An outcome that this rank proposes, with what it need not read back if that one stands."""

    outcome: _Outcome
    replies: Replies | None = None


class Round:
    """One rank's part in one round. The first outcome to be posted is the outcome for all."""

    def __init__(self, attendance: Attendance, number: int, label: Label) -> None:
        self._attendance = attendance
        self._rank, self._size, self._keys, self._heartbeat, self._patience = attendance
        self._number = number
        self._label = label
        self._written: list[str] = []

    def hold(self, value: object, error: CheckpointError | None, decide: Decide) -> Received:
        """Post `value`, or `error` if this rank has one. Raise on all ranks if any has one."""
        verdict = None
        interrupt = None
        with failures.reporting_unreachable(self._rank, self._label):
            try:
                if isinstance(error, SilentRankError):
                    outcome = self._rule(_Outcome(error))
                elif self._rank == 0:
                    verdict = self._judge(value, error, decide)
                    outcome = self._rule(verdict.outcome)
                else:
                    outcome = self._post_and_wait(value, error)
            except KeyboardInterrupt as caught:
                interrupt = caught
                outcome = self._rule_interrupted()
            if outcome.error is None:
                received = self._receive(outcome, verdict)
                self._close(outcome)
                return received._replace(interrupt=interrupt)
            self._close(outcome)
        if interrupt is not None:
            raise interrupt
        if outcome.is_interrupt:  # a terminal's Ctrl-C reaches all ranks, but not at one instant
            self._patience.sleep(_INTERRUPT_SPREAD_S)
        if outcome.culprit == self._rank:  # this rank's own copy has the traceback
            if error is not None:
                raise error
            if verdict is not None and verdict.outcome.error is not None:
                raise verdict.outcome.error
        if isinstance(error, SilentRankError):
            raise error  # it was found earlier, when more was known
        if outcome.culprit is not None:
            outcome.error._blame(outcome.culprit)
        raise outcome.error from error

    def withdraw(self) -> None:
        """Fail the round for all ranks, without waiting for them."""
        with suppress(Unreachable):
            self._rule_interrupted()

    def _post_and_wait(self, value: object, error: CheckpointError | None) -> _Outcome:
        post = _Post(self._label, error, self._pack("post", value))
        self._write(f"post/{self._rank}", pickle.dumps(post))
        key = self._key("outcome")
        since = time.monotonic()
        while True:
            self._patience.sleep(pause_s(time.monotonic() - since, self._size))
            posted = self._keys.get(key)
            if posted is not None:
                outcome: _Outcome = pickle.loads(posted)
                return outcome
            if self._heartbeat.silent_peers():
                return self._rule(_Outcome(self._absence([0])))

    def _judge(self, value: object, error: CheckpointError | None, decide: Decide) -> _Verdict:
        keys = {rank: self._key(f"post/{rank}") for rank in range(1, self._size)}
        failed = self._wait_for_posts(keys)
        if failed is not None:
            return _Verdict(failed)
        others: list[_Post] = [pickle.loads(post) for post in self._keys.get_all([*keys.values()])]
        posts = [_Post(self._label, error), *others]
        for rank, post in enumerate(posts):
            if post.error is not None:
                return _Verdict(_Outcome(post.error, rank, all_came=True))
        for rank, post in enumerate(posts):
            if post.label != self._label:
                mismatch = failures.out_of_step(self._label, post.label, rank)
                return _Verdict(_Outcome(mismatch, all_came=True))
        values = [value, *(self._unpack(post.value) for post in others)]
        try:
            replies = decide(values)
        except CheckpointError as refusal:
            return _Verdict(_Outcome(refusal, 0, all_came=True))
        each = replies.each or {}
        for rank, reply in each.items():
            if rank != 0:
                name = f"reply/{rank}"
                self._write(name, pickle.dumps(self._pack(name, reply)))
        common = self._pack("common", replies.common)
        outcome = _Outcome(all_came=True, common=common, has_each=len(each) > 1)
        return _Verdict(outcome, replies)

    def _wait_for_posts(self, keys: dict[int, str]) -> _Outcome | None:
        """Return None once all ranks have posted, or else the outcome of a round that failed."""
        since = time.monotonic()
        while True:
            all_came = self._keys.has_all([*keys.values()])
            posted = self._keys.get(self._key("outcome"))
            if posted is not None:  # a rank has given up on this round
                outcome: _Outcome = pickle.loads(posted)
                return outcome
            if all_came:
                return None
            silent = self._heartbeat.silent_peers()
            if silent:
                return _Outcome(self._absence(silent))
            self._patience.sleep(pause_s(time.monotonic() - since, 1))

    def _absence(self, ranks: list[int]) -> RankError:
        timeout_s = self._patience.timeout_s()
        arrived = [rank for rank in ranks if self._heartbeat.has_arrived(rank)]
        if arrived:
            return failures.went_silent(arrived, self._label, timeout_s)
        return failures.did_not_arrive(ranks, self._label, timeout_s)

    def _rule(self, outcome: _Outcome, keys: KeyValues | None = None) -> _Outcome:
        """Propose the outcome, and return the one that stands. So a late rank fails as all did."""
        posted = (keys or self._keys).set_once(self._key("outcome"), pickle.dumps(outcome))
        standing: _Outcome = pickle.loads(posted)
        return standing

    def _rule_interrupted(self) -> _Outcome:
        outcome = _Outcome(failures.interrupted(self._rank, self._label), is_interrupt=True)
        timeout_s = min(self._patience.timeout_s(), LEAVING_TIMEOUT_S)
        return self._rule(outcome, self._keys.within(lambda: timeout_s))

    def _receive(self, outcome: _Outcome, verdict: _Verdict | None) -> Received:
        if verdict is not None and verdict.replies is not None:
            return verdict.replies.for_rank_0()
        common = self._unpack(outcome.common)
        if not outcome.has_each:
            return Received(common, None)
        (reply,) = self._keys.get_all([self._key(f"reply/{self._rank}")])
        return Received(common, self._unpack(pickle.loads(reply)))

    def _close(self, outcome: _Outcome) -> None:
        """Delete the round's keys. Those of a round that a rank has missed stay for that rank."""
        if not outcome.all_came:
            return
        if self._rank != 0:
            self._keys.delete(self._written)
            if self._keys.count(self._key("seen")) == self._size - 1:
                self._keys.set(self._key("seen by all"), b"")
        elif self._wait_until_seen():
            shared = [self._key(name) for name in ("outcome", "seen", "seen by all")]
            self._keys.delete([*self._written, *shared])
        self._heartbeat.note_round()

    def _wait_until_seen(self) -> bool:
        """Rank 0 may host the key-value store, so it must not leave before all have read it."""
        key = self._key("seen by all")
        since = time.monotonic()
        while not self._keys.has_all([key]):
            waited_s = time.monotonic() - since
            if waited_s > self._patience.timeout_s():
                self._fail_next_round()
                return False
            time.sleep(pause_s(waited_s, 1))
        return True

    def _fail_next_round(self) -> None:
        """Some ranks posted and then fell silent. Spare the others a second timeout for them."""
        ranks = range(1, self._size)
        are_posted = self._keys.has_each([self._key(f"post/{rank}") for rank in ranks])
        silent = [rank for rank, is_posted in zip(ranks, are_posted, strict=True) if is_posted]
        if silent:
            error = failures.went_silent(silent, self._label, self._patience.timeout_s())
            Round(self._attendance, self._number + 1, self._label)._rule(_Outcome(error))

    def _key(self, name: str) -> str:
        return f"{self._number}/{name}"

    def _write(self, name: str, data: bytes) -> str:
        key = self._key(name)
        self._written.append(key)
        self._keys.set(key, data)
        return key

    def _pack(self, name: str, value: object) -> Blob:
        data = pickle.dumps(value)
        if len(data) <= _PART_BYTES:
            return data
        keys = []
        for start in range(0, len(data), _PART_BYTES):
            part = data[start : start + _PART_BYTES]
            keys.append(self._write(f"part/{name}/{self._rank}/{start}", part))
        return keys

    def _unpack(self, blob: Blob) -> object:
        if isinstance(blob, list):
            blob = b"".join(self._keys.get_all(blob))
        return pickle.loads(blob)


def pause_s(waited_s: float, waiters: int) -> float:
    """Return how long to wait between two polls of the key-value store.

    Together, the waiters poll at most 10,000 times a second, and soon at most 1,000.
    """
    shortest_s = waiters / 10_000
    longest_s = max(0.05, waiters / 1000)
    return min(max(waited_s / 20, shortest_s), longest_s)
