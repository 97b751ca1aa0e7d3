"""Waits for gloo on another thread, since a call that blocks in it cannot be interrupted."""

from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue

from ckptmgr.threads import Task, try_to_start

_LOOK_S = 0.1


class Waiter:
    """Runs blocking calls in order. The caller collects them, and meanwhile looks out for trouble.

    Args:
        look: Is called now and then during a long wait, and may raise to end that wait.
    """

    def __init__(self, look: Callable[[], object]) -> None:
        self._look = look
        self._calls: SimpleQueue[Task | None] = SimpleQueue()
        self._outcomes: SimpleQueue[Exception | None] = SimpleQueue()
        self._has_thread = False
        self._without_thread: deque[Task] = deque()

    def submit(self, call: Task) -> None:
        """Have `call` run after those before it."""
        if not (self._has_thread or self._without_thread):
            self._has_thread = try_to_start(self._run, "ckptmgr-waiter", daemon=True)
        if self._has_thread:
            self._calls.put(call)
        else:
            self._without_thread.append(call)

    def collect(self) -> Exception | None:
        """Wait for the oldest call that has not been collected, and return its error, if any."""
        if not self._has_thread:
            return _outcome_of(self._without_thread.popleft())
        while True:
            try:
                return self._outcomes.get(timeout=_LOOK_S)
            except Empty:
                self._look()

    def close(self) -> None:
        """Let the thread end once its calls have."""
        self._calls.put(None)

    def _run(self) -> None:
        while (call := self._calls.get()) is not None:
            self._outcomes.put(_outcome_of(call))
            del call


def _outcome_of(call: Task) -> Exception | None:
    try:
        call()
    except Exception as error:
        return error.with_traceback(None)
    return None
