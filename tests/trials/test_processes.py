"""Real processes that are killed, or race each other."""

import itertools
import random
import time
from contextlib import suppress

import pytest

import ckptmgr
from ckptmgr import ConflictError, Keep
from tests.distributed.launch import CONTEXT
from tests.helpers import counting
from tests.s3_server import MINIO
from tests.trials import figure, rounds

pytestmark = pytest.mark.slow


def train_until_killed(directory, async_save, pipe):
    acknowledge = lambda stats: pipe.send(stats.number)  # noqa: E731
    policy = {"keep": Keep(last=1), "async_save": async_save, "on_stats": acknowledge}
    manager, box = counting(directory, 2_500_000, **policy)
    start = manager.resume()
    pipe.send(start - 1)
    for step in itertools.count(start):
        box["payload"].fill_(step)
        manager.save(step)


def test_no_kill_loses_the_run(tmp_path):
    rng, kills, mid_write = random.Random(0), rounds(20, 200), 0
    acknowledged = -1
    for index in range(kills):
        ours, theirs = CONTEXT.Pipe()
        job = CONTEXT.Process(target=train_until_killed, args=(tmp_path, index % 2 == 0, theirs))
        job.start()
        theirs.close()
        try:
            assert ours.recv() >= acknowledged
            time.sleep(rng.uniform(0, 0.12))
        finally:
            job.kill()
            job.join()
        assert job.exitcode == -9
        with suppress(EOFError):
            while True:
                acknowledged = ours.recv()
        manager, box = counting(tmp_path, 2_500_000)
        last = manager.resume() - 1
        assert last >= acknowledged
        assert last < 0 or box["payload"].unique().tolist() == [last]
        mid_write += any(path.stat().st_size for path in tmp_path.glob(".*.tmp"))
    manager, _ = counting(tmp_path, 2_500_000, keep=Keep(last=1))
    manager.save(number := manager.resume())
    assert [p.name for p in tmp_path.iterdir() if p.stat().st_size] == [f"checkpoint-{number}.pth"]
    assert min(number, mid_write) > 0
    figure(f"kills: {kills}, {mid_write} with a file half written, {number} checkpoints, 0 lost")


def race(name, url, options, races, barrier, results):
    manager, box = counting(url, storage_options=options)
    box_sizes = itertools.cycle([10, 2_500_000])
    for number in range(races):
        assert manager.resume() == number
        box["value"], box["payload"] = name, box["payload"].new_zeros(next(box_sizes))
        barrier.wait(60)
        try:
            manager.save(number)
            results.put((number, name))
        except ConflictError:
            results.put((number, None))
        barrier.wait(60)


@pytest.mark.parametrize("store", ["local", "s3"])
def test_of_two_racing_jobs_one_commits_and_the_other_is_told(tmp_path, request, store):
    if store == "s3" and not MINIO:
        pytest.skip("moto's conditional writes are not atomic")
    url, options = request.getfixturevalue("s3") if store == "s3" else (tmp_path, {})
    races, barrier, results = rounds(10, 100), CONTEXT.Barrier(2), CONTEXT.Queue()
    jobs = [
        CONTEXT.Process(target=race, args=(name, url, options, races, barrier, results))
        for name in "ab"
    ]
    try:
        for job in jobs:
            job.start()
        outcomes = [results.get(timeout=120) for _ in range(2 * races)]
    finally:
        for job in jobs:
            job.kill()
            job.join()
    winners = sorted(outcome for outcome in outcomes if outcome[1])
    assert [number for number, _ in winners] == list(range(races))
    for number, name in winners:
        data = ckptmgr.load(f"{url}/checkpoint-{number}.pth", storage_options=options)
        assert data["box"]["value"] == name
    figure(f"races: {races} on {store}, a won {[name for _, name in winners].count('a')}")
