import ast
import os
import re
import shutil
import signal
from functools import partial

import pytest
import torch
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback

from ckptmgr import CheckpointManager, ConflictError, Every, MismatchError, list_checkpoints
from ckptmgr.integrations.transformers import manage
from ckptmgr.integrations.transformers.progress import RankProgress
from tests.helpers import assert_same, codes, damage, files_in, numbers
from tests.integrations.transformers.trainers import (
    At,
    Crash,
    Stream,
    broken,
    crash,
    llama,
    lora,
    masking,
    outcome,
    rows,
    train,
    trainer_for,
    unbroken,
    weights,
)
from tests.trials import rounds

pytestmark = pytest.mark.libraries

MASKING = {"data_collator": masking}
RUNS = {
    "plain": {},
    "a collator that draws": {"parts": MASKING},
    "no accumulation": {"parts": MASKING, "gradient_accumulation_steps": 1, "max_steps": 8},
    "a stream that starts over": {"data": Stream(), "parts": MASKING, "max_steps": 8},
    "a sampler that draws": {"train_sampling_strategy": "group_by_length"},
    "evaluation by epoch": {"eval_strategy": "epoch", "eval_on_start": True},
    "evaluation by step": {"eval_strategy": "steps", "eval_steps": 3},
    "mixed precision": {"bf16": True},
    "a plateau scheduler": {
        "eval_strategy": "epoch",
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.9},
        "num_train_epochs": 3,
    },
}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_that_crashes_ends_as_an_unmanaged_one(tmp_path, name):
    build = partial(trainer_for, tmp_path, **RUNS[name])
    expected = unbroken(build())
    assert_same(broken(build, rounds([1, 4, 6], range(1, expected["steps"]))), expected)


def test_so_does_one_that_saves_by_epoch_on_s3(tmp_path, s3):
    build = partial(trainer_for, tmp_path, save_strategy="epoch", eval_strategy="epoch")
    policy = {"directory": s3.url, "storage_options": s3.options, "async_save": True}
    assert_same(broken(build, [5], **policy), unbroken(build()))
    assert [i.number for i in list_checkpoints(s3.url, storage_options=s3.options)] == [3, 7]
    assert files_in(tmp_path) == {}


@pytest.mark.parametrize("is_shuffled", [True, False])
def test_so_does_one_on_a_stream_from_datasets(tmp_path, is_shuffled):
    from datasets import Dataset

    def build():
        table = Dataset.from_list([{k: v.tolist() for k, v in row.items()} for row in rows()])
        stream = table.to_iterable_dataset(num_shards=3)
        if is_shuffled:  # then its own state lacks the buffer
            stream = stream.shuffle(seed=1, buffer_size=4)
        return trainer_for(tmp_path, data=stream, max_steps=9)

    assert_same(broken(build, [2, 4, 6]), unbroken(build()))


def test_so_does_one_whose_model_is_built_by_the_trainer(tmp_path):
    def build():
        args = trainer_for(tmp_path).args
        return Trainer(model_init=lambda: llama(), args=args, train_dataset=rows())

    assert_same(broken(build, [3]), unbroken(build()))


def test_a_subclass_keeps_its_own_way_to_skip_batches(tmp_path):
    class Skipping(Trainer):
        def get_resumed_dataloader(self, dataloader, num_batches):
            asked.append(num_batches)
            return super().get_resumed_dataloader(dataloader, num_batches)

    asked, build = [], partial(trainer_for, tmp_path, kind=Skipping)
    assert_same(broken(build, [3]), unbroken(build()))
    assert asked == [6]


@pytest.mark.parametrize("arguments", [{}, {"max_steps": 6}, {"save_strategy": "epoch"}], ids=str)
def test_a_finished_run_takes_no_further_step(tmp_path, arguments):
    build = partial(trainer_for, tmp_path, eval_strategy="epoch", **arguments)
    train(first := build())
    train(second := build())
    assert_same(outcome(second), outcome(first))


@pytest.mark.parametrize("data", [rows(), Stream(40)], ids=["rows", "stream"])
def test_a_finished_run_can_be_made_longer(tmp_path, data):
    build = partial(trainer_for, tmp_path, data=data, lr_scheduler_type="constant")
    train(build(max_steps=2, save_strategy="epoch"))
    train(longer := build(max_steps=6, save_strategy="epoch"))
    assert_same(weights(longer), unbroken(build(max_steps=6))["weights"])


def test_a_run_that_a_callback_cut_short_goes_on(tmp_path):
    class TimeLimit(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 2

    build = partial(trainer_for, tmp_path, save_strategy="epoch")
    train(build(parts={"callbacks": [TimeLimit()]}))
    assert_same(broken(build, []), unbroken(build()))


def test_early_stopping_keeps_its_count_and_its_decision(tmp_path):
    def build():
        stoppers.append(EarlyStoppingCallback(3, early_stopping_threshold=100))
        arguments = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
        return trainer_for(tmp_path, parts={"callbacks": stoppers[-1:]}, **arguments)

    stoppers = []
    expected = unbroken(build())
    assert expected["steps"] == 4
    assert_same(broken(build, [2, 3]), expected)
    assert stoppers[-1].early_stopping_patience_counter == 3
    assert_same(broken(build, []), expected)


@pytest.mark.parametrize("step", [1, 3], ids=["within an epoch", "in an epoch's last step"])
def test_a_stop_signal_saves_and_ends_training_without_the_best_model(tmp_path, caplog, step):
    def build():
        strategies = {"eval_strategy": "epoch", "save_strategy": "epoch"}
        return trainer_for(tmp_path, load_best_model_at_end=True, **strategies)

    stopped = build()
    stopped.add_callback(At(step, partial(os.kill, os.getpid(), signal.SIGTERM)))
    manager = train(stopped, stop_signals=["SIGTERM"], async_save=True)
    assert manager.should_stop
    assert numbers(manager) == [step]
    assert codes(caplog).count("training-unfinished") == 1
    assert f"step {step + 1} of 8" in caplog.text
    resumed = broken(build, [], stop_signals=["SIGTERM"])
    reference = build()
    reference.train()
    assert_same(resumed, outcome(reference))


def test_a_signal_from_before_training_stops_it_after_one_step(tmp_path):
    earlier = signal.getsignal(signal.SIGUSR1)
    with manage(trainer := trainer_for(tmp_path), stop_signals=["SIGUSR1"]) as manager:
        os.kill(os.getpid(), signal.SIGUSR1)
        trainer.train()
    assert manager.should_stop
    assert numbers(manager) == [0]
    assert signal.getsignal(signal.SIGUSR1) is earlier


@pytest.mark.filterwarnings("ignore:.*worker processes")
@pytest.mark.parametrize("persistent", [False, True])
def test_loader_workers_go_on_with_their_own_random_streams(tmp_path, persistent):
    workers = {"dataloader_num_workers": 2, "dataloader_persistent_workers": persistent}
    evaluation = {"eval_strategy": "steps", "eval_steps": 2}
    trainers = []

    def build():
        trainers.append(trainer_for(tmp_path, parts=MASKING, **workers, **evaluation))
        return trainers[-1]

    assert_same(broken(build, [3, 4], stop_signals=["SIGTERM"]), unbroken(build()))
    for trainer in trainers:  # left to the cycle collector, each worker would take 5 s to end
        for loader in trainer.accelerator._dataloaders:
            loader.base_dataloader._iterator = None


def test_no_sample_is_read_again(tmp_path):
    class Counting(list):
        def __getitem__(self, index):
            read.append(index)
            return super().__getitem__(index)

    read = []
    build = partial(trainer_for, tmp_path, data=Counting(rows()), num_train_epochs=1)
    train(build(), crash_after=2)
    trained_on = read[:8]
    read.clear()
    train(build())
    assert sorted(trained_on + read) == list(range(13))


def test_a_stopped_run_keeps_its_last_weights_though_earlier_ones_scored_better(tmp_path):
    arguments = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    scores = iter([1.0, 2.0, 3.0])
    parts = {"compute_metrics": lambda _: {"loss_like": next(scores)}}
    trainer = trainer_for(
        tmp_path,
        parts=parts,
        metric_for_best_model="loss_like",
        greater_is_better=False,
        **arguments,
    )
    trainer.add_callback(At(2, partial(os.kill, os.getpid(), signal.SIGTERM)))
    train(trainer, stop_signals=["SIGTERM"])
    assert_same(weights(trainer), dict(torch.load(tmp_path / "checkpoint-2.pth")["model"]))


def test_a_damaged_checkpoint_is_passed_over(tmp_path):
    build = partial(trainer_for, tmp_path)
    train(build(), crash_after=3)
    damage(tmp_path, "checkpoint-2.pth")
    manager = train(trainer := build())
    assert manager.resumed_from.number == 1
    assert_same(outcome(trainer), unbroken(build()))


def test_a_source_starts_the_run_and_is_ignored_after_that(tmp_path):
    train(trainer_for(tmp_path / "old"), crash_after=5)
    build, source = partial(trainer_for, tmp_path / "new"), tmp_path / "old/checkpoint-1.pth"
    assert train(build(), source=source, crash_after=4).resumed_from.number == 1
    manager = train(trainer := build(), source=source)
    assert manager.resumed_from.number == 3
    assert_same(outcome(trainer), unbroken(build()))


def test_true_as_the_source_needs_no_checkpoint(tmp_path):
    assert train(trainer_for(tmp_path), source=True).resumed_from is None


@pytest.mark.parametrize("is_mirrored", [False, True])
def test_false_as_the_source_refuses_a_run_until_it_is_restarted(tmp_path, is_mirrored):
    build = partial(trainer_for, tmp_path / "run", max_steps=2)
    policy = {"mirror": tmp_path / "mirror"} if is_mirrored else {}
    train(first := build(), source=False, **policy)
    if is_mirrored:  # as on a new machine
        shutil.rmtree(tmp_path / "run")
    before = files_in(tmp_path)
    with manage(trainer := build(), **policy) as manager:
        with pytest.raises(ConflictError, match=r"checkpoint-1\.pth.*restart\(\)"):
            trainer.train(resume_from_checkpoint=False)
        assert files_in(tmp_path) == before
        assert_same(weights(trainer), weights(build()))
        manager.restart()
        torch.manual_seed(trainer.args.seed)
        trainer.train(resume_from_checkpoint=False)
    assert manager.resumed_from is None
    assert_same(outcome(trainer), outcome(first))


def test_false_as_the_source_ignores_a_trainers_own_folders_but_not_init_from(tmp_path):
    trainer_for(tmp_path, max_steps=1).train()
    (start := llama(seed=1)).save_pretrained(tmp_path / "start")
    trainer = trainer_for(tmp_path, max_steps=1, learning_rate=0.0)
    assert train(trainer, source=False, init_from=tmp_path / "start").resumed_from is None
    assert_same(weights(trainer), dict(start.state_dict()))


def test_a_mismatch_in_a_ranks_own_state_is_raised_and_not_answered_by_dropping_it(
    tmp_path, monkeypatch
):
    def refuse(self, state):
        if state["batches"]:
            raise ValueError("it does not fit")

    train(trainer_for(tmp_path), crash_after=2)
    monkeypatch.setattr(RankProgress, "load_state_dict", refuse)
    with pytest.raises(MismatchError, match="trainer_rank.*it does not fit"):
        train(trainer_for(tmp_path))


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_trainers_own_folders_are_continued_and_never_pruned(tmp_path, caplog, elsewhere):
    arguments = {"eval_strategy": "steps", "eval_steps": 3, "save_steps": 3}
    build = partial(trainer_for, tmp_path / "out", metric_for_best_model="loss", **arguments)
    (reference := build()).train()
    (tmp_path / "out/checkpoint-8/trainer_state.json").unlink()  # as a kill would leave it
    before = files_in(tmp_path / "out")
    where = {"directory": tmp_path / "run", "source": True} if elsewhere else {}
    manager = train(trainer := build(save_total_limit=1), **where)
    assert manager.resumed_from.path == str(tmp_path / "out/checkpoint-6")
    assert "trainer-folder-unfinished" in codes(caplog)
    assert_same(weights(trainer), weights(reference))
    assert trainer.state.log_history[:3] == reference.state.log_history[:3]
    assert before.items() <= files_in(tmp_path / "out").items()
    assert train(build(), **where).resumed_from.number == 7


def test_another_batch_size_goes_on_as_trainer_would(tmp_path, caplog):
    train(trainer_for(tmp_path, max_steps=8), crash_after=3)
    train(trainer := trainer_for(tmp_path, max_steps=8, per_device_train_batch_size=4))
    assert trainer.state.global_step == 8
    assert trainer.state.epoch == 4
    assert codes(caplog).count("loader-changed") == 1


def test_the_advice_for_an_object_that_the_file_lacks_works(tmp_path):
    train(trainer_for(tmp_path), crash_after=3)
    with pytest.raises(MismatchError, match="has no state for extra;") as refusal:
        train(trainer_for(tmp_path), state={"extra": {}})
    advised = ast.literal_eval(re.search(r"allow_missing=(\[.*\])", str(refusal.value))[1])
    with manage(trainer := trainer_for(tmp_path), state={"extra": {}}) as manager:
        assert manager.resume(allow_missing=advised) == 3
        trainer.train()
    assert_same(outcome(trainer), unbroken(trainer_for(tmp_path)))


def test_the_manager_can_roll_back_before_training(tmp_path):
    train(trainer_for(tmp_path), crash_after=5)
    with manage(trainer := trainer_for(tmp_path), every=Every(count=100)) as manager:
        assert isinstance(manager, CheckpointManager)
        manager.rollback(1)
        trainer.train()
    assert manager.resumed_from.number == 1
    assert_same(outcome(trainer), unbroken(trainer_for(tmp_path)))


def test_lora_resumes_from_its_adapter_alone(tmp_path):
    def build():
        return trainer_for(tmp_path, lora(modules_to_save=["lm_head"]))

    assert_same(broken(build, [3, 5]), unbroken(build()))
    trained = {name for name, p in build().model.named_parameters() if p.requires_grad}
    assert torch.load(tmp_path / "checkpoint-7.pth")["model"].keys() == trained


def test_lora_refuses_another_base(tmp_path):
    train(trainer_for(tmp_path, lora()), crash_after=2)
    with pytest.raises(MismatchError, match="another base model"):
        train(trainer_for(tmp_path, lora(llama(seed=1))))


def test_lora_stores_its_base_if_told_to(tmp_path):
    train(trainer := trainer_for(tmp_path, lora(), max_steps=1), skip_frozen=False)
    assert torch.load(tmp_path / "checkpoint-0.pth")["model"].keys() == weights(trainer).keys()


def test_training_again_in_the_same_process_goes_on_from_the_last_checkpoint(tmp_path):
    trainer = trainer_for(tmp_path, save_steps=2)
    trainer.add_callback(interruption := At(5, crash))
    with manage(trainer) as manager:
        with pytest.raises(Crash):
            trainer.train()
        trainer.remove_callback(interruption)
        trainer.train()
    assert manager.resumed_from.number == 3
    assert_same(outcome(trainer), unbroken(trainer_for(tmp_path)))


def test_a_trainers_own_folder_with_only_an_adapter_is_continued(tmp_path):
    def build():
        return trainer_for(tmp_path, lora(modules_to_save=["lm_head"]), save_steps=3)

    (reference := build()).train()
    shutil.rmtree(tmp_path / "checkpoint-8")
    manager = train(trainer := build())
    assert manager.resumed_from.path == str(tmp_path / "checkpoint-6")
    assert_same(weights(trainer), weights(reference))


def logged_rates(trainer, after):
    history = [entry for entry in trainer.state.log_history if "learning_rate" in entry]
    return [entry["learning_rate"] for entry in history if entry["step"] > after]


def test_changed_arguments_win_unless_the_loaders_length_has_changed_too(tmp_path, caplog):
    def run(name, crash_after=None, settings=None, **changes):
        trainer = trainer_for(tmp_path / name, logging_steps=1, **{"max_steps": 4} | changes)
        if settings is None:
            train(trainer, crash_after=crash_after)
            return trainer
        with manage(trainer) as manager:
            manager.resume(settings=settings)
            trainer.train()
        return trainer

    longer = {"max_steps": 8, "learning_rate": 0.002}
    expected = run("unbroken", **longer)
    first = run("changed")
    run("changed", crash_after=6, **longer)
    assert logged_rates(run("changed", **longer), 4) == logged_rates(expected, 4)
    assert codes(caplog).count("settings-changed") == 1

    run("resized", crash_after=2)
    run("resized", crash_after=3, data=rows(20), **longer)
    assert codes(caplog).count("settings-overwritten") == 1
    resized = run("resized", settings="script", data=rows(20), **longer)
    assert logged_rates(resized, 0) == logged_rates(first, 0)[:3] + logged_rates(expected, 3)
