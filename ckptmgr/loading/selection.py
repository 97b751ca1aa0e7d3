"""Picks out of a checkpoint's dict the value for each of this rank's objects."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ckptmgr.errors import MismatchError, WorldSizeError, join_truncated
from ckptmgr.loading.request import ResumeRequest
from ckptmgr.logs import Notice
from ckptmgr.objects import stages
from ckptmgr.objects.metadata import LOCAL, RankState, Saved
from ckptmgr.objects.registry import FILE_KEYS, OWN_KEY, RNG, Registry
from ckptmgr.ranks.own_values import with_own_values

Elsewhere = Mapping[str, Collection[object]]
"""By object, the keys and parameters that only other pipeline stages hold."""


class RankStates(NamedTuple):
    """What one rank needs of the state that a checkpoint has for each rank."""

    rank: int
    world_size: int
    saved_by: int
    own: RankState
    """This rank's, or rank 0's if fewer ranks saved it."""


class Available(NamedTuple):
    """What a checkpoint offers one rank, in our own layout."""

    location: str
    data: Mapping[str, Any]
    """Its dict without the per-rank state."""
    ranks: RankStates
    never_saved: Collection[str] = ()
    """The objects that the tool which wrote it never saves."""


class Selection(NamedTuple):
    """What one rank is to load, by name, and what its user should know of the rest."""

    values: dict[str, Saved]
    warnings: list[Notice]
    left_out: list[str]
    """What the checkpoint has, and will not be loaded."""


def for_rank(saved: Sequence[RankState], rank: int, world_size: int) -> RankStates:
    """Return one rank's part of every rank's `saved` state."""
    own: RankState = {"state": {}, "about": {}}
    if rank < len(saved):
        own = saved[rank]
    elif saved:
        own = saved[0]
    return RankStates(rank, world_size, len(saved), own)


def select(
    registry: Registry, request: ResumeRequest, available: Available, elsewhere: Elsewhere
) -> Selection:
    """Return the values for the objects that are not skipped, or raise if one has none."""
    shared = _shared_values(registry, request, available)
    _check_world_size(registry, request, available, shared)
    own = available.ranks.own if available.ranks.saved_by == available.ranks.world_size else None
    values, warnings = with_own_values(registry, shared, own, available.location)
    for name in values.keys() & elsewhere.keys():
        values[name] = stages.own_part(registry.shared[name], values[name], elsewhere[name])
    values |= _per_rank_values(registry, request, available)
    _require_all(registry, request, available, values)
    warnings += _stream_warnings(request, available, values)
    about = available.data[OWN_KEY].get("about", {})
    known = {*registry.shared, *request.skip, *elsewhere}
    unregistered = [name for name in about if name not in known]
    if unregistered:
        warnings.append(not_registered(available.location, unregistered))
    return Selection(values, warnings, _left_out(registry, available, {*values, *elsewhere}))


def no_model(location: str, entries: Iterable[object]) -> MismatchError:
    """Return the refusal of a file without the model. To go on would be with random weights."""
    return MismatchError(
        f"{location} has no state for model; it holds {join_truncated(entries, 12)}. If one of "
        "those is the model, pass it under that name, in state={...}. To begin a new run from "
        "the file's weights, pass the file as init_from=."
    )


def not_registered(location: str, names: Iterable[str]) -> Notice:
    """Return the warning for objects that only the file has."""
    return Notice(
        "unregistered-object",
        f"{location} also holds {join_truncated(names)}, which is not registered with this "
        "manager. Later checkpoints will lack it.",
    )


def _shared_values(
    registry: Registry, request: ResumeRequest, available: Available
) -> dict[str, Saved]:
    about = available.data[OWN_KEY].get("about", {})
    values = {}
    for name in registry.shared:
        key = FILE_KEYS.get(name, name)
        if name in request.skip or key not in available.data:
            continue
        if name in about or available.data[key] is not None:  # other tools write None for "absent"
            values[name] = Saved(available.data[key], about.get(name, {}))
    return values


def _per_rank_values(
    registry: Registry, request: ResumeRequest, available: Available
) -> dict[str, Saved]:
    ranks = available.ranks
    state = ranks.own["state"]
    values = {
        name: Saved(state[name], ranks.own["about"][name])
        for name in registry.per_rank
        if name in state and name not in request.skip
    }
    if RNG in values and ranks.rank >= ranks.saved_by:
        values[RNG] = Saved(state[RNG], {"branch": (ranks.rank, available.data.get("epoch"))})
    return values


def _check_world_size(
    registry: Registry, request: ResumeRequest, available: Available, shared: Mapping[str, Saved]
) -> None:
    ranks = available.ranks
    if ranks.saved_by in (0, ranks.world_size):
        return
    saved_per_rank = registry.per_rank.keys() & ranks.own["state"].keys()
    stranded = saved_per_rank - {RNG, *request.skip}
    with_experts = [name for name, saved in shared.items() if LOCAL in saved.metadata]
    call = request.call_with("skip", sorted({*request.skip, *with_experts, *stranded}))
    if with_experts:
        name = with_experts[0]
        keys = join_truncated(shared[name].metadata[LOCAL])
        raise WorldSizeError(
            f"{_change(available)}, but each rank had its own {keys} in {name}. Resume on "
            f"{ranks.saved_by}, or call load_weights, which gives rank 0's, and then {call}."
        )
    if stranded:
        raise WorldSizeError(
            f"{_change(available)}, so its rank_state cannot be restored. Resume on "
            f"{ranks.saved_by}, or go on without it: {call}. An ElasticLoader keeps its position "
            "on any number of ranks."
        )


def _require_all(
    registry: Registry, request: ResumeRequest, available: Available, values: Collection[str]
) -> None:
    optional = {*request.allow_missing, *available.never_saved}
    settled = {*values, *request.skip, *optional, RNG}
    needed = [name for name, handler in registry.handlers.items() if not handler.is_optional]
    lacking = [name for name in needed if name not in settled]
    if "model" in lacking:
        raise no_model(available.location, available.data)
    if lacking:
        call = request.call_with("allow_missing", sorted({*optional, *lacking}))
        raise MismatchError(
            f"{available.location} has no state for {join_truncated(lacking)}; it holds "
            f"{join_truncated(available.data, 12)}. To go on without, call {call}."
        )


def _stream_warnings(
    request: ResumeRequest, available: Available, values: Collection[str]
) -> list[Notice]:
    ranks = available.ranks
    if RNG in values and ranks.world_size > ranks.saved_by:
        text = (
            f"{_change(available)}. Each new rank gets random streams of its own, derived from the "
            "checkpoint and its rank."
        )
        return [Notice("new-random-streams", text)]
    if not ranks.saved_by and RNG not in request.skip and RNG not in request.allow_missing:
        text = (
            f"{available.location} holds no random streams, so they stay as the script seeded them."
        )
        return [Notice("no-random-streams", text)]
    return []


def _left_out(registry: Registry, available: Available, loaded: Collection[str]) -> list[str]:
    saved = [*available.data[OWN_KEY].get("about", {}), *available.ranks.own["state"]]
    left_out = [name for name in saved if name not in loaded and name != RNG]
    if available.data.get("args") is not None and registry.args is None:
        left_out.append("args")
    if available.ranks.world_size < available.ranks.saved_by:
        left_out.append("the other ranks' own state")
    return left_out


def _change(available: Available) -> str:
    ranks = available.ranks
    location = available.location
    return f"{location} was saved by {ranks.saved_by} ranks, and {ranks.world_size} resume it"
