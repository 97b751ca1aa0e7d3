"""The ranks that share one manager, and the phases that succeed or fail on all of them."""

import copy
import hashlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple, Self, cast
from weakref import WeakKeyDictionary

import torch.distributed as dist

from ckptmgr import devices
from ckptmgr.config.manager import DEFAULT_TIMEOUT_S
from ckptmgr.distributed import hosts
from ckptmgr.distributed.channel import Channel
from ckptmgr.distributed.failures import Label
from ckptmgr.distributed.interrupts import Interrupts
from ckptmgr.distributed.keyvalues import scoped
from ckptmgr.distributed.phases import Phase, Result
from ckptmgr.distributed.rounds import LEAVING_TIMEOUT_S, Attendance, Patience, Replies
from ckptmgr.errors import CheckpointError
from ckptmgr.logs import warn
from ckptmgr.threads import script_has_ended

__all__ = ["Coordinator", "Phase", "Result", "is_distributed"]

# Managers on one group share a channel, so they need no names to find each other by.
_channels: WeakKeyDictionary["dist.ProcessGroup", Channel] = WeakKeyDictionary()
_neighbours: WeakKeyDictionary["dist.ProcessGroup", hosts.Neighbours] = WeakKeyDictionary()


def is_distributed() -> bool:
    """Tell whether this process has a process group."""
    return dist.is_available() and dist.is_initialized()


class _Call(NamedTuple):
    """The call in progress."""

    name: str
    attendance: Attendance | None
    """None if this rank is alone."""


class Coordinator:
    """Takes every rank through the named phases of a call.

    It is one rank alone until its first call, so a manager may be built before its process group.

    Args:
        group: The ranks. By default, all.
        solo: Act alone, though this process is part of a distributed job.
        timeout_s: How long to wait for a rank that shows no sign of life.
        policy: The settings that decide which phases a call has, so all ranks must share them.
        by_node: Make each node's first rank a leader, and not rank 0 alone.
    """

    def __init__(
        self,
        group: "dist.ProcessGroup | None" = None,
        *,
        solo: bool = False,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        policy: str = "",
        by_node: bool = False,
    ) -> None:
        if solo and group is not None:
            raise CheckpointError("Pass solo=True or a process_group, not both.")
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise CheckpointError(
                f"process_group must be a ProcessGroup that this rank belongs to, not {group!r}."
            )
        self._group = group
        self._solo = solo
        self._policy = policy
        self._by_node = by_node
        self._call: _Call | None = None
        self._phase = "arrive"
        self._is_background = False
        self._background: Self | None = None
        self.timeout_s = timeout_s
        self.interrupts = Interrupts()
        self.channel: Channel | None = None
        self.joined = False
        self.rank = 0
        self.size = 1
        self.leaders = [0]
        """The ranks that are each responsible for a folder."""
        self.ranks_on_host = hosts.launched_on_host()
        """How many ranks share this one's host memory, itself included. The first call asks."""

    @property
    def group(self) -> "dist.ProcessGroup":
        """The process group."""
        return cast("dist.ProcessGroup", self._group or dist.group.WORLD)

    @property
    def is_leader(self) -> bool:
        """Whether this rank is responsible for a folder. Before the first call, only rank 0 is."""
        if self.joined or self._solo:
            return self.rank in self.leaders
        if is_distributed():
            return dist.get_rank(self._group) == 0
        return os.environ.get("RANK", "0") == "0"

    @property
    def background(self) -> Self:
        """The same ranks with rounds of their own, which another thread may hold.

        Every rank must first read this property right after the same phase. The background
        coordinator must not be used for collectives on `group`.
        """
        if self._background is None:
            other = copy.copy(self)
            other._call = None
            other._is_background = True
            other.interrupts = Interrupts()
            if self.channel is not None:
                other.channel = self.channel.fork("background")
            self._background = other
        return self._background

    def warn(self, code: str, text: str) -> None:
        """Log a warning on rank 0 only."""
        if self.rank == 0:
            warn(code, text)

    def hurry(self) -> None:
        """Wait only briefly for a rank with no heartbeat, since this one is on its way out."""
        self.timeout_s = min(self.timeout_s, LEAVING_TIMEOUT_S)
        if self._background is not None:
            self._background.hurry()

    def watchdog(self) -> Callable[[], None]:
        """Return a function for a thread that waits for other ranks outside a round.

        That function raises `RankError` once any rank has had no heartbeat for the timeout, or the
        key-value store is lost or has been frozen for as long. It only looks at what the call's
        heartbeat has heard, so any thread may run it often. Between calls it does nothing.
        """

        def check() -> None:
            call = self._call
            if call is not None and call.attendance is not None:
                call.attendance.check(Label(call.name, self._phase))

        return check

    @contextmanager
    def call(self, name: str) -> Iterator[None]:
        """Enclose the phases of one call, such as `save(3)`. Errors and timeouts give its name.

        A call inside another is part of the outer one.
        """
        if self._call is not None:
            yield
            return
        with self.interrupts.watching(), ExitStack() as stack:
            self._find_group(name)
            attendance = None
            if self.channel is not None:
                patience = Patience(self._current_timeout_s, self._sleep)
                self.channel.connect(Label(name, "arrive"), patience)
                # Background work goes on from a call that every rank has made.
                attending = self.channel.attending(patience, all_have_arrived=self._is_background)
                attendance = stack.enter_context(attending)
            try:
                self._call = _Call(name, attendance)
                if not self.joined:
                    self._meet_neighbours()
                    self.joined = True
                yield
            finally:
                self._call = None

    @contextmanager
    def phase(self, name: str, *, has_collectives: bool = False) -> Iterator[Phase]:
        """Run a block on every rank, wait for all, and raise on all if it raised on any.

        With `has_collectives`, a Ctrl-C is deferred. Otherwise it could leave the other ranks
        waiting in a collective. A phase outside any call is a call by itself.
        """
        if self._call is None:
            with self.call(name), self.phase(name, has_collectives=has_collectives) as phase:
                yield phase
            return
        call, attendance = self._call
        label = Label(call, name, self._policy)
        self._phase = name
        phase = Phase(self.rank)
        decide = partial(_decide, phase, call)

        if self.channel is None or attendance is None:
            with _reporting(call), self.interrupts.allowing(not has_collectives):
                yield phase
            phase._receive(decide([phase._post()]).for_rank_0())
            return

        error = None
        try:
            with _reporting(call), self.interrupts.allowing(not has_collectives):
                yield phase
        except CheckpointError as caught:
            error = caught
        except BaseException:
            self.channel.next_round(attendance, label).withdraw()
            raise
        try:
            post = phase._post() if error is None else None
            received = self.channel.next_round(attendance, label).hold(post, error, decide)
        finally:
            del error  # or its traceback would keep this frame, and the caller's, in a cycle
        if self.interrupts.pending is None:
            self.interrupts.pending = received.interrupt
        phase._receive(received)

    def _current_timeout_s(self) -> float:
        if self._is_background and script_has_ended():
            self.hurry()
        return self.timeout_s

    def _sleep(self, seconds: float) -> None:
        with self.interrupts.allowing():
            time.sleep(seconds)

    def _find_group(self, call: str) -> None:
        if self.joined or self._solo:
            return
        if is_distributed():
            group = self.group
            self.rank = group.rank()
            self.size = group.size()
            if self.size > 1:
                self.channel = _channel_of(group)
        elif "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
            raise CheckpointError(
                f"This is rank {os.environ['RANK']} of a distributed job, but there is no process "
                f"group, so every rank would write. Call init_process_group before {call}, "
                "and finish() before destroy_process_group; or pass solo=True."
            )

    def _meet_neighbours(self) -> None:
        if self.size == 1:
            return
        # One answer serves all the managers of a group, unless it is to choose the leaders.
        if self._by_node or self.group not in _neighbours:
            with self.phase("find the hosts") as phase:
                found = phase.reduce(hosts.whereabouts(), hosts.find_neighbours)
            _neighbours[self.group] = found.value
        neighbours = _neighbours[self.group]
        # The launcher also counts the ranks that are outside this group.
        self.ranks_on_host = max(self.ranks_on_host, neighbours.ranks_on_host[self.rank])
        if self._by_node:
            self.leaders = neighbours.first_on_node


def _channel_of(group: "dist.ProcessGroup") -> Channel:
    if group not in _channels:
        store = dist.distributed_c10d._get_process_group_store(group)
        # torch 2.8 gives the sibling groups of a mesh one prefix, so the members are part of ours.
        members = repr(dist.get_process_group_ranks(group)).encode()
        prefix = hashlib.sha256(members).hexdigest()[:16]
        _channels[group] = Channel(scoped(prefix, store), group.rank(), group.size())
    return _channels[group]


def _decide(phase: Phase, call: str, posts: Sequence[object]) -> Replies:
    with _reporting(call):
        return phase._decide(posts)


@contextmanager
def _reporting(call: str) -> Iterator[None]:
    """Turn any other exception into a `CheckpointError`, which can travel to the other ranks."""
    try:
        yield
    except Exception as error:
        shortage = devices.out_of_memory_in(error)
        if shortage is not None and not isinstance(error, devices.DeviceMemoryError):
            text = f"{call} ran out of memory on the device: {shortage}"
            raise devices.DeviceMemoryError(text) from error
        if isinstance(error, CheckpointError):
            raise
        raise CheckpointError(f"{call} failed: {error!r}") from error
