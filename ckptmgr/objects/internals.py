"""The private attributes of torch's modules, state dicts and tensors that have no public form.

A module's tables are returned as they are, so that a caller can change them. Those of a scripted
module are not real dicts: they have `items`, `values`, `in` and indexing, but no `get` or `|`.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TypeVar

import torch
from torch import nn

T = TypeVar("T")

Versions = Mapping[str, Mapping[str, object]]
"""What a state dict records of each module by its prefix, which load hooks use for conversions."""

MODULE_INTERNALS = vars(nn.Module()).keys()
"""The attributes that every module has."""


def own_parameters(module: nn.Module) -> dict[str, torch.Tensor | None]:
    """Return the table of a module's parameters, without its children's."""
    return module._parameters  # type: ignore[return-value]  # FSDP puts other tensors there


def own_buffers(module: nn.Module) -> dict[str, torch.Tensor | None]:
    """Return the table of a module's buffers, without its children's."""
    return module._buffers


def own_children(module: nn.Module) -> dict[str, nn.Module | None]:
    """Return the table of a module's children, in which one child may have several names."""
    return module._modules


def unsaved_names(module: nn.Module) -> Collection[str]:
    """Return the names of a module's own non-persistent buffers."""
    return module._non_persistent_buffers_set


def own_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield a module's own parameters and buffers, with their names."""
    for table in (own_parameters(module), own_buffers(module)):
        yield from ((name, tensor) for name, tensor in table.items() if tensor is not None)


def has_load_hooks(module: nn.Module) -> bool:
    """Tell whether hooks run before or after this one module is loaded."""
    return bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)


def forward_pre_hooks(module: nn.Module) -> list[Callable[..., object]]:
    """Return the hooks that run before this one module's forward pass."""
    return list(module._forward_pre_hooks.values())


def hooks_before_forward(module: nn.Module) -> Collection[object]:
    """Return the hooks that run before this one module's forward pass."""
    return module._forward_pre_hooks.values()


def hook_ids(module: nn.Module) -> tuple[int, ...]:
    """Return the ids of the hooks on this one module's forward and backward passes."""
    return (
        *module._forward_pre_hooks,
        *module._forward_hooks,
        *module._backward_pre_hooks,
        *module._backward_hooks,
    )


def key_loader(kind: type[nn.Module]) -> Callable[..., None]:
    """Return the method with which a class loads its own keys, and may convert old ones."""
    return kind._load_from_state_dict


def versions_of(state: object) -> Versions | None:
    """Return the versions that a state dict records, or None if it has no such record."""
    versions = getattr(state, "_metadata", None)
    return versions if isinstance(versions, Mapping) else None


def with_versions(values: Mapping[str, T], versions: Versions | None) -> OrderedDict[str, T]:
    """Return a new state dict that records `versions`."""
    state = OrderedDict(values)
    if versions is not None:
        vars(state)["_metadata"] = versions
    return state


def change_count(tensor: torch.Tensor) -> int:
    """Return a count that autograd raises at each change in place, if it keeps one."""
    return 0 if tensor.is_inference() else tensor._version
