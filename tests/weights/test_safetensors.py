import os
from argparse import Namespace

import pytest
import safetensors.torch
import torch
from torch import nn

from ckptmgr import CheckpointError, load_safetensors, load_weights, save_safetensors
from ckptmgr.formats.safetensors import CODES
from ckptmgr.storage import open_folder
from tests.helpers import Training, assert_same, get_bytes, run_python

PEAK = """
import re, sys, torch, ckptmgr, ckptmgr.weights
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
open("/proc/self/clear_refs", "w").write("5")
before = peak()
result = eval(sys.argv[1])
print(peak() - before)
"""


def peak_bytes(expression):
    """Return how far an expression raises a fresh process's resident memory."""
    if not os.path.exists("/proc/self/clear_refs"):
        pytest.skip("needs Linux")
    result = run_python(PEAK, expression, env={"OMP_NUM_THREADS": "1"})
    assert result.returncode == 0, result.stderr
    return int(result.stdout)


def test_every_dtype_and_layout_goes_both_ways_on_every_store(place):
    known = [dtype for dtype in CODES if dtype in safetensors.torch._TYPES.values()]
    data = {str(d): torch.arange(3 * d.itemsize, dtype=torch.uint8).view(d) for d in known}
    data |= {"big": torch.randn(2100, 1100).t(), "none": torch.empty(0, 3), "one": torch.tensor(2)}
    data["strided"] = torch.arange(6)[::6]
    save_safetensors(data, location := f"{place.url}/a", storage_options=place.options)
    theirs = safetensors.torch.load(bytes(get_bytes(open_folder(*place), "a")))
    for loaded in (theirs, load_safetensors(location, storage_options=place.options)[0]):
        assert_same({key: loaded[key] for key in data}, data)
    assert all(tensor.untyped_storage().resizable() for tensor in data.values())


def test_literals_and_json_are_parsed_and_their_text_is_kept(tmp_path):
    parsed = {
        "['rgb', 'depth']": ["rgb", "depth"],
        "{'size': (224, 224), 'norm': None}": {"size": (224, 224), "norm": None},
        '{"a": true, "b": null}': {"a": True, "b": None},
        "True": True,
        "1.10": 1.1,
    }
    parsed |= {text: text for text in ("vit_b", "", "007", "exit(1)", "1if", "[" * 9999)}
    raw = {text: text for text in parsed}
    safetensors.torch.save_file({"w": torch.ones(1)}, tmp_path / "a", raw)
    tensors, metadata = load_safetensors(tmp_path / "a")
    assert tensors == {"w": 1}
    assert metadata == parsed
    assert metadata.raw == raw


def test_an_ema_with_a_config_and_a_dtype(tmp_path):
    (training := Training()).step(2)
    config = Namespace(sizes=[1, 2], name="vit", out=tmp_path, hf_token="hunter2")
    save_safetensors(training.ema, tmp_path / "a", metadata=config, dtype=torch.bfloat16)
    tensors, metadata = load_safetensors(tmp_path / "a")
    for key, value in training.ema.module.state_dict().items():
        assert_same(tensors.pop(key), value.bfloat16() if value.is_floating_point() else value)
    expected = {"format": "pt", **vars(config), "out": str(tmp_path), "hf_token": "***"}
    assert tensors == {}
    assert metadata == expected
    assert training.ema.module[0].weight.dtype == torch.float32


def test_a_tied_weight_is_stored_once_and_comes_back_under_both_names(tmp_path):
    saved, tied, untied = (nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4)) for _ in range(3))
    saved[1].weight, tied[1].weight = saved[0].weight, tied[0].weight
    save_safetensors(nn.DataParallel(saved), tmp_path / "a")
    assert sorted(safetensors.torch.load_file(tmp_path / "a")) == ["0.weight", "1.bias"]
    safetensors.torch.load_model(tied, tmp_path / "a")
    load_weights(untied, tmp_path / "a")
    assert_same([tied.state_dict(), untied.state_dict()], [saved.state_dict()] * 2)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"w": torch.tensor([1e6])}, {"dtype": torch.float16}, "'w' to torch.float16: it holds 1e"),
        ({"w": 3}, {}, "it is a int, not a tensor"),
        ({"w": torch.eye(2).to_sparse()}, {}, "layout torch.sparse_coo"),
        ({"w": torch.ones(1, device="meta")}, {}, "meta device"),
        ({}, {"dtype": torch.int8}, "floating-point"),
        ({}, {"metadata": 3}, "metadata must be a Namespace"),
        ("a", {}, "Expected a torch.nn.Module"),
    ],
)
def test_a_refused_save_leaves_the_old_file(tmp_path, data, options, message):
    save_safetensors({"old": torch.ones(1)}, tmp_path / "a")
    with pytest.raises(CheckpointError, match=message):
        save_safetensors(data, tmp_path / "a", **options)
    assert os.listdir(tmp_path) == ["a"]
    assert load_safetensors(tmp_path / "a")[0] == {"old": 1}


def test_another_format_is_refused(tmp_path):
    torch.save({}, tmp_path / "a.safetensors")
    with pytest.raises(CheckpointError, match="is a zip checkpoint, not safetensors"):
        load_safetensors(tmp_path / "a.safetensors")


@pytest.mark.processes
def test_the_file_is_in_memory_once(tmp_path):
    safetensors.torch.save_file({str(n): torch.ones(2_500_001) for n in range(20)}, tmp_path / "a")
    assert 0.95 < peak_bytes(f"ckptmgr.load_safetensors('{tmp_path}/a')") / 200e6 < 1.4
