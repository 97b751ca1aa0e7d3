"""Requests to the process group's key-value store that end, even if its host is frozen.

No timeout of torch's applies to a request that the host has accepted and never answers. So a
thread of our own makes each request, and the caller waits for that thread.
"""

import threading
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING, TypeVar

import torch.distributed as dist

from ckptmgr.threads import Task, try_to_start

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

R = TypeVar("R")

_LOOK_S = 0.2
_IDLE_S = 1.0


class Unreachable(Exception):
    """The key-value store gave no answer."""


class Lost(Unreachable):
    """A request failed, as it does once the host of the key-value store has exited."""


class Unanswered(Unreachable):
    """A request has been open for `timeout_s`."""

    def __init__(self, address: str, timeout_s: float) -> None:
        super().__init__(address)
        self.address = address
        self.timeout_s = timeout_s


class Courier:
    """Makes one connection's requests in order, on a thread that ends when there are none."""

    def __init__(self) -> None:
        self._requests: SimpleQueue[Task] = SimpleQueue()
        self._lock = threading.Lock()
        self._is_running = False
        self._busy_since: float | None = None

    @property
    def busy_s(self) -> float:
        """How long the open request has gone unanswered, whoever made it."""
        since = self._busy_since
        return 0.0 if since is None else monotonic() - since

    def submit(self, request: Task) -> None:
        """Have `request` run after those before it. It must not raise."""
        with self._lock:
            if not self._is_running:
                self._is_running = try_to_start(self._run, "ckptmgr-keys", daemon=True)
            if self._is_running:
                self._requests.put(request)
                return
        request()

    def _run(self) -> None:
        while True:
            try:
                self._run_next()
            except Empty:
                with self._lock:
                    if self._requests.empty():
                        self._is_running = False
                        return

    def _run_next(self) -> None:
        request = self._requests.get(timeout=_IDLE_S)
        self._busy_since = monotonic()
        request()
        self._busy_since = None


class KeyValues:
    """A key-value store whose every method returns, or raises `Unreachable`, within a timeout.

    Nothing here writes in order to read, since a `FileStore` keeps every write in its file.
    """

    def __init__(self, store: "Store", courier: Courier, timeout_s: Callable[[], float]) -> None:
        self._store = store
        self._courier = courier
        self._timeout_s = timeout_s

    def within(self, timeout_s: Callable[[], float]) -> "KeyValues":
        """Return the same keys under another timeout."""
        return KeyValues(self._store, self._courier, timeout_s)

    def has_all(self, keys: Sequence[str]) -> bool:
        """Tell whether every key is set."""
        return self._ask(lambda: self._store.check(list(keys)))

    def has_each(self, keys: Sequence[str]) -> list[bool]:
        """Tell, for each key, whether it is set."""
        return self._ask(lambda: [self._store.check([key]) for key in keys])

    def get(self, key: str) -> bytes | None:
        """Return a key's value, or None if it is not set.

        It never waits for the key, since that would keep the heartbeat off the connection.
        """

        def request() -> bytes | None:
            if self._store.check([key]):
                return self._store.get(key)
            return None

        return self._ask(request)

    def get_all(self, keys: Sequence[str]) -> list[bytes]:
        """Return the values of keys that are known to be set."""
        return self._ask(lambda: self._store.multi_get(list(keys)))

    def set(self, key: str, value: bytes) -> None:
        """Set a key."""
        self._ask(lambda: self._store.set(key, value))  # type: ignore[arg-type]

    def set_once(self, key: str, value: bytes) -> bytes:
        """Set a key unless it is set, and return the value that it now has."""
        return self._ask(lambda: self._store.compare_set(key, "", value))  # type: ignore[arg-type]

    def count(self, key: str) -> int:
        """Add one to a counter, and return its new value."""
        return self._ask(lambda: self._store.add(key, 1))

    def delete(self, keys: Sequence[str]) -> None:
        """Delete those of the keys that are set."""
        self._ask(lambda: [self._store.delete_key(key) for key in keys])

    def check_alive(self) -> None:
        """Raise `Unanswered` if any thread's request has been open too long. It makes none."""
        timeout_s = self._timeout_s()
        if self._courier.busy_s > timeout_s:
            raise Unanswered(_address(self._store), timeout_s)

    def _ask(self, request: Callable[[], R]) -> R:
        answers: SimpleQueue[R | Exception] = SimpleQueue()

        def run() -> None:
            try:
                answers.put(request())
            except Exception as error:
                answers.put(error)

        self._courier.submit(run)
        while True:
            try:
                answer = answers.get(timeout=_LOOK_S)
                break
            except Empty:
                self.check_alive()
        if isinstance(answer, Exception):
            raise Lost(str(answer)) from answer
        return answer


def scoped(prefix: str, store: "Store") -> "Store":
    """Return the part of a key-value store that lies under a prefix."""
    return dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]


def _address(store: "Store") -> str:
    while isinstance(store, dist.PrefixStore):  # type: ignore[attr-defined]
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):  # type: ignore[attr-defined]
        return f"{store.host}:{store.port}"
    return str(getattr(store, "path", type(store).__name__))
