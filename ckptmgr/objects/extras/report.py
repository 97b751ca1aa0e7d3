"""What a resume tells the user about extras."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptmgr.errors import join_truncated
from ckptmgr.logs import Notice
from ckptmgr.objects.extras.prints import are_far_apart, sample_of
from ckptmgr.objects.extras.tracking import Tracked
from ckptmgr.objects.kinds import Kind
from ckptmgr.objects.metadata import Saved
from ckptmgr.objects.settings.base import Change
from ckptmgr.objects.settings.settling import Terms

_MOST_LISTED = 12


class Source(NamedTuple):
    """What a resume knows of its checkpoint."""

    location: str
    is_another_runs: bool
    terms: Callable[[], Terms]
    """They are known by the time of the checks."""


@dataclass
class ExtrasReport:
    """What has become of a checkpoint's extras."""

    restored: list[str] = field(default_factory=list)
    missed: dict[str, str] = field(default_factory=dict)
    """Why each of these is not restored."""
    applied: dict[str, dict[str, Change]] = field(default_factory=dict)
    """By holder and attribute, the values that the script now builds otherwise, and that win."""
    overruled: dict[str, dict[str, Change]] = field(default_factory=dict)
    """And those that do not."""

    def warnings(self, source: Source) -> list[Notice]:
        """Return a warning for each of those that the user could not expect."""
        notices = []
        if self.restored and source.is_another_runs:
            text = (
                f"{source.location} is another run's. What that run changed outside its state "
                f"dicts is restored too: {join_truncated(self.restored, _MOST_LISTED)}. To keep "
                "this script's values, name them in exclude=."
            )
            notices.append(Notice("extras-of-another-run", text))
        if self.missed:
            phrases = [f"{path} ({reason})" for path, reason in self.missed.items()]
            text = f"What training had changed in {join_truncated(phrases)} is not restored."
            notices.append(Notice("extras-not-restored", text))
        return notices


def other_constants(tracked: Tracked, saved: Saved) -> list[Notice]:
    """Warn of the tensors that no checkpoint holds, and that this launch has built otherwise."""
    constants = saved.metadata.get("constants")
    if not constants:
        return []
    changed = []
    for node in tracked.baseline.nodes.values():
        if node.kind is not Kind.TENSOR or node.print is None or node.get() is None:
            continue
        key = ".".join(map(str, node.path))
        sample = constants.get(key)
        # One that was built with the saved values, or has them by now, is a cache.
        if are_far_apart(sample, node.print.sample) and are_far_apart(
            sample, sample_of(node.get())
        ):
            changed.append(key)
    if not changed:
        return []
    text = (
        f"In {tracked.handler.name}, {join_truncated(changed)} has other values than in the saved "
        "run. No checkpoint holds a tensor outside the state dict that training never changes, so "
        "fill it as that run did. to_empty() leaves it unfilled."
    )
    return [Notice("unsaved-buffer-differs", text)]
