"""Any checkpoint, whoever wrote it: opened by its content, outlined, and read in parts."""

from ckptmgr.foreign.opening import open_source
from ckptmgr.foreign.source import Source

__all__ = ["Source", "open_source"]
