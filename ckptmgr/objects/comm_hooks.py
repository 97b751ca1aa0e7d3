"""DDP's communication hooks, whose state no state dict holds."""

from itertools import chain
from typing import cast

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ckptmgr.objects.internals import own_children
from ckptmgr.objects.module_tree import all_modules, all_parameters
from ckptmgr.objects.wrappers import unwrap

COMM_HOOK = "comm_hook"
"""What the path of a hook's state begins with."""


def hook_state(module: nn.Module) -> object:
    """Return what `register_comm_hook` was given as its state, or None."""
    ddp = _ddp_around(module)
    if ddp is None or not ddp._comm_hooks:
        return None
    _, state = ddp._comm_hooks[0]
    return state


def bucket_contents(module: nn.Module) -> list[list[int]]:
    """Return the positions in the model of the parameters in each of DDP's buckets."""
    ddp = _ddp_around(module)
    if ddp is None:
        return []
    positions = {id(tensor): position for position, tensor in enumerate(all_parameters(ddp))}
    buckets = ddp.reducer._get_zeros_like_grad_buckets()
    return [[positions[id(tensor)] for tensor in bucket.parameters()] for bucket in buckets]


def can_lay_out(module: nn.Module, contents: list[list[int]]) -> bool:
    """Tell whether `lay_out` has a chance, and would have no effect but on the hook's state."""
    ddp = _ddp_around(module)
    if ddp is None or ddp.find_unused_parameters or ddp.static_graph or ddp._has_rebuilt_buckets:
        return False
    now = bucket_contents(ddp)
    if sorted(chain(*now)) != sorted(chain(*contents)):
        return False
    if any(getattr(part, "sparse", False) is True for part in all_modules(ddp)):
        return False
    parameters = all_parameters(ddp)
    return all(_has_a_plain_gradient(parameters[position]) for position in chain(*now))


def lay_out(module: nn.Module, contents: list[list[int]]) -> None:
    """On every rank together, give DDP the buckets that it had. The hook runs once, on zeros.

    DDP fills its buckets in the order in which the gradients of its first backward pass came.
    """
    ddp = _ddp_around(module)
    assert ddp is not None
    parameters = all_parameters(ddp)
    in_order = [parameters[position] for position in chain(*contents)]
    before = [parameter.grad for parameter in in_order]
    for parameter in in_order:
        parameter.grad = None
    with torch.enable_grad():
        sums = [parameter.sum() for parameter in reversed(in_order)]  # autograd goes backwards
        ddp.reducer.prepare_for_forward()
        ddp.reducer.prepare_for_backward([])
        torch.autograd.backward(sums, [torch.zeros_like(each) for each in sums])
    for parameter, gradient in zip(in_order, before, strict=True):
        parameter.grad = gradient
    ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()


def _has_a_plain_gradient(parameter: torch.Tensor) -> bool:
    """A hook on a gradient may be an optimizer's step."""
    has_hooks = parameter._backward_hooks or parameter._post_accumulate_grad_hooks
    has_optimizer = hasattr(parameter, "_in_backward_optimizers")
    return parameter.requires_grad and not has_hooks and not has_optimizer


def _ddp_around(module: nn.Module) -> DistributedDataParallel | None:
    """Look among the wrappers at the top."""
    bare = unwrap(module)
    while module is not bare and not isinstance(module, DistributedDataParallel):
        children = own_children(module).values()
        module = cast(nn.Module, next((each for each in children if unwrap(each) is bare), bare))
    return module if isinstance(module, DistributedDataParallel) else None
