import os
import random
import zipfile

import pytest
import torch

import ckptmgr
from ckptmgr import CheckpointError, DamagedError
from tests.formats.writers import rezip, save_deflated
from tests.helpers import assert_same, data_start

DATA = {"a": torch.arange(40.0), "b": torch.arange(7), "text": "hello"}


@pytest.mark.slow
@pytest.mark.parametrize("save", [ckptmgr.save, torch.save, save_deflated])
def test_no_flipped_bit_or_cut_gives_a_wrong_load(tmp_path, save):
    path, rng = tmp_path / "a", random.Random(0)
    save(DATA, path)
    good, caught = path.read_bytes(), 0
    for index in range(len(good)):
        path.write_bytes(good[:index])
        with pytest.raises(DamagedError):
            ckptmgr.load(path)
        flipped = bytearray(good)
        flipped[index] ^= 1 << rng.randrange(8)
        path.write_bytes(flipped)
        try:
            assert_same(ckptmgr.load(path), DATA)  # padding and dates carry nothing
        except DamagedError:
            caught += 1
    assert caught > len(good) / 3


def test_the_error_names_the_file_the_record_and_both_checksums(tmp_path):
    path = tmp_path / "a"
    ckptmgr.save(DATA, path)
    data = bytearray(path.read_bytes())
    data[data_start(path, "data/1")] ^= 1
    path.write_bytes(data)
    message = f"{path} is damaged: record 'data/1' has CRC-32 .{{8}}, where .{{8}} was written"
    with pytest.raises(DamagedError, match=message):
        ckptmgr.load(path)
    assert_same(ckptmgr.load(path, keys=["a"]), {"a": DATA["a"]})


def test_a_fault_that_a_second_read_does_not_repeat_is_not_damage(tmp_path, monkeypatch):
    ckptmgr.save(DATA, tmp_path / "a")
    preadv, faults = os.preadv, [1]

    def flaky(fd, views, offset):
        count = preadv(fd, views, offset)
        if faults:
            views[0][-22] ^= faults.pop()
        return count

    monkeypatch.setattr(os, "preadv", flaky)
    assert_same(ckptmgr.load(tmp_path / "a"), DATA)
    assert not faults


def test_a_torch_file_without_checksums_loads(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(DATA, tmp_path / "a")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(ckptmgr.load(tmp_path / "a"), DATA)


def test_what_a_failed_torch_save_leaves_is_damage(tmp_path):
    with pytest.raises(Exception, match="pickle|local"):
        torch.save(lambda: 0, tmp_path / "a")
    with pytest.raises(DamagedError, match="no data.pkl"):
        ckptmgr.load(tmp_path / "a")


def test_a_compression_that_is_not_read_is_not_called_damage(tmp_path):
    torch.save(DATA, tmp_path / "a")
    rezip(tmp_path / "a", zipfile.ZIP_BZIP2)
    with pytest.raises(CheckpointError, match="another method than deflate") as caught:
        ckptmgr.load(tmp_path / "a")
    assert not isinstance(caught.value, DamagedError)
