"""The positions of the loaders that Lightning has set up for training and validation."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any

from ckptmgr.data.bookmarks import Bookmark, change_notice
from ckptmgr.data.elastic import ElasticLoader, steps_left
from ckptmgr.data.internals import lent
from ckptmgr.data.named import NamedPositions
from ckptmgr.data.order import Stateful
from ckptmgr.data.position import LoaderPosition, can_follow
from ckptmgr.data.wrappers import length_of
from ckptmgr.integrations.lightning.hooking import Trainer
from ckptmgr.logs import warn
from ckptmgr.progress import progress


class Loaders:
    """Registered with the manager. Lightning builds the loaders only after the resume."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._positions = NamedPositions()
        self._own_states: dict[str, object] = {}
        self._used_up: list[bool] = []
        self._validation: object = None

    def state_dict(self) -> dict[str, object]:
        combined = self._trainer.fit_loop._combined_loader
        own_states = dict(self._own_states)
        for name, loader in _named("train", combined):
            if isinstance(loader, Stateful) and not can_follow(loader):
                own_states[name] = loader.state_dict()
        return {
            "positions": self._positions.state_dict(),
            "own_states": own_states,
            "used_up": list(_used_up(combined)),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._positions.load_state_dict(state["positions"])
        self._own_states = dict(state["own_states"])
        self._used_up = list(state["used_up"])

    def follow_training(self, batches: int | None) -> int | None:
        """Follow the loaders for training, and put each at its saved position if it has one.

        `batches` is how far the epoch under way has come, or None if there is none. Return that
        count as these loaders have it, since their batch size or number of ranks may be another.
        """
        loaders = _named("train", self._trainer.fit_loop._combined_loader)
        is_read_ahead = any(length_of(loader) is None for _, loader in loaders)
        counts = []
        for name, loader in loaders:
            if name in self._own_states and isinstance(loader, Stateful):
                loader.load_state_dict(self._own_states.pop(name))
            if isinstance(loader, ElasticLoader) and len(loaders) == 1:
                counts.append(len(loader) - steps_left(loader))
            if not can_follow(loader):
                continue
            position, saved = self._positions.follow(name, loader)
            if is_read_ahead:
                position.held_back_by(self._prefetched)
            if saved is not None:
                self._warn_of_changes(saved, position)
            if batches is None:
                position.end_pass(runs_out=False)
            elif saved is None:
                position.skip(_within_pass(batches, loader))
            elif _batches_of(saved) == batches:
                counts.append(_batches_of(position.bookmark()))
        if batches is None:
            return None
        return max(counts, default=batches)

    def follow_validation(self) -> None:
        """Follow those for validation, whose generators and persistent workers run on too."""
        combined = self._trainer.fit_loop.epoch_loop.val_loop._combined_loader
        if combined is self._validation:
            return
        self._validation = combined
        for name, loader in _named("validation", combined):
            if can_follow(loader):
                position, _ = self._positions.follow(name, loader)
                position.end_pass(runs_out=False)

    def unopened(self) -> AbstractContextManager[None]:
        """Let Lightning measure the loaders for training in a block, without starting a pass."""
        combined = self._trainer.fit_loop._combined_loader
        return lent(combined, _flattened=[_Unopened(loader) for loader in combined.flattened])

    def take_up(self, fetcher: Any, batches: int) -> None:
        """Start the rest of an epoch, after some batches."""
        combined = self._trainer.fit_loop._combined_loader
        loaders = []
        for loader in combined.flattened:
            knows_its_place = can_follow(loader) or isinstance(loader, Stateful)
            loaders.append(loader if knows_its_place else _Replayed(loader, batches))
        with lent(combined, _flattened=loaders):
            iter(fetcher)
        flags = _used_up(combined)
        if len(flags) == len(self._used_up):
            flags[:] = [now or then for now, then in zip(flags, self._used_up, strict=True)]

    def _prefetched(self) -> int:
        return len(getattr(self._trainer.fit_loop._data_fetcher, "batches", ()))

    def _warn_of_changes(self, saved: Bookmark, position: LoaderPosition) -> None:
        notice = change_notice("The loader for training", saved["setup"], position.setup())
        if notice is not None and self._trainer.is_global_zero:
            warn(*notice)


class _Unopened:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[object]:
        return iter(())


class _Replayed(_Unopened):
    """An iterable that is no `DataLoader`, whose next pass lacks its first batches."""

    def __init__(self, loader: Any, batches: int) -> None:
        super().__init__(loader)
        self._to_skip = _within_pass(batches, loader)

    def __iter__(self) -> Iterator[object]:
        batches: Iterator[object] = iter(self._loader)
        with progress("Replaying the data", self._to_skip, unit="batches") as advance:
            for _ in islice(batches, self._to_skip):
                advance(1)
        self._to_skip = 0
        return batches


def _named(stage: str, combined: Any) -> list[tuple[str, Any]]:
    if combined is None:
        return []
    return [(f"{stage} {index}", loader) for index, loader in enumerate(combined.flattened)]


def _used_up(combined: Any) -> list[bool]:
    """Return which of several loaders have been through a whole pass in this epoch."""
    flags: list[bool] = getattr(getattr(combined, "_iterator", None), "_consumed", [])
    return flags


def _batches_of(bookmark: Bookmark) -> int:
    return 0 if bookmark["latest"] is None else bookmark["latest"]["batches"]


def _within_pass(batches: int, loader: object) -> int:
    """A loader that is shorter than the others starts over within an epoch."""
    length = length_of(loader)
    return batches % length if length else batches
