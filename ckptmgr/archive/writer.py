"""Lays records out as a zip file, and turns that into equal chunks on several threads."""

import os
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from isal.isal_zlib import crc32, crc32_combine

from ckptmgr.archive import zipformat
from ckptmgr.archive.buffers import Allocator, BufferPool, allocate_staging, copy
from ckptmgr.archive.limits import MAX_METADATA_BYTES, MAX_RECORDS, check_limit
from ckptmgr.archive.metadata import RECORD, Metadata
from ckptmgr.progress import progress
from ckptmgr.storage import Folder, Upload
from ckptmgr.threads import Task, run_parallel

ROOT = "archive/"
_COPY_THREADS = 8

Fetch = Callable[[memoryview, int], None]
"""Fills a view with a record's bytes from an offset: in order, and on the calling thread."""


class Record(NamedTuple):
    """A named run of bytes, in host memory or fetched late.

    `owner` keeps that memory alive. `check` sees each copied piece, and may raise to stop the save.
    """

    name: str
    size: int
    data: memoryview | Fetch
    owner: object = None
    check: Callable[[memoryview], None] | None = None

    @classmethod
    def of(cls, name: str, data: bytes) -> "Record":
        """Return a record that holds `data`."""
        return cls(name, len(data), memoryview(data))


class _Place(NamedTuple):
    name: bytes
    header: int
    start: int
    end: int


class ArchiveWriter:
    """One file on its way to `folder`.

    Each chunk is copied into a buffer, then sealed (headers and checksums added) and written. The
    checksums are of the copy, so they match the file even if the source changes meanwhile.
    """

    def __init__(
        self,
        records: list[Record],
        metadata: Metadata,
        folder: Folder,
        pool: BufferPool,
        allocator: Allocator = allocate_staging,
    ) -> None:
        self._records = [
            *records,
            Record.of("byteorder", b"little"),
            Record.of("version", b"3\n"),
            Record.of(RECORD, metadata.model_dump_json().encode()),  # last, for cheap listing
        ]
        self._places: list[_Place] = []
        offset = 0
        for record in self._records:
            name = (ROOT + record.name).encode()
            start = zipformat.data_offset(name, offset)
            self._places.append(_Place(name, offset, start, start + record.size))
            offset = start + record.size + zipformat.DESCRIPTOR_SIZE
        self._headers = [place.header for place in self._places]
        self._directory_offset = offset
        self._directory = b""
        listing = sum(zipformat.central_size(place.name) for place in self._places)
        self.size = offset + listing + zipformat.END_SIZE

        subject = "The file to be saved"
        check_limit(subject, "its count of records", len(self._records), MAX_RECORDS)
        check_limit(subject, "its metadata's size", self._records[-1].size, MAX_METADATA_BYTES)

        self._checks = [record.check for record in self._records]
        self._workers = folder.workers
        self._chunk_size = folder.chunk_size(self.size)
        self._chunks = range(0, self.size, self._chunk_size)
        self._pool = pool
        pool.prepare(allocator, self._chunk_size)
        self._snapshot: dict[int, memoryview] = {}
        self._crcs = [0] * len(self._records)

    def try_snapshot(self) -> bool:
        """Take a `snapshot` if host memory can hold it, and tell whether it could."""
        if has_room := self._pool.can_hold(self.size):
            self.snapshot()
        else:
            self._pool.clear()
        return has_room

    def snapshot(self) -> None:
        """Copy every chunk now, so that `write` no longer depends on the records' sources."""

        def copies() -> Iterator[Task]:
            for chunk in self._chunks:
                buffer = self._snapshot[chunk] = self._fetch(chunk)
                yield partial(self._copy, chunk, buffer)

        run_parallel(copies(), min(_COPY_THREADS, 2 * (os.cpu_count() or 1), len(self._chunks)))
        self._records = []
        self._pool.clear()  # any that were warmed in vain

    def write(self, upload: Upload) -> None:
        """Send the whole file, once. The caller commits it."""

        def send(
            chunk: int, buffer: memoryview, previous: threading.Event, sealed: threading.Event
        ) -> None:
            try:
                if self._records:
                    self._copy(chunk, buffer)
                self._seal(chunk, buffer, previous)
            finally:
                sealed.set()
            upload.write(view := buffer[: self.size - chunk], chunk)
            advance(len(view))
            self._pool.give(buffer)

        def sends() -> Iterator[Task]:
            previous = threading.Event()
            previous.set()
            for chunk in self._chunks:
                buffer = self._fetch(chunk) if self._records else self._snapshot.pop(chunk)
                sealed = threading.Event()
                yield partial(send, chunk, buffer, previous, sealed)
                previous = sealed

        try:
            with progress("Saving", self.size) as advance:
                run_parallel(sends(), min(self._workers, len(self._chunks)))
        finally:
            self._records, self._snapshot = [], {}

    def _indices(self, chunk: int) -> range:
        """Return the records whose header, data or descriptor may lie in a chunk."""
        first = bisect_right(self._headers, chunk) - 1
        return range(first, bisect_right(self._headers, chunk + self._chunk_size - 1))

    def _piece(self, index: int, chunk: int, buffer: memoryview) -> tuple[memoryview, int]:
        """Return the part of `buffer` that holds a record's data, and its offset in the record."""
        _, _, start, end = self._places[index]
        return buffer[max(start - chunk, 0) : max(end - chunk, 0)], max(chunk - start, 0)

    def _fetch(self, chunk: int) -> memoryview:
        buffer = self._pool.take()
        for index in self._indices(chunk):
            if callable(fetch := self._records[index].data):
                piece, offset = self._piece(index, chunk, buffer)
                if piece:
                    fetch(piece, offset)
        return buffer

    def _copy(self, chunk: int, buffer: memoryview) -> None:
        for index in self._indices(chunk):
            if isinstance(data := self._records[index].data, memoryview):
                piece, offset = self._piece(index, chunk, buffer)
                copy(piece, data[offset : offset + len(piece)])

    def _seal(self, chunk: int, buffer: memoryview, previous: threading.Event) -> None:
        def put(data: bytes, offset: int) -> None:
            start, end = offset - chunk, offset - chunk + len(data)
            if start >= 0 and end <= len(buffer):
                buffer[start:end] = data
            elif piece := buffer[max(start, 0) : max(end, 0)]:
                piece[:] = data[max(-start, 0) : max(-start, 0) + len(piece)]

        pieces = {index: self._piece(index, chunk, buffer)[0] for index in self._indices(chunk)}
        crcs = {index: crc32(piece) for index, piece in pieces.items()}
        for index, piece in pieces.items():
            if piece and (check := self._checks[index]):
                check(piece)
        previous.wait()  # a record's CRC runs on from the chunks before
        for index, crc in crcs.items():
            name, header, start, end = self._places[index]
            if start < chunk:
                crc = crc32_combine(self._crcs[index], crc, len(pieces[index]))
            self._crcs[index] = crc
            put(zipformat.local_header(name, header), header)
            put(zipformat.descriptor(end - start, crc), end)
        if chunk + self._chunk_size > self._directory_offset:
            self._directory = self._directory or self._list_records()
            put(self._directory, self._directory_offset)

    def _list_records(self) -> bytes:
        entries = [
            zipformat.Entry(name, header, end - start, crc)
            for (name, header, start, end), crc in zip(self._places, self._crcs, strict=True)
        ]
        return zipformat.directory(entries, self._directory_offset)
