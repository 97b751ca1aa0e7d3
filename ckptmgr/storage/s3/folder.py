"""A prefix in a bucket, as a folder."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from email.utils import parsedate_to_datetime

from ckptmgr.errors import CheckpointError, StorageError
from ckptmgr.storage.base import (
    MANY_WRITERS_ADVICE,
    MIB,
    STALE_AFTER_S,
    Folder,
    Item,
    Ticket,
    missing,
)
from ckptmgr.storage.s3.client import Client, Reply, header_of
from ckptmgr.storage.s3.objects import S3Object, S3Reader, Version
from ckptmgr.storage.s3.options import Options
from ckptmgr.storage.s3.parts import S3Share, S3Ticket, UploadHistory
from ckptmgr.storage.s3.upload import S3Upload

_MAX_PARTS = 10_000
_COPY_PART_BYTES = 1024 * MIB
_EXPRESS_SUFFIX = "--x-s3"  # such a bucket takes only a prefix that ends in a slash


class S3Folder(Folder):
    """A prefix in a bucket."""

    workers = 16
    reuses_chunks = True
    takes_many_writers = True

    def __init__(self, path: str, options: Options, client: Client | None = None) -> None:
        self._bucket, _, prefix = path.rstrip("/").partition("/")
        if not self._bucket:
            raise CheckpointError(f"s3://{path} names no bucket. Use s3://bucket/folder.")
        super().__init__(f"s3://{path.rstrip('/')}")
        self._prefix = f"{prefix}/" if prefix else ""
        self.client = client or Client(self.url, options, self.workers + 1)
        self._memory = UploadHistory()

    def object(self, name: str) -> S3Object:
        """Return the object that holds a file."""
        return S3Object(self.client, self._bucket, self._prefix + name)

    def subfolder(self, name: str) -> "S3Folder":
        return S3Folder(f"{self._bucket}/{self._prefix}{name}", {}, self.client)

    def chunk_size(self, file_size: int) -> int:
        size = 8 * MIB
        while size * _MAX_PARTS < file_size:
            size *= 2
        return size

    def items(self) -> dict[str, Item]:
        return self._items("")

    def file_names(self, *, prefix: str = "", known: Collection[str] = ()) -> set[str]:
        items = self._items("" if self._bucket.endswith(_EXPRESS_SUFFIX) else prefix)
        return {n for n, item in items.items() if n.startswith(prefix) and not item.is_folder}

    @contextmanager
    def open(self, name: str) -> Iterator[S3Reader]:
        source = self.object(name)
        with self.client.reporting("open", source.url):
            head = source.head()
        if head is None:
            raise missing(source.url)
        yield S3Reader(source, head)

    @contextmanager
    def create(self, name: str, size: int) -> Iterator[S3Upload]:
        upload = S3Upload(self.object(name), name, size, self.chunk_size(size), self._memory)
        try:
            upload.begin()
            yield upload
        finally:
            upload.abort()

    @contextmanager
    def join(self, ticket: Ticket) -> Iterator[S3Share]:
        if not isinstance(ticket, S3Ticket):
            raise StorageError(
                f"Cannot write a share of {self.locate(ticket.name)}: another rank began the "
                f"file on another kind of store. {MANY_WRITERS_ADVICE}"
            )
        yield S3Share(self.object(ticket.name), ticket, self._memory)

    def delete(self, name: str) -> None:
        with self.client.reporting("delete", self.locate(name)):
            self.client.call("delete_object", **self.object(name).address)

    def sweep(self, prefix: str) -> None:
        start = self._prefix + prefix
        with self.client.reporting("clean up the uploads in", self.url):
            # S3 Express takes only a prefix that ends in a slash.
            pages = self._pages("list_multipart_uploads", Prefix=self._prefix)
            if header_of(pages[0], "server") == "MinIO":  # which takes a prefix for a whole key
                pages = self._pages("list_multipart_uploads")
            now = parsedate_to_datetime(header_of(pages[0], "date"))  # the store's own clock
            for upload in _entries(pages, "Uploads"):
                key = upload["Key"]
                address = {"Key": key, "UploadId": upload["UploadId"]}
                in_folder = key.startswith(start) and "/" not in key.removeprefix(self._prefix)
                if in_folder and self._is_stale(address, upload["Initiated"], now):
                    self.client.call("abort_multipart_upload", Bucket=self._bucket, **address)

    def move(self, name: str, subfolder: str) -> None:
        source = self.object(name)
        target = self.object(f"{subfolder}/{name}")
        with self.client.reporting("move", source.url):
            head = source.head()
            if head is None:
                return
            version = Version(source.key, head["ETag"])
            if head["ContentLength"] <= _COPY_PART_BYTES:
                target.copy_from(version, "copy_object")
            else:  # CopyObject stops at 5 GB
                upload = S3Upload(
                    target, name, head["ContentLength"], _COPY_PART_BYTES, UploadHistory()
                )
                try:
                    upload.copy_all(version, self.workers)
                    upload.commit(replace=True)
                finally:
                    upload.abort()
        self.delete(name)

    def _items(self, prefix: str) -> dict[str, Item]:
        with self.client.reporting("list", self.url):
            pages = self._pages("list_objects_v2", Prefix=self._prefix + prefix, Delimiter="/")
        folders = _entries(pages, "CommonPrefixes")
        items = {each["Prefix"].removesuffix("/"): Item(is_folder=True) for each in folders}
        for each in _entries(pages, "Contents"):
            items[each["Key"]] = Item(each["Size"], each["LastModified"])
        return {key.removeprefix(self._prefix): item for key, item in items.items()}

    def _is_stale(self, address: Mapping[str, str], opened: datetime, now: datetime) -> bool:
        if (now - opened).total_seconds() <= STALE_AFTER_S:
            return False
        parts = _entries(self._pages("list_parts", **address), "Parts")
        return all((now - part["LastModified"]).total_seconds() > STALE_AFTER_S for part in parts)

    def _pages(self, operation: str, **arguments: str) -> list[Reply]:
        return self.client.retry(
            lambda boto: [*boto.get_paginator(operation).paginate(Bucket=self._bucket, **arguments)]
        )


def _entries(pages: list[Reply], field: str) -> list[Reply]:
    return [entry for page in pages for entry in page.get(field, ())]
