"""The folder of a checkpoint, without the model's code and without room for its weights."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ckptmgr.config.export import Precision
from ckptmgr.deploy.entries import Entry
from ckptmgr.deploy.errors import ConversionError, failing_as
from ckptmgr.deploy.huggingface import folder
from ckptmgr.deploy.huggingface.conversions import Conversions, as_they_are
from ckptmgr.deploy.huggingface.servable import Servable, adapter_tensors, whole_parts
from ckptmgr.deploy.huggingface.writing import write_weights
from ckptmgr.deploy.job import scratch_folder
from ckptmgr.deploy.manifest import ArtifactFolder
from ckptmgr.deploy.whole_files import Content
from ckptmgr.errors import DamagedError, MismatchError, join_truncated
from ckptmgr.formats import CheckpointReader
from ckptmgr.formats.reader import is_plain_name
from ckptmgr.logs import warn
from ckptmgr.objects.huggingface.records import PROCESSOR_FILES, Description
from ckptmgr.objects.metadata import LOCAL, ObjectMetadata
from ckptmgr.objects.registry import OWN_KEY
from ckptmgr.provenance import header_of, sources_of
from ckptmgr.ranks.stored import only_rank_0s
from ckptmgr.serialization.lazy import read
from ckptmgr.weights.finding import ON_COMMAND_LINE, find_weights

_ADVICE = "Pass --model, with a function that builds the model."


def export_checkpoint(
    reader: CheckpointReader,
    destination: ArtifactFolder,
    *,
    use_ema: bool,
    prefix: str | None,
    precision: Precision,
) -> Entry:
    """Write, check and publish the folder. Local disk holds one of its files at a time."""
    source = {"checkpoint": reader.location, "weights": "ema" if use_ema else "live"}
    with failing_as(ConversionError, f"Cannot convert {reader.location} to huggingface"):
        header = header_of(sources_of(reader.metadata, reader.header))
        servable = _servable(reader, use_ema, prefix)._replace(header=header)
        dtype = servable.dtype_for(precision)
        with scratch_folder() as scratch:
            files = _files(servable, dtype, scratch)
            processor_files = processor_files_in(reader)
            entry = folder.publish(servable, dtype, files, processor_files, source, destination)
    _warn_of_missing_code(servable.description, destination.folder.locate(folder.NAME))
    return entry


def processor_files_in(reader: CheckpointReader) -> dict[str, bytes]:
    """Return the files of the tokenizer or processor that `manage` has stored, if any."""
    stored = _inside(reader.tree, "trainer_state", PROCESSOR_FILES)
    files = {}
    for name, tensor in read(stored).items():
        _require_inside_folder(name, reader.location)
        files[name] = tensor.numpy().tobytes()
    return files


def _inside(tree: object, *keys: str) -> Mapping[str, Any]:
    """Return the dict at the end of these keys, or an empty one."""
    for key in keys:
        tree = tree.get(key) if isinstance(tree, Mapping) else None
    return tree if isinstance(tree, Mapping) else {}


def _require_inside_folder(name: str, location: str) -> None:
    if not all(map(is_plain_name, name.split("/"))):
        raise DamagedError(f"{location} holds a file named {name!r}, which leads out of a folder.")


def _servable(reader: CheckpointReader, use_ema: bool, prefix: str | None) -> Servable:
    chosen = _choose_model(reader, prefix)
    description = chosen.description
    if reason := description.get("needs_model"):
        raise ConversionError(f"{reader.location} alone cannot be exported: {reason}. {_ADVICE}")
    for name in description["files"]:
        _require_inside_folder(name, reader.location)

    weights = _weights(reader, chosen, use_ema)
    if "adapter" in description:
        return Servable(description, as_they_are(adapter_tensors(description, weights)))
    if left_out := chosen.left_out():
        raise MismatchError(
            f"{reader.location} lacks {join_truncated(left_out)}, which skip_frozen left out. "
            "Pass --model, with a function that loads the base model."
        )
    conversions = Conversions.recorded_in(description)
    return Servable(description, whole_parts(description, weights, conversions))


class _StoredModel(NamedTuple):
    """A pretrained model that lies under `prefix` in the registered object `name`."""

    name: str
    prefix: str
    about: ObjectMetadata

    @property
    def description(self) -> Description:
        return self.about["huggingface"][self.prefix]

    @property
    def option(self) -> str:
        """The value of `--prefix` that chooses it."""
        path = self.prefix if self.name == "model" else f"{self.name}.{self.prefix}"
        return path.removesuffix(".")

    def left_out(self) -> list[str]:
        return [key for key in self.about.get("frozen", ()) if key.startswith(self.prefix)]


def _choose_model(reader: CheckpointReader, prefix: str | None) -> _StoredModel:
    models = {}
    for name, about in _inside(reader.tree, OWN_KEY, "about").items():
        if name not in reader.tree:  # it lies inside a registered container
            continue
        for own_prefix in _inside(about, "huggingface"):
            model = _StoredModel(name, own_prefix, about)
            models[model.option] = model
    wanted = (prefix or "").removesuffix(".")
    if wanted in models:
        return models[wanted]
    if not models:
        raise MismatchError(
            f"{reader.location} has no config of a transformers, PEFT or diffusers model. {_ADVICE}"
        )
    options = [f"--prefix {option}" if option else "no --prefix" for option in models]
    raise MismatchError(
        f"Say which model in {reader.location} to export, with {' or '.join(options)}."
    )


def _weights(reader: CheckpointReader, model: _StoredModel, use_ema: bool) -> dict[str, object]:
    weights = reader.tree[model.name]
    if use_ema:
        if model.name != "model":
            raise MismatchError(f"--ema takes the average of the model, and not of {model.name}.")
        weights = find_weights(reader, use_ema=True, option_names=ON_COMMAND_LINE).values
    if local := model.about.get(LOCAL):
        warn("rank-0-weights", only_rank_0s(reader.location, local))
    found = {
        key.removeprefix(model.prefix): value
        for key, value in weights.items()
        if key.startswith(model.prefix)
    }
    own_keys = [key for key in reader.tree[model.name] if key.startswith(model.prefix)]
    if lacking := [key for key in own_keys if key not in weights]:
        raise MismatchError(
            f"The average in {reader.location} lacks {join_truncated(lacking)}. Leave out --ema."
        )
    return found


def _files(
    servable: Servable, dtype: torch.dtype | None, scratch: Path
) -> Iterator[tuple[str, Content]]:
    for path in write_weights(servable, dtype, scratch):
        yield path.name, path
        path.unlink()
    yield from servable.configs(dtype).items()


def _warn_of_missing_code(description: Description, location: str) -> None:
    config = json.loads(description["files"].get("config.json", "{}"))
    if "auto_map" in config:
        warn(
            "export-lacks-code",
            f"The config in {location} names the model's own Python files, which a checkpoint "
            "does not hold. Copy them into that folder.",
        )
