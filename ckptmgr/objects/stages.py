"""Joins the state of ranks that hold different parts of one model, and splits it again.

A pipeline stage has some of the model's keys and optimizer's parameters. A rank of a sharded
optimizer has all the parameters, and the state of some.
"""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import count
from typing import Any

import xxhash

from ckptmgr.distributed import Coordinator
from ckptmgr.objects.handlers.base import Handler
from ckptmgr.objects.handlers.modules import ModuleHandler
from ckptmgr.objects.handlers.optimizers import OptimizerHandler
from ckptmgr.objects.internals import versions_of, with_versions
from ckptmgr.objects.local import numbered
from ckptmgr.objects.metadata import LOCAL, ObjectMetadata, Saved
from ckptmgr.objects.registry import Registry
from ckptmgr.serialization.plain import Note

Members = dict[str, list[str | None]]
"""By object, a module's keys, or the names of an optimizer's parameters."""

_PER_PARAMETER = ("params", "param_names")


def members_of(registry: Registry) -> Members:
    """Return what this rank has of each shared object."""
    members: Members = {name: [] for name in registry.shared}
    for name, handler in registry.shared.items():
        if isinstance(handler, ModuleHandler):
            members[name] += handler.live_state()
        elif isinstance(handler, OptimizerHandler):
            members[name] += (each for group in handler.describe()["names"] for each in group)
    return members


def key_digests(members: Mapping[str, Iterable[object]]) -> dict[str, bytes]:
    """Return a digest of each object's members, which is all that ranks need to compare."""
    return {name: xxhash.xxh3_64_digest(repr([*each]).encode()) for name, each in members.items()}


def staged(digests: Mapping[int, Mapping[str, bytes]]) -> list[str]:
    """Return the objects whose keys or parameters on some rank differ from rank 0's."""
    first = digests[0]
    return [*{n: 0 for each in digests.values() for n in each if each[n] != first.get(n)}]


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


def keyed_by_name(saved: Saved) -> Saved:
    """Return an optimizer's state by the names of its parameters, which hold across stages."""
    value, metadata = saved
    names = {number: name or number for name, number in numbered(value, metadata)}
    state = {names[number]: each for number, each in value["state"].items()}
    notes = _moved(metadata["types"], "state", names)
    return Saved({**value, "state": state}, {**metadata, "types": notes})


def join(parts: Sequence[Saved], is_staged: bool) -> Saved:
    """Return one object's state from every rank's. Where two have a key, the first counts."""
    value, metadata = parts[0].value, parts[0].metadata.copy()
    if not isinstance(value, dict):
        return parts[0]
    value, notes = _first_wins([part.value for part in parts]), [p.metadata["types"] for p in parts]
    if frozen := [part.metadata["frozen"] for part in parts if "frozen" in part.metadata]:
        metadata["frozen"] = _first_wins(frozen)
    if local := {key for part in parts for key in part.metadata.get(LOCAL, ())}:
        metadata[LOCAL] = sorted(local)
    if "names" in metadata:
        value["state"] = _first_wins([part.value["state"] for part in parts])
        if is_staged:
            notes = _join_groups(parts, value, metadata)
        value["state"] = dict(sorted(value["state"].items()))
    elif versions := [each for part in parts if (each := versions_of(part.value))]:
        value = with_versions(value, _first_wins(versions))
    metadata["types"] = [*_first_wins([{note[:2]: note for note in n} for n in notes]).values()]
    return Saved(value, metadata)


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


def _join_groups(parts: Sequence[Saved], value: Any, metadata: ObjectMetadata) -> list[list[Note]]:
    """Join the stages' groups that have the same position and options, and number the state."""
    joined: dict[tuple[int, str], tuple[dict[str, object], dict[object, tuple[Any, ...]]]] = {}
    homes = []
    for part, about in parts:
        homes.append(list[tuple[int, str]]())
        for at, group in enumerate(part["param_groups"]):
            options = {k: v for k, v in group.items() if k not in _PER_PARAMETER}
            homes[-1].append(home := (at, repr(options)))
            labels = group.get("param_names") or about["names"][at]
            rows = zip(
                about["names"][at], about["dtypes"][at], labels, group["params"], strict=True
            )
            members = joined.setdefault(home, (group, {}))[1]
            members.update((row[0] or row[3], row) for row in rows)
    keys = dict.fromkeys(key for _, members in joined.values() for key in members)
    numbers = dict(zip(keys, count()))
    value["param_groups"], metadata["names"], metadata["dtypes"] = [], [], []
    for group, members in joined.values():
        lists = {"params": [numbers[key] for key in members]}
        lists |= {"param_names": [r[2] for r in members.values()]} if "param_names" in group else {}
        value["param_groups"].append(group | lists)
        metadata["names"].append([row[0] for row in members.values()])
        metadata["dtypes"].append([row[1] for row in members.values()])
    value["state"] = {numbers[key]: each for key, each in value["state"].items()}
    positions = dict(zip(joined, count()))
    return [
        _moved(
            _moved(about["types"], "state", numbers),
            "param_groups",
            {at: positions[home] for at, home in enumerate(own)},
        )
        for (_, about), own in zip(parts, homes, strict=True)
    ]


def _first_wins(mappings: Sequence[Any]) -> Any:
    result = mappings[0].copy()
    for mapping in mappings[1:]:
        result.update({key: item for key, item in mapping.items() if key not in result})
    return result


def _moved(notes: Iterable[Note], under: str, keys: Mapping[Any, object]) -> list[Note]:
    """Return an optimizer's notes with other keys directly below `under`."""
    return [
        ((under, keys[path[1]], *path[2:]) if path[:1] == (under,) and path[1:] else path, *rest)  # type: ignore[misc]
        for path, *rest in notes
    ]
