"""What DDP and FSDP say about how a module's tensors relate between the ranks."""

from collections.abc import Collection

import torch
import torch.distributed as dist
from torch import nn

from ckptmgr.index.shards import is_a, is_sharded
from ckptmgr.objects.fsdp import is_managed
from ckptmgr.objects.module_state import live_state
from ckptmgr.objects.module_tree import all_modules, all_parameters, named_buffers, named_tensors


def ignored_keys(root: nn.Module) -> set[str]:
    """Return the keys of a module's state that DDP or FSDP leaves to each rank, as for experts."""
    ids: set[int] = set()
    for module in all_modules(root):
        attributes = vars(module)
        if names := attributes.get("_ddp_params_and_buffers_to_ignore"):
            ids |= _ids(module, names)
        if names := attributes.get("parameters_to_ignore"):
            ids |= _ids(module.get_submodule("module"), names)
        ids.update(map(id, attributes.get("_ignored_params", ())))
        for ignored in attributes.get("_ignored_modules", ()):
            ids.update(id(buffer) for _, buffer in named_buffers(ignored))
        if is_managed(module) and is_a(module, "FSDPModule"):
            ids.update(map(id, all_parameters(module)))  # FSDP2 shards all that it does not ignore
    return _keys_of(root, ids)


def broadcast_keys(root: nn.Module, world_size: int) -> set[str]:
    """Return the keys of the buffers that DDP's next forward pass overwrites with rank 0's."""
    ids: set[int] = set()
    for module in all_modules(root):
        if not isinstance(module, nn.parallel.DistributedDataParallel):
            continue
        is_stock = module.broadcast_buffers and not hasattr(module, "buffer_hook")
        if is_stock and dist.get_world_size(module.process_group) == world_size:
            buffers = named_buffers(module.module)
            ids.update(
                id(each) for name, each in buffers if name not in module.parameters_to_ignore
            )
    return _keys_of(root, ids)


def _ids(module: torch.nn.Module, names: Collection[str]) -> set[int]:
    return {id(tensor) for name, tensor in named_tensors(module) if name in names}


def _keys_of(root: nn.Module, ids: set[int]) -> set[str]:
    if not ids:
        return set()
    state = live_state(root)
    return {key for key, value in state.items() if id(value) in ids and not is_sharded(value)}
