"""The weights alone."""

from pathlib import Path

import torch

from ckptmgr.deploy.entries import Entry
from ckptmgr.deploy.errors import ParityError, failing_as
from ckptmgr.deploy.job import Built, Job
from ckptmgr.errors import join_truncated
from ckptmgr.objects.digests import digest
from ckptmgr.objects.module_state import own_state
from ckptmgr.weights import save_safetensors


def build(job: Job) -> Built:
    """Write `model.safetensors`."""
    path = job.scratch() / "model.safetensors"
    save_safetensors(job.model, path, metadata=job.header)
    return Built(path, {}, ("safetensors",))


def verify(job: Job, path: Path, entry: Entry) -> Entry:
    """Compare each tensor with the model's, bit for bit. Of tied tensors, one is enough."""
    with failing_as(ParityError, "The safetensors artifact does not load"):
        found = job.child.call(_digests, path, entry)
    state = own_state(job.model)
    equal = {id(state[key]) for key in found if found[key] == digest(state.get(key))}
    if wrong := [key for key, tensor in state.items() if id(tensor) not in equal]:
        raise ParityError(
            f"The safetensors artifact differs from the model in {join_truncated(wrong)}."
        )
    return {"verified": True, "max_error": 0.0}


def load(path: Path, entry: Entry) -> dict[str, torch.Tensor]:
    """Return the tensors by name, as the safetensors library reads them."""
    from safetensors.torch import load_file

    return load_file(path, entry["device"])


def _digests(path: Path, entry: Entry) -> dict[str, str | None]:
    return {key: digest(tensor) for key, tensor in load(path, entry).items()}
