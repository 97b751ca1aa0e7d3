"""Objects with a layout, a load or hooks of their own resume as torch would have them."""

import copy
import threading

import pytest
import torch
from torch import nn, optim

from ckptmgr import CheckpointError, CheckpointManager, MismatchError, load_weights
from tests.helpers import assert_same
from tests.objects.runs import X, assert_goes_on_exactly, net, step, training, weights

pytestmark = pytest.mark.usefixtures("either_read")


class Nesting(optim.Optimizer):
    """Has a layout of its own, and never calls the constructor of its base."""

    def __init__(self, parameters):
        self.inner = optim.Adam(parameters, 0.1)
        self.zero_grad, self.step = self.inner.zero_grad, self.inner.step

    param_groups = property(lambda self: self.inner.param_groups)

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state.pop("inner"))


class PerTensor(optim.Optimizer):
    """Keeps one number under a name that Adam uses for a tensor like the parameter."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for tensor in self.param_groups[0]["params"]:
            mean = self.state[tensor].setdefault("exp_avg_sq", torch.ones(1))
            tensor -= 0.1 * tensor.grad / mean.lerp_(tensor.grad.square().mean(), 0.5).sqrt()


class Anchored(optim.SGD):
    """Its load reads the model's weights, so it must come after the model's."""

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.anchor = self.param_groups[0]["params"][0].detach().clone()


class Sharing(optim.Optimizer):
    """Shares its groups with an optimizer that its `state_dict` leaves out, as SAM does."""

    def __init__(self, parameters):
        super().__init__(parameters, {"rho": 0.05})
        self.base = optim.Adam(self.param_groups, 0.1)

    def step(self):
        self.base.step()
        self.param_groups[0]["lr"] *= 0.5


@pytest.mark.parametrize("kind", [Nesting, PerTensor])
def test_an_optimizer_with_a_layout_or_shapes_of_its_own(tmp_path, caplog, kind):
    assert_goes_on_exactly(tmp_path, training(net, kind))
    assert not caplog.text


def test_an_optimizers_own_load_sees_the_loaded_weights(tmp_path):
    CheckpointManager(
        tmp_path, model=(saved := net()), optimizer=Anchored(saved.parameters())
    ).save(0)
    optimizer = Anchored((model := net()).parameters())
    CheckpointManager(tmp_path, model=model, optimizer=optimizer).resume()
    assert torch.equal(optimizer.anchor, saved[0].weight)


def test_a_layout_of_its_own_cannot_follow_another_order(tmp_path):
    parameters = list((model := net()).parameters())
    CheckpointManager(tmp_path, model=model, optimizer=Nesting(parameters)).save(0)
    with pytest.raises(MismatchError, match="another order"):
        CheckpointManager(tmp_path, model=model, optimizer=Nesting(parameters[::-1])).resume()


def test_an_optimizers_own_load_that_fails_is_undone(tmp_path):
    class Failing(optim.Adam):
        def load_state_dict(self, state):
            for key, values in enumerate(self.state.values()):
                values["exp_avg"].copy_(state["state"][key]["exp_avg"])
            if state["param_groups"][0]["lr"] == 0.5:
                raise ValueError("too fast")

    step(saved := net(), first := Failing(saved.parameters(), 0.5))
    CheckpointManager(tmp_path, model=saved, optimizer=first).save(0)
    step(model := net(), optimizer := Failing(model.parameters()))
    before = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    with pytest.raises(MismatchError, match="too fast"):
        CheckpointManager(tmp_path, model=model, optimizer=optimizer).resume()
    assert_same([model.state_dict(), optimizer.state_dict()], before)


class Cautious(optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.defaults["caution"] = self.param_groups[0]["caution"] = True


class CautiousByState(Cautious):
    def __setstate__(self, state):
        super().__setstate__(state)
        self.param_groups[0].setdefault("caution", False)


def cautious_by_hook(parameters):
    optimizer = Cautious(parameters)
    optimizer.register_load_state_dict_pre_hook(
        lambda _, state: state["param_groups"][0].update(caution=False)
    )
    return optimizer


@pytest.fixture
def older_file(tmp_path):
    state = {"model": (model := net()).state_dict()}
    state["optimizer"] = optim.SGD(model.parameters()).state_dict()
    torch.save(state, tmp_path / "checkpoint-0.pth")


@pytest.mark.parametrize("make", [CautiousByState, cautious_by_hook])
def test_an_option_that_an_older_file_lacks_may_be_made_good(tmp_path, older_file, make):
    optimizer = make((model := net()).parameters())
    CheckpointManager(tmp_path, model=model, optimizer=optimizer).resume()
    assert optimizer.param_groups[0]["caution"] is False


@pytest.mark.parametrize("has_hook", [False, True])
def test_an_option_that_nothing_makes_good_is_a_mismatch(tmp_path, older_file, has_hook):
    optimizer = Cautious((model := net()).parameters())
    if has_hook:
        optimizer.register_load_state_dict_post_hook(lambda _: None)
    with pytest.raises(MismatchError, match="lacks caution"):
        CheckpointManager(tmp_path, model=model, optimizer=optimizer).resume()
    assert optimizer.param_groups[0]["caution"] is True


def test_an_inner_optimizer_that_is_left_out_resumes_whether_or_not_it_is_registered(
    tmp_path, caplog
):
    assert_goes_on_exactly(tmp_path / "alone", build := training(net, Sharing))

    def with_inner():
        keywords, take_step = build()
        return keywords | {"state": {"inner": keywords["optimizer"].base}}, take_step

    assert_goes_on_exactly(tmp_path, with_inner)
    assert not caplog.text


def test_an_inner_optimizer_that_a_layout_of_its_own_leaves_out(tmp_path, caplog):
    class Forgetful(Nesting):
        def state_dict(self):
            return {"count": 1}

    def build():
        keywords, take_step = training(net, Forgetful)()
        keywords["optimizer"].load_state_dict = id
        return keywords, take_step

    assert_goes_on_exactly(tmp_path, build)
    assert not caplog.text


class Versioned(nn.Linear):
    def __init__(self, version):
        super().__init__(8, 8)
        self.version = version

    def get_extra_state(self):
        return self.version

    def set_extra_state(self, version):
        if version > self.version:
            raise ValueError("too new")
        self.version = version


def test_a_modules_own_load_that_fails_is_undone(tmp_path):
    CheckpointManager(tmp_path, model=nn.Sequential(Versioned(1), Versioned(3))).save(0)
    model = nn.Sequential(Versioned(2), Versioned(2))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(MismatchError, match="too new"):
        CheckpointManager(tmp_path, model=model).resume()
    assert_same(model.state_dict(), before)


def test_a_hook_that_converts_values_has_no_part_in_the_undoing(tmp_path):
    def double(module, state, *_):
        state["0.bias"] = state["0.bias"] * 2

    class Refusing:
        state_dict = dict

        def load_state_dict(self, state):
            raise ValueError("no")

    CheckpointManager(tmp_path, model=net(), state={"other": Refusing()}).save(0)
    (model := net()).register_load_state_dict_pre_hook(double)
    before = weights(model)
    with pytest.raises(MismatchError, match="other does not fit"):
        CheckpointManager(tmp_path, model=model, state={"other": Refusing()}).resume()
    assert weights(model) == before


class Renamed(nn.Module):
    """Once called its weight `gamma`, and had no `shift`. It cannot be copied."""

    def __init__(self):
        super().__init__()
        self.weight, self.shift = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))
        self.lock = threading.Lock()

    def _load_from_state_dict(self, state, prefix, *rest):
        if f"{prefix}weight" not in state and f"{prefix}gamma" in state:
            state[f"{prefix}weight"] = state.pop(f"{prefix}gamma")
        state.setdefault(f"{prefix}shift", torch.full((2,), 7.0))
        super()._load_from_state_dict(state, prefix, *rest)


@pytest.mark.parametrize("way", ["resume", "init_from", "load_weights"])
def test_old_and_missing_keys_that_a_load_makes_good(tmp_path, way):
    torch.save({"model": {"0.gamma": torch.ones(2)}, "epoch": 0}, path := tmp_path / "old.pth")
    model = nn.Sequential(Renamed())
    if way == "load_weights":
        report = load_weights(model, path)
        assert report.missing == report.unexpected == []
    else:
        init = path if way == "init_from" else None
        manager = CheckpointManager(tmp_path / "run", model=model, init_from=init)
        manager.resume(*[path] * (way == "resume"))
    assert model[0].weight.tolist() == [1, 1]
    assert model[0].shift.tolist() == [7, 7]


def test_load_weights_still_names_what_no_hook_makes_good(tmp_path):
    state = {"0.gamma": torch.ones(2), "stray": torch.ones(1)}
    torch.save(state, path := tmp_path / "old.pth")
    model = nn.Sequential(Renamed(), nn.PReLU())
    with pytest.raises(MismatchError, match="1.weight") as caught:
        load_weights(model, path)
    assert "gamma" not in str(caught.value)
    load_weights(model, path, ignore_missing="1.weight", ignore_unexpected="stray")
    assert model[0].weight.tolist() == [1, 1]


def test_load_weights_takes_a_batch_norm_from_before_it_counted_batches(tmp_path):
    state = dict(nn.Sequential(nn.BatchNorm1d(2)).state_dict(), **{"0.bias": torch.ones(2)})
    del state["0.num_batches_tracked"]
    torch.save(state, tmp_path / "old.pth")
    load_weights(model := nn.Sequential(nn.BatchNorm1d(2)), tmp_path / "old.pth")
    assert model[0].bias.tolist() == [1, 1]


class Growing(nn.Module):
    """Its load makes a new parameter, of whatever size the file has."""

    def __init__(self, rows=1):
        super().__init__()
        self.points = nn.Parameter(torch.rand(rows, 8))

    def forward(self, inputs):
        return inputs @ self.points.T

    def _load_from_state_dict(self, state, prefix, *rest):
        self.points = nn.Parameter(state[f"{prefix}points"])


def test_an_optimizer_goes_on_training_a_parameter_that_a_load_replaced(tmp_path):
    step(saved := Growing(3), first := optim.Adam(saved.parameters()))
    CheckpointManager(tmp_path, model=saved, optimizer=first).save(0)
    optimizer = optim.Adam((model := Growing()).parameters())
    CheckpointManager(tmp_path, model=model, optimizer=optimizer).resume()
    step(saved, first)
    step(model, optimizer)
    assert weights(model) == weights(saved)


def test_a_replacement_that_cannot_be_mended_is_an_error(tmp_path):
    class Rebuilding:
        state_dict = dict

        def load_state_dict(self, state):
            model[0] = nn.Linear(8, 8)

    optimizer = optim.Adam((model := net()).parameters())
    manager = CheckpointManager(
        tmp_path, model=model, optimizer=optimizer, state={"a": Rebuilding()}
    )
    manager.save(0)
    with pytest.raises(CheckpointError, match="replaced model.0.bias, model.0.weight"):
        manager.resume()


@pytest.mark.parametrize("is_even", [True, False])
def test_an_expanded_buffer_takes_any_values(tmp_path, is_even):
    def build(values):
        (model := net()).register_buffer("grid", values)
        return model, CheckpointManager(
            tmp_path, model=model, state={"own": values[:1].expand(4, 3)}
        )

    values = torch.rand(3).expand(2, 3) if is_even else torch.rand(2, 3)
    build(values)[1].save(0)
    model, manager = build(torch.zeros(3).expand(2, 3))
    manager.resume()
    assert torch.equal(model.grid, values)
    assert model.grid.is_contiguous() != is_even


class Scaled(torch.Tensor):
    """Whole numbers, and a scale that is no tensor."""

    @staticmethod
    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes"], self.scale

    @staticmethod
    def __tensor_unflatten__(inner, scale, size, stride):
        return Scaled(inner["codes"], scale)

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments, keywords=None):
        assert function is torch.ops.aten.detach.default
        return Scaled(arguments[0].codes, arguments[0].scale)


def test_a_tensor_subclass_gets_back_what_is_no_tensor_too(tmp_path):
    def build(value):
        (model := net()).register_buffer("table", Scaled(torch.full((2,), value), value / 2))
        return model

    CheckpointManager(tmp_path, model=build(3)).save(0)
    table = (model := build(1)).table
    CheckpointManager(tmp_path, model=model).resume()
    assert model.table is table
    assert table.codes.tolist() == [3, 3]
    assert table.scale == 1.5


def test_a_state_dict_that_leaves_out_the_frozen_part(tmp_path, caplog):
    class Tuned(nn.Sequential):
        def state_dict(self):
            return {k: v for k, v in super().state_dict().items() if k.startswith("2.")}

    CheckpointManager(tmp_path, model=(saved := Tuned(*net()))).save(0)
    CheckpointManager(tmp_path, model=(model := Tuned(*net()))).resume()
    assert torch.equal(model[2](X), saved[2](X))
    assert not caplog.text


def test_a_scheduler_of_the_scripts_own_may_have_gained_a_setting(tmp_path):
    class Warmup(optim.lr_scheduler.LRScheduler):
        def get_lr(self):
            return [0.1]

    scheduler = Warmup(optim.SGD(net().parameters()))
    torch.save(
        {"lr_scheduler": scheduler.state_dict() | {"last_epoch": 4}}, tmp_path / "checkpoint-3.pth"
    )
    scheduler.floor = 0.01
    CheckpointManager(tmp_path, scheduler=scheduler).resume()
    assert scheduler.last_epoch == 4


@pytest.mark.parametrize("version", [1, 2])
def test_load_weights_tells_a_hook_the_version_that_the_file_has(tmp_path, version):
    class Halved(nn.Linear):
        _version = 2

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            if metadata["version"] < 2:
                state[f"{prefix}bias"] = state[f"{prefix}bias"] / 2
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    state = nn.Sequential(saved := Halved(2, 2)).state_dict()
    state._metadata["0"]["version"] = version
    torch.save(state, tmp_path / "old.pth")
    load_weights(model := Halved(2, 2), tmp_path / "old.pth", prefix="0")
    assert torch.equal(model.bias, saved.bias * version / 2)


def test_load_weights_undoes_a_modules_own_load_that_fails(tmp_path):
    path = CheckpointManager(tmp_path, model=nn.Sequential(Versioned(1), Versioned(3))).save(0)
    model = nn.Sequential(Versioned(2), Versioned(2))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(MismatchError, match="too new"):
        load_weights(model, path)
    assert_same(model.state_dict(), before)


class Masters:
    """Steps copies of the weights, which its load takes from the model again."""

    def __init__(self, parameters):
        self.pairs = [(tensor, tensor.detach().clone()) for tensor in parameters]
        self.inner = optim.Adam([master for _, master in self.pairs], 0.1)

    def zero_grad(self):
        for tensor, _ in self.pairs:
            tensor.grad = None

    def step(self):
        for tensor, master in self.pairs:
            master.grad = tensor.grad
        self.inner.step()
        for tensor, master in self.pairs:
            tensor.data.copy_(master)

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state.pop("inner"))
        for tensor, master in self.pairs:
            master.copy_(tensor.detach())


class Groupless(Masters, optim.Optimizer):
    """An `Optimizer` by its class alone."""


@pytest.mark.parametrize("kind", [Masters, Groupless])
def test_a_wrapper_with_no_groups_is_loaded_after_the_weights(tmp_path, kind):
    assert_goes_on_exactly(tmp_path, training(net, kind))


def test_lazy_buffers_take_their_shapes_from_the_file(tmp_path):
    assert_goes_on_exactly(tmp_path, training(lambda: nn.Sequential(net(), nn.LazyBatchNorm1d())))
