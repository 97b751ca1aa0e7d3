"""What every back end must do."""

import random
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from ckptmgr import CheckpointError, ConflictError, Keep, NotFoundError
from ckptmgr.storage import open_folder, open_parent
from tests.helpers import counting, get_bytes, numbers, put_bytes, run_python, write_run

MIB = 1 << 20


@pytest.fixture
def folder(place):
    return open_folder(*place)


@pytest.mark.parametrize("size", [1, 4097, 8 * MIB, 16 * MIB + 5])
def test_bytes_come_back_whole_and_by_range(folder, size):
    data = random.Random(size).randbytes(size)
    put_bytes(folder, "a", data, replace=False)
    assert folder.sizes() == {"a": size}
    assert get_bytes(folder, "a") == data
    part = bytearray(size - size // 2)
    with folder.open("a") as file:
        file.read_into(memoryview(part), size // 2)
    assert part == data[size // 2 :]


def test_a_missing_folder_is_empty_and_a_missing_file_is_not_found(folder):
    assert folder.sizes() == {}
    with pytest.raises(NotFoundError, match="/a does not exist"):
        get_bytes(folder, "a")


@pytest.mark.parametrize("size", [10, 9 * MIB])
def test_a_file_without_a_commit_never_appears(folder, size):
    with folder.create("a", size) as upload:
        upload.write(memoryview(bytes(min(size, 8 * MIB))), 0)
        assert "a" not in folder.sizes()
    assert folder.sizes() == {}


@pytest.mark.parametrize("size", [10, 9 * MIB])
def test_a_commit_replaces_only_when_told_to(folder, size):
    put_bytes(folder, "a", b"first")
    with pytest.raises(ConflictError, match="already exists"):
        put_bytes(folder, "a", bytes(size), replace=False)
    assert get_bytes(folder, "a") == b"first"
    put_bytes(folder, "a", bytes(size), replace=True)
    assert folder.sizes() == {"a": size}


def test_move_and_delete_touch_one_file_and_can_be_repeated(folder, place):
    for name in ("a*", "ab", "b*", "bc"):
        put_bytes(folder, name, name.encode())
    for _ in range(2):
        folder.move("a*", "aside")
        folder.delete("b*")
    assert sorted(folder.sizes()) == ["ab", "bc"]
    assert get_bytes(open_folder(f"{place.url}/aside", place.options), "a*") == b"a*"


def test_a_folder_does_not_see_one_whose_name_extends_its_own(folder, place):
    put_bytes(open_folder(f"{place.url}0", place.options), "a", b"1")
    assert folder.sizes() == {}


def test_spellings_of_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for spelling in ("run", "./run/", "~/run", tmp_path / "run", f"file://{tmp_path}/run"):
        assert open_folder(spelling).url == str(tmp_path / "run")
    assert open_parent("a.pth")[0].url == str(tmp_path)
    assert open_parent("/a.pth")[0].locate("a.pth") == "/a.pth"


@pytest.mark.parametrize(
    ("location", "message"),
    [
        (Path("s3://bucket/run"), "lost a slash"),
        ("s3://", "names no bucket"),
        ("nosuch://run", "Protocol not known"),
        (" ", "Expected a path or URL"),
        (None, "Expected a path or URL"),
    ],
)
def test_a_bad_location_is_refused(location, message):
    with pytest.raises(CheckpointError, match=message):
        open_folder(location)


def test_a_run_saves_prunes_resumes_and_rolls_back(place):
    settings = {"length": 5_000_000, "storage_options": place.options, "keep": Keep(last=2)}
    write_run(place.url, range(3), **settings)
    manager, box = counting(place.url, **settings)
    box["payload"].zero_()
    assert manager.resume() == 3
    assert torch.equal(box["payload"], torch.arange(5_000_000.0))
    assert manager.rollback(1) == 2
    assert numbers(manager) == [1]


@pytest.mark.processes
def test_without_fcntl_the_import_says_which_systems_work():
    result = run_python("import sys; sys.modules['fcntl'] = None; import ckptmgr")
    assert "ImportError: ckptmgr needs Linux, macOS or WSL" in result.stderr


def test_a_file_that_is_deleted_while_open_still_reads_or_is_not_found(folder):
    put_bytes(folder, "a", b"abc")
    data = bytearray(b"abc")
    with folder.open("a") as file, suppress(NotFoundError):
        folder.delete("a")
        file.read_into(memoryview(data), 0)
    assert data == b"abc"
