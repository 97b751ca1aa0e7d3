"""The optimizer inside a DeepSpeed engine, stored as if it stepped the model's own parameters."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch

from ckptmgr.errors import CheckpointError
from ckptmgr.index.shards import ShardedTensor, copy_into, is_a, shards_of
from ckptmgr.objects.deepspeed.engines import EngineView
from ckptmgr.objects.deepspeed.partitions import Partition, Piece
from ckptmgr.objects.fsdp import Unflattened
from ckptmgr.objects.handler import Registration
from ckptmgr.objects.handlers.optimizers import OptimizerHandler
from ckptmgr.objects.inner_optimizers import copies_kept, groups_kept
from ckptmgr.objects.loads import Load, LoadContext, Mismatch
from ckptmgr.objects.metadata import Saved
from ckptmgr.objects.optimizer_groups import Group, Member, options_of
from ckptmgr.objects.optimizer_state import ParameterState, mend
from ckptmgr.objects.targets import Targets
from ckptmgr.serialization.lazy import LazyTensor, is_tensor

_State = dict[object, Any]


class _StreamedPiece(ShardedTensor):
    """One parameter's piece of a tensor that is to be a partition's state."""

    state: torch.Tensor


class _SavedPartition(NamedTuple):
    """A partition, and what a file has for each of its pieces."""

    partition: Partition
    states: list[ParameterState]


class FlatOptimizerHandler(OptimizerHandler):
    """An optimizer that steps DeepSpeed's flat partitions.

    A tensor of its state that has an element for each weight is divided among the parameters. The
    rest, such as the count of steps, is one value for all the parameters in a partition.
    """

    def __init__(self, registration: Registration) -> None:
        engine = _engine_of(registration)
        assert engine is not None
        super().__init__(replace(registration, given=engine.optimizer))
        self._engine = engine
        self._partitions = sorted(engine.partitions, key=lambda partition: partition.group)
        self._is_deepspeeds_adam = is_a(engine.optimizer, "FusedAdam", "DeepSpeedCPUAdam")
        self.is_partial = any(piece.span > 1 for piece in engine.pieces)

    @classmethod
    def takes(cls, registration: Registration) -> bool:
        engine = _engine_of(registration)
        return engine is not None and engine.is_flattened

    def expected_sizes(self, is_left_out: Callable[[torch.Tensor], bool]) -> dict[int, int]:
        trained = sum(piece.master().nbytes for piece in self._engine.pieces)
        return {id(self.optimizer): copies_kept(self.optimizer) * trained}

    def capture(self) -> Any:
        self._engine.require_in_place()
        state = {}
        groups = [self._as_torchs(group) for group in self.optimizer.param_groups]
        numbers = count()
        for partition in self._partitions:
            held = self._checked_state(partition)
            for piece in partition.pieces:
                number = next(numbers)
                groups[partition.group]["params"].append(number)
                if held:
                    state[number] = {key: _share_of(piece, held[key]) for key in held}
        return {"state": state, "param_groups": groups}

    def bind(self, saved: Saved, targets: Targets) -> object:
        pieces = {_place_of(piece.as_optimized()): piece for piece in self._engine.pieces}
        keys = _elementwise_keys(self._saved_states(saved))
        made: dict[tuple[int, object], torch.Tensor] = {}

        def bind(member: Member, key: object, value: object) -> object:
            if not isinstance(value, LazyTensor) or key not in keys:
                return value
            if value.shape != member.tensor.shape:
                return targets.leave(value)  # `prepare` says so
            piece = pieces[_place_of(member.tensor)]
            owner = piece.place.owner
            if (id(owner), key) not in made:
                made[id(owner), key] = self._memory_for(owner, key, value.dtype)
            state = made[id(owner), key]
            shards = shards_of(piece.view_of(state))
            streamed = _StreamedPiece.of(value.shape, state.dtype, shards, rule=piece.rule)
            streamed.state = state
            return targets.stream(value, streamed)

        return self._bind_each(saved, bind)

    def prepare(self, saved: Saved, context: LoadContext) -> Load:
        self._engine.require_in_place()
        state_dict, states = self._match(saved, context.reshaped)
        keys = _elementwise_keys([(each.member, each.state) for each in states])
        for each in states:
            _check_fits(each, keys)
        if self._is_deepspeeds_adam and "max_exp_avg_sq" in keys:
            raise Mismatch(f"it was saved with amsgrad, which {type(self.bare).__name__} lacks")
        in_order = iter(states)
        joined = [
            _SavedPartition(each, [next(in_order) for _ in each.pieces])
            for each in self._partitions
        ]
        return Load(partial(self._load_flat, state_dict["param_groups"], joined, keys))

    def _load_flat(
        self, saved_groups: list[Group], joined: list[_SavedPartition], keys: Collection[object]
    ) -> None:
        built = [self._build_state(each, keys) for each in joined]
        groups = []
        for saved, live in zip(saved_groups, self.optimizer.param_groups, strict=True):
            groups.append({**live, **self._as_own(saved), "params": []})
        for number, partition in enumerate(self._partitions):
            groups[partition.group]["params"].append(number)
        state = {number: each for number, each in enumerate(built) if each}
        with self._engine.loading_optimizer(), groups_kept(self.optimizer):
            self.optimizer.load_state_dict({"state": state, "param_groups": groups})
            for number, each in state.items():
                partition, states = joined[number]
                loaded = self.optimizer.state[partition.tensor]
                mend(loaded, each, partition.tensor, states[0].keeps_dtypes)

    def _build_state(self, joined: _SavedPartition, keys: Collection[object]) -> _State:
        """Return a partition's state. Its counts are those of the parameter that stepped most."""
        partition, states = joined
        saved: list[_State] = [each.state or {} for each in states]
        busiest = max(saved, key=lambda state: (bool(state), float(state.get("step", 0))))
        built: _State = {}
        for key, value in busiest.items():
            if key in keys:
                built[key] = self._joined_tensor(partition, key, value, saved)
            elif key == "step" and self._is_deepspeeds_adam:
                built[key] = int(value)
            else:
                built[key] = value.clone() if isinstance(value, torch.Tensor) else value
        return built

    def _joined_tensor(
        self, partition: Partition, key: object, sample: torch.Tensor, saved: list[_State]
    ) -> torch.Tensor:
        if isinstance(sample, _StreamedPiece):
            tensor = sample.state
        else:
            tensor = self._memory_for(partition.tensor, key, sample.dtype)
        for piece, state in zip(partition.pieces, saved, strict=True):
            value = state.get(key)
            if value is None:  # it has had no gradient, which to ZeRO is a gradient of zero
                for _, values in shards_of(piece.view_of(tensor)):
                    values.zero_()
            elif not isinstance(value, _StreamedPiece):
                copy_into(piece.view_of(tensor), value)
        return tensor

    def _memory_for(self, owner: torch.Tensor, key: object, dtype: torch.dtype) -> torch.Tensor:
        live = self.optimizer.state.get(owner, {}).get(key)
        if isinstance(live, torch.Tensor) and live.shape == owner.shape and live.dtype == dtype:
            return live
        return torch.zeros_like(owner, dtype=dtype)  # no parameter fills the padding

    def _groups(self) -> list[list[Member]]:
        named = reversed(self.peers.inventory().parameters)
        names = {_place_of(tensor): name for name, tensor in named}
        groups: list[list[Member]] = [[] for _ in self.optimizer.param_groups]
        for partition in self._partitions:
            for piece in partition.pieces:
                tensor = piece.as_optimized()
                groups[partition.group].append(Member(names.get(_place_of(tensor)), tensor))
        return groups

    def _saved_states(self, saved: Saved) -> list[tuple[Member, object]]:
        keys = list(self._state_keys(saved))
        return [(member, saved.value["state"].get(key)) for member, key in keys]

    def _checked_state(self, partition: Partition) -> _State:
        """Return a partition's state, with its single numbers on the host."""
        state = dict(self.optimizer.state.get(partition.tensor, {}))
        for key, value in state.items():
            if not isinstance(value, torch.Tensor) or value.shape == partition.tensor.shape:
                continue
            if value.ndim:
                raise CheckpointError(
                    f"Cannot save {self.name}: its {key} describes this rank's partition as a "
                    "whole. Under ZeRO, use an optimizer that treats each element by itself."
                )
            state[key] = value.cpu()
        return state

    def _as_torchs(self, group: Group) -> dict[str, Any]:
        """Return a group's options, with those that torch's Adam needs in order to load them."""
        options = options_of(group)
        if self._is_deepspeeds_adam:
            options["amsgrad"] = False
            options["decoupled_weight_decay"] = bool(self.bare.adam_w_mode)
        return {**options, "params": []}

    def _as_own(self, group: Group) -> dict[str, Any]:
        """Return a saved group's options, without what `_as_torchs` adds."""
        options = options_of(group)
        if self._is_deepspeeds_adam:
            options.pop("amsgrad", None)
            options.pop("decoupled_weight_decay", None)
        return options

    def _lacking_options(self, group: Group, saved_class: str | None) -> list[str]:
        lacking = super()._lacking_options(group, saved_class)
        if self._is_deepspeeds_adam:  # torch's Adam always corrects the bias
            return [option for option in lacking if option != "bias_correction"]
        return lacking


def _engine_of(registration: Registration) -> EngineView | None:
    for engine in registration.peers.engines():
        if engine.has_optimizer(registration.bare):
            return engine
    return None


def _place_of(tensor: torch.Tensor) -> object:
    """Return what all the stand-ins for one parameter's master weights have in common."""
    if isinstance(tensor, Unflattened):
        return id(tensor.flat_range)
    return id(tensor)


def _share_of(piece: Piece, value: object) -> object:
    if not isinstance(value, torch.Tensor):
        return value
    if value.shape == piece.place.owner.shape:
        return piece.view_of(value)
    return value.clone()  # torch's load would keep them tied, and count each step many times


def _elementwise_keys(states: list[tuple[Member, object]]) -> set[object]:
    """Return the keys of the tensors that are shaped like their parameters.

    For a parameter that is a single number, only the other parameters can tell.
    """
    telling = [(member, state) for member, state in states if member.tensor.ndim]
    keys = set()
    for member, state in telling or states:
        for key, value in _items(state):
            if key != "step" and is_tensor(value) and value.shape == member.tensor.shape:
                keys.add(key)
    return keys


def _check_fits(parameter: ParameterState, keys: Collection[object]) -> None:
    member, state, _ = parameter
    for key, value in _items(state):
        expected = member.tensor.shape if key in keys else ()
        if isinstance(value, torch.Tensor) and value.shape != expected:
            raise Mismatch(f"the {key} of {member.name} cannot be flattened as DeepSpeed needs it")


def _items(state: object) -> Iterator[tuple[object, Any]]:
    if isinstance(state, Mapping):
        yield from state.items()
