"""Five libraries' weight averages, in everything that ckptmgr does with one."""

import copy
import importlib.util
from functools import cache
from pathlib import Path

import pytest
import torch
from torch import nn, optim
from torch.optim.swa_utils import AveragedModel

import ckptmgr
from ckptmgr import CheckpointManager, MismatchError, load_weights
from tests.helpers import codes, one_read, warned
from tests.objects.runs import X, assert_goes_on_exactly, step, weights

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("either_read")]
KINDS = ["torch", "timm", "ema-pytorch", "torch_ema", "diffusers"]


def net(seed=None, width=8):
    if seed is not None:
        torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, width), nn.BatchNorm1d(width), nn.Linear(width, 4))
    return model.eval()


@cache
def timm_averages():
    """Its package imports torchvision, which this one file does not need."""
    path = Path(importlib.util.find_spec("timm").origin).parent / "utils" / "model_ema.py"
    spec = importlib.util.spec_from_file_location("timm_model_ema", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def average(kind, model):
    """Return an average of `model`, what updates it, and what gives its parameters."""
    if kind == "torch":
        ema = AveragedModel(model)
        return ema, lambda: ema.update_parameters(model), ema.module.parameters
    if kind == "timm":
        ema = timm_averages().ModelEmaV3(model, 0.5)
        return ema, lambda: ema.update(model), ema.module.parameters
    if kind == "ema-pytorch":
        from ema_pytorch import EMA

        ema = EMA(model, beta=0.5, update_after_step=0, update_every=1)
        return ema, ema.update, ema.ema_model.parameters
    if kind == "torch_ema":
        from torch_ema import ExponentialMovingAverage

        ema = ExponentialMovingAverage(model.parameters(), 0.9)
        return ema, ema.update, lambda: ema.shadow_params
    from diffusers.training_utils import EMAModel

    ema = EMAModel(model.parameters(), 0.9)
    return ema, lambda: ema.step(model.parameters()), lambda: ema.shadow_params


def flat(parameters):
    return torch.cat([tensor.detach().flatten() for tensor in parameters])


def build(kind):
    optimizer = optim.Adam((model := net()).parameters(), 0.1)
    ema, update, parameters = average(kind, model)

    def take_step():
        step(model, optimizer)
        update()
        return flat(parameters())

    return {"model": model, "optimizer": optimizer, "model_ema": ema}, take_step


@pytest.mark.libraries
@pytest.mark.parametrize("kind", KINDS)
def test_an_average_resumes_exactly(tmp_path, caplog, kind):
    assert_goes_on_exactly(tmp_path, lambda: build(kind))
    assert "ckptmgr" not in caplog.text


@pytest.mark.processes
@pytest.mark.parametrize("kind", KINDS)
@one_read
def test_use_ema_average_and_export_take_its_weights(tmp_path, kind):
    keywords, take_step = build(kind)
    export = ckptmgr.ExportConfig(formats=["safetensors"], weights="ema")
    manager, seen = CheckpointManager(tmp_path, **keywords, export=export), []
    for n in range(5):
        seen.append(take_step())
        path = manager.save(n)
    live = weights(keywords["model"])
    assert not torch.equal(seen[-1], flat(keywords["model"].parameters()))
    load_weights(model := net(), path, use_ema=True)
    assert torch.equal(flat(model.parameters()), seen[-1])
    model.load_state_dict(ckptmgr.average(tmp_path, last=2, use_ema=True))
    torch.testing.assert_close(flat(model.parameters()), (seen[-1] + seen[-2]) / 2)
    manager.finish()
    load_weights(model := net(), next((tmp_path / "export").rglob("*.safetensors")))
    assert torch.equal(flat(model.parameters()), seen[-1])
    assert weights(keywords["model"]) == live


@pytest.mark.libraries
@pytest.mark.parametrize("kind", KINDS[2:])
def test_use_ema_reads_what_a_script_saved_itself(tmp_path, kind):
    keywords, take_step = build(kind)
    expected = [take_step() for _ in range(4)][-1]
    state = {"model": keywords["model"].state_dict(), "ema": keywords["model_ema"].state_dict()}
    torch.save(state, tmp_path / "own.pth")
    load_weights(model := net(), tmp_path / "own.pth", use_ema=True)
    assert torch.equal(flat(model.parameters()), expected)


@pytest.mark.libraries
@pytest.mark.parametrize("kind", KINDS)
def test_use_ema_finds_an_average_in_state(tmp_path, kind):
    keywords, take_step = build(kind)
    expected = [take_step() for _ in range(4)][-1]
    state = {"ema" if kind == "timm" else "smoothed": keywords.pop("model_ema")}
    path = CheckpointManager(tmp_path, **keywords, state=state).save(0)
    load_weights(model := net(), path, use_ema=True)
    assert torch.equal(flat(model.parameters()), expected)


@pytest.mark.libraries
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("in_state", [False, True])
def test_an_average_that_a_script_saved_itself_resumes(tmp_path, caplog, kind, in_state):
    keywords, take_step = build(kind)
    for _ in range(4):
        take_step()
    keywords["ema"] = keywords.pop("model_ema")
    torch.save({name: each.state_dict() for name, each in keywords.items()}, tmp_path / "own.pth")
    keywords, take_resumed_step = build(kind)
    if in_state:
        keywords["state"] = {"ema": keywords.pop("model_ema")}
    CheckpointManager(tmp_path / "run", **keywords).resume(tmp_path / "own.pth", start=4)
    assert torch.equal(take_resumed_step(), take_step())
    assert "unregistered-object" not in codes(caplog)


def test_an_average_with_no_state_dict_may_be_in_state(tmp_path):
    saved, again = (timm_averages().ModelEma(net(seed)) for seed in (0, 1))
    CheckpointManager(tmp_path, state={"ema": saved}).save(0)
    CheckpointManager(tmp_path, state={"ema": again}).resume()
    assert weights(again.ema) == weights(saved.ema)


@pytest.mark.libraries
def test_a_list_of_the_trainable_and_tied_parameters_finds_its_keys(tmp_path):
    from diffusers.training_utils import EMAModel

    def tied():
        model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(3)))
        model[2].weight = model[1].weight
        model[0].requires_grad_(False)
        return model

    ema = EMAModel([(saved := tied())[1].weight])
    manager = CheckpointManager(tmp_path, model=saved, model_ema=ema)
    ema.shadow_params[0].fill_(2)
    load_weights(model := tied(), manager.save(0), use_ema=True)
    assert torch.equal(model[0].weight, saved[0].weight)
    assert model[2].weight.unique().tolist() == [2]


@pytest.mark.libraries
@pytest.mark.parametrize("kind", KINDS)
def test_init_from_starts_the_average_too(tmp_path, kind):
    path = CheckpointManager(tmp_path / "base", model=net(0)).save(0)
    for place in ("model_ema", "state"):
        ema, _, parameters = average(kind, model := net(1))
        keywords = {place: ema if place == "model_ema" else {"ema": ema}}
        CheckpointManager(tmp_path / "run", model=model, init_from=path, **keywords).resume()
        assert torch.equal(flat(parameters()), flat(net(0).parameters())), place


@pytest.mark.libraries
@pytest.mark.parametrize("kind", KINDS)
def test_an_average_that_the_file_lacks_starts_from_it(tmp_path, kind):
    CheckpointManager(tmp_path, model=net(0)).save(0)
    ema, _, parameters = average(kind, model := net(1))
    CheckpointManager(tmp_path, model=model, model_ema=ema).resume(allow_missing="model_ema")
    assert torch.equal(flat(parameters()), flat(net(0).parameters()))


@pytest.mark.libraries
def test_an_average_in_state_starts_from_the_module_that_it_follows(tmp_path):
    CheckpointManager(tmp_path, model=net(0), state={"critic": net(1)}).save(0)
    ema, _, parameters = average("torch_ema", critic := net(2))
    manager = CheckpointManager(tmp_path, model=net(3), state={"critic": critic, "ema": ema})
    manager.resume(allow_missing="ema")
    assert torch.equal(flat(parameters()), flat(net(1).parameters()))


@pytest.mark.libraries
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", ["allow_missing", "init_from"])
def test_an_average_of_one_of_the_models_modules_starts_from_it(tmp_path, caplog, kind, way):
    path = CheckpointManager(tmp_path, model={"D": nn.Linear(5, 5), "G": net(0)}).save(0)
    ema, _, parameters = average(kind, generator := net(1))
    keywords = {"model": {"G": generator, "D": nn.Linear(5, 5)}, "model_ema": ema}
    if way == "init_from":
        CheckpointManager(tmp_path / "new", **keywords, init_from=path).resume()
    else:
        CheckpointManager(tmp_path, **keywords).resume(allow_missing="model_ema")
    assert torch.equal(flat(parameters()), flat(net(0).parameters()))
    assert "stale-copy" not in codes(caplog)


@pytest.mark.libraries
@pytest.mark.parametrize("kind", ["torch", "diffusers"])
@pytest.mark.parametrize("way", ["resume", "allow_missing", "init_from"])
def test_an_average_that_does_not_fit_is_a_mismatch(tmp_path, kind, way):
    base = net(0)
    saved = average(kind, base)[0] if way == "resume" else None
    path = CheckpointManager(tmp_path, model=base, model_ema=saved).save(0)
    keywords = {"model": (model := net(1)), "model_ema": average(kind, net(width=3))[0]}
    if way == "init_from":
        manager = CheckpointManager(tmp_path / "new", **keywords, init_from=path)
    else:
        manager = CheckpointManager(tmp_path, **keywords)
    with pytest.raises(MismatchError, match="model_ema does not fit"):
        manager.resume(allow_missing="model_ema")
    assert weights(model) == weights(net(1))


class Masters(optim.SGD):
    """Steps fp32 copies of a model's weights."""

    def __init__(self, model):
        self.masters = [tensor.detach().float() for tensor in model.parameters()]
        super().__init__(model.parameters())


@pytest.mark.parametrize("way", ["init_from", "skip"])
def test_copies_that_a_load_leaves_stale_are_named(tmp_path, caplog, way):
    path = CheckpointManager(tmp_path, model=net(0)).save(0)
    model = net(1).bfloat16()
    state = {"teacher": copy.deepcopy(model), "unrelated": net(2), "own": [model[0].weight]}
    keywords = {"model": model, "optimizer": Masters(model), "state": state}
    if way == "skip":
        CheckpointManager(tmp_path, **keywords).resume(skip=["optimizer", *state])
    else:
        CheckpointManager(tmp_path / "new", **keywords, init_from=path).resume()
    named = [line.split()[0] for line in warned(caplog, "stale-copy").splitlines()]
    assert sorted(named) == ["optimizer.masters.0", "teacher.0.weight"]


@pytest.mark.libraries
def test_a_warm_start_with_no_other_copy_is_silent(tmp_path, caplog):
    path = CheckpointManager(tmp_path, model=net(0)).save(0)
    keywords, _ = build("ema-pytorch")
    CheckpointManager(tmp_path / "new", **keywords, init_from=path).resume()
    assert torch.equal(keywords["model"](X), net(0)(X))
    assert not caplog.text
