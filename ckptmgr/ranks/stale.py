"""Finds the copies of optimizer state and of weight averages that a rank has never changed.

After a change in the number of ranks, each rank of Muon has all the momentum, and goes on with only
its own part. An average may be updated on rank 0 alone. The other copies must not count.
"""

import torch

from ckptmgr import devices
from ckptmgr.index.digests import digests
from ckptmgr.index.shards import is_plain_dense
from ckptmgr.index.tensors import tie_of, why_unsavable
from ckptmgr.objects.averages import SHADOWS, has_shadows
from ckptmgr.objects.inner_optimizers import state_of
from ckptmgr.objects.internals import own_tensors
from ckptmgr.objects.module_tree import named_tensors
from ckptmgr.objects.registry import Registry
from ckptmgr.serialization.plain import tensors_in


class Originals:
    """The digests of those tensors as they were built or loaded."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._digests: dict[object, bytes] = {}

    def note(self) -> None:
        """Remember what they are now."""
        tensors = [
            tensor
            for name in self._registry.shared
            for tensor in _following_tensors(self._registry, name)
            if is_plain_dense(tensor) and not tensor.is_quantized and not why_unsavable(tensor)
        ]
        devices.synchronize(tensors)
        self._digests = dict(zip(map(tie_of, tensors), digests(tensors), strict=True))

    def is_unchanged(self, tensor: torch.Tensor, digest: bytes) -> bool:
        """Tell whether a tensor is one of them, and still has the same digest."""
        return self._digests.get(tie_of(tensor)) == digest


def is_average(registry: Registry, name: str) -> bool:
    """Tell whether an object is a weight average, as a module or as a list."""
    return registry.is_average(name) or has_shadows(registry.objects[name])


def _following_tensors(registry: Registry, name: str) -> list[torch.Tensor]:
    """Return an object's tensors if it follows the weights, without running any code of its own."""
    value = registry.objects[name]
    if has_shadows(value):
        return list(getattr(value, SHADOWS))
    if registry.is_average(name):
        named = list(named_tensors(registry.shared_modules()[name]))
        if isinstance(value, torch.nn.Module):  # a wrapper's count of updates
            named += own_tensors(value)
        return [tensor for _, tensor in named]
    if isinstance(value, torch.optim.Optimizer):
        return [tensor for _, tensor in tensors_in(list(state_of(value).values()))]
    return []
