import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from ckptmgr import CheckpointError, CheckpointManager, ElasticLoader
from ckptmgr.testing import assert_exact_resume
from tests.distributed.launch import launch
from tests.distributed.layouts import Job
from tests.helpers import Training


def build(folder, **overrides):
    training = Training()
    training.noise, training.last_loss = random.Random(1), None
    training.data = ElasticLoader(range(3))
    state = {"progress": training.progress, "noise": training.noise, "data": training.data}
    state = {name: value for name, value in state.items() if name not in overrides}
    keywords = {name: None for name in overrides if name not in ("progress", "noise", "data")}
    training.mgr = training.manager(folder, state=state, **keywords)
    return training


def step(training, n):
    training.step()
    training.last_loss = training.noise.random() + next(iter(training.data))
    return training.last_loss


@pytest.mark.slow
def test_a_loop_that_registers_everything_passes_and_the_streams_are_kept():
    before = torch.get_rng_state()
    assert_exact_resume(build, step, steps=5)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("forgotten", "named"),
    [
        ("optimizer", r"optimizer\.param_groups\.0\.lr"),
        ("scheduler", r"scheduler\.last_epoch"),
        ("scaler", r"scaler\._growth_tracker"),
        ("model_ema", r"ema\.n_averaged"),
        ("progress", r"progress\.steps"),
        ("noise", r"noise\.state"),
        ("data", r"data\.position"),
    ],
)
def test_what_was_not_registered_is_named_first(forgotten, named):
    with pytest.raises(AssertionError, match=rf"did not restore {named}.*Register"):
        assert_exact_resume(partial(build, **{forgotten: True}), step)


def test_state_that_build_does_not_return_is_suspected():
    def hiding(folder):
        counter = iter(range(9))
        return {"mgr": CheckpointManager(folder), "draw": lambda: next(counter)}

    with pytest.raises(AssertionError, match=r"after step 1, in step\(\).*does not return"):
        assert_exact_resume(hiding, lambda objects, n: objects["draw"]())


def test_a_loop_that_is_not_deterministic_is_told_apart():
    def only_manager(folder):
        return SimpleNamespace(mgr=CheckpointManager(folder))

    with pytest.raises(AssertionError, match="before either has saved"):
        assert_exact_resume(only_manager, lambda *_: random.SystemRandom().random())


def test_misuse_is_named(tmp_path):
    with pytest.raises(CheckpointError, match="holds 0 managers"):
        assert_exact_resume(lambda folder: {}, step)
    with pytest.raises(CheckpointError, match="2 or more"):
        assert_exact_resume(build, step, steps=1)
    build(tmp_path).mgr.save(0)
    with pytest.raises(CheckpointError, match="the folder that it is passed"):
        assert_exact_resume(lambda folder: build(tmp_path), step)


def on_ranks(rank):
    def sharded(folder):
        job = Job("fsdp2")
        job.mgr, job.seen = job.manager(folder), 0
        return job

    def count(job, n):
        job.step()
        job.seen += rank

    assert_exact_resume(sharded, lambda job, n: job.step(), steps=2)
    with pytest.raises(AssertionError, match="On rank 1: .* did not restore seen"):
        assert_exact_resume(sharded, count, steps=2)


@pytest.mark.processes
def test_it_works_under_fsdp_and_raises_on_every_rank():
    launch(on_ranks)
