"""Warm starts: `load_weights`, and a manager's `init_from`."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch

from ckptmgr.catalog import CheckpointInfo
from ckptmgr.catalog.position import Tracker
from ckptmgr.config.weights import InitFrom, WeightOptions
from ckptmgr.distributed import Coordinator
from ckptmgr.errors import MismatchError
from ckptmgr.formats import CheckpointReader, open_checkpoint
from ckptmgr.formats.reader import not_imported
from ckptmgr.index.shards import held_by, is_sharded
from ckptmgr.loading.fetch import Fetch
from ckptmgr.logs import log
from ckptmgr.objects.copies import average_of, start_average, watch_copies
from ckptmgr.objects.digests import join
from ckptmgr.objects.frozen import hash_shards
from ckptmgr.objects.handlers.averages import Part, Shadows
from ckptmgr.objects.handlers.modules import ModuleHandler
from ckptmgr.objects.internals import with_versions
from ckptmgr.objects.loads import Mismatch
from ckptmgr.objects.metadata import LOCAL, Saved
from ckptmgr.objects.registry import Registry
from ckptmgr.objects.stages import held_elsewhere
from ckptmgr.objects.targets import Targets
from ckptmgr.ranks.stored import only_rank_0s
from ckptmgr.serialization.lazy import LazyTensor, is_tensor
from ckptmgr.serialization.plain import revive
from ckptmgr.storage import Location
from ckptmgr.weights.finding import cast, find_weights, handler_for
from ckptmgr.weights.matching import Offered, as_published, pick
from ckptmgr.weights.report import WeightsReport


def load_weights(
    model: object,
    source: Location | CheckpointInfo,
    *,
    use_ema: bool = False,
    prefix: str | None = None,
    rename: Mapping[str, str] | None = None,
    ignore_missing: Iterable[str] = (),
    ignore_unexpected: Iterable[str] = (),
    ignore_mismatched: Iterable[str] = (),
    trust: bool = False,
    storage_options: Mapping[str, object] | None = None,
) -> WeightsReport:
    """Put the weights from any checkpoint into `model`, reading only their bytes.

    The prefixes of DDP, compile and other wrappers do not matter, on either side.

    Args:
        model: A module, bare or wrapped, or an EMA wrapper.
        source: A file or folder, as a path, URL or `CheckpointInfo`.
        use_ema: Take the checkpoint's moving average.
        prefix: Take only the keys below this, such as `"encoder"`, and drop it from them.
        rename: New beginnings for keys, applied after `prefix`, as in `{"fc": "head"}`. What a `*`
            matches is carried over, as in `{"layer*.attn": "blocks.*.attention"}`. The first rule
            that matches is used.
        ignore_missing: Globs for the model's keys that the file need not have.
        ignore_unexpected: Globs for the file's keys that the model need not have.
        ignore_mismatched: Globs for the keys that stay as they are if their shapes differ.
        trust: Unpickle in full, which runs whatever code the file names.
        storage_options: For the remote filesystem.

    Raises:
        MismatchError: If any key differs and is not ignored. The model is then unchanged.
    """
    handler = handler_for(model)
    settings: dict[str, Any] = {
        "use_ema": use_ema,
        "prefix": prefix,
        "rename": rename,
        "ignore_missing": ignore_missing,
        "ignore_unexpected": ignore_unexpected,
        "ignore_mismatched": ignore_mismatched,
    }
    options, coordinator = WeightOptions(**settings), Coordinator(solo=True)
    opening = partial(open_checkpoint, source, storage_options, trust=trust)
    device = next(
        (t.device for t in held_by(handler.tensors()) if not (t.is_cpu or t.is_meta)), None
    )
    with coordinator.call("load_weights()"):
        return _load(coordinator, device, opening, options, {"model": handler}, {}, nullcontext)


def initialize(
    init: InitFrom,
    options: Mapping[str, object],
    registry: Registry,
    coordinator: Coordinator,
    tracker: Tracker,
    skip: Collection[str],
) -> None:
    """Have rank 0 read a new run's first weights, and put them into every rank's model and EMA."""
    handlers, copied = (
        {"model": ModuleHandler(registry.objects["model"])},
        dict[str, ModuleHandler](),
    )
    with coordinator.phase("find the averages"):
        for name in (name for name in registry.objects if name not in {"model", *skip}):
            try:
                average, source = average_of(registry, name) or (None, "")
            except Mismatch as mismatch:
                raise MismatchError(
                    f"{name} does not fit the model, so init_from cannot start it: {mismatch}. "
                    f"Build it from the model, or call resume(skip={[*sorted(skip), name]!r})."
                ) from None
            if average and source == "model":
                (copied if isinstance(average.module, Shadows | Part) else handlers)[name] = average
        stale = watch_copies(registry, {*handlers, *copied} - {*skip})
    elsewhere = held_elsewhere(coordinator, registry) if coordinator.size > 1 else {}
    options = options if init.storage_options is None else init.storage_options
    opening = partial(open_checkpoint, init.source, options, trust=init.trust)
    report = _load(
        coordinator, registry.device(), opening, init, handlers, elsewhere, tracker.loading, skip
    )
    for average in copied.values() if "model" not in skip else ():
        start_average(average, handlers["model"])
    if coordinator.rank == 0:
        log.info("%s", report)
        for message in stale():
            log.warning("%s", message)
    if report.unknown_classes:
        coordinator.warn("unknown-classes", not_imported(report.source, report.unknown_classes))


def _load(
    coordinator: Coordinator,
    device: torch.device | None,
    opening: Callable[[], AbstractContextManager[CheckpointReader]],
    options: WeightOptions,
    handlers: Mapping[str, ModuleHandler],
    elsewhere: Mapping[str, Collection[object]],
    guard: Callable[[], AbstractContextManager[None]],
    skip: Collection[str] = (),
) -> WeightsReport:
    fetch, offered = Fetch(coordinator, device), None
    with ExitStack() as stack:
        with coordinator.phase("open the weights") as phase:
            if coordinator.rank == 0:
                reader = stack.enter_context(opening())
                found = find_weights(
                    reader, options.use_ema, options.prefix, handlers["model"].module
                )
                weights = as_published(found.values, handlers["model"].module, reader, options)
                values, about = fetch.number((weights.values, found.about), reader.size)
                offered = Offered(
                    values, about, reader.location, reader.unknown, weights.adapter_keys
                )
            source = phase.broadcast(offered)
        if left_out := source.value.about.get("frozen"):
            with coordinator.phase("hash the frozen shards") as phase:
                joined = phase.reduce(hash_shards(left_out, handlers["model"].live_state()), join)
            handlers["model"].digests = joined.value
        with coordinator.phase("plan") as phase:
            live = {name: handler.live_state() for name, handler in handlers.items()}
            values, metadata, report = pick(
                source.value, handlers["model"], live["model"], options, elsewhere.get("model", ())
            )
            start = _WarmStart(handlers, live, report.source, fetch.checks)
            saved = Saved(values, metadata)
            fetch.plan(phase, 0, start, {name: saved for name in handlers if name not in skip})
        fetch.verify()
        fetch.load(guard)
    if local := source.value.about.get(LOCAL):
        coordinator.warn("rank-0-weights", only_rank_0s(report.source, local))
    return report


class _WarmStart:
    """Loads some of each module's keys, and leaves the others as they are."""

    def __init__(
        self,
        handlers: Mapping[str, ModuleHandler],
        live: Mapping[str, Mapping[str, object]],
        location: str,
        checks: dict[int, Callable[[torch.Tensor], object]],
    ) -> None:
        self._handlers, self._live, self._location, self._checks = handlers, live, location, checks
        self._loads: list[Callable[[], object]] = []
        self._undos: list[Callable[[], object]] = []
        self._modes, self._targets = ExitStack(), Targets()

    def bind(self, found: Mapping[str, Saved], targets: Targets) -> dict[str, Saved]:
        bound = {}
        for name, (values, metadata) in found.items():
            for key, value in values.items():
                if isinstance(value, LazyTensor) and (check := self._check(name, key, value)):
                    self._checks[value.address] = check
            bound[name] = Saved(self._handlers[name].bind(values, metadata, targets), metadata)
        self._targets = targets
        return bound

    def begin(self, found: Mapping[str, Saved]) -> None:
        for name, (values, metadata) in found.items():
            for key, value in values.items():
                if not is_sharded(value) and (check := self._check(name, key, value)):
                    check(value)
            handler, live = self._handlers[name], self._live[name]
            whole = with_versions(live, metadata["versions"])
            for key in live.keys() & metadata.get("supplied", ()):
                del whole[key]
            whole.update(revive(values, metadata["types"], live))
            try:
                load = handler.prepare(whole, {"modes": metadata.get("modes")})
                if handler.is_checked():
                    self._loads.append(load)
                elif self._targets.late:
                    handler.try_out(load, self._targets)
                    self._loads.append(load)
                else:
                    self._undos.append(handler.snapshot())
                    load()
            except MemoryError:
                raise
            except Exception as error:
                raise MismatchError(
                    f"The weights in {self._location} do not fit the model, which is unchanged: "
                    f"{error}."
                ) from error
        for name in found if self._targets.late else ():  # a change of mode may change the weights
            self._modes.enter_context(self._handlers[name].as_saved(found[name].metadata))

    def undo(self) -> None:
        for undo in (self._modes.close, *self._undos):
            undo()

    def finish(self) -> None:
        with self._modes:
            for load in self._loads:
                load()

    def _check(self, name: str, key: str, value: Any) -> Callable[[torch.Tensor], object] | None:
        """Return a check that refuses values which would overflow the model's dtype."""
        live = self._live[name].get(key)
        if not (is_tensor(value) and isinstance(live, torch.Tensor) and live.is_floating_point()):
            return None
        is_cast = value.dtype.is_floating_point and value.dtype != live.dtype
        return partial(cast, key, dtype=live.dtype) if is_cast else None
