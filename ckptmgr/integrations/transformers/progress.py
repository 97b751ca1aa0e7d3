"""How far a Trainer has come: its state, its callbacks', and each rank's place in the data."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from transformers import Trainer
from transformers.trainer_callback import ExportableState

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
    """The Trainer's state and its callbacks', laid out as in `trainer_state.json`."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        callbacks = {
            name: [each.state() for each in group] if len(group) > 1 else group[0].state()
            for name, group in self._callbacks().items()
        }
        state = {**vars(self._trainer.state), "stateful_callbacks": callbacks}
        if best := state.get("best_model_checkpoint"):
            state["best_model_checkpoint"] = mask_urls(best)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self._trainer.state).update({key: state[key] for key in _RESTORED if key in state})
        for name, group in self._callbacks().items():
            saved = (state.get("stateful_callbacks") or {}).get(name, [])
            saved = saved if isinstance(saved, list) else [saved]
            # Trainer appends to these lists at every save. And it would build new callbacks, where
            # the script may hold the old ones.
            for callback, own in zip(group, saved[-len(group) :], strict=False):
                if own.get("args", {}) != callback.state().get("args", {}):
                    vars(callback).update(vars(type(callback)(**own["args"])))
                for attribute, value in own.get("attributes", {}).items():
                    setattr(callback, attribute, value)

    def _callbacks(self) -> dict[str, list[ExportableState]]:
        groups = defaultdict(list)
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState):
                groups[type(callback).__name__].append(callback)
        return groups


Streams = dict[str, Any]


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
    epoch_streams: Streams = field(default_factory=dict)
    step_streams: Streams = field(default_factory=dict)
    is_exhausted: bool = False
    has_ended: bool = False
    unlogged: dict[str, Any] = field(default_factory=dict)

    def state_dict(self) -> dict[str, Any]:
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
        self._progress, self._earlier = progress, progress.batches - progress.last_step_batches
        self._loader = skip(max(self._earlier - 1, 0))

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[object]:
        progress, streams = self._progress, host_streams()
        set_host_streams(progress.epoch_streams)
        batches = iter(self._loader)
        if self._earlier:
            next(batches, None)
            set_host_streams(progress.step_streams)
        list(islice(batches, progress.last_step_batches))
        set_host_streams(streams)
        return batches
