"""Checks that tensors which are assumed to be equal on several ranks really are."""

import math
from array import array
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch

from ckptmgr.errors import CheckpointError, join_truncated
from ckptmgr.index.boxes import Box
from ckptmgr.index.entries import SMALL_BYTES, Role, TensorEntry
from ckptmgr.index.paths import KeyPath, show_path
from ckptmgr.index.shards import ShardedTensor
from ckptmgr.index.tensors import checksums, to_host
from ckptmgr.objects.registry import EXTRAS

_SAMPLED = 16

Replica = tuple[TensorEntry, Box | None]
"""An entry, or one shard of it, that several ranks may hold."""


class Fingerprints(NamedTuple):
    """What one rank reports of its replicas."""

    checksums: dict[Replica, bytes]
    """Checksums of all their bits, for those that a rank other than the lowest might write."""
    samples: dict[Replica, bytes]
    """A few of their values as doubles, to tell rounding from a real difference."""
    lookalikes: list[KeyPath]
    """The plain tensors outside modules and optimizers that are shaped like one of its shards."""


def take_fingerprints(
    tensors: Mapping[TensorEntry, torch.Tensor], world_size: int, is_shared_out: bool
) -> Fingerprints:
    """Return what `compare` needs to know of this rank."""
    sharded = [
        t for e, t in tensors.items() if isinstance(t, ShardedTensor) and e.role >= Role.FROZEN
    ]
    shapes = {shape for tensor in sharded for shape in tensor.shard_shapes()}
    has_copies = any(0 < tensor.span < world_size for tensor in sharded)
    summed: dict[Replica, torch.Tensor] = {}
    sampled: dict[Replica, torch.Tensor] = {}
    lookalikes = []
    for entry, tensor in tensors.items():
        if entry.path[0] in (EXTRAS, "args") or not entry.nbytes:
            continue
        if isinstance(tensor, ShardedTensor):
            held = {(entry, box): values for box, values in tensor.shards if has_copies}
            is_sampled = entry.role >= Role.FROZEN and tensor.ndim > 1 and tensor.span < world_size
        else:
            held = {(entry, None): tensor}  # type: ignore[dict-item]
            is_other = entry.role == Role.OTHER and tensor.is_floating_point() and bool(shapes)
            is_sampled = entry.role == Role.TRAINED or is_other
            lookalikes += [entry.path] if is_other and tensor.shape in shapes else []
        summed |= held if is_shared_out and entry.nbytes >= SMALL_BYTES else {}  # type: ignore[arg-type]
        sampled |= held if is_sampled else {}  # type: ignore[arg-type]
    samples = (each.double().numpy().tobytes() for each in to_host([*map(_some, sampled.values())]))
    return Fingerprints(
        dict(zip(summed, checksums(summed.values()), strict=True)),
        dict(zip(sampled, samples, strict=True)),
        lookalikes,
    )


def compare(ranks: Mapping[int, Fingerprints]) -> tuple[set[Replica], str | None]:
    """Return the replicas that are known to agree, and a warning for trained ones that differ.

    Raises:
        CheckpointError: If a shard differs, so that one rank's copy cannot be used for all.
    """
    sums: dict[Replica, set[bytes]] = defaultdict(set)
    samples: dict[tuple[KeyPath, Box | None], dict[bytes, TensorEntry]] = defaultdict(dict)
    for each in ranks.values():
        for replica, checksum in each.checksums.items():
            sums[replica].add(checksum)
        for (entry, box), values in each.samples.items():
            samples[entry.path, box][values] = entry
    lookalikes = {path for each in ranks.values() for path in each.lookalikes}
    diverged = []
    for (path, box), found in samples.items():
        name, (first, *others) = show_path(path[0], path[1:]), (array("d", each) for each in found)
        if others and path in lookalikes:
            raise CheckpointError(
                f"Cannot save {name}: it differs by rank, and is shaped like one shard of a "
                f"parameter. Register {path[0]!r} in rank_state; or, to resume on other ranks, "
                "register a sharded module or optimizer itself."
            )
        if all(_is_close(first, other) for other in others):
            continue
        if box is not None:
            raise CheckpointError(
                f"Cannot save {name}: it has other values in another group of ranks. Give each "
                "pipeline stage's parameters keys of their own, or give each group a manager, a "
                "folder and a process_group of its own."
            )
        diverged += [name] if next(iter(found.values())).role == Role.TRAINED else []
    warning = (
        f"The ranks hold different values for {join_truncated(diverged)}, and the checkpoint has "
        "rank 0's. If they are replicas, check that their gradients are reduced. If each rank is "
        "to have its own, register their module and optimizer in rank_state."
    )
    return {key for key, found in sums.items() if len(found) == 1}, warning if diverged else None


def _is_close(first: "array[float]", second: "array[float]") -> bool:
    """Compare loosely, since true replicas may drift apart by rounding."""
    if len(first) != len(second):
        return False
    return not math.dist(first, second) > min(math.hypot(*first), math.hypot(*second)) / 2


def _some(tensor: torch.Tensor) -> torch.Tensor:
    """Return values from all over a tensor."""
    flat = tensor.detach().reshape(-1)
    flat = flat.real if flat.is_complex() else flat
    return flat[:: len(flat) // _SAMPLED | 1][: 2 * _SAMPLED]
