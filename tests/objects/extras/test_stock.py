"""Libraries' own models store nothing extra, and say nothing."""

import pytest
import torch
from torch import nn

from ckptmgr import CheckpointManager
from tests.objects.extras.runs import extras_in

pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("ignore")]
IDS = torch.arange(8).reshape(2, 4)
SIZES = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}


def language_loss(model):
    loss = model(input_ids=IDS, labels=IDS, output_hidden_states=True).loss
    model.generate(input_ids=IDS, max_new_tokens=2)
    return loss


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(**SIZES, **HEADS)), language_loss


def llama_that_recomputes():
    def loss(model):
        model.gradient_checkpointing_enable()
        return language_loss(model)

    return llama()[0], loss


def mixtral():
    from transformers import MixtralConfig, MixtralForCausalLM

    return MixtralForCausalLM(MixtralConfig(**SIZES, **HEADS, num_local_experts=2)), language_loss


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = T5Config(vocab_size=9, decoder_start_token_id=0, **sizes)
    return T5ForConditionalGeneration(config), language_loss


def dora():
    from peft import LoraConfig, get_peft_model

    def loss(model):
        with model.disable_adapter():
            model(input_ids=IDS)
        return language_loss(model)

    config = LoraConfig(task_type="CAUSAL_LM", r=2, use_dora=True)
    return get_peft_model(llama()[0], config), loss


def unet():
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"]}
    model = UNet2DModel(4, 1, 1, **blocks, block_out_channels=[8], norm_num_groups=2)
    return model, lambda model: model(torch.ones(1, 1, 4, 4), 1).sample.sum()


def compiled():
    model = nn.Sequential(nn.LazyLinear(4), nn.TransformerEncoderLayer(4, 2, 4), nn.GRU(4, 4))
    model(torch.ones(2, 4))

    def loss(model):
        model[1].compile(backend="eager")
        return torch.compile(model, backend="eager")(torch.ones(2, 4))[0].sum()

    return model, loss


@pytest.mark.parametrize("build", [llama, llama_that_recomputes, mixtral, t5, dora, unet, compiled])
def test_a_stock_model(tmp_path, caplog, build):
    for launch in range(2):
        model, loss = build()
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 9)
        manager = CheckpointManager(tmp_path, model=model, optimizer=optimizer, scheduler=scheduler)
        manager.resume()
        loss(model).backward()
        optimizer.step()
        scheduler.step()
        assert extras_in(manager.save(launch)) == []
    assert not caplog.text


def test_what_accelerate_prepares_after_the_resume(tmp_path, caplog):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    optimizer = torch.optim.AdamW((model := nn.Linear(4, 1)).parameters())
    manager = CheckpointManager(tmp_path, model=model, optimizer=optimizer)
    manager.resume()
    try:
        prepared, stepped = Accelerator(cpu=True).prepare(model, optimizer)
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
        prepared(torch.ones(4)).backward()
        stepped.step()
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert extras_in(manager.save(0)) == []
    assert not caplog.text


def test_a_lightning_module(tmp_path, caplog):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, width=4):
            super().__init__()
            self.save_hyperparameters()
            self.layer = nn.Linear(width, 1)

        def training_step(self, batch):
            self.log("loss", loss := self.layer(batch).sum())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    manager = CheckpointManager(tmp_path, model=(module := Module()))
    manager.resume()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_steps=2, enable_model_summary=False, **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(torch.ones(2, 4)))
    assert extras_in(manager.save(0)) == []
    assert not caplog.text
