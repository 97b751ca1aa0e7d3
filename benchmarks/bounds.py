"""What a save or load costs beyond its bytes: memory on each rank, rounds, and Python's time."""

import resource
import shutil
from collections import deque
from functools import partial

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks import workloads
from benchmarks.contenders import OURS
from benchmarks.measure import Results, memory, rounds
from ckptmgr import CheckpointManager
from ckptmgr.distributed import Coordinator
from tests.distributed.launch import MODES, launch

IDLE_RANK = "Load of 2 GB, on a rank that does not read"
LIMITED = "Resume of 2 GB with room for 0.3 GB more"
INTS = "Resume of a million ints"
SOURCES = ("resume", "init_from under FSDP2", "torch.save's file under FSDP2")

BUFFER_BYTES = 500_000_000
BUFFERS = ("plain", "stepped", "reversed", "byte-swapped", "memory-mapped", "read-only", "bytes")
REPLACED = ("read-only", "bytes")
BUFFER_SAVES = {False: "Blocking save of a buffer", True: "Background save of a buffer"}
BUFFER_LOAD = "Resume of a buffer, on a rank that does not read"
TRANSITIONS = (10_000, 100_000)


def load_without_reading(rank, root, source):
    results = Results()
    resuming = []
    if source == "resume":
        manager = workloads.gpt2().manager(root / "run")
    else:
        model = torch.nn.Sequential(workloads.blocks(50, 10_000_000))
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        is_warm_start = source.startswith("init_from")
        init_from = root / "weights.safetensors" if is_warm_start else None
        manager = CheckpointManager(root / "new", model=model, init_from=init_from)
        resuming = [] if is_warm_start else [root / "foreign.pth"]
    with results.timing(IDLE_RANK, source, ready=dist.barrier):
        manager.resume(*resuming)
    return results.plain()


def load_under_a_limit(rank, root):
    results = Results()
    manager = workloads.gpt2().manager(root / "run")
    limit = memory("VmData") + 300_000_000
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    with results.timing(LIMITED, OURS):
        assert manager.resume() == 1
    return results.plain()


def memory_bounds(results, root, repeats):
    workloads.gpt2().manager(root / "run").save(0)
    weights = torch.nn.Sequential(workloads.blocks(50, 10_000_000)).state_dict()
    safetensors.torch.save_file(weights, root / "weights.safetensors")
    torch.save({"model": weights, "epoch": 0}, root / "foreign.pth")
    del weights
    for source in SOURCES:
        results.add_ranks(launch(load_without_reading, root, source, limit_s=600)[1:])
    results.add_ranks(launch(load_under_a_limit, root, size=1, limit_s=600))


def count_rounds(rank, root):
    results = Results()
    names = []
    phase = Coordinator.phase
    Coordinator.phase = lambda *given, **more: (names.append(given[1]), phase(*given, **more))[1]
    model = fully_shard(torch.nn.Linear(200, 200), mesh=init_device_mesh("cpu", (2,)))
    for mode, policy in MODES.items():
        for async_save in (False, True):
            build = partial(CheckpointManager, root / f"{mode} {async_save}", model=model, **policy)
            (manager := build(async_save=async_save)).save(0)
            manager.wait()
            names.clear()
            manager.save(1)
            manager.close()
            results.add("rounds of a save", mode, count=len(names) - 1)  # the last is `close`'s
            names.clear()
            build().resume()
            results.add("rounds of a resume", mode, count=len(names))
    return results.plain()


def agreement(results, root, repeats):
    results.add_ranks(launch(count_rounds, root))


def plain_data(results, root, repeats):
    box = {"order": list(range(1_000_000))}
    CheckpointManager(root / "run", state={"box": box}).save(0)
    torch.save(box, root / "box.pth")
    contenders = {
        OURS: lambda into: CheckpointManager(root / "run", state={"box": into}).resume(),
        "torch.load": lambda into: into.update(torch.load(root / "box.pth")),
    }
    for name, load in rounds(contenders, repeats):
        with results.timing(INTS, name):
            load(loaded := {"order": []})
        assert loaded == box, f"{name} did not load"


def buffer_of(kind, value, path):
    """Return a buffer whose pages have all been touched, as those of one in use have."""
    shape = (BUFFER_BYTES // 4000, 1000)
    if kind == "bytes":
        return bytes([value]) * BUFFER_BYTES
    if kind == "stepped":
        return np.full((shape[0], 2000), value, np.float32)[:, ::2]
    if kind == "memory-mapped":
        array = np.memmap(path, np.float32, "w+", shape=shape)
        array[:] = value
        return array
    array = np.full(shape, value, ">f4" if kind == "byte-swapped" else np.float32)
    array.flags.writeable = kind != "read-only"
    return array[::-1] if kind == "reversed" else array


def resume_a_buffer(rank, root, kind):
    results = Results()
    box = {"buffer": buffer_of(kind, 2, root / f"mapped on rank {rank}")}
    built = box["buffer"]
    manager = CheckpointManager(root / "run", state={"box": box})
    with results.timing(BUFFER_LOAD, kind, ready=dist.barrier):
        manager.resume()
    assert (box["buffer"] is built) == (kind not in REPLACED)
    values = np.frombuffer(box["buffer"], np.uint8) if kind == "bytes" else box["buffer"]
    assert values.min() == values.max() == 1
    return results.plain()


def buffers(results, root, repeats):
    for kind in BUFFERS:
        box = {"buffer": buffer_of(kind, 1, root / "mapped")}
        for async_save, task in BUFFER_SAVES.items():
            shutil.rmtree(root / "run", ignore_errors=True)
            with results.timing(task, kind):
                manager = CheckpointManager(root / "run", state={"box": box}, async_save=async_save)
                manager.save(0)
                manager.close()
        del box, manager
        results.add_ranks(launch(resume_a_buffer, root, kind, limit_s=600)[1:])


def transitions_task(action, count):
    return f"{action} of {count:,} transitions"


def transitions(results, root, repeats):
    for count in TRANSITIONS:
        states = [np.full(8, step, np.float32) for step in range(count + 1)]
        replay = deque((states[at], at % 4, 1.0, states[at + 1], False) for at in range(count))
        folder = root / str(count)
        with results.timing(transitions_task("Save", count), OURS):
            CheckpointManager(folder, state={"replay": replay}).save(0)
        resumed = deque()
        with results.timing(transitions_task("Resume", count), OURS):
            CheckpointManager(folder, state={"replay": resumed}).resume()
        assert resumed[-2][3] is resumed[-1][0]
        assert resumed[-1][3][0] == count
