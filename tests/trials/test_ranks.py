"""Several ranks, of which any one is killed, fails a storage call, or gets a Ctrl-C."""

import errno
import itertools
import os
import random
import signal
import threading
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import ckptmgr
from ckptmgr import CheckpointError, CheckpointManager, Keep
from ckptmgr.distributed import rounds as rounds_module
from tests.distributed.launch import MODES, in_small_pieces, launch
from tests.trials import figure, rounds
from tests.trials.syscalls import intercept


class Job:
    """A replicated and a sharded tensor, which both hold the number of their checkpoint."""

    def __init__(self, root, mode, length=6000, **policy):
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        sharded = distribute_tensor(torch.zeros(length), mesh, [Shard(0)])
        self.tensors = [torch.zeros(length), sharded.to_local()]
        state = {"replicated": self.tensors[0], "sharded": sharded}
        self.manager = CheckpointManager(
            root, state=state, keep=Keep(last=1), **MODES[mode], **policy
        )

    def fill(self, value):
        for tensor in self.tensors:
            tensor.fill_(value)

    def resume(self):
        self.fill(-1)
        last = self.manager.resume() - 1
        assert torch.cat(self.tensors).unique().tolist() == [last]
        return last


def train_until_one_dies(rank, root, mode, async_save, victim, delay_s):
    job = Job(root, mode, 2_500_000, async_save=async_save, timeout=30)
    resumed = durable = job.resume()
    job.manager._coordinator.timeout_s = 1
    if rank == victim:
        threading.Timer(delay_s, os.kill, (os.getpid(), signal.SIGKILL)).start()
    with suppress(CheckpointError):
        for number in itertools.count(resumed + 1):
            job.fill(number)
            job.manager.save(number)
            durable = max(durable, number - async_save)
    return resumed, durable


@pytest.mark.parametrize("mode", ["all", "sharded"])
def test_no_kill_of_any_rank_loses_the_run(tmp_path, mode):
    rng, kills, durable = random.Random(0), rounds(2, 36), -1
    for index in range(kills):
        arguments = tmp_path, mode, index % 2 == 1, index % 3, rng.uniform(0.05, 0.6)
        results = launch(train_until_one_dies, *arguments, size=3, survivors=2)
        assert results[0][0] >= durable
        durable = max(reached for _, reached in results)
    last = ckptmgr.list_checkpoints(tmp_path)[-1]
    assert last.number >= durable
    assert ckptmgr.load(last.path)["sharded"].unique().tolist() == [last.number]
    figure(f"kills of one of 3 ranks, {mode}: {kills}, {last.number + 1} checkpoints, 0 lost")


class Saboteur:
    """Strikes at the Nth storage call; a Ctrl-C also at any use of the store or of a collective."""

    def __init__(self, fault):
        self.fault, self.countdown, self.has_struck = fault, None, False
        intercept(
            SimpleNamespace(setattr=setattr), lambda name, call, *_: (self.pass_by(), call())[1]
        )
        if fault == "ctrl-c":
            for owner, name in (
                (rounds_module.Round, "_key"),
                (dist, "all_reduce"),
                (dist, "broadcast"),
            ):
                setattr(owner, name, self.watching(getattr(owner, name)))

    def watching(self, call):
        return lambda *arguments: (self.pass_by(), call(*arguments))[1]

    def pass_by(self):
        if self.countdown is not None and next(self.countdown) == 0:
            self.has_struck = True
            if self.fault == "error":
                raise OSError(errno.EIO, "Input/output error")
            os.kill(os.getpid(), signal.SIGINT)

    def attempt(self, call):
        """Tell whether a call succeeded on every rank. Outside it, a Ctrl-C is ignored."""
        has_succeeded = False
        with suppress(CheckpointError, KeyboardInterrupt):
            try:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                call()
                has_succeeded = True
            finally:
                signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        return all(on_each_rank(has_succeeded))


def on_each_rank(value):
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values


def strike_everywhere(rank, root, mode, fault, stride):
    in_small_pieces()
    rounds_module._INTERRUPT_SPREAD_S = 0
    saboteur, numbers, strikes = Saboteur(fault), itertools.count(), 0
    victims = [{0}, {1}, {0, 1}][: 2 + (fault == "ctrl-c")]
    for case, (async_save, victim) in enumerate(itertools.product([False, True], victims)):
        job = Job(root, mode, async_save=async_save, timeout=20)
        job.resume()
        for nth in itertools.count(case % stride, stride):
            job.fill(durable := next(numbers))
            job.manager.save(durable)
            job.manager.wait()
            job.fill(number := next(numbers))
            saboteur.has_struck = False
            saboteur.countdown = itertools.count(nth, -1) if rank in victim else None
            is_accepted = saboteur.attempt(lambda j=job, n=number: j.manager.save(n))
            is_durable = saboteur.attempt(job.manager.wait) and is_accepted
            saboteur.attempt(job.manager.resume)
            saboteur.countdown = None
            with suppress(CheckpointError):  # a background failure that nobody has heard of yet
                job.manager.wait()
            is_owed = is_durable or (is_accepted and fault == "ctrl-c")
            assert job.resume() in ([number] if is_owed else [durable, number])
            if not any(on_each_rank(saboteur.has_struck)):
                break
            strikes += 1
        job.manager.close()
    return strikes


@pytest.mark.parametrize("fault", ["error", "ctrl-c"])
@pytest.mark.parametrize("mode", MODES)
def test_a_fault_at_any_point_on_any_rank_loses_nothing_that_was_accepted(tmp_path, mode, fault):
    stride = rounds(11 if fault == "error" else 37, 1)
    strikes, _ = launch(strike_everywhere, tmp_path, mode, fault, stride, limit_s=rounds(240, 3000))
    assert strikes > 3
    figure(f"{fault} on 2 ranks, {mode}: {strikes} points, 0 lost")
