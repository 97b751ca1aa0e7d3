"""How far a Trainer has come: its state, its callbacks', and each rank's place in the data."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypedDict

import torch
from transformers import Trainer
from transformers.trainer_callback import ExportableState

from ckptmgr.data.named import NamedPositions
from ckptmgr.objects.huggingface.records import PROCESSOR_FILES
from ckptmgr.secrets import mask_urls

# The rest of a TrainerState is settings, which come from this launch's arguments.
_RESTORED = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "log_history",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)


class Progress:
    """The Trainer's state and its callbacks', laid out as in `trainer_state.json`.

    The files of its tokenizer are saved with it, and never restored.
    """

    def __init__(
        self,
        trainer: Trainer,
        processor_files: Mapping[str, torch.Tensor],
        epoch_length: int | None,
    ) -> None:
        self._trainer = trainer
        self._processor_files = processor_files
        self._epoch_length = epoch_length

    def epoch_length(self) -> int | None:
        """Return the length of the loader, from which Trainer may derive `max_steps`."""
        return self._epoch_length

    def state_dict(self) -> dict[str, object]:
        callbacks = {}
        for name, group in self._callbacks().items():
            states = [callback.state() for callback in group]
            callbacks[name] = states if len(states) > 1 else states[0]
        state = {**vars(self._trainer.state), "stateful_callbacks": callbacks}
        if best := state.get("best_model_checkpoint"):
            state["best_model_checkpoint"] = mask_urls(best)
        if self._processor_files:
            state[PROCESSOR_FILES] = dict(self._processor_files)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self._trainer.state).update({key: state[key] for key in _RESTORED if key in state})
        saved_callbacks = state.get("stateful_callbacks") or {}
        for name, group in self._callbacks().items():
            saved = saved_callbacks.get(name, [])
            if not isinstance(saved, list):
                saved = [saved]
            latest = saved[-len(group) :]  # Trainer appends to these lists at every save
            for callback, own in zip(group, latest, strict=False):
                _restore_callback(callback, own)

    def _callbacks(self) -> dict[str, list[ExportableState]]:
        groups = defaultdict(list)
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState):
                groups[type(callback).__name__].append(callback)
        return groups


def _restore_callback(callback: ExportableState, saved: Mapping[str, Any]) -> None:
    """Restore it in place. Trainer would build a new one, where the script may hold the old."""
    if saved.get("args", {}) != callback.state().get("args", {}):
        rebuilt = type(callback)(**saved["args"])
        vars(callback).update(vars(rebuilt))
    for attribute, value in saved.get("attributes", {}).items():
        setattr(callback, attribute, value)


class Unlogged(TypedDict, total=False):
    """What Trainer has summed up since it last logged, at `since_step`."""

    loss: torch.Tensor
    since_step: int
    flos: float


@dataclass
class RankProgress:
    """What Trainer's own checkpoints leave out, and an exact resume needs.

    Attributes:
        batching: The settings that give `batches` its meaning. Empty before the first epoch.
        epoch: The epoch under way. Trainer cannot work it out for a stream that starts over.
        batches: How many of that epoch's batches have been trained on.
        is_exhausted: Whether the epoch has no more steps to take.
        has_ended: Whether the end of the epoch has had its logging, evaluation and save.
        unlogged: The loss and operations that have been summed up since the last log.
        loaders: Where the loader for training stands, and any that evaluation keeps.
    """

    batching: list[int | None] = field(default_factory=list)
    epoch: int = 0
    batches: int = 0
    is_exhausted: bool = False
    has_ended: bool = False
    unlogged: Unlogged = field(default_factory=Unlogged)
    loaders: NamedPositions = field(default_factory=NamedPositions)

    def state_dict(self) -> dict[str, object]:
        return vars(self) | {"loaders": self.loaders.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loaders.load_state_dict(state.get("loaders", {}))
        known = vars(self).keys() - {"loaders"}
        vars(self).update({key: value for key, value in state.items() if key in known})
