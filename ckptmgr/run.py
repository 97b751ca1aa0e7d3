"""What saving and resuming share: the folder, the objects, the ranks and how far the run is."""

from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple

from ckptmgr.archive.metadata import Origin
from ckptmgr.catalog.history import History
from ckptmgr.config import CheckpointConfig
from ckptmgr.ranks import Team
from ckptmgr.state.registry import Registry


class Progress(NamedTuple):
    """The newest N that was saved or resumed, the record score so far, and the run's origin."""

    number: int | None = None
    record: float | None = None
    origin: Origin | None = None


@dataclass
class Run:
    """One manager's view of its run. `progress` is the same on every rank."""

    config: CheckpointConfig
    history: History
    registry: Registry
    team: Team
    progress: Progress = field(default_factory=Progress)
    _since: float = field(default_factory=lambda: monotonic())

    def advance(self, progress: Progress) -> None:
        """Note a save or resume."""
        self.progress, self._since = progress, monotonic()

    @property
    def elapsed_s(self) -> float:
        """The time since the last save or resume."""
        return monotonic() - self._since
