"""The two phases of a save that put every rank's state together, and give each rank its plan."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import xxhash

from ckptmgr import devices
from ckptmgr.archive.buffers import BufferPool
from ckptmgr.archive.reader import PICKLE
from ckptmgr.config.manager import CheckpointConfig
from ckptmgr.distributed import Coordinator
from ckptmgr.errors import CheckpointError
from ckptmgr.formats.shards import commit_records
from ckptmgr.frozen.base import FrozenBase
from ckptmgr.index.entries import SMALL_BYTES, TensorEntry, TensorIndex
from ckptmgr.index.paths import show_path
from ckptmgr.index.shards import held_by
from ckptmgr.index.tensors import compact_on_host, host_bytes
from ckptmgr.logs import log
from ckptmgr.objects import local, stages
from ckptmgr.objects.capture import Capture
from ckptmgr.objects.metadata import LOCAL, Saved
from ckptmgr.objects.registry import EXTRAS, FILE_KEYS, Registry
from ckptmgr.saving.plan import Layout, WritePlan, WritePlans, plan_write
from ckptmgr.saving.replicas import Fingerprints, Replica, compare, take_fingerprints
from ckptmgr.serialization.indexing import Indexed, entries_in
from ckptmgr.serialization.pickling import pickle_tree

Tail = Callable[[], Mapping[str, bytes]]
"""Returns the records that follow the tensors. It uses no live object, so any thread may run it."""


class Assembly(NamedTuple):
    """What one rank needs in order to write its share of a checkpoint."""

    plan: WritePlan
    is_new_plan: bool
    tensors: dict[TensorEntry, torch.Tensor]
    fits_memory: bool
    """Whether every rank has the room for a snapshot."""
    tail: Tail | None
    format: int


class _Digests(NamedTuple):
    keys: dict[str, bytes]
    ignored: dict[local.LocalKey, bytes]
    fingerprints: bytes


class _Findings(NamedTuple):
    staged: list[str]
    local: dict[local.LocalKey, int]
    are_alike: bool


class _Offer(NamedTuple):
    entries: TensorIndex | None
    """None if rank 0 has them from the last save."""
    fingerprints: Fingerprints | None
    joined: dict[str, Saved]
    own: object
    small: dict[TensorEntry, bytes]
    room_bytes: float


class _Assignment(NamedTuple):
    plan: WritePlan | None
    """None if the last save's plan still applies."""
    fits_memory: bool
    tail: Tail | None
    format: int


class _Planned(NamedTuple):
    indexes: list[TensorIndex]
    entries: list[TensorEntry]
    agreed: set[Replica]
    plans: WritePlans


class Assembler:
    """Captures and plans each save. It reuses the last plan while no rank's index changes."""

    def __init__(self, config: CheckpointConfig, registry: Registry, coordinator: Coordinator):
        self._config, self._registry, self._coordinator = config, registry, coordinator
        self._last: tuple[TensorIndex, WritePlan] | None = None
        self._planned: _Planned | None = None
        self.base = FrozenBase(registry, config.skip_frozen)
        self._warned: set[str] = set()
        self.local_keys: dict[local.LocalKey, int] = {}
        """What differed by rank in the last save."""

    def warn_once(self, message: str) -> None:
        """Log a warning, unless an earlier save has."""
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)

    def assemble(self, number: int, layout: Layout, pool: BufferPool) -> Assembly:
        """Capture the state on every rank, and plan checkpoint N=`number`."""
        coordinator, is_sharded = self._coordinator, layout.mode == "sharded"
        is_main, is_shared_out = coordinator.rank == 0, layout.mode != "main"
        # On every rank, since a `state_dict` may need the others to take part.
        with coordinator.phase("capture", has_collectives=True) as phase:
            self._registry.refresh()
            capture = Capture(self._registry, coordinator.rank)
            self.base.leave_out(capture)
            survey = self.base.survey(phase, capture)
            indexed = capture.index(is_sharded)
            held = held_by(indexed.tensors.values())
            devices.synchronize(held)
            pool.use(devices.allocator_for(held))
            for message in capture.warnings() if is_main else ():
                self.warn_once(message)
            prints, digests = None, None
            if coordinator.size > 1:
                prints = take_fingerprints(indexed.tensors, coordinator.size, is_shared_out)
                digests = self._digests(capture, prints)
            findings = phase.reduce(digests, _findings)
        staged, self.local_keys, are_alike = findings.value
        (last, planned), self._last, self._planned = (self._last, self._planned), None, None
        with coordinator.phase("plan") as phase:
            if self.base.record(survey) or staged or self.local_keys:
                are_alike = False
                self.base.leave_out(capture)
                self._rearrange(capture, staged)
                indexed = capture.index(is_sharded)
                prints = take_fingerprints(indexed.tensors, coordinator.size, is_shared_out)
            sharers = coordinator.ranks_on_host if layout.mode in ("all", "sharded") else 1
            offer = _Offer(
                None if last and last[0] == indexed.entries else indexed.entries,
                prints if is_main or not are_alike else None,
                *self._sent(indexed, [*dict.fromkeys([*staged, *capture.partial])]),
                pool.room(sharers) if self._config.async_save else 0,
            )
            assign = partial(self._assign, number, layout, indexed, staged, planned)
            assignment = phase.scatter(offer, assign)
        new_plan, *rest = assignment.value
        plan = new_plan or (last and last[1])
        assert plan
        self._last = indexed.entries, plan
        return Assembly(plan, new_plan is not None, indexed.tensors, *rest)  # type: ignore[arg-type]

    def _digests(self, capture: Capture, prints: Fingerprints) -> _Digests:
        members: dict[str, Iterable[object]] = dict.fromkeys(capture.values, ())
        members |= {
            n: [*capture.values[n], *capture.about[n].get("frozen", ())] for n in capture.modules
        }
        members |= {name: capture.about[name].get("names", []) for name in capture.optimizers}
        averages = [*filter(self._registry.is_average, capture.modules)]
        ignored = local.local_digests(capture.modules, capture.values, capture.about, averages)
        digest = xxhash.xxh3_128_digest(repr([[*each.items()] for each in prints[:2]]).encode())
        return _Digests(stages.key_digests(members), ignored, digest)

    def _rearrange(self, capture: Capture, staged: list[str]) -> None:
        values, about = capture.values, capture.about
        if own := local.set_apart(self.local_keys, values, about, self._coordinator.rank):
            capture.own[LOCAL] = own
        for name in capture.optimizers:
            if name in staged:
                local.require_plain_layout(name, values[name])
                values[name], about[name] = stages.keyed_by_name(Saved(values[name], about[name]))

    def _sent(
        self, indexed: Indexed, names: list[str]
    ) -> tuple[dict[str, Saved], object, dict[TensorEntry, bytes]]:
        """Return the parts of this rank's tree that rank 0 lacks, and their small tensors."""
        tree, rank = indexed.tree, self._coordinator.rank
        joined = {n: Saved(tree[n], tree[EXTRAS]["about"][n]) for n in names if n in tree}
        own, small = tree[EXTRAS]["ranks"][rank], {}
        for entry in entries_in([[*map(tuple, joined.values())], own]) if rank else ():
            if entry.nbytes < SMALL_BYTES and indexed.entries[entry] is None:
                values = compact_on_host(indexed.tensors[entry])
                small[entry] = bytes(host_bytes(values, entry.nbytes))
        return joined, own, small

    def _assign(
        self,
        number: int,
        layout: Layout,
        indexed: Indexed,
        staged: list[str],
        last: _Planned | None,
        offers: dict[int, _Offer],
    ) -> list[_Assignment]:
        """On rank 0, join the ranks' trees, and plan the write unless the last plan serves."""
        entries = dict.fromkeys(indexed.entries)
        for offer in [*offers.values()][1:]:
            entries |= dict.fromkeys(entries_in([[*map(tuple, offer.joined.values())], offer.own]))
            for entry in offer.small.keys() - indexed.tensors.keys():
                values = memoryview(bytearray(offer.small[entry]))
                indexed.tensors[entry] = devices.tensor_over(values, entry.shape, entry.dtype)
        agreed, warning = compare({r: o.fingerprints for r, o in offers.items() if o.fingerprints})
        if warning:
            self.warn_once(warning)
        is_same = all(offer.entries is None for offer in offers.values())
        if last and is_same and last.entries == [*entries] and last.agreed == agreed:
            self._planned = last
        else:
            indexes = [
                last.indexes[rank] if last and offer.entries is None else offer.entries or {}
                for rank, offer in offers.items()
            ]
            plans = plan_write([*entries], indexes, layout, agreed)
            _refuse_strays(indexes, entries)
            self._planned = _Planned(indexes, [*entries], agreed, plans)
        plans = self._planned.plans
        data = self._file_data(number, indexed.tree, staged, offers)
        tail: Tail = cache(partial(_tail, data, plans, layout.mode == "sharded"))
        if len(layout.leaders) > 1:
            tail = partial(dict, tail())
        # A reader of format 1 would give every rank the experts of rank 0.
        version = 2 if any(LOCAL in each for each in data[EXTRAS]["about"].values()) else 1
        fits = all(
            sum(each.nbytes for each in (plan.file, plan.shard) if each) <= offers[rank].room_bytes
            for rank, plan in enumerate(plans.ranks)
        )
        return [
            _Assignment(
                None if self._planned is last else plan,
                fits,
                tail if rank in layout.leaders else None,
                version,
            )
            for rank, plan in enumerate(plans.ranks)
        ]

    def _file_data(
        self, number: int, tree: dict[str, Any], staged: list[str], offers: dict[int, _Offer]
    ) -> dict[str, Any]:
        values = {name: value for name, value in tree.items() if name not in (EXTRAS, "args")}
        about = tree[EXTRAS]["about"]
        for name in dict.fromkeys(name for offer in offers.values() for name in offer.joined):
            parts = [offer.joined[name] for offer in offers.values() if name in offer.joined]
            values[name], about[name] = stages.join(parts, name in staged)
            counts = {len(each.get("names", ())) for each in (about[name], *(p[1] for p in parts))}
            if len(counts) > 1 and "scheduler" in values:
                self.warn_once(
                    f"The stages have different parameter groups in {name}, but the checkpoint has "
                    "only rank 0's scheduler. Register each stage's in rank_state instead."
                )
        data = {FILE_KEYS.get(name, name): value for name, value in values.items()}
        data |= {"epoch": number} | ({"args": tree["args"]} if "args" in tree else {})
        return data | {EXTRAS: {"about": about, "ranks": [offer.own for offer in offers.values()]}}


def _findings(by_rank: dict[int, _Digests]) -> _Findings:
    if not by_rank:
        return _Findings([], {}, True)
    staged = stages.staged({rank: digests.keys for rank, digests in by_rank.items()})
    keys = local.differing({rank: digests.ignored for rank, digests in by_rank.items()})
    are_alike = len({digests.fingerprints for digests in by_rank.values()}) == 1
    return _Findings(staged, keys, are_alike and not (staged or keys))


def _refuse_strays(indexes: list[TensorIndex], entries: Mapping[TensorEntry, object]) -> None:
    for entry, boxes in (item for index in indexes for item in index.items()):
        if boxes is not None and entry not in entries:
            raise CheckpointError(
                f"Cannot save {show_path(entry.path[0], entry.path[1:])}: it is sharded, and only "
                "some ranks have it, or they differ on its shape. Every rank must register the "
                "same state, apart from the modules and optimizers of pipeline stages."
            )


def _tail(data: dict[str, object], plans: WritePlans, is_sharded: bool) -> dict[str, bytes]:
    if is_sharded:
        return commit_records(data, plans.stored, plans.keys)
    return {PICKLE: pickle_tree(data, plans.keys)}
