"""How far a run has come."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import NamedTuple

from ckptmgr.archive.metadata import Origin
from ckptmgr.errors import CheckpointError, ConflictError, join_truncated


class Position(NamedTuple):
    """The newest N that was saved or resumed, the record score so far, and which run this is."""

    number: int | None = None
    record: float | None = None
    origin: Origin | None = None
    run_id: str | None = None
    generation: int = 0
    """Rises with each rollback."""


class Tracker:
    """A manager's position, which is the same on every rank, and when it last moved."""

    def __init__(self) -> None:
        self.resume_at(Position())

    @property
    def elapsed_s(self) -> float:
        """The time since the last save or resume."""
        return monotonic() - self._since

    def advance(self, position: Position) -> None:
        """Note a save or resume."""
        self.position = position
        self._since = monotonic()
        self._left_out: Collection[str] = ()

    def name_run(self, run_id: str | None) -> None:
        """Note the run's id, which its first save draws."""
        self.position = self.position._replace(run_id=run_id)

    def resume_at(self, position: Position, left_out: Collection[str] = ()) -> None:
        """Note a successful resume, and which of the checkpoint's objects it did not load."""
        self.advance(position)
        self._left_out = left_out
        self._is_partly_restored = False

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Enclose the part of a load that cannot be undone."""
        self._is_partly_restored = True
        yield
        self._is_partly_restored = False

    def check_save(self, number: int | None) -> None:
        """Raise if the state is partly restored, or would replace checkpoint `number` with less."""
        if self._is_partly_restored:
            raise CheckpointError(
                "A load was interrupted or failed part way, so the objects are partly restored, "
                "and saving them is refused. Call resume() again."
            )
        if self._left_out and number is not None and number == self.position.number:
            raise ConflictError(
                f"Cannot replace checkpoint {number}: it holds {join_truncated(self._left_out)}, "
                "which this manager did not resume. To give it a score, use ckptmgr.add_metrics; "
                "to keep this state, save it with a name or under the next N."
            )
