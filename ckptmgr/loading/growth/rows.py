"""Has a saved tensor read into the first rows of a longer one, which may be sharded."""

from collections.abc import Callable
from typing import TypeGuard

import torch
from torch.nn.parameter import is_lazy

from ckptmgr.index.boxes import Box
from ckptmgr.index.shards import Shard, ShardedTensor, is_plain_dense, is_sharded, shards_of
from ckptmgr.serialization.lazy import LazyTensor


def has_more_rows(live: object, saved: object) -> TypeGuard[torch.Tensor]:
    """Tell whether a live tensor differs from a saved one in that alone."""
    if not (isinstance(saved, LazyTensor) and saved.is_dense and isinstance(live, torch.Tensor)):
        return False
    if not is_sharded(live) and (is_lazy(live) or not is_plain_dense(live) or live.is_meta):
        return False
    if not saved.shape or len(saved.shape) != live.ndim:
        return False
    return saved.shape[0] < live.shape[0] and saved.shape[1:] == live.shape[1:]


def first_rows(tensor: torch.Tensor, saved: LazyTensor) -> torch.Tensor:
    """Return a view of this rank's part of the rows that `saved` has."""
    if not is_sharded(tensor):
        return tensor.detach()[: saved.shape[0]]
    old = Box.whole(saved.shape)
    boxes = [(shard, shard.box.overlap(old)) for shard in shards_of(tensor)]
    shards = [Shard(box, shard.cut(box)) for shard, box in boxes if box.numel]
    return ShardedTensor.of(saved.shape, tensor.dtype, shards)


def laid_out_like(
    live: torch.Tensor, dtype: torch.dtype, make: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """Return a separate tensor that has `make(values)` for each part that this rank holds."""
    if not is_sharded(live):
        return make(live.detach())
    shards = [Shard(box, make(values)) for box, values in shards_of(live)]
    return ShardedTensor.of(live.shape, dtype, shards)
