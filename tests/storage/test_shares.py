"""Several processes write one file."""

import fcntl
import multiprocessing
import os
import pickle
import random
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from ckptmgr import ConflictError, StorageError
from ckptmgr.storage import open_folder
from tests.helpers import get_bytes, put_bytes

MIB = 1 << 20
CHUNK = 8 * MIB


@pytest.fixture(params=["local", "s3"])
def shared(request, tmp_path):
    """The URL and options of a folder that takes many writers."""
    return request.getfixturevalue("s3") if request.param == "s3" else (f"{tmp_path}/run", {})


def write_share(folder, ticket, data, offsets, step=CHUNK):
    with folder.join(pickle.loads(pickle.dumps(ticket))) as share:
        for offset in offsets:
            share.write(memoryview(data)[offset : offset + step], offset)
        return pickle.loads(pickle.dumps(share.finish()))


def write_together(folders, name, data, commit=True):
    """The first folder owns the upload. Each writes every Nth chunk, and the last chunk first."""
    offsets = range(0, len(data), CHUNK)
    with folders[0].create(name, len(data)) as upload:
        upload.accept(
            write_share(folder, upload.ticket(), data, offsets[rank :: len(folders)][::-1])
            for rank, folder in enumerate(folders)
        )
        if commit:
            upload.commit(replace=False)


def write_in_a_process(url, options, ticket, offset):
    data = random.Random(0).randbytes(ticket.size)
    return write_share(open_folder(url, options), ticket, data, [offset])


@pytest.mark.parametrize("size", [1, CHUNK, 3 * CHUNK + 5])
def test_the_shares_make_one_file(shared, size):
    folders, data = [open_folder(*shared) for _ in range(3)], random.Random(0).randbytes(size)
    write_together(folders, "a", data)
    assert folders[1].sizes() == {"a": size}
    assert get_bytes(folders[1], "a") == data


@pytest.mark.processes
def test_processes_write_one_file(shared):
    folder, data = open_folder(*shared), random.Random(0).randbytes(CHUNK + 5)
    with multiprocessing.get_context("fork").Pool(2) as pool, folder.create("a", len(data)) as up:
        up.accept(pool.starmap(write_in_a_process, [(*shared, up.ticket(), n) for n in (0, CHUNK)]))
        up.commit(replace=False)
    assert get_bytes(folder, "a") == data


def test_a_commit_of_shares_is_create_only(shared):
    folder = open_folder(*shared)
    put_bytes(folder, "a", b"first")
    with pytest.raises(ConflictError):
        write_together([folder], "a", b"second")
    assert get_bytes(folder, "a") == b"first"


def test_accepted_shares_without_a_commit_leave_nothing(shared):
    folder = open_folder(*shared)
    write_together([folder], "a", b"probe", commit=False)
    assert folder.sizes() == {}


def test_a_share_that_is_abandoned_can_be_written_again(shared):
    folder = open_folder(*shared)
    with folder.create("a", 3) as upload:
        with suppress(ZeroDivisionError), open_folder(*shared).join(upload.ticket()) as share:
            share.write(memoryview(b"old"), 0)
            raise ZeroDivisionError
        upload.accept([write_share(folder, upload.ticket(), b"new", [0])])
        upload.commit(replace=False)
    assert get_bytes(folder, "a") == b"new"


@pytest.mark.parametrize("shares", [[], [[0]], [[CHUNK]], [[0, CHUNK], [CHUNK]]])
def test_shares_with_a_gap_or_an_overlap_are_not_committed(shared, shares):
    folder, data = open_folder(*shared), b"x" * (CHUNK + 5)
    with folder.create("a", len(data)) as upload:
        ticket = upload.ticket()
        with pytest.raises(StorageError, match=f"must cover bytes 0 to {len(data)} once"):
            upload.accept([write_share(folder, ticket, data, offsets) for offsets in shares])
        with pytest.raises(StorageError, match="shares"):
            upload.commit(replace=False)
    assert folder.sizes() == {}


def test_a_receipt_of_another_upload_is_refused(shared):
    folder = open_folder(*shared)
    with folder.create("a", 1) as first, folder.create("a", 1) as second:
        receipt = write_share(folder, first.ticket(), b"x", [0])
        with pytest.raises(StorageError, match="another upload"):
            second.accept([receipt])


@pytest.mark.parametrize("elsewhere", ["beside", "disk", "s3"])
def test_a_rank_in_another_folder_is_told_so(shared, elsewhere, tmp_path, s3):
    beside = (f"{shared[0]}-other", shared[1])
    other = {"beside": beside, "disk": (tmp_path, {}), "s3": (f"{s3.url}/other", s3.options)}
    with (
        open_folder(*shared).create("a", CHUNK) as upload,
        pytest.raises(StorageError, match="all ranks must share the folder"),
    ):
        write_share(open_folder(*other[elsewhere]), upload.ticket(), bytes(CHUNK), [0])


def test_a_store_that_takes_one_writer_says_so(tmp_path):
    folder = open_folder(f"memory://{tmp_path}")
    assert not folder.takes_many_writers
    with folder.create("a", 1) as upload, pytest.raises(StorageError, match="needs S3 or a shared"):
        upload.ticket()


def test_a_disk_takes_any_ranges(tmp_path):
    folder, data = open_folder(tmp_path), random.Random(0).randbytes(15_000)
    with folder.create("a", len(data)) as upload:
        ticket = upload.ticket()
        upload.accept(write_share(folder, ticket, data, [n], 5000) for n in (10_000, 0, 5000))
        upload.commit(replace=False)
    assert get_bytes(folder, "a") == data


def test_a_mount_that_keeps_only_the_last_writers_bytes_is_caught(tmp_path):
    folder, data = open_folder(tmp_path), (bytes(12_287) + b"x") * 2
    with folder.create("a", len(data)) as upload:
        receipts = [write_share(folder, upload.ticket(), data, [n], 12_288) for n in (0, 12_288)]
        next(tmp_path.iterdir()).write_bytes(bytes(12_288) + data[12_288:])
        with pytest.raises(StorageError, match="keep only the last writer's bytes"):
            upload.accept(receipts)


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux lists the mode of an open file")
def test_the_owner_holds_the_lock_but_cannot_write_once_shares_may(tmp_path):
    with open_folder(tmp_path).create("a", 1) as upload:
        upload.ticket()
        temporary = next(tmp_path.iterdir())
        files = psutil.Process().open_files()
        assert {file.mode for file in files if file.path == str(temporary)} == {"r"}
        with temporary.open("r+b") as file, pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_a_share_is_synced_before_its_receipt_is_given(tmp_path, monkeypatch):
    folder, synced = open_folder(tmp_path), []
    with folder.create("a", 1) as upload:
        ticket, temporary = upload.ticket(), next(tmp_path.iterdir())
        monkeypatch.setattr(os, "fsync", lambda fd: synced.append(temporary.read_bytes()))
        write_share(folder, ticket, b"x", [0])
    assert synced == [b"x"]


def test_s3_refuses_a_range_that_is_no_chunk(s3):
    folder = open_folder(*s3)
    with folder.create("a", 10) as upload, pytest.raises(StorageError, match="one whole chunk"):
        write_share(folder, upload.ticket(), bytes(10), [5])


def test_each_rank_copies_its_own_unchanged_parts(s3):
    folders, data = [open_folder(*s3) for _ in range(2)], random.Random(0).randbytes(3 * CHUNK)
    write_together(folders, "a", data)
    write_together(folders, "abandoned", bytes(len(data)), commit=False)
    calls = Counter()
    for folder in folders:
        events = folder.client.boto.meta.events
        events.register("after-call.s3", lambda model, **_: calls.update([model.name]))
    changed = data[:-1] + b"!"
    write_together(folders, "b", changed)
    assert calls["UploadPartCopy"] == 2
    assert calls["UploadPart"] == 1
    assert get_bytes(folders[0], "b") == changed


def test_a_rank_copies_nothing_from_an_object_that_it_did_not_write(s3):
    owner, other = open_folder(*s3), open_folder(*s3)
    data = random.Random(0).randbytes(CHUNK + 5)
    write_together([owner, other], "a", data)
    put_bytes(owner, "b", bytes(len(data)))
    write_together([owner, other], "c", data)
    assert get_bytes(owner, "c") == data


def test_a_ticket_does_not_grow_with_the_file(s3):
    folder, sizes = open_folder(*s3), []
    for chunks in (2, 5):
        put_bytes(folder, "a", bytes(chunks * CHUNK))
        with folder.create("b", chunks * CHUNK) as upload:
            sizes.append(len(pickle.dumps(upload.ticket())))
    assert sizes[0] == sizes[1]
