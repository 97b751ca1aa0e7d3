"""Finds what the objects have gained since a checkpoint, and which of that the user has named."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import nn

from ckptmgr.frozen.checking import left_out
from ckptmgr.index.patterns import KeyPatterns, pattern_for
from ckptmgr.loading.delivery import Values
from ckptmgr.loading.growth.rows import has_more_rows
from ckptmgr.objects.averages import looks_like_average
from ckptmgr.objects.handler import Handler
from ckptmgr.objects.metadata import Saved
from ckptmgr.objects.module_state import live_state
from ckptmgr.objects.registry import Registry
from ckptmgr.objects.walk import contents, item_at


class Gain(NamedTuple):
    """A tensor that is new, or has more rows than in the file."""

    name: str
    """Its object's."""
    key: str
    old_shape: torch.Size | None
    """None if the file lacks it."""
    ties: tuple[str, ...]
    """All the keys that the object has for it."""

    @property
    def path(self) -> str:
        """What a pattern is matched with, and what an optimizer knows the tensor by."""
        return f"{self.name}.{self.key}"


def find_gains(registry: Registry, values: Values) -> list[Gain]:
    """Compare the modules, and the parameters in containers, with their saved values."""
    gains: list[Gain] = []
    for name, saved in values.items():
        handler = registry.handlers[name]
        if handler.module is not None:
            if isinstance(saved.value, dict):
                gains += _of_module(handler, handler.module, saved)
        elif dict(handler.parameters()):
            gains += _of_container(handler, saved)
    return gains


def named_gains(registry: Registry, gains: Collection[Gain], patterns: KeyPatterns) -> list[Gain]:
    """Return the gains that patterns name. An average gains what its model does."""
    named = [gain for gain in gains if _is_named(gain, patterns)]
    keys = {gain.key for gain in named}
    endings = {ending for key in keys for ending in _endings(key)}
    averages = {name for name in {gain.name for gain in gains} if _is_average(registry, name)}
    following = [
        gain
        for gain in gains
        if gain.name in averages and (gain.key in endings or keys.intersection(_endings(gain.key)))
    ]
    return list(dict.fromkeys([*named, *following]))


def patterns_needed(registry: Registry, values: Values, patterns: KeyPatterns) -> list[str]:
    """Return further patterns with which the objects would fit, if growth is all that is wrong."""
    gains = find_gains(registry, values)
    for name in {gain.name for gain in gains}:
        if _differs_otherwise(registry.handlers[name], values[name], gains):
            return []
    own = [gain.path for gain in gains if not _is_average(registry, gain.name)]
    covered = set(named_gains(registry, gains, KeyPatterns([*map(pattern_for, own)])))
    covered_already = set(named_gains(registry, gains, patterns))
    needed = [gain.path for gain in gains if gain.path in own or gain not in covered]
    needed += _unsaved_members(registry, values)
    settled = {gain.path for gain in covered_already}
    unnamed = [path for path in needed if path not in settled and not patterns.matches(path)]
    return _shortened(unnamed, set(_all_paths(registry)) - set(needed))


def _of_module(handler: Handler, module: nn.Module, saved: Saved) -> Iterator[Gain]:
    live = live_state(module)
    ties: dict[int, list[str]] = defaultdict(list)
    for key, value in live.items():
        ties[id(value)].append(key)
    for key, value in handler.capture().items():
        tied = ties[id(live[key])] if torch.is_tensor(live.get(key)) else [key]
        if key not in saved.value and key not in left_out(saved.metadata):
            yield Gain(handler.name, key, None, tuple(tied))
        elif has_more_rows(value, saved.value.get(key)):
            yield Gain(handler.name, key, saved.value[key].shape, tuple(tied))


def _of_container(handler: Handler, saved: Saved) -> Iterator[Gain]:
    """A container may gain keys, and replace any tensor but a parameter, without a pattern."""
    for path, tensor in contents(handler.capture(), lambda each: isinstance(each, nn.Parameter)):
        found = item_at(saved.value, path)
        if has_more_rows(tensor, found):
            key = ".".join(map(str, path))
            yield Gain(handler.name, key, found.shape, (key,))


def _is_named(gain: Gain, patterns: KeyPatterns) -> bool:
    return any(patterns.matches(f"{gain.name}.{key}") for key in gain.ties)


def _is_average(registry: Registry, name: str) -> bool:
    return registry.is_average(name) or looks_like_average(registry.objects[name])


def _endings(key: str) -> list[str]:
    """An average may have the model's keys under a prefix, or be of only one of its modules."""
    parts = key.split(".")
    return [".".join(parts[at:]) for at in range(max(len(parts) - 1, 1))]


def _differs_otherwise(handler: Handler, saved: Saved, gains: Collection[Gain]) -> bool:
    if handler.module is None:
        return False
    live = handler.capture()
    gained = {gain.key for gain in gains if gain.name == handler.name}
    return any(
        key not in live or _shape_of(value) != _shape_of(live[key])
        for key, value in saved.value.items()
        if key not in gained and not key.endswith("_extra_state")
    )


def _shape_of(value: object) -> object:
    if isinstance(value, torch.Tensor) and nn.parameter.is_lazy(value):
        return None
    return getattr(value, "shape", None)


def _unsaved_members(registry: Registry, values: Values) -> list[str]:
    """Return the parameters that an optimizer has gained, though their model may have had them."""
    found = []
    for name, saved in values.items():
        handler = registry.handlers[name]
        in_file = {each for group in saved.metadata.get("names", ()) for each in group}
        if handler.optimizer is not None and in_file and None not in in_file:
            members = handler.members()
            if in_file <= set(members):
                found += [each for each in members if each is not None and each not in in_file]
    return found


def _all_paths(registry: Registry) -> Iterator[str]:
    for name, handler in registry.handlers.items():
        keys: Mapping[str, object] = dict(handler.parameters())
        if handler.module is not None:
            keys = live_state(handler.module)
        yield from (f"{name}.{key}" for key in keys)


def _shortened(paths: Collection[str], others: Collection[str]) -> list[str]:
    """Return a few patterns that name some paths, and none of the `others`."""
    taken = {prefix for path in others for prefix in _prefixes(path)}
    patterns = []
    for path in paths:
        prefix = next((each for each in _prefixes(path)[1:] if each not in taken), None)
        patterns.append(pattern_for(path) if prefix is None else f"{pattern_for(prefix)}.*")

    by_layer: dict[str, list[str]] = defaultdict(list)  # as when every layer gains an adapter
    for pattern in dict.fromkeys(patterns):
        by_layer[re.sub(r"(?<=\.)\d+(?=\.)", "*", pattern)].append(pattern)
    shortened = []
    for general, alike in by_layer.items():
        if len(alike) > 1 and not any(map(KeyPatterns([general]).matches, others)):
            shortened.append(general)
        else:
            shortened += alike
    return shortened


def _prefixes(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts))]
