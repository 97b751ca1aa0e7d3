"""Decides which rank reads which bytes and which ranks get them, without any process or tensor."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import torch

from ckptmgr.distributed.transfers import BUCKET_BYTES, Move, TransferPlan, plan_transfers
from ckptmgr.index.boxes import Box, Boxes
from ckptmgr.index.entries import SMALL_BYTES

Needs = Mapping[int, Sequence[Box]]
"""The boxes that a rank needs of each tensor, by the tensor's number."""

ChunkId = tuple[int, int]
"""The number of a tensor, and of one of its chunks."""


class ChunkEntry(NamedTuple):
    """A box of a tensor that can be read by itself, and where it lies."""

    position: tuple[str, int]
    id: ChunkId
    box: Box
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        """The size of its values."""
        return self.box.numel * self.dtype.itemsize


class Stage(NamedTuple):
    """The chunks that a rank supplies in each step of a transfer, and its part in that transfer."""

    steps: list[list[ChunkId]]
    transfers: TransferPlan


class ReadPlan(NamedTuple):
    """The chunks that one rank verifies, and its part in each stage that moves values."""

    chunks: list[ChunkId]
    stages: list[Stage]


def plan_read(
    chunks: Iterable[ChunkEntry], needs: Sequence[Sequence[Needs]], readers: Sequence[int]
) -> list[ReadPlan]:
    """Plan a load, given each rank's needs in each stage. Each byte is read by one rank alone.

    All the chunks of a wanted tensor are read, since they may have only one checksum between them.
    """
    stages = [_wanted_by(stage) for stage in zip(*needs, strict=True)]
    entries = sorted(c for c in chunks if any(c.id[0] in wanted for wanted in stages))
    uses = {c.id: [_uses(wanted.get(c.id[0]), c.box) for wanted in stages] for c in entries}
    units = [[*unit] for _, unit in groupby(entries, lambda chunk: chunk.position)]
    shares = _share_out(units, uses, readers)
    plans = [ReadPlan([c.id for u in shares.get(r, ()) for c in u], []) for r in range(len(needs))]
    for stage in range(len(stages)):
        moves: list[Move] = []
        steps: dict[int, list[list[ChunkId]]] = defaultdict(list)
        for rank, share in shares.items():
            used = BUCKET_BYTES
            for unit in share:
                if not (wanted := [chunk for chunk in unit if uses[chunk.id][stage]]):
                    continue
                size = sum(chunk.nbytes for chunk in wanted)
                if (used := used + size) > BUCKET_BYTES:
                    steps[rank].append([])
                    used = size
                for chunk in wanted:
                    steps[rank][-1].append(chunk.id)
                    for box, ranks in uses[chunk.id][stage]:
                        step = len(steps[rank]) - 1
                        moves.append(Move(step, rank, ranks, chunk.id[0], box, chunk.dtype))
        for rank, transfers in enumerate(plan_transfers(moves, len(needs))):
            plans[rank].stages.append(Stage(steps[rank], transfers))
    return plans


_Wanted = tuple[Boxes, dict[Box, list[int]]]
_Uses = list[tuple[Box, list[int]]]


def _wanted_by(needs: Sequence[Needs]) -> dict[int, _Wanted]:
    ranks: dict[int, dict[Box, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, own in enumerate(needs):
        for number, boxes in own.items():
            for box in boxes:
                ranks[number][box].append(rank)
    return {number: (Boxes(by_box), by_box) for number, by_box in ranks.items()}


def _uses(wanted: _Wanted | None, chunk: Box) -> _Uses:
    """Return the parts of a chunk that are wanted, each with the ranks that want it."""
    return [(shared, wanted[1][box]) for box, shared in wanted[0].overlaps(chunk)] if wanted else []


def _share_out(
    units: list[list[ChunkEntry]], uses: Mapping[ChunkId, list[_Uses]], readers: Sequence[int]
) -> dict[int, list[list[ChunkEntry]]]:
    """Group the chunks by the ranks that need them, and split each group among its readers."""
    if len(readers) == 1:
        return {readers[0]: units}
    groups: dict[frozenset[int], list[list[ChunkEntry]]] = defaultdict(list)
    can_read = frozenset(readers)
    for unit in units:
        lists = (ranks for chunk in unit for stage in uses[chunk.id] for _, ranks in stage)
        group = can_read & frozenset[int]().union(*lists) or can_read
        is_small = sum(chunk.nbytes for chunk in unit) < SMALL_BYTES  # not worth a request each
        groups[frozenset([min(group)]) if is_small else group].append(unit)
    shares: dict[int, list[list[ChunkEntry]]] = defaultdict(list)
    for group, some in groups.items():
        ranks, sizes = sorted(group), [sum(chunk.nbytes for chunk in unit) for unit in some]
        total, done = sum(sizes) + 1, 0
        for unit, size in zip(some, sizes, strict=True):
            shares[ranks[(done + size // 2) * len(ranks) // total]].append(unit)
            done += size
    return {rank: sorted(share) for rank, share in shares.items()}
