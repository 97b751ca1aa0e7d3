"""The work of a save and a resume grows in proportion to the objects in a container."""

import sys
from itertools import count

import numpy as np
import pytest
import torch
from torch import nn

from ckptmgr import CheckpointManager

pytestmark = pytest.mark.usefixtures("either_read")


class Tallied(list):
    """Counts each item that is copied with it, which takes no call."""

    def __init__(self, items, tally):
        super().__init__(items)
        self.tally = tally

    def __copy__(self):
        return Tallied((item for item in self if next(self.tally) >= 0), self.tally)


def generators(size, tally):
    streams = Tallied([np.random.default_rng(seed) for seed in range(size)], tally)
    return {"state": {"streams": streams}}


def an_optimizer_for_each_parameter(size, tally):
    model = nn.ParameterList(torch.rand(2) for _ in range(size))
    optimizers = [torch.optim.SGD([parameter], lr=0.1) for parameter in model]
    schedulers = [torch.optim.lr_scheduler.StepLR(each, 1) for each in optimizers]
    return {"model": model, "optimizer": optimizers, "scheduler": schedulers}


def modules(size, tally):
    return {"state": {"heads": Tallied([nn.Linear(2, 2) for _ in range(size)], tally)}}


def calls_in_a_save_and_two_resumes(folder, build, size):
    tally = count()
    objects = build(size, tally)
    CheckpointManager(folder / "empty", state={"nothing": {"n": 0}}).save(0)
    sys.setprofile(lambda *_: next(tally))
    try:
        CheckpointManager(folder / "run", **objects).save(0)
        assert CheckpointManager(folder / "run", **objects).resume() == 1
        if "state" in objects:
            manager = CheckpointManager(folder / "empty", **objects)
            assert manager.resume(allow_missing=list(objects["state"])) == 1
    finally:
        sys.setprofile(None)
    return next(tally)


@pytest.mark.slow
@pytest.mark.parametrize("build", [generators, an_optimizer_for_each_parameter, modules])
def test_each_further_object_costs_the_same(tmp_path, build):
    calls_in_a_save_and_two_resumes(tmp_path / "imports", build, 1)
    few, more, most = (
        calls_in_a_save_and_two_resumes(tmp_path / str(size), build, size) for size in (10, 30, 50)
    )
    assert most - more < 1.02 * (more - few)
