"""Finds what a location holds, by content, and opens it."""

import errno
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from ckptmgr.archive.reader import damaged
from ckptmgr.archive.sniffing import HEAD_BYTES, format_of, read_bytes, short_digest
from ckptmgr.catalog import CheckpointInfo, names
from ckptmgr.catalog.foreign_names import SUFFIXES, other_checkpoints
from ckptmgr.errors import CheckpointError, NotFoundError, StorageError, join_truncated
from ckptmgr.formats import dcp
from ckptmgr.formats.reader import CheckpointReader, OpenFile, is_plain_name
from ckptmgr.formats.safetensors import open_safetensors
from ckptmgr.formats.torch_save import open_legacy, open_zip
from ckptmgr.serialization.lazy import read
from ckptmgr.storage import Folder, Item, Location, open_folder, open_parent, protocol_of
from ckptmgr.threads import run_parallel

TRAINER_STATE = "trainer_state"

_ADAPTERS, _ADAPTER_CONFIG = (
    ("adapter_model.safetensors", "adapter_model.bin"),
    "adapter_config.json",
)

# Where a folder has its weights in several forms, transformers takes them in this order too.
WEIGHTS = [
    f"{name}{index}"
    for name in ("model.safetensors", "pytorch_model.bin", *_ADAPTERS)
    for index in ("", ".index.json")
]
# The other parts of Trainer's and accelerate's folders. training_args.bin is never opened.
_PARTS = {
    r"(?:pytorch_)?model(_\d+)\.(?:safetensors|bin)": r"model\1",
    r"optimizer(_\d+|)\.(?:pt|bin)": r"optimizer\1",
    r"scheduler(_\d+|)\.(?:pt|bin)": r"lr_scheduler\1",
    r"scaler\.pt": "scaler",
    r"rng_state\.pth": "rng_state_0",
    r"(?:rng_state|random_states)(_\d+)\.(?:pth|pkl)": r"rng_state\1",
    r"(custom_checkpoint_\d+)\.pkl": r"\1",
}
_TEXT_SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".txt", ".md")
_COUNTED = re.compile(r"(?:checkpoint|ckpt|epoch|step|iter)[_=-]?([0-9]+)")
_MOST_SNIFFED = 200

Options = Mapping[str, object] | None


@contextmanager
def open_checkpoint(
    location: Location | CheckpointInfo,
    options: Options = None,
    *,
    trust: bool = False,
    newest: bool = False,
) -> Iterator[CheckpointReader]:
    """Open the checkpoint in a file or folder, and read no tensor yet.

    With `trust`, pickles are run in full, and their tensors are read at once. A run's folder
    stands for its last checkpoint, unless it has weights of its own and `newest` is off.
    """
    path = location.path if isinstance(location, CheckpointInfo) else location
    with ExitStack() as stack:
        yield _Opener(stack, trust, newest).any(path, options)


class _Opener:
    def __init__(self, stack: ExitStack, trust: bool, newest: bool) -> None:
        self._stack, self._trust, self._newest = stack, trust, newest

    def any(self, location: Location, options: Options) -> CheckpointReader:
        protocol = protocol_of(location)
        try:
            parent, name = open_parent(location, options)
        except CheckpointError:  # it has no name, as "run/" and a bucket have none
            folder = open_folder(location, options)
            return self._folder(folder, folder.items(), options)
        try:
            file = self._open(parent, name)
        except (NotFoundError, StorageError) as error:
            is_folder = isinstance(error, StorageError) and error.errno == errno.EISDIR
            # An object store has no folders, only files whose names begin alike.
            may_be = isinstance(error, NotFoundError) and protocol not in ("file", "http")
            if not (is_folder or may_be):
                raise
            folder = open_folder(location, options)
            if not ((items := folder.items()) or is_folder):
                raise
            return self._folder(folder, items, options)
        return self._file(file)

    def _open(self, folder: Folder, name: str) -> OpenFile:
        return OpenFile(folder, name, self._stack.enter_context(folder.open(name)))

    def _file(self, file: OpenFile, *, may_be_index: bool = True) -> CheckpointReader:
        found = format_of(read_bytes(file.reader, 0, HEAD_BYTES))
        is_text = found in (None, "json") and file.name.endswith(_TEXT_SUFFIXES)
        if is_text and "index" not in file.name and not (found and "weight_map" in file.json()):
            raise CheckpointError(
                f"{file.location} is a text file, such as a model's config. Name the file of its "
                "weights, or their folder."
            )
        if found == "safetensors":
            return open_safetensors(file)
        if found == "json" and may_be_index:
            return self._shards(file)
        return (open_legacy if found == "legacy" else open_zip)(file, self._trust)

    def _shards(self, index: OpenFile) -> CheckpointReader:
        homes = index.json().get("weight_map")
        if not (homes and isinstance(homes, dict) and all(map(is_plain_name, homes.values()))):
            raise damaged(index.location, "it is JSON, and no index of weight files beside it")
        shards = {
            name: self._file(self._open(index.folder, name), may_be_index=False)
            for name in dict.fromkeys(homes.values())
        }
        for key, name in homes.items():
            if not isinstance(shards[name].tree, Mapping) or key not in shards[name].tree:
                raise damaged(index.location, f"it lists {key}, which {name} does not hold")
        parts = list(shards.values())
        tree = {key: shards[name].tree[key] for key, name in homes.items()}
        header = {key: text for part in parts for key, text in part.header.items()}
        return replace(_joined(index.location, parts[0].format, tree, parts), header=header)

    def _folder(self, folder: Folder, items: dict[str, Item], options: Options) -> CheckpointReader:
        sizes = {name: item.size for name, item in items.items() if not item.is_folder}
        subfolders = [name for name in other_checkpoints(items) if name not in sizes]
        has_own = dcp.INDEX in sizes or not sizes.keys().isdisjoint(WEIGHTS)
        if (self._newest or not has_own) and (numbered := names.numbered(sizes)):
            return self._file(self._open(folder, numbered[-1][1]))
        if self._newest and subfolders:  # as Trainer and accelerate lay a run out
            return self.any(folder.locate(subfolders[-1]), options)
        if dcp.INDEX in sizes:
            return dcp.open_dcp(folder, sizes, self._trust)
        if any(name.endswith(".distcp") for name in sizes):
            raise damaged(folder.url, f"it has no {dcp.INDEX}, so its save never finished")
        if weights := self._weights(folder, sizes) or self._named_adapter(folder, items, options):
            return self._training_folder(folder, sizes, weights)
        found = _candidates(folder, sizes)
        if subfolders and len(found) != 1:
            return self.any(folder.locate(subfolders[-1]), options)
        if not found:
            raise NotFoundError(
                f"{folder.url} is a folder with no checkpoint in it (its files: "
                f"{join_truncated(sorted(items)) or 'none'}). Name a checkpoint's own file or "
                "folder, such as Trainer's checkpoint-500."
            )
        found = _newest(found)
        if len(found) > 1:
            raise CheckpointError(
                f"{folder.url} is a folder with several checkpoints: {join_truncated(found, 8)}. "
                "Name one."
            )
        return self._file(self._open(folder, found[0]))

    def _weights(self, folder: Folder, sizes: Mapping[str, int]) -> CheckpointReader | None:
        """Return the weights that lie under one of transformers' names."""
        if not (name := next((name for name in WEIGHTS if name in sizes), None)):
            return None
        weights = self._file(self._open(folder, name))
        if name in _ADAPTERS and _ADAPTER_CONFIG in sizes:
            return replace(weights, adapter_config=self._open(folder, _ADAPTER_CONFIG).json())
        return replace(weights, is_pretrained="config.json" in sizes and not weights.metadata)

    def _named_adapter(
        self, folder: Folder, items: Mapping[str, Item], options: Options
    ) -> CheckpointReader | None:
        """Return a Trainer's one adapter, which has a subfolder unless it is called `default`."""
        if f"{TRAINER_STATE}.json" not in items:
            return None
        named = (n for n in items.keys() - {*other_checkpoints(items)} if items[n].is_folder)
        inside = (open_folder(folder.locate(name), options) for name in named)
        found = [(each, sizes) for each in inside if _ADAPTER_CONFIG in (sizes := each.sizes())]
        return self._weights(*found[0]) if len(found) == 1 else None

    def _training_folder(
        self, folder: Folder, sizes: dict[str, int], weights: CheckpointReader
    ) -> CheckpointReader:
        """Return the weights, and with them the state that Trainer or accelerate left beside."""
        files = {
            match.expand(key): name
            for name in sorted(sizes)
            for pattern, key in _PARTS.items()
            if (match := re.fullmatch(pattern, name))
        }
        if not files:
            return weights
        parts = {"model": weights}
        for key, name in files.items():
            if key.startswith("rng_state"):  # one for each rank: too many to keep open
                with ExitStack() as stack:
                    opener = _Opener(stack, self._trust, self._newest)
                    part = opener._file(opener._open(folder, name))
                    parts[key] = replace(part, tree=read(part.tree))
            else:
                parts[key] = self._file(self._open(folder, name))
        tree = {key: part.tree for key, part in parts.items()}
        if (name := f"{TRAINER_STATE}.json") in sizes:
            tree[TRAINER_STATE] = self._open(folder, name).json()
        is_trainer = sizes.keys() & {name, "training_args.bin", "optimizer.pt"}
        kind = "trainer" if is_trainer else "accelerate"
        whole = _joined(folder.url, kind, tree, list(parts.values()))
        return replace(
            whole, is_pretrained=weights.is_pretrained, adapter_config=weights.adapter_config
        )


def _joined(
    location: str, kind: str, tree: object, parts: list[CheckpointReader]
) -> CheckpointReader:
    return CheckpointReader(
        location=location,
        format=kind,
        tree=tree,
        size=sum(part.size for part in parts),
        write_id=short_digest(*(part.write_id for part in parts)),
        unknown=sorted({name for part in parts for name in part.unknown}),
    )


def _newest(files: list[str]) -> list[str]:
    """Return only the last file, if the names differ only in numbers and count epochs or steps."""
    numbers = {int(match[1]): name for name in files if (match := _COUNTED.search(name))}
    patterns = {re.sub(r"[0-9]+", "", name) for name in files}
    return [numbers[max(numbers)]] if len(numbers) == len(files) and len(patterns) == 1 else files


def _candidates(folder: Folder, sizes: dict[str, int]) -> list[str]:
    """Return the files that begin as checkpoints do, or are named so and will say what is wrong."""
    files = [name for name in sizes if not name.startswith(".") and name != "training_args.bin"]
    if indexes := [name for name in files if name.endswith(".index.json")]:
        return sorted(indexes)
    found = [name for name in files if name.endswith(SUFFIXES)]

    def sniff(name: str) -> None:
        with folder.open(name) as file:
            head = read_bytes(file, 0, HEAD_BYTES)
        kind = format_of(head)
        if kind in ("legacy", "safetensors") or (kind == "zip" and b"/data" in head):
            found.append(name)

    others = [name for name in files if not name.endswith(SUFFIXES)][:_MOST_SNIFFED]
    run_parallel((partial(sniff, name) for name in others), folder.workers)
    return sorted(found)
