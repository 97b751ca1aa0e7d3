"""The versions of the libraries that a file depends on."""

import platform
from functools import cache
from importlib.metadata import PackageNotFoundError, version

import numpy as np
import torch


@cache
def library_versions() -> dict[str, str]:
    """Return the versions that a file records."""
    try:
        own = version("ckptmgr")
    except PackageNotFoundError:  # run from a source tree
        own = "unknown"
    python = platform.python_version()
    return {"ckptmgr": own, "python": python, "torch": torch.__version__, "numpy": np.__version__}
