"""Timing, memory, and the table that they go into. Linux only."""

import ctypes
import gc
import mmap
import os
import re
import statistics
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path


def memory(field="VmRSS"):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def settle():
    """Give back free memory and finish pending writes, so that no contender pays for another."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    os.sync()


def warm_free_memory(size):
    """Touch and free some memory.

    A virtual machine may hand free pages back to its host, and take seconds to get them again.
    Without this, whoever happens to run after a large free would skip that cost.
    """
    if size:
        with mmap.mmap(-1, int(size), flags=mmap.MAP_PRIVATE) as pages:
            pages.madvise(mmap.MADV_HUGEPAGE)
            for offset in range(0, len(pages), 4096):
                pages[offset] = 1


def _each_file(path):
    for file in [path, *path.rglob("*")]:
        fd = os.open(file, os.O_RDONLY)
        try:
            yield fd
        finally:
            os.close(fd)


def fsync(path):
    for fd in _each_file(path):
        os.fsync(fd)


def evict(path):
    for fd in _each_file(path):
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)


class Results:
    """Samples by task, contender and quantity."""

    def __init__(self):
        self.samples = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))

    def add(self, task, contender, **values):
        for quantity, value in values.items():
            self.samples[task][contender][quantity].append(value)

    def plain(self):
        """Return the samples in a form that can go to another process."""
        return {task: {k: dict(v) for k, v in rows.items()} for task, rows in self.samples.items()}

    def add_ranks(self, ranks):
        """Add up the ranks' CPU time and bytes received, and otherwise take the worst rank's."""
        for task, rows in ranks[0].items():
            for name, samples in rows.items():
                for quantity in samples:
                    values = zip(*(rank[task][name][quantity] for rank in ranks), strict=True)
                    join = sum if quantity in ("cpu", "received") else max
                    self.samples[task][name][quantity] += map(join, values)

    def median(self, task, contender, quantity="seconds"):
        return statistics.median(self.samples[task][contender][quantity])

    def timed(self):
        """Return each timed task's contenders and their samples, fastest first."""
        tasks = {}
        for task, contenders in self.samples.items():
            rows = [(name, found) for name, found in contenders.items() if found.get("seconds")]
            if rows:
                tasks[task] = sorted(rows, key=lambda row: statistics.median(row[1]["seconds"]))
        return tasks

    @contextmanager
    def timing(self, task, contender, needs_bytes=0, ready=lambda: None):
        settle()
        warm_free_memory(needs_bytes)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        ready()
        before = memory()
        cpu = time.process_time()
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
        cpu = time.process_time() - cpu
        self.add(task, contender, seconds=seconds, cpu=cpu, peak=memory("VmHWM") - before)


def rounds(contenders, count):
    """Yield each contender once a round, starting each round one further on."""
    items = list(contenders.items())
    for index in range(count):
        shift = index % len(items)
        yield from items[shift:] + items[:shift]
