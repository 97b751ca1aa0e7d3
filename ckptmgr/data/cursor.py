"""Follows the passes over one `DataLoader`, and has the next `iter` take a saved one up."""

from collections.abc import Callable, Iterator
from typing import Any

from ckptmgr.data import internals
from ckptmgr.data.bookmarks import Mark, OrderRecord, PassRecord, bare_pass
from ckptmgr.data.intercepting import OwnIter
from ckptmgr.data.internals import Loader, LoaderState
from ckptmgr.data.passes import Pass, Running
from ckptmgr.data.starting import Starter


class Cursor:
    """Knows where the latest pass over a loader stands. It belongs to the loader."""

    def __init__(self, loader: Loader) -> None:
        self.starter = Starter(loader)
        self.unused: Callable[[], int] | None = None
        """For a consumer that reads ahead: how many batches it holds back from the loop."""
        self.passes = 0
        """How many the run has begun."""
        self.given = 0
        """How many batches it has handed out in this process."""
        self.loads = 0
        self._latest: Pass | None = None
        self._ahead = 0  # batches of that pass that a replay has fetched for the consumer
        self._pending: PassRecord | None = None

    def record(self) -> PassRecord | None:
        """Return the latest pass, or the one that waits to be taken up."""
        self._adopt()
        if self._latest is None:
            return self._pending
        return self._latest.record(self.starter.loader, self._ahead + self._unused())

    def has_moved(self) -> bool:
        """Tell whether a pass has begun since the loader was registered or loaded."""
        return self._latest is not None

    def load(self, record: PassRecord | None) -> None:
        """Have the next `iter`, or the next batch of a running loop, go on with a saved pass."""
        self._await(record)
        self.loads += 1

    def end_pass(self, *, runs_out: bool) -> None:
        """Have the next `iter` begin a new pass, and not go on with the loaded one.

        With `runs_out`, the sampler is asked for more, as by a `for` loop after the last batch.
        """
        if self._pending is None:
            return
        record = self._pending.copy()
        order = record["order"]
        runs_out = runs_out and order is not None and not order["is_exhausted"]
        self.starter.finish_order(record, runs_out=runs_out)
        if order is not None and runs_out:
            record["order"] = order | {"is_exhausted": True}
        record["is_over"] = True
        self._pending = record

    def iterate(self, own_iter: OwnIter) -> Iterator[Any]:
        """Stand for the loader's `__iter__`."""
        return _Batches(self, own_iter)

    def begin(self, own_iter: OwnIter) -> Running | None:
        """Start what `iter` is to give: a new pass, the rest of a saved one, or nothing."""
        self._adopt()
        record = self._pending
        reads_ahead = self.unused is not None
        if record is None:
            running = self.starter.begin(own_iter, self._latest, reads_ahead)
            self.passes += 1
        elif record["is_over"]:
            running = self.starter.begin_after(record, own_iter, reads_ahead)
            self.passes += 1
        elif record["is_exhausted"]:
            self.end_pass(runs_out=False)
            return None
        else:
            running = self.starter.resume(record, reads_ahead)
        self._pending = None
        self._follow(running)
        return running

    def fetch(self, running: Running) -> object:
        """Return the next batch of a pass, which is then the latest."""
        try:
            if running.ahead:
                batch = running.ahead.popleft()
            else:
                batch = running.fetch(self.starter.loader, self._unused())
        finally:
            self._follow(running)
        self.given += 1
        return batch

    def _follow(self, running: Running) -> None:
        self._latest = running.the_pass
        self._ahead = len(running.ahead)

    def _await(self, record: PassRecord | None) -> None:
        internals.drop_iterator(self.starter.loader)
        self._pending = record
        self._latest = None

    def _unused(self) -> int:
        return 0 if self.unused is None else self.unused()

    def _adopt(self) -> None:
        """Take over a pass that torch or torchdata has prepared without us, if there is one."""
        loader = self.starter.loader
        loaded = internals.loaded_state(loader)
        early = internals.early_state(loader)
        iterator = internals.kept_iterator(loader)
        if loaded is not None:  # the script has called `load_state_dict` itself
            record = pass_from(loaded)
            self._await(record)
            self.starter.load_sampler(record)
            if loaded.is_exhausted:
                self.end_pass(runs_out=False)
        elif early is not None and self._pending is not None:
            self._await(self._pending)
        elif early is not None:
            self._await(pass_from(early))
            self.passes += 1
        elif iterator is not None and loader.persistent_workers and self._latest is None:
            # These workers send no state, so others take their place.
            self._await(bare_pass(0) | {"is_over": True, "seed": internals.seed_of(iterator)})


class _Batches:
    """What `iter` returns. Apart from its batches, it shows all of torch's own iterator."""

    def __init__(self, cursor: Cursor, own_iter: OwnIter) -> None:
        self._cursor = cursor
        self._own_iter = own_iter
        self._running: Running | None = None
        self._begin()

    def __iter__(self) -> "_Batches":
        return self

    def __next__(self) -> object:
        if self._loads != self._cursor.loads:  # a resume or rollback has overtaken the pass
            self._begin()
        if self._running is None:
            raise StopIteration
        return self._cursor.fetch(self._running)

    def __len__(self) -> int:
        return 0 if self._running is None else len(self._running.iterator)

    def __getattr__(self, name: str) -> Any:
        running = vars(self).get("_running")
        if running is None:
            raise AttributeError(name)
        return getattr(running.iterator, name)

    def __del__(self) -> None:
        if self._running is not None:
            self._running.the_pass.is_left = True

    def _begin(self) -> None:
        self._running = None  # which ends its workers
        self._loads = self._cursor.loads
        self._running = self._cursor.begin(self._own_iter)


def pass_from(snapshot: LoaderState) -> PassRecord:
    """Return the pass that a `StatefulDataLoader`'s own state describes."""
    record = bare_pass(snapshot.batches + snapshot.batches_since)
    record["is_exhausted"] = snapshot.is_exhausted
    record["seed"] = snapshot.seed
    record["order"] = OrderRecord(
        journal={},
        draws=record["batches"],
        last=None,
        is_exhausted=snapshot.is_exhausted,
        state=snapshot.sampler,
    )
    if snapshot.has_dataset:
        record["mark"] = Mark(
            fetches=snapshot.batches,
            workers=[],
            next_worker=snapshot.next_worker,
            torchdata=snapshot.state,
        )
    return record
