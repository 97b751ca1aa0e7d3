"""Other copies of a module's weights, which a load of that module alone would leave stale."""

from collections.abc import Collection
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import torch
from torch import nn

from ckptmgr.index.shards import is_plain_dense
from ckptmgr.logs import Notice
from ckptmgr.objects.module_tree import all_parameters, named_tensors
from ckptmgr.objects.registry import Registry
from ckptmgr.objects.walk import Found, Members, members, walk

_SAMPLED = 8
_MOST_SEARCHED = 20_000  # values in one object, which may be a replay buffer

_Sample = tuple[float, ...]


class Copy(NamedTuple):
    """A tensor in an object that is not loaded, which was equal to a weight before the load."""

    holder: str
    path: str
    tensor: torch.Tensor
    module_name: str
    weight: torch.Tensor
    sample: _Sample


def find_copies(registry: Registry, loaded: Collection[str]) -> list[Copy]:
    """Before a load, find the copies that other objects hold of the `loaded` modules' weights."""
    others = {name: value for name, value in registry.objects.items() if name not in loaded}
    weights = _weights_by_sample(registry, loaded) if others else {}
    if not weights:
        return []
    copies = []
    for name, value in others.items():
        for found in islice(walk({name: value}, _searched), _MOST_SEARCHED):
            if not isinstance(found.value, torch.Tensor):
                continue
            sample = _sample(found.value)
            if sample in weights:
                module_name, weight = weights[sample]
                copies.append(
                    Copy(name, found.dotted_path, found.value, module_name, weight, sample)
                )
    return copies


def stale_copy_warnings(copies: list[Copy]) -> list[Notice]:
    """After the load, return a warning for each object that still holds the old weights."""
    notices: dict[str, Notice] = {}
    for copy in copies:
        if copy.holder in notices:
            continue
        if _sample(copy.tensor) == copy.sample and _sample(copy.weight) != copy.sample:
            text = (
                f"{copy.path} is a copy of the weights that {copy.module_name} had before the "
                "load, and may bring them back. Copy the weights into it again after resume()."
            )
            notices[copy.holder] = Notice("stale-copy", text)
    return list(notices.values())


def _weights_by_sample(
    registry: Registry, loaded: Collection[str]
) -> dict[_Sample, tuple[str, torch.Tensor]]:
    weights = {}
    for name, module in registry.objects.items():
        if name not in loaded or not isinstance(module, nn.Module):
            continue
        for weight in all_parameters(module):
            sample = _sample(weight)
            if len(set(sample)) > 2:  # zeros and ones are alike by chance
                weights[sample] = name, weight
    return weights


def _searched(found: Found) -> Members:
    value = found.value
    if issubclass(type(value), nn.Module):  # a weak proxy only claims to be one
        return named_tensors(value)
    if callable(value) or isinstance(value, torch.utils.data.Dataset):
        return ()
    with suppress(Exception):  # the script's objects may do anything when they are looked at
        items = enumerate(islice(members(value), _MOST_SEARCHED))
        # An optimizer's state has its parameters as keys.
        return [(at if torch.is_tensor(key) else key, item) for at, (key, item) in items]
    return ()


def _sample(tensor: torch.Tensor) -> _Sample:
    """Return the first values, rounded so that a copy in another precision has the same."""
    if not is_plain_dense(tensor) or tensor.is_meta or not tensor.is_floating_point():
        return ()
    if not tensor.is_contiguous() or not tensor.untyped_storage().nbytes():
        return ()
    return tuple(tensor.detach().view(-1)[:_SAMPLED].bfloat16().tolist())
