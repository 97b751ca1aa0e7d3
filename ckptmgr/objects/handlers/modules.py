"""Modules, saved under the bare model's keys."""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ckptmgr import devices
from ckptmgr.errors import join_truncated
from ckptmgr.index.paths import KeyPath
from ckptmgr.index.shards import copy_into, is_sharded
from ckptmgr.objects import module_loads
from ckptmgr.objects.comm_hooks import COMM_HOOK, hook_state
from ckptmgr.objects.deepspeed.parameters import whole_shape
from ckptmgr.objects.derived import derive_weights
from ckptmgr.objects.fsdp import drop_gathered, is_managed
from ckptmgr.objects.handler import Handler, Registration, Watched
from ckptmgr.objects.huggingface import Descriptions
from ckptmgr.objects.internals import own_tensors, unsaved_names
from ckptmgr.objects.loads import Action, Load, LoadContext, Mismatch, Turn, When
from ckptmgr.objects.metadata import Modes, ObjectMetadata, Saved
from ckptmgr.objects.modes import in_modes, modes_of
from ckptmgr.objects.module_checks import check_ties, differences
from ckptmgr.objects.module_state import (
    bare_parameters,
    captured_state,
    live_state,
    opened,
    own_state,
    sharded_in,
)
from ckptmgr.objects.module_tree import named_tensors
from ckptmgr.objects.module_undo import can_undo, undo_for_module
from ckptmgr.objects.packed import Unpacked, flattened, is_packed, unpack
from ckptmgr.objects.settings.averages import AverageSettings
from ckptmgr.objects.targets import Targets, can_stream
from ckptmgr.objects.wrappers import parts, unwrap
from ckptmgr.serialization.lazy import LazyTensor
from ckptmgr.serialization.plain import revive


class _CheckedState(NamedTuple):
    """A saved state dict that has passed the checks against a module."""

    unpacked: Unpacked
    shards: dict[str, torch.Tensor]
    """The module's sharded tensors."""
    has_own_load: bool
    reshapes: set[int]


class ModuleHandler(Handler):
    """A module, however it is wrapped."""

    turn = Turn.WEIGHTS

    def __init__(self, registration: Registration) -> None:
        super().__init__(registration)
        self.is_average = registration.keyword == "model_ema"
        self._given: nn.Module = registration.given
        self._descriptions = Descriptions()
        self._built_shapes: dict[str, torch.Size | None] = {}

    @classmethod
    def takes(cls, registration: Registration) -> bool:
        return isinstance(registration.bare, nn.Module)

    @classmethod
    def of(cls, module: nn.Module, name: str = "model") -> Self:
        """Return a handler for a module by itself, outside any registry."""
        return cls(Registration(name, module))

    @property
    def module(self) -> nn.Module:
        return self._given

    def parameters(self) -> Iterable[tuple[str, torch.Tensor]]:
        return bare_parameters(self.module)

    def members(self) -> list[str | None]:
        return list(live_state(self.module))

    def settings(self) -> AverageSettings | None:
        is_plain_copy = type(self.bare) is type(unwrap(self.peers.model()))
        if (self.is_average and not is_plain_copy) or hasattr(self.bare, "online_model"):
            return AverageSettings(self.bare)
        return None

    def watched(self) -> dict[KeyPath, Watched]:
        return {(): Watched(unwrap(self.module)), (COMM_HOOK,): Watched(hook_state(self.module))}

    def note_built(self) -> None:
        self._built_shapes = _shapes(self.module)
        self._descriptions.of(self.module)  # now, so that the first save need not

    def capture(self) -> Any:
        return captured_state(self.module)

    def describe(self) -> ObjectMetadata:
        metadata: ObjectMetadata = {"modes": modes_of(parts(self.module))}
        descriptions = self._descriptions.of(self.module)
        if descriptions:
            metadata["huggingface"] = descriptions
        return metadata

    def check_resumable(self, captured: Any) -> None:
        with opened(self.module) as root:
            if module_loads.has_own_load(root):
                return
            packed = tuple(f"{key}." for key, tensor in named_tensors(root) if is_packed(tensor))
            keys = [key for key in captured if not key.startswith(packed)]
            module_loads.check_loadable(root, keys)
        changed = self._changed_since_built(captured)
        if changed:
            raise Mismatch(
                f"{join_truncated(changed)} was added, removed or reshaped since the run began. "
                "Make that change before resume(), or give the module a load hook that makes it"
            )

    def bind(self, saved: Saved, targets: Targets) -> object:
        state = saved.value
        if not isinstance(state, dict):
            return state
        with opened(self.module) as root:
            live: dict[str, Any] = own_state(root)
            plainly_copied = module_loads.plainly_copied(root)
        has_shards = bool(sharded_in(live))
        sources: dict[int, set[int]] = defaultdict(set)
        for key in state.keys() & live.keys():
            sources[id(live[key])].add(id(state[key]))

        def target(value: LazyTensor, tensor: Any) -> object:
            if tensor is None:
                # It could fill the memory, only to be refused.
                return targets.leave(value) if has_shards else value
            if len(sources[id(tensor)]) == 1:  # or else the tied values must be compared
                if is_sharded(tensor) and tensor.shape == value.shape:
                    return targets.stream(value, tensor)
                if id(tensor) in plainly_copied and can_stream(value, tensor):
                    return targets.stream(value, tensor)
            return targets.shards_like(value, tensor)

        bound = copy.copy(state)
        for key, value in state.items():
            if isinstance(value, LazyTensor):
                bound[key] = target(value, live.get(key))
        return bound

    def prepare(self, saved: Saved, context: LoadContext) -> Load:
        if not isinstance(saved.value, Mapping):
            raise Mismatch(f"expected a state dict, found a {type(saved.value).__name__}")
        with opened(self.module) as root:
            fitted = _fit(root, saved)
            needs_trial = fitted.has_own_load and can_undo(root)
            if fitted.has_own_load and devices.exist():
                rest = fitted.unpacked.rest
                rest.update(module_loads.to_keep(root, saved, rest.keys()))
        modes = saved.metadata.get("modes")
        apply = partial(self._load, fitted, modes)
        is_streamed = any(id(value) in context.streamed for value in saved.value.values())
        if not needs_trial:
            load = Load(apply)
        elif is_streamed:  # until they are filled, such tensors are loaded with themselves
            load = Load(apply, When.REHEARSED, partial(self.make_undo, context.streamed))
        else:
            load = self.trial(apply)
        if is_streamed:  # a change of mode may change the weights, so it must come first
            load = replace(load, around=partial(in_modes, self.module, modes))
        return replace(load, reshapes=fitted.reshapes)

    def make_undo(self, spared: Collection[int] = ()) -> Action:
        return undo_for_module(self.module, spared)

    def _load(self, fitted: _CheckedState, modes: Modes | None) -> None:
        rest, taken, fills = fitted.unpacked
        with (
            in_modes(self.module, modes),
            opened(self.module) as root,
            module_loads.parameters_kept(root),
        ):
            # In place, so that no device holds a second copy. Load hooks still see them.
            for key, tensor in fitted.shards.items():
                copy_into(tensor, rest[key])
            for fill in fills:
                fill()
            state = module_loads.to_load(rest)
            state.update(fitted.shards)
            if fitted.has_own_load:
                left_over = module_loads.load_except(root, state, taken)
                if left_over.keys:
                    raise Mismatch(f"only one side has {join_truncated(left_over.keys)}")
            else:  # its keys are checked, and its `state_dict` may leave some out
                root.load_state_dict(state, strict=False)
        if fitted.shards:
            drop_gathered(self.module)
        else:
            derive_weights(self.module)

    def _changed_since_built(self, captured: Mapping[str, object]) -> list[str]:
        built = self._built_shapes
        now = _shapes(self.module)
        changed = []
        for key in captured:
            if key not in now:
                continue
            if key not in built or built[key] not in (None, now[key]):
                changed.append(key)
        removed = [key for key in built if key not in now and key not in captured]
        return changed + removed


def _fit(root: nn.Module, saved: Saved) -> _CheckedState:
    """Check a saved state dict against an opened module."""
    whole = own_state(root)
    live = flattened(whole)
    state = flattened(revive(saved.value, saved.metadata.get("types", []), live))
    check_ties(live, state)
    unpacked = unpack(whole, state)
    live = {key: value for key, value in live.items() if key in unpacked.rest or key not in state}
    shards = sharded_in(live)
    has_own_load = module_loads.has_own_load(root)
    found = differences(live, unpacked.rest)
    if not found:
        if not has_own_load:
            module_loads.check_loadable(root, unpacked.rest)
        return _CheckedState(unpacked, shards, has_own_load, reshapes=set())
    # Lazy layers or load hooks may accept it. A strict load that raises has already changed the
    # module, so only a copy can show that.
    if not shards:
        left_over = module_loads.load_into_copy(root, unpacked.rest, unpacked.taken)
        if left_over is not None and not left_over.keys:
            return _CheckedState(
                unpacked, shards, has_own_load, reshapes=set(map(id, whole.values()))
            )
    raise Mismatch("; ".join(found))


def _shapes(module: nn.Module) -> dict[str, torch.Size | None]:
    """Return the shape of each tensor that it saves, or None for a lazy one."""
    shapes: dict[str, torch.Size | None] = {}
    for prefix, part in parts(module):
        if is_managed(part):  # FSDP1's tensors come and go with its forward pass
            continue
        unsaved = unsaved_names(part)
        for name, tensor in own_tensors(part):
            if name not in unsaved:
                shapes[prefix + name] = None if is_lazy(tensor) else whole_shape(tensor)
    return shapes
