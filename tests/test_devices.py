"""CUDA's queued copies, events and several GPUs, all of them simulated."""

import copy
import threading
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ckptmgr
from benchmarks import gpu
from ckptmgr import CheckpointManager, devices
from ckptmgr.loading import fetch
from ckptmgr.objects import random_streams
from ckptmgr.storage import local
from ckptmgr.threads import run_parallel
from tests.distributed.launch import MODES, launch
from tests.fake_device import FakeDevice
from tests.helpers import assert_same

CHUNK = 1 << 16
BYTES = 4 * (64 * 1024 + 64 * 512)


def small_chunks(patch):
    patch(local.LocalFolder, "chunk_size", lambda self, size: CHUNK)
    patch(devices, "_STAGE_BYTES", CHUNK)
    patch(fetch, "is_distributed", lambda: True)  # as a GPU does, this makes a resume plan


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    small_chunks(monkeypatch.setattr)


def weights(seed=0):
    """One tensor that spans four chunks, and many small ones."""
    torch.manual_seed(seed)
    return nn.ParameterList([torch.rand(64, 1024), *(torch.rand(512) for _ in range(64))])


def assert_equal(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def save(root, deaf_to=None, async_save=True, has_queue=True):
    model, expected = weights(), weights()
    expected[1].data.fill_(3)
    with FakeDevice(model, deaf_to, has_queue).installed() as device:
        device.side_stream.append(partial(model[1].data.fill_, 3))
        with CheckpointManager(root, model=model, async_save=async_save) as manager:
            path = manager.save(0)
            model[0].data.zero_()
    assert_equal(torch.load(path)["model"], expected.state_dict())
    return device.counts


def resume(root, deaf_to=None, has_queue=True):
    CheckpointManager(root, model=weights()).save(0)
    with FakeDevice(model := weights(1), deaf_to, has_queue).installed() as device:
        device.side_stream.append(model[1].data.zero_)
        CheckpointManager(root, model=model).resume()
        device.synchronize(None)
    assert_equal(model.state_dict(), weights().state_dict())
    return device.counts


def save_frozen(root, deaf_to=None, skip_frozen=True):
    model = weights().requires_grad_(False)
    with FakeDevice(model, deaf_to).installed() as device:
        manager = CheckpointManager(root, model=model, skip_frozen=skip_frozen)
        manager.resume()
        device.counts.clear()
        device.side_stream.append(model[1].data.zero_)
        assert [*torch.load(manager.save(0))["model"]] == ["1"]
    return device.counts


@pytest.mark.parametrize("async_save", [False, True])
def test_a_save_copies_each_byte_once_and_waits_once_for_each_chunk(tmp_path, async_save):
    counts = save(tmp_path, async_save=async_save)
    assert counts["to host"] == BYTES
    assert counts["waits"] == BYTES // CHUNK + 1  # the headers take it into one more


def test_a_resume_copies_each_byte_once_through_two_pinned_buffers(tmp_path):
    counts = resume(tmp_path)
    assert counts["to device"] == BYTES
    assert counts["waits"] == BYTES // CHUNK - 1
    assert counts["pinned"] == 2 * CHUNK


@pytest.mark.parametrize("skip_frozen", [True, "all"])
def test_a_frozen_base_is_not_copied_and_resumes_on_the_host(tmp_path, skip_frozen):
    counts = save_frozen(tmp_path, skip_frozen=skip_frozen)
    assert counts["to host"] == 2048  # the one that changed
    assert counts["waits"] == 1
    assert CheckpointManager(tmp_path, model=weights()).resume() == 1


@pytest.mark.parametrize("scenario", [save, resume])
def test_another_accelerator_gets_plain_copies(tmp_path, scenario):
    assert scenario(tmp_path, has_queue=False) == {}


@pytest.mark.parametrize(
    ("scenario", "waiter"),
    [
        *[(save, waiter) for waiter in ("_survey", "complete")],
        *[(resume, waiter) for waiter in ("fill_live_tensors", "_stage", "running")],
        (save_frozen, "_sums"),
    ],
)
def test_no_wait_can_be_removed(tmp_path, scenario, waiter):
    with pytest.raises(AssertionError):
        scenario(tmp_path, waiter)


def test_a_pinned_buffer_is_not_reused_before_a_mark_that_nobody_has_waited_for():
    sources, targets = torch.rand(4, CHUNK // 4), torch.zeros(4, CHUNK // 4)
    with FakeDevice([targets]).installed():
        uploads = devices.Uploads()
        for pair in zip(targets, sources, strict=True):
            uploads.add(*pair)
            wait = uploads.mark()
        wait()
    assert_same(targets, sources)


def test_an_event_is_waited_for_and_destroyed_with_its_own_gpu_current(monkeypatch):
    """Either makes a context on the thread's current GPU, which is 0 on a new thread."""
    thread, contexts = threading.local(), []

    class Event:
        def synchronize(self):
            contexts.append(getattr(thread, "index", 0))

        __del__ = synchronize

    @contextmanager
    def device_index(index):
        thread.index = index
        yield
        del thread.index

    stream = SimpleNamespace(record_event=Event)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.accelerator, "device_index", device_index)
    marks = [devices.backend.mark(torch.device("cuda", 3)) for _ in range(2)]
    run_parallel([lambda: marks.pop()(), marks.pop], workers=2)
    assert contexts == [3, 3, 3]


@pytest.mark.parametrize(
    ("is_distributed", "current", "expected"),
    [
        (True, None, [7, 7, 7]),
        (False, None, [8, 7, 9]),
        (False, 0, [8, 7, 9]),
        (False, 2, [8, 9, 7]),
    ],
)
def test_which_gpu_gets_which_stream_before_the_model_moves(
    monkeypatch, is_distributed, current, expected
):
    gpus, given = [torch.device("cuda", index) for index in range(3)], {}
    monkeypatch.setattr(devices, "all_of_kind", lambda kind: gpus)
    monkeypatch.setattr(devices, "random_state", lambda device: [8, 7, 9][device.index])
    monkeypatch.setattr(devices, "set_random_state", given.__setitem__)
    monkeypatch.setattr(random_streams, "is_distributed", lambda: is_distributed)
    saved = random_streams.get_streams(gpus[1])
    random_streams.set_streams_before_the_move(saved, None if current is None else gpus[current])
    assert [given[device] for device in gpus] == expected


def test_views_of_device_memory_are_saved_as_they_read(tmp_path):
    base, square, other = torch.randn(50_000), torch.randn(30, 40), torch.randn(2, 9)
    views = [base[7:], base[9:20], square.t(), other[0, ::5][:1], other[1, ::2]]
    with FakeDevice([base, square, other]).installed() as device:
        ckptmgr.save(views, tmp_path / "views")
    assert device.counts["to host"] >= base[7:].nbytes + square.nbytes
    torch.testing.assert_close(torch.load(tmp_path / "views"), views, rtol=0, atol=0)


def on_two_ranks(rank, root):
    def linear():
        torch.manual_seed(0)
        return nn.Linear(256, 512, bias=False)

    def save_twice(name, model, deaf_to=None, **policy):
        with FakeDevice(model.parameters(), deaf_to).installed() as device:
            manager = CheckpointManager(root / name, model=model, **{"async_save": True} | policy)
            for number in (manager.resume(), 1):
                device.counts.clear()
                path = manager.save(number)
                manager.wait()
            counts = device.counts.copy()
            manager.resume()
        return counts, ckptmgr.load(path)["model"]

    small_chunks(setattr)
    shard = partial(fully_shard, mesh=init_device_mesh("cpu", (2,)))
    counts, expected = {}, linear().state_dict()
    for mode, policy in MODES.items():
        counts[mode], saved = save_twice(mode, model := shard(linear()), **policy)
        assert_equal(saved, expected)
        assert torch.equal(model.weight.full_tensor(), expected["weight"])
    _, saved = save_twice("deaf", shard(linear()), "_pack", async_save=False)
    assert not torch.equal(saved["weight"], expected["weight"])
    frozen = shard(linear().requires_grad_(False))
    counts["frozen shards"], _ = save_twice("shards", frozen, skip_frozen="all")
    frozen = weights().requires_grad_(False)
    counts["frozen replicas"], _ = save_twice("replicas", frozen, skip_frozen=True)
    return counts


@pytest.mark.processes
def test_the_ranks_together_copy_each_byte_once(tmp_path):
    first, second = launch(on_two_ranks, tmp_path)
    moved = {name: (first[name]["to host"], second[name]["to host"]) for name in first}
    assert moved.pop("frozen replicas") == moved.pop("frozen shards") == (0, 0)
    assert moved == dict.fromkeys(MODES, (4 * CHUNK, 4 * CHUNK))
    assert [counts["sharded"]["waits"] for counts in (first, second)] == [5, 5]
    assert first["main"]["pinned"] == 0  # the last save's pool serves
    assert second["sharded"]["pinned"] == 0


def with_a_default_device(rank, root):
    for mode, policy in MODES.items():
        model = weights()
        model[0].requires_grad_(False)
        expected = copy.deepcopy(model.state_dict())
        with (
            FakeDevice(model).installed() if rank else nullcontext(),
            torch.device("meta"),
            CheckpointManager(root / mode, model=model, skip_frozen="all", **policy) as run,
        ):
            run.save(run.resume())
            model[1].data.zero_()
            run.resume()
        assert_equal(model.state_dict(), expected)


@pytest.mark.processes
def test_nothing_relies_on_the_default_device(tmp_path):
    launch(with_a_default_device, tmp_path)


def test_the_gpu_benchmark_runs_on_the_cpu(tmp_path, capsys):
    gpu.main(["--device=cpu", "--mib=1", "--tensors=10", "--repeats=1", f"--folder={tmp_path}"])
    rows = capsys.readouterr().out.splitlines()
    assert sum(row.endswith(("| met |", "| missed |")) for row in rows) == 3
