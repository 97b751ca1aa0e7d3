"""The examples for accelerate, Fabric and LoRA."""

import os
import runpy
import subprocess
import sys

import pytest
import torch

from ckptmgr import list_checkpoints
from tests.distributed.launch import launch
from tests.helpers import REPO, assert_same

pytestmark = pytest.mark.libraries

FRAMEWORKS = ("accelerate", "fabric")
STOPS = (3, 5, 7, 12)
"""An epoch has 5 steps."""


def train_with_and_without_stops(rank, root):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1")
    for framework in FRAMEWORKS:
        train = runpy.run_path(str(REPO / f"examples/train_{framework}.py"))["train"]
        train(root / framework / "unbroken", STOPS[-1], cpu=True)
        for steps in STOPS:
            train(root / framework / "stopped", steps, cpu=True)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    launch(train_with_and_without_stops, root := tmp_path_factory.mktemp("examples"))
    return root


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_prepared_objects_resume_exactly_on_two_ranks(runs, framework):
    stopped, unbroken = (
        torch.load(list_checkpoints(runs / framework / run)[-1].path)
        for run in ("stopped", "unbroken")
    )
    assert stopped["epoch"] == STOPS[-1] - 1
    assert list(stopped["model"]) == ["0.weight", "0.bias", "2.weight", "2.bias"]
    for key in ("model", "optimizer", "lr_scheduler"):
        assert_same(stopped[key], unbroken[key])


@pytest.mark.soak  # fine-tunes a real model three times
def test_lora_on_a_pretrained_model_is_killed_resumed_exported_and_opened():
    command = [sys.executable, REPO / "examples/finetune_lora.py"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "it equals an unbroken run bit for bit" in result.stdout
    assert "The first rule of training is to save early" in result.stdout
