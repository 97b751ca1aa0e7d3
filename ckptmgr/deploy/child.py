"""A process that runs the native toolchains, whose crashes must not end a training job.

It has not imported the model's code, so it also shows that an artifact stands alone.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from subprocess import PIPE
from typing import IO, NamedTuple, ParamSpec, TypeVar

from ckptmgr.deploy.errors import describe
from ckptmgr.errors import CheckpointError

P = ParamSpec("P")
T = TypeVar("T")

_START = "import sys; sys.path[:] = sys.argv[1:]; from ckptmgr.deploy.child import serve; serve()"
_LOG_TAIL_BYTES = 600


class _Process(NamedTuple):
    process: "subprocess.Popen[bytes]"
    log: IO[bytes]


class Child:
    """Serves one call after another, since each start costs an import of torch."""

    def __init__(self) -> None:
        self._running: _Process | None = None

    def start(self) -> _Process:
        """Start the process if there is none, and do not wait for it."""
        if self._running is None:
            log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `stop`)
            command = [sys.executable, "-c", _START, *map(str, sys.path)]
            process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=log)
            self._running = _Process(process, log)
        return self._running

    def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Return what `function` returns there. A crash or foreign error is a `RuntimeError`."""
        process, log = self.start()
        assert process.stdin
        assert process.stdout
        result: T
        try:
            process.stdin.write(pickle.dumps((function, args, kwargs)))
            process.stdin.flush()
            result, error = pickle.load(process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            status = process.wait()
            last_words = _tail(log)
            self.stop()
            how = signal.strsignal(-status) if status < 0 else f"status {status}"
            raise RuntimeError(f"the child process died ({how}). {last_words}") from None
        if error is not None:
            raise error
        return result

    def stop(self) -> None:
        """End the process, if there is one."""
        if self._running is None:
            return
        process, log = self._running
        self._running = None
        with suppress(BrokenPipeError), log, process:
            process.kill()


def _tail(log: IO[bytes]) -> str:
    size = log.seek(0, os.SEEK_END)
    log.seek(max(size - _LOG_TAIL_BYTES, 0))
    return log.read().decode(errors="replace")


def serve() -> None:
    """Answer calls until the parent goes."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # toolchains print
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        function, args, kwargs = pickle.load(sys.stdin.buffer)
        try:
            reply = pickle.dumps((function(*args, **kwargs), None))
        except CheckpointError as error:
            reply = pickle.dumps((None, error))
        except Exception as error:
            reply = pickle.dumps((None, RuntimeError(describe(error))))
        replies.write(reply)
        replies.flush()
