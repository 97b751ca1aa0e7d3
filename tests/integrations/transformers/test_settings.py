import itertools
from functools import partial

import pytest
import torch
import transformers
from transformers import Trainer, TrainerCallback

from ckptmgr import CheckpointError, Every, Keep
from ckptmgr.integrations.transformers import manage
from tests.helpers import assert_same, codes, files_in, numbers, run_python
from tests.integrations.transformers.trainers import (
    broken,
    lora,
    outcome,
    train,
    trainer_for,
    weights,
)

pytestmark = pytest.mark.libraries

SCORES = [3.0, 1.0, 5.0, 2.0, 4.0, 0.5, 0.25, 0.75]
"""By step."""


def scored(folder, model=None, **arguments):
    parts = {"compute_metrics": lambda _: {"score": SCORES[trainer.state.global_step - 1]}}
    defaults = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "score"}
    trainer = trainer_for(folder, model, parts=parts, **defaults | arguments)
    return trainer


@pytest.mark.parametrize(
    "arguments",
    [
        {"save_steps": 3},
        {"save_steps": 0.5},
        {"save_strategy": "epoch"},
        {"save_strategy": "no"},
        {"save_strategy": "best"},
        {"save_strategy": "best", "greater_is_better": False},
        {"save_total_limit": 3, "metric_for_best_model": None},
        {"save_total_limit": 3},
        {"save_total_limit": 2, "greater_is_better": False},
    ],
    ids=str,
)
def test_the_steps_that_are_kept_are_those_that_trainer_keeps(tmp_path, arguments):
    scored(tmp_path / "own", **arguments).train()
    steps = sorted(int(path.name.split("-")[1]) for path in (tmp_path / "own").iterdir())
    assert numbers(train(scored(tmp_path / "ours", **arguments))) == [step - 1 for step in steps]


def test_the_clock_adds_no_saves_unless_every_says_so(tmp_path, monkeypatch):
    hours = itertools.count(step=3600)
    monkeypatch.setattr("ckptmgr.catalog.position.monotonic", lambda: next(hours))
    build = partial(trainer_for, max_steps=4, save_steps=4)
    assert numbers(train(build(tmp_path / "default"))) == [3]
    assert numbers(train(build(tmp_path / "timed"), every=Every(minutes=30))) == [0, 1, 2, 3]


def test_a_limit_of_one_keeps_the_best_and_the_newest(tmp_path):
    assert numbers(train(scored(tmp_path, save_total_limit=1))) == [2, 7]


def test_keep_and_every_apply_and_the_best_is_still_kept(tmp_path):
    trainer = scored(tmp_path, save_strategy="no", save_total_limit=5)
    assert numbers(train(trainer, keep=Keep(last=1), every=Every(count=3))) == [2, 5]


def test_a_checkpoint_has_its_steps_metrics(tmp_path):
    manager = train(trainer := scored(tmp_path))
    metrics = manager.checkpoints()[1].metrics
    assert metrics["eval_score"] == SCORES[1]
    assert metrics["loss"] == trainer.state.log_history[1]["loss"]
    assert trainer.state.best_model_checkpoint == manager.best().path


def test_callbacks_hear_of_each_save(tmp_path):
    class Listener(TrainerCallback):
        def on_save(self, args, state, control, **_):
            heard.append(state.global_step)

    heard = []
    train(trainer_for(tmp_path, save_steps=3, parts={"callbacks": [Listener()]}))
    assert heard == [3, 6, 8]


@pytest.mark.parametrize("model", [lambda: None, lora], ids=["whole", "lora"])
def test_the_best_model_is_loaded_at_the_end_after_a_restart(tmp_path, s3, model):
    def build():
        return scored(tmp_path, model(), load_best_model_at_end=True, save_total_limit=1)

    found = broken(build, [5], directory=s3.url, storage_options=s3.options, async_save=True)
    (reference := build()).train()
    assert_same(found, outcome(reference))


def test_the_best_model_may_be_in_a_trainers_own_folder(tmp_path):
    arguments = {"load_best_model_at_end": True, "lr_scheduler_type": "constant"}
    (first := scored(tmp_path, max_steps=4, **arguments)).train()
    train(second := scored(tmp_path, max_steps=8, **arguments))
    assert second.state.global_step == 8
    assert_same(weights(second), weights(first))


def test_the_best_model_is_found_in_a_folder_that_has_moved(tmp_path):
    train(scored(tmp_path / "old", load_best_model_at_end=True), crash_after=5)
    (tmp_path / "old").rename(tmp_path / "new")
    train(trainer := scored(tmp_path / "new", load_best_model_at_end=True))
    assert_same(weights(trainer), dict(torch.load(tmp_path / "new/checkpoint-2.pth")["model"]))


def test_finish_does_not_save_the_best_weights_as_the_last(tmp_path):
    trainer = scored(tmp_path, save_strategy="best", load_best_model_at_end=True)
    manager = manage(trainer)
    trainer.train()
    manager.finish()
    assert numbers(manager) == [0, 2]


def test_finish_saves_a_last_step_that_trainer_did_not(tmp_path):
    manager = manage(trainer := trainer_for(tmp_path, save_strategy="no"))
    trainer.train()
    manager.finish()
    assert numbers(manager) == [7]
    train(again := trainer_for(tmp_path, save_strategy="no"))
    assert_same(weights(again), weights(trainer))


def test_a_changed_argument_is_reported_and_an_unchanged_run_is_quiet(tmp_path, caplog):
    train(trainer_for(tmp_path), crash_after=2)
    train(trainer_for(tmp_path), crash_after=4)
    assert [record for record in caplog.records if record.name == "ckptmgr"] == []
    train(trainer_for(tmp_path, max_grad_norm=0.5))
    assert "args.max_grad_norm was 1.0 and is 0.5" in caplog.text


@pytest.mark.parametrize(
    ("setting", "value", "advice"),
    [
        ("push_to_hub", True, "hub_strategy='end'"),
        ("save_only_model", True, "Drop it"),
        ("enable_jit_checkpoint", True, "stop_signals"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(tmp_path, setting, value, advice):
    trainer = trainer_for(tmp_path)
    setattr(trainer.args, setting, value)  # afterwards, so that the Trainer does not act on it
    with pytest.raises(CheckpointError, match=f"{setting}=True.*{advice}"):
        manage(trainer)


def test_pushing_at_the_end_alone_is_allowed(tmp_path):
    trainer = trainer_for(tmp_path, hub_strategy="end")
    trainer.args.push_to_hub = True
    assert manage(trainer).checkpoints() == []


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"optimizer": object()}, "takes the optimizer from the Trainer"),
        ({"stop_signals": ["SIGKILL"]}, "not a signal that can be caught"),
        ({"keep": 3}, "expected a Keep"),
        ({"export": {"formats": ["onnx"]}}, "inputs is required"),
        ({"state": {"trainer_state": {}}}, "trainer_state"),
        ({"state": [1]}, "must map names to objects"),
    ],
)
def test_a_mistake_in_the_policy_is_reported_at_once_and_changes_nothing(tmp_path, policy, message):
    trainer = trainer_for(tmp_path, max_steps=1)
    with pytest.raises(CheckpointError, match=message):
        manage(trainer, **policy)
    assert numbers(train(trainer)) == [0]


def test_only_a_trainer_is_managed_and_only_once(tmp_path):
    with pytest.raises(CheckpointError, match="not a Linear"):
        manage(torch.nn.Linear(1, 1))
    manage(trainer := trainer_for(tmp_path))
    with pytest.raises(CheckpointError, match="managed already"):
        manage(trainer)


def test_a_search_is_refused(tmp_path):
    manage(trainer := trainer_for(tmp_path))
    with pytest.raises(CheckpointError, match="hyperparameter search"):
        trainer.train(trial={"learning_rate": 0.1})


@pytest.mark.parametrize("replacement", [None, lambda self, other: None], ids=["gone", "changed"])
def test_a_release_with_other_methods_is_refused_by_name(tmp_path, monkeypatch, replacement):
    trainer = trainer_for(tmp_path)
    monkeypatch.setattr(Trainer, "_run_epoch", replacement)
    with pytest.raises(
        CheckpointError, match=r"_run_epoch.*tested with transformers 5\."
    ) as caught:
        manage(trainer)
    assert transformers.__version__ in str(caught.value)


def test_an_override_that_will_not_be_called_draws_a_warning(tmp_path, caplog):
    class Hoarding(Trainer):
        def _save_checkpoint(self, model, trial):
            raise NotImplementedError

    train(trainer_for(tmp_path, kind=Hoarding, max_steps=1))
    assert codes(caplog) == ["trainer-override-ignored"]
    assert "Hoarding._save_checkpoint" in caplog.text
    assert list(files_in(tmp_path)) == ["checkpoint-0.pth"]


def test_other_trainers_are_left_alone(tmp_path):
    manage(trainer_for(tmp_path / "managed"))
    trainer_for(tmp_path / "other", max_steps=1).train()
    assert (tmp_path / "other/checkpoint-1/trainer_state.json").exists()


def test_the_package_loads_neither_transformers_nor_peft():
    code = "import sys, ckptmgr, ckptmgr.deploy; ckptmgr.CheckpointManager; print(*sys.modules)"
    loaded = set(run_python(code, check=True).stdout.split())
    assert loaded & {"transformers", "peft", "accelerate"} == set()
