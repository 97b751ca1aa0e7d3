"""What a save or resume cost, for the log and for the user's callback."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from ckptmgr.logs import log, warn


@dataclass(frozen=True, kw_only=True)
class CheckpointStats:
    """The figures of one finished save or resume.

    Attributes:
        action: `"save"` or `"resume"`.
        number: The checkpoint's N.
        path: Its path or URL.
        size: Its size in bytes.
        blocked_s: How long the call held up training.
        total_s: How long it took from the call until the file was durable, or the state restored.
    """

    action: Literal["save", "resume"]
    number: int
    path: str
    size: int
    blocked_s: float
    total_s: float

    @property
    def bytes_per_s(self) -> float:
        """The throughput over `total_s`."""
        return self.size / max(self.total_s, 1e-9)


OnStats = Callable[[CheckpointStats], object]


def report(stats: CheckpointStats, callback: OnStats | None) -> None:
    """Log one line and call `callback`. If that raises, only warn, so that training goes on."""
    log.info(
        "%s %s: %.1f MB, blocked %.2f s, %.0f MB/s.",
        "Saved" if stats.action == "save" else "Resumed",
        stats.path,
        stats.size / 1e6,
        stats.blocked_s,
        stats.bytes_per_s / 1e6,
    )
    if callback is not None:
        try:
            callback(stats)
        except Exception:
            warn("on-stats-failed", "The on_stats callback failed.", exc_info=True)
