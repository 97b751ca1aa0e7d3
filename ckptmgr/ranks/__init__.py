"""Agreement between the processes of a distributed job."""

from ckptmgr.ranks.alarm import Alarm
from ckptmgr.ranks.team import Team

__all__ = ["Alarm", "Team"]
