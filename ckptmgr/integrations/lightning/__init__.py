"""`manage(trainer)` for Lightning, and a plugin that only writes and reads its own files."""

from typing import Any

from ckptmgr.errors import CheckpointError, join_truncated
from ckptmgr.integrations.lightning.hooking import Trainer, is_hooked, package_of
from ckptmgr.integrations.lightning.hooks import Hooks, missing_methods
from ckptmgr.integrations.lightning.manager import FitManager
from ckptmgr.integrations.lightning.model_checkpoints import ModelCheckpoints
from ckptmgr.integrations.lightning.plugin import CheckpointIO
from ckptmgr.manager import CheckpointManager
from ckptmgr.storage import Location

__all__ = ["CheckpointIO", "manage"]

_TRAINERS_OWN = {"model", "optimizer", "scheduler", "scaler"}


def manage(trainer: Trainer, directory: Location | None = None, **policy: Any) -> CheckpointManager:
    """Put a Lightning Trainer's checkpoints under a manager, and return the manager.

    `trainer.fit()` then resumes by itself, and writes `checkpoint-N.pth`, where N is
    `global_step - 1`. Every rank calls this.

    Args:
        trainer: A `Trainer` from `lightning` or `pytorch_lightning`.
        directory: The run's folder, as a path or URL. By default, `ModelCheckpoint`'s `dirpath`,
            or else `checkpoints` in the Trainer's `default_root_dir`.
        **policy: `CheckpointManager`'s keywords, except the objects that the Trainer has. Without
            `every`, `ModelCheckpoint` says when to save and, without `keep`, what to keep.

    Raises:
        CheckpointError: If this release of Lightning lacks the methods that it takes.
    """
    package = package_of(trainer)
    if missing := list(missing_methods(trainer)):
        raise CheckpointError(
            f"manage cannot work with Lightning {package.__version__}, whose Trainer lacks "
            f"{join_truncated(missing)}. Run: pip install 'lightning==2.6.*'"
        )
    if is_hooked(trainer.fit_loop, "run"):
        raise CheckpointError("This Trainer is managed already. Call manage once for each Trainer.")
    if isinstance(trainer.accelerator, package.accelerators.XLAAccelerator):
        raise CheckpointError("Cannot manage this Trainer: XLA devices need Lightning's own saves.")
    if given := sorted(policy.keys() & _TRAINERS_OWN):
        raise CheckpointError(f"manage takes the {given[0]} from the Trainer: drop {given[0]}=.")

    callbacks = ModelCheckpoints(trainer)
    if directory is None:
        directory = callbacks.folder() or f"{trainer.default_root_dir}/checkpoints"
    keywords = {name: value for name, value in policy.items() if value is not None}
    manager = FitManager(directory, keywords, callbacks)
    Hooks(trainer, manager, callbacks).install()
    return manager
