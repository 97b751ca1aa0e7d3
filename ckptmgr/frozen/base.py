"""Decides which frozen parameters a save leaves out: those unchanged since the script began."""

import copy
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import nn

from ckptmgr.distributed.coordinator import Phase, Result
from ckptmgr.frozen.hashes import Hasher, Sums, join
from ckptmgr.index.boxes import Box
from ckptmgr.index.shards import is_sharded
from ckptmgr.objects.capture import Capture
from ckptmgr.objects.fsdp import is_trainable
from ckptmgr.objects.module_state import bare_parameters, live_state
from ckptmgr.objects.registry import Registry
from ckptmgr.ranks.declared import ignored_keys

SkipFrozen = bool | Literal["all"]

Key = tuple[str, str]
"""A module's name, and a key of its state."""

_States = Mapping[str, Mapping[str, object]]
"""Each module's state dict, by the module's name."""


class _AsBuilt(NamedTuple):
    """The frozen parameters as the script built them."""

    hashes: dict[Key, str]
    """The hash that each tensor must still have in order to be left out."""
    changed: set[Key]
    """The tensors that differed from the start, as an average's copy of a frozen weight may."""
    excused: set[tuple[Key, Box]]
    """The replicas that this rank skips, because another rank hashes them."""


class _AsBuiltReport(NamedTuple):
    """What one rank tells rank 0 of its frozen parameters as built."""

    sums: dict[Key, Sums]
    sources: dict[str, str]
    """For each module, the one whose hashes its tensors must have. An average has the model's."""


class Survey(NamedTuple):
    """What the ranks will know of the frozen parameters once a phase has ended."""

    as_built: Result[_AsBuilt] | None = None
    changed: Result[set[Key]] | None = None


def may_leave_out(skip_frozen: SkipFrozen, parameter: torch.Tensor) -> bool:
    """Tell whether a save leaves a parameter out, so long as it does not change."""
    if not skip_frozen or is_trainable(parameter):
        return False
    return skip_frozen == "all" or not is_sharded(parameter)


class FrozenBase:
    """Tracks the hashes of the frozen parameters, within phases that a call has anyway.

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
        self.hasher = Hasher()
        """It knows the base already, so a resume checks that with it too."""
        self._as_built: _AsBuilt | None = None
        self._unchanged: dict[str, dict[str, str]] = {}

    def survey_as_built(self, phase: Phase) -> Survey:
        """Have the ranks hash the parameters that are frozen now, unless they have done so."""
        if not self._skip_frozen or self._as_built is not None:
            return Survey()
        modules = self._registry.shared_modules()
        states = {name: live_state(module) for name, module in modules.items()}
        return self._first_survey(phase, states)

    def survey(self, phase: Phase, capture: Capture) -> Survey:
        """Have the ranks find out which frozen parameters of a captured state have changed."""
        if not self._skip_frozen:
            return Survey()
        states = capture.whole
        as_built = self._as_built
        if as_built is None:
            return self._first_survey(phase, states)
        tensors = {
            (name, key): states[name].get(key) for name, key in as_built.hashes if name in states
        }
        measured = self._measure(tensors, as_built.excused)
        own = {key: sums for key, sums in measured.items() if sums.boxes}
        return Survey(changed=phase.reduce(own, partial(_changed, as_built.hashes)))

    def record(self, survey: Survey) -> bool:
        """Keep what a survey found. Tell whether other tensors are now to be left out."""
        if survey.as_built is not None:
            self._as_built = survey.as_built.value
            unchanged = _by_module(self._as_built.hashes, self._as_built.changed)
        elif survey.changed is not None and self._as_built is not None:
            unchanged = _by_module(self._as_built.hashes, survey.changed.value)
        else:
            return False
        is_new = unchanged != self._unchanged
        self._unchanged = unchanged
        return is_new

    def leave_out(self, capture: Capture) -> None:
        """Have a capture hold hashes in place of what the last survey found unchanged."""
        for name in capture.modules:
            state = capture.whole[name]
            unchanged = self._unchanged.get(name, {})
            left_out = {key: value for key, value in unchanged.items() if key in state}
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
        report = _AsBuiltReport(self._measure(tensors), sources)
        by_rank = partial(_as_built_by_rank, is_rank_0s=self._skip_frozen != "all")
        return Survey(as_built=phase.scatter(report, by_rank))

    def _measure(
        self, tensors: Mapping[Key, object], excused: Collection[tuple[Key, Box]] = ()
    ) -> dict[Key, Sums]:
        if self._skip_frozen != "all":
            tensors = {key: tensor for key, tensor in tensors.items() if not is_sharded(tensor)}
        self.hasher.forget_unused()
        return self.hasher.measure(tensors, excused)


def _frozen_keys(module: nn.Module) -> list[str]:
    ignored = ignored_keys(module)  # they may differ by rank
    frozen = [key for key, parameter in bare_parameters(module) if not is_trainable(parameter)]
    return [key for key in frozen if key not in ignored]


def _by_module(expected: Mapping[Key, str], changed: set[Key]) -> dict[str, dict[str, str]]:
    unchanged: dict[str, dict[str, str]] = {}
    for (name, key), stored_hash in expected.items():
        if (name, key) not in changed:
            unchanged.setdefault(name, {})[key] = stored_hash
    return unchanged


def _changed(expected: Mapping[Key, str], ranks: Mapping[int, Mapping[Key, Sums]]) -> set[Key]:
    now = join(ranks)
    return {key for key, stored_hash in expected.items() if now.get(key) != stored_hash}


def _as_built_by_rank(reports: dict[int, _AsBuiltReport], is_rank_0s: bool) -> list[_AsBuilt]:
    """On rank 0, join the hashes, and give each replica to one of the ranks that hold it.

    With `is_rank_0s`, a replica that differs from rank 0's is not stored for that reason.
    """
    main = reports[0].sums
    excused: list[set[tuple[Key, Box]]] = []
    counted: dict[int, dict[Key, Sums]] = {}
    for rank, report in reports.items():
        overruled = _differing(report.sums, main) if is_rank_0s else set()
        excused.append({(key, box) for key in overruled for box in report.sums[key].boxes})
        counted[rank] = {key: each for key, each in report.sums.items() if key not in overruled}
    now = join(counted)

    expected: dict[Key, str] = {}
    holders: dict[_Replica, list[int]] = defaultdict(list)
    for rank, measured in counted.items():
        for (name, key), each in measured.items():
            stored_hash = now.get((reports[rank].sources[name], key))
            if stored_hash is None:
                continue
            expected[name, key] = stored_hash
            for box, box_sum in each.boxes.items():
                holders[_Replica((name, key), box, box_sum)].append(rank)

    for replica, hasher in _hashers(holders, len(reports)).items():
        for rank in holders[replica]:
            if rank != hasher:
                excused[rank].add((replica.key, replica.box))
    changed = {key for key, stored_hash in expected.items() if now.get(key) != stored_hash}
    return [_AsBuilt(expected, changed, own) for own in excused]


def _differing(own: Mapping[Key, Sums], main: Mapping[Key, Sums]) -> set[Key]:
    return {key for key, sums in own.items() if key in main and main[key] != sums}


class _Replica(NamedTuple):
    key: Key
    box: Box
    box_sum: int


def _hashers(holders: Mapping[_Replica, list[int]], world_size: int) -> dict[_Replica, int]:
    """Give each replica, largest first, to the least busy of the ranks that hold it."""
    elements = [0] * world_size
    by_content: dict[tuple[Box, int, tuple[int, ...]], int] = {}
    hashers: dict[_Replica, int] = {}
    for replica in sorted(holders, key=lambda each: -each.box.numel):
        ranks = holders[replica]
        least_busy = min(ranks, key=elements.__getitem__)
        # Tied parameters go to one rank, which hashes them once.
        rank = by_content.setdefault((replica.box, replica.box_sum, tuple(ranks)), least_busy)
        elements[rank] += replica.box.numel
        hashers[replica] = rank
    return hashers
