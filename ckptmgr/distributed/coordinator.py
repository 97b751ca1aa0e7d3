"""The ranks that share one manager, and the phases that succeed or fail on all of them."""

import copy
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from operator import methodcaller
from typing import Generic, Literal, NamedTuple, Self, TypeVar, cast
from weakref import WeakKeyDictionary

import torch.distributed as dist

from ckptmgr.config.manager import DEFAULT_TIMEOUT_S
from ckptmgr.distributed.channel import Channel, Label, Patience, Replies
from ckptmgr.distributed.interrupts import Interrupts
from ckptmgr.errors import CheckpointError
from ckptmgr.logs import warn
from ckptmgr.threads import script_has_ended

T = TypeVar("T")
R = TypeVar("R")

_LEAVING_TIMEOUT_S = 10.0

# Managers on one group share a channel, so they need no names to find each other by.
_channels: WeakKeyDictionary["dist.ProcessGroup", Channel] = WeakKeyDictionary()


def is_distributed() -> bool:
    """Tell whether this process has a process group."""
    return dist.is_available() and dist.is_initialized()


class Result(Generic[R]):
    """What a rank receives in a phase. It has its `value` once the phase has ended."""

    value: R


class _Request(NamedTuple):
    value: object
    combine: Callable[[dict[int, object]], object]
    to: Literal["main", "all", "each"]
    result: Result[object]


class Phase:
    """Collects the small values that the ranks exchange when a phase ends.

    Every rank must make the same requests in the same order. A value of None is not sent.
    """

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._requests: list[_Request] = []

    def gather(self, value: T | None) -> Result[dict[int, T]]:
        """Send rank 0 every rank's value. The other ranks receive an empty dict."""
        return self._add(value, dict, "main")

    def broadcast(self, value: T | None, source: int = 0) -> Result[T]:
        """Send every rank the value of rank `source`."""
        return self._add(
            value if self._rank == source else None, methodcaller("get", source), "all"
        )

    def reduce(self, value: T | None, combine: Callable[[dict[int, T]], R]) -> Result[R]:
        """Have rank 0 `combine` every rank's value, and send all ranks the result."""
        return self._add(value, combine, "all")

    def scatter(self, value: T | None, deal: Callable[[dict[int, T]], Sequence[R]]) -> Result[R]:
        """Have rank 0 turn every rank's value into one result for each rank."""
        return self._add(value, deal, "each")

    def _add(
        self, value: object, combine: Callable[..., object], to: Literal["main", "all", "each"]
    ) -> Result[R]:
        self._requests.append(_Request(value, combine, to, result := Result[object]()))
        return cast(Result[R], result)

    def _post(self) -> list[object]:
        return [request.value for request in self._requests]

    def _decide(self, posts: Sequence[object]) -> Replies:
        common: dict[int, object] = {}
        each: list[dict[int, object]] = [{} for _ in posts]
        for index, request in enumerate(self._requests):
            values = (cast(list[object], post)[index] for post in posts)
            made = request.combine({r: v for r, v in enumerate(values) if v is not None})
            if request.to == "all":
                common[index] = made
            elif request.to == "main":
                request.result.value = made
            else:
                for replies, reply in zip(each, cast(Sequence[object], made), strict=True):
                    replies[index] = reply
        return Replies(common, each if each[0] else None)

    def _receive(self, common: object, own: object) -> None:
        replies = cast(dict[int, object], common) | cast(dict[int, object], own or {})
        for index, request in enumerate(self._requests):
            if request.to != "main" or self._rank:
                request.result.value = replies.get(index, {})
        self._requests.clear()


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
        self._group, self._solo, self._policy, self._by_node = group, solo, policy, by_node
        self._call = ""
        self._is_background = False
        self.timeout_s = timeout_s
        self.interrupts = Interrupts()
        self.channel: Channel | None = None
        self.joined = False
        self.rank, self.size = 0, 1
        self.leaders = [0]
        """The ranks that are each responsible for a folder."""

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

    @cached_property
    def background(self) -> Self:
        """The same ranks with rounds of their own, which another thread may hold.

        Every rank must first read this property right after the same phase. The background
        coordinator must not be used to move tensors.
        """
        other = copy.copy(self)
        other._call, other._is_background, other.interrupts = "", True, Interrupts()
        other.channel = self.channel and self.channel.fork("background")
        return other

    def warn(self, code: str, text: str) -> None:
        """Log a warning on rank 0 only."""
        if self.rank == 0:
            warn(code, text)

    def hurry(self) -> None:
        """Wait only briefly for a rank with no heartbeat, since this one is on its way out."""
        self.timeout_s = min(self.timeout_s, _LEAVING_TIMEOUT_S)
        if "background" in vars(self):
            self.background.hurry()

    @contextmanager
    def call(self, name: str) -> Iterator[None]:
        """Enclose the phases of one call, such as `save(3)`. Errors and timeouts give its name."""
        with ExitStack() as stack:
            if not self._call:
                stack.enter_context(self.interrupts.watching())
                stack.callback(setattr, self, "_call", "")
                self._call = name
                self._find_group()
                if self.channel is not None:
                    self.channel.connect(self._label("arrive"), self._patience())
                    stack.enter_context(self.channel.heartbeat(self.timeout_s))
                if self._by_node and not self.joined:
                    with self.phase("find the nodes") as phase:
                        node = os.environ.get("GROUP_RANK"), socket.gethostname()
                        leaders = phase.reduce(node, _first_ranks)
                    self.leaders = leaders.value
                self.joined = True
            yield

    @contextmanager
    def phase(self, name: str, *, has_collectives: bool = False) -> Iterator[Phase]:
        """Run a block on every rank, wait for all, and raise on all if it raised on any.

        With `has_collectives`, a Ctrl-C is deferred. Otherwise it could leave the other ranks
        waiting in a collective.
        """
        phase, label, error = Phase(self.rank), self._label(name), None
        try:
            with self._reporting(), self.interrupts.allowing(not has_collectives):
                yield phase
        except CheckpointError as caught:
            if self.channel is None:
                raise
            error = caught
        except BaseException:
            if self.channel is not None:
                self.channel.withdraw(label)
            raise

        def decide(posts: Sequence[object]) -> Replies:
            with self._reporting():
                return phase._decide(posts)

        if self.channel is None:
            common, each = decide([phase._post()])
            phase._receive(common, each and each[0])
            return
        try:
            post = None if error else phase._post()
            common, own, late = self.channel.exchange(label, post, error, decide, self._patience())
        finally:
            del error  # or its traceback would keep this frame, and the caller's, in a cycle
        self.interrupts.pending = self.interrupts.pending or late
        phase._receive(common, own)

    def _label(self, phase: str) -> Label:
        return Label(self._call, phase, self._policy)

    def _patience(self) -> Patience:
        def timeout_s() -> float:
            if self._is_background and script_has_ended():
                self.hurry()
            return self.timeout_s

        def sleep(seconds: float) -> None:
            with self.interrupts.allowing():
                time.sleep(seconds)

        return Patience(timeout_s, sleep)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:
            raise CheckpointError(f"{self._call} failed: {error!r}") from error

    def _find_group(self) -> None:
        if self.joined or self._solo:
            return
        if is_distributed():
            group = self.group
            self.rank, self.size = group.rank(), group.size()
            if self.size > 1:
                if group not in _channels:
                    store = dist.distributed_c10d._get_process_group_store(group)
                    _channels[group] = Channel(store, self.rank, self.size)
                self.channel = _channels[group]
        elif "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
            raise CheckpointError(
                f"This is rank {os.environ['RANK']} of a distributed job, but there is no process "
                f"group, so every rank would write. Call init_process_group before {self._call}, "
                "and finish() before destroy_process_group; or pass solo=True."
            )


def _first_ranks(nodes: Mapping[int, object]) -> list[int]:
    return sorted({node: rank for rank, node in sorted(nodes.items(), reverse=True)}.values())
