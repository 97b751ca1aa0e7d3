"""On rank 0, decides which rank reads each chunk of a checkpoint, and in which step.

It goes through the chunks, and never through every rank's boxes. Those follow from the layouts.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import torch

from ckptmgr.distributed import steps
from ckptmgr.distributed.steps import Key
from ckptmgr.index.boxes import Box
from ckptmgr.index.entries import SMALL_BYTES
from ckptmgr.index.holders import (
    Holders,
    Part,
    Ranks,
    Shape,
    as_ranks,
    equal_runs,
    includes,
    join_parts,
    union,
)

UNWANTED = -1
"""The step of a chunk that is only verified."""

_BLOCK = 64  # tensors in one bit mask

Wants = dict[tuple[Part, int], int]
"""What a rank wants in one pass: for a part and a block of tensor numbers, a mask of those."""
FilePosition = tuple[str, int]
"""A file and an offset. Chunks with the same position must be read together."""


class Stored(NamedTuple):
    """How a tensor is cut into chunks, each of which can be read by itself."""

    shape: Shape
    dtype: torch.dtype
    boxes: tuple[Box, ...]


class Supply(NamedTuple):
    """How a tensor reaches the ranks that want it in one pass."""

    wanters: Holders
    steps: list[int]
    """By chunk."""
    is_broadcast: bool


class Reading(NamedTuple):
    """Who reads a tensor, and what becomes of it."""

    stored: Stored
    readers: list[int]
    """By chunk."""
    supplies: list[Supply | None]
    """By pass."""


class ReadPass(NamedTuple):
    """What all ranks must know of one exchange."""

    step_count: int = 0
    has_pairs: bool = False
    """Whether anything goes from one rank to another."""
    has_broadcasts: bool = False


class Assignment(NamedTuple):
    """What every rank is told. Each byte is read by one rank alone."""

    tensors: dict[int, Reading]
    passes: list[ReadPass]


class Readers(NamedTuple):
    """The ranks that can read a checkpoint, in a job of `world_size`."""

    ranks: Ranks
    world_size: int
    has_fast_broadcast: bool = False
    """Whether the job's own group is faster than ours, as NCCL is."""


def wants_of(parts: Mapping[int, Part]) -> Wants:
    """Return a rank's part of each tensor by number, in a form that is small and alike on most."""
    wants: Wants = defaultdict(int)
    for number, part in parts.items():
        block, bit = divmod(number, _BLOCK)
        wants[part, block] |= 1 << bit
    return dict(wants)


def assign(
    tensors: Sequence[tuple[Stored, Sequence[FilePosition]]],
    wants: Sequence[Sequence[Wants]],
    readers: Readers,
) -> tuple[Assignment, list[dict[int, Reading]]]:
    """Plan a load, given each tensor's chunks and each rank's `wants` in each pass.

    Return what all ranks must know, and for each rank the tensors that concern only a few ranks.
    All the chunks of a wanted tensor are read, since they may have only one checksum between them.
    """
    wanters = [_wanters(tensors, by_rank) for by_rank in zip(*wants, strict=True)]
    planner = _Planner(readers)
    readings = {
        number: planner.start(stored, [each.get(number) for each in wanters])
        for number, (stored, _) in enumerate(tensors)
        if any(number in each for each in wanters)
    }
    placed = sorted(
        (position, (number, chunk))
        for number in readings
        for chunk, position in enumerate(tensors[number][1])
    )
    units = [[key for _, key in unit] for _, unit in groupby(placed, lambda each: each[0])]
    shares = planner.share_out(readings, units)
    passes = [planner.number_steps(readings, shares, number) for number in range(len(wanters))]

    common = {}
    own: list[dict[int, Reading]] = [{} for _ in wants]
    for number, reading in readings.items():
        concerned = planner.few_concerned(reading)
        if concerned is None:
            common[number] = reading
        for rank in concerned or ():
            own[rank][number] = reading
    return Assignment(common, passes), own


def _wanters(
    tensors: Sequence[tuple[Stored, Sequence[FilePosition]]], by_rank: Sequence[Wants]
) -> dict[int, Holders]:
    groups: dict[tuple[Part, int, int], list[int]] = defaultdict(list)
    for rank, wants in enumerate(by_rank):
        for (part, block), mask in wants.items():
            groups[part, block, mask].append(rank)
    claims: dict[int, list[tuple[Part, Ranks]]] = defaultdict(list)
    for (part, block, mask), ranks in groups.items():
        claim = part, as_ranks(ranks)
        for bit in _bits(mask):
            claims[block * _BLOCK + bit].append(claim)
    known: dict[object, Holders] = {}
    wanters = {}
    for number, parts in claims.items():
        shape = tensors[number][0].shape
        key = shape, *parts
        if key not in known:
            known[key] = join_parts(shape, parts)
        wanters[number] = known[key]
    return wanters


def _bits(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


class _Demand(NamedTuple):
    """Who wants each chunk of a tensor, and how many copies of it that makes in all."""

    ranks: list[Ranks]
    copies: float


class _Planner:
    def __init__(self, readers: Readers) -> None:
        self._readers = readers
        self._stored: dict[Stored, Stored] = {}
        self._demands: dict[tuple[int, int], _Demand] = {}

    def start(self, stored: Stored, wanters: list[Holders | None]) -> Reading:
        """Return a tensor's reading, as yet without readers and steps."""
        stored = self._stored.setdefault(stored, stored)  # so that equal ones are sent once
        count = len(stored.boxes)
        supplies: list[Supply | None] = []
        for each in wanters:
            if each is None:
                supplies.append(None)
            else:
                supplies.append(Supply(each, [UNWANTED] * count, self._is_broadcast(stored, each)))
        return Reading(stored, [0] * count, supplies)

    def share_out(
        self, readings: Mapping[int, Reading], units: list[list[Key]]
    ) -> dict[int, list[list[Key]]]:
        """Choose the readers. Ranks that want the same chunks each read an equal run of those."""
        groups: dict[Ranks, list[tuple[int, int]]] = defaultdict(list)
        for position, unit in enumerate(units):
            size = sum(_nbytes(readings[number], chunk) for number, chunk in unit)
            ranks = self._candidates(readings, unit)
            if size < SMALL_BYTES:  # not worth a request from each rank
                ranks = ranks[:1]
            groups[ranks].append((position, size))
        chosen = [0] * len(units)
        for ranks, members in groups.items():
            runs = equal_runs([size for _, size in members], len(ranks))
            for (position, _), run in zip(members, runs, strict=True):
                chosen[position] = ranks[run]
        shares: dict[int, list[list[Key]]] = defaultdict(list)
        for unit, reader in zip(units, chosen, strict=True):
            shares[reader].append(unit)
            for number, chunk in unit:
                readings[number].readers[chunk] = reader
        return shares

    def number_steps(
        self, readings: Mapping[int, Reading], shares: Mapping[int, list[list[Key]]], number: int
    ) -> ReadPass:
        """Cut what each reader supplies in one pass into steps of a bounded size."""
        found = ReadPass()
        for reader, units in shares.items():
            step = -1
            used = steps.STEP_BYTES
            for unit in units:
                wanted = list(self._wanted(readings, unit, number))
                if not wanted:
                    continue
                size = sum(_nbytes(readings[key[0]], key[1]) for key, _, _ in wanted)
                used += size
                if used > steps.STEP_BYTES or step < 0:
                    step += 1
                    used = size
                for (_, chunk), supply, ranks in wanted:
                    supply.steps[chunk] = step
                    if supply.is_broadcast and not found.has_broadcasts:
                        found = found._replace(has_broadcasts=True)
                    is_sent = len(ranks) > 1 or ranks[0] != reader
                    if is_sent and not (supply.is_broadcast or found.has_pairs):
                        found = found._replace(has_pairs=True)
            found = found._replace(step_count=max(found.step_count, step + 1))
        return found

    def few_concerned(self, reading: Reading) -> set[int] | None:
        """Return the reader and the wanter of a tensor that is one rank's own, or else None."""
        supplies = [each for each in reading.supplies if each is not None]
        if any(len(each.wanters.of_whole) != 1 for each in supplies):
            return None
        return {*reading.readers, *(each.wanters.of_whole[0] for each in supplies)}

    def _wanted(
        self, readings: Mapping[int, Reading], unit: list[Key], pass_number: int
    ) -> Iterator[tuple[Key, Supply, Ranks]]:
        for number, chunk in unit:
            reading = readings[number]
            supply = reading.supplies[pass_number]
            if supply is not None:
                ranks = self._demand(reading.stored, supply.wanters).ranks[chunk]
                if ranks:
                    yield (number, chunk), supply, ranks

    def _candidates(self, readings: Mapping[int, Reading], unit: list[Key]) -> Ranks:
        """Return the readers that want some of a unit, or all the readers if none does."""
        readers = self._readers.ranks
        if len(readers) == 1:
            return readers
        passes = range(len(readings[unit[0][0]].supplies))
        wanting = union(
            dict.fromkeys(ranks for n in passes for _, _, ranks in self._wanted(readings, unit, n))
        )
        if len(readers) < self._readers.world_size:
            wanting = _among(wanting, readers)
        return wanting or readers

    def _demand(self, stored: Stored, wanters: Holders) -> _Demand:
        key = id(stored), id(wanters)
        if key not in self._demands:
            ranks = []
            elements = 0
            for box in stored.boxes:
                cells = list(wanters.overlapping(stored.shape, box))
                ranks.append(union(cell.ranks for cell in cells))
                elements += sum(cell.box.numel * len(cell.ranks) for cell in cells)
            self._demands[key] = _Demand(ranks, elements / max(math.prod(stored.shape), 1))
        return self._demands[key]

    def _is_broadcast(self, stored: Stored, wanters: Holders) -> bool:
        """Tell whether the readers would take longer to send each rank its own copy."""
        readers, world_size, has_fast_broadcast = self._readers
        if world_size > 1 and len(wanters.of_whole) == world_size:
            is_small = math.prod(stored.shape) * stored.dtype.itemsize < SMALL_BYTES
            return has_fast_broadcast or is_small or len(readers) <= world_size / 2
        return self._demand(stored, wanters).copies > 2 * len(readers)


@lru_cache(1024)
def _among(ranks: Ranks, others: Ranks) -> Ranks:
    return as_ranks(rank for rank in ranks if includes(others, rank))


def _nbytes(reading: Reading, chunk: int) -> int:
    return reading.stored.boxes[chunk].numel * reading.stored.dtype.itemsize
