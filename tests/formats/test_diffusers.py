"""Runs that diffusers' training scripts begin through accelerate, and a plain loop ends."""

import pytest
import torch

import ckptmgr
from ckptmgr import CheckpointManager
from tests.helpers import assert_same, codes

pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("ignore")]


class Run:
    def __init__(self, seed, with_encoder):
        from diffusers import UNet2DModel
        from diffusers.optimization import get_scheduler
        from diffusers.training_utils import EMAModel
        from transformers import CLIPTextConfig, CLIPTextModel

        torch.manual_seed(seed)
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
        sizes = {"block_out_channels": [4], "norm_num_groups": 2, "layers_per_block": 1}
        self.unet = UNet2DModel(
            in_channels=1, out_channels=1, **blocks, **sizes, add_attention=False
        )
        self.models = {"unet": self.unet}
        if with_encoder:
            config = CLIPTextConfig(vocab_size=8, hidden_size=8, intermediate_size=4)
            config.update({"num_hidden_layers": 1, "num_attention_heads": 1})
            self.models["text_encoder"] = CLIPTextModel(config)
        kind = {"model_cls": UNet2DModel, "model_config": self.unet.config}
        self.ema = EMAModel(self.unet.parameters(), use_ema_warmup=True, **kind)
        parameters = [each for model in self.models.values() for each in model.parameters()]
        self.optimizer = torch.optim.AdamW(parameters, lr=0.01)
        self.scheduler = get_scheduler("cosine", self.optimizer, None, 1, 8)

    def step(self, count):
        for _ in range(count):
            loss = self.unet(torch.randn(2, 1, 4, 4), 1).sample.square().mean()
            if "text_encoder" in self.models:
                loss += self.models["text_encoder"](torch.randint(8, (1, 3)))[0].mean()
            loss.backward()
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
            self.ema.step(self.unet.parameters())

    def train_as_the_scripts_do(self, folder):
        from accelerate import Accelerator

        def save_models(models, weights, output_dir):
            self.ema.save_pretrained(f"{output_dir}/unet_ema")
            for name, model in self.models.items():
                model.save_pretrained(f"{output_dir}/{name}")
                weights.pop()

        accelerator = Accelerator(cpu=True)
        accelerator.register_save_state_pre_hook(save_models)
        accelerator.prepare(*self.models.values(), self.optimizer, self.scheduler)
        for steps in (2, 4):
            self.step(2)
            accelerator.save_state(folder / f"checkpoint-{steps}")

    def state(self):
        parts = [*self.models.values(), self.optimizer, self.scheduler, self.ema]
        return [part.state_dict() for part in parts]


@pytest.mark.parametrize(
    ("with_encoder", "register"),
    [
        (False, lambda run: {"model": run.unet, "model_ema": run.ema}),
        (True, lambda run: {"model": run.models, "model_ema": run.ema}),
        (True, lambda run: {"state": run.models | {"unet_ema": run.ema}}),
    ],
)
def test_a_run_goes_on_exactly(tmp_path, caplog, with_encoder, register):
    (unbroken := Run(0, with_encoder)).train_as_the_scripts_do(tmp_path / "old")
    unbroken.step(3)

    run = Run(1, with_encoder)
    rest = {"optimizer": run.optimizer, "scheduler": run.scheduler}
    manager = CheckpointManager(tmp_path / "new", **register(run), **rest)
    assert manager.resume(tmp_path / "old") == 4
    assert codes(caplog) == []
    run.step(3)
    assert_same(run.state(), unbroken.state())


def test_the_average_fits_other_kinds_of_average_and_a_warm_start(tmp_path):
    (old := Run(0, False)).train_as_the_scripts_do(tmp_path)
    expected = old.ema.shadow_params

    run = Run(1, False)
    average = torch.optim.swa_utils.AveragedModel(run.unet)
    manager = CheckpointManager(tmp_path / "new", model=run.unet, model_ema=average)
    assert manager.resume(tmp_path / "checkpoint-4") == 4
    assert average.n_averaged == 4
    assert_same([each.detach() for each in average.parameters()], expected)

    ckptmgr.load_weights(run.unet, tmp_path / "checkpoint-4", use_ema=True)
    assert_same([each.detach() for each in run.unet.parameters()], expected)
