"""Detects DeepSpeed's engine, which looks like a module but has state outside `state_dict`."""

from collections.abc import Mapping

from torch import nn

from ckptmgr.errors import CheckpointError
from ckptmgr.index.shards import is_a

_ADVICE = "Use the engine's own save_checkpoint and load_checkpoint."


def check_engines(objects: Mapping[str, object]) -> list[str]:
    """Refuse what DeepSpeed has partitioned over the ranks. Return a warning for each engine."""
    engines = {name: value for name, value in objects.items() if is_a(value, "DeepSpeedEngine")}
    wrappers = (getattr(engine, "optimizer", None) for engine in engines.values())
    inner = [wrapper.optimizer for wrapper in wrappers if wrapper and _partitions(wrapper)]
    for name, value in objects.items():
        if isinstance(value, nn.Module):
            is_partitioned = any(hasattr(tensor, "ds_tensor") for tensor in value.parameters())
        else:
            is_partitioned = _partitions(value) or any(value is each for each in inner)
        if is_partitioned:
            raise CheckpointError(
                f"DeepSpeed has partitioned {name}, so a checkpoint would hold only one rank's "
                f"part of it. {_ADVICE}"
            )
    return [
        f"{name} is a DeepSpeed engine, of which only the module's weights are saved: not its "
        f"optimizer, fp32 weights, loss scale, scheduler or step count. {_ADVICE}"
        for name in engines
    ]


def _partitions(optimizer: object) -> bool:
    return is_a(optimizer, "ZeROOptimizer", "DeepSpeedZeroOptimizer", "BF16_Optimizer")
