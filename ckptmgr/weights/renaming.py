"""Turns a file's keys into a model's by `prefix` and `rename`, and suggests values for those."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from ckptmgr.config.weights import WeightOptions
from ckptmgr.errors import MismatchError, join_truncated
from ckptmgr.formats import keys
from ckptmgr.weights.report import WeightsReport

_SAMPLED = 24

_State = Mapping[str, object]


class _Swap(NamedTuple):
    """A change to the beginning of keys."""

    old: str
    new: str


def model_keys(
    saved: _State, live: _State, options: WeightOptions, location: str
) -> dict[str, str]:
    """Return the model's key for each of the file's that `prefix` selects."""
    names = keys.selected(keys.unwrapped(saved, live), options.prefix, location)
    rules = [(_pattern(old), new) for old, new in (options.rename or {}).items()]
    names = keys.aligned({key: _renamed(name, rules) for key, name in names.items()}, live)
    clashes = [name for name, count in Counter(names.values()).items() if count > 1]
    if clashes:
        raise MismatchError(
            f"Several keys of {location} become {join_truncated(clashes)}. Check rename."
        )
    return names


def not_renamed(names: Mapping[str, str], options: WeightOptions) -> dict[str, str]:
    """Return the names that no rule of `rename` matches."""
    patterns = [_pattern(old) for old in options.rename or ()]
    return {old: new for old, new in names.items() if not any(p.match(new) for p in patterns)}


def dotted_prefix(options: WeightOptions) -> str:
    """Return how the keys under `prefix` begin."""
    return options.prefix.rstrip(".") + "." if options.prefix else ""


def suggestion(
    values: _State, live: _State, report: WeightsReport, options: WeightOptions
) -> str | None:
    """Name the change of prefix that would place the most keys, if any places one."""
    gains = {
        swap: _gain(swap, values, live, report) for swap in _likely_swaps(values, live, report)
    }
    if not gains:
        return None
    best = max(gains, key=gains.__getitem__)
    if gains[best] < 1:
        return None
    if best.new or report.loaded or options.rename:
        rename = {f"{best.old}*": f"{best.new}*"}
        return f"With rename={rename!r}, {gains[best]} more would load."
    return f"With prefix={dotted_prefix(options) + best.old!r}, {gains[best]} would load."


def _pattern(glob: str) -> re.Pattern[str]:
    """Match a whole key, or its first dotted parts. Each * is a group."""
    body = re.escape(glob).replace(r"\*", "(.*)").replace(r"\?", ".")
    if not glob or glob.endswith("."):
        return re.compile(body)
    return re.compile(rf"{body}(?=\.|$)")


def _renamed(name: str, rules: list[tuple[re.Pattern[str], str]]) -> str:
    for pattern, new in rules:
        match = pattern.match(name)
        if match is None:
            continue
        renamed, *after_stars = new.split("*")
        for matched, text in zip(match.groups(), after_stars, strict=False):
            renamed += matched + text
        return (renamed + name[match.end() :]).lstrip(".")
    return name


def _likely_swaps(values: _State, live: _State, report: WeightsReport) -> list[_Swap]:
    """Return the swaps that most often turn an unexpected key into a missing one of its shape."""
    votes: Counter[_Swap] = Counter()
    step = len(report.missing) // _SAMPLED + 1
    for missing in report.missing[::step]:
        for unexpected in report.unexpected:
            swap = _swap_between(unexpected, missing)
            if swap is not None and keys.fits(values[unexpected], live[missing]):
                votes[swap] += 1
    return [swap for swap, _ in votes.most_common(_SAMPLED)]


def _gain(swap: _Swap, values: _State, live: _State, report: WeightsReport) -> int:
    """Return how many more keys would load after a swap."""
    missing = set(report.missing)
    gain = 0
    for key in values:
        if not key.startswith(swap.old):
            continue
        moved = swap.new + key.removeprefix(swap.old)
        if moved in missing and keys.fits(values[key], live[moved]):
            gain += 1
        if key in live:
            gain -= 1
    return gain


def _swap_between(first: str, second: str) -> _Swap | None:
    """Return what is left of two keys without the dotted parts that both end in, if any."""
    old = first.split(".")
    new = second.split(".")
    if old[-1] != new[-1]:
        return None
    while old and new and old[-1] == new[-1]:
        old.pop()
        new.pop()
    return _Swap("".join(f"{part}." for part in old), "".join(f"{part}." for part in new))
