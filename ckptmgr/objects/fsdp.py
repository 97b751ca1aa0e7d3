"""Presents a module under FSDP with the bare model's parameters, without any collective.

FSDP2's parameters are DTensors already. FSDP1 joins parameters into flat ones, and its own API for
undoing that gathers whole units on every device. So this reads FSDP1's records of the layout
instead.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from ckptmgr.errors import CheckpointError
from ckptmgr.index.boxes import Box
from ckptmgr.index.shards import Shard, ShardedTensor
from ckptmgr.index.tensors import is_flattened
from ckptmgr.objects.internals import own_children, own_parameters
from ckptmgr.objects.module_tree import all_modules

FLAT = "_flat_param"
"""The name under which FSDP1 registers a unit's joined parameters."""
WRAPPED = "_fsdp_wrapped_module"
"""The name under which FSDP1's wrapper holds its module."""
BOOKKEEPING = ("_is_fsdp_managed_module", "_fsdp_use_orig_params")
"""The attributes that FSDP gives the modules that it looks after."""
_FSDP2 = "torch.distributed.fsdp._fully_shard"


class FlatRange(NamedTuple):
    """The elements `start` to `end` of a parameter, which lie at `offset` in a rank's `owner`."""

    owner: torch.Tensor
    """What an optimizer is given: the flat parameter, or with `use_orig_params` a slice of it."""
    offset: int
    shape: torch.Size
    stride: Sequence[int]
    start: int
    end: int

    def shards(self, tensor: torch.Tensor) -> list[Shard]:
        """Return views of the parameter's share of a tensor that is shaped like `owner`."""
        if tensor.shape == self.shape and self.end - self.start == tensor.numel():
            return [Shard.whole(tensor)]
        # It was flattened in the order of its memory, which for channels-last is not row-major.
        order = sorted(range(len(self.shape)), key=lambda axis: -self.stride[axis])
        back = [order.index(axis) for axis in range(len(order))]
        shards = []
        at = self.offset
        for box in Box.whole([self.shape[axis] for axis in order]).runs(self.start, self.end):
            values = tensor[at : at + box.numel].view(box.sizes).permute(back)
            offsets = tuple(box.offsets[axis] for axis in back)
            shards.append(Shard(Box(offsets, tuple(values.shape)), values))
            at += box.numel
        return shards


class Unflattened(ShardedTensor):
    """Stands where a parameter stood before FSDP1 flattened it."""

    flat_range: FlatRange

    def shard_shapes(self) -> set[torch.Size]:
        return {self.flat_range.owner.shape} if self.span > 1 else set()


class Unreduced(NamedTuple):
    """Where FSDP2 adds up a parameter's whole gradient while it does not sync them."""

    record: Any

    def get(self) -> torch.Tensor | None:
        """Return this rank's sum so far."""
        gradient: torch.Tensor | None = self.record.unsharded_accumulated_grad
        if gradient is None and hasattr(self.record, "_unsharded_param"):
            gradient = self.record._unsharded_param.grad
        return gradient

    def set(self, gradient: torch.Tensor | None) -> None:
        """Have the next backward pass go on from a sum."""
        self.record.unsharded_accumulated_grad = gradient
        if hasattr(self.record, "_unsharded_param"):
            self.record._unsharded_param.grad = None

    def empty(self, dtype: torch.dtype) -> torch.Tensor:
        """Return memory for such a sum."""
        parameter = self.record.sharded_param
        return torch.empty(parameter.shape, dtype=dtype, device=parameter.device)


def unreduced_gradients(module: nn.Module | None) -> dict[int, Unreduced]:
    """Return that place for each of FSDP2's parameters in a tree, by the parameter's id."""
    library = sys.modules.get(_FSDP2)
    if module is None or library is None:
        return {}
    found = {}
    for part in all_modules(module):
        if not isinstance(part, library.FSDPModule):
            continue
        state = part._get_fsdp_state()
        # In older releases of torch, a module has at most one group.
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for group in filter(None, groups):
            found.update({id(each.sharded_param): Unreduced(each) for each in group.fsdp_params})
    return found


def flat_views(module: nn.Module) -> list[str]:
    """Return the names of those of a module's `views` that lie in a flat parameter."""
    if not is_managed(module):
        return []
    return [name for name, tensor in views(module).items() if is_flattened(tensor._base)]


def is_managed(module: nn.Module) -> bool:
    """Tell whether FSDP1 or FSDP2 looks after a module's own parameters."""
    return "_is_fsdp_managed_module" in vars(module)


def views(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return the plain tensors that FSDP1 leaves on a module in place of its parameters."""
    attributes = vars(module) if is_managed(module) else {}
    return {name: value for name, value in attributes.items() if isinstance(value, torch.Tensor)}


def owner_of(parameter: torch.Tensor) -> torch.Tensor:
    """Return what an optimizer is given for a parameter: itself, unless FSDP1 has flattened it."""
    return parameter.flat_range.owner if isinstance(parameter, Unflattened) else parameter


def is_trainable(parameter: torch.Tensor) -> bool:
    """Tell whether a parameter requires a gradient, or did before FSDP1 flattened it."""
    return owner_of(parameter).requires_grad


@contextmanager
def unflattened(module: nn.Module) -> Iterator[None]:
    """Put each parameter in its place, in its sharded form, for a moment."""
    parts = all_modules(module) if "torch.distributed.fsdp" in sys.modules else []
    if not any(map(is_managed, parts)):
        yield
        return
    _reshard_fsdp2(parts)
    before = [(own_parameters(part), dict(own_parameters(part))) for part in parts]
    try:
        flat_parameters = [own_parameters(part).pop(FLAT, None) for part in parts]
        handles = _handles(parts)
        for handle in handles:
            _unflatten(handle)
        _require_wrappers(parts, flat_parameters, handles)
        yield
    finally:
        for parameters, saved in before:
            parameters.clear()
            parameters.update(saved)


def drop_gathered(module: nn.Module) -> None:
    """Free the whole parameters that FSDP1 kept from a forward pass, and would go on using."""
    for handle in _handles(all_modules(module)):
        if hasattr(handle.flat_param, "_full_param_padded") and not handle.needs_unshard():
            handle.reshard(True)


def _reshard_fsdp2(parts: list[nn.Module]) -> None:
    # FSDP2 keeps its root whole after a forward pass. That root may lie above these modules, so
    # this goes through the hooks that would reshard it in the midst of `state_dict`.
    for part in parts:
        for hook in part._state_dict_pre_hooks.values():
            if str(getattr(hook, "__module__", "")).startswith(_FSDP2):
                hook(part, "", False)


def _require_wrappers(
    parts: list[nn.Module], flat_parameters: list[torch.Tensor | None], handles: list[Any]
) -> None:
    """Raise if some shard belongs to a wrapper that is not among these modules."""
    known = {id(handle.flat_param) for handle in handles}
    has_stray = any(each is not None and id(each) not in known for each in flat_parameters)
    shown = (tensor for part in parts for tensor in own_parameters(part).values())
    if has_stray or any(map(is_flattened, shown)):
        raise CheckpointError(
            "This module lies inside a FullyShardedDataParallel, and holds one shard of its "
            "parameters. Register the wrapper itself."
        )


def _handles(parts: list[nn.Module]) -> list[Any]:
    wrappers = (part for part in parts if WRAPPED in own_children(part))
    return [wrapper._handle for wrapper in wrappers if wrapper._handle]


def _unflatten(handle: Any) -> None:
    flat = handle.flat_param
    if any(extension is not None for extension in flat._param_extensions):
        raise CheckpointError("FSDP1 over tensor parallelism is not supported. Use fully_shard.")
    shard = getattr(flat, "_local_shard", flat).detach()
    for index, (name, home, _) in enumerate(flat._param_infos):
        flat_range = _flat_range(flat, index)
        span = handle.world_size if handle.uses_sharded_strategy else 1
        shards = flat_range.shards(shard)
        stand_in = Unflattened.of(flat_range.shape, shard.dtype, shards, span=span)
        if handle._use_orig_params:
            flat_range = flat_range._replace(owner=flat._params[index], offset=0)
        stand_in.flat_range = flat_range
        own_parameters(home)[name] = stand_in
    for name, home, _, first_name, first_home, _ in flat._shared_param_infos:
        own_parameters(home)[name] = own_parameters(first_home)[first_name]


def _flat_range(flat: Any, index: int) -> FlatRange:
    is_here, offset, count, start, _ = flat._shard_param_infos[index]
    shape = flat._shapes[index]
    stride = flat._strides[index]
    if not is_here:
        return FlatRange(flat, 0, shape, stride, start=0, end=0)
    return FlatRange(flat, offset, shape, stride, start, end=start + count)
