"""Bytes on a store: all-or-nothing writes, ranged reads, listing, moving and deleting."""

import os
from collections.abc import Iterable, Mapping

from ckptmgr.errors import CheckpointError
from ckptmgr.secrets import login_in
from ckptmgr.storage.base import Folder, Item, Reader, Receipt, Ticket, Upload, UploadShare
from ckptmgr.storage.local import LocalFolder

__all__ = [
    "Folder",
    "Item",
    "Location",
    "Reader",
    "Receipt",
    "Ticket",
    "Upload",
    "UploadShare",
    "open_folder",
    "open_parent",
    "options_for",
    "protocol_of",
    "same_folder",
]

Location = str | os.PathLike[str]

_SPELLINGS = {"s3": "s3", "s3a": "s3", "http": "http", "https": "http"}


def protocol_of(location: Location) -> str:
    """Return a location's fsspec protocol, with one spelling each for disk, S3 and the web."""
    protocol, is_url, _ = _text(location).partition("://")
    if not is_url or protocol == "local":
        return "file"
    return _SPELLINGS.get(protocol.lower(), protocol)


def open_folder(location: Location, options: Mapping[str, object] | None = None) -> Folder:
    """Return the folder at a path or fsspec URL. `options` go to a remote filesystem."""
    text = _text(location)
    protocol = protocol_of(location)
    path = text.split("://", 1)[-1]
    if protocol == "file":
        return LocalFolder(os.path.abspath(os.path.expanduser(path)))
    # boto3 and fsspec are slow to import, and local runs need neither.
    if protocol == "s3":
        from ckptmgr.storage.s3 import S3Folder

        return S3Folder(path, options or {})
    if protocol == "http":
        from ckptmgr.storage.http import HttpFolder

        return HttpFolder(text, options or {})
    from ckptmgr.storage.generic import GenericFolder

    return GenericFolder(text, options or {})


def open_parent(
    location: Location, options: Mapping[str, object] | None = None
) -> tuple[Folder, str]:
    """Return the folder that holds a file, and the file's name."""
    text = _text(location)
    path = text.partition("?")[0] if protocol_of(text) == "http" else text  # a query may hold "/"
    parent, slash, _ = path.rpartition("/")
    name = text.removeprefix(parent + slash)
    if name in ("", ".", ".."):
        raise CheckpointError(f"{text} names a folder. Give the location of a file.")
    return open_folder(parent + slash or ".", options), name


def options_for(
    location: object, meant_for: Iterable[Location | None], options: Mapping[str, object] | None
) -> Mapping[str, object]:
    """Return `options`, unless what they are `meant_for` is on another kind of remote store."""
    protocols = [protocol_of(each) for each in meant_for if each]
    remote = next((protocol for protocol in protocols if protocol != "file"), None)
    if isinstance(location, str | os.PathLike) and remote in (None, protocol_of(location)):
        return options or {}
    return {}


def same_folder(first: Folder, second: Folder) -> bool:
    """Tell whether two folders are one, through any symbolic links."""
    if isinstance(first, LocalFolder) and isinstance(second, LocalFolder):
        return os.path.realpath(first.url) == os.path.realpath(second.url)
    return first.url == second.url


def _text(location: Location) -> str:
    text = os.fspath(location) if isinstance(location, str | os.PathLike) else None
    if not isinstance(text, str) or not text.strip():
        raise CheckpointError(f"Expected a path or URL, got {location!r}.")
    # Taken as a path, this would quietly save to a local folder called "s3:".
    protocol, mark, rest = text.partition(":/")
    is_url = mark and protocol.isalnum() and len(protocol) > 1
    if is_url and not rest.startswith("/"):
        if protocol == "file":
            return f"/{rest}"
        raise CheckpointError(
            f"{text} looks like a URL that lost a slash, as happens inside pathlib.Path. "
            f"Pass it as a string that starts with {protocol}://."
        )
    if is_url:
        _check_login(text, protocol)
    return text


def _check_login(url: str, protocol: str) -> None:
    """Refuse a login that would be taken for a bucket or a host, which errors quote in pieces."""
    login = login_in(url)
    if login and _SPELLINGS.get(protocol.lower()) == "s3":
        raise CheckpointError(
            f"{url} holds a login, and an S3 URL cannot. Pass key and secret in storage_options, "
            "or set AWS's usual variables."
        )
    if "/" in login.partition("@")[0]:
        raise CheckpointError(f"The password in {url} holds a slash. Write that as %2F.")
