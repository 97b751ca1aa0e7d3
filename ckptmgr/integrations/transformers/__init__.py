"""`manage(trainer)`: a Hugging Face Trainer's checkpoints, saved and resumed by ckptmgr."""

import inspect
from typing import Any

import transformers
from transformers import Trainer

from ckptmgr.config.manager import read_config
from ckptmgr.config.policy import Keep, Retention, rules
from ckptmgr.errors import CheckpointError, join_truncated
from ckptmgr.integrations.transformers.hooks import METHODS, Hooks
from ckptmgr.integrations.transformers.manager import TrainerManager, best_metric
from ckptmgr.logs import log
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
    _refuse_settings(trainer)
    if given := sorted(policy.keys() & _TRAINERS_OWN):
        raise CheckpointError(f"manage takes the {given[0]} from the Trainer: drop {given[0]}=.")
    directory = trainer.args.output_dir or "" if directory is None else directory
    keywords = _defaults(trainer) | {k: v for k, v in policy.items() if v is not None}
    keywords["keep"] = _keep(trainer, directory, policy.get("keep"))
    manager = TrainerManager(trainer, directory, keywords)
    Hooks(trainer, manager).install()
    _warn_of_overrides(trainer)
    return manager


def _require_methods(trainer: Trainer) -> None:
    def is_as_expected(name: str, parameters: str) -> bool:
        method = getattr(Trainer, name, None)
        return (
            callable(method) and [*inspect.signature(method).parameters][1:] == parameters.split()
        )

    if changed := [name for name in METHODS if not is_as_expected(name, METHODS[name])]:
        raise CheckpointError(
            f"manage cannot work with transformers {transformers.__version__}, whose Trainer lacks "
            f"or has changed {join_truncated(changed)}. It is tested with {_TESTED}. Run: "
            "pip install 'transformers==5.27.*'"
        )
    if "_save_checkpoint" in vars(trainer):
        raise CheckpointError("This Trainer is managed already. Call manage once for each Trainer.")


def _refuse_settings(trainer: Trainer) -> None:
    args = trainer.args
    refusals = {
        "DeepSpeed keeps state that only it can save. Use FSDP, or go without manage": (
            trainer.is_deepspeed_enabled
        ),
        "XLA devices need Trainer's own way to save. Go without manage": args.device.type == "xla",
        "push_to_hub=True would push each checkpoint's folder, and there will be none. Set "
        "hub_strategy='end'": args.push_to_hub and args.hub_strategy != "end",
        "save_only_model=True makes checkpoints that cannot be resumed. Drop it, and use export= "
        "or save_model() for the weights alone": args.save_only_model,
        "enable_jit_checkpoint=True saves in the middle of a step. Drop it, and pass "
        "stop_signals=['SIGTERM'] to manage": args.enable_jit_checkpoint,
    }
    if reason := next((reason for reason, applies in refusals.items() if applies), None):
        raise CheckpointError(f"Cannot manage this Trainer: {reason}.")


def _defaults(trainer: Trainer) -> dict[str, object]:
    parts = trainer.model.modules() if trainer.model else ()
    is_peft = any(getattr(part, "peft_config", None) for part in parts)
    return {
        "args": trainer.args.to_dict(),
        "skip_frozen": "all" if is_peft else False,
        "write_on": "node" if trainer.args.save_on_each_node else "main",
    }


def _keep(trainer: Trainer, directory: Location, given: object) -> Retention:
    """Return the script's rules or else `save_total_limit`, with the best checkpoint added."""
    args, metric = trainer.args, best_metric(trainer)
    if given is None:
        limit = max(args.save_total_limit or 0, 0)
        given = Keep(last=max(limit - bool(metric), 1) if limit else None)  # the best one counts
    keep = rules(read_config({"directory": directory, "keep": given}).keep)
    if metric is None:
        return keep
    return *keep, Keep(best=1, metric=metric, mode="max" if args.greater_is_better else "min")


def _warn_of_overrides(trainer: Trainer) -> None:
    overrides = [
        f"{kind.__name__}.{name}"
        for kind in type(trainer).__mro__
        for name in _NEVER_CALLED
        if name in vars(kind) and not kind.__module__.startswith("transformers.")
        # TRL's only writes a model card.
        if not (name == "_save_checkpoint" and kind.__module__.startswith("trl."))
    ]
    if overrides and trainer.is_world_process_zero():
        log.warning(
            "%s will not be called under manage. If that saves or restores state of its own, pass "
            "the state to manage as state={...}.",
            join_truncated(overrides),
        )
