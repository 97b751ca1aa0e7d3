"""Whole files to and from any store, with their digests."""

import hashlib
import io
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from ckptmgr.deploy.entries import FileDigest
from ckptmgr.errors import DamagedError
from ckptmgr.storage import Folder, Upload
from ckptmgr.storage.base import reporting
from ckptmgr.threads import run_parallel

Content = bytes | Path
Commit = Callable[[], None]


def digest_of(content: Content) -> FileDigest:
    """Return a file's size and SHA-256."""
    with _open(content) as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        return {"size": file.seek(0, io.SEEK_END), "sha256": sha256}


def check_digest(content: Content, expected: object, location: str) -> None:
    """Raise unless a file is the one that was published."""
    if (found := digest_of(content)) != expected:
        raise DamagedError(
            f"{location} is damaged, or has been replaced: it has {found}, where {expected} was "
            "recorded. Export it again."
        )


@contextmanager
def uploading(folder: Folder, files: Mapping[str, Content]) -> Iterator[Commit]:
    """Send every file unseen, and yield the function that makes them visible, in order."""
    with ExitStack() as stack:
        uploads = [_send(stack, folder, name, content) for name, content in files.items()]

        def commit() -> None:
            for upload in uploads:
                upload.commit(replace=True)

        yield commit


def _send(stack: ExitStack, folder: Folder, name: str, content: Content) -> Upload:
    with _open(content) as file:
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        upload = stack.enter_context(folder.create(name, size))
        step = folder.chunk_size(size)
        writes = (
            partial(upload.write, memoryview(file.read(step)), offset)
            for offset in range(0, size, step)
        )
        run_parallel(writes, folder.workers)
    return upload


def download(folder: Folder, name: str, target: Path) -> None:
    """Copy a file to local disk."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with reporting("write", str(target)), target.open("wb") as file:
        file.writelines(_chunks(folder, name))


def read_bytes(folder: Folder, name: str) -> bytes:
    """Return a whole file."""
    return b"".join(_chunks(folder, name))


def read_json(folder: Folder, name: str) -> dict[str, object]:
    """Return the object in a JSON file."""
    try:
        value = json.loads(read_bytes(folder, name))
    except ValueError as error:
        raise DamagedError(f"{folder.locate(name)} is not JSON: {error}.") from None
    if not isinstance(value, dict):
        raise DamagedError(f"{folder.locate(name)} does not hold a JSON object.")
    return value


def to_json(value: object) -> bytes:
    """Return the contents of a JSON file."""
    return f"{json.dumps(value, indent=2)}\n".encode()


def _open(content: Content) -> io.BufferedReader | io.BytesIO:
    return content.open("rb") if isinstance(content, Path) else io.BytesIO(content)


def _chunks(folder: Folder, name: str) -> Iterator[bytearray]:
    with folder.open(name) as file:
        step = folder.chunk_size(file.size)
        for offset in range(0, file.size, step):
            chunk = bytearray(min(step, file.size - offset))
            file.read_into(memoryview(chunk), offset)
            yield chunk
