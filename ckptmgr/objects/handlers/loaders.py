"""torchdata's `StatefulDataLoader`, whose own two methods do not resume a run exactly.

Its `state_dict` starts a pass over the data if none has begun. The first pass after a load has four
more faults. It draws a seed that the unbroken run did not. It is empty if the last batch had been
handed out. Its sampler forgets its position until it has given a batch. And torch's own random
samplers draw a new order in it.

A subclass or a wrapper, such as accelerate's, keeps its own `state_dict` and `load_state_dict`.
What that load hands on to torchdata is mended in the same way.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from ckptmgr.objects.handlers.base import Handler, own_copy
from ckptmgr.objects.loads import Mismatch
from ckptmgr.objects.metadata import ObjectMetadata


def stateful_loader_in(value: object) -> Any:
    """Return the `StatefulDataLoader` that a loader is or wraps, without importing torchdata."""
    if isinstance(value, Mapping | type) or not hasattr(type(value), "__iter__"):
        return None
    candidates = (value, *getattr(value, "__dict__", {}).values())
    loaders = (each for each in candidates if isinstance(each, DataLoader))
    found = [each for each in loaders if "next_iter_state" in vars(each)]
    if isinstance(value, DataLoader):
        return next(iter(found), None)
    return found[0] if len(found) == 1 and hasattr(value, "load_state_dict") else None


class _Replayable:
    """Stands in for one of torch's random samplers, and notes the stream that a pass draws from."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.drawn_from: torch.Tensor | None = None
        self.to_replay: torch.Tensor | None = None

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self).get("_sampler"), name)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[int]:
        self.drawn_from = None
        return self._indices()

    def _indices(self) -> Iterator[int]:
        stream = self._sampler.generator or torch.default_generator
        if self.to_replay is not None:
            stream.set_state(self.to_replay)
        self.drawn_from = stream.get_state()
        yield from self._sampler


class LoaderHandler(Handler):
    """Restores the loader when its next pass starts, so that no worker is forked in a resume."""

    def __init__(self, given: Any) -> None:
        self._given, self._loader = given, (loader := stateful_loader_in(given))
        self.checked = getattr(given.load_state_dict, "__module__", "").startswith("torchdata.")
        # To know which batch is the last, it takes one more than it has handed out.
        self._reads_ahead = hasattr(given, "end_of_dataloader")
        owner = vars(_sampler_owner(loader))
        sampler = owner.get("sampler")
        is_stock = isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
        if is_stock and not hasattr(sampler, "state_dict"):
            sampler = owner["sampler"] = _Replayable(sampler)
            if loader.num_workers and loader._initial_iter_for_state_dict:
                _rewind(loader)  # its workers have drawn an order that nobody noted
        self._sampler = sampler if isinstance(sampler, _Replayable) else None
        self._loaded: Any = {}
        self._next_state: object = None
        self._has_ended = False
        self._resumed_pass: tuple[object, int] | None = None

    def capture(self) -> Any:
        # Any other wrapper may have state that changes while its loader stands still.
        is_idle = isinstance(self._given, DataLoader) and not self._has_moved()
        return self._loaded if is_idle else self._given.state_dict()

    def describe(self) -> ObjectMetadata:
        loader, length, ended = self._loader, self._length(), self._has_ended
        if self._has_moved():
            ended = loader._iterator._num_yielded == length
            ended = self._given.end_of_dataloader if self._reads_ahead else ended
        metadata: ObjectMetadata = {
            "workers": loader.num_workers,
            "batches": length,
            "ended": ended,
            "drawn_from": self._sampler.drawn_from if self._sampler is not None else None,
            "generators": [generator.get_state() for generator in self._generators()],
        }
        return {**metadata, "epoch": self._epoch()} if self._reads_ahead else metadata

    def prepare(self, saved: object, metadata: ObjectMetadata) -> Callable[[], object]:
        loader, here = self._loader, self.describe()
        is_stock = isinstance(saved, Mapping) and (not saved or "_iterator_finished" in saved)
        if self.checked and not is_stock:
            raise Mismatch("expected the state of a StatefulDataLoader")
        for key in ("workers", "batches") if saved else ():
            if metadata.get(key, here[key]) != here[key]:
                raise Mismatch(f"it had {metadata[key]} {key}, and has {here[key]}")
        state = own_copy(saved, metadata.get("types", []), None)
        streams = own_copy(metadata.get("generators", []), [], None)

        def load() -> None:
            if state or not loader._initial_iter_for_state_dict:
                _rewind(loader)
            if state:
                self._given.load_state_dict(state)
            self._loaded, self._resumed_pass = state, None
            self._next_state, loader.next_iter_state = loader.next_iter_state, None
            for generator, stream in zip(self._generators(), streams, strict=False):
                generator.set_state(stream)
            if self._sampler is not None:
                self._sampler.drawn_from = own_copy(metadata.get("drawn_from"), [], None)
            if self._reads_ahead and "epoch" in metadata:
                self._given.iteration = metadata["epoch"]
            self._has_ended = False
            if self._next_state:
                self._has_ended = self._next_state["_iterator_finished"] or bool(
                    metadata.get("ended")
                )
                loader._get_iterator = self._resume_pass

        return load

    def _resume_pass(self) -> object:
        loader = self._loader
        del loader._get_iterator
        streams = [(generator, generator.get_state()) for generator in self._generators()]
        # The pass that is replayed to its end must not use up the epoch of the next one.
        owner = _sampler_owner(loader)
        epoch = getattr(owner.sampler, "epoch", None) if self._has_ended else None
        if self._sampler is not None:
            self._sampler.to_replay = self._sampler.drawn_from
        with torch.random.fork_rng(devices=[]):
            loader.next_iter_state = own_copy(self._next_state, [], None)
            iterator = loader._get_iterator()
            if isinstance(iterator._sampler_iter, islice):
                self._catch_up(iterator)
            if self._has_ended:  # to its very end, so that `iter` goes on to a fresh pass
                next(iterator, None)
        if self._sampler is not None:
            self._sampler.to_replay = None
        if epoch is not None and hasattr(owner.sampler, "set_epoch"):
            owner.sampler.set_epoch(epoch)
        for generator, stream in streams:
            generator.set_state(stream)
        self._resumed_pass = None if self._has_ended else (iterator, iterator._num_yielded)
        return iterator

    def _catch_up(self, iterator: Any) -> None:
        """Draw now all that the sampler had drawn by the save, which torchdata leaves for later."""
        indices = iterator._sampler_iter
        if not self._loader.num_workers:
            indices = iter(iterator._index_sampler)
            for _ in islice(indices, iterator._sampler_iter_yielded):
                pass
        iterator._sampler_iter = chain([*islice(indices, self._reads_ahead)], indices)

    def _epoch(self) -> int:
        """Return the epoch that a wrapper gives its sampler when the next loop starts."""
        given = self._given
        is_open = any(each is given for each in given.gradient_state.dataloader_references)
        return int(given.iteration + (is_open and self._has_moved() and given.end_of_dataloader))

    def _has_moved(self) -> bool:
        iterator = self._loader._iterator
        if iterator is None or self._loader._initial_iter_for_state_dict:
            return iterator is not None and bool(iterator._num_yielded)
        return self._resumed_pass != (iterator, iterator._num_yielded)

    def _length(self) -> int | None:
        try:
            is_stream = isinstance(self._loader.dataset, torch.utils.data.IterableDataset)
            return None if is_stream else len(self._loader)
        except TypeError:
            return None

    def _generators(self) -> list[torch.Generator]:
        owners = self._loader, getattr(_sampler_owner(self._loader), "sampler", None)
        found = (getattr(owner, "generator", None) for owner in owners)
        return [generator for generator in found if isinstance(generator, torch.Generator)]


def _sampler_owner(owner: object) -> Any:
    """Return the loader, or its innermost batch sampler that draws on a sampler."""
    inner = getattr(owner, "batch_sampler", None)
    found = None if inner is None else _sampler_owner(inner)
    return found if hasattr(found, "sampler") else owner


def _rewind(loader: Any) -> None:
    """Drop a loader's pass and any state that waits for one, whatever a subclass's load does."""
    loader._iterator, loader.next_iter_state = None, None
    loader._initial_iter_for_state_dict = False
    vars(loader).pop("_get_iterator", None)
