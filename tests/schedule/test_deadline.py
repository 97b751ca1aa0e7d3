"""`deadline=`, on a clock that moves only when a test or a commit moves it."""

from datetime import UTC, datetime

import pytest
import torch
import torch.distributed as dist

from ckptmgr import CheckpointConfig, CheckpointError
from ckptmgr.saving import saver
from ckptmgr.schedule import stopping
from ckptmgr.storage import local
from tests.distributed.launch import launch
from tests.helpers import counting, numbers

START = 2_000_000_000


class Clock:
    def __init__(self, patch, commit_s):
        self.now, commit = START, local._Upload.commit

        def slow(upload, **keywords):
            self.now += commit_s(upload._path)
            commit(upload, **keywords)

        patch(local._Upload, "commit", slow)
        patch(stopping, "time", self.read)
        patch(stopping, "monotonic", self.read)
        patch(saver, "perf_counter", self.read)

    def read(self):
        return self.now


def train(clock, manager, unit_s, call="maybe_save"):
    for number in range(manager.resume(), 10_000):
        clock.now += unit_s(number)
        getattr(manager, call)(number)
        if manager.should_stop:
            break
    manager.close()
    return number


@pytest.mark.parametrize("call", ["maybe_save", "save"])
@pytest.mark.parametrize(("unit_s", "save_s"), [(10, 100), (700, 5), (300, 300)])
def test_the_last_save_ends_before_the_deadline_and_not_long_before(
    tmp_path, monkeypatch, call, unit_s, save_s
):
    clock = Clock(monkeypatch.setattr, lambda path: save_s)
    manager, _ = counting(tmp_path, deadline=START + 3600)
    last = train(clock, manager, lambda number: unit_s, call)
    assert numbers(manager)[-1] == last
    assert 0 < START + 3600 - clock.now < 1.25 * (unit_s + save_s) + 30


def test_one_early_save_times_the_cost(tmp_path, monkeypatch):
    clock = Clock(monkeypatch.setattr, lambda path: 100)
    manager, _ = counting(tmp_path, deadline=START + 3600)
    last = train(clock, manager, lambda number: 10)
    assert numbers(manager) == [0, last]


def test_the_longest_unit_counts_but_not_the_warm_up(tmp_path, monkeypatch):
    clock = Clock(monkeypatch.setattr, lambda path: 1)
    manager, _ = counting(tmp_path, deadline=START + 3600)
    train(clock, manager, lambda number: {0: 1000, 50: 200}.get(number, 10))
    assert 200 < START + 3600 - clock.now < 300


def test_the_time_to_reach_the_mirror_counts(tmp_path, monkeypatch):
    clock = Clock(monkeypatch.setattr, lambda path: 500 if "/mirror/" in path else 1)
    monkeypatch.setattr("ckptmgr.catalog.mirror.monotonic", clock.read)
    monkeypatch.setattr("ckptmgr.catalog.mirror._STALL_S", 1e9)
    manager, _ = counting(tmp_path / "run", mirror=tmp_path / "mirror", deadline=START + 3600)
    manager.save(0)
    manager.wait()
    manager.save(1)
    manager.wait()
    last = train(clock, manager, lambda number: 10)
    assert (tmp_path / f"mirror/checkpoint-{last}.pth").exists()
    assert clock.now < START + 3600


def test_a_deadline_that_has_passed_stops_at_the_first_call(tmp_path):
    manager, _ = counting(tmp_path, deadline=1_500_000_000)
    assert manager.maybe_save(0)
    assert manager.should_stop


def on_different_clocks(rank, root):
    clock = Clock(setattr, lambda path: 1)
    manager, _ = counting(root, deadline=START + 1000)
    for number in range(100_000):
        dist.all_reduce(torch.ones(1))
        clock.now = START + (10**6 if rank else min(number, 990))
        manager.maybe_save(number)
        if manager.should_stop:
            return number
    return None


@pytest.mark.processes
def test_rank_0s_clock_stops_all_ranks_at_one_step(tmp_path):
    first, second = launch(on_different_clocks, tmp_path)
    assert first == second
    assert first > 900


@pytest.mark.parametrize(
    "given",
    [START, float(START), str(START), datetime.fromtimestamp(START, UTC), "2033-05-18T03:33:20Z"],
)
def test_each_way_to_give_it(given):
    assert CheckpointConfig(directory="run", deadline=given).deadline == START


@pytest.mark.parametrize("given", [None, ""])
def test_an_unset_variable_is_no_deadline(given):
    assert CheckpointConfig(directory="run", deadline=given).deadline is None


@pytest.mark.parametrize("given", [3600, "4h", True, START * 1000])
def test_a_duration_is_refused(given):
    with pytest.raises(CheckpointError, match="deadline"):
        CheckpointConfig(directory="run", deadline=given)
