"""S3: parallel multipart uploads from memory, parallel ranged reads, conditional commits."""

import base64
import io
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError
from isal.isal_zlib import crc32

from ckptmgr.errors import CheckpointError
from ckptmgr.storage.base import MIB, Folder, missing, taken
from ckptmgr.storage.s3_client import check_options, code_of, connect, reporting_s3
from ckptmgr.threads import run_parallel

_MAX_PARTS = 10_000
_COPY_PART_BYTES = 1024 * MIB
_READ_ATTEMPTS = 4
_UPLOAD_ID = "ckptmgr-upload"


class S3Folder(Folder):
    """A prefix in a bucket."""

    workers = 16

    def __init__(self, path: str, options: Mapping[str, Any]) -> None:
        self.bucket, _, prefix = path.rstrip("/").partition("/")
        if not self.bucket:
            raise CheckpointError(f"s3://{path} names no bucket. Use s3://bucket/folder.")
        check_options(options)
        super().__init__(f"s3://{path.rstrip('/')}")
        self._prefix = f"{prefix}/" if prefix else ""
        self._options = options
        self._client: Any = None
        self._lock = threading.Lock()

    @property
    def client(self) -> Any:
        """The boto3 client, made on first use: most ranks never need one."""
        with self._lock:
            if self._client is None:
                self._client = connect(self._options, self.workers + 1)
            return self._client

    def address(self, name: str) -> dict[str, str]:
        """Return the arguments that name a file to boto3."""
        return {"Bucket": self.bucket, "Key": self._prefix + name}

    def head(self, name: str) -> dict[str, Any] | None:
        """Return a file's headers, or None if it is not there."""
        try:
            return dict(self.client.head_object(**self.address(name)))
        except ClientError as error:
            if code_of(error) in ("404", "NoSuchKey"):
                return None
            raise

    def chunk_size(self, file_size: int) -> int:
        size = 8 * MIB
        while size * _MAX_PARTS < file_size:
            size *= 2
        return size

    def sizes(self) -> dict[str, int]:
        with reporting_s3("list", self.url):
            pages = self.client.get_paginator("list_objects_v2").paginate(
                Bucket=self.bucket, Prefix=self._prefix, Delimiter="/"
            )
            items = (item for page in pages for item in page.get("Contents", ()))
            return {item["Key"].removeprefix(self._prefix): item["Size"] for item in items}

    @contextmanager
    def open(self, name: str) -> Iterator["_Reader"]:
        with reporting_s3("open", self.locate(name)):
            head = self.head(name)
        if head is None:
            raise missing(self.locate(name))
        yield _Reader(self, name, head)

    @contextmanager
    def create(self, name: str, size: int) -> Iterator["_Upload"]:
        upload = _Upload(self, name, size)
        try:
            if size > self.chunk_size(size):
                upload.begin_parts(ChecksumAlgorithm="CRC32")
            yield upload
        finally:
            upload.abort()

    def delete(self, name: str) -> None:
        with reporting_s3("delete", self.locate(name)):
            self.client.delete_object(**self.address(name))

    def move(self, name: str, subfolder: str) -> None:
        with reporting_s3("move", self.locate(name)):
            head = self.head(name)
            if head is None:
                return
            size, target = head["ContentLength"], f"{subfolder}/{name}"
            source = {"CopySource": self.address(name), "CopySourceIfMatch": head["ETag"]}
            if size <= _COPY_PART_BYTES:
                self.client.copy_object(**self.address(target), **source)
            else:  # CopyObject stops at 5 GB
                upload = _Upload(self, target, size)
                try:
                    upload.copy_from(source)
                finally:
                    upload.abort()
        self.delete(name)


class _Reader:
    def __init__(self, folder: S3Folder, name: str, head: Mapping[str, Any]) -> None:
        self._folder, self._name, self._etag = folder, name, head["ETag"]
        self.size = int(head["ContentLength"])

    def read_into(self, view: memoryview, offset: int) -> None:
        end, failures = offset + len(view), 0
        with reporting_s3("read", self._folder.locate(self._name)):
            while view:
                body = self._folder.client.get_object(
                    **self._folder.address(self._name),
                    Range=f"bytes={end - len(view)}-{end - 1}",
                    IfMatch=self._etag,
                )["Body"]
                try:
                    with closing(body):
                        while view and (data := body.read(min(len(view), MIB))):
                            view[: len(data)] = data
                            view = view[len(data) :]
                    if view:
                        raise OSError(f"the reply ended {len(view)} bytes early")
                except (BotoCoreError, OSError):  # botocore retries requests, but not their bodies
                    failures += 1
                    if failures == _READ_ATTEMPTS:
                        raise
                    time.sleep(0.1 * 2**failures)


class _Upload:
    def __init__(self, folder: S3Folder, name: str, size: int) -> None:
        self._folder, self._name, self._size = folder, name, size
        self._location = folder.locate(name)
        self._target = folder.address(name)
        self._metadata = {_UPLOAD_ID: secrets.token_hex(16)}
        self._parts: list[dict[str, Any]] = []
        self._whole = b""

    def begin_parts(self, **arguments: str) -> None:
        with reporting_s3("write", self._location):
            reply = self._folder.client.create_multipart_upload(
                **self._target, Metadata=self._metadata, **arguments
            )
        self._target["UploadId"] = reply["UploadId"]

    def write(self, view: memoryview, offset: int) -> None:
        if "UploadId" not in self._target:
            self._whole = bytes(view)  # a file of one chunk is sent by its commit
            return
        number = offset // self._folder.chunk_size(self._size) + 1
        part = {"PartNumber": number, "ChecksumCRC32": _checksum(view)}
        with reporting_s3("write", self._location):
            reply = self._folder.client.upload_part(**self._target, **part, Body=_Body(view))
        self._parts.append({**part, "ETag": reply["ETag"]})

    def copy_from(self, source: Mapping[str, Any]) -> None:
        def copy(number: int, start: int) -> None:
            last = min(start + _COPY_PART_BYTES, self._size) - 1
            reply = self._folder.client.upload_part_copy(
                **self._target, **source, PartNumber=number, CopySourceRange=f"bytes={start}-{last}"
            )
            self._parts.append({"PartNumber": number, "ETag": reply["CopyPartResult"]["ETag"]})

        self.begin_parts()
        starts = enumerate(range(0, self._size, _COPY_PART_BYTES), start=1)
        run_parallel((partial(copy, *part) for part in starts), self._folder.workers)
        self.commit(replace=True)

    def commit(self, *, replace: bool) -> None:
        with reporting_s3("commit", self._location):
            send = self._final_request()
            try:
                if replace:
                    send()
                else:
                    self._send_if_absent(send)
            except (ClientError, BotoCoreError) as error:
                # After a lost reply, boto3's retry is refused because of our own commit.
                head = self._folder.head(self._name)
                if head is None or not self._is_ours(head):
                    if code_of(error) in ("PreconditionFailed", "ConditionalRequestConflict"):
                        raise taken(self._location) from None
                    raise
            else:
                head = self._folder.head(self._name)
                self._target.pop("UploadId", None)
            if head is None:
                raise OSError("the store accepted the file, but does not have it")
            if self._is_ours(head) and head["ContentLength"] != self._size:
                raise OSError(f"sent {self._size} bytes, the store holds {head['ContentLength']}")

    def abort(self) -> None:
        if "UploadId" in self._target:
            with suppress(ClientError, BotoCoreError):  # must not hide the error that led here
                self._folder.client.abort_multipart_upload(**self._target)

    def _final_request(self) -> Callable[..., Any]:
        client = self._folder.client
        if "UploadId" in self._target:
            parts = {"Parts": sorted(self._parts, key=lambda part: part["PartNumber"])}
            return partial(client.complete_multipart_upload, **self._target, MultipartUpload=parts)
        return partial(
            client.put_object,
            **self._target,
            Body=self._whole,
            ChecksumCRC32=_checksum(self._whole),
            Metadata=self._metadata,
        )

    def _send_if_absent(self, send: Callable[..., Any]) -> None:
        try:
            send(IfNoneMatch="*")
        except ClientError as error:
            if code_of(error) != "NotImplemented":
                raise
            # Without conditional writes the check and the commit are two steps.
            if self._folder.head(self._name) is not None:
                raise taken(self._location) from None
            send()

    def _is_ours(self, head: Mapping[str, Any]) -> bool:
        found = {key.lower(): value for key, value in head.get("Metadata", {}).items()}
        return bool(found.get(_UPLOAD_ID) == self._metadata[_UPLOAD_ID])


class _Body(io.RawIOBase):
    """A memoryview as the seekable file that boto3 asks for, without a copy."""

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
        data = self._view[self._position :]
        if size is not None and size >= 0:
            data = data[:size]
        self._position += len(data)
        return data


def _checksum(data: bytes | memoryview) -> str:
    return base64.b64encode(crc32(data).to_bytes(4, "big")).decode()
