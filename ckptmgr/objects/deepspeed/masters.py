"""Keeps master weights in step with the parameters that the model computes with.

After each step, a parameter is its master weights rounded. So a checkpoint needs only those, unless
something else has since written into the parameter, as a clamp or a swap with an average does.
"""

import torch

from ckptmgr.index.shards import Shard, ShardedTensor, overlaps, shards_of
from ckptmgr.objects.deepspeed.parameters import current_values
from ckptmgr.objects.deepspeed.partitions import Piece


def is_edited(piece: Piece) -> bool:
    """Tell whether a parameter differs from its rounded master weights, on this rank."""
    for master, current in _pairs(piece.master(), piece):
        is_same_memory = master.device == current.device and master.is_set_to(current)
        if not (is_same_memory or torch.equal(master.to(current), current)):
            return True
    return False


def take_edits(weights: torch.Tensor, piece: Piece) -> None:
    """Change master weights, or a copy of them, wherever they do not round to the parameter."""
    for master, current in _pairs(weights, piece):
        local = current.to(master.device)
        master.copy_(torch.where(master.to(local) == local, master, local))


def edited_copy(piece: Piece) -> torch.Tensor:
    """Return a copy of the master weights that rounds to the parameter, unless they diverged."""
    master = piece.master()
    copies = [Shard(box, values.to("cpu", copy=True)) for box, values in shards_of(master)]
    if isinstance(master, ShardedTensor):
        weights: torch.Tensor = piece.sharded(copies, master.dtype)
    else:
        weights = copies[0].values
    if all(values.isfinite().all() for _, values in copies):  # or the save must see that
        take_edits(weights, piece)
    return weights


def _pairs(weights: torch.Tensor, piece: Piece) -> list[tuple[torch.Tensor, torch.Tensor]]:
    return list(overlaps(shards_of(weights), shards_of(current_values(piece.parameter))))
