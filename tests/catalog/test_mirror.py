import errno
import os
import shutil
import threading

import pytest

import ckptmgr
from ckptmgr import CheckpointError, ConflictError, Keep, StorageError
from ckptmgr.storage import local
from tests.distributed.launch import launch
from tests.helpers import codes, counting, damage, files_in, numbers, run_python, write_run


class Link:
    """The way to the folder called `mirror`: it can be down, or hold uploads back."""

    def __init__(self, monkeypatch):
        self.is_down, self.commits = False, []
        self.entered, self.clear = threading.Event(), threading.Event()
        self.clear.set()
        for name in ("items", "open", "create", "delete", "move"):
            guarded = self._guard(name, getattr(local.LocalFolder, name))
            monkeypatch.setattr(local.LocalFolder, name, guarded)

    def _guard(self, name, method):
        def guarded(folder, *arguments):
            if folder.url.endswith("/mirror"):
                if self.is_down:
                    raise StorageError("The link is down.", errno.ENETDOWN)
                if name == "create":
                    self.commits.append(arguments[0].removeprefix("checkpoint-")[:-4])
                    self.entered.set()
                    assert self.clear.wait(30)
            return method(folder, *arguments)

        return guarded


def saved_in(directory, options=None):
    return [info.number for info in ckptmgr.list_checkpoints(directory, storage_options=options)]


@pytest.mark.parametrize("async_save", [False, True])
def test_a_new_machine_resumes_from_the_mirror_and_retention_applies_to_both(
    tmp_path, place, async_save
):
    keywords = {"mirror": place.url, "storage_options": place.options, "async_save": async_save}
    keywords["keep"] = Keep(last=2, best=1, metric="loss")
    for machine in range(2):
        manager, box = counting(tmp_path / str(machine), 3_000_000, **keywords)
        assert (manager.resume(), box["value"]) == [(0, None), (4, 3)][machine]
        for box["value"] in range(4 * machine, 4 * machine + 4):
            manager.save(box["value"], metrics={"loss": abs(box["value"] - 1)})
        manager.finish()
    assert saved_in(tmp_path / "0") == [1, 2, 3]
    assert saved_in(*place) == [1, 6, 7]
    assert manager.best().path == f"{place.url}/checkpoint-1.pth"
    assert manager.checkpoints()[-1].path == f"{tmp_path}/1/checkpoint-7.pth"


@pytest.mark.parametrize("harm", ["flip", "cut"])
def test_a_damaged_local_file_is_replaced_by_the_mirrors_copy(disk, mirror, harm):
    write_run(disk, [0, 1], mirror=mirror)
    if harm == "flip":
        damage(disk, "checkpoint-1.pth")
    else:
        os.truncate(disk / "checkpoint-1.pth", 99)
    manager, box = counting(disk, mirror=mirror)
    assert manager.resume() == 2
    assert box["value"] == 1
    assert manager.resumed_from.path == f"{mirror}/checkpoint-1.pth"
    manager.save(2)
    manager.close()
    assert files_in(mirror).items() < files_in(disk).items()
    assert len(list(disk.glob("damaged-*/checkpoint-1.pth"))) == 1


def test_damage_in_the_mirror_is_passed_over_and_set_aside(disk, mirror):
    write_run(disk, [0, 1], mirror=mirror)
    shutil.rmtree(disk)
    damage(mirror, "checkpoint-1.pth")
    manager, _ = counting(disk, mirror=mirror)
    assert manager.resume() == 1
    manager.save(1)
    manager.close()
    assert files_in(disk).items() < files_in(mirror).items()


@pytest.mark.parametrize("offset", [3, 130, -30])
def test_a_file_that_went_bad_on_disk_never_reaches_the_mirror(disk, mirror, link, offset):
    manager = write_run(disk, [0], mirror=mirror, keep=Keep(last=1))
    link.clear.clear()
    link.entered.clear()
    manager.save(1)
    link.entered.wait(30)
    with open(disk / "checkpoint-1.pth", "r+b") as file:
        file.seek(offset, os.SEEK_SET if offset > 0 else os.SEEK_END)
        file.write(b"\xee")
    link.clear.set()
    with pytest.raises(StorageError, match="not in the mirror.*is damaged"):
        manager.close()
    assert os.listdir(mirror) == ["checkpoint-0.pth"]


def test_a_slow_link_finishes_its_upload_then_sends_what_is_kept_newest_first(disk, mirror, link):
    manager, _ = counting(disk, mirror=mirror, keep=Keep(last=2))
    link.clear.clear()
    manager.save(0)
    link.entered.wait(30)
    for number in range(1, 6):
        manager.save(number)
    assert saved_in(disk) == [0, 4, 5]
    link.clear.set()
    manager.wait()
    assert link.commits == ["0", "5", "4"]
    assert saved_in(disk) == saved_in(mirror) == [4, 5]


def test_named_repeated_and_local_only_checkpoints(disk, mirror, link):
    manager, box = counting(disk, mirror=mirror, keep=Keep(last=1))
    for box["value"] in ("first", "second"):
        manager.save(0)
        manager.save(0, name="best")
        manager.wait()
        assert files_in(mirror) == files_in(disk)
    link.is_down = True
    manager.save(1)
    manager.save(2, mirror=False)
    link.is_down = False
    manager.close()
    manager, _ = counting(disk, mirror=mirror)
    assert manager.resume() == 3
    manager.close()
    assert saved_in(disk) == [2]
    assert saved_in(mirror) == [1]


def test_an_outage_warns_and_the_mirror_catches_up_by_itself(
    disk, mirror, link, monkeypatch, caplog
):
    monkeypatch.setattr("ckptmgr.catalog.mirror._FIRST_RETRY_S", 0.01)
    warned = threading.Event()
    monkeypatch.setattr(caplog.handler, "filters", [lambda record: warned.set() or True])
    manager, _ = counting(disk, mirror=mirror)
    link.is_down = True
    manager.save(0)
    assert warned.wait(30)
    link.is_down = False
    assert link.entered.wait(30)
    manager.close()
    assert set(codes(caplog)) == {"mirror-behind"}
    assert "The link is down." in caplog.text


def test_close_raises_while_it_is_behind_and_a_restart_catches_up(disk, mirror, link, caplog):
    manager = write_run(disk, [0], mirror=mirror, keep=Keep(last=2))
    link.is_down = True
    for number in (1, 2, 3):
        manager.save(number)
    for call in (manager.wait, manager.close):
        with pytest.raises(StorageError, match="checkpoint-3.pth is saved in .*link is down"):
            call()
    manager, _ = counting(disk, mirror=mirror, keep=Keep(last=2))
    assert manager.resume() == 4
    assert "mirror-may-be-ahead" in codes(caplog)
    assert numbers(manager)[-2:] == [2, 3]
    link.is_down = False
    manager.close()
    assert saved_in(mirror) == [0, 2, 3]  # without a save, nothing is deleted


@pytest.mark.parametrize("local_state", ["empty", "damaged"])
def test_an_unreachable_mirror_raises_if_there_is_no_good_local_checkpoint(
    disk, mirror, link, local_state
):
    if local_state == "damaged":
        write_run(disk, [0])
        damage(disk, "checkpoint-0.pth")
    link.is_down = True
    with pytest.raises(StorageError, match="no good checkpoint, and the mirror.*out of reach"):
        counting(disk, mirror=mirror)[0].resume()


def test_a_mirror_that_proves_ahead_is_never_overwritten(tmp_path, disk, mirror, link):
    write_run(disk, [0], mirror=mirror)
    elsewhere, _ = counting(tmp_path / "other", mirror=mirror)
    elsewhere.save(elsewhere.resume() + 1)
    elsewhere.close()
    before, link.is_down = files_in(mirror), True
    manager, _ = counting(disk, mirror=mirror, keep=Keep(last=1))
    assert manager.resume() == 1
    link.is_down = False
    for number in (1, 2, 3):
        manager.save(number)
        with pytest.raises(ConflictError, match="holds checkpoint-2.pth, which this run did not"):
            manager.wait()
    assert files_in(mirror) == before


def test_another_runs_folder_is_not_taken_for_a_mirror_that_lags(disk, mirror):
    write_run(mirror, [0])
    write_run(disk, [5])
    manager, _ = counting(disk, mirror=mirror, keep=Keep(last=1))
    manager.save(manager.resume())
    with pytest.raises(ConflictError):
        manager.close()
    assert saved_in(mirror) == [0]


def test_rollback_and_restart_go_through_the_mirror_first(disk, mirror, link):
    manager = write_run(disk, range(3), mirror=mirror)
    link.is_down = True
    with pytest.raises(StorageError):
        manager.rollback(0)
    assert saved_in(disk) == [0, 1, 2]
    link.is_down = False
    manager.save(manager.rollback(0))
    manager.wait()
    assert saved_in(disk) == saved_in(mirror) == [0, 1]
    manager.restart()
    manager.save(0)
    manager.close()
    assert saved_in(mirror) == [0]
    assert len(list(mirror.rglob("*.pth"))) == 5


@pytest.mark.parametrize("saves", [0, 1])
@pytest.mark.parametrize(
    ("call", "start"), [(lambda m: m.rollback(1), 2), (lambda m: m.restart(), 0)]
)
def test_an_old_disk_does_not_undo_a_rollback_or_restart(
    tmp_path, disk, mirror, link, call, start, saves
):
    write_run(disk, range(5), mirror=mirror)
    elsewhere, box = counting(tmp_path / "other", mirror=mirror)
    call(elsewhere)
    box["value"] = "new"
    for number in range(start, start + saves):
        elsewhere.save(number)
    elsewhere.close()

    before, link.is_down = files_in(mirror), True
    unaware, _ = counting(disk, mirror=mirror)
    unaware.save(unaware.resume())
    link.is_down = False
    with pytest.raises(ConflictError, match="rolled back or restarted"):
        unaware.close()
    assert files_in(mirror) == before

    for expected in (start + saves, start + saves + 1):
        manager, box = counting(disk, mirror=mirror)
        assert manager.resume() == expected
        assert numbers(manager) == list(range(expected))
        manager.save(expected)
        manager.close()
    assert len(list(disk.glob("set-aside-*/*.pth"))) == 6 - start


def test_another_runs_local_best_does_not_evict_this_runs(tmp_path, disk, mirror):
    keep = Keep(last=1, best=1, metric="loss")
    counting(disk, keep=keep)[0].save(0, metrics={"loss": 0})
    with counting(tmp_path / "other", mirror=mirror, keep=keep)[0] as manager:
        manager.save(1, metrics={"loss": 5})
    manager, _ = counting(disk, mirror=mirror, keep=keep)
    with pytest.raises(ConflictError, match="holds checkpoint-0.pth"):
        manager.save(manager.resume(), metrics={"loss": 6})
    manager.close()
    assert saved_in(disk) == [0]
    assert saved_in(mirror) == [1]


def test_a_run_goes_on_from_a_named_checkpoint_in_the_mirror(tmp_path, disk, mirror):
    with write_run(tmp_path / "other", [0], mirror=mirror) as manager:
        manager.save(2, name="last")
    with counting(disk, mirror=mirror)[0] as manager:
        manager.save(manager.resume(mirror / "checkpoint-last.pth"))
    assert saved_in(mirror) == [0, 3]


def test_finish_raises_if_a_named_checkpoint_is_not_there(disk, mirror, link):
    manager = write_run(disk, [0], mirror=mirror)
    link.is_down = True
    manager.save(0, name="final")
    with pytest.raises(StorageError, match="checkpoint-final.pth is saved in"):
        manager.finish()


def test_a_folder_cannot_mirror_itself(disk):
    with pytest.raises(CheckpointError, match="must be another location"):
        counting(disk, mirror=f"file://{disk}/")


@pytest.mark.processes
@pytest.mark.parametrize(("reachable", "status"), [(True, 0), (False, 1)])
def test_a_script_that_just_ends_feeds_the_mirror_or_fails(disk, mirror, reachable, status):
    code = """
import sys, threading, ckptmgr
from ckptmgr.storage import local

create = local.LocalFolder.create
local.LocalFolder.create = lambda *a: (threading.main_thread().join(), create(*a))[1]
ckptmgr.CheckpointManager(sys.argv[1], mirror=sys.argv[2], async_save=True).save(0)
"""
    if not reachable:
        mirror.touch()
    result = run_python(code, disk, mirror, timeout=60)
    assert (result.returncode, saved_in(disk)) == (status, [0]), result.stderr
    assert (mirror / "checkpoint-0.pth").exists() == reachable


def on_nodes(rank, root, generation):
    os.environ["GROUP_RANK"] = str(rank)
    mirror = root / ("mirror" if rank == 0 else "never used")
    manager, box = counting(root / f"{generation}-{rank}", write_on="node", mirror=mirror)
    start, found = manager.resume(), box["value"]
    box["value"] = start
    manager.save(start)
    manager.finish()
    return start, found


@pytest.mark.processes
def test_one_node_feeds_the_mirror_and_all_resume_from_it(tmp_path):
    assert launch(on_nodes, tmp_path, "old") == [(0, None)] * 2
    assert launch(on_nodes, tmp_path, "new") == [(1, 0)] * 2
    assert saved_in(tmp_path / "mirror") == [0, 1]
    assert (tmp_path / "never used").exists() is False


def test_a_link_that_is_always_behind_still_sends_milestones_and_named_files(
    disk, mirror, monkeypatch
):
    arrived, may_go, create = (
        threading.Semaphore(0),
        threading.Semaphore(0),
        local.LocalFolder.create,
    )

    def slow(folder, *arguments):
        if folder.url.endswith("/mirror"):
            arrived.release()
            assert may_go.acquire(timeout=30)
        return create(folder, *arguments)

    monkeypatch.setattr(local.LocalFolder, "create", slow)
    manager, _ = counting(disk, mirror=mirror, keep=Keep(last=1, every=10))
    manager.save(0)
    for number in range(1, 36):  # three saves for each upload
        manager.save(number)
        manager.save(number, name="stage-one" if number == 5 else "last")
        if number % 3 == 0:
            assert arrived.acquire(timeout=30)
            may_go.release()
    there = set(os.listdir(mirror))
    may_go.release(100)
    manager.close()
    assert there >= {f"checkpoint-{name}.pth" for name in ("9", "19", "stage-one", "last")}


def test_wait_raises_if_a_milestone_is_not_there(disk, mirror, monkeypatch):
    write_run(disk, [9, 10])
    create = local.LocalFolder.create

    def refuse(folder, name, size):
        if name == "checkpoint-9.pth":
            raise StorageError("The link is down.")
        return create(folder, name, size)

    monkeypatch.setattr(local.LocalFolder, "create", refuse)
    manager, _ = counting(disk, mirror=mirror, keep=Keep(every=10))
    manager.resume()
    with pytest.raises(StorageError, match="checkpoint-9.pth is saved in"):
        manager.close()


def test_an_older_file_that_was_replaced_during_an_outage_is_sent_after_a_restart(disk, mirror):
    write_run(disk, [0], mirror=mirror)
    os.utime(mirror / "checkpoint-0.pth", (0, 0))
    manager, _ = counting(disk)
    manager.resume()
    manager.save(0)
    manager.save(1)
    with counting(disk, mirror=mirror)[0] as manager:
        manager.resume()
    assert files_in(mirror) == files_in(disk)
