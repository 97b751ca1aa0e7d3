"""Each real toolchain, end to end."""

import copy
import hashlib
import random
from functools import partialmethod
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ckptmgr
from ckptmgr import InputSpec, deploy
from ckptmgr.deploy.targets import main_names
from tests.deploy.models import (
    FORMATS,
    TwoInputs,
    conv_net,
    manifest_in,
    needs,
    needs_all,
    needs_onnx,
    needs_torchscript,
    possible,
    run,
)
from tests.helpers import assert_same, files_in
from tests.trials import figure, in_soak

pytestmark = pytest.mark.libraries

RUNNABLE = possible("torchscript", "onnx", "pt2", "tvm")
HAS_GPU = torch.cuda.is_available()


def streams():
    return [random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()]


def check_statuses(artifacts, formats):
    for name, artifact in artifacts.items():
        options = [
            ckptmgr.ExportConfig(formats=[name], inputs={}, tvm_compile=each) for each in (0, 1)
        ]
        assert artifact.path.endswith(tuple(main_names(each)[0] for each in options))
    assert list(artifacts) == formats
    for name, artifact in artifacts.items():
        assert artifact.verified == (HAS_GPU or name != "tensorrt")
        assert (artifact.max_error is None) == (artifact.reason is not None) != artifact.verified


@needs_all
@pytest.mark.soak
def test_a_conv_net_in_every_format(tmp_path, capfd):
    model = conv_net()
    before = copy.deepcopy([model.state_dict(), streams()])
    example = torch.ones(1, 3, 8, 8)  # with which exporters would fix the batch at 1
    artifacts = ckptmgr.export(model, example, tmp_path, formats=FORMATS, checkpoint="s3://a:b@c/d")
    assert_same([model.state_dict(), streams()], before)
    assert all(part.training for part in model.modules())
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert capfd.readouterr() == ("", "")
    check_statuses(artifacts, FORMATS)

    images = torch.randn(7, 3, 8, 8)
    for name in RUNNABLE:
        assert_close(run(artifacts[name], input=images), [model.eval()(images)])
    assert_close(deploy.load(tmp_path, "safetensors"), dict(model.state_dict()))

    manifest, files = manifest_in(tmp_path), files_in(tmp_path)
    listed = {
        name: digest for entry in manifest.values() for name, digest in entry["files"].items()
    }
    del files["manifest.json"]
    assert listed == {
        name: {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        for name, data in files.items()
    }
    entry = manifest["onnx"]
    assert entry["inputs"] == [{"name": "input", "dtype": "float32", "shape": ["batch", 3, 8, 8]}]
    assert entry["outputs"] == [{"name": "output", "dtype": "float32", "shape": ["batch", 3]}]
    assert entry["checks"]["sizes"] == [{"batch": 2}, {"batch": 3}, {"batch": 1}]
    assert entry["source"] == {"checkpoint": "s3://***@c/d"}
    assert entry["precision"] == "fp32"
    assert {"torch", "onnx", "onnxscript"} <= entry["versions"].keys()

    engine = deploy.Engine.load(artifacts["tensorrt"].path)
    assert engine.data[1:4] == b"trt"
    assert engine.version
    assert engine.build_config["profile"]["input"]["max"] == [32, 3, 8, 8]
    if not HAS_GPU:
        assert "GPU" in manifest["tensorrt"]["reason"]
        with pytest.raises(deploy.ModelLoadError, match="only on an NVIDIA GPU"):
            artifacts["tensorrt"].load()


@needs_all
@pytest.mark.parametrize("precision", [in_soak("fp32"), "fp16"])
def test_two_inputs_and_a_dict_in_every_format(tmp_path, precision):
    model, dtype = TwoInputs(), {"fp32": torch.float32, "fp16": torch.float16}[precision]
    specs = [
        InputSpec(name="ids", shape=(2, 5), dtype=torch.int64, range=(0, 20)),
        InputSpec(name="signal", shape=(2, 4)),
    ]
    artifacts = ckptmgr.export(
        model,
        specs,
        tmp_path,
        formats=FORMATS,
        precision=precision,
        dynamic_axes={"signal": {0: "batch"}, "ids": {0: "batch", -1: "tokens"}},
        axis_ranges={"tokens": (1, 64)},
        tvm_compile=precision == "fp16",
    )
    check_statuses(artifacts, FORMATS)
    assert model.mix.weight.dtype is torch.float32

    inputs = {"ids": torch.randint(20, (6, 9)), "signal": torch.randn(6, 4).to(dtype)}
    expected = [*model.to(dtype)(**inputs).values()]
    limit = 1e-5 if precision == "fp32" else 2e-2
    for name in RUNNABLE:
        assert_close(run(artifacts[name], **inputs), expected, atol=limit, rtol=limit)
    assert list(artifacts["pt2"].load()(inputs["signal"], inputs["ids"])) == ["logits", "hidden"]
    session = artifacts["onnx"].load()
    assert {item.name: item.shape for item in (*session.get_inputs(), *session.get_outputs())} == {
        "signal": ["batch", 4],
        "ids": ["batch", "tokens"],
        "logits": ["batch", "tokens", 20],
        "hidden": ["batch", 6],
    }
    assert len(manifest_in(tmp_path)["tvm"]["files"]) == (1 if precision == "fp16" else 2)
    with pytest.raises(ckptmgr.CheckpointError, match="one tensor for each of"):
        artifacts["tvm"].load()(inputs["signal"])


@needs_all
@needs_torchscript
def test_bf16_and_script_mode_from_a_file_of_inputs(tmp_path):
    model, formats = TwoInputs(), ["torchscript", "pt2", "tensorrt", "safetensors"]
    inputs = {"ids": torch.randint(20, (3, 5)), "signal": torch.randn(3, 4, dtype=torch.float64)}
    torch.save(inputs, file := tmp_path / "inputs.pt")
    artifacts = ckptmgr.export(
        model, file, tmp_path / "out", formats=formats, precision="bf16", mode="script"
    )
    check_statuses(artifacts, formats)
    inputs["signal"] = inputs["signal"].bfloat16()
    assert_close(artifacts["torchscript"].load()(**inputs), model.bfloat16()(**inputs))
    assert {tensor.dtype for tensor in artifacts["safetensors"].load().values()} == {torch.bfloat16}


@needs_onnx
@pytest.mark.parametrize("opset", [11, 14])
def test_onnx_has_the_opset_and_names_asked_for(tmp_path, opset):
    import onnx

    model, example = conv_net(), torch.randn(2, 3, 8, 8)
    if opset == 14:  # the first with attention
        model, example = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), torch.randn(2, 5, 8)
    settings = {"opset": opset, "input_names": ["image"], "output_names": ["scores"]}
    artifact = ckptmgr.export(model, example, tmp_path, formats=["onnx"], **settings)["onnx"]
    proto = onnx.load(artifact.path)
    assert [item.version for item in proto.opset_import if not item.domain] == [opset]
    assert [item.name for item in (*proto.graph.input, *proto.graph.output)] == ["image", "scores"]
    example = example.repeat_interleave(3, 0)
    assert_close(run(artifact, image=example), [model.eval()(example)])


@needs_onnx
def test_an_onnx_side_file_travels_with_its_graph(s3, monkeypatch):
    as_if_large = partialmethod(torch.onnx.ONNXProgram.save, external_data=True)
    monkeypatch.setattr(torch.onnx.ONNXProgram, "save", as_if_large)
    model, x = nn.Linear(64, 64), torch.randn(3, 64)
    settings = {"formats": ["onnx"], "opset": 21, "storage_options": s3.options}
    artifacts = ckptmgr.export(model, x, s3.url, **settings)
    side, main = manifest_in(*s3)["onnx"]["files"]
    assert side.endswith(".data") is True
    assert main == "model.onnx"
    assert_close(run(artifacts["onnx"], input=x), [model(x)])


@needs_onnx
@pytest.mark.soak  # writes several GB
@pytest.mark.parametrize("opset", [17, 18])
def test_onnx_over_2_gib(tmp_path, opset):
    model = nn.Sequential(*(nn.Embedding(1_100_000, 512), nn.Linear(512, 2)))
    ids = torch.tensor([[0, 1_099_999], [5, 1_050_000]])
    artifact = ckptmgr.export(model, ids, tmp_path, formats=["onnx"], opset=opset)["onnx"]
    sizes = sorted(file["size"] for file in manifest_in(tmp_path)["onnx"]["files"].values())
    assert len(sizes) == 2
    assert sizes[1] > 2 << 30
    assert_close(run(artifact, input=ids), [model(ids)])
    figure(f"ONNX opset {opset}: {sizes[1]:,} bytes of weights, error {artifact.max_error:.1e}")


@needs("onnxruntime", "onnxscript", "transformers")
@pytest.mark.soak
def test_pretrained_distilbert(tmp_path):
    from transformers import AutoModel, AutoTokenizer

    name, formats = "distilbert/distilbert-base-uncased", possible("torchscript", "onnx", "pt2")
    model, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)

    def encode(*texts):
        return tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False)

    example = encode("Save early.", "Save often, and check what you saved.")
    axes = {key: {0: "batch", 1: "tokens"} for key in example}
    artifacts = ckptmgr.export(model, example, tmp_path, formats=formats, dynamic_axes=axes)
    check_statuses(artifacts, formats)
    inputs = encode("One.", "A few more words.", "A third, which is longer than either example is.")
    expected = model(**inputs).last_hidden_state
    for artifact in artifacts.values():
        assert_close(run(artifact, **inputs), [expected], atol=1e-4, rtol=1e-4)
        size = Path(artifact.path).stat().st_size
        figure(f"DistilBERT as {artifact.format}: {size:,} bytes, error {artifact.max_error:.1e}")


@needs_all
@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_artifacts_for_a_gpu(tmp_path):
    model, images = conv_net().cuda().eval(), torch.randn(5, 3, 8, 8, device="cuda")
    artifacts = ckptmgr.export(model, images[:2], tmp_path, formats=FORMATS, device="cuda")
    check_statuses(artifacts, FORMATS)
    for name in possible("torchscript", "pt2", "tensorrt", "tvm"):
        assert_close(run(artifacts[name], input=images), [model(images)], atol=1e-2, rtol=1e-2)
