"""Detects DeepSpeed's engine, which looks like a module but has state outside `state_dict`."""

from collections.abc import Mapping

from torch import nn

from ckptmgr.errors import CheckpointError
from ckptmgr.index.shards import is_a
from ckptmgr.logs import Notice
from ckptmgr.objects.module_tree import all_parameters

_ADVICE = "Use the engine's own save_checkpoint and load_checkpoint."


def check_engines(objects: Mapping[str, object]) -> list[Notice]:
    """Refuse what DeepSpeed has partitioned over the ranks. Return a warning for each engine."""
    engines = {name: value for name, value in objects.items() if is_a(value, "DeepSpeedEngine")}
    inside_partitioners = set()
    for engine in engines.values():
        wrapper = getattr(engine, "optimizer", None)
        if wrapper is not None and _partitions(wrapper):
            inside_partitioners.add(id(wrapper.optimizer))
    for name, value in objects.items():
        if isinstance(value, nn.Module):
            is_partitioned = any(hasattr(each, "ds_tensor") for each in all_parameters(value))
        else:
            is_partitioned = _partitions(value) or id(value) in inside_partitioners
        if is_partitioned:
            raise CheckpointError(
                f"DeepSpeed has partitioned {name}, so a checkpoint would hold only one rank's "
                f"part of it. {_ADVICE}"
            )
    return [
        Notice(
            "deepspeed-engine",
            f"{name} is a DeepSpeed engine, of which only the module's weights are saved: not its "
            f"optimizer, fp32 weights, loss scale, scheduler or step count. {_ADVICE}",
        )
        for name in engines
    ]


def _partitions(optimizer: object) -> bool:
    return is_a(optimizer, "ZeROOptimizer", "DeepSpeedZeroOptimizer", "BF16_Optimizer")
