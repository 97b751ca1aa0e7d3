"""All that depends on the private parts of torch's and torchdata's loaders."""

import copy
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils.worker import WorkerInfo, _generate_state
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ckptmgr.data.bookmarks import SamplerState
from ckptmgr.data.intercepting import own_class

Loader = DataLoader[Any]
TorchIterator = Any
"""torch's, or torchdata's."""
TorchdataState = dict[str, Any]


def is_torchdatas(loader: Loader) -> bool:
    """Tell whether it is a `StatefulDataLoader`, without importing torchdata."""
    return "next_iter_state" in vars(loader)


def stock_class(loader: Loader) -> type:
    """Return the class, torch's or torchdata's, from which a loader's own derives."""
    packages = ("torch.utils.data.", "torchdata.")
    return next(kind for kind in own_class(loader).__mro__ if kind.__module__.startswith(packages))


def sampler_of(loader: Loader) -> Iterable[object]:
    """Return what a loader iterates over for its indices."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def sampling_with(loader: Loader, sampler: Iterable[object]) -> AbstractContextManager[None]:
    """Have an iterator that is built in a block take its indices from elsewhere."""
    if loader.batch_sampler is None:
        return lent(loader, sampler=sampler)
    return lent(loader, batch_sampler=sampler)


def kept_iterator(loader: Loader) -> TorchIterator | None:
    """Return the iterator that a loader holds on to, as it does for persistent workers."""
    return loader._iterator


def seed_of(iterator: TorchIterator) -> int:
    """Return the number from which an iterator's workers derive their seeds."""
    return int(iterator._base_seed)


def is_iterator(value: object) -> bool:
    """Tell whether a value is the iterator of some loader."""
    return issubclass(type(value), _BaseDataLoaderIter)


def are_iterators_attributes(value: object) -> bool:
    """Tell whether a value is the `__dict__` of such an iterator."""
    return type(value) is dict and "_sampler_iter" in value


def batches_of(iterator: TorchIterator) -> int:
    """Return how many it has given."""
    return int(iterator._num_yielded)


def end_workers(iterator: TorchIterator) -> None:
    """End an iterator's workers, if it has any."""
    if iterator._num_workers:
        iterator._shutdown_workers()


def seed_worker(info: WorkerInfo, base_seed: int) -> None:
    """In a worker, seed the global streams as torch does, but from another base."""
    seed = base_seed + info.id
    object.__setattr__(info, "seed", seed)
    random.seed(seed)
    torch.manual_seed(seed)
    np.random.seed(_generate_state(base_seed, info.id))


@contextmanager
def lent(owner: object, **attributes: object) -> Iterator[None]:
    """Give an object other attributes within a block. A new iterator copies its loader's."""
    own = {name: vars(owner)[name] for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        vars(owner).update(own)


def drop_iterator(loader: Loader) -> None:
    """End a loader's pass and its workers, and drop any state that waits for the next."""
    loader._iterator = None
    if is_torchdatas(loader):
        vars(loader).update(next_iter_state=None, _initial_iter_for_state_dict=False)


def idle_iterator(loader: Loader, state: TorchdataState | None) -> TorchIterator:
    """Start the workers, but give them nothing to do. `set_going` does that."""
    drop_iterator(loader)
    if state is not None:
        vars(loader)["next_iter_state"] = copy.deepcopy(state) | {"_iterator_finished": False}
    with sampling_with(loader, []):
        iterator = loader._get_iterator()
    if loader.persistent_workers or is_torchdatas(loader):
        loader._iterator = iterator
    return iterator


def set_going(
    iterator: TorchIterator,
    sampler: Iterable[object],
    indices: Iterator[object],
    *,
    batches: int,
    next_worker: int,
) -> None:
    """Have an idle iterator go on as one that has given some batches."""
    iterator._index_sampler = sampler
    iterator._sampler_iter = indices
    iterator._num_yielded = batches
    iterator._sampler_iter_yielded = batches
    count = iterator._num_workers
    if not count:
        return
    while next(iterator._worker_queue_idx_cycle) != (next_worker - 1) % count:
        pass
    if hasattr(iterator, "_snapshot"):  # torchdata's, whose own state must be true at once
        iterator._last_yielded_worker_id = (next_worker - 1) % count
        main = iterator._get_main_state()
        workers = iterator._worker_snapshots
        iterator._update_snapshot(batches, iterator._last_yielded_worker_id, count, main, workers)
    for _ in range(iterator._prefetch_factor * count):
        iterator._try_put_index()


def goes_past_end(iterator: TorchIterator) -> bool:
    """If a stream in this process has ended, ask it for a sample, and tell whether it had one."""
    fetcher = vars(iterator).get("_dataset_fetcher")
    if not getattr(fetcher, "ended", False):
        return False
    return bool(list(islice(iterator._dataset_fetcher.dataset_iter, 1)))


def prefetched(iterator: TorchIterator) -> Iterator[object]:
    """Yield the batches that persistent workers have been asked for, and ask for no more."""
    iterator._sampler_iter = iter(())
    with suppress(Exception):  # as torch does, since nobody wants those batches
        yield from iterator


class LoaderState(NamedTuple):
    """What the state of a `StatefulDataLoader` says."""

    state: TorchdataState
    """Without what has happened since its snapshot."""
    batches: int
    """At the snapshot."""
    batches_since: int
    is_exhausted: bool
    seed: int | None
    next_worker: int
    sampler: SamplerState | None
    has_dataset: bool
    """Whether it holds the state of a dataset, or of a stream's iterator."""


def is_torchdata_state(state: Mapping[str, Any]) -> bool:
    """Tell whether it is the state of a `StatefulDataLoader`."""
    return "_iterator_finished" in state


def read_state(state: Mapping[str, Any]) -> LoaderState:
    """Take a `StatefulDataLoader`'s state apart."""
    if "_snapshot" in state:
        snapshot = state["_snapshot"]
        main = snapshot["_main_snapshot"]
        batches = snapshot["_snapshot_step"]
        next_worker = (snapshot["_last_yielded_worker_id"] + 1) % main["_num_workers"]
        workers = list(snapshot["_worker_snapshots"].values())
    else:
        main = state
        batches = state["_num_yielded"]
        next_worker = 0
        workers = [state]
    sampler = SamplerState(
        draws=main["_sampler_iter_yielded"],
        sampler=main["_index_sampler_state"],
        iterator=main["_sampler_iter_state"],
    )
    has_sampler = sampler["sampler"] is not None or sampler["iterator"] is not None
    return LoaderState(
        state={**state, "_steps_since_snapshot": 0},
        batches=batches,
        batches_since=state.get("_steps_since_snapshot", 0),
        is_exhausted=state["_iterator_finished"],
        seed=main.get("_base_seed"),
        next_worker=next_worker,
        sampler=sampler if has_sampler else None,
        has_dataset=any(map(_has_dataset, workers)),
    )


def snapshot_of(loader: Loader) -> LoaderState | None:
    """Return where torchdata finds a loader's pass to be, if it is one of its own."""
    iterator: TorchIterator = loader._iterator
    if iterator is None or not is_torchdatas(loader):
        return None
    if not loader.num_workers:
        return read_state(copy.deepcopy(iterator.state_dict()))  # it may refer to live lists
    # As its `state_dict` would have it, but that logs a warning each time unless `in_order` is set.
    since = iterator._num_yielded - iterator._snapshot["_snapshot_step"]
    state = {"_snapshot": iterator._snapshot, "_steps_since_snapshot": since}
    return read_state(state | {"_iterator_finished": iterator._finished})


def loaded_state(loader: Loader) -> LoaderState | None:
    """Return the state that a `StatefulDataLoader` has been given for its next pass."""
    state = vars(loader).get("next_iter_state")
    return read_state(state) if state else None


def early_state(loader: Loader) -> LoaderState | None:
    """Return the state of a pass that no loop has asked for yet, but that `state_dict` started."""
    return snapshot_of(loader) if vars(loader).get("_initial_iter_for_state_dict") else None


@contextmanager
def without_new_pass(loader: Loader) -> Iterator[None]:
    """Have torchdata's `state_dict` return nothing where it would have to start a pass."""
    if loader._iterator is not None or not is_torchdatas(loader):
        yield
        return
    with lent(loader, _iterator=_NoPass()):
        yield


class _NoPass:
    def state_dict(self) -> TorchdataState:
        return {}


def _has_dataset(worker: Mapping[str, Any] | None) -> bool:
    if worker is None:
        return False
    fetcher = worker.get("fetcher_state") or {}
    return worker.get("dataset_state") is not None or fetcher.get("dataset_iter_state") is not None
