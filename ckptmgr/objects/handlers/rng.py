"""Random streams: generators that a script registers, and this process's global ones."""

import copy
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ckptmgr.data.seeds import seed_from, seed_host
from ckptmgr.distributed import is_distributed
from ckptmgr.objects.handlers.base import Handler, own_copy
from ckptmgr.objects.loads import Mismatch
from ckptmgr.objects.metadata import ObjectMetadata

GENERATOR_TYPES = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


class GeneratorHandler(Handler):
    """A torch, Python or numpy generator."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def capture(self) -> Any:
        if isinstance(self._generator, torch.Generator):
            return self._generator.get_state()
        if isinstance(self._generator, random.Random):
            return self._generator.getstate()
        if isinstance(self._generator, np.random.Generator):
            return self._generator.bit_generator.state
        return self._generator.get_state(legacy=False)

    def prepare(self, saved: object, metadata: ObjectMetadata) -> Callable[[], object]:
        state = own_copy(saved, metadata.get("types", []), None)
        if isinstance(self._generator, torch.Generator):
            twin = torch.Generator(self._generator.device)
        else:
            twin = copy.deepcopy(self._generator)
        try:
            _set_state(twin, state)
        except Exception as error:
            raise Mismatch(f"it is the state of another kind of generator ({error})") from error
        return lambda: _set_state(self._generator, state)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


class GlobalRngHandler(Handler):
    """The global streams of Python, numpy, torch's CPU and this process's accelerators."""

    checked = False

    def __init__(self, own_device: Callable[[], torch.device | None]) -> None:
        """`own_device` returns the accelerator that this process trains on, if any."""
        self._own_device = own_device

    def capture(self) -> Any:
        return {
            "python": random.getstate(),
            "numpy": np.random.get_state(legacy=False),
            "torch": torch.get_rng_state(),
            "devices": [
                (device.type, torch.get_device_module(device).get_rng_state(device))
                for device in self._devices()
            ],
        }

    def prepare(self, saved: object, metadata: ObjectMetadata) -> Callable[[], object]:
        if "branch" in metadata:
            return self._branch(saved, metadata["branch"])
        state = own_copy(saved, metadata.get("types", []), None)

        def load() -> None:
            random.setstate(state["python"])
            np.random.set_state(state["numpy"])
            torch.set_rng_state(state["torch"])
            # By position, since a rank may be given another device than last time.
            for device, (kind, stream) in zip(self._devices(), state["devices"], strict=False):
                if device.type == kind:
                    torch.get_device_module(device).set_rng_state(stream, device)

        return load

    def _branch(self, saved: Any, label: object) -> Callable[[], object]:
        """Return a function that seeds new streams from `label` and another rank's `saved` ones."""
        seed = seed_from(label, saved["python"], saved["torch"].numpy().tobytes())

        def load() -> None:
            seed_host(seed)
            for index, device in enumerate(self._devices(), 1):
                state = torch.Generator(device).manual_seed(seed ^ index).get_state()
                torch.get_device_module(device).set_rng_state(state, device)

        return load

    def _devices(self) -> list[torch.device]:
        own = self._own_device()
        if own is None:
            return []
        if is_distributed():
            return [own]  # the others belong to other ranks
        others = range(torch.get_device_module(own).device_count())
        return [own, *(torch.device(own.type, i) for i in others if i != (own.index or 0))]
