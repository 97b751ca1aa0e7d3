"""`ckptmgr export -f huggingface` without --model, compared with each library's own save."""

import copy
import json
import sys
import tempfile
from functools import partial

import peft
import pytest
import torch
import transformers
from click.testing import CliRunner
from safetensors.torch import load_file
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM

import ckptmgr
from ckptmgr import CheckpointManager, Keep, deploy
from ckptmgr.cli.commands import main
from ckptmgr.deploy.huggingface import writing
from ckptmgr.integrations.transformers import manage
from ckptmgr.objects import huggingface
from tests.deploy.test_huggingface import ADAPTERS, logits, t5, trained
from tests.distributed.launch import MODES, launch
from tests.helpers import assert_same, codes, damage, files_in
from tests.integrations.transformers.conftest import _own_process_state  # noqa: F401
from tests.integrations.transformers.trainers import (
    VOCABULARY,
    llama,
    lora,
    tokenizer,
    train,
    trainer_for,
)

pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("ignore")]
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}


def command(run, out, *options):
    return CliRunner().invoke(main, ["export", str(run), str(out), "-fhuggingface", *options])


def export(run, out, *options):
    result = command(run, out, *options)
    assert result.exit_code == 0, result.output
    return out / "huggingface"


def refusal(run, out, *options):
    result = command(run, out, *options)
    assert result.exit_code == 1, result.output
    assert files_in(out / "huggingface") == {}
    return " ".join(result.output.split())


def saved(run, model, **keywords):
    manager = CheckpointManager(run, model=model, **keywords)
    manager.save(manager.resume())
    return run


def tensors_in(folder):
    found = {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}
    return dict(sorted(found.items()))


def configs_in(folder):
    """Return each config, without regard to the order of PEFT's sets."""
    found = {path.name: json.loads(path.read_text()) for path in folder.glob("*config.json")}
    for config in found.values():
        if isinstance(config.get("target_modules"), list):
            config["target_modules"].sort()
    return found


def mixtral():
    config = transformers.MixtralConfig(
        vocab_size=VOCABULARY,
        num_hidden_layers=2,
        num_key_value_heads=2,
        num_local_experts=11,
        **SIZES,
    )
    return transformers.MixtralForCausalLM(config)


def reloaded(model, **options):
    """transformers undoes only the conversions that a model's own load needed."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, **options)
        return copy.deepcopy(type(model).from_pretrained(folder))


def llava():
    vision = transformers.CLIPVisionConfig(num_hidden_layers=1, image_size=8, patch_size=4, **SIZES)
    config = transformers.LlavaConfig(vision_config=vision, text_config=llama().config)
    return transformers.LlavaForConditionalGeneration(config)


def untied_by_hand():
    model = llama(tie_word_embeddings=True)
    model.lm_head.weight = nn.Parameter(torch.randn_like(model.lm_head.weight))
    return model


def unet():
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    return diffusers.UNet2DModel(8, block_out_channels=[8], norm_num_groups=4, **blocks)


MODELS = {
    "tied": partial(llama, tie_word_embeddings=True),
    "untied by hand": untied_by_hand,
    "bf16": lambda: llama().bfloat16(),
    "tied three ways": t5,
    "merged experts": mixtral,
    "merged as it loaded": lambda: reloaded(mixtral()),
    "loaded from merged experts": lambda: reloaded(mixtral(), save_original_format=False),
    "renamed, with inner models": lambda: reloaded(llava()),
    "diffusers": unet,
}


def split_safetensors(content):
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


@pytest.mark.parametrize("name", MODELS)
def test_the_folder_is_what_save_pretrained_writes(tmp_path, name):
    model = MODELS[name]()
    folder = export(saved(tmp_path / "run", model), tmp_path / "out")
    live = ckptmgr.export(model, None, tmp_path / "live", formats=["huggingface"])["huggingface"]
    model.save_pretrained(own := tmp_path / "own")
    assert files_in(folder).keys() == files_in(own).keys()
    assert_same(tensors_in(folder), tensors_in(own))
    assert configs_in(folder) == configs_in(own)
    (info,) = ckptmgr.list_checkpoints(tmp_path / "run")
    for file, content in files_in(folder).items():
        if file.endswith(".safetensors"):  # only a checkpoint's weights can name their source
            header, data = split_safetensors(content)
            (source,) = json.loads(header["__metadata__"].pop("ckptmgr_sources"))
            assert source["write_id"] == info.write_id
            assert (header, data) == split_safetensors(files_in(live.path)[file])
        else:
            assert content == files_in(live.path)[file]
    assert files_in(live.path).keys() == files_in(folder).keys()
    assert type(deploy.load(tmp_path / "out", "huggingface")) is type(model)
    assert (
        torch.load(tmp_path / "run/checkpoint-0.pth")["model"].keys() == model.state_dict().keys()
    )


def resized(model):
    model.resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
    return model


def with_peft(kind, **settings):
    return lambda model: peft.get_peft_model(model, kind(task_type="CAUSAL_LM", **settings))


MORE_ADAPTERS = ADAPTERS | {
    "new tokens": lambda model: lora(resized(model)),
    "new tokens, with a whole head": lambda m: lora(resized(m), modules_to_save=["lm_head"]),
    "DoRA, with biases": lambda model: lora(model, use_dora=True, bias="all"),
    "a plain prompt": with_peft(peft.PromptTuningConfig, num_virtual_tokens=2),
    "a prefix": with_peft(peft.PrefixTuningConfig, num_virtual_tokens=2, prefix_projection=True),
    "VeRA": with_peft(peft.VeraConfig, r=2),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    llama().save_pretrained(folder := tmp_path_factory.mktemp("base"))
    return partial(LlamaForCausalLM.from_pretrained, folder)


@pytest.mark.parametrize("name", MORE_ADAPTERS)
def test_an_adapters_folder_is_what_peft_writes(tmp_path, base, name):
    model = trained(MORE_ADAPTERS[name](base()))
    run = saved(tmp_path / "run", model, skip_frozen="new tokens" not in name)
    folder = export(run, tmp_path / "out")
    model.save_pretrained(tmp_path / "own")
    (own,) = {path.parent for path in (tmp_path / "own").rglob("*.safetensors")}
    expected = tensors_in(own)
    if name == "on the embeddings":  # the base has them, and so skip_frozen has left them out
        del expected["base_model.model.model.embed_tokens.base_layer.weight"]
    if name == "new tokens, with a whole head":  # PEFT stores that thrice, and reads it once
        expected = {key: value for key, value in expected.items() if "module" not in key}
    assert_same(tensors_in(folder), expected)
    if name != "added in place":  # for which transformers leaves out what PEFT adds to a config
        assert configs_in(folder) == configs_in(own)
    fresh = resized(base()) if "new tokens" in name else base()
    assert_close(logits(peft.PeftModel.from_pretrained(fresh, folder)), logits(model))


def test_an_adapter_that_peft_computes_needs_the_model_and_training_is_left_alone(tmp_path, base):
    model = trained(with_peft(peft.AdaLoraConfig, init_r=2, target_r=1, total_step=9)(base()))
    keys = [key for key in model.state_dict() if key.endswith("lora_E.default")]
    pattern = {key.removeprefix("base_model.model."): [True, False] for key in keys}
    model.peft_config["default"].rank_pattern = dict(pattern)
    assert "Pass --model" in refusal(saved(tmp_path / "run", model), tmp_path / "out")
    assert model.peft_config["default"].rank_pattern == pattern
    ckptmgr.export(model, None, tmp_path / "out", formats=["huggingface"])
    model.save_pretrained(tmp_path / "own")
    assert_same(tensors_in(tmp_path / "out/huggingface"), tensors_in(tmp_path / "own"))
    assert configs_in(tmp_path / "out/huggingface") == configs_in(tmp_path / "own")


def test_a_4_bit_model_keeps_its_scales_and_is_not_cast(tmp_path):
    llama(hidden_size=64, intermediate_size=64).save_pretrained(tmp_path / "base")
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True)
    load = partial(LlamaForCausalLM.from_pretrained, device_map="cpu")
    run = saved(
        tmp_path / "run", model := load(tmp_path / "base", quantization_config=quantization)
    )
    assert "cannot be cast" in refusal(run, tmp_path / "out", "--precision=bf16")
    assert_close(logits(load(export(run, tmp_path / "out"))), logits(model))


@pytest.mark.parametrize("build", [mixtral, unet])
def test_a_large_model_is_cut_into_files_that_pass_through_the_disk_one_by_one(
    tmp_path, monkeypatch, build
):
    def counting(path, *rest):
        on_disk.append(len(list(path.parent.iterdir())))
        check(path, *rest)

    run, on_disk, check = saved(tmp_path / "run", model := build()), [], writing._check_file
    export(run, tmp_path / "out")  # whose single file must not outlive it
    monkeypatch.setattr(writing, "FILE_BYTES", 10_000)
    monkeypatch.setattr(writing, "_check_file", counting)
    folder = export(run, tmp_path / "out")
    (index,) = (json.loads(path.read_text()) for path in folder.glob("*.index.json"))
    assert {*index["weight_map"].values()} == {p.name for p in folder.glob("*.safetensors")}
    assert index["metadata"]["total_size"] == sum(t.nbytes for t in tensors_in(folder).values())
    assert len(on_disk) > 2
    assert set(on_disk) == {1}
    assert_same(dict(type(model).from_pretrained(folder).state_dict()), dict(model.state_dict()))


@pytest.mark.parametrize("kind", ["a copy", "a list"])
def test_any_checkpoint_its_average_and_another_precision_from_s3_to_s3(
    tmp_path, s3, monkeypatch, kind
):
    from torch_ema import ExponentialMovingAverage

    model = llama(tie_word_embeddings=True)
    first = copy.deepcopy(model)
    ema = AveragedModel(model)
    if kind == "a list":
        ema = ExponentialMovingAverage(model.parameters(), 0.9)
    policy = {"keep": Keep(last=3, best=1, metric="loss"), "storage_options": s3.options}
    manager = CheckpointManager(s3.url, model=model, model_ema=ema, **policy)
    models = []
    for number, loss in enumerate([2, 1, 3]):
        model.config.stage = number
        models.append(copy.deepcopy(trained(model)))
        manager.save(number, metrics={"loss": loss})

    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.options["endpoint_url"])
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3.options["key"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3.options["secret"])
    for source, options, expected, stage in [
        (s3.url, [], models[2], 2),
        (f"{s3.url}/checkpoint-0.pth", [], models[0], 0),
        (s3.url, ["--best=loss", "--precision=bf16"], models[1].bfloat16(), 1),
        (s3.url, ["--ema"], first, 2),
    ]:
        result = command(source, f"{s3.url}/out", *options)
        assert result.exit_code == 0, result.output
        opened = deploy.load(f"{s3.url}/out", "huggingface")
        assert_same(dict(opened.state_dict()), dict(expected.state_dict()))
        assert opened.config.stage == stage


def save_in_every_mode(rank, root):
    from torch.distributed import fsdp
    from torch.distributed.device_mesh import init_device_mesh

    torch.manual_seed(0)
    model = mixtral()
    model.lm_head.weight = model.model.embed_tokens.weight
    model.config.tie_word_embeddings = True
    if rank == 0:
        copy.deepcopy(model).save_pretrained(root / "own")
    flattened = fsdp.FullyShardedDataParallel(copy.deepcopy(model), device_id=torch.device("cpu"))
    saved(root / "fsdp1", flattened)
    mesh = init_device_mesh("cpu", (2,))
    for part in (*model.model.layers, model):
        fsdp.fully_shard(part, mesh=mesh)
    for mode, policy in MODES.items():
        saved(root / mode, torch.compile(model, backend="eager"), **policy)


def test_a_sharded_model_in_every_mode(tmp_path):
    launch(save_in_every_mode, tmp_path)
    for mode in [*MODES, "fsdp1"]:
        folder = export(tmp_path / mode, tmp_path / "out")
        assert_same(tensors_in(folder), tensors_in(tmp_path / "own"))
        assert configs_in(folder) == configs_in(tmp_path / "own")


def test_a_trainers_tokenizer_comes_along_unless_the_user_has_put_one_there(tmp_path, caplog):
    def trainer_with(template, steps):
        (own := tokenizer()).chat_template = {"default": template, "tools": "with tools"}
        return trainer_for(tmp_path / "run", parts={"processing_class": own}, max_steps=steps)

    def templates_in(folder):
        return AutoTokenizer.from_pretrained(folder).chat_template

    train(trainer_with("first", 1))
    manager = manage(trainer := trainer_with("second", 2), export={"formats": ["huggingface"]})
    trainer.train()
    assert templates_in(manager.finish()["huggingface"].path)["default"] == "second"
    folder = export(tmp_path / "run/checkpoint-0.pth", tmp_path / "out")
    assert templates_in(folder) == {"default": "first", "tools": "with tools"}
    assert AutoTokenizer.from_pretrained(folder)("w3 w5").input_ids == [3, 5]
    export(tmp_path / "run", tmp_path / "out", f"--model={llama.__module__}:llama")
    assert templates_in(folder)["default"] == "second"

    export(saved(tmp_path / "plain", llama()), tmp_path / "out")
    assert not any("token" in name or "template" in name for name in files_in(folder))
    trainer_with("the user's", 1).processing_class.save_pretrained(folder)
    assert templates_in(export(tmp_path / "run", tmp_path / "out"))["default"] == "the user's"
    assert "tokenizer-not-stored" not in codes(caplog)


def test_a_tokenizer_that_cannot_be_saved_does_not_stop_training(tmp_path, caplog):
    (broken := tokenizer()).save_pretrained = None
    train(trainer_for(tmp_path, parts={"processing_class": broken}, max_steps=1))
    assert codes(caplog) == ["tokenizer-not-stored"]
    assert (tmp_path / "checkpoint-0.pth").exists()


def test_a_model_inside_another_object_is_chosen_by_its_prefix(tmp_path):
    models = nn.ModuleDict({"policy": llama(seed=1), "head": nn.Linear(1, 1)})
    run = saved(tmp_path / "run", models, state={"teacher": (teacher := llama(seed=2))})
    assert "--prefix policy or --prefix teacher" in refusal(run, tmp_path / "out")
    for prefix, model in [("policy", models["policy"]), ("teacher", teacher)]:
        folder = export(run, tmp_path / "out", f"--prefix={prefix}")
        assert_same(logits(AutoModelForCausalLM.from_pretrained(folder)), logits(model))


def test_what_a_checkpoint_cannot_give_is_refused_with_the_way_out(tmp_path, base):
    out = tmp_path / "out"
    assert "Pass --model" in refusal(saved(tmp_path / "plain", nn.Linear(1, 1)), out)
    assert "safetensors needs the model's code" in refusal(tmp_path / "plain", out, "-fsafetensors")

    (model := llama()).lm_head.requires_grad_(False)
    run = saved(tmp_path / "frozen", model, skip_frozen=True)
    assert "lacks lm_head.weight, which skip_frozen" in refusal(run, out)
    run = saved(tmp_path / "resized", lora(resized(base())), skip_frozen=True)
    assert "needs base_model.model.model.embed_tokens.weight" in refusal(run, out)

    manager = CheckpointManager(tmp_path / "unfrozen", model=(model := lora(base())))
    manager.save(manager.resume())
    model.base_model.model.model.norm.requires_grad_()
    manager.save(1)
    assert "model.norm.weight" in refusal(tmp_path / "unfrozen", out)

    (model := llama()).config.odd = lambda: None
    assert "could not be recorded" in refusal(saved(tmp_path / "odd", model), out)
    (model := llama()).lm_head.weight.data[0, 0] = 1e6
    assert "out of range" in refusal(saved(tmp_path / "large", model), out, "--precision=fp16")
    damage(saved(tmp_path / "damaged", llama()), "checkpoint-0.pth")
    assert "damaged" in refusal(tmp_path / "damaged", out)


def test_secrets_in_a_config_are_masked_and_nothing_that_shapes_the_model(tmp_path):
    harmless = {"num_query_token": 32, "video_token": "<video>", "label2id": {"password": 1}}
    secrets = {"hub_token": "hunter2", "data": {"url": "https://me:hunter2@example.org/x"}}
    (model := llama()).config.update(harmless | secrets)
    config = configs_in(export(saved(tmp_path / "run", model), tmp_path / "out"))["config.json"]
    assert harmless.items() <= config.items()
    assert not any(b"hunter2" in content for content in files_in(tmp_path).values())


def test_a_config_is_described_once_until_it_changes(tmp_path, monkeypatch):
    calls, describe = [], huggingface.describe
    monkeypatch.setattr(huggingface, "describe", lambda m: calls.append(1) or describe(m))
    manager = CheckpointManager(tmp_path, model=(model := lora()))
    manager.resume()
    assert len(calls) == 1
    manager.save(0)
    manager.save(1)
    assert len(calls) == 1
    model.peft_config["default"].lora_alpha = 3
    manager.save(2)
    assert len(calls) == 2


def test_nothing_that_a_config_names_is_built_or_imported(tmp_path, monkeypatch, caplog):
    def forbidden(*arguments, **keywords):
        raise AssertionError("a constructor ran")

    (tmp_path / "their_code.py").write_text("raise SystemExit('it was imported')")
    monkeypatch.syspath_prepend(tmp_path)
    (model := mixtral()).config.auto_map = {"AutoConfig": "their_code.Config"}
    saved(tmp_path / "run", model)
    monkeypatch.setattr(transformers.MixtralConfig, "__init__", forbidden)
    monkeypatch.setattr(nn.Module, "__init__", forbidden)
    result = command(tmp_path / "run", tmp_path / "out")
    assert result.exit_code == 0
    assert "export-lacks-code" in codes(caplog)
    assert "their_code" not in sys.modules


def test_a_file_name_in_a_checkpoint_cannot_lead_out_of_the_folder(tmp_path):
    files = {"processor_files": {"../escaped": torch.zeros(1, dtype=torch.uint8)}}
    run = saved(tmp_path / "run", llama(), state={"trainer_state": files})
    assert "leads out of a folder" in refusal(run, tmp_path / "out")
