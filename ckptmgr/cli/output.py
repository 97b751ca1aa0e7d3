"""Prints the commands' output. Text from a file is escaped, so it cannot act as markup."""

import json
import logging
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Literal

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from ckptmgr.secrets import mask_urls

_UNWRAPPED = 10_000


def text(value: object, style: str = "") -> Text:
    """Return `value` with its control characters spelled out, and no credentials in its URLs."""
    shown = (c if c.isprintable() else ascii(c)[1:-1] for c in mask_urls(str(value)))
    return Text("".join(shown), style)


def show(*renderables: RenderableType, stderr: bool = False) -> None:
    """Print each on a line of its own: in colour on a terminal, and otherwise plain and whole."""
    stream = sys.stderr if stderr else sys.stdout
    console = Console(file=stream, width=None if stream.isatty() else _UNWRAPPED, highlight=False)
    with console.capture() as captured:
        for each in renderables:
            console.print(text(each) if isinstance(each, str) else each)
    lines = "".join(f"{line.rstrip()}\n" for line in captured.get().splitlines())
    stream.write(lines.encode(console.encoding, "replace").decode(console.encoding))
    stream.flush()


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Return columns without rules. A header that starts with `>` is aligned to the right."""
    result = Table(box=None, pad_edge=False, show_header=any(h.lstrip(">") for h in headers))
    for header in headers:
        justify: Literal["right", "left"] = "right" if header.startswith(">") else "left"
        result.add_column(text(header.removeprefix(">")), justify=justify, overflow="fold")
    for row in rows:
        result.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in row))
    return result


def show_json(value: object) -> None:
    """Print strict JSON, in which NaN and infinity are strings."""
    sys.stdout.write(json.dumps(_strict(value), indent=2, allow_nan=False) + "\n")


def size(count: float) -> str:
    """Return a number of bytes in decimal units."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def age(time: datetime | None) -> str:
    """Return how long ago a time was, in the largest unit of which there are two."""
    if time is None:
        return ""
    seconds = max((datetime.now(UTC) - time.astimezone(UTC)).total_seconds(), 0)
    for unit, length_s in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length_s:
            return f"{seconds // length_s:.0f} {unit}"
    return f"{seconds:.0f} s"


def counted(count: int, noun: str) -> str:
    """Return a count with its noun."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class Warnings(logging.Handler):
    """Shows the library's log on standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno > logging.INFO else ""
        show(text(record.getMessage(), style), stderr=True)


def _strict(value: object) -> object:
    if isinstance(value, Mapping):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value if isinstance(value, int | float | None) else mask_urls(str(value))
