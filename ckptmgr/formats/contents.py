"""Where each tool keeps each kind of state."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ckptmgr.formats.optimizers import is_flat, is_optimizer
from ckptmgr.formats.reader import CheckpointReader
from ckptmgr.formats.recognizing import as_state, is_average, is_weights
from ckptmgr.objects.registry import OWN_KEY
from ckptmgr.serialization.lazy import is_tensor
from ckptmgr.serialization.walk import find

STEP_KEYS = ("global_step", "step", "iteration")

_EPOCH_OR_ITERATION = ("epoch", "iter_num")
# Our key, and then the others that tools and common scripts use for the same thing.
_ALIASES = {
    "model": "state_dict model_state_dict model_state module net network params weights",
    "model_ema": "state_dict_ema ema_state_dict ema_model params_ema ema",
    "optimizer": "optimizer_state_dict optimizer_state optim opt",
    "lr_scheduler": "scheduler scheduler_state_dict lr_scheduler_state_dict",
    "scaler": "amp_scaler scaler_state_dict MixedPrecision MixedPrecisionPlugin",
}


@dataclass
class Contents:
    """Any tool's checkpoint under our keys.

    Attributes:
        data: Its entries, and those that we know under our keys too.
        tool: Who wrote it, for messages.
        never_saves: The manager's keywords for which that tool has no entry.
        counters: An averaged model's own numbers.
        is_prefixed: Whether a model's keys begin with the name of the attribute that held it.
        entries: For each of our keys, the name of the entry that it was found under.
    """

    data: dict[Any, Any]
    tool: str = "its writer"
    never_saves: tuple[str, ...] = ("scheduler",)
    counters: dict[str, object] = field(default_factory=dict)
    is_prefixed: bool = False
    entries: dict[str, str] = field(default_factory=dict)


def contents_of(source: CheckpointReader) -> Contents:
    """Return a checkpoint's entries under our keys. A bare state dict becomes `model`."""
    tree = as_state(source.tree)
    if isinstance(tree, list | tuple):
        return Contents({str(index): item for index, item in enumerate(tree)})
    if not isinstance(tree, Mapping):
        return Contents({})
    if OWN_KEY in tree:
        return Contents(dict(tree), "ckptmgr", never_saves=())
    contents = _by_tool(source, _innermost(tree))
    data = contents.data
    for key in _ALIASES:
        name = _name_for(key, data)
        if name is not None:
            data[key] = as_state(data[name])
            contents.entries.setdefault(key, name)
    if is_weights(data.get("model")):
        return contents
    if is_weights(tree) and not _is_training(data):
        return Contents({"model": tree})
    loose = [key for key, value in data.items() if _may_be_a_models(key, value)]
    if any("." in str(key) for key in loose):  # torchtitan has the model's at the top level
        counters = (*_EPOCH_OR_ITERATION, *STEP_KEYS)
        data["model"] = {key: data.pop(key) for key in loose if key not in counters}
    return contents


def random_streams(data: Mapping[object, object]) -> list[dict[str, object]]:
    """Return each rank's streams from a Trainer or accelerate folder, as we store them."""
    ranks: list[dict[str, object]] = []
    while True:
        saved = data.get(f"rng_state_{len(ranks)}")
        if not isinstance(saved, Mapping):
            return ranks
        gpus = find(saved.get("cuda", saved.get("torch_cuda_manual_seed")), torch.Tensor)
        own = len(ranks) % len(gpus) if gpus else 0  # a rank notes every GPU of its node
        streams = {
            "python": saved.get("python", saved.get("random_state")),
            "numpy": saved.get("numpy", saved.get("numpy_random_seed")),
            "torch": saved.get("cpu", saved.get("torch_manual_seed")),
            "devices": [("cuda", stream) for stream in gpus[own:]],
        }
        ranks.append(streams)


def _name_for(key: str, data: Mapping[object, object]) -> str | None:
    """Return the first of a key's spellings under which `data` has the right kind of state."""
    for name in (key, *_ALIASES[key].split()):
        if _is_kind(key, as_state(data.get(name))):
            return name
    return None


def _is_kind(key: str, value: object) -> bool:
    if key == "model":
        return is_weights(value)
    if key == "model_ema":
        return is_weights(value) or is_average(value)
    if key == "optimizer":
        return is_optimizer(value)
    return isinstance(value, Mapping)


def _is_training(data: Mapping[object, object]) -> bool:
    has_counter = any(key in data for key in _EPOCH_OR_ITERATION)
    return has_counter or any(map(is_optimizer, data.values()))


def _may_be_a_models(key: object, value: object) -> bool:
    return is_tensor(value) or str(key).endswith("._extra_state")


def _innermost(tree: Mapping[object, object]) -> Mapping[object, object]:
    """Step into a lone entry that holds the whole checkpoint, as DCP's recipes make one."""
    inner = next(iter(tree.values()), None)
    if len(tree) == 1 and isinstance(inner, Mapping) and isinstance(inner.get("model"), Mapping):
        return inner
    return tree


def _by_tool(source: CheckpointReader, tree: Mapping[object, Any]) -> Contents:
    data = dict(tree)
    if source.format == "trainer":
        return Contents(data, "Trainer", never_saves=())
    if source.format == "accelerate":
        return Contents(data, "accelerate", never_saves=())
    if source.format == "diffusers":
        return _from_diffusers(data)
    if source.format == "dcp":
        return Contents({key: _undo_dcp(value) for key, value in data.items()})
    if "iter_num" in data:
        return Contents(data, "nanoGPT", never_saves=("scheduler", "scaler"))
    if "pytorch-lightning_version" in data or "optimizer_states" in data:
        return _from_lightning(data)
    return Contents(data)


def _from_diffusers(data: dict[object, Any]) -> Contents:
    """Its models go by their subfolders' names. An only one, or an only average, is the run's."""
    names = [
        str(name)
        for name, value in data.items()
        if is_weights(value) and not str(name).startswith(("rng_state", "custom_checkpoint"))
    ]
    averages = [name for name in names if name.endswith("_ema")]
    models = [name for name in names if name not in averages]
    contents = Contents(data, "diffusers", never_saves=())
    for key, found in (("model", models), ("model_ema", averages)):
        if len(found) == 1:
            data[key] = data[found[0]]
            contents.entries[key] = found[0]
    return contents


def _from_lightning(data: dict[object, Any]) -> Contents:
    for plural, key in (("optimizer_states", "optimizer"), ("lr_schedulers", "lr_scheduler")):
        for index, state in enumerate(data.get(plural) or ()):
            name = f"{key}_{index}" if index else key
            data[name] = state
    if "current_model_state" in data:  # `state_dict` is then the average
        data["model"] = data["current_model_state"]
        data["model_ema"] = data.get("state_dict")
    counters = dict(data.get("averaging_state") or {})
    return Contents(data, "Lightning", never_saves=(), counters=counters, is_prefixed=True)


def _undo_dcp(value: object) -> object:
    """DCP turns whole-number keys into text, and leaves empty dicts out."""
    if not isinstance(value, dict) or is_weights(value) or is_flat(value):
        return value
    if "param_groups" in value:
        state = value.get("state", {})
        members = [member for group in value["param_groups"] for member in group["params"]]
        if not any(isinstance(member, str) for member in members):
            state = _undo_dcp(state)
        return value | {"state": state}
    restored = {}
    for key, item in value.items():
        original = int(key) if str(key).isdecimal() else key
        restored[original] = _undo_dcp(item)
    return restored
