"""In a load, gives a rank back its own values where they differed from the object's entry."""

import copy
from collections.abc import Mapping
from typing import Any

from ckptmgr.errors import MismatchError, join_truncated
from ckptmgr.index.paths import KeyPath
from ckptmgr.logs import Notice
from ckptmgr.objects.extras.keys import name_of, with_dependants
from ckptmgr.objects.metadata import Changes, ObjectMetadata, RankState, Saved
from ckptmgr.objects.module_state import live_state
from ckptmgr.objects.registry import Registry
from ckptmgr.ranks.joining import ABOUT, VALUE, is_extra
from ckptmgr.ranks.naming import by_name, by_number
from ckptmgr.ranks.stored import differing_names


def with_own_values(
    registry: Registry, found: Mapping[str, Saved], own: RankState | None, location: str
) -> tuple[dict[str, Saved], list[Notice]]:
    """Return the objects as this rank had them, and a warning if it gets another rank's values.

    `own` is what the checkpoint has for this rank, or None if the number of ranks has changed.
    """
    objects = dict(found)
    replaced: list[str] = []
    dropped: list[str] = []
    for name, saved in found.items():
        changed = None if own is None else _as_rank_had_it(registry, name, saved, own)
        if changed is not None:
            objects[name] = changed
        elif local := saved.metadata.get("local"):
            raise MismatchError(
                f"Each rank had its own {join_truncated(local)} in {name}, and the ranks now hold "
                f"other parts of it than when {location} was saved. Divide it as before, or name "
                "it in skip."
            )
        elif not registry.shared[name].adapts_to_ranks:
            objects[name], names = _without_differing_extras(name, saved)
            dropped += names
            replaced += differing_names(name, objects[name].metadata)
    notices = []
    if replaced:
        text = (
            f"In {location}, {join_truncated(replaced)} differed from rank to rank. The ranks are "
            "not those that saved it, so all of them go on with rank 0's."
        )
        notices.append(Notice("rank-0-values", text))
    if dropped:
        text = (
            f"In {location}, {join_truncated(dropped)} differed from rank to rank. The ranks are "
            "not those that saved it, so that stays as the script built it."
        )
        notices.append(Notice("extras-differ-by-rank", text))
    return objects, notices


def _without_differing_extras(name: str, saved: Saved) -> tuple[Saved, list[str]]:
    """Return an object without the extras that were each rank's own, and the names of those."""
    differs = saved.metadata.get("differs", [])
    keys = {path[2] for path in differs if is_extra(path)}
    if not keys:
        return saved, []
    extras = saved.metadata["extras"]
    keys = with_dependants(keys, extras)
    metadata = saved.metadata.copy()
    metadata["extras"] = {key: extra for key, extra in extras.items() if key not in keys}
    metadata["differs"] = [path for path in differs if not is_extra(path)]
    return Saved(saved.value, metadata), [name_of(name, key) for key in extras if key in keys]


def _as_rank_had_it(registry: Registry, name: str, saved: Saved, own: RankState) -> Saved | None:
    """Return None if the rank now holds another part of the object, as under another split."""
    changes = own.get("changes", {}).get(name)
    if name in own.get("local", {}):
        changes = _changes_in_format_2(saved, own["local"][name])
    if changes is None:
        return saved
    changed = _with_changes(saved, changes)
    module = registry.shared[name].module
    if "names" in saved.metadata:
        live = registry.shared[name].describe()
        if live.get("class") != saved.metadata.get("class"):
            return None
        had, stored, needed = map(_parameter_names, (changed.metadata, saved.metadata, live))
    elif module is not None:
        had, stored = map(_module_keys, (changed, saved))
        needed = set(live_state(module))
    else:
        return changed
    return changed if needed & stored <= had else None


def _parameter_names(metadata: ObjectMetadata) -> set[object]:
    return {name for group in metadata.get("names", ()) for name in group}


def _module_keys(saved: Saved) -> set[object]:
    return {*saved.value, *saved.metadata.get("frozen", ())}


def _with_changes(saved: Saved, changes: Changes) -> Saved:
    value, metadata = by_name(saved)
    root = {VALUE: value, ABOUT: metadata}
    copies: dict[int, object] = {}  # holds each, so that its id is not used again
    for path, own in changes["values"]:
        root = _replaced(root, path, own, copies)
    for path, keys in changes["keys"]:
        joined = _at(root, path)
        own = copy.copy(joined)
        own.clear()
        for key in keys:
            own[key] = joined[key]
        root = _replaced(root, path, own, copies)
    own_metadata = root[ABOUT] | {"types": changes.get("types", metadata.get("types", []))}
    return by_number(Saved(root[VALUE], own_metadata))


def _changes_in_format_2(saved: Saved, local: dict[str, Any]) -> Changes:
    if "names" not in saved.metadata:
        return {"values": [((VALUE, key), value) for key, value in local.items()], "keys": []}
    state = by_name(saved).value["state"] | local["state"]
    own = {parameter: each for parameter, each in state.items() if each is not None}
    return {"values": [((VALUE, "state"), own)], "keys": []}


def _at(node: Any, path: KeyPath) -> Any:
    for key in path:
        node = node[key]
    return node


def _replaced(node: Any, path: KeyPath, value: object, copies: dict[int, object]) -> Any:
    """Return `node` with a value at a path. Each container on the way is copied only once."""
    if not path:
        return value
    child = _replaced(node[path[0]], path[1:], value, copies)
    if isinstance(node, tuple):
        return (*node[: path[0]], child, *node[path[0] + 1 :])
    if id(node) not in copies:
        node = copy.copy(node)
        copies[id(node)] = node
    node[path[0]] = child
    return node
