"""The parts of a manager that its saves and its resumes both work with."""

from typing import NamedTuple

from ckptmgr.catalog.folders import RunFolders
from ckptmgr.catalog.position import Tracker
from ckptmgr.config.manager import CheckpointConfig
from ckptmgr.distributed import Coordinator
from ckptmgr.distributed.routes import Links
from ckptmgr.frozen.base import FrozenBase
from ckptmgr.objects.extras.tracking import Extras
from ckptmgr.objects.registry import Registry
from ckptmgr.storage.reach import Reach


class Run(NamedTuple):
    """One training run, as one rank's manager knows it."""

    config: CheckpointConfig
    registry: Registry
    """The script's objects, each with its handler."""
    extras: Extras
    """Finds what training has changed in those objects, outside their state dicts."""
    frozen: FrozenBase
    """Knows which weights `skip_frozen` may leave out."""
    coordinator: Coordinator
    """Takes the ranks through the phases of a call."""
    links: Links
    """Carries tensors between the ranks."""
    folders: RunFolders
    """The run's folder and its mirror."""
    tracker: Tracker
    """The newest N that was saved or resumed."""
    reach: Reach
    """Which remote stores this rank can open."""
