"""The keys that one group of ranks holds its rounds under, and how the ranks find them."""

import pickle
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import TYPE_CHECKING

from ckptmgr.distributed import failures
from ckptmgr.distributed.failures import Label
from ckptmgr.distributed.heartbeat import Heartbeat
from ckptmgr.distributed.keyvalues import Courier, KeyValues, scoped
from ckptmgr.distributed.rounds import Attendance, Patience, Round, pause_s

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store


class Channel:
    """One rank's end of the channel. Every rank must hold the same rounds in the same order."""

    def __init__(self, store: "Store", rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.rounds = 0
        self.store = scoped("ckptmgr", store)
        """torch's key-value store, under this channel's prefix. Its requests have no timeout."""
        self._courier = Courier()
        self._is_connected = False
        self._token = secrets.token_hex(8)

    def fork(self, name: str) -> "Channel":
        """Return a channel with rounds of its own. Every rank must ask after the same round."""
        fork = Channel(scoped(f"{name}/{self.rounds}", self.store), self.rank, self.size)
        fork._courier = self._courier
        fork._is_connected = True
        return fork

    def keys(self, timeout_s: Callable[[], float]) -> KeyValues:
        """Return this channel's keys, for requests that end within a timeout."""
        return KeyValues(self.store, self._courier, timeout_s)

    def connect(self, label: Label, patience: Patience) -> None:
        """Agree on a fresh prefix, since the key-value store may have served a launch that died."""
        if self._is_connected:
            return
        lobby = self.keys(patience.timeout_s)
        with failures.reporting_unreachable(self.rank, label):
            if self.rank == 0:
                session = self._welcome_all(lobby, label, patience)
            else:
                session = self._join(lobby, label, patience)
        self.store = scoped(session, self.store)
        self._is_connected = True

    @contextmanager
    def attending(
        self, patience: Patience, *, all_have_arrived: bool = False
    ) -> Iterator[Attendance]:
        """Enclose the rounds of one call, with a heartbeat."""
        keys = self.keys(patience.timeout_s)
        heartbeat = Heartbeat(
            keys,
            self.rank,
            self.size,
            self.rounds,
            patience.timeout_s,
            all_have_arrived=all_have_arrived,
        )
        with heartbeat.beating():
            yield Attendance(self.rank, self.size, keys, heartbeat, patience)

    def next_round(self, attendance: Attendance, label: Label) -> Round:
        """Return the next round, which the caller must hold or withdraw from."""
        self.rounds += 1
        return Round(attendance, self.rounds, label)

    def _welcome_all(self, lobby: KeyValues, label: Label, patience: Patience) -> str:
        """Answer each rank's token with rank 0's, until each has used it. Return that token."""
        session = self._token
        missing = list(range(1, self.size))
        announced = None
        since = monotonic()
        while True:
            have_joined = lobby.has_each([f"{session}/joined/{rank}" for rank in missing])
            missing = [rank for rank, has in zip(missing, have_joined, strict=True) if not has]
            if missing != announced:
                lobby.set(f"{session}/missing", pickle.dumps(missing))
                announced = missing
            if not missing:
                return session
            waited_s = monotonic() - since
            if waited_s > patience.timeout_s():
                raise failures.never_came(missing, label, patience.timeout_s())
            self._welcome(lobby, missing)
            patience.sleep(pause_s(waited_s, 1))

    def _welcome(self, lobby: KeyValues, ranks: list[int]) -> None:
        keys = [f"hello/{rank}" for rank in ranks]
        said = [key for key, is_set in zip(keys, lobby.has_each(keys), strict=True) if is_set]
        if not said:
            return
        for token in lobby.get_all(said):
            lobby.set_once(f"welcome/{token.decode()}", self._token.encode())

    def _join(self, lobby: KeyValues, label: Label, patience: Patience) -> str:
        """Ask for rank 0's token, and return it once every rank has it."""
        lobby.set(f"hello/{self.rank}", self._token.encode())
        session = None
        missing = [0]
        since = monotonic()
        while True:
            if session is None:
                session = self._accept_welcome(lobby)
            if session is not None:
                (announced,) = lobby.get_all([f"{session}/missing"])
                missing = pickle.loads(announced)
                if not missing:
                    return session
            waited_s = monotonic() - since
            if waited_s > patience.timeout_s():
                # If it is only this rank that rank 0 still misses, rank 0 has stopped looking.
                others = [rank for rank in missing if rank != self.rank]
                raise failures.never_came(others or [0], label, patience.timeout_s())
            patience.sleep(pause_s(waited_s, self.size))

    def _accept_welcome(self, lobby: KeyValues) -> str | None:
        welcome = lobby.get(f"welcome/{self._token}")
        if welcome is None:
            return None
        session = welcome.decode()
        lobby.set(f"{session}/joined/{self.rank}", b"")
        return session
