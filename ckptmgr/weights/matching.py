"""Decides which of a file's weights go where, from names and shapes alone."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch

from ckptmgr.config.weights import WeightOptions
from ckptmgr.errors import MismatchError, join_truncated
from ckptmgr.formats import CheckpointReader, keys, pretrained
from ckptmgr.index.shards import is_sharded
from ckptmgr.objects.conditions import mode_at
from ckptmgr.objects.frozen import matching
from ckptmgr.objects.handlers.modules import ModuleHandler
from ckptmgr.objects.internals import Versions, versions_of, with_versions
from ckptmgr.objects.metadata import ObjectMetadata
from ckptmgr.objects.packed import has_any_shape
from ckptmgr.secrets import mask_urls
from ckptmgr.serialization.lazy import fill
from ckptmgr.serialization.unpickling import untrusted
from ckptmgr.serialization.walk import Unknown, find
from ckptmgr.weights.report import WeightsReport, differences

_SAMPLED = 24


class Offered(NamedTuple):
    """The weights that a checkpoint has, with what it records of them."""

    values: Mapping[str, Any]
    about: ObjectMetadata
    location: str
    unknown: Sequence[str]
    adapter_keys: Collection[str] | None = None


class Picked(NamedTuple):
    """The unread values that a module's load is to get, and how it is to take them."""

    values: dict[str, Any]
    metadata: ObjectMetadata
    """Has the modules' `versions` and `modes`, and the keys that are `supplied` by hooks."""
    report: WeightsReport


def as_published(
    saved: Mapping[str, object],
    module: torch.nn.Module,
    source: CheckpointReader,
    options: WeightOptions,
) -> pretrained.Converted:
    """Convert the keys under `prefix` as the model's library would, unless `rename` matches."""
    rules, names = [*map(_pattern, options.rename or ())], keys.unwrapped(saved)
    start = options.prefix.rstrip(".") + "." if options.prefix else ""
    names = keys.under(names, start) if start else names
    names = {old: new for old, new in names.items() if not any(r.match(new) for r in rules)}
    chosen = {new: saved[old] for old, new in names.items()}
    if not chosen:
        return pretrained.Converted(saved)
    values, adapter_keys = pretrained.convert(chosen, module, source)
    if values is chosen:
        return pretrained.Converted(saved)
    rest = {new: saved[old] for old, new in keys.unwrapped(saved).items() if old not in names}
    return pretrained.Converted(rest | {start + k: v for k, v in values.items()}, adapter_keys)


def pick(
    source: Offered,
    handler: ModuleHandler,
    live: Mapping[str, object],
    options: WeightOptions,
    elsewhere: Collection[object],
) -> Picked:
    """Match a file's weights with a module's `live` state. Other stages hold `elsewhere`."""
    saved, about = source.values, source.about
    names = _names(saved, live, options, source.location)
    names = {old: new for old, new in names.items() if new not in elsewhere}
    values = keys.with_ties({new: saved[old] for old, new in names.items()}, live)
    fitting = {
        key: values[key]
        for key in live
        if key in values and (has_any_shape(key) or keys.fits(values[key], live[key]))
    }
    # What skip_frozen left out is as good as loaded, if the model has the same already.
    frozen = about.get("frozen", {})
    same = matching({k: v for k, v in frozen.items() if k not in values}, live, handler.digests)
    if stubs := find([values[key] for key in live if key in values], Unknown):
        classes = sorted({unknown.name for unknown in stubs})
        raise MismatchError(untrusted(f"The state dict in {source.location}", classes))
    metadata = _metadata(source, names, live)
    needed = live.keys() if source.adapter_keys is None else source.adapter_keys
    if fitting.keys() != values.keys() or any(k not in fitting and k not in same for k in needed):
        # Like torch, take a file that records no versions for an old one.
        versions = {} if versions_of(saved) is None else metadata["versions"]
        converted, supplied = _conversions(handler, live, values, fitting, versions)
        if converted or supplied - same:
            metadata |= {"versions": versions, "supplied": supplied - same}
            fitting, same = fitting | converted, same | supplied
    unfit = [key for key in live if key in values and key not in fitting]
    report = WeightsReport(
        source=mask_urls(source.location),
        loaded=[key for key in live if key in fitting or key in same],
        missing=[key for key in live if key in needed and key not in values and key not in same],
        unexpected=[key for key in values if key not in live and key not in fitting],
        mismatched={key: (_shape(values[key]), _shape(live[key])) for key in unfit},
        unknown_classes=list(source.unknown),
    )
    unfit = _except(unfit, options.ignore_mismatched)
    excused = pretrained.excused(handler.module, report.missing, report.unexpected)
    faults = replace(
        report,
        missing=[k for k in _except(report.missing, options.ignore_missing) if k not in excused],
        unexpected=[
            k for k in _except(report.unexpected, options.ignore_unexpected) if k not in excused
        ],
        mismatched={key: report.mismatched[key] for key in unfit},
    )
    if problems := differences(faults) or ([] if report.loaded else ["no key would be loaded"]):
        advice = _suggest(values, live, report, options)
        if lacking := frozen.keys() & faults.missing:
            advice += "It was saved with skip_frozen=True, so load its base weights first. "
            if any(is_sharded(live[key]) and key not in handler.digests for key in lacking):
                advice += 'Only init_from can check a sharded base, given skip_frozen="all". '
        kinds = [f"ignore_{k}" for k in ("missing", "unexpected", "mismatched") if vars(faults)[k]]
        advice += (
            f"To go on without those keys, pass globs as {join_truncated(kinds)}." if kinds else ""
        )
        raise MismatchError(
            f"The weights in {source.location} do not fit the model, which is unchanged: "
            f"{'; '.join(problems)}. {advice}".rstrip()
        )
    return Picked(fitting, metadata, report)


def _metadata(
    source: Offered, names: Mapping[str, str], live: Mapping[str, object]
) -> ObjectMetadata:
    """Return what the file records of each module, under the prefixes that the model has."""
    olds = {"": ""}
    for old, new in names.items():
        while new:
            old, new = old.rpartition(".")[0], new.rpartition(".")[0]
            olds[new] = old
    recorded = versions_of(source.values) or {}
    versions = {new: recorded[old] for new, old in olds.items() if old in recorded}
    metadata: ObjectMetadata = {
        "types": source.about.get("types", []),
        "versions": {**(versions_of(live) or {}), **versions},
    }
    if modes := source.about.get("modes"):
        metadata["modes"] = {
            new and f"{new}.": mode_at(modes, f"{old}.") for new, old in olds.items()
        }
    return metadata


def _conversions(
    handler: ModuleHandler,
    live: Mapping[str, object],
    values: Mapping[str, object],
    fitting: Mapping[str, object],
    versions: Versions,
) -> tuple[dict[str, object], set[str]]:
    """Return the values that only the model's load hooks can use, and the keys that they supply."""
    known = {key: value for key, value in values.items() if not find(value, Unknown)}
    right_shapes = {key: known[key] for key in known if key in fitting or key not in live}
    for offered in (known, right_shapes)[len(known) == len(right_shapes) :]:
        blanks = fill(
            offered, lambda t: torch.zeros((), dtype=t.dtype, device="cpu").expand(t.shape)
        )
        trial = with_versions(blanks, versions)
        if (left := handler.left_over(trial)) and offered.keys() >= set(left[1]):
            missing, unexpected = map(set, left)
            # A default for one key does not make up for a layer that is missing.
            layers = {key.rpartition(".")[0] for key in missing}
            supplied = {k for k in live if k not in values and k.rpartition(".")[0] not in layers}
            converted = offered.keys() - fitting.keys() - unexpected
            return {key: offered[key] for key in offered if key in converted}, supplied
    return {}, set()


def _names(
    saved: Mapping[str, object], live: Mapping[str, object], options: WeightOptions, location: str
) -> dict[str, str]:
    """Return the model's key for each of the file's that `prefix` selects."""
    names = keys.selected(keys.unwrapped(saved, live), options.prefix, location)
    rules = [(_pattern(old), new) for old, new in (options.rename or {}).items()]
    names = keys.aligned({key: _renamed(name, rules) for key, name in names.items()}, live)
    if clashes := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise MismatchError(
            f"Several keys of {location} become {join_truncated(clashes)}. Check rename."
        )
    return names


def _pattern(glob: str) -> re.Pattern[str]:
    """Match a whole key, or its first dotted parts. Each * is a group."""
    body = re.escape(glob).replace(r"\*", "(.*)").replace(r"\?", ".")
    return re.compile(body if glob[-1:] in ("", ".") else rf"{body}(?=\.|$)")


def _renamed(name: str, rules: list[tuple[re.Pattern[str], str]]) -> str:
    for pattern, new in rules:
        if match := pattern.match(name):
            first, *rest = new.split("*")
            stars = "".join(map("".join, zip(match.groups(), rest, strict=False)))
            return (first + stars + name[match.end() :]).lstrip(".")
    return name


def _except(names: Iterable[str], globs: Iterable[str]) -> list[str]:
    return [name for name in names if not any(fnmatchcase(name, glob) for glob in globs)]


def _shape(value: object) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))


def _suggest(
    values: Mapping[str, object],
    live: Mapping[str, object],
    report: WeightsReport,
    options: WeightOptions,
) -> str:
    """Name the change of prefix that would place the most keys, if any places one."""
    missing = set(report.missing)

    def placed(swap: tuple[str, str]) -> int:
        old, new = swap
        moved = ((k, new + k.removeprefix(old)) for k in values if k.startswith(old))
        return sum(
            (to in missing and keys.fits(values[key], live[to])) - (key in live)
            for key, to in moved
        )

    votes = Counter(
        swap
        for wanted in report.missing[:: len(missing) // _SAMPLED + 1]
        for key in report.unexpected
        if keys.fits(values[key], live[wanted]) and (swap := _differing_starts(key, wanted))
    )
    swaps = [swap for swap, _ in votes.most_common(_SAMPLED)]
    if not swaps or (count := placed(best := max(swaps, key=placed))) < 1:
        return ""
    old, new = best
    if new or report.loaded or options.rename:
        return f"With rename={ ({f'{old}*': f'{new}*'})!r}, {count} more would load. "
    outer = options.prefix.rstrip(".") + "." if options.prefix else ""
    return f"With prefix={outer + old!r}, {count} would load. "


def _differing_starts(first: str, second: str) -> tuple[str, str] | None:
    """Return what is left of two keys without the dotted parts that both end in, if any."""
    left, right = first.split("."), second.split(".")
    if left[-1] != right[-1]:
        return None
    while left and right and left[-1] == right[-1]:
        del left[-1], right[-1]
    return "".join(f"{part}." for part in left), "".join(f"{part}." for part in right)
