"""The checkpoints that other tools leave in a folder, as far as their names tell."""

import re
from collections.abc import Mapping

from ckptmgr.catalog import names
from ckptmgr.storage import Item

SUFFIXES = (".pth", ".pt", ".ckpt", ".pth.tar", ".safetensors")

_FOLDER = re.compile(r"(checkpoint|epoch|step)[_-][0-9]+")


def other_checkpoints(items: Mapping[str, Item]) -> list[str]:
    """Return the files and subfolders that are not `checkpoint-*.pth`, in natural order."""
    ours = set(names.checkpoints(items))
    found = (
        name
        for name, item in items.items()
        if (_FOLDER.fullmatch(name) if item.is_folder else name.endswith(SUFFIXES))
        and name not in ours
    )
    return sorted(found, key=lambda name: re.sub(r"[0-9]+", lambda m: m[0].zfill(20), name))
