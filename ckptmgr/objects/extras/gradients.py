"""The gradients that no optimizer step has used yet, as in the midst of an accumulation."""

import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ckptmgr import devices
from ckptmgr.errors import CheckpointError
from ckptmgr.index.paths import KeyPath
from ckptmgr.index.shards import ShardedTensor, copy_into, is_sharded, shards_of
from ckptmgr.objects.extras.keys import (
    GRADIENT,
    UNREDUCED,
)
from ckptmgr.objects.extras.state_dicts import Sharded
from ckptmgr.objects.fsdp import Unflattened, Unreduced, owner_of, unreduced_gradients
from ckptmgr.objects.inner_optimizers import inner_optimizers
from ckptmgr.objects.internals import change_count
from ckptmgr.objects.loads import Action, Mismatch
from ckptmgr.objects.metadata import Extra
from ckptmgr.objects.targets import Targets
from ckptmgr.serialization.lazy import LazyTensor
from ckptmgr.serialization.plain import to_plain

Parameters = Mapping[str, torch.Tensor]
"""An object's parameters, each under its first key."""


class _Used(NamedTuple):
    gradient: "weakref.ref[torch.Tensor]"
    changes: int


class GradientWatch:
    """Notes at each step which gradients it has used. A step that goes unseen only costs room."""

    def __init__(self) -> None:
        self._optimizers: dict[int, Optimizer] = {}
        self._handles: list[RemovableHandle] = []
        self._used: dict[int, _Used] = {}

    def watch(self, optimizer: Optimizer) -> None:
        """Take the gradients that an optimizer has now as used, and follow its steps."""
        inner = inner_optimizers(optimizer)
        self._note([optimizer, *inner])
        if id(optimizer) in self._optimizers:
            return
        self._optimizers[id(optimizer)] = optimizer
        # A wrapper may be stepped at every batch, and step its inner optimizer less often.
        for each in inner or [optimizer]:
            with suppress(AttributeError):  # a wrapper that never ran torch's constructor
                hook = partial(self._after_step, weakref.ref(optimizer))
                self._handles.append(each.register_step_post_hook(hook))

    def detach(self) -> None:
        """Take the hooks off the optimizers."""
        self._optimizers.clear()
        while self._handles:
            self._handles.pop().remove()

    def unused(self) -> set[int]:
        """Return the ids of the optimizers' tensors whose gradients no step has used."""
        found = set()
        for tensor in _tensors_of(self._optimizers.values()):
            gradient = tensor.grad
            if gradient is None:
                continue
            if not self._is_as_used(tensor) or self._used[id(tensor)][1] != change_count(gradient):
                found.add(id(tensor))
        return found

    def are_zeroed(self, unused: set[int]) -> bool:
        """Tell whether some gradients have only been through `zero_grad(set_to_none=False)`."""
        tensors = [each for each in _tensors_of(self._optimizers.values()) if id(each) in unused]
        if not all(map(self._is_as_used, tensors)):
            return False
        gradients = [tensor.grad for tensor in tensors if tensor.grad is not None]
        if any(gradient.layout is not torch.strided for gradient in gradients):
            return False
        return not any(shard.values.any() for each in gradients for shard in shards_of(each))

    def note_zeroed(self, tensor: torch.Tensor) -> None:
        """Take a tensor's gradient for one that a step has used, and that was zeroed since."""
        if tensor.grad is not None:
            self._used[id(tensor)] = _Used(weakref.ref(tensor.grad), -1)

    def _is_as_used(self, tensor: torch.Tensor) -> bool:
        used = self._used.get(id(tensor))
        return used is not None and used.gradient() is tensor.grad

    def _after_step(self, outer: "weakref.ref[Optimizer]", stepped: Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling():
            optimizer = outer()
            self._note([stepped] if optimizer in (None, stepped) else [optimizer, stepped])

    def _note(self, optimizers: Iterable[Optimizer | None]) -> None:
        for tensor in _tensors_of(optimizers):
            gradient = tensor.grad
            if gradient is not None:
                self._used[id(tensor)] = _Used(weakref.ref(gradient), change_count(gradient))


def gradient_extras(
    parameters: Parameters,
    module: nn.Module | None,
    unused: set[int],
    sharded: Sharded,
    *,
    are_zeroed: bool,
) -> dict[KeyPath, Extra]:
    """Return the extras for one object's gradients, or raise if one cannot be stored."""
    extras: dict[KeyPath, Extra] = {}
    unreduced = unreduced_gradients(module)
    if not unused and not unreduced:
        return extras
    for key, parameter in parameters.items():
        gradient = unreduced[id(parameter)].get() if id(parameter) in unreduced else None
        if gradient is not None:
            extras[key, UNREDUCED] = {"kind": UNREDUCED, "value": _plain(key, gradient, sharded)}
        if id(owner_of(parameter)) not in unused:
            continue
        extras[key, GRADIENT] = {"kind": GRADIENT}
        if not are_zeroed:
            gradient = _as_parameters(parameter, owner_of(parameter).grad)
            extras[key, GRADIENT]["value"] = _plain(key, gradient, sharded)
    return extras


class GradientLoad:
    """Gives one object's parameters the gradients that a checkpoint has."""

    def __init__(self, parameters: Parameters, module: nn.Module | None) -> None:
        self._parameters = parameters
        self._unreduced = unreduced_gradients(module)
        self._memory: dict[object, torch.Tensor] = {}
        """By kind and id of a tensor that this rank steps, what is to be its gradient."""

    def bind(self, key: str, extra: Extra, targets: Targets) -> Extra:
        """Have only this rank's part of a gradient read, and straight into its device."""
        value = extra.get("value")
        if not isinstance(value, LazyTensor):
            return extra
        parameter = self._parameters.get(key)
        if parameter is None or parameter.shape != value.shape:
            return {**extra, "value": targets.leave(value)}
        if not is_sharded(parameter) and devices.is_host(parameter) and parameter.is_contiguous():
            return extra  # the memory that it is read into becomes the gradient
        return {
            **extra,
            "value": targets.stream(value, self._target(parameter, extra, value.dtype)),
        }

    def prepare(
        self, key: str, extra: Extra, streamed: Iterable[int], watch: GradientWatch
    ) -> Action:
        """Return the action that sets one gradient, or raise if it does not fit."""
        parameter = self._parameters.get(key)
        value = extra.get("value")
        if parameter is None or (value is not None and value.shape != parameter.shape):
            raise Mismatch("the parameter is gone, or has another shape")
        owner = owner_of(parameter)
        if extra["kind"] == UNREDUCED and id(parameter) not in self._unreduced:
            raise Mismatch("the parameter is no longer under fully_shard")

        def apply() -> None:
            if value is None:
                owner.grad = torch.zeros_like(owner)
                watch.note_zeroed(owner)
                return
            gradient = self._filled(parameter, extra, is_streamed=id(value) in streamed)
            if extra["kind"] == UNREDUCED:
                self._unreduced[id(parameter)].set(gradient)
            elif owner.numel():
                owner.grad = gradient.to(
                    getattr(owner, "grad_dtype", owner.dtype) or gradient.dtype
                )

        return apply

    def clear(self, unused: set[int]) -> None:
        """Drop what has been accumulated since the last step."""
        for parameter in self._parameters.values():
            if id(owner_of(parameter)) in unused:
                owner_of(parameter).grad = None
        for each in self._unreduced.values():
            each.set(None)

    def _filled(self, parameter: torch.Tensor, extra: Extra, *, is_streamed: bool) -> torch.Tensor:
        value: torch.Tensor = extra["value"]
        if not is_streamed:
            if not is_sharded(parameter) and (value.is_sparse or parameter.is_contiguous()):
                return value.to(parameter.device)
            copy_into(self._target(parameter, extra, value.dtype), value)
        return self._memory[extra["kind"], id(owner_of(parameter))]

    def _target(self, parameter: torch.Tensor, extra: Extra, dtype: torch.dtype) -> torch.Tensor:
        owner = owner_of(parameter)
        key = extra["kind"], id(owner)
        if key not in self._memory:
            unreduced: Unreduced | None = self._unreduced.get(id(parameter))
            if extra["kind"] == UNREDUCED and unreduced is not None:
                self._memory[key] = unreduced.empty(dtype)
            else:
                self._memory[key] = torch.zeros_like(owner, dtype=dtype)  # FSDP1 has padding
        return _as_parameters(parameter, self._memory[key])


def _as_parameters(parameter: torch.Tensor, gradient: torch.Tensor | None) -> torch.Tensor:
    """Return one parameter's part of a gradient that FSDP1 may have flattened."""
    assert gradient is not None
    if not isinstance(parameter, Unflattened):
        return gradient
    if gradient.shape != owner_of(parameter).shape:
        raise CheckpointError("under FSDP1, no_sync() keeps them where they cannot be put back")
    return ShardedTensor.of(parameter.shape, gradient.dtype, parameter.flat_range.shards(gradient))


def _plain(key: str, gradient: torch.Tensor, sharded: Sharded) -> object:
    if gradient.grad_fn is not None:
        gradient = gradient.detach()
    if sharded is not None and is_sharded(gradient):
        sharded.pop(id(gradient), None)  # the id of one that is gone may have been used again
    value, notes = to_plain(gradient, f"{key}.grad", sharded)
    if notes:
        raise CheckpointError(f"that of {key} is a {type(gradient).__name__}")
    return value


def _tensors_of(optimizers: Iterable[Optimizer | None]) -> list[torch.Tensor]:
    groups = (group for each in optimizers for group in getattr(each, "param_groups", ()))
    return [tensor for group in groups for tensor in group["params"] if tensor.is_leaf]
