"""The `ckptmgr` command. A command imports what it needs as it runs, so `ls` starts at once."""

from ckptmgr.cli.commands import main

__all__ = ["main"]
