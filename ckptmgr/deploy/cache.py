"""`cached_torchscript`: the compiled module for a checkpoint, built only when it has to be."""

import hashlib
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from ckptmgr.config.export import ExportConfig, Precision, ScriptMode
from ckptmgr.deploy.copying import private_copy
from ckptmgr.deploy.errors import ModelLoadError
from ckptmgr.deploy.inputs import Inputs
from ckptmgr.deploy.job import open_job
from ckptmgr.deploy.loading import load_entry
from ckptmgr.deploy.manifest import MANIFEST, ArtifactFolder
from ckptmgr.deploy.pipeline import produce
from ckptmgr.deploy.targets import torchscript
from ckptmgr.deploy.toolchains import require
from ckptmgr.errors import ConflictError, DamagedError, NotFoundError
from ckptmgr.logs import warn
from ckptmgr.objects.digests import digest
from ckptmgr.objects.internals import MODULE_INTERNALS
from ckptmgr.objects.walk import members
from ckptmgr.storage import Location, options_for
from ckptmgr.weights import load_weights

_MAX_DEPTH = 6


def cached_torchscript(
    model: nn.Module,
    checkpoint: Location,
    inputs: object,
    *,
    directory: Location | None = None,
    mode: ScriptMode = "trace",
    precision: Precision = "fp32",
    device: str | torch.device = "cpu",
    dynamic_axes: Mapping[str, Mapping[int, str]] | None = None,
    tolerance: float | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> "torch.jit.ScriptModule":
    """Return verified TorchScript of `model` with the checkpoint's weights. `model` is unchanged.

    It is kept in `directory`, by default the checkpoint's location plus `.torchscript`. It is built
    again if it is damaged, or if the weights, the model's code, the inputs' shapes, a setting or
    torch's version has changed. `ExportConfig` describes the settings.
    """
    settings: dict[str, Any] = {
        "inputs": inputs,
        "mode": mode,
        "precision": precision,
        "device": device,
        "dynamic_axes": dynamic_axes,
        "tolerance": tolerance,
    }
    config = ExportConfig(formats=("torchscript",), **settings)
    require(config)
    is_ours = not directory
    directory = directory or f"{str(checkpoint).rstrip('/')}.torchscript"
    copy = private_copy(model)
    options = options_for(checkpoint, [directory], storage_options)
    load_weights(copy, checkpoint, storage_options=options)
    bound = Inputs(copy, config, options_for(config.inputs, [directory], storage_options))
    key = _key(copy, bound, config)

    cache = _open_cache(directory, storage_options, is_ours)
    module = _look_up(cache, key)
    if module is None:
        with open_job(copy, bound, config) as job:
            path, entry = produce(job, "torchscript", {"checkpoint": str(checkpoint), "key": key})
            cache.publish(path, entry)
            module = torchscript.load(path, entry)  # another process may replace the cached file
    return module


def _open_cache(
    directory: Location, options: Mapping[str, object] | None, is_ours: bool
) -> ArtifactFolder:
    """Return the cache, after discarding a manifest that cannot be read."""
    cache = ArtifactFolder(directory, options, is_scratch=is_ours)
    try:
        cache.entries()
    except (DamagedError, ConflictError) as error:
        if isinstance(error, ConflictError) and not is_ours:
            raise
        _warn_of_damage(error)
        cache.folder.delete(MANIFEST)
        return ArtifactFolder(directory, options, is_scratch=True)
    return cache


def _look_up(cache: ArtifactFolder, key: str) -> "torch.jit.ScriptModule | None":
    try:
        entry = cache.entries().get("torchscript")
        if entry and entry["source"].get("key") == key:
            module: torch.jit.ScriptModule = load_entry(cache.folder.url, cache.options, entry)
            return module
    except (DamagedError, NotFoundError, ModelLoadError, KeyError) as error:
        _warn_of_damage(error)
    return None


def _warn_of_damage(error: Exception) -> None:
    warn("damaged-cache", f"Rebuilding a damaged cache. {error}")


def _key(model: nn.Module, inputs: Inputs, config: ExportConfig) -> str:
    tensors = (*model.named_parameters(), *model.named_buffers())
    classes = {kind for part in model.modules() for kind in type(part).__mro__}
    facts = [
        torch.__version__,
        config.model_dump(exclude={"inputs"}),
        [(name, digest(tensor)) for name, tensor in tensors],
        [(item.name, item.keyword, item.example.dtype, item.example.shape) for item in inputs],
        [(name, type(part).__qualname__, _settings(part)) for name, part in model.named_modules()],
        sorted(_source(kind) for kind in classes),
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _settings(module: nn.Module) -> dict[str, object]:
    """Return the attributes that a trace would fix."""
    return {k: _facts(v) for k, v in vars(module).items() if k not in MODULE_INTERNALS}


def _facts(value: object, depth: int = 0) -> object:
    """Return a comparable form of a value, which is the same in every process."""
    if isinstance(value, int | float | str | Enum | torch.dtype | None):
        return value
    if isinstance(value, torch.Tensor):
        return digest(value)
    if isinstance(value, np.ndarray):
        return repr(value.tolist())
    if isinstance(value, nn.Module | ModuleType) or depth > _MAX_DEPTH:
        return None
    if isinstance(value, set | frozenset):
        return sorted(repr(_facts(item, depth + 1)) for item in value)
    if isinstance(value, partial):
        return _facts((value.func, value.args, value.keywords), depth + 1)
    if isinstance(value, type) or inspect.isroutine(value):
        return getattr(value, "__qualname__", None), _source(value)
    return [(str(key), _facts(item, depth + 1)) for key, item in members(value)]


def _source(code: Callable[..., object]) -> str:
    if not str(getattr(code, "__module__", "")).startswith("torch."):
        with suppress(OSError, TypeError):  # it is built in, or was typed at a prompt
            return inspect.getsource(code)
    return ""
