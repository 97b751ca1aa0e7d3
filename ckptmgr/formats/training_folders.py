"""The folders of `save_pretrained`, and those that Trainer and accelerate make around them.

diffusers' training scripts have accelerate put each model into a subfolder, such as `unet/`, and
its average into another, such as `unet_ema/`.
"""

import re
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace

from ckptmgr.catalog.foreign_names import other_checkpoints
from ckptmgr.formats.files import Files
from ckptmgr.formats.reader import CheckpointReader, Format, ListedFolder, joined
from ckptmgr.formats.recognizing import DIFFUSERS_SETTINGS
from ckptmgr.serialization.lazy import read

TRAINER_STATE = "trainer_state"

_TRAINER_STATE_FILE = f"{TRAINER_STATE}.json"
_TRAINER_FILES = {_TRAINER_STATE_FILE, "training_args.bin", "optimizer.pt"}
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
_ADAPTER_CONFIG = "adapter_config.json"

# Where a folder has its weights in several forms, transformers takes them in this order too.
WEIGHTS = [
    f"{name}{index}"
    for name in ("model.safetensors", "pytorch_model.bin", *_ADAPTERS)
    for index in ("", ".index.json")
]
_DIFFUSERS_WEIGHTS = [
    f"diffusion_pytorch_model.{suffix}{index}"
    for suffix in ("safetensors", "bin")
    for index in ("", ".index.json")
]
_CONFIG = "config.json"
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


def open_training_folder(files: Files, listing: ListedFolder) -> CheckpointReader | None:
    """Open a folder's weights, and with them any state that lies beside. None if it has none."""
    weights = _weights(files, listing) or _named_adapter(files, listing)
    names = _names_of_parts(listing.sizes)
    if not names:
        return weights
    kind: Format = "accelerate" if _TRAINER_FILES.isdisjoint(listing.sizes) else "trainer"
    parts = _models_in_subfolders(files, listing) if kind == "accelerate" else {}
    if parts:
        kind = "diffusers"
    if weights is not None:
        parts["model"] = weights
    if not parts:
        return None
    for key, name in names.items():
        if key.startswith("rng_state"):  # one for each rank: too many to keep open
            parts[key] = _read_now(listing, name, files.trust)
        else:
            parts[key] = files.part(listing.folder, name)
    tree = {key: part.tree for key, part in parts.items()}
    if _TRAINER_STATE_FILE in listing.sizes:
        tree[TRAINER_STATE] = files.open(listing.folder, _TRAINER_STATE_FILE).json()
    whole = joined(listing.folder.url, kind, tree, list(parts.values()))
    if weights is None:
        return replace(whole, is_pretrained=True)
    return replace(
        whole, is_pretrained=weights.is_pretrained, adapter_config=weights.adapter_config
    )


def _weights(files: Files, listing: ListedFolder) -> CheckpointReader | None:
    """Return the weights that lie under one of transformers' names."""
    name = next((name for name in WEIGHTS if name in listing.sizes), None)
    if name is None:
        return None
    weights = files.part(listing.folder, name)
    if name in _ADAPTERS and _ADAPTER_CONFIG in listing.sizes:
        return replace(weights, adapter_config=files.open(listing.folder, _ADAPTER_CONFIG).json())
    is_pretrained = _CONFIG in listing.sizes and weights.metadata is None
    return replace(weights, is_pretrained=is_pretrained)


def _named_adapter(files: Files, listing: ListedFolder) -> CheckpointReader | None:
    """Return a Trainer's one adapter, which has a subfolder unless it is called `default`."""
    if _TRAINER_STATE_FILE not in listing.sizes:
        return None
    adapters = [each for each in _subfolders(listing).values() if _ADAPTER_CONFIG in each.sizes]
    if len(adapters) != 1:
        return None
    return _weights(files, adapters[0])


def _models_in_subfolders(files: Files, listing: ListedFolder) -> dict[str, CheckpointReader]:
    """Return each subfolder's weights. An average's have its settings beside them."""
    models = {}
    for name, inside in _subfolders(listing).items():
        file = next((each for each in _DIFFUSERS_WEIGHTS + WEIGHTS if each in inside.sizes), None)
        if file is None or _CONFIG not in inside.sizes:
            continue
        model = files.part(inside.folder, file)
        config = files.open(inside.folder, _CONFIG).json()
        if name.endswith("_ema") and isinstance(model.tree, dict):
            settings = {key: config[key] for key in DIFFUSERS_SETTINGS if key in config}
            model = replace(model, tree=model.tree | settings)
        models[name] = model
    return models


def _subfolders(listing: ListedFolder) -> dict[str, ListedFolder]:
    """Return the subfolders that are not checkpoints themselves."""
    names = listing.items.keys() - listing.sizes.keys() - set(other_checkpoints(listing.items))
    return {name: listing.below(name) for name in sorted(names)}


def _names_of_parts(sizes: Mapping[str, int]) -> dict[str, str]:
    """Return the file that holds each of our keys."""
    names = {}
    for name in sorted(sizes):
        for pattern, key in _PARTS.items():
            match = re.fullmatch(pattern, name)
            if match:
                names[match.expand(key)] = name
    return names


def _read_now(listing: ListedFolder, name: str, trust: bool) -> CheckpointReader:
    with ExitStack() as stack:
        part = Files(stack, trust).part(listing.folder, name)
        return replace(part, tree=read(part.tree))
