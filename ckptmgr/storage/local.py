"""Local disk: a temporary file beside the target, fsync, commit, directory fsync."""

import ctypes
import errno
import fcntl
import mmap
import os
import secrets
import sys
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import NamedTuple

import xxhash

from ckptmgr.errors import StorageError
from ckptmgr.storage.base import (
    MANY_WRITERS_ADVICE,
    STALE_AFTER_S,
    Folder,
    Item,
    Receipt,
    Ticket,
    check_receipts,
    machine_of,
    merge_ranges,
    missing,
    reporting,
    taken,
    temporary_name,
)
from ckptmgr.storage.direct_io import BLOCK_BYTES, UNSUPPORTED, DirectFile

_ZEROS = bytes(BLOCK_BYTES)


class LocalFolder(Folder):
    """A directory on a mounted filesystem."""

    workers = 8
    takes_many_writers = True
    needs_probe = True

    def subfolder(self, name: str) -> "LocalFolder":
        return LocalFolder(self.locate(name))

    def items(self) -> dict[str, Item]:
        items = {}
        with reporting("list", self.url):
            try:
                entries = list(os.scandir(self.url))
            except FileNotFoundError:
                _refuse_broken_link(self.url)
                return {}
            for entry in entries:
                with suppress(FileNotFoundError):  # deleted since the listing
                    status = entry.stat(follow_symlinks=entry.is_file())
                    written = datetime.fromtimestamp(status.st_mtime, UTC)
                    items[entry.name] = Item(status.st_size, written, entry.is_dir())
        return items

    def file_names(self, *, prefix: str = "", known: Collection[str] = ()) -> set[str]:
        # Sizes take a system call for each file, which is most of a small save in an old run.
        try:
            found = set(os.listdir(self.url))
        except OSError:  # the full listing says what is wrong
            return super().file_names(prefix=prefix)
        if prefix:
            found = {name for name in found if name.startswith(prefix)}
        new = found.difference(known)
        return found - {name for name in new if os.path.isdir(self.locate(name))}

    @contextmanager
    def open(self, name: str) -> Iterator["_Reader"]:
        path = self.locate(name)
        with reporting("open", path):
            try:
                reader = _Reader(path)
            except FileNotFoundError:
                _refuse_broken_link(path)
                raise missing(path) from None
        with closing(reader):
            yield reader

    @contextmanager
    def create(self, name: str, size: int) -> Iterator["_Upload"]:
        temporary = self.locate(temporary_name(name, _machine()))
        with reporting("write", self.locate(name)):
            _make_folder(self.url)
            upload = _Upload(temporary, self.locate(name), size)
        try:
            upload.reserve()
            yield upload
        finally:
            upload.close()
            with suppress(OSError):
                os.unlink(temporary)

    @contextmanager
    def join(self, ticket: Ticket) -> Iterator["_UploadShare"]:
        path = self.locate(ticket.name)
        with reporting("write", path):
            try:
                share = _UploadShare(self.locate(ticket.upload_id), path)
            except FileNotFoundError:
                raise StorageError(
                    f"Cannot write a share of {path}: this rank does not see the temporary file "
                    f"that another rank made in that folder. {MANY_WRITERS_ADVICE}",
                    errno.ENOENT,
                ) from None
        with closing(share):
            yield share

    def delete(self, name: str) -> None:
        with reporting("delete", self.locate(name)), suppress(FileNotFoundError):
            os.unlink(self.locate(name))

    def sweep(self, prefix: str) -> None:
        for name in self.sizes():
            machine = machine_of(name, prefix)
            if machine:
                with suppress(OSError):  # its writer holds the lock, or has just finished
                    _discard_if_abandoned(self.locate(name), machine)

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            os.rmdir(self.url)

    def move(self, name: str, subfolder: str) -> None:
        source = self.locate(name)
        folder = self.locate(subfolder)
        with reporting("move", source), suppress(FileNotFoundError):
            _make_folder(folder)
            _link(source, os.path.join(folder, name))
            _sync_folder(folder)
            self.delete(name)
            _sync_folder(self.url)


class _Reader(DirectFile):
    def __init__(self, path: str) -> None:
        if os.path.isdir(path):
            raise IsADirectoryError(errno.EISDIR, "it is a folder; name a file inside it")
        super().__init__(path, os.O_RDONLY)
        self._path = path
        self.size = os.fstat(self.fd).st_size

    def read_into(self, view: memoryview, offset: int) -> None:
        with reporting("read", self._path):
            self._transfer(os.preadv, view, offset)


class _Sample(NamedTuple):
    """A block of a share, for the upload's owner to read back."""

    offset: int
    length: int
    digest: bytes


@dataclass(frozen=True)
class _Receipt(Receipt):
    sample: _Sample | None


class _UploadShare(DirectFile):
    def __init__(self, temporary: str, path: str) -> None:
        super().__init__(temporary, os.O_WRONLY)
        self._upload_id = os.path.basename(temporary)
        self._path = path
        self._ranges: list[range] = []
        self._sample: _Sample | None = None

    def write(self, view: memoryview, offset: int) -> None:
        with reporting("write", self._path):
            self._transfer(os.pwritev, view, offset)
        self._ranges.append(range(offset, offset + len(view)))
        for start in range(0, len(view), BLOCK_BYTES):
            if self._sample:
                break
            block = view[start : start + BLOCK_BYTES]
            # Bytes that were lost read as zeros, so a block of zeros would prove nothing.
            if not _ZEROS.startswith(block):
                self._sample = _Sample(offset + start, len(block), xxhash.xxh3_128_digest(block))

    def finish(self) -> Receipt:
        with reporting("write", self._path):
            _sync(self.fd)
        self.close()
        return _Receipt(self._upload_id, merge_ranges(self._ranges), self._sample)


class _Upload(DirectFile):
    def __init__(self, temporary: str, path: str, size: int) -> None:
        super().__init__(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        self._temporary = temporary
        self._path = path
        self._size = size
        self._ticket = Ticket(os.path.basename(path), size, os.path.basename(temporary))
        self._lock_holder: DirectFile | None = None  # only once the writing is handed to shares
        self._is_accepted = False
        _lock(self.fd, fcntl.LOCK_EX)

    def reserve(self) -> None:
        """Claim the space now: a full disk fails at once, and writes need not take turns."""
        if sys.platform != "linux":
            return
        # os.posix_fallocate writes to every block where the mount lacks the call.
        call = ctypes.CDLL(None, use_errno=True).fallocate
        failed = call(self.fd, 0, ctypes.c_int64(0), ctypes.c_int64(self._size))
        code = ctypes.get_errno()
        if failed and code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            with reporting(f"reserve {self._size:,} bytes for", self._path):
                raise OSError(code, os.strerror(code))

    def write(self, view: memoryview, offset: int) -> None:
        with reporting("write", self._path):
            self._transfer(os.pwritev, view, offset)

    def ticket(self) -> Ticket:
        # A mount that stores a whole file at each sync or close would put our empty copy over
        # the shares. So we stop writing before they start, and keep the lock as a reader.
        if self._lock_holder is None:
            with reporting("write", self._path):
                os.ftruncate(self.fd, self._size)
                os.fsync(self.fd)  # for order, not durability: a close may store it later
                self._lock_holder = DirectFile(self._temporary, os.O_RDONLY)
                with suppress(BlockingIOError):  # NFS cannot share the lock of a write-only file
                    for fd in (self.fd, self._lock_holder.fd):
                        _lock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
                super().close()
                _lock(self._lock_holder.fd, fcntl.LOCK_SH)
        return self._ticket

    def accept(self, receipts: Iterable[Receipt]) -> None:
        # Opened anew, since NFS shows what other clients wrote only from the next open.
        with reporting("commit", self._path), closing(_Reader(self._temporary)) as file:
            shares = check_receipts(self._ticket, receipts, _Receipt)
            samples = (share.sample for share in shares if share.sample)
            if file.size != self._size or not all(_holds(file, sample) for sample in samples):
                raise OSError(
                    "bytes that a rank wrote and synced are not in the file. Some mounts look "
                    f"local, but keep only the last writer's bytes. {MANY_WRITERS_ADVICE}"
                )
        self._is_accepted = True

    def commit(self, *, replace: bool) -> None:
        with reporting("commit", self._path):
            if self._lock_holder is None:
                _sync(self.fd)
            elif not self._is_accepted:
                raise OSError("its shares have not been accepted")
            if replace:
                os.replace(self._temporary, self._path)
            else:
                _link(self._temporary, self._path)
            _sync_folder(os.path.dirname(self._path))

    def close(self) -> None:
        super().close()
        if self._lock_holder:
            self._lock_holder.close()


def _discard_if_abandoned(temporary: str, machine: str) -> None:
    with closing(DirectFile(temporary, os.O_RDWR)) as file:
        status = os.fstat(file.fd)
        has_lock = _lock(file.fd)
        is_stale = time.time() - status.st_mtime > STALE_AFTER_S
        # Some mounts keep locks per machine, and an empty file may not be locked yet.
        is_surely_dead = has_lock and machine == _machine() and status.st_size > 0
        if is_stale or is_surely_dead:
            os.unlink(temporary)


def _holds(file: _Reader, sample: _Sample) -> bool:
    block = memoryview(mmap.mmap(-1, BLOCK_BYTES))[: sample.length]  # aligned, to bypass the cache
    file.read_into(block, sample.offset)
    return xxhash.xxh3_128_digest(block) == sample.digest


def _link(source: str, target: str) -> None:
    """Give a file a name that is not in use. Its old name may or may not remain."""
    try:
        os.link(source, target)
    except FileExistsError:
        if not os.path.samefile(source, target):  # NFS may repeat our own call
            raise taken(target) from None
    except OSError as error:
        if error.errno not in {*UNSUPPORTED, errno.EPERM, errno.EACCES, errno.EXDEV}:
            raise
        # Without hard links the check and the rename are two steps.
        if os.path.lexists(target):
            raise taken(target) from None
        os.rename(source, target)


def _lock(fd: int, how: int = fcntl.LOCK_EX | fcntl.LOCK_NB) -> bool:
    """Take the lock that marks a temporary file as in use. Return False if the mount has none."""
    try:
        fcntl.flock(fd, how)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


@cache
def _machine() -> str:
    """Return a name for this boot of this machine: the scope in which locks surely work."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    except OSError:
        return secrets.token_hex(4)


def _refuse_broken_link(path: str) -> None:
    """A link to a disk that is not mounted must not pass for a run that never saved."""
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    if not os.path.exists(path):
        raise StorageError(
            f"{path} is a link to {os.readlink(path)}, which does not exist. Mount or create it.",
            errno.ENOENT,
        )


def _make_folder(path: str) -> None:
    if not os.path.isdir(path):
        parent = os.path.dirname(path)
        _make_folder(parent)
        with suppress(FileExistsError):
            os.mkdir(path)
        _sync_folder(parent)


def _sync(fd: int) -> None:
    os.fsync(fd)
    if sys.platform == "darwin":  # its fsync stops at the drive's cache
        with suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)


def _sync_folder(path: str) -> None:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            _sync(fd)
        finally:
            os.close(fd)
    except OSError as error:  # some mounts cannot sync a directory, and promise no more than this
        if error.errno not in {*UNSUPPORTED, errno.EACCES, errno.EBADF}:
            raise
