"""Page-aligned host memory, as direct I/O needs it."""

import math
import mmap
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from ckptmgr.archive.memory import available_bytes

_HUGE_PAGE = 2 << 20
_MADV_WIPEONFORK = 18  # Linux 4.14; Python has no name for it
_LARGE_COPY_BYTES = 64 << 10

Allocator = Callable[[int], memoryview]


def allocate(size: int, *, inheritable: bool = True) -> memoryview:
    """Return zeroed memory that goes back to the system with its last view."""
    # Linux aligns a mapping for huge pages only if it is a whole number of them.
    length = -(-size // _HUGE_PAGE) * _HUGE_PAGE if size >= _HUGE_PAGE else max(size, 1)
    try:
        memory = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size:,} bytes of host memory") from error
    if sys.platform == "linux":
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE, 0, size // _HUGE_PAGE * _HUGE_PAGE)
        if not inheritable:
            with suppress(OSError):
                memory.madvise(_MADV_WIPEONFORK)
    return memoryview(memory)[:size]


def allocate_staging(size: int) -> memoryview:
    """Return memory that forked loader workers do not inherit, so reusing it copies no pages."""
    return allocate(size, inheritable=False)


def copy(target: memoryview, source: memoryview) -> None:
    """Copy bytes, without holding the GIL if there are many."""
    if len(source) < _LARGE_COPY_BYTES:
        target[:] = source
    else:
        import numpy as np  # here, since it would be a quarter of the time of `ckptmgr ls`

        np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))


class BufferPool:
    """Chunk buffers, kept from save to save because touching fresh pages costs more than a copy."""

    def __init__(self) -> None:
        self._allocator: Allocator = allocate_staging
        self._size = 0
        self._free: list[memoryview] = []

    def use(self, allocator: Allocator) -> None:
        """Say which kind of memory the next save needs. Any other is freed."""
        if allocator != self._allocator:
            self._allocator = allocator
            self.clear()

    def resize(self, size: int) -> None:
        """Say how large its buffers are to be. Any others are freed."""
        if size != self._size:
            self._size = size
            self.clear()

    def room(self, sharers: int = 1) -> float:
        """Return how far it may grow, if `sharers` pools together leave a tenth of free memory."""
        available = available_bytes()
        if available is None:
            return math.inf
        return len(self._free) * self._size + 0.9 * available / sharers

    def warm(self, total: int, stop: threading.Event) -> None:
        """Grow to `total` bytes of memory that has been touched, unless told to `stop`."""
        import numpy as np

        while len(self._free) * self._size < total and not stop.is_set():
            buffer = self._allocator(self._size)
            np.frombuffer(buffer, np.uint8)[:: mmap.PAGESIZE] = 0
            self._free.append(buffer)

    def take(self) -> memoryview:
        """Return a buffer, which holds whatever it last held."""
        return self._free.pop() if self._free else self._allocator(self._size)

    def give(self, buffer: memoryview) -> None:
        """Hand a buffer back. Any thread may."""
        self._free.append(buffer)

    def clear(self) -> None:
        """Free the buffers that are not in use."""
        self._free = []
