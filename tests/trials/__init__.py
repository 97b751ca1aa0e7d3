"""The trials of docs/reliability.md: seeded, quick by default, and long under `make soak`."""

import os

SOAK = bool(os.environ.get("CKPTMGR_SOAK"))


def rounds(quick, long):
    return long if SOAK else quick


def figure(text):
    print(f"\nFIGURE {text}")
