"""`ckptmgr diff`."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from rich.text import Text

from ckptmgr.cli import output
from ckptmgr.cli.provenance import provenance_of
from ckptmgr.cli.runs import Best, config_of, is_file, one_checkpoint
from ckptmgr.cli.trees import brief, kind, label, leaves, shown, slices
from ckptmgr.formats import CheckpointReader, keys
from ckptmgr.formats.contents import contents_of
from ckptmgr.formats.recognizing import is_weights
from ckptmgr.index.paths import KeyPath
from ckptmgr.objects.registry import OWN_KEY
from ckptmgr.progress import progress
from ckptmgr.ranks.stored import values_by_rank
from ckptmgr.serialization.lazy import LazyTensor, is_tensor, read_each

_BAR = 30
_MOST_KEYS = 40


_Pair = tuple[object, object]
_Tensors = tuple[torch.Tensor | LazyTensor, torch.Tensor | LazyTensor]


class _Differences(NamedTuple):
    only_in_a: list[str]
    only_in_b: list[str]
    changed: dict[str, _Pair]
    relative_change: dict[str, float]


def diff(first: str, second: str, best: Best | None, as_json: bool) -> None:
    """Print what differs between two checkpoints, reading a few tensors of each at a time."""
    # --best is for whichever side is a run. If neither is, it is refused.
    runs = [location for location in (first, second) if _is_run(location)] or [first, second]
    best_a = best if first in runs else None
    best_b = best if second in runs else None
    with one_checkpoint(first, best_a) as one, one_checkpoint(second, best_b) as other:
        report = _compare(one, other)
    provenance = _changed_provenance(one, other)
    if as_json:
        output.show_json(report._replace(changed=provenance | report.changed)._asdict())
    else:
        output.show(f"A  {one.location}", f"B  {other.location}", "")
        _show_provenance(provenance)
        _show(report)


def _is_run(location: str) -> bool:
    config = config_of(location)
    return not is_file(config.directory, config.storage_options)


def _compare(one: CheckpointReader, other: CheckpointReader) -> _Differences:
    a = _flat(one)
    b = _flat(other)
    changed = {}
    tensors: dict[KeyPath, _Tensors] = {}
    for path, old in a.items():
        if path not in b:
            continue
        new = b[path]
        described = (_describe(path, old), _describe(path, new))
        if repr(described[0]) != repr(described[1]) or _are_unequal_arrays(old, new):
            changed[label(path)] = described
        if is_tensor(old) and is_tensor(new) and old.shape == new.shape:
            tensors[path] = (old, new)
    return _Differences(
        only_in_a=[label(path) for path in a if path not in b],
        only_in_b=[label(path) for path in b if path not in a],
        changed=changed,
        relative_change=_movement(tensors),
    )


def _changed_provenance(one: CheckpointReader, other: CheckpointReader) -> dict[str, _Pair]:
    a = provenance_of(one.metadata, one.header)
    b = provenance_of(other.metadata, other.header)
    differing = [name for name in a | b if a.get(name) != b.get(name)]
    return {f"{OWN_KEY}.{name}": (a.get(name), b.get(name)) for name in differing}


def _flat(source: CheckpointReader) -> dict[KeyPath, object]:
    """Return the leaves under our keys, so that different tools' files line up."""
    data = contents_of(source).data
    entries: dict[object, object] = {}
    for key in sorted(data, key=lambda key: not str(key).startswith(("model", "optimizer"))):
        value = data[key]
        is_alias = isinstance(value, dict) and any(value is each for each in entries.values())
        if key != OWN_KEY and not is_alias:
            entries[key] = value
    for key, value in entries.items():
        if is_weights(value):
            entries[key] = {new: value[old] for old, new in keys.unwrapped(value).items()}
    flat = dict(leaves(entries if data else source.tree))
    for path, value in values_by_rank(source.tree).items():
        flat.update(leaves(value, path))
    return flat


def _are_unequal_arrays(a: object, b: object) -> bool:
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.tobytes() != b.tobytes()


def _describe(path: KeyPath, value: object) -> object:
    return kind(value) if is_tensor(value) else shown(path, value)


def _movement(pairs: dict[KeyPath, _Tensors]) -> dict[str, float]:
    """Return |B - A| / |A| for each layer, and for each kind of an optimizer's state."""
    distances: dict[str, float] = {}
    norms: dict[str, float] = {}
    with progress("Comparing", sum(a.nbytes for a, _ in pairs.values())) as advance:
        for path, (a, b) in read_each(pairs):
            layer = _layer(path, a.is_floating_point())
            distance = distances.get(layer, 0.0)
            norm = norms.get(layer, 0.0)
            for old, new in zip(slices(a), slices(b), strict=True):
                is_same = (old == new) | (old.isnan() & new.isnan())  # as a mask's infinities are
                distance = math.hypot(distance, (new - old).where(~is_same, 0).norm())
                norm = math.hypot(norm, old.where(old.isfinite(), 0).norm())
            distances[layer] = distance
            norms[layer] = norm
            advance(pairs[path][0].nbytes)
    return {layer: _ratio(distances[layer], norms[layer]) for layer in distances}


def _ratio(distance: float, norm: float) -> float:
    if norm:
        return distance / norm
    return math.inf if distance else 0.0


def _layer(path: KeyPath, is_float: bool) -> str:
    if path[1:2] == ("state",) and len(path) > 3:
        return label((path[0], *path[3:]))
    if is_float and "." in str(path[-1]):  # a counter would swamp the weights beside it
        return label(path).rpartition(".")[0]
    return label(path)


def _show_provenance(changes: dict[str, _Pair]) -> None:
    rows: list[list[object]] = []
    for key, (a, b) in changes.items():
        rows.append([key.removeprefix(f"{OWN_KEY}."), "A", a or "none"])
        rows.append(["", "B", b or "none"])
    if rows:
        output.show(output.table(["", "", ""], rows), "")


def _show(report: _Differences) -> None:
    changes = [f"{key}  {brief(a)} -> {brief(b)}" for key, (a, b) in report.changed.items()]
    _show_group("Only in A", "red", report.only_in_a)
    _show_group("Only in B", "green", report.only_in_b)
    _show_group("Changed", "yellow", changes)
    layers = report.relative_change
    moved = {name: change for name, change in layers.items() if change}
    if moved:
        _show_bars(moved)
    if moved or changes or report.only_in_a or report.only_in_b:
        output.show(f"{len(layers) - len(moved)} of {output.counted(len(layers), 'layer')} equal.")
    else:
        output.show("They hold the same.")


def _show_group(title: str, style: str, lines: list[str]) -> None:
    if len(lines) > _MOST_KEYS:
        lines = [*lines[:_MOST_KEYS], f"and {len(lines) - _MOST_KEYS} more (--json)"]
    if lines:
        output.show(Text(title, "bold"), *(output.text(f"  {line}", style) for line in lines), "")


def _show_bars(moved: dict[str, float]) -> None:
    # Each top-level entry has its own scale, or an optimizer's moments would dwarf the weights.
    entry_of = {name: name.partition(".")[0] for name in moved}
    most: dict[str, float] = defaultdict(float)
    for name, change in moved.items():
        if math.isfinite(change):
            most[entry_of[name]] = max(most[entry_of[name]], change)
    rows = []
    for name, change in moved.items():
        share = change / most[entry_of[name]] if math.isfinite(change) else 1
        rows.append([name, f"{change:.3g}", Text("█" * math.ceil(share * _BAR), "cyan")])
    output.show(output.table(["layer", ">|B-A|/|A|", ""], rows), "")
