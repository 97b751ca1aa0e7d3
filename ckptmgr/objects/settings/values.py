"""Copies, compares and scales the values of settings."""

import copy
import inspect
from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
import xxhash

from ckptmgr.errors import CheckpointError
from ckptmgr.serialization.plain import to_plain

_SIMPLE = (float, bool, str, type(None))
_LONGEST_RECORDED = 1000  # a schedule may be a table with a rate for every step


def is_recordable(value: object) -> bool:
    """Tell whether a file can hold a value. The save reports one that it cannot, with its path."""
    try:
        to_plain(value, "setting")
    except CheckpointError:
        return False
    return True


def as_recorded(value: object) -> object:
    """Return a value as numbers, strings, lists and dicts, whatever types the script gave it."""
    if type(value) in _SIMPLE:
        return value
    plain, _ = to_plain(value, "setting")
    return _simplified(plain)


def are_same(first: object, second: object) -> bool:
    """Tell whether a file would record two values alike."""
    one = as_recorded(first)
    other = as_recorded(second)
    return one == other or repr(one) == repr(other)  # NaN is not equal to itself


def copied(value: object) -> object:
    """Return a copy that no later change to the live value can reach."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if type(value) in (list, tuple):
        assert isinstance(value, list | tuple)
        return type(value)(map(copied, value))
    return copy.copy(value)


def as_number(value: object) -> float | None:
    """Return a rate as a float, or None if it is no number, as Adafactor's may not be."""
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return float(value)
    if isinstance(value, Real) and not isinstance(value, bool):
        return float(value)
    return None


def rescaled(current: object, old: object, new: object) -> object:
    """Return what training has made of an `old` rate, or list of rates, had it been `new`."""
    if isinstance(current, list) and isinstance(old, list) and isinstance(new, list):
        shared = list(map(rescaled, current, old, new))
        if len(current) <= len(new):
            return shared + new[len(shared) :]
        return shared + [_inherited(added, old, new) for added in current[len(shared) :]]
    now = as_number(current)
    before = as_number(old)
    after = as_number(new)
    if now is None or after is None or not before or now == before:
        return new
    return like(new, now / before * after)


def factor_between(old: object, new: object) -> float | None:
    """Return a new rate over an old one, if there is such a number."""
    before = as_number(old)
    after = as_number(new)
    return after / before if before and after is not None else None


def scaled(rate: object, factor: float) -> object:
    """Return a multiple of a rate. What is no number stays as it is."""
    number = as_number(rate)
    return rate if number is None or factor == 1 else like(rate, number * factor)


def like(model: object, value: Any) -> Any:
    """Return plain data with a tensor for each number where `model` has one."""
    if isinstance(model, torch.Tensor) and isinstance(value, Real):
        return torch.full_like(model, float(value))
    if type(value) is dict and isinstance(model, Mapping):
        return {key: like(model.get(key), item) for key, item in value.items()}
    if type(value) is list and isinstance(model, list) and len(value) == len(model):
        return list(map(like, model, value))
    return value


def put_into(live: object, value: object) -> object:
    """Return what should replace `live`: itself if it is a tensor, which a CUDA graph may hold."""
    number = as_number(value)
    if isinstance(live, torch.Tensor) and number is not None:
        live.detach().fill_(number)
        return live
    if isinstance(live, tuple) and isinstance(value, list | tuple) and len(live) == len(value):
        return tuple(map(put_into, live, value))
    return copied(value)


def argument_names(kind: type) -> frozenset[str]:
    """Return the parameters of a class's constructor, and of those that it inherits."""
    constructors = (vars(each).get("__init__") for each in kind.__mro__)
    written = filter(inspect.isfunction, constructors)
    return frozenset(name for each in written for name in inspect.signature(each).parameters)


def _inherited(rate: object, old: list[object], new: list[object]) -> object:
    """Return the new rate of a group that training added. It follows one whose rate it took."""
    for before, after in zip(old, new, strict=False):
        if are_same(rate, before):
            return after
    return rate


def _simplified(value: object) -> object:
    if isinstance(value, torch.Tensor):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _simplified(item) for key, item in value.items()}
    if not isinstance(value, list | tuple):
        return value
    if len(value) > _LONGEST_RECORDED:
        digest = xxhash.xxh32_hexdigest(repr(list(value)).encode())
        return f"{len(value)} values ({digest})"
    return [_simplified(item) for item in value]
