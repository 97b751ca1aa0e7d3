import ast
import importlib
import inspect
import json
import os
import re
import runpy
import subprocess
import sys
import time
import uuid

import boto3
import pytest
import torch
from click.testing import CliRunner

import ckptmgr
from ckptmgr.cli.commands import main
from ckptmgr.provenance import this_launch
from tests.helpers import REPO, assert_same, numbers, run_python, write_run
from tests.s3_server import BUCKET, KEY, MINIO, SECRET
from tests.scripts import run_script

PAGES = [REPO / "README.md", *sorted((REPO / "docs").glob("*.md"))]


def read(name):
    return (REPO / f"docs/{name}.md").read_text()


def section(name, title):
    return read(name).split(f"\n## {title}\n")[1].split("\n## ")[0]


def snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.processes
def test_the_readmes_loop_trains_and_then_resumes(tmp_path):
    runs = []
    for _ in range(2):
        result = run_python(snippets(PAGES[0])[0], cwd=tmp_path)
        assert result.returncode == 0
        assert result.stdout == ""
        assert result.stderr == ""
        runs.append(ckptmgr.list_checkpoints(tmp_path / "runs/first"))
    assert [info.number for info in runs[0]] == [7, 8, 9]
    assert runs[0] == runs[1]


@pytest.mark.processes
@pytest.mark.parametrize("code", [code for page in PAGES[1:] for code in snippets(page)], ids=len)
def test_the_code_in_the_manual_runs(tmp_path, code):
    result = run_script(code, tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stderr == ""


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", prose(page))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_a_section_find_its_heading(page):
    def anchors(name):
        headings = re.findall(r"^#+ (.*)", prose(page.parent / (name or page.name)), re.M)
        return [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]

    links = re.findall(r"\]\(([^)#:]*)#([^)]+)\)", prose(page))
    assert [f"{name}#{anchor}" for name, anchor in links if anchor not in anchors(name)] == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\(docs/(\w+\.md)\)", PAGES[0].read_text().split("## Manual")[1]))
    assert listed == {page.name for page in PAGES[1:]}


def tutorial_scripts():
    """Return `train.py` as it stands after each step. A step shows it whole, or as a diff."""
    scripts = []
    tutorial = section("usage", "Getting started")
    for kind, code in re.findall(r"```(python|py|diff)\n(.*?)```", tutorial, re.S):
        scripts.append(patched(scripts[-1], code) if kind == "diff" else code)
    return scripts


def patched(script, diff):
    for hunk in diff.split(" ...\n"):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        assert script.count(old) == 1
        script = script.replace(old, new)
    return script


def torchrun(script, folder):
    """Start a script on two ranks, as `torchrun --standalone` does, but on loopback."""
    (folder / "train.py").write_text(script.replace("my-bucket", f"{BUCKET}/{folder.name}"))
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    environment = os.environ | {"PYTHONPATH": str(REPO), "OMP_NUM_THREADS": "1"}
    return subprocess.Popen([*command, "train.py"], cwd=folder, env=environment)


def numbers_in(directory):
    return [info.number for info in ckptmgr.list_checkpoints(directory)]


@pytest.fixture
def my_bucket(s3_endpoint, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    return f"s3://{BUCKET}/{tmp_path.name}"


@pytest.mark.processes
def test_the_tutorials_manager_resumes_to_the_weights_of_the_plain_script(tmp_path):
    plain, managed = tutorial_scripts()[:2]
    for script in (plain, managed.replace("range(start, 10)", "range(start, 4)"), managed):
        assert run_script(script, tmp_path).returncode == 0
    resumed = torch.load(tmp_path / "runs/first/checkpoint-9.pth")
    assert_same(dict(resumed["model"]), dict(torch.load(tmp_path / "last.pth")["model"]))


@pytest.mark.processes
def test_the_tutorials_manager_carries_on_from_the_plain_scripts_file(tmp_path):
    plain, managed = tutorial_scripts()[:2]
    run_script(plain.replace("range(start, 10)", "range(start, 9)"), tmp_path).check_returncode()
    run_script(managed.replace("resume()", 'resume("last.pth")'), tmp_path).check_returncode()
    assert numbers_in(tmp_path / "runs/first") == [9]


@pytest.mark.processes
def test_the_tutorial_runs_under_torchrun(tmp_path):
    assert torchrun(tutorial_scripts()[2], tmp_path).wait() == 0
    assert "0.weight" in torch.load(tmp_path / "runs/second/checkpoint-9.pth")["model"]


def test_the_tutorial_saves_to_s3(tmp_path, my_bucket):
    assert torchrun(tutorial_scripts()[3], tmp_path).wait() == 0
    assert numbers_in(f"{my_bucket}/runs/third")[-1] == 9
    assert CliRunner().invoke(main, ["verify", f"{my_bucket}/runs/third"]).exit_code == 0


@pytest.mark.soak
def test_the_tutorial_saves_the_step_that_sigterm_stops_and_goes_on(tmp_path, my_bucket):
    script, run = tutorial_scripts()[4], f"{my_bucket}/runs/fourth"
    report = "dist.get_rank() or open('steps', 'w').write(f'{start} {step}')"
    script = script.replace("mgr.finish()", f"mgr.finish()\n{report}")
    with torchrun(script.replace("3000", "10**9"), tmp_path) as job:
        try:
            while job.poll() is None and not numbers_in(run):
                time.sleep(0.2)
        finally:
            job.terminate()
    stopped = numbers_in(run)[-1]
    assert (tmp_path / "steps").read_text() == f"0 {stopped}"
    assert torchrun(script.replace("3000", "start + 2"), tmp_path).wait() == 0
    assert (tmp_path / "steps").read_text() == f"{stopped + 1} {stopped + 2}"


@pytest.mark.slow
def test_each_message_in_troubleshooting_is_in_the_source():
    def text(node):
        if isinstance(node, ast.JoinedStr):
            return "".join(text(part) or "?" for part in node.values)
        return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""

    strings = []
    for path in (REPO / "ckptmgr").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        strings += [text(node) for node in nodes if node not in docstrings]
    source = "\n".join(filter(None, strings))
    quoted = re.findall(r"^\| `(.*?)` \|", section("troubleshooting", "Errors"), re.M)
    assert len(quoted) > 40
    patterns = {each: ".+".join(map(re.escape, each.strip("… ").split("…"))) for each in quoted}
    assert [each for each, pattern in patterns.items() if not re.search(pattern, source)] == []


def test_troubleshooting_lists_the_code_of_every_warning_once():
    codes = set()
    for path in (REPO / "ckptmgr").rglob("*.py"):
        source = path.read_text()
        codes.update(re.findall(r'\b(?:warn|Notice)\(\s*"([^"]*)"', source))
        assert path.name == "logs.py" or "log.warning(" not in source
    listed = re.findall(r"^\| `(.*?)` \|", section("troubleshooting", "Warnings"), re.M)
    assert sorted(listed) == sorted(codes)


@pytest.mark.processes
def test_the_commands_in_the_manual_print_what_it_shows(tmp_path, monkeypatch):
    def shape(text):
        """Figures vary with the clock and the libraries' versions."""
        text = re.sub(r"set-aside-\S+", "", text.replace(f"{tmp_path}/", ""))
        return re.sub(r"[0-9][0-9.e-]*|[▁-█]+", "#", text).split()

    page = REPO / "docs/cli.md"
    (tmp_path / "train.py").write_text(snippets(page)[0])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "argv", ["train.py"])
    this_launch.cache_clear()
    runpy.run_path("train.py", run_name="__main__")
    examples = re.findall(r"^\$ ckptmgr (.*)\n((?:[^$`].*\n|\n)*?)(?=[$`])", page.read_text(), re.M)
    assert {command.split()[0] for command, _ in examples} == set(main.commands)
    for command, shown in examples:
        result = CliRunner().invoke(main, command)
        assert result.exit_code == 0
        assert shape(result.output) == shape(shown)


@pytest.mark.parametrize("name", main.commands)
def test_every_option_of_a_command_is_in_the_manual(name):
    text = section("cli", f"`{name}`") + section("cli", "What the commands have in common")
    flags = {flag for each in main.commands[name].params for flag in each.opts if flag[0] == "-"}
    assert flags - set(re.findall(r"`(--?[a-z-]+)", text)) == set()


def entries(text):
    """Return the names in the first column of a section's tables, with any arguments."""
    cells = " ".join(re.findall(r"^\| (`.*?) \|", text, re.M))
    found = re.findall(r"`(\w+)(?:\((.*?)\))?`", cells)
    return {name: re.findall(r"\w+", arguments) for name, arguments in found}


def parameters(function):
    found = inspect.signature(function).parameters.values()
    named = (each.name for each in found if each.kind is not each.VAR_KEYWORD)
    return [name for name in named if name != "self"]


def test_the_reference_has_every_public_name_with_its_arguments():
    modules = re.findall(r"^## `(\S*)`$", read("reference"), re.M)
    assert len(modules) == 5
    for name in modules:
        module = importlib.import_module(name)
        listed = entries(section("reference", f"`{name}`"))
        assert sorted(listed) == sorted(module.__all__)
        for public, arguments in listed.items():
            value = getattr(module, public)
            assert value.__doc__
            if arguments or inspect.isfunction(value):
                assert arguments == parameters(value)


def test_the_reference_has_every_keyword_of_the_manager():
    listed = ["directory", *entries(section("reference", "The manager's keywords"))]
    assert sorted(listed) == sorted(parameters(ckptmgr.CheckpointManager))


def test_the_reference_has_every_method_of_the_manager():
    members = inspect.getmembers(ckptmgr.CheckpointManager)
    public = {k: parameters(v) if callable(v) else [] for k, v in members if k[0] != "_"}
    assert entries(section("reference", "The manager's methods")) == public


def test_every_config_key_is_in_the_manual():
    first_table = re.search(r"(?:^\|.*\n)+", section("reference", "The manager's keywords"), re.M)
    listed = ["directory", *entries(first_table[0])]
    assert sorted(listed) == sorted(ckptmgr.CheckpointConfig.model_fields)


@pytest.mark.skipif(not MINIO, reason="only MinIO enforces a policy")
def test_the_least_policy_is_enough_and_no_less_will_do(s3_endpoint, caplog):
    policy = json.loads(
        re.search(r"```json\n(.*?)```", read("storage"), re.S)[1].replace("BUCKET", BUCKET)
    )
    login = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "region_name": "us-east-1"}
    tokens = boto3.client("sts", endpoint_url=s3_endpoint, **login)

    def train(statements):
        role = {"RoleArn": "arn:aws:iam::000000000000:role/job", "RoleSessionName": "job"}
        found = tokens.assume_role(**role, Policy=json.dumps(policy | {"Statement": statements}))
        key, secret, token = (
            found["Credentials"][name]
            for name in ("AccessKeyId", "SecretAccessKey", "SessionToken")
        )
        options = {"endpoint_url": s3_endpoint, "key": key, "secret": secret, "token": token}
        url = f"s3://{BUCKET}/runs/{uuid.uuid4().hex}"
        manager = write_run(
            url, [0, 1, 2], length=5_000_000, keep=ckptmgr.Keep(last=2), storage_options=options
        )
        return numbers(manager), manager.rollback(1)

    caplog.set_level("DEBUG", "ckptmgr")
    assert train(policy["Statement"]) == ([1, 2], 2)
    assert "Cannot" not in caplog.text
    assert train(policy["Statement"][:2]) == ([1, 2], 2)
    for alone in policy["Statement"][:2]:
        with pytest.raises(ckptmgr.StorageError):
            train([alone])
