"""`manage(trainer)`: a Hugging Face Trainer's checkpoints, saved and resumed by ckptmgr."""

import inspect
from typing import Any, Literal

import transformers
from transformers import Trainer

from ckptmgr.config.manager import read_config
from ckptmgr.config.policy import Keep, Retention, rules
from ckptmgr.errors import CheckpointError, join_truncated
from ckptmgr.integrations.transformers.base_model import saves_adapter_alone
from ckptmgr.integrations.transformers.hooks import METHODS, Hooks
from ckptmgr.integrations.transformers.manager import TrainerManager, best_metric
from ckptmgr.logs import warn
from ckptmgr.manager import CheckpointManager
from ckptmgr.storage import Location

__all__ = ["manage"]

_TESTED = "transformers 5.27, with accelerate 1.16, peft 0.22 and trl 1.20"
_TRAINERS_OWN = {"model", "optimizer", "scheduler", "scaler"}
# A subclass overrides these to put state of its own into Trainer's folders, or to get it back.
_NEVER_CALLED = (
    "_save_checkpoint",
    "_save_optimizer_and_scheduler",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_best_model",
)


def manage(trainer: Trainer, directory: Location | None = None, **policy: Any) -> CheckpointManager:
    """Put a Trainer's checkpoints under a manager, and return the manager.

    `trainer.train()` then resumes by itself, and writes `checkpoint-N.pth`, where N is
    `global_step - 1`. Every rank calls this.

    Args:
        trainer: A `Trainer` or a subclass, such as TRL's.
        directory: The run's folder, as a path or URL. By default, `output_dir`.
        **policy: `CheckpointManager`'s keywords, except the objects that the Trainer has. `keep`
            defaults to `save_total_limit`, and for a PEFT model `skip_frozen` defaults to `"all"`.

    Raises:
        CheckpointError: If the Trainer has a setting that cannot be honoured, or this release of
            transformers lacks the methods that it takes.
    """
    if not isinstance(trainer, Trainer):
        raise CheckpointError(
            f"manage takes a transformers.Trainer, not a {type(trainer).__name__}."
        )
    _require_methods(trainer)
    if reason := _reason_to_refuse(trainer):
        raise CheckpointError(f"Cannot manage this Trainer: {reason}.")
    if given := sorted(policy.keys() & _TRAINERS_OWN):
        raise CheckpointError(f"manage takes the {given[0]} from the Trainer: drop {given[0]}=.")

    if directory is None:
        directory = trainer.args.output_dir or ""
    keywords = _defaults(trainer)
    keywords |= {name: value for name, value in policy.items() if value is not None}
    keywords["keep"] = _keep(trainer, directory, policy.get("keep"))
    manager = TrainerManager(trainer, directory, keywords)
    Hooks(trainer, manager).install()
    _warn_of_overrides(trainer)
    return manager


def _require_methods(trainer: Trainer) -> None:
    changed = [name for name, expected in METHODS.items() if _parameters(name) != expected.split()]
    if changed:
        raise CheckpointError(
            f"manage cannot work with transformers {transformers.__version__}, whose Trainer lacks "
            f"or has changed {join_truncated(changed)}. It is tested with {_TESTED}. Run: "
            "pip install 'transformers==5.27.*'"
        )
    if "_save_checkpoint" in vars(trainer):
        raise CheckpointError("This Trainer is managed already. Call manage once for each Trainer.")


def _parameters(name: str) -> list[str] | None:
    """Return what one of Trainer's methods takes after `self`, or None if there is none such."""
    method = getattr(Trainer, name, None)
    if not callable(method):
        return None
    return list(inspect.signature(method).parameters)[1:]


def _reason_to_refuse(trainer: Trainer) -> str | None:
    args = trainer.args
    if args.device.type == "xla":
        return "XLA devices need Trainer's own way to save. Go without manage"
    if args.push_to_hub and args.hub_strategy != "end":
        return (
            "push_to_hub=True would push each checkpoint's folder, and there will be none. Set "
            "hub_strategy='end'"
        )
    if args.save_only_model:
        return (
            "save_only_model=True makes checkpoints that cannot be resumed. Drop it, and use "
            "export= or save_model() for the weights alone"
        )
    if args.enable_jit_checkpoint:
        return (
            "enable_jit_checkpoint=True saves in the middle of a step. Drop it, and pass "
            "stop_signals=['SIGTERM'] to manage"
        )
    return None


def _defaults(trainer: Trainer) -> dict[str, object]:
    defaults: dict[str, object] = {"args": trainer.args.to_dict()}
    if saves_adapter_alone(trainer.model):
        defaults["skip_frozen"] = "all"
    if trainer.args.save_on_each_node:
        defaults["write_on"] = "node"
    return defaults


def _keep(trainer: Trainer, directory: Location, given: object) -> Retention:
    """Return the script's rules or else `save_total_limit`, with the best checkpoint added."""
    if given is None:
        given = Keep(last=_newest_to_keep(trainer))
    keep = rules(read_config({"directory": directory, "keep": given}).keep)
    metric = best_metric(trainer)
    if metric is None:
        return keep
    mode: Literal["max", "min"] = "max" if trainer.args.greater_is_better else "min"
    return (*keep, Keep(best=1, metric=metric, mode=mode))


def _newest_to_keep(trainer: Trainer) -> int | None:
    limit: int | None = trainer.args.save_total_limit
    if limit is None or limit <= 0:
        return None
    if best_metric(trainer):  # the best one counts towards the limit
        return max(limit - 1, 1)
    return limit


def _warn_of_overrides(trainer: Trainer) -> None:
    overrides = []
    for kind in type(trainer).__mro__:
        package = kind.__module__.partition(".")[0]
        for name in _NEVER_CALLED:
            writes_only_a_model_card = package == "trl" and name == "_save_checkpoint"
            if name in vars(kind) and package != "transformers" and not writes_only_a_model_card:
                overrides.append(f"{kind.__name__}.{name}")
    if overrides and trainer.is_world_process_zero():
        warn(
            "trainer-override-ignored",
            f"{join_truncated(overrides)} will not be called under manage. If that saves or "
            "restores state of its own, pass the state to manage as state={...}.",
        )
