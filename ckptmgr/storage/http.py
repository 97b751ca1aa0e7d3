"""Files on a web server: read-only, and downloaded whole into a cache."""

import base64
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from http.client import HTTPResponse
from pathlib import Path
from typing import NoReturn, cast
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urlsplit
from urllib.request import Request, urlopen

from ckptmgr.errors import CheckpointError, DamagedError
from ckptmgr.progress import progress
from ckptmgr.storage.base import MIB, Folder, Reader, missing, reporting
from ckptmgr.storage.local import LocalFolder

_STALL_S = 60.0
_Reply = HTTPResponse | HTTPError  # urllib raises "304 Not Modified"


class HttpFolder(Folder):
    """The files under one URL. Every open asks the server whether the cached copy is current."""

    workers = LocalFolder.workers

    def __init__(self, url: str, options: Mapping[str, object]) -> None:
        super().__init__(url)
        self._headers = cast(Mapping[str, str], options.get("headers") or {})
        root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._cache = LocalFolder(os.path.abspath(os.path.join(root, "ckptmgr")))

    @contextmanager
    def open(self, name: str) -> Iterator[Reader]:
        url = self.locate(name)
        with reporting("download", url):
            copy = self._current_copy(url)
        try:
            with self._cache.open(copy) as file:
                yield file
        except DamagedError:
            self._cache.delete(copy)  # the fault may be the copy's alone
            raise

    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        raise CheckpointError(
            f"Cannot list or write {self.url}: over HTTP, ckptmgr only reads files. Give the URL "
            "of a file, or use a path or another kind of store."
        )

    subfolder = items = create = delete = sweep = move = _refuse

    def _current_copy(self, url: str) -> str:
        """Return the name of the URL's file in the cache, after a download if need be."""
        key = _digest(url)
        note = Path(self._cache.locate(f"{key}.json"))
        cached = self._cache.sizes()
        etag = ""
        target = ""
        copy = ""
        with suppress(OSError, ValueError):
            etag, target, copy = json.loads(note.read_text())
        reply = self._get(url, etag if copy in cached else "")
        if reply.status == 304:
            reply.close()
            if _target(reply) == target:  # an ETag says nothing once a redirect leads elsewhere
                return copy
            reply = self._get(url, "")
        with closing(reply):
            tag = reply.headers.get("ETag")
            date = reply.headers.get("Last-Modified")
            length = reply.headers.get("Content-Length")
            copy = f"{key}-{_digest(repr((_target(reply), tag, date, length)))}"
            if not ((tag or date) and copy in cached):
                self._cache.sweep("")
                self._download(reply, copy, int(length or 0))
        note.write_text(json.dumps([tag, _target(reply), copy]))
        for name in cached:
            if name.startswith(f"{key}-") and name != copy:
                self._cache.delete(name)
        return copy

    def _get(self, url: str, etag: str) -> _Reply:
        parts = urlsplit(url)
        user, _, host = parts.netloc.rpartition("@")
        address = quote(parts._replace(netloc=host).geturl(), safe="%/:=&?~#+!$,;'@()*[]")
        request = Request(address, headers={"User-Agent": "ckptmgr"})
        if etag:
            request.add_header("If-None-Match", etag)
        headers = dict(self._headers)
        if user:
            login = base64.b64encode(unquote(user).encode()).decode()
            headers = {"Authorization": f"Basic {login}", **headers}
        for name, value in headers.items():
            request.add_unredirected_header(name, value)  # not sent to a redirect's target
        try:
            reply: HTTPResponse = urlopen(request, timeout=_STALL_S)
        except HTTPError as error:
            if error.code == 304 and etag:
                return error
            error.close()
            if error.code in (404, 410):
                raise missing(url) from None
            raise
        return reply

    def _download(self, reply: _Reply, name: str, size: int) -> None:
        with self._cache.create(name, size) as upload, progress("Downloading", size) as advance:
            offset = 0
            while data := reply.read(MIB):
                upload.write(memoryview(data), offset)
                offset += len(data)
                advance(len(data))
            if offset < size:
                raise ConnectionError(f"the download was cut short at {offset:,} of {size:,} bytes")
            upload.commit(replace=True)


def _target(reply: _Reply) -> str:
    """Return where the redirects ended, without the query, which may be signed anew each time."""
    return _digest(reply.url.partition("?")[0])


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
