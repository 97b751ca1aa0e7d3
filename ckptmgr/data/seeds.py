"""Seeds that are derived from other values, or from another rank's."""

import hashlib
import random
from collections import Counter

import numpy as np
import torch
import torch.distributed as dist

from ckptmgr.distributed import is_distributed
from ckptmgr.errors import CheckpointError

_built: Counter[int] = Counter()


class SharedSeed:
    """What rank 0 has passed to `torch.manual_seed`, for the same loader on every rank.

    It goes through the job's key-value store. A collective would hang a job in which rank 0 alone
    looks at a batch, or has a further loader.
    """

    def __init__(self, samples: int) -> None:
        self._samples = samples
        self._key = f"ckptmgr/seed/{samples}/{_built[samples]}"
        _built[samples] += 1

    def get(self) -> int:
        """Return it. Any other rank waits until rank 0 has asked for it too."""
        if not is_distributed():
            return torch.initial_seed()
        assert dist.group.WORLD is not None
        store = dist.group.WORLD.get_group_store()
        if dist.get_rank() == 0:
            store.set(self._key, str(torch.initial_seed()))
        try:
            return int(store.get(self._key))
        except dist.DistStoreError as error:
            raise CheckpointError(
                f"An ElasticLoader takes its seed from rank 0, which has not used one with "
                f"{self._samples} samples. If only some ranks have this loader, pass it seed=."
            ) from error


def seed_from(*values: object) -> int:
    """Return 64 bits that depend on some numbers, strings and bytes alone."""
    return int.from_bytes(hashlib.sha256(repr(values).encode()).digest()[:8])


def seed_host(seed: int) -> None:
    """Seed the global streams of Python, numpy and torch's CPU from 64 bits."""
    random.seed(seed)
    np.random.seed([*divmod(seed, 1 << 32), 1])  # the same two words could give Python's stream
    torch.default_generator.manual_seed(seed)
