"""A loopback proxy that slows its connections down, and counts their bytes."""

import socket
import threading
import time
from contextlib import contextmanager, suppress

from tests.distributed.launch import CONTEXT

_BLOCK = 256 << 10


class _Pace:
    """Holds the bytes of whoever shares it to a rate."""

    def __init__(self, bytes_per_s):
        self._bytes_per_s = bytes_per_s
        self._due = 0.0
        self._lock = threading.Lock()

    def carry(self, count, delay_s):
        with self._lock:
            # A sender that was late may catch up by one block.
            earliest = time.monotonic() + (delay_s or -_BLOCK / self._bytes_per_s)
            due = self._due = max(self._due, earliest) + count / self._bytes_per_s
        time.sleep(max(due - time.monotonic(), 0))


def _pump(source, target, turn, delay_s, pace, counter):
    buffer = memoryview(bytearray(_BLOCK))
    with suppress(OSError):
        while count := source.recv_into(buffer):
            # A request or a reply that begins must first get across.
            is_first = turn[0] is not source
            turn[0] = source
            pace.carry(count, delay_s * is_first)
            target.sendall(buffer[:count])
            with counter.get_lock():
                counter.value += count
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def _serve(listener, port, delay_s, bytes_per_s, is_shared, counters):
    paces = [_Pace(bytes_per_s), _Pace(bytes_per_s)]
    while True:
        client = listener.accept()[0]
        server = socket.create_connection(("127.0.0.1", port))
        turn = [None]
        paces = paces if is_shared else [_Pace(bytes_per_s), _Pace(bytes_per_s)]
        for ends, pace, counter in zip(
            [(client, server), (server, client)], paces, counters, strict=True
        ):
            ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            arguments = *ends, turn, delay_s, pace, counter
            threading.Thread(target=_pump, args=arguments, daemon=True).start()


@contextmanager
def _running(endpoint, delay_s, bytes_per_s, is_shared):
    counters = [CONTEXT.Value("q"), CONTEXT.Value("q")]
    port = int(endpoint.rpartition(":")[2])
    with socket.create_server(("127.0.0.1", 0), backlog=64) as listener:
        arguments = listener, port, delay_s, bytes_per_s, is_shared, counters
        process = CONTEXT.Process(target=_serve, args=arguments, daemon=True)
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", *counters
        finally:
            process.kill()
            process.join()


@contextmanager
def proxy(endpoint, round_trip_s=0.0, bytes_per_s=float("inf")):
    """Limit each connection. Yield the proxy's endpoint, and a counter of the bytes sent."""
    with _running(endpoint, round_trip_s / 2, bytes_per_s, is_shared=False) as (address, sent, _):
        yield address, sent


@contextmanager
def link(endpoint, bytes_per_s):
    """Limit all connections together. Yield the endpoint, and a counter of the bytes received."""
    with _running(endpoint, 0.0, bytes_per_s, is_shared=True) as (address, _, received):
        yield address, received
