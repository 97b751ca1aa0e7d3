"""Passes over every byte of a file: to check it, or to copy it to another store."""

from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from isal.isal_zlib import crc32, crc32_combine

from ckptmgr.archive import zipformat
from ckptmgr.archive.buffers import allocate_staging
from ckptmgr.archive.reader import ArchiveReader
from ckptmgr.archive.writer import Sink
from ckptmgr.errors import DamagedError
from ckptmgr.storage import Folder, Reader, Upload
from ckptmgr.threads import run_parallel


def copy_verified(
    source: ArchiveReader, target: Folder, upload: Upload, after_chunk: Callable[[], object]
) -> None:
    """Write all of `source` to `upload`, and raise `DamagedError` if that must not be committed.

    `after_chunk` may raise to stop the copy.
    """

    def write(view: memoryview, offset: int) -> None:
        upload.write(view, offset)
        after_chunk()

    check_whole(source, target, write)


def check_whole(source: ArchiveReader, target: Folder, sink: Sink) -> None:
    """Read one of our files through, and raise `DamagedError` if any byte is not as written."""
    if expected_crc(source) != read_through(source.file, target, sink):
        raise DamagedError("its bytes do not match its checksums")


def read_through(file: Reader, target: Folder, sink: Sink) -> int:
    """Pass a file to `sink` in chunks of the size that `target` uses, and return its CRC-32."""
    chunk_size = target.chunk_size(file.size)
    chunks = range(0, file.size, chunk_size)
    workers = min(target.workers, len(chunks) or 1)
    crcs: dict[int, tuple[int, int]] = {}
    buffers: SimpleQueue[memoryview] = SimpleQueue()
    for _ in range(workers):
        buffers.put(allocate_staging(chunk_size))

    def relay(offset: int) -> None:
        buffer = buffers.get()
        try:
            view = buffer[: file.size - offset]
            file.read_into(view, offset)
            crcs[offset] = crc32(view), len(view)
            sink(view, offset)
        finally:
            buffers.put(buffer)

    run_parallel((partial(relay, offset) for offset in chunks), workers)
    found = 0
    for offset in chunks:
        found = crc32_combine(found, *crcs[offset])
    return found


def expected_crc(source: ArchiveReader) -> int | None:
    """Return the CRC-32 that the whole file should have, or None if ckptmgr did not write it."""
    if source.metadata is None:
        return None
    entries = source.entries
    crc = 0
    end = 0
    for entry in entries:
        if entry.offset != end or entry.method != zipformat.STORED:  # it has been zipped again
            return None
        crc = crc32(zipformat.local_header(entry.name, entry.offset), crc)
        crc = crc32_combine(crc, entry.crc, entry.size)
        crc = crc32(zipformat.descriptor(entry.size, entry.crc), crc)
        end = zipformat.data_offset(entry.name, entry.offset) + entry.size
        end += zipformat.DESCRIPTOR_SIZE
    return crc32(zipformat.directory(entries, end), crc)
