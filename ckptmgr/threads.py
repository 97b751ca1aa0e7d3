"""Plain threads for parallel and background work.

`concurrent.futures` refuses new work once the interpreter starts to exit, which is just when
a script's last background save runs.
"""

import atexit
import gc
import logging
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from queue import SimpleQueue

from ckptmgr.logs import log

Task = Callable[[], object]

_HEAD_START_S = 0.1


def try_to_start(target: Task, name: str, daemon: bool | None = None) -> bool:
    """Start a thread, and tell whether that was possible."""
    if daemon is False:
        _check_at_a_workers_exit(os.getpid())
    thread = threading.Thread(target=target, name=name, daemon=daemon)
    try:
        thread.start()
    except RuntimeError:  # out of threads, or an early Python 3.12 that is exiting
        return False
    return True


def start_abandonable(job: Task, name: str) -> threading.Event | None:
    """Start `job`, which holds up the interpreter's exit until it ends or the event is set."""
    released = threading.Event()

    def run() -> None:
        try:
            job()
        finally:
            released.set()

    has_keeper = try_to_start(released.wait, f"{name}-keeper", daemon=False)
    if has_keeper and try_to_start(run, name, daemon=True):
        return released
    released.set()
    return None


@contextmanager
def collector_paused() -> Iterator[None]:
    """Keep many short-lived objects from setting off a full collection while training waits."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def script_has_ended() -> bool:
    """Tell whether the interpreter waits only for threads to end."""
    return not threading.main_thread().is_alive()


def fail_at_exit(owner: object, failed: bool) -> None:
    """Note whether `owner` has an unreported failure, which makes the process exit with 1."""
    if failed:
        _unreported[owner] = os.getpid()
    else:
        _unreported.pop(owner, None)


def run_parallel(tasks: Iterable[Task], workers: int) -> None:
    """Run `tasks` on up to `workers` threads, and raise the first error once all have stopped.

    `tasks` is advanced on the calling thread, and only when a worker is free, which bounds what
    they hold. A task that was taken always runs, so it may wait for an earlier one.
    """
    queue: SimpleQueue[Task | None] = SimpleQueue()
    free = threading.Semaphore(workers - 1)
    errors: list[BaseException] = []

    def work(ended: threading.Event) -> None:
        for task in iter(queue.get, None):
            try:
                task()
            except BaseException as error:
                errors.append(error)
            del task
            free.release()
        ended.set()

    endings: list[threading.Event] = []
    try:
        for task in tasks:
            if workers > 1 and len(endings) < workers:
                ended = threading.Event()
                if try_to_start(partial(work, ended), "ckptmgr-io"):
                    endings.append(ended)
            if not endings:
                task()
                continue
            queue.put(task)
            free.acquire()
            if errors:
                break
    finally:
        for _ in range(workers):
            queue.put(None)
        try:
            for ended in endings:
                ended.wait()
        finally:  # a task may be using memory or a file that the caller is about to give up
            for ended in endings:
                ended.wait()
    if errors:
        raise errors[0]


class Background:
    """One job at a time off the calling thread, whose error is never dropped."""

    def __init__(self) -> None:
        # An event, since a `Thread.join` that Ctrl-C has interrupted returns early ever after.
        self._idle = threading.Event()
        self._idle.set()
        self._error: BaseException | None = None

    @property
    def failed(self) -> bool:
        """Whether `wait` has an error to raise."""
        return self._error is not None

    @property
    def busy(self) -> bool:
        """Whether the job is still running."""
        return not self._idle.is_set()

    def start(self, job: Task) -> None:
        """Start `job`. The interpreter does not exit before it ends."""
        jobs = [job]  # popped, so that the job's memory is freed before `wait` returns
        del job
        has_started = threading.Event()

        def run() -> None:
            try:
                has_started.wait(_HEAD_START_S)  # or it would hold the GIL while the caller waits
                jobs.pop()()
            except BaseException as error:
                fail_at_exit(self, True)
                self._error = error
                log.error("A background save failed: %s", error)
            finally:
                self._idle.set()

        self._idle.clear()
        is_running = try_to_start(run, "ckptmgr-save", daemon=False)
        has_started.set()
        if not is_running:
            run()

    def wait(self) -> None:
        """Wait for the job, and raise its error once."""
        self._idle.wait()
        error = self._error
        self._error = None
        if error is not None:
            fail_at_exit(self, False)
            raise error


_unreported: dict[object, int] = {}  # with the process id, since forked children inherit it


@cache
def _check_at_a_workers_exit(pid: int) -> None:
    """A process that `multiprocessing` forked runs no `atexit` functions, only its finalizers."""

    def check_last() -> None:
        threading.main_thread().join()
        for thread in iter(_another_of_ours, None):
            thread.join()
        _fail_if_unreported()

    if multiprocessing.parent_process() is not None:
        start = partial(try_to_start, check_last, "ckptmgr-exit")
        multiprocessing.util.Finalize(None, start, exitpriority=0)


def _another_of_ours() -> threading.Thread | None:
    """Return a thread of ckptmgr's that holds up the exit, other than the calling one."""
    for thread in threading.enumerate():
        is_ours = thread.name.startswith("ckptmgr")
        if is_ours and not thread.daemon and thread is not threading.current_thread():
            return thread
    return None


@atexit.register
def _fail_if_unreported() -> None:
    if os.getpid() in _unreported.values():
        log.error("Exiting with status 1, because the last checkpoint was not saved or mirrored.")
        logging.shutdown()
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(1)  # sys.exit cannot change the status from here
