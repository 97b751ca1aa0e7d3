"""Agreement between the processes of a distributed job."""

from ckptmgr.ranks.alarm import Alarm
from ckptmgr.ranks.team import Move, Team

__all__ = ["Alarm", "Move", "Team"]
