import math
import os
import threading

import pytest
import torch

import ckptmgr
from ckptmgr import CheckpointError, CheckpointManager, Keep, NotFoundError, add_metrics
from ckptmgr.archive.metadata import Metadata, Ranking
from ckptmgr.catalog.listing import ranking_for
from ckptmgr.config import policy
from ckptmgr.storage import local, open_folder
from tests.helpers import codes, counting, files_in, numbers, run_python, write_run

FID = Keep(best=1, metric="fid", pending=1)


def metrics_in(directory, options=None):
    infos = ckptmgr.list_checkpoints(directory, storage_options=options)
    return {info.number: info.metrics for info in infos}


def test_scores_join_the_saved_ones_and_the_later_value_counts(place):
    manager, _ = counting(place.url, storage_options=place.options)
    path = manager.save(0, metrics={"loss": 1, "fid": 9})
    for metrics in ({"fid": 5, "val": {"top1": torch.tensor(0.5)}}, {"fid": math.inf}):
        add_metrics(path, metrics, storage_options=place.options)
    assert metrics_in(*place) == {0: {"loss": 1, "fid": math.inf, "val/top1": 0.5}}


def test_the_later_value_counts_though_its_clock_is_behind(disk, monkeypatch):
    (info,) = write_run(disk, [0]).checkpoints()
    add_metrics(info, {"fid": 1})
    monkeypatch.setattr("time.time_ns", lambda: 0)
    add_metrics(info, {"fid": 2})
    assert metrics_in(disk) == {0: {"fid": 2}}


def test_the_checkpoints_file_does_not_change(disk):
    (info,) = write_run(disk, [0]).checkpoints()
    before = files_in(disk)
    add_metrics(info, {"fid": 1})
    assert before.items() < files_in(disk).items()


def test_a_file_from_torch_save_can_be_scored(tmp_path):
    torch.save({"epoch": 3}, path := tmp_path / "checkpoint-3.pth")
    add_metrics(path, {"fid": 1})
    assert metrics_in(tmp_path) == {3: {"fid": 1}}


def test_evaluators_that_write_at_once_lose_nothing(place):
    (info,) = write_run(place.url, [0], storage_options=place.options).checkpoints()
    expected, start = {f"task{index}": index for index in range(6)}, threading.Barrier(6)

    def evaluate(name):
        start.wait()
        add_metrics(info, {name: expected[name]}, storage_options=place.options)

    threads = [threading.Thread(target=evaluate, args=[name]) for name in expected]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert metrics_in(*place) == {0: expected}


@pytest.mark.parametrize("sharded", [False, True])
def test_retention_waits_for_scores_and_deletes_them_with_their_checkpoint(place, sharded, caplog):
    keywords = {"storage_options": place.options}
    manager, _ = counting(place.url, keep=FID, sharded=sharded, **keywords)
    for number, fid in enumerate([5, 2, 7, 8]):
        add_metrics(manager.save(number), {"fid": fid}, **keywords)
    manager.save(4)
    left = {name.partition(".")[0] for name in open_folder(*place).sizes()}
    assert left == {"checkpoint-1", "checkpoint-4"}
    assert manager.best().number == 1
    assert caplog.text == ""


def test_a_resumed_trainer_keeps_the_best_that_was_scored_while_it_was_down(disk):
    first, _ = write_run(disk, [0, 1]).checkpoints()
    add_metrics(first, {"fid": 1})
    manager, _ = counting(disk, keep=FID)
    manager.save(manager.resume())
    assert numbers(manager) == [0, 2]


def test_a_score_that_comes_during_the_commit_saves_its_checkpoint(disk, monkeypatch):
    manager, link = write_run(disk, [0], keep=FID), os.link

    def score_first(*arguments):
        add_metrics(disk / "checkpoint-0.pth", {"fid": 1})
        link(*arguments)

    monkeypatch.setattr(os, "link", score_first)
    manager.save(1)
    assert numbers(manager) == [0, 1]


def test_a_pruned_checkpoint_cannot_be_scored(disk):
    manager = write_run(disk, [0], keep=Keep(last=1))
    (info,) = manager.checkpoints()
    manager.save(1)
    with pytest.raises(NotFoundError, match="pruned.*pending"):
        add_metrics(info, {"fid": 1})
    assert os.listdir(disk) == ["checkpoint-1.pth"]


def test_a_prune_during_the_write_leaves_nothing_behind(disk, monkeypatch):
    manager, create = write_run(disk, [0], keep=Keep(last=1)), local.LocalFolder.create

    def prune_first(folder, name, size):
        if name.endswith(".json"):
            manager.save(1)
        return create(folder, name, size)

    monkeypatch.setattr(local.LocalFolder, "create", prune_first)
    with pytest.raises(NotFoundError):
        add_metrics(disk / "checkpoint-0.pth", {"fid": 1})
    assert os.listdir(disk) == ["checkpoint-1.pth"]


def test_a_rollback_takes_the_scores_along_and_the_new_file_gets_none(disk):
    manager = write_run(disk, [0, 1])
    old = manager.checkpoints()[1]
    add_metrics(old, {"fid": 1})
    manager.save(manager.rollback(0))
    with pytest.raises(NotFoundError, match="is now another checkpoint"):
        add_metrics(old, {"fid": 2})
    assert metrics_in(disk) == {0: {}, 1: {}}
    assert metrics_in(next(disk.glob("set-aside-*"))) == {1: {"fid": 1}}


@pytest.mark.parametrize("name", [None, "best"])
def test_replacing_a_file_deletes_its_scores(disk, name):
    manager, _ = counting(disk)
    add_metrics(manager.save(0, name=name), {"fid": 1})
    manager.save(0, name=name)
    assert os.listdir(disk) == [f"checkpoint-{name or 0}.pth"]


def test_a_damaged_score_is_left_out_and_its_checkpoint_kept(disk, caplog):
    manager = write_run(disk, [0], keep=FID)
    add_metrics(disk / "checkpoint-0.pth", {"fid": 1})
    (file,) = disk.glob("*.json")
    file.write_text(file.read_text().replace("1", "9"))
    manager.save(1)
    assert metrics_in(disk) == {0: {}, 1: {}}
    assert set(codes(caplog)) == {"unreadable-scores"}
    assert file.name in caplog.text


@pytest.mark.parametrize("scored_in", ["disk", "mirror"])
def test_scores_in_either_location_count_in_both(tmp_path, disk, mirror, scored_in):
    manager = write_run(disk, [0], mirror=mirror, keep=FID)
    add_metrics(tmp_path / scored_in / "checkpoint-0.pth", {"fid": 1})
    assert manager.best().path == f"{disk}/checkpoint-0.pth"
    for number in (1, 2, 3):
        manager.save(number)
    manager.close()
    assert metrics_in(disk) == {0: {"fid": 1}, 3: {}}
    assert files_in(mirror) == files_in(disk)


@pytest.mark.parametrize("keep", [Keep(), FID])
def test_closing_mirrors_the_scores_of_the_last_checkpoint(disk, place, keep):
    manager = write_run(disk, [0], mirror=place.url, storage_options=place.options, keep=keep)
    add_metrics(disk / "checkpoint-0.pth", {"fid": 1})
    manager.close()
    assert metrics_in(*place) == {0: {"fid": 1}}


def test_a_resume_mirrors_the_scores_of_older_checkpoints(disk, mirror):
    write_run(disk, [0, 1], mirror=mirror).close()
    add_metrics(disk / "checkpoint-0.pth", {"fid": 1})
    with counting(disk, mirror=mirror)[0] as manager:
        manager.resume()
    assert files_in(mirror) == files_in(disk)


def test_an_outage_keeps_only_the_unscored_files_that_the_mirror_has(disk, mirror, link):
    manager = write_run(disk, [0], mirror=mirror, keep=FID)
    link.is_down = True
    for number in range(1, 5):
        manager.save(number)
    saved = {*metrics_in(disk)}
    link.is_down = False
    manager.close()
    assert 0 in saved
    assert len(saved) <= 3  # with the newest, and one that may have been on its way
    assert [*metrics_in(disk)] == [4]


def test_best_goes_by_the_rule_that_names_the_metric(disk):
    keep = [Keep(last=1), Keep(best=1, metric="loss"), Keep(best=1, metric="acc", mode="max")]
    manager, _ = counting(disk, keep=keep)
    for number, (loss, acc) in enumerate([(3, 9), (4, 1), (1, 2), (5, 3)]):
        manager.save(number, metrics={"loss": loss, "acc": acc})
    assert numbers(manager) == [0, 2, 3]
    assert manager.best().number == 2
    assert manager.best("acc").number == 0
    with pytest.raises(CheckpointError, match="No rule says whether a low or a high 'fid'"):
        manager.best("fid")


def test_average_takes_the_best_by_a_late_score(disk):
    model = torch.nn.Linear(1, 1, bias=False)
    manager = CheckpointManager(disk, model=model, keep=Keep(metric="fid", pending=1))
    for number, fid in enumerate([1, 9, 2, 8]):
        torch.nn.init.constant_(model.weight, number)
        add_metrics(manager.save(number), {"fid": fid})
    assert ckptmgr.average(disk, best=2)["weight"].item() == 1


@pytest.mark.processes
def test_finish_exports_the_best_by_a_late_score(disk):
    model = torch.nn.Linear(1, 1, bias=False)
    export = {"formats": ["safetensors"], "weights": "best", "inputs": torch.ones(2, 1)}
    manager = CheckpointManager(disk, model=model, keep=FID, export=export)
    for number, fid in enumerate([5, 1, 9]):
        torch.nn.init.constant_(model.weight, number)
        add_metrics(manager.save(number), {"fid": fid})
    assert ckptmgr.load(manager.finish()["safetensors"].path)["weight"].item() == 1


def test_find_checkpoint_gives_the_newest_or_the_best(place):
    keywords = {"storage_options": place.options}
    manager, _ = counting(place.url, keep=Keep(metric="acc", mode="max", pending=1), **keywords)
    for number, acc in [(2, 0.5), (9, 0.9), (10, 0.7)]:
        add_metrics(manager.save(number), {"acc": acc}, **keywords)
    assert ckptmgr.find_checkpoint(place.url, **keywords) == manager.checkpoints()[-1]
    assert ckptmgr.find_checkpoint(place.url, best="acc", **keywords).number == 9
    assert ckptmgr.find_checkpoint(place.url, best="acc", mode="min", **keywords).number == 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"best": "acc"}, CheckpointError, "does not rank by 'acc'. Say whether"),
        ({"best": "acx", "mode": "max"}, NotFoundError, "score for 'acx'. Its metrics: acc"),
        ({"best": "acc", "mode": "up"}, CheckpointError, "'min' or 'max'"),
        ({"best": True}, CheckpointError, "best must name a metric"),
        ({"mode": "max"}, CheckpointError, "mode needs a metric"),
    ],
)
def test_find_checkpoint_guesses_nothing(disk, options, error, message):
    counting(disk)[0].save(0, metrics={"acc": 1})
    with pytest.raises(error, match=message):
        ckptmgr.find_checkpoint(disk, **options)


def test_the_mode_of_any_rule_that_a_file_records_is_known():
    modes = policy.modes((FID, Keep(best=1, metric="acc", mode="max")))
    record = Metadata(ranking=Ranking(metric="fid", mode="min", record=None, modes=modes))
    assert ranking_for([record], "acc", None) == ("acc", "max")


def test_find_checkpoint_raises_for_an_empty_run(disk):
    with pytest.raises(NotFoundError, match="has no checkpoint"):
        ckptmgr.find_checkpoint(disk)


@pytest.mark.processes
def test_an_evaluator_needs_no_torch(disk):
    write_run(disk, [0])
    code = """
import sys, ckptmgr
for info in ckptmgr.follow(sys.argv[1], until=0):
    ckptmgr.add_metrics(info, {"fid": 1})
print(ckptmgr.find_checkpoint(sys.argv[1], best="fid", mode="min").number, "torch" in sys.modules)
"""
    assert run_python(code, disk).stdout == "0 False\n"


def test_a_run_stores_the_mode_of_each_of_its_rules(tmp_path):
    manager, _ = counting(tmp_path, keep=[FID, Keep(best=1, metric="acc", mode="max")])
    for number, accuracy in enumerate([0.9, 0.1]):
        manager.save(number, metrics={"fid": 2 - number, "acc": accuracy})
    assert ckptmgr.find_checkpoint(tmp_path, best="acc").number == 0
