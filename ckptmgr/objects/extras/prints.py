"""Enough of a tensor, an array or a generator to tell later whether it has changed."""

import math
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from ckptmgr import devices
from ckptmgr.index.digests import digests
from ckptmgr.index.shards import PLAIN_TENSORS, is_plain_dense
from ckptmgr.index.tensors import bytes_of, why_unsavable
from ckptmgr.objects.internals import change_count
from ckptmgr.objects.metadata import Sample
from ckptmgr.objects.random_streams import generator_state

_LARGEST_COPY_BYTES = 1 << 20
_ALL_COPIES_BYTES = 16 << 20
_SAMPLED = 16
_LARGEST = 6e4  # of what fp16 holds
_ROUNDING = 0.01
_FAR = 0.5


class Print(NamedTuple):
    """A value as the script built it."""

    shape: tuple[int, ...]
    form: object
    """Its dtype and kind of device. Digests can be compared only where these are the same."""
    digest: object
    copy: Any
    """Its values on the host, if it is small. A rollback may need them."""
    sample: Sample | None


def take_prints(values: Sequence[Any]) -> list[Print]:
    """Return a print of each tensor, array or generator."""
    room = _ALL_COPIES_BYTES
    prints = []
    for value, digest in zip(values, _digests(values), strict=True):
        size = getattr(value, "nbytes", 0) if _can_read(value) else math.inf
        is_copied = size <= min(room, _LARGEST_COPY_BYTES)
        if is_copied:
            room -= int(size)
        copy = _copy_of(value) if is_copied else None
        sample = sample_of(value) if isinstance(value, torch.Tensor) else None
        prints.append(Print(shape_of(value), _form(value), digest, copy, sample))
    return prints


def have_changed(pairs: Sequence[tuple[Print, Any]]) -> list[bool]:
    """Tell for each value whether it differs from a print. Moving or casting it is no change."""
    found = _digests([value for _, value in pairs])
    answers = []
    for (built, value), digest in zip(pairs, found, strict=True):
        if shape_of(value) != built.shape:
            answers.append(True)
        elif _form(value) == built.form:
            answers.append(digest != built.digest)
        else:
            answers.append(not _is_conversion(built, value))
    return answers


def shape_of(value: object) -> tuple[int, ...]:
    """Return the shape of a tensor or an array. A generator has none."""
    return tuple(getattr(value, "shape", ()))


def sample_of(tensor: torch.Tensor) -> Sample | None:
    """Return the shape and a few evenly spaced values of a plain tensor that has any."""
    if type(tensor) not in PLAIN_TENSORS or not _can_read(tensor) or not tensor.numel():
        return None
    count = tensor.numel()
    places = torch.arange(0, count, math.ceil(count / _SAMPLED), device=tensor.device)
    values = torch.atleast_1d(tensor.detach())
    values = values[torch.unravel_index(places, values.shape)]
    return tensor.shape, [float(value.real) for value in values.tolist()]


def are_far_apart(first: Sample | None, second: Sample | None, share: float = _FAR) -> bool:
    """Tell whether two samples differ by far more than rounding or rescaled positions would."""
    if first is None or second is None:
        return False
    first_shape, first_values = first
    second_shape, second_values = second
    if first_shape != second_shape:  # another size is the script's own choice
        return False
    if _nan_places(first_values) != _nan_places(second_values):
        return True
    one = _clamped(first_values)
    other = _clamped(second_values)
    return math.dist(one, other) > max(math.hypot(*one), math.hypot(*other)) * share


def _can_read(value: object) -> bool:
    if not isinstance(value, torch.Tensor):
        return True
    return is_plain_dense(value) and not value.is_quantized and not why_unsavable(value)


def _form(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.device.type
    return getattr(value, "dtype", None), type(value)


def _copy_of(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.ndarray):
        return value.copy()
    return generator_state(value)


def _digests(values: Sequence[Any]) -> list[object]:
    """A tensor's own count of changes would miss those that go through `.data`."""
    tensors = [each for each in values if isinstance(each, torch.Tensor) and _can_read(each)]
    devices.synchronize(tensors)
    of_tensors = dict(zip(map(id, tensors), digests(tensors), strict=True))
    return [of_tensors.get(id(value)) or _digest(value) for value in values]


def _digest(value: Any) -> object:
    if isinstance(value, torch.Tensor):  # all the ranks that share it must come to one answer
        return id(value), change_count(value)
    if isinstance(value, np.ndarray):
        return xxhash.xxh3_128_digest(np.ravel(value, "K").view(np.uint8).data)
    state = generator_state(value)
    return bytes_of(state) if isinstance(state, torch.Tensor) else pickle.dumps(state)


def _is_conversion(built: Print, value: object) -> bool:
    if not isinstance(value, torch.Tensor) or not _can_read(value):
        return False
    if isinstance(built.copy, torch.Tensor):
        return bytes_of(built.copy.to(value.dtype)) == bytes_of(value)
    return built.sample is not None and not are_far_apart(built.sample, sample_of(value), _ROUNDING)


def _nan_places(values: list[float]) -> list[int]:
    return [index for index, value in enumerate(values) if math.isnan(value)]


def _clamped(values: list[float]) -> list[float]:
    # A mask's infinities are equal, and a narrower dtype has another lowest number.
    return [max(-_LARGEST, min(value, _LARGEST)) for value in values]
