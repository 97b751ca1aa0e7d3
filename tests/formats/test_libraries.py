"""Runs that the real libraries begin, and a plain loop ends."""

import shutil

import pytest
import torch
from torch import nn

import ckptmgr
from ckptmgr import CheckpointManager, DamagedError, MismatchError
from tests.helpers import Training, assert_same, warned

pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("ignore")]

BATCHES = list(torch.linspace(-1, 1, 48).view(3, 4, 4))


def small_run():
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
    return net, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)


def fit_with_lightning(directory, averaged=False, **when):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
    from omegaconf import OmegaConf

    net, optimizer, scheduler = small_run()

    class Module(lightning.LightningModule):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(config)
            self.net = net
            self.register_buffer("class_weights", torch.ones(2))

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            return [optimizer], [scheduler]

    callbacks = [ModelCheckpoint(directory, "{step}", save_top_k=-1, **when)]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    callbacks += [WeightAveraging()] * averaged
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=4, callbacks=callbacks, **quiet)
    loader = torch.utils.data.DataLoader(BATCHES, batch_size=None)
    trainer.fit(Module(OmegaConf.create({"width": [8]})), loader, loader)
    return trainer, net, optimizer


@pytest.mark.parametrize("at_epoch_end", [True, False])
def test_a_lightning_run_continues_in_a_plain_loop(tmp_path, caplog, at_epoch_end):
    trainer, *unbroken = fit_with_lightning(tmp_path, save_on_train_epoch_end=at_epoch_end)
    net, optimizer, scheduler = small_run()
    manager = CheckpointManager(tmp_path, model=net, optimizer=optimizer, scheduler=scheduler)
    assert manager.resume(tmp_path / "step=6.ckpt") == 2
    assert "class_weights" in warned(caplog, "unused-weights")
    for _ in range(2, 4):
        for batch in BATCHES:
            optimizer.zero_grad()
            net(batch).square().mean().backward()
            optimizer.step()
        scheduler.step()
    assert_same([net.state_dict(), optimizer.state_dict()], [x.state_dict() for x in unbroken])

    trainer.save_checkpoint(tmp_path / "end.ckpt")
    assert manager.resume(tmp_path / "end.ckpt") == 4
    trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
    with pytest.raises(MismatchError, match="no optimizer state.*init_from="):
        manager.resume(tmp_path / "weights.ckpt")


def test_a_lightning_modules_networks_are_told_apart_by_name(tmp_path):
    whole = nn.ModuleDict({name: nn.Linear(2, 2) for name in ("critic", "model")})
    data = {"pytorch-lightning_version": "1.5.0", "epoch": 3, "state_dict": whole.state_dict()}
    torch.save(data, tmp_path / "a.ckpt")
    new = nn.ModuleDict({name: nn.Linear(2, 2) for name in whole})
    manager = CheckpointManager(tmp_path, model=new.model, state={"critic": new.critic})
    assert manager.resume(tmp_path / "a.ckpt") == 3
    assert_same(new.state_dict(), whole.state_dict())
    with pytest.raises(MismatchError, match="no state for teacher"):
        CheckpointManager(tmp_path, state={"teacher": new.critic}).resume(tmp_path / "a.ckpt")


def test_lightning_within_an_epoch_and_under_weight_averaging(tmp_path, caplog):
    fit_with_lightning(tmp_path, averaged=True, every_n_train_steps=4)
    path, (net, optimizer, _) = tmp_path / "step=4.ckpt", small_run()
    file, ema = torch.load(path, weights_only=False), torch.optim.swa_utils.AveragedModel(net)
    manager = CheckpointManager(tmp_path, model=net, optimizer=optimizer, model_ema=ema)
    assert manager.resume(path) == 1
    assert "after 4 steps" in warned(caplog, "guessed-n")
    assert torch.equal(net[0].weight, file["current_model_state"]["net.0.weight"])
    assert torch.equal(ema.module[0].weight, file["state_dict"]["net.0.weight"])
    assert ema.n_averaged == file["averaging_state"]["n_averaged"] > 0
    assert not torch.equal(net[0].weight, ema.module[0].weight)
    ckptmgr.load_weights(net, path, use_ema=True, prefix="net")
    assert_same(net.state_dict(), ema.module.state_dict())


def tiny_gpt():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def test_a_trainer_run_continues_in_a_plain_loop(tmp_path):
    from transformers import Trainer, TrainingArguments, get_linear_schedule_with_warmup

    ids, folder = torch.arange(8), tmp_path / "checkpoint-3"
    settings = {"max_steps": 6, "save_steps": 3, "learning_rate": 0.01, "weight_decay": 0.1}
    arguments = TrainingArguments(
        tmp_path, **settings, per_device_train_batch_size=1, max_grad_norm=0, use_cpu=True
    )
    trainer = Trainer(tiny_gpt(), arguments, train_dataset=[{"input_ids": ids, "labels": ids}] * 6)
    trainer.model_accepts_loss_kwargs = False  # so that the loss is the model's own mean
    trainer.train()

    model = tiny_gpt()
    decayed = [p for p in model.parameters() if p.ndim > 1]
    others = [p for p in model.parameters() if p.ndim == 1]
    optimizer = torch.optim.AdamW([{"params": decayed}, {"params": others}])
    scheduler = get_linear_schedule_with_warmup(optimizer, 0, 6)
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    manager = CheckpointManager(tmp_path / "run", **objects)
    assert manager.resume(folder) == 3
    assert_same(optimizer.state_dict(), torch.load(folder / "optimizer.pt"))
    for _ in range(3, 6):  # with dropout, so the random streams count
        optimizer.zero_grad()
        model(ids[None], labels=ids[None]).loss.backward()
        optimizer.step()
        scheduler.step()
    assert_same(optimizer.state_dict(), trainer.optimizer.state_dict())
    assert_same(model.state_dict(), trainer.model.state_dict())

    manager.save(5)
    moved = shutil.copytree(folder, tmp_path / "moved")
    assert CheckpointManager(tmp_path / "run", **objects).resume(moved) == 6
    (folder / "trainer_state.json").unlink()
    with pytest.raises(DamagedError, match="no trainer_state.json"):
        CheckpointManager(tmp_path / "other", **objects).resume(folder)


def test_transformers_shards_load_and_it_reads_what_we_save(tmp_path):
    (saved := tiny_gpt()).save_pretrained(tmp_path / "in", max_shard_size="2KB")
    assert len(list(tmp_path.glob("in/*.safetensors"))) > 1
    report = ckptmgr.load_weights(model := tiny_gpt(), tmp_path / "in")
    assert "lm_head.weight" in report.loaded
    ckptmgr.save_safetensors(model, tmp_path / "out/model.safetensors", metadata=model.config)
    model.config.save_pretrained(tmp_path / "out")
    again, info = type(model).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(info.values())
    assert_same(again.state_dict(), saved.state_dict())


@pytest.mark.parametrize("safe", [True, False])
def test_an_accelerate_run_resumes(tmp_path, caplog, safe):
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration

    project = ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True)
    accelerator, saved = Accelerator(cpu=True, project_config=project), Training()
    critic = nn.Linear(2, 2)
    accelerator.prepare(saved.model, critic, saved.optimizer, saved.scheduler)
    for _ in range(2):
        saved.step(5)
        folder = accelerator.save_state(safe_serialization=safe)
    expected, draw = saved.state()[:3], torch.rand(3)

    new, new_critic = Training(seed=1), nn.Linear(2, 2)
    manager = new.manager(tmp_path, scaler=None, model_ema=None, state={"model_1": new_critic})
    assert manager.resume(folder) == 2
    assert "counts saves" in warned(caplog, "guessed-n")
    assert_same([new.state()[:3], torch.rand(3)], [expected, draw])
    assert_same(new_critic.state_dict(), critic.state_dict())
    for name, start in (("epoch_3", 4), ("step_70", 70), ("latest", 10)):
        assert manager.resume(shutil.copytree(folder, tmp_path / name)) == start
