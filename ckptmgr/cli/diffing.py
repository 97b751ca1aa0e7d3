"""`ckptmgr diff`."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from rich.text import Text

from ckptmgr.cli import output
from ckptmgr.cli.runs import Best, config_of, is_file, one_checkpoint
from ckptmgr.cli.trees import brief, kind, label, leaves, shown, slices
from ckptmgr.formats import CheckpointReader, keys
from ckptmgr.formats.contents import contents_of
from ckptmgr.formats.recognizing import is_weights
from ckptmgr.index.paths import KeyPath
from ckptmgr.objects.registry import EXTRAS
from ckptmgr.progress import progress
from ckptmgr.ranks.stored import values_by_rank
from ckptmgr.serialization.lazy import is_tensor, read_each

_BAR = 30
_MOST_KEYS = 40


class _Report(NamedTuple):
    only_in_a: list[str]
    only_in_b: list[str]
    changed: dict[str, list[object]]
    relative_change: dict[str, float]


def diff(first: str, second: str, best: Best | None, as_json: bool) -> None:
    """Print what differs between two checkpoints, reading a few tensors of each at a time."""
    configs = config_of(first), config_of(second)
    are_files = [is_file(each.directory, each.storage_options) for each in configs]
    # --best is for whichever side is a run. If neither is, it is refused.
    best_a, best_b = (best if all(are_files) or not each else None for each in are_files)
    with one_checkpoint(first, best_a) as one, one_checkpoint(second, best_b) as other:
        a, b = _flat(one), _flat(other)
        pairs = {path: (a[path], b[path]) for path in a if path in b}
        layers = _movement({path: pair for path, pair in pairs.items() if _is_comparable(*pair)})
    described = {path: [_describe(path, value) for value in pair] for path, pair in pairs.items()}
    report = _Report(
        only_in_a=[label(path) for path in a if path not in b],
        only_in_b=[label(path) for path in b if path not in a],
        changed={
            label(path): both
            for path, both in described.items()
            if repr(both[0]) != repr(both[1]) or _are_unequal_arrays(*pairs[path])
        },
        relative_change=layers,
    )
    if as_json:
        output.show_json(report._asdict())
    else:
        _show(report, one.location, other.location)


def _flat(source: CheckpointReader) -> dict[KeyPath, object]:
    """Return the leaves under our keys, so that different tools' files line up."""
    data = contents_of(source).data
    entries: dict[object, object] = {}
    for key in sorted(data, key=lambda key: not str(key).startswith(("model", "optimizer"))):
        value = data[key]
        if key != EXTRAS and not (
            isinstance(value, dict) and id(value) in map(id, entries.values())
        ):
            entries[key] = value
    for key, value in entries.items():
        if is_weights(value):
            entries[key] = {new: value[old] for old, new in keys.unwrapped(value).items()}
    flat = dict(leaves(entries if data else source.tree))
    for path, value in values_by_rank(source.tree).items():
        flat.update(leaves(value, path))
    return flat


def _is_comparable(a: Any, b: Any) -> bool:
    return is_tensor(a) and is_tensor(b) and a.shape == b.shape


def _are_unequal_arrays(a: object, b: object) -> bool:
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.tobytes() != b.tobytes()


def _describe(path: KeyPath, value: Any) -> object:
    return kind(value) if is_tensor(value) else shown(path, value)


def _movement(pairs: dict[KeyPath, tuple[Any, Any]]) -> dict[str, float]:
    """Return |B - A| / |A| for each layer, and for each kind of an optimizer's state."""
    sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    with progress("Comparing", sum(a.nbytes for a, _ in pairs.values())) as advance:
        for path, (a, b) in read_each(pairs):
            norms = sums[_layer(path, a.is_floating_point())]
            for old, new in zip(slices(a), slices(b), strict=True):
                is_same = (old == new) | (old.isnan() & new.isnan())  # as a mask's infinities are
                norms[0] = math.hypot(norms[0], (new - old).where(~is_same, 0).norm())
                norms[1] = math.hypot(norms[1], old.where(old.isfinite(), 0).norm())
            advance(pairs[path][0].nbytes)
    return {
        name: moved / size if size else moved and math.inf for name, (moved, size) in sums.items()
    }


def _layer(path: KeyPath, is_float: bool) -> str:
    if path[1:2] == ("state",) and len(path) > 3:
        return label((path[0], *path[3:]))
    # A counter would swamp the weights beside it.
    return label(path).rpartition(".")[0] if is_float and "." in str(path[-1]) else label(path)


def _show(report: _Report, first: str, second: str) -> None:
    output.show(f"A  {first}", f"B  {second}", "")
    changes = [f"{key}  {brief(a)} -> {brief(b)}" for key, (a, b) in report.changed.items()]
    groups = {
        ("Only in A", "red"): report.only_in_a,
        ("Only in B", "green"): report.only_in_b,
        ("Changed", "yellow"): changes,
    }
    for (title, style), lines in groups.items():
        more = [f"and {len(lines) - _MOST_KEYS} more (--json)"] * (len(lines) > _MOST_KEYS)
        if lines:
            shown_lines = (output.text(f"  {line}", style) for line in lines[:_MOST_KEYS] + more)
            output.show(Text(title, "bold"), *shown_lines, "")
    layers = report.relative_change
    moved = {name: change for name, change in layers.items() if change}
    # Each top-level entry has its own scale, or an optimizer's moments would dwarf the weights.
    most: dict[str, float] = defaultdict(float)
    for name, change in moved.items():
        if math.isfinite(change):
            most[name.partition(".")[0]] = max(most[name.partition(".")[0]], change)

    def bar(name: str, change: float) -> Text:
        share = change / most[name.partition(".")[0]] if math.isfinite(change) else 1
        return Text("█" * math.ceil(share * _BAR), "cyan")

    if moved:
        rows = ([name, f"{change:.3g}", bar(name, change)] for name, change in moved.items())
        output.show(output.table(["layer", ">|B-A|/|A|", ""], rows), "")
    if moved or any(groups.values()):
        output.show(f"{len(layers) - len(moved)} of {output.counted(len(layers), 'layer')} equal.")
    else:
        output.show("They hold the same.")
