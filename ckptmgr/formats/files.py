"""Tells a file's format from its content, and opens it."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace

from ckptmgr.archive import sniffing
from ckptmgr.archive.reader import damaged
from ckptmgr.catalog import names
from ckptmgr.errors import CheckpointError
from ckptmgr.formats.reader import CheckpointReader, OpenFile, is_plain_name, joined
from ckptmgr.formats.safetensors import open_safetensors
from ckptmgr.formats.torch_save import open_legacy, open_zip
from ckptmgr.storage import Folder

DCP_PART_SUFFIX = ".distcp"

_TEXT_SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".txt", ".md")


class Files:
    """Opens files that stay open as long as `stack` does."""

    def __init__(self, stack: ExitStack, trust: bool) -> None:
        self._stack = stack
        self.trust = trust

    def open(self, folder: Folder, name: str) -> OpenFile:
        """Open a file, without looking at it."""
        return OpenFile(folder, name, self._stack.enter_context(folder.open(name)))

    def any_file(self, file: OpenFile) -> CheckpointReader:
        """Open a file of which nothing is known but its name. It may be of any format."""
        head = sniffing.read_bytes(file.reader, 0, sniffing.HEAD_BYTES)
        if file.name.endswith(DCP_PART_SUFFIX):
            raise CheckpointError(
                f"{file.location} is one rank's part of a DCP checkpoint. Name its folder."
            )
        if not _promises_a_format(file.name):
            _refuse_unknown(file, head)
        return self._by_content(file, head)

    def part(self, folder: Folder, name: str) -> CheckpointReader:
        """Open a file that a checkpoint is known to have. One of no known format is damaged."""
        file = self.open(folder, name)
        return self._by_content(file, sniffing.read_bytes(file.reader, 0, sniffing.HEAD_BYTES))

    def _by_content(self, file: OpenFile, head: bytes) -> CheckpointReader:
        if sniffing.format_of(head) == "json":
            return self._index(file)
        return self._tensors(file, head)

    def _tensors(self, file: OpenFile, head: bytes) -> CheckpointReader:
        found = sniffing.format_of(head)
        if found == "safetensors":
            return open_safetensors(file)
        if found == "legacy":
            return open_legacy(file, self.trust)
        return open_zip(file, self.trust)

    def _index(self, index: OpenFile) -> CheckpointReader:
        """Open the files that an index lists. Like transformers, take all that they hold."""
        homes = index.json().get("weight_map")
        if not (homes and isinstance(homes, dict) and all(map(is_plain_name, homes.values()))):
            raise damaged(index.location, "it is JSON, and no index of weight files beside it")
        shards = {}
        for name in dict.fromkeys(homes.values()):
            file = self.open(index.folder, name)
            head = sniffing.read_bytes(file.reader, 0, sniffing.HEAD_BYTES)
            shards[name] = self._tensors(file, head)
        tree = {}
        for key, name in homes.items():
            if not isinstance(shards[name].tree, Mapping) or key not in shards[name].tree:
                raise damaged(index.location, f"it lists {key}, which {name} does not hold")
            tree[key] = shards[name].tree[key]
        header: dict[str, str] = {}
        for shard in shards.values():
            header.update(shard.header)
            for key, value in shard.tree.items():
                tree.setdefault(key, value)
        parts = list(shards.values())
        return replace(joined(index.location, parts[0].format, tree, parts), header=header)


def _promises_a_format(name: str) -> bool:
    """Tell whether only one format goes by such a name, so that any other content is damage."""
    is_index = "index" in name and name.endswith(".json")
    return is_index or name.endswith(".safetensors") or names.number_of(name) is not None


def _refuse_unknown(file: OpenFile, head: bytes) -> None:
    """Raise if a file shows no sign of a format that we read, which does not make it damaged."""
    found = sniffing.format_of(head)
    if found not in (None, "json") or (found == "json" and _is_index(file)):
        return
    if file.name.endswith(_TEXT_SUFFIXES):
        raise CheckpointError(
            f"{file.location} is a text file, such as a model's config. Name the file of its "
            "weights, or their folder."
        )
    tail = sniffing.read_tail(file.reader)
    if sniffing.shows_damage(head, tail) or sniffing.other_format(head, tail):
        return  # opening it will say more
    raise CheckpointError(
        f"{file.location} is in no format that ckptmgr reads: it is neither from torch.save nor "
        "safetensors. Open it with the tool that wrote it, and save it again with torch.save. If "
        "it should be one of those, use another copy."
    )


def _is_index(file: OpenFile) -> bool:
    with suppress(CheckpointError):
        return "weight_map" in file.json()
    return False
