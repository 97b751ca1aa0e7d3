"""Plans who reads which of a checkpoint's bytes, and verifies them before any is used.

A reader keeps its chunks in memory from the verification to the load if it has the room, and
otherwise reads them twice.

A lone process on the CPU that can hold the whole checkpoint reads it directly. To number, bind and
plan thousands of small tensors would take as long again as the rest of its resume.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from ckptmgr.archive.memory import available_bytes
from ckptmgr.archive.slices import Evidence, confirm
from ckptmgr.distributed import Coordinator, is_distributed
from ckptmgr.distributed.exchange import Routes
from ckptmgr.distributed.phases import Phase, Result
from ckptmgr.distributed.routes import JobGroup, Links
from ckptmgr.distributed.steps import Key
from ckptmgr.errors import CheckpointError, DamagedError
from ckptmgr.index.holders import WHOLE, Part, as_ranks
from ckptmgr.index.shards import held_by, part_of, shards_of
from ckptmgr.loading.assignment import (
    Assignment,
    FilePosition,
    Readers,
    Reading,
    ReadPass,
    Stored,
    Wants,
    assign,
    wants_of,
)
from ckptmgr.loading.delivery import (
    EARLY,
    LATE,
    Delivery,
    DirectDelivery,
    PlannedDelivery,
    Values,
    fill_all,
    lazy_tensors_in,
    with_tensors,
)
from ckptmgr.loading.plan import ReadPlan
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
    links: Links,
) -> Fetch:
    """Tell rank 0 in `phase` what this rank wants. The rank `opener` has opened the checkpoint."""
    if access.is_direct:
        return _DirectFetch(coordinator, wanted)
    job = JobGroup(coordinator, device) if coordinator.size > 1 else None
    rank = coordinator.rank
    whole = {tensor.address: tensor for tensor in lazy_tensors_in(wanted.values)}
    early = _parts(wanted.targets.early, rank) | dict.fromkeys(whole, WHOLE)
    late = _parts(wanted.targets.late, rank)
    stored = access.stored or StoredTensors([])
    table = stored.table() if rank == opener else []
    wish = _Wish([wants_of(early), wants_of(late)], access.stored is not None, table)
    plan = _request_plan(coordinator, phase, wish, opener, job)
    return _PlannedFetch(coordinator, opener, links, job, stored, wanted, whole, wish, plan)


class _Wish(NamedTuple):
    wants: list[Wants]
    """By pass."""
    can_read: bool
    table: list[tuple[Stored, list[FilePosition]]]


class _Read(NamedTuple):
    """What a rank has from reading its chunks."""

    held: dict[Key, torch.Tensor]
    evidence: list[Evidence]


class _Findings(NamedTuple):
    could_read: bool
    evidence: list[Evidence]


@dataclass(frozen=True)
class _DirectFetch:
    coordinator: Coordinator
    wanted: Wanted

    def verify(self) -> Delivery:
        values, targets, checks = self.wanted
        with self.coordinator.phase("verify"):
            whole = lazy_tensors_in(values)
            real = read_all(dict.fromkeys([*whole, *targets.early, *targets.late]))
            for tensor, some in checks.items():
                for check in some:
                    check(real[tensor])
            late = {saved: real[saved] for saved in targets.late}
            for saved, tensors in targets.early.items():
                fill_all(tensors, real[saved])
            return DirectDelivery(with_tensors(values, real.__getitem__), late, targets)


@dataclass(frozen=True)
class _PlannedFetch:
    coordinator: Coordinator
    opener: int
    links: Links
    job: JobGroup | None
    stored: StoredTensors
    wanted: Wanted
    whole: Mapping[int, LazyTensor]
    wish: _Wish
    plan: Callable[[], ReadPlan]

    def verify(self) -> Delivery:
        delivery = self._verify(self.plan(), _is_sound)
        if delivery is not None:
            return delivery
        # Another rank may just be unable to read, so only the opener decides that it is damage.
        with self.coordinator.phase("plan for one reader") as phase:
            wish = self.wish._replace(can_read=self.coordinator.rank == self.opener)
            plan = _request_plan(self.coordinator, phase, wish, self.opener, self.job)
        delivery = self._verify(plan(), _require_sound)
        assert delivery is not None
        return delivery

    def _verify(
        self, plan: ReadPlan, judge: Callable[[dict[int, _Findings]], bool]
    ) -> Delivery | None:
        if any(map(self._wants_links, plan.passes)):
            verifying = self.links.connecting(self.coordinator, "verify")
        else:
            verifying = self.coordinator.phase("verify")
        with verifying as phase:
            try:
                held, evidence = self._read(plan)
                report = _Findings(could_read=True, evidence=evidence)
            except CheckpointError:
                if self.coordinator.rank == self.opener:
                    raise
                report = _Findings(could_read=False, evidence=[])
            is_sound = phase.reduce(report, judge)
        if not is_sound.value:
            return None
        return PlannedDelivery(
            routes=[self._routes(each) for each in plan.passes],
            plan=plan,
            stored=self.stored,
            held=held,
            wanted=self.wanted.values,
            targets=self.wanted.targets,
            whole=self.whole,
        )

    def _wants_links(self, each: ReadPass) -> bool:
        """A broadcast is left to a group that sends from device to device."""
        is_job_slower = self.job is not None and not self.job.needs_relay
        return each.has_pairs or (each.has_broadcasts and is_job_slower)

    def _routes(self, each: ReadPass) -> Routes:
        if not (each.has_pairs or each.has_broadcasts):
            return Routes()
        assert self.job is not None
        if not (self._wants_links(each) and self.links.is_connected):
            return Routes(job=self.job)
        if each.has_broadcasts and self.job.needs_relay:
            return Routes(self.links, self.job)
        return Routes(links=self.links)

    def _read(self, plan: ReadPlan) -> _Read:
        kept = self._chunks_to_keep(plan)
        checks = {tensor.address: some for tensor, some in self.wanted.checks.items()}
        readers = {self.stored.chunk(chunk).tensor.reader for chunk in plan.chunks}
        for reader in readers:
            reader.forget()

        def read(chunks: list[Key]) -> dict[Key, torch.Tensor]:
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

    def _chunks_to_keep(self, plan: ReadPlan) -> set[Key]:
        """Return all that this rank is to supply, if its host has the room. Otherwise none."""
        supplied = {*plan.supplied(EARLY), *plan.supplied(LATE)}
        size = sum(map(self.stored.size_of, supplied))
        separate = held_by(each for some in self.wanted.targets.early.values() for each in some)
        size += sum(tensor.nbytes for tensor in separate)
        size += sum(tensor.nbytes for tensor in self.whole.values())
        if supplied and _has_room(size * self.coordinator.ranks_on_host):
            return supplied
        return set()


def _request_plan(
    coordinator: Coordinator, phase: Phase, wish: _Wish, opener: int, job: JobGroup | None
) -> Callable[[], ReadPlan]:
    """Return a function that makes this rank's plan, once `phase` has ended."""
    own_readings: list[dict[int, Reading]] = []

    def decide(wishes: dict[int, _Wish]) -> Assignment:
        can_read = as_ranks(rank for rank, each in wishes.items() if each.can_read)
        readers = Readers(can_read, coordinator.size, job is not None and job.needs_relay)
        wants = [each.wants for each in wishes.values()]
        assignment, own = assign(wishes[opener].table, wants, readers)
        own_readings.extend(own)
        return assignment

    common = phase.reduce(wish, decide)
    own: Result[dict[int, Reading]] = phase.scatter(None, lambda _: own_readings)
    return lambda: ReadPlan(common.value, own.value, coordinator.rank)


def _is_sound(reports: dict[int, _Findings]) -> bool:
    if not all(report.could_read for report in reports.values()):
        return False
    try:
        return _require_sound(reports)
    except DamagedError:
        return False


def _require_sound(reports: dict[int, _Findings]) -> bool:
    confirm(each for report in reports.values() for each in report.evidence)
    return True


def _parts(targets: Mapping[LazyTensor, list[torch.Tensor]], rank: int) -> dict[int, Part]:
    """Return what a rank's targets hold of each tensor, by the tensor's number."""
    by_number: dict[int, list[torch.Tensor]] = defaultdict(list)
    for saved, tensors in targets.items():
        by_number[saved.address] += tensors
    parts: dict[int, Part] = {}
    for number, tensors in by_number.items():
        different = {part_of(tensor, rank) for tensor in tensors}
        if WHOLE in different:
            parts[number] = WHOLE
        elif len(different) == 1:
            parts[number] = different.pop()
        else:
            boxes = (shard.box for tensor in tensors for shard in shards_of(tensor))
            parts[number] = tuple(dict.fromkeys(boxes))
    return parts


def _has_room(size: int) -> bool:
    room = available_bytes()
    return room is None or size + _SPARE_BYTES <= 0.9 * room
