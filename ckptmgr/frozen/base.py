"""Decides which frozen parameters a save leaves out: those unchanged since the script began."""

import copy
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import nn

from ckptmgr.distributed.coordinator import Phase, Result
from ckptmgr.index.boxes import Box
from ckptmgr.index.shards import is_sharded
from ckptmgr.objects import digests
from ckptmgr.objects.capture import Capture
from ckptmgr.objects.digests import Hashes
from ckptmgr.objects.fsdp import is_trainable
from ckptmgr.objects.module_state import bare_parameters, live_state
from ckptmgr.objects.registry import Registry
from ckptmgr.ranks.declared import ignored_keys

SkipFrozen = bool | Literal["all"]

Key = tuple[str, str]
"""A module's name, and a key of its state."""

_States = Mapping[str, Mapping[str, object]]
"""Each module's state dict, by the module's name."""


class _Baseline(NamedTuple):
    """The frozen parameters as the script built them."""

    digests: dict[Key, str]
    """The digest that each tensor must still have in order to be left out."""
    changed: set[Key]
    """The tensors that differed from the start, as an average's copy of a frozen weight may."""
    excused: set[tuple[Key, Box]]
    """The replicas that this rank skips, because another rank hashes them."""


class _Report(NamedTuple):
    """What one rank tells rank 0 for the baseline."""

    hashes: dict[Key, Hashes]
    sources: dict[str, str]
    """For each module, the one whose digests its tensors must have. An average has the model's."""


class Survey(NamedTuple):
    """What the ranks will know of the frozen parameters once a phase has ended."""

    baseline: Result[_Baseline] | None = None
    changed: Result[set[Key]] | None = None


def may_leave_out(skip_frozen: SkipFrozen, parameter: torch.Tensor) -> bool:
    """Tell whether a save leaves a parameter out, so long as it does not change."""
    if not skip_frozen or is_trainable(parameter):
        return False
    return skip_frozen == "all" or not is_sharded(parameter)


class FrozenBase:
    """Tracks the digests of the frozen parameters, within phases that a call has anyway.

    The first time, every rank hashes all that it holds, which shows which tensors are replicas.
    From then on, a save hashes each replica on only one rank. A parameter that has changed is
    stored even if it is frozen, since the script could not rebuild it.

    A save calls `leave_out` and `survey` in one phase, and `record` after it. If that finds a
    change, the save calls `leave_out` again.
    """

    def __init__(
        self, registry: Registry, skip_frozen: SkipFrozen, always_stored: Collection[str]
    ) -> None:
        """`always_stored` has the model's keys that must not be left out."""
        self._registry = registry
        self._skip_frozen = skip_frozen
        self._always_stored = always_stored
        self._baseline: _Baseline | None = None
        self._unchanged: dict[str, dict[str, str]] = {}

    def survey_as_built(self, phase: Phase) -> Survey:
        """Have the ranks hash the parameters that are frozen now, unless they have done so."""
        if not self._skip_frozen or self._baseline is not None:
            return Survey()
        modules = self._registry.shared_modules()
        states = {name: live_state(module) for name, module in modules.items()}
        return self._first_survey(phase, states)

    def survey(self, phase: Phase, capture: Capture) -> Survey:
        """Have the ranks find out which frozen parameters of a captured state have changed."""
        if not self._skip_frozen:
            return Survey()
        states = capture.whole
        baseline = self._baseline
        if baseline is None:
            return self._first_survey(phase, states)
        tensors = {
            (name, key): states[name].get(key) for name, key in baseline.digests if name in states
        }
        hashes = digests.measure(tensors, self._skip_frozen == "all", baseline.excused)
        own = {key: each for key, each in hashes.items() if each.boxes}
        return Survey(changed=phase.reduce(own, partial(_changed, baseline.digests)))

    def record(self, survey: Survey) -> bool:
        """Keep what a survey found. Tell whether other tensors are now to be left out."""
        if survey.baseline is not None:
            self._baseline = survey.baseline.value
            unchanged = _by_module(self._baseline.digests, self._baseline.changed)
        elif survey.changed is not None and self._baseline is not None:
            unchanged = _by_module(self._baseline.digests, survey.changed.value)
        else:
            return False
        is_new = unchanged != self._unchanged
        self._unchanged = unchanged
        return is_new

    def leave_out(self, capture: Capture) -> None:
        """Have a capture hold digests in place of what the last survey found unchanged."""
        for name in capture.modules:
            state = capture.whole[name]
            unchanged = self._unchanged.get(name, {})
            left_out = {key: digest for key, digest in unchanged.items() if key in state}
            capture.about[name].pop("frozen", None)
            if left_out:
                capture.about[name]["frozen"] = left_out
                state = copy.copy(state)
                for key in left_out:
                    del state[key]
            capture.values[name] = state

    def _first_survey(self, phase: Phase, states: _States) -> Survey:
        modules = self._registry.shared_modules()
        sources: dict[str, str] = {}
        frozen_keys: dict[str, list[str]] = {}
        for name, module in modules.items():
            # An average often has every parameter frozen, so it uses the model's frozen keys.
            if self._registry.is_average(name):
                sources[name] = "model"
            else:
                sources[name] = name
            if sources[name] == name:
                stored = self._always_stored if name == "model" else ()
                frozen_keys[name] = [key for key in _frozen_keys(module) if key not in stored]
        tensors: dict[Key, object] = {}
        for name, source in sources.items():
            for key in frozen_keys.get(source, ()):
                tensors[name, key] = states[name].get(key)
        hashes = digests.measure(tensors, self._skip_frozen == "all")
        return Survey(baseline=phase.scatter(_Report(hashes, sources), _baselines))


def _frozen_keys(module: nn.Module) -> list[str]:
    ignored = ignored_keys(module)  # they may differ by rank
    frozen = [key for key, parameter in bare_parameters(module) if not is_trainable(parameter)]
    return [key for key in frozen if key not in ignored]


def _by_module(expected: Mapping[Key, str], changed: set[Key]) -> dict[str, dict[str, str]]:
    unchanged: dict[str, dict[str, str]] = {}
    for (name, key), digest in expected.items():
        if (name, key) not in changed:
            unchanged.setdefault(name, {})[key] = digest
    return unchanged


def _changed(expected: Mapping[Key, str], ranks: Mapping[int, Mapping[Key, Hashes]]) -> set[Key]:
    now = digests.join(ranks)
    return {key for key, digest in expected.items() if now.get(key) != digest}


def _baselines(reports: dict[int, _Report]) -> list[_Baseline]:
    """On rank 0, join the digests, and give each replica to one of the ranks that hold it."""
    main = reports[0].hashes
    excused: list[set[tuple[Key, Box]]] = []
    counted: dict[int, dict[Key, Hashes]] = {}
    for rank, report in reports.items():
        overruled = _overruled(report.hashes, main)
        excused.append({(key, box) for key in overruled for box in report.hashes[key].boxes})
        counted[rank] = {key: each for key, each in report.hashes.items() if key not in overruled}
    now = digests.join(counted)

    expected: dict[Key, str] = {}
    holders: dict[_Replica, list[int]] = defaultdict(list)
    for rank, hashes in counted.items():
        for (name, key), each in hashes.items():
            digest = now.get((reports[rank].sources[name], key))
            if digest is None:
                continue
            expected[name, key] = digest
            for box, box_hash in each.boxes.items():
                holders[_Replica((name, key), box, box_hash)].append(rank)

    for replica, hasher in _hashers(holders, len(reports)).items():
        for rank in holders[replica]:
            if rank != hasher:
                excused[rank].add((replica.key, replica.box))
    changed = {key for key, digest in expected.items() if now.get(key) != digest}
    return [_Baseline(expected, changed, own) for own in excused]


def _overruled(hashes: Mapping[Key, Hashes], main: Mapping[Key, Hashes]) -> set[Key]:
    """Return the replicas that differ from rank 0's, which with `True` count as the base."""
    whole = (key for key, each in hashes.items() if not each.is_additive)
    return {key for key in whole if key in main and main[key] != hashes[key]}


class _Replica(NamedTuple):
    key: Key
    box: Box
    box_hash: int


def _hashers(holders: Mapping[_Replica, list[int]], world_size: int) -> dict[_Replica, int]:
    """Give each replica, largest first, to the least busy of the ranks that hold it."""
    elements = [0] * world_size
    by_content: dict[tuple[Box, int, tuple[int, ...]], int] = {}
    hashers: dict[_Replica, int] = {}
    for replica in sorted(holders, key=lambda each: -each.box.numel):
        ranks = holders[replica]
        least_busy = min(ranks, key=elements.__getitem__)
        # Tied parameters go to one rank, which hashes them once.
        rank = by_content.setdefault((replica.box, replica.box_hash, tuple(ranks)), least_busy)
        elements[rank] += replica.box.numel
        hashers[replica] = rank
    return hashers
