"""Files that released versions wrote. They are never regenerated: add one for each new format."""

import random
import shutil
from collections import deque

import numpy as np
import pytest
import torch
from torch.optim.swa_utils import AveragedModel

import ckptmgr
from tests.distributed.launch import launch
from tests.helpers import REPO, assert_same, codes

GOLDEN = REPO / "tests/golden"


def test_a_format_1_checkpoint_resumes_whole(tmp_path, caplog):
    shutil.copy(GOLDEN / "format-1/checkpoint-3.pth", tmp_path)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    ema, scaler, box, own = AveragedModel(model), torch.amp.GradScaler("cpu"), {}, {}
    manager = ckptmgr.CheckpointManager(
        tmp_path,
        **{"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler},
        **{"model_ema": ema, "state": {"box": box}, "rank_state": {"own": own}},
        keep=ckptmgr.Keep(metric="loss"),
        every=ckptmgr.Every(best=True),
    )
    assert manager.resume() == 4
    assert manager.resumed_from.metrics == {"loss": 2.0}
    # The libraries may have moved on since.
    assert set(codes(caplog)) <= {"changed-since-save"}
    assert model.weight.tolist() == ema.module.weight.tolist() == [[0.5, 0.0]]
    assert optimizer.state[model.weight]["momentum_buffer"].tolist() == [[1.0, 2.0]]
    assert optimizer.param_groups[0]["lr"] == 0.25
    assert scheduler.last_epoch == 1
    assert ema.n_averaged == 1
    assert scaler.get_scale() == 128.0
    assert own == {"position": 7}
    assert_same(box, {"recent": deque([np.float32(1)]), "array": np.arange(3, dtype=np.int16)})
    assert random.random() == random.Random(1).random()
    assert np.random.rand() == np.random.RandomState(2).rand()
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(3))
    assert not manager.maybe_save(4, metrics={"loss": 1.5})  # the record was 1
    assert ckptmgr.load(manager.resumed_from.path)["args"].name == "golden"


def test_a_format_1_file_from_the_free_save_loads():
    expected = {"tensor": torch.ones(2, dtype=torch.bfloat16), "array": np.arange(2.0)}
    assert_same(ckptmgr.load(GOLDEN / "format-1/free.pth"), expected)


def test_a_format_1_checkpoint_in_two_shards_resumes_whole():
    model = torch.nn.Linear(2, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    manager = ckptmgr.CheckpointManager(
        GOLDEN / "format-1/sharded", model=model, optimizer=optimizer
    )
    assert manager.resume() == 4
    assert model.weight.tolist() == [[-1, 0], [1, 2], [3, 4]]
    assert optimizer.state[model.bias]["momentum_buffer"].tolist() == [2, 2, 2]


def resume_experts(rank):
    model = torch.nn.ModuleDict({"router": torch.nn.Linear(1, 1), "expert": torch.nn.Linear(2, 1)})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    manager = ckptmgr.CheckpointManager(GOLDEN / "format-2", model=model, optimizer=optimizer)
    assert manager.resume() == 4
    momentum = optimizer.state[model.expert.weight]["momentum_buffer"]
    return model.router.weight.item(), model.expert.weight.tolist(), momentum.tolist()


@pytest.mark.processes
def test_a_format_2_checkpoint_gives_each_rank_its_own_expert():
    assert launch(resume_experts) == [(4, [[0, 0]], [[1, 1]]), (4, [[9, 9]], [[2, 2]])]


class Counting(torch.nn.Module):
    """Has a frozen weight, and values that its state dict leaves out."""

    def __init__(self):
        super().__init__()
        self.base = torch.nn.Parameter(torch.arange(4.0), requires_grad=False)
        self.weight = torch.nn.Parameter(torch.zeros(2))
        self.bias = torch.nn.Parameter(torch.zeros(1))
        self.register_buffer("mean", torch.zeros(2), persistent=False)
        self.generator = torch.Generator().manual_seed(1)
        self.calls = 0


def format_3_job(lr=0.5):
    model = Counting()
    optimizer = torch.optim.SGD([model.weight, model.bias], lr=lr, momentum=0.5)
    loader = torch.utils.data.DataLoader(range(6), shuffle=True)
    return {"model": model, "optimizer": optimizer, "state": {"box": {}, "loader": loader}}


def resume_format_3(rank):
    job = format_3_job(lr=0.25)
    manager = ckptmgr.CheckpointManager(GOLDEN / "format-3", **job)
    assert manager.resume() == 4
    assert job["optimizer"].param_groups[0]["lr"] == 0.25  # the file knows that 0.5 was built
    model = job["model"]
    assert model.weight.tolist() == [-0.5, -1]
    assert model.weight.grad.tolist() == [3, 4]
    assert model.mean.tolist() == [5, 6]
    assert model.generator.initial_seed() == 7
    box = job["state"]["box"]
    assert box["bytes"] == b"\xff" * 3
    assert box["array"].tolist() == [0, 1, 2]
    assert np.shares_memory(box["array"], box["view"])
    assert [batch.item() for batch in job["state"]["loader"]] == box["batches_left"]
    has_momentum = model.bias in job["optimizer"].state
    return model.calls, box["own"].tolist(), has_momentum


@pytest.mark.processes
def test_a_format_3_checkpoint_gives_each_rank_what_it_had():
    assert launch(resume_format_3) == [(10, [0, 0], False), (11, [1, 1], True)]


def test_a_format_3_checkpoint_resumes_on_one_rank_and_knows_its_frozen_base():
    job = format_3_job()
    manager = ckptmgr.CheckpointManager(GOLDEN / "format-3", **job)
    manager.resume(3)
    assert job["optimizer"].state[job["model"].bias]["momentum_buffer"].tolist() == [8]
    job["model"].base.data[2] += 1
    with pytest.raises(ckptmgr.MismatchError, match="another base model"):
        manager.resume(3)


@pytest.mark.parametrize("number", [0, 1], ids=["True", "all"])
def test_the_hashes_of_a_frozen_base_still_verify(number):
    model = torch.nn.Linear(3, 2)
    model.weight.data.copy_(torch.arange(-2.0, 4.0).view(2, 3))
    manager = ckptmgr.CheckpointManager(GOLDEN / "format-1/frozen", model=model)
    manager.resume(number)
    assert model.bias.tolist() == [7, 8]
    model.weight.data[1, 2] += 1
    with pytest.raises(ckptmgr.MismatchError, match="another base model"):
        manager.resume(number)
