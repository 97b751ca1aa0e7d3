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
    found = [name for name in items if name not in ours and _is_checkpoint(name, items[name])]
    return sorted(found, key=natural_order)


def natural_order(name: str) -> str:
    """Return a key that sorts `step-9` before `step-10`."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name)


def _is_checkpoint(name: str, item: Item) -> bool:
    if item.is_folder:
        return bool(_FOLDER.fullmatch(name))
    return name.endswith(SUFFIXES)
