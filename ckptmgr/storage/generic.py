"""Any other fsspec filesystem: write under a temporary name, move, and check what arrived."""

import copy
import errno
import inspect
import posixpath
import re
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from glob import has_magic
from time import monotonic, sleep, time
from typing import NoReturn

import fsspec
from fsspec import AbstractFileSystem

from ckptmgr.errors import CheckpointError, StorageError
from ckptmgr.secrets import without_password
from ckptmgr.storage.base import (
    MIB,
    STALE_AFTER_S,
    Folder,
    Item,
    Receipt,
    machine_of,
    missing,
    one_writer_only,
    reporting,
    taken,
    temporary_name,
)

_BUCKET_URL = re.compile(r"(.*::)?(abfss?|az|gcs|gs)://")
_TAIL_BYTES = 64 * 1024  # where a zip archive keeps the checksums of its records
_MOVE_WAIT_S = 30.0
_SLOWEST_MOVE_BYTES_PER_S = 10 * MIB


class GenericFolder(Folder):
    """A folder that is as atomic and as durable as its filesystem's move."""

    def __init__(self, url: str, options: Mapping[str, object]) -> None:
        super().__init__(url if url.endswith("://") else url.rstrip("/"))
        try:
            self.fs, self._root = fsspec.core.url_to_fs(url, **options)
        except Exception as error:  # not chained, since it may quote the URL
            reason = without_password(str(error), url)
            raise CheckpointError(f"Cannot open {url} through fsspec: {reason}") from None
        self._is_in_bucket = bool(_BUCKET_URL.match(url))
        self._has_ranges = "start" in inspect.signature(self.fs.cat_file).parameters
        if self.fs.async_impl:  # its calls all run on one event loop, so any thread may make them
            self.workers = 8

    def path(self, *names: str) -> str:
        """Return a path as the filesystem spells it."""
        return posixpath.join(self._root, *names)

    def subfolder(self, name: str) -> "GenericFolder":
        inner = copy.copy(self)
        inner.url = self.locate(name)
        inner._root = self.path(name)
        return inner

    def items(self) -> dict[str, Item]:
        with reporting("list", self.url):
            self.fs.invalidate_cache()
            try:
                entries = self.fs.ls(self._root, detail=True)
            except FileNotFoundError:
                entries = []
            if not entries:
                self._check_bucket()
            items = {entry["name"].strip("/"): _item(entry) for entry in entries}
            # A file is listed as itself, and so is a folder that has a placeholder object.
            itself = items.pop(self._root.strip("/"), None)
            if itself and not itself.is_folder and not items:
                raise NotADirectoryError(errno.ENOTDIR, "it is a file; name a folder")
            return {posixpath.basename(path): item for path, item in items.items()}

    @contextmanager
    def open(self, name: str) -> Iterator["_Reader"]:
        with reporting("open", self.locate(name)):
            item = self.find(self.path(name))
            if item is None:
                raise missing(self.locate(name))
            if item.is_folder:
                raise IsADirectoryError(errno.EISDIR, "it is a folder; name a file inside it")
        yield _Reader(self, name, item.size)

    @contextmanager
    def create(self, name: str, size: int) -> Iterator["_Upload"]:
        with reporting("write", self.locate(name)):
            self._make_folder(self._root)
            upload = _Upload(self, name, size)
        try:
            yield upload
        finally:
            upload.discard()

    def delete(self, name: str) -> None:
        with reporting("delete", self.locate(name)):
            self.remove(self.path(name))

    def sweep(self, prefix: str) -> None:
        temporaries = [name for name in self.sizes() if machine_of(name, prefix)]
        for name, written in self.written_at(temporaries).items():
            if time() - written.timestamp() > 24 * STALE_AFTER_S:  # its time zone may be any
                self.delete(name)

    def written_at(self, names: Collection[str]) -> dict[str, datetime]:
        times = {}
        for name in names:
            with (
                reporting("read the age of", self.locate(name)),
                suppress(FileNotFoundError, NotImplementedError),
            ):
                times[name] = self.fs.modified(self.path(name))
        return times

    def remove_if_empty(self) -> None:
        if not self._is_in_bucket and not self.items():
            with suppress(OSError, NotImplementedError):
                self.fs.rmdir(self._root)

    def move(self, name: str, subfolder: str) -> None:
        with reporting("move", self.locate(name)):
            if item := self.find(self.path(name)):
                self._make_folder(self.path(subfolder))
                self.rename(self.path(name), self.path(subfolder, name), item.size)

    def find(self, path: str) -> Item | None:
        """Return what is at a path now. Unlike fsspec's `exists`, a failure is not absence."""
        self.fs.invalidate_cache()
        try:
            return _item(self.fs.info(path))
        except FileNotFoundError:
            return None

    def read(self, path: str, start: int, end: int) -> bytes:
        """Return a range of a file, through `open` and `seek` if `cat_file` takes no range."""
        if start == end:
            return b""
        if self._has_ranges:
            return bytes(self.fs.cat_file(path, start=start, end=end))
        return bytes(AbstractFileSystem.cat_file(self.fs, path, start, end))

    def remove(self, path: str) -> None:
        """Delete one file, if it is there."""
        with suppress(FileNotFoundError):
            try:
                self.fs.rm_file(path)
            except NotImplementedError:
                self.fs.rm(path)

    def rename(self, source: str, target: str, size: int) -> None:
        """Move one file, and raise `TimeoutError` unless the target is seen to hold it."""
        tail = max(size - _TAIL_BYTES, 0), size
        expected = self.read(source, *tail)
        # fsspec's own move deletes the source unchecked. It reads paths as globs, as gcsfs's does.
        copies = getattr(self.fs.mv, "__func__", None) is AbstractFileSystem.mv
        if self._is_in_bucket and has_magic(source + target):
            copies = True
        try:
            if copies:
                self.fs.cp_file(source, target)
            else:
                self.fs.mv(source, target)
        except NotImplementedError:
            raise OSError(
                "its filesystem can neither move nor copy a file, so no save to it can be atomic. "
                "Use another store"
            ) from None
        # Azure goes on copying after it has answered.
        patience_s = _MOVE_WAIT_S + size / _SLOWEST_MOVE_BYTES_PER_S
        started = monotonic()
        while self.find(target) != Item(size) or self.read(target, *tail) != expected:
            waited_s = monotonic() - started
            if waited_s > patience_s:
                raise TimeoutError(
                    f"the store had not finished moving it from {source} after {waited_s:.0f} s"
                )
            sleep(min(0.05 + waited_s / 4, 2))
        if copies:
            self.remove(source)

    def _make_folder(self, path: str) -> None:
        self._check_bucket()  # which adlfs would create
        with suppress(FileExistsError, NotImplementedError):
            self.fs.makedirs(path, exist_ok=True)

    def _check_bucket(self) -> None:
        """A mistyped bucket must not pass for a run that never saved."""
        if not self._is_in_bucket:
            return
        bucket = re.split(r"(?<=[^/])/", self._root)[0]
        try:
            # gcsfs finds no empty bucket without the right to read its settings, but can list it.
            if self.find(bucket) is None:
                self.fs.ls(bucket)
        except FileNotFoundError:
            raise StorageError(
                f"Cannot use {self.url}: the bucket or container {bucket.strip('/')} does not "
                "exist. Create it, or correct its name or the account.",
                errno.ENOENT,
            ) from None
        except Exception:  # credentials may reach one folder and not its bucket
            return


class _Reader:
    def __init__(self, folder: GenericFolder, name: str, size: int) -> None:
        self._folder = folder
        self._name = name
        self.size = size

    def read_into(self, view: memoryview, offset: int) -> None:
        with reporting("read", self._folder.locate(self._name)):
            try:
                data = self._folder.read(self._folder.path(self._name), offset, offset + len(view))
            except FileNotFoundError:  # it was pruned while it was open
                raise missing(self._folder.locate(self._name)) from None
            if len(data) != len(view):
                raise OSError(f"asked for {len(view)} bytes at {offset} and got {len(data)}")
            view[:] = data


class _Upload:
    """One stream. A chunk that comes before its turn is held until those before it have come."""

    def __init__(self, folder: GenericFolder, name: str, size: int) -> None:
        self._folder = folder
        self._name = name
        self._size = size
        self._temporary = folder.path(temporary_name(name))
        self._file = folder.fs.open(self._temporary, "wb")
        self._turn = threading.Condition()
        self._position = 0
        self._early: dict[int, bytes] = {}
        self._has_litter = True

    def write(self, view: memoryview, offset: int) -> None:
        with self._turn, reporting("write", self._folder.locate(self._name)):
            self._early[offset] = bytes(view)  # a copy, since the filesystem may hold on to it
            while data := self._early.pop(self._position, None):
                self._file.write(data)
                self._position += len(data)
            self._turn.notify_all()
            # Waiting limits what piles up behind a late chunk. That chunk may never come.
            self._turn.wait_for(lambda: len(self._early) <= self._folder.workers, timeout=5)

    def ticket(self) -> NoReturn:
        raise one_writer_only(self._folder.url)

    def accept(self, receipts: Iterable[Receipt]) -> NoReturn:
        raise one_writer_only(self._folder.url)

    def commit(self, *, replace: bool) -> None:
        folder = self._folder
        target = self._folder.path(self._name)
        with reporting("commit", folder.locate(self._name)):
            self._file.close()
            stored = folder.find(self._temporary)
            if stored != Item(self._size):
                holds = stored.size if stored else "no such file"
                raise OSError(f"wrote {self._size} bytes, but the store holds {holds}")
            is_new = folder.find(target) is None
            if not (is_new or replace):
                raise taken(folder.locate(self._name))
            try:
                folder.rename(self._temporary, target, self._size)
            except BaseException:
                with suppress(Exception):
                    arrived = folder.find(target)
                    is_torn = arrived is not None and arrived.size < self._size
                    if is_torn and is_new:
                        folder.remove(target)
                    # With the old file gone, the temporary one is the only whole copy.
                    self._has_litter = is_new or not is_torn
                raise
            self._has_litter = False

    def discard(self) -> None:
        with suppress(Exception):
            self._file.close()
        if self._has_litter:
            with suppress(Exception):
                self._folder.remove(self._temporary)


def _item(entry: Mapping[str, str | int | None]) -> Item:
    return Item(int(entry.get("size") or 0), is_folder=entry["type"] == "directory")
