"""Tells whether training has moved on, cheaply enough to ask at every step."""

from collections.abc import Iterator, Sequence

import torch
from torch import nn

from ckptmgr.index.shards import is_plain_dense
from ckptmgr.objects.inner_optimizers import state_of
from ckptmgr.objects.internals import change_count
from ckptmgr.objects.module_tree import all_parameters
from ckptmgr.objects.registry import Registry

Mark = tuple[object, ...]

_SAMPLED = 4


class StepWatch:
    """Notes the optimizers' step counts, or else some of what a step changes.

    It reads no value from a device, so it never waits for a GPU.
    """

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._names: set[str] = set()
        self._watched: list[tuple[object, list[torch.Tensor]]] = []
        self._noted: list[Mark] = []

    def note(self) -> None:
        """Remember where training is now."""
        if self._names != self._registry.objects.keys():
            self._find()
        self._noted = [*self._read()]

    def has_moved(self) -> bool:
        """Tell whether training has taken a step since the last `note`."""
        now = [*self._read()]
        if len(now) != len(self._noted):
            return True
        # A tensor that has come from a device since then has values, and nothing to compare with.
        pairs = zip(now, self._noted, strict=True)
        return any(one[: len(other)] != other[: len(one)] for one, other in pairs)

    def _find(self) -> None:
        """Pair each optimizer with a few of its weights. Without any, the model's must do."""
        self._names = set(self._registry.objects)
        self._watched = []
        for handler in self._registry.handlers.values():
            for optimizer in handler.stepped_optimizers():
                weights = [each for group in optimizer.param_groups for each in group["params"]]
                self._watched.append((optimizer, _ends(weights)))
        model = self._registry.model()
        if not self._watched and isinstance(model, nn.Module):
            self._watched.append((None, _ends(all_parameters(model))))

    def _read(self) -> Iterator[Mark]:
        for optimizer, weights in self._watched:
            states = state_of(optimizer).values()
            if not states:  # plain SGD counts nothing, so the weights must show it
                yield from map(_mark, weights)
                continue
            for state in (next(iter(states)), next(reversed(states))):
                if not isinstance(state, dict):
                    yield _mark(state)
                elif "step" in state:
                    yield _mark_count(state["step"])
                else:
                    yield from map(_mark, state.values())


def _ends(weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return the first and the last of those that are trained, and the last of all."""
    trained = [tensor for tensor in weights if tensor.requires_grad]
    return [*trained[:1], *trained[-1:], *weights[-1:]]


def _mark_count(step: object) -> Mark:
    """Mark a step count. The usual kind takes a shortcut, since this runs at every step."""
    if type(step) is torch.Tensor and step.is_cpu and step.ndim == 0:
        return id(step), change_count(step), step.item()
    return _mark(step)


def _mark(value: object) -> Mark:
    if not isinstance(value, torch.Tensor) or nn.parameter.is_lazy(value):
        return (value if isinstance(value, int | float) else None,)
    mark = id(value), change_count(value)
    # A fused step, or one through `.data`, leaves the version as it is.
    can_sample = is_plain_dense(value) and value.is_cpu and value.is_contiguous()
    if can_sample and value.untyped_storage().nbytes():
        return *mark, repr(value.detach().view(-1)[:_SAMPLED].tolist())
    return mark
