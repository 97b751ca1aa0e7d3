"""Signals that ask for a save and a stop."""

import multiprocessing
import multiprocessing.util
import os
import signal
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache, partial, wraps
from multiprocessing.popen_fork import Popen
from types import FrameType

from torch.utils.data._utils import signal_handling

from ckptmgr.errors import CheckpointError
from ckptmgr.logs import warn

_Handler = Callable[[int, FrameType | None], object] | int

# Tells a shielded worker to end. Other processes ignore it by default, and no program that a
# worker starts has a use for it.
_DISMISSAL = signal.SIGWINCH

_listeners: set["StopSignals"] = set()
_earlier: dict[int, _Handler] = {}  # the handlers that ours has replaced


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
        has_workers = any(child.daemon for child in multiprocessing.active_children())
        if has_workers and not all(map(_listening, self.numbers)):
            warn(
                "workers-started-early",
                "Worker processes are running already, and a stop signal may kill them and with "
                "them the trainer. Build the manager before you iterate over a data loader.",
            )
        _listeners.add(self)
        for number in self.numbers:
            handler = signal.signal(number, _handle)
            if handler is not _handle:
                _earlier[number] = handler or signal.SIG_DFL
        if hasattr(signal, "sigwaitinfo"):  # macOS cannot tell who sent a signal
            _shield_workers()

    def restore(self) -> None:
        """Stop listening, and put back the earlier handlers that no other manager has use for."""
        _listeners.discard(self)
        if threading.current_thread() is threading.main_thread():
            for number in self.numbers:
                if signal.getsignal(number) is _handle and not _listening(number):
                    signal.signal(number, _earlier[number])


def _listening(number: int) -> list[StopSignals]:
    return [each for each in _listeners if number in each.numbers and each.pid == os.getpid()]


def _handle(number: int, frame: FrameType | None) -> None:
    listeners = _listening(number)
    for listener in listeners:
        listener.pending = True
    if not listeners:  # a forked child, or the manager was closed on another thread
        signal.signal(number, _earlier[number])
        signal.raise_signal(number)


@cache
def _shield_workers() -> None:
    """Have the daemon processes that are forked from now on outlive a stop signal.

    torchrun and SLURM signal a loader's workers too. They would die, and the loader would raise in
    the trainer before it could save. But the trainer ends its workers with SIGTERM as well, and a
    handler cannot tell who sent it. So `terminate` follows it with a second signal.
    """
    terminate = Popen.terminate  # behind `Process.terminate`, and the clean-up at exit

    @wraps(terminate)
    def terminate_and_dismiss(child: Popen) -> None:
        terminate(child)
        if child.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(child.pid, _DISMISSAL)

    Popen.terminate = terminate_and_dismiss  # type: ignore[method-assign, assignment]
    multiprocessing.util.register_after_fork(StopSignals, lambda _: _shield_this_worker())


def _shield_this_worker() -> None:
    """Catch the stop signals, and do nothing about them.

    Blocking or ignoring them would be inherited by the programs that a dataset starts, which it
    could then not end. A handler is not.
    """
    numbers = {number for listener in _listeners for number in listener.numbers}
    if not (numbers and multiprocessing.current_process().daemon):
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, [_DISMISSAL])
    _catch(numbers)

    # torch's worker sets a handler of its own for SIGTERM as it starts.
    set_torchs_handlers = signal_handling._set_worker_signal_handlers  # type: ignore[attr-defined]
    block = partial(signal.pthread_sigmask, signal.SIG_BLOCK, numbers)
    unblock = partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, numbers)

    def set_handlers() -> None:
        block()
        set_torchs_handlers()
        _catch(numbers)
        unblock()

    def unshield() -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
        unblock()

    signal_handling._set_worker_signal_handlers = set_handlers  # type: ignore[attr-defined]
    # A fork alone does keep handlers. The block holds back a signal until they are gone.
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=unshield)
    block()  # for the new thread, which must not take a signal while torch's handler is set
    threading.Thread(target=_await_dismissal, name="ckptmgr-signals", daemon=True).start()
    unblock()


def _catch(numbers: Collection[int]) -> None:
    for number in numbers:
        signal.signal(number, lambda number, frame: None)
        signal.siginterrupt(number, False)


def _await_dismissal() -> None:
    trainer = os.getppid()
    while signal.sigwaitinfo([_DISMISSAL]).si_pid != trainer:
        pass
    os._exit(0)  # as a worker does when its loader ends it
