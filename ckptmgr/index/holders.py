"""Which ranks hold which boxes of a tensor.

A regular layout is a rule, a `Grid`, which is the same on every rank and has the same size for any
number of them. Only what no rule describes is listed box by box.
"""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from typing import NamedTuple

from ckptmgr.index.boxes import Box, Boxes

Shape = tuple[int, ...]
Ranks = range | tuple[int, ...]
"""Some ranks, in order."""


class Cut(NamedTuple):
    """Divides an axis as `torch.chunk` does. A rank gets piece `rank // stride % pieces`."""

    stride: int
    pieces: int

    def piece_of(self, rank: int) -> int:
        """Return the number of a rank's piece."""
        return rank // self.stride % self.pieces


@dataclass(frozen=True)
class Grid:
    """For each of a tensor's first axes, the cuts that divide it, one after the other."""

    axes: tuple[tuple[Cut, ...], ...] = ()

    @property
    def cuts(self) -> tuple[Cut, ...]:
        """The cuts of all the axes."""
        return tuple(cut for cuts in self.axes for cut in cuts)

    @property
    def cell_count(self) -> int:
        """How many boxes it makes, empty ones too."""
        return math.prod(cut.pieces for cut in self.cuts)

    @property
    def row_count(self) -> int:
        """Into how many pieces it cuts the first axis."""
        return math.prod(cut.pieces for cuts in self.axes[:1] for cut in cuts)

    def box_of(self, shape: Shape, rank: int) -> Box:
        """Return a rank's box, which may be empty."""
        offsets = [0] * len(shape)
        sizes = list(shape)
        for axis, cuts in enumerate(self.axes):
            for cut in cuts:
                width = -(-sizes[axis] // cut.pieces)
                skipped = min(cut.piece_of(rank) * width, sizes[axis])
                offsets[axis] += skipped
                sizes[axis] = min(width, sizes[axis] - skipped)
        return Box(tuple(offsets), tuple(sizes))


WHOLE = Grid()
Part = Grid | tuple[Box, ...]
"""What one rank has of a tensor: its box of a grid, or some listed boxes."""


class Cell(NamedTuple):
    """A box, and the ranks that each hold all of it."""

    box: Box
    ranks: Ranks


class Holders(ABC):
    """The ranks that hold a tensor, or that want it. Tensors with one layout share one of these."""

    @abstractmethod
    def overlapping(self, shape: Shape, box: Box) -> Iterator[Cell]:
        """Yield the pieces of `box` that some ranks hold."""

    @abstractmethod
    def held_by(self, shape: Shape, rank: int) -> list[Cell]:
        """Return the cells that one rank holds."""

    @abstractmethod
    def replica_groups(self) -> Iterable[Ranks]:
        """Return each group of ranks that hold the same box."""

    @abstractmethod
    def is_tiling(self, shape: Shape) -> bool:
        """Tell whether each element lies in exactly one cell."""

    @property
    def of_whole(self) -> Ranks:
        """The ranks that are known to hold all of the tensor."""
        return ()

    def cells(self, shape: Shape) -> list[Cell]:
        """Return every cell. There may be as many as there are ranks."""
        return list(self.overlapping(shape, Box.whole(shape)))


@dataclass(frozen=True)
class GridHolders(Holders):
    """Ranks that each hold their box of a grid."""

    grid: Grid
    ranks: Ranks

    @property
    def of_whole(self) -> Ranks:
        return () if self.grid.axes else self.ranks

    def overlapping(self, shape: Shape, box: Box) -> Iterator[Cell]:
        if not box.numel:
            return
        cut_axes = len(self.grid.axes)
        by_pieces = _ranks_by_pieces(self.grid, self.ranks)
        intervals = [
            list(_intervals(cuts, range(length), range(start, start + size)))
            for cuts, length, start, size in zip(self.grid.axes, shape, *box, strict=False)
        ]
        for sides in product(*intervals):
            pieces = tuple(piece for _, some in sides for piece in some)
            if ranks := by_pieces.get(pieces):
                offsets = (*(side.start for side, _ in sides), *box.offsets[cut_axes:])
                sizes = (*(len(side) for side, _ in sides), *box.sizes[cut_axes:])
                yield Cell(Box(offsets, sizes), ranks)

    def held_by(self, shape: Shape, rank: int) -> list[Cell]:
        if not includes(self.ranks, rank):
            return []
        return list(self.overlapping(shape, self.grid.box_of(shape, rank)))

    def replica_groups(self) -> Iterable[Ranks]:
        return _ranks_by_pieces(self.grid, self.ranks).values()

    def is_tiling(self, shape: Shape) -> bool:
        if len(_ranks_by_pieces(self.grid, self.ranks)) == self.grid.cell_count:
            return True
        return sum(cell.box.numel for cell in self.cells(shape)) == math.prod(shape)


@dataclass(frozen=True)
class ListedHolders(Holders):
    """Cells that follow no rule. In what ranks want, as opposed to hold, they may overlap."""

    listed: tuple[Cell, ...]

    def overlapping(self, shape: Shape, box: Box) -> Iterator[Cell]:
        for whole, shared in self._search.overlaps(box):
            yield Cell(shared, self._ranks_by_box[whole])

    def held_by(self, shape: Shape, rank: int) -> list[Cell]:
        return [cell for cell in self.listed if includes(cell.ranks, rank)]

    def replica_groups(self) -> Iterable[Ranks]:
        return [cell.ranks for cell in self.listed]

    def is_tiling(self, shape: Shape) -> bool:
        if sum(cell.box.numel for cell in self.listed) != math.prod(shape):
            return False
        return all(len(list(self._search.overlaps(cell.box))) == 1 for cell in self.listed)

    def __reduce__(self) -> tuple[object, ...]:
        return ListedHolders, (self.listed,)  # without the cached properties

    @cached_property
    def _ranks_by_box(self) -> dict[Box, Ranks]:
        return dict(self.listed)

    @cached_property
    def _search(self) -> Boxes:
        return Boxes(self._ranks_by_box)


def join_parts(shape: Shape, parts: Sequence[tuple[Part, Ranks]]) -> Holders:
    """Return a tensor's holders, given each different part with the ranks that report it."""
    parts = [(part, ranks) for part, ranks in parts if part != ()]
    if parts and isinstance(grid := parts[0][0], Grid) and all(part == grid for part, _ in parts):
        return GridHolders(grid, union(ranks for _, ranks in parts))
    groups: dict[Box, list[Ranks]] = defaultdict(list)
    for part, ranks in parts:
        if isinstance(part, Grid):
            cells = GridHolders(part, ranks).cells(shape)
        else:
            cells = [Cell(box, ranks) for box in part]
        for cell in cells:
            groups[cell.box].append(cell.ranks)
    return ListedHolders(tuple(Cell(box, union(some)) for box, some in sorted(groups.items())))


def as_ranks(ranks: Iterable[int]) -> Ranks:
    """Return some ranks in order, as a range if they are evenly spaced."""
    ordered = sorted(set(ranks))
    if not ordered:
        return ()
    step = ordered[1] - ordered[0] if len(ordered) > 1 else 1
    spaced = range(ordered[0], ordered[-1] + 1, step)
    return spaced if list(spaced) == ordered else tuple(ordered)


def union(groups: Iterable[Ranks]) -> Ranks:
    """Return the ranks that are in any of some groups."""
    return _union(tuple(groups))


def includes(ranks: Ranks, rank: int) -> bool:
    """Tell whether a rank is among some others, without looking at them all."""
    position = bisect_left(ranks, rank)
    return position < len(ranks) and ranks[position] == rank


def equal_runs(sizes: Sequence[int], count: int) -> Iterator[int]:
    """Cut a sequence into `count` runs of about the same total size, and yield each item's run."""
    total = sum(sizes) + 1
    done = 0
    for size in sizes:
        yield (done + size // 2) * count // total
        done += size


@lru_cache(64)
def _union(groups: tuple[Ranks, ...]) -> Ranks:
    if len(groups) == 1:
        return groups[0]
    return as_ranks(rank for ranks in groups for rank in ranks)


@lru_cache(64)
def _ranks_by_pieces(grid: Grid, ranks: Ranks) -> dict[tuple[int, ...], Ranks]:
    """Group ranks by their piece of each cut."""
    cuts = grid.cuts
    if not cuts:
        return {(): ranks}
    groups: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for rank in ranks:
        groups[tuple(cut.piece_of(rank) for cut in cuts)].append(rank)
    return {pieces: as_ranks(some) for pieces, some in groups.items()}


def _intervals(
    cuts: Sequence[Cut], whole: range, wanted: range
) -> Iterator[tuple[range, tuple[int, ...]]]:
    """Divide `whole`, and yield what each piece has of `wanted`, with its number in each cut."""
    start = max(whole.start, wanted.start)
    stop = min(whole.stop, wanted.stop)
    if not cuts:
        yield range(start, stop), ()
        return
    width = -(-len(whole) // cuts[0].pieces)
    first = (start - whole.start) // width
    last = (stop - 1 - whole.start) // width
    for piece in range(first, last + 1):
        inner = whole[piece * width : (piece + 1) * width]
        for interval, others in _intervals(cuts[1:], inner, wanted):
            yield interval, (piece, *others)
