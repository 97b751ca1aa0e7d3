"""Turns the samples into tables."""

import operator
import os
import platform
import re
import statistics
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import torch

from benchmarks import (
    scale,
)
from benchmarks.targets import targets


def simulations(results):
    lines = []
    if results.samples[scale.ROUNDS]:
        median = partial(results.median, scale.ROUNDS)
        lines += [
            "",
            f"Simulated, {scale.SIMULATED_RANKS} ranks: a round takes "
            f"{median('round', 'duration'):.2f} s and {median('round', 'calls'):.0f} store calls. "
            f"Waiting ranks make {median('waiting', 'calls'):.0f} calls a second.",
        ]
    return lines


def markdown(results):
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    lines = [
        f"{os.cpu_count()} cores of {cpu[1] if cpu else platform.machine()}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB of memory, "
        f"Python {platform.python_version()}, torch {torch.__version__}.",
        "",
        "| Measure | Result | Target | |",
        "|---|--:|---|---|",
    ]
    for label, compute, bound in targets(results):
        with suppress(ValueError, IndexError):  # its section was not run
            value = compute()
            meets = operator.le if bound[0] == "≤" else operator.ge
            verdict = "met" if meets(value, float(bound[1:])) else "**missed**"
            lines.append(f"| {label} | {value:.{3 if value < 0.1 else 2}f} | {bound} | {verdict} |")
    lines += ["", "| Task | Contender | Seconds: median | Range | CPU seconds | Extra MB |"]
    lines += ["|---|---|--:|--:|--:|--:|"]
    for task, rows in results.timed().items():
        for index, (name, samples) in enumerate(rows):
            times = samples["seconds"]
            cells = [task if index == 0 else "", name, f"{statistics.median(times):.3f}"]
            cells += [f"{min(times):.2f} to {max(times):.2f}"]
            cells += [f"{statistics.median(samples['cpu']):.2f}" if samples["cpu"] else ""]
            cells += [f"{statistics.median(samples['peak']) / 1e6:.0f}" if samples["peak"] else ""]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines + simulations(results))
