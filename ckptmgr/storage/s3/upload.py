"""One object on its way to S3: opening the upload, and the commit."""

import secrets
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from ckptmgr.storage.base import Receipt, check_receipts, taken
from ckptmgr.storage.s3.client import S3_ERRORS, Feature, Reply, code_of, header_of
from ckptmgr.storage.s3.objects import S3Object, Version
from ckptmgr.storage.s3.parts import (
    S3Receipt,
    S3Share,
    S3Ticket,
    StoredPart,
    UploadHistory,
    checksum_of,
)
from ckptmgr.threads import run_parallel

_UPLOAD_MARK = "ckptmgr-upload"
_NAME_IS_TAKEN = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchUpload")


class S3Upload:
    """A multipart upload, or a single request if one process writes a file of one chunk."""

    def __init__(
        self, target: S3Object, name: str, size: int, part_size: int, memory: UploadHistory
    ) -> None:
        self._target = target
        self._client = target.client
        self._name = name
        self._size = size
        self._part_size = part_size
        self._memory = memory
        self._metadata = {_UPLOAD_MARK: secrets.token_hex(16)}
        self._ticket: S3Ticket | None = None
        self._own_share: S3Share | None = None
        self._receipts: list[S3Receipt] = []
        self._whole = b""
        self._declares_checksums = False
        self._is_complete = False

    def begin(self) -> None:
        """Open the multipart upload, if the file needs one."""
        if self._size > self._part_size:
            self._own_share = S3Share(self._target, self.ticket(), self._memory)

    def write(self, view: memoryview, offset: int) -> None:
        if self._own_share:
            self._own_share.write(view, offset)
        else:
            self._whole = bytes(view)  # sent by the commit

    def ticket(self) -> S3Ticket:
        if self._ticket:
            return self._ticket
        with self._client.reporting("write", self._target.url):
            latest = self._memory.latest
            previous = None if latest and self._is_replaced(latest) else latest
            return self._client.trying(Feature.CHECKSUMS, partial(self._open, previous))

    def accept(self, receipts: Iterable[Receipt]) -> None:
        with self._client.reporting("commit", self._target.url):
            self._receipts = check_receipts(self.ticket(), receipts, S3Receipt)

    def copy_all(self, source: Version, workers: int) -> None:
        """Fill the upload from another object, inside the store."""
        share = S3Share(self._target, self._open(source, has_checksums=False), self._memory)
        offsets = range(0, self._size, self._part_size)
        run_parallel((partial(share.copy, offset) for offset in offsets), workers)
        self.accept([share.finish()])

    def commit(self, *, replace: bool) -> None:
        if self._ticket and not self._receipts:
            self.accept([self._own_share.finish()] if self._own_share else [])
        with self._client.reporting("commit", self._target.url):
            self._check_copied_parts()
            head = self._complete(replace)
            if head is None:
                raise OSError("the store accepted the file, but does not have it")
            if not self._is_ours(head):  # another writer has replaced it already
                return
            if head["ContentLength"] != self._size:
                raise OSError(f"sent {self._size} bytes, and it has {head['ContentLength']}")
            if self._ticket:
                version = Version(self._target.key, head["ETag"], self._ticket.upload_id)
                self._memory.latest = version
                self._memory.is_minio = header_of(head, "server") == "MinIO"

    def abort(self) -> None:
        """Drop the parts, if they are still there. If that fails, a later sweep will."""
        if self._ticket and not self._is_complete:
            with suppress(*S3_ERRORS):
                self._client.boto.abort_multipart_upload(
                    **self._target.address, UploadId=self._ticket.upload_id
                )

    def _open(self, previous: Version | None, has_checksums: bool) -> S3Ticket:
        # AWS wants the algorithm declared. MinIO then cannot copy parts, but checks without.
        self._declares_checksums = has_checksums and not self._memory.is_minio
        arguments: dict[str, object] = {**self._target.address, "Metadata": self._metadata}
        if self._declares_checksums:
            arguments["ChecksumAlgorithm"] = "CRC32"
        upload_id = self._client.call("create_multipart_upload", **arguments)["UploadId"]
        self._ticket = S3Ticket(
            self._name, self._size, upload_id, self._part_size, previous, has_checksums
        )
        return self._ticket

    def _check_copied_parts(self) -> None:
        previous = self._ticket.previous if self._ticket else None
        has_copies = any(receipt.has_copies for receipt in self._receipts)
        if previous and has_copies and self._is_replaced(previous):
            source = self._target._replace(key=previous.key)
            raise OSError(f"{source.url} was replaced while parts were copied")

    def _complete(self, replace: bool) -> Reply | None:
        """Make the object visible, and return its headers."""
        try:
            self._send(replace)
        except S3_ERRORS as error:
            head = self._target.head()
            if head is None:
                raise
            if self._is_ours(head):  # after a lost reply, our own commit refuses the retry
                return head
            if not replace and code_of(error) in _NAME_IS_TAKEN:
                raise taken(self._target.url) from None
            raise
        self._is_complete = True
        return self._target.head()

    def _send(self, replace: bool) -> None:
        def send(has_checksums: bool) -> None:
            request = partial(self._request, replace, has_checksums)
            if replace:
                request(is_conditional=False)
            else:
                self._client.trying(Feature.CONDITIONAL_WRITES, request)

        lists_checksums = self._declares_checksums and all(part.checksum for part in self._parts())
        if self._ticket is None or lists_checksums:
            self._client.trying(Feature.CHECKSUMS, send)
        else:
            send(has_checksums=False)

    def _request(self, replace: bool, has_checksums: bool, is_conditional: bool) -> None:
        arguments: dict[str, object] = {**self._target.address}
        if is_conditional:
            arguments["IfNoneMatch"] = "*"
        elif not replace and self._target.head() is not None:
            raise taken(self._target.url)  # the check and the commit are then two steps
        if self._ticket:
            arguments["UploadId"] = self._ticket.upload_id
            listed = [_listed(part, has_checksums) for part in self._parts()]
            self._client.call(
                "complete_multipart_upload", **arguments, MultipartUpload={"Parts": listed}
            )
            return
        if has_checksums:
            arguments["ChecksumCRC32"] = checksum_of(self._whole)
        self._client.call("put_object", **arguments, Body=self._whole, Metadata=self._metadata)

    def _parts(self) -> list[StoredPart]:
        return sorted(part for receipt in self._receipts for part in receipt.parts)

    def _is_ours(self, head: Reply) -> bool:
        found = {key.lower(): value for key, value in head.get("Metadata", {}).items()}
        return bool(found.get(_UPLOAD_MARK) == self._metadata[_UPLOAD_MARK])

    def _is_replaced(self, version: Version) -> bool:
        """Some stores ignore a copy's condition, so it is checked before and after as well."""
        head = self._target._replace(key=version.key).head()
        return head is not None and head["ETag"] != version.etag


def _listed(part: StoredPart, has_checksum: bool) -> dict[str, object]:
    entry: dict[str, object] = {"PartNumber": part.number, "ETag": part.etag}
    if has_checksum:
        entry["ChecksumCRC32"] = part.checksum
    return entry
