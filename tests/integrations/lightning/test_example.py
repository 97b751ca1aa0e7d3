import runpy
import signal
import subprocess
import sys

import pytest
import torch

from tests.helpers import REPO, assert_same

pytestmark = pytest.mark.libraries

EXAMPLE = REPO / "examples/train_lightning.py"


@pytest.mark.filterwarnings("ignore")
def test_the_example_is_killed_in_mid_epoch_and_ends_as_an_unbroken_run(tmp_path, capsys):
    command = [sys.executable, EXAMPLE, tmp_path / "killed", "--kill-at", "30"]
    assert subprocess.run(command, capture_output=True, cwd=tmp_path).returncode == -signal.SIGKILL
    train = runpy.run_path(str(EXAMPLE))["train"]
    train(tmp_path / "killed")
    assert "went on from " + str(tmp_path / "killed/checkpoint-27.pth") in capsys.readouterr().out
    train(tmp_path / "unbroken")
    killed, unbroken = (
        torch.load(tmp_path / run / "checkpoint-79.pth") for run in ("killed", "unbroken")
    )
    for key in ("model", "optimizer", "lr_scheduler"):
        assert_same(killed[key], unbroken[key])
