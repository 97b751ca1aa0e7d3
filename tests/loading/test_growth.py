"""A model that has gained tensors or rows keeps all the state that it had."""

import copy
import re
from ast import literal_eval
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from ckptmgr import CheckpointError, CheckpointManager, MismatchError
from tests.distributed.launch import MODES, in_small_pieces, launch
from tests.helpers import assert_same, codes, one_read, warned
from tests.objects.test_averages import KINDS, average

pytestmark = pytest.mark.usefixtures("either_read")
PATTERNS = ["model.embed.weight", "model.adapter.*"]


class Net(nn.Module):
    """It grows by rows in a tied embedding, and by a layer between two old ones."""

    def __init__(self, tokens=5, is_grown=False, width=4):
        super().__init__()
        torch.manual_seed(tokens)
        self.embed = nn.Embedding(tokens, width)
        self.adapter = nn.Linear(width, width) if is_grown else nn.Identity()
        self.body = nn.Linear(width, width)
        self.out = nn.Linear(width, tokens, bias=False)
        self.out.weight = self.embed.weight

    def forward(self, ids):
        return self.out(self.body(self.adapter(self.embed(ids))))


grown_net = partial(Net, 8, True)


def train(model, optimizer, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.arange(5)).square().mean().backward()
        optimizer.step()


def saved_run(folder, make=lambda model: optim.AdamW(model.parameters()), **others):
    train(model := Net(), optimizer := make(model))
    CheckpointManager(folder, model=model, optimizer=optimizer, **others).save(0)
    return model, optimizer


def advised(error):
    return literal_eval(re.search(r"allow_missing=(\[.*\])\)", str(error))[1])


def test_old_rows_are_restored_and_new_ones_stay_the_scripts(tmp_path, caplog):
    old, old_optimizer = saved_run(tmp_path)
    optimizer = optim.AdamW((model := grown_net()).parameters())
    manager = CheckpointManager(tmp_path, model=model, optimizer=optimizer)
    assert manager.resume(allow_missing=PATTERNS) == 1

    built = grown_net()
    assert torch.equal(model.embed.weight, torch.cat([old.embed.weight, built.embed.weight[5:]]))
    assert model.out.weight is model.embed.weight
    assert_same(model.adapter.state_dict(), built.adapter.state_dict())
    assert_same(optimizer.state[model.body.bias], old_optimizer.state[old.body.bias])
    assert model.adapter.weight not in optimizer.state
    before = old_optimizer.state[old.embed.weight]
    for key in ("exp_avg", "exp_avg_sq"):
        expected = torch.cat([before[key], torch.zeros(3, 4)])
        assert torch.equal(optimizer.state[model.embed.weight][key], expected)

    train(model, optimizer)
    manager.save(1)
    again = optim.AdamW((requeued := grown_net()).parameters())
    CheckpointManager(tmp_path, model=requeued, optimizer=again).resume(allow_missing=PATTERNS)
    assert_same(requeued.state_dict(), model.state_dict())
    assert_same(again.state_dict()["state"], optimizer.state_dict()["state"])
    assert not codes(caplog)


def test_what_no_pattern_names_raises_and_the_error_has_patterns_that_work(tmp_path):
    saved_run(tmp_path)
    optimizer = optim.AdamW((model := grown_net()).parameters())
    manager = CheckpointManager(tmp_path, model=model, optimizer=optimizer)
    for given in ([], ["model"], ["model.adapter.weight"], ["model.out.*"]):
        with pytest.raises(MismatchError) as caught:
            manager.resume(allow_missing=given)
        assert_same(model.state_dict(), grown_net().state_dict())
        assert "model.body" not in str(advised(caught.value))
        other = optim.AdamW((twin := grown_net()).parameters())
        resumed = CheckpointManager(tmp_path, model=twin, optimizer=other)
        assert resumed.resume(allow_missing=advised(caught.value)) == 1
    with pytest.raises(CheckpointError, match=r"'model\.adapter\.\*'"):
        manager.resume(allow_missing=["adapter.*"])


@pytest.mark.parametrize("model", [partial(Net, 3), partial(Net, 8, width=6), nn.Identity])
def test_no_pattern_lets_a_model_shrink_or_widen(tmp_path, model):
    CheckpointManager(tmp_path, model=Net()).save(0)
    for given in ([], ["*"]):
        with pytest.raises(MismatchError, match="init_from"):
            CheckpointManager(tmp_path, model=model()).resume(allow_missing=given)


def test_an_adapter_in_every_layer_takes_one_pattern(tmp_path):
    def layers(*names):
        blocks = ({name: nn.Linear(1, 1) for name in names} for _ in range(9))
        return nn.Sequential(*map(nn.ModuleDict, blocks))

    CheckpointManager(tmp_path, model=layers("base")).save(0)
    with pytest.raises(MismatchError) as caught:
        CheckpointManager(tmp_path, model=layers("base", "lora")).resume()
    assert advised(caught.value) == ["model.*.lora.*"]


def test_a_layer_that_was_frozen_may_join_the_optimizer(tmp_path):
    old, old_optimizer = saved_run(tmp_path, lambda model: optim.Adam(model.body.parameters()))
    optimizer = optim.Adam((model := Net()).parameters())
    manager = CheckpointManager(tmp_path, model=model, optimizer=optimizer)
    with pytest.raises(MismatchError) as caught:
        manager.resume()
    manager.resume(allow_missing=advised(caught.value))
    assert_same(model.state_dict(), old.state_dict())
    assert_same(optimizer.state[model.body.bias], old_optimizer.state[old.body.bias])


@pytest.mark.parametrize("at", [0, 1])
@pytest.mark.parametrize("kind", ["cosine", "plateau"])
def test_a_new_layer_may_have_a_group_of_its_own(tmp_path, at, kind):
    def build(model):
        groups = [{"params": [model.embed.weight, *model.body.parameters()]}]
        if isinstance(model.adapter, nn.Linear):
            groups.insert(at, {"params": model.adapter.parameters(), "lr": 0.5})
        optimizer = optim.AdamW(groups, lr=0.1)
        scheduler = optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        if kind == "cosine":
            scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
        manager = CheckpointManager(tmp_path, model=model, optimizer=optimizer, scheduler=scheduler)
        for _ in range(manager.resume(allow_missing=PATTERNS), 2):
            train(model, optimizer)
            scheduler.step(*[1.0] * (kind == "plateau"))
        manager.save(1 + (len(groups) > 1))
        return scheduler.get_last_lr()

    build(Net())
    expected = [0.05 if kind == "cosine" else 0.01]
    expected.insert(at, 0.25 if kind == "cosine" else 0.5)
    assert build(grown_net()) == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        partial(optim.SGD, momentum=0.9),
        partial(optim.Adagrad, initial_accumulator_value=0.5),
        partial(optim.Adam, amsgrad=True, fused=True),
        optim.Rprop,
        optim.Adafactor,
    ],
)
def test_a_new_row_starts_as_its_optimizer_starts_any(tmp_path, caplog, make):
    old, old_optimizer = saved_run(tmp_path, lambda model: make(model.named_parameters()))
    optimizer = make((model := grown_net()).named_parameters())
    CheckpointManager(tmp_path, model=model, optimizer=optimizer).resume(allow_missing=PATTERNS)
    fresh = make([unmoved := nn.Parameter(torch.ones(8, 4))])
    unmoved.grad = torch.zeros(8, 4)
    fresh.step()
    for key, before in old_optimizer.state[old.embed.weight].items():
        expected = before
        if len(before.shape) and len(before) == 5:
            expected = torch.cat([before, fresh.state[unmoved][key][5:]])
        assert torch.equal(optimizer.state[model.embed.weight][key], expected), key
    train(model, optimizer)
    assert not codes(caplog)


class Unusual(optim.SGD):
    """It keeps a copy of the first weights as `z`, or a matrix of rows by rows."""

    def __init__(self, params, key):
        super().__init__([{"params": params, "key": key}])
        for parameter in self.param_groups[0]["params"]:
            value = torch.eye(len(parameter)) if key == "left" else parameter.detach().clone()
            self.state[parameter][key] = value


def test_a_copy_of_the_weights_gets_the_new_rows_and_other_state_restarts(tmp_path, caplog):
    for key in ("z", "left"):
        saved_run(tmp_path / key, lambda model, key=key: Unusual(model.parameters(), key))
        optimizer = Unusual((model := grown_net()).parameters(), key)
        manager = CheckpointManager(tmp_path / key, model=model, optimizer=optimizer)
        manager.resume(allow_missing=PATTERNS)
        if key == "z":
            expected = torch.cat([Net().embed.weight, grown_net().embed.weight[5:]])
            assert torch.equal(optimizer.state[model.embed.weight][key], expected)
    assert model.embed.weight not in optimizer.state
    assert model.body.weight in optimizer.state
    assert "model.embed.weight" in warned(caplog, "state-restarted")


@pytest.mark.parametrize("kind", KINDS)
def test_an_average_gains_what_its_model_does(tmp_path, kind):
    ema, update, old = average(kind, model := Net())
    for _ in range(4):
        train(model, optim.SGD(model.parameters(), 0.1))
        update()
    CheckpointManager(tmp_path, model=model, model_ema=ema).save(0)
    ema, update, averaged = average(kind, model := grown_net())
    manager = CheckpointManager(tmp_path, model=model, model_ema=ema)
    with pytest.raises(MismatchError) as caught:
        manager.resume()
    assert advised(caught.value) == ["model.embed.*", "model.adapter.*", "model.out.*"]
    manager.resume(allow_missing=PATTERNS)
    embed, *body = old()
    built = grown_net()
    expected = [torch.cat([embed, built.embed.weight[5:]]), *built.adapter.parameters(), *body]
    assert [each.tolist() for each in averaged()] == [each.tolist() for each in expected]
    update()


def test_a_parameter_in_a_container_may_gain_rows(tmp_path):
    def build(rows):
        prompt = nn.Parameter(torch.full((rows, 2), float(rows)))
        optimizer = optim.SGD([prompt], lr=0, momentum=0.9)
        state = {"extra": {"prompt": prompt}}
        return prompt, optimizer, CheckpointManager(tmp_path, optimizer=optimizer, state=state)

    prompt, optimizer, manager = build(2)
    prompt.sum().backward()
    optimizer.step()
    manager.save(0)
    prompt, optimizer, manager = build(3)
    manager.resume(allow_missing=["extra.prompt"])
    assert prompt[:, 0].tolist() == [2, 2, 3]
    assert optimizer.state[prompt]["momentum_buffer"][:, 0].tolist() == [1, 1, 0]


def test_another_tools_file_goes_by_position(tmp_path):
    train(old := Net(), old_optimizer := optim.AdamW(old.parameters()))
    theirs = {"model": old.state_dict(), "optimizer": old_optimizer.state_dict(), "epoch": 0}
    torch.save(theirs, path := tmp_path / "theirs.pth")
    optimizer = optim.AdamW((model := grown_net()).parameters())
    manager = CheckpointManager(tmp_path / "run", model=model, optimizer=optimizer)
    assert manager.resume(path, allow_missing=PATTERNS) == 1
    assert_same(optimizer.state[model.body.bias], old_optimizer.state[old.body.bias])
    moment = optimizer.state[model.embed.weight]["exp_avg"]
    assert torch.equal(moment[:5], old_optimizer.state[old.embed.weight]["exp_avg"])


def wrapped(layout, model):
    ema = AveragedModel(copy.deepcopy(model))
    if layout == "fsdp2":
        model, ema.module = fully_shard(model), fully_shard(ema.module)
    elif layout == "fsdp1":
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    else:
        model = DistributedDataParallel(model)
    optimizer = optim.AdamW(model.parameters())
    if layout == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), optim.AdamW, lr=1e-3)
    return {"model": model, "optimizer": optimizer, "model_ema": ema}


def grow_on_ranks(rank, folder):
    in_small_pieces()
    for layout, mode in LAYOUTS.items():
        objects = wrapped(layout, Net(290, True, 8))
        manager = CheckpointManager(folder / layout, **objects, **MODES[mode])
        manager.resume(folder / "old", allow_missing=PATTERNS)
        CheckpointManager(folder / f"{layout} again", **objects).save(0)
        train(objects["model"], objects["optimizer"])


LAYOUTS = {"ddp": "main", "fsdp2": "all", "fsdp1": "main", "zero": "all"}


@pytest.mark.processes
@one_read
def test_it_grows_on_ranks_as_it_does_alone(tmp_path):
    def alone(model):
        optimizer = optim.AdamW(model.parameters())
        return {"model": model, "optimizer": optimizer, "model_ema": AveragedModel(model)}

    old = alone(Net(130, width=8))  # of three ranks, one gets old rows, one both, and one new rows
    train(old["model"], old["optimizer"])
    CheckpointManager(tmp_path / "old", **old).save(0)
    manager = CheckpointManager(tmp_path / "alone", **alone(Net(290, True, 8)))
    expected = torch.load(manager.save(manager.resume(tmp_path / "old", allow_missing=PATTERNS)))

    launch(grow_on_ranks, tmp_path, size=3)
    for layout in LAYOUTS:
        found = torch.load(tmp_path / f"{layout} again/checkpoint-0.pth")
        for key in ("model", "model_ema"):
            torch.testing.assert_close(found[key], expected[key], rtol=0, atol=0)
        states = found["optimizer"]["state"], expected["optimizer"]["state"]
        torch.testing.assert_close(*states, rtol=0, atol=0)
