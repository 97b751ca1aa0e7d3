"""Digests that tell whether two tensors have the same bits, computed where the tensors are.

They decide what is stored, so no simple change may go unnoticed: a sum of words, for one, misses a
pair of flipped signs. A digest depends on the kind of device, so none is ever written to a file.
"""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import torch
import xxhash

from ckptmgr import devices
from ckptmgr.index.boxes import Box
from ckptmgr.index.shards import Shard
from ckptmgr.index.tensors import compact_on_host, flat_view, host_bytes
from ckptmgr.threads import Task, run_parallel

DIGEST_BYTES = 16
_PIECE_BYTES = 16 << 20  # bounds the temporaries, and lets threads share one large tensor
_MOST_THREADS = 8

# SplitMix64's constants, as the signed numbers that torch takes.
_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64
_MIXING_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))


def digests(tensors: Sequence[torch.Tensor], threads: int = _MOST_THREADS) -> list[bytes]:
    """Return a digest of each dense tensor's values in row-major order. Shapes do not count."""
    pieces: list[torch.Tensor] = []
    ends = []
    for tensor in tensors:
        pieces += _pieces(tensor)
        ends.append(len(pieces))
    on_host = {at: piece for at, piece in enumerate(pieces) if devices.is_host(piece)}
    on_devices = {at: piece for at, piece in enumerate(pieces) if at not in on_host}
    found = _hash_on_devices(on_devices) | _hash_on_host(on_host, threads)
    return [
        xxhash.xxh3_128_digest(b"".join(found[at] for at in range(start, end)))
        for start, end in zip([0, *ends], ends, strict=False)
    ]


def _pieces(tensor: torch.Tensor) -> list[torch.Tensor]:
    if tensor.nbytes <= _PIECE_BYTES:
        return [tensor] if tensor.nbytes else []
    whole = Shard.whole(tensor.detach())
    slabs = Box.whole(tensor.shape).slabs(tensor.itemsize, _PIECE_BYTES)
    return [whole.cut(slab) for slab in slabs]


def _hash_on_host(pieces: dict[int, torch.Tensor], threads: int) -> dict[int, bytes]:
    found: dict[int, bytes] = {}

    def hash_some(positions: list[int]) -> None:
        for at in positions:
            values = pieces[at]
            if values.is_conj() or values.is_neg() or not values.is_contiguous():
                values = compact_on_host(values)
            found[at] = xxhash.xxh3_128_digest(host_bytes(values, values.nbytes))

    def tasks() -> Iterator[Task]:
        batch: list[int] = []
        size = 0
        for at, piece in pieces.items():
            batch.append(at)
            size += piece.nbytes
            if size >= _PIECE_BYTES:
                yield partial(hash_some, batch)
                batch = []
                size = 0
        yield partial(hash_some, batch)

    is_large = sum(piece.nbytes for piece in pieces.values()) > _PIECE_BYTES
    run_parallel(tasks(), min(threads, os.cpu_count() or 1) if is_large else 1)
    return found


def _hash_on_devices(pieces: dict[int, torch.Tensor]) -> dict[int, bytes]:
    """Hash on each device, and bring all its results to the host in one copy."""
    sums: dict[torch.device, dict[int, torch.Tensor]] = defaultdict(dict)
    keys: dict[torch.device, torch.Tensor] = {}
    for at, piece in pieces.items():
        words = _words(piece)
        device = piece.device
        if device not in keys or len(keys[device]) < len(words):
            keys[device] = torch.arange(1, len(words) + 1, device=device).mul_(_GOLDEN_RATIO)
        sums[device][at] = _mixed(words + keys[device][: len(words)]).sum()
    found: dict[int, bytes] = {}
    for some in sums.values():
        numbers = torch.stack(list(some.values())).tolist()
        for at, number in zip(some, numbers, strict=True):
            found[at] = number.to_bytes(8, signed=True)
    return found


def _words(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's bits as 64-bit integers, with zeros to fill the last one."""
    values = tensor.detach().resolve_conj().resolve_neg().contiguous()
    data = flat_view(values, values.numel()).view(torch.uint8)
    if len(data) % 8 or data.storage_offset() % 8:
        data = torch.cat([data, data.new_zeros(-len(data) % 8)])
    return data.view(torch.int64)


def _mixed(words: torch.Tensor) -> torch.Tensor:
    """Scramble each word in place, so that any change to it flips about half of its bits."""
    for shift, factor in _MIXING_ROUNDS:
        high_bits = words >> shift
        high_bits &= (1 << 64 - shift) - 1  # torch shifts the sign in
        words ^= high_bits
        if factor != 1:
            words *= factor
    return words
