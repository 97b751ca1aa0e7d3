"""Draws a sampler's indices so that they can be drawn again, without reading any sample."""

from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any, Protocol, runtime_checkable

from ckptmgr.data.attributes import Attributes, Values
from ckptmgr.data.bookmarks import OrderRecord, SamplerState
from ckptmgr.data.randomness import Generators, Journal
from ckptmgr.logs import warn

_CHECKED_INDICES = 16


@runtime_checkable
class Stateful(Protocol):
    """An object with a state of its own."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


class Draws:
    """One pass over a sampler. Step 0 of its journal is `iter`, and step N the Nth draw."""

    def __init__(self, sampler: Iterable[object], journal: Journal, attributes: Values | None):
        self.journal = journal
        self.attributes = attributes
        """As the pass began."""
        self._count = 0
        self._last: object = None
        self._is_exhausted = False
        self._expected: tuple[int, list[int]] | None = None
        with journal.step(0):
            self._indices = iter(sampler)
        _show_state(self, self._indices)

    def __iter__(self) -> "Draws":
        return self

    def __next__(self) -> object:
        if self._is_exhausted:
            raise StopIteration
        try:
            with self.journal.step(self._count + 1):
                indices = next(self._indices)
        except StopIteration:
            self._is_exhausted = True
            raise
        self._note(indices)
        return indices

    def catch_up(self, sampler: object, saved: OrderRecord | None, count: int) -> None:
        """Come to where a saved pass stood after `count` draws."""
        if saved is not None and saved["last"] is not None:
            self._expected = (saved["draws"], saved["last"])
        with self.journal.step(1):  # if the order is new, all of this is noted as one step
            if saved is not None and saved["state"] is not None:
                self._load(sampler, saved["state"])
            while self._count < count and not self._is_exhausted:
                self.journal.replay(self._count + 1)
                try:
                    self._note(next(self._indices))
                except StopIteration:
                    self._is_exhausted = True

    def record(self, state: SamplerState | None) -> OrderRecord:
        """Return what it takes to draw this pass again."""
        return OrderRecord(
            journal=self.journal.entries(),
            draws=self._count,
            last=_first_few(self._last),
            is_exhausted=self._is_exhausted,
            state=state,
        )

    def _load(self, sampler: Any, state: SamplerState) -> None:
        if isinstance(sampler, Stateful) and state["sampler"] is not None:
            sampler.load_state_dict(state["sampler"])
            self.journal.replay(0)
            self._indices = iter(sampler)  # type: ignore[call-overload]
            _show_state(self, self._indices)
        if isinstance(self._indices, Stateful) and state["iterator"] is not None:
            self.journal.replay(1)  # torchdata's batch sampler may draw again, to catch up
            self._indices.load_state_dict(state["iterator"])
        self._count = state["draws"]

    def _note(self, indices: object) -> None:
        self._count += 1
        self._last = indices
        if self._expected is None or self._count != self._expected[0]:
            return
        if _first_few(indices) != self._expected[1]:
            warn(
                "sampler-order-changed",
                "A loader's sampler gives another order than it did before the resume, so samples "
                "may repeat or be missed in this epoch. Build it as the saved run did, and have it "
                "draw from a seeded generator.",
            )


class Order:
    """Stands in for a loader's sampler, or its batch sampler if it has one."""

    def __init__(self, sampler: Any, generators: Generators, attributes: Attributes) -> None:
        self._sampler = sampler
        self._generators = generators
        self._attributes = attributes
        self.latest: Draws | None = None
        _show_state(self, sampler)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[object]:
        self.latest = Draws(self._sampler, Journal(self._generators), self._attributes.changed())
        return self.latest

    def resume(self, saved: OrderRecord | None, attributes: Values | None, count: int) -> Draws:
        """Begin a saved pass again, and skip `count` draws. With no record, the order is new."""
        journal = Journal(self._generators, {} if saved is None else saved["journal"])
        draws = Draws(self._sampler, journal, attributes)
        draws.catch_up(self._sampler, saved, count)
        return draws


def _show_state(stand_in: object, original: object) -> None:
    """Let torchdata find the state of what we stand in for."""
    if isinstance(original, Stateful):
        vars(stand_in)["state_dict"] = original.state_dict
        vars(stand_in)["load_state_dict"] = original.load_state_dict


def _first_few(indices: object) -> list[int] | None:
    few: Sequence[Any] = [indices]
    if isinstance(indices, list | tuple):
        few = indices[:_CHECKED_INDICES]
    if all(isinstance(index, Integral) for index in few):
        return [int(index) for index in few]
    return None
