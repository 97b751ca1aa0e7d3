"""The `TensorIndex`: what a rank has of each tensor that is to be stored."""

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

import torch

from ckptmgr.index.holders import Holders, Part
from ckptmgr.index.paths import KeyPath
from ckptmgr.index.shards import part_of

SMALL_BYTES = 16 << 10
"""Below this size, a tensor is not worth sharing out among the ranks."""


class Role(IntEnum):
    """What a tensor is used for. One with several roles gets the highest."""

    OTHER = 0
    BUFFER = 1
    OPTIMIZER_STATE = 2
    FROZEN = 3
    PARAMETER = 4
    """It may change, though no registered optimizer trains it, as in a moving average."""
    TRAINED = 5


class TensorEntry(NamedTuple):
    """Values that are stored together, in row-major order. Equal entries on two ranks are replicas.

    That is one tensor, or else a flat run of memory, with a digest of the `views` that lie in it.
    """

    path: KeyPath
    dtype: torch.dtype
    shape: tuple[int, ...]
    nbytes: int
    role: Role = Role.OTHER
    in_shards: bool = False
    views: bytes = b""
    is_unresolved: bool = False
    """Whether it is a conjugate or negative view, so that its memory does not hold its values."""
    variant: int = 0
    """Tells apart the different values that the ranks have for one entry."""


TensorIndex = dict[TensorEntry, Part]
"""A rank's entries, each with the part that it holds. It has no live tensor."""
JobIndex = dict[TensorEntry, Holders]
"""The entries that a checkpoint stores, each with the ranks that can supply it."""
Tensors = dict[TensorEntry, torch.Tensor]
"""Each entry's live values."""


def index_of(tensors: Mapping[TensorEntry, torch.Tensor], rank: int) -> TensorIndex:
    """Return what a rank holds of its own tensors."""
    return {entry: part_of(tensor, rank) for entry, tensor in tensors.items()}
