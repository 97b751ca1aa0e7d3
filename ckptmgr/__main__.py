"""`python -m ckptmgr`."""

from ckptmgr.cli import main

main(prog_name="ckptmgr")
