import copy
import os
import random
import struct
import subprocess
import sys
import threading
import zipfile
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from ckptmgr import CheckpointManager
from ckptmgr.storage import open_folder

REPO = Path(__file__).parents[1]

one_read = pytest.mark.parametrize("either_read", ["direct"], indirect=True)
"""Runs a slow test only once, in a file that uses `either_read`."""


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


class Training:
    """A small, complete training set-up whose every step draws random numbers."""

    def __init__(self, seed=0, width=8, wrap=lambda module: module, device="cpu"):
        torch.manual_seed(seed)
        self.device = device
        layers = nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, 1)
        bare = nn.Sequential(*layers).to(device)
        self.model = wrap(bare)
        self.ema = AveragedModel(bare)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 20)
        self.scaler = torch.amp.GradScaler(torch.device(device).type, growth_interval=2)
        self.progress = {"steps": 0}

    def manager(self, directory, **keywords):
        objects = {
            "model": self.model,
            "optimizer": self.optimizer,
            "scheduler": self.scheduler,
            "scaler": self.scaler,
            "model_ema": self.ema,
            "state": {"progress": self.progress},
        }
        return CheckpointManager(directory, **(objects | keywords))

    def step(self, count=1):
        for _ in range(count):
            self.optimizer.zero_grad()
            loss = self.model(torch.randn(6, 4, device=self.device)).square().mean()
            self.scaler.scale(loss).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.scheduler.step()
            self.ema.update_parameters(self.model)
            self.progress["steps"] += 1

    def state(self):
        parts = self.model, self.optimizer, self.scheduler, self.scaler, self.ema
        return copy.deepcopy([*(part.state_dict() for part in parts), self.progress])


def counting(directory, length=1000, **keywords):
    """Return a manager whose whole state is one dict, and that dict."""
    box = {"value": None, "payload": torch.arange(float(length))}
    return CheckpointManager(directory, state={"box": box}, **keywords), box


def write_run(directory, numbers, **keywords):
    """Save each N with itself as the value. Return the manager."""
    manager, box = counting(directory, **keywords)
    for number in numbers:
        box["value"] = number
        manager.save(number)
    manager.wait()
    return manager


def codes(caplog):
    """Return the code of each warning that has been logged."""
    return [record.code for record in caplog.records if hasattr(record, "code")]


def warned(caplog, code):
    """Return the text of each warning with this code, one to a line."""
    records = (record for record in caplog.records if getattr(record, "code", None) == code)
    return "\n".join(record.getMessage() for record in records)


def numbers(manager):
    return [info.number for info in manager.checkpoints()]


def files_in(directory):
    """Return the contents of every file below a local folder."""
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def get_bytes(folder, name):
    with folder.open(name) as file:
        data = bytearray(file.size)
        file.read_into(memoryview(data), 0)
    return data


def put_bytes(folder, name, data, replace=True):
    step = folder.chunk_size(len(data))
    with folder.create(name, len(data)) as upload:
        for offset in range(0, len(data), step):
            upload.write(memoryview(data)[offset : offset + step], offset)
        upload.commit(replace=replace)


def data_start(path, record):
    with zipfile.ZipFile(path) as archive:
        offset = next(i for i in archive.infolist() if i.filename.endswith(record)).header_offset
    with open(path, "rb") as file:
        file.seek(offset + 26)
        return offset + 30 + sum(struct.unpack("<2H", file.read(4)))


def damage(directory, name, options=None):
    """Flip one bit in the first tensor of one of our files, on any store."""
    folder = open_folder(directory, options)
    data = get_bytes(folder, name)
    data[130] ^= 1
    put_bytes(folder, name, data)


def run_python(code, *arguments, **keywords):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(REPO)} | keywords.pop("env", {})
    return subprocess.run(command, capture_output=True, text=True, env=environment, **keywords)


def bits(tensor):
    if tensor.is_quantized:
        return bits(tensor.int_repr()) + bits(tensor.dequantize())
    if tensor.layout is not torch.strided:
        return bits(tensor.to_dense())
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    flat = flat.new_empty(flat.shape).copy_(flat) if flat.stride() != (1,) else flat
    return flat.view(torch.uint8).clone().numpy().tobytes()


def assert_same(actual, expected, path="value"):
    """Equal in type and bit for bit, at any depth."""
    assert type(actual) is type(expected), f"{path}: {type(actual)} is not {type(expected)}"
    if isinstance(expected, torch.Tensor):
        for attribute in ("dtype", "shape", "layout", "requires_grad"):
            assert getattr(actual, attribute) == getattr(expected, attribute), f"{path}.{attribute}"
        assert bits(actual) == bits(expected), path
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        assert actual.tobytes() == expected.tobytes(), path
    elif isinstance(expected, dict):
        assert list(actual) == list(expected), path
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple | deque):
        assert len(actual) == len(expected), path
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{path}[{index}]")
    else:
        assert actual == expected or repr(actual) == repr(expected), path


def join_background_saves():
    """Wait for the saves in flight, without a call that would raise their errors."""
    for thread in threading.enumerate():
        if thread.name == "ckptmgr-save":
            thread.join()


def count_parts(patch):
    """Return a list that receives the size of each part that is uploaded to S3."""
    from ckptmgr.storage.s3.client import Client

    sizes, connect = [], Client.boto.fget

    def count(params, **_):
        sizes.append(len(params["Body"]))

    def watched(self):
        boto = connect(self)
        boto.meta.events.register("provide-client-params.s3.UploadPart", count, unique_id="count")
        return boto

    patch(Client, "boto", property(watched))
    return sizes


def compare(found, expected):
    """Return the difference as text, since tensors cannot outlive their rank."""
    try:
        assert_same(found, expected)
    except AssertionError as error:
        return str(error)
    return "same"
