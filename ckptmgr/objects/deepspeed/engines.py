"""Finds DeepSpeed's engines among the objects, and gives access to what they hold."""

import inspect
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ckptmgr.errors import CheckpointError
from ckptmgr.index.shards import is_a
from ckptmgr.objects.deepspeed.parameters import is_loaded
from ckptmgr.objects.deepspeed.partitions import Partition, Piece, partitions_of
from ckptmgr.objects.deepspeed.support import TESTED, require_supported
from ckptmgr.objects.internals import forward_pre_hooks
from ckptmgr.objects.module_tree import all_modules, all_parameters

_HOOK = "DeepSpeedEngine._create_module_forward_pre_hook.<locals>._module_forward_pre_hook"
_LINKS = ("_hp_mapping", "_z3_optimizer")


class EngineView:
    """One of DeepSpeed's engines. Building this refuses one that is not supported."""

    def __init__(self, raw: Any) -> None:
        self.raw = raw
        """DeepSpeed's own object."""
        self.wrapper: Any = None
        """DeepSpeed's optimizer around torch's, if it has master weights."""
        self.optimizer: Optimizer | None = None
        """The optimizer that has the state. An engine for inference has none."""
        self.partitions: list[Partition] = []
        try:
            require_supported(raw)
            if raw.basic_optimizer is None:
                return
            self.optimizer = raw.optimizer
            if is_a(raw.optimizer, "DeepSpeedOptimizer"):
                self.wrapper = raw.optimizer
                self.optimizer = raw.optimizer.optimizer
                self.partitions = partitions_of(raw.optimizer)
        except AttributeError as error:
            raise CheckpointError(
                f"Cannot manage an engine of DeepSpeed {sys.modules['deepspeed'].__version__}, "
                f"which lacks {error.name}. Run: pip install 'deepspeed=={TESTED}.*'"
            ) from error

    @property
    def pieces(self) -> list[Piece]:
        """This rank's part of each parameter's master weights."""
        return [piece for partition in self.partitions for piece in partition.pieces]

    @property
    def is_flattened(self) -> bool:
        """Whether the optimizer steps flat tensors, and not a copy of each parameter."""
        return any(piece.is_flattened for piece in self.pieces)

    def has_optimizer(self, value: object) -> bool:
        """Tell whether an unwrapped object is this engine's optimizer, or was given as that."""
        if self.optimizer is None:
            return False
        return value is self.optimizer or value is self.raw.basic_optimizer

    def require_in_place(self) -> None:
        """Raise if the script has moved the engine's tensors away."""
        if getattr(self.wrapper, "offloaded_states", None):
            raise CheckpointError(
                "DeepSpeed's offload_states() has moved this engine's state. Call reload_states() "
                "first."
            )

    def drop_gathered(self) -> None:
        """Free the whole parameters that ZeRO-3 has kept, and would go on using."""
        if self.raw.zero_optimization_partition_weights():
            self.raw.optimizer.empty_partition_cache()

    def gather_persistent(self) -> None:
        """Make ZeRO-3's small parameters whole, as they are after a step. Every rank calls this."""
        if self.raw.zero_optimization_partition_weights():
            self.wrapper.checkpoint_event_epilogue()

    def drop_gradients(self) -> None:
        """Forget the gradients of a step that is under way."""
        self.raw.zero_grad()
        if self.wrapper is None:
            return
        self.wrapper.zero_grad()
        if not is_a(self.wrapper, "DeepSpeedZeroOptimizer"):
            return
        # Stages 1 and 2 do this only inside their step, when that has overflowed.
        self.wrapper._release_preflattened_grad_buffers()
        for sums in (self.wrapper.averaged_gradients, self.wrapper.all_grad_tensors):
            sums.update(dict.fromkeys(sums))
        if self.wrapper.cpu_offload:
            self.wrapper.reset_cpu_buffers()
            self.wrapper._offload_accumulated_param_ids.clear()
            self.wrapper._offload_partition_only_param_ids.clear()
            self.wrapper._offload_unpublished_param_ids.clear()

    @contextmanager
    def loading_optimizer(self) -> Iterator[None]:
        """Enclose a load of the optimizer, whose groups then list the `partitions`."""
        assert self.optimizer is not None
        groups = self.optimizer.param_groups
        before: list[list[torch.Tensor]] = [group["params"] for group in groups]
        for position, group in enumerate(groups):  # stage 3 leaves them empty between steps
            group["params"] = [each.tensor for each in self.partitions if each.group == position]
        try:
            yield
        finally:
            for group, tensors in zip(self.optimizer.param_groups, before, strict=True):
                group["params"] = tensors
        if is_a(self.wrapper, "DeepSpeedZeroOptimizer", "BF16_Optimizer"):
            # `safe_get_full_optimizer_state` goes through views of the old state.
            self.wrapper._hp_optimizer_states_linked = False
            if self.optimizer.state:
                self.wrapper._lazy_init_hp_params_optimizer_state()


def engines_in(module: nn.Module, known: Sequence[EngineView] = ()) -> list[EngineView]:
    """Return the engines that a module is, holds or is the model of, other than those `known`."""
    if not is_loaded():
        return []
    models = {id(engine.raw.module) for engine in known}
    found = []
    for part in all_modules(module):
        raw = part if is_a(part, "DeepSpeedEngine") else _engine_around(part)
        if raw is not None and id(raw.module) not in models:
            models.add(id(raw.module))
            found.append(EngineView(raw))
    return found


def require_engines(module: nn.Module, engines: Iterable[EngineView]) -> None:
    """Raise if some parameters have master weights in an engine that is not among these."""
    known = {id(each) for engine in engines for each in all_parameters(engine.raw)}
    for parameter in all_parameters(module):
        if _is_linked(parameter) and id(parameter) not in known:
            raise CheckpointError(
                "This module is part of a DeepSpeed engine's model, and the engine has its master "
                "weights. Pass the engine itself."
            )


def has_links(module: nn.Module) -> bool:
    """Tell whether ZeRO has marked any of a module's parameters as its own."""
    return is_loaded() and any(map(_is_linked, all_parameters(module)))


def _is_linked(parameter: torch.Tensor) -> bool:
    return any(vars(parameter).get(name) is not None for name in _LINKS)


def _engine_around(module: nn.Module) -> Any:
    """Return the engine whose model this is. Only the hook that it has left there leads to it."""
    for hook in reversed(forward_pre_hooks(module)):
        if getattr(hook, "__qualname__", None) == _HOOK:
            raw = inspect.getclosurevars(hook).nonlocals["self"]
            if raw.module is module:  # a copy of the model has the hook too
                return raw
    return None
