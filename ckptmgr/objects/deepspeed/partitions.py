"""Where each of DeepSpeed's optimizers keeps its master weights.

Each one takes the parameters out of a torch optimizer, and puts fp32 tensors in their place. Most
join a group's parameters into one flat tensor, of which a rank keeps a part. The optimizer's state
is shaped like those tensors, so the same ranges divide it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ckptmgr.index.holders import Slices
from ckptmgr.index.shards import Shard, ShardedTensor
from ckptmgr.objects.deepspeed.parameters import flat_range, own_slice
from ckptmgr.objects.fsdp import FlatRange, Unflattened


class Piece(NamedTuple):
    """What this rank has of one parameter's master weights, which may be nothing."""

    parameter: torch.Tensor
    place: FlatRange
    span: int = 1
    """Over how many ranks they are divided."""
    rule: Slices | None = None

    @property
    def is_flattened(self) -> bool:
        """Whether the optimizer steps something other than a plain copy of the parameter."""
        return self.span > 1 or self.place.owner.shape != self.place.shape

    def master(self) -> torch.Tensor:
        """Return a view of the master weights."""
        return self.view_of(self.place.owner.detach())

    def view_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the parameter's share of a tensor that is shaped like its partition."""
        if not self.is_flattened:
            return tensor
        shards = self.place.shards(tensor)
        if self.span == 1:
            return shards[0].values
        return self.sharded(shards, tensor.dtype)

    def sharded(self, shards: list[Shard], dtype: torch.dtype) -> ShardedTensor:
        """Return a tensor that is laid out over the ranks as the master weights are."""
        return ShardedTensor.of(self.place.shape, dtype, shards, span=self.span, rule=self.rule)

    def as_optimized(self) -> torch.Tensor:
        """Return the tensor that stands for the parameter among the optimizer's."""
        owner = self.place.owner
        if not self.is_flattened:
            return owner
        stand_in = Unflattened.of(self.place.shape, owner.dtype, self.place.shards(owner.detach()))
        stand_in.flat_range = self.place
        return stand_in


class Partition(NamedTuple):
    """A tensor that this rank's optimizer steps, with the same pieces on every rank."""

    group: int
    """The position of its parameter group."""
    tensor: torch.Tensor
    pieces: list[Piece]


def partitions_of(wrapper: object) -> list[Partition]:
    """Return the partitions of one of the optimizers in `READERS`."""
    return list(READERS[type(wrapper).__name__](wrapper))


def _of_stages_1_and_2(wrapper: Any) -> Iterator[Partition]:
    for group, tensor in enumerate(wrapper.single_partition_of_fp32_groups):
        # The parameters' own `_hp_mapping` overlooks the order of `round_robin_gradients`.
        in_memory = map(id, wrapper.round_robin_bit16_groups[group])
        starts = dict(zip(in_memory, wrapper.round_robin_bit16_offsets[group], strict=True))
        parameters = wrapper.bit16_groups[group]
        own_starts = [starts[id(parameter)] for parameter in parameters]
        yield _joined(group, tensor, parameters, own_starts, wrapper.real_dp_process_group[group])


def _of_bf16(wrapper: Any) -> Iterator[Partition]:
    for group, tensor in enumerate(wrapper.fp32_groups_flat_partition):
        parameters = wrapper.bf16_groups[group]
        starts = _starts(parameter.numel() for parameter in parameters)
        yield _joined(group, tensor, parameters, starts, wrapper.real_dp_process_group[group])


def _of_fused(wrapper: Any) -> Iterator[Partition]:
    for group, tensor in enumerate(wrapper.fp32_groups_flat):
        parameters = wrapper.fp16_groups[group]
        starts = _starts(parameter.numel() for parameter in parameters)
        yield _joined(group, tensor, parameters, starts, ranks=None)


def _of_unfused(wrapper: Any) -> Iterator[Partition]:
    for group, tensors in enumerate(wrapper.fp32_groups):
        for tensor, parameter in zip(tensors, wrapper.fp16_groups[group], strict=True):
            yield _joined(group, tensor, [parameter], [0], ranks=None)


def _of_stage_3(wrapper: Any) -> Iterator[Partition]:
    for position, tensor in enumerate(wrapper.fp32_partitioned_groups_flat):
        parameters = wrapper.fp16_groups[position]
        offsets = _starts(parameter.partition_numel() for parameter in parameters)
        pieces = []
        for parameter, offset in zip(parameters, offsets, strict=True):
            place = flat_range(tensor, offset, parameter.ds_shape, own_slice(parameter))
            span = dist.get_world_size(parameter.ds_process_group)
            pieces.append(Piece(parameter, place, span, Slices(span)))
        yield Partition(wrapper.sub_group_to_group_id[position], tensor, pieces)


def _joined(
    group: int,
    tensor: torch.Tensor,
    parameters: list[torch.Tensor],
    starts: list[int],
    ranks: "dist.ProcessGroup | None",
) -> Partition:
    """Describe this rank's equal part of some joined parameters. Without `ranks`, that is all."""
    span = 1
    first = 0
    if ranks is not None:
        span = dist.get_world_size(ranks)
        first = dist.get_rank(ranks) * tensor.numel()
    pieces = []
    for parameter, start in zip(parameters, starts, strict=True):
        begin = max(first - start, 0)
        end = max(first + tensor.numel() - start, 0)
        elements = range(parameter.numel())[begin:end]
        place = flat_range(tensor, max(start - first, 0), parameter.shape, elements)
        pieces.append(Piece(parameter, place, span))
    return Partition(group, tensor, pieces)


def _starts(sizes: Iterable[int]) -> list[int]:
    return list(accumulate(sizes, initial=0))[:-1]


READERS: Mapping[str, Callable[[Any], Iterator[Partition]]] = {
    "DeepSpeedZeroOptimizer": _of_stages_1_and_2,
    "DeepSpeedZeroOptimizer_Stage3": _of_stage_3,
    "BF16_Optimizer": _of_bf16,  # stage 1, with bf16 weights and fp32 gradients
    "FP16_Optimizer": _of_fused,  # stage 0, in 16 bits, with FusedAdam
    "FP16_UnfusedOptimizer": _of_unfused,  # the same, with any other optimizer
}
"""By exact class. Their subclasses, such as ZenFlow's, have more state."""
