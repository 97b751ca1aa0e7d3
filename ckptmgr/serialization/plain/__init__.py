"""Turns state into the types that `torch.load` accepts by default, and back.

Each conversion leaves a note, `(key path, kind, detail)`, from which `revive` undoes it.
"""

from ckptmgr.serialization.plain.converting import MAX_DEPTH, describe_subclass, to_plain
from ckptmgr.serialization.plain.kinds import Note, is_record, is_wrapper_subclass, settings_of
from ckptmgr.serialization.plain.reviving import (
    child_of,
    map_tensors,
    rebuild_subclass,
    revive,
    revive_with,
    tensors_in,
)

__all__ = [
    "MAX_DEPTH",
    "Note",
    "child_of",
    "describe_subclass",
    "is_record",
    "is_wrapper_subclass",
    "map_tensors",
    "rebuild_subclass",
    "revive",
    "revive_with",
    "settings_of",
    "tensors_in",
    "to_plain",
]
