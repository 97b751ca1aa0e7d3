"""transformers and PEFT models, as folders and as graphs."""

import importlib
import json
from functools import partial

import pytest
import torch
import transformers
from click.testing import CliRunner
from peft import LoraConfig, PeftModel, PromptEncoderConfig, get_peft_model
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, LlamaForCausalLM

import ckptmgr
from ckptmgr import CheckpointError, CheckpointManager, Keep, deploy
from ckptmgr.cli.commands import main
from ckptmgr.deploy.copying import private_copy
from ckptmgr.deploy.huggingface import from_model, writing
from ckptmgr.deploy.outputs import flatten
from tests.deploy.models import manifest_in, needs_onnx, run
from tests.helpers import assert_same, files_in
from tests.integrations.transformers.trainers import VOCABULARY, llama, lora, tokenizer
from tests.trials import in_soak

pytestmark = pytest.mark.libraries

IDS = torch.tensor([[5, 9, 3, 7], [4, 4, 8, 20]])


def export(model, directory, inputs=None, formats=("huggingface",), **settings):
    return ckptmgr.export(model, inputs, directory, formats=formats, **settings)["huggingface"]


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


def trained(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter)
    return model


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


@pytest.fixture
def base(tmp_path):
    """Builds a pretrained model."""
    # On some CPUs, bitsandbytes needs layers that are a multiple of 64 wide.
    llama(hidden_size=64, intermediate_size=64).save_pretrained(tmp_path / "base")
    return partial(LlamaForCausalLM.from_pretrained, tmp_path / "base")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_model_opens_with_from_pretrained_in_its_own_dtype(tmp_path, capfd, dtype):
    model = llama(tie_word_embeddings=True).to(dtype)
    artifact = export(torch.compile(model, backend="eager"), tmp_path)
    assert capfd.readouterr() == ("", "")
    assert artifact.path == str(tmp_path / "huggingface")
    assert artifact.verified
    opened = AutoModelForCausalLM.from_pretrained(artifact.path)
    assert_same(dict(opened.state_dict()), dict(model.state_dict()))
    assert model.training


def test_the_other_formats_do_not_change_its_dtype_or_config(tmp_path):
    model = llama().bfloat16()
    artifacts = ckptmgr.export(model, IDS, tmp_path, formats=["safetensors", "huggingface"])
    assert list(artifacts) == ["safetensors", "huggingface"]
    assert artifacts["safetensors"].load()["lm_head.weight"].dtype is torch.float32
    opened = artifacts["huggingface"].load()
    assert opened.dtype is torch.bfloat16
    assert opened.config.use_cache
    assert model.config.use_cache


@pytest.mark.parametrize("build", [llama, lora])
def test_a_narrower_precision_is_honoured(tmp_path, build):
    export(build(), tmp_path, precision="bf16")
    (file,) = (tmp_path / "huggingface").glob("*.safetensors")
    assert {tensor.dtype for tensor in ckptmgr.load(file).values()} == {torch.bfloat16}


def test_it_goes_to_any_store(place):
    artifact = export(model := llama(), place.url, storage_options=place.options)
    assert_same(logits(artifact.load()), logits(model))


ADAPTERS = {
    "lora": lambda model: lora(model, task_type="CAUSAL_LM"),
    "with a whole head": lambda model: lora(model, modules_to_save=["lm_head"]),
    "on the embeddings": lambda m: get_peft_model(m, LoraConfig(target_modules=["embed_tokens"])),
    "under another name": lambda model: get_peft_model(model, LoraConfig(), "mine"),
    "a prompt": lambda model: get_peft_model(
        model, PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    ),
    "added in place": lambda model: model.add_adapter(LoraConfig(), "mine") or model,
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_opens_on_its_base(tmp_path, base, name):
    model = trained(ADAPTERS[name](base()))
    artifact = export(model, tmp_path / "out")
    assert "huggingface/model.safetensors" not in files_in(tmp_path / "out")
    assert_close(logits(PeftModel.from_pretrained(base(), artifact.path)), logits(model))
    assert_close(logits(deploy.load(tmp_path / "out", "huggingface")), logits(model))


def test_an_adapter_on_a_4_bit_base_opens(tmp_path, base):
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True)
    quantized = partial(base, quantization_config=quantization, device_map="cpu")
    model = trained(lora(quantized()))
    path = export(model, tmp_path / "out").path
    assert_close(logits(PeftModel.from_pretrained(quantized(), path)), logits(model))


def test_a_whole_4_bit_model_keeps_its_scales(tmp_path, base):
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True)
    model = base(quantization_config=quantization, device_map="cpu")
    assert_close(logits(export(model, tmp_path / "out").load()), logits(model))


def test_a_weight_that_is_trained_outside_the_adapter_is_not_dropped_in_silence(tmp_path, base):
    model = lora(base())
    model.base_model.model.model.norm.weight.requires_grad_()
    with pytest.raises(deploy.ParityError, match=r"model\.norm\.weight.*modules_to_save"):
        export(model, tmp_path / "out")
    assert export(lora(base(), modules_to_save=["model.norm"]), tmp_path / "out").verified


def test_an_adapters_frozen_base_is_not_copied():
    copy = private_copy(lora(), True, from_model.base_weights)
    copied = {
        name.split(".")[-3] if "lora" in name else name.split(".")[-2]
        for name, p in copy.named_parameters()
        if not p.is_meta
    }
    assert copied == {"lora_A", "lora_B", "embed_tokens", "lm_head"}


def test_several_active_adapters_are_refused(tmp_path):
    model = lora()
    model.add_adapter("second", LoraConfig())
    model.base_model.set_adapter(["default", "second"])
    with pytest.raises(CheckpointError, match="holds one adapter.*set_adapter"):
        export(model, tmp_path)
    model.set_adapter("second")
    export(model, tmp_path)
    assert manifest_in(tmp_path)["huggingface"]["adapter"] == "second"


@pytest.mark.parametrize("build", [llama, lora])
def test_a_folder_that_differs_from_the_model_is_not_published(tmp_path, monkeypatch, build):
    def spoil_and_check(file, *rest):
        file.write_bytes(file.read_bytes()[:-4] + b"oops")
        check(file, *rest)

    model, check = build(), writing._check_file
    monkeypatch.setattr(writing, "_check_file", spoil_and_check)
    with pytest.raises(deploy.ParityError, match="differs from the model in"):
        export(model, tmp_path)
    assert files_in(tmp_path) == {}


def test_a_model_that_its_config_no_longer_describes_is_not_published(tmp_path):
    (model := llama()).extra = nn.Linear(1, 1)
    with pytest.raises(deploy.ParityError, match=r"differs from the model in extra\.weight"):
        export(model, tmp_path)


def test_a_model_that_torchao_has_quantized_opens(tmp_path, base):
    from torchao.quantization import Int8WeightOnlyConfig

    quantization = transformers.TorchAoConfig(Int8WeightOnlyConfig(version=2))
    model = base(quantization_config=quantization, device_map="cpu")
    assert_close(logits(export(model, tmp_path / "out").load()), logits(model))


def test_a_model_with_code_of_its_own_takes_that_along(tmp_path, monkeypatch):
    (tmp_path / "my_llama.py").write_text(
        "import transformers\nclass Mine(transformers.LlamaForCausalLM): pass"
    )
    monkeypatch.syspath_prepend(tmp_path)
    kind = importlib.import_module("my_llama").Mine
    kind.register_for_auto_class("AutoModelForCausalLM")
    export(kind(llama().config), tmp_path)
    files = files_in(tmp_path / "huggingface")
    assert "my_llama.py" in files
    assert json.loads(files["config.json"])["auto_map"] == {"AutoModelForCausalLM": "my_llama.Mine"}


def test_a_new_export_leaves_none_of_the_old_files_and_all_of_the_users(tmp_path):
    tokenizer().save_pretrained(export(llama(), tmp_path).path)
    export(lora(), tmp_path)
    ours = {"adapter_config.json", "adapter_model.safetensors", "README.md"}
    assert {*files_in(tmp_path / "huggingface")} == {
        *ours,
        "tokenizer.json",
        "tokenizer_config.json",
    }


def test_a_folder_that_no_export_wrote_is_left_alone(tmp_path):
    llama().save_pretrained(tmp_path / "huggingface")
    with pytest.raises(ckptmgr.ConflictError, match="was not written by an export"):
        export(llama(seed=1), tmp_path)


def test_a_plain_module_is_refused_before_training(tmp_path):
    with pytest.raises(CheckpointError, match="a Linear has none.*safetensors"):
        CheckpointManager(tmp_path, model=nn.Linear(1, 1), export={"formats": ["huggingface"]})
    with pytest.raises(CheckpointError, match="a Linear has none"):
        export(nn.Linear(1, 1), tmp_path)


def test_finish_exports_the_best_adapter(tmp_path, base):
    manager = CheckpointManager(
        tmp_path / "run",
        model=(model := lora(base())),
        skip_frozen=True,
        keep=Keep(best=1, metric="loss"),
        export={"formats": ["huggingface"], "weights": "best"},
    )
    manager.resume()
    best = logits(trained(model))
    manager.save(0, metrics={"loss": 1})
    trained(model)
    manager.save(1, metrics={"loss": 2})
    assert_close(logits(manager.finish()["huggingface"].load()), best)


@needs_onnx
@pytest.mark.parametrize("build", [llama, in_soak(t5)])
def test_a_stock_language_model_exports_as_it_is(tmp_path, build):
    def batch(size, length):
        inputs = {"input_ids": torch.randint(VOCABULARY, (size, length))}
        inputs["attention_mask"] = (
            torch.arange(length) < length - torch.arange(size)[:, None]
        ).long()
        if build is t5:
            inputs["decoder_input_ids"] = torch.randint(VOCABULARY, (size, length - 2))
        return inputs

    model, example = build(), batch(2, 6)
    axes = {name: {0: "batch", 1: "targets" if "decoder" in name else "tokens"} for name in example}
    with torch.device("meta"):  # nothing may rely on the default device
        artifacts = ckptmgr.export(
            model, example, tmp_path, formats=["pt2", "onnx"], dynamic_axes=axes
        )
    inputs = batch(4, 11)
    for artifact in artifacts.values():
        assert_close(
            run(artifact, **inputs)[0], model.eval()(**inputs).logits, atol=1e-4, rtol=1e-4
        )
    assert model.config.use_cache


def test_a_cache_that_a_wrapper_asks_for_is_dropped():

    assert list(flatten(llama()(IDS, use_cache=True))) == ["logits"]


@pytest.mark.soak
def test_the_command_names_dynamic_axes(tmp_path):
    ckptmgr.save(llama(seed=3).state_dict(), tmp_path / "weights.pth")
    start = ["export", str(tmp_path / "weights.pth"), str(tmp_path / "out"), "--json"]
    start += ["--model=tests.integrations.transformers.trainers:llama", "-fpt2", "-fhuggingface"]
    start += ["--input=input_ids:2x6:int64:0:32", "--dynamic-axis=input_ids:0:batch"]
    result = CliRunner().invoke(main, [*start, "--dynamic-axis=input_ids:-1:tokens"])
    assert [row["verified"] for row in json.loads(result.stdout)] == [True, True]
    assert manifest_in(tmp_path / "out")["pt2"]["inputs"][0]["shape"] == ["batch", "tokens"]
    assert_close(deploy.load(tmp_path / "out", "pt2")(IDS)["logits"], logits(llama(seed=3)))
    for axis, message in [
        ("input_ids:tokens", "Write it as in ids:1:tokens"),
        ("input_ids:0:rows", "two names"),
        ("ids:1:tokens", "the inputs are ['input_ids']"),
        ("input_ids:2:tokens", "has 2 axes"),
    ]:
        assert message in CliRunner().invoke(main, [*start, f"--dynamic-axis={axis}"]).output
