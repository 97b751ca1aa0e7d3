"""A loopback proxy that gives each connection a far-away link, and counts the bytes sent."""

import multiprocessing
import socket
import threading
import time
from contextlib import contextmanager, suppress

_BLOCK = 256 << 10


def _pump(source, target, turn, delay_s, bytes_per_s, counter):
    buffer, due = memoryview(bytearray(_BLOCK)), 0.0
    with suppress(OSError):
        while count := source.recv_into(buffer):
            if turn[0] is not source:  # a request or a reply begins, and must first get across
                turn[0], due = source, time.monotonic() + delay_s
            due = max(due, time.monotonic() - _BLOCK / bytes_per_s) + count / bytes_per_s
            time.sleep(max(due - time.monotonic(), 0))
            target.sendall(buffer[:count])
            if counter is not None:
                with counter.get_lock():
                    counter.value += count
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def _serve(listener, port, delay_s, bytes_per_s, sent):
    while True:
        client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        turn = [None]
        for source, target, counter in ((client, server, sent), (server, client, None)):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            arguments = source, target, turn, delay_s, bytes_per_s, counter
            threading.Thread(target=_pump, args=arguments, daemon=True).start()


@contextmanager
def proxy(endpoint, round_trip_s=0.0, bytes_per_s=float("inf")):
    """Yield the proxy's endpoint, and a counter of the bytes that clients have sent."""
    context = multiprocessing.get_context("spawn")
    sent, port = context.Value("q"), int(endpoint.rpartition(":")[2])
    with socket.create_server(("127.0.0.1", 0), backlog=64) as listener:
        arguments = listener, port, round_trip_s / 2, bytes_per_s, sent
        process = context.Process(target=_serve, args=arguments, daemon=True)
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", sent
        finally:
            process.kill()
            process.join()
