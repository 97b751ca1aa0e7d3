"""Puts the optimizer state that other tools key by name into the form that a live one loads."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

from ckptmgr.errors import MismatchError, join_truncated
from ckptmgr.formats import keys
from ckptmgr.serialization.lazy import is_tensor

_GROUPS, _STATE = "param_groups.", "state."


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
    options: dict[str, dict[str, object]] = {}
    for key, value in flat.items():
        name, _, option = keys.without_wrappers(key).removeprefix(_GROUPS).rpartition(".")
        if key.startswith(_GROUPS) and option != "param_names":
            options.setdefault(name, {})[option] = value
    state: dict[str, dict[str, Any]] = {}
    for key in (key for key in flat if key.startswith(_STATE)):
        name, path = keys.without_wrappers(key).removeprefix(_STATE), list[str]()
        while name and name not in options:
            name, _, last = name.rpartition(".")
            path.insert(0, last)
        inner = state.setdefault(name, {})
        for part in path[:-1]:
            inner = inner.setdefault(part, {})
        inner[path[-1] if path else ""] = flat[key]
    if strays := sorted(options.keys() ^ {name for group in live for name in group}):
        raise MismatchError(
            f"Only one of the optimizer and its state in {location} has {join_truncated(strays)}. "
            "Build it over the parameters that the run trained."
        )
    for first, *rest in filter(None, live):
        if others := [name for name in rest if _plain(options[name]) != _plain(options[first])]:
            raise MismatchError(
                f"In {location}, {join_truncated(others)} had other optimizer settings than "
                f"{first}. Build the same parameter groups as the run had."
            )
    groups = [{**(options[group[0]] if group else {}), "params": [*group]} for group in live]
    return {"state": state, "param_groups": groups}


def respelled(optimizer: Mapping[str, Any], spellings: Mapping[str, str]) -> dict[str, object]:
    """Return an optimizer's state with any names of parameters as the bare model has them."""
    clean = {keys.without_wrappers(old): new for old, new in spellings.items()}

    def spell(key: object) -> object:
        return clean.get(keys.without_wrappers(key), key) if isinstance(key, str) else key

    groups = [
        {k: [*map(spell, v)] if k in ("params", "param_names") else v for k, v in group.items()}
        for group in optimizer["param_groups"]
    ]
    state = {spell(key): value for key, value in optimizer.get("state", {}).items()}
    return {**optimizer, "state": state, "param_groups": groups}


def _plain(options: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in options.items() if not is_tensor(value)}
