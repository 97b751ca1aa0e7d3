"""Puts some of a checkpoint's weights into modules, and leaves their other keys as they are."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from ckptmgr.archive.metadata import Origin
from ckptmgr.config.weights import WeightOptions
from ckptmgr.distributed import Coordinator
from ckptmgr.distributed.routes import Links
from ckptmgr.errors import MismatchError
from ckptmgr.formats import CheckpointReader
from ckptmgr.frozen.checking import Hashes, hash_shards, left_out
from ckptmgr.frozen.hashes import Hasher
from ckptmgr.index.shards import is_sharded
from ckptmgr.loading.fetch import Access, Check, gain_access
from ckptmgr.loading.misfits import Misfits
from ckptmgr.loading.restore import Restore
from ckptmgr.objects.handlers.deepspeed_engines import module_handler
from ckptmgr.objects.internals import with_versions
from ckptmgr.objects.metadata import LOCAL, Saved
from ckptmgr.objects.module_state import live_state
from ckptmgr.provenance import origin_of
from ckptmgr.ranks.stored import only_rank_0s
from ckptmgr.serialization.lazy import LazyTensor
from ckptmgr.weights.finding import cast, find_weights
from ckptmgr.weights.matching import Offered, Picked, as_published, pick
from ckptmgr.weights.report import WeightsReport

_State = Mapping[str, object]


@dataclass(frozen=True, kw_only=True)
class Recipient:
    """Where one rank puts the weights."""

    model: nn.Module
    """The module whose keys the file's are matched with."""
    modules: Mapping[str, nn.Module]
    """The modules to load, by name. They have the model's keys."""
    device: torch.device | None
    elsewhere: Collection[object] = ()
    """The model's keys that only other pipeline stages hold."""
    guard: Callable[[], AbstractContextManager[None]] = nullcontext
    """Encloses the part of the load that cannot be undone."""


def warm_start(
    coordinator: Coordinator,
    opening: Callable[[], AbstractContextManager[CheckpointReader]],
    options: WeightOptions,
    destination: Recipient,
    links: Links,
) -> tuple[WeightsReport, Origin]:
    """Have rank 0 open a checkpoint, and put its weights into every rank's modules."""
    model = destination.model
    with ExitStack() as files:
        offer = None
        access = Access()
        with coordinator.phase("open the weights") as phase:
            if coordinator.rank == 0:
                offer, access = _offer(files.enter_context(opening()), options, destination)
            shared = phase.broadcast(offer)
        offered = shared.value
        sharded = _hash_frozen_shards(coordinator, model, offered)

        restore = Restore(
            coordinator=coordinator,
            links=links,
            handlers={name: module_handler(m, name) for name, m in destination.modules.items()},
            location=offered.location,
            refusal=partial(_refusal, offered.location),
            device=destination.device,
        )
        with coordinator.phase("plan") as phase:
            picked = pick(offered, model, options, destination.elsewhere, sharded)
            states = {name: live_state(module) for name, module in destination.modules.items()}
            values = {name: _merged(picked, live) for name, live in states.items()}
            checks = _overflow_checks(picked.values, states.values())
            planned = restore.plan(phase, access, values, checks=checks)
        verified = restore.verify(planned)
        checked = restore.check(verified)
        with destination.guard(), restore.applying(checked) as exchange:
            restore.apply(checked, exchange)
    if offered.about.get(LOCAL):
        text = only_rank_0s(picked.report.source, offered.about[LOCAL])
        coordinator.warn("rank-0-weights", text)
    return picked.report, offered.origin


def _offer(
    reader: CheckpointReader, options: WeightOptions, destination: Recipient
) -> tuple[Offered, Access]:
    found = find_weights(reader, options.use_ema, options.prefix, destination.model)
    weights = as_published(found.values, destination.model, reader, options)
    (values, about), access = gain_access(
        (weights.values, found.about), reader.size, destination.device
    )
    number = reader.metadata.number if reader.metadata else None
    origin = origin_of(reader.location, reader.location, reader.write_id, number, weights_only=True)
    offered = Offered(values, about, reader.location, reader.unknown, origin, weights.adapter_keys)
    return offered, access


def _hash_frozen_shards(coordinator: Coordinator, model: nn.Module, offered: Offered) -> Hashes:
    if not left_out(offered.about):
        return {}
    with coordinator.phase("hash the frozen shards") as phase:
        hashes = hash_shards(phase, {"model": model}, {"model": offered.about}, Hasher())
    return hashes.value.get("model", {})


def _merged(picked: Picked, live: _State) -> Saved:
    """Return a whole state dict: the picked values, and the module's own for all other keys."""
    state = with_versions(live, picked.versions)
    for key in live.keys() & picked.supplied:
        del state[key]
    state.update(picked.values)
    return Saved(state, {"types": picked.notes, "modes": picked.modes})


def _overflow_checks(values: _State, states: Collection[_State]) -> dict[LazyTensor, list[Check]]:
    """Refuse weights that a module's dtype cannot hold. Return the checks for the unread ones."""
    checks: dict[LazyTensor, list[Check]] = defaultdict(list)
    for state in states:
        for key, value in values.items():
            live = state.get(key)
            if not isinstance(value, LazyTensor | torch.Tensor) or is_sharded(value):
                continue
            if not isinstance(live, torch.Tensor) or value.dtype == live.dtype:
                continue
            if not (value.dtype.is_floating_point and live.dtype.is_floating_point):
                continue
            if isinstance(value, LazyTensor):
                checks[value].append(partial(cast, key, dtype=live.dtype))
            else:
                cast(key, value, live.dtype)
    return checks


def _refusal(location: str, misfits: Misfits) -> MismatchError:
    first = next(iter(misfits.values()))
    return MismatchError(
        f"The weights in {location} do not fit the model, which is unchanged: {first.reason}."
    )
