"""Checks that the live frozen parameters are those that a checkpoint has left out."""

import copy
from collections.abc import Mapping
from typing import Any

from ckptmgr.errors import join_truncated
from ckptmgr.index.shards import is_sharded
from ckptmgr.objects.digests import ADDITIVE, Hashes, join, measure
from ckptmgr.objects.loads import Mismatch


def hash_shards(left_out: Mapping[str, str], live: Mapping[str, object]) -> dict[str, Hashes]:
    """Hash this rank's shards of what was left out, for the ranks to `join`."""
    keys = (key for key, value in left_out.items() if value.startswith(ADDITIVE))
    return measure({key: live[key] for key in keys if is_sharded(live.get(key))}, True)


def matching(
    left_out: Mapping[str, str], live: Mapping[str, object], sharded: Mapping[str, str]
) -> set[str]:
    """Return the keys whose live tensors have the saved digests. `sharded` are hashed already."""
    found = dict(sharded)
    for is_additive in (False, True):
        keys = (key for key, value in left_out.items() if value.startswith(ADDITIVE) == is_additive)
        whole = {key: live.get(key) for key in keys if not is_sharded(live.get(key))}
        found |= join({0: measure(whole, is_additive)})
    return {key for key, value in left_out.items() if key in live and found.get(key) == value}


def put_back(
    saved: Any, left_out: Mapping[str, str], live: Mapping[str, object], sharded: Mapping[str, str]
) -> object:
    """Return `saved` with the live tensors in place of those left out, if they are the same."""
    if not left_out:
        return saved
    plain = (key for key, value in left_out.items() if not value.startswith(ADDITIVE))
    if unchecked := [key for key in plain if is_sharded(live.get(key))]:
        raise Mismatch(
            f"skip_frozen=True left out {join_truncated(unchecked)}, which cannot be checked while "
            'sharded. Resume it once without sharding, and save it with skip_frozen="all"'
        )
    same = matching(left_out, live, sharded)
    if others := [key for key in left_out if key not in same]:
        raise Mismatch(
            "it was saved with skip_frozen on another base model, where "
            f"{join_truncated(others)} had other values. Load the same base weights before resume()"
        )
    whole = copy.copy(saved)
    whole.update({key: live[key] for key in left_out})
    return whole
