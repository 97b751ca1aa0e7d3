"""Refuses the features of DeepSpeed that keep state where a checkpoint would miss it."""

from collections.abc import Iterator
from typing import Any

from ckptmgr.errors import CheckpointError, join_truncated
from ckptmgr.index.shards import is_a
from ckptmgr.objects.deepspeed.partitions import READERS
from ckptmgr.objects.inner_optimizers import has_own_load

TESTED = "0.20"
"""The releases of DeepSpeed that the tests run on."""


def require_supported(engine: object) -> None:
    """Raise if an engine has a feature that is not supported."""
    features = [*_parallelism(engine), *_zero_options(engine), *_others(engine)]
    if features:
        raise CheckpointError(
            f"Cannot manage a DeepSpeed engine with {join_truncated(features)}, since a checkpoint "
            "would lack some of its state. Turn that off, or use the engine's own save_checkpoint."
        )


def _parallelism(engine: Any) -> Iterator[str]:
    if engine.pipeline_parallelism:
        yield "pipeline parallelism"
    elif engine.mp_world_size > 1 or engine.autotp_size() > 1:
        yield "tensor parallelism"
    if engine.has_moe_layers:
        yield "expert parallelism (MoE)"
    if is_a(engine, "DeepSpeedHybridEngine"):
        yield "hybrid_engine"


def _zero_options(engine: Any) -> Iterator[str]:
    offloads = (engine.zero_offload_optimizer(), engine.zero_offload_param())
    if any(offload is not None and offload.device == "nvme" for offload in offloads):
        yield "NVMe offload"
    if engine.zero_cpu_offload() and engine.zero_partial_offload() != 1:
        yield "an offload ratio below 1"
    if engine.zero_hpz_partition_size() > 1:
        yield "zero_hpz_partition_size"
    if engine.zero_quantized_weights() or engine.zero_quantized_nontrainable_weights():
        yield "quantized weights"

    wrapper = engine.optimizer
    kind = type(wrapper).__name__
    if not is_a(wrapper, "DeepSpeedOptimizer"):
        return
    if kind not in READERS:
        yield kind
    elif engine.zero_optimization() and not _may_be_elementwise(wrapper.optimizer):
        yield f"{type(wrapper.optimizer).__name__} under ZeRO"


def _others(engine: Any) -> Iterator[str]:
    if engine.is_deepcompile_enabled():
        yield "DeepCompile"
    if engine.curriculum_learning_enabled() or engine.random_ltd_enabled():
        yield "data_efficiency"
    if engine.optimized_linear_lora_enabled:
        yield "OptimizedLinear"


def _may_be_elementwise(optimizer: Any) -> bool:
    """Rule out Muon, and those with a layout of their own, such as the 8-bit ones."""
    if is_a(optimizer, "MuonWithAuxAdam"):
        return False
    return is_a(optimizer, "DeepSpeedCPUOptimizer") or not has_own_load(optimizer)
