"""Reads records in parallel ranges, and hands out none that failed its checks."""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple, TypeVar

from isal.isal_zlib import crc32, decompressobj

from ckptmgr.archive import limits, sniffing, zipformat
from ckptmgr.archive.buffers import allocate
from ckptmgr.archive.metadata import RECORD, Metadata, parse_metadata
from ckptmgr.archive.writer import ROOT
from ckptmgr.archive.zipformat import Directory, DirectoryEntry
from ckptmgr.errors import CheckpointError, DamagedError
from ckptmgr.progress import progress
from ckptmgr.storage import Folder, Reader
from ckptmgr.threads import Task, run_parallel

T = TypeVar("T")

PICKLE = "data.pkl"

_PAGE = 4096
# Neighbouring records share a buffer of about this size. It is freed with the last tensor in it,
# so this bounds what a tensor that is kept can pin.
_EXTENT_BYTES = 32 << 20
_INFLATE_BYTES = 64 << 10
_MOST_HEADERS = 16


class Slice(NamedTuple):
    """A part of a record, in bytes."""

    record: str
    start: int
    length: int


@dataclass
class _Extent:
    """Neighbouring records that are read into one buffer, which begins at a page of the file."""

    start: int
    entries: list[DirectoryEntry] = field(default_factory=list)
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
        self.file = file
        self._folder = folder
        self.location = folder.locate(name)
        self.size = file.size
        self._tail = sniffing.read_tail(file)
        self._tail_offset = file.size - len(self._tail)
        self._data_offsets: dict[str, int] = {}
        self._directory = self._find_directory()

    @cached_property
    def metadata(self) -> Metadata | None:
        """Our JSON record, found from the file's tail alone. None in another writer's file."""
        if self._directory is None:
            return None
        entry = self._last_if_metadata(self._directory) or self._entries.get(RECORD)
        if entry is None:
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
        if self._directory is None:
            return sniffing.sampled_id(self.file)
        return sniffing.short_digest(*((e.name, e.size, e.crc) for e in self.entries))

    @property
    def names(self) -> Collection[str]:
        """The records' names."""
        return self._entries.keys()

    @property
    def entries(self) -> list[DirectoryEntry]:
        """The records, in the order in which they lie."""
        return [*self._entries.values()]

    @cached_property
    def has_crcs(self) -> bool:
        """Whether its records can be checked. torch.save can be told to leave every CRC at zero."""
        return self.metadata is not None or any(entry.crc for entry in self.entries)

    def entry(self, name: str) -> DirectoryEntry | None:
        """Return a record as the directory lists it."""
        return self._entries.get(name)

    def read_slices(self, slices: Sequence[Slice]) -> list[tuple[memoryview, int]]:
        """Read parts of records that are not compressed. Return each, unchecked, with its CRC."""
        found: dict[int, tuple[memoryview, int]] = {}

        def read(number: int, part: Slice) -> None:
            start = self._data_offset(part.record) + part.start
            first = _page_of(start)
            buffer = allocate(self._end_of_page(start + part.length) - first)
            self.file.read_into(buffer, first)
            data = buffer[start - first : start - first + part.length]
            found[number] = data, crc32(data)

        reads = (partial(read, number, part) for number, part in enumerate(slices))
        run_parallel(reads, self._folder.workers)
        return [found[number] for number in range(len(slices))]

    def read(self, names: Collection[str] | None = None) -> dict[str, memoryview]:
        """Read and verify the named records, or all of them."""
        has_crc = self.has_crcs
        entries = self.entries if names is None else filter(None, map(self._entries.get, names))
        extents = _group(sorted(entries, key=attrgetter("end")))
        records: dict[str, memoryview] = {}
        chunk_size = self._folder.chunk_size(0)
        lock = threading.Lock()

        def read_chunk(extent: _Extent, buffer: memoryview, offset: int) -> None:
            view = buffer[offset : offset + chunk_size]
            self.file.read_into(view, extent.start + offset)
            advance(len(view))
            with lock:
                extent.unread_chunks -= 1
                if extent.unread_chunks:
                    return
            records.update(self._unpack(extent, buffer, has_crc))

        def reads() -> Iterator[Task]:
            for extent in extents:
                buffer = allocate(self._end_of_page(extent.entries[-1].end) - extent.start)
                offsets = range(0, len(buffer), chunk_size)
                extent.unread_chunks = len(offsets)
                yield from (partial(read_chunk, extent, buffer, offset) for offset in offsets)

        total = sum(extent.entries[-1].end - extent.start for extent in extents)
        with progress("Loading", total) as advance:
            run_parallel(reads(), self._folder.workers)
        if bytes(records.get("byteorder", b"")) == b"big":
            raise self._unsupported("was written on a big-endian machine")
        return records

    def _find_directory(self) -> Directory | None:
        """Return where the zip's directory is, or None for the format before torch 1.6."""
        try:
            return zipformat.parse_end(self._tail, self.size)
        except DamagedError:
            head = self._bytes(0, sniffing.HEAD_BYTES)
            reason = sniffing.impostor(head)
            if reason is not None:
                raise DamagedError(reason) from None
            kind = sniffing.other_format(head, self._tail)
            if kind is not None:
                raise self._unsupported(f"is {kind}") from None
            if sniffing.format_of(head) != "legacy":
                raise
            return None

    def _last_if_metadata(self, directory: Directory) -> DirectoryEntry | None:
        """Return the directory's last entry if it is the metadata's, as in a file that we wrote."""
        name = (ROOT + RECORD).encode()
        end = directory.offset + directory.length
        last = self._bytes(max(end - zipformat.central_size(name), directory.offset), end)
        if not (last.startswith(b"PK\1\2") and name in last):
            return None
        (entry,) = zipformat.parse_directory(last, 1)
        entry.end = directory.offset
        entry.record = RECORD
        return entry

    @cached_property
    def _entries(self) -> dict[str, DirectoryEntry]:
        if self._directory is None:
            raise self._unsupported("is in the format that torch used before 1.6")
        offset, length, count = self._directory
        self._limit("its count of records", count, limits.MAX_RECORDS)
        self._limit("its directory's size", length, limits.MAX_DIRECTORY_BYTES)
        entries = zipformat.parse_directory(self._bytes(offset, offset + length), count)
        entries.sort(key=attrgetter("offset"))
        for entry, following in pairwise(entries):
            entry.end = following.offset
        if entries:
            entries[-1].end = offset
        paths = [entry.name for entry in entries]
        if sniffing.is_program_archive(paths):
            raise self._unsupported("is an archive from torch.export or torch.package")
        has_root = PICKLE.encode() not in paths
        found = {}
        for entry in entries:
            name = entry.name.decode("utf-8", "replace")
            entry.record = name.partition("/")[2] if has_root else name
            found[entry.record] = entry
        if PICKLE not in found or len(found) != len(entries):
            self._refuse_other_zip(entries)
        for entry in entries:
            has_room = entry.offset + entry.size < entry.end <= offset
            if found[entry.record] is not entry or not has_room:
                raise DamagedError(f"record {entry.record!r} is listed twice or overlaps another")
        if PICKLE not in found:
            raise DamagedError(f"it has no {PICKLE}, so its save never finished")
        self._limit("its pickle's size", found[PICKLE].full_size, limits.MAX_PICKLE_BYTES)
        inflated = sum(entry.full_size for entry in entries if entry.method == zipformat.DEFLATED)
        self._limit("its decompressed size", inflated, limits.most_inflated_bytes(self.size))
        return found

    def _refuse_other_zip(self, entries: list[DirectoryEntry]) -> None:
        """Raise unless a zip that is no whole checkpoint may be what is left of one."""
        roots = {entry.name.partition(b"/")[0] for entry in entries}
        strangers = [entry for entry in entries if not sniffing.is_checkpoints_record(entry.name)]
        if entries and len(roots) == 1 and not strangers:
            return
        # Damage to a name in the directory would not have reached the record's own header.
        for entry in (strangers or entries)[:_MOST_HEADERS]:
            self._data_offset_of(entry)
        if entries and all(entry.name.endswith(b".npy") for entry in entries):
            raise self._unsupported("is a numpy .npz archive")
        raise self._unsupported("is a zip of other files")

    def _data_offset(self, record: str) -> int:
        if record not in self._data_offsets:
            self._data_offsets[record] = self._data_offset_of(self._entries[record])
        return self._data_offsets[record]

    def _data_offset_of(self, entry: DirectoryEntry) -> int:
        header = memoryview(self._bytes(entry.offset, entry.offset + _PAGE))
        return entry.offset + zipformat.find_data(entry, header)

    def _unpack(self, extent: _Extent, buffer: memoryview, has_crc: bool) -> dict[str, memoryview]:
        """Return an extent's records, verified."""
        records = {}
        entries = extent.entries
        for entry in entries:
            start = zipformat.find_data(entry, buffer, entry.offset - extent.start)
            records[entry.record] = buffer[start : start + entry.size]
        compressions = {entry.method for entry in entries} - {zipformat.STORED}
        if compressions == {zipformat.DEFLATED}:
            records = _inflate_all(entries, records)
        elif compressions:
            raise self._unsupported("has been zipped again with another method than deflate")
        if has_crc:
            for entry in entries:
                found = crc32(records[entry.record])
                if found != entry.crc:
                    raise DamagedError(wrong_crc(entry.record, found, entry.crc))
        return records

    def _end_of_page(self, offset: int) -> int:
        """Return the first page boundary from `offset` on, or the end of the file."""
        return min(_page_of(offset + _PAGE - 1), self.size)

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


def _page_of(offset: int) -> int:
    return offset // _PAGE * _PAGE


def _group(entries: list[DirectoryEntry]) -> list[_Extent]:
    extents: list[_Extent] = []
    end = None
    for entry in entries:
        if entry.offset != end or entry.end - extents[-1].start > _EXTENT_BYTES:
            extents.append(_Extent(_page_of(entry.offset)))
        extents[-1].entries.append(entry)
        end = entry.end
    return extents


def _inflate_all(
    entries: list[DirectoryEntry], packed: dict[str, memoryview]
) -> dict[str, memoryview]:
    rooms = [(e.full_size // zipformat.ALIGNMENT + 1) * zipformat.ALIGNMENT for e in entries]
    free = allocate(sum(rooms))
    records = {}
    for entry, room in zip(entries, rooms, strict=True):
        target = free[: entry.full_size]
        free = free[room:]
        records[entry.record] = target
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
        target[: len(piece)] = piece
        target = target[len(piece) :]
    return not target
