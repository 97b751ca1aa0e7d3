"""Folders that transformers and PEFT write, in the models that they would load them into."""

import copy

import pytest
import safetensors.torch
import torch

import ckptmgr
from ckptmgr import CheckpointManager, MismatchError
from ckptmgr.loading import fetch
from tests.formats.test_libraries import tiny_gpt
from tests.formats.writers import counting_reads
from tests.helpers import assert_same, codes

pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("ignore")]

IDS = torch.arange(6)
SIZES = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
SIZES |= {"num_hidden_layers": 1, "vocab_size": 32}


def build(name, **settings):
    import transformers

    kind = getattr(transformers, name)
    return kind(kind.config_class(**SIZES | settings))


def mixtral(**settings):
    return build("MixtralForCausalLM", num_key_value_heads=2, num_local_experts=11, **settings)


def adapted(base, kind="LoraConfig", name="default", **settings):
    import peft

    model = peft.get_peft_model(copy.deepcopy(base), getattr(peft, kind)(**settings), name)
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter)
    return model


@pytest.fixture(params=["at once", "streamed"])
def either_way(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr(fetch, "available_bytes", lambda: 0)


@pytest.mark.usefixtures("either_way")
def test_experts_that_are_stored_apart_are_merged(tmp_path):
    (saved := mixtral()).save_pretrained(tmp_path)
    assert ckptmgr.load(tmp_path).keys() != saved.state_dict().keys()
    ckptmgr.load_weights(model := mixtral(), tmp_path)
    assert_same(model.state_dict(), saved.state_dict())


def test_a_conversion_reads_nothing_before_the_checks(tmp_path):
    mixtral(intermediate_size=4096).save_pretrained(tmp_path)
    with counting_reads() as sizes, pytest.raises(MismatchError, match="gate_up_proj"):
        ckptmgr.load_weights(mixtral(), tmp_path)
    assert sum(sizes) < 60_000


def test_old_names_and_a_head_on_one_side(tmp_path):
    saved = build("BertModel")
    old = {k.replace("Norm.weight", "Norm.gamma"): v for k, v in saved.state_dict().items()}
    safetensors.torch.save_file(old | {"embeddings.position_ids": IDS}, tmp_path / "base")
    model = build("BertForSequenceClassification")
    with pytest.raises(MismatchError, match="classifier.weight.*pass globs as ignore_missing\\."):
        ckptmgr.load_weights(model, tmp_path / "base")
    ckptmgr.load_weights(model, tmp_path / "base", ignore_missing="classifier.*")
    assert_same(model.bert.state_dict(), saved.state_dict())
    model.save_pretrained(tmp_path / "whole")
    for options in {"ignore_unexpected": "classifier.*"}, {"prefix": "bert"}:
        ckptmgr.load_weights(again := build("BertModel"), tmp_path / "whole", **options)
        assert_same(again.state_dict(), saved.state_dict())


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["c_attn", "wte"], "bias": "all"},
        {"use_dora": True, "modules_to_save": ["ln_f"]},
        {"kind": "IA3Config"},
        {"kind": "PromptTuningConfig", "task_type": "CAUSAL_LM", "num_virtual_tokens": 2},
    ],
)
def test_an_adapter_loads_under_any_name(tmp_path, caplog, settings):
    (saved := adapted(base := tiny_gpt(), **settings)).save_pretrained(tmp_path)
    report = ckptmgr.load_weights(model := adapted(base, name="mine", **settings), tmp_path)
    assert torch.equal(model.eval()(IDS[None]).logits, saved.eval()(IDS[None]).logits)
    assert not report.missing
    assert not caplog.text


def test_init_from_fills_an_adapter_that_transformers_added(tmp_path):
    import peft

    (saved := adapted(model := tiny_gpt())).save_pretrained(tmp_path / "adapter")
    model.add_adapter(peft.LoraConfig())
    CheckpointManager(tmp_path / "run", model=model, init_from=tmp_path / "adapter").resume()
    assert_same(model.state_dict(), saved.get_base_model().state_dict())


def test_an_adapter_that_does_not_fit_says_what_would(tmp_path, caplog):
    (saved := adapted(base := tiny_gpt(), lora_alpha=32)).save_pretrained(tmp_path)
    with pytest.raises(MismatchError, match="the model has none.*get_peft_model"):
        ckptmgr.load_weights(base, tmp_path)
    with pytest.raises(MismatchError, match="c_fc.lora_A"):
        ckptmgr.load_weights(adapted(base, target_modules=["c_attn", "c_fc"]), tmp_path)
    assert codes(caplog) == ["adapter-scale"]
    assert "lora_alpha=32" in caplog.text
    caplog.clear()
    ckptmgr.load_weights(model := adapted(base, lora_alpha=32), tmp_path)
    assert_same(model.state_dict(), saved.state_dict())
    assert not caplog.text


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("kind", ["default", "named", "experts"])
def test_a_trainer_checkpoint_resumes(tmp_path, kind):
    from transformers import Trainer, TrainingArguments

    base = tiny_gpt()
    saved, model = (mixtral() if kind == "experts" else adapted(base, name=kind) for _ in "ab")
    arguments = TrainingArguments(tmp_path, max_steps=2, save_steps=2, use_cpu=True)
    trainer = Trainer(saved, arguments, train_dataset=[{"input_ids": IDS, "labels": IDS}] * 4)
    trainer.train()
    optimizer = Trainer(model, arguments).create_optimizer()
    manager = CheckpointManager(tmp_path / "run", model=model, optimizer=optimizer)
    assert manager.resume(tmp_path / "checkpoint-2") == 2
    assert_same(model.state_dict(), saved.state_dict())
    assert_same(optimizer.state_dict(), trainer.optimizer.state_dict())


def test_a_base_model_is_to_be_loaded_before_its_adapter_is_added(tmp_path):
    (saved := tiny_gpt()).save_pretrained(tmp_path)
    with pytest.raises(MismatchError, match="load_weights before peft.get_peft_model"):
        ckptmgr.load_weights(adapted(tiny_gpt()), tmp_path)
    ckptmgr.load_weights(base := tiny_gpt(), tmp_path)
    assert_same(adapted(base).unload().state_dict(), saved.state_dict())


def test_a_resume_does_without_what_a_model_never_saves(tmp_path):
    sizes = {"decoder_layers": 1, "pad_token_id": 0, "decoder_start_token_id": 0, "d_model": 16}
    saved, model = (build("MarianMTModel", **sizes, hidden_size=16) for _ in "ab")
    saved.save_pretrained(tmp_path / "folder")
    CheckpointManager(tmp_path, model=model).resume(tmp_path / "folder", start=1)
    assert_same(model.state_dict(), saved.state_dict())
