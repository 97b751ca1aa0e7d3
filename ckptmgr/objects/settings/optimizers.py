"""The options of an optimizer's parameter groups."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from ckptmgr.objects.inner_optimizers import inner_optimizers, state_of
from ckptmgr.objects.loads import Action
from ckptmgr.objects.metadata import ObjectMetadata, Saved
from ckptmgr.objects.optimizer_groups import Group, options_of
from ckptmgr.objects.optimizer_loads import has_stock_step
from ckptmgr.objects.settings.base import Changes, Setting, Settings, Values, is_from_first_launch
from ckptmgr.objects.settings.values import (
    are_same,
    argument_names,
    as_number,
    copied,
    is_recordable,
    put_into,
    rescaled,
)

BASE_RATE = "initial_lr"
"""Where a scheduler leaves the rate that it scales. Without one, `lr` itself is the base rate."""
OF_SCHEDULERS = (BASE_RATE, "max_lr", "min_lr", "swa_lr", "max_momentum", "base_momentum")
"""The options that torch's schedulers add to a group as they are built."""

_OFTEN_SCHEDULED = ("lr", "momentum", "betas", "weight_decay")
# torch makes these at a parameter's first step alone, and only if the option is on by then.
_STATE_OF_OPTION = {
    "amsgrad": ("max_exp_avg_sq", "exp_avg_sq"),
    "centered": ("grad_avg", "square_avg"),
    "momentum": ("momentum_buffer", "square_avg"),
}


class _NewRate(NamedTuple):
    """A group's base rate before and after a change, and the rate that its load gave it."""

    old: object
    new: object
    loaded: object


def key_of(index: int, option: str) -> str:
    """Return the key of one group's option."""
    return f"param_groups[{index}].{option}"


def option_in(key: str) -> str:
    """Return the option that a key stands for."""
    return key.partition("].")[2]


def with_groups_moved(metadata: ObjectMetadata, moved: Mapping[int, int]) -> ObjectMetadata:
    """Return what a file records of an optimizer, with other positions for its groups."""
    prefixes = {key_of(old, ""): key_of(new, "") for old, new in moved.items()}

    def renamed(record: Values) -> Values:
        split = ((key.removesuffix(option_in(key)), option_in(key)) for key in record)
        return {prefixes.get(group, group) + name: record[group + name] for group, name in split}

    result = metadata.copy()
    result["settings"] = renamed(metadata.get("settings") or {})
    if "overruled" in metadata:
        result["overruled"] = renamed(metadata["overruled"])
    return result


def has_stepped(optimizer: object) -> bool:
    """Tell whether an optimizer has evidently trained. Some have state from the start."""
    owners = [optimizer, *inner_optimizers(optimizer)]
    for state in (state for owner in owners for state in state_of(owner).values()):
        if isinstance(state, dict) and state:
            return bool(as_number(state.get("step"))) or state.keys() == {"momentum_buffer"}
    groups = getattr(optimizer, "param_groups", ())
    tensors = (tensor for group in groups for tensor in group["params"])
    return any(tensor.is_leaf and tensor.grad is not None for tensor in tensors)


class OptimizerSettings(Settings):
    """A new base rate scales the saved rate. Any other changed option replaces the saved one."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        is_trained = has_stepped(optimizer)
        kinds = [type(each) for each in (optimizer, *inner_optimizers(optimizer))]
        self._arguments = {name for kind in kinds for name in argument_names(kind)}
        self._groups = [_recordable_options(group) for group in optimizer.param_groups]
        built = {}
        for index, group in enumerate(self._groups):
            for option, value in group.items():
                is_argument = self._is_argument(group, option, is_trained)
                built[key_of(index, option)] = Setting(value, is_argument)
        super().__init__(built, is_trained=is_trained)

    def record_in(self, saved: Saved) -> Values:
        record = dict(super().record_in(saved))
        if is_from_first_launch(saved):  # whose manager may have been built late in the schedule
            for index in range(len(self._groups)):
                if key_of(index, BASE_RATE) in record:
                    record.pop(key_of(index, "lr"), None)
                if key_of(index, "max_momentum") in record:
                    record.pop(key_of(index, "momentum"), None)
                    record.pop(key_of(index, "betas"), None)
        return record

    def latest_in(self, saved: Saved) -> Values:
        latest: dict[str, object] = {}
        groups = _groups_in(saved.value)
        added = self._added_by_training(saved, len(groups))
        for index, group in enumerate(groups):
            if index not in added:
                latest |= {key_of(index, name): each for name, each in options_of(group).items()}
        return latest

    def is_loaded(self, key: str, saved: Saved) -> bool:
        return True

    def may_be_scheduled(self, key: str) -> bool:
        return option_in(key) in _OFTEN_SCHEDULED

    def after_load(self, saved: Saved, applied: Changes, overruled: Changes) -> Action:
        groups = self.optimizer.param_groups
        known = {**self.record_in(saved), **{key: each.old for key, each in applied.items()}}
        latest = self.latest_in(saved)
        updates: list[dict[str, object]] = [{} for _ in groups]
        new_rates: list[_NewRate] = []
        for index, (group, own) in enumerate(zip(groups, self._groups, strict=False)):
            # An option that the script has gained is in no file, and a load drops it.
            update = {option: value for option, value in own.items() if option not in group}
            update |= {name: own[name] for name in own if key_of(index, name) in applied}
            update.pop("lr", None)
            rate = key_of(index, "lr")
            old = known.get(key_of(index, BASE_RATE), known.get(rate))
            new = own.get(BASE_RATE, own.get("lr"))
            # A wrapper's load may leave the groups alone.
            is_as_built = are_same(group.get("lr"), own.get("lr"))
            is_untouched = is_as_built and not are_same(latest.get(rate), own.get("lr"))
            has_new_rate = rate in applied or key_of(index, BASE_RATE) in applied
            if has_new_rate and not is_untouched:
                update |= _scaled_rates(group, old, new)
                new_rates.append(_NewRate(old, new, group.get("lr")))
            updates[index] = update
        for index in self._added_by_training(saved, len(groups)):
            updates[index] |= self._inherited_options(groups[index], applied)
            updates[index] |= _inherited_rates(groups[index], new_rates)
        return partial(self._update, updates)

    def _added_by_training(self, saved: Saved, count: int) -> list[int]:
        """Return the positions, among so many groups, of those that its script had not built."""
        recorded = {key.partition(".")[0] for key in self.record_in(saved)}
        if not recorded:
            return []
        return [index for index in range(count) if f"param_groups[{index}]" not in recorded]

    def _inherited_options(self, group: Group, applied: Changes) -> dict[str, object]:
        """Return the new value of each default that a group took when training added it."""
        defaults = getattr(self.optimizer, "defaults", {})
        update = {}
        for key, change in applied.items():
            option = option_in(key)
            is_default = option in defaults and are_same(defaults[option], change.new)
            if option != "lr" and is_default and are_same(group.get(option), change.old):
                update[option] = change.new
        return update

    def _is_argument(self, group: Group, option: str, is_trained: bool) -> bool:
        if option in OF_SCHEDULERS:
            return True
        if option == "lr" and BASE_RATE in group:
            return False
        if option not in self._arguments:
            return False
        default = getattr(self.optimizer, "defaults", {}).get(option)
        return not is_trained or (is_recordable(default) and are_same(default, group[option]))

    def _is_made_already(self, key: str, latest: Values, saved: Saved) -> bool:
        if option_in(key) == "lr" and not is_from_first_launch(saved):
            return False  # a plateau may have lowered it to the new base rate by chance
        return super()._is_made_already(key, latest, saved)

    def _update(self, updates: Sequence[Mapping[str, object]]) -> None:
        for group, update in zip(self.optimizer.param_groups, updates, strict=False):
            for option, value in update.items():
                group[option] = put_into(group.get(option), value)
            if update:
                self._fit_state(group, update)

    def _fit_state(self, group: Group, update: Mapping[str, object]) -> None:
        """Give each parameter's state what the changed options of torch's optimizers need."""
        for optimizer in (self.optimizer, *inner_optimizers(self.optimizer)):
            if not has_stock_step(optimizer):
                continue
            states = state_of(optimizer)
            for parameter in group["params"]:
                state = states.get(parameter)
                if isinstance(state, dict):
                    _fit_parameters_state(state, parameter, group, update)


def _recordable_options(group: Group) -> dict[str, object]:
    options = options_of(group).items()
    return {option: copied(value) for option, value in options if is_recordable(value)}


def _scaled_rates(group: Group, old: object, new: object) -> dict[str, object]:
    """Return a loaded group's rates, scaled by its new base rate over its old one."""
    if are_same(old, new):
        return {}
    return {name: rescaled(group[name], old, new) for name in ("lr", BASE_RATE) if name in group}


def _inherited_rates(group: Group, new_rates: Sequence[_NewRate]) -> dict[str, object]:
    """A group that training added follows one whose rate it took. A rate of its own is kept."""
    base = group.get(BASE_RATE, group.get("lr"))
    for old, new, loaded in new_rates:
        if are_same(base, old) or (BASE_RATE not in group and are_same(base, loaded)):
            return _scaled_rates(group, old, new)
    return {}


def _fit_parameters_state(
    state: dict[str, Any], parameter: torch.Tensor, group: Group, update: Mapping[str, object]
) -> None:
    for option, (needed, model) in _STATE_OF_OPTION.items():
        if option in update and group[option] and model in state and needed not in state:
            state[needed] = torch.zeros_like(state[model])
    if update.keys() & {"fused", "capturable"}:
        is_on_device = group.get("fused") or group.get("capturable")
        for key in ("step", "mu_product"):  # NAdam keeps the second beside the first
            if isinstance(state.get(key), torch.Tensor):
                state[key] = state[key].to(parameter.device if is_on_device else "cpu")


def _groups_in(state: object) -> list[Group]:
    groups = state.get("param_groups") if isinstance(state, Mapping) else None
    if not isinstance(groups, list):
        return []
    return [group for group in groups if isinstance(group, Mapping)]
