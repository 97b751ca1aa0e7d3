"""`ckptmgr ls`. It imports no torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import datetime
from functools import partial

from rich.console import RenderableType
from rich.text import Text

from ckptmgr.catalog import names
from ckptmgr.catalog.aside import asides_in
from ckptmgr.catalog.foreign_names import other_checkpoints
from ckptmgr.catalog.listing import CatalogEntry
from ckptmgr.catalog.overview import RunSummary, runs_below
from ckptmgr.cli import output
from ckptmgr.cli.runs import Best, config_of, folder_of, ranking_of, scan_run
from ckptmgr.config.policy import Keep, Mode, ranked
from ckptmgr.errors import CheckpointError, NotFoundError
from ckptmgr.logs import warn
from ckptmgr.storage import Folder, Item
from ckptmgr.threads import run_parallel

_BLOCKS = "▁▂▃▄▅▆▇█"
_MOST_POINTS = 60
_MOST_METRICS = 6


@dataclass
class _Row:
    """A checkpoint, a run or a subfolder. Its fields are the keys of `--json`."""

    name: str
    number: int | None
    path: str
    size: int
    time: datetime | None
    metrics: dict[str, float] = field(default_factory=dict)
    marks: list[str] = field(default_factory=list)
    problem: str | None = None


@dataclass
class _RunRow(_Row):
    metric: str | None = None
    best: float | None = None


def ls(run: str, mirror: str | None, metric: str | None, mode: Mode | None, as_json: bool) -> None:
    """Print a run's checkpoints, or the runs in a folder."""
    config = config_of(run, mirror)
    folder = folder_of(config)
    items = folder.items()
    here, there = scan_run(config)
    files = there | here
    ranking = ranking_of(config, files.values(), Best(metric, mode))
    checkpoints = [_row_of(name, here, there, items) for name in names.checkpoints(files)]
    _mark_latest_and_best(checkpoints, ranking)
    checkpoints += _foreign_rows(folder, items)
    runs = []
    if not names.numbered(files):
        runs = [_run_row(each) for each in runs_below(folder, items, metric, mode)]
    asides = [
        _Row(each.name, None, each.folder.url, each.size, each.time, marks=[each.label])
        for each in asides_in(folder, items)
    ]
    rows = [*checkpoints, *runs, *asides]
    if not rows:
        raise NotFoundError(f"{folder.url} holds no checkpoint, or does not exist.")
    if metric:
        _require_metric(metric, checkpoints, runs)
    if as_json:
        output.show_json([_as_data(row) for row in rows])
        return
    _show([_checkpoints_text(checkpoints, ranking.metric), _runs_text(runs), _asides_text(asides)])
    for row in rows:
        if row.problem:
            warn("unreadable-checkpoint", row.problem)


def _row_of(
    name: str,
    here: Mapping[str, CatalogEntry],
    there: Mapping[str, CatalogEntry],
    items: Mapping[str, Item],
) -> _Row:
    file = here.get(name) or there[name]
    info = file.info(file.number or 0)
    marks = []
    if name in there and file.write_id == there[name].write_id:
        marks.append("mirrored" if name in here else "mirror only")
    if file.shards:
        marks.append("sharded")
    if file.problem:
        marks.append("unreadable")
    time = info.time or items.get(name, Item()).time
    return _Row(name, file.number, file.path, info.size, time, info.metrics, marks, file.problem)


def _mark_latest_and_best(rows: list[_Row], ranking: Best) -> None:
    sound = {row.number: row for row in rows if row.number is not None and not row.problem}
    if ranking.mode:
        rule = Keep(metric=ranking.metric, mode=ranking.mode)
        order = ranked(rule, {number: row.metrics for number, row in sound.items()})
        if order:
            sound[order[0]].marks.insert(0, "best")
    if sound:
        sound[max(sound)].marks.insert(0, "latest")


def _foreign_rows(folder: Folder, items: Mapping[str, Item]) -> list[_Row]:
    """Return a row for each of other tools' checkpoints. One that is a folder is listed in turn."""
    found = other_checkpoints(items)
    rows = {}

    def measure(name: str) -> None:
        files = [items[name]]
        if items[name].is_folder:
            files = [item for item in folder.subfolder(name).items().values() if not item.is_folder]
        size = sum(item.size for item in files)
        time = max((item.time for item in files if item.time), default=None)
        rows[name] = _Row(name, None, folder.locate(name), size, time)

    run_parallel((partial(measure, name) for name in found), folder.workers)
    return [rows[name] for name in found]


def _run_row(run: RunSummary) -> _RunRow:
    row = _RunRow(run.name, None, run.url, run.size, run.time, marks=["run"])
    if run.newest:
        row.number = run.newest.number
        row.metrics = run.newest.metrics
        row.problem = run.newest.problem
    if run.best:
        row.metric, row.best = run.best
    return row


def _require_metric(metric: str, checkpoints: Sequence[_Row], runs: Sequence[_RunRow]) -> None:
    if any(run.best is not None for run in runs):
        return
    if any(metric in run.metrics for run in runs):
        raise CheckpointError(
            f"No run ranks by {metric!r}. Say whether low or high is best: --mode min or max."
        )
    known = {name for row in [*checkpoints, *runs] for name in row.metrics}
    if metric not in known:
        listed = ", ".join(sorted(known)) or "none"
        raise NotFoundError(f"No checkpoint has the metric {metric!r}. They have {listed}.")


def _as_data(row: _Row) -> dict[str, object]:
    return asdict(row) | {"time": row.time.isoformat() if row.time else None}


def _show(sections: list[list[RenderableType]]) -> None:
    for position, section in enumerate(filter(None, sections)):
        if position:
            output.show("")
        output.show(*section)


def _checkpoints_text(rows: list[_Row], first_metric: str | None) -> list[RenderableType]:
    if not rows:
        return []
    present = dict.fromkeys(name for row in rows for name in row.metrics)
    metrics = sorted(present, key=lambda name: name != first_metric)[:_MOST_METRICS]
    cells = (
        [
            row.name if row.number is None else row.number,
            output.age(row.time),
            output.size(row.size),
            *(_figure(row.metrics.get(name)) for name in metrics),
            Text(", ".join(row.marks), "red" if row.problem else "green"),
        ]
        for row in rows
    )
    table = output.table([">N", ">age", ">size", *(f">{name}" for name in metrics), ""], cells)
    curve = _curve(rows, metrics[0]) if metrics else None
    return [table, "", curve] if curve else [table]


def _runs_text(rows: list[_RunRow]) -> list[RenderableType]:
    if not rows:
        return []
    cells = (
        [
            row.name,
            "" if row.number is None else row.number,
            output.age(row.time),
            output.size(row.size),
            _figure(row.best),
            Text("unreadable", "red") if row.problem else row.metric or "",
        ]
        for row in rows
    )
    return [output.table(["run", ">N", ">age", ">size", ">best", ""], cells)]


def _asides_text(rows: list[_Row]) -> list[RenderableType]:
    if not rows:
        return []
    cells = ([row.name, output.age(row.time), output.size(row.size)] for row in rows)
    total = output.size(sum(row.size for row in rows))
    advice = f"These take {total}. `ckptmgr prune RUN --free NAME` deletes one."
    return [output.table(["subfolder", ">age", ">size"], cells), advice]


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.5g}"


def _curve(rows: list[_Row], metric: str) -> str | None:
    scores = [row.metrics.get(metric, math.nan) for row in rows if row.number is not None]
    values = [score for score in scores if math.isfinite(score)]
    if len(values) < 2:
        return None
    return f"{metric}  {_figure(values[0])} {_sparkline(values)} {_figure(values[-1])}"


def _sparkline(values: list[float]) -> str:
    count = min(len(values), _MOST_POINTS)
    places = [round(i * (len(values) - 1) / (count - 1)) for i in range(count)]
    points = [values[place] / 2 for place in places]  # halves, so that the span cannot overflow
    low = min(points)
    span = (max(points) - low) or 1
    return "".join(_BLOCKS[round((point - low) / span * (len(_BLOCKS) - 1))] for point in points)
