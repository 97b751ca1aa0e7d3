"""What a resume works with, and what it is asked to do."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from ckptmgr.catalog import CheckpointInfo
from ckptmgr.catalog.folders import RunFolders
from ckptmgr.catalog.position import Tracker
from ckptmgr.config.manager import CheckpointConfig
from ckptmgr.distributed import Coordinator
from ckptmgr.distributed.routes import Links
from ckptmgr.errors import CheckpointError, join_truncated
from ckptmgr.frozen.base import FrozenBase
from ckptmgr.loading.reach import Reach
from ckptmgr.objects.registry import FILE_KEYS, KEYWORDS, Registry
from ckptmgr.objects.settings.settling import Winner
from ckptmgr.storage import Location

ResumeSource = int | CheckpointInfo | Location | None

_NAMES_BY_FILE_KEY = {key: name for name, key in FILE_KEYS.items()}


class Run(NamedTuple):
    """The parts of a manager that a resume uses."""

    config: CheckpointConfig
    registry: Registry
    coordinator: Coordinator
    folders: RunFolders
    tracker: Tracker
    base: FrozenBase
    links: Links
    reach: Reach


class ResumeRequest(NamedTuple):
    """The arguments of one `resume` or `rollback`."""

    source: ResumeSource = None
    skip: Collection[str] = ()
    allow_missing: Collection[str] = ()
    settings: Winner | None = None
    trust: bool = False
    start: int | None = None
    is_rollback: bool = False

    def call_with(self, keyword: str, names: list[str]) -> str:
        """Return the same call with one list of names, as the user would type it."""
        if self.is_rollback:
            return f"rollback({self.source}, {keyword}={names!r})"
        return f"resume({keyword}={names!r})"


def check_winner(given: Winner | None) -> Winner | None:
    """Return the value of `settings`."""
    if given not in (None, "script", "checkpoint"):
        raise CheckpointError(f'settings must be "script", "checkpoint" or None, not {given!r}.')
    return given


def check_names(registry: Registry, keyword: str, given: str | Iterable[str] | None) -> set[str]:
    """Return the names in `skip` or `allow_missing`, with all that their containers hold."""
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    texts = [str(item) for item in items if item is not None]
    under = registry.names_under(_NAMES_BY_FILE_KEY.get(text, text) for text in texts)
    unknown = sorted(name for name, held in under.items() if not held and name not in KEYWORDS)
    if unknown:
        raise CheckpointError(
            f"{keyword} names {join_truncated(unknown)}, but the only registered objects are "
            f"{', '.join(registry.handlers)}."
        )
    return set(under).union(*under.values())
