"""A run that has extras, and whose script is changed between two launches."""

import array
import datetime
import decimal
import fractions
import random
import time
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

from ckptmgr import CheckpointManager, MismatchError
from tests.helpers import codes, seed_all
from tests.objects.extras.runs import assert_resumes_twice, descend, training
from tests.objects.runs import X, net


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def run(folder, build, stop, exclude=(), **options):
    seed_all(stop)
    keywords, step = build()
    records = []
    with CheckpointManager(folder, **keywords, exclude=exclude) as manager:
        for n in range(manager.resume(**options), stop):
            records.append(step(n))
            manager.save(n)
    return records


def halving(p=0.5, lr=0.1):
    model = nn.Sequential(net(), nn.Dropout(p))
    model.limits = (p, 1.0)
    optimizer = optim.SGD(model.parameters(), lr)

    def step(n):
        model[1].p /= 2
        model.limits = (model[1].p, 1.0)
        return model[1].p, optimizer.param_groups[0]["lr"]

    return {"model": model, "optimizer": optimizer}, step


def test_one_warning_lists_attributes_and_options_alike(tmp_path, caplog):
    run(tmp_path, halving, 1)
    assert run(tmp_path, partial(halving, 0.2, 0.01), 2) == [(0.1, 0.01)]
    assert codes(caplog) == ["settings-changed"]
    for name in ("model.1.p", "model.limits", "param_groups[0].lr"):
        assert name in caplog.text


def test_an_attribute_that_has_lost_to_the_checkpoint_can_still_be_applied(tmp_path, caplog):
    changed = partial(halving, 0.2)
    run(tmp_path, halving, 1)
    assert run(tmp_path, changed, 2, settings="checkpoint") == [(0.125, 0.1)]
    assert run(tmp_path, changed, 3) == [(0.0625, 0.1)]
    assert codes(caplog) == ["settings-overwritten"]
    assert run(tmp_path, changed, 4, settings="script") == [(0.1, 0.1)]


def test_a_script_may_adopt_the_value_that_the_loop_had_reached(tmp_path, caplog):
    run(tmp_path, halving, 1)
    assert run(tmp_path, partial(halving, 0.25), 2) == [(0.125, 0.1)]
    assert run(tmp_path, partial(halving, 0.25), 3) == [(0.0625, 0.1)]
    assert not caplog.text


def test_an_excluded_rate_is_the_scripts_as_it_stands(tmp_path, caplog):
    run(tmp_path, halving, 1)
    found = run(tmp_path, partial(halving, lr=0.01), 2, exclude=["optimizer.param_groups.*.lr"])
    assert found == [(0.125, 0.01)]
    assert not caplog.text


def test_a_random_start_or_a_clock_is_no_setting(tmp_path, caplog):
    def build():
        walker = Box(x=random.random(), at=(torch.rand(()).item(), 0), since=time.time_ns())

        def step(n):
            walker.x += 1
            walker.at = (walker.at[0] + 1, n)
            walker.since = time.time_ns()
            return walker.x, walker.at

        return {"state": {"walker": walker}}, step

    assert_resumes_twice(tmp_path, build, stops=(1, 2, 3))
    assert not caplog.text


def test_a_quotient_is_a_setting(tmp_path):
    run(tmp_path, partial(halving, 1 / 7), 1)
    assert run(tmp_path, partial(halving, 1 / 3), 2) == [(1 / 6, 0.1)]


def test_an_attribute_does_not_go_to_another_layer_in_its_place(tmp_path, caplog):
    run(tmp_path, halving, 1)
    model = nn.Sequential(net(), nn.ReLU())
    CheckpointManager(tmp_path, model=model).resume()
    assert not hasattr(model[1], "p")
    assert "extras-not-restored" in codes(caplog)


class WithOwnLoad(Box):
    def state_dict(self):
        return {name: part.state_dict() for name, part in vars(self).items()}

    def load_state_dict(self, state):
        for name, part in vars(self).items():
            part.load_state_dict(state[name])


def agent(kind, lr=0.1, length=6):
    model = net()
    optimizer = optim.Adam(model.parameters(), lr)
    warm_up = lr_scheduler.LinearLR(optimizer, total_iters=1)
    cosine = lr_scheduler.CosineAnnealingLR(optimizer, length)
    scheduler = lr_scheduler.SequentialLR(optimizer, [warm_up, cosine], [1])

    def step(n):
        rate = optimizer.param_groups[0]["lr"]
        descend(model, optimizer)
        scheduler.step()
        return rate

    return {"state": {"agent": kind(model=model, optimizer=optimizer, scheduler=scheduler)}}, step


def rates_of(build, stop):
    _, step = build()
    return [step(n) for n in range(stop)]


@pytest.mark.parametrize("kind", [Box, WithOwnLoad])
def test_a_schedule_inside_an_object_is_settled_as_a_registered_one(tmp_path, caplog, kind):
    old = partial(agent, kind)
    new = partial(agent, kind, 0.01, 20)
    run(tmp_path, old, 3)
    kept = run(tmp_path, new, 4, settings="checkpoint") + run(tmp_path, new, 5)
    assert kept == rates_of(old, 5)[3:]
    applied = run(tmp_path, new, 6, settings="script") + run(tmp_path, new, 7)
    assert applied == pytest.approx(rates_of(new, 7)[5:])
    assert codes(caplog) == ["settings-overwritten", "settings-changed"]


def linear_decay(step, length):
    return 1 - step / length


def unfreezing(own_rate=None, lr=0.1, length=6, decay=0.0, is_new_function=False):
    model = net()
    head, *body = reversed(list(model.requires_grad_(False).parameters()))
    optimizer = optim.AdamW([head.requires_grad_()], lr, weight_decay=decay)
    function = partial(linear_decay, length=length)  # as transformers' are
    scheduler = lr_scheduler.LambdaLR(optimizer, function)

    def step(n):
        if n == 0:
            rate = own_rate or lr
            parameters = [each.requires_grad_() for each in body]
            optimizer.add_param_group({"params": parameters, "lr": rate, "initial_lr": rate})
            scheduler.base_lrs.append(rate)
            scheduler.lr_lambdas.append((lambda n: 1) if is_new_function else function)
        found = [group[key] for group in optimizer.param_groups for key in ("lr", "weight_decay")]
        descend(model, optimizer)
        scheduler.step()
        return found

    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}, step


@pytest.mark.parametrize("own_rate", [None, 0.003])
def test_a_group_that_training_added_follows_what_it_took_from_the_script(tmp_path, own_rate):
    new = partial(unfreezing, own_rate, lr=0.02, length=12, decay=0.5)
    run(tmp_path, partial(unfreezing, own_rate), 2)
    found = run(tmp_path, new, 4) + run(tmp_path, new, 5)
    assert np.allclose(found, rates_of(new, 5)[2:])


def test_a_function_that_training_gave_a_scheduler_is_missed_at_once(tmp_path):
    build = partial(unfreezing, is_new_function=True)
    run(tmp_path, build, 1)
    with pytest.raises(MismatchError, match="lr_lambdas"):
        run(tmp_path, build, 2)


def test_an_optimizer_inside_an_object_may_gain_a_group_and_a_new_scheduler(tmp_path, caplog):
    def build():
        model = net()
        head, *body = reversed(list(model.parameters()))
        optimizer = optim.Adam([head], 0.1)
        holder = Box(optimizer=optimizer, scheduler=lr_scheduler.StepLR(optimizer, 2))

        def step(n):
            if n == 0:
                optimizer.add_param_group({"params": body, "lr": 0.01})
                holder.scheduler = lr_scheduler.StepLR(optimizer, 3, 0.5)
            loss = descend(model, optimizer)
            holder.scheduler.step()
            return loss

        return {"model": model, "state": {"holder": holder}}, step

    assert_resumes_twice(tmp_path, build, stops=(1, 2, 5))
    assert not caplog.text


def test_a_rollback_drops_the_gradients_of_a_group_that_it_drops(tmp_path):
    keywords, step = unfreezing()
    manager = CheckpointManager(tmp_path, **keywords)
    manager.save(0)
    step(0)
    keywords["model"](X).sum().backward()
    manager.rollback(0)
    assert all(each.grad is None for each in keywords["model"].parameters())


def test_a_new_layers_group_is_not_taken_for_one_that_training_added(tmp_path):
    def build(**new):
        model = nn.ModuleDict({"body": nn.Linear(2, 2), "head": nn.Linear(2, 2), **new})
        groups = [{"params": layer.parameters(), "lr": 0.5} for layer in new.values()]
        optimizer = optim.SGD([{"params": model.head.parameters()}, *groups], 0.1)
        return model, optimizer, CheckpointManager(tmp_path, model=model, optimizer=optimizer)

    model, optimizer, manager = build()
    optimizer.add_param_group({"params": model.body.parameters(), "lr": 0.01})
    manager.save(0)
    model, optimizer, manager = build(other=nn.Linear(2, 2))
    manager.resume(allow_missing=["model.other"])
    assert [group["lr"] for group in optimizer.param_groups] == [0.1, 0.5, 0.01]
    assert optimizer.param_groups[2]["params"][0] is model.body.weight


@pytest.mark.usefixtures("either_read")
def test_gradients_and_extras_keep_their_old_rows(tmp_path, caplog):
    def build(rows):
        model = nn.Embedding(rows, 1)
        model.uses = torch.zeros(rows)
        replay = Box(rows=np.full(rows, 7.0))
        keywords, _ = training(model, state={"replay": replay})
        return model, replay, CheckpointManager(tmp_path, **keywords)

    model, replay, manager = build(2)
    model.weight.sum().backward()
    model.uses = model.uses + 3
    replay.rows += 1
    manager.save(0)
    model, replay, manager = build(3)
    with pytest.raises(MismatchError, match=r"allow_missing=\['replay.rows'\]"):
        manager.resume(allow_missing=["model.weight"])
    manager.resume(allow_missing=["model.weight", "model.uses", "replay.rows"])
    assert model.weight.grad.flatten().tolist() == [1, 1, 0]
    assert model.uses.tolist() == [3, 3, 0]
    assert replay.rows.tolist() == [8, 8, 7]
    assert not caplog.text


def test_dates_and_exact_numbers_are_data(tmp_path, caplog):
    now = datetime.datetime.now(datetime.UTC)
    values = [now, now.date(), datetime.timedelta(1, 2, 3), range(1, 9, 2)]
    values += [fractions.Fraction(1, 3), decimal.Decimal("0.10")]
    manager = CheckpointManager(tmp_path, state={"box": (saved := Box(values=None))})
    saved.values = values
    manager.save(0)
    CheckpointManager(tmp_path, state={"box": (box := Box(values=None))}).resume()
    assert repr(box.values) == repr(values)
    assert not caplog.text


def test_a_new_object_with_hidden_contents_is_named(tmp_path, caplog):
    class Samples(array.array):  # as a DataFrame's blocks do, it has a compiled base
        pass

    manager = CheckpointManager(tmp_path, state={"box": (box := Box(samples=Samples("f")))})
    box.samples = Samples("f", [1])
    manager.save(0)
    assert codes(caplog) == ["extra-not-saved"]


def test_a_network_that_never_trained_and_is_built_otherwise_is_named(tmp_path, caplog):
    for seed in range(2):
        seed_all(seed)
        manager = CheckpointManager(tmp_path, state={"agent": Box(target=nn.Linear(8, 8))})
        manager.save(manager.resume())
    assert codes(caplog) == ["unsaved-buffer-differs"]
