"""How a run ends: by an interrupt, after a failure, on a full disk, or out of its loop early."""

import errno
import os
import shutil
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import ckptmgr
from ckptmgr import CheckpointManager, ConflictError, Every, Keep, StorageError
from ckptmgr.distributed import coordinator
from ckptmgr.storage import local
from tests.distributed.launch import MODES, launch
from tests.helpers import Training, assert_same, counting, join_background_saves, numbers, write_run


def test_close_after_a_ctrl_c_in_wait_still_commits(tmp_path, monkeypatch):
    go, write = threading.Event(), local._Upload.write
    monkeypatch.setattr(local._Upload, "write", lambda *given: (go.wait(60), write(*given)))
    manager, _ = counting(tmp_path, async_save=True)
    manager.save(0)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        manager.wait()
    threading.Timer(0.2, go.set).start()
    manager.close()
    assert numbers(manager) == [0]


@pytest.mark.parametrize("call", ["save", "maybe_save"])
def test_an_earlier_failure_does_not_cancel_the_save_for_a_stop(
    tmp_path, monkeypatch, caplog, call
):
    manager, _ = counting(tmp_path, async_save=True, stop_signals=["SIGUSR1"])
    with monkeypatch.context() as patch:
        patch.setattr(local._Upload, "write", lambda *given: 1 / 0)
        manager.save(100)
        join_background_saves()
    signal.raise_signal(signal.SIGUSR1)
    getattr(manager, call)(200)
    assert manager.should_stop
    assert numbers(manager) == [200]
    assert "An earlier save failed" in caplog.text
    manager.close()


def leave_a_dead_peer(rank, root):
    coordinator.LEAVING_TIMEOUT_S = 1
    if rank:
        local._Upload.write = lambda *given: time.sleep(600)
    manager, _ = counting(root, 50_000, sharded=True, async_save=True)
    manager.save(0)
    if rank:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError), manager:
        dist.all_reduce(torch.ones(1))
    return numbers(manager)


@pytest.mark.processes
def test_a_rank_that_is_leaving_does_not_wait_out_the_timeout(tmp_path):
    assert launch(leave_a_dead_peer, tmp_path, survivors=1) == [[]]


def test_a_resume_whose_checkpoint_is_pruned_under_it_takes_the_newer_one(tmp_path, monkeypatch):
    trainer, opening = (
        write_run(tmp_path, [700], keep=Keep(last=1)),
        ckptmgr.loading.opening.open_checkpoint,
    )

    def after_a_prune(*given, **keywords):
        monkeypatch.undo()
        trainer.save(701)
        return opening(*given, **keywords)

    monkeypatch.setattr("ckptmgr.loading.opening.open_checkpoint", after_a_prune)
    assert counting(tmp_path)[0].resume() == 702


def test_a_process_that_resumed_less_cannot_replace_the_file(tmp_path):
    (training := Training()).step()
    path = (trainer := training.manager(tmp_path)).save(0)
    evaluator = CheckpointManager(tmp_path, model=Training().model)
    evaluator.resume()
    with pytest.raises(ConflictError, match="holds optimizer.*add_metrics.*with a name"):
        evaluator.save(0, metrics={"accuracy": 0.9})
    evaluator.save(0, name="scored")
    ckptmgr.add_metrics(path, {"accuracy": 0.9})
    assert "optimizer" in torch.load(path)
    trainer.save(1)


def test_finish_saves_again_if_its_last_checkpoint_is_gone(tmp_path, caplog):
    manager = write_run(tmp_path / "run", [4])
    shutil.rmtree(tmp_path / "run")
    manager.finish()
    assert numbers(manager) == [4]
    assert "checkpoint-4.pth is gone" in caplog.text


class Holding:
    """A wrapper that is no `Optimizer`."""

    def __init__(self, parameters):
        self.inner = inner = torch.optim.Adam(parameters)
        self.step, self.state_dict = inner.step, inner.state_dict
        self.load_state_dict = inner.load_state_dict


OPTIMIZERS = {
    "fused": lambda parameters: torch.optim.AdamW(parameters, fused=True),
    "momentum": lambda parameters: torch.optim.SGD(parameters, momentum=0.9),
    "stateless": torch.optim.SGD,
    "fused momentum": lambda parameters: torch.optim.SGD(parameters, momentum=0.9, fused=True),
    "fused stateless": lambda parameters: torch.optim.SGD(parameters, fused=True),
    "frozen last": lambda parameters: torch.optim.SGD([*parameters, torch.ones(1)]),
    "empty group": lambda parameters: torch.optim.SGD([{"params": []}, {"params": parameters}]),
    "wrapper": Holding,
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize(("leaves_at", "saved"), [(14, [9]), (10, [9]), (None, [9, 14])])
def test_finish_never_puts_later_state_under_an_earlier_number(
    tmp_path, caplog, kind, leaves_at, saved
):
    model = torch.nn.Linear(2, 2)
    optimizer = OPTIMIZERS[kind](model.parameters())
    manager = CheckpointManager(tmp_path, model=model, optimizer=optimizer, every=Every(count=10))
    for number in range(15):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        if number == leaves_at:
            break
        manager.maybe_save(number)
    manager.finish()
    name = "checkpoint-14.pth" if leaves_at is None else f"checkpoint-after-{leaves_at - 1}.pth"
    assert numbers(manager) == saved
    assert_same(torch.load(tmp_path / name)["model"], model.state_dict())
    assert (name in caplog.text) == (leaves_at is not None)


def test_without_an_optimizer_the_weights_show_that_training_went_on(tmp_path):
    manager = CheckpointManager(tmp_path, model=(model := torch.nn.Linear(2, 2)))
    manager.maybe_save(0)
    model.weight.data += 1
    manager.finish()
    assert [path.name for path in tmp_path.glob("*.pth")] == ["checkpoint-after-0.pth"]


def test_a_compiled_step_is_seen_and_compiled_once_and_close_removes_the_hooks(tmp_path):
    model, graphs = torch.nn.Linear(8, 1, bias=False), []
    optimizer = torch.optim.SGD(model.parameters())
    model.weight.grad = torch.eye(8)[-1:]
    step = torch.compile(optimizer.step, backend=lambda graph, _: graphs.append(graph) or graph)
    manager = CheckpointManager(tmp_path, model=model, optimizer=optimizer)
    for number in range(4):
        manager.maybe_save(number)
        step()
    manager.finish()
    assert [path.name for path in tmp_path.glob("*.pth")] == ["checkpoint-after-3.pth"]
    assert len(graphs) == 1
    assert not optimizer._optimizer_step_pre_hooks
    assert not optimizer._optimizer_step_post_hooks


def on_a_full_disk(rank, root, mode, async_save):
    """The disk has room only once the litter of a killed save is gone."""
    litter, create = root / f"checkpoint-7.{'0' * 32}.0.shard", local.LocalFolder.create

    def needing_room(folder, name, size):
        if litter.exists() and "probe" not in name:
            raise StorageError("No space left on device", errno.ENOSPC)
        return create(folder, name, size)

    litter.touch()
    dist.barrier()
    manager, _ = counting(root, 50_000, async_save=async_save, **MODES[mode])
    manager.save(0)
    manager.wait()
    assert litter.exists()
    dist.barrier()
    local.LocalFolder.create = needing_room
    manager.save(1)
    manager.close()
    return numbers(manager)


@pytest.mark.processes
@pytest.mark.parametrize(
    ("mode", "async_save"), [("main", True), ("all", False), ("sharded", True)]
)
def test_a_save_makes_room_and_tries_again(tmp_path, mode, async_save):
    assert launch(on_a_full_disk, tmp_path, mode, async_save) == [[0, 1]] * 2
