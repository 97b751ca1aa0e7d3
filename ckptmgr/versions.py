"""The versions of the libraries that a file depends on."""

import platform
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version

import numpy as np
import torch


def installed(*packages: str) -> dict[str, str]:
    """Return the versions of those packages that are installed."""
    found = {}
    for package in packages:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


@cache
def library_versions() -> dict[str, str]:
    """Return the versions that a file records."""
    own = installed("ckptmgr").get("ckptmgr", "unknown")  # if run from a source tree
    python = platform.python_version()
    return {"ckptmgr": own, "python": python, "torch": torch.__version__, "numpy": np.__version__}
