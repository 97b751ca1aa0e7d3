"""Seeds that are derived from other values."""

import hashlib
import random

import numpy as np
import torch


def seed_from(*values: object) -> int:
    """Return 64 bits that depend on some numbers, strings and bytes alone."""
    return int.from_bytes(hashlib.sha256(repr(values).encode()).digest()[:8])


def seed_host(seed: int) -> None:
    """Seed the global streams of Python, numpy and torch's CPU from 64 bits."""
    random.seed(seed)
    np.random.seed([*divmod(seed, 1 << 32), 1])  # the same two words could give Python's stream
    torch.default_generator.manual_seed(seed)
