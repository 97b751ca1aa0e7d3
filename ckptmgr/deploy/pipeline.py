"""`export`: for each format, build, check and publish."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ckptmgr.config.export import ExportConfig, Format, Precision, ScriptMode
from ckptmgr.deploy.artifact import Artifact
from ckptmgr.deploy.copying import private_copy, takes_all_ranks, unfilled
from ckptmgr.deploy.entries import Entry, Source, new_entry
from ckptmgr.deploy.errors import ConversionError, ExportError, failing_as
from ckptmgr.deploy.huggingface.from_model import base_weights, export_model, require_pretrained
from ckptmgr.deploy.inputs import Inputs
from ckptmgr.deploy.job import Built, Job, open_job
from ckptmgr.deploy.loading import artifact_of
from ckptmgr.deploy.manifest import ArtifactFolder
from ckptmgr.deploy.targets import TARGETS, main_names
from ckptmgr.deploy.toolchains import require
from ckptmgr.distributed import Coordinator
from ckptmgr.errors import CheckpointError
from ckptmgr.logs import log, warn
from ckptmgr.storage import Location, options_for


class Prepared(NamedTuple):
    """What an export needs besides the model. `processor_files` are a tokenizer's, by name."""

    inputs: Inputs
    source: Source
    processor_files: Mapping[str, bytes] = {}
    header: Mapping[str, str] = {}
    """What safetensors files say of their source."""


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
    mode: ScriptMode = "trace",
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
    config = ExportConfig(**settings)
    source = {"checkpoint": None if checkpoint is None else str(checkpoint)}
    return export_with(model, config, ArtifactFolder(directory, storage_options), source, {}, {})


def export_with(
    model: nn.Module,
    config: ExportConfig,
    destination: ArtifactFolder,
    source: Source,
    processor_files: Mapping[str, bytes],
    header: Mapping[str, str],
) -> dict[str, Artifact]:
    """Do what `export` does, given its settings as a config."""
    require(config)
    options = options_for(config.inputs, [destination.folder.url], destination.options)

    def prepare(copy: nn.Module) -> Prepared:
        return Prepared(Inputs(copy, config, options), source, processor_files, header)

    coordinator = Coordinator(solo=not takes_all_ranks(model))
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
    destination: ArtifactFolder,
    prepare: Callable[[nn.Module], Prepared],
) -> dict[str, Artifact]:
    """Export on rank 0, which may `prepare` its copy first. Every rank gets the outcome."""
    # An adapter's base need not be copied, unless the best checkpoint must be checked against it.
    is_folder_alone = config.formats == ("huggingface",) and config.weights != "best"
    omit = base_weights if is_folder_alone else None
    own = None
    with coordinator.call(call), coordinator.phase("export") as phase:
        copy = private_copy(model, coordinator.rank == 0, omit)
        if copy is not None:
            own = _export_copy(copy, prepare(copy), config, destination)
        shared = phase.broadcast(own)
    outcome = own or shared.value  # only rank 0's own errors have their causes

    # Credentials do not travel between ranks, so each gives its artifacts its own.
    artifacts: dict[str, Artifact] = {
        name: artifact_of(outcome.directory, destination.options, outcome.entries[name])
        for name in config.formats
        if name in outcome.entries
    }
    if outcome.failures:
        raise _summary(outcome.failures, artifacts) from next(iter(outcome.failures.values()))
    return artifacts


@dataclass
class _FormatResults:
    """What has become of each format."""

    directory: str
    entries: dict[Format, Entry] = field(default_factory=dict)
    failures: dict[Format, CheckpointError] = field(default_factory=dict)

    @contextmanager
    def attempting(self, format: Format) -> Iterator[None]:
        """Enclose the export of one format, whose failure does not hold back the others."""
        try:
            yield
        except CheckpointError as error:
            self.failures[format] = error


def _export_copy(
    model: nn.Module, prepared: Prepared, config: ExportConfig, destination: ArtifactFolder
) -> _FormatResults:
    destination.require_room(main_names(config))  # before the work, if the folder cannot be used
    outcome = _FormatResults(destination.folder.url)
    if "huggingface" in config.formats:  # first, since a job casts the model
        require_pretrained(model)
        with outcome.attempting("huggingface"):
            outcome.entries["huggingface"] = export_model(
                model,
                config.precision,
                prepared.processor_files,
                prepared.source,
                prepared.header,
                destination,
            )
    if others := [name for name in config.formats if name != "huggingface"]:
        with open_job(model, prepared.inputs, config, prepared.header) as job:
            job.child.start()
            for name in others:
                with outcome.attempting(name):
                    path, entry = produce(job, name, prepared.source)
                    outcome.entries[name] = destination.publish(path, entry)
    for entry in outcome.entries.values():
        _report(destination.folder.locate(entry["path"]), entry)
    return outcome


def _report(location: str, entry: Entry) -> None:
    if entry["verified"]:
        log.info("Exported %s, with error at most %.2g", location, entry["max_error"])
    else:
        warn("export-unverified", f"Exported {location} unverified, since {entry['reason']}")


def _summary(
    failures: Mapping[Format, CheckpointError], artifacts: Mapping[str, Artifact]
) -> ExportError:
    """Return one error for all the formats, of the kind of the first that failed."""
    lines = [f"Did not publish {name}. {error}" for name, error in failures.items()]
    lines += [f"Published {artifact.path}." for artifact in artifacts.values()]
    first = next(iter(failures.values()))
    kind = type(first) if isinstance(first, ExportError) else ExportError
    summary = kind("\n".join(lines))
    summary.artifacts = artifacts
    return summary


def produce(
    job: Job, format: Format, source: Source, build: Callable[[Job], Built] | None = None
) -> tuple[Path, Entry]:
    """Build one artifact on local disk and check it. Return it, with its entry for the manifest."""
    target = TARGETS[format]
    build = build or target.build
    with failing_as(ConversionError, f"Cannot convert the model to {format}"):
        built = build(job)
    entry = new_entry(format, source, built.packages)
    entry["precision"] = job.config.precision
    entry["device"] = job.config.device
    entry |= job.signature
    entry |= built.details
    return built.path, entry | target.verify(job, built.path, entry)
