"""Artifacts for serving, each checked against the model. `ckptmgr.export` makes them."""

from ckptmgr.deploy.artifact import Artifact
from ckptmgr.deploy.cache import cached_torchscript
from ckptmgr.deploy.engine import Engine
from ckptmgr.deploy.errors import ConversionError, ExportError, ModelLoadError, ParityError
from ckptmgr.deploy.loading import load
from ckptmgr.deploy.model_folder import tvm_from_folder

__all__ = [
    "Artifact",
    "ConversionError",
    "Engine",
    "ExportError",
    "ModelLoadError",
    "ParityError",
    "cached_torchscript",
    "load",
    "tvm_from_folder",
]
