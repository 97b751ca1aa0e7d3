"""A minimal fsspec filesystem, with which Lightning can list and read an `s3://` folder.

Lightning lists its folder through fsspec even when a plugin does the saving. fsspec would ask for
s3fs, which holds boto3 back to an older release.
"""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from importlib.util import find_spec

import fsspec

from ckptmgr.archive.sniffing import read_bytes
from ckptmgr.storage import Item, open_folder, open_parent

_options: ContextVar[Mapping[str, object] | None] = ContextVar("options", default=None)


@contextmanager
def reading_with(options: Mapping[str, object] | None) -> Iterator[None]:
    """Lend `options` to what this thread reads within the block, since Lightning passes none."""
    token = _options.set(options)
    try:
        yield
    finally:
        _options.reset(token)


class S3Reading(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """Lists and reads, and nothing else."""

    protocol = "s3"

    def ls(self, path: str, detail: bool = True, **_: object) -> Sequence[object]:
        path = self._strip_protocol(path)
        found = []
        for name, item in self._items(path).items():
            kind = "directory" if item.is_folder else "file"
            found.append({"name": f"{path}/{name}", "size": item.size, "type": kind})
        if not found and "/" in path:
            raise FileNotFoundError(path)
        return found if detail else [each["name"] for each in found]

    def exists(self, path: str, **_: object) -> bool:
        """Unlike fsspec's own, this does not take a failure for absence."""
        folder, _slash, name = self._strip_protocol(path).rpartition("/")
        return not folder or name in self._items(folder)

    def modified(self, path: str) -> datetime | None:
        folder, _, name = self._strip_protocol(path).rpartition("/")
        return self._items(folder)[name].time

    def mkdir(self, path: str, *arguments: object, **keywords: object) -> None:
        raise _needs_s3fs(path)

    makedirs = mkdir

    def _open(self, path: str, mode: str = "rb", **_: object) -> io.BytesIO:
        if mode != "rb":
            raise _needs_s3fs(path)
        folder, name = open_parent(f"s3://{path}", self._options())
        with folder.open(name) as file:
            return io.BytesIO(read_bytes(file, 0, file.size))

    def _items(self, path: str) -> dict[str, Item]:
        return open_folder(f"s3://{path}", self._options()).items()

    def _options(self) -> Mapping[str, object] | None:
        return self.storage_options or _options.get()


def _needs_s3fs(path: str) -> ImportError:
    return ImportError(
        f"Only checkpoints go to S3 through ckptmgr. To write {path}, as a logger does, install "
        "s3fs. Or keep default_root_dir local, and give the URL to ModelCheckpoint(dirpath=...)."
    )


def stand_in_for_s3fs() -> None:
    """Serve `s3://` for fsspec, if nothing else can."""
    if find_spec("s3fs") is None and "s3" not in fsspec.registry:
        fsspec.register_implementation("s3", S3Reading)
