"""`--best`, and scores that were added after the save."""

import json

import pytest

import ckptmgr
from ckptmgr import add_metrics
from tests.cli.conftest import train
from tests.helpers import Training, assert_same

REWARDS = [1, 7, 2, 3]


@pytest.fixture
def scored(run):
    for number, reward in enumerate(REWARDS):
        add_metrics(run / f"checkpoint-{number}.pth", {"reward": reward})
    return run


def metrics_in(directory):
    return {info.number: info.metrics for info in ckptmgr.list_checkpoints(directory)}


@pytest.mark.parametrize(
    ("options", "number"), [(["--best=loss"], 2), (["--best=reward", "--mode=max"], 1)]
)
def test_best_picks_the_source(cli, scored, tmp_path, options, number):
    path = f"{scored}/checkpoint-{number}.pth"
    assert cli.json("inspect", scored, *options)["path"] == path
    assert [each["path"] for each in cli.json("verify", scored, *options)] == [path]
    assert "They hold the same." in cli("diff", scored, path, *options)
    cli("cp", scored, tmp_path / "kept", *options)
    assert metrics_in(tmp_path / "kept") == {number: metrics_in(scored)[number]}
    cli("convert", scored, tmp_path / "weights.pth", "--weights-only", *options)
    assert_same(dict(ckptmgr.load(tmp_path / "weights.pth")), dict(ckptmgr.load(path)["model"]))


@pytest.mark.processes
def test_export_takes_best(cli, scored, tmp_path):
    options = ["--model=tests.cli.test_scores:build", "-fsafetensors", "--input=x:2x4"]
    printed = cli("export", scored, tmp_path / "out", *options, "--best=reward", "--mode=max")
    assert printed.splitlines()[0] == f"From {scored}/checkpoint-1.pth"


def build():
    return Training(width=5000).model


def test_best_guesses_nothing(cli, scored):
    assert "with --mode min or max" in cli.error("verify", scored, "--best=reward")
    assert "Its metrics: loss, reward" in cli.error("verify", scored, "--best=rewrd")
    assert "name its run's folder" in cli.error(
        "verify", scored / "checkpoint-1.pth", "--best=loss"
    )
    cli("verify", scored, "--mode=max", status=2)


def test_ls_and_inspect_show_added_scores(cli, scored):
    rows = cli.json("ls", scored, "--metric=reward", "--mode=max")
    assert [row["number"] for row in rows if "best" in row["marks"]] == [1]
    assert "reward 7" in cli("inspect", scored / "checkpoint-1.pth").splitlines()[0]


def test_cp_takes_the_scores_of_a_folder(cli, scored, bucket):
    cli("cp", scored, bucket)
    assert metrics_in(bucket) == metrics_in(scored)


def test_cp_takes_the_scores_to_a_new_name(cli, scored, tmp_path):
    cli("cp", scored / "checkpoint-1.pth", copy := tmp_path / "kept/final.pt")
    assert cli.json("inspect", copy)["metadata"]["metrics"] == {"loss": 3, "reward": 7}


def test_prune_goes_by_added_scores_and_deletes_them(cli, scored):
    cli("prune", scored, "--best=1", "--pending=1", "--metric=reward", "--mode=max", "--yes")
    assert {path.name.partition(".")[0] for path in scored.iterdir()} == {
        "checkpoint-1",
        "checkpoint-4",
    }


def test_a_config_file_brings_its_rules_and_its_mirrors_scores(cli, tmp_path):
    train(run := tmp_path / "run", mirror=(mirror := tmp_path / "mirror"))
    add_metrics(mirror / "checkpoint-0.pth", {"reward": 9})
    add_metrics(run / "checkpoint-1.pth", {"reward": 5})
    keep = [{"best": 1, "metric": "loss"}, {"best": 1, "metric": "reward", "mode": "max"}]
    config = tmp_path / "run.json"
    config.write_text(json.dumps({"directory": str(run), "mirror": str(mirror), "keep": keep}))
    cli("cp", config, tmp_path / "kept", "--best=reward")
    assert metrics_in(tmp_path / "kept") == {0: {"loss": 5, "reward": 9}}
    cli("average", config, "--best=1", "--metric=reward", "--mode=max", "-o", tmp_path / "mean.pth")
    assert cli.stderr == f"Averaged in {run}/checkpoint-0.pth\n"
    cli("prune", config, "--yes")
    assert [*metrics_in(run)] == [0, 2, 4]


def test_verify_names_a_damaged_score_file(cli, scored):
    (file,) = scored.glob("checkpoint-1.*.json")
    file.write_text("{}")
    failed = [each["path"] for each in cli.json("verify", scored, status=1) if not each["ok"]]
    assert failed == [str(file)]
