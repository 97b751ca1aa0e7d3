"""Presents a module under ZeRO-3 with the bare model's parameters, without gathering them.

ZeRO-3 leaves each parameter empty, and keeps this rank's slice of its values in `ds_tensor`.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ckptmgr.errors import CheckpointError
from ckptmgr.index.holders import Slices
from ckptmgr.objects.fsdp import FlatRange, Unflattened
from ckptmgr.objects.internals import own_parameters
from ckptmgr.objects.module_tree import all_modules, all_parameters


class _Sliced(Unflattened):
    """Stands where a parameter of ZeRO-3 stood. That parameter is its owner."""

    def shard_shapes(self) -> set[torch.Size]:
        return {torch.Size([Slices(self.span).width(self.shape)])} if self.span > 1 else set()


def is_loaded() -> bool:
    """Tell whether the script has imported DeepSpeed. If not, nothing need be searched."""
    return "deepspeed" in sys.modules


def is_sliced(parameter: torch.Tensor) -> bool:
    """Tell whether ZeRO-3 has a parameter's values."""
    return "ds_tensor" in vars(parameter)


def has_slices(module: nn.Module) -> bool:
    """Tell whether ZeRO-3 has the values of any of a module's parameters."""
    return is_loaded() and any(map(is_sliced, all_parameters(module)))


def whole_shape(tensor: Any) -> torch.Size:
    """Return a tensor's shape. That of a ZeRO-3 parameter changes whenever it is gathered."""
    shape: torch.Size = tensor.shape
    return torch.Size(tensor.ds_shape) if is_sliced(tensor) else shape


def flat_range(
    owner: torch.Tensor, offset: int, shape: Sequence[int], elements: range
) -> FlatRange:
    """Return where some elements of a row-major tensor lie in `owner`."""
    row_major = list(reversed(range(len(shape))))  # only the order of the strides counts
    return FlatRange(owner, offset, torch.Size(shape), row_major, elements.start, elements.stop)


def own_slice(parameter: Any) -> range:
    """Return which elements of a ZeRO-3 parameter this rank has."""
    width = parameter.partition_numel()
    start = dist.get_rank(parameter.ds_process_group) * width
    return range(parameter.ds_numel)[start : start + width]


def current_values(parameter: Any) -> torch.Tensor:
    """Return what this rank has of the values that a forward pass would use, without a copy."""
    if not is_sliced(parameter):
        whole: torch.Tensor = parameter.detach()
        return whole
    values = parameter.ds_tensor.detach()
    if values.numel() != parameter.partition_numel() or hasattr(
        parameter.ds_tensor, "ds_quant_scale"
    ):
        raise CheckpointError(
            "DeepSpeed has offloaded or quantized this rank's part of the parameters. NVMe offload "
            "and ZeRO++ are not supported. After offload_states(), call reload_states() first."
        )
    place = flat_range(parameter, 0, parameter.ds_shape, own_slice(parameter))
    span = dist.get_world_size(parameter.ds_process_group)
    shards = place.shards(values)
    stand_in = _Sliced.of(place.shape, values.dtype, shards, span=span, rule=Slices(span))
    stand_in.flat_range = place
    return stand_in


@contextmanager
def unsliced(module: nn.Module) -> Iterator[None]:
    """Put a sharded tensor in the place of each ZeRO-3 parameter, for a moment."""
    if not is_loaded():
        yield
        return
    places = []
    for part in all_modules(module):
        table = own_parameters(part)
        for name, parameter in table.items():
            if parameter is not None and is_sliced(parameter):
                places.append((table, name, parameter))
    stand_ins = {id(parameter): current_values(parameter) for _, _, parameter in places}
    try:
        for table, name, parameter in places:
            table[name] = stand_ins[id(parameter)]
        yield
    finally:
        for table, name, parameter in places:
            table[name] = parameter
