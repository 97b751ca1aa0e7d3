"""`ckptmgr prune`. It may run beside the job that saves there, and imports no torch."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from fnmatch import fnmatch
from typing import NamedTuple

from ckptmgr.catalog import names
from ckptmgr.catalog.aside import DAMAGED, SET_ASIDE, AsideSummary, asides_in
from ckptmgr.catalog.history import History
from ckptmgr.catalog.listing import (
    CatalogEntry,
    scan,
    write_id_of,
)
from ckptmgr.catalog.retention import retained_files
from ckptmgr.catalog.scores import Scores
from ckptmgr.cli import output
from ckptmgr.cli.prune_rules import Asked, rules_for
from ckptmgr.cli.runs import Best, config_of, folder_of, ranking_of
from ckptmgr.cli.verifying import check
from ckptmgr.config.manager import CheckpointConfig
from ckptmgr.config.policy import Keep, Mode
from ckptmgr.errors import DamagedError, NotFoundError, StorageError, join_truncated
from ckptmgr.storage import Folder, open_folder

_MOST_PLANS = 20


@dataclass
class _PruneRow:
    number: int
    path: str
    size: int
    keep: bool
    reason: str


class _PrunePlan(NamedTuple):
    """What the rules make of one listing."""

    history: History
    rules: tuple[Keep, ...]
    files: dict[str, CatalogEntry]
    """The numbered checkpoints, in rising order."""
    reasons: dict[str, list[str]]
    """Why to keep each of those that are readable and this run's."""

    def newest(self) -> CatalogEntry:
        return self.files[next(reversed(self.files))]

    def kept(self) -> list[CatalogEntry]:
        """Return the files that must be sound if the others are to go, newest first."""
        older = [self.files[name] for name in reversed(self.reasons) if self.reasons[name]]
        return [self.newest(), *(file for file in older if file.name != self.newest().name)]

    def doomed(self) -> list[CatalogEntry]:
        return [self.files[name] for name, why in self.reasons.items() if not why]


def prune(
    run: str,
    last: int | None,
    best: int | None,
    every: int | None,
    pending: int | None,
    metric: str | None,
    mode: Mode | None,
    free: tuple[str, ...],
    yes: bool,
    as_json: bool,
) -> None:
    """Print what is kept and why, and with `yes` delete the rest, and what is to `free`."""
    config = config_of(run)
    folder = folder_of(config)
    asked = Asked(last, best, every, pending, metric, mode)
    subfolders = _subfolders_named(folder, free) if free else []
    has_rules = not free or any(option is not None for option in asked)
    rows = _apply_rules(config, asked, yes) if has_rules else []
    if yes:
        for subfolder in subfolders:
            subfolder.delete()
    if as_json:
        freed = [{"path": each.folder.url, "size": each.size} for each in subfolders]
        checkpoints = [asdict(row) for row in rows]
        output.show_json({"deleted": yes, "checkpoints": checkpoints, "subfolders": freed})
    else:
        _show(rows, subfolders, folder.url, yes)


def _subfolders_named(folder: Folder, wanted: Iterable[str]) -> list[AsideSummary]:
    present = asides_in(folder, folder.items())
    chosen: dict[str, AsideSummary] = {}
    for given in wanted:
        pattern = given.rstrip("/").rpartition("/")[2]  # as a shell completes it
        found = [each for each in present if pattern == each.label or fnmatch(each.name, pattern)]
        if not found and pattern.removesuffix("-*") not in (DAMAGED, SET_ASIDE):
            listed = join_truncated(each.name for each in present) or "none"
            raise NotFoundError(
                f"{folder.url} has no subfolder {given} of set-aside or damaged checkpoints. "
                f"It has {listed}."
            )
        chosen |= {each.name: each for each in found}
    return [*chosen.values()]


def _apply_rules(config: CheckpointConfig, asked: Asked, deletes: bool) -> list[_PruneRow]:
    if deletes:
        plan = _verified_plan(config, asked)
        gone = _delete(plan, config, asked)
    else:
        plan = _plan(config, asked)
        gone = {file.name for file in plan.doomed()}
    rows = []
    for number, name in names.numbered(plan.files):
        info = plan.files[name].info(number)
        is_kept = name not in gone
        rows.append(_PruneRow(number, info.path, info.size, is_kept, _why(plan, name, is_kept)))
    return rows


def _plan(config: CheckpointConfig, asked: Asked) -> _PrunePlan:
    folder = folder_of(config)
    scores = Scores()
    found = scan(folder, scores)
    if config.mirror and ranking_of(config, found.values(), Best(asked.metric)).metric:
        mirror = open_folder(config.mirror, config.storage_options)
        scores.read(mirror, mirror.sizes())  # an evaluator may have worked there
    files = {name: found[name].scored(scores) for _, name in names.numbered(found)}
    rules = rules_for(config, files.values(), asked)
    if not files:
        raise NotFoundError(f"{folder.url} holds no checkpoint-N.pth.")
    newest = files[next(reversed(files))]
    history = History(folder, scores)
    history.adopt(found, newest.number, newest.run_id)
    reasons = retained_files(rules, history.files, scores)
    for name, why in reasons.items():
        if scores.is_in_doubt(files[name].write_id):
            why.append("its scores cannot be read")
    return _PrunePlan(history, rules, files, reasons)


def _verified_plan(config: CheckpointConfig, asked: Asked) -> _PrunePlan:
    """Return a plan whose kept files are sound. If a job prunes one meanwhile, plan again."""
    sound_ids: set[str | None] = set()
    for _ in range(_MOST_PLANS):
        plan = _plan(config, asked)
        if not plan.doomed():
            return plan
        for file in plan.kept():
            if file.write_id in sound_ids:
                continue
            problem = check(file.path, config.storage_options).problem
            if problem is None:
                sound_ids.add(file.write_id)
            elif _has_changed(plan.history.folder, file):
                break
            else:
                raise DamagedError(f"{problem} Nothing was deleted.")
        else:
            return plan
    raise NotFoundError(
        "The job's own keep prunes its checkpoints before they can be verified, so nothing was "
        "deleted. Prune when it has ended."
    )


def _has_changed(folder: Folder, file: CatalogEntry) -> bool:
    return folder.size_of(file.name) is None or write_id_of(folder, file.name) != file.write_id


def _delete(verified: _PrunePlan, config: CheckpointConfig, asked: Asked) -> set[str]:
    """Delete what a plan dooms, and return the names of those files that are now gone.

    The job may have saved, rolled back or restarted while the plan was verified. So a file goes
    only if a new plan dooms it too, it is still the same file, and a later one is still there.
    """
    doomed_ids = {file.write_id for file in verified.doomed()}
    if not doomed_ids:
        return set()
    current = _plan(config, asked)
    folder = current.history.folder
    later = _LaterFile(folder, current.newest().name)
    attempted = set()

    def spare(file: CatalogEntry) -> bool:
        if file.write_id not in doomed_ids or _has_changed(folder, file) or not later.follows(file):
            return True
        attempted.add(file.name)
        return False

    current.history.companions.list()
    current.history.prune(current.rules, spare)
    failed = attempted & current.history.files.keys()
    if failed:
        raise StorageError(f"{output.counted(len(failed), 'checkpoint')} could not be deleted.")
    return {file.name for file in verified.doomed()} - folder.file_names()


class _LaterFile:
    """The newest checkpoint in a folder, which is listed again only once that has gone."""

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder = folder
        self._name = name

    def follows(self, file: CatalogEntry) -> bool:
        if self._folder.size_of(self._name) is None:
            numbered = names.numbered(self._folder.file_names())
            if not numbered:
                return False
            _, self._name = numbered[-1]
        return (names.number_of(self._name) or 0) > (file.number or 0)


def _why(plan: _PrunePlan, name: str, is_kept: bool) -> str:
    if name not in plan.reasons:
        return "cannot be read" if plan.files[name].problem else "another run's"
    if is_kept:
        return ", ".join(plan.reasons[name]) or "the run changed meanwhile"
    failed = []
    for rule in plan.rules:
        if rule.last:
            failed.append(f"not in the last {rule.last}")
        if rule.best:
            end = "lowest" if rule.mode == "min" else "highest"
            failed.append(f"not in the {rule.best} {end} by {rule.metric}")
        if rule.every:
            failed.append(f"not one of every {rule.every}")
        if rule.pending:
            failed.append(f"not in the last {rule.pending} that lack {rule.metric}")
    return ", ".join(failed)


def _show(
    rows: list[_PruneRow], subfolders: list[AsideSummary], url: str, has_deleted: bool
) -> None:
    keeping = output.text("keep", "green")
    deleting = output.text("delete", "red")
    doomed = [row for row in rows if not row.keep]
    counts = []
    if rows:
        cells = ([row.number, keeping if row.keep else deleting, row.reason] for row in rows)
        output.show(output.table([">N", "", "why"], cells), "")
        counts.append(output.counted(len(doomed), "checkpoint"))
    if subfolders:
        lines = ([each.name, deleting, output.size(each.size)] for each in subfolders)
        output.show(output.table(["", "", ">"], lines), "")
    if subfolders or not rows:
        counts.append(output.counted(len(subfolders), "subfolder"))
    size = sum(row.size for row in doomed) + sum(each.size for each in subfolders)
    summary = f"{' and '.join(counts)} in {url}, {output.size(size)}"
    if has_deleted:
        output.show(f"Deleted {summary}.")
    else:
        output.show(f"Would delete {summary}. Add --yes to do it.")
