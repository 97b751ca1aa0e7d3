"""The tensors that all the registered objects hold together."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Protocol

import torch
from torch import nn

from ckptmgr import devices
from ckptmgr.index.shards import is_sharded
from ckptmgr.objects.claims import memory_of
from ckptmgr.objects.fsdp import is_trainable
from ckptmgr.objects.module_tree import all_tensors


class Holder(Protocol):
    """What an inventory asks of a handler."""

    name: str
    is_average: bool
    is_partial: bool

    @property
    def module(self) -> nn.Module | None: ...
    def parameters(self) -> Iterable[tuple[str, torch.Tensor]]: ...


class Inventory:
    """Answers questions about all the objects. Each answer is found once, so do not keep this."""

    def __init__(self, holders: Sequence[Holder] = ()) -> None:
        self._holders = holders

    @cached_property
    def parameters(self) -> list[tuple[str, torch.Tensor]]:
        """The tensors that an optimizer may hold, each named by its object and its key there."""
        return [
            (f"{name}.{key}", tensor)
            for name, own in self._parameters_by_holder.items()
            for key, tensor in own
        ]

    def parameters_of(self, name: str) -> list[tuple[str, torch.Tensor]]:
        """Return those of one object, by their keys there."""
        return self._parameters_by_holder.get(name, [])

    @cached_property
    def _parameters_by_holder(self) -> dict[str, list[tuple[str, torch.Tensor]]]:
        holders = (holder for holder in self._holders if not holder.is_average)
        return {holder.name: list(holder.parameters()) for holder in holders}

    @cached_property
    def names(self) -> dict[int, str]:
        """The first name of each of the `parameters`, by its id."""
        return {id(tensor): name for name, tensor in reversed(self.parameters)}

    @cached_property
    def frozen_names(self) -> set[str]:
        """The names of those `parameters` that require no gradient."""
        return {name for name, tensor in self.parameters if not is_trainable(tensor)}

    @cached_property
    def module_tensors(self) -> list[torch.Tensor]:
        """The parameters and buffers of every module."""
        modules = [holder.module for holder in self._holders]
        return [tensor for each in modules if each is not None for tensor in all_tensors(each)]

    @cached_property
    def is_sharded(self) -> bool:
        """Whether this rank holds only a part of some module or optimizer."""
        if any(holder.is_partial for holder in self._holders):
            return True
        return any(is_sharded(tensor) for _, tensor in self.parameters)

    @cached_property
    def holding_device(self) -> torch.device | None:
        """The first accelerator that holds any of the `parameters`."""
        return devices.holding(tensor for _, tensor in self.parameters)

    @cached_property
    def device(self) -> torch.device | None:
        """The accelerator that this process trains on. Asking does not start one."""
        return self.holding_device or devices.current()

    def is_in_a_module(self, value: object) -> bool:
        """Tell whether a value is a tensor that shares its memory with one of `module_tensors`."""
        return isinstance(value, torch.Tensor) and memory_of(value) in self._module_memory

    @cached_property
    def _module_memory(self) -> set[object]:
        return set(map(memory_of, self.module_tensors))
