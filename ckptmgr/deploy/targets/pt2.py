"""A `torch.export` program."""

import warnings
from functools import partial
from pathlib import Path

import torch

from ckptmgr.deploy import parity
from ckptmgr.deploy.entries import Entry
from ckptmgr.deploy.job import Built, Job


def build(job: Job) -> Built:
    """Write `model.pt2`."""
    path = job.scratch() / "model.pt2"
    torch.export.save(job.program, path)
    return Built(path)


def verify(job: Job, path: Path, entry: Entry) -> Entry:
    """Compare it with the model."""
    return parity.check(job, path, entry, load)


def load(path: Path, entry: Entry) -> torch.nn.Module:
    """Return the program's module, which takes its inputs by name too."""
    module = read(path).module()
    names = [port["name"] for port in entry["inputs"]]
    module.register_forward_pre_hook(partial(_by_position, names), prepend=True, with_kwargs=True)
    return module


def read(path: Path) -> "torch.export.ExportedProgram":
    """Return the program in a file."""
    with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
        return torch.export.load(file)


def _by_position(
    names: list[str], module: object, args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]] | None:
    rest = names[len(args) :]
    if kwargs.keys() != set(rest):
        return None
    return (*args, *(kwargs[name] for name in rest)), {}
