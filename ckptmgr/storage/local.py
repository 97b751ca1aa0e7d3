"""Local disk: a temporary file beside the target, fsync, commit, directory fsync."""

import ctypes
import errno
import fcntl
import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from ckptmgr.errors import StorageError
from ckptmgr.storage.base import (
    STALE_AFTER_S,
    Folder,
    Item,
    machine_of,
    missing,
    reporting,
    taken,
    temporary_name,
)

_BLOCK = 4096
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}


class LocalFolder(Folder):
    """A directory on a mounted filesystem."""

    workers = 8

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
            upload = _Upload(temporary, self.locate(name))
        try:
            upload.reserve(size)
            yield upload
        finally:
            upload.close()
            with suppress(OSError):
                os.unlink(temporary)

    def delete(self, name: str) -> None:
        with reporting("delete", self.locate(name)), suppress(FileNotFoundError):
            os.unlink(self.locate(name))

    def sweep(self, prefix: str) -> None:
        for name in self.sizes():
            if machine := machine_of(name, prefix):
                # An error means that its writer holds the lock, or has just finished.
                with suppress(OSError), open(self.locate(name), "r+b") as file:
                    status = os.fstat(file.fileno())
                    is_stale = time.time() - status.st_mtime > STALE_AFTER_S
                    # Some mounts keep locks per machine, and an empty file may not be locked yet.
                    can_tell = _lock(file.fileno()) and machine == _machine() and status.st_size
                    if is_stale or can_tell:
                        os.unlink(file.name)

    def move(self, name: str, subfolder: str) -> None:
        source, folder = self.locate(name), self.locate(subfolder)
        with reporting("move", source), suppress(FileNotFoundError):
            _make_folder(folder)
            _link(source, os.path.join(folder, name))
            _sync_folder(folder)
            self.delete(name)
            _sync_folder(self.url)


class _File:
    """An open file whose aligned transfers bypass the page cache, where the mount allows it."""

    def __init__(self, path: str, flags: int) -> None:
        self._fd = os.open(path, flags, 0o666)
        self._direct_fd: int | None = None
        with suppress(OSError, AttributeError):
            self._direct_fd = os.open(path, flags & os.O_ACCMODE | os.O_DIRECT)
            # The name may have passed to another file between the two opens.
            if not os.path.sameopenfile(self._fd, self._direct_fd):
                os.close(self._direct_fd)
                self._direct_fd = None
        self._direct_works = True

    def close(self) -> None:
        for fd in (self._fd, self._direct_fd):
            if fd is not None:
                with suppress(OSError):  # whatever matters was reported by fsync
                    os.close(fd)

    def _transfer(
        self, call: Callable[[int, list[memoryview], int], int], view: memoryview, offset: int
    ) -> None:
        while view:
            whole_blocks = len(view) // _BLOCK * _BLOCK
            aligned = whole_blocks and offset % _BLOCK == 0 and _is_aligned(view)
            if aligned and self._direct_works and self._direct_fd is not None:
                try:
                    count = call(self._direct_fd, [view[:whole_blocks]], offset)
                except OSError as error:  # some mounts accept O_DIRECT, then refuse to use it
                    if error.errno not in {*_UNSUPPORTED, errno.EFAULT}:
                        raise
                    self._direct_works = False
                    continue
            else:
                count = call(self._fd, [view], offset)
            if count == 0:
                raise OSError(errno.EIO, f"the file ended early, at byte {offset}")
            view, offset = view[count:], offset + count


class _Reader(_File):
    def __init__(self, path: str) -> None:
        if os.path.isdir(path):
            raise IsADirectoryError(errno.EISDIR, "it is a folder; name a file inside it")
        super().__init__(path, os.O_RDONLY)
        self._path = path
        self.size = os.fstat(self._fd).st_size

    def read_into(self, view: memoryview, offset: int) -> None:
        with reporting("read", self._path):
            self._transfer(os.preadv, view, offset)


class _Upload(_File):
    def __init__(self, temporary: str, path: str) -> None:
        super().__init__(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        self._temporary, self._path = temporary, path
        _lock(self._fd, wait=True)

    def reserve(self, size: int) -> None:
        """Claim the space now: a full disk fails at once, and writes need not take turns."""
        if sys.platform != "linux":
            return
        # os.posix_fallocate writes to every block where the mount lacks the call.
        call = ctypes.CDLL(None, use_errno=True).fallocate
        failed = call(self._fd, 0, ctypes.c_int64(0), ctypes.c_int64(size))
        if failed and (code := ctypes.get_errno()) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            with reporting(f"reserve {size:,} bytes for", self._path):
                raise OSError(code, os.strerror(code))

    def write(self, view: memoryview, offset: int) -> None:
        with reporting("write", self._path):
            self._transfer(os.pwritev, view, offset)

    def commit(self, *, replace: bool) -> None:
        with reporting("commit", self._path):
            _sync(self._fd)
            if replace:
                os.replace(self._temporary, self._path)
            else:
                _link(self._temporary, self._path)
            _sync_folder(os.path.dirname(self._path))


def _link(source: str, target: str) -> None:
    """Give a file a name that is not in use. Its old name may or may not remain."""
    try:
        os.link(source, target)
    except FileExistsError:
        if not os.path.samefile(source, target):  # NFS may repeat our own call
            raise taken(target) from None
    except OSError as error:
        if error.errno not in {*_UNSUPPORTED, errno.EPERM, errno.EACCES, errno.EXDEV}:
            raise
        # Without hard links the check and the rename are two steps.
        if os.path.lexists(target):
            raise taken(target) from None
        os.rename(source, target)


def _lock(fd: int, *, wait: bool = False) -> bool:
    """Take the lock that marks a temporary file as in use. Return False if the mount has none."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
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


def _is_aligned(view: memoryview) -> bool:
    return not view.readonly and ctypes.addressof(ctypes.c_char.from_buffer(view)) % _BLOCK == 0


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
        if error.errno not in {*_UNSUPPORTED, errno.EACCES, errno.EBADF}:
            raise
