"""The zip structures (PKWARE's APPNOTE) that a `.pth` file is made of.

We write zip64 always, so that files past 4 GiB or 65,535 records take no path of their own, and
we put each CRC-32 after its data, so that a file can be streamed.
"""

import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from ckptmgr.errors import DamagedError

ALIGNMENT = 64
STORED = 0
DEFLATED = 8

_LOCAL = struct.Struct("<4s5H3I2H")
_LOCAL_CHECKED = struct.Struct("<4s4xH16x2H")  # only the fields of _LOCAL that a reader checks
_LOCAL_EXTRA = struct.Struct("<2H2Q2sH")
_DESCRIPTOR = struct.Struct("<4sI2Q")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_CENTRAL_CHECKED = struct.Struct("<4s6xH4x3I3H8xI")
_CENTRAL_EXTRA = struct.Struct("<2H3Q")
_END64 = struct.Struct("<4sQ2H2I4Q")
_LOCATOR = struct.Struct("<4sIQI")
_END = struct.Struct("<4s4H2IH")

_LEAST_HEADER = _LOCAL.size + _LOCAL_EXTRA.size
DESCRIPTOR_SIZE = _DESCRIPTOR.size
END_SIZE = _END64.size + _LOCATOR.size + _END.size

_VERSION = 45  # zip64
_FLAGS = 0x0808  # UTF-8 names; the CRC follows the data
_DATE = 0x21  # 1980-01-01, the format's first day
_SEE_ZIP64 = 0xFFFFFFFF
_ZIP64_TAG = 1
_EXTRA_TAG = struct.pack("<2H", _ZIP64_TAG, 24)  # before the three numbers of _CENTRAL_EXTRA
_CRC_OFFSET = 16  # in a directory's entry
_BEST_DEFLATION = 1032


@dataclass(slots=True, eq=False)
class DirectoryEntry:
    """One record as the central directory lists it. `offset` is that of its local header."""

    name: bytes
    offset: int
    size: int
    crc: int
    method: int = STORED
    full_size: int = 0
    """The size of its contents, where `size` is what it takes in the file."""
    end: int = 0
    """Where the next header, or the directory, begins. The reader works this out."""
    record: str = ""
    """Its name as text, without the archive's root folder. The reader works this out too."""


class Directory(NamedTuple):
    """Where the central directory lies, and how many entries it has."""

    offset: int
    length: int
    entry_count: int


def data_offset(name: bytes, offset: int) -> int:
    """Return where the data begins for a record that we write at `offset`."""
    return -(-(offset + _LEAST_HEADER + len(name)) // ALIGNMENT) * ALIGNMENT


def local_header(name: bytes, offset: int) -> bytes:
    """Return the bytes from `offset` up to the record's aligned data."""
    return name.join(_around_name(len(name), offset % ALIGNMENT))


@cache
def _around_name(length: int, offset: int) -> tuple[bytes, bytes]:
    padding = -(offset + _LEAST_HEADER + length) % ALIGNMENT
    extra = _LOCAL_EXTRA.pack(_ZIP64_TAG, 16, 0, 0, b"FB", padding) + bytes(padding)
    fields = (_VERSION, _FLAGS, STORED, 0, _DATE, 0, _SEE_ZIP64, _SEE_ZIP64, length, len(extra))
    return _LOCAL.pack(b"PK\3\4", *fields), extra


def descriptor(size: int, crc: int) -> bytes:
    """Return the bytes that follow a record's data."""
    return _DESCRIPTOR.pack(b"PK\7\10", crc, size, size)


def central_size(name: bytes) -> int:
    """Return the length of a record's entry in the directories that we write."""
    return _CENTRAL.size + len(name) + _CENTRAL_EXTRA.size


def directory(entries: Iterable[DirectoryEntry], offset: int) -> bytes:
    """Return the central directory that starts at `offset`, and the end records."""
    parts = []
    for entry in entries:
        name = entry.name
        pack, before_crc, after_crc = _entry_packer(entry.method, len(name))
        size = entry.size
        parts.append(
            pack(before_crc, entry.crc, after_crc, name, _EXTRA_TAG, size, size, entry.offset)
        )
    length = sum(map(len, parts))
    count = len(parts)
    parts += [
        _END64.pack(
            b"PK\6\6", _END64.size - 12, _VERSION, _VERSION, 0, 0, count, count, length, offset
        ),
        _LOCATOR.pack(b"PK\6\7", 0, offset + length, 1),
        _END.pack(b"PK\5\6", 0, 0, 0xFFFF, 0xFFFF, _SEE_ZIP64, _SEE_ZIP64, 0),
    ]
    return b"".join(parts)


@cache
def _entry_packer(method: int, name_length: int) -> tuple[Callable[..., bytes], bytes, bytes]:
    """Return what packs a directory's entry, and its fixed fields before its CRC-32 and after."""
    header = _CENTRAL.pack(
        b"PK\1\2", _VERSION, _VERSION, _FLAGS, method, 0, _DATE, 0, _SEE_ZIP64, _SEE_ZIP64,
        name_length, _CENTRAL_EXTRA.size, 0, 0, 0, 0, _SEE_ZIP64,
    )  # fmt: skip
    before_crc = header[:_CRC_OFFSET]
    after_crc = header[_CRC_OFFSET + 4 :]
    whole = struct.Struct(f"<{len(before_crc)}sI{len(after_crc)}s{name_length}s4s3Q")
    return whole.pack, before_crc, after_crc


def parse_end(tail: bytes, file_size: int) -> Directory:
    """Find the directory, from a file's last bytes."""
    position = tail.rfind(b"PK\5\6", 0, max(len(tail) - _END.size + 4, 0))
    if position < 0:
        raise DamagedError("it does not end in a zip directory: cut short, or not a checkpoint")
    count, length, offset, comment = _END.unpack_from(tail, position)[4:]
    if position + _END.size + comment != len(tail):
        raise DamagedError("its zip directory is not at its end: cut short, or added to")
    position64 = position - _LOCATOR.size - _END64.size
    if position64 >= 0 and tail.startswith(b"PK\6\7", position - _LOCATOR.size):
        position = position64
        if not tail.startswith(b"PK\6\6", position):
            raise DamagedError("its zip64 end record is broken")
        count, length, offset = _END64.unpack_from(tail, position)[7:]
    if offset + length != file_size - len(tail) + position or count * _CENTRAL.size > length:
        raise DamagedError("its zip directory does not fit the file's size")
    return Directory(offset, length, count)


def parse_directory(data: bytes, count: int) -> list[DirectoryEntry]:
    """Return the `count` entries that make up `data`."""
    entries = []
    position = 0
    try:
        for _ in range(count):
            fields = _CENTRAL_CHECKED.unpack_from(data, position)
            signature, method, crc, size, full_size, name_length, extra, comment, offset = fields
            if signature != b"PK\1\2":
                raise DamagedError("its zip directory is broken")
            position += _CENTRAL.size + name_length
            name = data[position - name_length : position]
            are_all_wide = size == full_size == offset == _SEE_ZIP64
            if are_all_wide and extra == _CENTRAL_EXTRA.size:  # as we write them
                tag, _, full_size, size, offset = _CENTRAL_EXTRA.unpack_from(data, position)
                if tag != _ZIP64_TAG:
                    raise DamagedError("its zip directory is broken")
            elif _SEE_ZIP64 in (full_size, size, offset):
                extras = data[position : position + extra]
                full_size, size, offset = _widen((full_size, size, offset), extras)
            if method == STORED and full_size != size:
                raise DamagedError("its zip directory gives one record two sizes")
            if method == DEFLATED and full_size > _BEST_DEFLATION * size:
                raise DamagedError("its zip directory gives one record an impossible size")
            entries.append(DirectoryEntry(name, offset, size, crc, method, full_size))
            position += extra + comment
    except struct.error:
        raise DamagedError("its zip directory is cut short") from None
    if position != len(data):
        raise DamagedError("its zip directory does not match its count of records")
    return entries


def _widen(numbers: tuple[int, ...], extras: bytes) -> list[int]:
    """Replace each number that did not fit by the one in the zip64 field of an entry's extras."""
    while True:
        tag, length = struct.unpack_from("<2H", extras)
        if tag == _ZIP64_TAG:
            wide = iter(struct.unpack_from(f"<{numbers.count(_SEE_ZIP64)}Q", extras, 4))
            return [next(wide) if number == _SEE_ZIP64 else number for number in numbers]
        extras = extras[4 + length :]


def find_data(entry: DirectoryEntry, data: memoryview, header: int = 0) -> int:
    """Return where a record's contents begin in `data`, given where its header does."""
    name_start = header + _LOCAL.size
    if name_start <= len(data):
        signature, method, name_length, extra = _LOCAL_CHECKED.unpack_from(data, header)
        name_end = name_start + name_length
        start: int = name_end + extra
        agrees = method == entry.method and data[name_start:name_end] == entry.name
        fits = start - header + entry.size <= entry.end - entry.offset
        if signature == b"PK\3\4" and agrees and fits:
            return start
    raise DamagedError(f"the header of record {entry.name.decode(errors='replace')!r} is broken")
