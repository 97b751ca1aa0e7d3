import os
import shutil
import sys

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint

import ckptmgr
from ckptmgr import Keep
from ckptmgr.storage import local
from tests.cli.conftest import train
from tests.distributed.launch import launch
from tests.distributed.layouts import Job, assert_equal
from tests.helpers import assert_same, counting, damage, files_in, write_run


def numbers(directory):
    return [info.number for info in ckptmgr.list_checkpoints(directory)]


@pytest.mark.parametrize("sharded", [False, True])
def test_prune_explains_and_deletes_only_when_told(cli, tmp_path, sharded):
    train(tmp_path, sharded=sharded)
    before, rules = files_in(tmp_path), ["--last=1", "--best=1"]
    lines = cli("prune", tmp_path, *rules).splitlines()
    assert lines[1] == "0  delete  not in the last 1, not in the 1 lowest by loss"
    assert [line.split()[1] for line in lines[1:6]] == [
        "delete",
        "delete",
        "keep",
        "delete",
        "keep",
    ]
    assert lines[-1].startswith("Would delete 3 checkpoints")
    assert files_in(tmp_path) == before
    assert cli.json("prune", tmp_path, *rules, "--yes")["deleted"]
    assert numbers(tmp_path) == [2, 4]
    assert len(os.listdir(tmp_path)) == 4 if sharded else 2


def test_prune_spares_what_the_run_holds_as_its_best_unless_told_otherwise(cli, tmp_path):
    keep = [Keep(last=9, best=2, metric="loss"), Keep(best=1, metric="acc", mode="max")]
    manager, _ = counting(run := tmp_path / "run", keep=keep)
    for number, (loss, acc) in enumerate([(5, 1), (1, 2), (2, 3), (6, 9), (7, 4), (8, 5)]):
        manager.save(number, metrics={"loss": loss, "acc": acc, "fid": acc})

    def kept(*options, source=run):
        rows = cli.json("prune", source, "--last=1", *options)["checkpoints"]
        return {row["number"]: row["reason"] for row in rows if row["keep"]}

    assert kept() == {1: "best", 2: "best", 3: "best", 5: "last"}
    assert [*kept("--best=1")] == [1, 5]
    assert [*kept("--best=0")] == [5]
    assert [*kept("--metric=loss")] == [1, 2, 5]
    assert [*kept("--metric=acc")] == [3, 5]
    assert [*kept("--metric=fid", "--mode=min")] == [0, 5]
    assert "--mode" in cli.error("prune", run, "--last=1", "--metric=fid")
    assert "score for 'los'" in cli.error("prune", run, "--last=1", "--metric=los")
    config = tmp_path / "run.toml"
    for lines, expected in [
        ("", [1, 2, 3, 5]),
        ("keep.last = 4", [1, 2, 3, 5]),
        ("keep = {best = 1, metric = 'acc', mode = 'max'}", [3, 5]),
    ]:
        config.write_text(f"directory = '{run}'\n{lines}")
        assert [*kept(source=config)] == expected
    cli("prune", run, "--last=1", "--yes")
    assert numbers(run) == [1, 2, 3, 5]


def test_prune_spares_the_best_of_a_run_that_records_no_count(cli, run):
    cli("prune", run, "--last=1", "--yes")
    assert numbers(run) == [2, 4]


def test_prune_refuses_what_would_lose_the_run(cli, run, tmp_path):
    assert "Say what to keep" in cli.error("prune", run, "--yes")
    assert "score for 'los'" in cli.error("prune", run, "--best=1", "--metric=los", "--yes")
    damage(run, "checkpoint-2.pth")
    assert "Nothing was deleted" in cli.error("prune", run, "--best=1", "--yes")
    damage(run, "checkpoint-4.pth")
    assert "Nothing was deleted" in cli.error("prune", run, "--last=1", "--yes")
    assert numbers(run) == [0, 1, 2, 3, 4]


def test_which_end_of_another_metric_is_best_is_never_guessed(cli, tmp_path):
    manager, _ = counting(tmp_path, keep=ckptmgr.Keep(metric="acc", mode="max"))
    for number, value in enumerate([1, 3, 2]):
        manager.save(number, metrics={"acc": value, "loss": value})
    (config := tmp_path / "a.toml").write_text(
        f"directory='{tmp_path}'\nkeep.metric='acc'\nkeep.mode='max'"
    )
    for run in (tmp_path, config):
        assert "--mode" in cli.error("prune", run, "--best=1", "--metric=loss", "--yes")
        assert "best" not in cli("ls", run, "--metric=loss").replace(str(tmp_path), "")
        assert "mode min or max" in cli.error(
            "average", run, "--best=1", "--metric=loss", "-o", tmp_path / "a"
        )
        rows = cli.json("prune", run, "--best=1")["checkpoints"]
        assert [row["keep"] for row in rows] == [False, True, True]


def trainer_output(root):
    for step in (4, 8, 12):
        (folder := root / f"checkpoint-{step}/inner").mkdir(parents=True)
        (folder / "empty.txt").touch()
        safetensors.torch.save_file(
            {"w": torch.tensor([step * 1.0])}, folder / "../model.safetensors"
        )
        torch.save({"state": {}, "param_groups": []}, folder / "../optimizer.pt")
        (folder / "../trainer_state.json").write_text(f'{{"global_step": {step}}}')
    return root


def test_a_trainers_output_folder_is_a_run(cli, tmp_path):
    root = trainer_output(tmp_path / "out")
    for name, sources in (("a.pt", [root]), ("b.pt", sorted(root.iterdir()))):
        cli("average", *sources, "--last=2", "-o", tmp_path / name)
        assert torch.load(tmp_path / name)["w"] == 10
    assert "checkpoint-12" in cli("convert", root, tmp_path / "whole.pt")
    assert ckptmgr.CheckpointManager(tmp_path / "new").resume(tmp_path / "whole.pt") == 12
    assert ckptmgr.CheckpointManager(tmp_path / "new").resume(root) == 12
    safetensors.torch.save_file({"w": torch.tensor([13.0])}, root / "model.safetensors")
    cli("convert", root, tmp_path / "final.pt")
    assert torch.load(tmp_path / "final.pt")["w"] == 13
    (root / "checkpoint-8/trainer_state.json").unlink()
    assert [each["ok"] for each in cli.json("verify", root, status=1)] == [1, 0, 1, 1]


def test_prune_takes_its_rules_from_a_config_and_spares_another_run(cli, run, tmp_path):
    write_run(tmp_path / "other", [0])
    shutil.copy(tmp_path / "other/checkpoint-0.pth", run)
    (config := tmp_path / "a.toml").write_text(f"directory = '{run}'\nkeep.last = 2")
    assert "0  keep    another run's" in cli("prune", config, "--yes")
    assert numbers(run) == [0, 3, 4]


def test_rollback_holds_against_a_disk_that_missed_it(cli, tmp_path, bucket):
    write_run(tmp_path / "a", [0], mirror=bucket)
    manager, _ = counting(tmp_path / "a", mirror=bucket)
    for number in range(manager.resume(), 3):
        manager.save(number)
    manager.close()
    shutil.copytree(tmp_path / "a", tmp_path / "old")
    assert "has no checkpoint 7" in cli.error("rollback", tmp_path / "a", 7)
    assert "Check its location" in cli.error("rollback", tmp_path / "a", 1, "--mirror", "typo")
    assert "checkpoint-1.pth" in cli("rollback", tmp_path / "a", 1, "--mirror", bucket)
    assert numbers(tmp_path / "a") == numbers(bucket) == [0, 1]
    assert len(cli.json("ls", tmp_path / "old", "--mirror", bucket)) == 2
    assert counting(tmp_path / "old", mirror=bucket)[0].resume() == 2


def test_rollback_to_a_damaged_checkpoint_moves_nothing(cli, run):
    damage(run, "checkpoint-1.pth")
    assert "Nothing was moved" in cli.error("rollback", run, 1)
    assert len(numbers(run)) == 5


@pytest.mark.parametrize("sharded", [False, True])
def test_cp_takes_a_run_to_s3_and_back_and_can_be_run_again(cli, tmp_path, bucket, sharded):
    train(tmp_path / "a", sharded=sharded)
    cli("cp", tmp_path / "a/checkpoint-1.pth", f"{bucket}/")
    assert cli("cp", tmp_path / "a", bucket).count("Already there") == 1
    cli("cp", bucket, tmp_path / "b")
    assert files_in(tmp_path / "b") == files_in(tmp_path / "a")


def test_cp_takes_another_tools_folder(cli, tmp_path, bucket):
    trainer_output(tmp_path / "a")
    cli("cp", tmp_path / "a", bucket)
    cli("cp", bucket, tmp_path / "b")
    assert files_in(tmp_path / "b") == files_in(tmp_path / "a")


def test_cp_copies_no_damage_and_overwrites_nothing(cli, run, tmp_path, monkeypatch):
    target = tmp_path / "out/a.pth"
    damage(run, "checkpoint-0.pth")
    assert "is damaged" in cli.error("cp", run / "checkpoint-0.pth", target)
    torch.save(torch.ones(99), foreign := tmp_path / "b.pt")
    os.truncate(foreign, 900)
    assert "Nothing was copied" in cli.error("cp", foreign, target)
    with monkeypatch.context() as patch:
        patch.setattr(local._Upload, "write", lambda *arguments: None)
        assert "did not read back" in cli.error("cp", run / "checkpoint-1.pth", target)
    assert files_in(target.parent) == {}
    cli("cp", run / "checkpoint-1.pth", target)
    assert "exists and differs" in cli.error("cp", run / "checkpoint-2.pth", target)
    assert target.read_bytes() == (run / "checkpoint-1.pth").read_bytes()


def test_cp_neither_mixes_runs_nor_hides_a_folder(cli, run, tmp_path, bucket):
    write_run(tmp_path / "other", [12])
    for source in (tmp_path / "other", tmp_path / "other/checkpoint-12.pth"):
        assert "another run's" in cli.error("cp", source, run)
    assert "into itself" in cli.error("cp", run, run / "copy")
    cli("cp", run / "checkpoint-0.pth", f"{bucket}/v1.2/")
    cli("cp", run / "checkpoint-1.pth", f"{bucket}/v1.2")
    assert "exists" in cli.error("convert", run, f"{bucket}/v1.2")
    assert numbers(f"{bucket}/v1.2") == [0, 1]


def test_convert_to_weights(cli, tmp_path):
    training = train(run := tmp_path / "run")
    cli("convert", run, tmp_path / "a.pth", "--weights-only")
    assert_same(torch.load(tmp_path / "a.pth"), dict(training.model.state_dict()))
    cli("convert", run, tmp_path / "b.safetensors", "--ema", "--dtype=bfloat16")
    expected = training.ema.module.bfloat16().state_dict()
    assert_equal(safetensors.torch.load_file(tmp_path / "b.safetensors"), expected)
    assert "exists" in cli.error("convert", run, tmp_path / "a.pth")
    assert "Leave out --ema" in cli.error("convert", tmp_path / "a.pth", tmp_path / "c", "--ema")


def test_an_error_names_the_commands_options_and_leaves_the_files_name_alone(cli, tmp_path):
    source = tmp_path / "use_ema.pth"
    torch.save({"G": {"w": torch.ones(1)}, "D": {"w": torch.ones(1)}}, source)
    error = cli.error("convert", source, tmp_path / "out.pth", "--weights-only")
    assert "use_ema.pth" in error
    assert "--prefix 'G'" in error


def test_a_cast_keeps_ties_and_refuses_to_overflow(cli, tmp_path):
    torch.save({"a": (tied := torch.ones(3)), "b": tied, "c": tied * 1e9}, tmp_path / "a.pt")
    assert "out of range" in cli.error(
        "convert", tmp_path / "a.pt", tmp_path / "b.pt", "--dtype=float16"
    )
    cli("convert", tmp_path / "a.pt", tmp_path / "b.pt", "--dtype=bfloat16")
    result = torch.load(tmp_path / "b.pt")
    assert result["a"].dtype == torch.bfloat16
    assert result["a"].is_set_to(result["b"]) is True


def save_in_shards(rank, root):
    job = Job("fsdp2")
    job.step()
    job.manager(root / "one").save(3, metrics={"loss": 1})
    job.manager(root / "shards", sharded=True).save(3, metrics={"loss": 1})


@pytest.mark.processes
def test_convert_makes_the_file_that_an_unsharded_save_would_have(cli, tmp_path):
    launch(save_in_shards, tmp_path)
    cli("convert", tmp_path / "shards", whole := tmp_path / "new/checkpoint-3.pth")
    assert_same(torch.load(whole), torch.load(tmp_path / "one/checkpoint-3.pth"))
    manager = Job("plain").manager(tmp_path / "new")
    assert manager.resume() == 4
    assert manager.resumed_from.metrics == {"loss": 1}


@pytest.mark.filterwarnings("ignore:.*single process")
def test_convert_keeps_every_entry_of_a_dcp_folder(cli, tmp_path):
    data = {"state_dict": {"inner": {"w": torch.ones(2)}}, "epoch": 3}
    torch.distributed.checkpoint.save(data, checkpoint_id=tmp_path / "dcp")
    cli("convert", tmp_path / "dcp", tmp_path / "whole.pth")
    assert_equal(torch.load(tmp_path / "whole.pth"), data)
    manager = ckptmgr.CheckpointManager(tmp_path / "new")
    assert manager.resume(tmp_path / "whole.pth") == manager.resume(tmp_path / "dcp")


def test_average(cli, run, tmp_path):
    paths = [run / f"checkpoint-{number}.pth" for number in (2, 3)]
    first, second = (torch.load(path)["model"]["0.weight"] for path in paths)
    cli("average", run, "--best=2", "-o", tmp_path / "a.safetensors")
    cli("average", *paths, "--weight=3", "--weight=1", "-o", tmp_path / "b.pth")
    for name, share in (("a.safetensors", 0.5), ("b.pth", 0.25)):
        mean = ckptmgr.load(tmp_path / name)["0.weight"]
        torch.testing.assert_close(mean, first.lerp(second, share))


@pytest.mark.processes
def test_export_builds_the_model_from_the_current_folder(cli, tmp_path, monkeypatch):
    training = train(tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "my_nets.py").write_text(
        "from tests.helpers import Training\nbuild = lambda: Training(7, 5000).model"
    )
    start = ["export", "run", "out", "--model=my_nets:build"]
    (result,) = cli.json(*start, "-f", "pt2", "--input=x:2x4")
    assert result["format"] == "pt2"
    assert result["verified"] is True
    inputs = torch.randn(3, 4)
    exported = ckptmgr.deploy.load("out", "pt2")
    torch.testing.assert_close(exported(inputs), training.model.eval()(inputs))
    (tmp_path / "a.toml").write_text(
        "directory='r'\n[export]\nformats='safetensors'\nweights='ema'"
    )
    assert "safetensors" in cli(*start, "--config=a.toml")
    assert_equal(ckptmgr.deploy.load("out", "safetensors"), training.ema.module.state_dict())
    (tmp_path / "a.toml").write_text(
        "directory='r'\n[export]\nformats='safetensors'\nweights='best'"
    )
    assert "checkpoint-2.pth" in cli(*start, "--config=a.toml")
    for arguments, message in [
        ([], "--format onnx"),
        (["-f", "pt2"], "inputs is required"),
        (["-f", "pt2", "--input=x"], "Write it as in"),
        (["-f", "pt2", "--input=x:2x4:int64"], "needs a range"),
        (["-f", "pt2", "--input=x:2x4", "--model=my_nets:other"], "Cannot build the model"),
    ]:
        assert message in cli.error(*start, *arguments)
