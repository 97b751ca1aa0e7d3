"""Takes batches from one of torch's iterators, and keeps the marks from which to go on."""

from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

from ckptmgr.data import internals
from ckptmgr.data.attributes import Values
from ckptmgr.data.bookmarks import Mark, PassRecord, SamplerState
from ckptmgr.data.internals import Loader, TorchIterator
from ckptmgr.data.order import Draws
from ckptmgr.data.randomness import Journal
from ckptmgr.data.workers import Carried, Carrier, WorkerState


class LiveMark(NamedTuple):
    """A `Mark`, as it is kept until a save wants it."""

    fetches: int
    workers: Sequence[WorkerState | None]
    next_worker: int = 0
    torchdata: internals.TorchdataState | None = None

    @classmethod
    def from_record(cls, mark: Mark, workers: int) -> "LiveMark":
        states: list[WorkerState | None] = [None] * max(workers, 1)
        for index, record in enumerate(mark["workers"]):
            if record is not None:
                states[index] = WorkerState.from_record(record)
        return cls(mark["fetches"], states, mark["next_worker"], mark["torchdata"])

    def record(self) -> Mark:
        return Mark(
            fetches=self.fetches,
            workers=[None if state is None else state.record() for state in self.workers],
            next_worker=self.next_worker,
            torchdata=self.torchdata,
        )


class WhatToNote(NamedTuple):
    """What a pass must note as it goes."""

    is_replayed: bool
    """Whether it is over a stream with no state, which can only be read again from its start."""
    notes_each_fetch: bool
    """Whether the present state will not do for a save, as when a wrapper reads ahead."""
    needs_sampler_state: bool


class Beginning(NamedTuple):
    """How a pass began, or was taken up again."""

    mark: LiveMark
    seed: int
    attributes: Values | None
    sampler_state: SamplerState | None


class Pass:
    """What is known of one pass. It does not hold the iterator, whose workers end with the loop."""

    def __init__(
        self,
        plan: WhatToNote,
        beginning: Beginning,
        carrier: Carrier,
        journal: Journal,
        draws: Draws | None,
    ) -> None:
        mark = beginning.mark
        self.workers = list(mark.workers)
        """Each one's state after its latest batch."""
        self.is_exhausted = False
        self.is_left = False
        self._plan = plan
        self._beginning = beginning
        self._carrier = carrier
        self._journal = journal
        self._draws = draws
        self._fetches = mark.fetches
        self._next_worker = mark.next_worker
        self._marks = deque([mark])
        self._sampler_states = deque([(mark.fetches, beginning.sampler_state)])

    @property
    def batches(self) -> int:
        """How many it has fetched."""
        return self._fetches - self.is_exhausted

    def fetch(self, loader: Loader, iterator: TorchIterator, unused: int) -> object:
        """Return the next batch. The loop has yet to receive the last `unused` ones."""
        if self.is_exhausted:
            raise StopIteration
        if self._plan.notes_each_fetch:
            self._add_mark(loader)
            self._forget_before(self._fetches - unused)
        self._fetches += 1
        draws_here = not loader.num_workers and self._plan.notes_each_fetch
        try:
            with self._journal.step(self._fetches) if draws_here else nullcontext():
                return self.unpack(next(iterator))
        except StopIteration:
            self.is_exhausted = True
            raise

    def unpack(self, batch: object) -> object:
        """Return a batch without the state that it carries."""
        if not isinstance(batch, Carried):
            return batch
        self.workers[batch.worker] = batch.state
        self._next_worker = (batch.worker + 1) % len(self.workers)
        return batch.batch

    def go_on(self) -> None:
        """End a replay."""
        self._journal.go_on()
        if self._draws is not None:
            self._draws.journal.go_on()

    def record(self, loader: Loader, unused: int) -> PassRecord:
        """Return the pass as the loop knows it, which has yet to receive `unused` batches."""
        batches = self.batches - unused
        is_exhausted = self.is_exhausted and not unused
        if not (self.is_exhausted and self._plan.notes_each_fetch):
            self._add_mark(loader)
        self._forget_before(self._fetches if is_exhausted else batches)
        mark = self._marks[0]
        if is_exhausted and self._plan.is_replayed:  # only persistent workers outlast it
            mark = next_start(self.workers)
        order = None
        if self._draws is not None:
            order = self._draws.record(self._sampler_states[0][1])
        return PassRecord(
            batches=batches,
            fetches=self._fetches,
            is_exhausted=is_exhausted,
            is_left=self.is_left,
            is_over=False,
            seed=self._beginning.seed,
            attributes=self._beginning.attributes,
            mark=mark.record(),
            journal=self._journal.entries(since=mark.fetches),
            order=order,
        )

    def _add_mark(self, loader: Loader) -> None:
        # A sampler or stream that has just been loaded may not know its place until it has moved.
        is_as_loaded = 0 < self._fetches == self._beginning.mark.fetches
        if self._plan.is_replayed or is_as_loaded:
            return
        torchdata = None
        if internals.is_torchdatas(loader):
            snapshot = internals.snapshot_of(loader)
            if snapshot is None:
                return
            if self._plan.needs_sampler_state:
                self._sampler_states.append((self._fetches, snapshot.sampler))
            if snapshot.has_dataset and snapshot.batches_since:
                return
            torchdata = snapshot.state if snapshot.has_dataset else None
        workers = list(self.workers) if loader.num_workers else [self._carrier.state()]
        self._marks.append(LiveMark(self._fetches, workers, self._next_worker, torchdata))

    def _forget_before(self, fetches: int) -> None:
        """Keep the last mark from which that point can be reached, and the later ones."""
        while len(self._marks) > 1 and self._marks[1].fetches <= fetches:
            self._marks.popleft()
        while len(self._sampler_states) > 1 and self._sampler_states[1][0] <= fetches:
            self._sampler_states.popleft()


class Running:
    """A pass with its iterator."""

    def __init__(self, the_pass: Pass, iterator: TorchIterator) -> None:
        self.the_pass = the_pass
        self.iterator = iterator
        self.ahead: deque[object] = deque()
        """The batches that a replay has fetched, because the saved pass had read ahead."""

    def fetch(self, loader: Loader, unused: int) -> object:
        """Return the iterator's next batch. The consumer holds `unused` earlier ones back."""
        return self.the_pass.fetch(loader, self.iterator, unused + len(self.ahead))


def next_start(workers: Sequence[WorkerState | None]) -> LiveMark:
    """Return the mark with which the next pass begins, if these workers serve that too."""
    states = [None if state is None else WorkerState(state.generators) for state in workers]
    return LiveMark(0, states)
