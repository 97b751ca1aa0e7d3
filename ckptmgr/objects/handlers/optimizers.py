"""Optimizers, restored exactly: `load_state_dict` alone goes by position and casts the state."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from ckptmgr import devices
from ckptmgr.errors import join_truncated
from ckptmgr.objects.handlers.base import Handler, check_stock_class, own_copy
from ckptmgr.objects.inner_optimizers import (
    copies_kept,
    groups_kept,
    has_own_load,
    nested,
    state_of,
)
from ckptmgr.objects.loads import Mismatch
from ckptmgr.objects.metadata import ObjectMetadata
from ckptmgr.objects.targets import Targets, can_stream
from ckptmgr.serialization.lazy import LazyTensor
from ckptmgr.serialization.plain import map_tensors, revive, to_plain

_SHAPED_LIKE_PARAMETER = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum")
# torch's optimizers supply these when a file is older than the option.
_LATER_OPTIONS = {"foreach", "fused", "maximize", "capturable", "differentiable"}
_LATER_OPTIONS |= {"decoupled_weight_decay"}
_ADD_GROUPS = ". If the run added groups, call add_param_group for them before resume()"

Parameters = Callable[[], Iterable[tuple[str, torch.Tensor]]]
"""Returns every registered parameter, named by its object and its key there."""


class Member(NamedTuple):
    """One of an optimizer's parameters. It has a name if a registered object owns it."""

    name: str | None
    tensor: torch.Tensor


class Entry(NamedTuple):
    """A parameter and its state in a file."""

    member: Member
    state: Any
    keeps_dtypes: bool
    """False if the model's dtype has changed. The state is then cast with it, as torch does."""


class OptimizerHandler(Handler):
    """A `torch.optim.Optimizer` with torch's own layout and load."""

    reshaped: Collection[int] = ()
    """The ids of the parameters whose shapes their module's load is about to change."""

    def __init__(self, optimizer: torch.optim.Optimizer, parameters: Parameters) -> None:
        self._optimizer = self._local = optimizer  # the one that was given; the one with the state
        self._parameters = parameters
        self._built = 0

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """The optimizer that was registered."""
        return self._optimizer

    def note_built(self) -> None:
        self._built = len(self._optimizer.param_groups)

    def check(self, captured: object) -> None:
        if (count := len(self._optimizer.param_groups)) != self._built:
            raise Mismatch(
                f"it has {count} parameter groups, and had {self._built} when the run began. "
                "Call add_param_group for the new ones before resume()"
            )

    @property
    def stepping(self) -> torch.optim.Optimizer:
        """The optimizer that has this rank's state."""
        return self._local

    def capture(self) -> Any:
        return self._optimizer.state_dict()

    def describe(self) -> ObjectMetadata:
        groups = self._members()
        return {
            "class": type(self._local).__name__,
            "names": [[member.name for member in group] for group in groups],
            "dtypes": [[member.tensor.dtype for member in group] for group in groups],
        }

    def live_state(self) -> list[object]:
        """Return each parameter's state, without running the hooks of `state_dict`."""
        return [state for each in nested(self._local) for state in state_of(each).values()]

    def trained(self) -> list[torch.Tensor]:
        """Return the parameters that it changes."""
        groups = self._optimizer.param_groups
        return [tensor for group in groups for tensor in group["params"] if tensor.requires_grad]

    def bytes_to_come(self) -> int:
        """Estimate the state that its first step will allocate."""
        if self.live_state():
            return 0
        copies = copies_kept(self._local)
        lazy = torch.nn.parameter.is_lazy
        return copies * sum(tensor.nbytes for tensor in self.trained() if not lazy(tensor))

    def settings(self) -> dict[str, object]:
        return {
            f"param_groups[{index}].{key}": value
            for index, group in enumerate(self._optimizer.param_groups)
            for key, value in group.items()
            if key not in ("params", "param_names")
        }

    def bind(self, saved: Any, metadata: ObjectMetadata, targets: Targets) -> Any:
        if has_own_load(self._local) or any(
            note[0][:1] == ("state",) for note in metadata.get("types", [])
        ):
            return saved
        state = {}
        for member, key in self._pairs(saved, metadata):
            if isinstance(values := saved["state"].get(key), dict):
                state[key] = {k: self._bound(member, k, v, targets) for k, v in values.items()}
        return {**saved, "state": {**saved["state"], **state}}

    def prepare(self, saved: object, metadata: ObjectMetadata) -> Callable[[], object]:
        return self._loader(*self._match(saved, metadata))

    def _bound(self, member: Member, key: object, value: object, targets: Targets) -> object:
        """Bind one value of a parameter's state. Host memory that is read becomes the state."""
        parameter = member.tensor
        if not (isinstance(value, LazyTensor) and value.shape and can_stream(value, parameter)):
            return value
        live = self._local.state.get(parameter, {}).get(key)
        if can_stream(value, live) and live.dtype == value.dtype:
            return targets.stream(value, live)
        if devices.is_host(parameter):
            return value
        return targets.stream(value, torch.empty_like(parameter, dtype=value.dtype))

    def _pairs(self, saved: Any, metadata: ObjectMetadata) -> Iterator[tuple[Member, object]]:
        """Yield each parameter with the key of its state in `saved`."""
        orders = self._orders(saved, metadata)
        for group, (members, order) in zip(saved["param_groups"], orders, strict=True):
            yield from zip(members, (group["params"][at] for at in order), strict=True)

    def _members(self) -> list[list[Member]]:
        names = {id(tensor): name for name, tensor in reversed(list(self._parameters()))}
        groups = self._optimizer.param_groups
        return [[Member(names.get(id(t)), t) for t in group["params"]] for group in groups]

    def _orders(
        self, saved: object, metadata: ObjectMetadata
    ) -> list[tuple[list[Member], list[int]]]:
        """Return each group's parameters, with their positions in the saved group."""
        if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
            raise Mismatch("expected an optimizer's 'state' and 'param_groups'")
        if len(saved["param_groups"]) != len(groups := self._members()):
            raise Mismatch(
                f"the file has {len(saved['param_groups'])} parameter groups, and the optimizer "
                f"has {len(groups)}" + _ADD_GROUPS * (len(saved["param_groups"]) > len(groups))
            )
        orders = []
        for index, (group, members) in enumerate(zip(saved["param_groups"], groups, strict=True)):
            self._check_kind(group, metadata.get("class"))
            names = metadata["names"][index] if metadata.get("names") else _names_in(group, members)
            live = [member.name for member in members]
            orders.append((members, _order(index, len(group["params"]), names, live)))
        return orders

    def _match(
        self, saved: Any, metadata: ObjectMetadata
    ) -> tuple[Mapping[str, object], list[Entry]]:
        """Return `saved` with its parameters in the live order, and each one's state."""
        orders = self._orders(saved, metadata)
        groups = own_copy(saved["param_groups"], [], self._optimizer.param_groups)
        saved = revive({**saved, "param_groups": groups}, metadata.get("types", []))
        entries = []
        # Any other optimizer may keep state of any shape under these names.
        is_stock = type(self._local).step.__module__.startswith("torch.optim.")
        for index, (members, order) in enumerate(orders):
            group = saved["param_groups"][index]
            for key in group.keys() & {"params", "param_names"}:
                group[key] = [group[key][position] for position in order]
            for position, key, member in zip(order, group["params"], members, strict=True):
                state, dtypes = saved["state"].get(key), metadata.get("dtypes")
                if is_stock and id(member.tensor) not in self.reshaped:
                    _check_shapes(state, member.tensor, f"parameter {position} of group {index}")
                same_dtype = not dtypes or dtypes[index][position] == member.tensor.dtype
                entries.append(Entry(member, state, same_dtype))
        return saved, entries

    def _loader(self, saved: Mapping[str, Any], entries: list[Entry]) -> Callable[[], object]:
        def load() -> None:
            if has_own_load(self._optimizer):  # it may change what it is given
                given = map_tensors(saved, None, lambda tensor, _: tensor)
            else:
                given = {**saved, "param_groups": [*map(_searchable, saved["param_groups"])]}
            with groups_kept(self._optimizer):
                self._optimizer.load_state_dict(given)
            for member, state, keeps_dtypes in entries:
                if state:
                    loaded = state_of(self._optimizer).get(member.tensor)
                    mend(loaded, state, member.tensor, keeps_dtypes)

        return load

    def _check_kind(self, group: Mapping[str, object], saved_class: str | None) -> None:
        name = type(self._local).__name__
        if saved_class != name and (lacking := self._lacking(group, saved_class)):
            raise Mismatch(
                f"it was saved by {saved_class or 'another optimizer'}, and lacks "
                f"{join_truncated(lacking)}, which {name} needs"
            )
        check_stock_class(torch.optim, name, saved_class)

    def _lacking(self, group: Mapping[str, object], saved_class: str | None) -> list[str]:
        """Return the options that it needs, and that a saved group does not have."""
        needed = getattr(self._local, "defaults", {}).keys() - _LATER_OPTIONS
        if saved_class is None and needed - group.keys():
            group = {**group, "params": []}
            with suppress(Exception):  # `__setstate__` may supply what an older file lacks
                twin = object.__new__(type(self._local))
                vars(twin).update(vars(self._local))
                twin.__setstate__({"state": {}, "param_groups": [group]})
        return sorted(needed - group.keys())


class CustomOptimizerHandler(OptimizerHandler):
    """An optimizer with its own state layout, load or load hooks, so only a load can check it.

    Its load runs twice: early, to see that it works, and again once the model has its weights.
    """

    checked = False

    @property
    def stepping(self) -> torch.optim.Optimizer:
        innermost: torch.optim.Optimizer = nested(self._local)[-1]
        return innermost

    def snapshot(self) -> Callable[[], object]:
        state, notes = to_plain(self.capture(), "state", {})
        return self._loader(own_copy(state, notes, None), [])  # its load may write in place

    def prepare(self, saved: object, metadata: ObjectMetadata) -> Callable[[], object]:
        if self._has_torchs_layout(self.capture()) and _is_torchs_layout(saved):
            load = super().prepare(saved, metadata)
        else:
            self._check_names(metadata)
            value = revive(saved, metadata.get("types", []))
            load = self._loader(value, [])

        def checked_load() -> None:
            before = [set(group) for group in self._optimizer.param_groups]
            load()
            if metadata.get("class") != type(self._local).__name__:
                for had, group in zip(before, self._optimizer.param_groups, strict=False):
                    if lost := had & {*OptimizerHandler._lacking(self, group, None)}:
                        raise Mismatch(f"the file lacks {join_truncated(sorted(lost))}")

        return checked_load

    def _lacking(self, group: Mapping[str, object], saved_class: str | None) -> list[str]:
        return super()._lacking(group, saved_class) if saved_class else []  # its load may add them

    def _has_torchs_layout(self, state: Any) -> bool:
        sizes = [len(group["params"]) for group in self._optimizer.param_groups]
        return _is_torchs_layout(state) and sizes == [
            len(g["params"]) for g in state["param_groups"]
        ]

    def _check_names(self, metadata: ObjectMetadata) -> None:
        """Refuse other parameters or another order, which its load would silently accept."""
        groups = [[member.name for member in group] for group in self._members()]
        if len(saved := metadata.get("names") or groups) != len(groups):
            raise Mismatch(
                f"the file has {len(saved)} parameter groups, and the optimizer has {len(groups)}"
            )
        for index, (names, live) in enumerate(zip(saved, groups, strict=True)):
            if _order(index, len(names), names, live) != [*range(len(live))]:
                raise Mismatch(f"parameter group {index} has another order in the file")


def _searchable(group: Mapping[str, Any]) -> Mapping[str, object]:
    """Give a group its `params` as a dict. torch's load searches a list in quadratic time."""
    keys = dict.fromkeys(group["params"])
    return {**group, "params": keys} if len(keys) == len(group["params"]) else group


def _names_in(group: Mapping[str, Any], members: list[Member]) -> list[str | None]:
    """Return the names that another tool gave a group's parameters, as the registry has them."""
    ours = {name.partition(".")[2]: name for name, _ in members if name}
    if all(isinstance(key, str) for key in group["params"]):  # as FSDP and DCP write them
        return [ours.get(key, key) for key in group["params"]]
    # torch's own are labels, which may come from outside a wrapper.
    labels = group.get("param_names") or [""]
    names = [ours.get(label) or ours.get(label.removeprefix("module.")) for label in labels]
    return names if all(names) else [None] * len(group["params"])


def _order(index: int, count: int, saved: list[str | None], live: list[str | None]) -> list[int]:
    """Return, for each live parameter of a group, its position in the saved group."""
    if count != len(live):
        raise Mismatch(
            f"parameter group {index} has {count} parameters in the file and {len(live)} here"
        )
    positions: dict[object, int] = {name: at for at, name in enumerate(saved) if name}
    known = positions.keys() & {*live}
    # Those that only one side has a name for go by their order among themselves.
    rest = (position for position, name in enumerate(saved) if name not in known)
    order = [positions[name] if name in known else next(rest) for name in live]
    pairs = zip(live, order, strict=True)
    if extra := [name for name, at in pairs if name and saved[at] not in (None, name)]:
        raise Mismatch(
            f"parameter group {index} holds {join_truncated(extra)} here, but not in the file"
        )
    return order


def _check_shapes(state: object, parameter: torch.Tensor, label: str) -> None:
    if not isinstance(state, Mapping) or torch.nn.parameter.is_lazy(parameter):
        return
    for key in filter(state.__contains__, _SHAPED_LIKE_PARAMETER):
        value = state[key]
        # Low-rank and factored optimizers reuse these keys, beside others that mark them.
        if isinstance(value, torch.Tensor) and value.shape != parameter.shape:
            if state.keys() <= {*_SHAPED_LIKE_PARAMETER, "step", "max_exp_avg_sq"}:
                raise Mismatch(
                    f"{label} is {tuple(parameter.shape)}, and its {key} in the file is "
                    f"{tuple(value.shape)}"
                )
            return


def mend(loaded: object, saved: object, parameter: torch.Tensor, keeps_dtypes: bool) -> None:
    """Undo the casts and layout changes that `load_state_dict` made to one parameter's state."""
    if keeps_dtypes:
        _undo_casts(loaded, saved, parameter.dtype)
    if not isinstance(loaded, dict) or torch.nn.parameter.is_lazy(parameter) or parameter.ndim < 2:
        return
    # A fused step pairs elements by their order in memory, which channels-last changes.
    for key, value in loaded.items():
        is_dense = type(value) is torch.Tensor and value.layout is parameter.layout is torch.strided
        if is_dense and value.shape == parameter.shape and value.stride() != parameter.stride():
            like = torch.empty_like(parameter, dtype=value.dtype, device=value.device)
            loaded[key] = like.copy_(value)


def _undo_casts(loaded: object, saved: object, dtype: torch.dtype) -> None:
    """Put back what torch cast to the parameter's dtype: fp32 master state, integers, strings."""

    def recast(value: torch.Tensor, current: object) -> torch.Tensor:
        return value.to(current.device) if isinstance(current, torch.Tensor) else value

    if not isinstance(loaded, dict) or not isinstance(saved, dict):
        return
    for key, value in saved.items():
        current: Any = loaded.get(key)
        if isinstance(value, torch.Tensor):
            # `step` is torch's to place: fused and capturable optimizers want it as they cast it.
            is_cast = isinstance(current, torch.Tensor) and value.dtype != current.dtype == dtype
            if key != "step" and is_cast and current.shape == value.shape:
                loaded[key] = recast(value, current)
        elif type(current) is type(value) and isinstance(value, Iterable):
            loaded[key] = map_tensors(value, current, recast)


def _is_torchs_layout(state: object) -> bool:
    if not isinstance(state, Mapping) or not isinstance(state.get("state"), Mapping):
        return False
    groups = state.get("param_groups")
    return isinstance(groups, list) and all(isinstance(g, dict) and "params" in g for g in groups)
