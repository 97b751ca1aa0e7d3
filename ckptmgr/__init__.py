"""Fast, atomic, verified checkpoints for PyTorch training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

try:
    import fcntl as _fcntl  # noqa: F401
except ImportError:
    raise ImportError(
        "ckptmgr needs Linux, macOS or WSL. It does not run on Windows itself."
    ) from None

from ckptmgr.errors import (
    CheckpointError,
    ConflictError,
    DamagedError,
    DivergedError,
    MismatchError,
    NotFoundError,
    RankError,
    StorageError,
)

if TYPE_CHECKING:
    from ckptmgr import deploy as deploy
    from ckptmgr.catalog import CheckpointInfo, list_checkpoints
    from ckptmgr.catalog.evaluating import add_metrics, find_checkpoint
    from ckptmgr.catalog.following import follow
    from ckptmgr.config.export import ExportConfig, InputSpec
    from ckptmgr.config.manager import CheckpointConfig
    from ckptmgr.config.policy import Every, Keep
    from ckptmgr.config.weights import InitFrom
    from ckptmgr.data.elastic import ElasticLoader
    from ckptmgr.deploy.pipeline import export
    from ckptmgr.files import load, save
    from ckptmgr.manager import CheckpointManager
    from ckptmgr.stats import CheckpointStats
    from ckptmgr.weights import (
        WeightsReport,
        average,
        load_safetensors,
        load_weights,
        save_safetensors,
    )

__all__ = [
    "CheckpointConfig",
    "CheckpointError",
    "CheckpointInfo",
    "CheckpointManager",
    "CheckpointStats",
    "ConflictError",
    "DamagedError",
    "DivergedError",
    "ElasticLoader",
    "Every",
    "ExportConfig",
    "InitFrom",
    "InputSpec",
    "Keep",
    "MismatchError",
    "NotFoundError",
    "RankError",
    "StorageError",
    "WeightsReport",
    "add_metrics",
    "average",
    "export",
    "find_checkpoint",
    "follow",
    "list_checkpoints",
    "load",
    "load_safetensors",
    "load_weights",
    "save",
    "save_safetensors",
]

# Resolved on first use, so that listing a run does not pay for importing torch.
_HOMES = {
    "CheckpointConfig": "config.manager",
    "CheckpointInfo": "catalog",
    "CheckpointManager": "manager",
    "CheckpointStats": "stats",
    "ElasticLoader": "data.elastic",
    "Every": "config.policy",
    "ExportConfig": "config.export",
    "InitFrom": "config.weights",
    "InputSpec": "config.export",
    "Keep": "config.policy",
    "WeightsReport": "weights",
    "add_metrics": "catalog.evaluating",
    "average": "weights",
    "export": "deploy.pipeline",
    "find_checkpoint": "catalog.evaluating",
    "follow": "catalog.following",
    "list_checkpoints": "catalog",
    "load": "files",
    "load_safetensors": "weights",
    "load_weights": "weights",
    "save": "files",
    "save_safetensors": "weights",
}

if not TYPE_CHECKING:  # a visible __getattr__ would hide typos from type checkers

    def __getattr__(name: str) -> Any:
        if name in _HOMES:
            return getattr(import_module(f"ckptmgr.{_HOMES[name]}"), name)
        if name == "deploy":
            return import_module("ckptmgr.deploy")
        if name == "__version__":
            return import_module("importlib.metadata").version("ckptmgr")
        raise AttributeError(f"module 'ckptmgr' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
