"""The trials on local disk."""

import compileall
import shutil
import statistics
import subprocess
import sys
import time
import timeit
from itertools import count
from pathlib import Path

import torch

import ckptmgr
from benchmarks import workloads
from benchmarks.contenders import BACKGROUND, BLOCKING, COPY, OURS, RAW, OursInBackground
from benchmarks.measure import evict, memory, rounds, settle
from ckptmgr import Every, Keep


def save_and_load(results, label, state, name, folder):
    save, load = BLOCKING[name]
    folder.mkdir()
    room = min(2.2 * state.size, state.size + 2.5e9)  # for the page cache and a copy
    with results.timing(f"Save, {label}", name, room):
        save(state, folder)
    evict(folder)
    probe = state.trained[-1].detach()
    expected = probe.clone()
    if not name.startswith("limit"):
        probe.zero_()
    settle()
    before = memory()
    with results.timing(f"Load, {label}", name, room):
        load(state, folder)
    settle()
    results.add(f"Load, {label}", name, kept=memory() - before)
    assert torch.equal(probe, expected), f"{name} did not load"
    shutil.rmtree(folder)


def blocking(results, root, repeats):
    state = workloads.gpt2()
    results.add("sizes", "2 GB", bytes=state.size)
    for name, _ in rounds(BLOCKING, repeats):
        save_and_load(results, "2 GB", state, name, root / "blocking")


def small_tensors(results, root, repeats):
    state = workloads.small_tensors()
    contenders = {name: calls for name, calls in BLOCKING.items() if name != RAW}
    # These times are short, so a steady median needs more of them.
    for name, _ in rounds(contenders, 3 * repeats):
        save_and_load(results, "small tensors", state, name, root / "small")


def growth(results, root, repeats):
    states = {f"{size} GB": workloads.of_size(size) for size in (0.8, 8)}
    for label, state in rounds(states, repeats):
        save_and_load(results, label, state, OURS, root / "growth")


def background(results, root, repeats):
    state = workloads.gpt2()
    results.add("sizes", "2 GB", bytes=state.size)
    twins = {key: tensor.clone() for key, tensor in state.tensors().items()}

    def step_s():
        return timeit.timeit(state.train_step, number=1)

    for name, contender in rounds(BACKGROUND, repeats):
        settle()
        before = memory()
        saver = contender(state, root / "background")
        until = time.monotonic() + 5
        while time.monotonic() < until:
            state.train_step()
        for task in ("Blocked by the first background save", "Blocked by a later one"):
            tensors = state.tensors()
            with results.timing(task, COPY):
                for key, tensor in tensors.items():
                    twins[key].copy_(tensor)
            with results.timing(task, name):
                saver.start()
            saver.wait()
        settle()
        results.add("Training time lost to a background save", name, peak=memory() - before)

        state.train_step()
        usual_s = statistics.median(step_s() for _ in range(5))
        steps = 0
        start = time.perf_counter()
        saver.start()
        while not saver.done():
            state.train_step()
            steps += 1
        lost_s = time.perf_counter() - start - steps * usual_s
        results.add("Training time lost to a background save", name, seconds=lost_s)
        saver.wait()
        saver.close()
        del saver
        shutil.rmtree(root / "background")


def hundred_saves(results, root, repeats):
    state = workloads.gpt2()
    results.add("sizes", "2 GB", bytes=state.size)
    settle()
    before = memory()
    saver = OursInBackground(state, root / "hundred")
    for _ in range(100):
        saver.start()
        results.add("memory over 100 saves", OURS, bytes=memory() - before)
    saver.close()
    shutil.rmtree(root / "hundred")


def idle(results, root, repeats):
    every = Every(count=10**9, minutes=600)
    state = workloads.State(workloads.blocks(148, 64))
    manager = state.manager(root / "idle", every=every, async_save=True)
    steps = count()
    metrics = {"loss": torch.ones(())}
    for _ in range(repeats):
        total = timeit.timeit(
            lambda: manager.maybe_save(next(steps), metrics=metrics), number=10**5
        )
        results.add("idle maybe_save", OURS, seconds=total / 10**5)


def listing(results, root, repeats):
    manager = workloads.State(workloads.blocks(148, 64)).manager(root, keep=Keep(metric="loss"))
    for number in range(100):
        manager.save(number, metrics={"loss": 1 / (number + 1)})
    compileall.compile_dir(Path(ckptmgr.__file__).parent, quiet=1)  # as an install does
    commands = {OURS: ["-m", "ckptmgr", "ls", root], "import torch": ["-c", "import torch"]}
    for name, arguments in rounds(commands, repeats):
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        results.add("ls", name, seconds=time.perf_counter() - start)
