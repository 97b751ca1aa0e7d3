"""Times saves from a GPU and resumes onto it, beside DCP and torch.save. Prints Markdown."""

import argparse
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import BlockingAsyncStager

from benchmarks.measure import evict, fsync
from ckptmgr import CheckpointManager

COPY = "one pinned copy"
OURS = "ckptmgr, background save"
DCP = "DCP, async_save"
SAVE = "torch.save and fsync"
RESUME = "ckptmgr, verified resume"
LOAD = "torch.load"
FROZEN = "ckptmgr, a save that leaves it all out as frozen"


class CachedWriter(dcp.FileSystemWriter):
    """Stages into memory that an earlier save has pinned, which is DCP at its best."""

    def __init__(self, path, stager):
        super().__init__(path)
        self.stage = stager.stage


def mixed_sizes(size, count, device):
    """Return a module in which one tensor in ten is large, and the rest are like biases."""
    shares = [1000 if index % 10 == 0 else 1 + index % 10 for index in range(count)]
    lengths = (max(size // 4 * share // sum(shares), 1) for share in shares)
    return torch.nn.ParameterList(torch.rand(length, device=device) for length in lengths)


def measure(model, device, root, repeats):
    """Return each task's seconds, and the most device memory that it added."""
    is_cuda = device.type == "cuda"
    seconds = defaultdict(list)
    extra = defaultdict(int)

    @contextmanager
    def timing(name):
        if is_cuda:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
        started = time.perf_counter()
        yield
        if is_cuda:
            torch.cuda.synchronize()
            extra[name] = max(extra[name], torch.cuda.max_memory_allocated() - before)
        seconds[name].append(time.perf_counter() - started)

    flat = torch.cat([tensor.detach() for tensor in model])
    pinned = torch.empty(flat.shape, device="cpu", pin_memory=is_cuda)
    stager = BlockingAsyncStager(cache_staged_state_dict=is_cuda)
    with CheckpointManager(root / "ours", model=model, async_save=True) as manager:
        for number in range(repeats + 1):
            with timing(COPY):
                pinned.copy_(flat, non_blocking=True)
            with timing(OURS):
                manager.save(0, name="timed")
            manager.wait()
            with warnings.catch_warnings(action="ignore"):  # that it has no process group
                with timing(DCP):
                    writer = CachedWriter(root / f"dcp-{number}", stager)
                    pending = dcp.async_save(model.state_dict(), storage_writer=writer)
                pending.result()
            with timing(SAVE):
                torch.save(model.state_dict(), root / "plain")
                fsync(root / "plain")
        manager.save(0)
    for _ in range(repeats + 1):
        evict(root)
        with CheckpointManager(root / "ours", model=model) as manager, timing(RESUME):
            manager.resume(0)
        with timing(LOAD):
            model.load_state_dict(torch.load(root / "plain", map_location="cpu"))
    model.requires_grad_(False)
    with CheckpointManager(root / "frozen", model=model, skip_frozen=True) as manager:
        for number in range(repeats + 1):
            with timing(FROZEN):
                manager.save(number)
    # The first round is each contender's warm-up.
    return {name: statistics.median(each[1:]) for name, each in seconds.items()}, extra


def table(seconds, extra):
    yield from ("| Task | Training blocked, ms | Extra device MiB |", "|---|---|---|")
    for name, value in seconds.items():
        added = f"{extra[name] / 2**20:.1f}" if extra else "n/a"
        yield f"| {name} | {1000 * value:.1f} | {added} |"
    yield from ("", "| Target | Measured | At most | Outcome |", "|---|---|---|---|")
    targets = [
        (f"{first} / {second}", seconds[first] / seconds[second], most)
        for first, second, most in [(OURS, COPY, 1.3), (OURS, DCP, 1), (RESUME, LOAD, 1)]
    ]
    if extra:
        targets.append(("ckptmgr, extra device bytes", max(extra[OURS], extra[RESUME]), 0))
    for name, value, most in targets:
        yield f"| {name} | {value:.2f} | {most} | {'met' if value <= most else 'missed'} |"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--mib", type=int, default=1024, help="the size of the state")
    parser.add_argument("--tensors", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", default=".", help="a folder on the disk to measure")
    options = parser.parse_args(arguments)
    device = torch.device(options.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.exit(1, "torch sees no CUDA GPU. To try the code without one, pass --device cpu.\n")
    model = mixed_sizes(options.mib << 20, options.tensors, device)
    with tempfile.TemporaryDirectory(dir=options.folder) as root:
        rows = table(*measure(model, device, Path(root), options.repeats))
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{name}, torch {torch.__version__}, {options.mib} MiB in {options.tensors} tensors\n")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
