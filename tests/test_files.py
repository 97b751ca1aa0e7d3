import os

import pytest
import torch

import ckptmgr
from ckptmgr import CheckpointError, MismatchError, NotFoundError
from tests.helpers import assert_same, run_python, write_run


def test_save_replaces_and_load_reads_on_every_store(place):
    for value in (1, 2):
        data = {"w": torch.full((3_000_000,), value), "n": value}
        ckptmgr.save(data, f"{place.url}/a.pt", storage_options=place.options)
        assert_same(ckptmgr.load(f"{place.url}/a.pt", storage_options=place.options), data)


def test_keys_reads_only_their_tensors(tmp_path, monkeypatch):
    data = {"big": torch.randn(2_000_000), "small": [torch.randn(9).to_sparse()], "n": 3}
    ckptmgr.save(data, tmp_path / "a")
    reads, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *a: (reads.append(len(a[1][0])), preadv(*a))[1])
    assert_same(ckptmgr.load(tmp_path / "a", keys=["n", "small"]), {"n": 3, "small": data["small"]})
    assert sum(reads) < 50_000


def test_bad_requests(tmp_path):
    ckptmgr.save({"a": 1}, tmp_path / "a")
    with pytest.raises(MismatchError, match="has no b. It has a."):
        ckptmgr.load(tmp_path / "a", keys=["b"])
    with pytest.raises(NotFoundError, match="does not exist"):
        ckptmgr.load(tmp_path / "b")
    with pytest.raises(CheckpointError, match="Expected a path or URL"):
        ckptmgr.save(tmp_path / "a", {"arguments": "swapped"})
    assert ckptmgr.load(tmp_path / "a") == {"a": 1}


@pytest.mark.processes
def test_listing_imports_neither_torch_nor_boto3(tmp_path):
    write_run(tmp_path, [4])
    code = """
import sys, ckptmgr
print(ckptmgr.list_checkpoints(sys.argv[1])[0].number, {"torch", "boto3"} & set(sys.modules))
"""
    assert run_python(code, tmp_path).stdout == "4 set()\n"


def test_every_public_name_resolves_and_is_documented():
    assert all(getattr(ckptmgr, name).__doc__ for name in ckptmgr.__all__)
