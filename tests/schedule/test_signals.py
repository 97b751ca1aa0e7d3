import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
import yaml

import ckptmgr
from ckptmgr import CheckpointError, StorageError
from ckptmgr.storage.local import LocalFolder
from tests.distributed.launch import launch
from tests.helpers import REPO, codes, counting, numbers, run_python
from tests.trials import in_soak

STOP = {"stop_signals": ["SIGUSR1"], "async_save": True}


def saved_in(directory):
    return [info.number for info in ckptmgr.list_checkpoints(directory)]


@pytest.mark.parametrize(
    "call",
    [
        lambda manager: manager.maybe_save(1),
        lambda manager: manager.save(1),
        lambda manager: manager.save(1, mirror=False),
    ],
)
def test_the_next_call_saves_durably_to_both_places_and_then_says_stop(tmp_path, call):
    manager, _ = counting(tmp_path / "a", mirror=tmp_path / "b", **STOP)
    assert not manager.maybe_save(0)
    signal.raise_signal(signal.SIGUSR1)
    assert manager.should_stop is False
    assert saved_in(tmp_path / "a") == []
    assert call(manager)
    assert manager.should_stop is True
    assert saved_in(tmp_path / "a") == [1]
    assert saved_in(tmp_path / "b") == [1]
    manager.maybe_save(2)
    manager.finish()
    assert saved_in(tmp_path / "a") == saved_in(tmp_path / "b") == [1, 2]


def test_a_named_save_leaves_the_stop_to_the_next_call_and_later_saves_are_mirrored(tmp_path):
    manager, box = counting(tmp_path / "a", mirror=tmp_path / "b", **STOP)
    signal.raise_signal(signal.SIGUSR1)
    manager.save(0, name="ema")
    box["value"] = "live"
    assert manager.should_stop is False
    assert manager.maybe_save(0) is True
    assert manager.should_stop is True
    manager.save(0, name="last")
    manager.finish()
    assert ckptmgr.load(tmp_path / "b/checkpoint-0.pth")["box"]["value"] == "live"
    assert (tmp_path / "b/checkpoint-last.pth").exists()


def test_two_managers_both_hear_and_may_close_in_any_order(tmp_path):
    before = signal.getsignal(signal.SIGUSR1)
    managers = [counting(tmp_path / name, **STOP)[0] for name in "ab"]
    signal.raise_signal(signal.SIGUSR1)
    for manager in managers:
        assert manager.maybe_save(0)
        manager.close()
    assert signal.getsignal(signal.SIGUSR1) == before


def test_a_stalled_mirror_delays_a_stop_only_so_long(tmp_path, monkeypatch, caplog):
    stalled, create = threading.Event(), LocalFolder.create
    stall = lambda self, *a: (self.url.endswith("a") or stalled.wait(60), create(self, *a))[1]  # noqa: E731
    monkeypatch.setattr(LocalFolder, "create", stall)
    monkeypatch.setattr("ckptmgr.catalog.mirror._STALL_S", 0.2)
    manager, _ = counting(tmp_path / "a", mirror=tmp_path / "b", **STOP)
    signal.raise_signal(signal.SIGUSR1)
    assert manager.maybe_save(0) is True
    assert manager.should_stop is True
    assert "took too long" in caplog.text
    with pytest.raises(StorageError, match="checkpoint-0.pth is saved in .* not in the mirror"):
        manager.finish()
    stalled.set()


def test_earlier_handlers_come_back_on_close(tmp_path):
    heard = []
    before = signal.signal(signal.SIGUSR1, lambda *_: heard.append(1))
    try:
        with counting(tmp_path, stop_signals="usr1")[0]:
            signal.raise_signal(signal.SIGUSR1)
            assert heard == []
        signal.raise_signal(signal.SIGUSR1)
        assert heard == [1]
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTREM"])
def test_a_signal_that_cannot_be_caught_is_refused(tmp_path, name):
    with pytest.raises(CheckpointError, match=f"'{name}' is not a signal that can be caught"):
        counting(tmp_path, stop_signals=[name])


def test_calls_too_far_apart_draw_one_warning(tmp_path, monkeypatch, caplog):
    now = 0
    monkeypatch.setattr("ckptmgr.schedule.stopping.monotonic", lambda: now)
    with counting(tmp_path, **STOP)[0] as manager:
        for now in (0, 20, 40, 140, 240):
            manager.maybe_save(now)
    assert [message[:33] for message in caplog.messages] == ["100 s passed without a call of sa"]


@pytest.mark.processes
def test_a_forked_child_that_is_no_worker_dies_of_the_signal_as_usual(tmp_path):
    with counting(tmp_path, **STOP)[0]:
        fork = multiprocessing.get_context("fork")
        child = fork.Process(target=signal.raise_signal, args=[signal.SIGUSR1])
        child.start()
        child.join()
    assert child.exitcode == -signal.SIGUSR1


@pytest.mark.processes
def test_persistent_workers_do_not_hold_up_the_exit(tmp_path):
    code = """
import sys, torch, ckptmgr
manager = ckptmgr.CheckpointManager(sys.argv[1], stop_signals=["SIGTERM"])
options = dict(num_workers=1, persistent_workers=True, multiprocessing_context="fork")
print(len(list(loader := torch.utils.data.DataLoader(range(3), **options))))
"""
    result = run_python(code, tmp_path, timeout=60)
    assert result.returncode == 0
    assert result.stdout == "3\n"


class Decoder(torch.utils.data.Dataset):
    """Each sample is the exit status of a child process that the worker has ended."""

    def __len__(self):
        return 4

    def __getitem__(self, index):
        for number in (signal.SIGTERM, signal.SIGUSR1):  # as from a launcher, not the trainer
            subprocess.run(["sh", "-c", f"kill -{number.value} $PPID"], check=True)
        if index == 0:
            child = subprocess.Popen(["sleep", "20"])
            child.terminate()
            return child.wait()
        if index == 1:
            return os.waitstatus_to_exitcode(os.system("kill -TERM $$"))
        if index == 2:
            pid = os.posix_spawnp("sleep", ["sleep", "20"], os.environ)
        elif not (pid := os.fork()):
            threading.Event().wait(20)
            os._exit(0)
        os.kill(pid, signal.SIGTERM)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@pytest.mark.processes
def test_a_worker_outlives_a_stop_signal_and_can_end_its_own_children(tmp_path):
    options = {"num_workers": 1, "batch_size": None, "multiprocessing_context": "fork"}
    with counting(tmp_path, stop_signals=["SIGTERM", "SIGUSR1"])[0]:
        assert list(torch.utils.data.DataLoader(Decoder(), **options)) == [-signal.SIGTERM] * 4


def stick(is_stuck):
    is_stuck.set()
    threading.Event().wait(60)


@pytest.mark.processes
def test_the_trainer_can_end_a_worker_that_is_stuck(tmp_path, caplog):
    fork = multiprocessing.get_context("fork")
    with counting(tmp_path, stop_signals=["SIGTERM"])[0]:
        worker = fork.Process(target=stick, args=[is_stuck := fork.Event()], daemon=True)
        worker.start()
        is_stuck.wait()
        counting(tmp_path, **STOP)[0].close()
        worker.terminate()
        worker.join(30)
    assert worker.exitcode == 0
    assert codes(caplog) == ["workers-started-early"]


def signal_one_rank(rank, root):
    manager, _ = counting(root, **STOP)
    for step in range(100_000):
        dist.all_reduce(torch.ones(1))
        if (rank, step) == (2, 5):
            signal.raise_signal(signal.SIGUSR1)
        manager.maybe_save(step)
        if manager.should_stop:
            return step, numbers(manager)
    return None


@pytest.mark.processes
def test_a_signal_to_one_rank_stops_all_at_one_step(tmp_path):
    results = launch(signal_one_rank, tmp_path, size=3)
    assert results == [(results[0][0], [results[0][0]])] * 3


class Slurm:
    """Runs the example script, with a `scontrol` that notes its arguments."""

    def __init__(self, root):
        self.root, self.job = root, None
        (root / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {root}/requeued\n')
        (root / "scontrol").chmod(0o755)

    def start(self, disk, *arguments):
        path = f"{self.root}:{Path(sys.executable).parent}:{os.environ['PATH']}"
        environment = os.environ | {"PATH": path, "SLURM_JOB_ID": "42", "OMP_NUM_THREADS": "1"}
        environment["PET_LOCAL_ADDR"] = "127.0.0.1"
        command = ["examples/slurm_requeue.sh", self.root / disk, f"--mirror={self.root}/mirror"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self.job = subprocess.Popen([*command, *arguments], cwd=REPO, env=environment, **pipes)
        return self.job

    def processes(self):
        return [job := psutil.Process(self.job.pid), *job.children(recursive=True)]

    def requeued(self):
        return (self.root / "requeued").read_text() if (self.root / "requeued").exists() else ""


@pytest.fixture
def slurm(tmp_path):
    yield (slurm := Slurm(tmp_path))
    if slurm.job.poll() is None:
        for process in slurm.processes():
            process.kill()


@pytest.mark.processes
@pytest.mark.parametrize("signalled", [in_soak("the batch script"), "every process"])
def test_a_pre_empted_job_with_loader_workers_saves_and_resumes_elsewhere(slurm, signalled):
    job = slurm.start("first disk", "--steps=1000000")
    assert "saved step 99\n" in job.stdout
    for process in slurm.processes()[: 1 if signalled == "the batch script" else None]:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    output = job.stdout.read()
    assert (job.wait(), slurm.requeued()) == (75, "requeue 42\n"), output
    assert "DataLoader worker" not in output
    last = int(output.rpartition("saved step ")[2].split()[0])
    assert saved_in(slurm.root / "mirror")[-1] == last > 99

    job = slurm.start("empty disk", f"--steps={last + 2}")
    output = job.stdout.read()
    assert (job.wait(), slurm.requeued()) == (0, "requeue 42\n"), output
    assert saved_in(slurm.root / "empty disk") == [last + 1]


@pytest.mark.processes
def test_a_job_that_diverged_is_not_retried(slurm):
    job = slurm.start("disk", "--lr=1e9")
    output = job.stdout.read()
    assert (job.wait(), slurm.requeued(), saved_in(slurm.root / "disk")) == (3, "", []), output
    spec = yaml.safe_load((REPO / "examples/kubernetes_job.yaml").read_text())["spec"]
    rule = spec["podFailurePolicy"]["rules"][0]
    assert rule["action"] == "FailJob"
    assert rule["onExitCodes"]["values"] == [job.returncode]
