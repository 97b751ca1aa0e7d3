"""`ckptmgr export`."""

import os
import pkgutil
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ckptmgr.cli import output
from ckptmgr.cli.runs import Best, config_of, is_folder, one_checkpoint
from ckptmgr.config.export import ExportConfig, InputSpec
from ckptmgr.config.manager import read_config
from ckptmgr.deploy.artifact import Artifact
from ckptmgr.deploy.huggingface.from_checkpoint import export_checkpoint, processor_files_in
from ckptmgr.deploy.loading import artifact_of
from ckptmgr.deploy.manifest import ArtifactFolder
from ckptmgr.deploy.pipeline import export_with
from ckptmgr.errors import CheckpointError
from ckptmgr.provenance import header_of, sources_of
from ckptmgr.weights import load_weights

_REPORTED = ("format", "path", "verified", "max_error", "reason")


def export(
    checkpoint: str,
    directory: str,
    best: Best | None,
    model: str | None,
    specs: tuple[str, ...],
    axes: tuple[str, ...],
    config: str | None,
    prefix: str | None,
    ema: bool,
    as_json: bool,
    **given: object,
) -> None:
    """Export a checkpoint's weights: by themselves, or in a model that a function builds."""
    settings = _settings(config, specs, axes, given, has_model=model is not None)
    run = config_of(checkpoint)
    if settings.weights == "best" and is_folder(run.directory, run.storage_options):
        best = best or Best()
    use_ema = ema or settings.weights == "ema"
    destination = ArtifactFolder(directory, None)

    with one_checkpoint(checkpoint, best) as reader:
        if model is None:
            entry = export_checkpoint(
                reader, destination, use_ema=use_ema, prefix=prefix, precision=settings.precision
            )
            return _show(reader.location, [artifact_of(directory, None, entry)], as_json)
        path = reader.location
        processor_files = processor_files_in(reader)
        header = header_of(sources_of(reader.metadata, reader.header))
    module = _build(model)
    load_weights(module, path, use_ema=use_ema, prefix=prefix, storage_options=run.storage_options)
    source = {"checkpoint": path}
    artifacts = export_with(module, settings, destination, source, processor_files, header)
    return _show(path, artifacts.values(), as_json)


def _settings(
    config: str | None,
    specs: tuple[str, ...],
    axes: tuple[str, ...],
    given: Mapping[str, object],
    has_model: bool,
) -> ExportConfig:
    """Return the config file's settings, with those of the command line in their place."""
    if specs and given["inputs"]:
        raise CheckpointError("Pass --input or --inputs, not both.")
    options = dict(given)
    options["inputs"] = given["inputs"] or [_spec(text) for text in specs]
    options["dynamic_axes"] = _dynamic_axes(axes)

    values: dict[str, Any] = {}
    if config:
        values.update(read_config(config).export or {})
    values.update({name: value for name, value in options.items() if value})
    if "formats" not in values:
        raise CheckpointError("Say what to make, as in --format onnx.")
    others = [name for name in values["formats"] if name != "huggingface"]
    if others and not has_model:
        raise CheckpointError(
            f"The format {others[0]} needs the model's code. Pass --model MODULE:FACTORY, with a "
            "function that builds it."
        )
    return ExportConfig(**values)


def _show(checkpoint: str, artifacts: Iterable[Artifact], as_json: bool) -> None:
    if as_json:
        rows = []
        for artifact in artifacts:
            rows.append({name: getattr(artifact, name) for name in _REPORTED})
        output.show_json(rows)
    else:
        cells = ([artifact.format, artifact.path, _verdict(artifact)] for artifact in artifacts)
        output.show(f"From {checkpoint}", output.table(["", "", ""], cells))


def _verdict(artifact: Artifact) -> str:
    if artifact.verified:
        return f"verified, largest error {artifact.max_error:.2g}"
    return f"not verified: {artifact.reason}"


def _spec(text: str) -> InputSpec:
    name, *parts = text.split(":")
    if len(parts) not in (1, 2, 4):
        raise CheckpointError(
            f"Cannot read --input {text}. Write it as in x:2x3x32x32 or ids:2x64:int64:0:1000."
        )
    fields: dict[str, object] = {"name": name, "shape": re.split("[xX,]", parts[0])}
    if len(parts) > 1:
        fields["dtype"] = parts[1]
    if len(parts) > 2:
        fields["range"] = parts[2:]
    return InputSpec.model_validate(fields)


def _dynamic_axes(texts: tuple[str, ...]) -> dict[str, dict[int, str]]:
    axes: dict[str, dict[int, str]] = {}
    for text in texts:
        match = re.fullmatch(r"([^:]+):(-?[0-9]+):([^:]+)", text)
        if not match:
            raise CheckpointError(
                f"Cannot read --dynamic-axis {text}. Write it as in ids:1:tokens."
            )
        name, axis, label = match.groups()
        labels = axes.setdefault(name, {})
        if labels.setdefault(int(axis), label) != label:
            raise CheckpointError(f"--dynamic-axis gives axis {axis} of {name} two names.")
    return axes


def _build(factory: str) -> torch.nn.Module:
    if ":" not in factory:
        raise CheckpointError(f"--model {factory} must be MODULE:FACTORY, as in nets:build.")
    sys.path.insert(0, os.getcwd())
    try:
        module = pkgutil.resolve_name(factory)()
    except Exception as error:
        raise CheckpointError(f"Cannot build the model with {factory}: {error!r}.") from error
    if not isinstance(module, torch.nn.Module):
        raise CheckpointError(f"{factory} returned a {type(module).__name__}, not a module.")
    return module
