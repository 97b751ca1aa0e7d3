"""Puts the optimizer state that other tools key by name into the form that a live one loads."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeGuard

from ckptmgr.errors import MismatchError, join_truncated
from ckptmgr.formats import keys
from ckptmgr.serialization.lazy import is_tensor

_GROUPS = "param_groups."
_STATE = "state."


def is_optimizer(value: object) -> TypeGuard[Mapping[str, object]]:
    """Tell whether `value` looks like an optimizer's state dict."""
    return isinstance(value, Mapping) and ("param_groups" in value or is_flat(value))


def is_flat(state: Mapping[str, object]) -> bool:
    """Tell whether its keys are `state.NAME.exp_avg` and `param_groups.NAME.lr`, as DCP has it."""
    return bool(state) and all(str(key).startswith((_GROUPS, _STATE)) for key in state)


def regrouped(
    flat: Mapping[str, object], live: Sequence[Sequence[str]], location: str
) -> dict[str, object]:
    """Return a flat state, which records no groups, in the groups that `live` names."""
    options = _options_by_name(flat)
    strays = sorted(options.keys() ^ {name for group in live for name in group})
    if strays:
        raise MismatchError(
            f"Only one of the optimizer and its state in {location} has {join_truncated(strays)}. "
            "Build it over the parameters that the run trained."
        )
    groups: list[dict[str, object]] = []
    for names in live:
        shared = options[names[0]] if names else {}
        others = [name for name in names[1:] if _plain(options[name]) != _plain(shared)]
        if others:
            raise MismatchError(
                f"In {location}, {join_truncated(others)} had other optimizer settings than "
                f"{names[0]}. Build the same parameter groups as the run had."
            )
        groups.append({**shared, "params": list(names)})
    return {"state": _state_by_name(flat, options), "param_groups": groups}


def respelled(optimizer: Mapping[str, Any], spellings: Mapping[str, str]) -> dict[str, object]:
    """Return an optimizer's state with any names of parameters as the bare model has them."""
    clean = {keys.without_wrappers(old): new for old, new in spellings.items()}

    def spell(key: object) -> object:
        return clean.get(keys.without_wrappers(key), key) if isinstance(key, str) else key

    groups = [dict(group) for group in optimizer["param_groups"]]
    for group in groups:
        for option in ("params", "param_names"):
            if option in group:
                group[option] = [spell(key) for key in group[option]]
    state = {spell(key): value for key, value in optimizer.get("state", {}).items()}
    return {**optimizer, "state": state, "param_groups": groups}


def _options_by_name(flat: Mapping[str, object]) -> dict[str, dict[str, object]]:
    options: dict[str, dict[str, object]] = {}
    for key, value in flat.items():
        name, _, option = keys.without_wrappers(key).removeprefix(_GROUPS).rpartition(".")
        if key.startswith(_GROUPS) and option != "param_names":
            options.setdefault(name, {})[option] = value
    return options


def _state_by_name(flat: Mapping[str, object], names: Collection[str]) -> dict[str, dict[str, Any]]:
    """Split each key into the longest of the parameters' `names`, and a path in its state."""
    state: dict[str, dict[str, Any]] = {}
    for key, value in flat.items():
        if not key.startswith(_STATE):
            continue
        name = keys.without_wrappers(key).removeprefix(_STATE)
        path: list[str] = []
        while name and name not in names:
            name, _, last = name.rpartition(".")
            path.insert(0, last)
        *parents, leaf = path or [""]
        inner = state.setdefault(name, {})
        for parent in parents:
            inner = inner.setdefault(parent, {})
        inner[leaf] = value
    return state


def _plain(options: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in options.items() if not is_tensor(value)}
