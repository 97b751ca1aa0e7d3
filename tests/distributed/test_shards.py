"""The promises, with `sharded=True`."""

import os
import shutil
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import ckptmgr
from ckptmgr import (
    CheckpointError,
    CheckpointManager,
    ConflictError,
    DamagedError,
    Keep,
    RankError,
    StorageError,
)
from ckptmgr.catalog.names import shards
from ckptmgr.storage import local, open_folder
from tests.distributed.launch import launch
from tests.distributed.layouts import Job
from tests.helpers import (
    codes,
    counting,
    damage,
    files_in,
    join_background_saves,
    numbers,
    write_run,
)

SHARDED = {"sharded": True, "length": 10_000}


def saves_in(url, options=None):
    """Return the commit records, and the name of the save of each shard."""
    names = open_folder(url, options).sizes()
    records = sorted(name for name in names if name.endswith(".pth"))
    return records, sorted(file for file, _ in shards(names).values())


def shard_of(directory, number):
    (path,) = directory.glob(f"checkpoint-{number}.*.0.shard")
    return path


def resumed(directory, **keywords):
    manager, box = counting(directory, **SHARDED | keywords)
    box["payload"].zero_()
    start = manager.resume()
    assert box["value"] == start - 1
    assert box["payload"][-1] == 9999
    return manager, start


def train(rank, url, stop, keywords):
    job = Job("fsdp2")
    with job.manager(url, sharded=True, keep=Keep(last=2), **keywords) as manager:
        start = manager.resume()
        for step in range(start, stop):
            job.step()
            manager.save(step)
    return start, job.local_bits()


@pytest.mark.parametrize("async_save", [False, True])
def test_ranks_write_to_s3_and_retention_takes_the_shards_too(s3, async_save):
    keywords = {"storage_options": s3.options, "async_save": async_save}
    first = launch(train, s3.url, 3, keywords)
    kept = ["checkpoint-1.pth", "checkpoint-2.pth"]
    assert saves_in(*s3) == (kept, sorted(kept * 2))
    assert launch(train, s3.url, 3, keywords) == [(3, state) for _, state in first]


def test_a_new_machine_resumes_from_the_mirror(tmp_path, s3):
    keywords = {"mirror": s3.url, "storage_options": s3.options, "async_save": True}
    first = launch(train, tmp_path / "old", 4, keywords)
    records, saves = saves_in(*s3)
    assert records[-1] == "checkpoint-3.pth"
    assert saves == sorted(records * 2)
    assert launch(train, tmp_path / "new", 4, keywords) == [(4, state) for _, state in first]


def layers():
    """Large enough that the commit record, which every rank reads, does not count."""
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(200, 200) for _ in range(4)))


def spread_evenly(rank, root, layout):
    mesh = init_device_mesh("cpu", (3,))
    model = (
        DistributedDataParallel(layers()) if layout == "ddp" else fully_shard(layers(), mesh=mesh)
    )
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(200)).sum().backward()
    optimizer.step()
    manager, read = CheckpointManager(root, model=model, optimizer=optimizer, sharded=True), [0]
    manager.save(0)
    preadv = os.preadv

    def counted(*arguments):
        read.append(preadv(*arguments))
        return read[-1]

    os.preadv = counted
    manager.resume()
    return sum(read)


@pytest.mark.processes
@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_each_rank_writes_its_share_and_replicas_are_written_once(tmp_path, layout):
    read = launch(spread_evenly, tmp_path, layout, size=3)
    sizes = [path.stat().st_size for path in tmp_path.glob("*.shard")]
    state = 3 * sum(tensor.nbytes for tensor in layers().parameters())
    assert len(sizes) == 3
    assert max(sizes) < 0.45 * state
    (info,) = ckptmgr.list_checkpoints(tmp_path)
    assert info.size == sum(map(len, files_in(tmp_path).values()))
    assert max(read[1:]) < 0.5 * state


def test_the_commit_record_does_not_pass_for_a_whole_checkpoint(tmp_path):
    path = Job("plain").manager(tmp_path, sharded=True).save(0)
    assert list(torch.load(path)) == ["epoch", "ckptmgr"]


def test_the_record_is_written_last_mirrored_last_and_deleted_first(tmp_path, monkeypatch):
    events, link, replace, unlink = [], os.link, os.replace, os.unlink

    def noting(call, label):
        def run(*paths):
            call(*paths)
            if not paths[-1].endswith(".tmp"):
                folder, name = paths[-1].split("/")[-2:]
                events.append(f"{label} {folder} {name[11]}.{name.rpartition('.')[2]}")

        return run

    monkeypatch.setattr(os, "link", noting(link, "add"))
    monkeypatch.setattr(os, "replace", noting(replace, "add"))
    monkeypatch.setattr(os, "unlink", noting(unlink, "delete"))
    manager, _ = counting(tmp_path / "a", mirror=tmp_path / "b", keep=Keep(last=1), **SHARDED)
    for number in (0, 1):
        manager.save(number)
        manager.wait()
    steps = ["add 0.shard", "add 0.pth", "add 1.shard", "add 1.pth"]
    for folder in "ab":
        seen = [event.replace(f" {folder} ", " ") for event in events if f" {folder} " in event]
        assert seen == [*steps, "delete 0.pth", "delete 0.shard"]


@pytest.mark.parametrize("fault", ["bit", "missing", "swapped", "short"])
def test_a_bad_shard_means_an_older_checkpoint_and_is_moved_aside(tmp_path, caplog, fault):
    write_run(tmp_path, [0, 1], **SHARDED)
    shard = shard_of(tmp_path, 1)
    {
        "bit": lambda: damage(tmp_path, shard.name),
        "missing": shard.unlink,
        "swapped": lambda: shutil.copy(shard_of(tmp_path, 0), shard),
        "short": lambda: os.truncate(shard, 20_000),
    }[fault]()
    with pytest.raises(DamagedError, match=shard.name):
        counting(tmp_path, **SHARDED)[0].resume(1)
    manager, start = resumed(tmp_path)
    assert start == 1
    assert "damaged-checkpoint" in codes(caplog)
    manager.save(1)
    assert saves_in(tmp_path) == (["checkpoint-0.pth", "checkpoint-1.pth"],) * 2
    (aside,) = tmp_path.glob("damaged-*")
    assert (aside / shard.name).exists() == (fault != "missing")
    assert counting(tmp_path, **SHARDED)[0].resume() == 2


def resume_one_damaged(rank, root):
    return Job("fsdp2").manager(root).resume()


@pytest.mark.processes
def test_all_ranks_fall_back_when_only_one_reads_the_damage(tmp_path):
    launch(train, tmp_path, 2, {})
    (shard,) = tmp_path.glob("checkpoint-1.*.1.shard")
    damage(tmp_path, shard.name)
    assert launch(resume_one_damaged, tmp_path) == [1, 1]


@pytest.mark.parametrize("where", ["here", "mirror"])
def test_a_damaged_shard_is_made_good_from_the_other_copy(tmp_path, where):
    here, mirror = tmp_path / "here", tmp_path / "mirror"
    write_run(here, [0, 1], mirror=mirror, **SHARDED)
    damage(tmp_path / where, shard_of(tmp_path / where, 1).name)
    if where == "mirror":
        shutil.rmtree(here)
    manager, start = resumed(here, mirror=mirror)
    assert start == (2 if where == "here" else 1)
    manager.save(start)
    manager.close()
    for folder in (here, mirror):
        assert counting(folder, **SHARDED)[0].resume(1) == 2


def die_at(rank, root, victim, suffix):
    commit = local._Upload.commit

    def deadly(self, **keywords):
        if rank == victim and self._path.endswith(suffix):
            os.kill(os.getpid(), signal.SIGKILL)
        commit(self, **keywords)

    job = Job("fsdp2")
    manager = job.manager(root, sharded=True, keep=Keep(last=1), timeout=2)
    start = manager.resume()
    local._Upload.commit = deadly
    with pytest.raises(RankError, match=f"Rank {victim} went silent"):
        manager.save(start)


@pytest.mark.processes
@pytest.mark.parametrize(("victim", "suffix"), [(1, ".shard"), (0, ".pth")])
def test_a_killed_save_leaves_the_old_checkpoint_and_its_litter_goes(tmp_path, victim, suffix):
    launch(train, tmp_path, 1, {})
    launch(die_at, tmp_path, victim, suffix, survivors=1)
    assert saves_in(tmp_path)[0] == ["checkpoint-0.pth"]
    assert len(os.listdir(tmp_path)) > 3
    assert [start for start, _ in launch(train, tmp_path, 2, {})] == [1, 1]
    assert len(os.listdir(tmp_path)) == 6


def test_a_repeated_or_named_save_replaces_its_shards(tmp_path):
    manager = write_run(tmp_path, [0, 0], **SHARDED)
    for _ in range(2):
        manager.save(0, name="best")
    assert saves_in(tmp_path) == (["checkpoint-0.pth", "checkpoint-best.pth"],) * 2


def test_a_record_that_was_copied_to_keep_it_keeps_its_shards(tmp_path):
    manager = write_run(tmp_path, [0], keep=Keep(last=1), **SHARDED)
    shutil.copy(tmp_path / "checkpoint-0.pth", tmp_path / "good.pth")
    manager.save(1)
    assert numbers(manager) == [1]
    assert counting(tmp_path / "other", **SHARDED)[0].resume(tmp_path / "good.pth") == 1


def test_rollback_moves_whole_checkpoints(place):
    manager = write_run(place.url, [0, 1, 2], storage_options=place.options, **SHARDED)
    assert manager.rollback(0) == 1
    assert saves_in(*place) == (["checkpoint-0.pth"],) * 2


def test_what_was_set_aside_still_resumes(tmp_path):
    write_run(tmp_path, [0, 1], **SHARDED).restart()
    assert resumed(*tmp_path.glob("set-aside-*"))[1] == 2


def test_a_duplicate_job_is_refused_and_harms_no_shard(tmp_path):
    write_run(tmp_path, [0], **SHARDED)
    first, second = resumed(tmp_path)[0], resumed(tmp_path)[0]
    second.save(0, name="mine")
    first.save(1)
    with pytest.raises(ConflictError):
        second.save(1)
    assert counting(tmp_path, **SHARDED)[0].resume(1) == 2


def on_separate_disks(rank, root):
    job = Job("fsdp2")
    job.step()
    job.manager(root / "shared", sharded=True).save(0)
    locate = local.LocalFolder.locate
    if rank:  # the same path, on a disk of its own
        (root / "elsewhere").mkdir()
        local.LocalFolder.locate = lambda self, name: f"{root}/elsewhere/{name}"
    again = Job("fsdp2", seed=4)
    manager = again.manager(root / "shared", sharded=True)
    assert manager.resume() == 1
    assert again.local_bits() == job.local_bits()
    with pytest.raises(StorageError, match="all ranks must share the folder"):
        manager.save(1)
    local.LocalFolder.locate = locate
    return numbers(manager)


@pytest.mark.processes
def test_rank_0_serves_ranks_that_cannot_see_the_folder_but_commits_nothing_unseen(tmp_path):
    assert launch(on_separate_disks, tmp_path) == [[0], [0]]


def in_the_background(rank, root):
    job = Job("fsdp2")
    manager, go = job.manager(root, sharded=True, async_save=True), threading.Event()
    write = local._Upload.write
    if rank:
        local._Upload.write = lambda *arguments: (go.wait(60), write(*arguments))
    manager.save(0)
    job.step(2)  # its collectives pass the save's rounds
    assert numbers(manager) == []
    dist.barrier()
    go.set()
    # It commits though no rank makes another call.
    join_background_saves()
    assert numbers(manager) == [0]
    if rank:
        local._Upload.write = lambda *arguments: 1 / 0
    manager.save(1)
    with pytest.raises(CheckpointError, match="ZeroDivisionError"):
        manager.wait()


@pytest.mark.processes
def test_a_background_save_commits_by_itself_once_the_slowest_rank_is_done(tmp_path):
    launch(in_the_background, tmp_path)
    assert saves_in(tmp_path) == (["checkpoint-0.pth"], ["checkpoint-0.pth"] * 2)


def test_a_layout_with_a_hole_is_damage(tmp_path, monkeypatch):
    monkeypatch.setattr("ckptmgr.formats.shards.json.dumps", lambda *arguments, **keywords: "[[]]")
    write_run(tmp_path, [0], **SHARDED)
    with pytest.raises(DamagedError, match="do not make up a whole tensor"):
        resumed(tmp_path)


def test_shards_need_one_folder(tmp_path):
    with pytest.raises(CheckpointError, match="one folder that all ranks see"):
        CheckpointManager(tmp_path, sharded=True, write_on="node")


@pytest.mark.processes
def test_shards_become_one_plain_file_without_a_process_group(tmp_path):
    launch(train, tmp_path / "run", 1, {})
    ckptmgr.save(ckptmgr.load(tmp_path / "run/checkpoint-0.pth"), tmp_path / "whole.pth")
    from_shards, from_file = Job("plain", 1), Job("plain", 2)
    assert from_shards.manager(tmp_path / "run").resume() == 1
    assert from_file.manager(tmp_path / "new").resume(tmp_path / "whole.pth") == 1
    assert from_file.local_bits() == from_shards.local_bits()
    Job("plain").model.load_state_dict(torch.load(tmp_path / "whole.pth")["model"])
