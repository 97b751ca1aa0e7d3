"""Has each batch carry the state in which it left its worker, and starts a worker from that."""

import inspect
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ckptmgr.data import internals
from ckptmgr.data.bookmarks import WorkerRecord
from ckptmgr.data.order import Stateful
from ckptmgr.data.parts import parts_of
from ckptmgr.data.randomness import Generators


class WorkerState(NamedTuple):
    """A `WorkerRecord` that is cheap to send and to pin, since few are ever looked at."""

    generators: bytes
    dataset: bytes | None = None
    has_ended: bool = False

    @classmethod
    def from_record(cls, record: WorkerRecord) -> "WorkerState":
        dataset = None if record["dataset"] is None else pickle.dumps(record["dataset"])
        return cls(pickle.dumps(record["generators"]), dataset, record["has_ended"])

    def record(self) -> WorkerRecord:
        dataset = None if self.dataset is None else pickle.loads(self.dataset)
        generators = pickle.loads(self.generators)
        return WorkerRecord(generators=generators, dataset=dataset, has_ended=self.has_ended)


class Carried(NamedTuple):
    """What a worker sends."""

    batch: object
    worker: int
    state: WorkerState


class Carrier:
    """Stands in for a loader's `collate_fn` and `worker_init_fn`. Each worker has a copy."""

    def __init__(
        self,
        loader: DataLoader[Any],
        states: Sequence[WorkerState | None],
        seed: int | None,
        *,
        saves_dataset: bool,
    ) -> None:
        self._collate: Callable[[Any], object] = loader.collate_fn
        self._init_worker = loader.worker_init_fn
        notes_the_end = saves_dataset or (loader.num_workers and not loader.persistent_workers)
        self._batch_size = loader.batch_size if is_stream(loader) and notes_the_end else None
        self._saves_dataset = saves_dataset
        self._seed = seed
        self._states = states
        self._worker: int | None = None
        self._dataset: Any = None
        self._generators: Generators | None = None
        self._dataset_state: bytes | None = None
        self._has_ended = False
        self._repeats_last_batch = False

    def __call__(self, samples: Any) -> object:
        if self._repeats_last_batch:
            self._repeats_last_batch = False
            self.set_generators()
            raise StopIteration
        self._has_ended = self._batch_size is not None and len(samples) < self._batch_size
        batch = self._collate(samples)
        if self._worker is None:
            return batch
        return Carried(batch, self._worker, self.state())

    def start_worker(self, worker: int) -> None:
        """Run in a worker as it starts."""
        info = get_worker_info()
        assert info is not None
        if self._seed is not None:
            internals.seed_worker(info, self._seed)
        if self._init_worker is not None:
            self._init_worker(worker)
        self._worker = worker
        parts = parts_of({"dataset": info.dataset, "collate_fn": self._collate})
        self.start(info.dataset, Generators(parts))

    def start(self, dataset: object, generators: Generators) -> None:
        """Run in the process that reads the dataset, before it does."""
        self._dataset = dataset
        self._generators = generators
        record = self._saved()
        if record is None:
            return
        if record["dataset"] is not None:
            self._dataset_state = pickle.dumps(record["dataset"])
            self._dataset.load_state_dict(record["dataset"])
        self._has_ended = record["has_ended"]
        self._repeats_last_batch = record["has_ended"]
        self.set_generators()

    def set_generators(self) -> None:
        """Give the generators of this process their saved state."""
        record = self._saved()
        if record is not None and self._generators is not None:
            self._generators.set(record["generators"])

    def state(self) -> WorkerState:
        """Return the state of this process."""
        assert self._generators is not None
        if self._saves_dataset and not self._has_ended:
            self._dataset_state = pickle.dumps(self._dataset.state_dict())
        generators = pickle.dumps(self._generators.get())
        return WorkerState(generators, self._dataset_state, self._has_ended)

    def _saved(self) -> WorkerRecord | None:
        index = self._worker or 0
        state = self._states[index] if index < len(self._states) else None
        return None if state is None else state.record()


def is_stream(loader: DataLoader[Any]) -> bool:
    """Tell whether a loader's dataset is an iterable one."""
    return isinstance(loader.dataset, IterableDataset)


def has_stateful_stream(loader: DataLoader[Any]) -> bool:
    """Tell whether a loader's dataset is a stream that can say exactly where it stands."""
    dataset = loader.dataset
    if not (is_stream(loader) and isinstance(dataset, Stateful)):
        return False
    try:
        inspect.signature(dataset.state_dict).bind()
    except TypeError:  # it is meant for a loader of its own, which tells it how far it has come
        return False
    # A stream of Hugging Face's leaves its shuffle buffer out of its state. And it goes back to a
    # loaded state in every later pass, which cannot be undone inside a persistent worker.
    if _is_hugging_faces(dataset) and loader.persistent_workers:
        return False
    kinds = {type(part).__name__ for _, part in parts_of({"dataset": dataset})}
    return "BufferShuffledExamplesIterable" not in kinds


def forget_loaded_state(dataset: object) -> None:
    """Have the next pass over a stream begin at its start."""
    if _is_hugging_faces(dataset):
        vars(dataset)["_starting_state_dict"] = None


def _is_hugging_faces(dataset: object) -> bool:
    return "_starting_state_dict" in getattr(dataset, "__dict__", ())
