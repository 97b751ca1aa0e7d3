"""Blocks of a tensor, and the geometry of cutting and matching them."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, Self

# A record is checked whole, so this bounds what a rank reads in vain when the layout has changed.
_SLAB_BYTES = 16 << 20


class Box(NamedTuple):
    """A block of a tensor."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Self:
        """Return all of a tensor."""
        return cls((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        """How many elements it has."""
        return math.prod(self.sizes)

    def overlap(self, other: "Box") -> "Box":
        """Return what two boxes share, which may have no elements."""
        starts = tuple(map(max, self.offsets, other.offsets))
        ends = (min(a + m, b + n) for a, m, b, n in zip(*self, *other, strict=True))
        return Box(starts, tuple(max(e - s, 0) for s, e in zip(starts, ends, strict=True)))

    def slabs(self, itemsize: int, most_bytes: int | None = None, axis: int = 0) -> Iterator["Box"]:
        """Cut it across its first axes into boxes of a bounded size, in row-major order."""
        most_bytes = most_bytes or _SLAB_BYTES
        size = self.numel * itemsize
        if size <= most_bytes:
            yield self
            return
        rows = self.sizes[axis]
        step = max(most_bytes * rows // size, 1)
        for row in range(0, rows, step):
            offsets = list(self.offsets)
            offsets[axis] += row
            sizes = list(self.sizes)
            sizes[axis] = min(step, rows - row)
            yield from Box(tuple(offsets), tuple(sizes)).slabs(itemsize, most_bytes, axis + 1)

    def extent_in(self, shape: Sequence[int]) -> range:
        """Return the positions from its first element to its last, in a row-major tensor."""
        first = 0
        last = 0
        for length, offset, size in zip(shape, self.offsets, self.sizes, strict=True):
            first = first * length + offset
            last = last * length + offset + size - 1
        return range(first, last + 1)

    def runs(self, start: int, end: int) -> Iterator["Box"]:
        """Yield the boxes that make up its elements from `start` to `end`, in row-major order."""
        if not self.sizes and start < end:
            yield self
        row_box = Box(self.offsets[1:], self.sizes[1:])
        while self.sizes and start < end:
            row, column = divmod(start, width := row_box.numel)
            first = self.offsets[0] + row
            if not column and (rows := (end - start) // width):
                yield Box((first, *row_box.offsets), (rows, *row_box.sizes))
                start += rows * width
            else:
                for inner in row_box.runs(column, min(end - row * width, width)):
                    yield Box((first, *inner.offsets), (1, *inner.sizes))
                start = (row + 1) * width


class Boxes:
    """Finds which of many boxes overlap another, without trying them all."""

    def __init__(self, boxes: Iterable[Box]) -> None:
        self._boxes = sorted(boxes)
        self._starts = [sum(box.offsets[:1]) for box in self._boxes]
        ends = (sum(box.offsets[:1]) + math.prod(box.sizes[:1]) for box in self._boxes)
        self._reach = [*accumulate(ends, max)]

    def overlaps(self, other: Box) -> Iterator[tuple[Box, Box]]:
        """Yield each box that shares elements with `other`, and what they share."""
        start = sum(other.offsets[:1])
        stop = bisect_left(self._starts, start + math.prod(other.sizes[:1]))
        for box in self._boxes[bisect_right(self._reach, start) : stop]:
            if (shared := box if box == other else box.overlap(other)).numel:
                yield box, shared
