"""What dead jobs leave behind is cleaned up. What live jobs are writing never is."""

import errno
import fcntl
import os

import pytest

from ckptmgr.storage import open_folder
from ckptmgr.storage.base import temporary_name
from ckptmgr.storage.local import _machine
from tests.helpers import write_run
from tests.s3_server import BUCKET, MINIO


def leave(directory, name, machine, is_old):
    (path := directory / temporary_name(name, machine)).write_bytes(b"half")
    if is_old:
        os.utime(path, (0, 0))
    return path


@pytest.mark.parametrize(
    ("name", "machine", "is_old", "has_locks", "stays"),
    [
        ("checkpoint-1.pth", _machine(), False, True, False),
        ("checkpoint-1.pth", _machine(), False, False, True),
        ("checkpoint-1.pth", "0123abcd", False, True, True),
        ("checkpoint-1.pth", "0123abcd", True, False, False),
        ("other.pth", _machine(), True, True, True),
    ],
    ids=["dead here", "no locks", "maybe live elsewhere", "long idle", "not a checkpoint"],
)
def test_a_temporary_file_goes_only_if_its_job_is_surely_dead(
    tmp_path, monkeypatch, name, machine, is_old, has_locks, stays
):
    def no_locks(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", no_locks)
    path = leave(tmp_path, name, machine, is_old)
    write_run(tmp_path, [0])
    assert path.exists() == stays


def test_a_live_jobs_file_stays_however_long_it_has_been_idle(tmp_path):
    with open_folder(tmp_path).create("checkpoint-live.pth", 4) as upload:
        upload.write(memoryview(b"data"), 0)
        os.utime(next(tmp_path.iterdir()), (0, 0))
        write_run(tmp_path, [0])
        upload.commit(replace=False)
    assert (tmp_path / "checkpoint-live.pth").read_bytes() == b"data"


@pytest.mark.skipif(not MINIO, reason="moto gives every upload the same date")
def test_only_the_folders_own_idle_uploads_are_aborted(s3, s3_client, monkeypatch):
    folder = open_folder(*s3)
    keys = [folder.object(name).key for name in ("checkpoint-1.pth", "data.tar", "checkpoint-1/x")]
    for key in keys:
        s3_client.create_multipart_upload(Bucket=BUCKET, Key=key)

    def still_open():
        replies = (s3_client.list_multipart_uploads(Bucket=BUCKET, Prefix=key) for key in keys)
        return ["Uploads" in reply for reply in replies]

    write_run(s3.url, [0], storage_options=s3.options)
    assert still_open() == [True, True, True]
    monkeypatch.setattr("ckptmgr.storage.s3.folder.STALE_AFTER_S", -5)
    folder.sweep("checkpoint-")
    assert still_open() == [False, True, True]


@pytest.mark.skipif(not MINIO, reason="moto gives every upload the same date")
def test_an_old_upload_whose_parts_still_arrive_is_live(s3, monkeypatch):
    folder = open_folder(*s3)

    def backdate(parsed, **_):
        for upload in parsed.get("Uploads", ()):
            upload["Initiated"] = upload["Initiated"].replace(year=2020)

    folder.client.boto.meta.events.register("after-call.s3.ListMultipartUploads", backdate)
    with folder.create("checkpoint-1.pth", 9 << 20) as upload:
        upload.write(memoryview(bytes(8 << 20)), 0)
        folder.sweep("checkpoint-")
        upload.write(memoryview(bytes(1 << 20)), 8 << 20)
        upload.commit(replace=False)
    assert folder.sizes() == {"checkpoint-1.pth": 9 << 20}
