"""A progress bar for long transfers that somebody at a terminal is waiting for."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_DELAY_S = 2.0


@contextmanager
def progress(label: str, total_bytes: int) -> Iterator[Callable[[int], object]]:
    """Yield a function, safe on any thread, that counts transferred bytes."""
    # A background save draws none: it would fight with the training loop's own output.
    in_front = threading.current_thread() is threading.main_thread()
    if not (in_front and sys.stderr and sys.stderr.isatty()):
        yield lambda count: None
        return
    from tqdm import tqdm

    lock = threading.Lock()
    with tqdm(
        desc=label, total=total_bytes, unit="B", unit_scale=True, delay=_DELAY_S, leave=False
    ) as bar:

        def advance(count: int) -> None:
            with lock:
                bar.update(count)

        yield advance
