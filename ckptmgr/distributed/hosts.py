"""Which ranks share a machine, and which share a node of the launcher's."""

import os
import socket
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Whereabouts(NamedTuple):
    """Where one rank runs."""

    hostname: str
    boot_id: str
    """Tells machines apart whose containers all have one hostname."""
    node: str | None


class Neighbours(NamedTuple):
    """What the ranks' whereabouts add up to."""

    first_on_node: list[int]
    ranks_on_host: list[int]
    """By rank."""


def whereabouts() -> Whereabouts:
    """Return where this process runs."""
    boot_id = ""
    with suppress(OSError):
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
    return Whereabouts(socket.gethostname(), boot_id, os.environ.get("GROUP_RANK"))


def find_neighbours(by_rank: Mapping[int, Whereabouts]) -> Neighbours:
    """Compare the whereabouts of all ranks."""
    first_on_node: dict[tuple[str, str | None], int] = {}
    hosts = []
    for rank, place in sorted(by_rank.items()):
        first_on_node.setdefault((place.hostname, place.node), rank)
        hosts.append((place.hostname, place.boot_id))
    counts = Counter(hosts)
    return Neighbours(list(first_on_node.values()), [counts[host] for host in hosts])


def launched_on_host() -> int:
    """Return how many ranks the launcher says that it started here, in any process group."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
