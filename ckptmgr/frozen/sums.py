"""The weighted sum of a tensor's bits, from which a file's hash of a frozen parameter is made.

It adds up the 16-bit words, modulo 2**64, each times one weight for each of its indices. So the
sums of any shards add up to that of the whole, and any device gets the same number. The weights are
odd, so a change to one word always shows. Wider words would be quicker, but a change to their top
bits would reach fewer bits of the sum. Files depend on all of this.
"""

import os
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from ckptmgr import devices
from ckptmgr.index.boxes import Box
from ckptmgr.index.shards import Shard
from ckptmgr.index.tensors import compact_on_host, flat_bytes, host_bytes
from ckptmgr.threads import Task, run_parallel

MODULUS = 2**64

_HOST_PIECE_BYTES = 8 << 20
_MOST_THREADS = 8
_LOW_16_BITS = torch.tensor(0xFFFF, device="cpu")
_SPLITMIX_ROUNDS = ((0x9E3779B97F4A7C15, 30), (0xBF58476D1CE4E5B9, 27), (0x94D049BB133111EB, 31))


def weighted_sums(shards: Sequence[Shard]) -> list[int]:
    """Return each shard's sum, computed where the shard is."""
    on_host, by_device = devices.by_place([shard.values for shard in shards])
    sums = dict(zip(on_host, _sums_on_host([shards[at] for at in on_host]), strict=True))
    for positions in by_device.values():
        found = _sums_on_device([shards[at] for at in positions])
        sums.update(zip(positions, found, strict=True))
    return [sums[at] % MODULUS for at in range(len(shards))]


def _sums_on_host(shards: list[Shard]) -> list[int]:
    parts: list[list[int]] = [[] for _ in shards]

    def add(piece: Shard, own_parts: list[int]) -> None:
        values = compact_on_host(piece.values)
        word_bytes = _word_bytes(values)
        words = np.frombuffer(host_bytes(values, values.nbytes), f"<u{word_bytes}")
        box = _box_of_words(piece)
        sums = words.reshape(box.sizes)
        for axis in reversed(range(len(box.sizes))):
            sums = np.einsum("...i,i->...", sums, _weights(box, axis))
        own_parts.append(int(sums))

    def tasks() -> Iterator[Task]:
        for shard, own_parts in zip(shards, parts, strict=True):
            for piece in _pieces(shard, _HOST_PIECE_BYTES):
                yield partial(add, piece, own_parts)

    run_parallel(tasks(), min(_MOST_THREADS, os.cpu_count() or 1))
    return [sum(own_parts) for own_parts in parts]


def _sums_on_device(shards: list[Shard]) -> list[int]:
    """Only the sums come to the host. torch's signed integers wrap around as unsigned ones do."""
    widened_bytes = 2 * devices.piece_bytes(shard.values for shard in shards)
    totals = torch.zeros(len(shards), dtype=torch.int64, device=shards[0].values.device)
    for at, shard in enumerate(shards):
        most_bytes = widened_bytes * _word_bytes(shard.values) // 8
        for piece in _pieces(shard, most_bytes):
            totals[at].add_(_sum_on_device(piece))
    return totals.tolist()


def _sum_on_device(piece: Shard) -> torch.Tensor:
    data = flat_bytes(piece.values)
    if _word_bytes(piece.values) == 1:
        words = data.to(torch.int64)
    else:
        words = data.view(torch.int16).to(torch.int64).bitwise_and_(_LOW_16_BITS)
    box = _box_of_words(piece)
    sums = words.view(box.sizes)
    for axis in reversed(range(len(box.sizes))):
        weights = torch.from_numpy(_weights(box, axis).view(np.int64))
        sums = sums.mul_(weights.to(sums.device)).sum(-1)
    return sums


def _pieces(shard: Shard, most_bytes: int) -> Iterator[Shard]:
    if shard.box.numel:
        for slab in shard.box.slabs(shard.values.itemsize, most_bytes):
            yield Shard(slab, shard.cut(slab))


def _word_bytes(values: torch.Tensor) -> int:
    return min(values.itemsize, 2)


def _box_of_words(piece: Shard) -> Box:
    """Return a piece's box with its last axis counted in words."""
    *offsets, last_offset = piece.box.offsets or (0,)
    *sizes, last_size = piece.box.sizes or (1,)
    per_item = piece.values.itemsize // _word_bytes(piece.values)
    return Box((*offsets, last_offset * per_item), (*sizes, last_size * per_item))


def _weights(box: Box, axis: int) -> NDArray[np.uint64]:
    """Return SplitMix64's outputs for a box's indices along an axis, made odd."""
    first = (axis << 48) + box.offsets[axis] + 1
    mixed = np.arange(first, first + box.sizes[axis], dtype=np.uint64)
    for factor, shift in _SPLITMIX_ROUNDS:
        mixed *= np.uint64(factor)
        mixed ^= mixed >> np.uint64(shift)
    return mixed | np.uint64(1)
