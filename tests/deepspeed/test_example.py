import runpy

import pytest
import torch
from torch.testing import assert_close

from tests.deepspeed.jobs import start_deepspeed
from tests.distributed.launch import launch
from tests.helpers import REPO

pytestmark = pytest.mark.libraries


def example():
    start_deepspeed()
    return runpy.run_path(str(REPO / "examples/train_deepspeed.py"))["train"]


def begin(rank, root):
    train = example()
    train(root / "unbroken", 3)
    with pytest.raises(RuntimeError, match=r"[Cc]onnection"):
        train(root / "killed", 3, kill_at=25)


def finish(rank, root):
    return example()(root / "killed", 2)


def test_the_example_is_killed_on_two_ranks_and_finished_on_three(tmp_path):
    launch(begin, tmp_path, survivors=1)
    assert launch(finish, tmp_path, size=3) == [20] * 3
    killed = torch.load(tmp_path / "killed/checkpoint-39.pth")
    unbroken = torch.load(tmp_path / "unbroken/checkpoint-39.pth")
    for key in ("deepspeed", "lr_scheduler", "loader"):
        assert killed[key] == unbroken[key]
    assert_close(killed["model"], unbroken["model"], rtol=0, atol=5e-3)  # the gradients are bf16
