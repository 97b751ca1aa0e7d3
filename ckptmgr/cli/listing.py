"""`ckptmgr ls`. It imports no torch."""

import math
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from functools import partial

from rich.text import Text

from ckptmgr.catalog import names
from ckptmgr.catalog.foreign_names import other_checkpoints
from ckptmgr.cli import output
from ckptmgr.cli.runs import Best, Options, config_of, folder_of, ranking_of, scan_run
from ckptmgr.config.policy import Keep, Mode, ranked, score
from ckptmgr.errors import NotFoundError
from ckptmgr.logs import warn
from ckptmgr.storage import open_folder
from ckptmgr.threads import run_parallel

_BLOCKS = "▁▂▃▄▅▆▇█"
_MOST_POINTS = 60
_MOST_METRICS = 6


@dataclass
class _Row:
    name: str
    number: int | None
    path: str
    size: int
    time: datetime | None
    metrics: dict[str, float] = field(default_factory=dict)
    marks: list[str] = field(default_factory=list)
    problem: str | None = None


def ls(run: str, mirror: str | None, metric: str | None, mode: Mode | None, as_json: bool) -> None:
    """Print a run's checkpoints."""
    config = config_of(run, mirror)
    folder, options = folder_of(config), config.storage_options
    items, (here, there) = folder.items(), scan_run(config)
    files = there | here
    ranking = ranking_of(config, files.values(), Best(metric, mode))
    keep = Keep(metric=ranking.metric, mode=ranking.mode or "min")
    rows = []
    for name in names.checkpoints(files):
        file, number = files[name], names.number_of(name)
        info = file.info(number or 0)
        time = info.time or (items[name].time if name in items else None)
        rows.append(row := _Row(name, number, file.path, info.size, time, info.metrics))
        row.problem = file.problem
        if name in there and file.write_id == there[name].write_id:
            row.marks.append("mirrored" if name in here else "mirror only")
        row.marks += ["sharded"] * bool(file.shards) + ["unreadable"] * bool(file.problem)
    _mark_latest_and_best(rows, keep if ranking.mode else Keep())
    others = [_Row(n, None, folder.locate(n), *items[n][:2]) for n in other_checkpoints(items)]
    folders = (partial(_measure, row, options) for row in others if items[row.name].is_folder)
    run_parallel(folders, folder.workers)
    rows += others
    if not rows:
        raise NotFoundError(f"{folder.url} holds no checkpoint, or does not exist.")
    if metric and not any(metric in row.metrics for row in rows):
        known = ", ".join(sorted({name for row in rows for name in row.metrics})) or "none"
        raise NotFoundError(f"No checkpoint has the metric {metric!r}. They have {known}.")
    if as_json:
        stamps = ({"time": row.time and row.time.isoformat()} for row in rows)
        output.show_json([asdict(row) | stamp for row, stamp in zip(rows, stamps, strict=True)])
    else:
        _show(rows, keep)


def _measure(row: _Row, options: Options) -> None:
    files = [item for item in open_folder(row.path, options).items().values() if not item.is_folder]
    row.size = sum(item.size for item in files)
    row.time = max((item.time for item in files if item.time), default=None)


def _mark_latest_and_best(rows: list[_Row], keep: Keep) -> None:
    sound = {row.number: row for row in rows if row.number is not None and not row.problem}
    for number in ranked(keep, {number: row.metrics for number, row in sound.items()})[:1]:
        sound[number].marks.insert(0, "best")
    if sound:
        sound[max(sound)].marks.insert(0, "latest")


def _show(rows: list[_Row], keep: Keep) -> None:
    present = dict.fromkeys(name for row in rows for name in row.metrics)
    metrics = sorted(present, key=lambda name: name != keep.metric)[:_MOST_METRICS]
    cells = (
        [
            row.name if row.number is None else row.number,
            _age(row.time),
            output.size(row.size),
            *(f"{row.metrics[name]:.5g}" if name in row.metrics else "" for name in metrics),
            Text(", ".join(row.marks), "red" if row.problem else "green"),
        ]
        for row in rows
    )
    output.show(output.table([">N", ">age", ">size", *(f">{name}" for name in metrics), ""], cells))
    for name in metrics[:1]:
        scores = (score(Keep(metric=name), row.metrics) for row in rows if row.number is not None)
        if len(values := [v for v in scores if v is not None and math.isfinite(v)]) > 1:
            output.show("", f"{name}  {values[0]:.5g} {_sparkline(values)} {values[-1]:.5g}")
    for row in rows:
        if row.problem:
            warn("unreadable-checkpoint", row.problem)


def _sparkline(values: list[float]) -> str:
    count = min(len(values), _MOST_POINTS)
    points = [values[round(i * (len(values) - 1) / (count - 1))] / 2 for i in range(count)]
    low, span = min(points), max(points) - min(points)  # of halves, so that it cannot overflow
    return "".join(_BLOCKS[round((p - low) / span * 7) if span else 0] for p in points)


def _age(time: datetime | None) -> str:
    if time is None:
        return ""
    seconds = max((datetime.now(UTC) - time.astimezone(UTC)).total_seconds(), 0)
    for unit, length_s in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length_s:
            return f"{seconds // length_s:.0f} {unit}"
    return f"{seconds:.0f} s"
