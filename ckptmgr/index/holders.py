"""Which ranks hold which boxes of a tensor.

A regular layout is a rule, a `Grid` or `Slices`, which is the same on every rank and has the same
size for any number of them. Only what no rule describes is listed box by box.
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

    def boxes_of(self, shape: Shape, rank: int) -> tuple[Box, ...]:
        """Return a rank's box, unless that is empty."""
        box = self.box_of(shape, rank)
        return (box,) if box.numel else ()

    def holders(self, ranks: Ranks) -> "Holders":
        """Return the holders of a tensor that some ranks divide by this rule."""
        return GridHolders(self, ranks)


@dataclass(frozen=True)
class Slices:
    """Cuts the flattened tensor into equal slices, as ZeRO-3 does. The last ones may be short."""

    cell_count: int
    """How many slices it makes, empty ones too. A rank gets number `rank % cell_count`."""

    def width(self, shape: Shape) -> int:
        """Return how many elements a full slice has."""
        return -(-math.prod(shape) // self.cell_count)

    def boxes_of(self, shape: Shape, rank: int) -> tuple[Box, ...]:
        """Return the boxes that make up a rank's slice."""
        width = self.width(shape)
        start = rank % self.cell_count * width
        end = min(start + width, math.prod(shape))
        return tuple(Box.whole(shape).runs(start, end))

    def holders(self, ranks: Ranks) -> "Holders":
        """Return the holders of a tensor that some ranks divide by this rule."""
        return SliceHolders(self, ranks)


Rule = Grid | Slices
WHOLE = Grid()
Part = Rule | tuple[Box, ...]
"""What one rank has of a tensor: its share under a rule, or some listed boxes."""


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

    @property
    def run_count(self) -> int:
        """Into how many equal runs its cells are known to cut the tensor, in row-major order."""
        return 1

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

    @property
    def run_count(self) -> int:
        return self.grid.row_count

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
class SliceHolders(Holders):
    """Ranks that each hold their slice of the flattened tensor."""

    slices: Slices
    ranks: Ranks

    @property
    def run_count(self) -> int:
        return self.slices.cell_count

    def overlapping(self, shape: Shape, box: Box) -> Iterator[Cell]:
        if not box.numel:
            return
        extent = box.extent_in(shape)
        width = self.slices.width(shape)
        by_slice = self._ranks_by_slice()
        for number in range(extent[0] // width, extent[-1] // width + 1):
            if (number,) not in by_slice:
                continue
            for own in self.slices.boxes_of(shape, number):
                shared = own.overlap(box)
                if shared.numel:
                    yield Cell(shared, by_slice[number,])

    def held_by(self, shape: Shape, rank: int) -> list[Cell]:
        if not includes(self.ranks, rank):
            return []
        ranks = self._ranks_by_slice()[rank % self.slices.cell_count,]
        return [Cell(box, ranks) for box in self.slices.boxes_of(shape, rank)]

    def replica_groups(self) -> Iterable[Ranks]:
        return self._ranks_by_slice().values()

    def is_tiling(self, shape: Shape) -> bool:
        if len(self._ranks_by_slice()) == self.slices.cell_count:
            return True
        return sum(cell.box.numel for cell in self.cells(shape)) == math.prod(shape)

    def _ranks_by_slice(self) -> dict[tuple[int, ...], Ranks]:
        cut = Cut(1, self.slices.cell_count)
        return _ranks_by_pieces(Grid(((cut,),)), self.ranks)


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
    first = parts[0][0] if parts else ()
    if isinstance(first, Rule) and all(part == first for part, _ in parts):
        return first.holders(union(ranks for _, ranks in parts))
    groups: dict[Box, list[Ranks]] = defaultdict(list)
    for part, ranks in parts:
        if isinstance(part, Rule):
            cells = part.holders(ranks).cells(shape)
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
