"""Signals that ask for a save and a stop."""

import multiprocessing
import multiprocessing.util
import os
import signal
import threading
from collections.abc import Collection
from types import FrameType
from typing import Any

from ckptmgr.errors import CheckpointError, log


class StopSignals:
    """Only notes a signal: a save inside a handler would catch the state in mid-step."""

    def __init__(self, names: Collection[str]) -> None:
        self.pending = False
        self._pid = os.getpid()
        self._earlier: dict[int, Any] = {}
        if not names:
            return
        if threading.current_thread() is not threading.main_thread():
            raise CheckpointError("Only the main thread can build a manager with stop_signals.")
        if any(child.daemon for child in multiprocessing.active_children()):
            log.warning(
                "Worker processes are running already, and a stop signal may kill them and with "
                "them the trainer. Build the manager before you iterate over a data loader."
            )
        for number in {signal.Signals[name] for name in names}:
            self._earlier[number] = signal.signal(number, self._handle) or signal.SIG_DFL
        multiprocessing.util.register_after_fork(self, StopSignals._shield_worker)

    def restore(self) -> None:
        """Put the earlier handlers back, unless somebody has replaced ours since."""
        if threading.current_thread() is threading.main_thread():
            for number, handler in self._earlier.items():
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, handler)
            self._earlier = {}

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() == self._pid:
            self.pending = True
        else:  # a forked child must not inherit our calm
            self.restore()
            signal.raise_signal(number)

    def _shield_worker(self) -> None:
        """In a forked loader worker, heed these signals only if the trainer sent them.

        torchrun and SLURM signal the workers too. They would die, and the loader would raise in
        the trainer before it could save. torch sets its own handler in each worker, so the signals
        are blocked instead.
        """
        numbers, trainer = set(self._earlier), os.getppid()
        is_worker = multiprocessing.current_process().daemon
        if not (numbers and is_worker and hasattr(signal, "sigwaitinfo")):
            return

        def listen() -> None:
            while signal.sigwaitinfo(numbers).si_pid != trainer:
                pass
            os._exit(0)  # as a worker does when its loader ends it

        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        threading.Thread(target=listen, name="ckptmgr-signals", daemon=True).start()
