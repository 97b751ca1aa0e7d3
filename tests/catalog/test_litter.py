"""No command or clean-up deletes what somebody is about to commit. What dead jobs left does go."""

import os
import shutil

import pytest
from click.testing import CliRunner

import ckptmgr
from ckptmgr import Keep, StorageError
from ckptmgr.catalog import names
from ckptmgr.cli import pruning
from ckptmgr.cli.commands import main
from ckptmgr.storage import local
from tests.helpers import counting, files_in, numbers, put_bytes, write_run

SHARDED = {"sharded": True, "length": 10_000}


def command(*words):
    return CliRunner().invoke(main, [*map(str, words)])


def resumed(directory, **keywords):
    manager, _ = counting(directory, **SHARDED | keywords)
    manager.resume()
    return manager


def prune(directory):
    assert command("prune", directory, "--last=1", "--yes").exit_code == 0


@pytest.fixture
def at_commit(monkeypatch):
    """Have something happen once, after every check, just before or after a file's commit."""
    commit = local._Upload.commit

    def arm(path, before=str, after=str):
        def hooked(upload, **keywords):
            if upload._path != str(path):
                return commit(upload, **keywords)
            monkeypatch.setattr(local._Upload, "commit", commit)
            before()
            commit(upload, **keywords)
            return after()

        monkeypatch.setattr(local._Upload, "commit", hooked)

    return arm


CLEAN_UPS = {
    "prune": prune,
    "a named save": lambda run: resumed(run).save(2, name="other"),
    "the same name": lambda run: resumed(run).save(2, name="best"),
    "a repeat": lambda run: resumed(run, keep=Keep(last=1)).save(2),
    "a full disk": lambda run: resumed(run, keep=Keep(last=1))._folders.make_room(),
}


@pytest.mark.parametrize("clean_up", CLEAN_UPS)
@pytest.mark.parametrize("name", [2, "best"], ids=["repeat", "named"])
def test_the_shards_of_a_save_outlive_another_process(disk, at_commit, clean_up, name):
    manager = write_run(disk, range(3), **SHARDED)
    at_commit(path := disk / f"checkpoint-{name}.pth", lambda: CLEAN_UPS[clean_up](disk))
    manager.save(2, name=None if name == 2 else name, metrics={"ours": 1})
    assert command("verify", disk).exit_code == 0
    assert "ours 1" in command("inspect", path).stdout


def test_the_shards_of_a_mirrors_catch_up_outlive_a_prune(disk, mirror, at_commit):
    write_run(disk, range(4), **SHARDED)
    at_commit(mirror / "checkpoint-1.pth", lambda: prune(mirror))
    resumed(disk, mirror=mirror).close()
    assert command("verify", mirror).exit_code == 0
    assert ckptmgr.load(mirror / "checkpoint-1.pth")["epoch"] == 1


def test_the_shards_of_a_copy_outlive_the_jobs_next_save(tmp_path, disk, at_commit):
    manager = write_run(disk, [0], keep=Keep(last=1), **SHARDED)
    shutil.copytree(disk, tmp_path / "backup")
    manager.save(1)
    at_commit(disk / "checkpoint-0.pth", lambda: manager.save(2))
    assert command("cp", tmp_path / "backup", disk).exit_code == 0
    assert ckptmgr.load(disk / "checkpoint-0.pth")["epoch"] == 0


def test_cp_does_not_take_a_jobs_new_file_for_its_own_bad_copy(tmp_path, disk, at_commit):
    source = write_run(tmp_path / "other", [0]).checkpoints()[0].path
    manager, best = write_run(disk, [7]), disk / "checkpoint-best.pth"
    at_commit(best, after=lambda: manager.save(7, name="best"))
    assert command("cp", source, best).exit_code == 1
    assert ckptmgr.load(best)["epoch"] == 7


def test_a_record_is_not_committed_without_its_shards(disk, monkeypatch):
    manager, create = write_run(disk, [0], **SHARDED), local.LocalFolder.create
    before = files_in(disk)

    def lose_the_new_shards(folder, name, size):
        for shard in set(os.listdir(disk)) - before.keys():
            os.unlink(disk / shard)
        return create(folder, name, size)

    monkeypatch.setattr(local.LocalFolder, "create", lose_the_new_shards)
    with pytest.raises(StorageError, match="shard"):
        manager.save(0)
    assert files_in(disk) == before


@pytest.mark.parametrize(
    ("meanwhile", "left"),
    [
        (lambda manager: manager.save(4), [3, 4]),
        (lambda manager: manager.save(3), [3]),
        (lambda manager: manager.rollback(1), [1]),
        (lambda manager: [manager.save(n) for n in range(manager.rollback(0), 4)], [1, 2, 3]),
    ],
    ids=["saves", "repeats", "rolls back", "takes the numbers again"],
)
@pytest.mark.parametrize("moment", ["check", "_has_changed"], ids=["verifying", "deleting"])
def test_prune_follows_a_job_that_moves_meanwhile(disk, monkeypatch, moment, meanwhile, left):
    manager, real = write_run(disk, range(4), **SHARDED), getattr(pruning, moment)

    def hooked(*arguments):
        monkeypatch.setattr(pruning, moment, real)
        meanwhile(manager)
        return real(*arguments)

    monkeypatch.setattr(pruning, moment, hooked)
    prune(disk)

    assert numbers(manager) == left
    assert command("verify", disk).exit_code == 0


def test_a_mirror_passes_over_what_prune_has_deleted(disk, mirror, link):
    write_run(disk, range(4))
    link.clear.clear()
    manager = resumed(disk, mirror=mirror, sharded=False, length=1000)
    assert link.entered.wait(30)
    prune(disk)
    link.clear.set()
    manager.close()
    assert os.listdir(mirror) == ["checkpoint-3.pth"]


def test_shards_that_may_be_live_go_once_they_have_been_idle_for_an_hour(place, monkeypatch):
    manager = write_run(place.url, [3], storage_options=place.options, **SHARDED)
    folder = manager._folders.history.folder
    doubtful, overtaken = (names.shard_name(f"checkpoint-{n}.pth", f"{n}" * 32, 0) for n in (3, 4))
    for name in (doubtful, overtaken):
        put_bytes(folder, name, b"shard")
    manager.save(5)
    assert folder.file_names() & {doubtful, overtaken} == {doubtful}
    monkeypatch.setattr("ckptmgr.catalog.litter.STALE_AFTER_S", -1)
    manager.save(6)
    assert doubtful not in folder.file_names()


def test_a_full_disk_spares_shards_that_came_after_the_jobs_own_first_save(disk):
    manager = write_run(disk, [0], **SHARDED)
    (live := disk / names.shard_name("checkpoint-best.pth", "a" * 32, 0)).write_bytes(b"shard")
    assert not manager._folders.make_room()
    assert live.exists()
