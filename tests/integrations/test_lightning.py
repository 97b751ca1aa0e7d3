import importlib
import os
import pickle
import threading

import lightning
import pytest
import torch

from ckptmgr import DamagedError, StorageError
from ckptmgr.integrations.lightning import CheckpointIO
from ckptmgr.storage import local, open_folder
from tests.helpers import assert_same, damage

pytestmark = pytest.mark.filterwarnings("ignore")


def module_of(package):
    class Module(package.LightningModule):
        def __init__(self, lr=0.1, activation=torch.nn.Identity):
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


def fit(folder, epochs, plugin, resume=None, name="lightning.pytorch"):
    package = importlib.import_module(name)
    keeping = package.callbacks.ModelCheckpoint(
        folder, "{epoch}", "step", mode="max", save_last=True
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = package.Trainer(
        max_epochs=epochs, callbacks=keeping, plugins=plugin, accelerator="cpu", **quiet
    )
    module = module_of(package)()
    trainer.fit(module, torch.utils.data.DataLoader(torch.eye(4), 2), ckpt_path=resume)
    return module.state_dict(), trainer.optimizers[0].state_dict(), trainer.global_step


@pytest.mark.parametrize("async_save", [False, True])
@pytest.mark.parametrize("store", ["local", "s3"])
def test_a_trainer_saves_keeps_the_best_and_resumes_exactly(tmp_path, s3, store, async_save):
    url, options = s3 if store == "s3" else (tmp_path / "run", None)
    fit(url, 2, CheckpointIO(async_save=async_save, storage_options=options))
    assert sorted(open_folder(url, options).sizes()) == ["epoch=1.ckpt", "last.ckpt"]
    plugin = CheckpointIO(async_save=async_save, storage_options=options)
    resumed = fit(url, 4, plugin, f"{url}/last.ckpt")
    assert_same(resumed, fit(tmp_path / "unbroken", 4, CheckpointIO()))
    assert sorted(open_folder(url, options).sizes()) == ["epoch=3.ckpt", "last.ckpt"]


@pytest.mark.parametrize("name", ["lightning.pytorch", "pytorch_lightning"])
def test_files_pass_between_the_plugin_and_plain_lightning(tmp_path, caplog, name):
    weights, _, _ = fit(tmp_path, 1, CheckpointIO(), name=name)
    assert caplog.text.count("hyper_parameters['activation'] is not plain data") == 1
    module = module_of(lightning).load_from_checkpoint(tmp_path / "last.ckpt")
    assert_same(module.state_dict(), weights)
    fit(tmp_path, 2, None, "last", name)
    assert fit(tmp_path, 3, CheckpointIO(), "last", name)[2] == 6


def test_damage_is_not_resumed(tmp_path):
    fit(tmp_path, 1, CheckpointIO())
    damage(tmp_path, "last.ckpt")
    with pytest.raises(DamagedError):
        fit(tmp_path, 2, CheckpointIO(), "last")


@pytest.mark.parametrize("fails", [False, True])
def test_an_old_file_goes_only_after_a_background_save_has_landed(tmp_path, monkeypatch, fails):
    plugin, tensor, go = CheckpointIO(async_save=True), torch.zeros(3), threading.Event()
    plugin.save_checkpoint({}, tmp_path / "old")
    plugin.wait()
    write = local._Upload.write

    def held(*arguments):
        go.wait(60)
        if fails:
            raise StorageError("disk full")
        write(*arguments)

    monkeypatch.setattr(local._Upload, "write", held)
    plugin.save_checkpoint({"x": tensor}, tmp_path / "new")
    plugin.remove_checkpoint(tmp_path / "old")
    plugin.save_checkpoint({"x": tensor}, tmp_path / "last")
    tensor += 1
    assert (tmp_path / "old").exists()
    go.set()
    if fails:
        with pytest.raises(StorageError, match="disk full"):
            plugin.teardown()
        assert os.listdir(tmp_path) == ["old"]
    else:
        assert plugin.load_checkpoint(tmp_path / "last")["x"].tolist() == [0, 0, 0]
        assert sorted(os.listdir(tmp_path)) == ["last", "new"]


def test_it_survives_the_pickling_that_spawning_does(tmp_path):
    plugin = CheckpointIO(async_save=True)
    plugin.save_checkpoint({"n": 1}, tmp_path / "a")
    twin = pickle.loads(pickle.dumps(plugin))
    plugin.wait()
    assert twin.load_checkpoint(tmp_path / "a") == {"n": 1}
