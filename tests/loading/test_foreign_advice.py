"""Home-made checkpoints and other formats. Each test follows the advice that it is given."""

import gzip
import pickle
import zlib
from argparse import Namespace

import numpy as np
import pytest
import torch
from torch import nn

import ckptmgr
from ckptmgr import CheckpointError, CheckpointManager, DamagedError, MismatchError
from tests.cli.conftest import Cli
from tests.helpers import assert_same, codes, warned

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def net(width=2):
    return nn.Sequential(nn.Linear(2, width))


def manager_of(path, model):
    optimizer = torch.optim.Adam(model.parameters())
    return CheckpointManager(path / "run", model=model, optimizer=optimizer)


@pytest.mark.parametrize(
    ("name", "counter"), [("a", {"epoch": 3}), ("a", {"iter_num": 4}), ("checkpoint-3.pth", {})]
)
def test_a_guessed_n_is_announced_and_start_settles_it(tmp_path, caplog, name, counter):
    adam = torch.optim.Adam((saved := net()).parameters())
    entries = {"modelState": saved.state_dict(), "critic": net(3).state_dict()}
    torch.save(entries | {"train": {"adam": adam.state_dict()}} | counter, path := tmp_path / name)
    manager = manager_of(tmp_path, model := net())
    assert manager.resume(path) == 4
    assert "start=" in warned(caplog, "guessed-n")
    assert_same(model.state_dict(), saved.state_dict())
    caplog.clear()
    assert manager.resume(path, start=3) == 3
    assert "guessed-n" not in codes(caplog)
    manager.save(3)
    assert manager.resume(path, start=3) == 4
    assert manager_of(tmp_path / "fork", net()).resume(tmp_path / "run", start=0) == 0


def test_weights_alone_resume_as_advised(tmp_path):
    torch.save(net().state_dict(), path := tmp_path / "a")
    with pytest.raises(MismatchError, match=r"start= and allow_missing=\['optimizer'\]"):
        manager_of(tmp_path, net()).resume(path)
    assert manager_of(tmp_path, net()).resume(path, start=7, allow_missing=["optimizer"]) == 7


def test_entries_that_look_alike_must_be_named(tmp_path):
    saved, path = net().state_dict(), tmp_path / "a"
    torch.save({"actor": saved, "critic": net().state_dict(), "epoch": 0}, path)
    with pytest.raises(MismatchError, match="state={'actor'"):
        CheckpointManager(tmp_path, model=net()).resume(path)
    CheckpointManager(tmp_path, state={"actor": (model := net())}).resume(path)
    assert_same(model.state_dict(), saved)
    assert "--prefix 'actor'" in Cli().error("convert", path, tmp_path / "b", "--weights-only")
    Cli()("convert", path, tmp_path / "b", "--prefix", "actor")
    assert_same(dict(ckptmgr.load(tmp_path / "b")), dict(saved))


def test_a_runs_folder_stands_for_its_newest(tmp_path):
    for number in (9, 10):
        torch.save({"model": (saved := net()).state_dict()}, tmp_path / f"checkpoint-{number}.pth")
    ckptmgr.load_weights(model := net(), tmp_path)
    assert_same(model.state_dict(), saved.state_dict())


@pytest.mark.parametrize("trust", [False, True])
def test_torchscript_gives_its_weights_unless_it_is_frozen(tmp_path, trust):
    torch.jit.save(scripted := torch.jit.script((saved := net()).eval()), tmp_path / "a")
    ckptmgr.load_weights(model := net(), tmp_path / "a", trust=trust)
    assert_same(model.state_dict(), saved.state_dict())
    torch.jit.save(torch.jit.freeze(scripted), tmp_path / "a")
    with pytest.raises(CheckpointError, match="TorchScript with no named weights"):
        ckptmgr.load_weights(model, tmp_path / "a", trust=trust)


@pytest.mark.parametrize(
    ("kind", "write"),
    [
        ("HDF5", lambda file: file.write(b"\x89HDF\r\n\x1a\n" + bytes(99))),
        ("npz", lambda file: np.savez(file, a=[1], b=[2])),
        ("compressed", lambda file: file.write(gzip.compress(b"weights"))),
        ("plain pickle", lambda file: pickle.dump({"a": 1}, file)),
        ("plain pickle", lambda file: pickle.dump({"a": 1}, file, protocol=1)),
        ("plain pickle", lambda file: pickle.dump(net().state_dict(), file, protocol=0)),
        ("compressed", lambda file: file.write(zlib.compress(bytes(99)))),
        ("MessagePack", lambda file: file.write(b"\x81\xa6params\x80")),
    ],
)
def test_another_format_is_called_what_it_is(tmp_path, kind, write):
    with open(tmp_path / "a", "wb") as file:
        write(file)
    with pytest.raises(CheckpointError, match=f" is .*{kind}") as caught:
        ckptmgr.load(tmp_path / "a")
    assert not isinstance(caught.value, DamagedError)


@pytest.mark.parametrize("name", ["config.json", "config.yaml"])
def test_a_config_is_not_called_damaged(tmp_path, name):
    (tmp_path / name).write_text('{"width": 2}')
    with pytest.raises(CheckpointError, match="is a text file"):
        ckptmgr.load(tmp_path / name)


@pytest.mark.parametrize(
    "others", [{"args": {}, "step": 70}, {"state_dict": net().state_dict(), "version": "1.4.2"}]
)
def test_a_file_that_only_resembles_a_known_tools_has_its_n_announced(tmp_path, caplog, others):
    torch.save({"model": net().state_dict(), "epoch": 3} | others, tmp_path / "a")
    CheckpointManager(tmp_path / "run", model=net()).resume(tmp_path / "a")
    assert "start=" in warned(caplog, "guessed-n")


@pytest.mark.parametrize(
    "lay_out",
    [
        lambda weights, adam: (weights, adam, 3),
        lambda weights, adam: {"model": weights, "optimizers": [adam]},
        lambda weights, adam: {"run": {"net": {"main": weights}, "optimizers": {"Adam": adam}}},
        lambda weights, adam: Namespace(weights=weights, adam=adam),
    ],
    ids=["tuple", "list", "deep", "namespace"],
)
def test_entries_are_found_at_any_depth(tmp_path, lay_out):
    adam = torch.optim.Adam((saved := net()).parameters(), lr=0.5)
    torch.save(lay_out(saved.state_dict(), adam.state_dict()), tmp_path / "a")
    adam = torch.optim.Adam((model := net()).parameters())
    CheckpointManager(tmp_path / "run", model=model, optimizer=adam).resume(tmp_path / "a", start=3)
    assert_same(model.state_dict(), saved.state_dict())
    assert adam.param_groups[0]["lr"] == 0.5
    ckptmgr.load_weights(model := net(), tmp_path / "a")
    assert_same(model.state_dict(), saved.state_dict())


@pytest.mark.parametrize("is_ours", [False, True])
def test_a_missing_model_is_not_to_be_done_without(tmp_path, is_ours):
    path, saved = tmp_path / "a", net()
    if is_ours:
        path = CheckpointManager(path, state={"ema": saved}).save(0)
    else:
        torch.save({"ema": saved.state_dict(), "epoch": 0}, path)
    with pytest.raises(MismatchError, match=r"no state for model.* in state=.*init_from=\.$"):
        manager_of(tmp_path, net()).resume(path)
    CheckpointManager(tmp_path / "b", state={"ema": (model := net())}).resume(path)
    assert_same(model.state_dict(), saved.state_dict())
    CheckpointManager(tmp_path / "c", model=(model := net()), init_from=path).resume()
    assert_same(model.state_dict(), saved.state_dict())


@pytest.mark.parametrize(
    "name", ["epoch={0}-step={0}0.ckpt", "checkpoint-{}.pth.tar", "iter_{}.pth"]
)
def test_another_tools_series_of_files_stands_for_its_newest(tmp_path, name):
    for number in (9, 10):
        torch.save({"number": number}, tmp_path / name.format(number))
    assert ckptmgr.load(tmp_path) == {"number": 10}


@pytest.mark.parametrize("name", ["epoch3-rank{}.pt", "consolidated.0{}.pth"])
def test_the_files_of_several_ranks_are_no_series(tmp_path, name):
    for rank in (0, 1):
        torch.save({}, tmp_path / name.format(rank))
    with pytest.raises(CheckpointError, match="several checkpoints"):
        ckptmgr.load(tmp_path)


def test_a_file_with_an_optimizer_and_no_known_count_is_asked_only_for_n(tmp_path):
    adam = torch.optim.Adam((saved := net()).parameters())
    entries = {"model": saved.state_dict(), "optimizer": adam.state_dict(), "rounds_done": 4}
    torch.save(entries, path := tmp_path / "a")
    manager = manager_of(tmp_path, model := net())
    with pytest.raises(MismatchError, match=r"no epoch or step count.*rounds_done.*start=") as told:
        manager.resume(path)
    assert "training checkpoint" not in str(told.value)
    assert "allow_missing" not in str(told.value)
    assert manager.resume(path, start=4) == 4
    assert_same(model.state_dict(), saved.state_dict())
