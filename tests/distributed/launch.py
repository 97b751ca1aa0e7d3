"""Runs a function on real processes in a real process group."""

import logging
import multiprocessing
import os
import queue
import socket
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

from ckptmgr.distributed import routes, steps
from ckptmgr.index import boxes
from ckptmgr.storage import local
from tests import second_device

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["ckptmgr.manager", "torch._dynamo", "tests.distributed.layouts", "pytest"]
)


MODES = {"main": {}, "all": {"write_on": "all"}, "sharded": {"sharded": True}}


def in_small_pieces():
    """Have a tiny model cross the bounds of chunks, slabs and buckets."""
    steps.STEP_BYTES = 30_000
    steps.BUCKET_BYTES = 2500
    boxes._SLAB_BYTES = 3000
    local.LocalFolder.chunk_size = lambda self, size: 8192


def through_a_relay(has_links=False):
    """Move bytes as under NCCL, with the CPU in the GPU's place."""
    routes.needs_relay = lambda group: True
    routes.relay_device = lambda group, own: torch.device("cpu")
    if not has_links:
        routes.Links._try_to_connect = lambda self, coordinator: "no route to host"


def collect_warnings():
    """Return a list that receives this process's warnings."""
    said, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("ckptmgr").addHandler(handler)
    return said


def collect_codes():
    """Return a list that receives the codes of this process's warnings."""
    said, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: said.append(getattr(record, "code", record.getMessage()))
    logging.getLogger("ckptmgr").addHandler(handler)
    return said


def _main(function, arguments, rank, size, port, backend, default_device, results):
    try:
        torch.set_num_threads(1)
        if default_device == second_device.NAME:
            second_device.install()
        if default_device != "cpu":
            torch.set_default_device(default_device)
        if os.path.exists("/sys/class/net/lo"):
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = dist.TCPStore("127.0.0.1", port)
        limit = timedelta(seconds=60)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
        results.put((rank, function(rank, *arguments), None))
    except BaseException:
        results.put((rank, None, traceback.format_exc()))
    results.close()
    results.join_thread()
    multiprocessing.Event().wait(120)  # until it is ended, so that no peer sees it leave early


def launch(function, *arguments, size=2, backend="gloo", survivors=None, limit_s=120):
    """Return `function(rank, *arguments)` of each rank that survives."""
    listener = socket.create_server(("127.0.0.1", 0))  # left to itself, it listens everywhere
    address, options = listener.getsockname(), {"is_master": True, "wait_for_workers": False}
    store = dist.TCPStore(*address, **options, master_listen_fd=listener.detach())
    results, values = CONTEXT.Queue(), {}
    common = size, store.port, backend, torch.get_default_device().type, results
    processes = [
        CONTEXT.Process(target=_main, args=(function, arguments, rank, *common))
        for rank in range(size)
    ]
    try:
        for process in processes:
            process.start()
        while len(values) < (survivors or size):
            rank, values[rank], failure = results.get(timeout=limit_s)
            assert failure is None, f"On rank {rank}:\n{failure}"
    except queue.Empty:
        raise AssertionError(f"Only ranks {sorted(values)} finished.") from None
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [values[rank] for rank in sorted(values)]
