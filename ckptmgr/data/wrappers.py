"""Loaders that hand on the batches of a `DataLoader` inside them, as accelerate's do."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from ckptmgr.data import internals
from ckptmgr.data.bookmarks import WrapperRecord
from ckptmgr.data.cursor import Cursor
from ckptmgr.data.early import STARTED_EARLY
from ckptmgr.data.intercepting import OwnIter, intercept, interceptor_of, own_class
from ckptmgr.data.internals import Loader
from ckptmgr.logs import warn

_EPOCH_COUNTERS = ("iteration", "_num_iter_calls")  # accelerate's and Fabric's


def loader_in(value: object) -> Loader | None:
    """Return the `DataLoader` that an iterable is, or the only one that it holds."""
    if isinstance(value, Mapping | type) or not hasattr(type(value), "__iter__"):
        return None
    if issubclass(type(value), DataLoader):  # accelerate's only claim to be one
        return value  # type: ignore[return-value]
    if isinstance(value, torch.nn.Module | torch.utils.data.Dataset):
        return None
    attributes = getattr(value, "__dict__", {}).values()
    loaders = [each for each in attributes if isinstance(each, DataLoader)]
    return loader_in(loaders[0]) if len(loaders) == 1 else None


def is_accelerates(value: object) -> bool:
    """Tell whether accelerate has prepared a loader. Its `state_dict` is then of no use to us."""
    return hasattr(type(value), "end_of_dataloader")


def is_dispatcher(value: object) -> bool:
    """Tell whether it is accelerate's loader that reads on rank 0, for all ranks."""
    return is_accelerates(value) and "slice_fn" in vars(value)


def length_of(loader: Any) -> int | None:
    """Return its length, if it has one."""
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


class Relay:
    """Counts what a wrapper hands on, to know how far it has read ahead. It belongs to that."""

    def __init__(self, wrapper: object, cursor: Cursor) -> None:
        self._wrapper = weakref.ref(wrapper)
        self._cursor = cursor
        self._counter = next((name for name in _EPOCH_COUNTERS if name in vars(wrapper)), None)
        self._loaded: WrapperRecord | None = None
        self._epoch = self._count_of_epochs()
        self._padding: object = None
        self._taken_before: int | None = None
        self._handed = 0
        self._lead: int | None = None
        self._has_warned = False
        cursor.unused = self._unused

    @classmethod
    def of(cls, wrapper: object, cursor: Cursor) -> "Relay | None":
        """Return a wrapper's relay, if it is known to hand on the batches that it takes."""
        loader = cursor.starter.loader
        kind = own_class(wrapper)
        if wrapper is loader and kind.__iter__ is internals.stock_class(loader).__iter__:  # type: ignore[attr-defined]
            return None
        has_same_length = hasattr(kind, "__len__") and length_of(wrapper) == length_of(loader)
        if not (has_same_length or is_dispatcher(wrapper)):
            return None
        relay = interceptor_of(wrapper, kind)
        if not isinstance(relay, Relay):
            relay = Relay(wrapper, cursor)
            intercept(wrapper, kind, relay)
        return relay

    def record(self) -> WrapperRecord:
        """Return what it adds to the position."""
        if self._taken_before is None and self._cursor.has_moved() and not self._has_warned:
            self._has_warned = True
            warn(*STARTED_EARLY)
        if self._loaded is not None:
            return self._loaded
        is_at_end = getattr(self._wrapper(), "end_of_dataloader", False)
        return WrapperRecord(
            epoch=self._epoch,
            next_epoch=self._count_of_epochs(),
            has_ended=bool(self._handed and is_at_end),
            padding=self._padding,
        )

    def load(self, record: WrapperRecord) -> None:
        """Have the wrapper's next pass go on with a saved one."""
        self._loaded = record
        self._taken_before = None
        self._set_count_of_epochs(record["epoch"])

    def end_pass(self, *, runs_out: bool) -> None:
        """Have its next pass be a new one. See `Cursor.end_pass`."""
        if self._loaded is None:
            return
        record = self._loaded.copy()
        record["padding"] = None
        if runs_out and record["epoch"] is not None:
            record["next_epoch"] = record["epoch"] + 1
        self._loaded = record
        self._set_count_of_epochs(record["next_epoch"])

    def iterate(self, own_iter: OwnIter) -> Iterator[Any]:
        """Stand for the wrapper's `__iter__`."""
        return self._hand_on(self._begin(own_iter), own_iter, self._cursor.loads)

    def _hand_on(self, batches: Iterator[Any], own_iter: OwnIter, loads: int) -> Iterator[Any]:
        while True:
            if loads != self._cursor.loads:  # what it has read ahead is from before a resume
                loads = self._cursor.loads
                batches = self._begin(own_iter)
            try:
                batch = next(batches) if self._handed else self._first_of(batches)
            except StopIteration:
                return
            self._handed += 1
            if self._lead is None:
                self._lead = self._unused()
            yield batch

    def _begin(self, own_iter: OwnIter) -> Iterator[Any]:
        self._padding = None if self._loaded is None else self._loaded["padding"]
        self._loaded = None
        self._epoch = self._count_of_epochs()
        self._taken_before = self._cursor.given
        self._handed = 0
        self._lead = None
        batches: Iterator[Any] = own_iter()
        return batches

    def _first_of(self, batches: Iterator[Any]) -> object:
        """A dispatcher pads an epoch's last batch with the first slice that it took in the pass."""
        wrapper: Any = self._wrapper()
        if not is_dispatcher(wrapper) or wrapper._drop_last:
            return next(batches)
        own_slice = wrapper.slice_fn

        def first_slice(*args: object, **kwargs: object) -> object:
            from accelerate.utils import send_to_device

            wrapper.slice_fn = own_slice
            if self._padding is None:
                self._padding = own_slice(*args, **kwargs)
            return send_to_device(self._padding, wrapper.state.device)

        with internals.lent(wrapper, slice_fn=first_slice):
            return next(batches)

    def _unused(self) -> int:
        if self._taken_before is None:  # the loop has got at the loader without us
            return 0
        excess = self._cursor.given - self._taken_before - self._handed * self.takes_for_each()
        if self._lead is not None:  # any more than it took ahead at first, it has thrown away
            excess = min(excess, self._lead)
        return max(excess, 0)

    def takes_for_each(self) -> int:
        """Return how many of the loader's batches make one of the wrapper's."""
        wrapper: Any = self._wrapper()
        if is_dispatcher(wrapper) and not (wrapper.split_batches or wrapper.submesh_tp):
            return int(wrapper.state.num_processes)
        return 1

    def _count_of_epochs(self) -> int | None:
        return None if self._counter is None else int(vars(self._wrapper())[self._counter])

    def _set_count_of_epochs(self, count: int | None) -> None:
        if self._counter is not None and count is not None:
            vars(self._wrapper())[self._counter] = count
