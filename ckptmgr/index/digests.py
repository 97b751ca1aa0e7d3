"""Digests that tell whether two tensors have the same bits, computed where the tensors are.

They decide what is stored, so no simple change may go unnoticed: a sum of words, for one, misses a
pair of flipped signs. A digest depends on the kind of device, so none is ever written to a file.
"""

import os
from collections.abc import Iterator, Sequence
from functools import partial

import torch
import xxhash

from ckptmgr import devices
from ckptmgr.index.shards import Shard
from ckptmgr.index.tensors import compact_on_host, flat_bytes, flat_view, host_bytes
from ckptmgr.threads import Task, run_parallel

DIGEST_BYTES = 16
_PIECE_BYTES = 16 << 20  # lets threads share one large tensor
_THREADED_BYTES = 256 << 10  # for less, threads would mostly hand each other the GIL
_MOST_THREADS = 8

# SplitMix64's constants, as the signed numbers that torch takes.
_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64
_MIXING_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))
_LOW_BITS = {
    shift: torch.tensor(2 ** (64 - shift) - 1, device="cpu") for shift, _ in _MIXING_ROUNDS
}


def digests(tensors: Sequence[torch.Tensor], threads: int = _MOST_THREADS) -> list[bytes]:
    """Return a digest of each dense tensor's values in row-major order."""
    on_host, by_device = devices.by_place(tensors)
    in_order = _digests_on_host([tensors[at] for at in on_host], threads)
    found = dict(zip(on_host, in_order, strict=True))
    for positions in by_device.values():
        in_order = _digests_on_device([tensors[at] for at in positions])
        found.update(zip(positions, in_order, strict=True))
    return [found[at] for at in range(len(tensors))]


def _digests_on_host(tensors: list[torch.Tensor], threads: int) -> list[bytes]:
    digests = []
    pieces: list[torch.Tensor] = []
    spans = {}
    for at, tensor in enumerate(tensors):
        if tensor.nbytes < _THREADED_BYTES:
            digests.append(_hash(tensor))
            continue
        digests.append(b"")
        whole = Shard.whole(tensor.detach())
        start = len(pieces)
        pieces += map(whole.cut, whole.box.slabs(tensor.itemsize, _PIECE_BYTES))
        spans[at] = range(start, len(pieces))
    found = _hash_on_host(pieces, threads)
    for at, span in spans.items():
        digests[at] = xxhash.xxh3_128_digest(b"".join(found[piece] for piece in span))
    return digests


def _hash(values: torch.Tensor) -> bytes:
    if values.is_conj() or values.is_neg() or not values.is_contiguous():
        values = compact_on_host(values)
    return xxhash.xxh3_128_digest(host_bytes(values, values.nbytes))


def _hash_on_host(pieces: list[torch.Tensor], threads: int) -> dict[int, bytes]:
    found: dict[int, bytes] = {}

    def hash_some(positions: list[int]) -> None:
        for at in positions:
            found[at] = _hash(pieces[at])

    def tasks() -> Iterator[Task]:
        batch: list[int] = []
        size = 0
        for at, piece in enumerate(pieces):
            batch.append(at)
            size += piece.nbytes
            if size >= _PIECE_BYTES:
                yield partial(hash_some, batch)
                batch = []
                size = 0
        yield partial(hash_some, batch)

    is_large = sum(piece.nbytes for piece in pieces) > _PIECE_BYTES
    run_parallel(tasks(), min(threads, os.cpu_count() or 1) if is_large else 1)
    return found


def _digests_on_device(tensors: list[torch.Tensor]) -> list[bytes]:
    """Add up each tensor's scrambled words. Only the sums come to the host, in one copy.

    A word is offset by its position first, so the size of the pieces does not change the sum.
    """
    device = tensors[0].device
    piece_bytes = devices.piece_bytes(tensors)
    longest = min(piece_bytes, max(tensor.nbytes for tensor in tensors))
    offsets = torch.arange(1, longest // 8 + 2, device=device).mul_(_GOLDEN_RATIO)
    totals = torch.zeros(len(tensors), dtype=torch.int64, device=device)
    for at, tensor in enumerate(tensors):
        for start in range(0, tensor.nbytes, piece_bytes):
            words = _words(tensor, start, min(start + piece_bytes, tensor.nbytes))
            words = words + offsets[: len(words)]
            if start:
                words += _as_signed(start // 8 * _GOLDEN_RATIO)
            totals[at].add_(_mixed(words).sum())
    return [xxhash.xxh3_128_digest(total.to_bytes(8, signed=True)) for total in totals.tolist()]


def _words(tensor: torch.Tensor, start: int, end: int) -> torch.Tensor:
    """Return a range of a tensor's bytes as 64-bit integers, with zeros to fill the last one."""
    first = start // tensor.itemsize
    last = end // tensor.itemsize
    if tensor.is_contiguous():
        parts = [flat_bytes(flat_view(tensor, tensor.numel())[first:last])]
    else:
        whole = Shard.whole(tensor.detach())
        parts = [flat_bytes(whole.cut(run)) for run in whole.box.runs(first, last)]
    data = parts[0]
    if len(parts) > 1 or len(data) % 8 or data.storage_offset() % 8:
        data = torch.cat([*parts, data.new_zeros((start - end) % 8)])
    return data.view(torch.int64)


def _as_signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def _mixed(words: torch.Tensor) -> torch.Tensor:
    """Scramble each word in place, so that any change to it flips about half of its bits."""
    for shift, factor in _MIXING_ROUNDS:
        high_bits = words >> shift
        high_bits &= _LOW_BITS[shift]  # torch shifts the sign in
        words ^= high_bits
        del high_bits  # before the next round's are made
        if factor != 1:
            words *= factor
    return words
