"""What must hold on any accelerator. `--device=second` runs it here, and test_cuda.py on CUDA."""

import copy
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


class Caching(nn.Linear):
    """Has each kind of state that a module's own load keeps, and none until `fill`."""

    def __init__(self):
        super().__init__(2, 2)
        self.extra = None
        self.register_buffer("late", None)
        self.register_buffer("replaced", torch.zeros(2))

    def fill(self, device):
        self.extra = {"mean": torch.rand(2, device=device), "counts": torch.rand(2)}
        self.late = torch.rand(2, device=device)

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state

    def _load_from_state_dict(self, state, prefix, *rest):
        self.late = state[f"{prefix}late"]
        self.replaced = state[f"{prefix}replaced"]
        super()._load_from_state_dict(state, prefix, *rest)


class Offloading(optim.Optimizer):
    """Has state on the host, a `step` on the device, and a tensor of no one parameter's."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].update(on_host=parameter.grad.cpu(), near=[parameter.grad])
            self.state[parameter]["step"] = parameter.new_ones(1)
        self.state["all"] = self.param_groups[0]["norm"] = parameter.grad * 2


class Nested(optim.SGD):
    """Has a layout of its own, and keeps what it is given."""

    extra = None

    def step(self):
        super().step()
        self.extra = self.param_groups[0]["params"][0].grad

    def state_dict(self):
        return {"inner": super().state_dict(), "extra": self.extra}

    def load_state_dict(self, state):
        super().load_state_dict(state["inner"])
        self.extra = state["extra"]


class NeverMoving(optim.Adam):
    def load_state_dict(self, state):
        for number, parameter in enumerate(self.param_groups[0]["params"]):
            self.state[parameter] = state["state"][number]


class CountingAverage:
    def __init__(self, model):
        self.ema, self.decay, self.norms = copy.deepcopy(model), 0.9, None


def one_of_each(device, has_trained):
    """Return a manager's keywords, and a function that gives all their state."""
    import torchmetrics

    model = nn.Sequential(nn.Linear(2, 2), Caching()).to(device)
    metric = torchmetrics.SpearmanCorrCoef().to(device)
    metric.persistent(True)
    kinds = optim.NAdam, Offloading, Nested, NeverMoving
    optimizers = [kind(model.parameters()) for kind in kinds]
    balancer, box = Holder(mean=None, seen=torch.empty(0)), {"best": None, "history": []}
    average = CountingAverage(model[0])
    if has_trained:
        on_device = [torch.rand(3, device=device) for _ in range(6)]
        model[1].fill(device)
        metric.update(on_device.pop(), torch.rand(3, device=device))
        for optimizer in optimizers:
            take_step(model, optimizer)
        balancer.state = {"mean": on_device.pop(), "seen": on_device.pop(), "host": torch.rand(2)}
        box.update(best=on_device.pop(), history=[torch.rand(2), on_device.pop()])
        average.norms = on_device.pop()
    keywords = {"model": model, "optimizer": optimizers, "loss_balancer": balancer}
    keywords |= {"model_ema": average, "state": {"box": box}, "rank_state": {"metric": metric}}
    objects = model, *optimizers, balancer, metric
    return keywords, lambda: [box, average.norms, *(each.state_dict() for each in objects)]


@pytest.mark.libraries
@pytest.mark.filterwarnings("ignore:Metric")
def test_each_tensor_returns_to_the_kind_of_device_that_it_was_saved_from(
    tmp_path, monkeypatch, device
):
    keywords, saved = one_of_each(device, has_trained=True)
    CheckpointManager(tmp_path, **keywords).save(0)
    keywords, resumed = one_of_each(device, has_trained=False)
    CheckpointManager(tmp_path, **keywords).resume()
    assert_same(resumed(), saved())
    assert places(resumed()) == places(saved())

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: None)
    keywords, without_a_device = one_of_each("cpu", has_trained=False)
    CheckpointManager(tmp_path, **keywords).resume()
    assert_same(without_a_device(), saved())
    assert set(places(without_a_device())) == {"cpu"}


def test_a_file_from_torch_save_says_where_its_tensors_were(tmp_path, device):
    state = {"mean": torch.rand(3, device=device), "counts": torch.rand(3)}
    torch.save({"loss_balancer": state, "epoch": 0}, tmp_path / "checkpoint-0.pth")
    balancer = Holder()
    CheckpointManager(tmp_path, loss_balancer=balancer).resume()
    assert_same(balancer.state, state)
    assert places(balancer.state) == [device, "cpu"]


def test_a_live_tensors_device_wins_and_state_follows_its_parameter(tmp_path, device):
    def build(where):
        model = nn.Linear(2, 2, device=where)
        holder = Holder(mean=torch.rand(2, device=where))
        return {"model": model, "optimizer": OwnLoad(model.parameters()), "loss_balancer": holder}

    for first, second in ((device, "cpu"), ("cpu", device)):
        saved, resumed = build(first), build(second)
        take_step(saved["model"], saved["optimizer"])
        CheckpointManager(tmp_path / first, **saved).save(0)
        CheckpointManager(tmp_path / first, **resumed).resume()
        assert places(resumed["loss_balancer"].state) == [second]
        assert places(resumed["optimizer"].state[resumed["model"].bias]) == ["cpu", second, second]


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_step_count_goes_where_the_scripts_options_want_it(tmp_path, device, is_fused):
    def build(fused):
        model = nn.Linear(2, 2, device=device)
        return {"model": model, "optimizer": optim.Adam(model.parameters(), fused=fused)}

    saved, resumed = build(not is_fused), build(is_fused)
    take_step(**saved)
    CheckpointManager(tmp_path, **saved).save(0)
    CheckpointManager(tmp_path, **resumed).resume()
    step = resumed["optimizer"].state[resumed["model"].bias]["step"]
    assert step.device.type == (device if is_fused else "cpu")


class OwnLoad(optim.AdamW):
    def load_state_dict(self, state):
        super().load_state_dict(state)


class DeepCopying(optim.AdamW):
    """As those of bitsandbytes do."""

    def load_state_dict(self, state):
        super().load_state_dict(copy.deepcopy(state))


class Wrapper:
    """It is no `Optimizer`, and has a layout of its own."""

    def __init__(self, parameters, **options):
        self.inner = optim.AdamW(parameters, **options)
        self.step, self.zero_grad = self.inner.step, self.inner.zero_grad

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])


class WithMasters(optim.SGD):
    """Its state has another dtype than its parameters, which torch's load would cast it to."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["master"] = parameter.grad.double()


class InPlace(Holder):
    def load_state_dict(self, state):
        for key, tensor in self.state.items():
            tensor.copy_(state[key])


class Shadows:
    """As the average of diffusers is."""

    def __init__(self, model):
        self.shadow_params = [torch.rand_like(each) for each in model.parameters()]

    def state_dict(self):
        return {"shadow_params": self.shadow_params}

    def load_state_dict(self, state):
        self.shadow_params = copy.deepcopy(state)["shadow_params"]


def like_the_weights(model):
    return {name: torch.rand_like(tensor) for name, tensor in model.named_parameters()}


LARGE_STATE = {
    "stock": lambda model: {"optimizer": optim.AdamW(model.parameters())},
    "own load": lambda model: {"optimizer": OwnLoad(model.parameters())},
    "deep copy": lambda model: {"optimizer": DeepCopying(model.parameters())},
    "own layout": lambda model: {"optimizer": Nested(model.parameters(), momentum=0.9)},
    "wrapper": lambda model: {"optimizer": Wrapper(model.parameters())},
    "other dtype": lambda model: {"optimizer": WithMasters(model.parameters())},
    "keeping": lambda model: {"loss_balancer": Holder(**like_the_weights(model))},
    "in place": lambda model: {"loss_balancer": InPlace(**like_the_weights(model))},
    "shadows": lambda model: {"model_ema": Shadows(model)},
}


@pytest.mark.parametrize("kind", LARGE_STATE)
def test_a_resume_takes_no_more_device_memory_than_the_state(tmp_path, device, kind):
    def build():
        model = nn.Linear(256, 256, device=device)
        keywords = LARGE_STATE[kind](model)
        (other,) = keywords.values()
        return model, other, CheckpointManager(tmp_path, model=model, **keywords)

    model, other, manager = build()
    if hasattr(other, "step"):
        take_step(model, other)
    expected = torch.load(manager.save(0))
    expected_places = places(other.state_dict())
    del model, other, manager
    model, other, manager = build()
    for number in (1, 2):  # the second time there is live state to replace
        with within_the_states_memory(device):
            manager.resume(0)
        found = torch.load(manager.save(number, name="again"))
        for key in expected.keys() - {"epoch", "ckptmgr"}:
            assert_same(found[key], expected[key])
        assert places(other.state_dict()) == expected_places
        if hasattr(other, "step"):
            take_step(model, other)


def test_views_stay_views_in_a_load_that_runs_twice(tmp_path, device):
    def build():
        flat = torch.rand(10_000, device=device)
        return Holder(flat=flat, part=flat[5:9])

    CheckpointManager(tmp_path, loss_balancer=build()).save(0)
    holder = build()
    CheckpointManager(tmp_path, loss_balancer=holder).resume()
    holder.state["flat"].fill_(3)
    assert holder.state["part"].tolist() == [3] * 4


class Refusing(Holder):
    def load_state_dict(self, state):
        raise ValueError("never")


@pytest.mark.parametrize("kind", LARGE_STATE)
def test_a_refused_resume_leaves_each_tensor_on_its_device(tmp_path, device, kind):
    model = nn.Sequential(nn.Linear(80, 80), Caching()).to(device)
    model[1].fill(device)
    keywords = LARGE_STATE[kind](model)
    (other,) = keywords.values()
    manager = CheckpointManager(tmp_path, model=model, **keywords, state={"last": Refusing(a=1)})
    for number in range(2):
        if hasattr(other, "step"):
            take_step(model, other)
        if number == 0:
            manager.save(0)
    model[1].fill(device)
    for tensor in tree_leaves(other.state_dict()):
        if torch.is_tensor(tensor):
            tensor += 1
    before = copy.deepcopy([model.state_dict(), other.state_dict()])
    with pytest.raises(MismatchError, match="last does not fit"):
        manager.resume()
    after = [model.state_dict(), other.state_dict()]
    assert_same(after, before)
    assert places(after) == places(before)


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("kind", [optim.AdamW, OwnLoad, DeepCopying, Wrapper])
def test_the_addresses_that_a_graph_has_captured_stay(tmp_path, device, kind):
    model = nn.Linear(2, 2, device=device)
    optimizer = kind(model.parameters(), lr=torch.tensor(0.1, device=device), capturable=True)
    inner = getattr(optimizer, "inner", optimizer)
    scheduler = optim.lr_scheduler.StepLR(inner, 1)

    def captured():
        return [inner.param_groups[0]["lr"], *tree_leaves(list(inner.state.values()))]

    manager = CheckpointManager(tmp_path, model=model, optimizer=optimizer, scheduler=scheduler)
    for number in range(2):
        take_step(model, optimizer)
        scheduler.step()
        manager.save(number)
        if number == 0:
            tensors, expected = captured(), copy.deepcopy(captured())
    manager.rollback(0)
    assert [each.data_ptr() for each in captured()] == [each.data_ptr() for each in tensors]
    assert_same(tensors, expected)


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


@pytest.mark.processes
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


def test_extras_return_to_the_device_without_a_second_copy(tmp_path, device):
    class Projector:
        pass

    class Remembering(nn.Linear):
        def __init__(self):
            super().__init__(64, 64, device=device)
            self.bank = torch.zeros(512, 512, device=device)
            self.total = torch.zeros(64, device=device)
            self.recent = []

        def forward(self, inputs):
            self.bank = self.bank + 1
            self.total += 1
            self.recent.append((inputs, torch.ones(2)))
            return super().forward(inputs)

    def build():
        optimizer = optim.SGD((model := Remembering()).parameters())
        return model, CheckpointManager(tmp_path, model=model, optimizer=optimizer)

    saved, manager = build()
    saved(torch.rand(64, device=device)).sum().backward()
    saved.projector = Projector()
    saved.projector.basis = torch.rand(2, device=device)
    manager.save(0)
    model, manager = build()
    with within_the_states_memory(device):
        manager.resume()

    def extras(each):
        tensors = each.bank, each.total, *each.recent[0], each.projector.basis, each.weight.grad
        return [(tensor.device, bits(tensor)) for tensor in tensors]

    assert extras(model) == extras(saved)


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


@pytest.mark.processes
def test_ranks_exchange_tensors_that_are_on_a_device(tmp_path, device):
    assert launch(exchange_by_each_route, tmp_path, device) == [[], []]
