"""Frozen weights that a script draws at random must be stored, and its base must not be."""

import copy

import peft
import pytest
import torch
from torch import nn
from transformers import LlamaForCausalLM, set_seed

from tests.helpers import assert_same
from tests.integrations.transformers.trainers import (
    VOCABULARY,
    llama,
    lora,
    train,
    trainer_for,
    unbroken,
    weights,
)

pytestmark = pytest.mark.libraries


def loaded(base):
    return LlamaForCausalLM.from_pretrained(base)


def resized(model):
    model.resize_token_embeddings(VOCABULARY + 4, mean_resizing=False)
    return lora(model)


def with_new_head(model):
    model.lm_head = nn.Linear(16, VOCABULARY, bias=False)
    return lora(model)


def with_redrawn_head(base):
    nn.init.normal_((model := loaded(base)).lm_head.weight)
    return lora(model)


def with_head_that_the_file_lacks(base):
    LlamaForCausalLM.from_pretrained(base).model.save_pretrained(base / "headless")
    return lora(loaded(base / "headless"))


def with_half_of_the_adapter_frozen(base):
    model = lora(loaded(base))
    model.base_model.model.model.layers[0].self_attn.q_proj.lora_A.requires_grad_(False)
    return model


def with_adapter_added(base):
    (model := loaded(base)).resize_token_embeddings(VOCABULARY + 4, mean_resizing=False)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    return model


def with_targeted_embeddings(base):
    return peft.get_peft_model(loaded(base), peft.LoraConfig(r=2, target_modules=["embed_tokens"]))


def from_config(_):
    with torch.random.fork_rng():
        return llama()


EMBEDDINGS = {"embed_tokens", "lm_head"}
MODELS = {
    "a plain base": (lambda base: lora(loaded(base)), set()),
    "a cast base": (lambda base: lora(loaded(base).double()), set()),
    "new tokens": (lambda base: resized(loaded(base)), EMBEDDINGS),
    "new tokens, tied": (lambda base: resized(loaded(base / "tied")), EMBEDDINGS),
    "new tokens, in a copy": (lambda base: resized(copy.deepcopy(loaded(base))), EMBEDDINGS),
    "new tokens, from a config": (lambda base: resized(from_config(base)), EMBEDDINGS),
    "new tokens, with add_adapter": (with_adapter_added, EMBEDDINGS),
    "targeted embeddings": (with_targeted_embeddings, EMBEDDINGS),
    "a new head": (lambda base: with_new_head(loaded(base)), {"lm_head"}),
    "a new head, from a config": (lambda base: with_new_head(from_config(base)), {"lm_head"}),
    "a redrawn head": (with_redrawn_head, {"lm_head"}),
    "a head that the file lacks": (with_head_that_the_file_lacks, {"lm_head"}),
    "a partly frozen adapter": (with_half_of_the_adapter_frozen, {"q_proj"}),
    "a base that PiSSA rewrites": (
        lambda base: lora(loaded(base), init_lora_weights="pissa_niter_1"),
        {"q_proj", "v_proj"},
    ),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    llama().save_pretrained(folder)
    llama(tie_word_embeddings=True).save_pretrained(folder / "tied")
    return folder


def resumes_under_another_seed(folder, build):
    def trainer_with(seed):
        set_seed(seed)
        return trainer_for(folder, build(), max_steps=2)

    train(trainer_with(seed=1), crash_after=1)
    train(trainer := trainer_with(seed=2))
    assert_same(weights(trainer), unbroken(trainer_with(seed=1))["weights"])
    return trainer.model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODELS)
def test_only_the_base_is_left_out(tmp_path, base, name):
    build, expected = MODELS[name]
    model = resumes_under_another_seed(tmp_path, lambda: build(base))
    trained = {key for key, parameter in model.named_parameters() if parameter.requires_grad}
    frozen = torch.load(tmp_path / "checkpoint-1.pth")["model"].keys() - trained
    layers = {*EMBEDDINGS, "q_proj", "v_proj"}
    assert {part for key in frozen for part in key.split(".") if part in layers} == expected
    assert all(expected.intersection(key.split(".")) for key in frozen)


class Around(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, labels):
        return self.inner(input_ids=input_ids, labels=labels)


@pytest.mark.parametrize("is_peft_inside", [False, True])
def test_a_model_that_trainer_saves_whole_is_stored_whole(tmp_path, is_peft_inside):
    def build():
        model = llama(seed=torch.initial_seed())
        model.lm_head.requires_grad_(False)
        return Around(lora(model)) if is_peft_inside else model

    model = resumes_under_another_seed(tmp_path, build)
    assert torch.load(tmp_path / "checkpoint-1.pth")["model"].keys() == model.state_dict().keys()
