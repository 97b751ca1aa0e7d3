import hashlib
import logging
import os
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ckptmgr import CheckpointError, CheckpointManager, Keep
from ckptmgr.errors import WorldSizeError
from ckptmgr.storage import local
from tests.distributed.launch import launch, through_a_relay
from tests.helpers import Training, bits, counting, damage, numbers, run_python, seed_all, write_run
from tests.s3_server import free_port


def digest(module):
    return hashlib.sha256(b"".join(map(bits, module.parameters()))).hexdigest()


def train(rank, url, stop, keywords):
    training = Training(
        seed=rank + 10 * stop * keywords.pop("reseed"), wrap=DistributedDataParallel
    )
    with training.manager(url, **keywords) as manager:
        start = manager.resume()
        for step in range(start, stop):
            training.step()
            manager.save(step)
    return start, digest(training.model), digest(training.ema)


@pytest.mark.processes
@pytest.mark.parametrize(("store", "async_save"), [("local", False), ("s3", True)])
def test_a_resumed_ddp_run_equals_an_unbroken_one(tmp_path, request, store, async_save):
    url, options = request.getfixturevalue("s3") if store == "s3" else (tmp_path, None)
    keywords = {"storage_options": options, "async_save": async_save, "reseed": False}
    unbroken = launch(train, f"{url}/a", 5, keywords)
    launch(train, f"{url}/b", 2, keywords)
    resumed = launch(train, f"{url}/b", 5, keywords | {"reseed": True})
    assert resumed == [(2, *unbroken[0][1:])] * 2


def count_traffic(rank, root, relay):
    if relay:
        through_a_relay()
    traffic = {"preadv": 0, "pwritev": 0}

    def counted(call, *arguments):
        count = call(*arguments)
        traffic[call.__name__] += count
        return count

    os.preadv, os.pwritev = partial(counted, os.preadv), partial(counted, os.pwritev)
    tensor = torch.arange(20_000_000, dtype=torch.int32)
    manager = CheckpointManager(root / str(rank), state={"x": tensor})
    path = manager.save(0)
    tensor.zero_()
    assert manager.resume() == 1
    assert torch.equal(tensor, torch.arange(20_000_000, dtype=torch.int32))
    assert manager.resumed_from.path == path == f"{root}/0/checkpoint-0.pth"
    return [round(count / 80e6, 1) if count else None for count in traffic.values()]


@pytest.mark.processes
@pytest.mark.parametrize("relay", [False, True])
def test_only_rank_0_touches_the_folder_and_it_reads_the_file_once(tmp_path, relay):
    assert launch(count_traffic, tmp_path, relay, size=3) == [[1, 1], [None, None], [None, None]]
    assert os.listdir(tmp_path) == ["0"]


def own_state(rank, root):
    def draw():
        return random.random(), np.random.rand(), torch.rand(1).item()

    seed_all(rank)
    # More than the store takes in one piece.
    own = {"rank": rank, "big": torch.full((10 << 20,), rank).to(torch.float8_e5m2)}
    manager = CheckpointManager(root, rank_state={"own": own})
    manager.save(0, metrics={"loss": rank + 5} if rank == 0 else None)
    expected = draw()
    own.clear()
    manager.resume()
    assert draw() == expected
    assert own["rank"] == rank
    assert own["big"].float().mean() == rank
    return expected, manager.resumed_from.metrics


@pytest.mark.processes
def test_each_rank_gets_its_own_streams_and_state_back(tmp_path):
    first, second = launch(own_state, tmp_path)
    assert not set(first[0]) & set(second[0])
    assert first[1] == second[1] == {"loss": 5}

    manager = CheckpointManager(tmp_path, rank_state={"own": {}})
    with pytest.raises(WorldSizeError, match=r"by 2 ranks, and 1 resume.*skip=\['own'\]"):
        manager.resume()
    assert manager.resume(skip=["own"]) == 1


def resume_and_log(rank, root):
    messages = []
    logging.getLogger("ckptmgr").addFilter(lambda record: messages.append(record.msg))
    manager, box = counting(root)
    return manager.resume(), box["value"], messages


@pytest.mark.processes
def test_all_ranks_fall_back_together_and_only_rank_0_logs(tmp_path):
    write_run(tmp_path, [0, 1])
    damage(tmp_path, "checkpoint-1.pth")
    first, second = launch(resume_and_log, tmp_path)
    assert first[:2] == (1, 0)
    assert second == (1, 0, [])
    assert ["is damaged" in first[2][0], "saved by 1 ranks" in first[2][1]] == [True, True]


def groups(rank, root):
    pair = dist.new_group([1, 2])
    keywords = {"process_group": pair} if rank else {"solo": True}
    manager, box = counting(root / str(rank), **keywords)
    box["value"] = rank
    manager.save(7 if rank else 0)
    return manager.resume(), box["value"]


@pytest.mark.processes
def test_a_subgroup_and_a_solo_rank_work_side_by_side(tmp_path):
    assert launch(groups, tmp_path, size=3) == [(1, 0), (8, 1), (8, 2)]
    assert sorted(os.listdir(tmp_path)) == ["0", "1"]


def test_a_rank_without_a_process_group_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(CheckpointError, match="every rank would write"):
        CheckpointManager(tmp_path).save(0)
    CheckpointManager(tmp_path, solo=True).save(0)


def on_node(rank, root, shared=False, **keywords):
    os.environ["GROUP_RANK"] = str(node := rank // 2)
    return counting(root / str(0 if shared else node), write_on="node", **keywords)


def save_on_nodes(rank, root, steps, shared, async_save):
    manager, box = on_node(rank, root, shared, keep=Keep(last=2), async_save=async_save)
    start, found = manager.resume(), box["value"]
    for box["value"] in range(start, start + steps):
        manager.save(box["value"])
    manager.finish()
    return start, found, [(info.number, info.write_id) for info in manager.checkpoints()]


@pytest.mark.processes
@pytest.mark.parametrize("async_save", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_each_node_gets_the_same_checkpoints(tmp_path, shared, async_save):
    results = launch(save_on_nodes, tmp_path, 4, shared, async_save, size=3)
    assert results[0] == results[2]
    assert [number for number, _ in results[0][2]] == [2, 3]


@pytest.mark.processes
@pytest.mark.parametrize("loss", ["disk", "newest", "damage"])
def test_the_newest_good_copy_on_any_node_is_resumed(tmp_path, loss):
    launch(save_on_nodes, tmp_path, 2, False, False, size=3)
    if loss == "damage":
        damage(tmp_path / "0", "checkpoint-1.pth")
    for number in {"disk": [0, 1], "newest": [1], "damage": []}[loss]:
        (tmp_path / f"0/checkpoint-{number}.pth").unlink()
    results = launch(save_on_nodes, tmp_path, 1, False, False, size=3)
    assert [result[:2] for result in results] == [(2, 1)] * 3
    assert results[0][2][-1] == results[2][2][-1]


def roll_back_on_nodes(rank, root):
    return on_node(rank, root)[0].rollback(0)


@pytest.mark.processes
def test_a_node_that_missed_a_rollback_does_not_undo_it(tmp_path):
    launch(save_on_nodes, tmp_path, 2, False, False, size=3)
    assert launch(roll_back_on_nodes, tmp_path) == [1, 1]  # on the first node alone
    results = launch(save_on_nodes, tmp_path, 1, False, False, size=3)
    assert [result[:2] for result in results] == [(1, 0)] * 3
    assert results[0][2] == results[2][2]


def fail_on_second_node(rank, root, async_save):
    manager, _ = on_node(rank, root, keep=Keep(last=1), async_save=async_save)
    manager.save(0)
    manager.wait()
    commit = local._Upload.commit
    if rank == 2:
        local._Upload.commit = lambda *arguments, **keywords: 1 / 0
    with pytest.raises(CheckpointError, match="ZeroDivisionError"):
        (manager.save(1), manager.wait())
    after_failure = numbers(manager)
    dist.barrier()
    local._Upload.commit = commit
    manager.save(2)
    manager.close()
    return after_failure, numbers(manager)


@pytest.mark.processes
@pytest.mark.parametrize("async_save", [False, True])
def test_no_node_prunes_until_all_have_committed(tmp_path, async_save):
    results = launch(fail_on_second_node, tmp_path, async_save, size=3)
    assert results[0] == ([0, 1], [2])
    assert results[2] == ([0], [2])


HOSTS_THE_STORE = """
import sys, torch.distributed as dist, ckptmgr
manager = ckptmgr.CheckpointManager(sys.argv[1], async_save=True, every=ckptmgr.Every(count=2))
dist.init_process_group("gloo", sys.argv[2], rank=int(sys.argv[3]), world_size=2)
with manager:
    print([step for step in range(4) if manager.maybe_save(step)])
    dist.destroy_process_group()
"""


@pytest.mark.processes
def test_a_manager_may_outlast_its_group_and_rank_0_may_host_the_store(tmp_path):
    address = f"tcp://127.0.0.1:{free_port()}"
    with ThreadPoolExecutor() as pool:
        jobs = pool.map(lambda r: run_python(HOSTS_THE_STORE, tmp_path, address, r), range(2))
    assert [(job.returncode, job.stdout.splitlines()[-1]) for job in jobs] == [(0, "[1, 3]")] * 2
    assert len(os.listdir(tmp_path)) == 2


def first_draws(rank, root, seed):
    seed_all(seed)
    start, value, messages = resume_and_log(rank, root)
    return (start, value), (random.random(), np.random.rand(), torch.rand(1).item()), messages


@pytest.mark.processes
def test_new_ranks_get_streams_of_their_own_that_a_second_launch_repeats(tmp_path):
    write_run(tmp_path, [4])
    expected = random.random(), np.random.rand(), torch.rand(1).item()
    states, draws, messages = zip(*launch(first_draws, tmp_path, 1, size=3), strict=True)
    assert states == ((5, 4),) * 3
    assert draws[0] == expected
    assert len({draw for triple in draws for draw in triple}) == 9
    assert tuple(result[1] for result in launch(first_draws, tmp_path, 2, size=3)) == draws
    assert "Each new rank gets random streams of its own" in messages[0][0]
    assert "the world size was 1 and is 3" in messages[0][1]
