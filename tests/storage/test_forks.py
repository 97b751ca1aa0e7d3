"""A loader worker that is forked during a transfer keeps nothing of it."""

import multiprocessing
import os
import threading
from contextlib import contextmanager

import psutil
import pytest

from ckptmgr.storage import open_folder
from tests.helpers import get_bytes, put_bytes
from tests.trials.syscalls import intercept

pytestmark = pytest.mark.processes


@contextmanager
def files_of_a_worker(directory):
    """Fork, and yield the files under `directory` that the child has open."""
    context = multiprocessing.get_context("fork")
    started, done = context.Event(), context.Event()
    worker = context.Process(target=lambda: (started.set(), done.wait(60)))
    worker.start()
    try:
        assert started.wait(60)
        files = psutil.Process(worker.pid).open_files()
        yield [file.path for file in files if file.path.startswith(str(directory))]
    finally:
        done.set()
        worker.join()


@pytest.mark.parametrize("in_shares", [False, True])
def test_a_worker_holds_no_upload_and_the_upload_goes_on(tmp_path, in_shares):
    folder = open_folder(tmp_path)
    with folder.create("a", 4) as upload:
        if in_shares:
            with folder.join(upload.ticket()) as share, files_of_a_worker(tmp_path) as held:
                share.write(memoryview(b"data"), 0)
                upload.accept([share.finish()])
        else:
            with files_of_a_worker(tmp_path) as held:
                upload.write(memoryview(b"data"), 0)
        folder.sweep("a")
        upload.commit(replace=False)
    assert held == []
    assert get_bytes(folder, "a") == b"data"


def test_a_worker_holds_no_file_that_was_being_read(tmp_path):
    put_bytes(folder := open_folder(tmp_path), "a", b"data")
    with folder.open("a") as file, files_of_a_worker(tmp_path) as held:
        file.read_into(view := memoryview(bytearray(4)), 0)
    assert held == []
    assert view == b"data"


def test_a_worker_keeps_a_file_that_reuses_a_closed_descriptors_number(tmp_path):
    put_bytes(open_folder(tmp_path), "a", b"data")
    with (tmp_path / "a").open("rb"), files_of_a_worker(tmp_path) as held:
        assert held == [str(tmp_path / "a")]


def test_a_fork_waits_for_a_file_that_is_just_being_opened(tmp_path, monkeypatch):
    put_bytes(folder := open_folder(tmp_path), "a", b"data")
    opened, forking = threading.Event(), threading.Event()
    os.register_at_fork(before=forking.set)  # the last one registered runs first

    def around(name, call, *arguments):
        result = call()
        opened.set()
        forking.wait(60)
        return result

    intercept(monkeypatch, around)
    monkeypatch.setattr("ckptmgr.storage.forks._PATIENCE_S", 60)
    (reader := threading.Thread(target=get_bytes, args=(folder, "a"))).start()
    opened.wait(60)
    with files_of_a_worker(tmp_path) as held:
        assert held == []
    reader.join()
