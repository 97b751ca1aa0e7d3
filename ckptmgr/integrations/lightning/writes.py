"""A plugin's background work: saves and deletions, which happen in the order of their calls."""

import os
from collections.abc import Callable

from ckptmgr.archive.buffers import BufferPool
from ckptmgr.storage import Location
from ckptmgr.threads import Background

_MOST_SAVES = 2  # ModelCheckpoint saves its best and its last in a row


class WriteQueue:
    """Runs each job after the one before it has succeeded."""

    def __init__(self) -> None:
        self._last = Background()
        self._saves = 0
        self._paths: set[str] = set()
        self._pools = [BufferPool() for _ in range(_MOST_SAVES)]

    @property
    def is_busy(self) -> bool:
        """Whether a job is still running."""
        return self._last.busy

    def free_pool(self) -> BufferPool:
        """Return buffers that no save is using, and wait for some if need be."""
        if self._saves >= _MOST_SAVES or not self.is_busy:
            self.wait()
        return self._pools[self._saves]

    def add_save(self, path: Location, write: Callable[[], object]) -> None:
        """Queue a save whose state has been copied into the `free_pool`."""
        self._saves += 1
        self.add(path, write)

    def add(self, path: Location, job: Callable[[], object]) -> None:
        """Queue a job that changes the file at `path`."""
        before = self._last

        def run() -> None:
            before.wait()  # whose error stops this job too
            job()

        self._paths.add(os.fspath(path))
        self._last = Background()
        self._last.start(run)

    def wait_for(self, path: Location) -> None:
        """Wait if any job changes the file at `path`."""
        if os.fspath(path) in self._paths:
            self.wait()

    def wait(self) -> None:
        """Wait for all jobs, and raise the first error."""
        self._saves = 0
        self._paths.clear()
        self._last.wait()

    def close(self) -> None:
        """Wait, and free the buffers."""
        try:
            self.wait()
        finally:
            for pool in self._pools:
                pool.clear()
