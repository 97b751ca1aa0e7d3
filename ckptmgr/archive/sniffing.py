"""Tells what a file is from its first bytes."""

import hashlib
from typing import Literal

from ckptmgr.storage import Reader

HEAD_BYTES = 512

_SAMPLE_BYTES = 4096
_LEGACY_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"


def read_bytes(file: Reader, start: int, end: int) -> bytes:
    """Return a range of a file, or as much of it as there is."""
    data = bytearray(max(min(end, file.size) - start, 0))
    if data:
        file.read_into(memoryview(data), start)
    return bytes(data)


def format_of(head: bytes) -> Literal["zip", "legacy", "safetensors", "json"] | None:
    """Return the format that a file begins as. `legacy` is `torch.save`'s before 1.6."""
    if head.startswith(b"PK\3\4"):
        return "zip"
    if head.startswith(b"\x80") and _LEGACY_MAGIC in head[:32]:
        return "legacy"
    if head[4:9] == b"\0\0\0\0{":
        return "safetensors"
    return "json" if head.lstrip().startswith(b"{") else None


def impostor(head: bytes) -> str | None:
    """Return what a file is, if it is one of those that often stand where a checkpoint should."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return "it is empty, so the save or download that made it never began"
    if text.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, and `git lfs pull` fetches the real file"
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<body", b"<!--", b"<?xml")):
        return "it is an HTML or XML page, such as a server's error or login page"
    return None


def fingerprint(file: Reader) -> str:
    """Return an id for a file that has no checksums, from its size and its two ends."""
    tail = read_bytes(file, max(file.size - _SAMPLE_BYTES, 0), file.size)
    return short_digest(file.size, read_bytes(file, 0, _SAMPLE_BYTES), tail)


def short_digest(*values: object) -> str:
    """Return an id for some numbers, strings and bytes."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]
