"""What a handler tells a restore: why a value does not fit, or else how and when to load it."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto

from ckptmgr.objects.claims import Claims

Action = Callable[[], object]


class Mismatch(Exception):
    """Why a saved value does not fit its object."""


class Turn(IntEnum):
    """The order in which objects are checked, and then loaded."""

    WEIGHTS = auto()
    STATE = auto()
    """An optimizer's state may take its shapes from the weights that have just been loaded."""
    CONTAINERS = auto()
    """One may hold a module's own tensors, as `model.state_dict()` does, and must spare them."""
    RANDOM_STREAMS = auto()
    """Any other load may draw from them."""


class When(Enum):
    """When a load runs. A restore checks every object on every rank before it commits to any."""

    AFTER_CHECKS = auto()
    """`prepare` has found any mismatch, so the load need never be undone."""
    IN_CHECKS = auto()
    """Only the load can show that the value fits. It is undone if any object does not."""
    TWICE = auto()
    """In the checks, and again once the model has its weights, which the load may read."""
    REHEARSED = auto()
    """In the checks, where it is undone at once, and again after them."""


def do_nothing() -> None:
    """Stand for an action that a load does not need."""


def _nothing_to_undo() -> Action:
    return do_nothing


@dataclass(frozen=True)
class Load:
    """How to put one saved value into one object."""

    apply: Action
    when: When = When.AFTER_CHECKS
    make_undo: Callable[[], Action] = _nothing_to_undo
    """Called just before an `apply` in the checks. It returns the action that undoes it."""
    around: Callable[[], AbstractContextManager[object]] = nullcontext
    """Entered when the checks have passed, before any live tensor is filled."""
    afterwards: Action = do_nothing
    """Runs once every object has been loaded."""
    reshapes: Collection[int] = ()
    """The ids of the live tensors to which it may give other shapes."""


@dataclass(frozen=True)
class LoadContext:
    """What a handler may need to know of the rest of a restore."""

    loaded: Collection[int] = ()
    """The ids of the objects that the restore loads, without their wrappers."""
    streamed: Collection[int] = ()
    """The ids of the live tensors that get their values only after the checks."""
    reshaped: Collection[int] = ()
    """The ids of the live tensors to which an earlier load may give other shapes."""
    claims: Claims = field(default_factory=Claims)
    number: int | None = None
    """The checkpoint's N, in a resume."""
