"""Warm starts: `load_weights`, and a manager's `init_from`."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any

from torch import nn

from ckptmgr.catalog import CheckpointInfo
from ckptmgr.config.weights import InitFrom, WeightOptions
from ckptmgr.distributed import Coordinator
from ckptmgr.distributed.routes import Links
from ckptmgr.errors import MismatchError
from ckptmgr.formats import open_checkpoint
from ckptmgr.formats.reader import not_imported
from ckptmgr.index.shards import held_by
from ckptmgr.loading.average_starts import Average, find_average
from ckptmgr.loading.stale_copies import find_copies, stale_copy_warnings
from ckptmgr.logs import log
from ckptmgr.objects.averages import PartialAverage, Shadows
from ckptmgr.objects.loads import Mismatch
from ckptmgr.objects.module_tree import all_tensors
from ckptmgr.objects.registry import Registry
from ckptmgr.objects.stages import held_elsewhere
from ckptmgr.run import Run
from ckptmgr.storage import Location
from ckptmgr.weights.finding import module_of
from ckptmgr.weights.report import WeightsReport
from ckptmgr.weights.warm_start import Recipient, warm_start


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
    module = module_of(model)
    settings: dict[str, Any] = {
        "use_ema": use_ema,
        "prefix": prefix,
        "rename": rename,
        "ignore_missing": ignore_missing,
        "ignore_unexpected": ignore_unexpected,
        "ignore_mismatched": ignore_mismatched,
    }
    options = WeightOptions(**settings)
    opening = partial(open_checkpoint, source, storage_options, trust=trust)
    tensors = held_by(all_tensors(module))
    device = next((each.device for each in tensors if not (each.is_cpu or each.is_meta)), None)
    destination = Recipient(model=module, modules={"model": module}, device=device)
    coordinator = Coordinator(solo=True)
    with coordinator.call("load_weights()"):
        report, _ = warm_start(coordinator, opening, options, destination, Links())
    return report


def initialize(run: Run, init: InitFrom, skip: Collection[str]) -> None:
    """Have rank 0 read a new run's first weights, and put them into every rank's model and EMA."""
    registry = run.registry
    coordinator = run.coordinator
    model = registry.objects["model"]
    modules: dict[str, nn.Module] = {} if "model" in skip else {"model": model}
    copied: dict[str, Average] = {}
    with coordinator.phase("find the averages"):
        for name, average in _averages_of_the_model(registry, skip).items():
            has_only_some_keys = isinstance(average.weights, Shadows | PartialAverage)
            if has_only_some_keys:
                copied[name] = average
            else:
                modules[name] = average.weights
        copies = find_copies(registry, {*modules, *copied})
    elsewhere = held_elsewhere(coordinator, registry) if coordinator.size > 1 else {}

    storage_options: Mapping[str, object] | None = init.storage_options
    if storage_options is None:
        storage_options = run.folders.options_for(init.source)
    opening = partial(open_checkpoint, init.source, storage_options, trust=init.trust)
    destination = Recipient(
        model=model,
        modules=modules,
        device=registry.device(),
        elsewhere=elsewhere.get("model", ()),
        guard=run.tracker.loading,
    )
    report, origin = warm_start(coordinator, opening, init, destination, run.links)
    run.tracker.advance(run.tracker.position._replace(origin=origin))
    if "model" not in skip:
        for average in copied.values():
            average.start()

    if coordinator.rank == 0:
        log.info("%s", report)
    for notice in stale_copy_warnings(copies):
        coordinator.warn(*notice)
    if report.unknown_classes:
        coordinator.warn("unknown-classes", not_imported(report.source, report.unknown_classes))


def _averages_of_the_model(registry: Registry, skip: Collection[str]) -> dict[str, Average]:
    averages = {}
    for name in registry.objects:
        if name == "model" or name in skip:
            continue
        try:
            average = find_average(registry, name)
        except Mismatch as mismatch:
            raise MismatchError(
                f"{name} does not fit the model, so init_from cannot start it: {mismatch}. "
                f"Build it from the model, or call resume(skip={[*sorted(skip), name]!r})."
            ) from None
        if average is not None and average.model_name == "model":
            averages[name] = average
    return averages
