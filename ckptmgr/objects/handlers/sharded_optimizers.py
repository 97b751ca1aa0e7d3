"""Optimizers whose state is split over the ranks, stored as the bare model's would be."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from itertools import count
from typing import Any, Self

import torch
from torch.optim import Optimizer

from ckptmgr.errors import CheckpointError
from ckptmgr.index.paths import KeyPath
from ckptmgr.index.shards import ShardedTensor, as_sharded, copy_into, is_a, is_sharded, shards_of
from ckptmgr.index.tensors import is_flattened
from ckptmgr.objects.fsdp import Unflattened, owner_of
from ckptmgr.objects.handler import Registration, Watched
from ckptmgr.objects.handlers.optimizers import OptimizerHandler
from ckptmgr.objects.loads import Load, LoadContext, Mismatch
from ckptmgr.objects.metadata import Saved
from ckptmgr.objects.optimizer_groups import Member, options_of
from ckptmgr.objects.optimizer_loads import KeysOnHost, load_optimizer
from ckptmgr.objects.optimizer_state import ParameterState
from ckptmgr.objects.targets import Targets
from ckptmgr.serialization.lazy import LazyTensor, is_tensor
from ckptmgr.serialization.plain import map_tensors
from ckptmgr.serialization.walk import walk

_ByOwner = Mapping[int, list[ParameterState]]
"""By the id of a tensor that this rank steps, the state of each parameter that lies in it."""


class _StreamedShard(ShardedTensor):
    """One parameter's shard of a tensor that is to be optimizer state."""

    state: torch.Tensor

    @classmethod
    def into(cls, state: torch.Tensor, parameter: torch.Tensor) -> Self:
        if isinstance(parameter, Unflattened):
            shards = parameter.flat_range.shards(state)
        else:
            shards = shards_of(state)
        streamed = cls.of(parameter.shape, state.dtype, shards, rule=as_sharded(state).rule)
        streamed.state = state
        return streamed


class ShardedOptimizerHandler(OptimizerHandler):
    """A `ZeroRedundancyOptimizer`, or any optimizer over DTensors or FSDP1's parameters."""

    def __init__(self, registration: Registration) -> None:
        super().__init__(registration)
        if getattr(self.bare, "_overlap_with_ddp", False):
            raise CheckpointError(
                "With overlap_with_ddp=True, a ZeroRedundancyOptimizer does not give out its "
                "state. Turn that option off."
            )
        self._is_zero = _is_zero(self.bare)
        if self._is_zero:
            self._local = self.bare.optim
        self.is_partial = self._is_zero or any(map(is_flattened, _tensors_of(self._local)))

    @classmethod
    def takes(cls, registration: Registration) -> bool:
        if not super().takes(registration):
            return False
        if _is_zero(registration.bare):
            return True
        return any(
            is_sharded(each) or is_flattened(each) for each in _tensors_of(registration.bare)
        )

    def capture(self) -> Any:
        local = self._local.state_dict()
        keys = (key for group in local["param_groups"] for key in group["params"])
        by_owner = {}
        for tensor, key in zip(_tensors_of(self._local), keys, strict=True):
            by_owner[id(tensor)] = local["state"].get(key)
        numbers = count()
        state = {}
        groups = []
        for group, members in zip(self.optimizer.param_groups, self._groups(), strict=True):
            own_numbers = [next(numbers) for _ in members]
            groups.append({**options_of(group), "params": own_numbers})
            for number, member in zip(own_numbers, members, strict=True):
                held = by_owner.get(id(owner_of(member.tensor)))
                if held:
                    state[number] = map_tensors(held, None, partial(self._as_shard, member))
        return {**local, "state": state, "param_groups": groups}

    def watched(self) -> dict[KeyPath, Watched]:
        return {} if self._is_zero else super().watched()  # `capture` asks ZeRO's inner optimizer

    def bind(self, saved: Saved, targets: Targets) -> object:
        stepped = self._stepped()
        made: dict[tuple[int, object], torch.Tensor] = {}

        def bind(member: Member, key: object, value: object) -> object:
            owner = owner_of(member.tensor)
            if id(owner) not in stepped:
                return walk(value, LazyTensor, lambda _, tensor: targets.leave(tensor))
            if not is_sharded(member.tensor):
                return self._bind_value(targets, member, key, value)
            if not (isinstance(value, LazyTensor) and _is_shaped(member, key, value)):
                return value
            if (id(owner), key) not in made:
                live = self._local.state.get(owner, {}).get(key)
                made[id(owner), key] = _state_like(owner, value.dtype, live)
            return targets.stream(value, _StreamedShard.into(made[id(owner), key], member.tensor))

        return self._bind_each(saved, bind)

    def prepare(self, saved: Saved, context: LoadContext) -> Load:
        state_dict, states = self._match(saved, context.reshaped)
        stepped = self._stepped()
        by_owner: dict[int, list[ParameterState]] = defaultdict(list)
        for each in states:
            owner = owner_of(each.member.tensor)
            if id(owner) in stepped:
                by_owner[id(owner)].append(each._replace(state=each.state or {}))
        for together in by_owner.values():
            _check_together(together)
        on_host = saved.metadata.get("state_on_host")
        return Load(partial(self._load_shards, state_dict, by_owner, on_host))

    def _load_shards(
        self, saved: Mapping[str, Any], by_owner: _ByOwner, on_host: KeysOnHost
    ) -> None:
        local = self._local
        owners = _tensors_of(local)
        state = {}
        keeps_dtypes = []
        for number, owner in enumerate(owners):
            together = by_owner.get(id(owner))
            keeps_dtypes.append(not together or together[0].keeps_dtypes)
            if together and together[0].state:
                state[number] = _build_state(owner, together, local.state.get(owner, {}))
        numbers = count()
        groups = []
        for group, live in zip(saved["param_groups"], local.param_groups, strict=True):
            groups.append({**options_of(group), "params": [next(numbers) for _ in live["params"]]})
        state_dict = {**saved, "state": state, "param_groups": groups}
        load_optimizer(local, state_dict, keeps_dtypes, on_host)
        for outer, inner in zip(self.optimizer.param_groups, local.param_groups, strict=True):
            outer.update(options_of(inner))

    def _groups(self) -> list[list[Member]]:
        """Return the parameters of each group, with the bare model's in place of FSDP1's."""
        groups = super()._groups()
        if not any(is_flattened(member.tensor) for group in groups for member in group):
            return groups
        inside: dict[int, dict[int, tuple[int, Member]]] = defaultdict(dict)
        for position, (name, tensor) in enumerate(self.peers.inventory().parameters):
            if isinstance(tensor, Unflattened):  # a tied one comes up again
                placed = position, Member(name, tensor)
                inside[id(owner_of(tensor))].setdefault(id(tensor), placed)
        return [_unflattened_group(members, inside) for members in groups]

    def _stepped(self) -> set[int]:
        """Return the ids of the tensors of which this rank steps any elements."""
        return {id(tensor) for tensor in _tensors_of(self._local) if tensor.numel()}

    def _as_shard(self, member: Member, tensor: torch.Tensor, _: object) -> torch.Tensor:
        """Present a tensor of one parameter's state as a sharded one."""
        parameter = member.tensor
        if is_sharded(tensor) or not tensor.ndim:
            return tensor
        if not is_sharded(parameter):
            return as_sharded(tensor) if self._is_zero else tensor
        if isinstance(parameter, Unflattened) and tensor.shape == owner_of(parameter).shape:
            shards = parameter.flat_range.shards(tensor)
            return ShardedTensor.of(parameter.shape, tensor.dtype, shards)
        raise CheckpointError(
            f"{member.name} is sharded, and its state has a plain tensor of shape "
            f"{tuple(tensor.shape)} that may describe this rank's shard alone. Use an "
            "optimizer that keeps its state in DTensors, or shaped like the parameter."
        )


def _is_zero(optimizer: object) -> bool:
    return is_a(optimizer, "ZeroRedundancyOptimizer")


def _tensors_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def _unflattened_group(
    members: list[Member], inside: Mapping[int, Mapping[int, tuple[int, Member]]]
) -> list[Member]:
    """Replace each of FSDP1's tensors with the parameters `inside` it, which have positions."""
    placed: list[tuple[int, Member]] = []
    for member in members:
        if not is_flattened(member.tensor):
            placed.append((-1, member))
        elif id(member.tensor) in inside:
            placed += inside[id(member.tensor)].values()
        else:
            raise CheckpointError(
                "The optimizer holds shards of a module that is not registered. Register its "
                "FullyShardedDataParallel wrapper too."
            )
    if len(placed) > len(members):  # flat parameters: go by the bare model's order
        placed.sort(key=lambda item: item[0])
    return [member for _, member in placed]


def _is_shaped(member: Member, key: object, value: object) -> bool:
    """Tell whether a value of a parameter's state has one element for each of the parameter's."""
    return key != "step" and is_tensor(value) and value.shape == member.tensor.shape


def _check_together(together: list[ParameterState]) -> None:
    """Refuse state that the parameters inside one of FSDP1's tensors cannot share."""
    first = together[0]
    if not isinstance(first.member.tensor, Unflattened):
        return
    expected = _shared_part(first)
    for each in together[1:]:
        if _shared_part(each) != expected:
            raise Mismatch(
                f"{first.member.name} and {each.member.name} are one flat parameter here, but "
                "took different steps. Wrap the model with use_orig_params=True"
            )


def _shared_part(parameter: ParameterState) -> dict[object, object]:
    """Return the state that a flat parameter has only once, in a form that compares with `==`."""
    shared: dict[object, object] = {}
    for key, value in parameter.state.items():
        if _is_shaped(parameter.member, key, value):
            shared[key] = None
        elif isinstance(value, torch.Tensor) and value.ndim:
            name = parameter.member.name
            raise Mismatch(f"the state of {name} cannot be flattened as FSDP1 needs it")
        else:
            shared[key] = map_tensors(value, None, lambda tensor, _: tensor.tolist())
    return shared


def _state_like(owner: torch.Tensor, dtype: torch.dtype, live: object) -> torch.Tensor:
    """Return memory for one value of the state of a tensor that this rank steps."""
    if isinstance(live, torch.Tensor) and live.shape == owner.shape and live.dtype == dtype:
        return live
    if is_sharded(owner):
        return torch.empty_like(owner, dtype=dtype)
    return torch.zeros_like(owner, dtype=dtype)  # no parameter fills FSDP1's padding


def _build_state(
    owner: torch.Tensor, together: list[ParameterState], live: Mapping[object, object]
) -> dict[object, object]:
    """Return this rank's state for a tensor that it steps, in the `live` state's memory if any."""
    member, state, _ = together[0]
    if not is_sharded(member.tensor):
        return dict(state)
    built: dict[object, object] = {}
    for key, value in state.items():
        if not _is_shaped(member, key, value):
            built[key] = map_tensors(value, None, partial(_copy_for, owner))
        elif isinstance(value, _StreamedShard):
            built[key] = value.state
        elif type(value) is type(owner) and is_sharded(value):  # made for a parameter that grew
            built[key] = value
        else:
            target = _state_like(owner, value.dtype, live.get(key))
            for each in together:
                copy_into(_StreamedShard.into(target, each.member.tensor), each.state[key])
            built[key] = target
    return built


def _copy_for(owner: torch.Tensor, value: torch.Tensor, _: object) -> torch.Tensor:
    if not (is_sharded(owner) and value.ndim):
        return value.clone()  # FSDP1 has a copy of it for each flat parameter
    whole = owner.new_empty(value.shape, dtype=value.dtype)
    copy_into(whole, value)
    return whole
