"""Moves boxes of tensors between the ranks, a bounded bucket at a time."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist

from ckptmgr import devices
from ckptmgr.distributed.coordinator import Coordinator
from ckptmgr.errors import CheckpointError, RankError
from ckptmgr.index.boxes import Box
from ckptmgr.index.shards import Shard, overlaps

BUCKET_BYTES = 32 << 20

_EVERYONE = -1

Lookup = Callable[[Hashable], Sequence[Shard]]
"""Returns the shards that a rank has of a tensor, or those that it wants filled."""


class Move(NamedTuple):
    """A box of the tensor `key` that one rank has, and that some ranks need in a certain step."""

    step: int
    source: int
    targets: Sequence[int]
    key: Hashable
    box: Box
    dtype: torch.dtype


class _Slot(NamedTuple):
    key: Hashable
    box: Box
    dtype: torch.dtype
    offset: int = 0

    @property
    def end(self) -> int:
        return self.offset + devices.aligned(self.box.numel * self.dtype.itemsize)


class TransferPlan(NamedTuple):
    """One rank's part in some moves."""

    steps: Sequence[Sequence[tuple[int, int, bool]]] = ()
    """For all ranks alike, each step's buckets: their source, size, and whether broadcast."""
    slots: dict[tuple[int, int], dict[int, list[_Slot]]] = {}  # noqa: RUF012
    """By step and bucket, what this rank exchanges with each other rank."""
    local: dict[int, list[_Slot]] = {}  # noqa: RUF012
    """By step, what this rank copies from its own tensors."""

    @property
    def is_collective(self) -> bool:
        """Whether any bytes pass between ranks."""
        return any(self.steps)


def plan_transfers(moves: Iterable[Move], world_size: int) -> list[TransferPlan]:
    """Pack moves into buckets, and return each rank's plan."""
    steps: list[list[tuple[int, int, bool]]] = []
    plans = [TransferPlan(steps, {}, {}) for _ in range(world_size)]
    queues: dict[tuple[int, int, bool], list[tuple[list[int], Move]]] = defaultdict(list)
    for move in moves:
        steps += ([] for _ in range(len(steps), move.step + 1))
        if len(others := [rank for rank in move.targets if rank != move.source]) < len(
            move.targets
        ):
            plans[move.source].local.setdefault(move.step, []).append(_Slot(*move[3:]))
        if others:
            queues[move.step, move.source, len(others) > 1].append((others, move))
    for (step, source, is_broadcast), queue in sorted(queues.items()):
        buckets, used = steps[step], BUCKET_BYTES
        for others, move in sorted(queue, key=lambda item: item[0][0]):
            for box in move.box.slabs(move.dtype.itemsize):
                if (slot := _Slot(move.key, box, move.dtype, used)).end > BUCKET_BYTES:
                    slot = slot._replace(offset=0)
                    buckets.append((source, 0, is_broadcast))
                buckets[-1], used = (source, slot.end, is_broadcast), slot.end
                peer = _EVERYONE if is_broadcast else others[0]
                for rank, other in [(source, peer), *((rank, source) for rank in others)]:
                    own = plans[rank].slots.setdefault((step, len(buckets) - 1), {})
                    own.setdefault(other, []).append(slot)
    return plans


def needs_relay(coordinator: Coordinator) -> bool:
    """Tell whether the ranks' group cannot send host memory, as NCCL cannot."""
    return "cpu:" not in str(dist.get_backend_config(coordinator.group))


def relay_device(coordinator: Coordinator, own: torch.device | None) -> torch.device:
    """Return the device that such a group sends through, given the one that this rank trains on."""
    if device := coordinator.group.bound_device_id or own:
        return torch.device(device)
    # Guessing would put every rank on GPU 0.
    raise CheckpointError(
        "Cannot tell which GPU this rank uses. Call torch.cuda.set_device(local_rank), or move "
        "the model to its GPU, first."
    )


class _Abandoned(Exception):
    """Another rank has stopped, and has the error that says why."""


class Transfer:
    """Carries out a plan on every rank together, inside a phase.

    Before each step the ranks learn whether any has failed, so none is left in a collective.
    """

    def __init__(
        self, coordinator: Coordinator, plan: TransferPlan, relay: torch.device | None = None
    ) -> None:
        self._coordinator, self._plan, self._relay = coordinator, plan, relay
        self._is_open = False
        self._step = 0
        self._buffer: torch.Tensor | None = None
        self.copies = devices.Uploads()
        """The targets have their values once these have been waited for."""

    @property
    def has_steps(self) -> bool:
        """Whether there is anything to move."""
        return bool(self._plan.steps)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Enclose the steps. If another rank fails, the rest of the block is skipped."""
        self._step, self._is_open = 0, self._plan.is_collective
        with self._coordinator.interrupts.allowing(not self._is_open):
            try:
                yield
            except _Abandoned:
                pass
            except BaseException:
                if self._is_open:
                    self._any_failed(True)
                raise
            finally:
                self.copies.mark()()  # finish all copies before their memory is freed
                self._buffer = None

    def step(self, sources: Lookup, targets: Lookup) -> None:
        """Make the next step's moves."""
        step, self._step = self._step, self._step + 1
        for slot in self._plan.local.get(step, ()):
            wanted = [Shard(box, t.cut(box)) for t, box in _within(targets(slot.key), slot.box)]
            self._copy(wanted, sources(slot.key))
        if step >= len(self._plan.steps) or not self._plan.steps[step]:
            return
        if self._buffer is None:
            self._buffer = self._allocate(step, sources)
        self._check()
        errors: list[BaseException] = []
        for index, (source, size, is_broadcast) in enumerate(self._plan.steps[step]):
            slots, buffer = self._plan.slots.get((step, index), {}), self._buffer[:size]
            is_source = source == self._coordinator.rank
            with _noting(errors):
                for slot in (slot for some in slots.values() for slot in some if is_source):
                    self._copy([_packed(buffer, slot)], sources(slot.key))
                if is_source and self._relay is None:  # NCCL follows the stream by itself
                    self.copies.mark()()
            self._carry(source, is_broadcast, slots, buffer)
            with _noting(errors):
                for slot in () if is_source else slots.get(source, ()):
                    self._copy(targets(slot.key), [_packed(buffer, slot)])
        if errors:
            raise errors[0]

    def finish(self, sources: Lookup) -> None:
        """Take part in the remaining steps. This returns only if every rank has all its values."""
        while self._step < len(self._plan.steps):
            self.step(sources, lambda key: ())
        if self._is_open:
            self._check()
            self._is_open = False

    def _allocate(self, step: int, sources: Lookup) -> torch.Tensor:
        """Return the buckets' memory. It is pinned if this rank is to fill it from a device."""
        size = max(size for buckets in self._plan.steps for _, size, _ in buckets)
        if self._relay:
            return torch.empty(size, dtype=torch.uint8, device=self._relay)
        sent = (
            shard.values
            for index, (source, _, _) in enumerate(self._plan.steps[step])
            if source == self._coordinator.rank
            for some in self._plan.slots.get((step, index), {}).values()
            for slot in some
            for shard in sources(slot.key)
        )
        return devices.tensor_over(devices.allocator_for(sent)(size), [size], torch.uint8)

    def _copy(self, targets: Sequence[Shard], sources: Sequence[Shard]) -> None:
        for target, source in overlaps(targets, sources):
            self.copies.add(target, source)

    def _check(self) -> None:
        self._coordinator.interrupts.deliver()
        if self._any_failed(False):
            raise _Abandoned

    def _any_failed(self, failed: bool) -> bool:
        with self._collective():
            flag = torch.tensor(int(failed), device=self._relay or "cpu")
            dist.all_reduce(flag, dist.ReduceOp.MAX, self._coordinator.group)
            return bool(flag.item())

    def _carry(
        self, source: int, is_broadcast: bool, slots: dict[int, list[_Slot]], buffer: torch.Tensor
    ) -> None:
        group = self._coordinator.group
        with self._collective():
            # Always a broadcast under NCCL, which takes device memory for each pair that talks.
            if is_broadcast or self._relay:
                dist.broadcast(buffer, dist.get_global_rank(group, source), group)
                return
            for peer, some in slots.items():
                carry = dist.recv if peer == source else dist.send
                carry(
                    buffer[some[0].offset : some[-1].end], dist.get_global_rank(group, peer), group
                )

    @contextmanager
    def _collective(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._is_open = False
            raise RankError(f"A transfer between the ranks failed: {error}") from error


def _within(shards: Iterable[Shard], box: Box) -> Iterator[tuple[Shard, Box]]:
    for shard in shards:
        if (shared := box if shard.box == box else shard.box.overlap(box)).numel:
            yield shard, shared


def _packed(buffer: torch.Tensor, slot: _Slot) -> Shard:
    values = buffer[slot.offset : slot.end].view(slot.dtype)[: slot.box.numel]
    return Shard(slot.box, values.view(slot.box.sizes))


@contextmanager
def _noting(errors: list[BaseException]) -> Iterator[None]:
    """Hold an error until the step ends, since the other ranks wait in its collectives."""
    try:
        yield
    except BaseException as error:
        errors.append(error)
