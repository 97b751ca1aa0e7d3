"""How far a Trainer has come: its state, its callbacks', and each rank's place in the data."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypedDict

import numpy as np
import torch
from transformers import Trainer
from transformers.trainer_callback import ExportableState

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


class Streams(TypedDict, total=False):
    """The state of the host's random generators. It is empty until they have been noted."""

    python: tuple[object, ...]
    numpy: Any
    torch: torch.Tensor


class Unlogged(TypedDict, total=False):
    """What Trainer has summed up since it last logged, at `since_step`."""

    loss: torch.Tensor
    since_step: int
    flos: float


def host_streams() -> Streams:
    """Return the random streams that a sampler, dataset or collator may draw from."""
    numpy = np.random.get_state(legacy=False)
    return {"python": random.getstate(), "numpy": numpy, "torch": torch.get_rng_state()}


def set_host_streams(streams: Streams) -> None:
    """Put back what `host_streams` returned."""
    random.setstate(streams["python"])
    np.random.set_state(streams["numpy"])
    torch.set_rng_state(streams["torch"].cpu())


@dataclass
class RankProgress:
    """What Trainer's own checkpoints leave out, and an exact resume needs.

    Attributes:
        batching: The settings that give `batches` its meaning. Empty before the first epoch.
        epoch: The epoch under way. Trainer cannot work it out for a stream that starts over.
        batches: How many of that epoch's batches have been trained on.
        last_step_batches: How many of those the last step took.
        epoch_streams: The random streams as the epoch began, from which it may be shuffled.
        step_streams: The random streams as the last step fetched its batches.
        is_exhausted: Whether the epoch has no more steps to take.
        has_ended: Whether the end of the epoch has had its logging, evaluation and save.
        unlogged: The loss and operations that have been summed up since the last log.
    """

    batching: list[int | None] = field(default_factory=list)
    epoch: int = 0
    batches: int = 0
    last_step_batches: int = 0
    epoch_streams: Streams = field(default_factory=Streams)
    step_streams: Streams = field(default_factory=Streams)
    is_exhausted: bool = False
    has_ended: bool = False
    unlogged: Unlogged = field(default_factory=Unlogged)

    def begin_epoch(self, epoch: int) -> None:
        """Start an epoch from its first batch."""
        self.epoch = epoch
        self.batches = 0
        self.epoch_streams = {}

    def note_step(self, batches: int, streams: Streams) -> None:
        """Count the batches that a step has fetched, from these random streams."""
        self.batches += batches
        self.last_step_batches = batches
        self.step_streams = streams

    def state_dict(self) -> dict[str, object]:
        return dict(vars(self))

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        vars(self).update(state)


class ResumedLoader:
    """Brings a loader to where it stood at the save.

    accelerate collates one batch ahead, and a collator may draw random numbers, as for masking. So
    the last step's batches are fetched again, from the random streams that they first had.
    """

    def __init__(self, skip: Callable[[int], Iterable[object]], progress: RankProgress) -> None:
        """`skip` returns the loader without that many of its first batches."""
        self._progress = progress
        self._earlier = progress.batches - progress.last_step_batches
        self._loader = skip(max(self._earlier - 1, 0))

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[object]:
        progress = self._progress
        streams = host_streams()
        set_host_streams(progress.epoch_streams)
        batches = iter(self._loader)
        if self._earlier:
            next(batches, None)
            set_host_streams(progress.step_streams)
        list(islice(batches, progress.last_step_batches))
        set_host_streams(streams)
        return batches
