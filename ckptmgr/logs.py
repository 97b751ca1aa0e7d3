"""The logger `ckptmgr`, and the warnings that it carries."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

from ckptmgr.secrets import mask_urls


def _mask_record(record: logging.LogRecord) -> bool:
    record.msg = mask_urls(record.getMessage())
    record.args = None
    return True


log = logging.getLogger("ckptmgr")
log.addFilter(_mask_record)


class Notice(NamedTuple):
    """A warning that has yet to be logged, as `warn(*notice)` does."""

    code: str
    text: str


class OnlyOnce:
    """Logs each warning only the first time that it comes up."""

    def __init__(self) -> None:
        self._logged: set[Notice] = set()
        self._muted: set[str] = set()

    def mute(self, code: str) -> None:
        """Log no warning with this code."""
        self._muted.add(code)

    def warn(self, notices: Iterable[Notice]) -> None:
        """Log those of some warnings that are new."""
        for notice in notices:
            if notice not in self._logged and notice.code not in self._muted:
                self._logged.add(notice)
                warn(*notice)


def warn(code: str, text: str, *, exc_info: bool = False) -> None:
    """Log a warning. Its code ends the message, and is the attribute `code` of the record.

    Users filter by codes, so a code never changes. docs/troubleshooting.md lists them all.
    """
    log.warning("%s [%s]", text, code, extra={"code": code}, exc_info=exc_info, stacklevel=2)
