"""What decides how a module behaves, and is not in its state dict.

That is its train or eval mode, which weights are trainable, and its non-persistent buffers.
"""

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import nn

from ckptmgr.errors import join_truncated
from ckptmgr.objects.internals import change_count, own_buffers, own_parameters, unsaved_names
from ckptmgr.objects.metadata import Modes, ObjectMetadata, Sample
from ckptmgr.objects.wrappers import parts

Parts = list[tuple[str, nn.Module]]

_SAMPLED = 16


def modes_of(found: Parts) -> dict[str, bool]:
    """Return the modes of a tree's modules."""
    modes = {"": found[0][1].training}
    if len({part.training for _, part in found}) > 1:
        for prefix, part in found:
            if part.training != mode_at(modes, prefix):
                modes[prefix] = part.training
    return modes


@contextmanager
def in_modes(module: nn.Module, modes: Modes | None) -> Iterator[None]:
    """Put a tree in other modes for a moment. `train` may change weights, as some adapters' do."""

    def switch(modes: Modes) -> None:
        for prefix, part in parts(module):
            if part.training != (mode := mode_at(modes, prefix)):
                part.train(mode)

    before = modes_of(parts(module))
    if not modes or modes == before:
        yield
        return
    try:
        switch(modes)
        yield
    finally:
        switch(before)


def mode_at(modes: Modes, prefix: str) -> bool:
    """Tell whether the module with this prefix is in train mode."""
    while prefix not in modes:
        prefix = prefix[: prefix.rfind(".", 0, -1) + 1]
    return modes[prefix]


class _Constant(NamedTuple):
    tensor: "weakref.ref[torch.Tensor]"
    version: int
    sample: Sample


class Conditions:
    """Records a module's conditions at a save, and says where they differ after a load."""

    def __init__(self, module: nn.Module) -> None:
        self._constants = {
            key: _Constant(weakref.ref(tensor), change_count(tensor), sample)
            for key, tensor in _unsaved_buffers(parts(module)).items()
            if (sample := _sample(tensor))
        }
        self._built = {key: constant.sample for key, constant in self._constants.items()}

    def describe(self, module: nn.Module) -> ObjectMetadata:
        """Return them as plain data, without reading any tensor."""
        found = parts(module)
        if self._constants:
            now = _unsaved_buffers(found)
            self._constants = {
                key: constant
                for key, constant in self._constants.items()
                if key in now and now[key] is constant.tensor()
                if change_count(now[key]) == constant.version
            }
        return {
            "modes": modes_of(found),
            "trainable": _weights(found, trainable=True),
            "constants": {key: constant.sample for key, constant in self._constants.items()},
        }

    def warnings(self, name: str, module: nn.Module, metadata: ObjectMetadata) -> list[str]:
        """Return a warning for each way in which a module differs from the one that was saved."""
        found, messages = parts(module), []
        was_trainable = set(metadata.get("trainable", ()))
        if frozen := [key for key in _weights(found, trainable=False) if key in was_trainable]:
            messages.append(
                f"In {name}, {join_truncated(frozen)} was trainable at the save, and is frozen "
                "now. If the run had unfrozen it, call requires_grad_() on it again."
            )
        now = _unsaved_buffers(found)
        changed = [
            key
            for key, saved in metadata.get("constants", {}).items()
            if key in now and _differ(saved, _sample(now[key]))
            if key not in self._built or _differ(saved, self._built[key])  # or else it is a cache
        ]
        if changed:
            messages.append(
                f"In {name}, {join_truncated(changed)} has other values than in the saved run. "
                "No checkpoint holds a non-persistent buffer, so fill it as that run did. "
                "to_empty() leaves it unfilled."
            )
        return messages


def _weights(found: Parts, trainable: bool) -> list[str]:
    return [
        prefix + name
        for prefix, part in found
        for name, tensor in own_parameters(part).items()
        if tensor is not None and tensor.requires_grad is trainable
    ]


def _unsaved_buffers(found: Parts) -> dict[str, torch.Tensor]:
    return {
        prefix + name: tensor
        for prefix, part in found
        for name in sorted(unsaved_names(part))
        if name in own_buffers(part) and (tensor := own_buffers(part)[name]) is not None
    }


def _sample(tensor: torch.Tensor) -> Sample | None:
    """Return the shape and a few evenly spaced values of a plain tensor that has any."""
    is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    if not is_plain or tensor.is_meta or tensor.is_quantized or not (count := tensor.numel()):
        return None
    places = torch.arange(0, count, -(-count // _SAMPLED), device=tensor.device)
    values = torch.atleast_1d(tensor.detach())
    values = values[torch.unravel_index(places, values.shape)]
    return tensor.shape, [float(value.real) for value in values.tolist()]


def _differ(first: Sample, second: Sample | None) -> bool:
    """Tell whether two samples differ by far more than rounding or rescaled positions would."""
    if second is None or first[0] != second[0]:  # another size is the script's own choice
        return False
    # A mask's infinities are equal, and a narrower dtype has another lowest number.
    one, other = ([max(-6e4, min(value, 6e4)) for value in each[1]] for each in (first, second))
    if [*map(math.isnan, first[1])] != [*map(math.isnan, second[1])]:
        return True
    return math.dist(one, other) > max(math.hypot(*one), math.hypot(*other)) / 2
