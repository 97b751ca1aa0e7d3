"""The layouts of scripts that cannot be installed, written here as they write them."""

import os
import shutil
from argparse import Namespace

import numpy as np
import pytest
import torch

from ckptmgr import CheckpointManager, DamagedError, Keep, MismatchError
from tests.formats import writers
from tests.helpers import Training, assert_same, codes, warned


@pytest.fixture
def saved():
    (training := Training()).step(3)
    return training


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def mae_style(training, epoch):
    optimizer = training.optimizer.state_dict()
    optimizer["param_groups"][0]["lr"] = np.float64(optimizer["param_groups"][0]["lr"])
    return {
        "model": training.model.state_dict(),
        "epoch": epoch,
        "args": Namespace(lr=np.float64(0.1)),
        "scaler": training.scaler.state_dict(),
        "optimizer": optimizer,
        "loss_balancer": {"weight": torch.full((1, 1), 5.0)},
        "model_ema": training.ema.module.state_dict(),
    }


def plain(training, directory, **keywords):
    return training.manager(directory, state=None, **keywords)


@pytest.mark.parametrize("save", writers.PICKLED)
def test_a_4m_folder_carries_on_and_its_script_resumes_from_ours(tmp_path, caplog, saved, save):
    for epoch in (9, 10):
        save(mae_style(saved, epoch), tmp_path / f"checkpoint-{epoch}.pth")
    new, balancer = Training(seed=1), torch.nn.Linear(1, 1, bias=False)
    manager = plain(new, tmp_path, loss_balancer=balancer, keep=Keep(last=2))
    assert manager.resume() == 11
    assert "for scheduler, which its writer" in warned(caplog, "never-saved")
    assert "no-random-streams" in codes(caplog)
    assert_same(new.ema.module.state_dict(), saved.ema.module.state_dict())
    for part in (0, 1, 3):
        assert_same(new.state()[part], saved.state()[part])
    assert balancer.weight.item() == 5
    manager.save(11)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-10.pth", "checkpoint-11.pth"]

    script, data = Training(seed=2), torch.load(tmp_path / "checkpoint-11.pth", map_location="cpu")
    script.model.load_state_dict(data["model"])
    script.optimizer.load_state_dict(data["optimizer"])
    script.ema.module.load_state_dict(data["model_ema"])
    assert_same(script.state()[:2], saved.state()[:2])
    assert data["epoch"] + 1 == 12
    assert data["loss_balancer"]["weight"].item() == 5


@pytest.mark.parametrize("save", [torch.save, writers.save_legacy])
def test_a_torn_newest_file_falls_back(tmp_path, caplog, saved, save):
    for epoch in (0, 1):
        save(mae_style(saved, epoch), path := tmp_path / f"checkpoint-{epoch}.pth")
    os.truncate(path, path.stat().st_size - 100)
    manager = plain(Training(), tmp_path)
    assert manager.resume() == 1
    assert "cut short" in warned(caplog, "damaged-checkpoint")
    manager.save(1)
    assert len(list(tmp_path.glob("damaged-*/checkpoint-1.pth"))) == 1


def test_one_of_our_files_that_was_zipped_again_resumes_exactly(tmp_path, saved):
    writers.rezip(saved.manager(tmp_path).save(4, metrics={"m": 1}))
    manager = (new := Training(seed=1)).manager(tmp_path)
    assert manager.resume() == 5
    assert manager.resumed_from.metrics == {"m": 1}
    assert_same(new.state(), saved.state())


def test_torchvision_has_a_scheduler_and_an_averaged_model(tmp_path, saved):
    keys = ("model", "optimizer", "lr_scheduler", "scaler", "model_ema")
    torch.save(dict(zip(keys, saved.state(), strict=False), epoch=6), tmp_path / "model_6.pth")
    new = Training(seed=1)
    assert plain(new, tmp_path / "run").resume(tmp_path / "model_6.pth") == 7
    assert_same(new.state()[:5], saved.state()[:5])


@pytest.mark.parametrize(("version", "start"), [({"version": 2}, 5), ({"version": 1}, 4), ({}, 4)])
def test_timm_counts_by_its_version(tmp_path, saved, version, start):
    model, optimizer, _, scaler = saved.state()[:4]
    data = {"epoch": 4, "arch": "x", "state_dict": model, "optimizer": optimizer, **version}
    data |= {"amp_scaler": scaler, "state_dict_ema": saved.ema.module.state_dict()}
    torch.save(data, path := tmp_path / "last.pth.tar")
    new = Training(seed=1)
    assert plain(new, tmp_path).resume(path) == start
    assert_same([new.state()[part] for part in (0, 1, 3)], [model, optimizer, scaler])
    assert_same(new.ema.module.state_dict(), data["state_dict_ema"])


@pytest.mark.parametrize("iteration", [0, 2000])
def test_nanogpt_goes_on_at_its_iteration(tmp_path, caplog, saved, iteration):
    model, optimizer = saved.state()[:2]
    data = {"model": prefixed("_orig_mod.", model), "optimizer": optimizer, "iter_num": iteration}
    torch.save(data | {"best_val_loss": torch.tensor(1.0), "config": {}}, tmp_path / "ckpt.pt")
    manager = plain(new := Training(seed=1), tmp_path / "run", model_ema=None)
    assert manager.resume(tmp_path) == iteration
    assert_same(new.state()[:2], [model, optimizer])
    assert "scheduler, scaler, which nanoGPT" in warned(caplog, "never-saved")
    manager.save(iteration)


def test_an_optimizer_keyed_by_name_gets_the_bare_models_names(tmp_path, saved):
    names = [f"module.{name}" for name, _ in saved.model.named_parameters()]
    model, optimizer = saved.state()[:2]
    by_name = {
        "state": {names[index]: state for index, state in optimizer["state"].items()},
        "param_groups": [optimizer["param_groups"][0] | {"params": names}],
    }
    data = {"model": prefixed("module.", model), "optimizer": by_name, "epoch": 0}
    torch.save(data, tmp_path / "checkpoint-0.pth")
    new = Training(seed=1)
    CheckpointManager(tmp_path, model=new.model, optimizer=new.optimizer).resume()
    assert_same(new.state()[:2], [model, optimizer])


def test_a_dcp_folder_gets_its_whole_number_keys_back(tmp_path, caplog, saved):
    def scheduler(training):
        return torch.optim.lr_scheduler.MultiStepLR(training.optimizer, [30])

    state = {"scheduler": scheduler(saved).state_dict(), "optim": saved.optimizer.state_dict()}
    writers.save_dcp({"app": state | {"model": saved.model.state_dict()}}, tmp_path / "step-40")
    new = Training(seed=1)
    objects = {"model": new.model, "optimizer": new.optimizer, "scheduler": scheduler(new)}
    assert CheckpointManager(tmp_path, **objects).resume(tmp_path / "step-40") == 40
    assert "finished steps" in warned(caplog, "guessed-n")
    assert_same(new.state()[1]["state"], saved.state()[1]["state"])
    assert objects["scheduler"].milestones == {30: 1}


@pytest.mark.parametrize("save", writers.ALL)
def test_weights_alone_point_to_init_from(tmp_path, saved, save):
    save(dict(saved.model.state_dict()), tmp_path / "a")
    before = (new := Training(seed=1)).state()
    for manager in (plain(new, tmp_path), CheckpointManager(tmp_path, model=new.model)):
        with pytest.raises(MismatchError, match="Found no .*init_from="):
            manager.resume(tmp_path / "a")
    assert_same(new.state(), before)


def test_what_only_one_side_has_is_reported(tmp_path, caplog, saved):
    data = mae_style(saved, 0)
    torch.save(data | {"model_ema": None}, tmp_path / "checkpoint-0.pth")
    with pytest.raises(MismatchError, match="no state for model_ema"):
        plain(Training(), tmp_path).resume()
    caplog.clear()
    plain(Training(), tmp_path).resume(allow_missing=["model_ema", "scheduler"])
    assert "loss_balancer" in warned(caplog, "unregistered-object")
    assert "scheduler" not in caplog.text


@pytest.mark.processes
def test_a_requeue_goes_on_from_the_runs_own_newest(tmp_path, saved):
    (old := tmp_path / "old").mkdir()
    for epoch in (9, 10):
        torch.save(mae_style(saved, epoch), old / f"checkpoint-{epoch}.pth")

    def launch(source):
        manager = plain(Training(), tmp_path / "run")
        manager.save(start := manager.resume(source))
        return start

    assert [launch(old), launch(f"{old}/"), launch(old / "checkpoint-10.pth")] == [11, 12, 13]
    shutil.rmtree(old)
    assert [launch(old), launch(tmp_path / "run")] == [14, 15]
    assert plain(Training(), tmp_path / "fork").resume(tmp_path / "run") == 16


def test_a_new_run_beside_another_tools_files_warns(tmp_path, caplog):
    (tmp_path / "checkpoint-3.pth.tar").touch()
    assert plain(Training(), tmp_path).resume() == 0
    assert "checkpoint-3.pth.tar" in warned(caplog, "no-numbered-checkpoint")


def test_a_damaged_source_raises(tmp_path):
    (tmp_path / "a.ckpt").write_text("<html>")
    with pytest.raises(DamagedError, match="HTML"):
        plain(Training(), tmp_path / "run").resume(tmp_path / "a.ckpt")


def test_an_epoch_that_could_mean_either_draws_a_warning(tmp_path, caplog):
    model = torch.nn.Linear(1, 1)
    torch.save({"epoch": 9, "state_dict": model.state_dict()}, tmp_path / "old.pth")
    assert CheckpointManager(tmp_path / "new", model=model).resume(tmp_path / "old.pth") == 9
    assert "the one to come" in warned(caplog, "guessed-n")
