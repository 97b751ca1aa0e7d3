"""Picks a pipeline stage's part out of a checkpoint that has the whole model."""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import xxhash

from ckptmgr.distributed import Coordinator
from ckptmgr.objects.handler import Handler
from ckptmgr.objects.metadata import ObjectMetadata, Saved
from ckptmgr.objects.registry import Registry
from ckptmgr.serialization.plain import Note

Members = dict[str, list[str | None]]
"""By object, a module's keys, or the names of an optimizer's parameters."""
Names = list[list[str | None]]
"""The names of an optimizer's parameters, by group."""
T = TypeVar("T")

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
        own = members_of(registry)
        everywhere = phase.reduce(own, _union)
    lacking = {name: each - {*own.get(name, ())} for name, each in everywhere.value.items()}
    return {name: each for name, each in lacking.items() if each or name not in own}


def _union(members: Mapping[int, Members]) -> dict[str, set[str | None]]:
    joined: dict[str, set[str | None]] = {}
    for of_rank in members.values():
        for name, some in of_rank.items():
            joined.setdefault(name, set()).update(some)
    return joined


def own_part(handler: Handler, saved: Saved, others: Collection[object]) -> Saved:
    """Return a saved object without the members that only `others` have."""
    if not isinstance(saved.value, dict):
        return saved
    if "names" in saved.metadata:
        return _part_of_optimizer(saved, handler.describe()["names"], others)
    part = copy.copy(saved.value)
    for key in part.keys() & others:
        del part[key]
    frozen = saved.metadata.get("frozen", {})
    own_frozen = {key: digest for key, digest in frozen.items() if key not in others}
    return Saved(part, {**saved.metadata, "frozen": own_frozen})


class _Pick(NamedTuple):
    """A saved parameter group, and the positions of this rank's parameters in it."""

    group: int
    positions: list[int]


def _part_of_optimizer(saved: Saved, live_names: Names, others: Collection[object]) -> Saved:
    value, metadata = saved
    picks = _pick_groups(metadata["names"], live_names, others)
    groups = [_cut_group(value["param_groups"][pick.group], pick.positions) for pick in picks]
    state = {}
    for group in groups:
        for number in group["params"]:
            if number in value["state"]:
                state[number] = value["state"][number]
    changes: ObjectMetadata = {
        "names": [_at(metadata["names"][pick.group], pick.positions) for pick in picks],
        "dtypes": [_at(metadata["dtypes"][pick.group], pick.positions) for pick in picks],
        "types": _renumbered(metadata["types"], picks),
    }
    matched = [pick.group for pick in picks[: len(live_names)]]
    if matched != list(range(len(metadata["names"]))):  # the recorded settings are rank 0's
        changes["settings"] = None
    return Saved({**value, "state": state, "param_groups": groups}, metadata | changes)


def _pick_groups(saved_names: Names, live_names: Names, others: Collection[object]) -> list[_Pick]:
    """Pick a saved group for each live one, and then any whose parameters no rank has."""
    home_of = {name: group for group, names in enumerate(saved_names) for name in names}

    def pick(group: int) -> _Pick:
        names = saved_names[group]
        return _Pick(group, [at for at, name in enumerate(names) if name not in others])

    picks = []
    for position, names in enumerate(live_names):
        homes = [home_of[name] for name in names if name in home_of]
        group = homes[0] if homes else min(position, len(saved_names) - 1)
        picks.append(pick(group) if names else _Pick(group, []))
    unclaimed = {group for name, group in home_of.items() if name not in others}
    unclaimed -= {each.group for each in picks}
    return picks + [pick(group) for group in sorted(unclaimed)]


def _cut_group(group: Mapping[str, Any], positions: list[int]) -> dict[str, Any]:
    part = dict(group)
    for key in _PER_PARAMETER:
        if key in group:
            part[key] = _at(group[key], positions)
    return part


def _at(items: Sequence[T], positions: list[int]) -> list[T]:
    return [items[position] for position in positions]


def _renumbered(notes: list[Note], picks: list[_Pick]) -> list[Note]:
    """Return an optimizer's notes, with those of each picked group at its new position."""
    renumbered: list[Note] = []
    for position, pick in enumerate(picks):
        for path, kind, detail in notes:
            if path[:2] == ("param_groups", pick.group):
                renumbered.append((("param_groups", position, *path[2:]), kind, detail))
    return renumbered + [note for note in notes if note[0][:1] != ("param_groups",)]
