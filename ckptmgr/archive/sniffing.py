"""Tells what a file is from its first bytes."""

import hashlib
import re
import zlib
from collections.abc import Collection
from contextlib import suppress
from typing import Literal

from ckptmgr.storage import Reader

HEAD_BYTES = 512
TAIL_BYTES = 4096

_ZIP_START = b"PK\3\4"
_ZIP_END = b"PK\5\6"
_LEGACY_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
# Protocols 0 and 1 have no mark, and begin with a dict, a list or a class.
_PICKLE = re.compile(rb"\x80[\x02-\x05]|\([dl]p0\n|[}\]]q\x00|c[\w.]+\n\w+\n[pq]")
_OTHER_FORMATS = {
    rb"\x89HDF\r\n": "an HDF5 file",
    rb"GGUF": "a GGUF file",
    rb"\x93NUMPY": "a numpy array",
    rb"\x08[\x03-\x1f]\x12.[a-z]{4}": "an ONNX model",
    rb"....TFL3": "a TFLite model",
    rb"....ET\d\d": "an ExecuTorch program",
    rb"....PTMF": "a TorchScript flatbuffer",
    rb"\x1f\x8b\x08|BZh[1-9]|\xfd7zXZ|\x28\xb5\x2f\xfd": "a compressed file",
    rb"[\x81-\x8f][\xa4-\xbf][A-Za-z_]{4}": "a MessagePack file, as Flax writes",
    rb".{257}ustar": "a tar archive",
}

_CHECKPOINTS_RECORD = re.compile(
    rb"([^/]*/)?(data\.pkl|data/\w+|byteorder|version|\.format_version|\.storage_alignment"
    rb"|\.data/\w+|ckptmgr\.json|types\.pkl|shards\.json)?"
)


def read_bytes(file: Reader, start: int, end: int) -> bytes:
    """Return a range of a file, or as much of it as there is."""
    data = bytearray(max(min(end, file.size) - start, 0))
    if data:
        file.read_into(memoryview(data), start)
    return bytes(data)


def read_tail(file: Reader) -> bytes:
    """Return a file's last bytes."""
    return read_bytes(file, max(file.size - TAIL_BYTES, 0), file.size)


def format_of(head: bytes) -> Literal["zip", "legacy", "safetensors", "json"] | None:
    """Return the format that a file begins as. `legacy` is `torch.save`'s before 1.6."""
    if head.startswith(_ZIP_START):
        return "zip"
    if head.startswith(b"\x80") and _LEGACY_MAGIC in head[:32]:
        return "legacy"
    if head[4:9] == b"\0\0\0\0{":
        return "safetensors"
    return "json" if head.lstrip().startswith(b"{") else None


def impostor(head: bytes) -> str | None:
    """Describe a file that is often mistaken for a checkpoint, such as a Git LFS pointer."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return "it is empty, so the save or download that made it never began"
    if text.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, and `git lfs pull` fetches the real file"
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<body", b"<!--", b"<?xml")):
        return "it is an HTML or XML page, such as a server's error or login page"
    return None


def shows_damage(head: bytes, tail: bytes) -> bool:
    """Tell whether a file that begins as no format of ours shows that it was meant to be one."""
    is_cut_zip = _ZIP_START.startswith(head)
    is_zeroed = not any(head)
    return is_cut_zip or is_zeroed or _ZIP_END in tail or impostor(head) is not None


def other_format(head: bytes, tail: bytes) -> str | None:
    """Return what a file is, if it is of a known format that holds no torch checkpoint."""
    if format_of(head):
        return None
    if _PICKLE.match(head) and tail.endswith(b"."):
        return "a plain pickle"
    if head.startswith(b"x"):
        with suppress(zlib.error):
            if len(zlib.decompressobj().decompress(head, HEAD_BYTES)) > 32:
                return "a compressed file"
    for magic, name in _OTHER_FORMATS.items():
        if re.match(magic, head, re.DOTALL):
            return name
    return None


def is_program_archive(paths: Collection[bytes]) -> bool:
    """Tell whether a zip archive is from `torch.export` or `torch.package`."""
    marks = b"/archive_format", b"/extern_modules"
    return any(path.endswith(marks) for path in paths)


def is_checkpoints_record(path: bytes) -> bool:
    """Tell whether `torch.save` or ckptmgr puts a record of this name into its archives."""
    return _CHECKPOINTS_RECORD.fullmatch(path) is not None


def sampled_id(file: Reader) -> str:
    """Return an id for a file that has no checksums, from its size and its two ends."""
    return short_digest(file.size, read_bytes(file, 0, TAIL_BYTES), read_tail(file))


def short_digest(*values: object) -> str:
    """Return an id for some numbers, strings and bytes."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]
