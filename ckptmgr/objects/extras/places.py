"""The things that a checkpoint restores by other means. An extra only refers to them."""

from functools import cached_property

import torch
from torch import nn

from ckptmgr.index.shards import is_plain_dense
from ckptmgr.objects.claims import memory_of
from ckptmgr.objects.inner_optimizers import inner_optimizers, state_of
from ckptmgr.objects.internals import own_tensors, unsaved_names
from ckptmgr.objects.registry import Registry
from ckptmgr.objects.wrappers import parts, unwrap
from ckptmgr.serialization.walk import find

_LOWEST_ADDRESS = 1 << 24


class Places:
    """Names the registered objects, their layers and their weights, as they are now."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry

    def name_of(self, value: object) -> str | None:
        """Return a name that means the same at the next launch, or None for any other value."""
        return self._names.get(id(value))

    def name_at(self, address: object) -> str | None:
        """Return the name of what has this `id`, which scripts use as a key for a parameter."""
        if type(address) is not int or address < _LOWEST_ADDRESS:
            return None
        return self._names.get(address)

    def named(self, name: str) -> object | None:
        """Return what has a name."""
        return self._values.get(name)

    def is_registered(self, value: object) -> bool:
        """Tell whether a value has a handler of its own, or is the run's `args`."""
        return self.registry.is_registered(value) or value is self.registry.args

    def is_model(self, value: object) -> bool:
        """Tell whether a value is a registered module, with or without its wrappers."""
        bare = unwrap(value)
        return isinstance(bare, nn.Module) and self.registry.is_registered(bare)

    def is_borrowed(self, tensor: torch.Tensor) -> bool:
        """Tell whether a tensor lies in the memory of a weight, or of an optimizer's state."""
        if not is_plain_dense(tensor) or not tensor.numel():
            return False
        return memory_of(tensor) in self._memory

    @cached_property
    def _values(self) -> dict[str, object]:
        values: dict[str, object] = {}
        for name, handler in self.registry.handlers.items():
            if handler.bare is not None:
                values[name] = handler.bare
            if handler.module is None:
                for key, tensor in handler.parameters():
                    if tensor.requires_grad:  # a container's other tensors come and go
                        values[f"{name}.{key}"] = tensor
                continue
            for prefix, part in parts(handler.module):
                values[f"{name}.{prefix}"] = part
                for key, tensor in own_tensors(part):
                    if key not in unsaved_names(part):
                        values[f"{name}.{prefix}{key}"] = tensor
        return values

    @cached_property
    def _names(self) -> dict[int, str]:
        return {id(value): name for name, value in reversed(self._values.items())}

    @cached_property
    def _memory(self) -> set[object]:
        tensors = [value for value in self._values.values() if isinstance(value, torch.Tensor)]
        for handler in self.registry.handlers.values():
            if handler.optimizer is not None:
                for optimizer in (handler.optimizer, *inner_optimizers(handler.optimizer)):
                    tensors += find(list(state_of(optimizer).values()), torch.Tensor)
        return {memory_of(tensor) for tensor in tensors if is_plain_dense(tensor)}
