"""Finds out quickly whether this rank can reach a remote store, which only rank 0 must."""

import threading
from collections.abc import Mapping
from contextlib import suppress

from ckptmgr.errors import CheckpointError, NotFoundError
from ckptmgr.storage import open_parent
from ckptmgr.storage.base import without_retries
from ckptmgr.threads import try_to_start

_LIMIT_S = 5.0


class Reach:
    """Remembers the stores that this rank cannot reach, so that it waits for each only once."""

    def __init__(self) -> None:
        self._unreachable: set[str] = set()

    def can_open(self, url: str, options: Mapping[str, object]) -> bool:
        """Tell, within a few seconds, whether this rank can open a remote file."""
        folder_url = url.rpartition("/")[0]
        if folder_url in self._unreachable:
            return False
        answered = threading.Event()
        ended = threading.Event()

        def try_to_open() -> None:
            try:
                with suppress(CheckpointError), without_retries():
                    _open(url, options)
                    answered.set()
            finally:
                ended.set()

        # A store behind a firewall may never answer, so the thread is left to itself.
        if try_to_start(try_to_open, "ckptmgr-reach", daemon=True):
            ended.wait(_LIMIT_S)
        if not answered.is_set():
            self._unreachable.add(folder_url)
        return answered.is_set()


def _open(url: str, options: Mapping[str, object]) -> None:
    folder, name = open_parent(url, options)
    with suppress(NotFoundError), folder.open(name):  # a missing file is an answer too
        pass
