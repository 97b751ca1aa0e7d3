"""Turns a command's arguments into a run's folders, files and rules."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from ckptmgr.catalog.listing import Listed
from ckptmgr.config import CheckpointConfig, read_config
from ckptmgr.config_files import PARSERS
from ckptmgr.errors import CheckpointError
from ckptmgr.policy import Keep
from ckptmgr.storage import Folder, open_folder, open_parent


def config_of(run: str, mirror: str | None = None) -> CheckpointConfig:
    """Return the config that `run` is the file of, or else one with `run` as its directory."""
    is_file = run.lower().endswith(tuple(PARSERS)) and not os.path.isdir(run)
    config = read_config(run if is_file else {"directory": run})
    return read_config(dict(config) | {"mirror": mirror}) if mirror else config


def is_file(location: str, options: Mapping[str, Any] | None = None) -> bool:
    """Tell whether a file can be opened at `location`."""
    with suppress(CheckpointError):
        folder, name = open_parent(location, options)
        with folder.open(name):
            return True
    return False


def folder_of(config: CheckpointConfig) -> Folder:
    """Return a run's folder."""
    if is_file(config.directory, config.storage_options):
        raise CheckpointError(
            f"{config.directory} is a file. Name its folder, or use `ckptmgr inspect`."
        )
    return open_folder(config.directory, config.storage_options)


def rules(config: CheckpointConfig, files: Iterable[Listed], **given: Any) -> Keep:
    """Return the rules that were `given`, over the config's, over the run's own last ranking."""
    ranked = (file for file in files if file.metadata and file.metadata.ranking)
    newest = max(ranked, key=Listed.age, default=None)
    ranking = newest.metadata.ranking if newest and newest.metadata else None
    values = config.keep.model_dump(exclude_unset=True)
    values |= {key: value for key, value in given.items() if value is not None}
    if ranking and values.get("metric") in (None, ranking.metric):
        values = {"mode": ranking.mode} | values | {"metric": ranking.metric}
    return Keep(**values)
