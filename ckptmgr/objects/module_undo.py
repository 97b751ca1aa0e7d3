"""Puts a module back as it was before a load."""

import copy
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from ckptmgr import devices
from ckptmgr.index.shards import PLAIN_TENSORS
from ckptmgr.objects.internals import own_buffers, own_children, own_parameters
from ckptmgr.objects.loads import Action
from ckptmgr.objects.module_state import opened, own_state
from ckptmgr.objects.module_tree import named_tensors
from ckptmgr.objects.overrides import overrides
from ckptmgr.objects.packed import fill, flattened
from ckptmgr.objects.wrappers import parts
from ckptmgr.serialization.walk import find


def can_undo(root: nn.Module) -> bool:
    """Tell whether an opened module can be put back. What is sharded, lazy or quantized cannot."""
    return all(type(tensor) in PLAIN_TENSORS for _, tensor in named_tensors(root))


def undo_for_module(module: nn.Module, spared: Collection[int] = ()) -> Action:
    """Copy a module to the host, apart from the tensors with `spared` ids. Return the undo.

    The undo avoids the module's own load, which may convert values.
    """
    tables: list[tuple[dict[str, Any], dict[str, Any]]] = []
    extra_states: list[tuple[nn.Module, Callable[[], object]]] = []
    for _, part in parts(module):
        for table in (vars(part), own_parameters(part), own_buffers(part), own_children(part)):
            tables.append((table, dict(table)))
        if overrides(part, "set_extra_state"):
            extra_states.append((part, _parked(part.get_extra_state())))

    with opened(module) as root:
        live = flattened({**dict(named_tensors(root)), **own_state(root)})
    tensors = {id(value): value for value in live.values() if isinstance(value, torch.Tensor)}
    copies = [
        (tensor, tensor.data, tensor.detach().to("cpu", copy=True))
        for tensor in tensors.values()
        if id(tensor) not in spared
    ]

    def undo() -> None:
        for table, items in tables:
            table.clear()
            table.update(items)
        for tensor, data, values in copies:
            tensor.data = data
            fill(tensor, values)
        for part, extra_state in extra_states:
            part.set_extra_state(extra_state())

    return undo


def _parked(value: object) -> Callable[[], object]:
    """Copy a value with its tensors on the host. Return a function that gives it back as it was."""
    tensors = [each for each in find(value, torch.Tensor) if devices.is_on_a_device(each)]
    on_host = {id(tensor): tensor.detach().cpu() for tensor in tensors}
    homes = [(on_host[id(tensor)], tensor.device) for tensor in tensors]
    parked = copy.deepcopy(value, on_host)
    return lambda: copy.deepcopy(parked, {id(each): each.to(device) for each, device in homes})
