"""Optimizers whose state is split over the ranks, stored as the bare model's would be."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import count
from typing import Any, Self

import torch

from ckptmgr.errors import CheckpointError
from ckptmgr.index.shards import ShardedTensor, as_sharded, copy_into, is_a, is_sharded, shards_of
from ckptmgr.index.tensors import is_flattened
from ckptmgr.objects.fsdp import Unflattened
from ckptmgr.objects.handlers.optimizers import Entry, Member, OptimizerHandler, Parameters, mend
from ckptmgr.objects.loads import Mismatch
from ckptmgr.objects.metadata import ObjectMetadata
from ckptmgr.objects.targets import Targets
from ckptmgr.serialization.lazy import LazyTensor, is_tensor
from ckptmgr.serialization.plain import map_tensors
from ckptmgr.serialization.walk import walk


def is_sharded_optimizer(optimizer: torch.optim.Optimizer) -> bool:
    """Tell whether a rank holds only some of an optimizer's state."""
    tensors = (tensor for group in optimizer.param_groups for tensor in group["params"])
    return _is_zero(optimizer) or any(is_sharded(t) or is_flattened(t) for t in tensors)


class _Streamed(ShardedTensor):
    """One parameter's shard of a tensor that is to be optimizer state."""

    state: torch.Tensor

    @classmethod
    def into(cls, state: torch.Tensor, member: Member) -> Self:
        parameter = member.tensor
        shards = (
            parameter.window.shards(state)
            if isinstance(parameter, Unflattened)
            else shards_of(state)
        )
        streamed = cls.of(parameter.shape, state.dtype, shards)
        streamed.state = state
        return streamed


class ShardedOptimizerHandler(OptimizerHandler):
    """A `ZeroRedundancyOptimizer`, or any optimizer over DTensors or FSDP1's parameters."""

    def __init__(self, optimizer: Any, parameters: Parameters) -> None:
        super().__init__(optimizer, parameters)
        if getattr(optimizer, "_overlap_with_ddp", False):
            raise CheckpointError(
                "With overlap_with_ddp=True, a ZeroRedundancyOptimizer does not give out its "
                "state. Turn that option off."
            )
        self._local = optimizer.optim if _is_zero(optimizer) else optimizer
        self.is_partial = _is_zero(optimizer) or any(map(is_flattened, self._own()))

    def capture(self) -> Any:
        local = self._local.state_dict()
        keys = (key for group in local["param_groups"] for key in group["params"])
        states = {id(t): local["state"].get(key) for t, key in zip(self._own(), keys, strict=True)}
        numbers, state, groups = count(), {}, []
        for live, members in zip(self._optimizer.param_groups, self._members(), strict=True):
            groups.append({**_options(live), "params": [next(numbers) for _ in members]})
            for number, member in zip(groups[-1]["params"], members, strict=True):
                if held := states.get(id(_owner(member))):
                    state[number] = map_tensors(held, None, self._showing(member))
        return {**local, "state": state, "param_groups": groups}

    def bind(self, saved: Any, metadata: ObjectMetadata, targets: Targets) -> Any:
        own, made = self._stepped(), dict[tuple[int, object], torch.Tensor]()

        def bound(member: Member, key: object, value: object) -> object:
            if id(owner := _owner(member)) not in own:
                return walk(value, LazyTensor, lambda _, tensor: targets.leave(tensor))
            if not is_sharded(member.tensor):
                return self._bound(member, key, value, targets)
            if not (isinstance(value, LazyTensor) and _is_shaped(member, key, value)):
                return value
            if (id(owner), key) not in made:
                live = self._local.state.get(owner, {}).get(key)
                made[id(owner), key] = _state_like(owner, value.dtype, live)
            return targets.stream(value, _Streamed.into(made[id(owner), key], member))

        state = {
            key: {name: bound(member, name, value) for name, value in values.items()}
            for member, key in self._pairs(saved, metadata)
            if isinstance(values := saved["state"].get(key), dict)
        }
        return {**saved, "state": {**saved["state"], **state}}

    def _members(self) -> list[list[Member]]:
        inside: dict[int, dict[int, tuple[int, Member]]] = defaultdict(dict)
        for position, (name, tensor) in enumerate(self._parameters()):
            if isinstance(tensor, Unflattened):  # a tied one comes up again
                member = Member(name, tensor)
                inside[id(_owner(member))].setdefault(id(tensor), (position, member))
        groups = []
        for members in super()._members():
            if any(is_flattened(m.tensor) and id(m.tensor) not in inside for m in members):
                raise CheckpointError(
                    "The optimizer holds shards of a module that is not registered. Register its "
                    "FullyShardedDataParallel wrapper too."
                )
            found = [
                [*inside[id(m.tensor)].values()] if is_flattened(m.tensor) else [(-1, m)]
                for m in members
            ]
            ranked = [item for items in found for item in items]
            if len(ranked) > len(members):  # flat parameters: go by the bare model's order
                ranked.sort(key=lambda item: item[0])
            groups.append([member for _, member in ranked])
        return groups

    def _loader(self, saved: Mapping[str, Any], entries: list[Entry]) -> Callable[[], object]:
        by_owner: dict[int, list[Entry]] = defaultdict(list)
        for entry in self._held(entries):
            by_owner[id(_owner(entry.member))].append(entry)
        for together in by_owner.values():
            _check_together(together)

        def load() -> None:
            own, numbers = self._own(), count()
            state = {
                number: _build(tensor, by_owner[id(tensor)], self._local.state.get(tensor, {}))
                for number, tensor in enumerate(own)
                if id(tensor) in by_owner and by_owner[id(tensor)][0].state
            }
            groups = [
                {**_options(group), "params": [next(numbers) for _ in live["params"]]}
                for group, live in zip(saved["param_groups"], self._local.param_groups, strict=True)
            ]
            self._local.load_state_dict({**saved, "state": state, "param_groups": groups})
            for number, built in state.items():
                tensor = own[number]
                mend(self._local.state[tensor], built, tensor, by_owner[id(tensor)][0].keeps_dtypes)
            pairs = zip(self._optimizer.param_groups, self._local.param_groups, strict=True)
            for outer, inner in pairs:
                outer.update(_options(inner))

        return load

    def _own(self) -> list[torch.Tensor]:
        """Return the tensors that this rank steps."""
        return [tensor for group in self._local.param_groups for tensor in group["params"]]

    def _stepped(self) -> set[int]:
        return {id(tensor) for tensor in self._own() if tensor.numel()}

    def _held(self, entries: list[Entry]) -> Iterator[Entry]:
        own = self._stepped()
        return (e._replace(state=e.state or {}) for e in entries if id(_owner(e.member)) in own)

    def _showing(self, member: Member) -> Callable[[torch.Tensor, object], torch.Tensor]:
        """Return a function that presents a tensor of this parameter's state as a sharded one."""
        parameter = member.tensor

        def show(tensor: torch.Tensor, _: object) -> torch.Tensor:
            if is_sharded(tensor) or not tensor.ndim:
                return tensor
            if not is_sharded(parameter):
                return as_sharded(tensor) if _is_zero(self._optimizer) else tensor
            if isinstance(parameter, Unflattened) and tensor.shape == parameter.window.owner.shape:
                return ShardedTensor.of(
                    parameter.shape, tensor.dtype, parameter.window.shards(tensor)
                )
            raise CheckpointError(
                f"{member.name} is sharded, and its state has a plain tensor of shape "
                f"{tuple(tensor.shape)} that may describe this rank's shard alone. Use an "
                "optimizer that keeps its state in DTensors, or shaped like the parameter."
            )

        return show


def _is_zero(optimizer: object) -> bool:
    return is_a(optimizer, "ZeroRedundancyOptimizer")


def _options(group: Mapping[str, object]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _owner(member: Member) -> torch.Tensor:
    return member.tensor.window.owner if isinstance(member.tensor, Unflattened) else member.tensor


def _is_shaped(member: Member, key: object, value: Any) -> bool:
    return key != "step" and is_tensor(value) and value.shape == member.tensor.shape


def _check_together(entries: list[Entry]) -> None:
    """Refuse state that the parameters inside one of FSDP1's tensors cannot share."""

    def rest(entry: Entry) -> dict[Any, Any]:
        member, state, _ = entry
        result = {k: None if _is_shaped(member, k, v) else v for k, v in state.items()}
        if any(isinstance(value, torch.Tensor) and value.ndim for value in result.values()):
            raise Mismatch(f"the state of {member.name} cannot be flattened as FSDP1 needs it")
        return dict(map_tensors(result, None, lambda tensor, _: tensor.tolist()))

    first = entries[0]
    for entry in entries if isinstance(first.member.tensor, Unflattened) else ():
        if rest(entry) != rest(first):
            raise Mismatch(
                f"{first.member.name} and {entry.member.name} are one flat parameter here, but "
                "took different steps. Wrap the model with use_orig_params=True"
            )


def _state_like(owner: torch.Tensor, dtype: torch.dtype, live: object) -> torch.Tensor:
    """Return memory for one value of the state of a tensor that this rank steps."""
    if isinstance(live, torch.Tensor) and (live.shape, live.dtype) == (owner.shape, dtype):
        return live
    return (torch.empty_like if is_sharded(owner) else torch.zeros_like)(owner, dtype=dtype)


def _build(
    owner: torch.Tensor, entries: list[Entry], live: Mapping[object, object]
) -> dict[Any, object]:
    """Return this rank's state for a tensor that it steps, in the `live` state's memory if any."""
    member, state, _ = entries[0]

    def own(value: torch.Tensor, _: Any) -> torch.Tensor:
        if not (is_sharded(owner) and value.ndim):
            return value.clone()  # FSDP1 has a copy of it for each flat parameter
        whole = owner.new_empty(value.shape, dtype=value.dtype)
        copy_into(whole, value)
        return whole

    def build(key: object, value: Any) -> Any:
        if not (is_sharded(member.tensor) and _is_shaped(member, key, value)):
            return map_tensors(value, None, own) if is_sharded(member.tensor) else value
        if isinstance(value, _Streamed):
            return value.state
        target = _state_like(owner, value.dtype, live.get(key))
        for entry in entries:
            copy_into(_Streamed.into(target, entry.member), entry.state[key])
        return target

    return {key: build(key, value) for key, value in state.items()}
