"""A simulation of a large job's rounds: many coordinators on a real key-value store."""

import socket
import threading
import time
from itertools import pairwise

import torch.distributed as dist

from ckptmgr.distributed.channel import Channel
from ckptmgr.distributed.failures import Label
from ckptmgr.distributed.rounds import Patience, Replies

SIMULATED_RANKS = 256
ROUNDS = "simulated rounds"
WAIT_S = 10


class Counted:
    """Counts the calls that reach a store."""

    def __init__(self, store, calls):
        self._store = store
        self._calls = calls

    def __getattr__(self, name):
        self._calls.append(time.monotonic())
        return getattr(self._store, name)


def coordinators(results, root, repeats):
    """Each rank is a thread with a connection of its own. In the last round, rank 0 is busy."""
    listener = socket.create_server(("127.0.0.1", 0), backlog=SIMULATED_RANKS)
    address = listener.getsockname()
    options = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener.detach()}
    server = dist.TCPStore(*address, **options)
    calls = []
    marks = []
    label = Label("save(0)", "write")
    patience = Patience(lambda: 600)

    def run(rank):
        channel = Channel(dist.TCPStore("127.0.0.1", server.port), rank, SIMULATED_RANKS)
        channel.connect(label, patience)
        channel.store = Counted(channel.store, calls)
        with channel.attending(patience) as attendance:
            for index in range(repeats + 2):
                if rank == 0:
                    marks.append(time.monotonic())
                    time.sleep(WAIT_S * (index > repeats))
                one = channel.next_round(attendance, label)
                one.hold(rank, None, lambda posts: Replies(sum(posts)))

    threads = [threading.Thread(target=run, args=[rank]) for rank in range(SIMULATED_RANKS)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for start, end in pairwise(marks[1:]):
        count = sum(start <= moment < end for moment in calls)
        results.add(ROUNDS, "round", duration=end - start, calls=count)
    waiting = sum(marks[-1] + WAIT_S / 2 <= moment < marks[-1] + WAIT_S for moment in calls)
    results.add(ROUNDS, "waiting", calls=waiting / (WAIT_S / 2))
