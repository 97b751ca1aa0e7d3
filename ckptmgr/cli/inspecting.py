"""`ckptmgr inspect`."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from rich.text import Text

from ckptmgr.catalog.listing import scores_beside
from ckptmgr.cli import output
from ckptmgr.cli.provenance import provenance_of
from ckptmgr.cli.runs import Best, config_of, one_checkpoint
from ckptmgr.cli.trees import brief, children, kind, label, leaves, shown, slices, tensors_of
from ckptmgr.config.manager import CheckpointConfig
from ckptmgr.errors import join_truncated
from ckptmgr.formats import CheckpointReader
from ckptmgr.formats.reader import not_imported
from ckptmgr.index.paths import KeyPath
from ckptmgr.logs import warn
from ckptmgr.objects.registry import OWN_KEY
from ckptmgr.progress import progress
from ckptmgr.provenance import SOURCES_KEY, sources_of
from ckptmgr.ranks.stored import all_differing_names
from ckptmgr.serialization.lazy import is_tensor, read_each

_MOST_NUMBERED = 2
_MOST_DIFFERING = 20


class _Stats(NamedTuple):
    norm: float
    """The norm of the finite values."""
    nan: int
    inf: int


def inspect(file: str, best: Best | None, stats: bool, show_all: bool, as_json: bool) -> None:
    """Print a checkpoint's tree."""
    with one_checkpoint(file, best) as source:
        figures = _measure(source.tree) if stats else {}
    metrics = _metrics(source, config_of(file))
    if as_json:
        output.show_json(_as_data(source, figures, metrics))
        return
    output.show(_title(source, metrics))
    provenance = provenance_of(source.metadata, source.header)
    if provenance:
        output.show(output.table(["", ""], provenance.items()))
    lines = _TreeView(figures, show_all).lines(source.tree, (), "")
    output.show(Text("\n").join(lines))
    if differing := all_differing_names(source.tree):
        most = len(differing) if show_all else _MOST_DIFFERING
        output.show(f"These differ by rank: {join_truncated(differing, most)}")
    if source.unknown:
        warn("unknown-classes", not_imported(source.location, source.unknown, can_trust=False))


def _title(source: CheckpointReader, metrics: dict[str, float]) -> Text:
    facts = [source.format, output.size(source.size)]
    if source.metadata:
        facts.append(f"saved {source.metadata.time:%Y-%m-%d %H:%M} UTC")
        facts.append(output.counted(source.metadata.world_size, "rank"))
    facts += [f"{name} {value:.5g}" for name, value in metrics.items()]
    facts += [f"{key}: {brief(text)}" for key, text in source.header.items() if key != SOURCES_KEY]
    return output.text(source.location, "bold") + output.text(f"  ({', '.join(facts)})")


def _metrics(source: CheckpointReader, config: CheckpointConfig) -> dict[str, float]:
    """Return the metrics that a checkpoint was saved with, and those that were added later."""
    saved = source.metadata.metrics if source.metadata else {}
    if source.format not in ("zip", "legacy"):  # only a single file takes scores
        return saved
    copies = [(source.location, source.write_id)]
    if config.mirror:
        name = source.location.rpartition("/")[2]
        copies.append((f"{config.mirror}/{name}", source.write_id))
    added = scores_beside(copies, config.storage_options).of(source.write_id)
    return {**saved, **added}


def _measure(tree: object) -> dict[int, _Stats]:
    """Return the figures of each of a tree's tensors, by its id."""
    tensors = tensors_of(tree)
    figures = {}
    with progress("Reading", sum(tensor.nbytes for tensor in tensors.values())) as advance:
        for path, tensor in read_each(tensors):
            figures[id(tensors[path])] = _stats_of(tensor)
            advance(tensors[path].nbytes)
    return figures


def _stats_of(tensor: torch.Tensor) -> _Stats:
    norm = 0.0
    nan = 0
    inf = 0
    for part in slices(tensor):
        norm = math.hypot(norm, part.where(part.isfinite(), 0).norm())
        nan += int(part.isnan().sum())
        inf += int(part.isinf().sum())
    return _Stats(norm, nan, inf)


def _as_data(
    source: CheckpointReader, figures: dict[int, _Stats], metrics: dict[str, float]
) -> dict[str, object]:
    tensors = {}
    values = {}
    for path, value in leaves(source.tree):
        if is_tensor(value):
            dtype = str(value.dtype).removeprefix("torch.")
            facts = {"shape": value.shape, "dtype": dtype, "size": value.nbytes}
            if figures:
                facts |= figures[id(value)]._asdict()
            tensors[label(path)] = facts
        elif path[:1] != (OWN_KEY,):
            values[label(path)] = shown(path, value)
    metadata: dict[str, object] = dict(source.header)
    if source.metadata:
        metadata = source.metadata.model_dump() | {"metrics": metrics}
    elif SOURCES_KEY in source.header:
        metadata["sources"] = [each.model_dump() for each in sources_of(None, source.header)]
    return {
        "path": source.location,
        "format": source.format,
        "size": source.size,
        "metadata": metadata,
        "unknown_classes": source.unknown,
        "differs_by_rank": all_differing_names(source.tree),
        "tensors": tensors,
        "values": values,
    }


class _TreeView:
    def __init__(self, figures: dict[int, _Stats], show_all: bool) -> None:
        self._figures = figures
        self._show_all = show_all

    def lines(self, value: object, path: KeyPath, indent: str) -> Iterator[Text]:
        """Yield a line for each thing below `value`."""
        inside = children(value)
        if not inside and not path:  # the file holds a single value
            inside = {"value": value}
        keys = [
            key
            for position, key in enumerate(inside)
            if self._show_all
            or type(key) is not int
            or position < _MOST_NUMBERED
            or self._is_bad(inside[key])
        ]
        hidden = len(inside) - len(keys)
        for position, key in enumerate(keys, 1):
            here = (*path, key)
            is_last = position == len(keys) and not hidden
            branch, trunk = ("└─ ", "   ") if is_last else ("├─ ", "│  ")
            stem = Text(indent + branch, "dim")
            yield Text.assemble(stem, output.text(key, "bold"), "  ", self._note(here, inside[key]))
            if self._show_all or here != (OWN_KEY,):
                yield from self.lines(inside[key], here, indent + trunk)
        if hidden:
            yield Text(f"{indent}└─ and {hidden} more (--all)", "dim")

    def _note(self, path: KeyPath, value: object) -> Text:
        if is_tensor(value):
            note = output.text(f"{kind(value)}  {output.size(value.nbytes)}", "cyan")
            if stats := self._figures.get(id(value)):
                note.append(f"  norm {stats.norm:.4g}")
                if stats.nan:
                    note.append(f"  {stats.nan:,} NaN", "bold red")
                if stats.inf:
                    note.append(f"  {stats.inf:,} infinite", "bold red")
            return note
        if not children(value):
            return output.text(brief(shown(path, value)))
        tensors = tensors_of(value).values()
        if not tensors:
            return Text()
        total = output.size(sum(tensor.nbytes for tensor in tensors))
        return Text(f"{output.counted(len(tensors), 'tensor')}, {total}", "dim")

    def _is_bad(self, value: object) -> bool:
        if not self._figures:
            return False
        found = (self._figures[id(tensor)] for tensor in tensors_of(value).values())
        return any(stats.nan or stats.inf for stats in found)
