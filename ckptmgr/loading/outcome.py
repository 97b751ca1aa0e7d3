"""Compares the objects after a resume with how they were before it."""

from collections.abc import Collection
from typing import NamedTuple

from ckptmgr.errors import CheckpointError, join_truncated
from ckptmgr.loading.delivery import Values
from ckptmgr.loading.stale_copies import Copy, find_copies, stale_copy_warnings
from ckptmgr.logs import Notice
from ckptmgr.objects.registry import Registry


class Before(NamedTuple):
    """What a resume notes of the objects before it changes any."""

    optimized: set[str]
    """The names of the parameters that some optimizer holds."""
    copies: list[Copy]


def note_before(registry: Registry, loaded: Collection[str], started: Collection[str]) -> Before:
    """Note the objects, of which some are to be `loaded`, and some averages `started`."""
    return Before(
        optimized=_optimized(registry),
        copies=find_copies(registry, {*loaded, *started}),
    )


def check_outcome(
    registry: Registry, before: Before, values: Values, location: str
) -> list[Notice]:
    """Raise if training could not go on. Return a warning for anything else that is amiss."""
    lost = sorted(before.optimized - _optimized(registry))
    if lost:
        raise CheckpointError(
            f"Loading {location} replaced {join_truncated(lost)}, so the optimizer no longer "
            "trains it. Have the load copy into the parameter, and build the objects again."
        )
    notices = stale_copy_warnings(before.copies)
    for name, saved in values.items():
        notices += registry.handlers[name].warnings(saved)
    return notices


def _optimized(registry: Registry) -> set[str]:
    held: set[int] = set()
    for handler in registry.handlers.values():
        if handler.optimizer is not None:
            groups = handler.optimizer.param_groups
            held.update(id(tensor) for group in groups for tensor in group["params"])
    if not held:
        return set()
    return {name for name, tensor in registry.inventory().parameters if id(tensor) in held}
