"""Whatever stops answering, a call ends within the timeout and names the cause."""

import os
import signal
import socket
import threading
import time
from functools import partial

import pytest
import torch.distributed as dist

from ckptmgr import Every, RankError
from ckptmgr.distributed import Coordinator, alarm, coordinator, hosts, keyvalues
from tests.distributed.launch import launch
from tests.helpers import counting, numbers

pytestmark = pytest.mark.processes


def meet_again(rank, store):
    size = dist.get_world_size()
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)


def count_calls(owner, name):
    calls, method = [], getattr(owner, name)
    setattr(owner, name, lambda *arguments: (calls.append(1), method(*arguments))[1])
    return calls


def wait_for_more(calls, more):
    enough = len(calls) + more
    while len(calls) < enough:
        time.sleep(0.01)


def on_a_file_store(rank, root):
    meet_again(rank, dist.FileStore(str(root / "store"), 2))
    polls = count_calls(keyvalues.KeyValues, "has_all")
    manager, _ = counting(root / "run", every=Every(minutes=1e-4), timeout=20)
    saves = []
    step = 0
    while len(saves) < 3:  # the barrier makes both ranks pledge the same call
        dist.barrier()
        time.sleep(0.15)
        if manager.maybe_save(step):
            saves.append(step)
        step += 1
    manager.close()

    idle, _ = counting(root / "idle", every=Every(minutes=60))
    idle.maybe_save(0)
    dist.barrier()
    size = (root / "store").stat().st_size
    wait_for_more(polls, 3)
    idle.maybe_save(1)
    growth = (root / "store").stat().st_size - size
    dist.barrier()
    idle.close()
    return saves, numbers(manager), growth


def test_timed_saves_work_over_a_file_store_and_an_idle_job_does_not_grow_it(tmp_path):
    first, second = launch(on_a_file_store, tmp_path)
    assert first == second
    saves, saved, growth = first
    assert saved == saves
    assert growth == 0


def freeze_the_host(rank, root):
    ports = [None]
    if rank == 0:
        listener = socket.create_server(("127.0.0.1", 0))
        address = listener.getsockname()
        options = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
        store = dist.TCPStore(*address, is_master=True, **options)
        ports = [store.port]
    dist.broadcast_object_list(ports)
    meet_again(rank, store if rank == 0 else dist.TCPStore("127.0.0.1", ports[0]))
    alarm.LEAVING_TIMEOUT_S = coordinator.LEAVING_TIMEOUT_S = 1
    every = Every(minutes=60)
    saving, _ = counting(root / "a", timeout=30)
    polling, _ = counting(root / "b", timeout=3, every=every)
    leaving, _ = counting(root / "c", timeout=600, every=every, async_save=True, sharded=True)
    watching = Coordinator(timeout_s=30)
    saving.save(0)
    polling.maybe_save(0)
    leaving.maybe_save(0)
    fsync, frozen = os.fsync, threading.Event()
    os.fsync = lambda fd: (frozen.wait(), fsync(fd))
    leaving.save(1)
    cause = rf"key-value store at .*:{ports[0]} has not answered rank 1"

    with watching.call("send()"):
        pids = [os.getpid()]
        dist.broadcast_object_list(pids)
        if rank == 0:
            threading.Event().wait()
        os.kill(pids[0], signal.SIGSTOP)
        frozen.set()
        with pytest.raises(ZeroDivisionError), leaving:
            raise ZeroDivisionError
        watching.timeout_s = 1
        with pytest.raises(RankError, match=cause):
            keep_running(watching.watchdog())
    saving._coordinator.timeout_s = 1
    with pytest.raises(RankError, match=cause + r" for 1 s, during save\(1\)"):
        saving.save(1)
    steps = iter(range(1, 10**6))
    with pytest.raises(RankError, match=cause + " for 3 s, during maybe_save"):
        keep_running(lambda: polling.maybe_save(next(steps)))


def keep_running(function):
    while True:
        function()
        time.sleep(0.02)


def test_every_wait_ends_when_the_host_of_the_key_value_store_freezes(tmp_path):
    launch(freeze_the_host, tmp_path, survivors=1, limit_s=90)


def die_in_a_transfer(rank, victim):
    ranks = Coordinator(timeout_s=60)
    with ranks.call("save(0)"), ranks.phase("snapshot"):
        pass
    background = ranks.background
    background.timeout_s = 2
    requests = count_calls(keyvalues.KeyValues, "_ask")
    dist.barrier()
    checks = []

    def wait_for_bytes():
        with background.call("the write"), background.phase("send"):
            if rank == victim:
                os.kill(os.getpid(), signal.SIGKILL)
            check = background.watchdog()
            keep_running(lambda: checks.extend(check() for _ in range(100)))

    with pytest.raises(
        RankError, match=f"Rank {victim} went silent .* the write.*'send'"
    ) as caught:
        wait_for_bytes()
    assert "solo" not in str(caught.value)
    assert len(requests) < len(checks) / 10

    # The next call hears of it, and must not wait out a timeout of its own.
    ranks.timeout_s = 600
    with (
        pytest.raises(RankError, match=f"Rank {victim} went silent"),
        ranks.call("save(1)"),
        ranks.phase("arrive"),
    ):
        raise caught.value


@pytest.mark.parametrize("victim", [0, 2])
def test_the_watchdog_of_every_rank_names_the_one_that_died(victim):
    launch(die_in_a_transfer, victim, size=3, survivors=2, limit_s=60)


def die_after_posting(rank):
    ranks = Coordinator(timeout_s=60)
    with ranks.call("save(0)"):
        ranks.timeout_s = 1 if rank == 0 else 600
        if rank == 2:
            keyvalues.KeyValues.get = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        with ranks.phase("write"):
            pass
        ranks.timeout_s = 600
        with (
            pytest.raises(RankError, match=r"Rank 2 went silent .* save\(0\).*'write'"),
            ranks.phase("commit"),
        ):
            pass


def test_a_rank_that_dies_while_it_waits_costs_one_timeout():
    launch(die_after_posting, size=3, survivors=2, limit_s=60)


def first_calls(rank):
    # As on torch 2.8, where sibling groups have one prefix.
    store = dist.distributed_c10d._get_process_group_store(dist.group.WORLD)
    dist.distributed_c10d._get_process_group_store = lambda group: store
    siblings = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    sets = count_calls(keyvalues.KeyValues, "set")
    ranks = Coordinator(siblings[rank // 2], timeout_s=20)

    def add_up():
        with ranks.call("add()"), ranks.phase("add") as phase:
            members = phase.reduce(rank, lambda by_rank: sorted(by_rank.values()))
        return members.value

    if rank % 2:  # both ranks 1 say hello before either rank 0 listens
        found = []
        thread = threading.Thread(target=lambda: found.append(add_up()))
        thread.start()
        while not sets:
            time.sleep(0.01)
        time.sleep(0.05)
        dist.barrier()
        thread.join()
    else:
        dist.barrier()
        found = [add_up()]
    assert found == [[0, 1] if rank < 2 else [2, 3]]

    everyone = Coordinator(timeout_s=2)
    dist.barrier()
    if rank != 3:
        with pytest.raises(RankError, match=r"^Rank 3 did not arrive.*solo=True"):
            everyone.call("save(0)").__enter__()
    dist.barrier()

    os.environ.pop("LOCAL_WORLD_SIZE", None)
    hosts.socket.gethostname = partial(str, "big" if rank else "small")
    everyone.timeout_s = 60
    with everyone.call("first()"):
        rounds = everyone.channel.rounds
    with everyone.call("second()"):
        assert everyone.channel.rounds == rounds
    return everyone.ranks_on_host, everyone.background.ranks_on_host


def test_a_first_call_finds_its_own_group_a_missing_rank_and_the_hosts():
    assert launch(first_calls, size=4) == [(1, 1), (3, 3), (3, 3), (3, 3)]
