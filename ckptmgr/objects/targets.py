"""Says where the tensors of a checkpoint are to go, before any of them has been read."""

from collections.abc import Collection
from typing import Any

import torch

from ckptmgr.index.shards import Shard, ShardedTensor, as_sharded, is_plain_dense, is_sharded
from ckptmgr.serialization.lazy import LazyTensor


class Targets:
    """The tensors on this rank that a load is to fill.

    A handler swaps lazy tensors for what these methods return. One that it leaves in place is read
    whole into host memory, before the checks.
    """

    def __init__(self) -> None:
        self.early: dict[LazyTensor, list[torch.Tensor]] = {}
        """Separate tensors, which have their values by the time of `Handler.prepare`."""
        self.late: dict[LazyTensor, list[torch.Tensor]] = {}
        """Live tensors, which are filled only once every rank has passed its checks."""
        self._bound: dict[int, LazyTensor] = {}

    @property
    def streamed(self) -> Collection[int]:
        """The ids of the tensors in `late`."""
        return self._bound.keys()

    def stream(self, saved: LazyTensor, live: torch.Tensor) -> torch.Tensor | LazyTensor:
        """Have `live` filled in place before the load, unless another saved tensor fills it."""
        if id(live) not in self._bound:
            self._bound[id(live)] = saved
            self.late.setdefault(saved, []).append(live)
        return live if self._bound[id(live)] is saved else saved

    def shards_like(self, saved: LazyTensor, live: Any) -> torch.Tensor | LazyTensor:
        """If `live` is sharded, have only this rank's shards read, into a separate tensor."""
        if not is_sharded(live):
            return saved
        if live.shape != saved.shape:  # `prepare` says so
            return self.leave(saved)
        shards = [
            Shard(box, torch.empty(box.sizes, dtype=saved.dtype, device="cpu"))
            for box, _ in as_sharded(live).shards
        ]
        target = ShardedTensor.of(saved.shape, saved.dtype, shards)
        target.rule = as_sharded(live).rule
        self.early.setdefault(saved, []).append(target)
        return target

    @staticmethod
    def leave(saved: LazyTensor) -> torch.Tensor:
        """Return an empty placeholder for a saved tensor that this rank does not need."""
        return ShardedTensor.of(saved.shape, saved.dtype)


def can_stream(saved: object, live: object) -> bool:
    """Tell whether copying a saved tensor into a plain live one is all that a load would do."""
    return (
        isinstance(saved, LazyTensor)
        and is_plain_dense(live)
        and not (live.is_meta or live.is_quantized or live.is_nested)
        and live.shape == saved.shape
        and 0 not in live.stride()
    )
