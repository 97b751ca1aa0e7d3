"""The state of random generators, and of this process's global streams."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ckptmgr.data.seeds import seed_from, seed_host
from ckptmgr.distributed import is_distributed

Generator = torch.Generator | random.Random | np.random.Generator | np.random.RandomState

Streams = Mapping[str, Any]
"""The state of the global streams, as a checkpoint has it."""


def generator_state(generator: Generator) -> object:
    """Return a generator's state."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state(legacy=False)


def set_generator_state(generator: Generator, state: Any) -> None:
    """Give a generator a state that `generator_state` returned."""
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def get_streams(device: torch.device | None) -> Streams:
    """Return the streams of Python, numpy and torch. This process trains on `device`."""
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "devices": [
            (each.type, torch.get_device_module(each).get_rng_state(each))
            for each in _own_devices(device)
        ],
    }


def set_streams(streams: Streams, device: torch.device | None) -> None:
    """Put back what `get_streams` returned."""
    random.setstate(streams["python"])
    np.random.set_state(streams["numpy"])
    torch.set_rng_state(streams["torch"])
    # By position, since a rank may be given another device than last time.
    for each, (kind, state) in zip(_own_devices(device), streams["devices"], strict=False):
        if each.type == kind:
            torch.get_device_module(each).set_rng_state(state, each)


def branch_seed(streams: Streams, label: object) -> int:
    """Return a seed for new streams, from `label` and another rank's."""
    return seed_from(label, streams["python"], streams["torch"].numpy().tobytes())


def seed_streams(seed: int, device: torch.device | None) -> None:
    """Seed every stream, and each device's differently."""
    seed_host(seed)
    for index, each in enumerate(_own_devices(device), 1):
        state = torch.Generator(each).manual_seed(seed ^ index).get_state()
        torch.get_device_module(each).set_rng_state(state, each)


@contextmanager
def streams_kept(device: torch.device | None = None) -> Iterator[None]:
    """Leave the global streams as they were, whatever a block draws from them."""
    streams = get_streams(device)
    try:
        yield
    finally:
        set_streams(streams, device)


def _own_devices(device: torch.device | None) -> list[torch.device]:
    if device is None:
        return []
    if is_distributed():
        return [device]  # the others belong to other ranks
    indexes = range(torch.get_device_module(device).device_count())
    others = [torch.device(device.type, i) for i in indexes if i != (device.index or 0)]
    return [device, *others]
