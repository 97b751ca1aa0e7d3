"""What a module has outside its state dict: trainable weights, and non-persistent buffers.

No checkpoint restores these. A save records enough of them to say if the next launch differs.
"""

import math
import weakref
from typing import NamedTuple

import torch
from torch import nn

from ckptmgr.errors import join_truncated
from ckptmgr.logs import Notice
from ckptmgr.objects.internals import change_count, own_buffers, own_parameters, unsaved_names
from ckptmgr.objects.metadata import ObjectMetadata, Sample
from ckptmgr.objects.wrappers import Parts, parts

_SAMPLED = 16
_LARGEST = 6e4  # of what fp16 holds


class _Constant(NamedTuple):
    tensor: "weakref.ref[torch.Tensor]"
    changes: int
    sample: Sample

    def is_still(self, tensor: torch.Tensor | None) -> bool:
        if tensor is None or tensor is not self.tensor():
            return False
        return change_count(tensor) == self.changes


class UnsavedState:
    """Follows one module from the time that the script has built it."""

    def __init__(self, module: nn.Module) -> None:
        self._constants: dict[str, _Constant] = {}
        for key, tensor in _unsaved_buffers(parts(module)).items():
            sample = _sample(tensor)
            if sample is not None:
                self._constants[key] = _Constant(weakref.ref(tensor), change_count(tensor), sample)
        self._built = {key: constant.sample for key, constant in self._constants.items()}

    def describe(self, found: Parts) -> ObjectMetadata:
        """Return what a save records, without reading any tensor."""
        if self._constants:
            now = _unsaved_buffers(found)
            self._constants = {
                key: constant
                for key, constant in self._constants.items()
                if constant.is_still(now.get(key))
            }
        return {
            "trainable": _weights(found, requires_grad=True),
            "constants": {key: constant.sample for key, constant in self._constants.items()},
        }

    def warnings(self, name: str, found: Parts, metadata: ObjectMetadata) -> list[Notice]:
        """Return a warning for each way in which a module differs from the one that was saved."""
        notices = []
        was_trainable = set(metadata.get("trainable", ()))
        frozen = [key for key in _weights(found, requires_grad=False) if key in was_trainable]
        if frozen:
            text = (
                f"In {name}, {join_truncated(frozen)} was trainable at the save, and is frozen "
                "now. If the run had unfrozen it, call requires_grad_() on it again."
            )
            notices.append(Notice("weights-now-frozen", text))
        changed = self._changed_constants(found, metadata)
        if changed:
            text = (
                f"In {name}, {join_truncated(changed)} has other values than in the saved run. "
                "No checkpoint holds a non-persistent buffer, so fill it as that run did. "
                "to_empty() leaves it unfilled."
            )
            notices.append(Notice("unsaved-buffer-differs", text))
        return notices

    def _changed_constants(self, found: Parts, metadata: ObjectMetadata) -> list[str]:
        now = _unsaved_buffers(found)
        changed = []
        for key, saved in metadata.get("constants", {}).items():
            if key not in now or not _differ(saved, _sample(now[key])):
                continue
            # One that was built with the saved values, and has others by now, is a cache.
            if key not in self._built or _differ(saved, self._built[key]):
                changed.append(key)
        return changed


def _weights(found: Parts, *, requires_grad: bool) -> list[str]:
    keys: dict[bool, list[str]] = {True: [], False: []}
    for prefix, part in found:
        for name, tensor in own_parameters(part).items():
            if tensor is not None:
                keys[tensor.requires_grad].append(prefix + name)
    return keys[requires_grad]


def _unsaved_buffers(found: Parts) -> dict[str, torch.Tensor]:
    unsaved = {}
    for prefix, part in found:
        buffers = own_buffers(part)
        for name in sorted(unsaved_names(part)):
            tensor = buffers[name] if name in buffers else None  # noqa: SIM401
            if tensor is not None:
                unsaved[prefix + name] = tensor
    return unsaved


def _sample(tensor: torch.Tensor) -> Sample | None:
    """Return the shape and a few evenly spaced values of a plain tensor that has any."""
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided:
        return None
    count = tensor.numel()
    if tensor.is_meta or tensor.is_quantized or not count:
        return None
    places = torch.arange(0, count, math.ceil(count / _SAMPLED), device=tensor.device)
    values = torch.atleast_1d(tensor.detach())
    values = values[torch.unravel_index(places, values.shape)]
    return tensor.shape, [float(value.real) for value in values.tolist()]


def _differ(first: Sample, second: Sample | None) -> bool:
    """Tell whether two samples differ by far more than rounding or rescaled positions would."""
    if second is None:
        return False
    first_shape, first_values = first
    second_shape, second_values = second
    if first_shape != second_shape:  # another size is the script's own choice
        return False
    if _nan_places(first_values) != _nan_places(second_values):
        return True
    one = _clamped(first_values)
    other = _clamped(second_values)
    return math.dist(one, other) > max(math.hypot(*one), math.hypot(*other)) / 2


def _nan_places(values: list[float]) -> list[int]:
    return [index for index, value in enumerate(values) if math.isnan(value)]


def _clamped(values: list[float]) -> list[float]:
    # A mask's infinities are equal, and a narrower dtype has another lowest number.
    return [max(-_LARGEST, min(value, _LARGEST)) for value in values]
