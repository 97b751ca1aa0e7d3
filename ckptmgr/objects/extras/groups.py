"""The parameters that training has added to an optimizer, in new groups or in old ones."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from ckptmgr.objects.fsdp import owner_of
from ckptmgr.objects.inner_optimizers import optimizers_in, state_of
from ckptmgr.objects.inventory import Inventory
from ckptmgr.objects.kinds import is_constant
from ckptmgr.objects.loads import Action
from ckptmgr.objects.metadata import Saved
from ckptmgr.objects.optimizer_groups import PER_PARAMETER, has_torchs_layout


def sizes_of(optimizer: Optimizer) -> list[int]:
    """Return how many tensors each group has."""
    return [len(group["params"]) for group in getattr(optimizer, "param_groups", ())]


def added_names(optimizer: Optimizer, built: Sequence[int], inventory: Inventory) -> list[str]:
    """Return the names of the parameters beyond those that the groups were `built` with."""
    if sizes_of(optimizer) == list(built):
        return []
    added: set[int] = set()
    for index, group in enumerate(optimizer.param_groups):
        start = built[index] if index < len(built) else 0
        added.update(map(id, group["params"][start:]))
    return [name for name, tensor in inventory.parameters if id(owner_of(tensor)) in added]


def groups_as_they_are(optimizer: Optimizer) -> Action:
    """Return the action that gives an optimizer its present groups and parameters again."""
    lists: list[list[Any]] = []
    for each in optimizers_in(optimizer):
        lists.append(each.param_groups)
        lists += [
            group[key] for group in each.param_groups for key in PER_PARAMETER if key in group
        ]
    before = [(each, list(each)) for each in lists if isinstance(each, list)]
    states = [(state_of(each), dict(state_of(each))) for each in optimizers_in(optimizer)]

    def undo() -> None:
        for each, items in before:
            each[:] = items
        for state, entries in states:
            state.update(entries)

    return undo


def drop_added(optimizer: Optimizer, built: Sequence[int], saved: Saved) -> None:
    """In a rollback, take out what training added only after the save."""
    names = saved.metadata.get("names", [])
    groups = optimizer.param_groups
    had = _tensors_of(optimizer)
    count = max(len(built), len(names))
    if len(groups) > count:
        for each in optimizers_in(optimizer):
            del each.param_groups[count:]
    for group, size, own_names in zip(groups, built, names, strict=False):
        for key in group.keys() & PER_PARAMETER:
            if len(group[key]) > max(size, len(own_names)):
                del group[key][max(size, len(own_names)) :]
    dropped = had - _tensors_of(optimizer)
    for each in optimizers_in(optimizer):
        for tensor in dropped:
            state_of(each).pop(tensor, None)


def add_missing(
    optimizer: Optimizer, added: Collection[str], saved: Saved, inventory: Inventory
) -> None:
    """Add what the saved run had `added`, unless the script has. The load checks the rest."""
    tensors = {name: owner_of(tensor) for name, tensor in inventory.parameters}
    held = _tensors_of(optimizer)
    wanted = {name for name in added if name in tensors and tensors[name] not in held}
    for index, names in enumerate(saved.metadata.get("names", ())):
        group = saved.value["param_groups"][index] if has_torchs_layout(saved.value) else {}
        labels = group.get("param_names") or names
        missing: dict[torch.Tensor, object] = {}
        for name, label in zip(names, labels, strict=False):
            if name in wanted:
                missing.setdefault(tensors[name], label)
        if missing:
            _add(optimizer, _position_of(optimizer, index, names, tensors), missing, group)


def _position_of(
    optimizer: Optimizer, index: int, names: Collection[str | None], tensors: Mapping[str, object]
) -> int:
    """Return where a saved group is or belongs. A model that grew may have a new one there."""
    groups = optimizer.param_groups
    if index >= len(groups) or None in names:
        return index
    members = {id(tensors[name]) for name in names if name and name in tensors}
    there = set(map(id, groups[index]["params"]))
    return len(groups) if there and there.isdisjoint(members) else index


def _tensors_of(optimizer: Optimizer) -> set[torch.Tensor]:
    return {tensor for group in optimizer.param_groups for tensor in group["params"]}


def _add(
    optimizer: Optimizer, index: int, labels: dict[torch.Tensor, object], saved: dict[str, Any]
) -> None:
    groups = optimizer.param_groups
    has_names = "param_names" in groups[0]
    if index < len(groups):
        groups[index]["params"].extend(labels)
        if has_names:
            groups[index]["param_names"].extend(labels.values())
        return
    options = {key: value for key, value in saved.items() if is_constant(value)}
    members = [(label, tensor) if has_names else tensor for tensor, label in labels.items()]
    optimizer.add_param_group({**options, "params": members})
