"""Decides which of a file's weights go where, from names and shapes alone."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import nn

from ckptmgr.archive.metadata import Origin
from ckptmgr.config.weights import WeightOptions
from ckptmgr.errors import MismatchError, join_truncated
from ckptmgr.formats import CheckpointReader, keys, pretrained
from ckptmgr.frozen.checking import Hashes, advice_for_missing, left_out, unchanged_keys
from ckptmgr.frozen.hashes import Hasher
from ckptmgr.objects.internals import Versions, versions_of, with_versions
from ckptmgr.objects.metadata import Modes, ObjectMetadata
from ckptmgr.objects.modes import mode_at
from ckptmgr.objects.module_loads import left_over_after_hooks
from ckptmgr.objects.module_state import live_state
from ckptmgr.objects.packed import has_any_shape
from ckptmgr.secrets import mask_urls
from ckptmgr.serialization.lazy import LazyTensor, fill
from ckptmgr.serialization.plain import Note
from ckptmgr.serialization.unpickling import untrusted
from ckptmgr.serialization.walk import Unknown, find
from ckptmgr.weights.renaming import dotted_prefix, model_keys, not_renamed, suggestion
from ckptmgr.weights.report import WeightsReport, differences

_State = Mapping[str, object]


class Offered(NamedTuple):
    """The weights that a checkpoint has, with what it records of them."""

    values: Mapping[str, Any]
    about: ObjectMetadata
    location: str
    unknown: Sequence[str]
    origin: Origin
    adapter_keys: Collection[str] | None = None


class Picked(NamedTuple):
    """The unread values that a module's load is to get, and how it is to take them."""

    values: dict[str, Any]
    notes: list[Note]
    versions: Versions
    modes: Modes | None
    supplied: set[str]
    """The module's keys that its load hooks fill in."""
    report: WeightsReport


class _Hooked(NamedTuple):
    """What a model's load hooks make of a file."""

    converted: dict[str, object]
    """The values that only the hooks can use."""
    supplied: set[str]


def as_published(
    saved: _State, module: nn.Module, source: CheckpointReader, options: WeightOptions
) -> pretrained.ConvertedWeights:
    """Convert the keys under `prefix` as the model's library would, unless `rename` matches."""
    start = dotted_prefix(options)
    bare_names = keys.unwrapped(saved)
    names = not_renamed(keys.under(bare_names, start) if start else bare_names, options)
    chosen = {new: saved[old] for old, new in names.items()}
    if not chosen:
        return pretrained.ConvertedWeights(saved)
    values, adapter_keys = pretrained.convert(chosen, module, source)
    if values is chosen:
        return pretrained.ConvertedWeights(saved)
    rest = {new: saved[old] for old, new in bare_names.items() if old not in names}
    converted = {start + key: value for key, value in values.items()}
    return pretrained.ConvertedWeights(rest | converted, adapter_keys)


def pick(
    source: Offered,
    module: nn.Module,
    options: WeightOptions,
    elsewhere: Collection[object],
    sharded: Hashes,
) -> Picked:
    """Match a file's weights with a module's. Other pipeline stages hold the keys `elsewhere`.

    `sharded` has the live hashes of the frozen shards that the file has left out.

    Raises:
        MismatchError: If a key differs, and is not ignored.
    """
    live = live_state(module)
    names = model_keys(source.values, live, options, source.location)
    names = {old: new for old, new in names.items() if new not in elsewhere}
    values = keys.with_ties({new: source.values[old] for old, new in names.items()}, live)
    _require_known_classes([values[key] for key in live if key in values], source.location)
    fitting = {key: values[key] for key in live if key in values and _fits(key, values, live)}
    # What skip_frozen left out is as good as loaded, if the model has the same already.
    frozen = {key: each for key, each in left_out(source.about).items() if key not in values}
    settled = unchanged_keys(frozen, live, sharded, Hasher())
    needed = live.keys() if source.adapter_keys is None else set(source.adapter_keys)

    prefixes = _saved_prefixes(names)
    versions = _versions(source, prefixes, live)
    supplied: set[str] = set()
    is_complete = all(key in fitting or key in settled for key in needed)
    if not is_complete or fitting.keys() != values.keys():
        # Like torch, take a file that records no versions for an old one.
        saved_versions = {} if versions_of(source.values) is None else versions
        hooked = _try_hooks(module, live, values, fitting, saved_versions)
        if hooked.converted or hooked.supplied - settled:
            versions = saved_versions
            supplied = hooked.supplied - settled
            fitting |= hooked.converted
            settled |= supplied

    unfit = [key for key in live if key in values and key not in fitting]
    report = WeightsReport(
        source=mask_urls(source.location),
        loaded=[key for key in live if key in fitting or key in settled],
        missing=[k for k in live if k in needed and k not in values and k not in settled],
        unexpected=[key for key in values if key not in live and key not in fitting],
        mismatched={key: (_shape(values[key]), _shape(live[key])) for key in unfit},
        unknown_classes=list(source.unknown),
    )
    faults = _not_ignored(report, module, options)
    if differences(faults) or not report.loaded:
        advice = [suggestion(values, live, report, options)]
        advice += advice_for_missing(left_out(source.about), faults.missing, live, sharded)
        raise _refusal(source.location, faults, advice)
    notes = [note for note in source.about.get("types", []) if note[0] and note[0][0] in fitting]
    return Picked(fitting, notes, versions, _modes(source, prefixes), supplied, report)


def _fits(key: str, values: _State, live: _State) -> bool:
    return has_any_shape(key) or keys.fits(values[key], live[key])


def _require_known_classes(values: list[object], location: str) -> None:
    classes = sorted({unknown.name for unknown in find(values, Unknown)})
    if classes:
        raise MismatchError(untrusted(f"The state dict in {location}", classes))


def _saved_prefixes(names: Mapping[str, str]) -> dict[str, str]:
    """Return the path that the file has for each of the model's modules."""
    prefixes = {"": ""}
    for saved_key, live_key in names.items():
        old = saved_key
        new = live_key
        while new:
            old = old.rpartition(".")[0]
            new = new.rpartition(".")[0]
            prefixes[new] = old
    return prefixes


def _versions(source: Offered, prefixes: Mapping[str, str], live: _State) -> Versions:
    """Return the version that the file records for each module, or else the module's own."""
    recorded = versions_of(source.values) or {}
    saved = {new: recorded[old] for new, old in prefixes.items() if old in recorded}
    return {**(versions_of(live) or {}), **saved}


def _modes(source: Offered, prefixes: Mapping[str, str]) -> Modes | None:
    """Return the mode in which each of the model's modules was saved."""
    saved = source.about.get("modes")
    if not saved:
        return None
    modes = {}
    for new, old in prefixes.items():
        prefix = f"{new}." if new else ""
        modes[prefix] = mode_at(saved, f"{old}.")
    return modes


def _try_hooks(
    module: nn.Module, live: _State, values: _State, fitting: _State, versions: Versions
) -> _Hooked:
    """Offer a model's load hooks all the values, or failing that, those of the right shapes."""
    known = {key: value for key, value in values.items() if not find(value, Unknown)}
    right_shapes = {key: known[key] for key in known if key in fitting or key not in live}
    offers = [known] if len(known) == len(right_shapes) else [known, right_shapes]
    for offer in offers:
        left_over = left_over_after_hooks(module, with_versions(fill(offer, _blank), versions))
        if left_over is None or not offer.keys() >= set(left_over.unexpected):
            continue
        # A default for one key does not make up for a layer that is missing.
        missing_layers = {_layer_of(key) for key in left_over.missing}
        supplied = {k for k in live if k not in values and _layer_of(k) not in missing_layers}
        taken = offer.keys() - fitting.keys() - set(left_over.unexpected)
        return _Hooked({key: offer[key] for key in offer if key in taken}, supplied)
    return _Hooked({}, set())


def _blank(tensor: LazyTensor) -> torch.Tensor:
    return torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)


def _layer_of(key: str) -> str:
    return key.rpartition(".")[0]


def _not_ignored(report: WeightsReport, module: nn.Module, options: WeightOptions) -> WeightsReport:
    """Return a report of the differences that neither the user nor the model's library excuses."""
    excused = pretrained.excused(module, report.missing, report.unexpected)
    missing = _except(report.missing, options.ignore_missing)
    unexpected = _except(report.unexpected, options.ignore_unexpected)
    mismatched = _except(report.mismatched, options.ignore_mismatched)
    return replace(
        report,
        missing=[key for key in missing if key not in excused],
        unexpected=[key for key in unexpected if key not in excused],
        mismatched={key: report.mismatched[key] for key in mismatched},
    )


def _refusal(location: str, faults: WeightsReport, advice: Iterable[str | None]) -> MismatchError:
    problems = differences(faults) or ["no key would be loaded"]
    sentences = [
        f"The weights in {location} do not fit the model, which is unchanged: "
        f"{'; '.join(problems)}.",
        *filter(None, advice),
    ]
    by_option: dict[str, Collection[str]] = {
        "ignore_missing": faults.missing,
        "ignore_unexpected": faults.unexpected,
        "ignore_mismatched": faults.mismatched,
    }
    options = [option for option, found in by_option.items() if found]
    if options:
        sentences.append(f"To go on without those keys, pass globs as {join_truncated(options)}.")
    return MismatchError(" ".join(sentences))


def _except(names: Iterable[str], globs: Collection[str]) -> list[str]:
    return [name for name in names if not any(fnmatchcase(name, glob) for glob in globs)]


def _shape(value: object) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))
