"""torchdata's `StatefulDataLoader`, whose own two methods do not resume a run exactly.

Its `state_dict` starts a pass over the data if none has begun. The first pass after a load has four
more faults. It draws a seed that the unbroken run did not. It is empty if the last batch had been
handed out. Its sampler forgets its position until it has given a batch. And torch's own random
samplers draw a new order in it.

A subclass or a wrapper, such as accelerate's, keeps its own `state_dict` and `load_state_dict`.
What that load hands on to torchdata is mended in the same way.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from ckptmgr.errors import CheckpointError
from ckptmgr.objects.handler import Handler, Registration
from ckptmgr.objects.loads import Load, LoadContext, Mismatch
from ckptmgr.objects.metadata import ObjectMetadata, Saved
from ckptmgr.objects.saved_values import own_copy, revived

_RANDOM_SAMPLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


def stateful_loader_in(value: object) -> Any:
    """Return the `StatefulDataLoader` that a loader is or wraps, without importing torchdata."""
    if isinstance(value, Mapping | type) or not hasattr(type(value), "__iter__"):
        return None
    candidates = (value, *getattr(value, "__dict__", {}).values())
    loaders = (each for each in candidates if isinstance(each, DataLoader))
    found = [each for each in loaders if "next_iter_state" in vars(each)]
    if found and isinstance(value, DataLoader):
        return found[0]
    if len(found) == 1 and hasattr(value, "load_state_dict"):
        return found[0]
    return None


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

    def __init__(self, registration: Registration) -> None:
        super().__init__(registration)
        self._loader = stateful_loader_in(self.bare)
        if self._loader is None:
            raise CheckpointError(
                f"{self.name} cannot save its position. Give the Accelerator that prepares it "
                "dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True)."
            )
        load_module = getattr(self.bare.load_state_dict, "__module__", "")
        self._has_stock_load = load_module.startswith("torchdata.")
        # To know which batch is the last, accelerate takes one more than it has handed out.
        self._reads_ahead = hasattr(self.bare, "end_of_dataloader")
        self._sampler = _make_replayable(self._loader)
        self._loaded: object = {}
        self._has_ended = False
        self._resumed_pass: tuple[object, int] | None = None

    @classmethod
    def takes(cls, registration: Registration) -> bool:
        loader = registration.bare
        if registration.is_data:
            return False
        if isinstance(loader, DataLoader) and not getattr(loader, "use_stateful_dataloader", True):
            return True  # only to refuse it, since accelerate has given it a useless `state_dict`
        return stateful_loader_in(loader) is not None

    def capture(self) -> Any:
        # Any other wrapper may have state that changes while its loader stands still.
        if isinstance(self.bare, DataLoader) and not self._has_moved():
            return self._loaded
        return self.bare.state_dict()

    def describe(self) -> ObjectMetadata:
        metadata: ObjectMetadata = {
            "workers": self._loader.num_workers,
            "batches": self._length(),
            "ended": self._is_at_end(),
            "drawn_from": None if self._sampler is None else self._sampler.drawn_from,
            "generators": [generator.get_state() for generator in self._generators()],
        }
        if self._reads_ahead:
            metadata["epoch"] = self._epoch()
        return metadata

    def prepare(self, saved: Saved, context: LoadContext) -> Load:
        value, metadata = saved
        is_stock = isinstance(value, Mapping) and (not value or "_iterator_finished" in value)
        if self._has_stock_load and not is_stock:
            raise Mismatch("expected the state of a StatefulDataLoader")
        if value:
            here = {"workers": self._loader.num_workers, "batches": self._length()}
            for key, count in here.items():
                saved_count = metadata.get(key, count)
                if saved_count != count:
                    raise Mismatch(f"it had {saved_count} {key}, and has {count}")
        apply = partial(self._load, revived(saved), own_copy(metadata))
        return Load(apply) if self._has_stock_load else self.trial(apply)

    def _load(self, state: object, metadata: ObjectMetadata) -> None:
        loader = self._loader
        if state or not loader._initial_iter_for_state_dict:
            _rewind(loader)
        if state:
            self.bare.load_state_dict(state)
        pass_state = loader.next_iter_state
        loader.next_iter_state = None
        self._loaded = state
        self._resumed_pass = None
        self._has_ended = False
        streams = metadata.get("generators", [])
        for generator, stream in zip(self._generators(), streams, strict=False):
            generator.set_state(stream)
        if self._sampler is not None:
            self._sampler.drawn_from = own_copy(metadata.get("drawn_from"))
        if self._reads_ahead and "epoch" in metadata:
            self.bare.iteration = metadata["epoch"]
        if pass_state:
            self._has_ended = pass_state["_iterator_finished"] or bool(metadata.get("ended"))
            loader._get_iterator = partial(self._resume_pass, pass_state)

    def _resume_pass(self, pass_state: object) -> object:
        """Stand in, once, for the method with which the loader starts a pass."""
        loader = self._loader
        del loader._get_iterator
        streams = [(generator, generator.get_state()) for generator in self._generators()]
        # The pass that is replayed to its end must not use up the epoch of the next one.
        sampler = _sampler_owner(loader).sampler
        epoch = getattr(sampler, "epoch", None) if self._has_ended else None
        if self._sampler is not None:
            self._sampler.to_replay = self._sampler.drawn_from
        with torch.random.fork_rng(devices=[]):
            loader.next_iter_state = own_copy(pass_state)
            iterator = loader._get_iterator()
            if isinstance(iterator._sampler_iter, islice):
                self._catch_up(iterator)
            if self._has_ended:  # to its very end, so that `iter` goes on to a fresh pass
                next(iterator, None)
        if self._sampler is not None:
            self._sampler.to_replay = None
        if epoch is not None and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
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
        drawn_ahead = list(islice(indices, 1)) if self._reads_ahead else []
        iterator._sampler_iter = chain(drawn_ahead, indices)

    def _is_at_end(self) -> bool:
        """Tell whether the last batch of a pass has been handed out."""
        if not self._has_moved():
            return self._has_ended
        if self._reads_ahead:
            return bool(self.bare.end_of_dataloader)
        return bool(self._loader._iterator._num_yielded == self._length())

    def _epoch(self) -> int:
        """Return the epoch that accelerate gives its sampler when the next loop starts."""
        wrapper = self.bare
        epoch = int(wrapper.iteration)
        is_open = any(each is wrapper for each in wrapper.gradient_state.dataloader_references)
        if is_open and self._has_moved() and wrapper.end_of_dataloader:
            return epoch + 1
        return epoch

    def _has_moved(self) -> bool:
        """Tell whether the loader has given a batch since it was built or loaded."""
        iterator = self._loader._iterator
        if iterator is None:
            return False
        if self._loader._initial_iter_for_state_dict:
            return bool(iterator._num_yielded)
        return self._resumed_pass != (iterator, iterator._num_yielded)

    def _length(self) -> int | None:
        if isinstance(self._loader.dataset, IterableDataset):
            return None
        try:
            return len(self._loader)
        except TypeError:
            return None

    def _generators(self) -> list[torch.Generator]:
        sampler = getattr(_sampler_owner(self._loader), "sampler", None)
        found = (getattr(owner, "generator", None) for owner in (self._loader, sampler))
        return [generator for generator in found if isinstance(generator, torch.Generator)]


def _make_replayable(loader: Any) -> _Replayable | None:
    """Put a stand-in in the place of a loader's sampler, if that is one of torch's random ones."""
    attributes = vars(_sampler_owner(loader))
    sampler = attributes.get("sampler")
    if isinstance(sampler, _Replayable):
        return sampler
    if not isinstance(sampler, _RANDOM_SAMPLERS) or hasattr(sampler, "state_dict"):
        return None
    replayable = _Replayable(sampler)
    attributes["sampler"] = replayable
    if loader.num_workers and loader._initial_iter_for_state_dict:
        _rewind(loader)  # its workers have drawn an order that nobody noted
    return replayable


def _sampler_owner(owner: object) -> Any:
    """Return the loader, or its innermost batch sampler that draws on a sampler."""
    batch_sampler = getattr(owner, "batch_sampler", None)
    if batch_sampler is None:
        return owner
    inner = _sampler_owner(batch_sampler)
    return inner if hasattr(inner, "sampler") else owner


def _rewind(loader: Any) -> None:
    """Drop a loader's pass and any state that waits for one, whatever a subclass's load does."""
    loader._iterator = None
    loader.next_iter_state = None
    loader._initial_iter_for_state_dict = False
    vars(loader).pop("_get_iterator", None)
