"""How each tool counts, and so at which N a run goes on from its checkpoint."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ckptmgr.archive.reader import damaged
from ckptmgr.catalog import names
from ckptmgr.formats.contents import STEP_KEYS, Contents
from ckptmgr.formats.reader import CheckpointReader
from ckptmgr.formats.recognizing import as_state
from ckptmgr.formats.training_folders import TRAINER_STATE
from ckptmgr.serialization.lazy import is_tensor, read

# Trainer's and torchtitan's: an entry, and its key for the count of finished steps.
_STEP_COUNTS = {TRAINER_STATE: "global_step", "train_state": "step"}
# The keys of timm's later versions, and of the scripts that descend from torchvision's.
_FINISHED_EPOCH_WRITERS = ({"state_dict", "version"}, {"model", "args"})
_NUMBERED_FOLDER = re.compile(r"(epoch[_-]|step[_-]|checkpoint[_-])([0-9]+)")
_STEPS_FOLDER = re.compile(r"checkpoint-([0-9]+)")

_Data = Mapping[object, Any]


class Next(NamedTuple):
    """The N at which a run goes on, if its checkpoint says, and any doubt about that."""

    number: int | None
    doubt: str | None = None


def require_finished(source: CheckpointReader) -> None:
    """Raise if a Trainer's folder lacks the file that it writes last."""
    if source.format == "trainer" and TRAINER_STATE not in source.tree:
        raise damaged(source.location, f"it has no {TRAINER_STATE}.json: its save never ended")


def next_number(source: CheckpointReader, contents: Contents) -> Next:
    """Return where the run goes on."""
    require_finished(source)
    data = contents.data
    name = source.location.rstrip("/").rpartition("/")[2]
    for entry, key in _STEP_COUNTS.items():
        if isinstance(data.get(entry), Mapping) and key in data[entry]:
            return Next(_whole(data[entry][key]))
    if contents.tool == "Lightning":
        return _after_lightning(data)
    if contents.tool == "nanoGPT":
        return _after_nanogpt(data)
    in_name = names.number_of(name)
    epoch = _whole(data.get("epoch", in_name))
    if epoch is not None:
        return _after_epoch(source, data, epoch, in_name)
    for key in STEP_KEYS:
        steps = _whole(data.get(key))
        if steps is not None:
            return Next(steps, f"its {key!r} is taken as a count of finished steps")
    steps_folder = _STEPS_FOLDER.fullmatch(name)
    if source.format == "diffusers" and steps_folder:
        return Next(int(steps_folder[1]))
    if source.format in ("accelerate", "diffusers", "dcp"):
        return _after_folder(name, data)
    return Next(None)


def _after_epoch(source: CheckpointReader, data: _Data, epoch: int, in_name: int | None) -> Next:
    # timm's first version, like the script that it grew from, stored the epoch to come.
    if "state_dict" in data and epoch != in_name:
        version = _whole(data.get("version"))
        if version is None:
            return Next(epoch, "its 'epoch' is taken as the one to come")
        if version < 2:
            return Next(epoch)
    if "epoch" not in data:
        return Next(epoch + 1, "the number in its name is taken as the last that finished")
    own_keys = set(as_state(source.tree))
    is_known_writer = any(each <= own_keys for each in _FINISHED_EPOCH_WRITERS)
    may_be_mid_epoch = any(key in data for key in STEP_KEYS)
    if is_known_writer and not may_be_mid_epoch:
        return Next(epoch + 1)
    return Next(epoch + 1, "its 'epoch' is taken as the last that finished")


def _after_nanogpt(data: _Data) -> Next:
    steps = _whole(data["iter_num"])
    if "model" in data and ("config" in data or "model_args" in data):
        return Next(steps)
    return Next(steps, "its 'iter_num' is taken as a count of finished steps")


def _after_lightning(data: _Data) -> Next:
    loop = (data.get("loops") or {}).get("fit_loop")
    if not loop or "epoch_loop.batch_progress" not in loop:  # before 1.6, `epoch` was the next one
        return Next(_whole(data.get("epoch")))
    epochs = loop["epoch_progress"]["total"]
    batches = loop["epoch_loop.batch_progress"]
    processed = _whole(epochs["processed"])
    if epochs["started"] <= epochs["processed"]:
        if batches["current"]["completed"] and not batches.get("is_last_batch"):
            return Next(processed, "its last epoch was stopped early")
        return Next(processed)
    if batches.get("is_last_batch"):  # saved after validation
        return Next(_whole(epochs["started"]))
    steps = data.get("global_step")
    return Next(processed, f"it was saved within that epoch, after {steps} steps in all")


def _after_folder(name: str, data: _Data) -> Next:
    match = _NUMBERED_FOLDER.fullmatch(name)
    if match is None:
        return _after_optimizer(data.get("optimizer") or {})
    prefix = match[1]
    number = int(match[2])
    if prefix == "checkpoint_":
        return Next(number + 1, "its folder's number counts saves, not epochs or steps")
    if prefix.startswith("epoch"):
        return Next(number + 1, "its folder's number is taken as the last finished epoch")
    return Next(number, "its folder's number is taken as a count of finished steps")


def _after_optimizer(optimizer: _Data) -> Next:
    steps = [_whole(state.get("step")) for state in optimizer.get("state", {}).values()]
    count = max((step for step in steps if step is not None), default=None)
    return Next(count, "it has no counter, so that is how many steps its optimizer has taken")


def _whole(value: Any) -> int | None:
    """Return a counter as an int, or None unless it is a whole number from 0 on."""
    if is_tensor(value) and value.shape.numel() == 1:
        value = read(value)
    if isinstance(value, torch.Tensor | np.generic) and math.prod(value.shape) == 1:
        value = value.item()
    is_whole = type(value) is int or (type(value) is float and value.is_integer())
    if is_whole and value >= 0:
        return int(value)
    return None
