"""Extras on several ranks: each gets its own back, in every way of writing."""

import os
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from ckptmgr import CheckpointManager
from tests.distributed.launch import MODES, collect_codes, in_small_pieces, launch
from tests.distributed.layouts import Job
from tests.helpers import codes, warned
from tests.objects.extras import runs
from tests.objects.extras.test_exact import Sam

pytestmark = pytest.mark.processes

WIDTH = 70  # a weight is then too large to count as small


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.calls = 0
        self.memory = torch.zeros(WIDTH, WIDTH)

    def forward(self, inputs):
        self.calls += 1
        self.memory += inputs.detach().mean()
        return super().forward(inputs) / self.calls + self.memory[0].to(inputs.dtype)


def layers():
    return nn.Sequential(Layer(), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1))


def sharded(model, **options):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model[1], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def accumulating(model, optimizer=None, syncing=lambda is_on: nullcontext()):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 0.1)

    def step(n):
        seeded = torch.Generator().manual_seed(100 * n + dist.get_rank())
        with syncing(n % 3 == 2):
            loss = model(torch.randn(4, WIDTH, generator=seeded)).square().mean()
            loss.backward()
        if n % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    return {"model": model, "optimizer": optimizer}, step


def without_sync(model):
    return lambda is_on: nullcontext() if is_on else model.no_sync()


def ddp_without_sync():
    model = DistributedDataParallel(layers(), gradient_as_bucket_view=True)
    return accumulating(model, syncing=without_sync(model))


def zero():
    model = DistributedDataParallel(layers())
    return accumulating(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))


def fsdp2():
    return accumulating(sharded(layers()))


def fsdp2_without_sync(**options):
    model = sharded(layers(), **options)
    return accumulating(model, syncing=lambda on: nullcontext(model.set_requires_gradient_sync(on)))


def fsdp2_without_sync_in_bf16():
    return fsdp2_without_sync(mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))


def fsdp2_with_an_inner_optimizer():
    model = sharded(layers())
    return accumulating(model, Sam(model.parameters()))


def fsdp2_with_unfreezing():
    (model := layers())[1].requires_grad_(False)
    sharded(model)
    optimizer = torch.optim.Adam([*model[0].parameters(), *model[2].parameters()], 0.1)
    keywords, train = accumulating(model, optimizer)

    def step(n):
        if n == 3:
            optimizer.add_param_group({"params": model[1].requires_grad_().parameters()})
        return train(n)

    return keywords, step


def fsdp1(**options):
    return accumulating(
        FullyShardedDataParallel(layers(), device_id=torch.device("cpu"), **options)
    )


def fsdp1_with_its_own_parameters():
    return fsdp1(use_orig_params=True)


def finished_power_sgd(state, bucket):
    """Under gloo, the collectives of two buckets must not overlap."""
    (future := powerSGD_hook(state, bucket)).wait()
    return future


def power_sgd(bucket_cap_mb=0.01):
    model = DistributedDataParallel(layers(), bucket_cap_mb=bucket_cap_mb)
    model.register_comm_hook(PowerSGDState(None, start_powerSGD_iter=2), finished_power_sgd)
    return accumulating(model)


class Replay:
    def __init__(self):
        self.rows = np.zeros((9, 1000))

    def add(self, n):
        self.rows[n] = n + dist.get_rank()
        return self.rows.sum()


def a_replay_buffer_on_each_rank():
    shared, own = Replay(), Replay()
    keywords = {"state": {"shared": shared}, "rank_state": {"own": own}}
    return keywords, lambda n: (shared.add(n), own.add(n))


BUILDS = [
    ddp_without_sync,
    zero,
    fsdp2,
    fsdp2_without_sync,
    fsdp2_without_sync_in_bf16,
    fsdp2_with_an_inner_optimizer,
    fsdp2_with_unfreezing,
    fsdp1,
    fsdp1_with_its_own_parameters,
    power_sgd,
    a_replay_buffer_on_each_rank,
]


def resume_twice(rank, root, builds, policy):
    os.environ["GROUP_RANK"] = str(rank)
    in_small_pieces()
    said = collect_codes()
    failed = []
    for build in builds:
        try:
            runs.assert_resumes_twice(root / build.__name__, build, (1, 5, 7), **policy)
        except AssertionError:
            failed.append(build.__name__)
    return failed, said


@pytest.mark.parametrize("policy", [*MODES.values(), {"async_save": True}], ids=str)
@pytest.mark.sampled
def test_each_rank_goes_on_bit_for_bit(tmp_path, policy):
    builds = [ddp_without_sync, fsdp2, fsdp2_without_sync, BUILDS[-1]] if policy else BUILDS
    assert launch(resume_twice, tmp_path, builds, policy) == [([], [])] * 2
    if "sharded" in policy:  # gradients and large extras are in the shards
        path = tmp_path / "ddp_without_sync/broken/checkpoint-0.pth"
        assert path.stat().st_size < 4 * WIDTH**2 + 50_000


def what_cannot_come_back(rank, root):
    def fsdp1_without_sync():
        model = FullyShardedDataParallel(layers(), device_id=torch.device("cpu"))
        return accumulating(model, syncing=without_sync(model))

    said = collect_codes()
    runs.launch(root / "fsdp1", fsdp1_without_sync, 1)
    runs.launch(root / "power", power_sgd, 4)
    runs.launch(root / "power", lambda: power_sgd(bucket_cap_mb=25), 8)
    for build in (ddp_without_sync, fsdp2):
        runs.launch(root / build.__name__, build, 2)
    return said


def test_what_cannot_come_back_is_named(tmp_path, caplog):
    said, _ = launch(what_cannot_come_back, tmp_path)
    assert said == ["extra-not-saved", "extras-not-restored"]
    for name, has_gradients in [("ddp_without_sync", False), ("fsdp2", True)]:
        caplog.clear()
        optimizer = torch.optim.Adam((model := layers()).parameters(), 0.1)
        CheckpointManager(tmp_path / name, model=model, optimizer=optimizer).resume()
        assert model[0].calls == 2
        assert not model[0].memory.any()
        assert {each.grad is not None for each in model.parameters()} == {has_gradients}
        assert "model.0.memory" in warned(caplog, "extras-differ-by-rank")
        assert "rank-0-values" not in codes(caplog)


def stock_jobs(rank, root):
    said, paths = collect_codes(), []
    for layout in ("ddp", "zero", "fsdp2", "fsdp1"):
        job = Job(layout)
        manager = job.manager(root / layout)
        manager.resume()
        job.step()
        paths.append(manager.save(0))
    for name, build in [("late", sharded), ("flat", fsdp1_around)]:
        model = nn.Sequential(nn.LSTM(4, 4), nn.Linear(4, 4).requires_grad_(name == "flat"))
        manager = CheckpointManager(root / name, model=(wrapped := build(model)))
        manager.resume()
        with torch.no_grad():
            model.forward = lambda inputs, model=model: model[1](model[0](inputs)[0])
            wrapped(torch.ones(2, 4))
        paths.append(manager.save(0))
    return said, [runs.extras_in(path) for path in paths]


def fsdp1_around(model):
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"))


def test_torchs_wrappers_store_nothing_extra(tmp_path):
    assert launch(stock_jobs, tmp_path) == [([], [[]] * 6)] * 2
