"""What a rank sends and receives in one step of an exchange, and how that is packed in buckets."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

import torch

from ckptmgr import devices
from ckptmgr.index.boxes import Box

STEP_BYTES = 32 << 20
"""About how much of a file one rank writes or reads in a step."""
BUCKET_BYTES = 2 << 20
"""Larger ones queue up on a slow link, and hold back the replies that go the other way."""

Key = tuple[int, int]
"""The numbers of a tensor and of a chunk."""


class Slot(NamedTuple):
    """A box of values that is to be copied."""

    key: Key
    box: Box
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        """The size of its values."""
        return self.box.numel * self.dtype.itemsize


class Step(NamedTuple):
    """One rank's part in a step. Two ranks list the same slots for each other, in any order."""

    sends: Mapping[int, Sequence[Slot]]
    """By rank. What it sends to itself is only copied."""
    receives: Mapping[int, Sequence[Slot]]
    """By each other rank."""
    broadcasts: Mapping[int, Sequence[Slot]]
    """By the rank that has them. These are the same on every rank."""


class Bucket(NamedTuple):
    """Slots that travel together to or from one rank, each with its offset."""

    peer: int
    slots: list[tuple[int, Slot]]
    nbytes: int


def buckets(peer: int, slots: Iterable[Slot], most_bytes: int) -> Iterator[Bucket]:
    """Pack slots, in the same way on both sides."""
    packed: list[tuple[int, Slot]] = []
    used = 0
    for key, whole, dtype in sorted(slots):
        for box in whole.slabs(dtype.itemsize, most_bytes):
            slot = Slot(key, box, dtype)
            if packed and used + slot.nbytes > most_bytes:
                yield Bucket(peer, packed, used)
                packed = []
                used = 0
            packed.append((used, slot))
            used += devices.aligned(slot.nbytes)
    if packed:
        yield Bucket(peer, packed, used)


def turns(step: Step, rank: int, size: int) -> Iterator[tuple[Bucket | None, Bucket | None]]:
    """Yield a bucket to send and one to receive, for each turn in which a rank has either.

    All links are busy at once, and no two ranks crowd one link. All ranks go by one order, which
    also means that they cannot wait for each other in a circle.
    """
    for target, source in _peers_in_order(step, rank, size):
        sent = buckets(target, step.sends.get(target, ()), BUCKET_BYTES)
        received = buckets(source, step.receives.get(source, ()), BUCKET_BYTES)
        yield from zip_longest(sent, received)


def _peers_in_order(step: Step, rank: int, size: int) -> list[tuple[int, int]]:
    """Return pairs of a rank to send to and one to receive from meanwhile.

    Two ranks that swap with each other use their links in both directions, even if they have
    nothing for the others. XOR pairs all the ranks off in that way, if they are a power of two.
    Otherwise rank r sends to r + 1 and receives from r - 1, then the same with r + 2, and so on.
    """
    if size.bit_count() == 1:
        peers = {*step.sends, *step.receives} - {rank}
        return [(peer, peer) for peer in sorted(peers, key=lambda peer: peer ^ rank)]
    distances = {(peer - rank) % size for peer in step.sends}
    distances |= {(rank - peer) % size for peer in step.receives}
    return [((rank + each) % size, (rank - each) % size) for each in sorted(distances - {0})]
