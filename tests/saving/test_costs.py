"""What a save costs: the figures, the overhead rule, the progress bar and memory."""

import gc
import io
import re
import sys
import weakref

import pytest
import torch

import ckptmgr
from ckptmgr import CheckpointManager, Every
from ckptmgr.archive.buffers import BufferPool
from ckptmgr.archive.memory import available_bytes
from ckptmgr.storage import local
from tests.helpers import codes, counting, numbers


@pytest.fixture
def clock(monkeypatch):
    """A clock that stands still, but for 2 s in each commit."""
    now, commit = [1000.0], local._Upload.commit

    def slow(*arguments, **keywords):
        now[0] += 2
        commit(*arguments, **keywords)

    monkeypatch.setattr(local._Upload, "commit", slow)
    for name in (
        "catalog.position.monotonic",
        "saving.saver.perf_counter",
    ):
        monkeypatch.setattr(f"ckptmgr.{name}", lambda: now[0])
    return now


def test_overhead_spaces_saves_by_their_cost(tmp_path, clock):
    manager, _ = counting(tmp_path, every=Every(overhead=0.02))
    for step in range(250):
        clock[0] += 1
        manager.maybe_save(step)
    assert numbers(manager) == [0, 98, 196]  # 2 s in each 100


@pytest.mark.parametrize(("async_save", "blocked_s"), [(False, 2), (True, 0)])
def test_the_log_and_the_callback_get_the_same_figures(
    tmp_path, clock, caplog, async_save, blocked_s
):
    caplog.set_level("INFO", "ckptmgr")
    stats = []
    manager, _ = counting(tmp_path, 5_000_000, on_stats=stats.append, async_save=async_save)
    path = manager.save(7)
    manager.resume()
    size = manager.checkpoints()[0].size
    figures = {"number": 7, "path": path, "size": size, "blocked_s": blocked_s, "total_s": 2}
    assert stats[0] == ckptmgr.CheckpointStats(action="save", **figures)
    assert stats[1].action == "resume"
    assert stats[1].size == size
    assert len(stats) == 2
    assert caplog.messages[0] == f"Saved {path}: 20.0 MB, blocked {blocked_s}.00 s, 10 MB/s."
    assert re.fullmatch(rf"Resumed {path}: 20.0 MB, blocked \S+ s, \d+ MB/s.", caplog.messages[1])


def test_a_failing_callback_does_not_fail_the_save(tmp_path, caplog):
    manager, _ = counting(tmp_path, on_stats=lambda stats: 1 / 0)
    manager.save(0)
    assert numbers(manager) == [0]
    assert codes(caplog) == ["on-stats-failed"]
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_bar_shows_on_a_terminal_for_what_is_waited_for(tmp_path, monkeypatch, is_terminal):
    screen = type("Screen", (io.StringIO,), {"isatty": lambda self: is_terminal})()
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr("ckptmgr.progress._DELAY_S", 0)
    monkeypatch.setenv("TERM", "xterm")
    with counting(tmp_path, async_save=True)[0] as manager:
        manager.save(0)
    assert screen.getvalue() == ""
    manager, _ = counting(tmp_path)
    manager.save(manager.resume())
    shown = set(re.findall(r"([A-Z][a-z]+): +\d+%", screen.getvalue()))
    assert shown == ({"Loading", "Saving"} if is_terminal else set())


def test_without_room_for_a_copy_a_background_save_warns_and_blocks(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("ckptmgr.archive.buffers.available_bytes", lambda: 15_000_000)
    manager, _ = counting(tmp_path, 5_000_000, async_save=True)
    manager.save(0)
    assert numbers(manager) == [0]
    assert manager._saver.is_busy is False
    assert codes(caplog) == ["no-room-for-snapshot"]


MACHINE = {"proc/meminfo": "MemTotal: 900 kB\nMemAvailable: 500 kB\n"}
V2 = {
    "proc/self/cgroup": "0::/job/step\n",
    "sys/fs/cgroup/job/step/memory.max": "max\n",
    "sys/fs/cgroup/job/memory.max": "9000\n",
    "sys/fs/cgroup/job/memory.current": "8000\n",
    "sys/fs/cgroup/job/memory.stat": "anon 7000\ninactive_file 300\nactive_file 200\n",
}
V1 = {
    "proc/self/cgroup": "3:cpu:/x\n2:memory:/docker/hidden\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "7000\n",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 5\n",
}


@pytest.mark.parametrize(
    ("files", "room"), [({}, None), (MACHINE, 512_000), (MACHINE | V2, 1500), (MACHINE | V1, 2005)]
)
def test_the_tightest_limit_counts(tmp_path, files, room):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_bytes(tmp_path) == room


@pytest.fixture
def fresh_buffers(monkeypatch):
    """A list that grows whenever a save has to allocate a buffer."""
    fresh, take = [], BufferPool.take
    monkeypatch.setattr(BufferPool, "take", lambda s: (s._free or fresh.append(1), take(s))[1])
    return fresh


def test_a_snapshots_memory_is_ready_before_the_optimizer_has_state(
    tmp_path, monkeypatch, fresh_buffers
):
    monkeypatch.setattr("ckptmgr.saving.staging._WARM_AFTER_S", 0)
    model = torch.nn.Linear(2000, 2500)
    optimizer = torch.optim.Adam(model.parameters())
    manager = CheckpointManager(tmp_path, model=model, optimizer=optimizer, async_save=True)
    manager.resume()
    manager._staging._thread.join()
    model(torch.ones(2000)).sum().backward()
    optimizer.step()
    for step in range(3):
        manager.save(step)
    manager.wait()
    assert fresh_buffers == []
    assert len(manager._staging.pool()._free) == 8
    manager.close()
    assert manager._staging.pool()._free == []


def test_a_blocking_save_takes_a_few_buffers_at_any_size(tmp_path, fresh_buffers):
    ckptmgr.save(torch.empty(50_000_000), tmp_path / "a")
    assert 0 < len(fresh_buffers) <= local.LocalFolder.workers


@pytest.mark.parametrize("sharded", [False, True])
def test_dropping_a_manager_frees_the_objects_without_the_cycle_collector(tmp_path, sharded):
    model = torch.nn.Linear(99, 99)
    optimizer = torch.optim.SGD(model.parameters())
    manager = CheckpointManager(tmp_path, model=model, optimizer=optimizer, sharded=sharded)
    gc.collect()
    gc.disable()
    try:
        manager.save(0)
        manager.resume()
        watched = weakref.ref(model), weakref.ref(optimizer)
        del model, optimizer, manager
        assert [ref() for ref in watched] == [None, None]
    finally:
        gc.enable()
