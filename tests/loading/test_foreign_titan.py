"""A DCP folder in torchtitan's layout: the model's keys at the top, and flat optimizer keys."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

import ckptmgr
from ckptmgr import CheckpointManager, MismatchError
from tests.formats.writers import save_dcp
from tests.helpers import assert_same, codes


def build(is_grouped=True):
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    groups = [{"params": model[1].parameters(), "lr": 0.1}, {"params": model[0].parameters()}]
    optimizer = torch.optim.AdamW(groups if is_grouped else model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, partial(pow, 0.9))
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(model, optimizer, scheduler):
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        scheduler.step()


@pytest.fixture
def saved(tmp_path):
    train(**(objects := build()))
    model, optimizer, scheduler = objects.values()
    flat = StateDictOptions(flatten_optimizer_state_dict=True)
    state = {
        "optimizer": get_optimizer_state_dict(model, optimizer, options=flat),
        "lr_scheduler": scheduler.state_dict(),
        "train_state": {"step": 3, "ntokens_seen": 24},
        "dataloader": {"dp_rank_0": b"", "world_size": 1},
    }
    save_dcp(model.state_dict() | state, tmp_path / "checkpoint/step-3")
    return objects


def test_it_resumes_exactly(tmp_path, caplog, saved):
    new = build()
    assert CheckpointManager(tmp_path / "run", **new).resume(tmp_path / "checkpoint") == 3
    assert "guessed-n" not in codes(caplog)
    train(**saved)
    train(**new)
    assert_same(new["model"].state_dict(), saved["model"].state_dict())


def test_its_weights_load(tmp_path, saved):
    ckptmgr.load_weights(model := build()["model"], tmp_path / "checkpoint/step-3")
    assert_same(model.state_dict(), saved["model"].state_dict())


def test_other_groups_or_parameters_are_refused(tmp_path, saved):
    new, source = build(is_grouped=False), tmp_path / "checkpoint"
    with pytest.raises(MismatchError, match="other optimizer settings.*same parameter groups"):
        CheckpointManager(tmp_path / "run", **new).resume(source)
    part = torch.optim.AdamW(new["model"][0].parameters())
    with pytest.raises(MismatchError, match="has 1.bias, 1.weight. Build it over"):
        CheckpointManager(tmp_path / "run", model=new["model"], optimizer=part).resume(source)
