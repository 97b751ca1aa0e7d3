"""A file is read whole or refused, and is called damaged only if that is known."""

import json
import pickle
import random
import zipfile

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.ao import quantization

import ckptmgr
from ckptmgr import CheckpointError, DamagedError
from ckptmgr.serialization.walk import Unknown, find
from tests.formats.writers import save_dcp, save_legacy
from tests.helpers import assert_same, counting, write_run

pytestmark = pytest.mark.filterwarnings("ignore")

IMAGES = torch.ones(2, 2, 5, 5)


def assert_refused(path, reason):
    with pytest.raises(CheckpointError, match=reason) as caught:
        ckptmgr.load(path)
    assert not isinstance(caught.value, DamagedError)


def quantized_conv():
    model = nn.Sequential(quantization.QuantStub(), nn.Conv2d(2, 4, 3), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    (model := quantization.prepare(model.eval()))(IMAGES)
    return quantization.convert(model)


def quantized_linear():
    return quantization.quantize_dynamic(nn.Sequential(nn.LayerNorm(5), nn.Linear(5, 2)).eval())


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1))
        self.inner = nn.Linear(5, 2)
        self.tables = [torch.arange(2.0)]

    def forward(self, x):
        return self.inner(x) * self.scale + self.tables[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.jit.trace(quantized_conv(), IMAGES),
        lambda: torch.jit.script(quantized_linear()),
        lambda: torch.jit.freeze(torch.jit.script(Scaled().eval()), ["scale"]),
    ],
)
def test_torchscript_with_weights_that_have_no_name_is_refused(tmp_path, make):
    make().save(tmp_path / "a.pt")
    assert_refused(tmp_path / "a.pt", "torch.jit.load")


def test_torchscript_gives_each_tensor_once(tmp_path):
    torch.jit.script(model := Scaled()).save(tmp_path / "a.pt")
    loaded = ckptmgr.load(tmp_path / "a.pt")
    assert loaded.keys() == {*model.state_dict(), "tables"}
    assert_same(loaded["tables"], model.tables)
    torch.jit.script(lstm := nn.LSTM(2, 2)).save(tmp_path / "b.pt")
    assert ckptmgr.load(tmp_path / "b.pt").keys() == lstm.state_dict().keys()


class WithScale(torch.Tensor):
    pass


class Table(dict):
    pass


def tensor_with_scale():
    (tensor := torch.ones(2).as_subclass(WithScale)).scale = torch.ones(1)
    return tensor


def table_with_scale():
    (table := Table(a=torch.ones(2))).scale = torch.ones(1)
    return table


@pytest.mark.parametrize(
    "make",
    [
        quantized_conv,
        quantized_linear,
        lambda: nn.Sequential(nn.Linear(2, 2), torch.fx.symbolic_trace(nn.Linear(2, 2))),
        tensor_with_scale,
        table_with_scale,
    ],
)
def test_an_object_is_a_placeholder_and_not_some_of_its_tensors(tmp_path, make):
    torch.save({"whole": make(), "epoch": 1}, tmp_path / "a.pt")
    loaded = ckptmgr.load(tmp_path / "a.pt")
    assert type(loaded["whole"]) is Unknown
    assert len(find(loaded["whole"], torch.Tensor)) > 1


def test_one_part_of_a_checkpoint_does_not_pass_for_all(tmp_path):
    with open(tmp_path / "two.pt", "wb") as file:
        save_legacy({"a": torch.ones(1)}, file)
        save_legacy({"b": torch.ones(1)}, file)
    assert_refused(tmp_path / "two.pt", "several objects")

    counting(tmp_path / "run", 10_000, sharded=True)[0].save(0)
    assert_refused(next(tmp_path.glob("run/*.shard")), "one rank's shard")
    save_dcp({"a": torch.ones(1)}, tmp_path / "dcp")
    assert_refused(next(tmp_path.glob("dcp/*.distcp")), "one rank's part")

    (folder := tmp_path / "hub").mkdir()
    name = "model-00001-of-00002.safetensors"
    safetensors.torch.save_file({"a": torch.ones(1), "b": torch.ones(1)}, folder / name)
    with pytest.raises(DamagedError, match="no index of all the parts"):
        ckptmgr.load(folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": name}}))
    assert list(ckptmgr.load(folder)) == ["a", "b"]


def zip_of(*names):
    def write(path):
        with zipfile.ZipFile(path, "w") as archive:
            for name in names:
                archive.writestr(name, "1")

    return write


def with_bytes(data):
    return lambda path: path.write_bytes(data)


def lite_flatbuffer(path):
    torch.jit.save_jit_module_to_flatbuffer(torch.jit.script(nn.Linear(2, 2)), path)


def with_an_opcode_of_protocol_0(path):
    torch.save({"n": 1 << 70}, path, pickle_protocol=1)


@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (with_bytes(b"PAR1" + random.Random(0).randbytes(5000) + b"PAR1"), "in no format that"),
        (with_bytes(b"step,loss\n1,0.5\n"), "in no format that"),
        (with_bytes(b'{"learner": {}}'), "in no format that"),
        (with_bytes(b'{"step": 1}\n{"step": 2}\n'), "in no format that"),
        (with_bytes(pickle.dumps({})), "a plain pickle"),
        (lite_flatbuffer, "a TorchScript flatbuffer"),
        (zip_of("m/version", "m/model.json", "m/tensors/0"), "a zip of other files"),
        (zip_of("a/data.pkl", "a/version", "b/data.pkl", "b/version"), "a zip of other files"),
        (zip_of(), "a zip of other files"),
        (with_an_opcode_of_protocol_0, "passes its checksums.*trust=True"),
    ],
)
def test_a_sound_file_of_another_format_is_not_called_damaged(tmp_path, write, reason):
    write(tmp_path / "model.pt")
    assert_refused(tmp_path / "model.pt", reason)
    assert_refused(tmp_path, reason)


def test_a_dcp_folder_with_an_index_for_each_rank_is_not_called_damaged(tmp_path):
    dcp.save({"a": torch.ones(1)}, checkpoint_id=tmp_path, no_dist=True)
    (tmp_path / ".metadata").rename(tmp_path / "__0.metadata")
    assert_refused(tmp_path, "an index for each rank")


@pytest.mark.parametrize("length", [4, 600, None])
@pytest.mark.parametrize("filler", [b"\0", b"x", b"{"])
def test_a_runs_checkpoint_that_was_overwritten_is_damage(tmp_path, length, filler):
    write_run(tmp_path, [0, 1])
    data = bytearray((path := tmp_path / "checkpoint-1.pth").read_bytes())
    data[:length] = filler * len(data[:length])
    path.write_bytes(data)
    with pytest.raises(DamagedError):
        ckptmgr.load(path)
    assert counting(tmp_path)[0].resume() == 1
