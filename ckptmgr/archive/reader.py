"""Reads records in parallel ranges, and hands out none that failed its checks."""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate
from operator import attrgetter
from typing import TypeVar

from isal.isal_zlib import crc32, decompressobj

from ckptmgr.archive import limits, sniffing, zipformat
from ckptmgr.archive.buffers import allocate
from ckptmgr.archive.metadata import RECORD, Metadata, parse_metadata
from ckptmgr.archive.writer import ROOT
from ckptmgr.archive.zipformat import Entry
from ckptmgr.errors import CheckpointError, DamagedError
from ckptmgr.progress import progress
from ckptmgr.storage import Folder, Reader
from ckptmgr.threads import Task, run_parallel

T = TypeVar("T")

PICKLE = "data.pkl"

_PAGE = 4096
_TAIL_BYTES = 4096
# Neighbouring records share a buffer of about this size. It is freed with the last tensor in it,
# so this bounds what a tensor that is kept can pin.
_EXTENT_BYTES = 32 << 20
_INFLATE_BYTES = 64 << 10


@dataclass
class _Extent:
    start: int
    entries: list[Entry] = field(default_factory=list)
    unread_chunks: int = 0


def read_archive(folder: Folder, name: str, read: Callable[["ArchiveReader"], T]) -> T:
    """Open a file and apply `read`, once more if a check fails."""

    def attempt() -> T:
        with folder.open(name) as file:
            return read(ArchiveReader(file, folder, name))

    return twice(folder.locate(name), attempt)


def twice(location: str, attempt: Callable[[], T]) -> T:
    """Return what `attempt` reads. A failed check counts as damage only if it fails again."""
    try:
        return attempt()
    except DamagedError:
        pass  # leaving the handler frees the first attempt's buffers
    try:
        return attempt()
    except DamagedError as error:
        reason = str(error)
    raise damaged(location, reason)


def damaged(location: str, reason: object) -> DamagedError:
    """Return the error that tells a user of damage."""
    return DamagedError(f"{location} is damaged: {reason}. Use another copy or checkpoint.")


def wrong_crc(record: str, found: int, expected: int) -> str:
    """Return the reason for a failed checksum."""
    return f"record {record!r} has CRC-32 {found:08x}, where {expected:08x} was written"


class ArchiveReader:
    """An open `.pth` file, ours or one from `torch.save`.

    One in the format before torch 1.6 is no zip: it can be listed through this, but not read.
    """

    def __init__(self, file: Reader, folder: Folder, name: str) -> None:
        self.file, self._folder = file, folder
        self.location = folder.locate(name)
        self.size = file.size
        self._tail_offset = max(file.size - _TAIL_BYTES, 0)
        self._tail = sniffing.read_bytes(file, self._tail_offset, file.size)
        self._is_legacy = False
        self._data_offsets: dict[str, int] = {}
        try:
            self._start, self._length, self._count = zipformat.parse_end(self._tail, file.size)
        except DamagedError:
            head = self._bytes(0, sniffing.HEAD_BYTES)
            if reason := sniffing.impostor(head):
                raise DamagedError(reason) from None
            if kind := sniffing.other_format(head, self._tail):
                raise self._unsupported(f"is {kind}") from None
            self._is_legacy = sniffing.format_of(head) == "legacy"
            if not self._is_legacy:
                raise

    @cached_property
    def metadata(self) -> Metadata | None:
        """Our JSON record, found from the file's tail alone. None in another writer's file."""
        if self._is_legacy:
            return None
        name, end = (ROOT + RECORD).encode(), self._start + self._length
        last = self._bytes(max(end - zipformat.central_size(name), self._start), end)
        if last.startswith(b"PK\1\2") and name in last:
            (entry,) = zipformat.parse_directory(last, 1)
            entry.end, entry.record = self._start, RECORD
        elif RECORD in self._entries:
            entry = self._entries[RECORD]
        else:
            return None
        if not 0 <= entry.end - entry.offset - entry.size <= _PAGE:
            raise DamagedError(f"its record {RECORD} is out of place")
        largest = max(entry.size, entry.full_size)
        self._limit("its metadata's size", largest, limits.MAX_METADATA_BYTES)
        data = memoryview(self._bytes(entry.offset, entry.end))
        records = self._unpack(_Extent(entry.offset, [entry]), data, has_crc=True)
        return parse_metadata(records[RECORD], self.location)

    @property
    def write_id(self) -> str:
        """This file's unique id. For another tool's file, it is a digest of the zip directory."""
        if self.metadata is not None:
            return self.metadata.write_id
        if self._is_legacy:
            return sniffing.fingerprint(self.file)
        return sniffing.short_digest(*((e.name, e.size, e.crc) for e in self.entries))

    @property
    def names(self) -> Collection[str]:
        """The records' names."""
        return self._entries.keys()

    @property
    def entries(self) -> list[Entry]:
        """The records, in the order in which they lie."""
        return [*self._entries.values()]

    @cached_property
    def has_crcs(self) -> bool:
        """Whether its records can be checked. torch.save can be told to leave every CRC at zero."""
        return self.metadata is not None or any(entry.crc for entry in self.entries)

    def entry(self, name: str) -> Entry | None:
        """Return a record as the directory lists it."""
        return self._entries.get(name)

    def read_slices(self, slices: Sequence[tuple[str, int, int]]) -> list[tuple[memoryview, int]]:
        """Read stored records from a start, for a length. Return each, unchecked, with its CRC."""
        found: dict[int, tuple[memoryview, int]] = {}

        def read(index: int, name: str, start: int, length: int) -> None:
            if name not in self._data_offsets:
                entry = self._entries[name]
                header = memoryview(self._bytes(entry.offset, entry.offset + _PAGE))
                self._data_offsets[name] = entry.offset + zipformat.find_data(entry, header)
            first, skipped = divmod(self._data_offsets[name] + start, _PAGE)
            buffer = allocate(
                min(-(-(skipped + length) // _PAGE) * _PAGE, self.size - first * _PAGE)
            )
            self.file.read_into(buffer, first * _PAGE)
            found[index] = (data := buffer[skipped : skipped + length]), crc32(data)

        reads = (partial(read, index, *each) for index, each in enumerate(slices))
        run_parallel(reads, self._folder.workers)
        return [found[index] for index in range(len(slices))]

    def read(self, names: Collection[str] | None = None) -> dict[str, memoryview]:
        """Read and verify the named records, or all of them."""
        has_crc = self.has_crcs
        entries = self.entries if names is None else filter(None, map(self._entries.get, names))
        extents = _group(sorted(entries, key=attrgetter("end")))
        records: dict[str, memoryview] = {}
        chunk_size, lock = self._folder.chunk_size(0), threading.Lock()

        def read_chunk(extent: _Extent, buffer: memoryview, offset: int) -> None:
            self.file.read_into(view := buffer[offset : offset + chunk_size], extent.start + offset)
            advance(len(view))
            with lock:
                extent.unread_chunks -= 1
                if extent.unread_chunks:
                    return
            records.update(self._unpack(extent, buffer, has_crc))

        def reads() -> Iterator[Task]:
            for extent in extents:
                size = min(-(-extent.entries[-1].end // _PAGE) * _PAGE, self.size) - extent.start
                buffer, offsets = allocate(size), range(0, size, chunk_size)
                extent.unread_chunks = len(offsets)
                yield from (partial(read_chunk, extent, buffer, offset) for offset in offsets)

        total = sum(extent.entries[-1].end - extent.start for extent in extents)
        with progress("Loading", total) as advance:
            run_parallel(reads(), self._folder.workers)
        if bytes(records.get("byteorder", b"")) == b"big":
            raise self._unsupported("was written on a big-endian machine")
        return records

    @cached_property
    def _entries(self) -> dict[str, Entry]:
        if self._is_legacy:
            raise self._unsupported("is in the format that torch used before 1.6")
        self._limit("its count of records", self._count, limits.MAX_RECORDS)
        self._limit("its directory's size", self._length, limits.MAX_DIRECTORY_BYTES)
        listing = self._bytes(self._start, self._start + self._length)
        entries = sorted(zipformat.parse_directory(listing, self._count), key=attrgetter("offset"))
        paths = [entry.name for entry in entries]
        if kind := sniffing.other_zip(paths):
            raise self._unsupported(f"is {kind}")
        ends = [entry.offset for entry in entries[1:]] + [self._start]
        found, has_root = {}, PICKLE.encode() not in paths
        for entry, end in zip(entries, ends, strict=False):
            name = entry.name.decode("utf-8", "replace")
            entry.end, entry.record = end, (name := name.partition("/")[2] if has_root else name)
            if name in found or not entry.offset + entry.size < end <= self._start:
                raise DamagedError(f"record {name!r} is listed twice or overlaps another")
            found[name] = entry
        if PICKLE not in found:
            raise DamagedError(
                f"it has no {PICKLE}: its save never finished, or it is another kind of zip"
            )
        self._limit("its pickle's size", found[PICKLE].full_size, limits.MAX_PICKLE_BYTES)
        inflated = sum(entry.full_size for entry in entries if entry.method == zipformat.DEFLATED)
        self._limit("its decompressed size", inflated, limits.most_inflated_bytes(self.size))
        return found

    def _unpack(self, extent: _Extent, buffer: memoryview, has_crc: bool) -> dict[str, memoryview]:
        """Return an extent's records, verified."""
        records, entries = {}, extent.entries
        for entry in entries:
            start = zipformat.find_data(entry, buffer, entry.offset - extent.start)
            records[entry.record] = buffer[start : start + entry.size]
        if methods := {entry.method for entry in entries} - {zipformat.STORED}:
            if methods != {zipformat.DEFLATED}:
                raise self._unsupported("has been zipped again with another method than deflate")
            records = _inflate_all(entries, records)
        for entry in entries if has_crc else ():
            if (found := crc32(records[entry.record])) != entry.crc:
                raise DamagedError(wrong_crc(entry.record, found, entry.crc))
        return records

    def _bytes(self, start: int, end: int) -> bytes:
        if start >= self._tail_offset:
            return self._tail[start - self._tail_offset : end - self._tail_offset]
        return sniffing.read_bytes(self.file, start, end)

    def _limit(self, what: str, amount: int, limit: int) -> None:
        limits.check_limit(self.location, what, amount, limit)

    def _unsupported(self, reason: str) -> CheckpointError:
        return CheckpointError(
            f"{self.location} {reason}, which ckptmgr does not read here. Open it with the tool "
            "that wrote it, and save it again with torch.save."
        )


def _group(entries: list[Entry]) -> list[_Extent]:
    extents: list[_Extent] = []
    end = None
    for entry in entries:
        if entry.offset != end or entry.end - extents[-1].start > _EXTENT_BYTES:
            extents.append(_Extent(entry.offset // _PAGE * _PAGE))
        extents[-1].entries.append(entry)
        end = entry.end
    return extents


def _inflate_all(entries: list[Entry], packed: dict[str, memoryview]) -> dict[str, memoryview]:
    rooms = ((e.full_size // zipformat.ALIGNMENT + 1) * zipformat.ALIGNMENT for e in entries)
    *places, total = accumulate(rooms, initial=0)
    buffer, records = allocate(total), {}
    for entry, place in zip(entries, places, strict=True):
        records[entry.record] = target = buffer[place : place + entry.full_size]
        if entry.method == zipformat.STORED:
            target[:] = packed[entry.record]
        elif not _inflate(packed[entry.record], target):
            raise DamagedError(f"record {entry.record!r} does not decompress to its stated size")
    return records


def _inflate(source: memoryview, target: memoryview) -> bool:
    stream = decompressobj(wbits=-15)
    for offset in range(0, len(source), _INFLATE_BYTES):
        try:
            piece = stream.decompress(source[offset : offset + _INFLATE_BYTES], len(target) + 1)
        except Exception:  # isal's own error class is not declared as one
            return False
        if len(piece) > len(target):
            return False
        target[: len(piece)], target = piece, target[len(piece) :]
    return not target
