"""One run's folder: names, listing, commit, setting aside and pruning."""

from ckptmgr.catalog.listing import CheckpointInfo, list_checkpoints

__all__ = ["CheckpointInfo", "list_checkpoints"]
