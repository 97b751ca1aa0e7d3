"""Checks that the live frozen parameters are those that a checkpoint has left out."""

import copy
from collections.abc import Collection, Mapping

from torch import nn

from ckptmgr.distributed.phases import Phase, Result
from ckptmgr.errors import join_truncated
from ckptmgr.frozen.hashes import PREFIX, Hasher, Sums, join
from ckptmgr.index.shards import is_sharded
from ckptmgr.logs import Notice
from ckptmgr.objects.digests import digest
from ckptmgr.objects.loads import Mismatch
from ckptmgr.objects.metadata import ObjectMetadata, Saved
from ckptmgr.objects.module_state import live_state

Hashes = Mapping[str, str]
"""The hashes of some of a module's tensors, by key."""

ShardedHashes = Mapping[str, Hashes]
"""For each module by name, the live hashes of the sharded parameters that a file left out."""


def left_out(metadata: ObjectMetadata) -> Hashes:
    """Return the hashes that a checkpoint has in place of a module's frozen parameters."""
    return metadata.get("frozen", {})


def hash_shards(
    phase: Phase,
    modules: Mapping[str, nn.Module | None],
    about: Mapping[str, ObjectMetadata],
    hasher: Hasher,
) -> Result[ShardedHashes]:
    """Have the ranks add up the hashes that no rank can find alone."""
    tensors: dict[tuple[str, str], object] = {}
    for name, metadata in about.items():
        module = modules[name]
        if module is None or not left_out(metadata):
            continue
        live = live_state(module)
        for key, stored in left_out(metadata).items():
            if stored.startswith(PREFIX) and is_sharded(live.get(key)):
                tensors[name, key] = live[key]
    return phase.reduce(hasher.measure(tensors) or None, _join_by_module)


def put_back(saved: Saved, module: nn.Module, sharded: Hashes, hasher: Hasher) -> Saved:
    """Return `saved` with the live tensors in place of those left out, which must be the same."""
    expected = left_out(saved.metadata)
    if not expected or not isinstance(saved.value, dict):
        return saved
    live = live_state(module)
    plain = [key for key, stored in expected.items() if not stored.startswith(PREFIX)]
    unchecked = [key for key in plain if is_sharded(live.get(key))]
    if unchecked:
        raise Mismatch(
            f"an earlier release left out {join_truncated(unchecked)}, which cannot be checked "
            "while sharded. Resume it once without sharding, and save it again"
        )
    same = unchanged_keys(expected, live, sharded, hasher)
    others = [key for key in expected if key not in same]
    if others:
        raise Mismatch(
            "it was saved with skip_frozen on another base model, where "
            f"{join_truncated(others)} had other values. Load the same base weights before resume()"
        )
    whole = copy.copy(saved.value)
    whole.update({key: live[key] for key in expected})
    return Saved(whole, saved.metadata)


def unchanged_keys(
    expected: Hashes, live: Mapping[str, object], sharded: Hashes, hasher: Hasher
) -> set[str]:
    """Return the keys whose live tensors have the expected hashes. `sharded` are known already."""
    whole = {key: live[key] for key in expected if key in live and not is_sharded(live[key])}
    summed = {key: tensor for key, tensor in whole.items() if expected[key].startswith(PREFIX)}
    found: dict[str, str | None] = {**sharded, **join({0: hasher.measure(summed)})}
    for key in whole.keys() - summed.keys():
        found[key] = digest(whole[key])
    return {key for key, stored in expected.items() if key in live and found.get(key) == stored}


def advice_for_missing(
    expected: Hashes, missing: Collection[str], live: Mapping[str, object], sharded: Hashes
) -> list[str]:
    """Return the sentences that say what to do, if a warm start misses weights for this reason."""
    lacking = expected.keys() & missing
    if not lacking:
        return []
    advice = ["It was saved with skip_frozen=True, so load its base weights first."]
    if any(is_sharded(live[key]) and key not in sharded for key in lacking):
        advice.append("Only init_from can check a sharded base.")
    return advice


def incomplete_warnings(location: str, metadata: ObjectMetadata) -> list[Notice]:
    """Return a warning if weights that are used without a live model lack their frozen base."""
    count = len(left_out(metadata))
    if not count:
        return []
    text = f"{location} lacks the {count} tensors that skip_frozen left out."
    return [Notice("frozen-weights-missing", text)]


def _join_by_module(ranks: Mapping[int, Mapping[tuple[str, str], Sums]]) -> ShardedHashes:
    by_module: dict[str, dict[str, str]] = {}
    for (name, key), found in join(ranks).items():
        by_module.setdefault(name, {})[key] = found
    return by_module
