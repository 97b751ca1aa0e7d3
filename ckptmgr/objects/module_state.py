"""A module's state under the bare model's keys, however the module is wrapped or sharded."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn

from ckptmgr.errors import CheckpointError
from ckptmgr.index.shards import is_sharded
from ckptmgr.objects.deepspeed.parameters import unsliced
from ckptmgr.objects.fsdp import unflattened
from ckptmgr.objects.module_tree import all_modules, named_parameters
from ckptmgr.objects.overrides import accepts, overrides, standing_in
from ckptmgr.objects.packed import flattened
from ckptmgr.objects.wrappers import bare

StateDict = dict[str, object]


@contextmanager
def opened(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the bare model, with each sharded parameter in its own place."""
    with unflattened(module), unsliced(module), bare(module) as root:
        yield root


def captured_state(module: nn.Module) -> StateDict:
    """Return the state dict that a save stores."""
    with opened(module) as root:
        with _children_adapted(root):
            state = root.state_dict()
        # Use the live sharded tensors. Once detached, tied DTensors look like separate ones, and a
        # `ShardedTensor` loses its shards.
        if any(is_sharded(value) or _is_meta(value) for value in state.values()):
            state.update(sharded_in(own_state(root)))
        return flattened(state)


def live_state(module: nn.Module) -> StateDict:
    """Return the module's own tensors by key, so that tied ones are one object."""
    with opened(module) as root:
        return flattened(own_state(root))


def bare_parameters(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Return the parameters by key, tied ones under each of their keys."""
    with opened(module) as root:
        return named_parameters(root)


def has_shards(module: nn.Module) -> bool:
    """Tell whether this rank holds only a shard of some of a module's tensors."""
    return bool(sharded_in(live_state(module)))


def own_state(root: nn.Module) -> StateDict:
    """Return an opened module's state dict, with its very tensors if it will give them."""
    with _children_adapted(root):
        try:
            return root.state_dict(keep_vars=True)
        except TypeError:  # an override that takes no options
            return root.state_dict()


def sharded_in(state: Mapping[str, object]) -> dict[str, torch.Tensor]:
    """Return the sharded tensors of a state dict."""
    return {
        key: value
        for key, value in state.items()
        if is_sharded(value) and isinstance(value, torch.Tensor)
    }


def _is_meta(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta


@contextmanager
def _children_adapted(root: nn.Module) -> Iterator[None]:
    """Let torch's `state_dict` call those of children that do not take its arguments."""
    stand_ins: list[tuple[nn.Module, object]] = []
    for child in all_modules(root)[1:]:
        if not overrides(child, "state_dict"):
            continue
        if not accepts(child.state_dict, "destination", "prefix", "keep_vars"):
            stand_ins.append((child, partial(_add_state_of, child)))
    with standing_in("state_dict", stand_ins):
        yield


def _add_state_of(
    child: nn.Module,
    destination: StateDict | None = None,
    prefix: str = "",
    keep_vars: bool = False,
) -> StateDict:
    own: StateDict = type(child).state_dict(child)
    if destination is None:
        return own
    count = len(destination)
    nn.Module.state_dict(child, destination=destination, prefix=prefix, keep_vars=keep_vars)
    # A parent never calls its child's `load_state_dict`, so only torch's own keys would load.
    added = list(destination)[count:]
    if {prefix + key for key in own} != set(added):
        raise CheckpointError(
            f"Cannot save {prefix.rstrip('.')} as a part of another module: its state_dict() has "
            "keys of its own, and takes no prefix. Register it by itself, in state={...}."
        )
    return destination
