"""Artifacts and engine folders on each kind of store."""

import itertools
import json

import pytest
import torch
import torch.distributed as dist

from ckptmgr import (
    CheckpointError,
    CheckpointManager,
    ConflictError,
    DamagedError,
    NotFoundError,
    deploy,
)
from ckptmgr.deploy import Engine
from ckptmgr.deploy.manifest import ArtifactFolder
from ckptmgr.storage import local, open_folder
from tests.deploy.models import manifest_in, needs_torchscript
from tests.distributed.launch import launch
from tests.helpers import files_in, get_bytes, put_bytes

pytestmark = pytest.mark.libraries

ENTRY = {"format": "safetensors", "device": "cpu", "verified": True, "max_error": 0.0}


def stage(folder, value):
    """An artifact of one tensor, with a side file of more than one chunk."""
    from safetensors.torch import save_file

    folder.mkdir()
    save_file({"x": torch.tensor(value)}, path := folder / "model.safetensors")
    (folder / f"model.{value}.data").write_bytes(bytes([value]) * (9 << 20))
    return path


@needs_torchscript
def test_a_new_export_replaces_its_own_format_alone(place, tmp_path):
    destination = ArtifactFolder(*place)
    (other := tmp_path / "other/model.pt").parent.mkdir()
    other.write_bytes(b"other")
    destination.publish(other, ENTRY | {"format": "torchscript"})
    for value in (1, 2):
        destination.publish(stage(tmp_path / str(value), value), ENTRY)
    folder = open_folder(*place)
    assert {*folder.sizes()} == {"manifest.json", "model.pt", "model.safetensors", "model.2.data"}
    assert list(manifest_in(*place)) == ["torchscript", "safetensors"]

    def load(format="safetensors"):
        return deploy.load(place.url, format, storage_options=place.options)

    assert load() == {"x": 2}
    with pytest.raises(NotFoundError, match="has no onnx artifact"):
        load("onnx")
    with pytest.raises(deploy.ModelLoadError, match="Cannot load"):
        load("torchscript")
    put_bytes(folder, "model.2.data", get_bytes(folder, "model.2.data")[:-1] + b"\0")
    with pytest.raises(DamagedError, match="model.2.data is damaged"):
        load()
    folder.delete("model.2.data")
    with pytest.raises(NotFoundError, match="model.2.data does not exist"):
        load()


def failing_at(monkeypatch, method, number):
    real, calls = getattr(local._Upload, method), itertools.count()

    def fail(*arguments, **keywords):
        if next(calls) == number:
            raise CheckpointError("injected")
        real(*arguments, **keywords)

    monkeypatch.setattr(local._Upload, method, fail)


@pytest.mark.parametrize(
    ("method", "number"), [*(("write", n) for n in range(4)), *(("commit", n) for n in range(3))]
)
def test_a_main_file_is_never_without_its_side_file(tmp_path, monkeypatch, method, number):
    destination = ArtifactFolder(out := tmp_path / "out", None)
    destination.publish(stage(tmp_path / "1", 1), ENTRY)
    before, new = files_in(out), stage(tmp_path / "2", 2)
    failing_at(monkeypatch, method, number)
    with pytest.raises(CheckpointError, match="injected"):
        destination.publish(new, ENTRY)
    if (method, number) == ("commit", 2):  # only the manifest is behind, and its digests say so
        assert files_in(new.parent).items() <= files_in(out).items()
        with pytest.raises(DamagedError, match="has been replaced"):
            deploy.load(out, "safetensors")
    else:
        assert before.items() <= files_in(out).items()
        assert deploy.load(out, "safetensors") == {"x": 1}


def test_another_tools_manifest_is_left_alone(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "my site"}')
    with pytest.raises(ConflictError, match="another tool"):
        ArtifactFolder(tmp_path, None).publish(stage(tmp_path / "1", 1), ENTRY)
    assert [path.name for path in tmp_path.iterdir() if path.is_file()] == ["manifest.json"]


def test_an_engine_folder(place):
    options, folder = {"storage_options": place.options}, open_folder(*place)
    with pytest.raises(NotFoundError, match="not an engine folder"):
        Engine.load(place.url, **options)
    Engine.save(place.url, [b"a", b"b", b"c"], **options)
    about = {"version": "1.2", "pretrained_config": {"layers": 2}, "build_config": {"batch": 8}}
    Engine.save(place.url, [b"zero", memoryview(b"one")], **about, **options)
    assert {*folder.sizes()} == {"config.json", "rank0.engine", "rank1.engine"}
    assert Engine.load(place.url, rank=1, **options) == Engine(data=b"one", rank=1, **about)
    assert Engine.read_version(place.url, **options) == "1.2"
    with pytest.raises(NotFoundError, match="has no rank 2"):
        Engine.load(place.url, rank=2, **options)
    put_bytes(folder, "rank0.engine", b"zer")
    with pytest.raises(DamagedError, match="rank0.engine is damaged"):
        Engine.load(place.url, **options)


def test_another_tools_engine_folder(tmp_path):
    (tmp_path / "rank0.engine").write_bytes(b"theirs")
    (tmp_path / "config.json").write_text('{"build_config": {"max_batch_size": 4}}')
    assert Engine.read_version(tmp_path) is None
    assert Engine.load(tmp_path) == Engine(
        data=b"theirs",
        rank=0,
        version=None,
        pretrained_config={},
        build_config={"max_batch_size": 4},
    )
    (tmp_path / "config.json").write_text('{"build_')
    with pytest.raises(DamagedError, match="not JSON"):
        Engine.read_version(tmp_path)


@pytest.mark.parametrize("number", range(3))
def test_a_half_replaced_engine_folder_has_no_config(tmp_path, monkeypatch, number):
    Engine.save(tmp_path, [b"old", b"old"])
    failing_at(monkeypatch, "commit", number)
    with pytest.raises(CheckpointError, match="injected"):
        Engine.save(tmp_path, [b"new", b"new"])
    assert sorted(files_in(tmp_path)) == ["rank0.engine", "rank1.engine"]


def save_engines(rank, directory):
    group = {"process_group": dist.group.WORLD}
    Engine.save(directory, f"engine {rank}".encode(), version="9", **group)
    for bad in ({"data": None}, {"data": b""}, {"data": b"new", "build_config": {"a": object()}}):
        with pytest.raises(CheckpointError, match="must be|not empty"):
            Engine.save(directory, **(bad if rank else {"data": b"new"}), **group)
    return Engine.load(directory, rank=rank).data


def test_each_rank_saves_its_own_engine(tmp_path):
    assert launch(save_engines, tmp_path) == [b"engine 0", b"engine 1"]
    config = json.loads((tmp_path / "config.json").read_text())
    assert list(config) == ["version", "pretrained_config", "build_config", "digests"]
    assert list(config["digests"]) == ["rank0.engine", "rank1.engine"]


def test_a_file_that_no_export_wrote_is_not_replaced(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"weeks of training")
    settings = {"formats": ["safetensors"], "directory": tmp_path}
    with pytest.raises(ConflictError, match="not written by an export"):
        CheckpointManager(tmp_path, model=torch.nn.Linear(1, 1), export=settings)
    with pytest.raises(ConflictError, match="not written by an export"):
        ArtifactFolder(tmp_path, None).publish(stage(tmp_path / "new", 1), ENTRY)
    assert (tmp_path / "model.safetensors").read_bytes() == b"weeks of training"


def test_an_export_that_died_before_its_manifest_can_be_run_again(tmp_path, monkeypatch):
    commit, out = local._Upload.commit, tmp_path / "out"

    def dying(self, **keywords):
        commit(self, **keywords)
        if self._path.endswith("model.safetensors"):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(local._Upload, "commit", dying)
        with pytest.raises(KeyboardInterrupt):
            ArtifactFolder(out, None).publish(stage(tmp_path / "a", 1), ENTRY)
    ArtifactFolder(out, None).publish(stage(tmp_path / "b", 2), ENTRY)
    assert deploy.load(out, "safetensors") == {"x": 2}
