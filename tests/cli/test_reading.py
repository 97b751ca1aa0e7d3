import os
import pty
import re
import shutil
import subprocess
import sys
from argparse import Namespace
from fractions import Fraction

import numpy as np
import pytest
import safetensors.torch
import torch

import ckptmgr
from ckptmgr.cli.commands import main
from tests.cli.conftest import train
from tests.helpers import REPO, damage, data_start, run_python, write_run


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def test_ls_marks_the_latest_and_best_and_draws_the_metric(cli, run):
    header, *rows, _, line = cli("ls", run).splitlines()
    assert header.split() == ["N", "age", "size", "loss"]
    assert [row.split()[5:] for row in rows] == [
        ["5"],
        ["3"],
        ["1", "best"],
        ["2"],
        ["4", "latest"],
    ]
    assert line == "loss  5 █▅▁▃▆ 4"
    assert cli.json("ls", run, "--mode", "MAX")[0]["marks"] == ["best"]
    assert "They have loss" in cli.error("ls", run, "--metric", "acc")


def test_ls_sees_the_mirror_through_a_config_file(cli, tmp_path, s3):
    keywords = {"mirror": s3.url, "storage_options": s3.options}
    write_run(tmp_path, [0, 1], **keywords).save(2, mirror=False)
    (tmp_path / "checkpoint-0.pth").unlink()
    (config := tmp_path / "run.yaml").write_text(str({"directory": str(tmp_path)} | keywords))
    marks = [row["marks"] for row in cli.json("ls", config)]
    assert marks == [["mirror only"], ["mirrored"], ["latest"]]


@pytest.mark.parametrize("where", ["disk", "s3"])
def test_ls_shows_other_tools_checkpoints_and_unreadable_ones(cli, tmp_path, bucket, where):
    root = bucket if where == "s3" else tmp_path
    for name in ("last.ckpt", "checkpoint-1000/optimizer.pt", "checkpoint-500/a.pt", "notes.txt"):
        ckptmgr.save({}, f"{root}/{name}")
    ckptmgr.save_safetensors({}, f"{root}/checkpoint-3.pth")
    rows = cli.json("ls", root)
    names = ["checkpoint-3.pth", "checkpoint-500", "checkpoint-1000", "last.ckpt"]
    assert [row["name"] for row in rows] == names
    assert all(row["size"] and row["time"] for row in rows)
    assert rows[0]["marks"] == ["unreadable"]


@pytest.mark.processes
@pytest.mark.parametrize("command", [["ls"], ["verify"], ["prune", "--last=1", "--yes"]])
def test_these_import_no_torch(run, command):
    code = (
        "import sys; from ckptmgr.cli.commands import main; main(standalone_mode=False); "
        "assert not {'torch', 'numpy', 'boto3', 'fsspec'} & sys.modules.keys()"
    )
    result = run_python(code, command[0], run, *command[1:])
    assert result.returncode == 0
    assert result.stderr == ""


def test_inspect_shows_the_tree_and_reads_no_tensor(cli, run):
    damage(run, "checkpoint-4.pth")
    text = cli("inspect", run)
    assert "checkpoint-4.pth  (zip," in text
    assert "│  ├─ 0.weight  float32 [5000, 4]  80 kB\n" in text
    assert "│  └─ lr  0.1\n" in text
    assert "and 4 more (--all)" in text
    assert "(--all)" not in cli("inspect", run, "--all")
    data = cli.json("inspect", run / "checkpoint-4.pth")
    assert data["tensors"]["model.0.bias"] == {"shape": [5000], "dtype": "float32", "size": 20000}
    assert data["values"]["args.lr"] == 0.1
    assert data["metadata"]["number"] == 4
    assert "is damaged" in cli.error("inspect", run, "--stats")


def test_stats_count_what_is_not_finite_wherever_it_lies(cli, tmp_path):
    odd = [torch.eye(2).to_sparse(), torch.ones(0), torch.tensor([3 + 4j]), torch.tensor(True)]
    bad = torch.tensor([3, 4, torch.nan, torch.nan, torch.inf], dtype=torch.bfloat16)
    torch.save({"rows": [*odd, bad], "nan": float("nan")}, path := tmp_path / "a.pt")
    assert "4  bfloat16 [5]  10 B  norm 5  2 NaN  1 infinite\n" in cli("inspect", path, "--stats")
    data = cli.json("inspect", path, "--stats")
    assert [each["norm"] for each in data["tensors"].values()] == [2**0.5, 0, 5, 1, 5]
    assert data["values"] == {"nan": "NaN"}


def test_inspect_of_a_foreign_file_runs_nothing_and_masks_secrets(cli, tmp_path):
    args = Namespace(lr=np.float64(0.5), wandb_api_key="hunter2", ratio=Fraction(1, 3))
    args.argv, args.command = ["--token", "hunter2"], "train.py --token hunter2"
    torch.save({"args": args}, path := tmp_path / "a.pth")
    text = cli("inspect", path)
    assert "lr  0.5\n" in text
    assert "hunter2" not in text + cli("inspect", path, "--json")
    cli("inspect", path)
    assert "fractions.Fraction" in cli.stderr


@pytest.mark.processes
@pytest.mark.parametrize("on_terminal", [False, True])
def test_text_from_a_file_is_neither_markup_nor_an_escape(tmp_path, on_terminal):
    nasty = "[bold]:smile:\x1b]0;title\x07\x9b2J\u202e\n"
    manager = ckptmgr.CheckpointManager(tmp_path, state={nasty: {nasty: nasty}})
    manager.save(0, metrics={nasty: 1})
    (tmp_path / f"{nasty}.ckpt").touch()
    code = (
        "import sys; from ckptmgr.cli.commands import main\nfor c in 'ls', 'inspect', 'verify':\n"
    )
    code += " main([c, sys.argv[1]], standalone_mode=False)"
    reader, writer = pty.openpty() if on_terminal else os.pipe()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "300", "NO_COLOR": ""}
    command = [sys.executable, "-c", code, tmp_path]
    job = subprocess.Popen(command, stdout=writer, stderr=writer, cwd=REPO, env=environment)
    assert job.wait() == 1
    text = os.read(reader, 1 << 16).decode()
    os.close(reader), os.close(writer)
    assert text.count(r"[bold]:smile:\x1b]0;title\x07\x9b2J\u202e\n") >= 6
    assert ("\x1b[" in text) == on_terminal
    assert re.sub(r"\x1b\[[0-9;]*m|\r?\n", "", text).isprintable()


@pytest.mark.parametrize("sharded", [False, True])
def test_verify_names_the_damaged_tensor(cli, tmp_path, sharded):
    train(tmp_path, sharded=sharded)
    assert cli("verify", tmp_path).count("ok  ") == 5
    (path,) = tmp_path.glob("checkpoint-3.*shard" if sharded else "checkpoint-3.pth")
    flip(path, data_start(path, "data/1") + 9)
    assert "checkpoint-3.pth is damaged in model.0.bias.\n" in cli("verify", tmp_path, status=1)
    assert [each["ok"] for each in cli.json("verify", tmp_path, status=1)] == [1, 1, 1, 0, 1]


@pytest.mark.slow
def test_verify_notices_a_flip_in_any_byte(cli, tmp_path):
    ckptmgr.save({"x": torch.ones(2)}, path := tmp_path / "a.pth")
    for offset in range(0, path.stat().st_size, 3):
        flip(path, offset)
        assert not cli.json("verify", path, status=1)[0]["ok"], offset
        flip(path, offset)


def test_verify_of_other_formats_says_what_it_could_check(cli, tmp_path):
    weights = {"a": torch.ones(100), "b": torch.ones(100)}
    torch.save(weights, zipped := tmp_path / "a.pt")
    safetensors.torch.save_file(weights, flat := tmp_path / "b.safetensors")
    assert [each["has_checksums"] for each in cli.json("verify", tmp_path)] == [True, False]
    flip(zipped, data_start(zipped, "data/1"))
    os.truncate(flat, 500)
    first, second = cli.json("verify", tmp_path, status=1)
    assert first["damaged_tensors"] == ["b"]
    assert second["ok"] is False


def test_diff_shows_keys_shapes_args_and_each_layers_change(cli, tmp_path):
    def file(name, scale, **rest):
        model = {
            "a.weight": torch.ones(4) * scale,
            "a.bias": torch.ones(5),
            "b.weight": torch.ones(2),
        }
        model["mask"] = torch.tensor([-torch.inf, torch.nan])
        wrapped = {f"module.{key}": value for key, value in (model | rest).items()}
        key = "state_dict" if name == "b" else "model"
        data = {key: wrapped if name == "b" else model | rest, "args": Namespace(lr=scale)}
        torch.save(data | {"epoch": 1}, tmp_path / name)
        return tmp_path / name

    a = file("a", 1, old=torch.ones(1), head=torch.ones(2))
    b = file("b", 2.5, new=torch.ones(1), head=torch.ones(3))
    assert cli.json("diff", a, b) == {
        "only_in_a": ["model.old"],
        "only_in_b": ["model.new"],
        "changed": {"model.head": ["float32 [2]", "float32 [3]"], "args.lr": [1, 2.5]},
        "relative_change": {"model.a": 1.0, "model.b": 0, "model.mask": 0},
    }
    text = cli("diff", a, b)
    assert "  args.lr  1 -> 2.5\n" in text
    assert re.search(r"model\.a +1  █{30}\n", text)
    shutil.copy(a, b)
    assert cli("diff", a, b).endswith("They hold the same.\n")


@pytest.mark.parametrize(
    "command", ["ls", "inspect", "prune --last=1", "diff a", "cp a", "convert a"]
)
def test_a_missing_location_is_one_line_and_a_failure(cli, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    assert re.match(r"Error: /.*(does not exist|holds no)", cli.error(*command.split(), "nothing"))


def test_every_command_has_examples_that_parse(cli):
    for name, command in main.commands.items():
        examples = re.findall(r"^ +ckptmgr (.*)", cli(name, "--help"), re.MULTILINE)
        assert examples
        for example in examples:
            command.make_context(name, example.split()[1:])


@pytest.mark.processes
def test_the_module_and_the_script_are_one_command():
    script = os.path.join(os.path.dirname(sys.executable), "ckptmgr")
    for command in ([sys.executable, "-m", "ckptmgr"], [script]):
        version = subprocess.check_output([*command, "--version"], text=True)
        assert version == f"ckptmgr {ckptmgr.__version__}\n"


def test_verify_names_a_missing_shard_and_no_tensor(cli, tmp_path):
    write_run(tmp_path, [0], length=9000, sharded=True)
    next(tmp_path.glob("*.shard")).unlink()
    assert re.search(r"its shard checkpoint-0.*shard is missing", cli("verify", tmp_path, status=1))
