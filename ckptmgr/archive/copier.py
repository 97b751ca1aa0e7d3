"""Copies one of our files to another store, checking every byte on the way."""

from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from isal.isal_zlib import crc32, crc32_combine

from ckptmgr.archive import zipformat
from ckptmgr.archive.buffers import allocate_staging
from ckptmgr.archive.reader import ArchiveReader
from ckptmgr.errors import DamagedError
from ckptmgr.storage import Folder, Upload
from ckptmgr.threads import run_parallel


def copy_verified(
    source: ArchiveReader, target: Folder, upload: Upload, after_chunk: Callable[[], object]
) -> None:
    """Write all of `source` to `upload`, and raise `DamagedError` if that must not be committed.

    `after_chunk` may raise to stop the copy.
    """
    expected, chunk_size = _whole_crc(source.entries), target.chunk_size(source.size)
    chunks = range(0, source.size, chunk_size)
    workers = min(target.workers, len(chunks))
    crcs: dict[int, tuple[int, int]] = {}
    buffers: SimpleQueue[memoryview] = SimpleQueue()
    for _ in range(workers):
        buffers.put(allocate_staging(chunk_size))

    def relay(offset: int) -> None:
        buffer = buffers.get()
        try:
            source.file.read_into(view := buffer[: source.size - offset], offset)
            crcs[offset] = crc32(view), len(view)
            upload.write(view, offset)
        finally:
            buffers.put(buffer)
        after_chunk()

    run_parallel((partial(relay, offset) for offset in chunks), workers)
    found = 0
    for offset in chunks:
        found = crc32_combine(found, *crcs[offset])
    if found != expected:
        raise DamagedError("its bytes do not match its checksums")


def _whole_crc(entries: list[zipformat.Entry]) -> int:
    """Return the CRC-32 of the file that our writer makes of records with these CRCs."""
    crc = end = 0
    for entry in entries:
        crc = crc32(zipformat.local_header(entry.name, entry.offset), crc)
        crc = crc32_combine(crc, entry.crc, entry.size)
        crc = crc32(zipformat.descriptor(entry.size, entry.crc), crc)
        end = zipformat.data_offset(entry.name, entry.offset) + entry.size
    return crc32(zipformat.directory(entries, end + zipformat.DESCRIPTOR_SIZE), crc)
