"""Says where the tensors of a checkpoint are to go, before any of them has been read."""

from collections.abc import Callable, Collection
from typing import Any

import torch

from ckptmgr.index.shards import Shard, ShardedTensor, as_sharded, is_plain_dense, is_sharded
from ckptmgr.objects.claims import Placed
from ckptmgr.objects.containers import Sharing
from ckptmgr.objects.homes import HomeOf, homes_of
from ckptmgr.objects.metadata import Saved
from ckptmgr.objects.placement.allocating import Placement
from ckptmgr.objects.placement.pending import Pending
from ckptmgr.serialization.lazy import LazyTensor
from ckptmgr.serialization.plain import map_tensors
from ckptmgr.serialization.walk import walk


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
        self.placed = Placed()
        """What `allocate` has decided."""
        self._bound: dict[int, LazyTensor] = {}
        self._placement = Placement()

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

    def stream_part(
        self, saved: LazyTensor, live: torch.Tensor, part: torch.Tensor
    ) -> torch.Tensor:
        """Have only a view of `live` filled before the load."""
        self._bound[id(live)] = saved
        self.late.setdefault(saved, []).append(part)
        return live

    def read_into(self, saved: LazyTensor, separate: torch.Tensor) -> None:
        """Have a tensor that no object holds filled before the checks."""
        self.early.setdefault(saved, []).append(separate)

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
        target = ShardedTensor.of(saved.shape, saved.dtype, shards, rule=as_sharded(live).rule)
        self.read_into(saved, target)
        return target

    def new_memory(self, saved: Saved, live: object, home_of: HomeOf) -> object:
        """Have each tensor, array and `bytes` read into memory that an object may keep."""
        return self._with_pending(saved, live, home_of, may_wait=False)

    def in_place(
        self, saved: Saved, live: object, sharing: Sharing, is_spared: Callable[[object], bool]
    ) -> object:
        """Like `new_memory`, but fill what fits in a live container, unless it `is_spared`."""

        def is_free(each: object) -> bool:
            return id(each) not in self._bound and not is_spared(each)

        value = self._with_pending(saved, live, homes_of(saved), may_wait=True)
        self._placement.offer(value, live, sharing, is_free)
        return value

    def allocate(self, values: dict[str, Saved]) -> dict[str, Saved]:
        """Once all objects are bound, finish the values that `new_memory` and `in_place` gave."""
        if not self._placement:
            return values
        allocation = self._placement.allocate()
        self._placement = Placement()
        for saved, tensor in allocation.early:
            self.early.setdefault(saved, []).append(tensor)
        for saved, tensor in allocation.late:
            self.late.setdefault(saved, []).append(tensor)
        owned = {id(value): value for value in allocation.values.values()}
        self.placed = Placed(owned, allocation.final, allocation.taken)
        trees = {name: saved.value for name, saved in values.items()}
        placed: Any = walk(trees, Pending, lambda _, pending: allocation.values[pending])
        return {name: Saved(placed[name], saved.metadata) for name, saved in values.items()}

    def _with_pending(self, saved: Saved, live: object, home_of: HomeOf, may_wait: bool) -> object:
        def target(tensor: LazyTensor, like: object) -> object:
            if is_sharded(like):
                return self.shards_like(tensor, like)
            return self._placement.pending_tensor(tensor, home_of(tensor, like), may_wait)

        notes = saved.metadata.get("types", [])
        value = self._placement.with_pending_buffers(saved.value, notes, may_wait)
        return map_tensors(value, live, target, LazyTensor)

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
