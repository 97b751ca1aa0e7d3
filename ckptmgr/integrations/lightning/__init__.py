"""`Trainer(plugins=CheckpointIO())`: Lightning's checkpoints, written and read by ckptmgr."""

from ckptmgr.integrations.lightning.plugin import CheckpointIO

__all__ = ["CheckpointIO"]
