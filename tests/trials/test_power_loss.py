"""Cuts the power after each system call, on a model of a disk that keeps only what was synced."""

import inspect
import itertools
import os
import re
import shutil
import stat
import traceback
from pathlib import Path

import pytest

import ckptmgr
from ckptmgr import CheckpointError, Keep
from ckptmgr.storage import local, open_folder
from tests.helpers import counting
from tests.storage.test_shares import write_together
from tests.trials import figure
from tests.trials.syscalls import intercept

SYNC_CALL = re.compile(r"^\s+_sync(_folder)?\(")
SYNC_LINES = [
    number
    for number, line in enumerate(inspect.getsource(local).splitlines(), start=1)
    if SYNC_CALL.match(line)
]


class Disk:
    """A file has the bytes of its last fsync. An unsynced change to a name may last, or not."""

    def __init__(self, root, without_line):
        self.root, self.without_line = root, without_line
        self.synced, self.pinned, self.crashes = {}, [], set()
        self.promise = None

    def around(self, name, call, *arguments):
        result = call()
        if name == "fsync":
            lines = {f.lineno for f in traceback.extract_stack() if f.filename == local.__file__}
            if self.without_line not in lines:
                self.sync(arguments[0])
        self.cut_power()
        return result

    def sync(self, fd):
        self.pinned.append(os.dup(fd))  # so that its inode number is not used again
        if stat.S_ISDIR(os.fstat(fd).st_mode):
            self.synced[os.fstat(fd).st_ino] = self.entries(fd)
        else:
            self.synced[os.fstat(fd).st_ino] = Path(f"/proc/self/fd/{fd}").read_bytes()

    def entries(self, folder):
        found = (entry for entry in os.scandir(folder) if not entry.name.endswith(".tmp"))
        return {entry.name: (entry.inode(), entry.is_dir()) for entry in found}

    def cut_power(self):
        self.crashes |= {(self.promise, files) for files in self.outcomes(self.root)}

    def outcomes(self, folder):
        """Return each set of files that may be below a folder after a crash."""
        old, new = self.synced.get(folder.stat().st_ino, {}), self.entries(folder)
        choices = []
        for name in sorted(old.keys() | new.keys()):
            options = set()
            for entry in {old.get(name), new.get(name)}:
                if entry is None:
                    options.add(())
                elif entry[1]:
                    options |= self.outcomes(folder / name)
                else:
                    path = str((folder / name).relative_to(self.root))
                    options.add(((path, self.synced.get(entry[0], b"")),))
            choices.append(options)
        return {sum(choice, ()) for choice in itertools.product(*choices)}


def live(disk):
    """Train a little. Each promise: which values may resume, and which must exist somewhere."""
    manager, box = counting(disk.root / "runs/a", 10, keep=Keep(last=3))

    def do(action, during, after, kept=()):
        disk.promise = (frozenset(during), kept)
        action()
        disk.promise = (frozenset([after]), kept)
        disk.cut_power()

    def save(number, value):
        box["value"] = value
        manager.save(number)

    for before, number, value in [(None, 0, "a"), ("a", 1, "b"), ("b", 1, "c"), ("c", 2, "d")]:
        do(lambda n=number, v=value: save(n, v), {before, value}, value)
    do(lambda: save(3, "e"), "de", "e")
    do(lambda: manager.rollback(1), "cde", "c", kept=tuple("cde"))
    do(lambda: save(2, "f"), "cf", "f", kept=tuple("de"))
    do(manager.restart, [None, *"cf"], None, kept=tuple("cdef"))

    other, other_box = counting(disk.root.parent / "other", 10)
    other_box["value"] = "g"
    data, folders = Path(other.save(0)).read_bytes(), [open_folder(disk.root / "runs/a")] * 2
    do(lambda: write_together(folders, "checkpoint-0.pth", data), [None, "g"], "g")


def broken_promises(tmp_path, monkeypatch, without_line=None):
    (root := tmp_path / "disk").mkdir()
    disk = Disk(root, without_line)
    with monkeypatch.context() as patch:
        intercept(patch, disk.around)
        live(disk)
    for fd in disk.pinned:
        os.close(fd)
    broken, after = [], tmp_path / "after"
    for (allowed, kept), files in disk.crashes:
        shutil.rmtree(after, ignore_errors=True)
        for path, data in files:
            (after / path).parent.mkdir(parents=True, exist_ok=True)
            (after / path).write_bytes(data)
        manager, box = counting(after / "runs/a", 10)
        try:
            found = {ckptmgr.load(after / path)["box"]["value"] for path, _ in files}
            manager.save(manager.resume())
            assert box["value"] in allowed
            assert found >= set(kept)
        except (AssertionError, CheckpointError) as error:
            broken.append(([path for path, _ in files], error))
    return broken, len(disk.crashes)


pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.path.exists("/proc/self/fd"), reason="needs /proc"),
]


def test_no_crash_breaks_a_promise(tmp_path, monkeypatch):
    broken, count = broken_promises(tmp_path, monkeypatch)
    assert broken == []
    assert count > 20
    assert len(SYNC_LINES) > 3
    figure(f"power loss: {count} distinct crash states, {len(SYNC_LINES)} sync calls")


@pytest.mark.parametrize("line", SYNC_LINES)
def test_each_sync_is_needed(tmp_path, monkeypatch, line):
    assert broken_promises(tmp_path, monkeypatch, line)[0]
