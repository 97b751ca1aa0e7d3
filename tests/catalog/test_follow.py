import errno
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

import ckptmgr
from ckptmgr import CheckpointError, Keep, StorageError, add_metrics, follow
from ckptmgr.storage import local
from tests.helpers import REPO, codes, counting, numbers, write_run
from tests.s3_server import KEY, SECRET


@pytest.fixture
def between_polls(monkeypatch):
    """A list of things to do, one in each of the follower's pauses, on a clock of its own."""
    actions, clock = [], SimpleNamespace(now=0.0, monotonic=lambda: clock.now)

    def sleep(seconds):
        clock.now += max(seconds, 1e-6)
        if actions:
            actions.pop(0)()

    clock.sleep = sleep
    monkeypatch.setattr("ckptmgr.catalog.following.time", clock)
    return actions


def followed(directory, **options):
    return [info.number for info in follow(directory, **({"timeout": 60} | options))]


def test_it_waits_for_the_folder_and_yields_each_checkpoint_once(place, between_polls):
    manager, _ = counting(place.url, storage_options=place.options)
    between_polls += [lambda: [manager.save(n) for n in (2, 9, 10)], str, lambda: manager.save(11)]
    assert followed(place.url, storage_options=place.options, timeout=1) == [2, 9, 10, 11]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"timeout": 0}, [0, 4, 9]),
        ({"unscored": "fid"}, [0, 9]),
        ({"newest": True}, [9]),
        ({"until": 4, "timeout": None}, [0, 4]),
        ({"until": 6, "timeout": None}, [0, 4]),
        ({"until": 6, "newest": True, "timeout": None}, [4]),
        ({"until": 4, "unscored": "fid", "timeout": None}, [0]),
        ({"until": 4, "unscored": "fid", "newest": True, "timeout": None}, []),
    ],
)
def test_the_options(disk, between_polls, options, expected):
    add_metrics(write_run(disk, [0, 4, 9]).checkpoints()[1], {"fid": 1})
    between_polls += [lambda: pytest.fail("it waited")] * ("timeout" in options)
    assert followed(disk, **options) == expected


def test_it_passes_over_what_was_pruned_or_scored_during_an_evaluation(disk):
    manager = write_run(disk, range(4), keep=Keep(last=4))
    checkpoints = follow(disk, unscored="fid", timeout=0)
    next(checkpoints)
    add_metrics(disk / "checkpoint-2.pth", {"fid": 1})
    manager.save(4)
    manager.save(5)
    assert [info.number for info in checkpoints] == [3, 4, 5]


def test_a_prune_right_after_the_listing_does_not_end_it(disk, monkeypatch):
    manager, items, saves = write_run(disk, [0], keep=Keep(last=1)), local.LocalFolder.items, [1]

    def stale(folder):
        found = items(folder)
        if saves:
            manager.save(saves.pop())
        return found

    monkeypatch.setattr(local.LocalFolder, "items", stale)
    assert followed(disk, timeout=0) == [1]


def test_after_a_rollback_the_same_number_is_a_new_checkpoint(place, between_polls):
    manager = write_run(place.url, range(3), storage_options=place.options)
    between_polls.append(lambda: manager.save(manager.rollback(0)))
    assert followed(place.url, storage_options=place.options, timeout=1) == [0, 1, 2, 1]


def test_a_file_that_another_tool_is_writing_waits_until_it_is_whole(tmp_path, between_polls):
    write_run(tmp_path / "other", [0])
    data, path = (tmp_path / "other/checkpoint-0.pth").read_bytes(), tmp_path / "checkpoint-0.pth"
    path.write_bytes(data[:500])
    between_polls += [str, lambda: path.write_bytes(data)]
    assert [info.size for info in follow(tmp_path, until=0, timeout=60)] == [len(data)]


def test_an_outage_warns_once_and_loses_nothing(mirror, link, between_polls, caplog):
    write_run(mirror, [0, 1])
    link.is_down = True
    between_polls += [str, str, lambda: setattr(link, "is_down", False)]
    assert followed(mirror) == [0, 1]
    assert codes(caplog) == ["follow-outage"]


def test_a_read_that_fails_is_tried_again_in_order(disk, between_polls, monkeypatch):
    write_run(disk, [0, 1])
    open_file, failing = local.LocalFolder.open, {"checkpoint-0.pth"}

    def flaky(folder, name):
        if name in failing:
            raise StorageError("The link is down.", errno.EIO)
        return open_file(folder, name)

    monkeypatch.setattr(local.LocalFolder, "open", flaky)
    between_polls.append(failing.clear)
    assert followed(disk) == [0, 1]


def test_an_outage_that_outlasts_the_timeout_raises(mirror, link, between_polls):
    between_polls.append(lambda: setattr(link, "is_down", True))
    with pytest.raises(StorageError, match="The link is down"):
        followed(mirror)


def test_a_location_that_cannot_be_listed_from_the_start_raises(tmp_path, s3, between_polls):
    (tmp_path / "file").touch()
    for location in (tmp_path / "file", "s3://no-such-bucket/run"):
        with pytest.raises(StorageError, match="Cannot list"):
            followed(location, storage_options=s3.options, timeout=None)


def test_an_idle_poll_is_one_listing(disk, between_polls, monkeypatch):
    add_metrics(write_run(disk, range(3)).checkpoints()[0], {"fid": 1})
    calls = []

    def watch():
        for name in ("items", "open"):
            method = getattr(local.LocalFolder, name)
            spy = lambda *a, name=name, method=method: (calls.append(name), method(*a))[1]  # noqa: E731
            monkeypatch.setattr(local.LocalFolder, name, spy)

    between_polls += [watch, *[lambda: calls.append("pause")] * 2]
    followed(disk)
    assert calls[:5] == ["items", "pause", "items", "pause", "items"]


@pytest.mark.parametrize("options", [{"timeout": -1}, {"until": 1.5}, {"unscored": ["fid"]}])
def test_a_bad_option_is_refused_before_the_first_poll(disk, options):
    with pytest.raises(CheckpointError, match=next(iter(options))):
        follow(disk, **options)


@pytest.fixture(params=["local", "s3"])
def shared_run(request, tmp_path, monkeypatch):
    """A run that other processes reach as a shell does."""
    monkeypatch.setenv("PYTHONPATH", str(REPO))
    if request.param == "local":
        return str(tmp_path / "run")
    monkeypatch.setenv("AWS_ENDPOINT_URL", request.getfixturevalue("s3_endpoint"))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    return request.getfixturevalue("s3").url


@pytest.mark.processes
def test_scores_land_though_the_evaluator_is_three_times_slower(shared_run):
    code = """
import sys, ckptmgr
for info in ckptmgr.follow(sys.argv[1], unscored="fid", newest=True, until=12, timeout=120):
    print(info.number, flush=True)
    sys.stdin.readline()  # an evaluation takes until the trainer says so
    ckptmgr.add_metrics(info, {"fid": abs(info.number - 4)})
"""
    manager = write_run(shared_run, [0], keep=Keep(best=1, metric="fid", pending=4))
    pipes, taken = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}, []
    with subprocess.Popen([sys.executable, "-c", code, shared_run], **pipes) as evaluator:
        for line in evaluator.stdout:
            taken.append(number := int(line))
            for later in range(number + 1, min(number + 4, 13)):
                manager.save(later)
            evaluator.stdin.write(b"\n")
    manager.save(13)
    assert evaluator.returncode == 0
    assert taken == [0, 3, 6, 9, 12]
    assert numbers(manager) == [3, 10, 11, 13]


@pytest.mark.processes
@pytest.mark.sampled
def test_the_example_pair_trains_and_scores_in_two_processes(shared_run):
    def command(script):
        return [sys.executable, REPO / "examples" / script, shared_run, "--epochs", "6"]

    options = {
        "stdout": subprocess.PIPE,
        "text": True,
        "env": os.environ | {"OMP_NUM_THREADS": "1"},
    }
    with subprocess.Popen(command("evaluate.py"), **options) as evaluator:
        try:
            subprocess.run(command("train_scored_later.py"), check=True, **options)
            printed = evaluator.communicate(timeout=120)[0]
        finally:
            evaluator.kill()
    best = ckptmgr.find_checkpoint(shared_run, best="accuracy")
    assert printed.splitlines()[-1] == f"best: {best.path}"
    assert best.metrics["accuracy"] > 0.8
