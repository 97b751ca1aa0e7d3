"""The trials of docs/reliability.md: seeded, quick by default, and long under `make soak`."""

import os

import pytest

SOAK = bool(os.environ.get("CKPTMGR_SOAK"))


def rounds(quick, long):
    return long if SOAK else quick


def in_soak(*values):
    """Return one case of a parametrized test, which only `make soak` runs."""
    return pytest.param(*values, marks=pytest.mark.soak)


def figure(text):
    print(f"\nFIGURE {text}")
