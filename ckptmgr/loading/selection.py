"""Picks out of a checkpoint's dict the value for each of this rank's objects."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ckptmgr.errors import MismatchError, WorldSizeError, join_truncated
from ckptmgr.logs import warn
from ckptmgr.objects import stages
from ckptmgr.objects.metadata import LOCAL, RankState, Saved
from ckptmgr.objects.registry import EXTRAS, FILE_KEYS, RNG, Registry
from ckptmgr.ranks.own_values import with_own_values


class RankStates(NamedTuple):
    """What one rank needs of the state that a checkpoint has for each rank."""

    rank: int
    world_size: int
    saved_by: int
    own: RankState
    """This rank's, or rank 0's if fewer ranks saved it."""


class Selection(NamedTuple):
    """What one rank is to load, by name, and what its user should know of the rest."""

    found: dict[str, Saved]
    warnings: list[str]
    left_out: list[str]
    """What the checkpoint has, and will not be loaded."""


def for_rank(saved: Sequence[RankState], rank: int, world_size: int) -> RankStates:
    """Return one rank's part of every rank's `saved` state."""
    own = saved[rank if rank < len(saved) else 0] if saved else {"state": {}, "about": {}}
    return RankStates(rank, world_size, len(saved), own)


def select(
    registry: Registry,
    data: Mapping[str, Any],
    ranks: RankStates,
    location: str,
    skip: Collection[str],
    allow_missing: Collection[str],
    elsewhere: Mapping[str, Collection[object]],
) -> Selection:
    """Return the values for the objects that are not skipped, or raise if one has none.

    `elsewhere` has, by object, the keys and parameters that only other pipeline stages hold.
    """
    about, warnings = data[EXTRAS].get("about", {}), list[str]()
    found = {
        name: Saved(data[key], about.get(name, {}))
        for name in registry.shared
        if (key := FILE_KEYS.get(name, name)) in data
        if name not in skip and (name in about or data[key] is not None)
    }
    _check_world_size(registry, found, ranks, location, skip)
    own = ranks.own if ranks.saved_by == ranks.world_size else None
    found, notices = with_own_values(registry, found, own, location)
    if ranks.rank == 0:
        for notice in notices:
            warn(*notice)
    for name in found.keys() & elsewhere.keys():
        found[name] = stages.own_part(registry.shared[name], found[name], elsewhere[name])
    state = ranks.own["state"]
    names = [name for name in registry.per_rank if name in state and name not in skip]
    found |= {name: Saved(state[name], ranks.own["about"][name]) for name in names}
    if RNG in found and ranks.rank >= ranks.saved_by:
        found[RNG] = Saved(state[RNG], {"branch": (ranks.rank, data.get("epoch"))})
    if RNG in found and ranks.world_size > ranks.saved_by:
        warnings.append(
            f"{_change(location, ranks)}. Each new rank gets random streams of its own, derived "
            "from the checkpoint and its rank."
        )
    if not ranks.saved_by and RNG not in {*skip, *allow_missing}:
        warnings.append(
            f"{location} holds no random streams, so they stay as the script seeded them."
        )
    needed = (name for name, handler in registry.handlers.items() if not handler.is_optional)
    if lacking := [name for name in needed if name not in {*found, *skip, *allow_missing, RNG}]:
        if "model" in lacking:
            raise MismatchError(no_model(location, data))
        raise MismatchError(
            f"{location} has no state for {join_truncated(lacking)}; it holds "
            f"{join_truncated(data, 12)}. To go on without, call "
            f"resume(allow_missing={sorted({*allow_missing, *lacking})!r})."
        )
    if dropped := [name for name in about if name not in {*registry.shared, *skip, *elsewhere}]:
        warnings.append(
            f"{location} also holds {join_truncated(dropped)}, which is not registered with this "
            "manager. Later checkpoints will lack it."
        )
    left_out = [name for name in (*about, *state) if name not in {*found, *elsewhere, RNG}]
    left_out += ["args"] * (data.get("args") is not None and registry.args is None)
    left_out += ["the other ranks' own state"] * (ranks.world_size < ranks.saved_by)
    return Selection(found, warnings, left_out)


def no_model(location: str, entries: Iterable[object]) -> str:
    """Return the refusal of a file without the model. To go on would be with random weights."""
    return (
        f"{location} has no state for model; it holds {join_truncated(entries, 12)}. If one of "
        "those is the model, pass it under that name, in state={...}. To begin a new run from "
        "the file's weights, pass the file as init_from=."
    )


def _check_world_size(
    registry: Registry,
    found: Mapping[str, Saved],
    ranks: RankStates,
    location: str,
    skip: Collection[str],
) -> None:
    if ranks.saved_by in (0, ranks.world_size):
        return
    stranded = registry.per_rank.keys() & ranks.own["state"].keys() - {RNG, *skip}
    if local := {
        name: saved.metadata[LOCAL] for name, saved in found.items() if LOCAL in saved.metadata
    }:
        name, keys = next(iter(local.items()))
        raise WorldSizeError(
            f"{_change(location, ranks)}, but each rank had its own {join_truncated(keys)} in "
            f"{name}. Resume on {ranks.saved_by}, or call load_weights, which gives rank 0's, and "
            f"then resume(skip={sorted({*skip, *local, *stranded})!r})."
        )
    if stranded:
        raise WorldSizeError(
            f"{_change(location, ranks)}, so its rank_state cannot be restored. Resume on "
            f"{ranks.saved_by}, or go on without it: resume(skip={sorted({*skip, *stranded})!r}). "
            "An ElasticLoader keeps its position on any number of ranks."
        )


def _change(location: str, ranks: RankStates) -> str:
    return f"{location} was saved by {ranks.saved_by} ranks, and {ranks.world_size} resume it"
