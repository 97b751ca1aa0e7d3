"""One form for every sharded tensor: its whole shape, and the shards that this rank holds."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Self, TypeGuard

import torch

# A record is checked whole, so this bounds what a rank reads in vain when the layout has changed.
_SLAB_BYTES = 16 << 20

PLAIN_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
"""The types of nearly all tensors. To rule them out first is far faster than any other test."""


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

    def slabs(self, itemsize: int, axis: int = 0) -> Iterator["Box"]:
        """Cut it across its first axes into boxes of a bounded size, in row-major order."""
        if (size := self.numel * itemsize) <= _SLAB_BYTES:
            yield self
            return
        rows = self.sizes[axis]
        step = max(_SLAB_BYTES * rows // size, 1)
        for row in range(0, rows, step):
            offsets, sizes = [*self.offsets], [*self.sizes]
            offsets[axis], sizes[axis] = offsets[axis] + row, min(step, rows - row)
            yield from Box(tuple(offsets), tuple(sizes)).slabs(itemsize, axis + 1)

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


class Shard(NamedTuple):
    """The values in a box."""

    box: Box
    values: torch.Tensor

    @classmethod
    def whole(cls, tensor: torch.Tensor) -> Self:
        """Return all of a plain tensor."""
        return cls(Box.whole(tensor.shape), tensor)

    def cut(self, box: Box) -> torch.Tensor:
        """Return a view of a box that lies inside this one."""
        if box == self.box:
            return self.values
        sides = zip(self.box.offsets, *box, strict=True)
        return self.values[tuple(slice(at - start, at - start + n) for start, at, n in sides)]


class ShardedTensor(torch.Tensor):
    """A tensor with the whole's shape and dtype but no data, apart from its `shards`."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl
    shards: list[Shard]
    span = 0
    """How many ranks it is laid out over, if it is a live one."""

    @classmethod
    def of(cls, shape: Sequence[int], dtype: torch.dtype, shards: Iterable[Shard] = ()) -> Self:
        """Return one that refers to `shards`, without copying them."""
        tensor = torch.empty(tuple(shape), dtype=dtype, device="meta").as_subclass(cls)
        tensor.shards = [shard for shard in shards if shard.box.numel]
        return tensor

    def boxes(self) -> tuple[Box, ...]:
        """Return the boxes that this rank holds."""
        return tuple(shard.box for shard in self.shards)

    def held(self) -> list[Shard]:
        """Return the values in its `boxes`."""
        return self.shards

    def shard_shapes(self) -> set[torch.Size]:
        """Return the shapes that a copy of this rank's share would have, unless that is all."""
        return {shard.values.shape for shard in self.shards} - {self.shape}


def is_a(value: object, *names: str) -> bool:
    """Like `isinstance`, by name, since torch's distributed classes take seconds to import."""
    return any(kind.__name__ in names for kind in type(value).__mro__)


def is_plain_dense(value: Any) -> TypeGuard[torch.Tensor]:
    """Tell whether `value` is a tensor or a parameter that is neither a subclass nor sparse."""
    return type(value) in PLAIN_TENSORS and value.layout is torch.strided


def is_sharded(value: object) -> bool:
    """Tell whether `value` is a `ShardedTensor` or a DTensor, without importing DTensor."""
    if (kind := type(value)) in PLAIN_TENSORS:
        return False
    return issubclass(kind, ShardedTensor) or (
        issubclass(kind, torch.Tensor) and hasattr(kind, "device_mesh")
    )


def shards_of(tensor: torch.Tensor) -> list[Shard]:
    """Return what this rank holds of any dense tensor, without copying it."""
    return as_sharded(tensor).held() if is_sharded(tensor) else [Shard.whole(tensor.detach())]


def held_by(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Return the tensors that have the memory of some others, which may be sharded."""
    held: list[torch.Tensor] = []
    for tensor in tensors:
        if type(tensor) not in PLAIN_TENSORS and isinstance(tensor, ShardedTensor):
            held += (shard.values for shard in tensor.shards)
        else:
            held.append(tensor)
    return held


def as_sharded(tensor: Any) -> ShardedTensor:
    """Return any dense tensor as a `ShardedTensor` whose shards share its memory."""
    if isinstance(tensor, ShardedTensor):
        return tensor
    if not is_sharded(tensor):
        return ShardedTensor.of(tensor.shape, tensor.dtype, shards_of(tensor))
    shards = []
    if tensor.device_mesh.get_coordinate() is not None:
        (chunk,) = tensor.__create_chunk_list__()  # as torch.distributed.checkpoint asks
        with torch.no_grad():
            values = tensor.to_local().detach()
        shards.append(Shard(Box(tuple(chunk.offsets), tuple(chunk.sizes)), values))
    sharded = ShardedTensor.of(tensor.shape, tensor.dtype, shards)
    sharded.span = tensor.device_mesh.size()
    return sharded


def overlaps(
    targets: Iterable[Shard], sources: Sequence[Shard]
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield a view of a target and one of a source, for all the elements that they share."""
    for target in targets:
        for source in sources:
            if target.box == source.box:
                yield target.values, source.values
            elif (box := target.box.overlap(source.box)).numel:
                yield target.cut(box), source.cut(box)


def copy_into(target: torch.Tensor, source: torch.Tensor) -> None:
    """Fill what this rank holds of `target`. `source` must hold at least that."""
    targets = shards_of(target)
    copied = sum(to.copy_(values).numel() for to, values in overlaps(targets, shards_of(source)))
    if copied != sum(shard.box.numel for shard in targets):
        raise ValueError("some of the values are not on this rank")


def distributed_like(live: torch.Tensor, saved: torch.Tensor) -> torch.Tensor:
    """Return a copy of `saved` that is laid out over the ranks as the DTensor `live` is."""
    result = torch.empty_like(live, dtype=saved.dtype)
    copy_into(result, saved)
    return result
