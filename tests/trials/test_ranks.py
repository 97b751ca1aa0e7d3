"""Several ranks, of which any one is killed, fails a call or gets a Ctrl-C; or beside a prune."""

import errno
import itertools
import json
import os
import random
import signal
import threading
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from botocore.client import BaseClient
from click.testing import CliRunner
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import ckptmgr
from ckptmgr import CheckpointError, CheckpointManager, Keep
from ckptmgr.cli.commands import main
from ckptmgr.distributed import rounds as rounds_module
from ckptmgr.distributed import routes
from ckptmgr.storage import local
from ckptmgr.storage.s3 import client
from tests.conftest import Place
from tests.distributed.launch import CONTEXT, MODES, in_small_pieces, launch
from tests.trials import SOAK, figure, rounds
from tests.trials.syscalls import intercept

pytestmark = pytest.mark.slow


class Job:
    """A replicated tensor, a sharded one and one that differs by rank. All hold their N."""

    def __init__(self, root, mode, length=6000, **policy):
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        sharded = distribute_tensor(torch.zeros(length), mesh, [Shard(0)])
        self.tensors = [torch.zeros(length), sharded.to_local()]
        self.own = torch.zeros(length)
        state = {"replicated": self.tensors[0], "sharded": sharded, "own": self.own}
        policy = {"keep": Keep(last=1)} | MODES.get(mode, {"write_on": mode}) | policy
        self.manager = CheckpointManager(root, state=state, **policy)

    def fill(self, value):
        for tensor in self.tensors:
            tensor.fill_(value)
        self.own.fill_(value + dist.get_rank() / 4)

    def resume(self):
        self.fill(-1)
        last = self.manager.resume() - 1
        assert torch.cat(self.tensors).unique().tolist() == [last]
        assert self.own.unique().tolist() == [last + dist.get_rank() / 4]
        return last


@pytest.fixture(params=["disk", "s3"])
def run_folder(request, tmp_path, mode):
    if request.param == "s3" and mode != "all" and not SOAK:
        pytest.skip("runs under make soak")
    return request.getfixturevalue("s3") if request.param == "s3" else Place(str(tmp_path), {})


def train():
    """Stands for training's collectives, which go on beside a background save."""
    dist.all_reduce(torch.ones(1000))


def train_until_one_dies(rank, place, mode, async_save, victim, delay_s):
    policy = {"async_save": async_save, "timeout": 30, "storage_options": place.options}
    job = Job(place.url, mode, 1_500_000, **policy)
    resumed = durable = job.resume()
    job.manager._coordinator.timeout_s = 1
    if rank == victim:
        threading.Timer(delay_s, os.kill, (os.getpid(), signal.SIGKILL)).start()
    with suppress(CheckpointError, RuntimeError):
        for number in itertools.count(resumed + 1):
            job.fill(number)
            job.manager.save(number)
            durable = max(durable, number - async_save)
            train()
    return resumed, durable


@pytest.mark.parametrize("mode", MODES)
def test_no_kill_of_any_rank_loses_the_run(run_folder, mode):
    url, options = run_folder
    rng, kills, durable = random.Random(0), rounds(2, 18), -1
    for index in range(kills):
        arguments = run_folder, mode, index % 2 == 0, (index + 1) % 3, rng.uniform(0.3, 1.2)
        results = launch(train_until_one_dies, *arguments, size=3, survivors=2)
        assert results[0][0] >= durable
        durable = max(reached for _, reached in results)
    saved = ckptmgr.list_checkpoints(url, storage_options=options)
    assert max((info.number for info in saved), default=-1) >= durable
    for info in saved[-1:]:
        values = ckptmgr.load(info.path, storage_options=options)["sharded"]
        assert values.unique().tolist() == [info.number]
    figure(
        f"kills of one of 3 ranks, {mode}, {url[:3]}: {kills}, {durable + 1} checkpoints, 0 lost"
    )


def prune_while_allowed(folders, pruner):
    while pruner.may_run.wait() and not pruner.must_end.is_set():
        for folder in folders:
            result = CliRunner().invoke(main, ["prune", folder, "--last=1", "--yes", "--json"])
            if result.exit_code == 0:
                rows = json.loads(result.stdout)["checkpoints"]
                pruner.deletions.value += sum(not row["keep"] for row in rows)
        pruner.has_passed.set()


def train_beside_a_prune(rank, root, mode, count, pruner):
    """Each N is saved four times. Pruning begins just before the commit of one, in turn."""
    os.environ["GROUP_RANK"] = str(rank)
    folder = root / str(rank if mode == "node" else 0)
    numbers, commits, commit = itertools.count(), itertools.count(), local._Upload.commit

    def let_it_in(upload, **keywords):
        if rank == 0 and upload._path.startswith(f"{folder}/") and upload._path.endswith(".pth"):
            number, turn = divmod(next(commits), 4)
            if turn == number % 4:
                pruner.has_passed.clear()
                pruner.may_run.set()
                assert pruner.has_passed.wait(60)
        commit(upload, **keywords)

    local._Upload.commit = let_it_in
    for async_save in (False, True):
        job = Job(folder, mode, keep=None, async_save=async_save, mirror=root / "mirror")
        job.resume()
        for number in itertools.islice(numbers, count):
            job.fill(number)
            for name in (None, None, "best", None):
                job.manager.save(number, name=name)
                job.manager.wait()
                ckptmgr.load(folder / f"checkpoint-{name or number}.pth")
                dist.barrier()
            assert job.resume() == number
            if rank == 0:
                pruner.may_run.clear()
        job.manager.close()


@pytest.mark.parametrize("mode", [*MODES, "node"])
def test_a_prune_beside_the_job_and_its_mirror_deletes_nothing_that_they_need(tmp_path, mode):
    count = rounds(4, 50)
    events = {name: CONTEXT.Event() for name in ("may_run", "has_passed", "must_end")}
    pruner = SimpleNamespace(deletions=CONTEXT.Value("i", 0), **events)
    folders = [str(tmp_path / name) for name in ["0", "mirror", "1"][: 2 + (mode == "node")]]
    process = CONTEXT.Process(target=prune_while_allowed, args=(folders, pruner))
    process.start()
    try:
        launch(train_beside_a_prune, tmp_path, mode, count, pruner, limit_s=rounds(120, 1200))
        pruner.must_end.set()
        pruner.may_run.set()
        process.join(60)
    finally:
        process.kill()
        process.join()
    deletions = pruner.deletions.value
    assert deletions >= count
    for folder in folders:
        assert CliRunner().invoke(main, ["verify", folder]).exit_code == 0
        for name in (2 * count - 1, "best"):
            saved = ckptmgr.load(f"{folder}/checkpoint-{name}.pth")
            assert saved["sharded"].unique().tolist() == [2 * count - 1]
    figure(f"prunes beside 2 ranks, {mode}: {8 * count} saves, {deletions} deletions, 0 lost")


class Saboteur:
    """Strikes at the Nth storage call; a Ctrl-C also at any use of the store or of the links."""

    def __init__(self, fault):
        self.fault, self.countdown, self.has_struck = fault, None, False
        intercept(
            SimpleNamespace(setattr=setattr), lambda name, call, *_: (self.pass_by(), call())[1]
        )
        BaseClient._make_api_call = self.watching(BaseClient._make_api_call)
        if fault == "ctrl-c":
            for owner, name in (
                (rounds_module.Round, "_key"),
                (routes.Links, "start"),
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


def strike_everywhere(rank, place, mode, fault, stride):
    in_small_pieces()
    rounds_module._INTERRUPT_SPREAD_S = client.RETRY_FOR_S = 0
    saboteur, numbers, strikes = Saboteur(fault), itertools.count(), 0
    victims = [{0}, {1}, {0, 1}][: 2 + (fault == "ctrl-c")]
    for case, (async_save, victim) in enumerate(itertools.product([False, True], victims)):
        job = Job(place.url, mode, async_save=async_save, timeout=20, storage_options=place.options)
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
def test_a_fault_at_any_point_on_any_rank_loses_nothing_that_was_accepted(run_folder, mode, fault):
    is_on_s3 = bool(run_folder.options)
    if is_on_s3 and fault == "ctrl-c" and not SOAK:
        pytest.skip("runs under make soak")
    stride = rounds(89, 1) if fault == "ctrl-c" else rounds(17, 1)
    arguments = run_folder, mode, fault, stride
    strikes, _ = launch(strike_everywhere, *arguments, limit_s=rounds(240, 3000))
    assert strikes > 3
    figure(f"{fault} on 2 ranks, {mode}, {'S3' if is_on_s3 else 'disk'}: {strikes} points, 0 lost")
