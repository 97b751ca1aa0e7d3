"""TorchScript, by tracing or scripting."""

import warnings
from pathlib import Path
from typing import cast

import torch

from ckptmgr.deploy import parity
from ckptmgr.deploy.entries import Entry
from ckptmgr.deploy.inputs import call
from ckptmgr.deploy.job import Built, Job
from ckptmgr.deploy.toolchains import require_torchscript


def build(job: Job) -> Built:
    """Write `model.pt`. A scripted model keeps its own parameters, and `keywords` has them."""
    module: torch.jit.ScriptModule
    if job.config.mode == "script":
        module = torch.jit.script(job.model)
        keywords = [item.keyword for item in job.inputs]
    else:
        module = trace(job)
        keywords = [item.name for item in job.inputs]
    path = job.scratch() / "model.pt"
    torch.jit.save(module, path)
    return Built(path, {"mode": job.config.mode, "keywords": keywords})


def trace(job: Job) -> "torch.jit.ScriptModule":
    """Return the traced model."""
    traced = torch.jit.trace(job.module, job.example(), strict=False, check_trace=False)
    return cast("torch.jit.ScriptModule", traced)


def is_scripted(job: Job) -> bool:
    """Tell whether the model holds TorchScript already, which `torch.export` cannot capture."""
    return any(isinstance(part, torch.jit.ScriptModule) for part in job.model.modules())


def verify(job: Job, path: Path, entry: Entry) -> Entry:
    """Compare it with the model."""
    return parity.check(job, path, entry, load, _run)


def load(path: Path, entry: Entry) -> "torch.jit.ScriptModule":
    """Return the `ScriptModule`."""
    require_torchscript()
    with warnings.catch_warnings(action="ignore"):  # that TorchScript is deprecated
        return cast("torch.jit.ScriptModule", torch.jit.load(path, map_location=entry["device"]))


def _run(module: torch.nn.Module, entry: Entry, tensors: list[torch.Tensor]) -> object:
    return call(module, entry["keywords"], tensors)
