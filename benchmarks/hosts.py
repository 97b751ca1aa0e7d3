"""Ranks on separate hosts, whose own network is slow and whose shared disk is fast."""

import shutil
import sys
import warnings
from contextlib import contextmanager
from time import perf_counter

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from benchmarks import workloads
from benchmarks.measure import Results, rounds
from ckptmgr import CheckpointManager, Keep
from tests.distributed.launch import launch
from tests.hosts import can_make_hosts, hosts, launch_on, traffic

LINK_BYTES_PER_S = 25e6
COUNTS = (2, 4, 8)
LAYOUTS = ("FSDP2", "DDP")
LAYERS = 16
WIDTH = 2048
STATE_BYTES = LAYERS * WIDTH**2 * 4
ALL = 'ckptmgr, write_on="all"'
MAIN = "ckptmgr, the default"
SHARDS = "ckptmgr, sharded=True"
DCP = "DCP's async_save"
BLOCKED = "Blocked"
DURABLE = "Durable"
RESUME = "Resume"


def task(action, layout, count):
    return f"{action}, {layout} on {count} hosts"


def limit_s(action, layout, count, name):
    """Return how long the busiest link needs for what must cross it. None if nothing must."""
    all_but_a_share = STATE_BYTES * (count - 1) / count / LINK_BYTES_PER_S
    if layout == "FSDP2":
        return {ALL: all_but_a_share / count, MAIN: all_but_a_share}.get(name)
    if action == RESUME:
        return STATE_BYTES / LINK_BYTES_PER_S if name == MAIN else all_but_a_share
    return all_but_a_share if name == MAIN else None


class Ours:
    def __init__(self, model, folder, **policy):
        self.manager = CheckpointManager(
            folder, model=model, async_save=True, keep=Keep(last=1), **policy
        )
        self.number = self.manager.resume()

    def start(self):
        self.manager.save(self.number)
        self.number += 1

    def wait(self):
        self.manager.wait()

    def load(self):
        self.manager.resume()


class Dcp:
    def __init__(self, model, folder):
        self.model = model
        self.folder = folder
        self.group = dist.new_group(backend="gloo")
        self.stager = DefaultStager(StagingOptions(False, False, False, False))

    def start(self):
        state = get_model_state_dict(self.model)
        self.saving = dcp.async_save(
            state, checkpoint_id=self.folder, process_group=self.group, async_stager=self.stager
        )

    def wait(self):
        getattr(self.saving, "upload_completion", self.saving).result()

    def load(self):
        dcp.load(state := get_model_state_dict(self.model), checkpoint_id=self.folder)
        set_model_state_dict(self.model, state)


CONTENDERS = {
    ALL: lambda *given: Ours(*given, write_on="all"),
    MAIN: Ours,
    SHARDS: lambda *given: Ours(*given, sharded=True),
    DCP: Dcp,
}


def build(layout):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    if layout == "DDP":
        return DistributedDataParallel(model, init_sync=False, gradient_as_bucket_view=True)
    return fully_shard(model)


def on_host(rank, root, layout, repeats):
    warnings.simplefilter("ignore")  # DCP's, about writing over a checkpoint
    results = Results()
    model = build(layout)
    count = dist.get_world_size()
    probe = [*model.parameters()][-1].detach()
    probe = probe.to_local() if layout == "FSDP2" else probe
    expected = probe.clone()
    contenders = {n: make(model, root / str(at)) for at, (n, make) in enumerate(CONTENDERS.items())}

    @contextmanager
    def timing(action, name):
        dist.barrier()
        before = traffic()
        start = perf_counter()
        yield start
        seconds = perf_counter() - start
        moved = max(now - then for then, now in zip(before, traffic(), strict=True))
        results.add(task(action, layout, count), name, seconds=seconds, moved=moved)

    for name, contender in rounds(contenders, repeats):
        contender.start()  # a resume frees a manager's buffers, and this gets them ready again
        contender.wait()
        with timing(DURABLE, name) as start:
            contender.start()
            results.add(task(BLOCKED, layout, count), name, seconds=perf_counter() - start)
            contender.wait()
        probe.zero_()
        with timing(RESUME, name):
            contender.load()
        assert probe.equal(expected), f"{name} did not load"
    return results.plain()


def separate_hosts(results, root, repeats, counts=COUNTS, layouts=LAYOUTS):
    """The links make each round slow, so there are at most three."""
    if not can_make_hosts():
        print(
            "Skipped: it needs iproute2, and the right to make network namespaces.", file=sys.stderr
        )
        return
    for layout in layouts:
        for count in counts:
            with hosts(count, LINK_BYTES_PER_S) as names:
                arguments = root / "run", layout, min(repeats, 3)
                results.add_ranks(launch_on(names, on_host, *arguments, limit_s=1800))
            shutil.rmtree(root / "run")


STOCK_DDP = "Blocked by a background save of stock DDP state, on 2 ranks"


def pause_under_ddp(rank, root, repeats):
    results = Results()
    torch.manual_seed(0)
    state = workloads.State(DistributedDataParallel(workloads.blocks(24, 4_000_000)), ema=False)
    with state.manager(root, async_save=True, keep=Keep(last=1)) as manager:
        manager.save(manager.resume())
        for number in range(1, repeats + 1):
            manager.wait()
            with results.timing(STOCK_DDP, MAIN, ready=dist.barrier):
                manager.save(number)
    overhead = manager.checkpoints()[-1].size / state.size - 1
    results.add(STOCK_DDP, MAIN, overhead=overhead)
    return results.plain()


def stock_ddp(results, root, repeats):
    """Here the two ranks share one host."""
    results.add_ranks(launch(pause_under_ddp, root, 2 * repeats, limit_s=600))
