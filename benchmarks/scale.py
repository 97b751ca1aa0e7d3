"""Simulations of large jobs: the planners on tables, and many coordinators on a real store."""

import pickle
import socket
import threading
import time
from itertools import pairwise

import torch
import torch.distributed as dist

from ckptmgr.distributed.channel import Channel
from ckptmgr.distributed.failures import Label
from ckptmgr.distributed.rounds import Patience, Replies
from ckptmgr.index.boxes import Box
from ckptmgr.index.entries import Role, TensorEntry
from ckptmgr.loading.plan import ChunkEntry, plan_read
from ckptmgr.saving.plan import Layout, plan_write

PLANNED_RANKS, SIMULATED_RANKS = 1024, 256
PLANS, ROUNDS = "plans", "simulated rounds"
TENSORS, SIDE = 300, 4096  # 20 GB
WAIT_S = 10


def planners(results, root, repeats):
    whole, rows = Box.whole((SIDE, SIDE)), SIDE // PLANNED_RANKS
    own = [Box((rank * rows, 0), (rows, SIDE)) for rank in range(PLANNED_RANKS)]

    def note(name, plan):
        start = time.perf_counter()
        plans = plan()
        seconds, size = time.perf_counter() - start, sum(len(pickle.dumps(each)) for each in plans)
        results.add(PLANS, name, planning=seconds, sent=size)

    def write(mode, is_split):
        fields = torch.float32, whole.sizes, 4 * whole.numel, Role.TRAINED, mode == "sharded"
        entries = [TensorEntry(("model", f"layers.{n}.weight"), *fields) for n in range(TENSORS)]
        indexes = [dict.fromkeys(entries, (box,) if is_split else None) for box in own]
        layout = Layout(lambda size: 8 << 20, mode)
        return plan_write(entries, indexes, layout, {(entry, None) for entry in entries}).ranks

    def read(is_split):
        chunks = [
            ChunkEntry(("file", 4 * n + index), (n, index), box, torch.float32)
            for n in range(TENSORS)
            for index, box in enumerate(whole.slabs(4))
        ]
        needs = [({}, dict.fromkeys(range(TENSORS), (box if is_split else whole,))) for box in own]
        return plan_read(chunks, needs, range(PLANNED_RANKS))

    for layout, is_split in (("DDP", False), ("FSDP", True)):
        for mode in ("all", "sharded"):
            note(f"Save, {layout}, {mode}", lambda m=mode, s=is_split: write(m, s))
        note(f"Resume, {layout}, all", lambda s=is_split: read(s))


class Counted:
    """Counts the calls that reach a store."""

    def __init__(self, store, calls):
        self._store, self._calls = store, calls

    def __getattr__(self, name):
        self._calls.append(time.monotonic())
        return getattr(self._store, name)


def coordinators(results, root, repeats):
    """Each rank is a thread with a connection of its own. In the last round, rank 0 is busy."""
    listener = socket.create_server(("127.0.0.1", 0), backlog=SIMULATED_RANKS)
    address = listener.getsockname()
    options = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener.detach()}
    server, calls, marks = dist.TCPStore(*address, **options), [], []
    label, patience = Label("save(0)", "write"), Patience(lambda: 600)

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
