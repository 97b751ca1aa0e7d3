import copy
import io

import pytest
import torch
from torch import nn

from ckptmgr import CheckpointManager, Keep, MismatchError, StorageError
from ckptmgr.storage import open_folder
from ckptmgr.storage.s3.client import Client
from tests.helpers import assert_same, get_bytes, one_read, put_bytes

pytestmark = pytest.mark.usefixtures("either_read")

MIB = 1 << 20


class Tuning:
    """Frozen blocks with a trained adapter after each."""

    def __init__(self, base_seed=0, adapter_seed=0, length=10_000):
        generator = torch.Generator().manual_seed(base_seed)
        torch.manual_seed(adapter_seed)
        self.model = nn.ParameterDict()
        for index in range(8):
            self.model[f"base{index}"] = nn.Parameter(
                torch.rand(length, generator=generator), False
            )
            self.model[f"adapter{index}"] = nn.Parameter(torch.rand(10))
        self.ema = copy.deepcopy(self.model).requires_grad_(False)
        self.trained = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.Adam(self.trained)

    def manager(self, directory, **keywords):
        objects = {"model": self.model, "optimizer": self.optimizer, "model_ema": self.ema}
        return CheckpointManager(directory, **objects, **keywords)

    def step(self):
        sum(parameter.sum() for parameter in self.trained).backward()
        self.optimizer.step()

    def state(self):
        return self.model.state_dict(), self.ema.state_dict(), self.optimizer.state_dict()


@pytest.mark.parametrize("saved_with", [True, "all"])
@pytest.mark.parametrize("skip_frozen", [False, True])
def test_skip_frozen_stores_the_adapters_and_any_manager_resumes_them(
    tmp_path, saved_with, skip_frozen
):
    (saved := Tuning()).step()
    data = torch.load(saved.manager(tmp_path, skip_frozen=saved_with).save(0))
    assert list(data["model"]) == list(data["model_ema"]) == [f"adapter{i}" for i in range(8)]
    (resumed := Tuning(adapter_seed=1)).manager(tmp_path, skip_frozen=skip_frozen).resume()
    assert_same(resumed.state(), saved.state())


def test_another_base_model_is_refused(tmp_path):
    Tuning().manager(tmp_path, skip_frozen=True).save(0)
    other = Tuning(adapter_seed=1)
    other.model["base3"].data[7] += 1
    before = copy.deepcopy(other.state())
    with pytest.raises(MismatchError, match="another base model, where base3 had other values"):
        other.manager(tmp_path, skip_frozen=True).resume()
    assert_same(other.state(), before)


def test_what_no_script_could_rebuild_is_saved_though_it_is_frozen(tmp_path):
    manager = (saved := Tuning()).manager(tmp_path, skip_frozen=True)
    manager.resume()
    saved.step()
    saved.model["adapter0"].requires_grad_(False)
    saved.model["base1"].data += 1
    manager.save(0)
    for _ in range(2):
        manager = (resumed := Tuning(adapter_seed=1)).manager(tmp_path, skip_frozen=True)
        manager.save(manager.resume())
        assert_same(resumed.state(), saved.state())


@pytest.fixture
def sent(monkeypatch):
    """The size of each part that is uploaded."""
    sizes, connect = [], Client.boto.fget

    def count(params, **_):
        sizes.append(len(params["Body"]))

    def watched(self):
        boto = connect(self)
        boto.meta.events.register("provide-client-params.s3.UploadPart", count, unique_id="count")
        return boto

    monkeypatch.setattr(Client, "boto", property(watched))
    return sizes


def assert_stored(tuning, s3, number):
    data = torch.load(io.BytesIO(get_bytes(open_folder(*s3), f"checkpoint-{number}.pth")))
    assert_same((data["model"], data["model_ema"], data["optimizer"]), tuning.state())


@pytest.mark.parametrize("as_mirror", [False, True])
@one_read
def test_s3_is_sent_only_the_parts_that_changed(tmp_path, s3, sent, as_mirror):
    tuning = Tuning(length=MIB)  # 64 MiB with its EMA
    places = {"directory": tmp_path, "mirror": s3.url} if as_mirror else {"directory": s3.url}
    manager = tuning.manager(**places, storage_options=s3.options, keep=Keep(last=1))
    parts = []
    for number in range(4):
        if number == 3:
            tuning.model["base4"].data[5] += 1  # which no flag or version counter shows
        sent.clear()
        manager.save(number)
        manager.wait()
        parts.append(len(sent))
        assert_stored(tuning, s3, number)
        tuning.step()
    assert parts == [9, 2, 2, 3]


@pytest.mark.parametrize("fate", ["deleted", "replaced"])
@one_read
def test_all_is_sent_if_the_previous_file_is_gone_or_differs(s3, sent, fate):
    tuning, folder = Tuning(length=MIB // 2), open_folder(*s3)
    manager = tuning.manager(s3.url, storage_options=s3.options)
    manager.save(0, name="previous")
    if fate == "deleted":
        folder.delete("checkpoint-previous.pth")
    else:
        put_bytes(folder, "checkpoint-previous.pth", bytes(33 * MIB))
    sent.clear()
    manager.save(0)
    assert sum(sent) == folder.sizes()["checkpoint-0.pth"]
    assert_stored(tuning, s3, 0)


@one_read
def test_nothing_is_committed_if_the_previous_file_changes_under_the_copy(s3):
    folder, data = open_folder(*s3), memoryview(bytes(9 * MIB))
    put_bytes(folder, "previous", data)
    with folder.create("next", len(data)) as upload:
        upload.write(data[: 8 * MIB], 0)
        upload.write(data[8 * MIB :], 8 * MIB)
        put_bytes(folder, "previous", b"other")
        with pytest.raises(StorageError, match="previous was replaced"):
            upload.commit(replace=False)
    assert "next" not in folder.sizes()


def test_a_model_whose_state_dict_is_a_plain_dict_resumes(tmp_path):
    saved, resumed = Tuning(), Tuning(adapter_seed=1)
    for model in (saved.model, resumed.model):
        model.state_dict = lambda own=model.state_dict, **options: dict(own(**options))
    CheckpointManager(tmp_path, model=saved.model, skip_frozen=True).save(0)
    CheckpointManager(tmp_path, model=resumed.model).resume()
    assert_same(resumed.model.state_dict(), saved.model.state_dict())
