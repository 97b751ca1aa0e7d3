"""Turns a command's arguments into a run's folders, files and rules."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from ckptmgr.catalog import names
from ckptmgr.catalog.listing import CatalogEntry, best_of, ranking_for, scan
from ckptmgr.catalog.scores import Scores
from ckptmgr.catalog.tombstones import Tombstone, tombstones_in
from ckptmgr.config import policy
from ckptmgr.config.files import PARSERS
from ckptmgr.config.manager import CheckpointConfig, read_config
from ckptmgr.config.policy import Mode
from ckptmgr.errors import CheckpointError, StorageError
from ckptmgr.logs import warn
from ckptmgr.storage import Folder, open_folder, open_parent
from ckptmgr.storage.base import UNREACHABLE

if TYPE_CHECKING:
    from ckptmgr.formats import CheckpointReader


Options = Mapping[str, object] | None


class Best(NamedTuple):
    """What `--best` and `--mode` ask for. What is unset is taken from the run."""

    metric: str | None = None
    mode: Mode | None = None


def config_of(run: str, mirror: str | None = None) -> CheckpointConfig:
    """Read `run` if it is a config file. Otherwise return a config with it as the directory."""
    is_config = run.lower().endswith(tuple(PARSERS)) and not run.endswith(".index.json")
    if is_config and not os.path.isdir(run):
        config = read_config(run)
    else:
        config = read_config({"directory": run})
    return read_config(dict(config) | {"mirror": mirror}) if mirror else config


def is_file(location: str, options: Options = None) -> bool:
    """Tell whether a file can be opened at `location`."""
    with _unless_absent():
        folder, name = open_parent(location, options)
        with folder.open(name):
            return True
    return False


def is_folder(location: str, options: Options = None) -> bool:
    """Tell whether there is a folder at `location`. On an object store, it must hold something."""
    with _unless_absent():
        return os.path.isdir(location) or bool(open_folder(location, options).items())
    return False


@contextmanager
def _unless_absent() -> Iterator[None]:
    """Leave the block on any error that a wrong guess about a location can cause."""
    try:
        yield
    except CheckpointError as error:
        if isinstance(error, StorageError) and error.errno == UNREACHABLE:
            raise


def folder_of(config: CheckpointConfig) -> Folder:
    """Return a run's folder."""
    if is_file(config.directory, config.storage_options):
        raise CheckpointError(
            f"{config.directory} is a file. Name its folder, or use `ckptmgr inspect`."
        )
    return open_folder(config.directory, config.storage_options)


def scan_run(
    config: CheckpointConfig,
) -> tuple[dict[str, CatalogEntry], dict[str, CatalogEntry]]:
    """Return the checkpoints in a run's folder and in its mirror, with the scores from both."""
    folder = folder_of(config)
    scores = Scores()
    here = scan(folder, scores)
    there = {}
    if config.mirror:
        mirror = open_folder(config.mirror, config.storage_options)
        try:
            missed = tombstones_in(mirror.sizes()) - tombstones_in(folder.sizes())
            here = _without_superseded(here, missed)
            there = scan(mirror, scores)
        except StorageError as error:
            warn("mirror-left-out", f"Leaving out the mirror. {error}")
    return {name: file.scored(scores) for name, file in here.items()}, there


def _without_superseded(
    files: Mapping[str, CatalogEntry], tombstones: Collection[Tombstone]
) -> dict[str, CatalogEntry]:
    current = {}
    for name, file in files.items():
        if any(tombstone.supersedes(file) for tombstone in tombstones):
            message = f"Leaving out {file.path}, which a rollback or restart set aside."
            warn("superseded-checkpoint", message)
        else:
            current[name] = file
    return current


def files_of(config: CheckpointConfig) -> list[CatalogEntry]:
    """Return one copy of each of a run's numbered checkpoints, from its folder if that is sound."""
    here, there = scan_run(config)
    files = dict(here)
    for name, copy in there.items():
        if name not in here or here[name].problem:
            files[name] = copy
    return [files[name] for _, name in names.numbered(files)]


def ranking_of(config: CheckpointConfig, files: Collection[CatalogEntry], given: Best) -> Best:
    """Return the metric and mode that were `given`, or else the config's, or else the run's own."""
    metric = given.metric or config.ranking.metric
    rule = policy.ranking(config.keep, metric)
    mode = given.mode
    if mode is None and metric and rule.metric == metric:
        mode = rule.mode
    return Best(*ranking_for((file.metadata for file in files), metric, mode))


def source_of(location: str, best: Best | None) -> CheckpointConfig:
    """Return `config_of(location)`. With `best`, its directory is the run's best checkpoint."""
    config = config_of(location)
    if best is None:
        return config
    if is_file(config.directory, config.storage_options):
        raise CheckpointError(f"{location} is one checkpoint. With --best, name its run's folder.")
    files = files_of(config)
    metric, mode = ranking_of(config, files, best)
    found = best_of(files, metric, mode, config.directory, mode_option="--mode")
    return config.model_copy(update={"directory": found.path})


@contextmanager
def one_checkpoint(location: str, best: Best | None = None) -> "Iterator[CheckpointReader]":
    """Open a checkpoint, or a run's newest or `best`.

    A folder's own weights come before its subfolders.
    """
    from ckptmgr.formats.opening import open_checkpoint
    from ckptmgr.formats.training_folders import WEIGHTS

    config = source_of(location, best)
    location = config.directory
    options = config.storage_options
    inside = open_folder(location, options).items() if is_folder(location, options) else {}
    has_own = not inside.keys().isdisjoint(WEIGHTS)
    with open_checkpoint(location, options, newest=not has_own) as source:
        yield source
