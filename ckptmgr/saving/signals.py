"""Signals that ask for a save and a stop."""

import multiprocessing
import multiprocessing.util
import os
import signal
import threading
from collections.abc import Collection
from types import FrameType
from typing import Any

from ckptmgr.errors import CheckpointError
from ckptmgr.logs import log

_listeners: set["StopSignals"] = set()
_earlier: dict[int, Any] = {}  # the handlers that ours has replaced


class StopSignals:
    """Notes that a signal came. Saving in the handler would catch the state in mid-step."""

    def __init__(self, names: Collection[str]) -> None:
        self.pending = False
        self.numbers = {int(signal.Signals[name]) for name in names}
        self.pid = os.getpid()
        if not names:
            return
        if threading.current_thread() is not threading.main_thread():
            raise CheckpointError("Only the main thread can build a manager with stop_signals.")
        if any(child.daemon for child in multiprocessing.active_children()):
            log.warning(
                "Worker processes are running already, and a stop signal may kill them and with "
                "them the trainer. Build the manager before you iterate over a data loader."
            )
        _listeners.add(self)
        for number in self.numbers:
            if (handler := signal.signal(number, _handle)) is not _handle:
                _earlier[number] = handler or signal.SIG_DFL
        multiprocessing.util.register_after_fork(self, StopSignals._shield_worker)

    def restore(self) -> None:
        """Stop listening, and put back the earlier handlers that no other manager has use for."""
        _listeners.discard(self)
        if threading.current_thread() is threading.main_thread():
            for number in self.numbers:
                if signal.getsignal(number) is _handle and not _listening(number):
                    signal.signal(number, _earlier[number])

    def _shield_worker(self) -> None:
        """In a forked loader worker, heed these signals only if the trainer sent them.

        torchrun and SLURM signal the workers too. They would die, and the loader would raise in
        the trainer before it could save. torch sets its own handler in each worker, so the signals
        are blocked instead.
        """
        numbers, trainer = self.numbers, os.getppid()
        is_worker = multiprocessing.current_process().daemon
        if not (self in _listeners and is_worker and hasattr(signal, "sigwaitinfo")):
            return

        def listen() -> None:
            while signal.sigwaitinfo(numbers).si_pid != trainer:
                pass
            os._exit(0)  # as a worker does when its loader ends it

        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        threading.Thread(target=listen, name="ckptmgr-signals", daemon=True).start()


def _listening(number: int) -> list[StopSignals]:
    return [each for each in _listeners if number in each.numbers and each.pid == os.getpid()]


def _handle(number: int, frame: FrameType | None) -> None:
    for listener in (listeners := _listening(number)):
        listener.pending = True
    if not listeners:  # a forked child, or the manager was closed on another thread
        signal.signal(number, _earlier[number])
        signal.raise_signal(number)
