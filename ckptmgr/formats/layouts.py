"""Where each tool keeps each kind of state, and how it counts."""

import math
import re
from argparse import Namespace
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import numpy as np
import torch

from ckptmgr.archive.reader import damaged
from ckptmgr.catalog import names
from ckptmgr.formats import keys
from ckptmgr.formats.opening import TRAINER_STATE
from ckptmgr.formats.optimizers import is_flat, is_optimizer
from ckptmgr.formats.reader import CheckpointReader
from ckptmgr.objects.handlers.averages import COPY, SHADOWS
from ckptmgr.objects.registry import EXTRAS
from ckptmgr.serialization.lazy import LazyTensor, is_tensor, read
from ckptmgr.serialization.walk import find, only_scalars

# Our key, and then the others that tools and common scripts use for the same thing.
_ALIASES = {
    "model": "state_dict model_state_dict model_state module net network params weights",
    "model_ema": "state_dict_ema ema_state_dict ema_model params_ema ema",
    "optimizer": "optimizer_state_dict optimizer_state optim opt",
    "lr_scheduler": "scheduler scheduler_state_dict lr_scheduler_state_dict",
    "scaler": "amp_scaler scaler_state_dict MixedPrecision MixedPrecisionPlugin",
}
_STEP_KEYS = ("global_step", "step", "iteration")
_AVERAGE = re.compile(r"(?<![a-z])ema(?![a-z])|Ema(?![a-z])|EMA")
_COUNT = "n_averaged"
_COUNTERS = ("epoch", "iter_num", *_STEP_KEYS)


@dataclass
class Layout:
    """Another tool's checkpoint under our keys.

    Attributes:
        data: Its entries, and those that we know under our keys too.
        tool: Who wrote it, for messages.
        never_saves: The manager's keywords for which that tool has no entry.
        counters: An averaged model's own numbers.
        entries: For each of our keys, the name of the entry that it was found under.
        is_prefixed: Whether a model's keys begin with the name of the attribute that held it.
    """

    data: dict[Any, Any]
    tool: str = "its writer"
    never_saves: tuple[str, ...] = ("scheduler",)
    counters: dict[str, object] = field(default_factory=dict)
    is_prefixed: bool = False
    entries: dict[str, str] = field(default_factory=dict)


def layout_of(source: CheckpointReader) -> Layout:
    """Return a checkpoint's entries under our keys. A bare state dict becomes `model`."""
    tree = _as_state(source.tree)
    if isinstance(tree, list | tuple):
        return Layout({str(index): item for index, item in enumerate(tree)})
    if not isinstance(tree, Mapping):
        return Layout({})
    if EXTRAS in tree:
        return Layout(dict(tree), "ckptmgr", ())
    layout = _by_tool(source, _innermost(tree))
    data = layout.data
    for key, others in _ALIASES.items():
        found = (n for n in (key, *others.split()) if _is_kind(key, _as_state(data.get(n))))
        if name := next(found, None):
            data[key], layout.entries[key] = _as_state(data[name]), name
    if not is_weights(data.get("model")):
        is_training = _has_counter(data) or any(map(is_optimizer, data.values()))
        if is_weights(tree) and not is_training:
            return Layout({"model": tree})
        loose = [k for k, v in data.items() if is_tensor(v) or str(k).endswith("._extra_state")]
        if any("." in str(key) for key in loose):  # torchtitan has the model's at the top level
            data["model"] = {key: data.pop(key) for key in loose if key not in _COUNTERS}
    return layout


def without_count(average: object) -> tuple[Any, dict[str, object]]:
    """Split the state of an `AveragedModel` into its weights and its own numbers."""
    if not (is_weights(average) and _COUNT in average):
        return average, {}
    return {k: v for k, v in average.items() if k != _COUNT}, {_COUNT: average[_COUNT]}


def is_average(value: object) -> bool:
    """Tell whether an entry shows by its keys that it is a moving average."""
    if not isinstance(value, Mapping):
        return False
    is_pair = "step" in value and any(str(key).startswith(f"{COPY}.") for key in value)
    return is_pair or SHADOWS in value or _COUNT in value


def is_weights(value: object) -> TypeGuard[Mapping[str, Any]]:
    """Tell whether `value` looks like a module's state dict."""
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        return False
    nested = [v for k, v in value.items() if isinstance(v, Mapping) and "_extra_state" not in k]
    tensors = [key for key, item in value.items() if is_tensor(item)]
    if len(tensors) <= len(nested) or any(map(is_optimizer, nested)):
        return False
    # A stray dict does not hide the weights, unless the weights may be in it.
    return any("." in key for key in tensors) or not find(nested, (LazyTensor, torch.Tensor))


def by_shape(
    data: Mapping[object, object], key: str, taken: Collection[str], module: torch.nn.Module | None
) -> dict[str, object]:
    """Return the entries, of any name, whose contents look like what belongs under `key`.

    The entries in `taken` are left out. If there are several, those that fit `module` are
    preferred. The search goes below two levels only until it has found something.
    """
    seen, found = {id(data[name]) for name in taken if name in data}, dict[str, Any]()
    pending = [(str(name), value, 1) for name, value in data.items() if name != EXTRAS]
    deepest = math.inf
    for name, entry, depth in pending:
        if id(entry) in seen or depth > deepest:
            continue
        seen.add(id(entry))
        if isinstance(value := _as_state(entry), list | tuple) and not only_scalars(value):
            value = dict(enumerate(value))
        if not isinstance(value, Mapping):
            continue
        if (kind := _kind_of(name, value)) == key:
            found[name], deepest = value, max(depth, 2)
        elif not kind:
            pending += ((f"{name}.{inner}", item, depth + 1) for inner, item in value.items())
    if module is not None and len(found) > 1:
        shapes = keys.shapes_in(module)
        return {name: v for name, v in found.items() if _has_shapes(v, shapes)} or found
    return found


def _kind_of(name: str, value: Mapping[str, object]) -> str | None:
    if is_optimizer(value):
        return "optimizer"
    if is_average(value):
        return "model_ema"
    if "last_epoch" in value or "growth_factor" in value:
        return "lr_scheduler" if "last_epoch" in value else "scaler"
    if is_weights(value) and any(
        is_tensor(t) and t.dtype.is_floating_point and t.shape for t in value.values()
    ):
        return "model_ema" if _AVERAGE.search(name) else "model"
    return None


def _has_shapes(saved: Mapping[str, object], shapes: Mapping[str, torch.Size]) -> bool:
    names = keys.unwrapped(saved, shapes)
    return {new: getattr(saved[old], "shape", None) for old, new in names.items()} == shapes


def _is_kind(key: str, value: object) -> bool:
    if key.startswith("model"):
        return is_weights(value) or (key == "model_ema" and is_average(value))
    return is_optimizer(value) if key == "optimizer" else isinstance(value, Mapping)


def _as_state(value: object) -> Any:
    if isinstance(value, torch.nn.Module):  # in a trusted file
        return value.state_dict()
    return vars(value) if isinstance(value, Namespace) else value


def _has_counter(data: Mapping[object, object]) -> bool:
    return any(key in data for key in ("epoch", "iter_num"))


def _innermost(tree: Mapping[object, object]) -> Mapping[object, object]:
    """Step into a lone entry that holds the whole checkpoint, as DCP's recipes make one."""
    inner = next(iter(tree.values()), None)
    if len(tree) == 1 and isinstance(inner, Mapping) and isinstance(inner.get("model"), Mapping):
        return inner
    return tree


def _by_tool(source: CheckpointReader, tree: Mapping[object, Any]) -> Layout:
    data = dict(tree)
    if source.format in ("trainer", "accelerate"):
        return Layout(data, {"trainer": "Trainer"}.get(source.format, source.format), ())
    if source.format == "dcp":
        return Layout({key: _undo_dcp(value) for key, value in data.items()})
    if "iter_num" in data:
        return Layout(data, "nanoGPT", ("scheduler", "scaler"))
    if "pytorch-lightning_version" not in data and "optimizer_states" not in data:
        return Layout(data)
    for plural, key in (("optimizer_states", "optimizer"), ("lr_schedulers", "lr_scheduler")):
        for index, state in enumerate(data.get(plural) or ()):
            data[f"{key}_{index}" if index else key] = state
    if "current_model_state" in data:  # `state_dict` is then the average
        data |= {"model": data["current_model_state"], "model_ema": data.get("state_dict")}
    return Layout(data, "Lightning", (), dict(data.get("averaging_state") or {}), is_prefixed=True)


def _undo_dcp(value: object) -> object:
    """DCP turns whole-number keys into text, and leaves empty dicts out."""
    if not isinstance(value, dict) or is_weights(value) or is_flat(value):
        return value
    if "param_groups" in value:
        by_name = any(isinstance(p, str) for g in value["param_groups"] for p in g["params"])
        state = value.get("state", {})
        return value | {"state": state if by_name else _undo_dcp(state)}
    return {int(key) if str(key).isdecimal() else key: _undo_dcp(v) for key, v in value.items()}


def require_finished(source: CheckpointReader) -> None:
    """Raise if a Trainer's folder lacks the file that it writes last."""
    if source.format == "trainer" and TRAINER_STATE not in source.tree:
        raise damaged(source.location, f"it has no {TRAINER_STATE}.json: its save never ended")


def next_number(source: CheckpointReader, layout: Layout) -> tuple[int | None, str | None]:
    """Return the N at which the run goes on, if it says, and any doubt that there is about it."""
    data, name = layout.data, source.location.rstrip("/").rpartition("/")[2]
    require_finished(source)
    for entry, key in (TRAINER_STATE, "global_step"), ("train_state", "step"):  # and torchtitan's
        if isinstance(data.get(entry), Mapping) and key in data[entry]:
            return _whole(data[entry][key]), None
    if layout.tool == "Lightning":
        return _next_lightning_epoch(data)
    if layout.tool == "nanoGPT":
        is_sure = "model" in data and not {"config", "model_args"}.isdisjoint(data)
        doubt = "its 'iter_num' is taken as a count of finished steps"
        return _whole(data["iter_num"]), None if is_sure else doubt
    in_name = names.number_of(name)
    if (epoch := _whole(data.get("epoch", in_name))) is not None:
        # timm's first version, like the script that it grew from, stored the epoch to come.
        is_ahead = "state_dict" in data and (_whole(data.get("version")) or 1) < 2
        if is_ahead and epoch != in_name:
            is_sure = _whole(data.get("version")) is not None
            return epoch, None if is_sure else "its 'epoch' is taken as the one to come"
        if "epoch" not in data:
            return epoch + 1, "the number in its name is taken as the last that finished"
        # timm's later versions, and the scripts that descend from torchvision's, are known.
        known = ({"state_dict", "version"}, {"model", "args"})
        is_sure = any(each <= {*_as_state(source.tree)} for each in known)
        is_sure = is_sure and data.keys().isdisjoint(_STEP_KEYS)  # or it may be from mid-epoch
        return epoch + 1, None if is_sure else "its 'epoch' is taken as the last that finished"
    for key in _STEP_KEYS:
        if (steps := _whole(data.get(key))) is not None:
            return steps, f"its {key!r} is taken as a count of finished steps"
    if source.format in ("accelerate", "dcp"):
        return _next_for_folder(name, data)
    return None, None


def _next_lightning_epoch(data: Mapping[object, Any]) -> tuple[int | None, str | None]:
    loop = (data.get("loops") or {}).get("fit_loop")
    if not loop or "epoch_loop.batch_progress" not in loop:  # before 1.6, `epoch` was the next one
        return _whole(data.get("epoch")), None
    epochs = loop["epoch_progress"]["total"]
    if epochs["started"] <= epochs["processed"]:
        batches = loop["epoch_loop.batch_progress"]
        is_cut = batches["current"]["completed"] and not batches.get("is_last_batch")
        return _whole(epochs["processed"]), "its last epoch was stopped early" if is_cut else None
    if loop["epoch_loop.batch_progress"].get("is_last_batch"):  # saved after validation
        return _whole(epochs["started"]), None
    doubt = f"it was saved within that epoch, after {data.get('global_step')} steps in all"
    return _whole(epochs["processed"]), doubt


def _next_for_folder(name: str, data: Mapping[object, Any]) -> tuple[int | None, str | None]:
    match = re.fullmatch(r"(epoch[_-]|step[_-]|checkpoint[_-])([0-9]+)", name)
    if match and match[1] == "checkpoint_":
        return int(match[2]) + 1, "its folder's number counts saves, not epochs or steps"
    if match:
        is_epoch = match[1].startswith("epoch")
        meaning = "the last finished epoch" if is_epoch else "a count of finished steps"
        return int(match[2]) + is_epoch, f"its folder's number is taken as {meaning}"
    optimizer = data.get("optimizer") or {}
    steps = [_whole(state.get("step")) for state in optimizer.get("state", {}).values()]
    count = max((step for step in steps if step is not None), default=None)
    return count, "it has no counter, so that is how many steps its optimizer has taken"


def _whole(value: Any) -> int | None:
    if is_tensor(value) and value.shape.numel() == 1:
        value = read(value)
    if isinstance(value, torch.Tensor | np.generic) and math.prod(value.shape) == 1:
        value = value.item()
    is_whole = type(value) is int or (type(value) is float and value.is_integer())
    return int(value) if is_whole and value >= 0 else None


def random_streams(data: Mapping[object, object]) -> list[dict[str, object]]:
    """Return each rank's streams from a Trainer or accelerate folder, as we store them."""
    ranks: list[dict[str, object]] = []
    while isinstance(saved := data.get(f"rng_state_{len(ranks)}"), Mapping):
        gpus = find(saved.get("cuda", saved.get("torch_cuda_manual_seed")), torch.Tensor)
        own = len(ranks) % len(gpus) if gpus else 0  # a rank notes every GPU of its node
        streams = {
            "python": saved.get("python", saved.get("random_state")),
            "numpy": saved.get("numpy", saved.get("numpy_random_seed")),
            "torch": saved.get("cpu", saved.get("torch_manual_seed")),
            "devices": [("cuda", stream) for stream in gpus[own:]],
        }
        ranks.append(streams)
    return ranks
