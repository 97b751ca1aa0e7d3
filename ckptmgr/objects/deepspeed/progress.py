"""How far an engine has come: its counts, its loss scale, and its place within a step."""

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict

import torch

from ckptmgr.objects.deepspeed.engines import EngineView
from ckptmgr.objects.inner_optimizers import state_of

_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class EngineProgress(TypedDict):
    """What a checkpoint has for an engine itself. docs/format.md says what the keys mean."""

    global_steps: int
    global_samples: int
    skipped_steps: int
    micro_steps: int
    gradient_accumulation_steps: int
    unused_gradients: bool
    loss_scale: NotRequired[Mapping[str, float]]
    grad_scaler: NotRequired[dict[str, Any]]


def progress_of(engine: EngineView) -> EngineProgress:
    """Return an engine's progress."""
    raw = engine.raw
    progress = EngineProgress(
        global_steps=raw.global_steps,
        global_samples=raw.global_samples,
        skipped_steps=raw.skipped_steps,
        micro_steps=raw.micro_steps,
        gradient_accumulation_steps=raw.gradient_accumulation_steps(),
        unused_gradients=is_inside_step(engine),
    )
    scale = _dynamic_scale(engine)
    if scale is not None:
        progress["loss_scale"] = {name: getattr(scale, name) for name in _SCALE}
    scaler = _grad_scaler(engine)
    if scaler is not None:
        progress["grad_scaler"] = scaler.state_dict()
    return progress


def set_progress(engine: EngineView, progress: EngineProgress) -> None:
    """Put back what `progress_of` returned, as far as this engine has the same parts."""
    raw = engine.raw
    raw.global_steps = progress["global_steps"]
    raw.global_samples = progress["global_samples"]
    raw.skipped_steps = progress["skipped_steps"]
    raw.micro_steps = progress["micro_steps"]
    # The count of batches says where a step ends, and a step may have other batches now.
    if raw.gradient_accumulation_steps() != progress["gradient_accumulation_steps"]:
        raw.micro_steps = raw.global_steps * raw.gradient_accumulation_steps()
    scale = _dynamic_scale(engine)
    if scale is not None and "loss_scale" in progress:
        for name in _SCALE:
            setattr(scale, name, progress["loss_scale"][name])
    scaler = _grad_scaler(engine)
    if scaler is not None and progress.get("grad_scaler"):
        scaler.load_state_dict(progress["grad_scaler"])


def follow_optimizer(engine: EngineView) -> None:
    """Set the counts by the optimizer's steps, for a checkpoint that no engine has saved."""
    states = state_of(engine.optimizer).values()
    counts = [state.get("step", 0) for state in states if isinstance(state, dict)]
    steps = max(map(int, counts), default=0)
    raw = engine.raw
    raw.global_steps = steps
    raw.global_samples = steps * raw.train_batch_size()
    raw.skipped_steps = 0
    raw.micro_steps = steps * raw.gradient_accumulation_steps()


def is_inside_step(engine: EngineView) -> bool:
    """Tell whether an engine has accumulated gradients that no step has used yet."""
    raw = engine.raw
    if not raw.managed_gradient_accumulation():
        return bool(raw._unmanaged_backward_count)
    if raw._is_gradient_accumulation_boundary is not None:  # the script says where steps end
        return not raw._is_gradient_accumulation_boundary
    return bool(raw.micro_steps % raw.gradient_accumulation_steps())


class Accumulation:
    """Recognizes a loop that calls `maybe_save` after each batch, while a step takes several.

    DeepSpeed's own examples loop that way. A save inside a step would lose its gradients so far.
    """

    def __init__(self, engines: Sequence[EngineView]) -> None:
        self._engines = engines
        self._batches: list[int] = []
        self.note()

    def note(self) -> None:
        """Remember how many batches each engine has had."""
        self._batches = [engine.raw.micro_steps for engine in self._engines]

    def goes_on(self) -> bool:
        """Tell whether one batch has passed since the last `note`, and has not ended its step."""
        for engine, batches in zip(self._engines, self._batches, strict=True):
            if engine.raw.micro_steps == batches + 1 and is_inside_step(engine):
                return True
        return False


def _dynamic_scale(engine: EngineView) -> object:
    """Return what holds the loss scale, unless that is a constant of the script's."""
    scaler = getattr(engine.wrapper, "loss_scaler", None)
    if scaler is not None:
        return scaler if scaler.dynamic else None
    config = getattr(engine.wrapper, "loss_scale_config", None)  # as stage 0 has it
    if config is not None and config.dynamic_loss_scale:
        return config
    return None


def _grad_scaler(engine: EngineView) -> torch.amp.GradScaler | None:
    """Return the scaler that an engine has under `torch_autocast` in fp16."""
    scaler: torch.amp.GradScaler | None = engine.raw.torch_autocast_z0_gradscaler
    return scaler or getattr(engine.wrapper, "torch_autocast_gradscaler", None)
