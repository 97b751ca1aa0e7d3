"""The hashes that a file stores in place of frozen parameters, and how the ranks add them up."""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
import xxhash

from ckptmgr import devices
from ckptmgr.frozen.sums import MODULUS, weighted_sums
from ckptmgr.index.boxes import Box
from ckptmgr.index.digests import digests
from ckptmgr.index.shards import Shard, is_sharded, shards_of
from ckptmgr.index.tensors import tie_of
from ckptmgr.objects.digests import is_dense

K = TypeVar("K", bound=Hashable)

PREFIX = "sum:"
"""How a hash begins. Files of formats 1 and 2 may have a plain `digest` instead."""


class Sums(NamedTuple):
    """The sum of each box that one rank has read of a tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    boxes: dict[Box, int]


class _Content(NamedTuple):
    """Equal for two shards that have the same sum."""

    box: Box
    dtype: torch.dtype
    digest: bytes


class Hasher:
    """Finds the sums of tensors where they are, and remembers each under the tensor's digest.

    A digest is several times quicker, so a tensor that has not changed costs only that.
    """

    def __init__(self) -> None:
        self._recent: dict[_Content, int] = {}
        self._older: dict[_Content, int] = {}

    def measure(
        self, tensors: Mapping[K, object], excused: Collection[tuple[K, Box]] = ()
    ) -> dict[K, Sums]:
        """Sum what this rank holds of each dense tensor, except the boxes in `excused`."""
        measured: dict[K, Sums] = {}
        distinct: dict[object, Shard] = {}
        wanted: list[tuple[K, Box, object]] = []
        for key, tensor in tensors.items():
            if not (isinstance(tensor, torch.Tensor) and (is_sharded(tensor) or is_dense(tensor))):
                continue
            measured[key] = Sums(tensor.dtype, tuple(tensor.shape), {})
            for box, values in shards_of(tensor):
                if (key, box) not in excused and is_dense(values):
                    tie = box, tie_of(values), values.is_conj(), values.is_neg()
                    wanted.append((key, box, tie))
                    distinct[tie] = Shard(box, values)
        sums = dict(zip(distinct, self._sums(list(distinct.values())), strict=True))
        for key, box, each in wanted:
            measured[key].boxes[box] = sums[each]
        return measured

    def forget_unused(self) -> None:
        """Drop the sums that have not been needed since the last call of this method."""
        self._older = self._recent
        self._recent = {}

    def _sums(self, shards: Sequence[Shard]) -> list[int]:
        tensors = [shard.values for shard in shards]
        devices.synchronize(tensors)
        contents = [
            _Content(box, values.dtype, digest)
            for (box, values), digest in zip(shards, digests(tensors), strict=True)
        ]
        unknown: dict[_Content, Shard] = {}
        for content, shard in zip(contents, shards, strict=True):
            if content in self._older:
                self._recent[content] = self._older[content]
            elif content not in self._recent:
                unknown[content] = shard
        self._recent.update(zip(unknown, weighted_sums(list(unknown.values())), strict=True))
        return [self._recent[content] for content in contents]


def join(ranks: Mapping[int, Mapping[K, Sums]]) -> dict[K, str]:
    """Return the hash of each tensor that the ranks have all of, and do not disagree on."""
    joined: dict[K, Sums] = {}
    disputed: set[K] = set()
    for measured in ranks.values():
        for key, sums in measured.items():
            together = joined.setdefault(key, Sums(sums.dtype, sums.shape, {}))
            if together.dtype != sums.dtype or together.shape != sums.shape:
                disputed.add(key)
            for box, box_sum in sums.boxes.items():
                if together.boxes.setdefault(box, box_sum) != box_sum:
                    disputed.add(key)
    agreed = {key: sums for key, sums in joined.items() if key not in disputed}
    return {key: _spelled(sums) for key, sums in agreed.items() if _is_whole(sums)}


def _is_whole(sums: Sums) -> bool:
    count = sum(box.numel for box in sums.boxes)
    return bool(sums.boxes) and count == math.prod(sums.shape)


def _spelled(sums: Sums) -> str:
    total = sum(sums.boxes.values()) % MODULUS
    return PREFIX + xxhash.xxh3_128_hexdigest(f"{sums.dtype}{sums.shape}{total}".encode())
