"""Hashes of tensors' contents, which tell whether a base model is still the same.

There are two kinds. A plain digest is XXH3 of a whole tensor. An additive one comes from a weighted
sum of its bits, so ranks can add up their shards, and it is the same under any layout.
"""

import math
import os
import threading
from collections.abc import Collection, Hashable, Iterator, Mapping
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from ckptmgr import devices
from ckptmgr.archive.buffers import BufferPool
from ckptmgr.index.boxes import Box
from ckptmgr.index.shards import Shard, is_sharded, shards_of
from ckptmgr.index.tensors import compact_on_host, host_bytes, tie_of, why_unsavable
from ckptmgr.threads import Task, run_parallel

K = TypeVar("K", bound=Hashable)

ADDITIVE = "sum:"
"""How an additive digest begins."""

_CHUNK_BYTES = 8 << 20
_THREADS = 8


class Hashes(NamedTuple):
    """The hashes of the boxes that one rank has read of a tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    is_additive: bool
    boxes: dict[Box, int]


def digest(tensor: object) -> str | None:
    """Return a 128-bit hash of a dense tensor's type, shape and values. None for anything else."""
    if not (isinstance(tensor, torch.Tensor) and _is_dense(tensor)):
        return None
    host = compact_on_host(tensor)
    hasher = _hasher(host)
    hasher.update(host_bytes(host, host.nbytes))
    return hasher.hexdigest()


def measure(
    tensors: Mapping[K, object], is_additive: bool, excused: Collection[tuple[K, Box]] = ()
) -> dict[K, Hashes]:
    """Hash what this rank holds of each dense tensor, except the boxes in `excused`."""
    jobs: dict[object, _Job] = {}
    found: dict[K, tuple[torch.Tensor, list[_Job]]] = {}
    for key, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor) or not _can_measure(tensor, is_additive):
            continue
        own_jobs = []
        for shard in shards_of(tensor):
            values = shard.values
            if (key, shard.box) not in excused and _is_dense(values):
                tie = shard.box, tie_of(values), values.is_conj(), values.is_neg()
                own_jobs.append(jobs.setdefault(tie, _Job(shard, is_additive)))
        found[key] = tensor, own_jobs
    run_parallel(_tasks(list(jobs.values())), min(_THREADS, 2 * (os.cpu_count() or 1)))
    measured = {}
    for key, (tensor, own_jobs) in found.items():
        boxes = {job.shard.box: job.result() for job in own_jobs}
        measured[key] = Hashes(tensor.dtype, tuple(tensor.shape), is_additive, boxes)
    return measured


def join(ranks: Mapping[int, Mapping[K, Hashes]]) -> dict[K, str]:
    """Return the digest of each tensor that the ranks have all of, and do not disagree on."""
    joined: dict[K, Hashes] = {}
    disputed: set[K] = set()
    for measured in ranks.values():
        for key, hashes in measured.items():
            together = joined.setdefault(key, hashes._replace(boxes={}))
            if together._replace(boxes={}) != hashes._replace(boxes={}):
                disputed.add(key)
            for box, box_hash in hashes.boxes.items():
                if together.boxes.setdefault(box, box_hash) != box_hash:
                    disputed.add(key)
    agreed = {key: hashes for key, hashes in joined.items() if key not in disputed}
    return {key: _spelled(hashes) for key, hashes in agreed.items() if _is_whole(hashes)}


def _can_measure(tensor: torch.Tensor, is_additive: bool) -> bool:
    return is_additive if is_sharded(tensor) else _is_dense(tensor)


def _is_whole(hashes: Hashes) -> bool:
    count = sum(box.numel for box in hashes.boxes)
    return bool(hashes.boxes) and count == math.prod(hashes.shape)


def _spelled(hashes: Hashes) -> str:
    total = sum(hashes.boxes.values())
    if not hashes.is_additive:
        return f"{total:032x}"
    described = f"{hashes.dtype}{hashes.shape}{total % 2**64}"
    return ADDITIVE + xxhash.xxh3_128_hexdigest(described.encode())


def _is_dense(tensor: torch.Tensor) -> bool:
    return not (why_unsavable(tensor) or tensor.layout is not torch.strided or tensor.is_quantized)


def _hasher(tensor: torch.Tensor) -> "xxhash.xxh3_128":
    return xxhash.xxh3_128(f"{tensor.dtype}{tuple(tensor.shape)}".encode())


class _Job:
    """The hash of one shard, fed in chunks. Unless it is additive, they must come in order."""

    def __init__(self, shard: Shard, is_additive: bool) -> None:
        self.shard = shard
        self.is_additive = is_additive
        self._hasher = _hasher(shard.values)
        self._sums: list[int] = []

    def pieces(self) -> Iterator[Shard]:
        box, values = self.shard
        step = _CHUNK_BYTES // values.itemsize
        if devices.is_host(values) and not self.is_additive:  # so that no thread waits for another
            step = max(box.numel, 1)
        for start in range(0, box.numel, step):
            for run in box.runs(start, min(start + step, box.numel)):
                yield Shard(run, self.shard.cut(run))

    def feed(self, piece: Shard) -> None:
        host = compact_on_host(piece.values)
        data = host_bytes(host, host.nbytes)
        if self.is_additive:
            self._sums.append(_weighted_sum(data, piece.box, host.itemsize))
        else:
            self._hasher.update(data)

    def result(self) -> int:
        return sum(self._sums) % 2**64 if self.is_additive else self._hasher.intdigest()


def _tasks(jobs: list[_Job]) -> Iterator[Task]:
    """Queue one chunk's copies from the device at a time, and yield the task that hashes it."""
    tensors = [job.shard.values for job in jobs]
    pool = BufferPool()
    copies = devices.Copies()
    devices.synchronize(tensors)
    pool.use(devices.allocator_for(tensors))
    pool.resize(_CHUNK_BYTES)

    def feed(
        batch: list[tuple[_Job, Shard]],
        buffer: memoryview | None,
        wait: devices.Wait,
        previous: threading.Event,
        done: threading.Event,
    ) -> None:
        try:
            wait()
            job, piece = batch[0]
            if not job.is_additive and any(piece.box.offsets):
                previous.wait()
            for job, piece in batch:
                job.feed(piece)
            if buffer:
                pool.give(buffer)
        finally:
            done.set()

    previous = threading.Event()
    for batch in _batches(jobs):
        buffer = None
        used = 0
        for at, (job, (box, values)) in enumerate(batch):
            if not devices.is_host(values):
                buffer = buffer or pool.take()
                on_host = devices.tensor_over(buffer[used:], box.sizes, values.dtype)
                copies.add(on_host, values)
                batch[at] = job, Shard(box, on_host)
                used += devices.aligned(on_host.nbytes)
        done = threading.Event()
        yield partial(feed, batch, buffer, copies.mark(), previous, done)
        previous = done


def _batches(jobs: list[_Job]) -> Iterator[list[tuple[_Job, Shard]]]:
    batch: list[tuple[_Job, Shard]] = []
    used = 0
    for job in jobs:
        for piece in job.pieces():
            if batch and used + piece.values.nbytes > _CHUNK_BYTES:
                yield batch
                batch = []
                used = 0
            batch.append((job, piece))
            used += devices.aligned(piece.values.nbytes)
    if batch:
        yield batch


def _weighted_sum(data: memoryview, box: Box, itemsize: int) -> int:
    """Add up a box's 16-bit words, modulo 2**64, each times one weight for each of its indices.

    The weights are odd, so a change to one word always shows. Wider words would be quicker, but
    a change to their top bits would reach fewer bits of the sum.
    """
    words = np.frombuffer(data, "<u2" if itemsize > 1 else "u1")
    per_item = itemsize // words.itemsize
    offsets = list(box.offsets) or [0]
    sizes = list(box.sizes) or [1]
    offsets[-1] *= per_item
    sizes[-1] *= per_item
    sums = words.reshape(sizes)
    for axis in reversed(range(len(sizes))):
        sums = np.einsum("...i,i->...", sums, _weights(axis, offsets[axis], sizes[axis]))
    return int(sums)


def _weights(axis: int, start: int, count: int) -> NDArray[np.uint64]:
    """Return SplitMix64's outputs for some indices of an axis, made odd. Files depend on them."""
    first = (axis << 48) + start + 1
    mixed = np.arange(first, first + count, dtype=np.uint64)
    for factor, shift in (
        (0x9E3779B97F4A7C15, 30),
        (0xBF58476D1CE4E5B9, 27),
        (0x94D049BB133111EB, 31),
    ):
        mixed *= np.uint64(factor)
        mixed ^= mixed >> np.uint64(shift)
    return mixed | np.uint64(1)
