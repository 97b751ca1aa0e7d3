"""Copies tensors' bytes into host buffers, as they will lie in a file."""

import torch

from ckptmgr import devices
from ckptmgr.archive.buffers import copy
from ckptmgr.index.boxes import Box
from ckptmgr.index.entries import TensorEntry
from ckptmgr.index.shards import Shard, ShardedTensor, overlaps, shards_of
from ckptmgr.index.tensors import flat_view, host_bytes
from ckptmgr.threads import Task


class Filling:
    """The copies into one buffer.

    Those from a device are queued at once, on the calling thread. Those from host memory are left
    for a worker thread, so that several can run at a time.
    """

    def __init__(self, copies: devices.Copies) -> None:
        self._copies = copies
        self._from_host: list[tuple[memoryview, torch.Tensor, int]] = []

    def add(
        self, target: memoryview, entry: TensorEntry, tensor: torch.Tensor, box: Box, at: int
    ) -> None:
        """Fill `target` with the bytes of a box of an entry, from byte `at` of that box on."""
        values = _row_major(entry, tensor, box)
        if values is not None and devices.is_host(values):
            self._from_host.append((target, values, at))
        elif values is not None and devices.has_bytes(values):
            data = flat_view(values, values.numel()).view(torch.uint8)
            self._copies.add(
                torch.frombuffer(target, dtype=torch.uint8), data[at : at + len(target)]
            )
        else:
            wanted = shards_over(target, box, at, entry.dtype)
            for pair in overlaps(wanted, shards_of(tensor)):
                self._copies.add(*pair)

    def completion(self) -> Task:
        """Return the function that finishes these copies. Any thread may run it."""
        wait = self._copies.mark()

        def complete() -> None:
            for target, values, at in self._from_host:
                copy(target, host_bytes(values, len(target), at))
            self._from_host.clear()
            wait()

        return complete


def shards_over(data: memoryview, box: Box, at: int, dtype: torch.dtype) -> list[Shard]:
    """Return the bytes of a box, from its byte `at` on, as shards of its tensor."""
    shards = []
    for run in box.runs(at // dtype.itemsize, (at + len(data)) // dtype.itemsize):
        shards.append(Shard(run, devices.tensor_over(data, run.sizes, dtype)))
        data = data[run.numel * dtype.itemsize :]
    return shards


def _row_major(entry: TensorEntry, tensor: torch.Tensor, box: Box) -> torch.Tensor | None:
    """Return a box's values, if they lie in memory as they will in the file."""
    if box.sizes == entry.shape and not isinstance(tensor, ShardedTensor):
        # The entry is asked, since asking the tensor would hand the GIL to a worker.
        return tensor if tensor.is_contiguous() and not entry.is_unresolved else None
    for shard in shards_of(tensor):
        if shard.box.overlap(box) == box:
            values = shard.cut(box)
            is_unresolved = values.is_conj() or values.is_neg()
            return values if values.is_contiguous() and not is_unresolved else None
    return None
