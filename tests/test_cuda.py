"""What only a real GPU can show. `make gpu-check` runs these; test_devices.py needs none."""

import copy
import importlib.util

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import ckptmgr
from ckptmgr import CheckpointManager
from tests.distributed.launch import MODES, launch
from tests.helpers import Training, assert_same, bits


def gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPU")


@gpus(1)
@pytest.mark.parametrize("async_save", [False, True])
def test_a_resumed_cuda_run_equals_an_unbroken_one(tmp_path, async_save):
    (unbroken := Training(device="cuda")).step(4)
    for seed, stop in enumerate((2, 4)):
        training = Training(seed, device="cuda")
        with training.manager(tmp_path, async_save=async_save) as manager:
            for step in range(manager.resume(), stop):
                training.step()
                path = manager.save(step)
    assert_same(training.state(), unbroken.state())
    state = next(iter(training.optimizer.state.values()))
    assert state["exp_avg"].is_cuda is True
    assert state["step"].is_cpu is True
    assert all(tensor.is_cpu for tensor in torch.load(path)["model"].values())


@gpus(1)
def test_a_snapshot_is_pinned_and_sees_work_on_a_side_stream(tmp_path):
    tensor = torch.zeros(10_000_000, device="cuda")
    manager = CheckpointManager(tmp_path, state={"x": tensor}, async_save=True)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        tensor.fill_(1)
    path = manager.save(0)
    tensor.fill_(2)
    manager.wait()
    assert torch.load(path)["x"].unique().tolist() == [1]
    assert torch.frombuffer(manager._staging.pool().take(), dtype=torch.uint8).is_pinned()


@gpus(1)
def test_mixed_precision_with_fused_adamw_resumes_exactly(tmp_path):
    def train(seed, stop, folder):
        torch.manual_seed(seed)
        model, scaler = torch.nn.Linear(64, 64).cuda(), torch.amp.GradScaler(growth_interval=2)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        objects = {"model": model, "optimizer": optimizer, "scaler": scaler}
        with CheckpointManager(tmp_path / folder, **objects, async_save=True) as manager:
            for step in range(manager.resume(), stop):
                with torch.autocast("cuda"):
                    loss = model(torch.randn(8, 64, device="cuda")).float().square().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                manager.save(step)
        return [each.state_dict() for each in objects.values()]

    train(0, 3, "broken")
    torch.testing.assert_close(train(1, 6, "broken"), train(0, 6, "unbroken"), rtol=0, atol=0)


@gpus(1)
@pytest.mark.parametrize("skip_frozen", [False, True, "all"])
def test_a_save_and_a_resume_take_no_device_memory(tmp_path, skip_frozen):
    model = torch.nn.Sequential(torch.nn.Linear(4096, 4096), torch.nn.Conv2d(8, 8, 3)).cuda()
    model[0].requires_grad_(False)
    model[1].to(memory_format=torch.channels_last)
    expected = copy.deepcopy(model.state_dict())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.max_memory_allocated()
    with CheckpointManager(tmp_path, model=model, async_save=True, skip_frozen=skip_frozen) as run:
        run.save(run.resume())
        model[1].weight.data.zero_()
        run.resume()
    assert torch.cuda.max_memory_allocated() == before
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


@gpus(1)
def test_a_tensorrt_engine_is_run_before_it_is_published(tmp_path):
    if not any(map(importlib.util.find_spec, ("tensorrt", "tensorrt_rtx"))):
        pytest.skip("needs TensorRT")
    try:
        model, inputs = torch.nn.Linear(4, 2), (torch.ones(1, 4),)
        result = ckptmgr.export(model, inputs, tmp_path, formats=["tensorrt"])["tensorrt"]
    except ckptmgr.CheckpointError as error:
        if "pip install tensorrt" not in str(error):
            raise
        pytest.skip(str(error))
    assert result.verified is True


def under_nccl(rank, root, policy):
    torch.cuda.set_device(rank)
    training = Training(rank, wrap=DistributedDataParallel, device=f"cuda:{rank}")
    with training.manager(root, async_save=True, **policy) as manager:
        manager.save(0)
        training.step()
        expected = training.state()
        manager.resume()
        training.step()
    assert_same(training.state()[1:], expected[1:])
    contexts = [
        index
        for index in range(torch.cuda.device_count())
        if torch._C._cuda_hasPrimaryContext(index)
    ]
    return contexts, [bits(parameter) for parameter in training.model.parameters()]


SIZES = [pytest.param(size, marks=gpus(size)) for size in (1, 2)]
POLICIES = MODES | {"node": {"write_on": "node"}}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("mode", POLICIES)
def test_nccl_resumes_with_no_context_on_another_ranks_gpu(tmp_path, mode, size):
    found = launch(under_nccl, tmp_path, POLICIES[mode], size=size, backend="nccl")
    assert [contexts for contexts, _ in found] == [[rank] for rank in range(size)]
    assert found[0][1] == found[-1][1]


def fsdp_under_nccl(rank, root, policy):
    torch.cuda.set_device(rank)
    model = fully_shard(torch.nn.Linear(5, 7).cuda())
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        model(torch.randn(3, 5, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return [bits(parameter.to_local()) for parameter in model.parameters()]

    step()
    with CheckpointManager(
        root, model=model, optimizer=optimizer, async_save=True, **policy
    ) as manager:
        manager.save(0)
        expected = step()
        manager.resume()
        assert step() == expected


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("mode", POLICIES)
def test_fsdp_resumes_under_nccl(tmp_path, mode, size):
    launch(fsdp_under_nccl, tmp_path, POLICIES[mode], size=size, backend="nccl")
