"""The two routes by which tensors pass between ranks: our own gloo group, and the job's group."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import timedelta
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist

from ckptmgr import devices
from ckptmgr.distributed.coordinator import Coordinator
from ckptmgr.distributed.keyvalues import scoped
from ckptmgr.distributed.phases import Phase
from ckptmgr.distributed.waiter import Waiter
from ckptmgr.errors import CheckpointError, join_truncated
from ckptmgr.threads import Task

if TYPE_CHECKING:
    from torch._C._distributed_c10d import ProcessGroupGloo, Work

_CONNECT_S = 20.0
_CONNECT_S_PER_RANK = 0.02
# A rank that waits for a slow store is not late, so only a missing heartbeat ends a wait.
_UNLIMITED = timedelta(days=20)
_UNUSED_TAG = 1


class Parcel(NamedTuple):
    """Bytes that go to another rank, or that come from it."""

    peer: int
    data: torch.Tensor


class Links:
    """A gloo group of a manager's own. Any one thread may use it while training uses the job's.

    The ranks connect it when they first need it, and all of them close it after any failure.
    """

    def __init__(self) -> None:
        self._group: Any = None  # torch's stubs lack a ProcessGroupGloo's send and recv
        self.has_failed = False
        """Whether it could not connect. It is not tried again."""

    @property
    def is_connected(self) -> bool:
        """Whether it can be used."""
        return self._group is not None

    def connect(self, coordinator: Coordinator) -> None:
        """Try to connect, in a phase of every rank, unless that has been tried."""
        if not (self.is_connected or self.has_failed):
            with self.connecting(coordinator, "connect"):
                pass

    @contextmanager
    def connecting(self, coordinator: Coordinator, name: str) -> Iterator[Phase]:
        """Hold a phase that first tries to connect, unless that has been tried."""
        if self.is_connected or self.has_failed:
            with coordinator.phase(name) as phase:
                yield phase
            return
        try:
            with coordinator.phase(name, has_collectives=True) as phase:
                reasons = phase.reduce(self._try_to_connect(coordinator), dict)
                with coordinator.interrupts.allowing():
                    yield phase
        except BaseException:
            self.close()
            raise
        if reasons.value:
            self._give_up(coordinator, reasons.value)

    def _try_to_connect(self, coordinator: Coordinator) -> str | None:
        """Return why connecting failed on this rank, if it did."""
        channel = coordinator.channel
        assert channel is not None
        store = scoped(f"links/{channel.rounds}", channel.store)
        # While gloo waits for an address, no heartbeat gets through to the key-value store.
        limit_s = _CONNECT_S + _CONNECT_S_PER_RANK * coordinator.size
        limit_s = min(limit_s, coordinator.timeout_s / 2)
        ends_at = monotonic() + limit_s
        made: list[ProcessGroupGloo] = []

        def connect() -> None:
            limit = timedelta(seconds=limit_s)
            made.append(dist.ProcessGroupGloo(store, coordinator.rank, coordinator.size, limit))

        def look() -> None:
            if monotonic() > ends_at:
                raise TimeoutError(f"no connection within {limit_s:g} s")

        with closing(Waiter(look)) as waiter:
            waiter.submit(connect)
            try:
                error = waiter.collect()
            except TimeoutError as timeout:
                error = timeout
        if error is not None:
            return str(error)
        self._group = made[0]
        return None

    def _give_up(self, coordinator: Coordinator, reasons: dict[int, str]) -> None:
        """Note, on every rank, that some ranks could not connect."""
        self.close()
        self.has_failed = True
        coordinator.warn(
            "no-gloo-group",
            f"Rank {join_truncated(reasons)} could not connect a gloo group, so tensors pass "
            "through the job's own group, and a background save pauses training until they have. "
            "Set GLOO_SOCKET_IFNAME to a network interface that all hosts share. The reason: "
            f"{next(iter(reasons.values()))}",
        )

    def start(self, sent: Parcel | None, received: Parcel | None) -> Task:
        """Start to send and to receive. Return a function that blocks until both are done."""
        assert self._group is not None
        works = []
        if received is not None:
            works.append(self._group.recv([received.data], received.peer, 0))
        if sent is not None:
            works.append(self._group.send([sent.data], sent.peer, 0))
        return partial(_wait_for_all, works)

    def start_barrier(self) -> Task:
        """Return a function that blocks until every rank has started a barrier."""
        options = dist.BarrierOptions()
        options.timeout = _UNLIMITED
        return partial(_wait_for_all, [self._group.barrier(options)])

    def abort(self) -> None:
        """Close the connections at once, which ends every wait on them, on either side."""
        group = self._group
        self._group = None
        if group is not None:
            # gloo has no call for this, but does it when a wait times out.
            with suppress(RuntimeError):
                peer = (group.rank() + 1) % group.size()
                nothing = torch.empty(1, device="cpu")
                group.recv([nothing], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        """Let go of the connections, which must be idle."""
        self._group = None


class JobGroup:
    """The job's own process group, which only the training thread may use.

    Build it inside a phase. `device` is the one that this rank trains on.
    """

    def __init__(self, coordinator: Coordinator, device: torch.device | None) -> None:
        self._group = coordinator.group
        self.device = torch.device("cpu")
        """Where the bytes must be for this group to send them. NCCL cannot send host memory."""
        self.needs_relay = needs_relay(self._group)
        if self.needs_relay:
            self.device = relay_device(self._group, device)
        self.flag = torch.zeros((), dtype=torch.int64, device=self.device)
        """For saying that a rank has failed, which it must be able to do with no memory left."""

    def start(self, sent: Parcel | None, received: Parcel | None) -> Task:
        """Start to send and to receive. Return a function that blocks until both are done."""
        operations = []
        for call, parcel in ((dist.irecv, received), (dist.isend, sent)):
            if parcel is not None:
                peer = dist.get_global_rank(self._group, parcel.peer)
                operations.append(dist.P2POp(call, parcel.data, peer, self._group))
        with devices.as_current(self.device):  # NCCL's sends go by the current GPU
            return self._waiting(dist.batch_isend_irecv(operations))

    def start_broadcast(self, source: int, data: torch.Tensor) -> Task:
        """Start to send every rank the `data` of `source`."""
        source = dist.get_global_rank(self._group, source)
        return self._waiting([dist.broadcast(data, source, self._group, async_op=True)])

    def start_maximum(self, values: torch.Tensor) -> Task:
        """Start to replace `values` by their maximum over the ranks."""
        work = dist.all_reduce(values, dist.ReduceOp.MAX, self._group, async_op=True)
        return self._waiting([work])

    def _waiting(self, works: Sequence["Work"]) -> Task:
        if self.device.type == "cpu":
            return partial(_wait_for_all, works)
        for work in works:
            work.wait()  # this only makes the current stream wait
        return devices.backend.mark(self.device)


def needs_relay(group: "dist.ProcessGroup") -> bool:
    """Tell whether a group cannot send host memory."""
    return "cpu:" not in str(dist.get_backend_config(group))


def relay_device(group: "dist.ProcessGroup", own: torch.device | None) -> torch.device:
    """Return the device that such a group sends through, given the one that this rank trains on."""
    device = group.bound_device_id or own
    if device is None:  # guessing would put every rank on GPU 0
        raise CheckpointError(
            "Cannot tell which GPU this rank uses. Call torch.cuda.set_device(local_rank), or move "
            "the model to its GPU, first."
        )
    return torch.device(device)


def _wait_for_all(works: Sequence["Work"]) -> None:
    for work in works:
        work.wait(_UNLIMITED)
