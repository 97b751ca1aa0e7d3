"""What `manage` takes from a Trainer's settings, and what it does with its own."""

from functools import partial

import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

import ckptmgr
from ckptmgr import CheckpointError, Every, Keep, list_checkpoints
from ckptmgr.integrations.lightning import manage
from tests.helpers import assert_same, codes, files_in, numbers
from tests.integrations.lightning.jobs import Job, Module, Noisy, broken

pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("ignore")]


class Scored(Module):
    """Its second epoch of four is the best."""

    def validation_step(self, batch, index):
        self.log("score", [1.0, 4.0, 3.0, 2.0][self.current_epoch])

    def test_step(self, batch, index):
        pass


def saving_with(folder, *given, **options):
    return Job(
        folder, kind=Scored, max_epochs=4, enable_checkpointing=True, callbacks=[*given], **options
    )


def test_a_score_belongs_to_the_step_that_was_validated(tmp_path, caplog):
    job = Job(tmp_path, kind=Scored, max_epochs=4)
    keep = Keep(last=2, best=1, metric="score", mode="max")
    manager = job.managed(every=Every(count=5), keep=keep)
    assert numbers(manager) == [7, 14, 15]
    assert manager.best().metrics.keys() == {"score", "loss", "loss_step", "loss_epoch"}
    assert manager.checkpoints()[1].metrics.keys() == {"loss", "loss_step"}
    assert not codes(caplog)

    job.trainer.test(job.module, DataLoader(Noisy()), ckpt_path="best", verbose=False)
    assert_same(dict(job.module.state_dict()), dict(torch.load(manager.best().path)["model"]))


def test_a_score_that_is_never_logged_is_named_once(tmp_path, caplog):
    Job(tmp_path).managed(keep=Keep(best=1, metric="accuracy"))
    assert codes(caplog) == ["no-score"]


def test_every_best_saves_only_records(tmp_path, caplog):
    job = Job(tmp_path, kind=Scored, max_epochs=4)
    manager = job.managed(every=Every(best=True), keep=Keep(metric="score", mode="max"))
    assert numbers(manager) == [3, 7, 15]
    assert not codes(caplog)


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, [11, 15]),
        ({"save_top_k": -1, "every_n_train_steps": 5, "save_last": True}, [4, 9, 14, 15]),
        ({"monitor": "score", "mode": "max"}, [7, 11, 15]),
    ],
    ids=str,
)
def test_a_model_checkpoint_says_where_and_when_to_save_and_what_to_keep(tmp_path, settings, kept):
    callback = callbacks.ModelCheckpoint(tmp_path / "run", **settings)
    job = saving_with(tmp_path, callback)
    with manage(job.trainer):
        job.fit()
    assert sorted(files_in(tmp_path)) == sorted(f"run/checkpoint-{n}.pth" for n in kept)
    best = 7 if "monitor" in settings else 15
    assert callback.best_model_path == str(tmp_path / f"run/checkpoint-{best}.pth")


def test_one_that_saves_weights_alone_goes_on_writing_lightnings_files(tmp_path):
    callback = callbacks.ModelCheckpoint(tmp_path / "weights", save_weights_only=True)
    job = saving_with(tmp_path, callback)
    with manage(job.trainer) as manager:
        job.fit()
    assert manager.checkpoints()[-1].path == str(tmp_path / "checkpoints/checkpoint-15.pth")
    loaded = Scored.load_from_checkpoint(callback.best_model_path)
    assert_same(loaded.state_dict(), job.module.state_dict())


def test_the_policy_applies(tmp_path):
    start = Module()
    ckptmgr.save({"model": start.state_dict()}, tmp_path / "start.pth")
    job = Job(tmp_path / "run", kind=partial(Module, lr=0.0), max_epochs=1)
    stats = []
    manager = manage(
        job.trainer,
        tmp_path / "run",
        init_from=tmp_path / "start.pth",
        mirror=tmp_path / "mirror",
        state={"notes": {"seen": 1}},
        on_stats=stats.append,
        export={"formats": ["safetensors"]},
    )
    job.fit()
    artifact = manager.finish()["safetensors"]
    assert_same(job.module.state_dict(), start.state_dict())
    saved = torch.load(tmp_path / "mirror/checkpoint-3.pth")
    assert saved["notes"] == {"seen": 1}
    assert saved["args"]["lr"] == 0.0
    assert [each.number for each in stats] == [3]
    assert ckptmgr.load_weights(Module(), artifact.path).loaded


class Unfreezing(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


class PartlyFrozen(Module):
    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], 0.05)


class Measured(Module):
    def __init__(self):
        from torchmetrics import MeanMetric

        super().__init__()
        self.mean = MeanMetric()

    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        self.mean(loss.detach())
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        return loss


@pytest.mark.parametrize(
    "options",
    [
        {"kind": PartlyFrozen, "callbacks": lambda: [Unfreezing()]},
        {"kind": Measured},
        {"callbacks": lambda: [callbacks.StochasticWeightAveraging(0.1, swa_epoch_start=2)]},
    ],
    ids=["unfreezing", "torchmetrics", "SWA"],
)
def test_what_training_builds_up_comes_back(tmp_path, caplog, options):
    build = partial(Job, tmp_path, **options)
    assert_same(broken(build, [2, 6, 8, 10]), build().fit().outcome())
    assert not codes(caplog)


def test_trial_runs_are_neither_saved_nor_resumed(tmp_path):
    job = Job(tmp_path / "run", max_epochs=1)
    with manage(job.trainer, tmp_path / "run", every=Every(count=1)) as manager:
        Tuner(job.trainer).lr_find(job.module, **job.data, num_training=5, update_attr=False)
        assert numbers(manager) == []
        job.fit()
    assert numbers(manager) == [0, 1, 2, 3]
    quick = Job(tmp_path / "run", fast_dev_run=True)
    assert quick.managed().resumed_from is None
    assert quick.trainer.global_step == 1
    assert len(list_checkpoints(tmp_path / "run")) == 4


def test_mistakes_are_named_at_once(tmp_path):
    trainer = Job(tmp_path).trainer
    with pytest.raises(CheckpointError, match="not a Module"):
        manage(Module())
    with pytest.raises(CheckpointError, match="drop optimizer="):
        manage(trainer, optimizer=object())
    with pytest.raises(match="stop_signals"):
        manage(trainer, stop_signals=["SIGNOTHING"])
    manage(trainer)
    with pytest.raises(CheckpointError, match="managed already"):
        manage(trainer)
