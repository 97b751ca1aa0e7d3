"""A file says where it came from."""

import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import safetensors
import torch

import ckptmgr
from ckptmgr import CheckpointManager, provenance
from ckptmgr.provenance import this_launch
from tests.cli.conftest import Cli
from tests.helpers import write_run

needs_git = pytest.mark.skipif(not shutil.which("git"), reason="needs git")
cli = Cli()


def git(folder, *words):
    identity = ["-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", "-C", folder, *identity, *words], text=True).strip()


@pytest.fixture
def launch(monkeypatch):
    """Begin a new launch of a script, as far as its record goes."""

    def launch(script, *arguments):
        monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace(__file__=str(script)))
        monkeypatch.setattr(sys, "argv", ["train.py", *arguments])
        this_launch.cache_clear()

    yield launch
    this_launch.cache_clear()


@pytest.fixture
def script(tmp_path):
    (script := tmp_path / "code/train.py").parent.mkdir()
    script.write_text("1")
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "First"]):
        git(script.parent, *words)
    return script


def metadata_of(path):
    return cli.json("inspect", path)["metadata"]


def trained(directory, count=2, source=None, **keywords):
    with CheckpointManager(directory, model=torch.nn.Linear(2, 2), **keywords) as manager:
        for number in range(start := manager.resume(source), start + count):
            manager.save(number)
    return manager.checkpoints()


@pytest.mark.processes
@needs_git
def test_the_commit_is_the_scripts_own(tmp_path, script, launch, monkeypatch):
    commit = git(script.parent, "rev-parse", "HEAD")
    (script.parent / "output.log").touch()
    (untracked := script.parent / "new.py").touch()
    (outside := tmp_path / "outside.py").touch()
    (installed := tmp_path / "site-packages/tool.py").parent.mkdir()
    installed.touch()

    def state(file):
        launch(file)
        return this_launch().commit, this_launch().dirty

    assert state(script) == (commit, False)
    assert state(untracked) == (commit, True)
    monkeypatch.chdir(script.parent)
    assert state(outside) == (None, None)
    assert state(installed) == state("<stdin>") == (commit, False)
    script.write_text("2")
    assert state(script) == (commit, True)


@pytest.mark.processes
@needs_git
def test_git_is_asked_once_at_the_start(tmp_path, script, launch, monkeypatch):
    launch(script, "--lr", "0.1")
    commit = git(script.parent, "rev-parse", "HEAD")
    manager = CheckpointManager(tmp_path / "run")
    manager.resume()
    monkeypatch.setattr(provenance, "_git", lambda *words: pytest.fail("it looked again"))
    script.write_text("2")
    paths = [manager.save(number) for number in range(2)]
    expected = {"commit": commit, "dirty": False, "command": ["train.py", "--lr", "0.1"]}
    assert [metadata_of(path)["launch"] for path in paths] == [expected] * 2
    assert cli("inspect", paths[0]).splitlines()[1:3] == [
        f"commit   {commit}",
        "command  train.py --lr 0.1",
    ]


@pytest.mark.processes
def test_without_git_nothing_is_said(tmp_path, launch, monkeypatch, caplog, capfd):
    monkeypatch.setenv("PATH", str(tmp_path))
    launch(__file__)
    write_run(tmp_path, [0])
    assert (caplog.text, *capfd.readouterr()) == ("", "", "")
    assert metadata_of(tmp_path)["launch"]["commit"] is None


@pytest.mark.processes
def test_the_command_line_holds_no_secret_and_cannot_fail_a_save(tmp_path, launch, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2-hub")
    secrets = ["--password", "hunter2", "--hf=hunter2-hub", "--s3", "hunter2-s3"]
    launch(__file__, *secrets, os.getcwd(), os.fsdecode(b"caf\xe9"), *["file.txt"] * 10_000)
    write_run(tmp_path, [0], storage_options={"client_kwargs": {"aws_access_key_id": "hunter2-s3"}})
    assert b"hunter2" not in (tmp_path / "checkpoint-0.pth").read_bytes()
    command = metadata_of(tmp_path)["launch"]["command"]
    assert command[1:7] == ["--password", "***", "--hf=***", "--s3", "***", os.getcwd()]
    assert len(" ".join(command)) < 8100


@pytest.mark.processes
@pytest.mark.parametrize("kind", ["fork", "warm start"])
def test_a_run_names_its_parent_through_requeues(tmp_path, launch, kind):
    launch(__file__, "--lr=1")
    parent = trained(tmp_path / "parent")[-1]
    launch(__file__, "--lr=2")
    keywords = {"source" if kind == "fork" else "init_from": tmp_path / "parent"}
    for _ in range(2):
        child = trained(tmp_path / "child", **keywords)[-1]
    assert child.number == (5 if kind == "fork" else 3)
    named = f"{parent.path} ({kind}, N=1, write id {parent.write_id})"
    assert f"parent   {named}\n" in cli("inspect", child.path)
    changed = cli.json("diff", parent.path, child.path)["changed"]
    assert changed["ckptmgr.parent"] == [None, named]
    assert changed["ckptmgr.command"] == ["train.py --lr=1", "train.py --lr=2"]
    assert "ckptmgr.commit" not in changed
    assert "B  train.py --lr=2\n" in cli("diff", parent.path, child.path)


def test_a_warm_start_does_not_pass_for_a_fork_of_its_parent(tmp_path):
    parent = trained(tmp_path / "parent")[-1]
    trained(tmp_path / "child", 5, init_from=parent.path)
    manager = CheckpointManager(tmp_path / "child", model=torch.nn.Linear(2, 2))
    assert manager.resume(parent.path) == 2


@pytest.mark.processes
@needs_git
def test_weights_carry_only_the_commit_n_and_write_id(tmp_path, script, launch):
    launch(script, "--data=/private/place")
    trained(tmp_path / "private-parent")
    export = {"formats": "safetensors", "directory": tmp_path / "out/finished"}
    manager = CheckpointManager(run := tmp_path / "run", model=torch.nn.Linear(2, 2), export=export)
    for number in range(manager.resume(tmp_path / "private-parent"), 4):
        manager.save(number)
    manager.finish()
    commit = git(script.parent, "rev-parse", "HEAD")
    both = [
        {"commit": commit, "number": info.number, "write_id": info.write_id}
        for info in ckptmgr.list_checkpoints(run)
    ]
    launch(__file__)
    out = tmp_path / "out"
    cli("convert", run, out / "a.pth", "--weights-only")
    cli("convert", out / "a.pth", out / "b.safetensors")
    cli("convert", out / "b.safetensors", out / "c.pth")
    cli("export", run, out / "exported", "--model=tests.test_provenance:build", "-fsafetensors")
    cli("average", run, "-o", out / "mean.pth")
    cli("average", run, "-o", out / "mean.safetensors")
    files = [*out.rglob("*.pth"), *out.rglob("*.safetensors")]
    assert len(files) == 7
    for file in files:
        assert metadata_of(file)["sources"] == (both if file.stem == "mean" else both[1:]), file
        assert metadata_of(file).get("launch") is None
        assert b"private" not in file.read_bytes()
        assert f"N=3, write id {both[1]['write_id']}, commit {commit}" in cli("inspect", file)
    with safetensors.safe_open(out / "b.safetensors", "pt") as file:
        assert json.loads(file.metadata()["ckptmgr_sources"]) == both[1:]
    ckptmgr.save({}, free := tmp_path / "free.pth")
    assert metadata_of(free)["launch"]["command"] == []


def build():
    return torch.nn.Linear(2, 2)


def test_latest_means_the_newest_unless_a_file_has_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert trained("run", source="latest")[-1].number == 1
    assert trained("run", source="latest")[-1].number == 3
    shutil.copy("run/checkpoint-1.pth", "latest")
    assert trained("fork", 1, source="latest")[-1].number == 2
