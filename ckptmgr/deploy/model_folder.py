"""`tvm_from_folder`: compiles the one model in a folder of artifacts."""

import pickle
import re
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ckptmgr.config.export import ExportConfig, InputSpec
from ckptmgr.deploy import whole_files
from ckptmgr.deploy.artifact import Artifact
from ckptmgr.deploy.copying import private_copy
from ckptmgr.deploy.errors import ModelLoadError, failing_as
from ckptmgr.deploy.inputs import Inputs, parameters_of
from ckptmgr.deploy.job import open_job
from ckptmgr.deploy.loading import artifact_of
from ckptmgr.deploy.manifest import ArtifactFolder
from ckptmgr.deploy.pipeline import produce
from ckptmgr.deploy.targets import onnx, pt2, torchscript, tvm
from ckptmgr.deploy.toolchains import require
from ckptmgr.errors import CheckpointError
from ckptmgr.storage import Folder, Location, open_folder, options_for
from ckptmgr.storage.local import LocalFolder

_SUFFIXES = (".pt", ".pth", ".ts", ".jit", ".torchscript", ".pt2", ".onnx", ".pkl", ".pickle")
_TORCH_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")  # in files from before 1.6


def tvm_from_folder(
    folder: Location,
    inputs: Mapping[str, Sequence[int]] | Sequence[InputSpec],
    directory: Location,
    *,
    trust: bool = False,
    device: str | torch.device = "cpu",
    tolerance: float | None = None,
    tvm_compile: bool = True,
    storage_options: Mapping[str, object] | None = None,
) -> Artifact:
    """Make a verified `tvm` artifact in `directory`, for fixed shapes, from a saved model.

    Args:
        folder: Holds exactly one model file: TorchScript, `.pt2`, ONNX or a pickled module.
        inputs: The shape of each float32 input by name, or an `InputSpec` for each input.
        directory: Where the artifact goes.
        trust: Allow a pickled module, which runs any code that the file names.
        device: As for `export`.
        tolerance: Likewise.
        tvm_compile: Likewise.
        storage_options: For the remote filesystem.

    Raises:
        ModelLoadError: If there is no model file, or several, or it cannot be loaded.
        ConversionError: If it loads, but TVM cannot convert it.
    """
    settings: dict[str, Any] = {"device": device, "tolerance": tolerance, "inputs": inputs}
    config = ExportConfig(formats=("tvm",), dynamic_axes={}, tvm_compile=tvm_compile, **settings)
    specs = config.inputs
    if not (isinstance(specs, tuple) and all(isinstance(spec, InputSpec) for spec in specs)):
        raise CheckpointError("inputs must give shapes by name, as in {'image': (1, 3, 224, 224)}.")
    require(config)
    destination = ArtifactFolder(directory, storage_options)
    origin = open_folder(folder, options_for(folder, [directory], storage_options))
    with tempfile.TemporaryDirectory(prefix="ckptmgr-model-") as temporary:
        path = _fetch(origin, Path(temporary))
        location = origin.locate(path.name)
        with failing_as(ModelLoadError, f"Cannot load the model in {location}"):
            model = _load(path, location, trust)
        config = _fit(config, model, location)
        bound = Inputs(model, config, None)
        build = tvm.build
        if isinstance(model, _Session):
            shapes = {model.inputs[item.name]: item.shape({}) for item in bound}
            build = partial(tvm.build, graph=path, shapes=shapes)
        with open_job(model, bound, config) as job:
            built, entry = produce(job, "tvm", {"model": location}, build)
            published = destination.publish(built, entry)
    return artifact_of(directory, storage_options, published)


def _fetch(origin: Folder, temporary: Path) -> Path:
    """Return the model file on local disk."""
    names = sorted(name for name in origin.sizes() if not name.startswith("."))
    models = [name for name in names if name.lower().endswith(_SUFFIXES)]
    if len(models) != 1:
        raise ModelLoadError(
            f"Cannot load the model: {origin.url} must hold exactly one file that ends in one of "
            f"{', '.join(_SUFFIXES)}, and it holds {', '.join(models) or 'none'}."
        )
    if isinstance(origin, LocalFolder):
        return Path(origin.locate(models[0]))
    may_have_side_files = models[0].lower().endswith(".onnx")
    needed = names if may_have_side_files else models
    for name in needed:
        whole_files.download(origin, name, temporary / name)
    return temporary / models[0]


def _load(path: Path, location: str, trust: bool) -> nn.Module:
    if path.suffix.lower() == ".onnx":
        return _Session(path)
    records = set()
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            records = {name.partition("/")[2] for name in archive.namelist()}
    if "constants.pkl" in records:
        return torchscript.load(path, {"device": "cpu"})
    if "archive_format" in records:
        return _Program(path)
    if not trust:
        raise ModelLoadError(
            f"Cannot load the model in {location}: it is not whole TorchScript or a torch.export "
            "program. If it is a pickled module from a source that you trust, pass trust=True."
        )
    with path.open("rb") as file:
        is_torchs = bool(records) or _TORCH_MAGIC in file.read(64)
        file.seek(0)
        model = torch.load(file, "cpu", weights_only=False) if is_torchs else pickle.load(file)
    if not isinstance(model, nn.Module):
        raise ModelLoadError(
            f"Cannot load the model in {location}: it holds a {type(model).__name__}, not a "
            "module. Load those weights into their model, and use ckptmgr.export."
        )
    return private_copy(model)


def _fit(config: ExportConfig, model: nn.Module, location: str) -> ExportConfig:
    """Return `config` with its specs in the model's order, and with their precision."""
    specs = {spec.name: spec for spec in config.inputs}
    ordered = config.inputs
    if isinstance(model, _Session | _Program):
        names = list(model.inputs.values())
        fits = specs.keys() == set(names)
        if fits:
            renamed = model.inputs.items()
            ordered = tuple(specs[own].model_copy(update={"name": name}) for name, own in renamed)
    else:
        names, takes_any = parameters_of(model)
        fits = takes_any or specs.keys() <= set(names)
    if not fits:
        raise CheckpointError(f"The model in {location} takes {names}, not {list(specs)}.")
    is_half = any(spec.dtype == "float16" for spec in ordered)
    return config.model_copy(update={"inputs": ordered, "precision": "fp16" if is_half else "fp32"})


class _Session(nn.Module):
    """An ONNX file, as the model that the artifact is compared with."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._session = onnx.load(path, {"device": "cpu"})
        names = [item.name for item in self._session.get_inputs()]
        self.inputs = {re.sub(r"\W|^(?=\d)", "_", name): name for name in names}
        """The file's names, which may be like `input.1`, by keywords that stand for them."""

    def forward(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        names = [item.name for item in self._session.get_outputs()]
        feed = dict(zip(self.inputs.values(), tensors, strict=True))
        return dict(zip(names, onnx.infer(self._session, feed, names), strict=True))


class _Program(nn.Module):
    """A `torch.export` program that takes its tensors in order, however they were nested."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        program = pt2.read(path)
        self.module = program.module()
        self._nesting = program.call_spec.in_spec
        self.inputs = {str(name): str(name) for name in program.graph_signature.user_inputs}

    def train(self, mode: bool = True) -> "_Program":
        return self  # a program's mode was fixed when it was captured

    def forward(self, *tensors: torch.Tensor) -> object:
        args, kwargs = self._nesting.unflatten(tensors)
        return self.module(*args, **kwargs)
