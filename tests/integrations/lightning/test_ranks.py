"""Managed Trainers on two real processes. Each start imports Lightning, so there is only one."""

import os
import pickle
import signal
from functools import partial

import pytest
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from ckptmgr import Every, Keep
from ckptmgr.integrations.lightning import manage
from tests.distributed.launch import launch
from tests.helpers import codes, compare, numbers, run_python
from tests.integrations.lightning.jobs import At, Job, Module, Noisy, broken

pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("ignore")]


class Sharded(Module):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def job_for(layout, folder, seed=0, **options):
    if layout == "ddp":
        strategy = DDPStrategy(cluster_environment=LightningEnvironment())
    else:
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        options["kind"] = Sharded
    train = partial(torch.utils.data.DataLoader, Noisy(27), 2, True)
    job = Job(folder, seed=seed, strategy=strategy, devices=2, train=train, **options)
    torch.manual_seed(seed + torch.distributed.get_rank())
    return job


def everything(rank, root):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
    found = {}
    for layout in ("ddp", "sharded"):
        build = partial(job_for, layout, root / layout)
        expected = build().fit().outcome()
        policy = {"async_save": True, "keep": Keep(last=9, best=1, metric="val_loss")}
        found[layout] = compare(broken(build, [2, 4, 7], **policy), expected)

    build = partial(job_for, "sharded", root / "stopped")
    stop = At(1, partial(os.kill, os.getpid(), signal.SIGTERM))
    job = build(callbacks=[stop] if rank else [], max_epochs=1000)
    found["stops"] = job.managed(every=Every(count=10**6), stop_signals=["SIGTERM"]).should_stop

    # Lightning's own sharded checkpoint is a folder.
    own = job_for("sharded", root / "own", max_epochs=1).fit()
    own.trainer.save_checkpoint(root / "own/first.ckpt")
    found["continued"] = numbers(job_for("sharded", root / "own", max_epochs=2).managed())

    job_for("sharded", root / "resized", accumulate_grad_batches=1).managed(crash_after=3)
    return found


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    root = tmp_path_factory.mktemp("lightning")
    return root, launch(everything, root, limit_s=240)


@pytest.mark.parametrize("layout", ["ddp", "sharded"])
def test_a_run_with_background_saves_ends_as_an_unmanaged_one(ranks, layout):
    assert [found[layout] for found in ranks[1]] == ["same", "same"]


def test_a_signal_to_one_rank_stops_both(ranks):
    assert [found["stops"] for found in ranks[1]] == [True, True]


def test_a_sharded_checkpoint_of_lightnings_own_is_continued(ranks):
    assert ranks[1][0]["continued"] == [4, 5, 6, 7]


def test_one_process_finishes_the_epoch_of_two(ranks, caplog):
    train = partial(torch.utils.data.DataLoader, Noisy(27), 2, True)
    job = Job(ranks[0] / "resized", train=train, accumulate_grad_batches=1, max_epochs=1)
    assert job.managed().resumed_from.number == 2
    assert job.trainer.global_step == 3 + (14 - 6)
    assert "loader-changed" in codes(caplog)


def test_a_trainer_that_is_pickled_for_a_spawned_rank_is_still_managed(tmp_path):
    job = Job(tmp_path, max_epochs=1)
    with manage(job.trainer, tmp_path, every=Every(count=2)) as manager:
        job.trainer = pickle.loads(pickle.dumps(job.trainer))
        job.fit()
        assert numbers(manager) == [1, 3]


@pytest.mark.soak  # imports Lightning anew
def test_ranks_that_lightning_forks_report_back(tmp_path):
    code = f"""
import functools, signal
from tests.integrations.lightning.jobs import At, Job
stop = At(1, functools.partial(signal.raise_signal, signal.SIGTERM))
for epochs, callbacks in [(1000, [stop]), (1, [])]:
    options = dict(strategy="ddp_fork", devices=2, max_epochs=epochs, callbacks=callbacks)
    job = Job({str(tmp_path)!r}, **options)
    manager = job.managed(stop_signals=["SIGTERM"])
    print(manager.should_stop, manager.resumed_from is not None)
"""
    result = run_python(code, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert result.stdout.split()[-4:] == ["True", "False", "False", "True"], result.stderr
