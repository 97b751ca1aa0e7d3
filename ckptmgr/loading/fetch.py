"""Plans who reads which of a checkpoint's bytes, and verifies them before any is used.

A reader keeps its chunks in memory from the verification to the load if it has the room, and
otherwise reads them twice.

A lone process on the CPU that can hold the whole checkpoint reads it directly. To number, bind and
plan thousands of small tensors would take as long again as the rest of its resume.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from ckptmgr.archive.memory import available_bytes
from ckptmgr.archive.slices import Evidence, confirm
from ckptmgr.distributed import Coordinator, is_distributed
from ckptmgr.distributed.phases import Phase, Result
from ckptmgr.distributed.transfers import needs_relay, relay_device
from ckptmgr.errors import CheckpointError, DamagedError
from ckptmgr.index.boxes import Box
from ckptmgr.loading.delivery import (
    Delivery,
    InMemory,
    PlannedDelivery,
    Values,
    lazy_tensors_in,
    shards_by_number,
    with_tensors,
)
from ckptmgr.loading.plan import ChunkEntry, ChunkId, Needs, ReadPlan, plan_read
from ckptmgr.loading.stored import StoredTensors, number_tensors
from ckptmgr.objects.targets import Targets
from ckptmgr.serialization.lazy import LazyTensor, batches, read_all

_SPARE_BYTES = 256 << 20

Check = Callable[[torch.Tensor], object]
"""Raises if some of a tensor's values are not acceptable."""


class Access(NamedTuple):
    """How one rank gets at the tensors of a checkpoint. By default, other ranks send them."""

    stored: StoredTensors | None = None
    is_direct: bool = False


class Wanted(NamedTuple):
    """What one rank wants of a checkpoint."""

    values: Values
    targets: Targets
    checks: Mapping[LazyTensor, Sequence[Check]]


class Fetch(Protocol):
    """One rank's part in reading a checkpoint, once that has been planned."""

    def verify(self) -> Delivery:
        """Read and check every byte that any rank wants.

        Raises:
            DamagedError: If the rank that opened it first finds damage, and finds it again.
        """


def gain_access(tree: object, size: int, device: torch.device | None) -> tuple[Any, Access]:
    """On a rank that has opened a checkpoint, return its tree in a form that all ranks can use."""
    if device is None and not is_distributed() and _has_room(size):
        return tree, Access(is_direct=True)
    numbered, stored = number_tensors(tree)
    return numbered, Access(stored)


def plan_fetch(
    coordinator: Coordinator,
    phase: Phase,
    access: Access,
    wanted: Wanted,
    *,
    opener: int,
    device: torch.device | None,
) -> Fetch:
    """Tell rank 0 in `phase` what this rank wants. The rank `opener` has opened the checkpoint."""
    if access.is_direct:
        return _DirectFetch(coordinator, wanted)
    relay = None
    if coordinator.size > 1 and needs_relay(coordinator):
        relay = relay_device(coordinator, device)
    whole = {tensor.address: tensor for tensor in lazy_tensors_in(wanted.values)}
    early = _needs(wanted.targets.early)
    early |= {number: [Box.whole(tensor.shape)] for number, tensor in whole.items()}
    late = _needs(wanted.targets.late)
    stored = access.stored or StoredTensors([])
    chunks = list(stored.entries()) if coordinator.rank == opener else []
    wish = _Wish((early, late), access.stored is not None, chunks)
    plan = phase.scatter(wish, partial(_plans, opener))
    return _PlannedFetch(coordinator, opener, relay, stored, wanted, whole, wish, plan)


class _Wish(NamedTuple):
    needs: tuple[Needs, Needs]
    """What the rank needs before the checks, and after them."""
    can_read: bool
    chunks: list[ChunkEntry]


class _Read(NamedTuple):
    """What a rank has from reading its chunks."""

    held: dict[ChunkId, torch.Tensor]
    evidence: list[Evidence]


class _Report(NamedTuple):
    could_read: bool
    evidence: list[Evidence]


@dataclass(frozen=True)
class _DirectFetch:
    coordinator: Coordinator
    wanted: Wanted

    def verify(self) -> Delivery:
        with self.coordinator.phase("verify"):
            real = read_all(lazy_tensors_in(self.wanted.values))
            for tensor, checks in self.wanted.checks.items():
                for check in checks:
                    check(real[tensor])
            return InMemory(with_tensors(self.wanted.values, real.__getitem__))


@dataclass(frozen=True)
class _PlannedFetch:
    coordinator: Coordinator
    opener: int
    relay: torch.device | None
    stored: StoredTensors
    wanted: Wanted
    whole: Mapping[int, LazyTensor]
    wish: _Wish
    plan: Result[ReadPlan]

    def verify(self) -> Delivery:
        delivery = self._verify(self.plan.value, _is_sound)
        if delivery is not None:
            return delivery
        # Another rank may just be unable to read, so only the opener decides that it is damage.
        with self.coordinator.phase("plan for one reader") as phase:
            wish = self.wish._replace(can_read=self.coordinator.rank == self.opener)
            plan = phase.scatter(wish, partial(_plans, self.opener))
        delivery = self._verify(plan.value, _require_sound)
        assert delivery is not None
        return delivery

    def _verify(
        self, plan: ReadPlan, judge: Callable[[dict[int, _Report]], bool]
    ) -> Delivery | None:
        with self.coordinator.phase("verify") as phase:
            try:
                held, evidence = self._read(plan)
                report = _Report(could_read=True, evidence=evidence)
            except CheckpointError:
                if self.coordinator.rank == self.opener:
                    raise
                report = _Report(could_read=False, evidence=[])
            is_sound = phase.reduce(report, judge)
        if not is_sound.value:
            return None
        return PlannedDelivery(
            coordinator=self.coordinator,
            relay=self.relay,
            plan=plan,
            stored=self.stored,
            held=held,
            wanted=self.wanted.values,
            targets=self.wanted.targets,
            whole=self.whole,
        )

    def _read(self, plan: ReadPlan) -> _Read:
        kept = self._chunks_to_keep(plan)
        checks = {tensor.address: some for tensor, some in self.wanted.checks.items()}
        readers = {self.stored.chunk(chunk).tensor.reader for chunk in plan.chunks}
        for reader in readers:
            reader.forget()

        def read(chunks: list[ChunkId]) -> dict[ChunkId, torch.Tensor]:
            found = self.stored.read(chunks)
            for (number, _), values in found.items():
                for check in checks.get(number, ()):
                    check(values)
            return found

        passing = [chunk for chunk in plan.chunks if chunk not in kept]
        for batch in batches(passing, self.stored.size_of):
            read(batch)
        held = read([chunk for chunk in plan.chunks if chunk in kept])
        return _Read(held, [each for reader in readers for each in reader.evidence()])

    def _chunks_to_keep(self, plan: ReadPlan) -> set[ChunkId]:
        """Return all that this rank is to supply, if its host has the room. Otherwise none."""
        supplied = {chunk for stage in plan.stages for step in stage.steps for chunk in step}
        size = sum(map(self.stored.size_of, supplied))
        size += sum(tensor.nbytes for tensor in self.whole.values())
        if supplied and _has_room(size * self.coordinator.ranks_on_host):
            return supplied
        return set()


def _plans(opener: int, wishes: dict[int, _Wish]) -> list[ReadPlan]:
    readers = [rank for rank, wish in wishes.items() if wish.can_read]
    return plan_read(wishes[opener].chunks, [wish.needs for wish in wishes.values()], readers)


def _is_sound(reports: dict[int, _Report]) -> bool:
    if not all(report.could_read for report in reports.values()):
        return False
    try:
        return _require_sound(reports)
    except DamagedError:
        return False


def _require_sound(reports: dict[int, _Report]) -> bool:
    confirm(each for report in reports.values() for each in report.evidence)
    return True


def _needs(targets: Mapping[LazyTensor, list[torch.Tensor]]) -> dict[int, list[Box]]:
    return {
        number: list(dict.fromkeys(shard.box for shard in shards))
        for number, shards in shards_by_number(targets).items()
    }


def _has_room(size: int) -> bool:
    room = available_bytes()
    return room is None or size + _SPARE_BYTES <= 0.9 * room
