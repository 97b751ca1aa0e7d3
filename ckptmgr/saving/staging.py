"""The host memory that saves pass through, and getting it ready before the first one."""

import threading
from contextlib import suppress
from functools import partial

from ckptmgr import devices
from ckptmgr.archive.buffers import BufferPool, allocate_staging
from ckptmgr.config.manager import CheckpointConfig
from ckptmgr.distributed import Coordinator
from ckptmgr.frozen.base import may_leave_out
from ckptmgr.index.shards import held_by
from ckptmgr.objects.capture import expected_bytes
from ckptmgr.objects.registry import Registry
from ckptmgr.storage import Folder

_WARM_AFTER_S = 1.0  # a `resume` usually comes first, and has better use for the memory


class Staging:
    """A buffer pool that touches its pages early, since a first touch costs more than a copy."""

    def __init__(
        self, config: CheckpointConfig, registry: Registry, coordinator: Coordinator, folder: Folder
    ) -> None:
        self._config, self._registry, self._coordinator = config, registry, coordinator
        self._folder, self._pool = folder, BufferPool()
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
        """Get memory for a snapshot ready, if this rank will take one."""
        config, coordinator = self._config, self._coordinator
        all_write = config.sharded or config.write_on == "all"
        # Where all ranks write, a share is not known before the first call.
        if not (config.async_save and (coordinator.joined if all_write else coordinator.is_leader)):
            return
        size = expected_bytes(self._registry, partial(may_leave_out, config.skip_frozen))
        pool, stop = self.pool(), threading.Event()
        pool.resize(self._folder.chunk_size(size))
        size, sharers = (
            (size // coordinator.size, coordinator.ranks_on_host) if all_write else (size, 1)
        )
        parameters = (t for each in self._registry.shared.values() for _, t in each.parameters())
        allocator = devices.allocator_for(held_by(parameters))
        pool.use(allocator)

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

    def release(self) -> None:
        """Free the memory."""
        self.pool().clear()
        devices.backend.unpin()
