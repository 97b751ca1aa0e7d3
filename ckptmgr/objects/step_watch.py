"""Tells whether training has moved on, cheaply enough to ask at every step."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ckptmgr.index.shards import is_plain_dense
from ckptmgr.index.tensors import bytes_of, flat_view, why_unsavable
from ckptmgr.objects.inner_optimizers import inner_optimizers, state_of
from ckptmgr.objects.internals import change_count
from ckptmgr.objects.module_tree import all_parameters
from ckptmgr.objects.registry import Registry

_SAMPLED = 4


class _StepHook:
    """Runs at each step of an optimizer."""

    def __init__(self) -> None:
        self.has_run = False

    def __call__(self, *_: object) -> None:
        self.has_run = True  # `torch.compile` would read a count, and compile again as it rose


class _StepEvidence(NamedTuple):
    """Where a step shows if it runs no hook."""

    optimizer: Optimizer | None
    weights: list[torch.Tensor]


class _TensorTrace(NamedTuple):
    """Enough of a tensor to show a change later. Taking it does not wait for a device."""

    tensor: torch.Tensor
    changes: int
    first_values: torch.Tensor | None
    """A fused step, or one through `.data`, leaves `changes` as it is."""


class StepWatch:
    """Has each optimizer report its steps, through torch's hooks.

    Some steps run no hook, such as those of a replayed CUDA graph or of a hand-written update. So
    an optimizer's own count is noted too. Without one, a few weights are, until a hook has run.
    """

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._names: set[str] = set()
        self._hook = _StepHook()
        self._has_hook_ever_run = False
        self._handles: list[RemovableHandle] = []
        self._watched: list[_StepEvidence] = []
        self._noted: list[object] = []

    def note(self) -> None:
        """Remember where training is now."""
        if self._names != self._registry.objects.keys():
            self._attach()
        self._has_hook_ever_run |= self._hook.has_run
        self._hook.has_run = False
        self._noted = list(self._read())

    def has_moved(self) -> bool:
        """Tell whether training has taken a step since the last `note`."""
        if self._hook.has_run:
            return True
        now = list(self._read())
        return len(now) != len(self._noted) or any(map(_differ, now, self._noted))

    def detach(self) -> None:
        """Take the hooks off the optimizers."""
        while self._handles:
            self._handles.pop().remove()

    def _attach(self) -> None:
        self.detach()
        self._names = set(self._registry.objects)
        self._watched = []
        for handler in self._registry.handlers.values():
            for optimizer in handler.stepped_optimizers():
                self._watch(optimizer)
        model = self._registry.model()
        if not self._watched and isinstance(model, nn.Module):
            self._watched.append(_StepEvidence(None, _ends(all_parameters(model))))

    def _watch(self, optimizer: Optimizer) -> None:
        for each in (optimizer, *inner_optimizers(optimizer)):
            with suppress(AttributeError):  # a wrapper that never ran torch's constructor
                # Both, since a step may be interrupted, and its closure may call the manager.
                self._handles.append(each.register_step_pre_hook(self._hook))
                self._handles.append(each.register_step_post_hook(self._hook))
        weights = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        self._watched.append(_StepEvidence(optimizer, _ends(weights)))

    def _read(self) -> Iterator[object]:
        for optimizer, weights in self._watched:
            state = next(iter(state_of(optimizer).values()), None)
            if isinstance(state, dict) and "step" in state:
                yield _read_count(state["step"])
            elif not self._has_hook_ever_run:
                yield from map(_mark, weights)


def _ends(weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return the first and the last of those that are trained, and the last of all."""
    ready = [tensor for tensor in weights if not nn.parameter.is_lazy(tensor)]
    trained = [tensor for tensor in ready if tensor.requires_grad]
    return [*trained[:1], *trained[-1:], *ready[-1:]]


def _read_count(step: object) -> object:
    if not isinstance(step, torch.Tensor):
        return step
    if step.is_cpu and step.ndim == 0:
        return step.item()
    return _mark(step)


def _mark(tensor: torch.Tensor) -> _TensorTrace:
    first_values = None
    if is_plain_dense(tensor) and not why_unsavable(tensor) and 0 not in tensor.stride():
        first_values = flat_view(tensor, min(tensor.numel(), _SAMPLED)).clone()
    return _TensorTrace(tensor, change_count(tensor), first_values)


def _differ(now: object, noted: object) -> bool:
    if not isinstance(now, _TensorTrace):
        return isinstance(noted, _TensorTrace) or now != noted
    if not isinstance(noted, _TensorTrace) or now.tensor is not noted.tensor:
        return True
    if now.changes != noted.changes:
        return True
    if now.first_values is None or noted.first_values is None:
        return False
    return bytes_of(now.first_values) != bytes_of(noted.first_values)
