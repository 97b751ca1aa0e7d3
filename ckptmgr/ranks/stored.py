"""What a checkpoint says about the state that differed between its ranks."""

from collections.abc import Collection, Mapping
from typing import Any

from ckptmgr.errors import join_truncated
from ckptmgr.index.paths import KeyPath, show_path
from ckptmgr.objects.extras.keys import name_of
from ckptmgr.objects.metadata import ObjectMetadata
from ckptmgr.objects.registry import OWN_KEY
from ckptmgr.ranks.joining import is_extra


def differing_names(name: str, metadata: ObjectMetadata) -> list[str]:
    """Return the key paths of an object's values that differed between the ranks."""
    if "differs" not in metadata:  # format 2 recorded only experts
        return [show_path(name, (key,)) for key in metadata.get("local", ())]
    return [
        name_of(name, path[2]) if is_extra(path) else show_path(name, path[1:])
        for path in metadata["differs"]
    ]


def all_differing_names(data: object) -> list[str]:
    """Return those of every object in a checkpoint's dict."""
    about = _own_entry(data).get("about", {})
    return [each for name in about for each in differing_names(name, about[name])]


def values_by_rank(data: object) -> dict[KeyPath, object]:
    """Return each value that a checkpoint has for one rank in place of the object's entry."""
    found: dict[KeyPath, object] = {}
    for rank, own in enumerate(_own_entry(data).get("ranks", ())):
        for name, changes in own.get("changes", {}).items():
            for path, value in changes["values"]:
                found[f"{name} on rank {rank}", *path[1:]] = value
        for name, values in own.get("local", {}).items():
            found[(f"{name} on rank {rank}",)] = values
    return found


def only_rank_0s(location: str, keys: Collection[str]) -> str:
    """Return the warning for weights that are used without the other ranks' experts."""
    return (
        f"In {location}, {join_truncated(keys)} differed from rank to rank, and these weights have "
        "only rank 0's. To get the others, resume on as many ranks as saved it."
    )


def _own_entry(data: object) -> Mapping[str, Any]:
    entry = data.get(OWN_KEY) if isinstance(data, Mapping) else None
    return entry if isinstance(entry, Mapping) else {}
