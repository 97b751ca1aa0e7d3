"""Starts a pass over a loader: a new one as torch would, or a saved one where it stood.

A saved pass is acted out again. That draws its indices again, but reads no sample that the loop has
received, unless the dataset is a stream with no state. The generators and the sampler's attributes
are left as they were.
"""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from torch.utils.data import IterableDataset, Sampler

from ckptmgr.data import internals
from ckptmgr.data.attributes import Attributes, Values
from ckptmgr.data.bookmarks import PassRecord, bare_pass, start_mark
from ckptmgr.data.intercepting import OwnIter
from ckptmgr.data.internals import Loader
from ckptmgr.data.order import Draws, Order, Stateful
from ckptmgr.data.parts import parts_of
from ckptmgr.data.passes import Beginning, LiveMark, Pass, Running, WhatToNote, next_start
from ckptmgr.data.randomness import Generators, Journal
from ckptmgr.data.workers import Carrier, forget_loaded_state, has_stateful_stream, is_stream
from ckptmgr.progress import progress

# Their samplers keep nothing that a replay would miss.
_KNOWN_PACKAGES = ("torch.", "torchdata.", "accelerate.")


class Starter:
    """Starts the passes over one loader, which it does not keep alive."""

    def __init__(self, loader: Loader) -> None:
        self._loader = weakref.ref(loader)
        # torchdata saves the state of a dataset itself.
        self._saves_dataset = has_stateful_stream(loader) and not internals.is_torchdatas(loader)
        keepers = self._keepers_of_order()
        self.attributes = Attributes(keepers)
        self._has_unknown_sampler = not all(
            type(keeper).__module__.startswith(_KNOWN_PACKAGES) for _, keeper in keepers
        )
        self._order: Order | None = None

    @property
    def loader(self) -> Loader:
        """The loader."""
        loader = self._loader()
        assert loader is not None
        return loader

    def generators(self) -> Generators:
        """Return those that the loader may draw from in this process."""
        loader = self.loader
        orderers = {"generator": loader.generator, "sampler": internals.sampler_of(loader)}
        readers = {"dataset": loader.dataset, "collate_fn": loader.collate_fn}
        return Generators([*parts_of(orderers, avoid=loader.dataset), *parts_of(readers)])

    def begin(self, own_iter: OwnIter, previous: Pass | None, reads_ahead: bool) -> Running:
        """Start a new pass, with the very draws that the loader would make without us."""
        loader = self.loader
        generators = self.generators()
        start = LiveMark.from_record(start_mark(), loader.num_workers)
        persisting = internals.kept_iterator(loader) if loader.persistent_workers else None
        if persisting is not None and previous is not None:
            for batch in internals.prefetched(persisting):
                previous.unpack(batch)
            start = next_start(previous.workers)
        elif not is_stream(loader):
            self._order = Order(internals.sampler_of(loader), generators, self.attributes)
        if self._saves_dataset:
            forget_loaded_state(loader.dataset)

        journal = Journal(generators)
        with self._carrying(generators, start, seed=None) as carrier:
            if self._order is None:
                draws = None
                attributes: Values | None = self.attributes.changed()
                with journal.step(0):
                    iterator = own_iter()
            else:
                with internals.sampling_with(loader, self._order):
                    iterator = own_iter()
                draws = self._order.latest
                assert draws is not None
                attributes = draws.attributes
        beginning = Beginning(start, internals.seed_of(iterator), attributes, None)
        plan = self._plan(reads_ahead, has_sampler_state=False)
        return Running(Pass(plan, beginning, carrier, journal, draws), iterator)

    def begin_after(self, record: PassRecord, own_iter: OwnIter, reads_ahead: bool) -> Running:
        """Start the pass that follows a saved one."""
        if not self._outlasts(record):
            return self.begin(own_iter, None, reads_ahead)
        mark = record["mark"]
        if is_stream(self.loader) and record["is_exhausted"] and not mark["fetches"]:
            following = bare_pass(0)  # the saved stream need not be read again
            following["seed"] = record["seed"]
            following["mark"] = mark
            return self.resume(following, reads_ahead)
        previous = self.resume(record, reads_ahead)
        return self.begin(own_iter, previous.the_pass, reads_ahead)

    def resume(self, record: PassRecord, reads_ahead: bool) -> Running:
        """Start a saved pass where it stood."""
        with self._acting_out(record, keeps_attributes=record["is_over"]):
            running = self._reopen(record, reads_ahead)
            # torchdata's state may be from after a stream's end. Some streams are then at their
            # start. Others keep it for their next pass, which would be empty unless it is used up.
            is_torchdatas = record["mark"]["torchdata"] is not None
            if is_torchdatas and internals.goes_past_end(running.iterator):
                running = self._reopen(record, reads_ahead)
            first = running.the_pass.batches
            to_skip = max(record["batches"] - first, 0)
            with progress("Replaying the data", to_skip, unit="batches") as advance:
                for fetch in range(first, record["fetches"]):
                    with suppress(StopIteration):
                        batch = running.fetch(self.loader, unused=0)
                        advance(1)
                        if fetch >= record["batches"]:
                            running.ahead.append(batch)
        running.the_pass.go_on()
        return running

    def finish_order(self, record: PassRecord, *, runs_out: bool) -> None:
        """Leave the sampler as a saved pass did. With `runs_out`, then ask it for more."""
        order = record["order"]
        if order is None or (order["state"] is None and not runs_out):
            return
        count = max(record["batches"], order["draws"])
        with self._acting_out(record, keeps_attributes=False):
            draws = self._resume_order(record, count)
            has_more = order["is_exhausted"] and next(draws, None) is not None
        if runs_out:
            draws.journal.go_on()
            has_more = next(draws, None) is not None
        if has_more:  # to this sampler, the state at the end of a pass means the start of the next
            with self._acting_out(record, keeps_attributes=False):
                self._resume_order(record, count)

    def load_sampler(self, record: PassRecord) -> None:
        """Give the sampler its own saved state, in which torchdata's has its generator."""
        if not is_stream(self.loader):
            with Generators().kept():
                self._resume_order(record, 0)

    def _reopen(self, record: PassRecord, reads_ahead: bool) -> Running:
        """Start an iterator at a saved pass's mark."""
        loader = self.loader
        generators = self.generators()
        start = LiveMark.from_record(record["mark"], loader.num_workers)
        attributes = self.attributes.changed()
        draws = None
        if not is_stream(loader):
            if start.torchdata is None:  # then indices are all that it takes to skip
                start = start._replace(fetches=max(start.fetches, record["batches"]))
            draws = self._resume_order(record, start.fetches)

        journal = Journal(generators, record["journal"])
        with self._carrying(generators, start, record["seed"]) as carrier, journal.step(0):
            iterator = internals.idle_iterator(loader, start.torchdata)
        sampler = internals.sampler_of(loader) if self._order is None else self._order
        internals.set_going(
            iterator,
            sampler,
            iter(sampler) if draws is None else draws,
            batches=start.fetches,
            next_worker=start.next_worker,
        )
        if not loader.num_workers:
            carrier.set_generators()  # again, since the iterator has drawn a seed

        seed = internals.seed_of(iterator) if record["seed"] is None else record["seed"]
        sampler_state = None if record["order"] is None else record["order"]["state"]
        beginning = Beginning(start, seed, attributes, sampler_state)
        plan = self._plan(reads_ahead, has_sampler_state=sampler_state is not None)
        return Running(Pass(plan, beginning, carrier, journal, draws), iterator)

    def _resume_order(self, record: PassRecord, count: int) -> Draws:
        self._order = Order(internals.sampler_of(self.loader), self.generators(), self.attributes)
        return self._order.resume(record["order"], record["attributes"], count)

    @contextmanager
    def _acting_out(self, record: PassRecord, *, keeps_attributes: bool) -> Iterator[None]:
        """Enclose a replay. A sampler with a state of its own may keep what that gives it."""
        order = record["order"]
        with ExitStack() as stack:
            stack.enter_context(self.generators().kept())
            if keeps_attributes or order is None or order["state"] is None:
                stack.enter_context(self.attributes.kept())
            if record["attributes"] is not None:
                self.attributes.set(record["attributes"])
            yield

    @contextmanager
    def _carrying(
        self, generators: Generators, start: LiveMark, seed: int | None
    ) -> Iterator[Carrier]:
        """Have an iterator that is built in the block send its batches through a carrier."""
        loader = self.loader
        carrier = Carrier(loader, start.workers, seed, saves_dataset=self._saves_dataset)
        if not loader.num_workers:
            carrier.start(loader.dataset, generators)
        with internals.lent(loader, collate_fn=carrier, worker_init_fn=carrier.start_worker):
            yield carrier

    def _outlasts(self, record: PassRecord) -> bool:
        """Tell whether the next pass depends on how this one left the workers or the dataset."""
        if self.loader.num_workers:
            return self.loader.persistent_workers and record["seed"] is not None
        mark = record["mark"]
        return mark["torchdata"] is not None or (self._saves_dataset and bool(mark["workers"]))

    def _plan(self, reads_ahead: bool, *, has_sampler_state: bool) -> WhatToNote:
        loader = self.loader
        snapshot = internals.snapshot_of(loader)
        is_left_to_torchdata = snapshot is not None and snapshot.has_dataset
        is_our_stream = is_stream(loader) and not is_left_to_torchdata
        return WhatToNote(
            is_replayed=is_our_stream and not self._saves_dataset,
            notes_each_fetch=reads_ahead or is_our_stream or loader.num_workers > 0,
            needs_sampler_state=has_sampler_state or self._has_unknown_sampler,
        )

    def _keepers_of_order(self) -> list[tuple[str, object]]:
        """Return the samplers, one inside another, or the parts of a stream that has no state."""
        loader = self.loader
        if not is_stream(loader):
            parts = parts_of({"sampler": internals.sampler_of(loader)}, avoid=loader.dataset)
            return [(path, part) for path, part in parts if _is_sampler(path, part)]
        is_saved_by_torchdata = internals.is_torchdatas(loader) and isinstance(
            loader.dataset, Stateful
        )
        if self._saves_dataset or is_saved_by_torchdata:
            return []
        parts = parts_of({"dataset": loader.dataset})
        return [(path, part) for path, part in parts if isinstance(part, IterableDataset)]


def _is_sampler(path: str, part: object) -> bool:
    return isinstance(part, Sampler) or path.endswith("sampler")
