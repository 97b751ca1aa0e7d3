"""The live tensors and arrays that saved ones fit into, and which of them can be filled."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch

from ckptmgr.index.arrays import ArrayTensor, as_tensor
from ckptmgr.index.shards import is_plain_dense
from ckptmgr.index.spans import overlapping, reach
from ckptmgr.objects.claims import memory_of
from ckptmgr.objects.placement.pending import Pending


class Tie(IntEnum):
    """How firmly the script holds on to a live value. If several fit, the firmest one is kept."""

    REPOINTED = 0
    """The saved run had put another value in its place."""
    ITEM = 1
    FIXED = 2
    """It is a registered object itself, or a parameter."""


@dataclass(slots=True, eq=False)
class Offer:
    """A live value that a saved one fits into."""

    pending: Pending
    live: object
    target: torch.Tensor
    """A tensor over its memory."""
    tie: Tie
    is_sharing_recorded: bool
    start: int
    stop: int
    """With `start`, the addresses that it lies between."""

    @property
    def is_dense(self) -> bool:
        """Whether all the memory between its addresses is its own."""
        return self.stop - self.start == self.target.nbytes

    @property
    def has_saved_strides(self) -> bool:
        """Whether its elements lie in the same order, and as far apart, as the saved ones."""
        if isinstance(self.target, ArrayTensor):
            return False
        axes = zip(self.target.shape, self.target.stride(), self.pending.strides, strict=True)
        return all(size == 1 or live == saved for size, live, saved in axes)

    @property
    def can_take_run(self) -> bool:
        """Whether the saved value's whole run can be read into it as it lies."""
        return self.pending.is_whole_run and self.pending.can_be_view and self.has_saved_strides

    @property
    def is_view(self) -> bool:
        """Whether it lies in memory that the script may reach by another name."""
        if isinstance(self.live, np.ndarray):
            return self.live.base is not None
        return self.target.untyped_storage().nbytes() > self.target.nbytes

    @property
    def run_address(self) -> object:
        """Something equal for offers that are the same views of a run as their saved values."""
        if not self.has_saved_strides:
            return self
        return self.pending.run, self.start - self.pending.offset * self.target.itemsize


def offer_of(pending: Pending, live: object, tie: Tie, is_sharing_recorded: bool) -> Offer | None:
    """Return None unless a plain copy into `live` gives it the saved value."""
    memory = _tensor_memory(pending, live) or _array_memory(pending, live)
    if memory is None:
        return None
    target, address, itemsize, shape, strides = memory
    if any(size > 1 and not step for size, step in zip(shape, strides, strict=True)):
        return None  # it is expanded
    start = address + reach(shape, [min(step, 0) for step in strides])
    stop = address + reach(shape, [max(step, 0) for step in strides]) + itemsize
    return Offer(pending, live, target, tie, is_sharing_recorded, start, stop)


def in_the_way(offers: Iterable[Offer]) -> dict[Offer, Offer]:
    """Return each offer that cannot be taken, with the one that has its memory instead.

    Live views of one array can all be filled only if the saved ones were the same views.
    """
    by_memory: dict[object, list[Offer]] = defaultdict(list)
    for offer in offers:
        # On some accelerators an address means nothing outside its own storage.
        by_memory[None if offer.target.is_cpu else memory_of(offer.target)].append(offer)
    refused: dict[Offer, Offer] = {}
    for some in by_memory.values():
        for cluster in overlapping(some):
            if not _can_all_be_filled(cluster):
                largest = max(cluster, key=lambda offer: (offer.target.nbytes, offer.tie))
                refused |= {offer: largest for offer in cluster if offer is not largest}
    return refused


def _can_all_be_filled(cluster: list[Offer]) -> bool:
    if len({offer.run_address for offer in cluster}) == 1:
        return True
    # The columns of a table lie among each other, and have no element in common.
    are_apart = len({offer.start for offer in cluster}) == len(cluster)
    return are_apart and not any(offer.is_dense for offer in cluster)


class _LiveMemory(NamedTuple):
    target: torch.Tensor
    address: int
    itemsize: int
    shape: Sequence[int]
    strides: Sequence[int]
    """In bytes."""


def _tensor_memory(pending: Pending, live: object) -> _LiveMemory | None:
    if pending.form.kind != "tensor" or not is_plain_dense(live):
        return None
    if live.is_meta or live.is_quantized or live.is_nested or live.is_conj() or live.is_neg():
        return None
    if live.shape != pending.tensor.shape or live.dtype != pending.tensor.dtype:
        return None
    strides = [step * live.itemsize for step in live.stride()]
    return _LiveMemory(live, live.data_ptr(), live.itemsize, live.shape, strides)


def _array_memory(pending: Pending, live: object) -> _LiveMemory | None:
    if pending.form.kind == "bytearray" and isinstance(live, bytearray):
        array = np.frombuffer(live, np.uint8)
        fits = len(live) == pending.tensor.nbytes
    elif pending.form.kind == "array" and isinstance(live, np.ndarray):
        array = live
        fits = live.dtype == pending.form.dtype and live.shape == pending.array_shape
    else:
        return None
    if not (fits and array.flags.writeable):
        return None
    address, _ = array.__array_interface__["data"]
    return _LiveMemory(as_tensor(array), address, array.itemsize, array.shape, array.strides)
