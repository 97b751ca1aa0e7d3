"""Checks that the live frozen parameters are those that a checkpoint has left out."""

import copy
from collections.abc import Collection, Mapping

from torch import nn

from ckptmgr.distributed.phases import Phase, Result
from ckptmgr.errors import join_truncated
from ckptmgr.index.shards import is_sharded
from ckptmgr.logs import Notice
from ckptmgr.objects import digests
from ckptmgr.objects.digests import ADDITIVE, Hashes
from ckptmgr.objects.loads import Mismatch
from ckptmgr.objects.metadata import ObjectMetadata, Saved
from ckptmgr.objects.module_state import live_state

Digests = Mapping[str, str]
"""The digests of some of a module's tensors, by key."""

ShardedDigests = Mapping[str, Digests]
"""For each module by name, the live digests of the sharded parameters that a file left out."""


def left_out(metadata: ObjectMetadata) -> Digests:
    """Return the digests that a checkpoint has in place of a module's frozen parameters."""
    return metadata.get("frozen", {})


def hash_shards(
    phase: Phase, modules: Mapping[str, nn.Module | None], about: Mapping[str, ObjectMetadata]
) -> Result[ShardedDigests]:
    """Have the ranks add up the digests that no rank can find alone."""
    tensors: dict[tuple[str, str], object] = {}
    for name, metadata in about.items():
        module = modules[name]
        if module is None or not left_out(metadata):
            continue
        live = live_state(module)
        for key, digest in left_out(metadata).items():
            if digest.startswith(ADDITIVE) and is_sharded(live.get(key)):
                tensors[name, key] = live[key]
    hashes = digests.measure(tensors, is_additive=True) if tensors else None
    return phase.reduce(hashes, _join_by_module)


def put_back(saved: Saved, module: nn.Module, sharded: Digests) -> Saved:
    """Return `saved` with the live tensors in place of those left out, which must be the same."""
    expected = left_out(saved.metadata)
    if not expected or not isinstance(saved.value, dict):
        return saved
    live = live_state(module)
    plain = [key for key, digest in expected.items() if not digest.startswith(ADDITIVE)]
    unchecked = [key for key in plain if is_sharded(live.get(key))]
    if unchecked:
        raise Mismatch(
            f"skip_frozen=True left out {join_truncated(unchecked)}, which cannot be checked while "
            'sharded. Resume it once without sharding, and save it with skip_frozen="all"'
        )
    same = unchanged_keys(expected, live, sharded)
    others = [key for key in expected if key not in same]
    if others:
        raise Mismatch(
            "it was saved with skip_frozen on another base model, where "
            f"{join_truncated(others)} had other values. Load the same base weights before resume()"
        )
    whole = copy.copy(saved.value)
    whole.update({key: live[key] for key in expected})
    return Saved(whole, saved.metadata)


def unchanged_keys(expected: Digests, live: Mapping[str, object], sharded: Digests) -> set[str]:
    """Return the keys whose live tensors have the expected digests. `sharded` are known already."""
    plain: dict[str, object] = {}
    additive: dict[str, object] = {}
    for key, digest in expected.items():
        if key in live and not is_sharded(live[key]):
            same_kind = additive if digest.startswith(ADDITIVE) else plain
            same_kind[key] = live[key]
    found = dict(sharded)
    found |= digests.join({0: digests.measure(plain, is_additive=False)})
    found |= digests.join({0: digests.measure(additive, is_additive=True)})
    return {key for key, digest in expected.items() if key in live and found.get(key) == digest}


def advice_for_missing(
    expected: Digests, missing: Collection[str], live: Mapping[str, object], sharded: Digests
) -> list[str]:
    """Return the sentences that say what to do, if a warm start misses weights for this reason."""
    lacking = expected.keys() & missing
    if not lacking:
        return []
    advice = ["It was saved with skip_frozen=True, so load its base weights first."]
    if any(is_sharded(live[key]) and key not in sharded for key in lacking):
        advice.append('Only init_from can check a sharded base, given skip_frozen="all".')
    return advice


def incomplete_warnings(location: str, metadata: ObjectMetadata) -> list[Notice]:
    """Return a warning if weights that are used without a live model lack their frozen base."""
    count = len(left_out(metadata))
    if not count:
        return []
    text = f"{location} lacks the {count} tensors that skip_frozen left out."
    return [Notice("frozen-weights-missing", text)]


def _join_by_module(ranks: Mapping[int, Mapping[tuple[str, str], Hashes]]) -> ShardedDigests:
    by_module: dict[str, dict[str, str]] = {}
    for (name, key), digest in digests.join(ranks).items():
        by_module.setdefault(name, {})[key] = digest
    return by_module
