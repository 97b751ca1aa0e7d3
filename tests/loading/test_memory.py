"""A load takes a bounded amount of memory beyond the state that it restores."""

import errno
import re
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ckptmgr
from ckptmgr import CheckpointError, CheckpointManager, DamagedError, MismatchError, StorageError
from ckptmgr.loading.restore import Restore
from ckptmgr.storage import local
from tests.distributed.launch import launch
from tests.helpers import Training, assert_same, damage, data_start, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def memory_mb(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def large(value, count):
    """400 MB."""
    return nn.Sequential(
        nn.ParameterList(torch.full((10_000 // count, 10_000), value) for _ in range(count))
    )


def peak_of_a_load(rank, root, source):
    model = large(0.0, 5)
    if source != "own":
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    init_from = root / "weights.safetensors" if source == "init_from" else None
    manager = CheckpointManager(root / source, model=model, init_from=init_from)
    Path("/proc/self/clear_refs").write_text("5")
    before = memory_mb("VmRSS")
    manager.resume(root / "foreign.pth" if source == "foreign" else None)
    extra = memory_mb("VmHWM") - before
    tensors = (getattr(each, "_local_tensor", each) for each in model.parameters())
    assert all(each.min() == each.max() == 1 for each in tensors)
    return extra


@pytest.mark.processes
@pytest.mark.parametrize("source", ["own", "init_from", "foreign"])
def test_a_rank_that_does_not_read_holds_no_copy(tmp_path, source):
    model = large(1.0, 5)
    if source == "own":
        CheckpointManager(tmp_path / source, model=model).save(0)
    elif source == "foreign":
        torch.save({"model": model.state_dict(), "epoch": 0}, tmp_path / "foreign.pth")
    else:
        safetensors.torch.save_file(model.state_dict(), tmp_path / "weights.safetensors")
    assert launch(peak_of_a_load, tmp_path, source)[1] < 128


UNDER_A_LIMIT = """
import resource, sys
from tests.loading.test_memory import CheckpointManager, large, memory_mb

model = large(0.0, 1)
manager = CheckpointManager(sys.argv[1], model=model)
limit = int((memory_mb("VmData") + 250) * 1024 * 1000)
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
print(manager.resume(), model[0][0].min().item())
"""


@pytest.mark.processes
def test_a_host_that_cannot_hold_the_file_resumes_it(tmp_path):
    CheckpointManager(tmp_path, model=large(1.0, 1)).save(0)
    result = run_python(UNDER_A_LIMIT, tmp_path)
    assert result.stdout.split() == ["1", "1.0"], result.stderr


@pytest.fixture
def no_room(monkeypatch):
    monkeypatch.setattr("ckptmgr.loading.fetch.available_bytes", lambda: 0)
    monkeypatch.setattr("ckptmgr.index.boxes._SLAB_BYTES", 3000)


@pytest.fixture
def saved(tmp_path):
    training = Training(width=2000)
    manager = training.manager(tmp_path)
    for number in range(2):
        training.step()
        manager.save(number)
    return training


@pytest.mark.parametrize("has_state", [False, True])
def test_reading_twice_restores_the_same(tmp_path, saved, no_room, has_state):
    training = Training(seed=1, width=2000)
    training.step(has_state)
    training.manager(tmp_path).resume()
    assert_same(training.state(), saved.state())


def test_damage_is_found_before_anything_changes(tmp_path, saved, no_room):
    damage(tmp_path, "checkpoint-1.pth")
    training = Training(seed=1, width=2000)
    before = training.state()
    with pytest.raises(DamagedError, match="CRC-32"):
        training.manager(tmp_path).resume(1)
    assert_same(training.state(), before)


def test_a_mismatch_is_found_before_anything_changes(tmp_path, saved, no_room):
    training = Training(seed=1, width=2000)
    before, other = training.state(), torch.optim.SGD(training.model.parameters())
    with pytest.raises(MismatchError, match="optimizer does not fit"):
        training.manager(tmp_path, optimizer=other).resume()
    assert_same(training.state(), before)


@pytest.mark.parametrize(
    ("fault", "error"),
    [("flip", DamagedError), ("outage", StorageError), ("ctrl-c", KeyboardInterrupt)],
)
def test_a_failed_second_read_never_falls_back_and_blocks_saves_until_a_resume(
    tmp_path, saved, no_room, monkeypatch, fault, error
):
    position = data_start(tmp_path / "checkpoint-1.pth", "data/0") + 20_000
    read, check = local._Reader.read_into, Restore.check

    def failing(self, view, offset):
        read(self, view, offset)
        if offset <= position < offset + len(view):
            if fault != "flip":
                raise StorageError("gone", errno.EIO) if fault == "outage" else KeyboardInterrupt
            view[position - offset] ^= 1

    def failing_after_the_checks(*arguments):
        checked = check(*arguments)
        patch.setattr(local._Reader, "read_into", failing)
        return checked

    training = Training(seed=1, width=2000)
    manager = training.manager(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(Restore, "check", failing_after_the_checks)
        with pytest.raises(error, match=None if fault == "ctrl-c" else "partly restored"):
            manager.resume()
    for call in (lambda: manager.save(2), manager.finish):
        with pytest.raises(CheckpointError, match=r"partly restored.*resume\(\) again"):
            call()
    assert manager.resume() == 2
    assert_same(training.state(), saved.state())
    manager.save(2)


def test_weights_that_would_overflow_are_refused_before_any_is_loaded(tmp_path, no_room):
    ckptmgr.save({"weight": torch.ones(2, 2), "bias": torch.full((2,), 1e9)}, tmp_path / "a")
    model = nn.Linear(2, 2).half()
    before = model.weight.clone()
    with pytest.raises(MismatchError, match="Cannot cast 'bias'"):
        ckptmgr.load_weights(model, tmp_path / "a")
    assert torch.equal(model.weight, before)
