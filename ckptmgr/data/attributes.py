"""What a sampler or stream keeps in its attributes: an epoch, or a list that it shuffles."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

Values = dict[str, Any]
"""By dotted path."""

_NUMBERS = (int, float, np.number, type(None))
_LEAVES = {int, float, bool, str, type(None), np.int64, np.int32, np.float64}
_EPOCHS = (".epoch", "._epoch")
_MOST_ITEMS = 2_000_000  # in one attribute. More than that is the data itself


class Attributes:
    """The attributes of some objects that are plain data."""

    def __init__(self, owners: Iterable[tuple[str, object]]) -> None:
        self._owners = {path: vars(owner) for path, owner in owners if hasattr(owner, "__dict__")}
        self._built: Values = {}
        self._not_data: set[str] = set()
        for path, value in self._items():
            if _is_data(value):
                self._built[path] = _copy(value)
            else:
                self._not_data.add(path)

    def changed(self) -> Values:
        """Return copies of those that are not as the script built them, and seeds and epochs."""
        values = {}
        for path, value in self._items():
            if path in self._not_data:
                continue
            is_as_built = path in self._built and _are_equal(value, self._built[path])
            is_position = path.endswith(("seed", *_EPOCHS))
            if (is_position or not is_as_built) and _is_data(value):
                values[path] = _copy(value)
        return values

    def set(self, changed: Mapping[str, Any]) -> None:
        """Put back what `changed` returned. The others become as the script built them."""
        for path, value in {**self._built, **changed}.items():
            owner, _, name = path.rpartition(".")
            if owner in self._owners:
                _assign(self._owners[owner], name, value)

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Leave them as they were, whatever a block does to them."""
        values = self.changed()
        try:
            yield
        finally:
            self.set(values)

    def _items(self) -> Iterator[tuple[str, object]]:
        for path, attributes in self._owners.items():
            for name, value in attributes.items():
                yield f"{path}.{name}", value


def only_epochs(values: Values) -> Values:
    """Return those that mean the same on every rank, and for any dataset."""
    return {path: value for path, value in values.items() if path.endswith(_EPOCHS)}


def _is_data(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        is_dense = type(value) is torch.Tensor and value.layout is torch.strided
        return is_dense and not value.requires_grad and value.numel() <= _MOST_ITEMS
    if isinstance(value, np.ndarray):
        has_numbers = type(value) is np.ndarray and value.dtype.kind in "biuf"
        return has_numbers and value.size <= _MOST_ITEMS
    if isinstance(value, list | tuple | dict):
        return _is_plain_container(value)
    return isinstance(value, _NUMBERS)


def _is_plain_container(container: object) -> bool:
    pending = [container]
    room = _MOST_ITEMS
    while pending:
        each = pending.pop()
        if not isinstance(each, dict) and type(each) not in (list, tuple):
            return False
        assert isinstance(each, list | tuple | dict)
        room -= len(each)
        if room < 0:
            return False
        items = [*each, *each.values()] if isinstance(each, dict) else each
        if not set(map(type, items)) <= _LEAVES:
            pending += (item for item in items if type(item) not in _LEAVES)
    return True


def _copy(value: object) -> Any:
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, list) and set(map(type, value)) <= _LEAVES:
        return value.copy()  # a hundred times as fast
    return copy.deepcopy(value)


def _are_equal(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, torch.Tensor):
        return torch.equal(first.cpu(), second.cpu())
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second)
    try:
        return bool(first == second)
    except (ValueError, RuntimeError):  # it has been given arrays to hold
        return False


def _assign(attributes: dict[str, Any], name: str, value: Any) -> None:
    """Fill in place where that can be done, since a running pass or a worker may refer to it."""
    live = attributes.get(name)
    if name in attributes and _are_equal(live, value):
        return
    if isinstance(live, list) and isinstance(value, list):
        live[:] = _copy(value)
    elif isinstance(live, torch.Tensor) and live.shape == getattr(value, "shape", None):
        live.copy_(value)
    elif isinstance(live, np.ndarray) and live.shape == getattr(value, "shape", None):
        live[...] = value
    else:
        attributes[name] = _copy(value)
