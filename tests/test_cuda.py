"""The tests that `make gpu-check` runs: those for any device, and those that need CUDA."""

import copy
import importlib.util

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import ckptmgr
from ckptmgr import CheckpointManager
from ckptmgr.distributed import routes
from tests.distributed.launch import MODES, in_small_pieces, launch
from tests.helpers import Training, assert_same, bits
from tests.test_on_a_device import *  # noqa: F403


def gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPU")


@pytest.fixture
def device():
    """The tests of test_on_a_device.py run here again, with this device."""
    if not torch.cuda.is_available():
        pytest.skip("needs 1 GPU")
    return "cuda"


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
def test_a_save_and_a_resume_take_no_device_memory(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4096, 4096), torch.nn.Conv2d(8, 8, 3)).cuda()
    model[1].to(memory_format=torch.channels_last)
    expected = copy.deepcopy(model.state_dict())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.max_memory_allocated()
    with CheckpointManager(tmp_path, model=model, async_save=True) as run:
        run.save(run.resume())
        model[1].weight.data.zero_()
        run.resume()
    assert torch.cuda.max_memory_allocated() == before
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


@gpus(1)
def test_a_captured_graph_goes_on_after_a_rollback_and_finish_sees_it(tmp_path):
    model = torch.nn.Linear(8, 8).cuda()
    rate = torch.tensor(0.1, device="cuda")
    optimizer = torch.optim.Adam(model.parameters(), rate, capturable=True)
    for parameter in model.parameters():
        parameter.grad = torch.rand_like(parameter)
    optimizer.step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    manager = CheckpointManager(tmp_path, model=model, optimizer=optimizer)
    manager.save(0)
    graph.replay()
    expected = bits(model.weight)
    rate.fill_(5)
    manager.rollback(0)
    manager.maybe_save(1)
    graph.replay()
    assert bits(model.weight) == expected
    manager.finish()
    assert (tmp_path / "checkpoint-after-1.pth").exists()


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


def contexts():
    indexes = range(torch.cuda.device_count())
    return [index for index in indexes if torch._C._cuda_hasPrimaryContext(index)]


POLICIES = MODES | {"node": {"write_on": "node"}}
JOBS = [
    pytest.param("nccl", 1, marks=gpus(1)),
    pytest.param("nccl", 2, marks=gpus(2)),
]


def under_ddp(rank, root):
    torch.cuda.set_device(rank)
    training = Training(rank, wrap=DistributedDataParallel, device=f"cuda:{rank}")
    for mode, policy in POLICIES.items():
        with training.manager(root / mode, async_save=True, **policy) as manager:
            manager.save(0)
            training.step()
            expected = training.state()
            manager.resume()
            training.step()
        assert_same(training.state()[1:], expected[1:])
    return contexts(), [bits(parameter) for parameter in training.model.parameters()]


@pytest.mark.processes
@pytest.mark.parametrize(("backend", "size"), JOBS)
def test_ddp_resumes_with_no_context_on_another_ranks_gpu(tmp_path, backend, size):
    found = launch(under_ddp, tmp_path, size=size, backend=backend)
    assert [own for own, _ in found] == [[rank] for rank in range(size)]
    assert found[0][1] == found[-1][1]


def under_fsdp2(rank, root, size):
    torch.cuda.set_device(rank % torch.cuda.device_count())
    in_small_pieces()
    model = torch.nn.Sequential(torch.nn.Linear(150, 170), torch.nn.BatchNorm1d(170)).cuda()
    fully_shard(model, mesh=init_device_mesh("cuda", (size,)))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        """It makes no collective, since gloo lacks some that FSDP2's backward pass needs."""
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
            parameter.grad.to_local().uniform_()
        optimizer.step()
        return [bits(parameter.to_local()) for parameter in model.parameters()]

    def save_and_resume(name, **policy):
        before = step()
        objects = {"model": model, "optimizer": optimizer}
        with CheckpointManager(root / name, **objects, async_save=True, **policy) as manager:
            path = manager.save(0)
            expected = step()
            manager.resume()
            assert step() == expected
        rows = ckptmgr.load(path)["model"]["0.weight"].chunk(size)[rank]
        assert bits(rows) == before[0]

    for mode, policy in POLICIES.items():
        save_and_resume(mode, **policy)
    if torch.distributed.get_backend() == "nccl":
        routes.Links._try_to_connect = lambda self, coordinator: "no route to host"
        save_and_resume("through the job's group")
    return contexts()


@pytest.mark.processes
@pytest.mark.parametrize(("backend", "size"), [*JOBS, pytest.param("gloo", 2, marks=gpus(1))])
def test_fsdp2_saves_in_the_background_and_resumes(tmp_path, backend, size):
    found = launch(under_fsdp2, tmp_path, size, size=size, backend=backend)
    assert found == [[rank % torch.cuda.device_count()] for rank in range(size)]
