import gc
import os
from argparse import Namespace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import ckptmgr
from ckptmgr import CheckpointError, CheckpointManager, Every, Keep, MismatchError, NotFoundError
from tests.helpers import Training, assert_same, codes, counting, numbers, warned, write_run


@pytest.mark.parametrize("async_save", [False, True])
def test_a_resumed_run_equals_an_unbroken_one(place, async_save, caplog):
    (unbroken := Training()).step(6)
    keywords = {"storage_options": place.options, "async_save": async_save, "keep": Keep(last=2)}
    for seed, stop in enumerate((2, 3, 6)):
        training = Training(seed)
        with training.manager(place.url, **keywords) as manager:
            for step in range(manager.resume(), stop):
                training.step()
                assert manager.save(step) == f"{place.url}/checkpoint-{step}.pth"
    assert_same(training.state(), unbroken.state())
    assert numbers(manager) == [4, 5]
    assert manager.resumed_from.number == 2
    assert caplog.text == ""


def test_the_file_has_the_layout_that_other_scripts_read(tmp_path):
    (saved := Training()).step(2)
    balancer = torch.nn.Linear(1, 1)
    data = torch.load(saved.manager(tmp_path, loss_balancer=balancer, args={"lr": 1}).save(1))
    assert set(data) == {
        *("model", "optimizer", "lr_scheduler", "scaler", "loss_balancer", "model_ema"),
        *("progress", "epoch", "args", "ckptmgr"),
    }
    script = Training(seed=1)
    script.model.load_state_dict(data["model"])
    script.optimizer.load_state_dict(data["optimizer"])
    script.scheduler.load_state_dict(data["lr_scheduler"])
    script.scaler.load_state_dict(data["scaler"])
    assert_same(script.state()[:4], saved.state()[:4])
    assert data["epoch"] == 1


def test_a_folder_from_plain_torch_save_resumes_and_goes_on(tmp_path, caplog):
    (saved := Training()).step(3)
    saved.optimizer.param_groups[0]["weight_decay"] = np.float64(0.01)
    keys = ("model", "optimizer", "lr_scheduler", "scaler")
    data = dict(zip(keys, saved.state(), strict=False))
    data |= {"model_ema": saved.ema.module.state_dict(), "args": Namespace(out=Path("x"))}
    torch.save(data | {"epoch": 2}, tmp_path / "checkpoint-002.pth")
    saved.optimizer.param_groups[0]["weight_decay"] = 0.01

    resumed = Training(seed=1)
    manager = resumed.manager(tmp_path, state=None, keep=Keep(last=1))
    assert manager.resume() == 3
    assert_same(resumed.state()[:4], saved.state()[:4])
    assert_same(resumed.ema.module.state_dict(), data["model_ema"])
    assert codes(caplog) == ["no-random-streams"]
    manager.save(3)
    assert os.listdir(tmp_path) == ["checkpoint-3.pth"]


def test_building_and_resuming_a_new_run_write_nothing(tmp_path):
    manager = Training().manager(tmp_path / "run")
    assert manager.resume("") == 0
    assert manager.resumed_from is None
    assert manager.checkpoints() == []
    manager.finish()
    assert not list(tmp_path.iterdir())


def test_only_exact_names_count_and_they_sort_by_number(tmp_path):
    write_run(tmp_path, [9, 10, 100])
    for name in ("checkpoint-best-120.pth", "checkpoint-130.pth.tmp", "checkpoint--1.pth"):
        (tmp_path / name).touch()
    os.utime(tmp_path / "checkpoint-100.pth", (0, 0))
    manager, box = counting(tmp_path)
    assert manager.resume() == 101
    assert box["value"] == 100
    assert numbers(manager) == [9, 10, 100]


def test_each_kind_of_source(tmp_path):
    infos = write_run(tmp_path, range(3)).checkpoints()
    manager, box = counting(tmp_path)
    for source in (1, np.int64(1), "1", infos[1], infos[1].path, Path(infos[1].path)):
        box["value"] = None
        assert manager.resume(source) == 2
        assert box["value"] == 1
        assert manager.resumed_from == infos[1]
    assert manager.resume(0) == 1
    with pytest.raises(NotFoundError, match="no checkpoint 7. It has checkpoint-2.pth, "):
        manager.resume(7)
    with pytest.raises(CheckpointError, match="Cannot resume from True"):
        manager.resume(True)


def test_weights_alone_and_a_renamed_file_are_refused(tmp_path):
    torch.save(Training().model.state_dict(), tmp_path / "weights.pth")
    with pytest.raises(MismatchError, match="Found no optimizer state"):
        Training().manager(tmp_path).resume(tmp_path / "weights.pth")
    write_run(tmp_path, [1])
    (tmp_path / "checkpoint-1.pth").rename(tmp_path / "checkpoint-5.pth")
    with pytest.raises(MismatchError, match="holds epoch 1, not 5"):
        counting(tmp_path)[0].resume()


def test_skip_and_allow_missing(tmp_path):
    (saved := Training()).step()
    saved.manager(tmp_path, scaler=None).save(0)
    manager = (resumed := Training(seed=1)).manager(tmp_path)
    with pytest.raises(MismatchError, match=r"no state for scaler.*allow_missing=\['scaler'\]"):
        manager.resume()
    with pytest.raises(CheckpointError, match="skip names optimiser"):
        manager.resume(skip=["optimiser"])
    assert manager.resume(skip="optimizer", allow_missing=["scaler"]) == 1
    assert_same(resumed.model.state_dict(), saved.model.state_dict())
    assert not resumed.optimizer.state


def test_state_that_the_script_no_longer_carries_draws_a_warning(tmp_path, caplog):
    Training().manager(tmp_path).save(0)
    Training().manager(tmp_path, model_ema=None).resume()
    assert "model_ema" in warned(caplog, "unregistered-object")


def test_a_named_checkpoint_is_replaced_but_never_pruned_or_auto_resumed(tmp_path):
    manager, box = counting(tmp_path, keep=Keep(last=1))
    for number, name in ((0, "best"), (1, None), (2, None), (3, "best")):
        box["value"] = number
        path = manager.save(number, name=name)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-2.pth", "checkpoint-best.pth"]
    assert manager.resume() == 3
    assert manager.resume(path) == 4
    assert box["value"] == 3
    manager.save(4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n": -1}, "N must be the 0-based index"),
        ({"n": 1.5}, "not 1.5"),
        ({"n": 1, "name": "12"}, "cannot name a checkpoint"),
        ({"n": 1, "name": "../x"}, "cannot name a checkpoint"),
        ({"n": 1, "metrics": 0.5}, "must map names to numbers"),
        ({"n": 1, "metrics": {"a": torch.zeros(2)}}, r"metrics\['a'\] is a Tensor"),
        ({"n": 1, "metrics": {"a": "0.5"}}, r"metrics\['a'\] is a str"),
    ],
)
def test_a_bad_save_is_refused_and_the_next_one_works(tmp_path, arguments, message):
    manager = write_run(tmp_path, [0], keep=Keep(last=1))
    with pytest.raises(CheckpointError, match=message):
        manager.save(**arguments)
    assert os.listdir(tmp_path) == ["checkpoint-0.pth"]
    manager.save(torch.tensor(1), metrics={"a": torch.tensor([0.5]), "b": np.float32(2), "c": None})
    assert manager.checkpoints()[0].metrics == {"a": 0.5, "b": 2.0}


def test_the_best_checkpoint_survives_a_restart(tmp_path, caplog):
    keep = Keep(last=1, best=1, metric="acc", mode="max")
    for scores in ([0.1, 0.9, 0.2], [0.5, float("nan"), 0.3]):
        manager = CheckpointManager(tmp_path, keep=keep)
        for number, score in enumerate(scores, manager.resume()):
            manager.save(number, metrics={"acc": score})
    assert numbers(manager) == [1, 5]
    assert manager.best().number == 1
    assert "'acc' is NaN" in caplog.text
    with pytest.raises(CheckpointError, match="needs a metric"):
        CheckpointManager(tmp_path).best()


def test_the_record_outlives_its_checkpoint_but_not_a_rollback(tmp_path):
    keywords = {"keep": Keep(last=2, metric="loss"), "every": Every(best=True)}
    manager = CheckpointManager(tmp_path, **keywords)
    for number, loss in enumerate([2, 8, 9]):
        manager.save(number, metrics={"loss": loss})
    manager = CheckpointManager(tmp_path, **keywords)
    assert manager.resume() == 3
    assert numbers(manager) == [1, 2]
    answers = [manager.maybe_save(n, metrics={"loss": x}) for n, x in ((3, 3), (4, 2), (5, 1))]
    assert answers == [False, False, True]
    manager.rollback(2)
    assert manager.maybe_save(3, metrics={"loss": 1.5})


def test_count_saves_at_or_after_each_multiple_across_a_resume(tmp_path):
    manager = CheckpointManager(tmp_path, every=Every(count=10))
    assert [n for n in range(0, 23, 4) if manager.maybe_save(n)] == [12, 20]
    assert [n for n in range(manager.resume(), 40) if manager.maybe_save(n)] == [29, 39]
    with pytest.raises(CheckpointError, match="N must rise"):
        manager.maybe_save(39)


def test_count_goes_on_from_an_outside_source(tmp_path):
    source = CheckpointManager(tmp_path / "a").save(41)
    manager = CheckpointManager(tmp_path / "b", every=Every(count=10))
    assert [n for n in range(manager.resume(source), 55) if manager.maybe_save(n)] == [49]


def test_minutes_count_from_the_last_save(tmp_path, monkeypatch):
    minute = 0
    monkeypatch.setattr(ckptmgr.catalog.position, "monotonic", lambda: minute * 60)
    manager = CheckpointManager(tmp_path, every=Every(minutes=3))
    for minute in range(10):
        (manager.save if minute == 4 else manager.maybe_save)(minute)
    assert numbers(manager) == [3, 4, 7]


@pytest.mark.parametrize("async_save", [False, True])
@pytest.mark.parametrize(("steps", "expected"), [(4, [1, 3]), (5, [1, 3, 4])])
def test_finish_saves_the_last_step_once_and_closes(tmp_path, async_save, steps, expected, caplog):
    caplog.set_level("INFO", "ckptmgr")
    with CheckpointManager(tmp_path, every=Every(count=2), async_save=async_save) as manager:
        for step in range(steps):
            manager.maybe_save(step, metrics={"step": step})
        manager.finish()
    assert [info.metrics["step"] for info in manager.checkpoints()] == expected
    assert caplog.text.count("Saved") == len(expected)
    with pytest.raises(CheckpointError, match="closed"):
        manager.save(9)


def test_a_resume_keeps_no_memory_beyond_the_restored_state(tmp_path):
    model = torch.nn.Linear(6000, 6000)  # 144 MB
    manager = CheckpointManager(tmp_path, model=model, state={"small": {"x": torch.zeros(3)}})
    manager.save(0)
    gc.collect()
    gc.disable()  # it must not wait for a collection
    try:
        before = psutil.Process().memory_info().rss
        manager.resume()
        assert psutil.Process().memory_info().rss - before < 30e6
    finally:
        gc.enable()
