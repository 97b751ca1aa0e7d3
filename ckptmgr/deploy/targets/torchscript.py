"""TorchScript, by tracing or scripting."""

import warnings
from pathlib import Path
from typing import Any

import torch

from ckptmgr.deploy import parity
from ckptmgr.deploy.inputs import call
from ckptmgr.deploy.job import Built, Entry, Job
from ckptmgr.deploy.toolchains import require_torchscript


def build(job: Job) -> Built:
    """Write `model.pt`. A scripted model keeps its own parameters, and `keywords` has them."""
    if job.config.mode == "script":
        module, keywords = torch.jit.script(job.model), [item.keyword for item in job.inputs]
    else:
        module, keywords = trace(job), [item.name for item in job.inputs]
    torch.jit.save(module, path := job.scratch() / "model.pt")
    return Built(path, {"mode": job.config.mode, "keywords": keywords})


def trace(job: Job) -> Any:
    """Return the traced model."""
    return torch.jit.trace(job.module, job.example(), strict=False, check_trace=False)


def is_scripted(job: Job) -> bool:
    """Tell whether the model holds TorchScript already, which `torch.export` cannot capture."""
    return any(isinstance(part, torch.jit.ScriptModule) for part in job.model.modules())


def verify(job: Job, path: Path, entry: Entry) -> Entry:
    """Compare it with the model."""
    return parity.check(job, path, entry, load, _run)


def load(path: Path, entry: Entry) -> Any:
    """Return the `ScriptModule`."""
    require_torchscript()
    with warnings.catch_warnings(action="ignore"):  # that TorchScript is deprecated
        return torch.jit.load(path, map_location=entry["device"])


def _run(module: Any, entry: Entry, tensors: list[torch.Tensor]) -> object:
    return call(module, entry["keywords"], tensors)
