"""Adds new parameters to a saved optimizer, and fresh rows to the state of those that grew."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from ckptmgr.index.patterns import KeyPatterns
from ckptmgr.index.shards import ShardedTensor
from ckptmgr.loading.growth.gains import Gain
from ckptmgr.loading.growth.rows import first_rows, laid_out_like
from ckptmgr.loading.growth.starts import MOMENTS, Start, starts_of
from ckptmgr.objects.handler import Handler
from ckptmgr.objects.metadata import ObjectMetadata, Saved
from ckptmgr.objects.optimizer_groups import (
    Member,
    foreign_names,
    has_torchs_layout,
    options_of,
)
from ckptmgr.objects.settings.optimizers import with_groups_moved
from ckptmgr.objects.settings.values import copied
from ckptmgr.objects.targets import Targets
from ckptmgr.serialization.lazy import LazyTensor
from ckptmgr.serialization.plain import to_plain
from ckptmgr.serialization.walk import find


class Fitted(NamedTuple):
    """A saved optimizer, as the grown model's would have saved it."""

    saved: Saved
    restarted: list[str]
    """The parameters whose state has no rows to add to, and is left out."""


def fit_optimizer(
    handler: Handler, saved: Saved, gains: Collection[Gain], patterns: KeyPatterns, targets: Targets
) -> Fitted:
    """Whatever else differs is left for the handler to refuse."""
    if not has_torchs_layout(saved.value):
        return Fitted(saved, [])
    assert handler.optimizer is not None
    tensors = dict(handler.peers.inventory().parameters)
    groups = [
        [Member(name, tensors.get(name or "", torch.empty(0))) for name in names]
        for names in handler.describe()["names"]
    ]
    new = _new_members(groups, saved.metadata, gains, patterns)
    options = handler.optimizer.param_groups
    saved = _with_groups(saved, groups, options, new)
    if len(saved.value["param_groups"]) != len(groups):
        return Fitted(saved, [])
    saved = _with_members(saved, groups, options, new)

    old_shapes = {gain.path: gain.old_shape for gain in gains if gain.old_shape is not None}
    state = dict(saved.value["state"])
    restarted = []
    for index, members in enumerate(groups):
        keys = _keys_by_name(saved, index, members)
        for name, tensor in members:
            if name not in old_shapes or not isinstance(state.get(keys.get(name)), dict):
                continue
            own = state[keys[name]]
            starts = MOMENTS
            if own.keys() - MOMENTS.keys() - {"step"}:
                stepped = handler.stepped_optimizers()[0]
                starts = starts_of(stepped, options[index], tensor.ndim)
            grown = _Grown(tensor, old_shapes[name], starts)
            if grown.can_fit(own):
                state[keys[name]] = grown.fit(own, targets)
            else:
                del state[keys[name]]
                restarted.append(name)
    return Fitted(Saved({**saved.value, "state": state}, saved.metadata), restarted)


def _new_members(
    groups: list[list[Member]],
    metadata: ObjectMetadata,
    gains: Collection[Gain],
    patterns: KeyPatterns,
) -> set[str]:
    """Return the parameters that may start without state. Without names, only a model can tell."""
    absent = {gain.path for gain in gains if gain.old_shape is None}
    if not metadata.get("names"):
        return absent
    in_file = {name for names in metadata["names"] for name in names}
    unsaved = {name for members in groups for name, _ in members if name and name not in in_file}
    if None in in_file:
        return unsaved & absent
    return {name for name in unsaved if name in absent or patterns.matches(name)}


def _with_groups(
    saved: Saved, groups: list[list[Member]], options: list[dict[str, Any]], new: Collection[str]
) -> Saved:
    """Give it an empty group, with the script's options, for each that has only new members."""
    value, metadata = saved
    is_new = [bool(members) and all(name in new for name, _ in members) for members in groups]
    old = [index for index in range(len(groups)) if not is_new[index]]
    if not any(is_new) or len(old) != len(value["param_groups"]):
        return saved
    moved = dict(enumerate(old))
    notes = []
    for path, kind, detail in metadata.get("types", []):
        if path[:1] == ("param_groups",) and path[1:]:
            path = ("param_groups", moved[path[1]], *path[2:])
        notes.append((path, kind, detail))
    saved_groups = list(value["param_groups"])
    names = list(metadata.get("names", ()))
    dtypes = list(metadata.get("dtypes", ()))
    for index in range(len(groups)):
        if is_new[index]:
            own = {key: copied(each) for key, each in options_of(options[index]).items()}
            saved_groups.insert(index, {**to_plain(own, "optimizer")[0], "params": []})
            names.insert(index, [])
            dtypes.insert(index, [])
    changes: ObjectMetadata = {"types": notes}
    if metadata.get("names"):
        changes |= {"names": names, "dtypes": dtypes}
    fitted = with_groups_moved(metadata, moved) | changes
    return Saved({**value, "param_groups": saved_groups}, fitted)


def _with_members(
    saved: Saved, groups: list[list[Member]], options: list[dict[str, Any]], new: Collection[str]
) -> Saved:
    """Put each new parameter at its live position, under a key that leads to no state."""
    value, metadata = saved
    saved_groups = [dict(group) for group in value["param_groups"]]
    names = [list(each) for each in metadata.get("names", ())]
    dtypes = [list(each) for each in metadata.get("dtypes", ())]
    for index, group in enumerate(saved_groups):
        keys = list(group["params"])
        labels = list(group.get("param_names", ()))
        live_labels = options[index].get("param_names")
        for position, (name, tensor) in enumerate(groups[index]):
            if name not in new:
                continue
            keys.insert(position, name)
            labels.insert(position, live_labels[position] if live_labels else name)
            if names:
                names[index].insert(position, name)
                dtypes[index].insert(position, tensor.dtype)
        if "param_names" in group or (live_labels and len(labels) == len(keys)):
            group["param_names"] = labels
        group["params"] = keys
    changes: ObjectMetadata = {"names": names, "dtypes": dtypes} if names else {}
    return Saved({**value, "param_groups": saved_groups}, metadata | changes)


def _keys_by_name(saved: Saved, index: int, members: list[Member]) -> dict[str | None, object]:
    """Return the key of each parameter's state. Where a file has no names, it goes by position."""
    group = saved.value["param_groups"][index]
    if saved.metadata.get("names"):
        names = saved.metadata["names"][index]
    else:
        names = foreign_names(group, members)
    if not any(names):
        names = [name for name, _ in members]
    return dict(zip(names, group["params"], strict=False))


class _Grown(NamedTuple):
    """A parameter that has more rows than it had."""

    parameter: torch.Tensor
    old_shape: torch.Size
    starts: Mapping[object, Start]

    def can_fit(self, state: Mapping[object, object]) -> bool:
        """Tell whether each tensor of its state has one entry for each row, or for none."""
        for key, value in state.items():
            if isinstance(value, LazyTensor) and self._has_rows(key, value):
                continue
            if not all(map(self._is_of_no_row, find(value, LazyTensor))):
                return False
        return True

    def fit(self, state: Mapping[object, object], targets: Targets) -> dict[object, object]:
        """Return the state with longer tensors, whose first rows are filled with the weights."""
        fitted = dict(state)
        for key, old in state.items():
            if isinstance(old, LazyTensor) and self._has_rows(key, old):
                fresh = self._fresh(key, old)
                fitted[key] = targets.stream_part(old, fresh, first_rows(fresh, old))
        return fitted

    def _has_rows(self, key: object, value: LazyTensor) -> bool:
        if value.shape == self.old_shape:
            return key in self.starts
        # Adafactor has a value for each row. In a square matrix, only its key shows that.
        is_factor = value.shape in (self.old_shape[:-1], (*self.old_shape[:-1], 1))
        return is_factor and len(self.old_shape) > 1 and "col" not in str(key)

    def _is_of_no_row(self, value: LazyTensor) -> bool:
        columns = self.old_shape[1:]
        return value.shape in ((), (1,), columns, (1, *columns))

    def _fresh(self, key: object, old: LazyTensor) -> torch.Tensor:
        """Return that tensor of the state as it would be before the parameter's first step."""
        if old.shape == self.old_shape:
            start = self.starts[key]
            if not isinstance(self.parameter, ShardedTensor):  # so it can become the state itself
                return start(self.parameter.detach().to(old.dtype))
            return laid_out_like(self.parameter, old.dtype, lambda each: start(each.to(old.dtype)))
        shape = self.parameter.shape[0], *old.shape[1:]
        return torch.zeros(shape, dtype=old.dtype, device="cpu")
