"""What is not published, and why."""

import os
import signal

import pytest
import torch
from torch import nn

import ckptmgr
from ckptmgr import CheckpointError, ExportConfig, deploy
from ckptmgr.deploy.child import Child
from ckptmgr.deploy.inputs import Inputs
from ckptmgr.deploy.job import Probe, open_job
from ckptmgr.deploy.parity import compare
from tests.deploy.models import QUICKEST, Branching, manifest_in, needs_all, needs_torchscript
from tests.helpers import files_in

pytestmark = pytest.mark.libraries

INF, NAN = float("inf"), float("nan")


@needs_torchscript
def test_a_mismatch_holds_back_its_own_format_alone(tmp_path):
    model, formats = Branching(4, 3), ["torchscript", "safetensors"]
    with pytest.raises(deploy.ParityError, match="{'batch': 3}: output is off by 0.01") as caught:
        ckptmgr.export(model, torch.randn(2, 4), tmp_path, formats=formats)
    assert list(caught.value.artifacts) == list(manifest_in(tmp_path)) == ["safetensors"]
    assert sorted(files_in(tmp_path)) == ["manifest.json", "model.safetensors"]
    assert model.training


@needs_all
def test_what_a_toolchain_cannot_convert(tmp_path):
    class Determinant(nn.Module):
        def forward(self, x):
            return torch.det(x)

    with pytest.raises(deploy.ConversionError) as caught:
        ckptmgr.export(Determinant(), torch.randn(2, 3, 3), tmp_path, formats=["tensorrt"])
    assert "Did not publish tensorrt" in str(caught.value)
    assert "Det" in str(caught.value)
    assert files_in(tmp_path) == {}


def test_a_model_that_gives_nan_is_not_called_verified(tmp_path):
    model = nn.Linear(4, 3)
    nn.init.constant_(model.bias, NAN)
    with pytest.raises(deploy.ParityError, match="model's own output holds NaN"):
        ckptmgr.export(model, torch.randn(2, 4), tmp_path, formats=[QUICKEST])


def test_a_crash_costs_only_its_own_call():
    child = Child()
    try:
        first = child.call(os.getpid)
        assert child.call(os.write, 1, b"last words") == 10
        with pytest.raises(RuntimeError, match="died .Segmentation fault.*last words"):
            child.call(signal.raise_signal, signal.SIGSEGV)
        with pytest.raises(RuntimeError, match="ValueError: invalid literal"):
            child.call(int, "x")
        assert child.call(os.getpid) not in (first, os.getpid())
    finally:
        child.stop()


@pytest.mark.parametrize(
    ("expected", "found", "passes"),
    [
        ([1.0, 0.0], [1.0, 5e-5], True),
        ([1.0, 0.0], [1.0, 5e-4], False),
        ([1e-6, 0.0], [0.0, 0.0], False),
        ([-1e9, 1.0], [-1e9, 1.1], False),
        ([1e6, 2e6], [1e6 + 1, 2e6], True),
        ([-INF, NAN, 1.0], [-INF, NAN, 1.0], True),
        ([-INF, 1.0], [0.0, 1.0], False),
        ([1.0, 1.0], [NAN, 1.0], False),
        ([1.0, 1.0], [1.0], False),
        ([1.0], [1], False),
        ([100_000], [100_001], False),
        ([True], [False], False),
        ([1 + 1j], [1 - 1j], False),
    ],
)
def test_the_comparison(expected, found, passes):
    probes, results = [Probe({}, [], {"y": torch.tensor(expected)})], [[torch.tensor(found)]]
    if passes:
        error = (torch.tensor(found) - torch.tensor(expected)).nan_to_num(0).abs().max().item()
        assert compare("onnx", probes, results, 1e-4) == pytest.approx(error)
    else:
        with pytest.raises(deploy.ParityError, match="onnx artifact differs"):
            compare("onnx", probes, results, 1e-4)


def probes_of(model, inputs, **settings):
    config = ExportConfig(formats=["pt2"], inputs=inputs, **settings)
    with open_job(model, Inputs(model, config, None), config) as job:
        return job.probes


def test_fresh_inputs_stay_in_the_examples_range():
    class Three(nn.Module):
        def forward(self, floats, ids, mask):
            return floats.log().sum(1) + (ids * mask).sum(1)

    example = torch.tensor([[3.0, 4.0]]), torch.tensor([[5, 9, 7]]), torch.tensor([[1, 1, 0]]) > 0
    floats, ids, mask = probes_of(Three(), tuple(t.repeat(40, 1) for t in example))[1].inputs
    assert len(floats) == 41
    assert len(floats.unique()) == 82
    assert 3 <= floats.min() < floats.max() <= 4
    assert ids.unique().tolist() == [5, 6, 7, 8, 9]
    assert mask.any(1).all()


def test_other_sizes_are_those_that_the_model_takes():
    model = nn.Sequential(nn.PixelUnshuffle(4))
    axes = {"input": {0: "batch", 2: "height", 3: "width"}}
    probes = probes_of(model, torch.rand(2, 1, 8, 8), dynamic_axes=axes)
    assert probes[1].sizes == {"batch": 3, "height": 16, "width": 4}
    with pytest.raises(CheckpointError, match="does not run on(?s:.*)dynamic_axes"):
        probes_of(nn.Linear(4, 3), torch.rand(2, 4), dynamic_axes={"input": {1: "width"}})


def test_a_model_that_squeezes_is_not_checked_on_a_batch_of_one():
    class Squeezing(nn.Module):
        def forward(self, x):
            return x.squeeze()

    assert [probe.sizes["batch"] for probe in probes_of(Squeezing(), torch.rand(4, 1))] == [4, 5]
