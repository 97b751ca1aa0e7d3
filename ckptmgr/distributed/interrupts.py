"""Holds a Ctrl-C back until the ranks can stop together."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Interrupts:
    """Defers one Ctrl-C while a call is between two phases. A second one always goes through."""

    def __init__(self) -> None:
        self.pending: BaseException | None = None
        self._is_allowed = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Defer interrupts inside this block, except where `allowing` says otherwise."""
        is_ours = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        if is_ours:
            signal.signal(signal.SIGINT, self._handle)
        try:
            yield
        finally:
            if is_ours and signal.getsignal(signal.SIGINT) == self._handle:
                signal.signal(signal.SIGINT, signal.default_int_handler)
            self.deliver()

    @contextmanager
    def allowing(self, is_allowed: bool = True) -> Iterator[None]:
        """Raise interrupts at once inside this block, a deferred one too; or else defer them."""
        before = self._is_allowed
        self._is_allowed = is_allowed
        try:
            if is_allowed:
                self.deliver()
            yield
        finally:
            self._is_allowed = before

    def deliver(self) -> None:
        """Raise the interrupt that was deferred, if there is one."""
        pending = self.pending
        self.pending = None
        if pending is not None:
            raise pending

    def _handle(self, number: int, frame: FrameType | None) -> None:
        is_second = self.pending is not None
        self.pending = KeyboardInterrupt()
        if self._is_allowed or is_second:
            self.deliver()
