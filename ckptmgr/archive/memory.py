"""How much more host memory this process can take before the kernel kills it."""

import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class _CgroupFiles(NamedTuple):
    mount: str
    limit: str
    usage: str
    cache_keys: tuple[str, ...]
    """The keys in `memory.stat` for the page cache, which can be given back."""


_V2 = _CgroupFiles("", "memory.max", "memory.current", ("active_file", "inactive_file"))
_V1 = _CgroupFiles(
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def available_bytes(root: Path = Path("/")) -> int | None:
    """Return the least room that the machine, a cgroup or a ulimit leaves. None if unknown."""
    room = []
    with suppress(OSError, ValueError, KeyError):
        room.append(_table(root / "proc/meminfo")["MemAvailable:"] * 1024)
    with suppress(OSError, ValueError):
        room += _cgroup_room(root)
    with suppress(OSError, ValueError):
        pages = (root / "proc/self/statm").read_text().split()
        for kind, used in ((resource.RLIMIT_AS, pages[0]), (resource.RLIMIT_DATA, pages[5])):
            limit, _ = resource.getrlimit(kind)
            if limit != resource.RLIM_INFINITY:
                room.append(limit - int(used) * resource.getpagesize())
    return min(room, default=None)


def _cgroup_room(root: Path) -> Iterator[int]:
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, usage, cache_keys = _V1 if controllers else _V2
        # A container may see only the root of its own tree, and SLURM limits a parent group.
        for group in (Path(path), *Path(path).parents):
            folder = root / "sys/fs/cgroup" / mount / group.relative_to("/")
            with suppress(OSError, ValueError):  # not there, or the limit is "max"
                free = int((folder / limit).read_text()) - int((folder / usage).read_text())
                counts = _table(folder / "memory.stat")
                yield free + sum(counts.get(key, 0) for key in cache_keys)


def _table(path: Path) -> dict[str, int]:
    return {row[0]: int(row[1]) for row in map(str.split, path.read_text().splitlines())}
