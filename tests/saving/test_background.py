import errno
import os
import threading

import pytest
import torch

from ckptmgr import CheckpointManager, Every, Keep, StorageError
from ckptmgr.storage import local
from tests.distributed.launch import CONTEXT
from tests.helpers import counting, join_background_saves, numbers, run_python, write_run


@pytest.fixture
def gate(monkeypatch):
    """Holds every write until it is set."""
    event, create = threading.Event(), local.LocalFolder.create
    monkeypatch.setattr(local.LocalFolder, "create", lambda *a: (event.wait(30), create(*a))[1])
    yield event
    event.set()


def fill_disk(monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "pwritev", full)


def test_the_file_holds_the_state_at_the_call_and_pruning_waits_for_it(tmp_path, gate):
    box = {"tensor": torch.zeros(3_000_000), "strided": torch.zeros(4, 4)[:, 0], "list": [0]}
    manager = CheckpointManager(tmp_path, state={"box": box}, async_save=True, keep=Keep(last=1))
    gate.set()
    manager.save(0)
    manager.wait()
    gate.clear()
    path = manager.save(1, metrics=(metrics := {"loss": 0}))
    box["tensor"] += 1
    box["strided"] += 1
    box["list"].append(1)
    metrics["loss"] = 1
    assert numbers(manager) == [0]
    gate.set()
    manager.wait()
    saved = torch.load(path)["box"]
    assert saved["tensor"].sum() == 0
    assert saved["strided"].sum() == 0
    assert saved["list"] == [0]
    assert [(info.number, info.metrics) for info in manager.checkpoints()] == [(1, {"loss": 0})]


CALLS = {
    "save": lambda manager: manager.save(2),
    "maybe_save": lambda manager: manager.maybe_save(2),
    **{name: getattr(CheckpointManager, name) for name in ("wait", "resume", "finish", "close")},
}


@pytest.mark.parametrize("call", CALLS)
def test_a_failure_is_raised_once_by_the_next_call(tmp_path, monkeypatch, call):
    manager = write_run(tmp_path, [0], async_save=True, keep=Keep(last=1))
    fill_disk(monkeypatch)
    manager.save(1)
    join_background_saves()
    with pytest.raises(StorageError, match="checkpoint-1.pth: .*No space left"):
        CALLS[call](manager)
    manager.close()
    assert os.listdir(tmp_path) == ["checkpoint-0.pth"]


def test_finish_saves_a_step_whose_background_save_failed(tmp_path, monkeypatch):
    manager, _ = counting(tmp_path, async_save=True, every=Every(count=1))
    with monkeypatch.context() as patch:
        fill_disk(patch)
        manager.maybe_save(0)
        with pytest.raises(StorageError):
            manager.finish()
    manager.finish()
    assert numbers(manager) == [0]


def test_an_exception_in_the_block_is_not_hidden_and_saves_nothing_more(tmp_path, monkeypatch):
    def train():
        with counting(tmp_path, async_save=True)[0] as manager:
            manager.save(0)
            manager.wait()
            fill_disk(monkeypatch)
            manager.save(1)
            raise KeyError("training")

    with pytest.raises(KeyError, match="training"):
        train()
    assert os.listdir(tmp_path) == ["checkpoint-0.pth"]


ENDS_WITHOUT_WAITING = """
import os, sys, threading, torch, ckptmgr
from ckptmgr.storage import local

create = local.LocalFolder.create
local.LocalFolder.create = lambda *a: (threading.main_thread().join(), create(*a))[1]
if sys.argv[2] == "fail":
    os.fsync = lambda fd: os.close(-1)
state = {"x": torch.ones(5_000_000)}
ckptmgr.CheckpointManager(sys.argv[1], state=state, async_save=True).save(0)
"""


@pytest.mark.processes
def test_a_script_that_just_ends_completes_its_save(tmp_path):
    result = run_python(ENDS_WITHOUT_WAITING, tmp_path, "work")
    assert result.returncode == 0
    assert result.stdout == ""
    assert result.stderr == ""
    assert torch.load(tmp_path / "checkpoint-0.pth")["x"].sum() == 5_000_000


@pytest.mark.processes
def test_a_script_whose_last_save_fails_exits_with_an_error(tmp_path):
    result = run_python(ENDS_WITHOUT_WAITING, tmp_path, "fail")
    assert result.returncode == 1
    assert "A background save failed: Cannot commit" in result.stderr


def fail_in_a_worker(directory):
    os.fsync = lambda fd: (threading.main_thread().join(), os.close(-1))
    counting(directory, async_save=True)[0].save(0)


@pytest.mark.server
def test_so_does_a_forked_worker(tmp_path):
    (worker := CONTEXT.Process(target=fail_in_a_worker, args=[tmp_path])).start()
    worker.join()
    assert worker.exitcode == 1
