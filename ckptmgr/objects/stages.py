"""Picks a pipeline stage's part out of a checkpoint that has the whole model."""

import copy
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import xxhash

from ckptmgr.distributed import Coordinator
from ckptmgr.objects.handler import Handler
from ckptmgr.objects.metadata import ObjectMetadata, Saved
from ckptmgr.objects.registry import Registry
from ckptmgr.serialization.plain import Note

Members = dict[str, list[str | None]]
"""By object, a module's keys, or the names of an optimizer's parameters."""

_PER_PARAMETER = ("params", "param_names")


def members_of(registry: Registry) -> Members:
    """Return what this rank has of each shared object."""
    with registry.one_inventory():
        return {name: handler.members() for name, handler in registry.shared.items()}


def key_digests(members: Mapping[str, Iterable[object]]) -> dict[str, bytes]:
    """Return a digest of each object's members, which is all that ranks need to compare."""
    return {name: xxhash.xxh3_64_digest(repr([*each]).encode()) for name, each in members.items()}


def differ(digests: Mapping[int, Mapping[str, bytes]]) -> bool:
    """Tell whether the ranks have different objects, or different members of one."""
    return any(each != digests[0] for each in digests.values())


def held_elsewhere(coordinator: Coordinator, registry: Registry) -> dict[str, set[str | None]]:
    """Return, by object, the members that other ranks have and this one does not."""
    with coordinator.phase("compare the stages") as phase:
        everywhere = phase.reduce(own := members_of(registry), _union)
    lacking = {name: each - {*own.get(name, ())} for name, each in everywhere.value.items()}
    return {name: each for name, each in lacking.items() if each or name not in own}


def _union(members: Mapping[int, Members]) -> dict[str, set[str | None]]:
    joined: dict[str, set[str | None]] = {}
    for name, some in (item for each in members.values() for item in each.items()):
        joined.setdefault(name, set()).update(some)
    return joined


def own_part(handler: Handler, saved: Saved, others: Collection[object]) -> Saved:
    """Return a saved object without the members that only `others` have."""
    value, metadata = saved
    if not isinstance(value, dict):
        return saved
    if "names" not in metadata:
        part = copy.copy(value)
        for key in value.keys() & others:
            del part[key]
        frozen = {k: v for k, v in metadata.get("frozen", {}).items() if k not in others}
        return Saved(part, {**metadata, "frozen": frozen})
    homes = {name: at for at, group in enumerate(metadata["names"]) for name in group}
    last = len(metadata["names"]) - 1
    picks = [
        (next((homes[n] for n in group if n in homes), min(at, last)), bool(group))
        for at, group in enumerate(handler.describe()["names"])
    ]
    unclaimed = {homes[name] for name in homes if name not in others} - {at for at, _ in picks}
    groups, names, dtypes, notes = [], [], [], []
    for position, (at, has_any) in enumerate([*picks, *((at, True) for at in sorted(unclaimed))]):
        kept = [i for i, name in enumerate(metadata["names"][at]) if has_any and name not in others]
        group = value["param_groups"][at]
        groups.append(
            {k: [v[i] for i in kept] if k in _PER_PARAMETER else v for k, v in group.items()}
        )
        names.append([metadata["names"][at][i] for i in kept])
        dtypes.append([metadata["dtypes"][at][i] for i in kept])
        of_group = [note for note in metadata["types"] if note[0][:2] == ("param_groups", at)]
        notes += _moved(of_group, "param_groups", {at: position})
    state = {n: value["state"][n] for g in groups for n in g["params"] if n in value["state"]}
    notes += [note for note in metadata["types"] if note[0][:1] != ("param_groups",)]
    changes: ObjectMetadata = {"names": names, "dtypes": dtypes, "types": notes}
    if [at for at, _ in picks] != [*range(last + 1)]:  # the recorded settings are rank 0's
        changes["settings"] = None
    return Saved({**value, "state": state, "param_groups": groups}, metadata | changes)


def _moved(notes: Iterable[Note], under: str, keys: Mapping[Any, object]) -> list[Note]:
    """Return an optimizer's notes with other keys directly below `under`."""
    return [
        ((under, keys[path[1]], *path[2:]) if path[:1] == (under,) and path[1:] else path, *rest)  # type: ignore[misc]
        for path, *rest in notes
    ]
