"""Published weights, from Hugging Face."""

import pytest
import safetensors.torch
import torch
from torch import nn

import ckptmgr
from tests.weights.test_loading import named


def hub_file(repo):
    import huggingface_hub

    try:
        return safetensors.torch.load_file(
            huggingface_hub.hf_hub_download(repo, "model.safetensors")
        )
    except huggingface_hub.errors.LocalEntryNotFoundError:
        pytest.skip("Hugging Face is out of reach")


def resnet18():
    """Its parameters and buffers, under the names that timm gives them."""

    def block(before, width):
        first = {"conv1": nn.Conv2d(before, width, 3, bias=False), "bn1": nn.BatchNorm2d(width)}
        layers = named(**first, conv2=nn.Conv2d(width, width, 3, bias=False))
        layers.bn2 = nn.BatchNorm2d(width)
        if before != width:
            shortcut = nn.Conv2d(before, width, 1, bias=False)
            layers.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(width))
        return layers

    widths = zip((64, 64, 128, 256), (64, 128, 256, 512), strict=True)
    stages = {
        f"layer{n}": nn.Sequential(block(a, b), block(b, b)) for n, (a, b) in enumerate(widths, 1)
    }
    stem = {"conv1": nn.Conv2d(3, 64, 7, bias=False), "bn1": nn.BatchNorm2d(64)}
    return named(**stem, **stages, fc=nn.Linear(512, 1000))


@pytest.mark.server
@pytest.mark.parametrize(
    "source",
    [
        "hf://timm/resnet18.a1_in1k",
        "https://huggingface.co/timm/resnet18.a1_in1k/resolve/main/model.safetensors",
    ],
)
def test_resnet18(tmp_path, monkeypatch, source):
    expected = hub_file("timm/resnet18.a1_in1k")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    ckptmgr.load_weights(model := resnet18(), source)
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)


@pytest.mark.libraries
@pytest.mark.soak
def test_distilgpt2():
    from transformers import AutoConfig, AutoModelForCausalLM

    expected = hub_file(repo := "distilbert/distilgpt2")
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(repo))
    source = f"hf://{repo}/model.safetensors"
    report = ckptmgr.load_weights(model, source, ignore_unexpected="*.attn.bias")
    assert len(report.unexpected) == 6  # the causal masks, which transformers no longer keeps
    expected["lm_head.weight"] = expected["transformer.wte.weight"]
    kept = {key: value for key, value in expected.items() if key not in report.unexpected}
    torch.testing.assert_close(dict(model.state_dict()), kept, rtol=0, atol=0)
    masks = ckptmgr.load(source, keys=report.unexpected)
    assert all(torch.equal(masks[key], expected[key]) for key in report.unexpected)
