"""Moves boxes of tensors between the ranks, a few buckets at a time."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from time import monotonic
from typing import NamedTuple

import torch

from ckptmgr import devices
from ckptmgr.distributed import steps
from ckptmgr.distributed.coordinator import Coordinator
from ckptmgr.distributed.keyvalues import Unreachable
from ckptmgr.distributed.phases import Phase
from ckptmgr.distributed.routes import JobGroup, Links, Parcel
from ckptmgr.distributed.steps import Bucket, Key, Slot, Step
from ckptmgr.distributed.waiter import Waiter
from ckptmgr.errors import RankError, join_truncated
from ckptmgr.index.shards import Shard, overlaps
from ckptmgr.threads import Task

Lookup = Callable[[Key], Sequence[Shard]]
"""Returns the shards that a rank has for a slot, or those that it wants filled from one."""

_ASKS_PER_S = 1000  # by all ranks together, whether one has given up


class Routes(NamedTuple):
    """The routes that an exchange takes. It needs neither if no bytes pass between ranks."""

    links: Links | None = None
    """Carries what goes from one rank to another, and broadcasts too if there is no `job`."""
    job: JobGroup | None = None
    """Carries broadcasts, and all else too if there are no `links`."""


class _Abandoned(BaseException):
    """Another rank has stopped. It is no `Exception`, so that no code on the way reports it."""


class _InFlight(NamedTuple):
    received: Bucket | None
    data: torch.Tensor | None
    nbytes: int


@contextmanager
def phase_with_exchange(
    coordinator: Coordinator, name: str, routes: Routes, *, has_collectives: bool
) -> Iterator[tuple[Phase, "Exchange"]]:
    """Hold a phase in which the ranks run an `Exchange`, and perhaps do more after it.

    If another rank fails in the exchange, the rest of the block is skipped, and the phase raises
    that rank's error.
    """
    try:
        with coordinator.phase(name, has_collectives=has_collectives) as phase:
            exchange = Exchange(coordinator, routes)
            phase.reduce(exchange.losses, _raise_for_losses)
            with suppress(_Abandoned):
                yield phase, exchange
    except BaseException:
        if routes.links is not None:
            routes.links.abort()
        raise


@contextmanager
def exchanging(
    coordinator: Coordinator, name: str, routes: Routes
) -> Iterator[tuple[Phase, "Exchange"]]:
    """Hold a phase whose whole block is an exchange."""
    is_joint = routes != Routes()
    holding = phase_with_exchange(coordinator, name, routes, has_collectives=is_joint)
    with holding as (phase, exchange), exchange.running():
        yield phase, exchange


class Exchange:
    """One rank's side of an exchange.

    On our own links, a rank that fails closes them, and that ends the others' waits. The job's
    group cannot be closed. If that is in use, the ranks ask each other before each step whether
    one has failed.
    """

    def __init__(self, coordinator: Coordinator, routes: Routes) -> None:
        self._coordinator = coordinator
        self._links, self._job = routes
        self._watchdog = coordinator.watchdog()
        self._waiter = Waiter(self._watchdog)
        self._links_waiter = Waiter(self._look_for_failures)
        self._asked_at = monotonic()
        self._owes_an_answer = self._job is not None
        self.copies = devices.Uploads()
        """The targets have their values once these have been waited for."""
        self.losses: list[str] = []
        """Why a connection broke. That is reported only if no rank knows a better reason."""

    @contextmanager
    def running(self) -> Iterator[None]:
        """Enclose the steps, of which every rank must take the same number."""
        with closing(self._waiter), closing(self._links_waiter):
            try:
                # The job's group outlives a failure, so no rank may leave in the midst of a step.
                with self._coordinator.interrupts.allowing(self._job is None):
                    yield
                self.finish()
            except BaseException:
                self._leave()
                raise
            finally:
                self.copies.mark()()  # all copies must end before their memory is freed

    def step(self, step: Step, sources: Lookup, targets: Lookup) -> None:
        """Take one step. On return, the copies into the targets have been added to `copies`."""
        rank = self._coordinator.rank
        if self._job is not None:
            self._use_job_group(self._job, step, sources, targets)
        if self._links is not None:
            self._use_links(self._links, step, sources, targets)
            if self._job is None:
                for source, slots in sorted(step.broadcasts.items()):
                    self._pass_along(self._links, source, slots, sources, targets)
        for slot in (*step.sends.get(rank, ()), *step.broadcasts.get(rank, ())):
            self._copy(_within(targets(slot.key), slot), sources(slot.key))

    def finish(self) -> None:
        """After the last step, return only if all that this rank has received is sound."""
        if self._owes_an_answer:
            self._stop_if_any_has_failed()
            self._owes_an_answer = False

    def wait_for_all(self) -> None:
        """After the last step, return only if every rank has ended its own without a failure."""
        if self._job is not None:
            self.finish()
        elif self._links is not None:
            with self._carrying():
                self._links_waiter.submit(self._links.start_barrier())
            self._require(self._links_waiter.collect())

    def _use_links(self, links: Links, step: Step, sources: Lookup, targets: Lookup) -> None:
        """Start each turn while the last is on its way, so that no link waits for a copy."""
        in_flight: deque[_InFlight] = deque()
        nbytes = 0

        def land_oldest() -> int:
            self._require(self._links_waiter.collect())
            oldest = in_flight.popleft()
            if oldest.received is not None and oldest.data is not None:
                self._unpack(oldest.received, oldest.data, targets)
            return oldest.nbytes

        for sent, received in steps.turns(step, self._coordinator.rank, self._coordinator.size):
            outgoing = _parcel_for(sent)
            if sent is not None and outgoing is not None:
                self._pack(sent, outgoing.data, sources)
            while nbytes > steps.BUCKET_BYTES:
                nbytes -= land_oldest()
            incoming = _parcel_for(received)
            with self._carrying():
                self._links_waiter.submit(links.start(outgoing, incoming))
            size = max(bucket.nbytes for bucket in (sent, received) if bucket)
            in_flight.append(_InFlight(received, incoming.data if incoming else None, size))
            nbytes += size
        while in_flight:
            land_oldest()

    def _pass_along(
        self, links: Links, source: int, slots: Sequence[Slot], sources: Lookup, targets: Lookup
    ) -> None:
        """Broadcast along the ranks in a chain, so that no link carries a byte twice."""
        rank = self._coordinator.rank
        following = (rank + 1) % self._coordinator.size
        preceding = (rank - 1) % self._coordinator.size
        outgoing = None
        for bucket in (*steps.buckets(source, slots, steps.BUCKET_BYTES // 2), None):
            incoming = None
            if bucket is not None:
                data = torch.empty(bucket.nbytes, dtype=torch.uint8, device="cpu")
                incoming = None if rank == source else Parcel(preceding, data)
            with self._carrying():
                self._links_waiter.submit(links.start(outgoing, incoming))
            if bucket is not None and rank == source:
                self._pack(bucket, data, sources)
            self._require(self._links_waiter.collect())
            if bucket is not None and rank != source:
                self._unpack(bucket, data, targets)
            outgoing = None if following == source else Parcel(following, data)

    def _use_job_group(self, job: JobGroup, step: Step, sources: Lookup, targets: Lookup) -> None:
        """Make the step's collectives. Any error of this rank's own is held until they are over."""
        rank = self._coordinator.rank
        broadcasts = [
            bucket
            for source, slots in sorted(step.broadcasts.items())
            for bucket in steps.buckets(source, slots, steps.STEP_BYTES)
        ]
        turns = []
        if self._links is None:
            turns = list(steps.turns(step, rank, self._coordinator.size))
        # All the memory is taken before the ranks agree to go on, since none can leave after that.
        sizes = [_size_of(bucket) for bucket in broadcasts]
        sizes += [_size_of(sent) + _size_of(received) for sent, received in turns]
        buffer = torch.empty(max(sizes, default=0), dtype=torch.uint8, device=job.device)
        self._stop_if_any_has_failed()

        errors: list[Exception] = []
        for bucket in broadcasts:
            data = buffer[: bucket.nbytes]
            if bucket.peer == rank:
                errors += self._pack_or_blank(bucket, data, sources)
            self._on_job_group(partial(job.start_broadcast, bucket.peer, data))
            if bucket.peer != rank:
                with _holding(errors):
                    self._unpack(bucket, data, targets)
        for sent, received in turns:
            outgoing = _parcel_for(sent, buffer)
            incoming = _parcel_for(received, buffer[_size_of(sent) :])
            if sent is not None and outgoing is not None:
                errors += self._pack_or_blank(sent, outgoing.data, sources)
            self._on_job_group(partial(job.start, outgoing, incoming))
            if received is not None and incoming is not None:
                with _holding(errors):
                    self._unpack(received, incoming.data, targets)
        if errors:
            raise errors[0]

    def _pack_or_blank(
        self, bucket: Bucket, data: torch.Tensor, sources: Lookup
    ) -> list[Exception]:
        """Return the error, if packing fails. Stray bytes could then be reported as divergence."""
        try:
            self._pack(bucket, data, sources)
        except Exception as error:
            data.zero_()
            return [error]
        return []

    def _pack(self, bucket: Bucket, data: torch.Tensor, sources: Lookup) -> None:
        for offset, slot in bucket.slots:
            self._copy([_packed(data, offset, slot)], sources(slot.key))
        self.copies.mark()()

    def _unpack(self, bucket: Bucket, data: torch.Tensor, targets: Lookup) -> None:
        for offset, slot in bucket.slots:
            self._copy(targets(slot.key), [_packed(data, offset, slot)])

    def _copy(self, targets: Sequence[Shard], sources: Sequence[Shard]) -> None:
        for target, source in overlaps(targets, sources):
            self.copies.add(target, source)

    def _stop_if_any_has_failed(self) -> None:
        self._coordinator.interrupts.deliver()
        if self._has_any_failed(has_failed=False):
            self._owes_an_answer = False
            raise _Abandoned

    def _has_any_failed(self, has_failed: bool) -> bool:
        job = self._job
        assert job is not None
        flag = job.flag.fill_(has_failed)
        self._on_job_group(partial(job.start_maximum, flag))
        return bool(flag.item())

    def _on_job_group(self, start: Callable[[], Task]) -> None:
        owed = self._owes_an_answer
        self._owes_an_answer = False  # if this fails, the group is of no more use
        with self._carrying():
            self._waiter.submit(start())
        self._require(self._waiter.collect())
        self._owes_an_answer = owed

    @contextmanager
    def _carrying(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._require(error)

    def _require(self, error: Exception | None) -> None:
        if error is not None:
            self.losses.append(str(error))
            raise _Abandoned

    def _leave(self) -> None:
        """Tell the other ranks, wherever they wait, that this one has stopped."""
        channel = self._coordinator.channel
        if self._links is not None and channel is not None:
            self._links.abort()
            with suppress(Unreachable):  # for ranks that gloo has not connected to this one yet
                channel.keys(lambda: self._coordinator.timeout_s).set(self._flag_key(), b"")
        if self._owes_an_answer:
            with suppress(_Abandoned):
                self._has_any_failed(has_failed=True)

    def _look_for_failures(self) -> None:
        self._watchdog()
        channel = self._coordinator.channel
        if channel is None or monotonic() - self._asked_at < self._coordinator.size / _ASKS_PER_S:
            return
        self._asked_at = monotonic()
        with suppress(Unreachable):  # the watchdog reports it
            if channel.keys(lambda: self._coordinator.timeout_s).has_all([self._flag_key()]):
                raise _Abandoned

    def _flag_key(self) -> str:
        channel = self._coordinator.channel
        return f"left/{channel.rounds if channel else 0}"


def _raise_for_losses(losses: dict[int, list[str]]) -> None:
    ranks = [rank for rank, reasons in losses.items() if reasons]
    if ranks:
        raise RankError(
            f"Rank {join_truncated(ranks)} lost a connection while tensors passed between the "
            f"ranks. Check the network, and make the call again. The reason: {losses[ranks[0]][0]}"
        )


def _size_of(bucket: Bucket | None) -> int:
    return 0 if bucket is None else bucket.nbytes


def _parcel_for(bucket: Bucket | None, buffer: torch.Tensor | None = None) -> Parcel | None:
    """Return room for a bucket at the start of `buffer`, or else in new host memory."""
    if bucket is None:
        return None
    if buffer is None:
        buffer = torch.empty(bucket.nbytes, dtype=torch.uint8, device="cpu")
    return Parcel(bucket.peer, buffer[: bucket.nbytes])


def _packed(data: torch.Tensor, offset: int, slot: Slot) -> Shard:
    values = data[offset : offset + slot.nbytes].view(slot.dtype)
    return Shard(slot.box, values.view(slot.box.sizes))


def _within(shards: Sequence[Shard], slot: Slot) -> list[Shard]:
    """Return the parts of some shards that lie in a slot's box."""
    parts = []
    for shard in shards:
        shared = slot.box if shard.box == slot.box else shard.box.overlap(slot.box)
        if shared.numel:
            parts.append(Shard(shared, shard.cut(shared)))
    return parts


@contextmanager
def _holding(errors: list[Exception]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        errors.append(error)
