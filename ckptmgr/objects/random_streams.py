"""The state of random generators, and of this process's global streams."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ckptmgr import devices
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
    streams: dict[str, object] = {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "devices": [(each.type, devices.random_state(each)) for each in _own_devices(device)],
    }
    if device is not None:
        streams["device_index"] = device.index
    return streams


def set_streams(streams: Streams, device: torch.device | None) -> None:
    """Put back what `get_streams` returned."""
    random.setstate(streams["python"])
    np.random.set_state(streams["numpy"])
    torch.set_rng_state(streams["torch"])
    # By position, since a rank may be given another device than last time.
    for each, (kind, state) in zip(_own_devices(device), streams["devices"], strict=False):
        if each.type == kind:
            devices.set_random_state(each, state)


def set_streams_before_the_move(streams: Streams, current: torch.device | None) -> None:
    """Put them back in a process whose model has yet to go to its device, if it ever does."""
    candidates = _like_saved_devices(streams)
    if not candidates:
        set_streams(streams, None)
    elif is_distributed():  # whichever this rank takes; the others' are not used here
        for each in candidates:
            set_streams(streams, each)
    elif current is not None and current.index:  # 0 is current until the script chooses
        set_streams(streams, current)
    else:
        index = streams.get("device_index") or 0
        set_streams(streams, candidates[index if index < len(candidates) else 0])


def branch_streams(streams: Streams, label: object, device: torch.device | None) -> None:
    """Give a new rank streams of its own, which are derived from `label` and another rank's."""
    seed = seed_from(label, streams["python"], streams["torch"].numpy().tobytes())
    seed_host(seed)
    device = device or next(iter(_like_saved_devices(streams)), None)
    if device is not None:
        devices.seed_all(device, seed ^ 1)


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
    own_index = device.index or 0
    others = [each for each in devices.all_of_kind(device.type) if each.index != own_index]
    return [device, *others]


def _like_saved_devices(streams: Streams) -> list[torch.device]:
    """Return this machine's devices of the kind that the streams were saved from."""
    if not streams["devices"]:
        return []
    kind, _ = streams["devices"][0]
    return devices.all_of_kind(kind)
