"""`python -m ckptmgr`."""

from ckptmgr.cli import run

run()
