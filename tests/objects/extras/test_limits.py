"""State that is restored and should not be is a fault too."""

import argparse
import logging
import subprocess
import sys
import threading
import time
import types
import uuid

import numpy as np
import pytest
import torch
from torch import nn, optim

import ckptmgr
from ckptmgr import CheckpointError, CheckpointManager, MismatchError, load_weights
from ckptmgr.testing import assert_exact_resume
from tests.helpers import codes, warned
from tests.objects.extras.runs import Counting, descend, extras_in, launch, training
from tests.objects.runs import X, net

pytestmark = pytest.mark.usefixtures("either_read")


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def saved_after(change, folder, model=None, **keywords):
    manager = CheckpointManager(folder, model=model, **keywords)
    manager.resume()
    change()
    return manager.save(0)


@pytest.mark.parametrize(
    "gain",
    [
        lambda model: setattr(model[0], "recompute", lambda: 0),
        lambda model: model[0].register_forward_hook(lambda *_: None),
        lambda model: setattr(model[0], "worker", threading.Thread()),
        lambda model: model[0].add_module("dropout", nn.Dropout()),
    ],
    ids=["function", "hook", "handle", "layer"],
)
def test_switches_stay_the_scripts_above_whatever_has_gained_code(tmp_path, caplog, gain):
    def change():
        gain(model)
        for part in (model, model[0], model[2]):
            part.is_on, part.count = True, 1

    path = saved_after(change, tmp_path, model := net())
    assert extras_in(path) == ["model.0.count", "model.2.count", "model.2.is_on", "model.count"]
    assert not caplog.text


def test_the_model_stays_the_bare_state_dict_and_weights_bring_no_extras(tmp_path):
    path = saved_after(lambda: saved(X), tmp_path / "run", saved := Counting())
    assert list(torch.load(path)["model"]) == ["weight", "bias"]
    load_weights(model := Counting(), path)
    CheckpointManager(tmp_path / "new", model=(warm := Counting()), init_from=path).resume()
    assert (model.calls, warm.calls) == (0, 0)


def test_what_has_not_changed_is_the_scripts(tmp_path, caplog):
    def build(rank):
        return Box(path=f"/scratch/{rank}", rank=rank, seen=0, options={"rank": rank, "epoch": 0})

    def change():
        saved.seen = saved.options["epoch"] = 5

    saved_after(change, tmp_path, state={"box": (saved := build(0))})
    CheckpointManager(tmp_path, state={"box": (box := build(1))}).resume()
    assert vars(box) == {**vars(build(1)), "seen": 5, "options": {"rank": 1, "epoch": 5}}
    assert not caplog.text


@pytest.mark.processes
def test_a_value_that_the_script_now_builds_otherwise_wins_once(tmp_path, caplog):
    def run(start, stop):
        model = Counting(start)
        launch(tmp_path, lambda: training(model), stop)
        return model.calls

    assert run(0, 2) == 2
    assert run(100, 3) == 101
    assert "model.calls was 0 and is 100" in caplog.text
    caplog.clear()
    assert run(100, 4) == 102
    assert not caplog.text
    CheckpointManager(tmp_path, **training(model := Counting(7))[0]).resume(settings="checkpoint")
    assert model.calls == 102
    assert codes(caplog) == ["settings-overwritten"]


@pytest.mark.processes
def test_the_script_may_change_the_rate_of_an_inner_optimizer(tmp_path, caplog):
    def run(rate, stop):
        agent = Box(optimizer=optim.Adam((model := net()).parameters(), rate))
        keywords = {"model": model, "state": {"agent": agent}}
        launch(tmp_path, lambda: (keywords, lambda n: descend(model, agent.optimizer)), stop)
        return agent.optimizer.param_groups[0]["lr"], agent.optimizer.state[model[0].bias]["step"]

    run(0.1, 2)
    assert run(0.5, 3) == (0.5, 3)
    assert "lr was 0.1 and is 0.5" in caplog.text
    caplog.clear()
    assert run(0.5, 4) == (0.5, 4)
    assert not caplog.text


def test_a_timer_is_built_anew_in_silence(tmp_path, caplog):
    saved = Box(since=time.time() - 9)
    saved_after(lambda: vars(saved).update(since=1.0), tmp_path, state={"timer": saved})
    CheckpointManager(tmp_path, state={"timer": (timer := Box(since=time.time()))}).resume()
    assert timer.since > 1
    assert not caplog.text


def test_what_an_objects_own_load_has_set_is_left_alone(tmp_path):
    class Restarting(Box):
        state_dict = dict

        def load_state_dict(self, state):
            self.warmup = 100

    saved = Restarting(warmup=0, steps=0)
    saved_after(lambda: vars(saved).update(warmup=3, steps=3), tmp_path, state={"x": saved})
    CheckpointManager(tmp_path, state={"x": (again := Restarting(warmup=0, steps=0))}).resume()
    assert vars(again) == {"warmup": 100, "steps": 3}


def test_what_a_state_dict_holds_is_not_stored_again(tmp_path):
    class Own(Box):
        def state_dict(self):
            return {"count": self.count, "a": self.rows, "b": torch.from_numpy(self.array)}

        load_state_dict = id

    def change():
        own.count, own.rows = 1, [1, 2]
        own.array += 1

    own = Own(count=0, rows=[], array=np.zeros(9))
    assert extras_in(saved_after(change, tmp_path, state={"own": own})) == []


def test_gradients_that_a_step_has_used_are_not_stored(tmp_path):
    keywords, step = training()
    path = saved_after(lambda: step(0), tmp_path / "a", **keywords)
    assert extras_in(path) == []
    del keywords["optimizer"]  # nothing then says that any step is to come
    path = saved_after(lambda: keywords["model"](X).sum().backward(), tmp_path / "b", **keywords)
    assert extras_in(path) == []


def test_bystanders_secrets_and_devices_are_not_stored(tmp_path, caplog, monkeypatch):
    class Samples(torch.utils.data.Dataset):
        pass

    class MetricLogger:
        pass

    monkeypatch.setitem(sys.modules, "tracker", types.ModuleType("tracker"))
    tracker = type("Run", (), {"__module__": "tracker"})()
    tracker.uploads = Box(thread=threading.Thread())
    args = argparse.Namespace()
    others = [Samples(), MetricLogger(), logging.Logger("own"), tracker, args]
    model = net()
    model.others = [*others, Box(strategy=Box(models=[model]))]
    model.login = {"user": "a", "password": "old"}

    def change():
        for each in model.others:
            each.count = 1
        model.api_key = model.login["password"] = "hunter2"
        model.url = "https://me:hunter2@example.com/data"
        model.sessions = [{"token": "hunter2", "n": 1}]
        model.device = torch.device("cpu")
        model.eval()

    path = saved_after(change, tmp_path, model, args=args)
    assert extras_in(path) == ["model.sessions"]
    with open(path, "rb") as file:
        assert b"hunter2" not in file.read()
    assert not caplog.text


def test_a_dataset_that_is_registered_is_entered(tmp_path):
    class Curriculum(torch.utils.data.Dataset):
        level = 0

    saved_after(
        lambda: vars(saved).update(level=2), tmp_path, state={"data": (saved := Curriculum())}
    )
    CheckpointManager(tmp_path, state={"data": (data := Curriculum())}).resume()
    assert data.level == 2


def test_a_buffer_that_was_moved_or_cast_has_not_changed(tmp_path):
    model = net()
    for size in (9, 400_000):
        model.register_buffer(f"table_{size}", torch.rand(size), persistent=False)
    assert extras_in(saved_after(model.bfloat16, tmp_path, model)) == []


def test_large_caches_are_left_out_with_what_describes_them(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("ckptmgr.objects.extras.saving._LAYERS_BYTES", 5000)

    def change():
        vars(model[0]).update(cache=torch.ones(1100), length=1100, is_cached=True, calls=1)
        model[2].small = torch.ones(1000)
        box.large = torch.ones(9000)

    model, box = net(), Box()
    path = saved_after(change, tmp_path / "a", model, state={"box": box})
    assert extras_in(path) == ["box.large", "model.0.calls", "model.2.small"]
    assert "model.0.cache is not" in warned(caplog, "extras-too-large")
    caplog.clear()
    path = saved_after(change, tmp_path / "b", model := net(), state={"memory": model[0]})
    assert "memory.cache" in extras_in(path)
    assert not caplog.text


def test_state_that_no_file_can_hold_is_named(tmp_path, caplog):
    def change():
        box.history.append(uuid.UUID(int=3))
        box.count = 1

    box = Box(history=[], count=0, batches=iter(range(9)))
    assert extras_in(saved_after(change, tmp_path, state={"box": box})) == ["box.count"]
    assert "box.history" in warned(caplog, "extra-not-saved")
    assert "batches" in warned(caplog, "iterator-not-saved")


def test_a_function_that_training_put_into_a_state_dict_is_refused(tmp_path):
    class Own(Box):
        load_state_dict = id

        def state_dict(self):
            return dict(vars(self))

    with pytest.raises(CheckpointError, match=r"Cannot save own\['shape'\]"):
        saved_after(
            lambda: vars(own).update(shape=max), tmp_path, state={"own": (own := Own(shape=min))}
        )


class Tripwire:
    runs = 0

    def __init__(self):
        self.count = 1

    def __setstate__(self, state):
        Tripwire.runs += 1

    def __setattr__(self, name, value):
        Tripwire.runs += 1
        vars(self)[name] = value


@pytest.mark.processes
@pytest.mark.parametrize("named", [Tripwire, subprocess.Popen, argparse.ArgumentParser, None])
def test_no_code_runs_and_only_the_holders_own_classes_are_rebuilt(tmp_path, monkeypatch, named):
    name = (named.__module__, named.__qualname__) if named else ("this", "Poem")
    monkeypatch.setattr("ckptmgr.objects.extras.encoding._name_of", lambda kind: name)
    saved_after(
        lambda: vars(saved).update(new=Tripwire()), tmp_path, state={"box": (saved := Box())}
    )
    Tripwire.runs = 0
    manager = CheckpointManager(tmp_path, state={"box": (box := Box())})
    if named is Tripwire:
        manager.resume()
        assert (type(box.new), box.new.count) == (Tripwire, 1)
    else:
        with pytest.raises(MismatchError, match=rf"box\.new .*{name[1]}"):
            manager.resume()
        assert not vars(box)
    assert not Tripwire.runs
    assert "this" not in sys.modules


def test_a_resume_that_is_refused_changes_no_extra_and_adds_no_group(tmp_path):
    def build(capacity):
        model = nn.Sequential(Counting(), nn.Linear(4, 4).requires_grad_(False))
        optimizer = optim.Adam(model[0].parameters())
        box = Box(rows=np.zeros(capacity), position=0)
        return model, optimizer, box, {"optimizer": optimizer, "state": {"box": box}}

    def change():
        optimizer.add_param_group({"params": model[1].requires_grad_().parameters()})
        descend(model, optimizer)
        box.rows[8] = box.position = 9

    model, optimizer, box, keywords = build(9)
    saved_after(change, tmp_path, model, **keywords)
    model, optimizer, box, keywords = build(5)
    manager = CheckpointManager(tmp_path, model=model, **keywords)
    with pytest.raises(MismatchError, match=r"box\.rows .*\(9,\).*\(5,\).*skip=\['box'\]"):
        manager.resume()
    assert (model[0].calls, len(optimizer.param_groups), box.position) == (0, 1, 0)
    assert not model[1].weight.requires_grad
    manager.resume(skip=["box"])
    assert (model[0].calls, len(optimizer.param_groups), box.position) == (1, 2, 0)


def test_a_layers_cache_of_another_size_stays_the_scripts(tmp_path, caplog):
    def build(size):
        (model := net())[0].cache, model[0].used = torch.zeros(size), 0
        return model

    def change():
        model[0].cache += 1
        model[0].used = 9

    saved_after(change, tmp_path, model := build(9))
    CheckpointManager(tmp_path, model=(model := build(5))).resume()
    assert (model[0].used, model[0].cache.tolist()) == (0, [0] * 5)
    assert "model.0.cache" in warned(caplog, "extras-not-restored")


@pytest.mark.processes
def test_a_resume_from_another_run_lists_the_extras(tmp_path, caplog):
    launch(tmp_path / "parent", lambda: training(Counting()), 2)
    manager = CheckpointManager(tmp_path / "fork", **training(Counting())[0])
    manager.save(manager.resume(tmp_path / "parent"))
    assert "model.calls" in warned(caplog, "extras-of-another-run")
    caplog.clear()
    CheckpointManager(tmp_path / "fork", **training(Counting())[0]).resume(tmp_path / "parent")
    assert "extras-of-another-run" not in codes(caplog)


def excludable(value):
    model = nn.Sequential(Counting(), nn.BatchNorm1d(4))
    model[1].register_buffer("cache", torch.full((value,), value))
    box = {"kept": value, "deep": {"lock": threading.Lock(), "kept": value}}
    return {"model": model, "state": {"box": box}}


PATTERNS = ["model.*.cache", "model.0.calls", "model.1.running_*", "box.deep.lock"]


@pytest.mark.parametrize("skip_frozen", [False, True])
def test_excluded_keys_and_extras_are_neither_saved_nor_restored(tmp_path, caplog, skip_frozen):
    saved, again = excludable(1), excludable(2)
    policy = {"exclude": PATTERNS, "skip_frozen": skip_frozen}
    path = saved_after(lambda: saved["model"](X), tmp_path, **saved, **policy)
    file = torch.load(path)
    assert list(file["model"]) == [
        "0.weight",
        "0.bias",
        "1.weight",
        "1.bias",
        "1.num_batches_tracked",
    ]
    assert file["box"] == {"kept": 1, "deep": {"kept": 1}}
    assert extras_in(path) == []
    lock = again["state"]["box"]["deep"]["lock"]
    CheckpointManager(tmp_path, **again, **policy).resume()
    assert again["state"]["box"] == {"kept": 1, "deep": {"lock": lock, "kept": 1}}
    first, norm = again["model"]
    assert (norm.cache.tolist(), norm.running_mean.any(), norm.num_batches_tracked) == (
        [2, 2],
        False,
        1,
    )
    assert torch.equal(first.weight, saved["model"][0].weight)
    assert not caplog.text


def test_exclude_applies_to_a_file_that_was_saved_without_it(tmp_path):
    saved, again = excludable(1)["model"], excludable(2)["model"]
    saved_after(lambda: saved(X), tmp_path, saved)
    config = {"directory": tmp_path, "exclude": "model.1.cache, model.0.call?"}
    CheckpointManager.from_config(config, model=again).resume()
    assert (again[0].calls, again[1].cache.tolist(), again[1].num_batches_tracked) == (0, [2, 2], 1)


@pytest.mark.parametrize(("pattern", "advice"), [("cache*", "begins with"), ("model", "all of")])
def test_a_pattern_that_can_name_nothing_or_everything_is_refused(tmp_path, pattern, advice):
    with pytest.raises(CheckpointError, match=advice):
        CheckpointManager(tmp_path, model=net(), exclude=[pattern])


def test_the_self_test_looks_where_the_manager_looks(tmp_path):
    class Private(Counting):
        _drift = 0.0

        def forward(self, inputs):
            self._drift += 1
            self._clock = time.perf_counter()
            return super().forward(inputs)

    def build(folder):
        model, other = Private(), Private()
        manager = ckptmgr.CheckpointManager(folder, model=model, exclude="model._clock")
        return {"model": model, "other": other, "manager": manager}

    def forgetting(objects, n):
        objects["other"]._drift += 1

    assert_exact_resume(build, lambda objects, n: objects["model"](X))
    with pytest.raises(AssertionError, match=r"did not restore other\._drift"):
        assert_exact_resume(build, forgetting)
