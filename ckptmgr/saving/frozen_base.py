"""Decides which frozen parameters a save leaves out: those unchanged since the script began."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

from ckptmgr.distributed.coordinator import Phase, Result
from ckptmgr.index.boxes import Box
from ckptmgr.objects.capture import Digests
from ckptmgr.objects.digests import Hashes, join, measure
from ckptmgr.objects.fsdp import is_trainable
from ckptmgr.objects.handlers.modules import ModuleHandler
from ckptmgr.objects.local import ignored_keys
from ckptmgr.objects.registry import Registry

Key = tuple[str, str]
"""A module's name, and a key of its state."""


class _Noted(NamedTuple):
    digests: dict[Key, str]
    """The digest that each tensor must still have in order to be left out."""
    changed: set[Key]
    """The tensors that differed from the start, as an average's copy of a frozen weight may."""
    excused: set[tuple[Key, Box]]
    """The replicas that this rank skips, because another rank hashes them."""


class FrozenBase:
    """Tracks the digests of the frozen parameters, within phases that a call has anyway.

    The first time, every rank hashes all that it holds, which shows which tensors are replicas.
    From then on, a save hashes each replica on only one rank. A parameter that has changed is
    stored even if it is frozen, since the script could not rebuild it.
    """

    def __init__(self, registry: Registry, skip_frozen: bool | Literal["all"]) -> None:
        self._registry, self._skip_frozen = registry, skip_frozen
        self._noted, self._changed = Result[_Noted](), Result[set[Key]]()

    def note(self, phase: Phase, states: Mapping[str, Any] | None = None) -> None:
        """Note the parameters that are frozen now, unless that has been done."""
        if not self._skip_frozen or hasattr(self._noted, "value"):
            return
        handlers = self._registry.shared.items()
        modules = {name: h for name, h in handlers if isinstance(h, ModuleHandler)}
        # An average often has every parameter frozen, so it uses the model's frozen keys.
        sources = {name: "model" if self._registry.is_average(name) else name for name in modules}
        keys = {name: _frozen_keys(modules[name]) for name in modules if sources[name] == name}
        if "model" in keys:
            keys["model"] = [k for k in keys["model"] if k not in self._registry.always_stored]
        states = states or {name: handler.live_state() for name, handler in modules.items()}
        tensors = {(n, k): states[n].get(k) for n in modules for k in keys.get(sources[n], ())}
        hashes = measure(tensors, self._skip_frozen == "all")
        self._noted = phase.scatter((hashes, sources), _deal)

    def check(self, phase: Phase, states: Mapping[str, Any]) -> None:
        """Have the ranks find out, by the end of `phase`, what has changed in the `states`."""
        if not hasattr(self._noted, "value"):
            self.note(phase, states)
            return
        digests, _, excused = self._noted.value
        tensors = {(name, key): states[name].get(key) for name, key in digests if name in states}
        hashes = measure(tensors, self._skip_frozen == "all", excused)
        own = {key: each for key, each in hashes.items() if each.boxes}
        self._changed = phase.reduce(own, partial(_changed, digests))

    def unchanged(self) -> Digests:
        """Return the digests of what was unchanged when the ranks last looked."""
        found: dict[str, dict[str, str]] = defaultdict(dict)
        if noted := getattr(self._noted, "value", None):
            changed = getattr(self._changed, "value", noted.changed)
            for (name, key), value in noted.digests.items():
                if (name, key) not in changed:
                    found[name][key] = value
        return found


def _frozen_keys(handler: ModuleHandler) -> list[str]:
    ignored = ignored_keys(handler)  # they may differ by rank
    return [key for key, p in handler.parameters() if not (is_trainable(p) or key in ignored)]


def _changed(digests: Mapping[Key, str], ranks: Mapping[int, Mapping[Key, Hashes]]) -> set[Key]:
    now = join(ranks)
    return {key for key, value in digests.items() if now.get(key) != value}


def _overruled(hashes: dict[Key, Hashes], main: Mapping[Key, Hashes]) -> set[tuple[Key, Box]]:
    """Remove and return the replicas that differ from rank 0's.

    With `skip_frozen=True`, rank 0's values count as the base.
    """
    keys = [k for k, each in hashes.items() if not each.is_additive and main.get(k, each) != each]
    return {(key, box) for key in keys for box in hashes.pop(key).boxes}


def _deal(ranks: dict[int, tuple[dict[Key, Hashes], dict[str, str]]]) -> list[_Noted]:
    """Join the digests, and give each replica to the least busy rank that holds it."""
    excused = [_overruled(hashes, ranks[0][0]) for hashes, _ in ranks.values()]
    now = join({rank: hashes for rank, (hashes, _) in ranks.items()})
    digests: dict[Key, str] = {}
    holders: dict[tuple[Key, Box, int], list[int]] = defaultdict(list)
    for rank, (hashes, sources) in ranks.items():
        for (name, key), each in hashes.items():
            if value := now.get((sources[name], key)):
                digests[name, key] = value
                for box, number in each.boxes.items():
                    holders[(name, key), box, number].append(rank)
    changed = {key for key, value in digests.items() if now.get(key) != value}
    noted = [_Noted(digests, changed, own) for own in excused]
    loads, chosen = [0] * len(ranks), dict[object, int]()
    for (place, box, number), some in sorted(holders.items(), key=lambda item: -item[0][1].numel):
        # Tied parameters go to one rank, which hashes them once.
        rank = chosen.setdefault((box, number, *some), min(some, key=loads.__getitem__))
        loads[rank] += box.numel
        for other in {*some} - {rank}:
            noted[other].excused.add((place, box))
    return noted
