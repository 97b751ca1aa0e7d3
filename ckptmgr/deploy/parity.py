"""The check that every runnable format gets: reload it elsewhere, run it, compare."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import torch

from ckptmgr.deploy.entries import Checks, Entry
from ckptmgr.deploy.errors import ParityError, failing_as
from ckptmgr.deploy.job import Job, Probe
from ckptmgr.deploy.outputs import flatten

Loaded = TypeVar("Loaded")
LoadArtifact = Callable[[Path, Entry], Loaded]
RunArtifact = Callable[[Loaded, Entry, list[torch.Tensor]], object]

_TOLERANCES = {"fp32": 1e-4, "fp16": 2e-2, "bf16": 5e-2}
_TF32_TOLERANCE = 5e-3  # GPUs multiply fp32 with a 10-bit mantissa
_SENTINEL = 1e4  # masked logits are at least this large, and say nothing of the others' scale


def _call(module: object, entry: Entry, tensors: list[torch.Tensor]) -> object:
    assert callable(module)
    return module(*tensors)


def check(
    job: Job,
    path: Path,
    entry: Entry,
    load: LoadArtifact[Loaded],
    run: RunArtifact[Loaded] = _call,
    on_gpu: bool = False,
) -> Entry:
    """Return what the manifest should say of the check, or raise `ParityError`."""
    for name, tensor in job.probes[0].outputs.items():
        if tensor.isnan().any():
            raise ParityError(
                f"The model's own {name} holds NaN in {job.config.precision}, so no artifact can "
                "be checked. Check the weights and inputs, or use a wider precision."
            )
    with failing_as(ParityError, f"The {entry['format']} artifact does not run"):
        results = job.child.call(_replay, load, run, path, entry, [p.inputs for p in job.probes])
    on_gpu = on_gpu or job.device.type == "cuda"
    tolerance = job.config.tolerance
    if tolerance is None:
        tolerance = _TOLERANCES[job.config.precision]
        if on_gpu:
            tolerance = max(tolerance, _TF32_TOLERANCE)
    error = compare(entry["format"], job.probes, results, tolerance)
    checks: Checks = {
        "sizes": [probe.sizes for probe in job.probes],
        "tolerance": tolerance,
        "on_gpu": on_gpu,
    }
    return {"verified": True, "max_error": error, "checks": checks}


def compare(
    format: str, probes: list[Probe], results: list[list[torch.Tensor]], tolerance: float
) -> float:
    """Return the largest absolute error, unless one is too large."""
    largest = 0.0
    scales = {}
    for name in probes[0].outputs:
        scales[name] = _scale([probe.outputs[name] for probe in probes])
    for probe, found in zip(probes, results, strict=True):
        where = f"The {format} artifact differs from the model at sizes {dict(probe.sizes)}"
        if _forms(found) != _forms(probe.outputs.values()):
            raise ParityError(
                f"{where}: it gives {_forms(found)}, and the model "
                f"{_forms(probe.outputs.values())}. A size or branch seems to have been fixed when "
                "the model was captured."
            )
        for (name, expected), actual in zip(probe.outputs.items(), found, strict=True):
            error = _error(f"{where}: {name}", actual, expected, scales[name], tolerance)
            largest = max(largest, error)
    return largest


def _forms(tensors: Iterable[torch.Tensor]) -> list[tuple[object, ...]]:
    return [(tensor.dtype, *tensor.shape) for tensor in tensors]


def _error(
    what: str, actual: torch.Tensor, expected: torch.Tensor, scale: float, tolerance: float
) -> float:
    differs = (actual != expected) & ~(actual.isnan() & expected.isnan())
    if not differs.any():
        return 0.0
    wanted = _wide(expected[differs])
    error = (_wide(actual[differs]) - wanted).abs()
    if not (expected.is_floating_point() or expected.is_complex()):
        tolerance = 0
    allowed = tolerance * (wanted.abs() + scale)
    if tolerance == 0 or not (error.isfinite() & (error <= allowed)).all():
        raise ParityError(
            f"{what} is off by {error.max():.3g}, where its values reach {scale:.3g} and the "
            f"tolerance is {tolerance:g}. Look in forward for random numbers, and for Python code "
            "that depends on a tensor's values or size. If it is only rounding, raise tolerance."
        )
    return error.max().item()


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _scale(tensors: list[torch.Tensor]) -> float:
    sizes = (_wide(tensor).abs() for tensor in tensors)
    ordinary = (size[size < _SENTINEL] for size in sizes)
    return max((size.max().item() for size in ordinary if size.numel()), default=0.0)


def _replay(
    load: LoadArtifact[Loaded],
    run: RunArtifact[Loaded],
    path: Path,
    entry: Entry,
    batches: list[list[torch.Tensor]],
) -> list[list[torch.Tensor]]:
    loaded = load(path, entry)
    results = []
    for batch in batches:
        with torch.no_grad():
            output = run(loaded, entry, [tensor.to(entry["device"]) for tensor in batch])
        results.append([tensor.to("cpu", copy=True) for tensor in flatten(output).values()])
    return results
