import os

import pytest
import torch
from torch import nn

import ckptmgr
from ckptmgr import CheckpointError, CheckpointManager, Keep, average
from tests.formats import writers
from tests.helpers import assert_same
from tests.weights.test_safetensors import peak_bytes


@pytest.fixture
def run(tmp_path):
    """Checkpoint N has N in its weights and count, and -N in its EMA's."""
    model, ema = nn.BatchNorm1d(1), nn.BatchNorm1d(1)
    keep = Keep(metric="accuracy", mode="max")
    manager = CheckpointManager(tmp_path, model=model, model_ema=ema, keep=keep)
    for number, accuracy in {1: 0.9, 2: 0.1, 4: 0.8, 9: 0.2, 10: float("nan")}.items():
        model.weight.data.fill_(number), ema.weight.data.fill_(-number)
        model.num_batches_tracked.fill_(number)
        manager.save(number, metrics={"accuracy": accuracy, "loss": number})
    return tmp_path


@pytest.mark.parametrize(
    ("options", "mean", "count"),
    [
        ({}, 5.2, 10),
        ({"last": 2}, 9.5, 10),
        ({"last": 99}, 5.2, 10),
        ({"best": 2}, 2.5, 4),
        ({"best": 2, "metric": "loss", "mode": "min"}, 1.5, 2),
        ({"best": 2, "mode": "min"}, 5.5, 9),
        ({"last": 3, "weights": [3, 1, 0]}, 5.25, 10),
        ({"last": 2, "use_ema": True}, -9.5, 0),
    ],
)
def test_the_last_or_best_of_a_run(run, options, mean, count):
    nn.BatchNorm1d(1).load_state_dict(result := average(run, **options))
    assert result["weight"].item() == pytest.approx(mean)
    assert_same(result["num_batches_tracked"], torch.tensor(count))


def test_numbered_checkpoints_may_come_in_any_order(run):
    assert average(sorted(run.iterdir()))["num_batches_tracked"] == 10
    result = average(ckptmgr.list_checkpoints(run)[::-1][:2], weights=[1, 3])
    assert result["weight"] == 9.25
    assert result["num_batches_tracked"] == 10


def test_any_formats_in_fp32_with_constants_and_masks_exact(tmp_path):
    values, frozen = torch.rand(len(writers.ALL), 1000).bfloat16(), torch.rand(1000)
    mask = torch.tensor([0, -torch.inf])
    for index, save in enumerate(writers.ALL):
        state = {"w": values[index].clone(), "frozen": frozen, "m": mask, "n": torch.tensor(index)}
        save({"module." * (index % 2) + k: v for k, v in state.items()}, tmp_path / str(index))
    result = average(tmp_path / str(index) for index in range(len(values)))
    assert (result.pop("w") == values.double().mean(0).bfloat16()).float().mean() > 0.99
    assert_same([result[key] for key in ("frozen", "m", "n")], [frozen, mask, torch.tensor(6)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"last": 1, "best": 1}, "not both"),
        ({"last": 0}, "last=0"),
        ({"best": 1, "metric": "other"}, "no checkpoint has a score for 'other'"),
        ({"weights": [1, 2]}, "weights must be 5 numbers"),
        ({"last": 2, "weights": [-1, 2]}, "none negative"),
    ],
)
def test_bad_options(run, options, message):
    with pytest.raises(CheckpointError, match=message):
        average(run, **options)


def test_sources_must_exist_and_agree(run):
    torch.save(nn.BatchNorm1d(2, affine=False).state_dict(), run / "other")
    with pytest.raises(CheckpointError, match="presence or shape of weight, bias, running_mean"):
        average([run / "other", run / "checkpoint-1.pth"])
    for nothing, message in (
        ([], "sources is empty"),
        (run / "none", "has no numbered checkpoints"),
    ):
        with pytest.raises(CheckpointError, match=message):
            average(nothing)
    with pytest.raises(CheckpointError, match="Expected a run's folder or a list"):
        average(None)


@pytest.mark.processes
def test_memory_stays_under_two_models(tmp_path):
    ckptmgr.save({str(n): torch.ones(2_500_000) for n in range(20)}, tmp_path / "a")
    for number in range(4):
        os.link(tmp_path / "a", tmp_path / f"checkpoint-{number}.pth")
    assert 0.95 < peak_bytes(f"ckptmgr.average('{tmp_path}')") / 200e6 < 2
