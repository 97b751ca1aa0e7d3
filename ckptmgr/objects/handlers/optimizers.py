"""Optimizers, restored exactly: `load_state_dict` alone goes by position and casts the state."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ckptmgr import devices
from ckptmgr.errors import join_truncated
from ckptmgr.index.paths import KeyPath
from ckptmgr.index.shards import is_sharded
from ckptmgr.objects.frozen_members import with_frozen_as_in
from ckptmgr.objects.handler import Handler, Registration, Watched, dense_sizes
from ckptmgr.objects.homes import homes_of
from ckptmgr.objects.inner_optimizers import (
    copies_kept,
    has_own_load,
    inner_optimizers,
    optimizers_in,
    state_of,
)
from ckptmgr.objects.kinds import can_rebuild, is_code_or_object, packages_of
from ckptmgr.objects.loads import Action, Load, LoadContext, Mismatch
from ckptmgr.objects.metadata import ObjectMetadata, Saved
from ckptmgr.objects.optimizer_groups import (
    PER_PARAMETER,
    Group,
    Member,
    foreign_names,
    has_torchs_layout,
    options_of,
    saved_positions,
    without_parameters_state,
)
from ckptmgr.objects.optimizer_loads import has_stock_step, keys_on_host, load_optimizer
from ckptmgr.objects.optimizer_state import ParameterState, check_shapes
from ckptmgr.objects.own_loads import OwnLoad
from ckptmgr.objects.saved_values import (
    check_stock_class,
    own_copy,
)
from ckptmgr.objects.settings.optimizers import OptimizerSettings
from ckptmgr.objects.targets import Targets, can_stream
from ckptmgr.objects.walk import contents
from ckptmgr.serialization.lazy import LazyTensor
from ckptmgr.serialization.plain import revive, tensors_in
from ckptmgr.serialization.walk import find

# torch's optimizers supply these when a file is older than the option.
_LATER_OPTIONS = {
    "foreach",
    "fused",
    "maximize",
    "capturable",
    "differentiable",
    "decoupled_weight_decay",
}


class Matched(NamedTuple):
    """A saved state dict with its parameters in the live order, and each one's state."""

    state_dict: Mapping[str, Any]
    states: list[ParameterState]


class _MatchedGroup(NamedTuple):
    members: list[Member]
    positions: list[int]
    """Where the saved group has each of them."""


class OptimizerHandler(Handler):
    """A `torch.optim.Optimizer` with torch's own layout and load."""

    def __init__(self, registration: Registration) -> None:
        super().__init__(registration)
        self._local: Optimizer = self.bare
        """The optimizer that has this rank's state."""

    @classmethod
    def takes(cls, registration: Registration) -> bool:
        optimizer = registration.bare
        return isinstance(optimizer, Optimizer) and hasattr(optimizer, "param_groups")

    @property
    def optimizer(self) -> Optimizer:
        optimizer: Optimizer = self.bare
        return optimizer

    def members(self) -> list[str | None]:
        return [member.name for group in self._groups() for member in group]

    def stepped_optimizers(self) -> list[Optimizer]:
        return [self._local]

    def settings(self) -> OptimizerSettings:
        return OptimizerSettings(self.optimizer)

    def watched(self) -> dict[KeyPath, Watched]:
        found: dict[KeyPath, Watched] = {(): Watched(self.bare)}
        packages = packages_of(self.bare)
        for index, group in enumerate(self.optimizer.param_groups):
            for path, value in contents(options_of(group), is_code_or_object, enters_wanted=False):
                if not can_rebuild(type(value), packages):  # so it stays the script's
                    found["param_groups", index, *path] = Watched(value)
        return found

    def capture(self) -> Any:
        return self.optimizer.state_dict()

    def describe(self) -> ObjectMetadata:
        groups = self._groups()
        return {
            "class": type(self._local).__name__,
            "names": [[member.name for member in group] for group in groups],
            "dtypes": [[member.tensor.dtype for member in group] for group in groups],
        }

    def where_saved(self, value: Any) -> ObjectMetadata:
        if not (devices.exist() and has_torchs_layout(value)):
            return super().where_saved(value)
        metadata = super().where_saved(without_parameters_state(value))
        on_host = keys_on_host(self._local)
        if on_host is not None:
            metadata["state_on_host"] = on_host
        return metadata

    def expected_sizes(self, is_left_out: Callable[[torch.Tensor], bool]) -> dict[int, int]:
        optimizers = [self._local, *inner_optimizers(self._local)]
        states = [state for each in optimizers for state in state_of(each).values()]
        if states:
            return dense_sizes(tensor for _, tensor in tensors_in(states))
        # Its first step has yet to allocate them.
        tensors = (tensor for group in self.optimizer.param_groups for tensor in group["params"])
        trained = sum(each.nbytes for each in tensors if each.requires_grad and not is_lazy(each))
        return {id(self.optimizer): copies_kept(self._local) * trained}

    def bind(self, saved: Saved, targets: Targets) -> object:
        is_converted = any(path[:1] == ("state",) for path, _, _ in saved.metadata.get("types", []))
        if is_converted or has_own_load(self._local):
            return saved.value
        return self._bind_each(saved, partial(self._bind_value, targets))

    def prepare(self, saved: Saved, context: LoadContext) -> Load:
        return Load(self._loading(saved, context))

    def _bind_each(self, saved: Saved, bind: Callable[[Member, object, object], object]) -> object:
        """Return the saved value with `bind(member, key, value)` for each value of the state."""
        pairs = list(self._state_keys(saved))
        state = dict(saved.value["state"])
        on_host = saved.metadata.get("state_on_host", ())
        for member, number in pairs:
            values = saved.value["state"].get(number)
            if isinstance(values, dict):
                state[number] = dict(values)
                for key, value in values.items():
                    if key not in on_host or is_sharded(member.tensor):
                        state[number][key] = bind(member, key, value)
        return {**saved.value, "state": state}

    def _bind_value(self, targets: Targets, member: Member, key: object, value: object) -> object:
        parameter = member.tensor
        if not (isinstance(value, LazyTensor) and value.shape and can_stream(value, parameter)):
            return value
        live = self._local.state.get(parameter, {}).get(key)
        if can_stream(value, live) and live.dtype == value.dtype:
            return targets.stream(value, live)
        if devices.is_host(parameter):  # the memory that it is read into becomes the state
            return value
        return targets.stream(value, torch.empty_like(parameter, dtype=value.dtype))

    def _groups(self) -> list[list[Member]]:
        """Return the parameters of each group."""
        names = self.peers.inventory().names
        return [
            [Member(names.get(id(tensor)), tensor) for tensor in group["params"]]
            for group in self.optimizer.param_groups
        ]

    def _state_keys(self, saved: Saved) -> Iterator[tuple[Member, object]]:
        """Yield each parameter with the key of its state in `saved`."""
        saved = self._with_frozen_as_here(saved)
        for index, (members, positions) in enumerate(self._match_groups(saved)):
            keys = saved.value["param_groups"][index]["params"]
            for member, position in zip(members, positions, strict=True):
                yield member, keys[position]

    def _with_frozen_as_here(self, saved: Saved) -> Saved:
        frozen = self.peers.inventory().frozen_names
        return with_frozen_as_in(self._groups(), saved, frozen) if frozen else saved

    def _match_groups(self, saved: Saved) -> list[_MatchedGroup]:
        value, metadata = saved
        if not isinstance(value, Mapping) or not {"state", "param_groups"} <= value.keys():
            raise Mismatch("expected an optimizer's 'state' and 'param_groups'")
        groups = self._groups()
        count = len(value["param_groups"])
        if count != len(groups):
            reason = f"the file has {count} parameter groups, and the optimizer has {len(groups)}"
            if count > len(groups) and "extras" not in metadata:
                reason += ". If the run added groups, call add_param_group for them before resume()"
            raise Mismatch(reason)
        matched = []
        for index, members in enumerate(groups):
            group = value["param_groups"][index]
            self._check_class(group, metadata.get("class"))
            if metadata.get("names"):
                names = metadata["names"][index]
            else:
                names = foreign_names(group, members)
            live = [member.name for member in members]
            positions = saved_positions(index, len(group["params"]), names, live)
            matched.append(_MatchedGroup(members, positions))
        return matched

    def _match(self, saved: Saved, reshaped: Collection[int]) -> Matched:
        saved = self._with_frozen_as_here(saved)
        matched_groups = self._match_groups(saved)
        value = revive(self._placed(saved), saved.metadata.get("types", []))
        dtypes = saved.metadata.get("dtypes")
        # Any other optimizer may keep state of any shape under torch's names.
        is_stock = has_stock_step(self._local)
        states = []
        for index, (members, positions) in enumerate(matched_groups):
            group = value["param_groups"][index]
            for key in group.keys() & PER_PARAMETER:
                group[key] = [group[key][position] for position in positions]
            for member, position, key in zip(members, positions, group["params"], strict=True):
                state = value["state"].get(key)
                if is_stock and id(member.tensor) not in reshaped:
                    check_shapes(state, member.tensor, position, index)
                keeps_dtypes = not dtypes or dtypes[index][position] == member.tensor.dtype
                states.append(ParameterState(member, state, keeps_dtypes))
        return Matched(value, states)

    def _placed(self, saved: Saved) -> dict[str, Any]:
        """Return a state dict with each tensor at its home, apart from the parameters' state."""
        live = {"param_groups": self.optimizer.param_groups, "state": state_of(self.optimizer)}
        rest = own_copy(without_parameters_state(saved.value), live, home_of=homes_of(saved))
        return {**rest, "state": {**saved.value["state"], **rest["state"]}}

    def _loading(self, saved: Saved, context: LoadContext) -> Action:
        state_dict, states = self._match(saved, context.reshaped)
        keeps_dtypes = [each.keeps_dtypes for each in states]
        on_host = saved.metadata.get("state_on_host")
        return partial(load_optimizer, self.optimizer, state_dict, keeps_dtypes, on_host)

    def _check_class(self, group: Group, saved_class: str | None) -> None:
        name = type(self._local).__name__
        if saved_class == name:
            return
        lacking = self._lacking_options(group, saved_class)
        if lacking:
            raise Mismatch(
                f"it was saved by {saved_class or 'another optimizer'}, and lacks "
                f"{join_truncated(lacking)}, which {name} needs"
            )
        check_stock_class(torch.optim, name, saved_class)

    def _lacking_options(self, group: Group, saved_class: str | None) -> list[str]:
        return _lacking_options(self._local, group, may_be_older=saved_class is None)


class CustomOptimizerHandler(OptimizerHandler):
    """An optimizer with its own state layout, load or load hooks, so only a load can check it."""

    @classmethod
    def takes(cls, registration: Registration) -> bool:
        return super().takes(registration) and has_own_load(registration.bare)

    def stepped_optimizers(self) -> list[Optimizer]:
        innermost = [self._local, *inner_optimizers(self._local)][-1]
        return [innermost]

    def prepare(self, saved: Saved, context: LoadContext) -> Load:
        if self._has_torchs_layout() and has_torchs_layout(saved.value):
            load = self._loading(saved, context)
        else:
            self._check_names(saved.metadata)
            owned = {id(tensor) for tensor in find(saved.value, torch.Tensor)}
            load = partial(self._own_load().run, saved, homes_of(saved), owned)
        stateless = [each for each in optimizers_in(self.optimizer) if not state_of(each)]

        def apply() -> None:
            for each in stateless:  # what a trial has put there would be a second copy
                state_of(each).clear()
            load()

        if saved.metadata.get("class") == type(self._local).__name__:
            return self.trial(apply)
        return self.trial(partial(self._load_and_check_options, apply))

    def make_undo(self) -> Action:
        return self._own_load().make_undo()

    def _own_load(self) -> OwnLoad:
        return OwnLoad(self.optimizer, self.live_state, lends=True)

    def _load_and_check_options(self, load: Action) -> None:
        before = [set(group) for group in self.optimizer.param_groups]
        load()
        for had, group in zip(before, self.optimizer.param_groups, strict=False):
            lost = had.intersection(_lacking_options(self._local, group, may_be_older=True))
            if lost:
                raise Mismatch(f"the file lacks {join_truncated(sorted(lost))}")

    def _lacking_options(self, group: Group, saved_class: str | None) -> list[str]:
        if saved_class is None:  # its load may add them
            return []
        return super()._lacking_options(group, saved_class)

    def _has_torchs_layout(self) -> bool:
        state = self.capture()
        if not has_torchs_layout(state):
            return False
        return _sizes(state["param_groups"]) == _sizes(self.optimizer.param_groups)

    def _check_names(self, metadata: ObjectMetadata) -> None:
        """Refuse other parameters or another order, which its load would silently accept."""
        live = [[member.name for member in group] for group in self._groups()]
        saved = metadata.get("names") or live
        if len(saved) != len(live):
            raise Mismatch(
                f"the file has {len(saved)} parameter groups, and the optimizer has {len(live)}"
            )
        for index, names in enumerate(saved):
            positions = saved_positions(index, len(names), names, live[index])
            if positions != list(range(len(names))):
                raise Mismatch(f"parameter group {index} has another order in the file")


def _lacking_options(optimizer: Optimizer, group: Group, *, may_be_older: bool) -> list[str]:
    """Return the options that an optimizer needs, and that a saved group does not have."""
    needed = getattr(optimizer, "defaults", {}).keys() - _LATER_OPTIONS
    if may_be_older and needed - group.keys():
        group = {**group, "params": []}
        with suppress(Exception):  # `__setstate__` may supply what an older file lacks
            twin = object.__new__(type(optimizer))
            vars(twin).update(vars(optimizer))
            twin.__setstate__({"state": {}, "param_groups": [group]})
    return sorted(needed - group.keys())


def _sizes(groups: list[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]
