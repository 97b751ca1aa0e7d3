"""Lays records out as a zip file, and seals and sends its chunks on several threads."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from isal.isal_zlib import crc32, crc32_combine

from ckptmgr.archive import zipformat
from ckptmgr.archive.buffers import BufferPool, copy
from ckptmgr.archive.limits import MAX_DIRECTORY_BYTES, MAX_METADATA_BYTES, MAX_RECORDS, check_limit
from ckptmgr.archive.metadata import RECORD, Metadata
from ckptmgr.progress import progress
from ckptmgr.threads import Task, run_parallel

ROOT = "archive/"

Sink = Callable[[memoryview, int], object]
"""Receives each chunk with its offset, on any thread."""

PartialCrcs = dict[int, tuple[int, int]]
"""By record, the CRC-32 and the length of the bytes that one writer had of it."""

RecordRange = tuple[int, int, int]
"""A record's number, and where its bytes begin and end in a chunk."""


class RecordPlace(NamedTuple):
    """Where a record's header begins, and where its data begins and ends."""

    name: bytes
    header: int
    start: int
    end: int


class Chunk(NamedTuple):
    """A buffer that has the records' data for one chunk of the file, once `complete` returns."""

    offset: int
    buffer: memoryview
    complete: Task = lambda: None
    is_kept: bool = False
    """Whether it must stay as it is after the write, and not go back to the pool."""


def lay_out(records: Iterable[tuple[str, int]], offset: int = 0) -> list[RecordPlace]:
    """Return the places of records with these names and sizes, one after the other."""
    places = []
    for name, size in records:
        full_name = (ROOT + name).encode()
        start = zipformat.data_offset(full_name, offset)
        places.append(RecordPlace(full_name, offset, start, start + size))
        offset = start + size + zipformat.DESCRIPTOR_SIZE
    return places


def end_of(places: Sequence[RecordPlace]) -> int:
    """Return where the next record would begin."""
    return places[-1].end + zipformat.DESCRIPTOR_SIZE if places else 0


def records_in(places: Sequence[RecordPlace], start: int, end: int) -> range:
    """Return the records whose header, data or descriptor may lie in a range of the file."""
    header = attrgetter("header")
    first = bisect_right(places, start, key=header) - 1
    return range(max(first, 0), bisect_right(places, end - 1, key=header))


def pieces(
    places: Sequence[RecordPlace], offset: int, buffer: memoryview
) -> Iterator[tuple[int, memoryview, int]]:
    """Yield each record in a chunk, its slice of `buffer`, and how far into the record that is."""
    for index in records_in(places, offset, offset + len(buffer)):
        _, _, start, end = places[index]
        if start >= offset:
            yield index, buffer[start - offset : end - offset], 0
        else:
            yield index, buffer[: max(end - offset, 0)], offset - start


def join_crcs(shares: Iterable[PartialCrcs]) -> dict[int, int]:
    """Return each record's CRC-32, given every writer's in the order of the file."""
    crcs: dict[int, int] = {}
    for share in shares:
        for index, (crc, length) in share.items():
            if index in crcs:
                crc = crc32_combine(crcs[index], crc, length)
            crcs[index] = crc
    return crcs


class ArchiveWriter:
    """Writes a file, or one writer's run of its chunks.

    The checksums are of the buffers, so they match the file even if the sources change meanwhile.
    Chunks that lie wholly inside one record may come in any order among themselves.

    Args:
        places: The records that the chunks come filled with.
        span: The offsets of this writer's chunks.
        pool: Buffers of the chunks' size.
        check: Is called with each chunk and those records' parts of it. It may raise to stop the
            save.
    """

    def __init__(
        self,
        places: Sequence[RecordPlace],
        span: range,
        pool: BufferPool,
        check: Callable[[memoryview, list[RecordRange]], None] | None = None,
    ) -> None:
        self._places = list(places)
        self._span = span
        self._pool = pool
        self._check = check
        self._filled = len(places)
        self._tail: list[bytes] = []
        self._directory = b""
        self._waiting: list[Chunk] = []
        self._ahead: dict[int, dict[int, tuple[int, int]]] = {}
        self.crcs: PartialCrcs = {}
        self.size = span.start + len(span) * span.step
        """Where this writer's bytes end."""

    def end_with(self, records: Mapping[str, bytes], metadata: Metadata) -> None:
        """Add the last records and the directory. Only the writer of the last chunks does so."""
        described = metadata.model_dump_json().encode()
        # The metadata is last, for cheap listing.
        tail = {**records, "byteorder": b"little", "version": b"3\n", RECORD: described}
        sizes = [(name, len(data)) for name, data in tail.items()]
        self._places += lay_out(sizes, end_of(self._places))
        self._tail = list(tail.values())
        directory_bytes = sum(map(zipformat.central_size, map(attrgetter("name"), self._places)))
        self.size = end_of(self._places) + directory_bytes + zipformat.END_SIZE
        subject = "The file to be saved"
        check_limit(subject, "its count of records", len(self._places), MAX_RECORDS)
        check_limit(subject, "its directory's size", directory_bytes, MAX_DIRECTORY_BYTES)
        check_limit(subject, "its metadata's size", len(described), MAX_METADATA_BYTES)

    def write(self, chunks: Iterable[Chunk], sink: Sink, workers: int) -> None:
        """Seal and send the chunks. Those that need another writer's CRCs wait for `finish`."""
        span = range(self._span.start, self.size, self._span.step)

        def send(chunk: Chunk, previous: threading.Event, sealed: threading.Event) -> None:
            try:
                is_whole = self._seal(chunk, previous)
            finally:
                sealed.set()
            if is_whole:
                advance(self._send(chunk, sink))
            else:
                self._waiting.append(chunk)

        def all_chunks() -> Iterator[Chunk]:
            yield from chunks
            yield from (Chunk(offset, self._pool.take()) for offset in span[len(self._span) :])

        def sends() -> Iterator[Task]:
            previous = threading.Event()
            previous.set()
            for chunk in all_chunks():
                sealed = threading.Event()
                yield partial(send, chunk, previous, sealed)
                previous = sealed

        with progress("Saving", self.size - span.start) as advance:
            run_parallel(sends(), min(workers, len(span) or 1))

    def finish(self, crcs: Mapping[int, int], sink: Sink, workers: int) -> None:
        """Send the chunks that were waiting, given every record's CRC-32."""
        self.crcs = {index: (crc, 0) for index, crc in crcs.items()}
        for chunk in self._waiting:
            self._stamp(chunk)
        run_parallel((partial(self._send, chunk, sink) for chunk in self._waiting), workers)

    def _send(self, chunk: Chunk, sink: Sink) -> int:
        view = chunk.buffer[: self.size - chunk.offset]
        sink(view, chunk.offset)
        if not chunk.is_kept:
            self._pool.give(chunk.buffer)
        return len(view)

    def _seal(self, chunk: Chunk, previous: threading.Event) -> bool:
        """Checksum a chunk. Tell whether its headers could be added too."""
        chunk.complete()
        offset = chunk.offset
        found = []
        parts: list[RecordRange] = []
        for index, piece, at in pieces(self._places, offset, chunk.buffer):
            length = len(piece)
            if index >= self._filled:
                copy(piece, memoryview(self._tail[index - self._filled])[at : at + length])
            elif length:
                start = self._places[index].start + at - offset
                parts.append((index, start, start + length))
            found.append((index, at, crc32(piece), length))
        if self._check:
            self._check(chunk.buffer, parts)
        previous.wait()  # a record's CRC runs on from the chunks before
        for index, at, crc, length in found:
            if at or index in self._ahead:
                self._extend_crc(index, at, crc, length)
            else:
                self.crcs[index] = crc, length
        first, *_ = found[0]
        if self._must_wait(chunk, self._places[first]):
            return False
        self._stamp(chunk)
        return True

    def _extend_crc(self, index: int, at: int, crc: int, length: int) -> None:
        """Add a piece of a record to its CRC-32, once all the pieces before it have come."""
        ahead = self._ahead.setdefault(index, {})
        ahead[at] = crc, length
        first = max(self._span.start - self._places[index].start, 0)
        total, done = self.crcs.get(index, (0, 0))
        while first + done in ahead:
            crc, length = ahead.pop(first + done)
            total = crc32_combine(total, crc, length)
            done += length
        self.crcs[index] = total, done

    def _must_wait(self, chunk: Chunk, first: RecordPlace) -> bool:
        """Tell whether a chunk, whose `first` record is given, is held back until `finish`.

        The end of a record that another writer began needs that writer's CRC, and the directory
        needs all. The other writers hold back as much, or their links would idle meanwhile.
        """
        start = self._span.start
        end = chunk.offset + len(chunk.buffer)
        if self._tail and start == 0:  # the only writer
            return False
        ends_anothers = first.start < start and first.end < end
        if ends_anothers or chunk.offset == 0:
            return True
        if self._tail:
            return end > end_of(self._places)
        return end >= self.size

    def _stamp(self, chunk: Chunk) -> None:
        """Add the headers and descriptors that lie in a chunk, and its part of the directory."""
        offset = chunk.offset
        buffer = chunk.buffer
        chunk_end = offset + len(buffer)
        records = records_in(self._places, offset, chunk_end)
        outermost = records[0], records[-1]  # only these may reach outside the chunk
        for index in records:
            name, header, start, end = self._places[index]
            before = zipformat.local_header(name, header)
            after = zipformat.descriptor(end - start, self.crcs[index][0])
            if index in outermost:
                _put(chunk, before, header)
                _put(chunk, after, end)
            else:
                buffer[header - offset : start - offset] = before
                buffer[end - offset : end - offset + zipformat.DESCRIPTOR_SIZE] = after
        position = end_of(self._places)
        if self._tail and chunk_end > position:
            if not self._directory:
                self._directory = zipformat.directory(self._entries(), position)
            _put(chunk, self._directory, position)

    def _entries(self) -> Iterator[zipformat.DirectoryEntry]:
        for index, (name, header, start, end) in enumerate(self._places):
            yield zipformat.DirectoryEntry(name, header, end - start, self.crcs[index][0])


def _put(chunk: Chunk, data: bytes, position: int) -> None:
    """Copy whatever part of `data`, which lies at `position` in the file, falls inside a chunk."""
    first = max(position, chunk.offset)
    stop = min(position + len(data), chunk.offset + len(chunk.buffer))
    if first < stop:
        part = data[first - position : stop - position]
        chunk.buffer[first - chunk.offset : stop - chunk.offset] = part
