"""What the ranks say when they fail to agree. Each error claims only what is known."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ckptmgr.distributed.keyvalues import Lost, Unanswered
from ckptmgr.errors import RankError, join_truncated


class Label(NamedTuple):
    """What a rank believes that a round is for."""

    call: str
    phase: str
    policy: str = ""

    def __str__(self) -> str:
        return f"{self.call}, in its phase {self.phase!r}"


class SilentRankError(RankError):
    """A rank has timed out in the middle of a call, so no later round should wait for it."""


def never_came(ranks: Sequence[int], label: Label, timeout_s: float) -> RankError:
    """Return the error for ranks that have not made any call on this process group."""
    return RankError(
        f"Rank {join_truncated(ranks)} did not arrive at {label.call} within {timeout_s:g} s, and "
        "has made no call before. Look for an error in its log. Every rank must make this call; "
        "to save from one process alone, build its manager with solo=True. If a rank is only "
        "busy elsewhere, raise timeout."
    )


def did_not_arrive(ranks: Sequence[int], label: Label, timeout_s: float) -> RankError:
    """Return the error for ranks that made earlier calls, and were not seen in this one."""
    return RankError(
        f"Rank {join_truncated(ranks)} did not arrive at {label.call} within {timeout_s:g} s. It "
        "has died, has skipped a call that every rank must make, or is busy elsewhere. Look at "
        "its log, and if it is only busy, raise timeout."
    )


def went_silent(ranks: Sequence[int], label: Label, timeout_s: float) -> RankError:
    """Return the error for ranks that were seen in this call, and are seen no more."""
    return SilentRankError(
        f"Rank {join_truncated(ranks)} went silent for {timeout_s:g} s during {label}. It has "
        "died, is frozen or has lost the network. Look at its log, and at its host's."
    )


def interrupted(rank: int, label: Label) -> RankError:
    """Return the error for a rank that has left a call on a Ctrl-C."""
    return RankError(
        f"Rank {rank} was interrupted during {label}. Make the call again on every rank."
    )


def out_of_step(first: Label, other: Label, rank: int) -> RankError:
    """Return the error for a rank whose label is `other`, where rank 0's is `first`."""
    if first.call == other.call:
        calls = (
            f"{first.call} with {first.policy}, in its phase {first.phase!r}, while rank {rank} "
            f"called {other.call} with {other.policy}, in its phase {other.phase!r}"
        )
    else:
        calls = f"{first.call} while rank {rank} called {other.call}"
    return RankError(
        f"Rank 0 called {calls}. Every rank must make the same calls under the same policy: do "
        "not guard them with `if rank == 0`."
    )


@contextmanager
def reporting_unreachable(rank: int, during: Label | str) -> Iterator[None]:
    """Raise a `RankError` if the key-value store gives no answer inside this block."""
    try:
        yield
    except Unanswered as frozen:
        raise RankError(
            f"The process group's key-value store at {frozen.address} has not answered rank "
            f"{rank} for {frozen.timeout_s:g} s, during {during}. Its host is frozen, or the "
            "network to it is down."
        ) from None
    except Lost as lost:
        raise RankError(
            f"Rank {rank} lost the other ranks during {during}: {lost}. Look for an earlier error "
            "on another rank."
        ) from lost.__cause__
