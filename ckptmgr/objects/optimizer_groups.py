"""Matches the parameter groups in a file with an optimizer's, by name where there are names."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ckptmgr.errors import join_truncated
from ckptmgr.objects.loads import Mismatch

Group = Mapping[str, Any]
"""A parameter group: its options, and its parameters or their keys under `"params"`."""

PER_PARAMETER = ("params", "param_names")
"""The entries of a group that have one item for each parameter."""


class Member(NamedTuple):
    """One of an optimizer's parameters. It has a name if a registered object owns it."""

    name: str | None
    tensor: torch.Tensor


def options_of(group: Group) -> dict[str, Any]:
    """Return a group without its parameters."""
    return {key: value for key, value in group.items() if key not in PER_PARAMETER}


def has_torchs_layout(state: object) -> bool:
    """Tell whether a state dict is laid out as those of torch's optimizers are."""
    if not isinstance(state, Mapping) or not isinstance(state.get("state"), Mapping):
        return False
    groups = state.get("param_groups")
    if not isinstance(groups, list):
        return False
    return all(isinstance(group, dict) and "params" in group for group in groups)


def parameter_keys(state_dict: Mapping[str, Any]) -> list[object]:
    """Return the key of each parameter's state, in the order of the groups."""
    return [key for group in state_dict["param_groups"] for key in group["params"]]


def without_parameters_state(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Return a state dict with only the state that belongs to no parameter."""
    keys = set(parameter_keys(state_dict))
    state = {key: value for key, value in state_dict["state"].items() if key not in keys}
    return {**state_dict, "state": state}


def foreign_names(group: Group, members: list[Member]) -> list[str | None]:
    """Return the names that another tool gave a group's parameters, as the registry has them."""
    ours = {name.partition(".")[2]: name for name, _ in members if name}
    if all(isinstance(key, str) for key in group["params"]):  # as FSDP and DCP write them
        return [ours.get(key, key) for key in group["params"]]
    # torch's own are labels, which may come from outside a wrapper.
    labels = group.get("param_names") or ()
    names = [ours.get(label) or ours.get(label.removeprefix("module.")) for label in labels]
    if names and all(names):
        return names
    return [None] * len(group["params"])


def saved_positions(
    index: int, count: int, saved: list[str | None], live: list[str | None]
) -> list[int]:
    """Return where each live parameter is among the `count` in group `index` of the file."""
    if count != len(live):
        raise Mismatch(
            f"parameter group {index} has {count} parameters in the file and {len(live)} here"
        )
    live_names = set(live)
    by_name: dict[str | None, int] = {
        name: position for position, name in enumerate(saved) if name and name in live_names
    }
    # Those that only one side has a name for go by their order among themselves.
    rest = (position for position, name in enumerate(saved) if name not in by_name)
    positions = [by_name[name] if name in by_name else next(rest) for name in live]
    strangers = [
        name
        for name, position in zip(live, positions, strict=True)
        if name and saved[position] not in (None, name)
    ]
    if strangers:
        raise Mismatch(
            f"parameter group {index} holds {join_truncated(strangers)} here, but not in the file"
        )
    return positions


def searchable(group: Group) -> Group:
    """Give a group its `params` as a dict. torch's load searches a list in quadratic time."""
    keys = dict.fromkeys(group["params"])
    if len(keys) != len(group["params"]):
        return group
    return {**group, "params": keys}
