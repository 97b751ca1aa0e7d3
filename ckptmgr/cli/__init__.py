"""The `ckptmgr` command. A command imports what it needs as it runs, so `ls` starts at once."""

import gc


def run() -> None:
    """Be the command, until the process ends."""
    # Collecting among the objects that imports make, and at exit, is a tenth of the time of `ls`.
    gc.set_threshold(100_000)
    from ckptmgr.cli.commands import main

    try:
        main(prog_name="ckptmgr")
    finally:
        gc.freeze()
