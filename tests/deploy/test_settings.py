"""Mistakes show when the manager is built."""

import random
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from ckptmgr import CheckpointError, CheckpointManager, ExportConfig, Keep, StorageError
from ckptmgr.config.manager import read_config
from ckptmgr.deploy import toolchains
from ckptmgr.deploy.inputs import Inputs
from ckptmgr.deploy.outputs import flatten
from tests.deploy.models import QUICKEST, Difference, needs_all
from tests.helpers import REPO, run_python

pytestmark = pytest.mark.libraries

X = torch.ones(2, 4)
IDS = {"name": "zebra", "shape": [2, 4], "dtype": "int8"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"formats": ["tflite"]}, "'tflite'.*should be 'torchscript', 'onnx'"),
        ({"formats": []}, "one or more"),
        ({"formats": ["pt2", "PT2"]}, "only once"),
        ({"precison": "fp16"}, "did you mean 'precision'"),
        ({"formats": ["onnx"], "precision": "bf16"}, "onnx cannot be run in bf16"),
        ({"device": "gpu"}, "expected 'cpu', 'cuda'"),
        ({"device": "cuda:99"}, "Cannot export for cuda:99"),
        ({"directory": "s3:/bucket"}, "lost a slash"),
        ({"weights": "ema"}, "needs a module in model_ema="),
        ({"weights": "best"}, r"Keep\(best=1"),
        ({"inputs": None}, "inputs is required"),
        ({"inputs": ()}, "inputs is empty"),
        ({"inputs": "no/such/inputs.pt"}, "inputs.pt does not exist"),
        ({"inputs": (X, 2)}, "apple is a int"),
        ({"inputs": X}, "does not run.*missing 1 required"),
        ({"inputs": {"zebra": X, "aple": X}}, "no input 'aple'. It takes zebra, apple"),
        (
            {"inputs": {"zebra": [2, 5], "apple": [2, 5]}},
            r"does not run on inputs {'zebra': \(2, 5",
        ),
        ({"inputs": [IDS]}, "needs a range"),
        ({"inputs": [IDS | {"range": [3, 3]}]}, "is empty"),
        ({"inputs": [IDS | {"range": [0, 999]}]}, "Cannot make an example of zebra"),
        ({"inputs": [{"name": "zebra", "shap": [2]}]}, "did you mean 'shape'"),
        ({"input_names": ["a"]}, "need one name each"),
        ({"input_names": ["a", "b:0"]}, "cannot name an input"),
        ({"output_names": ["a", "b"]}, "need one name each"),
        ({"output_names": ["apple"]}, "names an input and an output"),
        ({"dynamic_axes": {"output": {0: "batch"}}}, "the inputs are"),
        ({"dynamic_axes": {"apple": {2: "batch"}}}, "has 2 axes"),
        ({"dynamic_axes": {"apple": {0: "n", 1: "n"}}}, "must have one size"),
        ({"dynamic_axes": {"apple": {0: "batch"}}}, "does not run"),
        ({"axis_ranges": {"tokens": (1, 8)}}, "the dynamic axes are"),
        ({"axis_ranges": {"batch": (4, 8)}}, "must hold the example's size, 2"),
        pytest.param(
            {"formats": ["tensorrt"], "dynamic_axes": {"apple": {0: "n"}, "zebra": {0: "n"}}},
            "TensorRT must know",
            marks=needs_all,
        ),
        pytest.param({"formats": ["onnx"], "opset": 99}, "opset 99", marks=needs_all),
    ],
)
def test_a_mistake_is_reported_at_once(tmp_path, settings, message):
    export = {"formats": [QUICKEST], "inputs": (X, X)} | settings
    keep = Keep(last=1, metric="loss")
    with pytest.raises(CheckpointError, match=message):
        CheckpointManager(tmp_path / "run", model=Difference(), keep=keep, export=export)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("format", "absent", "command"),
    [
        ("onnx", "onnxruntime", "onnxruntime"),
        ("tensorrt", "tensorrt", "tensorrt-rtx"),
        ("tvm", "tvm", "'apache-tvm>="),
    ],
)
def test_a_missing_toolchain_names_its_install_command(
    tmp_path, monkeypatch, format, absent, command
):
    monkeypatch.setattr(toolchains, "find_spec", lambda name: not name.startswith(absent))
    with pytest.raises(CheckpointError, match=f"pip install {command}"):
        CheckpointManager(
            tmp_path, model=Difference(), export={"formats": format, "inputs": (X, X)}
        )


def test_a_missing_bucket_is_reported_at_once(s3):
    export = {"formats": "safetensors", "directory": "s3://no-such-bucket/out"}
    with pytest.raises(StorageError, match="no-such-bucket"):
        CheckpointManager(s3.url, model=Difference(), storage_options=s3.options, export=export)


def test_the_early_check_draws_no_random_numbers(tmp_path):
    class Noisy(nn.Module):
        def forward(self, x):
            return x + torch.rand(1) + random.random()

    before = torch.get_rng_state(), random.getstate()
    CheckpointManager(tmp_path, model=Noisy(), export={"formats": "pt2", "inputs": {"x": [2, 4]}})
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]


@needs_all
def test_nothing_heavy_is_imported_before_it_is_used(tmp_path):
    code = """
import sys, ckptmgr
config = ckptmgr.CheckpointConfig.model_validate_json(sys.argv[1])
assert "torch" not in sys.modules
import torch
ckptmgr.CheckpointManager.from_config(config, model=torch.nn.Linear(4, 3))
assert not {"onnxruntime", "onnxscript", "tvm", "tensorrt_rtx"} & sys.modules.keys()
assert ckptmgr.deploy.Engine
"""
    export = '{"formats": ["onnx", "tvm", "tensorrt"], "inputs": {"input": [2, 4]}}'
    result = run_python(code, f'{{"directory": "run", "export": {export}}}', cwd=tmp_path)
    assert result.returncode == 0
    assert result.stderr == ""


@needs_all
def test_the_serving_example(tmp_path):
    class Classifier(nn.Module):
        def forward(self, ids, features):
            return features * ids.sum(1, keepdim=True)

    config = read_config(REPO / "configs/serving.toml")
    CheckpointManager.from_config(config, directory=tmp_path, model=Classifier())
    inputs = Inputs(Classifier(), config.export, None)
    assert [(item.name, item.axes) for item in inputs] == [
        ("ids", {0: "batch", 1: "tokens"}),
        ("features", {0: "batch"}),
    ]


def test_specs_that_name_no_parameter_are_passed_in_order():
    config = ExportConfig(formats="pt2", inputs={"image": [2, 4], "bias": [4]})
    found = [(item.name, item.keyword, item.axes) for item in Inputs(Difference(), config, None)]
    assert found == [("image", None, {0: "batch"}), ("bias", None, {})]


def test_the_names_of_outputs():
    @dataclass
    class Result:
        scores: object
        loss: object = None

    assert list(flatten(X)) == ["output"]
    assert list(flatten((X, None, [X]))) == ["output_0", "output_2_0"]
    assert list(flatten(Result({"a": X, "b": namedtuple("Pair", "c")(X)}))) == [
        "scores_a",
        "scores_b_c",
    ]
    with pytest.raises(CheckpointError, match="output cache is a object"):
        flatten({"logits": X, "cache": object()})


def pretend_gpu(monkeypatch, name, capability, installed):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
    monkeypatch.setattr(toolchains, "find_spec", {"onnx", "onnxscript", *installed}.__contains__)


@pytest.mark.parametrize("installed", [[], ["tensorrt_rtx"]], ids=str)
@pytest.mark.parametrize("gpu", [("A100", (8, 0)), ("H100", (9, 0)), ("B200", (10, 0))], ids=str)
def test_a_data_centre_gpu_is_told_to_install_plain_tensorrt(monkeypatch, gpu, installed):
    config = ExportConfig(formats=["tensorrt"], inputs=X)
    pretend_gpu(monkeypatch, *gpu, installed)
    with pytest.raises(CheckpointError, match=f"{gpu[0]}.* pip install tensorrt,"):
        toolchains.require(config)
    pretend_gpu(monkeypatch, *gpu, [*installed, "tensorrt"])
    toolchains.require(config)
    assert toolchains.tensorrt_module() == "tensorrt"


@pytest.mark.parametrize("capability", [(7, 5), (8, 6), (8, 9), (12, 0), (12, 1)], ids=str)
def test_an_rtx_gpu_needs_only_tensorrt_rtx(monkeypatch, capability):
    pretend_gpu(monkeypatch, "RTX", capability, [])
    with pytest.raises(CheckpointError, match=r"pip install tensorrt-rtx$"):
        toolchains.require(ExportConfig(formats=["tensorrt"], inputs=X))


def test_a_torch_without_torchscript_says_so(tmp_path, monkeypatch):
    monkeypatch.delattr(torch.jit, "trace", raising=False)
    with pytest.raises(CheckpointError, match="has no TorchScript. Use the format pt2"):
        CheckpointManager(
            tmp_path, model=Difference(), export={"formats": "torchscript", "inputs": (X, X)}
        )
