"""Reads and writes of a local file that bypass the page cache."""

import ctypes
import errno
import os
from collections.abc import Callable
from contextlib import suppress

from ckptmgr.storage.forks import private_descriptors

BLOCK_BYTES = 4096
"""A direct transfer's address, offset and length are multiples of this."""
UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
"""The codes with which a mount says that it lacks a feature."""


class DirectFile:
    """An open file whose aligned transfers bypass the page cache, where the mount allows it."""

    def __init__(self, path: str, flags: int) -> None:
        self._direct_fd: int | None = None
        self._direct_works = True
        with private_descriptors() as descriptors:
            self.fd = os.open(path, flags, 0o666)
            descriptors.add(self.fd)
            with suppress(OSError, AttributeError):
                self._direct_fd = os.open(path, flags & os.O_ACCMODE | os.O_DIRECT)
                descriptors.add(self._direct_fd)
                # The name may have passed to another file between the two opens.
                self._direct_works = os.path.sameopenfile(self.fd, self._direct_fd)

    def close(self) -> None:
        opened = (self.fd, self._direct_fd)
        self.fd = -1
        self._direct_fd = None
        with private_descriptors() as descriptors:
            for fd in opened:
                if fd is not None:
                    descriptors.discard(fd)
                    with suppress(OSError):  # whatever matters was reported by fsync
                        os.close(fd)

    def _transfer(
        self, call: Callable[[int, list[memoryview], int], int], view: memoryview, offset: int
    ) -> None:
        while view:
            whole_blocks = len(view) // BLOCK_BYTES * BLOCK_BYTES
            aligned = whole_blocks and offset % BLOCK_BYTES == 0 and _is_aligned(view)
            if aligned and self._direct_works and self._direct_fd is not None:
                try:
                    count = call(self._direct_fd, [view[:whole_blocks]], offset)
                except OSError as error:  # some mounts accept O_DIRECT, then refuse to use it
                    if error.errno not in {*UNSUPPORTED, errno.EFAULT}:
                        raise
                    self._direct_works = False
                    continue
            else:
                count = call(self.fd, [view], offset)
            if count == 0:
                raise OSError(errno.EIO, f"the file ended early, at byte {offset}")
            view = view[count:]
            offset += count


def _is_aligned(view: memoryview) -> bool:
    return (
        not view.readonly and ctypes.addressof(ctypes.c_char.from_buffer(view)) % BLOCK_BYTES == 0
    )
