"""Whatever training changed comes back, twice in a row, with no extra line and no warning."""

import copy
import math
import random
import threading
import weakref
from collections import OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn.utils import prune

from ckptmgr import CheckpointManager, load_weights
from tests.helpers import assert_same, codes, one_read
from tests.objects.extras.runs import (
    Counting,
    assert_resumes_twice,
    descend,
    extras_in,
    launch,
    training,
)
from tests.objects.runs import Merging, X, net

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("either_read")]
BUILDS = []


def resumes(build):
    BUILDS.append(build)
    return build


class Busy(nn.Linear):
    """Changes one of each kind of attribute."""

    temperature = 1.0

    def __init__(self):
        super().__init__(8, 4)
        self.is_ready = False
        self.seen = []
        self.mean = torch.zeros(4)
        self.scale = self.first_scale = torch.ones(4)
        self.register_buffer("total", torch.zeros(()), persistent=False)
        self.noise = torch.Generator().manual_seed(random.randrange(99))
        self.options = {"name": "busy", "steps": 0, "warm": True}
        self.only_at_first = 1

    def forward(self, inputs):
        outputs = super().forward(inputs)
        self.last = outputs
        if not self.is_ready:
            self.is_ready = True
            self.register_buffer("offset", torch.rand(4), persistent=False)
            self.jitter = np.random.default_rng(random.randrange(99))
            del self.only_at_first, self.options["warm"]
        self.seen.append(outputs.mean().item())
        self.mean.data.lerp_(outputs.detach().mean(0), 0.1)
        self.scale = self.scale * 0.9
        self.total += 1
        self.temperature *= 0.9
        self.options["steps"] += 1
        numbers = (
            sum(self.seen) + self.jitter.random() + sum(map(len, map(str, self.options.items())))
        )
        numbers += self.temperature + hasattr(self, "only_at_first") + len(self.state_dict())
        tensors = self.mean + self.offset + self.total + torch.rand(4, generator=self.noise)
        return outputs * self.scale * self.first_scale + tensors + numbers


@resumes
def attributes_of_a_layer():
    return training(nn.Sequential(Busy()))


@resumes
def a_compiled_and_an_averaged_layer():
    model = nn.Sequential(Counting())
    average = copy.deepcopy(model)
    keywords, train = training(torch.compile(model, backend="eager"), model_ema=average)
    return keywords, lambda n: (train(n), average(X).sum().item())


@resumes
def a_dropout_rate():
    keywords, train = training(model := net().append(nn.Dropout(0.5)))

    def step(n):
        if n == 1:
            model[3].p = 0.2
        if n == 4:
            model[3] = nn.Dropout(0.4)
        return train(n)

    return keywords, step


@resumes
def a_cache_that_follows_a_weight():
    class Viewing(nn.Linear):
        view = None
        has_view = False

        def forward(self, inputs):
            if not self.has_view:
                self.view, self.has_view = self.bias.detach(), True
            return super().forward(inputs) + self.view

    return training(Viewing(8, 4))


@resumes
def a_module_that_is_hidden_in_a_list():
    model = net()
    model.hidden = [nn.Sequential(Counting(), nn.BatchNorm1d(4))]
    optim.swa_utils.update_bn([X], model.hidden[0])
    keywords, train = training(model)

    def step(n):
        for parameter in model.hidden[0].parameters():
            parameter.data.mul_(0.9)
        model.hidden[0].train()(X)
        return train(n), model.hidden[0].eval()(X).tolist()

    return keywords, step


class Balancer:
    def __init__(self):
        self.weights, self.updates, self.recent = torch.ones(2), 0, deque(maxlen=3)

    def state_dict(self):
        return {"w": self.weights}

    def load_state_dict(self, state):
        self.weights = state["w"]

    def update(self, n):
        self.updates += 1
        self.recent.append(random.random())
        self.weights = self.weights * sum(self.recent) / self.updates
        return self.weights.tolist()


@resumes
def what_a_state_dict_leaves_out():
    return {"loss_balancer": (balancer := Balancer())}, balancer.update


@resumes
def metrics():
    import torchmetrics as tm

    errors = {"mse": tm.MeanSquaredError(), "rmse": tm.MeanSquaredError(squared=False)}
    scores = tm.MetricCollection(
        errors | {"rank": tm.SpearmanCorrCoef(), "r": tm.PearsonCorrCoef()}
    )
    keywords, train = training(model := net(), rank_state={"scores": scores})
    model[0].all = tm.CatMetric()

    def step(n):
        if n == 3:
            scores.reset()
        scores(torch.rand(5), torch.rand(5))
        model[0].all(model(X).sum())
        results = [value.item() for value in scores.compute().values()]
        return train(n), results, model[0].all.compute().tolist()

    return keywords, step


class Sam(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"rho": 0.05})
        self.base = optim.Adam(self.param_groups, lr=0.1)
        self.param_groups = self.base.param_groups

    def step(self):
        self.base.step()


@resumes
def an_inner_optimizer():
    keywords, train = training(make_optimizer=Sam)
    scheduler = optim.lr_scheduler.ExponentialLR(keywords["optimizer"], 0.5)
    return keywords | {"scheduler": scheduler}, lambda n: (train(n), scheduler.step())


class Projector:
    __slots__ = ("basis", "steps")

    def __init__(self, gradient):
        self.basis, self.steps = torch.randn(gradient.shape[-1], 2), 0

    def project(self, gradient):
        self.steps += 1
        return gradient @ self.basis @ self.basis.T / self.steps


class Projecting(optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.01, momentum=0.5)
        self.param_groups[0]["squash"] = torch.tanh
        self.param_groups[0]["shift"] = partial(torch.add, other=0.01)
        self.by_parameter = {parameter: torch.zeros(()) for parameter in parameters}
        self.by_id = defaultdict(lambda: 1.0)

    def step(self):
        group = self.param_groups[0]
        for parameter in group["params"]:
            state = self.state[parameter]
            if "projector" not in state:
                state["projector"] = Projector(parameter.grad)
            self.by_parameter[parameter] += parameter.grad.sum()
            self.by_id[id(parameter)] *= 0.9
            gradient = state["projector"].project(parameter.grad) + self.by_parameter[parameter]
            parameter.grad = group["shift"](group["squash"](gradient * self.by_id[id(parameter)]))
        super().step()


@resumes
def objects_and_functions_in_an_optimizer():
    return training(make_optimizer=Projecting)


def unfreezing(add, named=False):
    (model := net())[0].requires_grad_(False)
    head = model[2].named_parameters() if named else model[2].parameters()
    optimizer = add.keywords.get("kind", optim.Adam)(head)
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.9**n)

    def step(n):
        if n in (1, 4):
            name = "weight" if n == 1 else "bias"
            parameter = getattr(model[0], name).requires_grad_()
            add(optimizer, scheduler, (name, parameter) if named else parameter)
        if n == 2:
            model[2].bias.requires_grad_(False)
        loss = descend(model, optimizer)
        scheduler.step()
        return loss

    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}, step


def in_a_new_group(optimizer, scheduler, parameter, kind=None):
    optimizer.add_param_group({"params": [parameter], "lr": 0.05, "initial_lr": 0.05})
    scheduler.base_lrs.append(0.05)
    scheduler.lr_lambdas.append(scheduler.lr_lambdas[0])


def in_the_old_group(optimizer, scheduler, parameter):
    optimizer.param_groups[0]["params"].append(parameter)


@resumes
def unfreezing_into_new_groups():
    return unfreezing(partial(in_a_new_group))


@resumes
def unfreezing_named_parameters():
    return unfreezing(partial(in_a_new_group), named=True)


@resumes
def unfreezing_into_the_old_group():
    return unfreezing(partial(in_the_old_group))


@resumes
def unfreezing_under_an_inner_optimizer():
    class Growing(Sam):
        def add_param_group(self, group):
            super().add_param_group(group)
            for key, value in getattr(getattr(self, "base", None), "defaults", {}).items():
                group.setdefault(key, value)

    return unfreezing(partial(in_a_new_group, kind=Growing))


def accumulating(set_to_none):
    model = nn.ModuleList([net(), nn.Linear(8, 4)])
    temperature = nn.Parameter(torch.ones(()))
    optimizer = optim.AdamW([*model.parameters(), temperature], 0.1)

    def step(n):
        outputs = model[int(n == 0)](torch.randn(3, 8))
        (outputs * temperature).square().mean().backward()
        if n % 3 == 1:
            optimizer.step()
            optimizer.zero_grad(set_to_none)
        return outputs.tolist(), model[1].bias.tolist()

    return {"model": model, "optimizer": optimizer, "state": {"temperature": temperature}}, step


@resumes
def accumulation():
    return accumulating(set_to_none=True)


@resumes
def accumulation_into_zeroed_gradients():
    return accumulating(set_to_none=False)


@dataclass
class Episode:
    rewards: list
    before: "Episode | None" = None


class Replay:
    def __init__(self):
        self.rows = np.zeros((4, 2))
        self.things = np.empty(3, object)
        self.row = namedtuple("Row", "state reward")
        self.memory = deque(maxlen=4)
        self.episodes = []
        self.front, self.back = torch.zeros(2), torch.ones(2)
        self.recent = OrderedDict(a=0, b=1)
        self.queue = [torch.rand(2) for _ in range(3)]
        self.kinds = set()
        self.lock, self.describe = threading.Lock(), print

    def add(self, n):
        self.rows[n % 4] = np.random.rand(2)
        self.things[n % 3] = SimpleNamespace(n=n, values=np.random.rand(2))
        self.memory.append(self.row(np.random.rand(2), n))
        if n % 4 == 0:
            self.current = Episode([], getattr(self, "current", None))
            self.episodes.append(self.current)
        self.current.rewards.append(random.random())
        self.front += n
        self.front, self.back = self.back, self.front
        self.recent.move_to_end(next(iter(self.recent)))
        self.queue.append(self.queue.pop(0) * 2 if n % 2 else self.queue.pop(0))
        self.kinds.add(n % 3)
        return repr({key: value for key, value in vars(self).items() if key != "lock"})


@resumes
def a_plain_object():
    return {"state": {"replay": (replay := Replay())}}, replay.add


@resumes
def plain_objects_in_containers():
    box = {"replays": [Replay(), Replay()], "activation": torch.relu, "done": []}

    def step(n):
        box["done"].append(Projector(torch.zeros(3)))
        bases = [box["activation"](each.basis).tolist() for each in box["done"]]
        return [replay.add(n) for replay in box["replays"]], bases

    return {"rank_state": {"box": box}}, step


@resumes
def a_container_with_attributes():
    class Window(deque):
        pushed = 0

    def step(n):
        window.append(n)
        window.pushed += 1
        return list(window), window.pushed

    return {"state": {"window": (window := Window(maxlen=2))}}, step


@resumes
def an_agent_that_holds_everything():
    class Agent:
        def __init__(self):
            self.policy = net().append(nn.BatchNorm1d(4))
            self.optimizer = optim.Adam(self.policy.parameters(), 0.1)
            self.scheduler = optim.lr_scheduler.StepLR(self.optimizer, 2)
            self.sampler = torch.utils.data.DistributedSampler(range(6), 1, 0)

        def learn(self, n):
            self.sampler.set_epoch(self.sampler.epoch + 1)
            loss = descend(self.policy, self.optimizer, X[list(self.sampler)[:3]])
            self.scheduler.step()
            return loss

    return {"state": {"agent": (agent := Agent())}}, agent.learn


@resumes
def functions_and_objects_in_a_state_dict():
    class Schedule:
        def __init__(self):
            self.shape, self.kind, self.inner = math.cos, float, Balancer()
            self.method, self.noise = self.advance, random.Random(random.random())
            self.n = 0

        def state_dict(self):
            return {**vars(self), "fresh": lambda: 0}

        def load_state_dict(self, state):
            vars(self).update({key: value for key, value in state.items() if key != "fresh"})

        def advance(self, n):
            self.n += 1
            return self.kind(self.shape(self.n)), self.inner.update(n), self.noise.random()

    return {"scheduler": (schedule := Schedule())}, lambda n: schedule.method(n)


@resumes
def a_flag_that_goes_with_the_mode():
    keywords, train = training(model := nn.Sequential(Merging()))

    def step(n):
        model.train()
        loss = train(n)
        model.eval()
        return loss

    return keywords, step


@pytest.mark.slow
@pytest.mark.parametrize("build", BUILDS)
def test_it_resumes_exactly_and_in_silence(tmp_path, caplog, build):
    assert_resumes_twice(tmp_path, build)
    assert not caplog.text


@pytest.mark.parametrize("build", [a_plain_object, attributes_of_a_layer, accumulation])
@one_read
def test_the_same_holds_in_the_background_and_in_shards(tmp_path, build):
    assert_resumes_twice(tmp_path, build, async_save=True, sharded=True)


@pytest.mark.parametrize(
    "build",
    [
        attributes_of_a_layer,
        an_inner_optimizer,
        unfreezing_into_new_groups,
        unfreezing_into_the_old_group,
        accumulation,
        a_plain_object,
    ],
)
@pytest.mark.parametrize("target", [-1, 2])
@one_read
def test_a_rollback_takes_back_what_changed_after_the_save(tmp_path, caplog, build, target):
    keywords, step = build()
    manager = CheckpointManager(tmp_path, **keywords)
    manager.resume()
    manager.save(0)
    records = []
    for n in range(6):
        records.append(step(n))
        manager.save(n + 1)
    start = manager.rollback(target + 1) - 1
    assert [step(n) for n in range(start, 6)] == records[start:]
    assert "extras-not-restored" not in codes(caplog)


@pytest.mark.processes
def test_values_are_filled_in_place_where_training_did_that(tmp_path):
    launch(tmp_path, a_plain_object, 2)
    replay = Replay()
    rows, memory = replay.rows, replay.memory
    CheckpointManager(tmp_path, state={"replay": replay}).resume()
    assert replay.rows is rows
    assert replay.memory is memory
    assert replay.episodes[-1] is replay.current
    assert len(memory) == 2


def test_what_training_has_replaced_is_freed_and_what_it_has_swapped_comes_back(tmp_path):
    class Buffers:
        def __init__(self):
            self.first, self.second = [torch.zeros(5000)], [torch.ones(5000)]
            self.dropped = {"table": [torch.ones(5000)]}

    manager = CheckpointManager(tmp_path, state={"buffers": (saved := Buffers())})
    table = weakref.ref(saved.dropped["table"][0])
    saved.first[0] += 3
    saved.first, saved.second, saved.dropped = saved.second, saved.first, {}
    assert table() is None
    manager.save(0)
    CheckpointManager(tmp_path, state={"buffers": (again := Buffers())}).resume()
    assert_same(vars(again), vars(saved))


def test_a_script_may_still_unfreeze_before_it_resumes(tmp_path, caplog):
    def by_the_old_recipe():
        keywords, step = unfreezing_into_new_groups()
        for n, parameter in zip((1, 4), keywords["model"][0].parameters(), strict=True):
            if (tmp_path / f"broken/checkpoint-{n}.pth").exists():
                parameter.requires_grad_()
                in_a_new_group(keywords["optimizer"], keywords["scheduler"], parameter)
        return keywords, step

    assert_resumes_twice(tmp_path, by_the_old_recipe)
    assert not caplog.text


def test_what_was_stored_once_stays_stored(tmp_path):
    def build(rate):
        return CheckpointManager(tmp_path, state={"box": (box := SimpleBox(rate))}), box

    class SimpleBox:
        def __init__(self, rate):
            self.rate = torch.tensor(rate)

    manager, box = build(1.0)
    box.rate = torch.tensor(2.0)
    manager.save(0)
    manager, box = build(2.0)  # as it happens
    manager.save(manager.resume())
    manager, box = build(3.0)
    manager.resume()
    assert box.rate == 2


def pruned(layer):
    return prune.l1_unstructured(layer, "weight", 0.5)


@pytest.mark.parametrize("derive", [pruned, nn.utils.weight_norm, nn.utils.spectral_norm])
@pytest.mark.parametrize("way", ["resume", "load_weights"])
def test_a_derived_weight_is_right_straight_after_a_load(tmp_path, caplog, derive, way):
    saved, model = (nn.Sequential(derive(nn.Linear(8, 4))) for _ in "ab")
    manager = CheckpointManager(tmp_path, model=saved)
    descend(saved, optim.SGD(saved.parameters(), 0.1))
    with torch.no_grad():
        saved.eval()(X)
    path = manager.save(0)
    assert extras_in(path) == []
    if way == "resume":
        CheckpointManager(tmp_path, model=model).resume()
    else:
        load_weights(model, path)
    assert torch.equal(model[0].weight, saved[0].weight)
    assert all(map(torch.equal, model.state_dict().values(), saved.state_dict().values()))
    assert not caplog.text
