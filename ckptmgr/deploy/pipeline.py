"""`export`: for each format, build, check and publish."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ckptmgr.config.export import ExportConfig, Format, Mode, Precision
from ckptmgr.deploy.copying import private_copy, takes_all_ranks, unfilled
from ckptmgr.deploy.entries import Entry, Source
from ckptmgr.deploy.errors import ConversionError, ExportError, failing_as
from ckptmgr.deploy.inputs import Inputs
from ckptmgr.deploy.job import Built, Job, open_job
from ckptmgr.deploy.manifest import Artifact, Destination
from ckptmgr.deploy.targets import TARGETS, huggingface
from ckptmgr.deploy.toolchains import require
from ckptmgr.distributed import Coordinator
from ckptmgr.errors import CheckpointError
from ckptmgr.logs import log
from ckptmgr.secrets import mask_urls
from ckptmgr.storage import Location, options_for
from ckptmgr.versions import installed, library_versions


def export(
    model: nn.Module,
    inputs: object,
    directory: Location,
    *,
    formats: Sequence[Format],
    precision: Precision = "fp32",
    device: str | torch.device = "cpu",
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: Mapping[str, Mapping[int, str]] | None = None,
    axis_ranges: Mapping[str, tuple[int, int]] | None = None,
    tolerance: float | None = None,
    mode: Mode = "trace",
    opset: int = 18,
    tvm_compile: bool = True,
    checkpoint: Location | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> dict[str, Artifact]:
    """Write `model` to `directory` in each format, and return the artifacts by format.

    Each is loaded again and compared with the model before it is published. The model
    is left as it was. `ExportConfig` describes the settings. `checkpoint` is only recorded in the
    manifest, as the source of the weights.

    Only this process takes part, unless the model is sharded: then every rank must call this, and
    rank 0 writes.

    Raises:
        ExportError: If a format cannot be made or does not match. The others are still published.
    """
    settings: dict[str, Any] = {
        "formats": formats,
        "inputs": inputs,
        "precision": precision,
        "device": device,
        "input_names": input_names,
        "output_names": output_names,
        "dynamic_axes": dynamic_axes,
        "axis_ranges": axis_ranges,
        "tolerance": tolerance,
        "mode": mode,
        "opset": opset,
        "tvm_compile": tvm_compile,
    }
    config, destination = ExportConfig(**settings), Destination(directory, storage_options)
    require(config)
    coordinator = Coordinator(solo=not takes_all_ranks(model))

    def prepare(copy: nn.Module) -> tuple[Inputs, Source]:
        bound = Inputs(copy, config, options_for(config.inputs, [directory], storage_options))
        return bound, {"checkpoint": None if checkpoint is None else str(checkpoint)}

    return export_on_main(coordinator, "export()", model, config, destination, prepare)


def rehearse(model: nn.Module, inputs: Inputs, config: ExportConfig) -> None:
    """Run a copy of the model as an export would, to find what is wrong with the settings."""
    if inputs and not takes_all_ranks(model) and not unfilled(model):
        with open_job(private_copy(model), inputs, config):
            pass


def export_on_main(
    coordinator: Coordinator,
    call: str,
    model: nn.Module,
    config: ExportConfig,
    destination: Destination,
    prepare: Callable[[nn.Module], tuple[Inputs, Source]],
) -> dict[str, Artifact]:
    """Export on rank 0, which may `prepare` its copy first. Every rank gets the outcome."""
    # An adapter's base need not be copied, unless the best checkpoint must be checked against it.
    is_folder_alone = config.formats == ("huggingface",) and config.weights != "best"
    omit = huggingface.base_weights if is_folder_alone else None
    try:
        with coordinator.call(call), coordinator.phase("export") as phase:
            copy = private_copy(model, coordinator.rank == 0, omit)
            made = None if copy is None else _export_copy(copy, *prepare(copy), config, destination)
            artifacts = phase.broadcast(made)
    except ExportError as error:
        error.artifacts = {name: destination.lend(a) for name, a in error.artifacts.items()}
        raise
    return {name: destination.lend(artifact) for name, artifact in artifacts.value.items()}


def _export_copy(
    model: nn.Module, inputs: Inputs, source: Source, config: ExportConfig, destination: Destination
) -> dict[str, Artifact]:
    """Export each format. One that fails does not hold back the others."""
    artifacts: dict[str, Artifact] = {}
    failures: dict[str, CheckpointError] = {}
    destination.require_room(config)  # a folder that cannot be used should say so before the work
    with closing(_jobs(model, inputs, config)) as jobs:
        for job, name in jobs:
            try:
                artifacts[name] = artifact = destination.publish(*produce(job, name, source))
            except CheckpointError as error:
                failures[name] = error
                continue
            if artifact.verified:
                log.info("Exported %s, with error at most %.2g", artifact.path, artifact.max_error)
            else:
                log.warning("Exported %s unverified, since %s", artifact.path, artifact.reason)
    artifacts = {name: artifacts[name] for name in config.formats if name in artifacts}
    if not failures:
        return artifacts
    first = next(iter(failures.values()))
    lines = [f"Did not publish {name}. {error}" for name, error in failures.items()]
    lines += [f"Published {artifact.path}." for artifact in artifacts.values()]
    failure = (type(first) if isinstance(first, ExportError) else ExportError)("\n".join(lines))
    failure.artifacts = artifacts
    raise failure from first


def _jobs(
    model: nn.Module, inputs: Inputs, config: ExportConfig
) -> Generator[tuple[Job, Format], None, None]:
    """Yield each format with its job. huggingface goes first, since the others cast the model."""
    if "huggingface" in config.formats:
        huggingface.require_pretrained(model)
        alone = ExportConfig(formats=("huggingface",), precision=config.precision)
        with open_job(model, Inputs(model, alone, None), alone) as job:
            yield job, "huggingface"
    if others := [name for name in config.formats if name != "huggingface"]:
        with open_job(model, inputs, config) as job:
            job.child.start()
            yield from ((job, name) for name in others)


def produce(
    job: Job, format: Format, source: Source, build: Callable[[Job], Built] | None = None
) -> tuple[Path, Entry]:
    """Build one artifact on local disk and check it. Return it, with its entry for the manifest."""
    target = TARGETS[format]
    with failing_as(ConversionError, f"Cannot convert the model to {format}"):
        built = (build or target.build)(job)
    entry: Entry = {
        "format": format,
        "source": {key: value and mask_urls(value) for key, value in source.items()},
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "precision": job.config.precision,
        "device": job.config.device,
        **job.signature,
        **built.details,
        "versions": library_versions() | installed(*built.packages),
    }
    return built.path, entry | target.verify(job, built.path, entry)
