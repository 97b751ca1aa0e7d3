"""The host memory that saves pass through, and getting it ready before the first one."""

import threading
from contextlib import suppress
from functools import partial

from ckptmgr import devices
from ckptmgr.archive.buffers import BufferPool, allocate_staging
from ckptmgr.distributed import is_distributed
from ckptmgr.frozen.base import may_leave_out
from ckptmgr.index.shards import held_by
from ckptmgr.objects.capture import expected_bytes
from ckptmgr.run import Run

_WARM_AFTER_S = 1.0  # a `resume` usually comes first, and has better use for the memory


class Staging:
    """A buffer pool that touches its pages early, since a first touch costs more than a copy."""

    def __init__(self, run: Run) -> None:
        self._config = run.config
        self._registry = run.registry
        self._coordinator = run.coordinator
        self._folder = run.folders.history.folder
        self._pool = BufferPool()
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None

    def pool(self) -> BufferPool:
        """Stop preparing memory, and return the pool."""
        self._stop.set()
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        return self._pool

    def warm(self, *, may_block: bool) -> None:
        """Get memory for this rank's snapshot ready, if it will take one."""
        coordinator = self._coordinator
        is_share_known = coordinator.joined or not is_distributed()
        if not (self._config.async_save and is_share_known):
            return
        total = expected_bytes(self._registry, partial(may_leave_out, self._config.skip_frozen))
        size = total // coordinator.size
        if self._config.write_on == "node":
            size = total if coordinator.is_leader else 0
        handlers = self._registry.shared.values()
        parameters = (tensor for handler in handlers for _, tensor in handler.parameters())
        allocator = devices.allocator_for(held_by(parameters))
        pool = self.pool()
        pool.resize(self._folder.chunk_size(total))
        pool.use(allocator)
        stop = threading.Event()
        sharers = self._sharers(is_only_writer=False)

        def fill(delay_s: float) -> None:
            with suppress(MemoryError):  # the save deals with that
                # Ask for twice the size, since training has yet to allocate its own memory.
                if not stop.wait(delay_s) and 2 * size <= pool.room(sharers):
                    pool.warm(size, stop)

        if allocator is allocate_staging:
            self._stop = stop
            self._thread = threading.Thread(target=fill, args=[_WARM_AFTER_S], daemon=True)
            self._thread.start()
        elif may_block:  # pinning from another thread would break a CUDA graph's capture
            fill(0)

    def has_room(self, size: int, *, is_only_writer: bool = False) -> bool:
        """Tell whether this rank may take `size` bytes, when others on its host take as much."""
        return size <= self.pool().room(self._sharers(is_only_writer))

    def release(self) -> None:
        """Free the memory."""
        self.pool().clear()
        devices.backend.unpin()

    def _sharers(self, is_only_writer: bool) -> int:
        is_nodes_writer = self._config.write_on == "node" and self._coordinator.is_leader
        return 1 if is_only_writer or is_nodes_writer else self._coordinator.ranks_on_host
