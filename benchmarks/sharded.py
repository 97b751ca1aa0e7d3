"""FSDP2 on two processes: `sharded=True` beside DCP's own writer and reader."""

import shutil
from contextlib import contextmanager

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks import workloads
from benchmarks.contenders import OURS
from benchmarks.measure import Results, evict, rounds, settle, warm_free_memory
from tests.distributed.launch import launch

RANKS = 2
DCP = "DCP"
ONE_FILE = "ckptmgr, one file"
SAVE = "FSDP2 save"
LOAD = "FSDP2 load"
BLOCKED = "FSDP2 blocked by a background save"


class Ours:
    def __init__(self, state, folder, sharded=True):
        self.manager = state.manager(folder, sharded=sharded)

    def save(self):
        self.manager.save(0)

    def load(self):
        self.manager.resume()


class Dcp:
    def __init__(self, state, folder):
        self.state = state
        self.folder = folder

    def tensors(self):
        model, optimizer = get_state_dict(self.state.model, self.state.optimizer)
        return {"model": model, "optimizer": optimizer}

    def save(self):
        dcp.save(self.tensors(), storage_writer=dcp.FileSystemWriter(self.folder))

    def load(self):
        dcp.load(tensors := self.tensors(), checkpoint_id=self.folder)
        parts = {"model_state_dict": tensors["model"], "optim_state_dict": tensors["optimizer"]}
        set_state_dict(self.state.model, self.state.optimizer, **parts)


CONTENDERS = {OURS: Ours, DCP: Dcp, ONE_FILE: lambda *given: Ours(*given, sharded=False)}


def on_rank(rank, root, repeats):
    model = workloads.Gpt2()
    results = Results()
    for part in (*model.blocks, model):
        fully_shard(part, mesh=init_device_mesh("cpu", (RANKS,)))
    state = workloads.State(model, ema=False)
    results.add("sizes", "FSDP2 share", bytes=state.size / RANKS)

    @contextmanager
    def timing(task, name):
        settle()
        warm_free_memory(2.2 * state.size / RANKS)
        with results.timing(task, name, ready=dist.barrier):
            yield
            dist.barrier()

    def clear():
        dist.barrier()
        if rank == 0:
            shutil.rmtree(root / "run")
        dist.barrier()

    for name, contender in rounds(CONTENDERS, repeats):
        with timing(SAVE, name):
            contender(state, root / "run").save()
        evict(root / "run")
        probe = state.trained[-1].detach().to_local()
        expected = probe.clone()
        probe.zero_()
        with timing(LOAD, name):
            contender(state, root / "run").load()
        assert probe.equal(expected), f"{name} did not load"
        clear()

    with state.manager(root / "run", sharded=True, async_save=True) as manager:
        for number in range(repeats + 1):
            # The first save is not counted: it pays for the buffer that the others reuse.
            with timing(BLOCKED if number else "first", OURS):
                manager.save(0)
            manager.wait()
    results.samples.pop("first")
    return results.plain()


def sharded(results, root, repeats):
    results.add_ranks(launch(on_rank, root, repeats, size=RANKS, limit_s=3600))
