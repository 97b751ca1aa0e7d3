"""The TorchScript cache and the TVM folder entry.

They export many times over, so here one real child process serves all those exports.
"""

import pickle
from argparse import Namespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ckptmgr
from ckptmgr import CheckpointError, deploy
from ckptmgr.deploy import job
from ckptmgr.deploy.child import Child
from ckptmgr.storage import open_folder
from tests.deploy.models import (
    HAS_TORCHSCRIPT,
    QUICKEST,
    Difference,
    manifest_in,
    needs,
    needs_torchscript,
)
from tests.helpers import put_bytes

pytestmark = [
    pytest.mark.libraries,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]
needs_tvm = needs("tvm", "onnxruntime", "onnxscript")

X, Y = torch.linspace(-1, 1, 24).view(2, 3, 4)
SHAPES = {"apple": (3, 4), "zebra": (3, 4)}


@pytest.fixture(scope="module", autouse=True)
def _one_child():
    child = Child()
    child.stop = lambda: None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(job, "Child", lambda: child)
        yield
    Child.stop(child)


@needs_torchscript
def test_the_cache_is_rebuilt_when_it_must_be_and_only_then(tmp_path, monkeypatch):
    checkpoint, file = tmp_path / "last.pth", tmp_path / "last.pth.torchscript/model.pt"
    blank, trained = (nn.Sequential(nn.Linear(4, 3), nn.LeakyReLU()) for _ in range(2))
    ckptmgr.save({"model": trained.state_dict()}, checkpoint)
    bias, settings = blank[0].bias.clone(), {}

    def rebuilds(**changes):
        settings.update(changes)
        before = file.exists() and file.stat().st_ino
        module = deploy.cached_torchscript(blank, checkpoint, X, **settings)
        dtype = torch.float16 if "precision" in settings else torch.float32
        assert_close(module(Y.to(dtype)).float(), trained(Y), atol=5e-3, rtol=0)
        return file.stat().st_ino != before

    assert rebuilds()
    assert not rebuilds()
    trained[0].reset_parameters()
    ckptmgr.save({"model": trained.state_dict()}, checkpoint)
    assert rebuilds()
    assert rebuilds(precision="fp16")
    assert rebuilds(mode="script")
    blank[1].negative_slope = trained[1].negative_slope = 0.5
    assert rebuilds()
    for value in ({"scale": 1}, {"scale": 5}, Namespace(act=torch.relu), Namespace(act=torch.tanh)):
        blank.settings = value
        assert rebuilds() is True
        assert rebuilds() is False
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.99.0"))
    assert rebuilds()
    for victim in (file, file.with_name("manifest.json")):
        victim.write_bytes(victim.read_bytes()[:-9])
        assert rebuilds()
    victim.write_text(victim.read_text().replace("artifacts", "artifactz"))
    assert rebuilds()
    file.unlink()
    assert rebuilds()
    assert not rebuilds()
    assert torch.equal(blank[0].bias, bias)
    if torch.cuda.is_available():
        assert deploy.cached_torchscript(blank, checkpoint, X, device="cuda")(Y.cuda()).is_cuda


@needs_torchscript
def test_the_cache_takes_a_managers_checkpoint_on_any_store(place):
    model, options = nn.Linear(4, 3), {"storage_options": place.options}
    path = ckptmgr.CheckpointManager(place.url, model=model, **options).save(0)
    for _ in range(2):
        assert_close(deploy.cached_torchscript(nn.Linear(4, 3), path, X, **options)(Y), model(Y))
    with pytest.raises(ckptmgr.MismatchError):
        deploy.cached_torchscript(nn.Linear(4, 2), path, X, **options)


WRITERS = {
    "traced.pt": lambda model, path: torch.jit.trace(model, (X, Y)).save(path),
    "scripted.pth": lambda model, path: torch.jit.script(model).save(path),
    "program.pt2": lambda model, path: torch.export.save(
        torch.export.export(model, (X,), {"apple": Y}), path
    ),
    "graph.onnx": lambda model, path: torch.onnx.export(
        model, (X, Y), path, dynamo=False, input_names=["zebra", "apple"]
    ),
    "saved.pth": torch.save,
    "pickled.pkl": lambda model, path: path.write_bytes(pickle.dumps(model)),
}


@needs_tvm
@pytest.mark.parametrize("name", WRITERS)
def test_tvm_from_each_kind_of_model_file(tmp_path, name):
    if name.startswith(("traced", "scripted")) and not HAS_TORCHSCRIPT:
        pytest.skip("this torch has no TorchScript")
    (folder := tmp_path / "in").mkdir()
    WRITERS[name](model := Difference(), folder / name)
    (folder / "labels.txt").write_text("cat")
    trust = name.startswith(("saved", "pickled"))
    if trust:
        with pytest.raises(deploy.ModelLoadError, match="trust=True"):
            deploy.tvm_from_folder(folder, SHAPES, tmp_path / "out")
    with pytest.raises(CheckpointError, match=r"takes \['zebra', 'apple'\], not \['a', 'b'\]"):
        deploy.tvm_from_folder(folder, {"a": (3, 4), "b": (3, 4)}, tmp_path / "out", trust=trust)
    artifact = deploy.tvm_from_folder(folder, SHAPES, tmp_path / "out", trust=trust)
    assert artifact.verified
    assert_close(artifact.load()(apple=Y, zebra=X), model(X, Y))
    assert_close(artifact.load()(X, Y), model(X, Y))


@needs_tvm
def test_tvm_from_a_remote_onnx_file_with_a_side_file(tmp_path, s3):
    import onnx

    model, path = nn.Linear(4, 300), tmp_path / "model.onnx"
    torch.onnx.export(
        model, (X,), path, dynamo=False, dynamic_axes={"x.1": {0: "n"}}, input_names=["x.1"]
    )
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin")
    for file in tmp_path.iterdir():
        put_bytes(open_folder(*s3), file.name, file.read_bytes())
    options, out = {"storage_options": s3.options, "tvm_compile": False}, f"{s3.url}/tvm"
    artifact = deploy.tvm_from_folder(s3.url, {"x.1": (2, 4)}, out, **options)
    assert_close(artifact.load()(Y[:2]), model(Y[:2]))
    assert manifest_in(out, s3.options)["tvm"]["source"] == {"model": f"{s3.url}/model.onnx"}


@needs_tvm
def test_a_new_library_is_loaded_in_place_of_the_old(tmp_path):
    loaded = []
    for model in (nn.Linear(4, 3), nn.Linear(4, 3)):
        loaded.append(ckptmgr.export(model, X, tmp_path, formats=["tvm"])["tvm"].load())
        assert_close(loaded[-1](Y[1:]), model(Y[1:]))


class Determinant(nn.Module):
    def forward(self, x):
        return torch.det(x)


@needs_tvm
def test_cannot_load_and_cannot_convert_are_different_errors(tmp_path):
    def fails(kind, message):
        with pytest.raises(kind, match=message):
            deploy.tvm_from_folder(tmp_path, {"x": (3, 3)}, tmp_path / "out", trust=True)

    fails(deploy.ModelLoadError, "exactly one file.*holds none")
    for name in ("model.onnx", "model.pt"):
        (tmp_path / name).write_bytes(b"not a model")
        fails(deploy.ModelLoadError, f"Cannot load the model.*{name}")
    (tmp_path / "model.onnx").unlink()
    fails(deploy.ModelLoadError, "Cannot load the model in .*model.pt")
    torch.save(nn.Linear(1, 1).state_dict(), tmp_path / "model.pt")
    fails(deploy.ModelLoadError, "not a module")
    torch.save(Determinant(), tmp_path / "model.pt")
    fails(deploy.ConversionError, "Cannot convert the model to tvm")
    assert not (tmp_path / "out").exists()


def test_a_lightning_module_is_exported(tmp_path):
    from lightning.pytorch.demos import BoringModel

    assert ckptmgr.export(BoringModel(), torch.rand(2, 32), tmp_path, formats=[QUICKEST])[
        QUICKEST
    ].verified
