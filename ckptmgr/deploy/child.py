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
from typing import ParamSpec, TypeVar

from ckptmgr.deploy.errors import describe
from ckptmgr.errors import CheckpointError

P = ParamSpec("P")
T = TypeVar("T")

_START = "import sys; sys.path[:] = sys.argv[1:]; from ckptmgr.deploy.child import serve; serve()"
_LOG_TAIL_BYTES = 600


class Child:
    """Serves one call after another, since each start costs an import of torch."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> subprocess.Popen[bytes]:
        """Start the process if there is none, and do not wait for it."""
        if self._process is None:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `stop`)
            command, pipe = [sys.executable, "-c", _START, *map(str, sys.path)], subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log)
        return self._process

    def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Return what `function` returns there. A crash or foreign error is a `RuntimeError`."""
        process = self.start()
        assert process.stdin
        assert process.stdout
        try:
            process.stdin.write(pickle.dumps((function, args, kwargs)))
            process.stdin.flush()
            result: T
            result, error = pickle.load(process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            status = process.wait()
            self._log.seek(max(self._log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES, 0))
            last_words = self._log.read().decode(errors="replace")
            self.stop()
            how = signal.strsignal(-status) if status < 0 else f"status {status}"
            raise RuntimeError(f"the child process died ({how}). {last_words}") from None
        if error is not None:
            raise error
        return result

    def stop(self) -> None:
        """End the process, if there is one."""
        process, self._process = self._process, None
        if process is not None:
            with suppress(BrokenPipeError), self._log, process:
                process.kill()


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
