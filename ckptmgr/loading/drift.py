"""Says how this launch differs from the one that saved a checkpoint."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

import torch

from ckptmgr.archive.metadata import Metadata
from ckptmgr.errors import CheckpointError
from ckptmgr.objects.args import record_args

# Keys that change with every launch: what a launcher sets, and which checkpoint to resume.
_OF_THE_LAUNCH = re.compile(
    r"((local|global|node|group|machine)_)?(rank|world_size|process_index)|gpu(_id)?|device(_id)?"
    r"|master_(addr|port)|dist_(url|backend)|distributed|rdzv_\w+|host(name)?|port|pid"
    r"|(slurm_)?job_?id|slurm_\w+|(auto_)?resume(_from(_checkpoint)?)?|start_(epoch|step|iter)"
    r"|n(um)?_?(nodes|tasks|procs?|gpus)|nproc_per_node"
)
_UNSET = "unset"


def drift(
    metadata: Metadata | None,
    saved_args: object,
    args: object,
    versions: Mapping[str, str],
    world_size: int,
) -> list[str]:
    """Return a phrase for each difference, among the things that both sides record."""
    changes: list[tuple[str, object, object]] = []
    if metadata is not None:
        changes.append(("the world size", metadata.world_size, world_size))
        shared = (name for name in versions if name in metadata.versions)
        changes += ((name, metadata.versions[name], versions[name]) for name in shared)
    phrases = [f"{what} was {then} and is {now}" for what, then, now in changes if then != now]
    if saved_args is not None and args is not None:
        with suppress(CheckpointError):  # another writer's may be anything
            old, new = (dict(_flat(record_args(each), "args")) for each in (saved_args, args))
            pairs = ((key, old.get(key, _UNSET), new.get(key, _UNSET)) for key in old | new)
            phrases += (f"{key} was {a[:80]} and is {b[:80]}" for key, a, b in pairs if a != b)
    return phrases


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
    return [*map(_comparable, value)] if isinstance(value, list | tuple) else value
