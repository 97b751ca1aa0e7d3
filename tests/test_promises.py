"""The promises of docs/reliability.md. The eighth, that ranks agree, is in tests/distributed."""

import errno
import os
import pickle
import random
import shutil
import signal
import threading
import zipfile
from collections import Counter

import numpy as np
import pytest
import torch

import ckptmgr
from ckptmgr import (
    CheckpointError,
    CheckpointManager,
    ConflictError,
    DamagedError,
    Keep,
    MismatchError,
    StorageError,
)
from ckptmgr.storage import local, open_folder
from tests.helpers import (
    Training,
    assert_same,
    codes,
    counting,
    damage,
    files_in,
    numbers,
    run_python,
    warned,
    write_run,
)


def io_error(*arguments):
    raise OSError(errno.EIO, "Input/output error")


class Test1WholeOrAbsent:
    def test_a_kill_before_the_commit_leaves_no_checkpoint(self, tmp_path):
        write_run(tmp_path, [0])
        code = """
import os, sys
from tests.helpers import counting, CheckpointManager
manager, _ = counting(sys.argv[1], keep={"last": 1})
manager.resume()
os.fsync = lambda fd: os.kill(os.getpid(), 9)
manager.save(1)
"""
        assert run_python(code, tmp_path).returncode == -signal.SIGKILL
        manager, box = counting(tmp_path)
        assert manager.resume() == 1
        assert box["value"] == 0
        manager.save(1)

    def test_a_commit_that_landed_though_it_raised_does_not_block_the_run(
        self, tmp_path, monkeypatch
    ):
        manager = write_run(tmp_path, [0], keep=Keep(last=1))
        with monkeypatch.context() as patch:
            patch.setattr(local, "_sync_folder", io_error)
            with pytest.raises(StorageError):
                manager.save(1)
        assert numbers(manager) == [0, 1]
        manager.save(2)
        assert numbers(manager) == [2]

    def test_a_first_save_that_landed_though_it_raised_is_of_the_same_run(
        self, tmp_path, monkeypatch
    ):
        manager, _ = counting(tmp_path)
        with monkeypatch.context() as patch:
            patch.setattr(local, "_sync_folder", io_error)
            with pytest.raises(StorageError):
                manager.save(0)
        manager.save(1)
        manager, _ = counting(tmp_path, keep=Keep(last=1))
        manager.save(manager.resume())
        assert numbers(manager) == [2]


class Test2CommitThenPrune:
    def test_only_what_was_written_or_listed_at_resume_is_deleted(self, tmp_path):
        write_run(tmp_path / "other", [0])
        write_run(tmp_path, [1, 2]).save(2, name="named")
        (tmp_path / "notes.txt").touch()
        manager, _ = counting(tmp_path, keep=Keep(last=1))
        manager.resume()
        shutil.copy(tmp_path / "other/checkpoint-0.pth", tmp_path)
        manager.save(3)
        kept = {f"checkpoint-{name}.pth" for name in (0, 3, "named")}
        assert set(files_in(tmp_path)) == {*kept, "notes.txt", "other/checkpoint-0.pth"}

    def test_a_copied_run_prunes_its_own_folder(self, tmp_path):
        original = write_run(tmp_path / "a", [0, 1])
        shutil.copytree(tmp_path / "a", tmp_path / "b")
        manager, _ = counting(tmp_path / "b", keep=Keep(last=1))
        manager.save(manager.resume())
        assert numbers(original) == [0, 1]
        assert numbers(manager) == [2]

    def test_a_file_whose_score_cannot_be_read_is_neither_deleted_nor_counted(self, tmp_path):
        write_run(tmp_path, [0, 1, 2])
        os.truncate(tmp_path / "checkpoint-1.pth", 100)
        manager, _ = counting(tmp_path, keep=Keep(last=3))
        manager.save(manager.resume())
        assert [bool(info.problem) for info in manager.checkpoints()] == [False, True, False, False]

    def test_a_failed_delete_warns_and_is_tried_again(self, tmp_path, monkeypatch, caplog):
        manager, unlink = write_run(tmp_path, [0], keep=Keep(last=1)), os.unlink
        with monkeypatch.context() as patch:
            patch.setattr(os, "unlink", lambda p: (io_error if p.endswith("pth") else unlink)(p))
            manager.save(1)
        assert numbers(manager) == [0, 1]
        assert "Cannot delete" in caplog.text
        manager.save(2)
        assert numbers(manager) == [2]


class Test3NoSilentRestart:
    def test_a_failed_listing_raises(self, tmp_path, monkeypatch):
        monkeypatch.setattr(os, "scandir", io_error)
        with pytest.raises(StorageError, match=f"Cannot list {tmp_path}"):
            counting(tmp_path)[0].resume()

    def test_a_missing_bucket_raises(self, s3):
        with pytest.raises(StorageError, match="Create the bucket"):
            counting("s3://no-such-bucket/run", storage_options=s3.options)[0].resume()

    def test_a_folder_in_which_all_are_damaged_raises_until_restart(self, tmp_path):
        write_run(tmp_path, [0, 1])
        damage(tmp_path, "checkpoint-0.pth")
        os.truncate(tmp_path / "checkpoint-1.pth", 0)
        manager, _ = counting(tmp_path)
        with pytest.raises(DamagedError, match="Every checkpoint .* is damaged"):
            manager.resume()
        with pytest.raises(ConflictError):
            manager.save(2)
        manager.restart()
        assert manager.resume() == 0

    def test_named_checkpoints_alone_draw_a_warning(self, tmp_path, caplog):
        counting(tmp_path)[0].save(3, name="best")
        assert counting(tmp_path)[0].resume() == 0
        assert "checkpoint-best.pth" in warned(caplog, "no-numbered-checkpoint")


class Test4DamageIsNeverLoaded:
    def test_resume_falls_back_and_the_next_save_moves_the_damage_aside(self, place, caplog):
        write_run(place.url, range(4), storage_options=place.options)
        for name in ("checkpoint-2.pth", "checkpoint-3.pth"):
            damage(place.url, name, place.options)
        manager, box = counting(place.url, storage_options=place.options, keep=Keep(last=2))
        assert manager.resume() == 2
        assert box["value"] == 1
        assert numbers(manager) == [0, 1, 2, 3]
        assert codes(caplog) == ["damaged-checkpoint"] * 2
        manager.save(2)
        assert numbers(manager) == [1, 2]
        assert manager.resume() == 3
        (aside,) = (name for name in open_folder(*place).items() if name.startswith("damaged-"))
        assert caplog.records[2].code == "moved-aside"
        assert aside in caplog.messages[2]
        assert len(open_folder(f"{place.url}/{aside}", place.options).sizes()) == 2

    def test_an_explicit_source_raises(self, tmp_path):
        write_run(tmp_path, [0, 1])
        damage(tmp_path, "checkpoint-1.pth")
        with pytest.raises(DamagedError, match="checkpoint-1.pth is damaged"):
            counting(tmp_path)[0].resume(1)

    def test_an_io_error_raises(self, tmp_path, monkeypatch):
        write_run(tmp_path, [0, 1])
        bad, preadv = (tmp_path / "checkpoint-1.pth").stat().st_ino, os.preadv
        fail_one = lambda *a: (io_error if os.fstat(a[0]).st_ino == bad else preadv)(*a)  # noqa: E731
        monkeypatch.setattr(os, "preadv", fail_one)
        with pytest.raises(StorageError, match="checkpoint-1.pth"):
            counting(tmp_path)[0].resume()

    def test_an_unknown_format_version_raises(self, tmp_path):
        write_run(tmp_path, [0])
        with zipfile.ZipFile(tmp_path / "checkpoint-1.pth", "w") as archive:
            archive.writestr("archive/data.pkl", b"")
            archive.writestr("archive/ckptmgr.json", '{"format": 99}')
        with pytest.raises(CheckpointError, match="format version 99.*Upgrade ckptmgr"):
            counting(tmp_path)[0].resume()


class Picky:
    """Takes part of a state before it finds that it cannot take the rest."""

    def __init__(self, value, kind):
        self.value, self.kind = value, kind

    def state_dict(self):
        return {"value": self.value, "kind": self.kind}

    def load_state_dict(self, state):
        self.value = state["value"]
        torch.rand(1)
        if state["kind"] != self.kind:
            raise ValueError("another kind")


class Test5ResumingIsHarmless:
    def test_no_file_changes(self, tmp_path):
        write_run(tmp_path, range(4))
        damage(tmp_path, "checkpoint-3.pth")
        before = files_in(tmp_path)
        counting(tmp_path, keep=Keep(last=1))[0].resume()
        assert files_in(tmp_path) == before

    @pytest.mark.parametrize(("width", "kind"), [(9, "a"), (8, "b")])
    def test_a_misfit_changes_no_object(self, tmp_path, width, kind):
        (saved := Training()).step(3)
        saved.manager(tmp_path, loss_balancer=Picky(1, "a")).save(2)
        (training := Training(seed=1, width=width)).step()
        picky, before = Picky(2, kind), (training.state(), torch.get_rng_state())
        with pytest.raises(MismatchError, match="Nothing was restored"):
            training.manager(tmp_path, loss_balancer=picky).resume()
        assert_same((training.state(), torch.get_rng_state()), before)
        assert picky.value == 2


class Test6OneHistoryPerFolder:
    @pytest.mark.parametrize("async_save", [False, True])
    @pytest.mark.parametrize("save", [{"n": 0}, {"n": 5}, {"n": 9}, {"n": 0, "name": "best"}])
    def test_a_reused_folder_is_refused(self, tmp_path, save, async_save):
        write_run(tmp_path, [5]).save(5, name="best")
        before = files_in(tmp_path)
        with pytest.raises(ConflictError, match=r"resume\(\).*rollback\(n\).*restart\(\)"):
            counting(tmp_path, keep=Keep(last=1), async_save=async_save)[0].save(**save)
        assert files_in(tmp_path) == before

    def test_n_may_repeat_but_not_fall(self, place):
        manager, box = counting(place.url, storage_options=place.options)
        for box["value"] in ("first", "second"):
            manager.save(5)
        with pytest.raises(ConflictError, match="already at N=5"):
            manager.save(4)
        assert manager.resume() == 6
        assert box["value"] == "second"

    @pytest.mark.parametrize("first", [0, 1])
    @pytest.mark.parametrize("second", [0, 1, 2])
    def test_the_slower_of_two_jobs_is_told(self, place, first, second):
        slower = write_run(place.url, [0], storage_options=place.options)
        faster, box = counting(place.url, storage_options=place.options)
        faster.resume()
        box["value"] = "faster"
        faster.save(first)
        with pytest.raises(ConflictError):
            slower.save(second)
        assert faster.resume() == first + 1
        assert box["value"] == "faster"

    def test_of_two_jobs_that_commit_at_once_one_wins(self, tmp_path, monkeypatch):
        together, link, outcomes = threading.Barrier(2, timeout=30), os.link, {}
        monkeypatch.setattr(os, "link", lambda *paths: (together.wait(), link(*paths)))

        def job(name):
            try:
                outcomes["won"] = name, CheckpointManager(tmp_path, state={name: {}}).save(0)
            except ConflictError:
                outcomes["lost"] = name

        threads = [threading.Thread(target=job, args=[name]) for name in "ab"]
        for action in ("start", "join"):
            for thread in threads:
                getattr(thread, action)()
        winner, path = outcomes["won"]
        assert {winner, outcomes["lost"]} == {"a", "b"}
        assert winner in torch.load(path)

    def test_rollback_and_restart_move_highest_first_and_delete_nothing(
        self, tmp_path, monkeypatch
    ):
        manager = write_run(tmp_path, [1, 2, 9, 10])
        manager.save(1, name="early")
        manager.save(5, name="late")
        before, moved, link = sorted(files_in(tmp_path).values()), [], os.link
        monkeypatch.setattr(os, "link", lambda a, b: (moved.append(a), link(a, b)))
        manager, box = counting(tmp_path)
        assert manager.rollback(2) == 3
        assert box["value"] == 2
        assert numbers(manager) == [1, 2]
        assert moved == [f"{tmp_path}/checkpoint-{name}.pth" for name in (10, 9, "late")]
        manager.restart()
        assert not list(tmp_path.glob("*.pth"))
        assert sorted(files_in(tmp_path).values()) == before
        manager.save(0)

    def test_a_rollback_that_cannot_load_moves_nothing(self, tmp_path):
        manager = write_run(tmp_path, range(3))
        damage(tmp_path, "checkpoint-1.pth")
        with pytest.raises(DamagedError):
            manager.rollback(1)
        manager.save(3)
        assert numbers(manager) == [0, 1, 2, 3]


class Test7ARequeueRunsTheSameCommand:
    def test_a_run_that_descends_from_the_source_continues(self, tmp_path, place):
        source = write_run(tmp_path / "base", [10]).checkpoints()[0].path
        copy = shutil.copy(source, tmp_path / "copy.pth")
        for start, given in enumerate((source, source, copy, source), 11):
            manager, box = counting(place.url, storage_options=place.options, keep=Keep(last=1))
            assert manager.resume(given) == start
            assert box["value"] == start - 1
            box["value"] = start
            manager.save(start)
            if given == copy:
                os.remove(source)

    def test_an_unrelated_source_loads_but_cannot_join_the_history(self, tmp_path, caplog):
        source = write_run(tmp_path / "base", [10]).checkpoints()[0]
        write_run(tmp_path / "run", [3])
        manager, _ = counting(tmp_path / "run")
        assert manager.resume(source) == 11
        assert "not-the-newest" in codes(caplog)
        with pytest.raises(ConflictError):
            manager.save(11)
        manager.restart()
        manager.save(11)
        assert counting(tmp_path / "run")[0].resume(source) == 12

    def test_a_source_inside_the_folder_loads_exactly_and_warns(self, tmp_path, caplog):
        write_run(tmp_path / "run", range(3))
        (tmp_path / "link").symlink_to(tmp_path / "run")
        manager, box = counting(tmp_path / "run")
        assert manager.resume(tmp_path / "link/checkpoint-2.pth") == 3
        assert caplog.text == ""
        assert manager.resume(tmp_path / "run/checkpoint-1.pth") == 2
        assert box["value"] == 1
        assert f"{tmp_path}/run/checkpoint-2.pth" in warned(caplog, "not-the-newest")
        with pytest.raises(ConflictError, match="rollback"):
            manager.save(3)


class Test9SavingIsInvisible:
    @pytest.mark.parametrize("async_save", [False, True])
    @pytest.mark.parametrize("steps", [0, 2])
    def test_nothing_changes(self, place, async_save, steps):
        (training := Training()).step(steps)
        training.model[2].eval()

        def everything():
            streams = random.getstate(), np.random.get_state(), torch.get_rng_state()
            modes = [module.training for module in training.model.modules()]
            grads = [
                p.grad if p.grad is None else p.grad.clone() for p in training.model.parameters()
            ]
            return training.state(), streams, modes, grads

        before = everything()
        with training.manager(place.url, storage_options=place.options, async_save=async_save) as m:
            m.save(0)
        assert_same(everything(), before)


class Test10FilesAreData:
    def test_code_in_a_file_is_not_run(self, tmp_path):
        class Payload:
            def __reduce__(self):
                return os.mkdir, (str(tmp_path / "ran"),)

        write_run(tmp_path, [0])
        torch.save({"epoch": 1, "box": Payload()}, path := tmp_path / "checkpoint-1.pth")
        with pytest.raises(MismatchError, match="needs posix.mkdir, and ckptmgr runs no code"):
            counting(tmp_path)[0].resume()
        assert repr(ckptmgr.load(path)["box"]) == "<posix.mkdir, not loaded>"
        assert not (tmp_path / "ran").exists()

    def test_a_file_cannot_change_a_class_that_it_may_name(self, tmp_path):
        state = pickle.dumps((None, {"planted": 1}), protocol=2)[2:-1]
        with zipfile.ZipFile(tmp_path / "a", "w") as archive:
            archive.writestr("a/data.pkl", b"\x80\x02ccollections\nCounter\n" + state + b"b.")
        assert ckptmgr.load(tmp_path / "a").planted == 1
        assert not hasattr(Counter, "planted")
