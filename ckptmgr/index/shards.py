"""One form for every sharded tensor: its whole shape, and the shards that this rank holds."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeGuard
from weakref import WeakKeyDictionary

import torch

from ckptmgr.index.boxes import Box
from ckptmgr.index.holders import WHOLE, Cut, Grid, Part, Rule

PLAIN_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
"""The types of nearly all tensors. To rule them out first is far faster than any other test."""


_grids: WeakKeyDictionary[object, dict[object, Grid]] = WeakKeyDictionary()  # by mesh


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
    span: int = 0
    """How many ranks it is laid out over, if it is a live one."""
    rule: Rule | None = None
    """The rule that its layout seems to follow. `part_of` checks that."""

    @classmethod
    def of(
        cls,
        shape: Sequence[int],
        dtype: torch.dtype,
        shards: Iterable[Shard] = (),
        *,
        span: int = 0,
        rule: Rule | None = None,
    ) -> Self:
        """Return one that refers to `shards`, without copying them."""
        tensor = torch.empty(tuple(shape), dtype=dtype, device="meta").as_subclass(cls)
        tensor.shards = [shard for shard in shards if shard.box.numel]
        tensor.span = span
        tensor.rule = rule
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
    mesh = tensor.device_mesh
    rule = _grid_of(mesh, tuple(tensor.placements))
    return ShardedTensor.of(tensor.shape, tensor.dtype, shards, span=mesh.size(), rule=rule)


def part_of(tensor: torch.Tensor, rank: int) -> Part:
    """Return what a rank holds of a tensor: as a rule, if one gives that, or else as a list."""
    if not is_sharded(tensor):
        return WHOLE
    sharded = as_sharded(tensor)
    boxes = sharded.boxes()
    if sharded.rule is not None and boxes == sharded.rule.boxes_of(tuple(tensor.shape), rank):
        return sharded.rule
    return boxes


def _grid_of(mesh: Any, placements: tuple[Any, ...]) -> Grid:
    """Return the rule of a DTensor whose mesh has evenly spaced ranks, as nearly all meshes do."""
    known = _grids.setdefault(mesh, {})
    if placements not in known:
        axes: defaultdict[int, list[Cut]] = defaultdict(list)
        # Under FSDP over tensor parallelism, the outer mesh's placement cuts last.
        order = sorted(enumerate(placements), key=lambda each: hasattr(each[1], "split_factor"))
        for mesh_axis, placement in order:
            ranks = mesh.mesh.movedim(mesh_axis, -1).flatten()[:2].tolist()
            if hasattr(placement, "dim") and mesh.size(mesh_axis) > 1:
                axes[placement.dim].append(Cut(abs(ranks[1] - ranks[0]), mesh.size(mesh_axis)))
        count = max(axes, default=-1) + 1
        known[placements] = Grid(tuple(tuple(axes[axis]) for axis in range(count)))
    return known[placements]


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
