"""Reads records in parallel ranges, and hands out none that failed its checks."""

import hashlib
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

from isal.isal_zlib import crc32

from ckptmgr.archive import limits, zipformat
from ckptmgr.archive.buffers import allocate
from ckptmgr.archive.metadata import RECORD, Metadata, parse_metadata
from ckptmgr.archive.writer import ROOT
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
_LEGACY_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"


class Contents(NamedTuple):
    """Verified records: the buffers that they lie in, and each one's buffer, start and size."""

    buffers: list[memoryview]
    places: dict[str, tuple[int, int, int]]

    def records(self) -> dict[str, memoryview]:
        """Return each record's bytes by name."""
        return {
            name: self.buffers[index][start : start + size]
            for name, (index, start, size) in self.places.items()
        }


class _Region(NamedTuple):
    """A record and where its bytes stop: at the next header, or at the directory."""

    name: str
    entry: zipformat.Entry
    end: int


@dataclass
class _Extent:
    start: int
    regions: list[_Region] = field(default_factory=list)
    unread_chunks: int = 0


def read_archive(folder: Folder, name: str, read: Callable[["ArchiveReader"], T]) -> T:
    """Open a file and apply `read`. A failed check counts as damage only if it fails again."""

    def attempt() -> T:
        with folder.open(name) as file:
            return read(ArchiveReader(file, folder, name))

    try:
        return attempt()
    except DamagedError:
        pass  # leaving the handler frees the first attempt's buffers
    try:
        return attempt()
    except DamagedError as error:
        reason = str(error)
    raise damaged(folder.locate(name), reason)


def damaged(location: str, reason: object) -> DamagedError:
    """Return the error that tells a user of damage."""
    return DamagedError(f"{location} is damaged: {reason}. Use another copy or checkpoint.")


class ArchiveReader:
    """An open `.pth` file, ours or one from `torch.save`."""

    def __init__(self, file: Reader, folder: Folder, name: str) -> None:
        self.file, self._folder = file, folder
        self.location = folder.locate(name)
        self.size = file.size
        self._tail_offset = max(file.size - _TAIL_BYTES, 0)
        self._tail = self._fetch(self._tail_offset, file.size)
        try:
            self._start, self._length, self._count = zipformat.parse_end(self._tail, file.size)
        except DamagedError:
            if _LEGACY_MAGIC in self._bytes(0, min(32, file.size)):
                raise self._unsupported("is in the format that torch used before 1.6") from None
            raise

    @cached_property
    def metadata(self) -> Metadata | None:
        """Our JSON record, found from the file's tail alone. None in another writer's file."""
        name, end = (ROOT + RECORD).encode(), self._start + self._length
        last = self._bytes(max(end - zipformat.central_size(name), self._start), end)
        if last.startswith(b"PK\1\2") and name in last:
            region = _Region(RECORD, zipformat.parse_directory(last, 1)[0], self._start)
        elif RECORD in self._regions:
            region = self._regions[RECORD]
        else:
            return None
        if not 0 <= region.end - region.entry.offset - region.entry.size <= _PAGE:
            raise DamagedError(f"its record {RECORD} is out of place")
        self._limit("its metadata's size", region.entry.size, limits.MAX_METADATA_BYTES)
        data = memoryview(self._bytes(region.entry.offset, region.end))
        start = self._verify(region, data, has_crc=True)
        return parse_metadata(data[start : start + region.entry.size], self.location)

    @property
    def write_id(self) -> str:
        """What tells this file from any other. For another writer's: a digest of its directory."""
        if self.metadata is not None:
            return self.metadata.write_id
        return hashlib.sha256(repr(self._regions).encode()).hexdigest()[:32]

    @property
    def entries(self) -> list[zipformat.Entry]:
        """The records, in the order in which they lie."""
        return [region.entry for region in self._regions.values()]

    def read(self, names: Collection[str] | None = None) -> Contents:
        """Read and verify the named records, or all of them."""
        # torch.save can be told to leave every CRC at zero.
        has_crc = self.metadata is not None or any(r.entry.crc for r in self._regions.values())
        wanted = self._regions.keys() if names is None else {*names, "byteorder"}
        extents = _group([region for name, region in self._regions.items() if name in wanted])
        contents = Contents([], {})
        chunk_size, lock = self._folder.chunk_size(0), threading.Lock()

        def read_chunk(index: int, offset: int) -> None:
            extent, buffer = extents[index], contents.buffers[index]
            self.file.read_into(view := buffer[offset : offset + chunk_size], extent.start + offset)
            advance(len(view))
            with lock:
                extent.unread_chunks -= 1
                if extent.unread_chunks:
                    return
            for region in extent.regions:
                header = region.entry.offset - extent.start
                start = self._verify(region, buffer[header : region.end - extent.start], has_crc)
                contents.places[region.name] = (index, header + start, region.entry.size)

        def reads() -> Iterator[Task]:
            for index, extent in enumerate(extents):
                size = min(-(-extent.regions[-1].end // _PAGE) * _PAGE, self.size) - extent.start
                contents.buffers.append(allocate(size))
                offsets = range(0, size, chunk_size)
                extent.unread_chunks = len(offsets)
                yield from (partial(read_chunk, index, offset) for offset in offsets)

        total = sum(extent.regions[-1].end - extent.start for extent in extents)
        with progress("Loading", total) as advance:
            run_parallel(reads(), self._folder.workers)
        if bytes(contents.records().get("byteorder", b"")) == b"big":
            raise self._unsupported("was written on a big-endian machine")
        return contents

    @cached_property
    def _regions(self) -> dict[str, _Region]:
        self._limit("its count of records", self._count, limits.MAX_RECORDS)
        self._limit("its directory's size", self._length, limits.MAX_DIRECTORY_BYTES)
        listing = self._bytes(self._start, self._start + self._length)
        entries = sorted(zipformat.parse_directory(listing, self._count), key=lambda e: e.offset)
        ends = [*(entry.offset for entry in entries[1:]), self._start]
        regions = {}
        for entry, end in zip(entries, ends, strict=False):
            name = entry.name.decode(errors="replace").partition("/")[2]
            if name in regions or not entry.offset + entry.size < end <= self._start:
                raise DamagedError(f"record {name!r} is listed twice or overlaps another")
            regions[name] = _Region(name, entry, end)
        if PICKLE not in regions:
            raise DamagedError(f"it has no {PICKLE}, so the save that wrote it never finished")
        self._limit("its pickle's size", regions[PICKLE].entry.size, limits.MAX_PICKLE_BYTES)
        return regions

    def _verify(self, region: _Region, data: memoryview, has_crc: bool) -> int:
        entry = region.entry
        start = zipformat.find_data(entry, data)
        if entry.method != zipformat.STORED:
            raise self._unsupported("has been zipped again with compression")
        if has_crc and (found := crc32(data[start : start + entry.size])) != entry.crc:
            raise DamagedError(
                f"record {region.name!r} has CRC-32 {found:08x}, where {entry.crc:08x} was written"
            )
        return start

    def _bytes(self, start: int, end: int) -> bytes:
        if start >= self._tail_offset:
            return self._tail[start - self._tail_offset : end - self._tail_offset]
        return self._fetch(start, end)

    def _fetch(self, start: int, end: int) -> bytes:
        data = bytearray(end - start)
        if data:
            self.file.read_into(memoryview(data), start)
        return bytes(data)

    def _limit(self, what: str, amount: int, limit: int) -> None:
        limits.check_limit(self.location, what, amount, limit)

    def _unsupported(self, reason: str) -> CheckpointError:
        return CheckpointError(
            f"{self.location} {reason}, which ckptmgr does not read. Open it with torch.load and "
            "save it again."
        )


def _group(regions: list[_Region]) -> list[_Extent]:
    extents: list[_Extent] = []
    end = None
    for region in regions:
        if region.entry.offset != end or region.end - extents[-1].start > _EXTENT_BYTES:
            extents.append(_Extent(region.entry.offset // _PAGE * _PAGE))
        extents[-1].regions.append(region)
        end = region.end
    return extents
