"""`write_on="all"`: every rank writes and reads its share of one plain file."""

import os
import signal
import zipfile
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ckptmgr
from ckptmgr import CheckpointError, CheckpointManager, Keep, StorageError
from ckptmgr.archive.buffers import BufferPool
from ckptmgr.distributed import Coordinator
from ckptmgr.storage import local, open_folder
from tests.distributed.launch import MODES, collect_warnings, in_small_pieces, launch
from tests.distributed.layouts import Job, assert_equal
from tests.helpers import count_parts, counting, data_start, get_bytes, numbers

MIB = 1 << 20


def blocks(seed, count=8, length=MIB):
    torch.manual_seed(seed)
    return nn.ParameterList(torch.rand(length) for _ in range(count))


def count_traffic(rank, root, count):
    traffic = {"preadv": 0, "pwritev": 0}

    def counted(call, *arguments):
        traffic[call.__name__] += (done := call(*arguments))
        return done

    os.preadv, os.pwritev = partial(counted, os.preadv), partial(counted, os.pwritev)
    saved, loaded = (blocks(seed, count, 24 * MIB // count) for seed in (0, 1))
    size = os.path.getsize(CheckpointManager(root, model=saved, write_on="all").save(0))
    CheckpointManager(root, model=loaded, write_on="all").resume()
    assert_equal(loaded.state_dict(), saved.state_dict())
    return [each / size for each in traffic.values()]


@pytest.mark.processes
@pytest.mark.parametrize("count", [1, 12])
def test_each_rank_moves_its_share_of_a_file_that_torch_opens(tmp_path, count):
    read, written = zip(*launch(count_traffic, tmp_path, count, size=3), strict=True)
    assert max(written) < 0.4
    assert max(read) < 0.4
    assert sum(read) < 1.05
    with zipfile.ZipFile(tmp_path / "checkpoint-0.pth") as archive:
        assert archive.testzip() is None
    expected = blocks(0, count, 24 * MIB // count).state_dict()
    assert_equal(torch.load(tmp_path / "checkpoint-0.pth")["model"], expected)
    assert os.listdir(tmp_path) == ["checkpoint-0.pth"]


def count_buffers(rank, root):
    taken, take = [], BufferPool.take
    BufferPool.take = lambda pool: (taken.append(len(buffer := take(pool))), buffer)[1]
    with CheckpointManager(root, model=blocks(0, 24), write_on="all", async_save=True) as manager:
        manager.save(0)
    return sum(taken) / MIB


@pytest.mark.processes
def test_a_rank_snapshots_only_its_share(tmp_path):
    assert launch(count_buffers, tmp_path, size=3) == [40, 32, 32]


def upload_twice(rank, url, options, async_save):
    model = blocks(0, 12).requires_grad_(False).append(torch.ones(9))
    sent = count_parts(setattr)
    policy = {"write_on": "all", "storage_options": options, "async_save": async_save}
    with CheckpointManager(url, model=model, keep=Keep(last=1), **policy) as manager:
        for number in range(2):
            sent.clear()
            model[-1].data += 1
            manager.save(number)
            manager.wait()
    loaded = blocks(1, 12).append(torch.zeros(9)).requires_grad_(False)
    assert CheckpointManager(url, model=loaded, **policy).resume() == 2
    assert_equal(loaded.state_dict(), model.state_dict())
    return len(sent)


@pytest.mark.parametrize("async_save", [False, True])
def test_ranks_share_one_upload_to_s3_and_send_only_the_parts_that_changed(
    s3, tmp_path, async_save
):
    assert launch(upload_twice, *s3, async_save) == [1, 0]
    (tmp_path / "copy").write_bytes(get_bytes(open_folder(*s3), "checkpoint-1.pth"))
    assert_equal(torch.load(tmp_path / "copy")["model"]["0"], blocks(0)[0].data)


def with_every_feature(rank, root):
    in_small_pieces()

    def build(seed):
        model = blocks(0, 3, 9000).requires_grad_(False).extend(blocks(seed, 3, 9000))
        policy = {"mirror": root / "mirror", "skip_frozen": True, "stop_signals": ["SIGUSR1"]}
        return model, CheckpointManager(root / str(seed), model=model, write_on="all", **policy)

    saved, manager = build(1)
    manager.resume()
    if rank == 1:
        signal.raise_signal(signal.SIGUSR1)
    manager.save(0)
    assert manager.should_stop
    manager.close()
    loaded, manager = build(2)
    assert manager.resume() == 1
    assert_equal(loaded.state_dict(), saved.state_dict())


@pytest.mark.processes
def test_it_works_with_a_mirror_a_stop_signal_and_skip_frozen(tmp_path):
    launch(with_every_feature, tmp_path)
    assert list(torch.load(tmp_path / "mirror/checkpoint-0.pth")["model"]) == ["3", "4", "5"]


def on_separate_disks(rank, root):
    in_small_pieces()
    (job := Job("fsdp2")).step()
    job.manager(root / "shared").save(0)
    if rank:  # the same path, on a disk of its own
        local.LocalFolder.locate = lambda self, name: f"{root}/elsewhere/{name}"
    again = Job("fsdp2", seed=4)
    manager = again.manager(root / "shared", write_on="all")
    assert manager.resume() == 1
    assert again.local_bits() == job.local_bits()
    with pytest.raises(StorageError, match="all ranks must share the folder"):
        manager.save(1)


@pytest.mark.processes
def test_a_rank_that_cannot_see_the_folder_is_served_but_cannot_save(tmp_path):
    launch(on_separate_disks, tmp_path)
    assert os.listdir(tmp_path / "shared") == ["checkpoint-0.pth"]


def lose_a_writer(rank, root, after_the_probe):
    in_small_pieces()
    manager, _ = counting(root, 50_000, write_on="all")
    if after_the_probe:
        manager.save(0)
    if rank:
        os.pwritev = lambda fd, views, offset: len(views[0])
    with pytest.raises(StorageError, match="last writer"):
        manager.save(1)
    return numbers(manager)


@pytest.mark.processes
@pytest.mark.parametrize(("after_the_probe", "saved"), [(False, []), (True, [0])])
def test_a_mount_that_loses_a_writers_bytes_commits_nothing(tmp_path, after_the_probe, saved):
    assert launch(lose_a_writer, tmp_path, after_the_probe) == [saved, saved]


def test_a_store_with_one_writer_is_refused():
    with pytest.raises(StorageError, match='takes only one writer.*write_on="main"'):
        counting("memory://run", write_on="all")[0].save(0)


def test_it_does_not_go_with_shards(tmp_path):
    with pytest.raises(CheckpointError, match="drop one of them"):
        CheckpointManager(tmp_path, write_on="all", sharded=True)


def damage_each_share(rank, root):
    in_small_pieces()
    said, (manager, box) = collect_warnings(), counting(root, 30_000, write_on="all")
    manager.save(0)
    for position in (10, 60_000, 119_990):
        path = manager.save(1)
        if rank == 0:
            with open(path, "r+b") as file:
                file.seek(data_start(path, "data/0") + position)
                file.write(b"?")
        box["payload"].zero_()
        assert manager.resume() == 1
        assert_equal(box["payload"], torch.arange(30_000.0))
    return sum("[damaged-checkpoint]" in each for each in said)


@pytest.mark.processes
def test_damage_in_any_ranks_share_makes_all_fall_back(tmp_path):
    assert launch(damage_each_share, tmp_path, size=3) == [3, 0, 0]


def misread_on_one(rank, root):
    in_small_pieces()
    said, (manager, box) = collect_warnings(), counting(root, 30_000, write_on="all")
    manager.save(0)
    read = local._Reader.read_into

    def flipping(self, view, offset):
        read(self, view, offset)
        if rank and 70_000 < offset < 100_000:
            view[len(view) // 2] ^= 1

    local._Reader.read_into = flipping
    box["payload"].zero_()
    assert manager.resume() == 1
    assert_equal(box["payload"], torch.arange(30_000.0))
    return said


@pytest.mark.processes
def test_rank_0_has_the_last_word_on_what_another_rank_misreads(tmp_path):
    assert launch(misread_on_one, tmp_path) == [[], []]


def count_rounds(rank, root):
    names, phase, counts = [], Coordinator.phase, {}
    Coordinator.phase = lambda *given, **more: (names.append(given[1]), phase(*given, **more))[1]
    for layout in ("ddp", "fsdp2"):
        for mode, policy in MODES.items():
            (job := Job(layout)).step()
            (manager := job.manager(root / layout / mode, **policy)).save(0)
            for call in (
                partial(manager.save, 1),
                job.manager(root / layout / mode, **policy).resume,
            ):
                names.clear()
                call()
                counts[mode] = max(counts.get(mode, 0), len(names))
    dist.barrier()
    return counts


@pytest.mark.processes
def test_a_save_or_resume_takes_only_a_few_rounds(tmp_path):
    assert launch(count_rounds, tmp_path)[0] == {"main": 5, "all": 6, "sharded": 5}


def test_one_process_writes_an_ordinary_file(tmp_path):
    assert ckptmgr.load(counting(tmp_path, write_on="all")[0].save(3))["epoch"] == 3
