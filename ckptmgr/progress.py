"""A progress bar for long transfers that somebody at a terminal is waiting for."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Literal

_DELAY_S = 2.0
_REDRAW_S = 0.1


@contextmanager
def progress(
    label: str, total: int, *, unit: Literal["bytes", "batches"] = "bytes"
) -> Iterator[Callable[[int], object]]:
    """Yield a function, safe on any thread, that counts what has been transferred."""
    # A background save draws none: it would fight with the training loop's own output.
    in_front = threading.current_thread() is threading.main_thread()
    if not (in_front and sys.stderr and sys.stderr.isatty()):
        yield lambda count: None
        return
    from rich import progress as bars
    from rich.console import Console

    amounts: list[bars.ProgressColumn] = [bars.MofNCompleteColumn()]
    if unit == "bytes":
        amounts = [bars.DownloadColumn(), bars.TransferSpeedColumn()]
    bar = bars.Progress(
        bars.TextColumn("{task.description}: {task.percentage:3.0f}%", markup=False),
        bars.BarColumn(),
        *amounts,
        bars.TimeRemainingColumn(),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task(label, total=total or None)
    lock = threading.Lock()
    draw_at = monotonic() + _DELAY_S

    def advance(count: int) -> None:
        nonlocal draw_at
        with lock:
            bar.advance(task, count)
            if monotonic() >= draw_at:
                bar.start()
                bar.refresh()
                draw_at = monotonic() + _REDRAW_S

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
