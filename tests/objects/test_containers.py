"""Lists, dicts and dataclasses, with objects in them or with keys that come and go."""

import dataclasses
import random
from argparse import Namespace
from collections import namedtuple

import attrs
import pytest
import torch
from torch import nn, optim
from torch.optim.lr_scheduler import StepLR

from ckptmgr import CheckpointError, CheckpointManager, DivergedError, MismatchError
from tests.helpers import assert_same, codes
from tests.objects.runs import X, assert_goes_on_exactly, net, step, weights

pytestmark = pytest.mark.usefixtures("either_read")

Pair = namedtuple("Pair", "optimizer scheduler")


@dataclasses.dataclass
class Agent:
    critic: nn.Module
    pair: Pair
    steps: int = 0


def pair_for(module):
    return Pair(optimizer := optim.Adam(module.parameters(), 0.1), StepLR(optimizer, 2))


def test_lists_as_keywords(tmp_path, caplog):
    def build():
        model = net()
        optimizers, schedulers = zip(pair_for(model[0]), pair_for(model[2]), strict=True)

        def take_step():
            for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                step(model, optimizer)
                scheduler.step()
            return model(X)

        return {"model": [*model], "optimizer": optimizers, "scheduler": [*schedulers]}, take_step

    assert_goes_on_exactly(tmp_path, build)
    assert not caplog.text


def test_objects_and_data_at_any_depth(tmp_path):
    def build():
        agent = Agent(critic := net(), pair_for(critic))
        streams = {"torch": [torch.Generator().manual_seed(torch.initial_seed())], "sum": 0.0}
        streams["python"] = random.Random(torch.initial_seed())

        def take_step():
            step(critic, agent.pair.optimizer, torch.rand(2, 8, generator=streams["torch"][0]))
            agent.pair.scheduler.step()
            agent.steps += 1
            streams["sum"] += streams["python"].random()
            return agent.critic(X) * agent.steps + streams["sum"]

        return {"state": {"all": {"agents": [agent]}}, "rank_state": {"draws": streams}}, take_step

    assert_goes_on_exactly(tmp_path, build)


def test_skip_takes_a_container_or_one_object_in_it(tmp_path):
    def resumed(skip):
        nets = {"a": net(1), "b": net(1)}
        CheckpointManager(tmp_path, state={"nets": nets}).resume(skip=skip)
        return [name for name, module in nets.items() if weights(module) == weights(net(0))]

    CheckpointManager(tmp_path, state={"nets": {"a": net(0), "b": net(0)}}).save(0)
    assert resumed("nets") == []
    assert resumed("nets['a']") == ["b"]


def test_a_list_that_has_gained_an_object_needs_allow_missing(tmp_path):
    CheckpointManager(tmp_path, state={"nets": [net(0)]}).save(0)
    manager = CheckpointManager(tmp_path, state={"nets": (nets := [net(1), net(2)])})
    with pytest.raises(MismatchError, match=r"allow_missing=\['nets\[1\]'\]"):
        manager.resume()
    manager.resume(allow_missing=["nets[1]"])
    assert [*map(weights, nets)] == [weights(net(0)), weights(net(2))]


@pytest.mark.parametrize("kind", [dict, Namespace])
def test_an_object_that_takes_the_place_of_a_none_is_saved(tmp_path, kind):
    manager = CheckpointManager(tmp_path, state={"box": (box := kind(count=1, late=None))})
    (box if kind is dict else vars(box))["late"] = net(1)
    manager.save(0)
    CheckpointManager(tmp_path, state={"box": kind(count=0, late=(late := net()))}).resume()
    assert weights(late) == weights(net(1))


def test_objects_that_the_run_adds_or_replaces_are_saved(tmp_path):
    manager = CheckpointManager(tmp_path, state={"a": (a := []), "b": (b := {"net": net(0)})})
    a.append(net(1))
    b["net"] = net(2)
    manager.save(0)
    CheckpointManager(tmp_path, state={"a": (a := [net()]), "b": (b := {"net": net()})}).resume()
    assert weights(a[0]) == weights(net(1))
    assert weights(b["net"]) == weights(net(2))


def test_the_nan_guard_reaches_into_containers(tmp_path):
    (module := net())[0].bias.data.fill_(torch.nan)
    with pytest.raises(DivergedError, match=r"nets\[0\]"):
        CheckpointManager(tmp_path, state={"nets": [module]}).save(0)


def test_dataclasses_are_restored_in_place(tmp_path):
    @dataclasses.dataclass(frozen=True, slots=True)
    class Totals:
        tokens: int
        losses: torch.Tensor

    @attrs.define
    class Progress:
        best: float
        totals: Totals

    def build(value):
        return Progress(float(value), Totals(value, torch.full((2,), value)))

    CheckpointManager(tmp_path, state={"progress": build(3)}).save(0)
    losses = (totals := (progress := build(0)).totals).losses
    CheckpointManager(tmp_path, state={"progress": progress}).resume()
    assert progress.best == 3
    assert totals.tokens == 3
    assert losses.tolist() == [3, 3]


def test_a_key_that_the_script_has_gained_keeps_its_value(tmp_path):
    CheckpointManager(tmp_path, state={"p": {"old": 5, "inner": {"a": 1}}}).save(0)
    new = nn.Parameter(torch.ones(1))
    progress = {"renamed": 0, "inner": {"a": 0, "b": new}}
    CheckpointManager(tmp_path, state={"p": progress}).resume()
    assert progress == {"old": 5, "renamed": 0, "inner": {"a": 1, "b": new}}


def test_a_key_that_the_run_removed_stays_gone_in_every_later_launch(tmp_path):
    def build():
        progress = {"inner": {"warmup": 3}}
        return progress, CheckpointManager(tmp_path, state={"p": progress})

    progress, manager = build()
    del progress["inner"]["warmup"]
    manager.save(0)
    for _ in range(2):
        progress, manager = build()
        manager.save(manager.resume())
        assert progress == {"inner": {}}


def test_a_rollback_drops_a_key_that_the_run_added_later(tmp_path):
    manager = CheckpointManager(tmp_path, state={"p": (progress := {"a": 1})})
    manager.save(manager.resume())
    progress["later"] = 1
    manager.rollback(0)
    assert progress == {"a": 1}


def test_attrs_and_ml_collections_configs_work_as_args(tmp_path):
    from ml_collections import ConfigDict

    @attrs.frozen
    class Settings:
        lr: float
        data: ConfigDict

    data = ConfigDict({"size": 4, "hub": {"api_key": "abc"}})
    data.double = data.get_ref("size") * 2
    saved = [
        CheckpointManager(tmp_path / n, args=a).save(0)
        for n, a in zip("ab", (data, Settings(0.1, data)), strict=True)
    ]
    config, settings = (torch.load(path)["args"] for path in saved)
    assert config.double == 8
    assert config.hub["api_key"] != "abc"
    assert settings == {"lr": 0.1, "data": config}


def test_a_list_that_a_script_saved_itself(tmp_path, caplog):
    def build():
        model = net()
        return model, [optim.Adam(model[index].parameters()) for index in (0, 2)]

    saved, optimizers = build()
    step(saved, optimizers[1])
    state = {"model": saved.state_dict(), "optimizer": [each.state_dict() for each in optimizers]}
    torch.save(state, tmp_path / "checkpoint-0.pth")
    model, optimizers = build()
    CheckpointManager(tmp_path, model=model, optimizer=optimizers).resume()
    assert [len(each.state) for each in optimizers] == [0, 2]
    assert "unregistered-object" not in codes(caplog)


class Attributes(dict):
    __getattr__ = dict.__getitem__


@pytest.mark.parametrize("wrap", [lambda pair: pair, lambda pair: Attributes(a=Attributes(b=pair))])
def test_a_named_tuple_or_a_dict_with_attributes(tmp_path, wrap):
    def build():
        pair = pair_for(model := net())

        def take_step():
            step(model, pair.optimizer)
            pair.scheduler.step()
            return model(X)

        return {"model": model, "state": {"pair": wrap(pair)}}, take_step

    assert_goes_on_exactly(tmp_path, build)


def test_a_dict_with_attributes_is_no_average(tmp_path):
    path = CheckpointManager(tmp_path, model=net()).save(0)
    keywords = {"model": net(), "state": {"totals": Attributes(a=1)}, "init_from": path}
    assert CheckpointManager(tmp_path / "new", **keywords).resume() == 0


def test_a_namespace_keeps_what_it_has_gained_and_not_what_the_run_removed(tmp_path):
    manager = CheckpointManager(tmp_path, state={"p": (p := Namespace(count=1, warmup=2))})
    del p.warmup
    manager.save(0)
    CheckpointManager(tmp_path, state={"p": (p := Namespace(count=0, warmup=2, new=3))}).resume()
    assert p == Namespace(count=1, new=3)


@pytest.mark.parametrize(("value", "advice"), [(3, "Put it in a dict"), (print, "Give it state_")])
def test_a_dict_is_advised_only_for_what_it_could_save(tmp_path, value, advice):
    with pytest.raises(CheckpointError, match=advice):
        CheckpointManager(tmp_path, state={"value": value})


@pytest.mark.parametrize("entry", ["optimizers", "optimizer_states"])
def test_a_scripts_own_list_may_have_a_plural_name(tmp_path, entry):
    states = [optim.Adam(layer.parameters(), 0.5).state_dict() for layer in net()[::2]]
    torch.save({entry: states, "epoch": 0}, tmp_path / "own.pth")
    optimizers = [optim.Adam(layer.parameters()) for layer in net()[::2]]
    CheckpointManager(tmp_path / "run", optimizer=optimizers).resume(tmp_path / "own.pth")
    assert [each.param_groups[0]["lr"] for each in optimizers] == [0.5, 0.5]


def test_rollback_restores_what_resume_does_and_takes_its_options(tmp_path):
    def build(**more):
        heads, progress = {}, {"steps": 0}
        manager = CheckpointManager(tmp_path, state={"heads": heads, "progress": progress, **more})
        heads["first"] = nn.Linear(2, 2)
        return manager, heads, progress

    manager, saved, progress = build()
    progress["steps"] = 5
    manager.save(manager.resume())
    manager.save(1)
    manager, heads, progress = build(added={"count": 1})
    with pytest.raises(MismatchError, match="no state for added"):
        manager.rollback(0)
    assert len(manager.checkpoints()) == 2
    assert manager.rollback(0, skip=["progress"], allow_missing=["added"]) == 1
    assert_same(heads["first"].state_dict(), saved["first"].state_dict())
    assert progress == {"steps": 0}
    assert len(manager.checkpoints()) == 1


def test_a_rollback_that_is_refused_advises_a_rollback(tmp_path):
    manager = CheckpointManager(tmp_path, state={"table": torch.zeros(2)})
    manager.save(0)
    with pytest.raises(MismatchError, match=r"rollback\(0, skip=\['table'\]\)"):
        CheckpointManager(tmp_path, state={"table": torch.zeros(3)}).rollback(0)
