import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn, optim
from torch.optim import lr_scheduler as lr

from ckptmgr import CheckpointManager, MismatchError
from tests.helpers import Training, assert_same, warned

pytestmark = pytest.mark.usefixtures("either_read")


def subclasses(module, base):
    found = (value for name, value in vars(module).items() if not name.startswith("_"))
    return [v for v in found if isinstance(v, type) and issubclass(v, base) and v is not base]


SCHEDULERS = {
    lr.ChainedScheduler: lambda o: ([lr.ConstantLR(o), lr.ExponentialLR(o, 0.9)],),
    lr.ConstantLR: lambda o: (o,),
    lr.CosineAnnealingLR: lambda o: (o, 5),
    lr.CosineAnnealingWarmRestarts: lambda o: (o, 2, 2),
    lr.CyclicLR: lambda o: (o, 0.01, 0.1, 2),
    lr.ExponentialLR: lambda o: (o, 0.9),
    lr.LambdaLR: lambda o: (o, lambda step: np.cos(step / 10)),
    lr.LinearLR: lambda o: (o,),
    lr.MultiStepLR: lambda o: (o, [2, 4]),
    lr.MultiplicativeLR: lambda o: (o, lambda step: 0.9),
    lr.OneCycleLR: lambda o: (o, 0.1, 10),
    lr.PolynomialLR: lambda o: (o,),
    lr.ReduceLROnPlateau: lambda o: (o, "max", 0.5, 1),
    lr.SequentialLR: lambda o: (o, [lr.LinearLR(o), lr.CosineAnnealingLR(o, 5)], [4]),
    lr.StepLR: lambda o: (o, 2),
    optim.swa_utils.SWALR: lambda o: (o, 0.05),
}


def assert_resumes_exactly(directory, make_optimizer, make_scheduler=lambda optimizer: None):
    def run(name, seed, steps):
        torch.manual_seed(seed)
        model = nn.Embedding(6, 3, sparse=make_optimizer is optim.SparseAdam)
        optimizer = make_optimizer(model.parameters())
        scheduler = make_scheduler(optimizer)
        objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        manager = CheckpointManager(directory / name, **objects)

        def closure():
            optimizer.zero_grad()
            loss = model(torch.randint(6, (4,))).cosh().mean()
            loss.backward()
            return loss

        for step in range(manager.resume(), steps):
            optimizer.step(closure)
            if scheduler:
                scheduler.step(*[-step] if isinstance(scheduler, lr.ReduceLROnPlateau) else [])
        file = torch.load(manager.save(steps - 1))
        # An OmegaConf list, where torch keeps one, comes back as a plain one.
        notes = file["ckptmgr"]["about"]["optimizer"]["types"]
        notes[:] = [note for note in notes if note[1] != "settings"]
        return file

    unbroken = run("unbroken", 0, 7)
    run("broken", 0, 3)
    assert_same(run("broken", 1, 7), unbroken)


NOT_ON_A_DEVICE = {
    optim.LBFGS: pytest.mark.host_only("it takes a minute there"),
    optim.SparseAdam: pytest.mark.host_only("the second device has no sparse tensors"),
}
OPTIMIZERS = [
    pytest.param(kind, marks=NOT_ON_A_DEVICE.get(kind, ()))
    for kind in subclasses(optim, optim.Optimizer)
]


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_every_stock_optimizer(tmp_path, caplog, kind):
    assert_resumes_exactly(tmp_path, kind)
    assert not caplog.text


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_every_stock_scheduler(tmp_path, caplog, kind):
    assert_resumes_exactly(tmp_path, optim.AdamW, lambda o: kind(*SCHEDULERS[kind](o)))
    assert not caplog.text


def test_the_table_has_every_stock_scheduler():
    assert set(subclasses(lr, lr.LRScheduler)) <= set(SCHEDULERS)


@pytest.mark.parametrize(
    "options",
    [
        {"lr": np.float64(0.01)},
        {"lr": torch.tensor(0.01)},
        {"betas": OmegaConf.create([0.8, 0.9])},
        {"fused": True},
    ],
    ids=str,
)
def test_unusual_settings(tmp_path, options):
    assert_resumes_exactly(tmp_path, lambda parameters: optim.Adam(parameters, **options))


def trained(model, optimizer):
    sum(parameter.square().sum() for parameter in model.parameters()).backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_group_that_lists_a_parameter_twice_resumes(tmp_path):
    def build():
        model = nn.Linear(2, 2)
        optimizer = optim.Adam([model.weight, model.bias, model.weight])
        return model, optimizer, CheckpointManager(tmp_path, model=model, optimizer=optimizer)

    model, optimizer, manager = build()
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    manager.save(0)
    _, resumed, manager = build()
    manager.resume()
    assert_same(resumed.state_dict(), optimizer.state_dict())


def test_state_is_not_cast_to_the_parameters_dtype(tmp_path):
    def build():
        model = nn.Linear(2, 2, bias=False).bfloat16()
        return {"model": model, "optimizer": optim.SGD(model.parameters())}

    state = {"master": torch.rand(2, 2), "more": [torch.tensor(1001)], "mode": "fast"}
    saved, resumed = build(), build()
    saved["optimizer"].state[saved["model"].weight] = state
    CheckpointManager(tmp_path, **saved).save(0)
    CheckpointManager(tmp_path, **resumed).resume()
    assert_same(resumed["optimizer"].state[resumed["model"].weight], state)


def test_state_follows_a_model_whose_dtype_was_changed(tmp_path):
    model = nn.Linear(2, 2)
    CheckpointManager(tmp_path, **trained(model, optim.Adam(model.parameters()))).save(0)
    optimizer = optim.Adam((model := nn.Linear(2, 2).double()).parameters())
    CheckpointManager(tmp_path, model=model, optimizer=optimizer).resume()
    assert optimizer.state[model.weight]["exp_avg"].dtype == torch.float64


def test_state_follows_names_when_a_group_is_reordered(tmp_path):
    def build():
        return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))

    saved = trained(first := build(), optim.Adam(first.parameters()))
    CheckpointManager(tmp_path, state={"critic": first, "its": saved["optimizer"]}).save(0)
    optimizer = optim.Adam(reversed(list((second := build()).parameters())))
    CheckpointManager(tmp_path, state={"critic": second, "its": optimizer}).resume()
    for old, new in zip(first.parameters(), second.parameters(), strict=True):
        assert_same(optimizer.state[new], saved["optimizer"].state[old])


@pytest.mark.parametrize("style", ["keys", "labels", "wrapped labels"])
def test_names_from_another_writer_are_followed_too(tmp_path, style):
    def build():
        return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))

    old = trained(first := build(), optim.Adam(first.named_parameters()))["optimizer"]
    state, (group,) = old.state_dict().values()
    if style == "keys":
        group["params"] = group.pop("param_names")
        state = {group["params"][index]: value for index, value in state.items()}
    elif style == "wrapped labels":
        group["param_names"] = [f"module.{name}" for name in group["param_names"]]
    data = {"model": first.state_dict(), "optimizer": {"state": state, "param_groups": [group]}}
    torch.save(data, tmp_path / "checkpoint-0.pth")
    new = optim.Adam(reversed(list((second := build()).parameters())))
    CheckpointManager(tmp_path, model=second, optimizer=new).resume()
    for before, after in zip(first.parameters(), second.parameters(), strict=True):
        assert_same(new.state[after], old.state[before])


def test_a_parameter_without_a_name_does_not_turn_the_others_off(tmp_path):
    def build(order):
        model, loose = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), nn.Parameter(torch.ones(2))
        tensors = [*model.parameters(), loose]
        optimizer = optim.Adam(tensors[::order])
        return CheckpointManager(tmp_path, model=model, optimizer=optimizer), optimizer, tensors

    manager, old, before = build(1)
    for tensor in before:
        tensor.grad = torch.rand_like(tensor)
    old.step()
    manager.save(0)
    manager, new, after = build(-1)
    manager.resume()
    assert_same([new.state[tensor] for tensor in after], [old.state[tensor] for tensor in before])


@pytest.mark.parametrize("sharded", [False, True])
def test_state_is_laid_out_as_its_parameter_is_for_a_fused_step(tmp_path, sharded):
    def build(memory_format):
        torch.manual_seed(0)
        model = nn.Conv2d(32, 32, 3).to(memory_format=memory_format)
        optimizer = optim.AdamW(model.parameters(), fused=True)
        objects = {"model": model, "optimizer": optimizer}
        return CheckpointManager(tmp_path, **objects, sharded=sharded), model.weight, optimizer

    def step(weight, optimizer):
        weight.grad = torch.empty_like(weight).copy_(torch.randn(weight.shape))
        optimizer.step()
        return weight.detach().contiguous().clone()

    manager, *first = build(torch.channels_last if sharded else torch.contiguous_format)
    step(*first)
    manager.save(0)
    expected = step(*first)
    manager, *second = build(torch.channels_last)
    manager.resume()
    torch.testing.assert_close(step(*second), expected)


def test_groups_that_changed_places_are_refused(tmp_path):
    # Their settings, and a scheduler's, go by position.
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    groups = [{"params": list(layer.parameters())} for layer in model]
    CheckpointManager(tmp_path, **trained(model, optim.Adam(groups))).save(0)
    with pytest.raises(MismatchError, match="group 0 holds model.1.weight, model.1.bias here"):
        CheckpointManager(tmp_path, model=model, optimizer=optim.Adam(groups[::-1])).resume()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda m: optim.SGD(m[0].parameters()), "saved by Adam, and lacks dampening, momentum"),
        (lambda m: optim.Adamax(m[0].parameters()), "saved by Adam, and this is Adamax"),
        (lambda m: optim.Adam([m[0].weight]), "2 parameters in the file and 1 here"),
        (lambda m: optim.Adam(m[1].parameters()), "holds model.1.weight, model.1.bias here"),
        (lambda m: optim.Adam([{"params": [p]} for p in m[0].parameters()]), "has 1 parameter gr"),
        (lambda m: optim.Adam(nn.Linear(3, 2).parameters()), r"is \(2, 3\), and its exp_avg"),
    ],
)
def test_an_optimizer_that_does_not_fit(tmp_path, make, message):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    CheckpointManager(tmp_path, **trained(model, optim.Adam(model[0].parameters()))).save(0)
    with pytest.raises(MismatchError, match=message):
        CheckpointManager(tmp_path, model=model, optimizer=make(model)).resume()


def test_parameters_that_nobody_saves_draw_one_warning(tmp_path, caplog):
    model, extra = nn.Linear(2, 2), nn.Parameter(torch.zeros(1))
    objects = {"model": model, "optimizer": optim.SGD([*model.parameters(), extra])}
    CheckpointManager(tmp_path / "a", **objects, state={"extra": extra}).save(0)
    assert not caplog.text
    manager = CheckpointManager(tmp_path / "b", **objects)
    manager.save(0)
    manager.save(1)
    assert warned(caplog, "unowned-parameters").count("optimizer holds 1 ") == 1


def test_a_scheduler_that_holds_another_resumes_that_one_in_place(tmp_path):
    def build():
        training = Training()
        training.scheduler.after = lr.StepLR(training.optimizer, 2)
        return training.scheduler.after, training, training.manager(tmp_path)

    after, training, manager = build()
    training.step()
    after.step()
    manager.save(0)
    after, training, manager = build()
    manager.resume()
    assert training.scheduler.after is after
    assert (after.last_epoch, after.optimizer) == (1, training.optimizer)


@pytest.mark.parametrize(("saved", "resumed"), [(False, True), (True, False)])
def test_a_scaler_may_be_switched_on_or_off(tmp_path, saved, resumed):
    CheckpointManager(tmp_path, scaler=torch.amp.GradScaler("cpu", 4.0, enabled=saved)).save(0)
    scaler = torch.amp.GradScaler("cpu", 8.0, enabled=resumed)
    assert CheckpointManager(tmp_path, scaler=scaler).resume() == 1
    assert scaler.get_scale() == (8.0 if resumed else 1.0)
