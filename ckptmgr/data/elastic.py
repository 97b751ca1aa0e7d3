"""A data loader whose position in the epoch means the same on any number of ranks."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ckptmgr.data.seeds import SharedSeed, seed_from, seed_host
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
        seed: Decides those orders and the workers' random numbers. It must be the same on every
            rank. By default it is what rank 0 has passed to `torch.manual_seed`.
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
        seed: int | None = None,
        drop_last: bool = False,
        process_group: "dist.ProcessGroup | None" = None,
        **options: Any,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise CheckpointError(
                "ElasticLoader needs a dataset with __len__ and __getitem__. For a stream, "
                "register a DataLoader."
            )
        if type(batch_size) is not int or batch_size < 1:
            raise CheckpointError(f"batch_size must be a positive int, not {batch_size!r}.")
        if taken := [name for name in _OURS if name in options]:
            raise CheckpointError(f"ElasticLoader decides the order itself. Leave out {taken[0]}.")
        self.dataset = dataset
        self.batch_size = batch_size
        self.epoch = 0
        self._position = 0
        self._shuffle = bool(shuffle)
        self._seed = SharedSeed(len(dataset)) if seed is None else operator.index(seed)
        self._drop_last = drop_last
        self._group = process_group
        self._sampler = _Sampler()
        # With a generator of its own, starting a pass draws nothing from the global stream.
        self._loader = DataLoader(
            dataset, batch_sampler=self._sampler, generator=torch.Generator("cpu"), **options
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
            self._end_epoch()
        starts = self._starts(self._position)
        key = (self._settled_seed(), self.epoch)
        rest = _RestOfEpoch(self._order(key), starts, self._rank(), self._ranks(), key)
        self._sampler.rest = rest
        with torch.device("cpu"):  # DataLoader draws its seed on the default device
            loaded = iter(self._loader)
        for start, batch in zip(starts, loaded, strict=True):
            if self._sampler.rest is not rest:
                raise CheckpointError(
                    "This pass over an ElasticLoader was overtaken by a resume or by another "
                    "pass. Start iterating after resume(), and keep to one pass at a time."
                )
            if start == starts[-1]:
                self._end_epoch()
            else:
                self._position = start + starts.step
            yield batch

    def state_dict(self) -> dict[str, Any]:
        """Return its position, which is the same on every rank."""
        return {
            "epoch": self.epoch,
            "position": self._position,
            "length": len(self.dataset),
            "seed": self._settled_seed(),
            "shuffle": self._shuffle,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position, in the order that the saved seed gives."""
        if state["position"] and state["length"] != len(self.dataset):
            raise CheckpointError(
                f"The dataset had {state['length']} samples in the middle of this epoch, and now "
                f"has {len(self.dataset)}."
            )
        self.epoch = state["epoch"]
        self._position = state["position"]
        self._seed = state["seed"]
        self._shuffle = state["shuffle"]
        self._sampler.rest = None

    def _settled_seed(self) -> int:
        if isinstance(self._seed, SharedSeed):
            self._seed = self._seed.get()
        return self._seed

    def _end_epoch(self) -> None:
        self.epoch += 1
        self._position = 0

    def _rank(self) -> int:
        return dist.get_rank(self._group) if is_distributed() else 0

    def _ranks(self) -> int:
        return dist.get_world_size(self._group) if is_distributed() else 1

    def _starts(self, position: int) -> range:
        """Return where in the epoch each remaining step starts."""
        step = self.batch_size * self._ranks()
        end = len(self.dataset)
        if self._drop_last:
            end -= step - 1
        return range(position, end, step)

    def _order(self, key: tuple[int, int]) -> torch.Tensor:
        if not self._shuffle:
            return torch.arange(len(self.dataset), device="cpu")
        generator = torch.Generator("cpu").manual_seed(seed_from(key))
        return torch.randperm(len(self.dataset), generator=generator, device="cpu")


def steps_left(loader: ElasticLoader) -> int:
    """Return how many batches the next `for` loop over it gives."""
    return len(loader._starts(loader._position))


class _RestOfEpoch(NamedTuple):
    order: torch.Tensor
    starts: range
    rank: int
    ranks: int
    key: tuple[int, int]
    """The seed and the epoch."""

    def batches(self) -> Iterator[list[int]]:
        """Yield this rank's indices for each step."""
        for start in self.starts:
            count = min(self.starts.step, len(self.order) - start)
            padding = -count % self.ranks
            end = start + count + padding
            places = torch.arange(start + self.rank, end, self.ranks, device="cpu")
            indices = self.order[places % len(self.order)].tolist()
            yield _Indices(indices, seed_from(self.key, start, self.rank))


class _Sampler:
    """The batch sampler. It outlives a pass, as persistent workers need."""

    rest: _RestOfEpoch | None = None

    def __iter__(self) -> Iterator[list[int]]:
        return iter(()) if self.rest is None else self.rest.batches()


class _Indices(list[int]):
    """Seeds the worker that unpickles it, so augmentation does not depend on what came before."""

    def __init__(self, indices: list[int], seed: int) -> None:
        super().__init__(indices)
        self._seed = seed

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, (list(self), self._seed)


def _seed_worker(indices: list[int], seed: int) -> list[int]:
    if get_worker_info() is not None:
        seed_host(seed)
    return indices
