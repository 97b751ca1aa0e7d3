"""The random generators that a loader draws from, and a journal with which to draw again."""

import random
from array import array
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

States = dict[str, Any]
"""The state of each generator by name, as plain data that compares with `==`."""
Entries = dict[int, States]

_KINDS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_MOST_ENTRIES = 256
_FIRST_ENTRIES = 2  # a shuffle draws as it is set up, or for its first batch


class Generators:
    """The global streams of Python, numpy and torch's CPU, and the generators among some parts."""

    def __init__(self, parts: Iterable[tuple[str, object]] = ()) -> None:
        self._own = {
            path: part
            for path, part in parts
            if isinstance(part, _KINDS) and not isinstance(part, random.SystemRandom)
        }
        self._all: dict[str, object] = {
            "python": random,
            "numpy": np.random,
            "torch": torch.default_generator,
            **self._own,
        }

    def get(self) -> States:
        """Return the state of all."""
        return {name: _state_of(generator) for name, generator in self._all.items()}

    def get_own(self) -> States:
        """Return the state of those that are not global."""
        return {name: _state_of(generator) for name, generator in self._own.items()}

    def set(self, states: Mapping[str, Any]) -> None:
        """Set those that `states` names."""
        for name, state in states.items():
            if name in self._all:
                _set_state(self._all[name], state)

    def names_of_torchs(self, *roots: str) -> list[str]:
        """Return the names of torch's generators below some of the roots."""
        names = (name for name, each in self._own.items() if isinstance(each, torch.Generator))
        return [name for name in names if name.partition(".")[0] in roots]

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Leave them as they were, whatever a block draws or sets."""
        states = self.get()
        try:
            yield
        finally:
            self.set(states)


class Journal:
    """Notes the random state that each of a series of steps drew from, to take them again.

    A state needs an entry only if something else has drawn from it since the last step that did. So
    most series have one entry, however long they are. Given entries, it begins with a replay.
    """

    def __init__(self, generators: Generators, entries: Entries | None = None) -> None:
        self._generators = generators
        self._entries = dict(entries or {})
        self._as_left: States = {}
        self._is_replaying = bool(entries)

    @contextmanager
    def step(self, index: int) -> Iterator[None]:
        """Enclose a step. In a replay, that gives it the states that it first had."""
        if self._is_replaying:
            self.replay(index)
            yield
            return
        before = self._generators.get()
        try:
            yield
        finally:
            self._note(index, before, self._generators.get())

    def replay(self, index: int) -> None:
        """Set the generators as a step found them."""
        if self._is_replaying and index in self._entries:
            self._generators.set(self._entries[index])

    def go_on(self) -> None:
        """End the replay, and note the steps that follow."""
        self._is_replaying = False

    def entries(self, since: int = 0) -> Entries:
        """Return what it takes to replay the steps from one on."""
        return {index: states for index, states in self._entries.items() if index >= since}

    def _note(self, index: int, before: States, after: States) -> None:
        entry = {}
        for name, state in before.items():
            if after[name] == state:
                continue
            if self._as_left.get(name) != state:
                entry[name] = state
            self._as_left[name] = after[name]
        if entry:
            self._entries[index] = entry
        if len(self._entries) > _MOST_ENTRIES:
            del self._entries[list(self._entries)[_FIRST_ENTRIES]]


def _state_of(generator: Any) -> object:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if generator is random or isinstance(generator, random.Random):
        version, words, gaussian = generator.getstate()
        return version, array("I", words).tobytes(), gaussian
    if isinstance(generator, np.random.Generator):
        return _packed(generator.bit_generator.state)
    return _packed(generator.get_state(legacy=False))


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif generator is random or isinstance(generator, random.Random):
        version, words, gaussian = state
        generator.setstate((version, tuple(array("I", words)), gaussian))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = _unpacked(state)
    else:
        generator.set_state(_unpacked(state))


def _packed(state: object) -> object:
    """Return a numpy generator's state with bytes in place of its arrays."""
    if isinstance(state, np.ndarray):
        return state.dtype.str, state.tobytes()
    if isinstance(state, dict):
        return {key: _packed(value) for key, value in state.items()}
    return state


def _unpacked(state: object) -> Any:
    if isinstance(state, tuple):
        dtype, data = state
        return np.frombuffer(data, dtype)
    if isinstance(state, dict):
        return {key: _unpacked(value) for key, value in state.items()}
    return state
