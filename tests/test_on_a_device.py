"""What must hold on any accelerator. `--device=second` runs it here, and test_cuda.py on CUDA."""

import gc
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ckptmgr import CheckpointError, CheckpointManager, MismatchError
from ckptmgr.distributed import routes
from tests import second_device
from tests.distributed.launch import collect_codes, in_small_pieces, launch
from tests.helpers import Training, assert_same, bits


@pytest.fixture
def device(request):
    if request.config.option.device == "cpu":
        pytest.skip("runs under --device")
    with torch.device("cpu"):  # these tests place each tensor themselves
        yield request.config.option.device


def use_in_this_rank(kind):
    if kind == second_device.NAME:
        second_device.install()
    device = torch.device(kind, dist.get_rank() % torch.accelerator.device_count())
    torch.get_device_module(kind).set_device(device)
    return device


@contextmanager
def within_the_states_memory(device):
    """Require that a block's peak is within 5% of what is allocated at its start or its end."""
    module = torch.get_device_module(device)
    gc.collect()
    module.reset_peak_memory_stats()
    before = module.memory_allocated()
    yield
    peak = module.max_memory_allocated()
    gc.collect()
    assert peak <= 1.05 * max(before, module.memory_allocated())


@contextmanager
def with_room_for(device, size):
    module = torch.get_device_module(device)
    gc.collect()
    module.empty_cache()
    total = module.get_device_properties(device).total_memory
    module.set_per_process_memory_fraction((module.memory_reserved() + size) / total)
    try:
        yield
    finally:
        module.set_per_process_memory_fraction(1.0)


class Downloads(TorchDispatchMode):
    """Counts the bytes that this thread copies from a device to the host."""

    size = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        has_device_input = any(torch.is_tensor(each) and not each.is_cpu for each in args)
        if has_device_input and torch.is_tensor(result) and result.is_cpu:
            self.size += result.nbytes
        return result


class Holder:
    """Keeps whatever it is given, as most scripts' own objects do."""

    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = state


def take_step(model, optimizer):
    for parameter in model.parameters():
        parameter.grad = torch.rand_like(parameter)
    optimizer.step()
    optimizer.zero_grad()


def places(value):
    return [each.device.type for each in tree_leaves(value) if torch.is_tensor(each)]


@pytest.mark.parametrize("async_save", [False, True])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, device, async_save):
    unbroken = Training(device=device)
    unbroken.step(4)
    for seed, stop in enumerate((2, 4)):
        training = Training(seed, device=device)
        with training.manager(tmp_path, async_save=async_save) as manager:
            for step in range(manager.resume(), stop):
                training.step()
                path = manager.save(step)
    assert_same(training.state(), unbroken.state())
    assert places(training.state()) == places(unbroken.state())
    assert set(places(torch.load(path))) == {"cpu"}


def test_tied_weights_are_stored_once(tmp_path, device):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).to(device)
    model[1].weight = model[0].weight
    stored = torch.load(CheckpointManager(tmp_path, model=model).save(0))["model"]
    assert stored["0.weight"].data_ptr() == stored["1.weight"].data_ptr()


class Hungry(Holder):
    def __init__(self, device, is_wrapped):
        super().__init__()
        self.device, self.is_wrapped = device, is_wrapped

    def load_state_dict(self, state):
        try:
            torch.empty(1 << 28, device=self.device)
        except RuntimeError as error:
            if self.is_wrapped:
                raise ValueError("cannot load") from error
            raise


class OwnLoad(optim.AdamW):
    def load_state_dict(self, state):
        super().load_state_dict(state)


@pytest.mark.parametrize("kind", ["stock", "own load", "in a load", "as a cause"])
def test_running_out_of_memory_is_reported_as_that(tmp_path, device, kind):
    def build():
        model = nn.Linear(2048, 2048, device=device)
        optimizer = (OwnLoad if kind == "own load" else optim.AdamW)(model.parameters())
        if kind in ("stock", "own load"):
            return {"model": model, "optimizer": optimizer}
        return {"model": model, "loss_balancer": Hungry(device, is_wrapped=kind == "as a cause")}

    saved, resumed = build(), build()
    if "optimizer" in saved:
        take_step(saved["model"], saved["optimizer"])
    CheckpointManager(tmp_path, **saved).save(0)
    before = bits(resumed["model"].bias)
    with with_room_for(device, 1 << 20), pytest.raises(torch.OutOfMemoryError) as caught:
        CheckpointManager(tmp_path, **resumed).resume()
    assert isinstance(caught.value, CheckpointError)
    assert not isinstance(caught.value, MismatchError)
    assert "resume() ran out of memory on the device" in str(caught.value)
    assert bits(resumed["model"].bias) == before


@pytest.mark.parametrize("kind", ["fused", "fused with momentum", "replayed", "unregistered"])
@pytest.mark.parametrize("goes_on", [False, True])
def test_finish_sees_every_step(tmp_path, device, kind, goes_on):
    model = nn.Linear(8, 8, device=device)
    optimizer = optim.SGD(model.parameters(), momentum=0.9 * ("momentum" in kind), fused=True)
    if kind == "replayed":
        optimizer = optim.Adam(model.parameters(), capturable=True)
    registered = None if kind == "unregistered" else optimizer
    manager = CheckpointManager(tmp_path, model=model, optimizer=registered)
    for number in range(3):
        take_step(model, optimizer)
        with Downloads() as downloads:
            manager.maybe_save(number)
        assert downloads.size == 0
    if goes_on and kind == "replayed":  # as a CUDA graph does it, with no Python code
        for state in optimizer.state.values():
            state["step"].data += 1
    elif goes_on:
        take_step(model, optimizer)
    manager.finish()
    expected = "checkpoint-after-2.pth" if goes_on else "checkpoint-2.pth"
    assert [path.name for path in tmp_path.glob("*.pth")] == [expected]


def resume_and_then_move(rank, root, kind):
    if kind == second_device.NAME:
        second_device.install()
    torch.manual_seed(1)
    model = nn.Linear(2, 2)
    manager = CheckpointManager(root, model=model, solo=True)
    assert not torch.get_device_module(kind).is_initialized()
    manager.resume()
    model.to(kind)
    return bits(torch.rand(3, device=kind))


def test_the_devices_random_stream_returns_though_the_model_moves_later(tmp_path, device):
    model = nn.Linear(2, 2, device=device)
    CheckpointManager(tmp_path, model=model).save(0)
    expected = bits(torch.rand(3, device=device))
    assert launch(resume_and_then_move, tmp_path, device, size=1) == [expected]


def with_a_frozen_base(width):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(width, width).requires_grad_(False), nn.Linear(width, 1))


def test_a_frozen_base_stays_on_its_device_and_a_change_is_caught(tmp_path, device):
    width = 2048 if device == "cuda" else 320  # CUDA rounds each allocation up
    model = with_a_frozen_base(width).to(device)
    manager = CheckpointManager(tmp_path, model=model, skip_frozen=True)
    with Downloads() as downloads:
        first = torch.load(manager.save(0))
    assert downloads.size < model[0].weight.nbytes / 100
    with Downloads() as downloads, within_the_states_memory(device):
        CheckpointManager(tmp_path, model=model, skip_frozen=True).resume()
    assert downloads.size < model[0].weight.nbytes / 100
    model[0].weight.data[300, 7] *= -1
    assert list(torch.load(manager.save(1))["model"]) == ["0.weight", "1.weight", "1.bias"]

    on_host = CheckpointManager(
        tmp_path / "host", model=with_a_frozen_base(width), skip_frozen=True
    )
    hashes = torch.load(on_host.save(0))["ckptmgr"]["about"]["model"]["frozen"]
    assert first["ckptmgr"]["about"]["model"]["frozen"] == hashes


def test_a_base_that_moves_after_the_resume_is_still_left_out(tmp_path, device):
    model = with_a_frozen_base(8)
    manager = CheckpointManager(tmp_path, model=model, skip_frozen=True)
    manager.resume()
    model.to(device)
    assert list(torch.load(manager.save(0))["model"]) == ["1.weight", "1.bias"]


def sharded_job(device, seed):
    """Rows of a weight on each rank as under FSDP2, a replica, and a value that differs by rank."""
    torch.manual_seed(seed)
    model = nn.ParameterDict({"replica": torch.rand(90, 70).to(device)})
    rows = torch.rand(128, 70).chunk(dist.get_world_size())[dist.get_rank()].to(device)
    mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)
    model["sharded"] = nn.Parameter(DTensor.from_local(rows, mesh, [Shard(0)]))
    own = {"mean": torch.full((5000,), seed + dist.get_rank() / 2, device=device)}
    return {"model": model, "state": {"own": own}}


def values_of(job):
    model = job["model"]
    tensors = model["replica"], model["sharded"].to_local(), job["state"]["own"]["mean"]
    return [(tensor.device, bits(tensor)) for tensor in tensors]


def save_and_resume(root, device, **policy):
    saved, resumed = sharded_job(device, 0), sharded_job(device, 1)
    with CheckpointManager(root, **saved, async_save=True, **policy) as manager:
        manager.save(0)
    CheckpointManager(root, **resumed, **policy).resume()
    assert values_of(resumed) == values_of(saved)


def exchange_by_each_route(rank, root, kind):
    device = use_in_this_rank(kind)
    said = collect_codes()
    in_small_pieces()
    save_and_resume(root / "links", device)
    save_and_resume(root / "all", device, write_on="all")

    # gloo can broadcast from a device, as NCCL does, but cannot send from a GPU to one rank.
    routes.needs_relay = lambda group: True
    save_and_resume(root / "relay", device)
    manager = CheckpointManager(root / "relay", **sharded_job(device, 1))
    allocate = torch.empty

    def failing_for_the_relay(*sizes, **options):
        if rank == 1 and options.get("dtype") is torch.uint8 and options.get("device") == device:
            raise torch.OutOfMemoryError("out of memory")
        return allocate(*sizes, **options)

    torch.empty = failing_for_the_relay
    with pytest.raises(torch.OutOfMemoryError, match="ran out of memory"):
        manager.resume()
    torch.empty = allocate
    assert manager.resume() == 1
    return said


def test_ranks_exchange_tensors_that_are_on_a_device(tmp_path, device):
    assert launch(exchange_by_each_route, tmp_path, device) == [[], []]
