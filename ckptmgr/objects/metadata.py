"""What a checkpoint records of each object, beside its value. The keys are part of the format."""

from collections.abc import Mapping
from typing import Any, Final, NamedTuple, TypedDict

import torch

from ckptmgr.objects.internals import Versions
from ckptmgr.serialization.plain import Note

LOCAL: Final = "local"
"""The key of a rank's local values, and in an object's metadata, of their names."""

Modes = Mapping[str, bool]
"""By prefix, `training` for the root and for each module that differs from its parent."""

Sample = tuple[torch.Size, list[float]]
"""A tensor's shape, and a few of its values."""

ObjectMetadata = TypedDict(
    "ObjectMetadata",
    {
        # Any object
        "types": list[Note],
        "settings": Mapping[str, object] | None,
        "sharded": bool,
        "local": list[str],
        # A module
        "modes": Modes | None,
        "trainable": list[str],
        "constants": Mapping[str, Sample],
        "frozen": Mapping[str, str],
        # A moving average
        "counters": Mapping[str, object],
        "shadows": list[list[str]] | None,
        # An optimizer, by group and parameter. A scheduler has only the class.
        "class": str,
        "names": list[list[str | None]],
        "dtypes": list[list[torch.dtype]],
        # A container that is restored in place
        "removed": list[str],
        # A data loader
        "workers": int,
        "batches": int | None,
        "ended": bool,
        "epoch": int,
        "drawn_from": object,
        "generators": list[torch.Tensor],
        # A load adds these, and no file has them.
        "branch": tuple[int, object],
        "versions": Versions,
        "supplied": set[str],
    },
    total=False,
)
"""It is empty in a file from another writer. docs/format.md says what the stored keys mean."""


class Saved(NamedTuple):
    """An object's value in a checkpoint, and what is recorded beside it."""

    value: Any
    metadata: ObjectMetadata


class RankState(TypedDict, total=False):
    """What a checkpoint has for one rank: its own objects, and its values of the local keys."""

    state: dict[str, object]
    about: dict[str, ObjectMetadata]
    local: dict[str, dict[str, object]]
