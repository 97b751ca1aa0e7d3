"""The calls that a save or a resume makes to an accelerator: finding it, copying, and waiting.

CUDA gets queued copies through pinned memory. Any other accelerator gets plain blocking ones.
"""

import math
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import ModuleType
from typing import TypeGuard

import torch

from ckptmgr.archive.buffers import Allocator, allocate_staging
from ckptmgr.errors import CheckpointError

Wait = Callable[[], None]

_STAGE_BYTES = 16 << 20
_ALIGNMENT = 64
_SMALLEST_PIECE_BYTES = 4 << 10
_LARGEST_PIECE_BYTES = 16 << 20
_PIECES = 128  # a few temporaries of this share are under a twentieth of the whole


class DeviceMemoryError(CheckpointError, torch.OutOfMemoryError):
    """A device has run out of memory. A script that catches either base class gets it."""


class _QueuedWork:
    """Waits for the work that a device's current stream had when this was made."""

    def __init__(self, device: torch.device) -> None:
        self._index = device.index
        self._events = [torch.accelerator.current_stream(device).record_event()]
        weakref.finalize(self, _destroy, self._events, device.index).atexit = False

    def __call__(self) -> None:
        with torch.accelerator.device_index(self._index):  # a new thread starts on GPU 0
            self._events[0].synchronize()


def _destroy(events: list[torch.Event], index: int) -> None:
    """An event's end selects the thread's current GPU again, which makes a context there."""
    with torch.accelerator.device_index(index):
        events.clear()


class Backend:
    """The calls to the device itself."""

    def holds(self, tensor: torch.Tensor) -> bool:
        """Tell whether a tensor is in a device's memory."""
        return not tensor.is_cpu

    def can_queue(self, tensor: torch.Tensor) -> bool:
        """Tell whether a tensor is on a device whose copies can be queued."""
        return tensor.is_cuda

    def pin(self, size: int) -> memoryview:
        """Return host memory that a device can copy to and from by itself."""
        try:
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy().data
        except RuntimeError:  # the system limits pinned memory; a slower copy beats none
            return allocate_staging(size)

    def unpin(self) -> None:
        """Give back the pinned memory that torch keeps for itself after it is freed."""
        if torch.cuda.is_initialized() and hasattr(torch._C, "_host_emptyCache"):
            torch._C._host_emptyCache()

    def queue(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Start a copy on the current stream."""
        target.copy_(source, non_blocking=True)

    def mark(self, device: torch.device) -> Wait:
        """Return a function that waits for the work queued so far. Any thread may call it."""
        if device.type == "cuda":
            return _QueuedWork(device)
        return partial(self.synchronize, device)

    def synchronize(self, device: torch.device) -> None:
        """Wait for all of a device's streams."""
        if is_accelerator(device):
            torch.accelerator.synchronize(device)


backend = Backend()


def exist() -> bool:
    """Tell whether this machine has any accelerator, without starting one."""
    return torch.accelerator.device_count() > 0


def is_accelerator(device: torch.device) -> bool:
    """Tell whether torch itself drives a device, so that it has streams and addresses.

    XLA, for one, has neither.
    """
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type == device.type


def holding(tensors: Iterable[torch.Tensor]) -> torch.device | None:
    """Return the first accelerator that holds any of some tensors."""
    if not exist():
        return None
    return next((tensor.device for tensor in tensors if is_on_a_device(tensor)), None)


def current() -> torch.device | None:
    """Return this thread's accelerator, unless none has been started."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return None
    module = torch.get_device_module(accelerator)
    if hasattr(module, "is_initialized") and module.is_initialized():  # MPS cannot tell
        return torch.device(accelerator.type, module.current_device())
    return None


def all_of_kind(kind: str) -> list[torch.device]:
    """Return this machine's accelerators of a kind such as `cuda`, without starting any."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or accelerator.type != kind:
        return []
    return [torch.device(kind, index) for index in range(torch.accelerator.device_count())]


def own_of_kind(kind: str) -> torch.device | None:
    """Return the accelerator of a kind that this process is to use, when it has chosen none yet."""
    candidates = all_of_kind(kind)
    if not candidates:
        return None
    rank = 0
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        rank = torch.distributed.get_rank()
    rank = int(os.environ.get("LOCAL_RANK", rank))
    return candidates[rank % len(candidates)]


def as_current(device: torch.device) -> AbstractContextManager[None]:
    """Make a device this thread's current one for a block, unless it is the host."""
    if is_accelerator(device):
        return torch.accelerator.device_index(device.index)
    return nullcontext()


def random_state(device: torch.device) -> torch.Tensor:
    """Return the state of a device's global random stream."""
    state: torch.Tensor = _module(device).get_rng_state(device)
    return state


def set_random_state(device: torch.device, state: torch.Tensor) -> None:
    """Set a device's global random stream. That starts CUDA, but makes no context on any GPU."""
    # CUDA puts off what is set before it starts, and then applies an earlier seed over it.
    random_state(device)
    _module(device).set_rng_state(state, device)


def seed_all(device: torch.device, seed: int) -> None:
    """Seed the global random streams of all the devices of one's kind."""
    _module(device).manual_seed_all(seed)


def _module(device: torch.device) -> ModuleType:
    module: ModuleType = torch.get_device_module(device)
    return module


def out_of_memory_in(error: BaseException) -> torch.OutOfMemoryError | None:
    """Return a device's lack of memory, if that is an error or is among its causes."""
    seen: set[int] = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        if isinstance(cause, torch.OutOfMemoryError):
            return cause
        seen.add(id(cause))
        cause = cause.__cause__
    return None


def by_place(tensors: Sequence[torch.Tensor]) -> tuple[list[int], dict[torch.device, list[int]]]:
    """Return the positions of the tensors that are on the host, and of those on each device."""
    on_host = []
    by_device = defaultdict(list)
    for at, tensor in enumerate(tensors):
        if is_host(tensor):
            on_host.append(at)
        else:
            by_device[tensor.device].append(at)
    return on_host, by_device


def piece_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """Return how much of some tensors to work on at once, so that the temporaries stay small."""
    share = sum(tensor.nbytes for tensor in tensors) // _PIECES
    return aligned(min(max(share, _SMALLEST_PIECE_BYTES), _LARGEST_PIECE_BYTES))


def is_host(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor is in host memory, so that its bytes can be read directly."""
    return not backend.holds(tensor)


def is_on_a_device(value: object) -> TypeGuard[torch.Tensor]:
    """Tell whether any value is a tensor with its values on a device."""
    return isinstance(value, torch.Tensor) and not (value.is_cpu or value.is_meta)


def has_address(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor's `data_ptr` says where it lies."""
    return tensor.is_cpu or tensor.is_cuda or is_accelerator(tensor.device)


def has_bytes(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor can be copied as raw bytes. Some accelerators' tensors cannot."""
    return is_host(tensor) or backend.can_queue(tensor)


def allocator_for(tensors: Iterable[torch.Tensor]) -> Allocator:
    """Return the kind of host memory that some tensors are best copied through."""
    return backend.pin if any(map(backend.can_queue, tensors)) else allocate_staging


def synchronize(tensors: Iterable[torch.Tensor]) -> None:
    """Wait for any stream that may still use some tensors. No other device is touched."""
    for device in {tensor.device for tensor in tensors if backend.holds(tensor)}:
        backend.synchronize(device)


def tensor_over(data: memoryview, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Return the row-major tensor at the start of some host memory."""
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return torch.empty(tuple(shape), dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=torch.uint8, count=size).view(dtype).view(tuple(shape))


def aligned(size: int) -> int:
    """Return the room that `size` bytes take among packed tensors."""
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class Copies:
    """Copies between tensors, which have not happened until they have been waited for."""

    def __init__(self) -> None:
        self._devices: set[torch.device] = set()

    def add(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Start a copy. Touch neither tensor until the next `mark` has been waited for."""
        on_device = [tensor for tensor in (target, source) if backend.can_queue(tensor)]
        # Any other copy between host and device goes through a temporary of torch's own.
        is_flat = target.dtype == source.dtype and target.is_contiguous() and source.is_contiguous()
        if on_device and is_flat and not (source.is_conj() or source.is_neg()):
            backend.queue(target, source)
            self._devices.update(tensor.device for tensor in on_device)
        else:
            target.copy_(source)

    def mark(self) -> Wait:
        """Return a function that waits for the copies added since the last mark."""
        waits = [backend.mark(device) for device in self._devices]
        self._devices = set()

        def wait() -> None:
            for each in waits:
                each()

        return wait


class Uploads(Copies):
    """Copies from any host memory. It passes through two pinned buffers, which take turns."""

    def __init__(self) -> None:
        super().__init__()
        self._buffers: list[memoryview] = []
        self._used = 0
        # Kept apart from the caller's marks, which may be waited for later, or on another thread.
        self._readers: set[torch.device] = set()
        self._other_is_free: list[Wait] = []

    def add(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if not (backend.can_queue(target) and is_host(source) and target.is_contiguous()):
            super().add(target, source)
        elif target.nbytes <= _STAGE_BYTES:
            super().add(target, self._stage(target).copy_(source))
        elif len(target) == 1:
            self.add(target[0], source[0])
        else:
            rows = max(_STAGE_BYTES * len(target) // target.nbytes, 1)
            for pair in zip(target.split(rows), source.split(rows), strict=True):
                self.add(*pair)

    def _stage(self, target: torch.Tensor) -> torch.Tensor:
        """Return a pinned tensor shaped like `target`, which no queued copy still reads."""
        if not self._buffers:
            self._buffers = [backend.pin(_STAGE_BYTES), backend.pin(_STAGE_BYTES)]
        if self._used + target.nbytes > _STAGE_BYTES:
            waits = self._other_is_free
            self._other_is_free = [backend.mark(device) for device in self._readers]
            for wait in waits:
                wait()
            self._buffers.reverse()
            self._used = 0
            self._readers = set()
        staged = tensor_over(self._buffers[0][self._used :], target.shape, target.dtype)
        self._used += aligned(target.nbytes)
        self._readers.add(target.device)
        return staged
