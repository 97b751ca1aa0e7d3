import importlib
import os
import pickle
import signal
import threading
from argparse import Namespace
from fractions import Fraction

import fsspec
import lightning
import pytest
import torch
from omegaconf import OmegaConf

from ckptmgr import CheckpointManager, DamagedError, DivergedError, MismatchError, StorageError
from ckptmgr.integrations.lightning import CheckpointIO
from ckptmgr.integrations.lightning.writes import WriteQueue
from ckptmgr.storage import local, open_folder
from tests.distributed.launch import launch
from tests.helpers import assert_same, codes, damage, files_in, run_python

pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("ignore")]
DATA = torch.utils.data.DataLoader(torch.eye(4), 2)


def module_of(package):
    class Module(package.LightningModule):
        def __init__(self, lr=0.1, settings=None):
            super().__init__()
            self.save_hyperparameters()
            torch.manual_seed(0)
            self.net = torch.nn.Linear(4, 1)

        def training_step(self, batch, index):
            self.log("loss", loss := self.net(batch).square().mean())
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    return Module


def trainer_for(folder, epochs, plugin, name="lightning.pytorch", devices=1, **keeping):
    package = importlib.import_module(name)
    keeping = {"filename": "{epoch}", "monitor": "step", "mode": "max", "save_last": True} | keeping
    return package.Trainer(
        **{"logger": False, "enable_progress_bar": False, "enable_model_summary": False},
        **{"max_epochs": epochs, "accelerator": "cpu", "devices": devices, "plugins": plugin},
        callbacks=package.callbacks.ModelCheckpoint(folder, **keeping),
    )


def fit(folder, epochs, plugin, resume=None, name="lightning.pytorch", **keeping):
    trainer = trainer_for(folder, epochs, plugin, name, **keeping)
    module = module_of(importlib.import_module(name))()
    trainer.fit(module, DATA, ckpt_path=resume)
    return module.state_dict(), trainer.optimizers[0].state_dict(), trainer.global_step


def use_in_environment(monkeypatch, options):
    monkeypatch.setenv("AWS_ENDPOINT_URL", options["endpoint_url"])
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", options["key"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", options["secret"])


@pytest.fixture
def slow_disk(monkeypatch):
    """A background write goes on only once the training thread waits for it."""
    waited, write, wait = threading.Event(), local._Upload.write, WriteQueue.wait

    def held(*arguments):
        assert waited.wait(60)
        write(*arguments)

    def waiting(self):
        waited.set()
        wait(self)
        waited.clear()

    def held_if_behind(*arguments):
        is_behind = threading.current_thread() is not threading.main_thread()
        (held if is_behind else write)(*arguments)

    monkeypatch.setattr(local._Upload, "write", held_if_behind)
    monkeypatch.setattr(WriteQueue, "wait", waiting)


@pytest.mark.parametrize("async_save", [False, True])
@pytest.mark.parametrize("store", ["local", "s3"])
def test_a_trainer_saves_keeps_the_best_and_resumes_exactly(
    tmp_path, s3, monkeypatch, store, async_save
):
    url, options = s3 if store == "s3" else (tmp_path / "run", None)
    fit(url, 2, CheckpointIO(async_save=async_save, storage_options=options))
    assert sorted(open_folder(url, options).sizes()) == ["epoch=1.ckpt", "last.ckpt"]
    plugin = CheckpointIO(async_save=async_save, storage_options=options)
    resumed = fit(url, 4, plugin, "last")
    assert_same(resumed, fit(tmp_path / "unbroken", 4, CheckpointIO()))
    assert sorted(open_folder(url, options).sizes()) == ["epoch=3.ckpt", "last.ckpt"]
    use_in_environment(monkeypatch, s3.options)
    loaded = module_of(lightning).load_from_checkpoint(f"{url}/last.ckpt")
    assert_same(loaded.state_dict(), resumed[0])


def test_a_plugins_credentials_reach_no_other_plugin_or_reader(s3, monkeypatch):
    use_in_environment(monkeypatch, s3.options | {"secret": "a wrong secret"})
    plugin = CheckpointIO(storage_options=s3.options)
    CheckpointIO(storage_options=s3.options | {"secret": "a later plugin's"})
    fit(s3.url, 1, plugin)
    assert fit(s3.url, 2, plugin, "last")[2] == 4
    with pytest.raises(StorageError):
        fsspec.filesystem("s3").cat_file(f"{s3.url}/last.ckpt")
    with pytest.raises(StorageError):
        fit(s3.url, 3, CheckpointIO(), "last")
    assert fsspec.filesystem("s3", **s3.options).exists(f"{s3.url}/last.ckpt")


def test_importing_the_plugin_changes_nothing():
    code = "import sys, fsspec, ckptmgr.integrations.lightning\n"
    code += "print(*fsspec.registry, *sys.modules)"
    loaded = set(run_python(code, check=True).stdout.split())
    assert loaded & {"s3", "lightning", "pytorch_lightning"} == set()


@pytest.mark.parametrize("async_save", [False, True])
@pytest.mark.parametrize("spoiled", ["weight", "infinite weight", "momentum"])
def test_a_diverged_run_replaces_no_checkpoint(tmp_path, async_save, spoiled):
    class Diverging(module_of(lightning)):
        def on_train_batch_end(self, outputs, batch, index):
            if index == len(DATA) - 1:
                momentum = self.trainer.optimizers[0].state[self.net.weight]["exp_avg"]
                tensor = momentum if spoiled == "momentum" else self.net.weight.data
                tensor[0, 0] = torch.inf if spoiled == "infinite weight" else torch.nan

    def diverge(plugin):
        trainer_for(tmp_path, 2, plugin).fit(Diverging(), DATA, ckpt_path="last")

    fit(tmp_path, 1, CheckpointIO())
    before = files_in(tmp_path)
    with pytest.raises(DivergedError, match="exp_avg" if spoiled == "momentum" else "net.weight"):
        diverge(CheckpointIO(async_save=async_save))
    assert files_in(tmp_path) == before
    diverge(CheckpointIO(async_save=async_save, check_finite=False))
    assert sorted(os.listdir(tmp_path)) == ["epoch=1.ckpt", "last.ckpt"]


def test_the_guard_passes_masks_and_scores_but_not_weights_without_a_trainer(tmp_path):
    module = module_of(lightning)()
    module.register_buffer("mask", torch.tensor([-torch.inf, torch.nan]))
    trainer_for(tmp_path, 1, plugin := CheckpointIO()).fit(module, DATA)
    assert torch.load(tmp_path / "last.ckpt")["state_dict"]["mask"][0] == -torch.inf
    nan, infinity = torch.tensor(torch.nan), torch.tensor(torch.inf)
    plugin.save_checkpoint({"state_dict": {"mask": infinity}, "score": nan}, tmp_path / "a")
    with pytest.raises(DivergedError):
        plugin.save_checkpoint({"state_dict": {"weight": nan}}, tmp_path / "a")


@pytest.mark.parametrize("name", ["lightning.pytorch", "pytorch_lightning"])
def test_files_pass_between_the_plugin_and_plain_lightning(tmp_path, name):
    weights, _, _ = fit(tmp_path, 1, CheckpointIO(), name=name)
    module = module_of(lightning).load_from_checkpoint(tmp_path / "last.ckpt")
    assert_same(module.state_dict(), weights)
    fit(tmp_path, 2, None, "last", name)
    assert fit(tmp_path, 3, CheckpointIO(), "last", name)[2] == 6


def test_damage_is_not_resumed(tmp_path):
    fit(tmp_path, 1, CheckpointIO())
    damage(tmp_path, "last.ckpt")
    with pytest.raises(DamagedError):
        fit(tmp_path, 2, CheckpointIO(), "last")


def test_hyperparameters_come_back_as_they_were_and_a_resume_runs_none_of_them(tmp_path):
    settings = [Namespace(width=3), OmegaConf.create({"a": 1}), signal.SIGINT, torch.nn.GELU]
    trainer_for(tmp_path, 1, CheckpointIO()).fit(module_of(lightning)(settings=settings), DATA)
    loaded = module_of(lightning).load_from_checkpoint(tmp_path / "last.ckpt", weights_only=False)
    assert_same(loaded.hparams.settings, settings)
    assert fit(tmp_path, 2, CheckpointIO(), "last")[2] == 4


def test_state_of_an_unknown_class_needs_trust(tmp_path):
    (plugin := CheckpointIO()).save_checkpoint({"callbacks": Fraction(1, 3)}, tmp_path / "a")
    with pytest.raises(MismatchError, match="fractions.Fraction.*weights_only=False"):
        plugin.load_checkpoint(tmp_path / "a")
    assert plugin.load_checkpoint(tmp_path / "a", weights_only=False)["callbacks"] * 3 == 1


def test_a_name_that_is_being_written_is_not_given_out_again(tmp_path, slow_disk):
    fit(tmp_path, 3, CheckpointIO(async_save=True), filename="best", save_top_k=3, save_last=False)
    assert sorted(os.listdir(tmp_path)) == ["best-v1.ckpt", "best-v2.ckpt", "best.ckpt"]


@pytest.mark.parametrize("save_last", [True, "link"])
def test_training_goes_on_during_a_save_and_the_last_one_stays_whole(
    tmp_path, slow_disk, save_last
):
    class Watching(module_of(lightning)):
        def on_train_epoch_start(self):
            seen.append(sorted(path.name for path in tmp_path.glob("*.ckpt") if path.exists()))

    seen, trainer = [], trainer_for(tmp_path, 3, CheckpointIO(async_save=True), save_last=save_last)
    trainer.fit(Watching(), DATA)
    if save_last == "link":
        assert seen[1:] == [["epoch=0.ckpt", "last.ckpt"], ["epoch=1.ckpt", "last.ckpt"]]
    else:  # a save behind, and the old file is there until the new one is
        assert seen[1:] == [[], ["epoch=0.ckpt", "last.ckpt"]]
    trainer.save_checkpoint(tmp_path / "mine.ckpt")
    assert sorted(os.listdir(tmp_path)) == ["epoch=2.ckpt", "last.ckpt", "mine.ckpt"]


def test_a_failed_background_save_is_raised_and_removes_nothing(tmp_path, monkeypatch):
    fit(tmp_path, 1, CheckpointIO())

    def full(*arguments):
        raise StorageError("disk full")

    monkeypatch.setattr(local._Upload, "write", full)
    with pytest.raises(StorageError, match="disk full"):
        fit(tmp_path, 2, CheckpointIO(async_save=True), "last")
    assert sorted(os.listdir(tmp_path)) == ["epoch=0.ckpt", "last.ckpt"]


def test_it_survives_the_pickling_that_spawning_does(tmp_path):
    fit(tmp_path, 1, plugin := CheckpointIO(async_save=True))
    assert fit(tmp_path, 2, pickle.loads(pickle.dumps(plugin)), "last")[2] == 4


def on_two_ranks(rank, root):
    os.environ.update(LOCAL_RANK=str(rank), NODE_RANK="0")
    trainer = trainer_for(root, 2, CheckpointIO(async_save=True), devices=2)
    trainer.fit(module_of(lightning)(), DATA)
    return trainer.world_size, torch.load(trainer.checkpoint_callback.best_model_path)["epoch"]


def test_under_ddp_every_rank_can_open_the_best_after_fit(tmp_path):
    assert launch(on_two_ranks, tmp_path) == [(2, 1)] * 2


@pytest.mark.parametrize("steps", [3, 4])
def test_a_plain_loop_is_warned_of_an_epoch_that_max_steps_cut_short(tmp_path, caplog, steps):
    (trainer := trainer_for(tmp_path, 9, None)).fit_loop.epoch_loop.max_steps = steps
    trainer.fit(module := module_of(lightning)(), DATA)
    trainer.save_checkpoint(tmp_path / "end.ckpt")
    assert CheckpointManager(tmp_path / "new", model=module).resume(tmp_path / "end.ckpt") == 2
    assert ("stopped early" in caplog.text) == (steps == 3)


@pytest.mark.parametrize("is_bypassed", [False, True])
def test_a_strategy_that_saves_for_itself_draws_a_warning(tmp_path, caplog, is_bypassed):
    class Own(lightning.pytorch.strategies.SingleDeviceStrategy):
        def save_checkpoint(self, checkpoint, filepath, storage_options=None):
            torch.save(checkpoint, tmp_path / "own.ckpt")

    trainer = lightning.Trainer(
        **{"logger": False, "enable_progress_bar": False, "default_root_dir": tmp_path},
        **{"max_epochs": 1, "accelerator": "cpu", "plugins": CheckpointIO()},
        strategy=Own() if is_bypassed else "auto",
    )
    trainer.fit(module_of(lightning)(), DATA)
    assert ("lightning-plugin-bypassed" in codes(caplog)) == is_bypassed
