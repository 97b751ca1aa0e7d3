"""A data loader whose position in the epoch means the same on any number of ranks."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ckptmgr.data.seeds import seed_from, seed_host
from ckptmgr.distributed import is_distributed
from ckptmgr.errors import CheckpointError

_OURS = ("sampler", "batch_sampler", "generator", "in_order")


class ElasticLoader:
    """Batches of a map-style dataset, shared out over the ranks. Register it in `state`.

    A `for` loop gives the rest of the current epoch. The position counts the samples that the loop
    has received, not those that workers have prefetched. So a run can stop at any step, and resume
    with another batch size or number of ranks or workers.

    Every rank gets as many samples as the others. So an epoch's last step is padded from the
    epoch's start, with fewer samples than there are ranks.

    Args:
        dataset: Anything with `__len__` and `__getitem__`.
        batch_size: Samples for each rank and step.
        shuffle: Give each epoch an order of its own.
        seed: Decides those orders and the workers' random numbers. The same on every rank.
        drop_last: Leave out an epoch's last step if it is short, instead of padding it.
        process_group: The ranks that share the data. By default, all.
        **options: For `DataLoader`, such as `num_workers`, `collate_fn` and `pin_memory`.

    Attributes:
        epoch: How many epochs have been handed out whole. It rises with an epoch's last batch.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        process_group: "dist.ProcessGroup | None" = None,
        **options: Any,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise CheckpointError(
                "ElasticLoader needs a dataset with __len__ and __getitem__. For a stream, put "
                "torchdata's StatefulDataLoader in rank_state."
            )
        if type(batch_size) is not int or batch_size < 1:
            raise CheckpointError(f"batch_size must be a positive int, not {batch_size!r}.")
        if taken := [name for name in _OURS if name in options]:
            raise CheckpointError(f"ElasticLoader decides the order itself. Leave out {taken[0]}.")
        self.dataset, self.batch_size = dataset, batch_size
        self._shuffle, self._seed, self._drop_last = bool(shuffle), operator.index(seed), drop_last
        self._group = process_group
        self.epoch = self._position = 0
        self._pass = _Pass()
        # With a generator of its own, starting a pass draws nothing from the global stream.
        self._loader = DataLoader(
            dataset, batch_sampler=self._pass, generator=torch.Generator("cpu"), **options
        )

    def __len__(self) -> int:
        """Return the number of steps in a whole epoch."""
        return len(self._starts(0))

    def __iter__(self) -> Iterator[Any]:
        if not self._starts(0):
            raise CheckpointError(
                f"A dataset of {len(self.dataset)} samples makes no step of "
                f"{self._starts(0).step}. Lower batch_size, or pass drop_last=False."
            )
        if not self._starts(self._position):  # too little is left for a step of this size
            self.epoch, self._position = self.epoch + 1, 0
        starts = self._starts(self._position)
        self._pass.batches = batches = _Batches(self._order(), starts, self._ranks(), self._key())
        with torch.device("cpu"):  # DataLoader draws its seed on the default device
            loaded = iter(self._loader)
        for start, batch in zip(starts, loaded, strict=True):
            if self._pass.batches is not batches:
                raise CheckpointError(
                    "This pass over an ElasticLoader was overtaken by a resume or by another "
                    "pass. Start iterating after resume(), and keep to one pass at a time."
                )
            is_last = start == starts[-1]
            self.epoch, self._position = self.epoch + is_last, 0 if is_last else start + starts.step
            yield batch

    def state_dict(self) -> dict[str, Any]:
        """Return its position, which is the same on every rank."""
        place = {"epoch": self.epoch, "position": self._position}
        return place | {"length": len(self.dataset), "seed": self._seed, "shuffle": self._shuffle}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position, in the order that the saved seed gives."""
        if state["position"] and state["length"] != len(self.dataset):
            raise CheckpointError(
                f"The dataset had {state['length']} samples in the middle of this epoch, and now "
                f"has {len(self.dataset)}."
            )
        self.epoch, self._position = state["epoch"], state["position"]
        self._seed, self._shuffle = state["seed"], state["shuffle"]
        self._pass.batches = None

    def _ranks(self) -> tuple[int, int]:
        if is_distributed():
            return dist.get_rank(self._group), dist.get_world_size(self._group)
        return 0, 1

    def _starts(self, position: int) -> range:
        """Return where in the epoch each remaining step starts."""
        step = self.batch_size * self._ranks()[1]
        return range(position, len(self.dataset) - (step - 1 if self._drop_last else 0), step)

    def _key(self) -> tuple[int, int]:
        return self._seed, self.epoch

    def _order(self) -> torch.Tensor:
        if not self._shuffle:
            return torch.arange(len(self.dataset), device="cpu")
        generator = torch.Generator("cpu").manual_seed(seed_from(self._key()))
        return torch.randperm(len(self.dataset), generator=generator, device="cpu")


class _Batches:
    """One rank's indices for the rest of an epoch."""

    def __init__(
        self, order: torch.Tensor, starts: range, ranks: tuple[int, int], key: tuple[int, int]
    ) -> None:
        self._order, self._starts, (self._rank, self._size), self._key = order, starts, ranks, key

    def __iter__(self) -> Iterator[list[int]]:
        for start in self._starts:
            count = min(self._starts.step, len(self._order) - start)
            end = start + -(-count // self._size) * self._size
            places = torch.arange(start + self._rank, end, self._size, device="cpu")
            indices = _Indices(self._order[places % len(self._order)].tolist())
            indices.seed = seed_from(self._key, start, self._rank)
            yield indices


class _Pass:
    """The batch sampler. It outlives a pass, as persistent workers need."""

    batches: _Batches | None = None

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self.batches or ())


class _Indices(list[int]):
    """Seeds the worker that unpickles it, so augmentation does not depend on what came before."""

    seed: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, (list(self), self.seed)


def _seed_worker(indices: list[int], seed: int) -> list[int]:
    if get_worker_info() is not None:
        seed_host(seed)
    return indices
