"""One object on its way to S3."""

import base64
import io
import secrets
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import xxhash
from botocore.exceptions import ClientError
from isal.isal_zlib import crc32

from ckptmgr.errors import log
from ckptmgr.storage.base import MIB, taken
from ckptmgr.storage.s3.client import S3_ERRORS, code_of, header_of
from ckptmgr.storage.s3.objects import S3Object
from ckptmgr.threads import run_parallel

_UPLOAD_ID = "ckptmgr-upload"


class Stored(NamedTuple):
    """An object that we committed, with the 128-bit hash of each part by its offset."""

    source: S3Object
    head: Mapping[str, Any]
    hashes: Mapping[int, bytes]


class S3Upload:
    """A multipart upload, or a single request if the file is one chunk.

    A part that equals the one at its offset in `previous` is copied inside the store. The new
    object is whole all the same, and does not depend on the old one.
    """

    def __init__(
        self, target: S3Object, size: int, part_size: int, previous: Stored | None
    ) -> None:
        self._target, self._client = target, target.client
        self._size, self._part_size, self._previous = size, part_size, previous
        self._address = target.address
        self._metadata = {_UPLOAD_ID: secrets.token_hex(16)}
        self._parts: list[dict[str, Any]] = []
        self._hashes: dict[int, bytes] = {}
        self._whole = b""
        self._lists_checksums = False
        self._copied_from: Stored | None = None
        self.stored: Stored | None = None

    def begin(self) -> None:
        """Open the multipart upload, if the file needs one."""
        if self._size > self._part_size:
            with self._client.reporting("write", self._target.url):
                if self._previous and _is_replaced(self._previous):
                    self._previous = None
            # AWS wants the algorithm declared. MinIO then cannot copy parts, but checks without.
            is_minio = self._previous and header_of(self._previous.head, "server") == "MinIO"
            self._lists_checksums = not is_minio
            self._open(**({} if is_minio else {"ChecksumAlgorithm": "CRC32"}))

    def write(self, view: memoryview, offset: int) -> None:
        if "UploadId" not in self._address:
            self._whole = bytes(view)  # sent by the commit
            return
        part = {"PartNumber": offset // self._part_size + 1, "ChecksumCRC32": _checksum(view)}
        self._hashes[offset] = xxhash.xxh3_128_digest(view)

        def send(boto: Any) -> str:
            return str(boto.upload_part(**self._address, **part, Body=_Body(view))["ETag"])

        with self._client.reporting("write", self._target.url):
            etag = self._reuse(offset, len(view), part["ChecksumCRC32"]) or self._client.retry(send)
        if not self._lists_checksums:
            del part["ChecksumCRC32"]
        self._parts.append({**part, "ETag": etag})

    def copy_all(self, source: S3Object, etag: str, workers: int) -> None:
        """Fill the upload from another object, inside the store."""

        def copy(offset: int) -> None:
            result = self._copy(source, etag, offset, min(self._part_size, self._size - offset))
            self._parts.append(
                {"PartNumber": offset // self._part_size + 1, "ETag": result["ETag"]}
            )

        self._open()
        offsets = range(0, self._size, self._part_size)
        run_parallel((partial(copy, offset) for offset in offsets), workers)

    def commit(self, *, replace: bool) -> None:
        with self._client.reporting("commit", self._target.url):
            if self._copied_from and _is_replaced(self._copied_from):
                raise OSError(
                    f"{self._copied_from.source.url} was replaced while parts were copied"
                )
            try:
                self._send(replace)
            except S3_ERRORS as error:
                # After a lost reply, the retry is refused because of our own commit.
                head = self._target.head()
                if head is None or not self._is_ours(head):
                    refused = ("PreconditionFailed", "ConditionalRequestConflict")
                    if head is not None and code_of(error) in refused:
                        raise taken(self._target.url) from None
                    raise
            else:
                self._address.pop("UploadId", None)
                head = self._target.head()
            if head is None:
                raise OSError("the store accepted the file, but does not have it")
            if self._is_ours(head):
                if head["ContentLength"] != self._size:
                    raise OSError(f"sent {self._size} bytes, and it has {head['ContentLength']}")
                self.stored = Stored(self._target, head, self._hashes) if self._hashes else None

    def abort(self) -> None:
        """Drop the parts, if they are still there. If that fails, a later sweep will."""
        if "UploadId" in self._address:
            with suppress(*S3_ERRORS):
                self._client.boto.abort_multipart_upload(**self._address)

    def _open(self, **arguments: str) -> None:
        with self._client.reporting("write", self._target.url):
            reply = self._client.call(
                "create_multipart_upload", **self._address, Metadata=self._metadata, **arguments
            )
        self._address["UploadId"] = reply["UploadId"]

    def _reuse(self, offset: int, length: int, checksum: object) -> str | None:
        """Copy a part from the previous object if it is the same there, and return its ETag."""
        previous = self._previous
        if previous is None or previous.hashes.get(offset) != self._hashes[offset]:
            return None
        try:
            result = self._copy(previous.source, previous.head["ETag"], offset, length)
        except ClientError as error:  # it is gone or replaced, or the store cannot copy
            log.debug("Uploading in full, since copying a part gave %s.", code_of(error))
            self._previous = None
            return None
        self._copied_from = previous
        return result["ETag"] if result.get("ChecksumCRC32", checksum) == checksum else None

    def _copy(self, source: S3Object, etag: str, offset: int, length: int) -> dict[str, str]:
        reply = self._client.call(
            "upload_part_copy",
            **self._address,
            PartNumber=offset // self._part_size + 1,
            CopySource=source.address,
            CopySourceIfMatch=etag,
            CopySourceRange=f"bytes={offset}-{offset + length - 1}",
        )
        return dict(reply["CopyPartResult"])

    def _send(self, replace: bool) -> None:
        if "UploadId" in self._address:
            parts = {"Parts": sorted(self._parts, key=lambda part: part["PartNumber"])}
            request = partial(self._client.call, "complete_multipart_upload", MultipartUpload=parts)
        else:
            body = {"Body": self._whole, "ChecksumCRC32": _checksum(self._whole)}
            request = partial(self._client.call, "put_object", **body, Metadata=self._metadata)
        if not replace:
            try:
                request(**self._address, IfNoneMatch="*")
                return
            except ClientError as error:
                if code_of(error) != "NotImplemented":
                    raise
            # Without conditional writes the check and the commit are two steps.
            if self._target.head() is not None:
                raise taken(self._target.url)
        request(**self._address)

    def _is_ours(self, head: Mapping[str, Any]) -> bool:
        found = {key.lower(): value for key, value in head.get("Metadata", {}).items()}
        return bool(found.get(_UPLOAD_ID) == self._metadata[_UPLOAD_ID])


class _Body(io.RawIOBase):
    """A memoryview as the seekable file that boto3 asks for, without a copy.

    A read may give more than was asked for. boto3 only hashes or sends it, and in its own small
    steps, 16 threads spend much of their time waiting for the GIL.
    """

    def __init__(self, view: memoryview) -> None:
        self._view, self._position = view, 0

    def __len__(self) -> int:
        return len(self._view)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._view))[whence]
        return self._position

    def read(self, size: int | None = -1) -> Any:
        data = self._view[self._position : 0 if size == 0 else None]
        if size is not None and size > 0:
            data = data[: max(size, MIB)]
        self._position += len(data)
        return data


def _is_replaced(stored: Stored) -> bool:
    """Some stores ignore a copy's condition, so it is checked before and after as well."""
    head = stored.source.head()
    return head is not None and head["ETag"] != stored.head["ETag"]


def _checksum(data: bytes | memoryview) -> str:
    return base64.b64encode(crc32(data).to_bytes(4, "big")).decode()
