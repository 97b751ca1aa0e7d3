"""The work to get through a backlog grows in step with its length."""

import os
import sys
import threading
from collections import Counter
from contextlib import contextmanager

import pytest

from ckptmgr import ConflictError, Keep, add_metrics, follow, list_checkpoints
from ckptmgr.storage import local
from tests.helpers import counting, files_in, write_run

SHORT, LONG = 30, 120


@contextmanager
def counted():
    """Count the calls of Python functions on every thread, and the folders' listings."""
    counts = Counter()

    def note(frame, event, argument):
        if event == "call" and "/ckptmgr/" in frame.f_code.co_filename:
            counts["calls"] += 1
            counts["listings"] += frame.f_code.co_name in ("items", "file_names")

    threading.setprofile(note)
    sys.setprofile(note)
    try:
        yield counts
    finally:
        sys.setprofile(None)
        threading.setprofile(None)


@pytest.fixture(autouse=True)
def _no_syncs(monkeypatch):
    monkeypatch.setattr(local, "_sync", lambda fd: None)


def test_follow(tmp_path, monkeypatch):
    monkeypatch.setattr("ckptmgr.catalog.following._SHORTEST_USE_S", 1e9)
    costs = []
    for length in (SHORT, LONG):
        write_run(run := tmp_path / str(length), range(length), length=1)
        for info in list_checkpoints(run)[::2]:
            add_metrics(info, {"fid": 1})
        with counted() as counts:
            found = [info.number for info in follow(run, unscored="fid", timeout=0)]
        assert found == list(range(1, length, 2))
        costs.append(counts)
    assert costs[1]["listings"] <= costs[0]["listings"] + 1
    assert costs[1]["calls"] < 4.5 * costs[0]["calls"]


def test_follow_passes_over_what_went_or_was_scored_since_its_listing(disk, monkeypatch):
    manager = write_run(disk, range(SHORT), length=1)
    checkpoints = follow(disk, unscored="fid", timeout=0)
    assert next(checkpoints).number == 0
    os.unlink(disk / "checkpoint-1.pth")
    monkeypatch.setattr("ckptmgr.catalog.following._SHORTEST_USE_S", 0)  # evaluations are slow
    monkeypatch.setattr("ckptmgr.catalog.following._LISTING_SHARE", 1e9)
    assert next(checkpoints).number == 2
    add_metrics(disk / "checkpoint-3.pth", {"fid": 1})
    assert next(checkpoints).number == 4
    manager.save(manager.rollback(4))
    assert [info.write_id for info in checkpoints] == [manager.checkpoints()[-1].write_id]


@pytest.mark.slow
@pytest.mark.parametrize(
    "keywords",
    [{}, {"keep": Keep(last=2, every=1, best=1, metric="fid"), "sharded": True}],
    ids=["plain", "ranked shards"],
)
def test_a_mirrors_catch_up(tmp_path, keywords):
    costs = []
    for length in (SHORT, LONG):
        run, mirror = tmp_path / str(length), tmp_path / f"mirror-{length}"
        manager, _ = counting(run, 1, **keywords)
        for number in range(length):
            add_metrics(manager.save(number, metrics={"fid": 9}), {"fid": number})
            if number % 5 == 0:
                manager.save(number, name=f"stage-{number}")
        with counted() as counts, counting(run, 1, mirror=mirror, **keywords)[0] as manager:
            manager.save(manager.resume(), metrics={"fid": 9})
        assert files_in(mirror) == files_in(run)
        costs.append(counts)
    assert costs[1]["listings"] <= costs[0]["listings"] + 6  # the save races with the first upload
    assert costs[1]["calls"] < 4.5 * costs[0]["calls"]


def test_a_catch_up_stops_when_another_job_rolls_the_mirror_back(
    tmp_path, disk, mirror, monkeypatch
):
    write_run(disk, range(5))
    create = local.LocalFolder.create

    def roll_back_first(folder, name, size):
        if folder.locate(name) == f"{mirror}/checkpoint-2.pth":
            monkeypatch.setattr(local.LocalFolder, "create", create)
            with counting(mirror)[0] as other:
                other.save(other.rollback(0))
        return create(folder, name, size)

    monkeypatch.setattr(local.LocalFolder, "create", roll_back_first)
    manager, _ = counting(disk, mirror=mirror)
    manager.resume()
    with pytest.raises(ConflictError):
        manager.close()
    assert [info.number for info in list_checkpoints(mirror)] == [0, 1]
