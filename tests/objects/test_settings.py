"""A script that has changed its settings goes on as an unbroken run with them would."""

import random
import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as lr
from torch.optim.swa_utils import SWALR, AveragedModel, get_ema_multi_avg_fn

from ckptmgr import CheckpointError, CheckpointManager, ElasticLoader, MismatchError
from tests.distributed.launch import launch
from tests.helpers import REPO, codes, warned
from tests.objects.test_averages import timm_averages

CHANGED = "settings-changed"
OVERWRITTEN = "settings-overwritten"


def transformers_schedule(name, optimizer, n):
    transformers = pytest.importorskip("transformers")
    return transformers.get_scheduler(name, optimizer, n // 4, n)


def by_attribute(optimizer, n):
    module = Configured(steps=n, rank=random.random())
    return lr.LambdaLR(optimizer, lambda step: 1 - step / module.hparams.steps)


class Configured:
    def __init__(self, **values):
        self._hparams = SimpleNamespace(**values)

    @property
    def hparams(self):
        return self._hparams


class Decay:
    def __init__(self, steps):
        self.steps = steps

    def __call__(self, step):
        return 1 - step / self.steps


def warm_cosine(optimizer, n):
    return [
        lr.LinearLR(optimizer, 2 / n, total_iters=n // 4),
        lr.CosineAnnealingLR(optimizer, n, eta_min=1e-4),
    ]


def base(optimizer):
    return optimizer.defaults["lr"]


SCHEDULES = {
    "step": lambda o, n: lr.StepLR(o, n // 4, 0.5),
    "multistep": lambda o, n: lr.MultiStepLR(o, [n // 4, n // 2]),
    "constant": lambda o, n: lr.ConstantLR(o, 4 / n, n // 2),
    "linear": lambda o, n: lr.LinearLR(o, 2 / n, total_iters=n),
    "exponential": lambda o, n: lr.ExponentialLR(o, 1 - 1 / n),
    "polynomial": lambda o, n: lr.PolynomialLR(o, n, 2),
    "cosine": lambda o, n: lr.CosineAnnealingLR(o, n, 1e-4),
    "restarts": lambda o, n: lr.CosineAnnealingWarmRestarts(o, n // 6, 2),
    "cyclic": lambda o, n: lr.CyclicLR(o, base(o), 1, n // 4, mode="triangular2"),
    "cyclic function": lambda o, n: lr.CyclicLR(o, base(o), 1, 4, scale_fn=lambda x: 1 / n),
    "one cycle": lambda o, n: lr.OneCycleLR(o, base(o), n),
    "one cycle's shape": lambda o, n: lr.OneCycleLR(o, base(o), 30, pct_start=2 / n),
    "swa": lambda o, n: SWALR(o, 0.001, n),
    "lambda": lambda o, n: lr.LambdaLR(o, lambda step: 1 - step / n),
    "default argument": lambda o, n: lr.LambdaLR(o, lambda step, n=n: 1 - step / n),
    "attribute": by_attribute,
    "callable": lambda o, n: lr.LambdaLR(o, Decay(n)),
    "code": lambda o, n: lr.LambdaLR(o, (lambda s: 0.9**s) if n < 15 else (lambda s: 0.8**s)),
    "multiplicative": lambda o, n: lr.MultiplicativeLR(o, lambda step: 1 - 1 / n),
    "sequential": lambda o, n: lr.SequentialLR(o, warm_cosine(o, n), [n // 4]),
    "back in a phase": lambda o, n: lr.SequentialLR(o, warm_cosine(o, n), [n // 3]),
    "another phase": lambda o, n: lr.SequentialLR(
        o, [lr.ExponentialLR(o, 0.9) for _ in range(n // 6)], [2, 4][: n // 6 - 1]
    ),
    "chained": lambda o, n: lr.ChainedScheduler(warm_cosine(o, n)),
    "chained lambda": lambda o, n: lr.ChainedScheduler([by_attribute(o, n), lr.StepLR(o, 5)]),
    "list": warm_cosine,
    "transformers' linear": partial(transformers_schedule, "linear"),
    "transformers' cosine": partial(transformers_schedule, "cosine"),
    "transformers' polynomial": partial(transformers_schedule, "polynomial"),
}
COSINE = SCHEDULES["cosine"]


class Script:
    """One launch. `n` is the length of its schedule."""

    def __init__(self, schedule=COSINE, n=12, rate=0.1, kind=optim.AdamW, groups=2, **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(groups)))
        layers = enumerate(self.model, 1)
        listed = [{"params": layer.parameters(), "lr": rate / at} for at, layer in layers]
        self.optimizer = kind(listed, lr=rate, **options)
        self.scheduler = schedule and schedule(self.optimizer, n)
        self.loop = lambda step: None

    def manager(self, folder, **others):
        objects = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        return CheckpointManager(folder, **objects, **others)

    def options(self, *names):
        return [group[name] for name in names for group in self.optimizer.param_groups]

    def train(self, start, stop):
        """Return the rates and the momentum of each step."""
        used = []
        for step in range(start, stop):
            self.loop(step)
            groups = self.optimizer.param_groups
            used += [float(group["lr"]) for group in groups]
            used += [group.get("betas", [group.get("momentum")])[0] for group in groups]
            self.optimizer.zero_grad()
            self.model(torch.ones(2)).square().sum().backward()
            self.optimizer.step()
            is_list = isinstance(self.scheduler, list)
            for scheduler in self.scheduler if is_list else filter(None, [self.scheduler]):
                is_plateau = isinstance(scheduler, lr.ReduceLROnPlateau)
                scheduler.step(*[1.0] * is_plateau)
        return used

    def run(self, folder, stop, *source, state=None, **arguments):
        with self.manager(folder, state=state) as manager:
            used = self.train(manager.resume(*source, **arguments), stop)
            manager.save(stop - 1)
        return used

    def unbroken(self, start, stop):
        self.train(0, start)
        return self.train(start, stop)


@pytest.mark.slow
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_changed_schedule_goes_on_as_an_unbroken_run_would(tmp_path, caplog, name):
    script = partial(Script, SCHEDULES[name])
    assert script().run(tmp_path, 2) + script().run(tmp_path, 5) == script().unbroken(0, 5)
    assert not codes(caplog)
    for start, changes in [(5, {"n": 20}), (9, {"n": 20, "rate": 0.03}), (13, {"n": 18})]:
        caplog.clear()
        used = script(**changes).run(tmp_path, start + 2)
        used += script(**changes).run(tmp_path, start + 4)  # a requeue
        assert used == script(**changes).unbroken(start, start + 4)
        assert codes(caplog) == [CHANGED]


@pytest.mark.parametrize("name", ["cosine", "sequential", "chained", "multiplicative", "swa"])
def test_many_groups_are_replayed_as_few_are(tmp_path, name):
    Script(SCHEDULES[name], groups=5).run(tmp_path, 7)
    changed = partial(Script, SCHEDULES[name], n=20, rate=0.3, groups=5)
    assert changed().run(tmp_path, 9) == changed().unbroken(7, 9)


@pytest.mark.parametrize(
    "name", ["step", "cosine", "restarts", "one cycle", "sequential", "chained"]
)
def test_a_far_step_is_reached_without_taking_each(tmp_path, monkeypatch, name):
    monkeypatch.setattr("ckptmgr.objects.settings.replay._MOST_STEPPED", 10)
    monkeypatch.setattr("ckptmgr.objects.settings.replay._BLOCK", 1)
    Script(SCHEDULES[name], n=100).run(tmp_path, 90)
    expected = Script(SCHEDULES[name], n=120).unbroken(90, 93)
    taken = []
    kind = lr.CosineAnnealingWarmRestarts if name == "restarts" else lr.LRScheduler
    monkeypatch.setattr(kind, "step", counted(kind.step, taken))
    assert Script(SCHEDULES[name], n=120).run(tmp_path, 93) == pytest.approx(expected, rel=1e-9)
    assert len(taken) < (150 if name == "chained" else 20)  # a chain steps through its warm-up


def counted(step, taken):
    def counting(*arguments):
        taken.append(1)
        return step(*arguments)

    counting.__module__ = step.__module__
    return counting


def test_a_replay_draws_nothing_and_steps_no_optimizer(tmp_path):
    def noisy(optimizer, n):
        return lr.MultiplicativeLR(optimizer, lambda _: random.random() + torch.rand(()).item() / n)

    Script(noisy).run(tmp_path, 4)
    script = Script(noisy, n=20)
    script.optimizer.register_step_pre_hook(lambda *_: pytest.fail("stepped"))
    before = random.getstate(), torch.get_rng_state().tolist()
    script.manager(tmp_path).resume(skip=["rng"])
    assert (random.getstate(), torch.get_rng_state().tolist()) == before


def test_one_warning_lists_each_change_with_both_values(tmp_path, caplog):
    Script(SCHEDULES["transformers' linear"]).run(tmp_path, 4)
    script = Script(SCHEDULES["transformers' linear"], n=20, rate=0.5, weight_decay=0.25)
    script.run(tmp_path, 5)
    assert codes(caplog) == [CHANGED]
    text = warned(caplog, CHANGED)
    assert "[0, 1].weight_decay was 0.01 and is 0.25" in text
    assert "lr was 0.1 and is 0.5" in text
    assert "num_training_steps was 12 and is 20" in text
    assert script.options("weight_decay") == [0.25, 0.25]


@pytest.mark.parametrize("name", ["none", "step", "linear", "cosine", "sequential", "chained"])
def test_what_the_loop_did_to_a_rate_is_kept(tmp_path, name):
    def script(**changes):
        built = Script(SCHEDULES.get(name), **changes)

        def loop(step):
            for group in built.optimizer.param_groups * (step == 5):
                group["lr"] /= 2
                group["eps"] = 0.5

        built.loop = loop
        return built

    script().run(tmp_path, 7)
    changed = script(n=16, rate=0.04)
    used = changed.run(tmp_path, 9)
    assert used == pytest.approx(script(n=16, rate=0.04).unbroken(7, 9), rel=0.01)
    assert changed.options("eps") == [0.5, 0.5]


def test_a_plateau_keeps_its_progress(tmp_path):
    def plateau(optimizer, n):
        return lr.ReduceLROnPlateau(optimizer, factor=0.5, patience=n)

    Script(plateau, n=1).run(tmp_path, 4)  # it halves the rate once
    changed = Script(plateau, n=5, rate=0.05)
    changed.manager(tmp_path).resume()
    assert changed.options("lr") == changed.scheduler.get_last_lr() == [0.025, 0.0125]
    scheduler = changed.scheduler
    assert (scheduler.patience, scheduler.best, scheduler.num_bad_epochs) == (5, 1.0, 1)


class Homemade:
    def __init__(self, optimizer, steps):
        self.optimizer = optimizer
        self.peak_lr = base(optimizer)
        self.inner = {"steps": steps, "taken": 0}

    def step(self):
        self.inner["taken"] += 1
        for group in self.optimizer.param_groups:
            group["lr"] = self.peak_lr * (1 - self.inner["taken"] / self.inner["steps"])

    def state_dict(self):
        return {"peak_lr": self.peak_lr, "inner": dict(self.inner)}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_an_unknown_scheduler_keeps_its_progress(tmp_path):
    Script(Homemade, groups=1).run(tmp_path, 3)
    used = Script(Homemade, n=20, rate=0.2, groups=1).run(tmp_path, 6)
    assert used[0] == pytest.approx(0.2 * (1 - 3 / 12))
    assert used[2:] == Script(Homemade, n=20, rate=0.2, groups=1).unbroken(4, 6)


class Terse(Homemade):
    def __init__(self, optimizer, steps):
        super().__init__(optimizer, 100)
        self.steps = steps


def test_an_argument_that_no_state_dict_has_is_listed_too(tmp_path, caplog):
    for stop, n in enumerate([12, 12, 20, 20], 1):
        Script(Terse, n=n).run(tmp_path, stop)
    assert codes(caplog) == [CHANGED]
    assert "steps was 12 and is 20" in warned(caplog, CHANGED)


@pytest.mark.parametrize(
    ("kind", "option"),
    [
        (optim.AdamW, {"amsgrad": True}),
        (optim.AdamW, {"fused": True}),
        (optim.AdamW, {"betas": (0.5, 0.6)}),
        (optim.SGD, {"momentum": 0.9}),
        (optim.RMSprop, {"momentum": 0.9, "centered": True}),
    ],
)
def test_an_option_that_needs_more_state_can_be_turned_on(tmp_path, kind, option):
    Script(kind=kind).run(tmp_path, 2)
    changed = Script(kind=kind, **option)
    changed.run(tmp_path, 4)
    assert option.items() <= changed.optimizer.param_groups[1].items()


def test_a_tensor_rate_is_filled_in_place(tmp_path):
    for schedule in (None, COSINE):
        folder = tmp_path / str(bool(schedule))
        Script(schedule, rate=torch.tensor(0.1)).run(folder, 4)
        changed = Script(schedule, n=20, rate=torch.tensor(0.5))
        tensors = changed.options("lr")
        used = changed.run(folder, 6)
        assert used == pytest.approx(Script(schedule, n=20, rate=0.5).unbroken(4, 6), rel=1e-5)
        assert list(map(id, changed.options("lr"))) == list(map(id, tensors))


def test_a_script_may_still_set_its_rate_after_the_resume(tmp_path, caplog):
    Script(None).run(tmp_path, 2)
    for step in (2, 3):
        manager = (script := Script(None)).manager(tmp_path)
        manager.resume()
        assert script.options("lr")[0] == (0.1 if step == 2 else 0.007)
        script.optimizer.param_groups[0]["lr"] = 0.007
        manager.save(step)
    assert not codes(caplog)


def test_the_user_decides_who_wins(tmp_path, caplog):
    Script().run(tmp_path, 4)
    changed = partial(Script, n=20, rate=0.5)
    assert changed().run(tmp_path, 6, settings="checkpoint") == Script().unbroken(4, 6)
    assert "T_max is 12, not 20" in warned(caplog, OVERWRITTEN)
    assert changed().run(tmp_path, 8) == Script().unbroken(6, 8)
    assert codes(caplog) == [OVERWRITTEN]
    for start in (8, 10):
        used = changed().run(tmp_path, start + 2, settings="script")
        assert used == changed().unbroken(start, start + 2)
    assert codes(caplog) == [OVERWRITTEN, CHANGED]
    with pytest.raises(CheckpointError, match="settings must be"):
        changed().run(tmp_path, 12, settings="mine")


def test_a_rollback_to_before_a_change_makes_it_again(tmp_path):
    Script().run(tmp_path, 3)
    Script().run(tmp_path, 5)
    manager = (changed := Script(n=20, rate=0.5)).manager(tmp_path)
    changed.train(manager.resume(), 8)
    assert changed.train(manager.rollback(2), 5) == Script(n=20, rate=0.5).unbroken(3, 5)
    start = manager.rollback(2, settings="checkpoint")
    assert changed.train(start, 5) == Script().unbroken(3, 5)


def test_a_notebook_may_give_its_trained_optimizer_a_longer_schedule(tmp_path):
    (notebook := Script()).run(tmp_path, 12)
    notebook.scheduler = COSINE(notebook.optimizer, 20)
    assert notebook.run(tmp_path, 14) == Script(n=20).unbroken(12, 14)


def test_a_skipped_optimizer_gets_the_new_schedules_rate(tmp_path):
    Script().run(tmp_path, 4)
    assert Script(n=20).run(tmp_path, 6, skip=["optimizer"]) == Script(n=20).unbroken(4, 6)


def test_a_new_scheduler_finds_the_options_that_it_added(tmp_path):
    Script(None).run(tmp_path, 4)
    used = Script(SCHEDULES["one cycle"]).run(tmp_path, 7, allow_missing=["scheduler"])
    assert used == pytest.approx(Script(SCHEDULES["one cycle"]).unbroken(0, 3))


def test_another_class_of_scheduler_takes_the_users_word(tmp_path):
    Script().run(tmp_path, 4)
    other = partial(Script, SCHEDULES["one cycle"])
    with pytest.raises(MismatchError, match=r'saved by CosineAnnealingLR.*settings="script"'):
        other().run(tmp_path, 6)
    assert other().run(tmp_path, 6, settings="script") == other().unbroken(4, 6)
    with pytest.raises(MismatchError, match="saved by OneCycleLR, and lacks"):
        Script(lambda optimizer, _: lr.ReduceLROnPlateau(optimizer)).run(tmp_path, 8)


def test_a_schedule_that_ends_too_soon_changes_nothing(tmp_path):
    Script(SCHEDULES["one cycle"]).run(tmp_path, 10)
    shorter = Script(SCHEDULES["one cycle"], n=8)
    with pytest.raises(MismatchError, match=r'step 10.*settings="checkpoint"'):
        shorter.run(tmp_path, 12)
    assert not shorter.optimizer.state
    assert shorter.scheduler.last_epoch == 0


@pytest.mark.parametrize("name", ["cosine", "one cycle", "lambda", "transformers' cosine"])
def test_after_a_change_in_the_loaders_length_the_checkpoint_wins(tmp_path, caplog, name):
    def run(batch_size, stop, **arguments):
        loader = ElasticLoader(range(24), batch_size)
        script = Script(SCHEDULES[name], n=len(loader), rate=0.05 * batch_size)
        return script.run(tmp_path, stop, state={"loader": loader}, **arguments)

    run(2, 6)
    assert run(1, 8) + run(1, 10) == Script(SCHEDULES[name]).unbroken(6, 10)
    assert codes(caplog) == [OVERWRITTEN]
    assert 'settings="script"' in warned(caplog, OVERWRITTEN)
    expected = Script(SCHEDULES[name], n=24, rate=0.05).unbroken(10, 14)
    assert run(1, 12, settings="script") + run(1, 14) == expected


def on_two_ranks(rank, folder):
    Script().run(folder, 4)
    return Script(n=14, rate=0.2).run(folder, 6)


@pytest.mark.processes
def test_after_a_change_in_the_number_of_ranks_the_checkpoint_wins(tmp_path, caplog):
    expected = Script(n=14, rate=0.2).unbroken(4, 10)
    assert launch(on_two_ranks, tmp_path) == [expected[:8]] * 2
    assert Script(n=28).run(tmp_path, 8) == expected[8:16]
    assert "T_max is 14, not 28" in warned(caplog, OVERWRITTEN)
    changed = Script(n=28, weight_decay=0.5)  # which is no reason for the schedule to jump
    assert changed.run(tmp_path, 10) == expected[16:]
    assert changed.options("weight_decay") == [0.5, 0.5]


@pytest.mark.parametrize("schedule", [None, COSINE, Homemade, SCHEDULES["one cycle"]])
def test_a_manager_that_is_built_in_mid_run_sees_no_change(tmp_path, caplog, schedule):
    late = Script(schedule)
    late.train(0, 3)
    late.optimizer.param_groups[0]["lr"] /= 2
    late.manager(tmp_path).save(2)
    expected = late.train(3, 5)
    assert late.train(late.manager(tmp_path).resume(), 5) == expected
    assert Script(schedule).run(tmp_path, 5) == expected
    assert not codes(caplog)


@pytest.mark.parametrize("name", ["cosine", "one cycle", "lambda", "sequential"])
def test_another_tools_file_wins_unless_the_user_says_otherwise(tmp_path, caplog, name):
    (theirs := Script(SCHEDULES[name])).train(0, 4)
    parts = {"model": theirs.model, "optimizer": theirs.optimizer, "lr_scheduler": theirs.scheduler}
    path = tmp_path / "theirs.pth"
    torch.save({key: part.state_dict() for key, part in parts.items()} | {"epoch": 3}, path)
    expected = theirs.train(4, 8)

    same = partial(Script, SCHEDULES[name])
    assert same().run(tmp_path / "same", 6, path) + same().run(tmp_path / "same", 8) == expected
    assert not {CHANGED, OVERWRITTEN} & set(codes(caplog))
    lower = partial(same, rate=0.01)
    assert lower().run(tmp_path / "kept", 6, path) + lower().run(tmp_path / "kept", 8) == expected
    assert codes(caplog).count(OVERWRITTEN) == 1
    changed = partial(lower, n=20)
    assert changed().run(tmp_path / "new", 8, path, settings="script") == changed().unbroken(4, 8)


def test_a_file_in_format_1_records_enough(tmp_path, caplog):
    shutil.copy(REPO / "tests/golden/format-1/checkpoint-3.pth", tmp_path)
    model = nn.Linear(2, 1)
    optimizer = optim.SGD(model.parameters(), lr=2, momentum=0.25)
    scheduler = lr.StepLR(optimizer, 1, 0.125)
    CheckpointManager(tmp_path, model=model, optimizer=optimizer, scheduler=scheduler).resume()
    group = optimizer.param_groups[0]
    assert (group["lr"], group["momentum"], scheduler.last_epoch) == (0.25, 0.25, 1)
    assert "gamma was 0.5 and is 0.125" in warned(caplog, CHANGED)


def library(name):
    return pytest.importorskip(name)


AVERAGES = {
    "torch": (
        lambda model, decay: AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay)),
        lambda ema: ema.multi_avg_fn,
    ),
    "timm": (lambda m, decay: timm_averages().ModelEmaV3(m, decay), lambda ema: ema.decay),
    "ema-pytorch": (lambda m, decay: library("ema_pytorch").EMA(m, beta=decay), lambda e: e.beta),
    "torch_ema": (
        lambda m, decay: library("torch_ema").ExponentialMovingAverage(m.parameters(), decay),
        lambda ema: ema.decay,
    ),
    "diffusers": (
        lambda m, decay: library("diffusers.training_utils").EMAModel(m.parameters(), decay),
        lambda ema: ema.decay,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", AVERAGES)
def test_an_averages_decay_is_a_setting(tmp_path, caplog, name):
    build, read = AVERAGES[name]

    def decay_after_resume(decay, samples=4):
        ema = build(model := nn.Linear(2, 2), decay)
        state = {"loader": ElasticLoader(range(samples))}
        manager = CheckpointManager(tmp_path, model=model, model_ema=ema, state=state)
        manager.save(manager.resume())
        found = read(ema)
        if callable(found):
            found([average := torch.ones(1)], [torch.zeros(1)], 1)
            return average.item()
        return found

    assert [decay_after_resume(each) for each in (0.5, 0.5, 0.75, 0.75)] == [0.5, 0.5, 0.75, 0.75]
    assert codes(caplog) == [CHANGED]
    assert "was 0.5 and is 0.75" in warned(caplog, CHANGED)
    assert [decay_after_resume(0.25, samples=8) for _ in range(2)] == [0.75, 0.75]
    assert codes(caplog) == [CHANGED, OVERWRITTEN]
