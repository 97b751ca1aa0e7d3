"""What a checkpoint records of each object, beside its value. The keys are part of the format."""

from collections.abc import Mapping
from typing import Any, Final, NamedTuple, NotRequired, TypedDict

import torch

from ckptmgr.index.paths import KeyPath
from ckptmgr.objects.huggingface.records import Description
from ckptmgr.serialization.plain import Note

LOCAL: Final = "local"
"""In an object's metadata, the key of the values for which rank 0's cannot stand in."""

Modes = Mapping[str, bool]
"""By prefix, `training` for the root and for each module that differs from its parent."""

Sample = tuple[torch.Size, list[float]]
"""A tensor's shape, and a few of its values."""


class Masters(TypedDict):
    """A rank's shards of DeepSpeed's master weights, where they do not round to the parameter."""

    layout: tuple[int, bool]
    offsets: list[tuple[int, ...]]
    values: list[torch.Tensor]


class Extra(TypedDict, total=False):
    """One change that training has made outside a state dict."""

    kind: str
    value: Any
    types: list[Note]
    built: Any
    overruled: Any
    shape: tuple[int, ...]
    is_buffer: bool
    added: list[str]
    about: "ObjectMetadata"


ObjectMetadata = TypedDict(
    "ObjectMetadata",
    {
        # Any object
        "types": list[Note],
        "settings": Mapping[str, object] | None,
        "overruled": Mapping[str, object],
        "epoch_length": int,
        "sharded": bool,
        "differs": list[KeyPath],
        "local": list[str],
        "device": str,
        "on_host": list[KeyPath],
        "extras": dict[KeyPath, Extra],
        "inner": dict[KeyPath, tuple[object, "ObjectMetadata"]],
        "constants": Mapping[str, Sample],
        # A module
        "modes": Modes | None,
        "buckets": list[list[int]],
        "frozen": Mapping[str, str],
        "huggingface": Mapping[str, Description],
        "masters": dict[str, Masters],
        # A moving average
        "counters": Mapping[str, object],
        "counters_on_host": list[KeyPath],
        "shadows": list[list[str]] | None,
        # An optimizer, by group and parameter. A scheduler has only the class.
        "class": str,
        "names": list[list[str | None]],
        "dtypes": list[list[torch.dtype]],
        "state_on_host": list[str],
        # A container that is restored in place
        "removed": list[str],
        "repointed": list[str],
        # A `StatefulDataLoader`, in formats 1 and 2
        "workers": int,
        "batches": int | None,
        "ended": bool,
        "epoch": int,
        "drawn_from": torch.Tensor | None,
        "generators": list[torch.Tensor],
        # A save or a load adds these, and no file has them.
        "by_name": bool,
        "home": torch.device | None,
        "branch": tuple[int, object],
    },
    total=False,
)
"""It is empty in a file from another writer. docs/format.md says what the stored keys mean."""


class Saved(NamedTuple):
    """An object's value in a checkpoint, and what is recorded beside it."""

    value: Any
    metadata: ObjectMetadata


class Changes(TypedDict):
    """What turns an object's entry into one rank's own state. docs/format.md has the paths."""

    values: list[tuple[KeyPath, object]]
    keys: list[tuple[KeyPath, list[object]]]
    types: NotRequired[list[Note]]


class RankState(TypedDict, total=False):
    """What a checkpoint has for one rank: its own objects, and its changes to the others."""

    state: dict[str, object]
    about: dict[str, ObjectMetadata]
    changes: dict[str, Changes]
    local: dict[str, dict[str, object]]
    """What format 2 has in place of `changes`."""
