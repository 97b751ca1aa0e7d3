import json
import os
import pickle
import zipfile
from collections import OrderedDict

import pytest
import safetensors.torch
import torch

import ckptmgr
from ckptmgr import CheckpointError, DamagedError, NotFoundError
from ckptmgr.formats import open_checkpoint
from ckptmgr.serialization.lazy import read
from ckptmgr.storage import open_folder
from tests.formats import writers
from tests.formats.writers import counting_reads, save_dcp, save_legacy, save_shards
from tests.helpers import assert_same, files_in, put_bytes

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


def weights():
    return {
        "a.big": torch.randn(600, 1000),
        "b.half": torch.randn(3, 5).bfloat16(),
        "c.count": torch.tensor(7),
        "d.empty": torch.empty(0, 2),
        "e.flags": torch.tensor([True, False, True]),
    }


def by_key(data):
    return dict(sorted(data.items()))


@pytest.mark.parametrize("save", writers.ALL)
def test_each_format_is_known_by_its_content_and_read_in_parts(tmp_path, save):
    save(data := weights(), path := tmp_path / "misleading.json")
    assert_same(by_key(ckptmgr.load(path)), data)
    with counting_reads() as sizes, open_checkpoint(path) as source:
        kinds = {key: (tensor.shape, tensor.dtype) for key, tensor in source.tree.items()}
        assert kinds == {key: (tensor.shape, tensor.dtype) for key, tensor in data.items()}
        assert_same(read([source.tree["b.half"]]), [data["b.half"]])
    assert sum(sizes) < 60_000


@pytest.mark.parametrize("save", writers.ALL)
def test_each_format_on_every_store(tmp_path, place, save):
    save(data := weights(), tmp_path / "one")
    for name, content in files_in(tmp_path).items():
        parent, _, name = f"{place.url}/{name}".rpartition("/")
        put_bytes(open_folder(parent, place.options), name, content)
    assert_same(by_key(ckptmgr.load(f"{place.url}/one", storage_options=place.options)), data)
    with pytest.raises(NotFoundError, match="two does not exist"):
        ckptmgr.load(f"{place.url}/two", storage_options=place.options)


@pytest.mark.parametrize("save", writers.ALL)
def test_a_half_downloaded_file_is_called_so(tmp_path, save):
    save(weights(), tmp_path / "a")
    largest = max((p for p in tmp_path.rglob("*") if p.is_file()), key=os.path.getsize)
    for size in (os.path.getsize(largest) // 2, 40):
        os.truncate(largest, size)
        with pytest.raises(DamagedError, match="cut short"):
            ckptmgr.load(tmp_path / "a")


@pytest.mark.parametrize("save", [torch.save, writers.save_deflated, save_dcp])
def test_a_flipped_bit_is_caught_where_the_format_has_checksums(tmp_path, save):
    save(weights(), tmp_path / "a")
    largest = max((p for p in tmp_path.rglob("*") if p.is_file()), key=os.path.getsize)
    data = bytearray(largest.read_bytes())
    data[len(data) // 2] ^= 4
    largest.write_bytes(data)
    with pytest.raises(DamagedError, match="record 'data/0'"):
        ckptmgr.load(tmp_path / "a")


@pytest.mark.parametrize("save", [torch.save, save_legacy])
@pytest.mark.parametrize("trust", [False, True])
def test_views_ties_and_special_tensors_survive(tmp_path, save, trust):
    base = torch.arange(12.0)
    data = OrderedDict(base=base, view=base[2:8].view(2, 3).t(), sparse=torch.eye(2).to_sparse())
    data["parameter"], data._metadata = torch.nn.Parameter(torch.ones(2)), {"": {"version": 2}}
    save(data, tmp_path / "a")
    assert_same(loaded := ckptmgr.load(tmp_path / "a", trust=trust), data)
    assert loaded["view"].data_ptr() == loaded["base"][2:].data_ptr()
    assert loaded._metadata == data._metadata


def test_a_zip_made_from_inside_the_unzipped_folder_loads(tmp_path):
    torch.save(data := weights(), tmp_path / "a")
    with zipfile.ZipFile(tmp_path / "a") as old, zipfile.ZipFile(tmp_path / "b", "w") as new:
        for name in old.namelist():
            new.writestr(name.partition("/")[2], old.read(name))
    assert_same(ckptmgr.load(tmp_path / "b"), data)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LFS, "Git LFS pointer, and `git lfs pull`"),
        (b"\n<!DOCTYPE html><html>Sign in</html>", "HTML or XML page"),
        (b"", "it is empty"),
        (b'{"error": "denied"}', "it is JSON, and no index"),
        (pickle.dumps([1])[:-1], "not a checkpoint"),
    ],
)
def test_what_stands_in_a_checkpoints_place_is_named(tmp_path, content, message):
    (tmp_path / "model.safetensors").write_bytes(content)
    for location in (tmp_path / "model.safetensors", tmp_path):
        with pytest.raises(DamagedError, match=message):
            ckptmgr.load(location)


def test_a_folder_needs_exactly_one_candidate(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "notes.txt").write_text("hello")
    with pytest.raises(NotFoundError, match=r"no checkpoint in it \(its files: notes.txt\)"):
        ckptmgr.load(tmp_path)
    torch.save({"n": 1}, tmp_path / "first")
    for spelling in (tmp_path, f"{tmp_path}/", "~/first", f"file://{tmp_path}/first"):
        assert ckptmgr.load(spelling) == {"n": 1}
    save_legacy({"n": 2}, tmp_path / "second.bin")
    with pytest.raises(CheckpointError, match="several checkpoints: first, second.bin. Name one"):
        ckptmgr.load(tmp_path)
    safetensors.torch.save_file({"w": torch.ones(1)}, tmp_path / "model.safetensors")
    assert list(ckptmgr.load(tmp_path)) == ["w"]


def test_an_index_must_match_its_shards_and_stay_in_its_folder(tmp_path):
    save_shards(weights(), tmp_path / "a")
    index = tmp_path / "a/model.safetensors.index.json"
    for homes, message in [
        ({"w": "../a/model-0.safetensors"}, "no index of weight files beside it"),
        ({"w": "model-0.safetensors"}, "lists w, which model-0.safetensors does not hold"),
        ({"w": "model-9.safetensors"}, "model-9.safetensors does not exist"),
    ]:
        index.write_text(json.dumps({"weight_map": homes}))
        with pytest.raises(CheckpointError, match=message):
            ckptmgr.load(index)


def test_a_dcp_folder_keeps_its_nesting_and_needs_its_index(tmp_path):
    data = {"a": {"list": [torch.ones(2), {"n": 3}], "pair": (1, 2)}, "text": "hello"}
    save_dcp(data, tmp_path)
    assert_same(ckptmgr.load(tmp_path), data)
    (tmp_path / ".metadata").unlink()
    with pytest.raises(DamagedError, match="no .metadata, so its save never finished"):
        ckptmgr.load(tmp_path)


def test_a_legacy_pickle_loads_wherever_a_read_of_its_start_ends(tmp_path):
    for shift in range(12):
        data = {"pad": "x" * shift, "values": [(1 << 20, 0.5, 300)[n % 3] for n in range(5000)]}
        save_legacy(data, path := tmp_path / f"{shift}.pth")
        assert ckptmgr.load(path) == data
