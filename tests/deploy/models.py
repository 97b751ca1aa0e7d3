"""Small models, and what the export tests share."""

import json
import os
from importlib.util import find_spec

import pytest
import torch
from torch import nn

from ckptmgr.storage import open_folder
from tests.helpers import get_bytes

HAS_TORCHSCRIPT = hasattr(torch.jit, "trace")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")
QUICKEST = "torchscript" if HAS_TORCHSCRIPT else "pt2"


def possible(*formats):
    return [name for name in formats if HAS_TORCHSCRIPT or name != "torchscript"]


FORMATS = possible("torchscript", "onnx", "pt2", "tensorrt", "tvm", "safetensors")


def needs(*modules):
    """Skip without a toolchain, but never in CI."""
    lacking = [name for name in modules if not find_spec(name)]
    skip = bool(lacking) and not os.environ.get("CKPTMGR_REQUIRE_TOOLCHAINS")
    return pytest.mark.skipif(skip, reason=f"needs {', '.join(lacking)}")


needs_onnx = needs("onnxruntime", "onnxscript")
needs_all = needs("onnxruntime", "onnxscript", "tvm", "tensorrt_rtx")


def conv_net():
    """Its BatchNorm has statistics of its own, and it is left in training mode."""
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Dropout(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, 3),
    )
    for _ in range(3):
        model(torch.randn(8, 3, 8, 8) * 3 + 1)
    return model


class TwoInputs(nn.Module):
    """Floats and token ids in, a dict out, with tied weights. The inputs are not in ABC order."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 6)
        self.mix = nn.Linear(4, 6)
        self.head = nn.Linear(6, 20, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, signal, ids):
        hidden = torch.tanh(self.embed(ids) + self.mix(signal).unsqueeze(1))
        return {"logits": self.head(hidden), "hidden": hidden.sum(1)}


class Difference(nn.Module):
    """Its inputs have one shape, so only their names tell them apart."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, zebra, apple):
        return self.layer(zebra - 2 * apple)


class Branching(nn.Linear):
    """A trace records only the branch that its example took."""

    def forward(self, x):
        y = nn.functional.linear(x, self.weight, self.bias)
        return y if x.shape[0] == 2 else y + 0.01


def manifest_in(directory, options=None):
    return json.loads(get_bytes(open_folder(directory, options), "manifest.json"))["artifacts"]


def run(artifact, **inputs):
    """Return an artifact's outputs as a list, calling it as its users would."""
    loaded = artifact.load()
    if artifact.format == "onnx":
        arrays = loaded.run(None, {name: value.numpy() for name, value in inputs.items()})
        return [*map(torch.from_numpy, arrays)]
    with torch.no_grad():
        result = loaded(**inputs)
    return [*result.values()] if isinstance(result, dict) else [result]
