"""The parts of a multipart upload that one process sends, or copies where they are unchanged."""

import base64
import io
from dataclasses import dataclass, field
from typing import NamedTuple

import xxhash
from botocore.exceptions import ClientError
from isal.isal_zlib import crc32

from ckptmgr.logs import log
from ckptmgr.storage.base import MIB, Receipt, Ticket, merge_ranges
from ckptmgr.storage.s3.client import Feature, code_of
from ckptmgr.storage.s3.objects import S3Object, Version


class StoredPart(NamedTuple):
    """A part that the store holds."""

    number: int
    etag: str
    checksum: str = ""


@dataclass(frozen=True)
class S3Ticket(Ticket):
    """Names a multipart upload, and the committed object that it may copy parts from."""

    part_size: int
    previous: Version | None
    has_checksums: bool


@dataclass(frozen=True)
class S3Receipt(Receipt):
    """Lists a share's parts, which the request that completes the upload must name."""

    parts: tuple[StoredPart, ...]
    has_copies: bool


@dataclass
class UploadHistory:
    """What one folder object remembers of its uploads, to find unchanged parts in the next."""

    latest: Version | None = None
    is_minio: bool = False
    hashes: dict[str, dict[int, bytes]] = field(default_factory=dict)
    """The 128-bit hash of each part that it wrote itself, by upload id and offset."""


class S3Share:
    """Sends parts of an upload.

    A part that equals the one that this process wrote at the same offset of `ticket.previous` is
    copied inside the store. The new object is whole all the same, and needs nothing of the old.
    """

    def __init__(self, target: S3Object, ticket: S3Ticket, memory: UploadHistory) -> None:
        self._target = target
        self._client = target.client
        self._ticket = ticket
        self._address = {**target.address, "UploadId": ticket.upload_id}
        self._parts: dict[range, StoredPart] = {}
        self._has_copies = False
        previous_id = ticket.previous.upload_id if ticket.previous else ""
        self._old_hashes = memory.hashes.get(previous_id, {})
        self._hashes = memory.hashes.get(ticket.upload_id, {})
        # The old ones stay, since this upload may never be committed.
        memory.hashes = {previous_id: self._old_hashes, ticket.upload_id: self._hashes}

    def write(self, view: memoryview, offset: int) -> None:
        number, span = self._part_at(offset)
        checksum = checksum_of(view)
        digest = xxhash.xxh3_128_digest(view)

        def send(has_checksum: bool) -> StoredPart:
            arguments = dict(self._address)
            if has_checksum:
                arguments["ChecksumCRC32"] = checksum
            reply = self._client.retry(
                lambda boto: boto.upload_part(**arguments, PartNumber=number, Body=_Body(view))
            )
            return StoredPart(number, reply["ETag"], checksum if has_checksum else "")

        with self._client.reporting("write", self._target.url):
            if span != range(offset, offset + len(view)):
                raise ValueError(f"the {len(view)} bytes at {offset} are not one whole chunk")
            is_unchanged = self._old_hashes.get(offset) == digest
            part = self._reuse(offset, checksum) if is_unchanged else None
            if part is None and self._ticket.has_checksums:
                part = self._client.trying(Feature.CHECKSUMS, send)
            self._parts[span] = part or send(False)
            self._hashes[offset] = digest

    def copy(self, offset: int) -> StoredPart:
        """Fill the part at `offset` from the same range of `ticket.previous`, inside the store."""
        assert self._ticket.previous
        number, span = self._part_at(offset)
        result = self._target.copy_from(
            self._ticket.previous,
            "upload_part_copy",
            UploadId=self._ticket.upload_id,
            PartNumber=number,
            CopySourceRange=f"bytes={span.start}-{span.stop - 1}",
        )["CopyPartResult"]
        self._has_copies = True
        self._parts[span] = StoredPart(number, result["ETag"], result.get("ChecksumCRC32", ""))
        return self._parts[span]

    def finish(self) -> S3Receipt:
        ranges = merge_ranges(self._parts)
        parts = tuple(self._parts.values())
        return S3Receipt(self._ticket.upload_id, ranges, parts, self._has_copies)

    def _part_at(self, offset: int) -> tuple[int, range]:
        part_size = self._ticket.part_size
        index = offset // part_size
        start = index * part_size
        return index + 1, range(start, min(start + part_size, self._ticket.size))

    def _reuse(self, offset: int, checksum: str) -> StoredPart | None:
        """Copy a part from the previous object, or return None if that fails."""
        try:
            part = self.copy(offset)
        except ClientError as error:  # it is gone or replaced, or the store cannot copy
            log.debug("Uploading in full, since copying a part gave %s.", code_of(error))
            self._old_hashes = {}
            return None
        return part._replace(checksum=checksum) if part.checksum in ("", checksum) else None


class _Body(io.RawIOBase):
    """A memoryview as the seekable file that boto3 asks for, without a copy.

    A read may give more than was asked for. boto3 only hashes or sends it, and in its own small
    steps, 16 threads spend much of their time waiting for the GIL.
    """

    def __init__(self, view: memoryview) -> None:
        self._view = view
        self._position = 0

    def __len__(self) -> int:
        return len(self._view)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: len(self._view)}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int | None = -1) -> memoryview:
        data = self._view[self._position :]
        if size == 0:
            data = data[:0]
        elif size is not None and size > 0:
            data = data[: max(size, MIB)]
        self._position += len(data)
        return data


def checksum_of(data: bytes | memoryview) -> str:
    """Return a CRC-32 as S3's headers spell it."""
    return base64.b64encode(crc32(data).to_bytes(4, "big")).decode()
