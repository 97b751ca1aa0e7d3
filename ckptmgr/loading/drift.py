"""Says how this launch differs from the one that saved a checkpoint."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

import torch

from ckptmgr.archive.metadata import Metadata
from ckptmgr.catalog.listing import CatalogEntry
from ckptmgr.errors import CheckpointError, join_truncated
from ckptmgr.logs import Notice
from ckptmgr.objects.args import record_args

# Keys that change with every launch: what a launcher sets, and which checkpoint to resume.
_OF_THE_LAUNCH = re.compile(
    r"((local|global|node|group|machine)_)?(rank|world_size|process_index)|gpu(_id)?|device(_id)?"
    r"|master_(addr|port)|dist_(url|backend)|distributed|rdzv_\w+|host(name)?|port|pid"
    r"|(slurm_)?job_?id|slurm_\w+|(auto_)?resume(_from(_checkpoint)?)?|start_(epoch|step|iter)"
    r"|n(um)?_?(nodes|tasks|procs?|gpus)|nproc_per_node"
)
_UNSET = "unset"
_SHOWN_CHARACTERS = 80


def drift_warnings(
    file: CatalogEntry,
    *,
    saved_args: object,
    args: object,
    versions: Mapping[str, str],
    world_size: int,
) -> list[Notice]:
    """Return a warning that lists the differences, among the things that both sides record."""
    changes = []
    if file.metadata is not None:
        changes += _changed_setup(file.metadata, versions, world_size)
    if saved_args is not None and args is not None:
        with suppress(CheckpointError):  # another writer's may be anything
            changes += _changed_args(saved_args, args)
    if not changes:
        return []
    text = f"Since {file.path} was saved, things have changed: {join_truncated(changes, 50)}."
    return [Notice("changed-since-save", text)]


def _changed_setup(metadata: Metadata, versions: Mapping[str, str], world_size: int) -> list[str]:
    changes = []
    if metadata.world_size != world_size:
        changes.append(f"the world size was {metadata.world_size} and is {world_size}")
    for name, now in versions.items():
        then = metadata.versions.get(name, now)
        if then != now:
            changes.append(f"{name} was {then} and is {now}")
    return changes


def _changed_args(saved_args: object, args: object) -> list[str]:
    old = dict(_flat(record_args(saved_args), "args"))
    new = dict(_flat(record_args(args), "args"))
    changes = []
    for key in old | new:
        then = old.get(key, _UNSET)
        now = new.get(key, _UNSET)
        if then != now:
            changes.append(f"{key} was {then[:_SHOWN_CHARACTERS]} and is {now[:_SHOWN_CHARACTERS]}")
    return changes


def _flat(settings: Mapping[object, object], path: str) -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{path}.{key}")
        elif not _is_of_the_launch(path, str(key)):
            yield f"{path}.{key}", repr(_comparable(value))


def _is_of_the_launch(path: str, key: str) -> bool:
    # In a nested config, `rank` is as likely to be an adapter's rank as a process's.
    if key == "rank" and path != "args" and not re.search(r"dist|ddp|launch|env", path):
        return False
    return bool(_OF_THE_LAUNCH.fullmatch(key.lower().replace("-", "_")))


def _comparable(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, set):
        return sorted(map(repr, value))
    if isinstance(value, list | tuple):
        return [_comparable(item) for item in value]
    return value
