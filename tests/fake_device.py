"""A stand-in for CUDA's queue, whose copies land only when they are waited for."""

import inspect
import threading
from collections import Counter
from contextlib import contextmanager

import torch

from ckptmgr import devices
from ckptmgr.archive.buffers import allocate_staging


class FakeDevice(devices.Backend):
    """Treats some host tensors as its own. A queued copy poisons its target, and reads late.

    `deaf_to` names a function of the package whose waits do nothing, as if they had been removed.
    """

    def __init__(self, tensors, deaf_to=None, has_queue=True):
        self._storages = {each.data_ptr(): each for each in map(_storage, tensors)}
        self._deaf_to = deaf_to
        self._has_queue = has_queue
        self._queue = []
        self._landed = 0
        self._lock = threading.Lock()
        self.side_stream = []
        """Functions that run only when the whole device is waited for."""
        self.counts = Counter()

    @contextmanager
    def installed(self):
        real = devices.backend
        devices.backend = self
        try:
            yield self
        finally:
            devices.backend = real

    def holds(self, tensor):
        return not tensor.is_meta and _storage(tensor).data_ptr() in self._storages

    def can_queue(self, tensor):
        return self._has_queue and self.holds(tensor)

    def pin(self, size):
        self.counts["pinned"] += size
        return allocate_staging(size)

    def queue(self, target, source):
        self.counts["to device" if self.holds(target) else "to host"] += target.nbytes
        target.as_strided((target.numel(),), (1,)).view(torch.uint8).fill_(0x5A)
        self._queue.append((target, source))

    def mark(self, device):
        end = len(self._queue)

        def wait():
            if _waiter() != self._deaf_to:
                with self._lock:
                    self.counts["waits"] += 1
                    for target, source in self._queue[self._landed : end]:
                        target.copy_(source)
                    self._landed = max(self._landed, end)

        return wait

    def synchronize(self, device):
        if _waiter() != self._deaf_to:
            while self.side_stream:
                self.side_stream.pop(0)()


def _storage(tensor):
    return getattr(tensor, "_local_tensor", tensor).untyped_storage()


def _waiter():
    frame = inspect.currentframe().f_back
    while frame.f_code.co_name in ("wait", "synchronize"):
        frame = frame.f_back
    return frame.f_code.co_name
