"""Lists the modules and tensors of a module tree, whatever its classes override.

torch's `parameters()` and the like call each other with keywords that an override may lack, and a
script may even have an attribute called `modules`. So these functions read torch's own tables.
"""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import nn

from ckptmgr.objects.internals import own_buffers, own_children, own_parameters
from ckptmgr.objects.overrides import accepts

_Table = Callable[[nn.Module], Mapping[str, torch.Tensor | None]]


def all_modules(root: nn.Module) -> list[nn.Module]:
    """Return each module of a tree once, wrappers included, in the order of `modules()`."""
    return list({id(module): module for _, module in _prefixed(root, "", ())}.values())


def named_parameters(root: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Return a tree's parameters, tied ones under each of their names."""
    return _named(root, "named_parameters", own_parameters)


def named_buffers(root: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Return a tree's buffers, tied ones under each of their names."""
    return _named(root, "named_buffers", own_buffers)


def named_tensors(root: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Return a tree's parameters and then its buffers, tied ones under each of their names."""
    return named_parameters(root) + named_buffers(root)


def all_parameters(root: nn.Module) -> list[torch.Tensor]:
    """Return each parameter of a tree once."""
    return list({id(tensor): tensor for _, tensor in named_parameters(root)}.values())


def all_tensors(root: nn.Module) -> list[torch.Tensor]:
    """Return each parameter and buffer of a tree once."""
    return list({id(tensor): tensor for _, tensor in named_tensors(root)}.values())


def _named(root: nn.Module, method: str, table: _Table) -> list[tuple[str, torch.Tensor]]:
    function = getattr(type(root), method)
    # A wrapper may list its tensors under the keys that its `state_dict` gives them.
    is_own = not getattr(function, "__module__", "").startswith("torch.")
    if is_own and accepts(function, "remove_duplicate"):
        return list(getattr(root, method)(remove_duplicate=False))
    found = []
    for prefix, module in _prefixed(root, "", ()):
        for name, tensor in table(module).items():
            if tensor is not None:
                found.append((prefix + name, tensor))
    return found


def _prefixed(
    module: nn.Module, prefix: str, parents: tuple[int, ...]
) -> Iterator[tuple[str, nn.Module]]:
    """Yield each module under every prefix that leads to it."""
    yield prefix, module
    parents = (*parents, id(module))
    for name, child in own_children(module).items():
        if child is not None and id(child) not in parents:
            yield from _prefixed(child, f"{prefix}{name}.", parents)
