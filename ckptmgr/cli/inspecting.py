"""`ckptmgr inspect`."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from rich.text import Text

from ckptmgr.catalog.listing import scores_beside
from ckptmgr.cli import output
from ckptmgr.cli.runs import Best, config_of, one_checkpoint
from ckptmgr.cli.trees import brief, children, kind, label, leaves, shown, slices, tensors_of
from ckptmgr.config.manager import CheckpointConfig
from ckptmgr.errors import join_truncated
from ckptmgr.formats import CheckpointReader
from ckptmgr.formats.reader import not_imported
from ckptmgr.index.paths import KeyPath
from ckptmgr.logs import log
from ckptmgr.objects.registry import EXTRAS
from ckptmgr.progress import progress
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
        return output.show_json(_as_data(source, figures, metrics))
    facts = [source.format, output.size(source.size)]
    if (metadata := source.metadata) is not None:
        facts.append(f"saved {metadata.time:%Y-%m-%d %H:%M} UTC")
        facts.append(output.counted(metadata.world_size, "rank"))
    facts += (f"{name} {value:.5g}" for name, value in metrics.items())
    facts += (f"{key}: {brief(value)}" for key, value in source.header.items())
    lines = _Tree(figures, show_all).lines(source.tree, (), "")
    title = output.text(source.location, "bold") + output.text(f"  ({', '.join(facts)})")
    output.show(title, Text("\n").join(lines))
    if differing := all_differing_names(source.tree):
        most = len(differing) if show_all else _MOST_DIFFERING
        output.show(f"These differ by rank: {join_truncated(differing, most)}")
    if source.unknown:
        log.warning("%s", not_imported(source.location, source.unknown, can_trust=False))
    return None


def _metrics(source: CheckpointReader, config: CheckpointConfig) -> dict[str, float]:
    """Return the metrics that a checkpoint was saved with, and those that were added later."""
    name = source.location.rpartition("/")[2]
    places = [source.location, *([f"{config.mirror}/{name}"] if config.mirror else [])]
    is_scorable = source.format in ("zip", "legacy")
    beside = [(place, source.write_id) for place in places if is_scorable]
    added = scores_beside(beside, config.storage_options).of(source.write_id)
    return {**(source.metadata.metrics if source.metadata else {}), **added}


def _measure(tree: object) -> dict[int, _Stats]:
    tensors, figures = tensors_of(tree), {}
    with progress("Reading", sum(tensor.nbytes for tensor in tensors.values())) as advance:
        for path, tensor in read_each(tensors):
            norm, nan, inf = 0.0, 0, 0
            for part in slices(tensor):
                nan, inf = nan + int(part.isnan().sum()), inf + int(part.isinf().sum())
                norm = math.hypot(norm, part.where(part.isfinite(), 0).norm())
            figures[id(tensors[path])] = _Stats(norm, nan, inf)
            advance(tensors[path].nbytes)
    return figures


def _as_data(
    source: CheckpointReader, figures: dict[int, _Stats], metrics: dict[str, float]
) -> dict[str, object]:
    tensors, values = {}, {}
    for path, value in leaves(source.tree):
        if is_tensor(value):
            dtype = str(value.dtype).removeprefix("torch.")
            tensors[label(path)] = {"shape": value.shape, "dtype": dtype, "size": value.nbytes}
            tensors[label(path)] |= figures[id(value)]._asdict() if figures else {}
        elif path[:1] != (EXTRAS,):
            values[label(path)] = shown(path, value)
    metadata = source.metadata and source.metadata.model_dump() | {"metrics": metrics}
    return {
        "path": source.location,
        "format": source.format,
        "size": source.size,
        "metadata": metadata or source.header,
        "unknown_classes": source.unknown,
        "differs_by_rank": all_differing_names(source.tree),
        "tensors": tensors,
        "values": values,
    }


class _Tree:
    def __init__(self, figures: dict[int, _Stats], show_all: bool) -> None:
        self._figures, self._show_all = figures, show_all

    def lines(self, value: object, path: KeyPath, indent: str) -> Iterator[Text]:
        """Yield a line for each thing below `value`."""
        inside = children(value) or ({} if path else {"value": value})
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
            is_last, here = position == len(keys) and not hidden, (*path, key)
            stem = Text(indent + ("└─ " if is_last else "├─ "), "dim")
            yield Text.assemble(stem, output.text(key, "bold"), "  ", self._note(here, inside[key]))
            if self._show_all or here != (EXTRAS,):
                yield from self.lines(inside[key], here, indent + ("   " if is_last else "│  "))
        if hidden:
            yield Text(f"{indent}└─ and {hidden} more (--all)", "dim")

    def _note(self, path: KeyPath, value: Any) -> Text:
        if is_tensor(value):
            note = output.text(f"{kind(value)}  {output.size(value.nbytes)}", "cyan")
            if stats := self._figures.get(id(value)):
                note.append(f"  norm {stats.norm:.4g}")
                for count, name in ((stats.nan, "NaN"), (stats.inf, "infinite")):
                    note.append(f"  {count:,} {name}" if count else "", "bold red")
            return note
        if not children(value):
            return output.text(brief(shown(path, value)))
        tensors = tensors_of(value).values()
        total = output.size(sum(tensor.nbytes for tensor in tensors))
        return Text(f"{output.counted(len(tensors), 'tensor')}, {total}" if tensors else "", "dim")

    def _is_bad(self, value: object) -> bool:
        found = (self._figures[id(t)] for t in tensors_of(value).values()) if self._figures else ()
        return any(stats.nan or stats.inf for stats in found)
