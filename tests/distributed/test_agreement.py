"""Promise 8: ranks agree."""

import errno
import itertools
import os
import time

import pytest
import torch
import torch.distributed as dist

import ckptmgr.catalog.position
from ckptmgr import CheckpointError, Every, Keep, MismatchError, RankError, StorageError
from ckptmgr.distributed.channel import Channel
from ckptmgr.distributed.failures import Label
from ckptmgr.distributed.rounds import Patience, Replies
from tests.distributed.launch import launch
from tests.helpers import Training, assert_same, counting, numbers

pytestmark = pytest.mark.processes


def full_disk(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


def failures(rank, root):
    own, pwritev = {}, os.pwritev
    manager, _ = counting(root, rank_state={"own": own})
    os.pwritev = full_disk
    with pytest.raises(StorageError, match="No space left") as caught:
        manager.save(0)
    assert caught.value.errno == errno.ENOSPC
    os.pwritev = pwritev

    own["value"] = print if rank == 1 else 0
    with pytest.raises(CheckpointError, match=r"Cannot save own\['value'\]") as caught:
        manager.save(0)
    assert str(caught.value).startswith("On rank 1: ") == (rank == 0)
    own.clear()

    with pytest.raises(RankError, match=r"Rank 0 called save\(0\) while rank 1 called save\(1\)"):
        manager.save(rank)
    manager.save(0)
    return numbers(manager)


def test_a_failure_on_one_rank_raises_on_all_and_the_next_save_works(tmp_path):
    assert launch(failures, tmp_path) == [[0], [0]]


def other_policy(rank, root):
    with pytest.raises(RankError, match="'mirror': True.*'mirror': False.*same policy"):
        counting(root / "a", mirror=None if rank else root / "b")[0].resume()


def test_ranks_with_different_policies_are_told(tmp_path):
    launch(other_policy, tmp_path)


def mismatch_on_one(rank, root):
    training = Training(width=8 + rank)
    before = training.state()
    with pytest.raises(MismatchError, match="model does not fit"):
        training.manager(root).resume()
    assert_same(training.state(), before)


def test_a_mismatch_on_one_rank_changes_no_rank(tmp_path):
    (saved := Training()).step(2)
    saved.manager(tmp_path).save(1)
    launch(mismatch_on_one, tmp_path)


def background_failure(rank, root):
    manager, _ = counting(root, async_save=True)
    os.pwritev = full_disk
    manager.save(0)
    for step in range(1, 50_000):
        dist.all_reduce(torch.ones(1))
        try:
            manager.maybe_save(step)
        except StorageError:
            return step
    return None


def test_a_background_failure_raises_on_all_at_one_maybe_save(tmp_path):
    first, second = launch(background_failure, tmp_path)
    assert first == second is not None


def one_is_missing(rank, root, missing, how):
    manager, _ = counting(root, timeout=1)
    dist.barrier()
    if how != "from the start":
        manager.save(0)
    if rank == missing and how == "dies":
        os.kill(os.getpid(), 9)
    if rank != missing:
        with pytest.raises(
            RankError, match=rf"Rank {missing} did not arrive at save\(1\) within 1"
        ):
            manager.save(1)
    if how == "late":
        dist.barrier()
        if rank == missing:
            with pytest.raises(RankError):
                manager.save(1)
        dist.barrier()
        manager.save(2)
    return numbers(manager)


@pytest.mark.parametrize("missing", [0, 1])
@pytest.mark.parametrize(
    ("how", "saved"), [("from the start", []), ("dies", [0]), ("late", [0, 2])]
)
def test_a_rank_that_does_not_arrive_is_named(tmp_path, missing, how, saved):
    results = launch(one_is_missing, tmp_path, missing, how, survivors=2 - (how == "dies"))
    assert results[0] == saved


def slow_disk(rank, root):
    manager, _ = counting(root, timeout=1)
    fsync, delays = os.fsync, [3]
    os.fsync = lambda fd: (time.sleep(delays.pop() if delays else 0), fsync(fd))
    dist.barrier()
    manager.save(0)
    return numbers(manager)


def test_slow_work_alone_does_not_time_out(tmp_path):
    assert launch(slow_disk, tmp_path) == [[0], [0]]


def clocks(rank, root):
    now = 0
    ckptmgr.catalog.position.monotonic = lambda: now
    manager, _ = counting(root, every=Every(minutes=1))
    saves = []
    for step in itertools.count():
        if step % 3 == 0:  # in between, the ranks drift apart
            dist.all_reduce(torch.ones(1))
        time.sleep(0.002 * rank)
        now = step * 1000 if rank else step // 60 * 61  # only rank 0's clock may count
        if manager.maybe_save(step):
            saves.append(step)
        if len(saves) == 3:
            manager.close()
            return saves
    return None


def test_rank_0s_clock_decides_and_all_save_the_same_step(tmp_path):
    results = launch(clocks, tmp_path, size=3)
    assert results[0] == results[1] == results[2]
    periods = [step // 60 for step in results[0]]
    assert 0 < periods[0] < periods[1] < periods[2]


def quiet_steps(rank, root):
    manager, _ = counting(root, every=Every(count=1000, minutes=60), async_save=True)
    manager.maybe_save(0)
    if rank == 1:
        dist.barrier()  # so rank 0 must get through its steps alone
    saved = any(manager.maybe_save(step) for step in range(1, 900))
    if rank == 0:
        dist.barrier()
    return saved


def test_maybe_save_waits_for_no_rank_when_nothing_is_due(tmp_path):
    assert launch(quiet_steps, tmp_path) == [False, False]


def records(rank, root):
    manager, _ = counting(root, every=Every(best=True), keep=Keep(metric="loss"))
    scores = [[{"loss": 2}, {"loss": 3}, {"loss": 1}], [None, {"loss": 0}, None]][rank]
    return [manager.maybe_save(step, metrics=metrics) for step, metrics in enumerate(scores)]


def test_rank_0s_metrics_decide(tmp_path):
    assert launch(records, tmp_path) == [[True, False, True]] * 2


def relaunch(rank):
    store, counts = dist.distributed_c10d._get_process_group_store(dist.group.WORLD), []
    for attempt in range(2):
        channel, label, patience = (
            Channel(store, rank, 2),
            Label("call", "phase"),
            Patience(lambda: 30),
        )
        channel.connect(label, patience)
        for _ in range(2):
            with channel.attending(patience) as attendance:
                for _ in range(10):
                    one = channel.next_round(attendance, label)
                    received = one.hold((attempt, rank), None, Replies)
                    assert received.common == [(attempt, 0), (attempt, 1)]
            dist.barrier()
            counts.append(store.num_keys())
            dist.barrier()
    return counts


def test_rounds_leave_no_growing_trail_and_ignore_that_of_an_earlier_launch():
    counts = launch(relaunch)[0]
    assert counts[0] == counts[1]
    assert counts[2] == counts[3]
