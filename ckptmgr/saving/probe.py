"""A test write, since some mounts look like a disk but keep only the last writer's bytes."""

from contextlib import ExitStack

from ckptmgr.catalog.names import file_name
from ckptmgr.distributed import Coordinator
from ckptmgr.storage import Folder, Receipt

_BLOCK_BYTES = 4096


def probe(coordinator: Coordinator, folder: Folder) -> None:
    """Have all ranks write one small file together, and raise unless rank 0 reads it back."""
    upload = None

    def accept(receipts: dict[int, Receipt]) -> None:
        assert upload is not None
        upload.accept(receipts.values())

    with ExitStack() as stack:
        with coordinator.phase("open the probe") as phase:
            if coordinator.rank == 0:
                size = _BLOCK_BYTES * coordinator.size
                upload = stack.enter_context(folder.create(file_name(0, "probe"), size))
            ticket = phase.broadcast(upload.ticket() if upload else None)
        with coordinator.phase("write the probe") as phase, folder.join(ticket.value) as part:
            block = f"rank {coordinator.rank} ".encode().ljust(_BLOCK_BYTES, b".")
            part.write(memoryview(block), coordinator.rank * _BLOCK_BYTES)
            phase.reduce(part.finish(), accept)
