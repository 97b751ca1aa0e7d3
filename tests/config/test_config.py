import pytest

from ckptmgr import CheckpointConfig, CheckpointError, CheckpointManager, Every, Keep
from ckptmgr.config.manager import read_config
from tests.helpers import REPO, Training, codes, numbers

TEXTS = {
    "toml": 'directory = "run"\n[keep]\nlast = 2\nmode = "MAX"\n',
    "yaml": "directory: run\nevery:\nkeep:\n  last: 2\n  mode: Max\n",
    "json": '{"directory": "run", // "here"\n"keep": {/* a,} */ "last": 2, "mode": "max",}}',
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("suffix", TEXTS)
def test_each_format_as_editors_save_it(tmp_path, suffix, encoding):
    (path := tmp_path / f"a.{suffix}").write_text(TEXTS[suffix], encoding, newline="\r\n")
    assert read_config(path) == CheckpointConfig(directory="run", keep=Keep(last=2, mode="max"))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", 'directory = "r"\n[keep]\nlats = 1', "Bad Keep: .*did you mean 'last'"),
        ("a.toml", "directory = ", "Invalid value"),
        ("a.toml", "", "directory is required"),
        ("a.yaml", "directory: r\nevery: {best: true}", "needs a metric"),
        ("a.yaml", "directory: r\nkeep: 3", "keep=3"),
        ("a.yaml", "directory: r\nstorage_options: hunter2", "storage_options: .*dictionary"),
        ("a.yaml", "directory: r\nsecret: hunter2: x", "Line 2"),
        ("a.yaml", "directory: r\nkeep: {last: 1}\nkeep: {best: 1}", "'keep' appears twice"),
        ("a.json", '{"directory": "r", "directory": "s"}', "'directory' appears twice"),
        ("a.json", "[]", "keys and values"),
        ("a.ini", "", "must end in one of .toml"),
        ("a.json", None, "No such file"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, text, message):
    if text is not None:
        (tmp_path / name).write_text(text)
    with pytest.raises(CheckpointError, match=f"{tmp_path / name}.*{message}") as caught:
        CheckpointManager.from_config(tmp_path / name)
    assert "hunter2" not in str(caught.value)


def test_what_looks_like_a_comment_inside_a_string_is_kept(tmp_path):
    (path := tmp_path / "a.json").write_text(r'{"directory": "s3://b/*\"x,]*/"}')
    assert read_config(path).directory == 's3://b/*"x,]*/'


def test_variables_override_a_file_and_keywords_override_them(tmp_path, monkeypatch, caplog):
    text = 'directory = "run"\nmirror = "far"\n[keep]\nlast = 2\nevery = 5\n'
    (path := tmp_path / "a.toml").write_text(text)
    variables = {"KEEP__LAST": "7", "EVERY_MINUTES": "1.5", "ASYNC_SAVE": "TRUE", "MIRROR": ""}
    variables |= {"STOP_SIGNALS": "term,usr1", "STORAGE_OPTIONS__KEY": "007", "SHRADED": "1"}
    for name, value in variables.items():
        monkeypatch.setenv(f"CKPTMGR_{name}", value)
    assert read_config(path) == CheckpointConfig(
        directory="run",
        keep=Keep(last=7, every=5),
        every=Every(minutes=1.5),
        async_save=True,
        stop_signals=["SIGTERM", "SIGUSR1"],
        storage_options={"key": "007"},
    )
    assert codes(caplog) == ["unknown-variable"]
    assert "CKPTMGR_SHRADED" in caplog.text
    assert "CKPTMGR_SHARDED" in caplog.text
    assert read_config({"directory": "run"}).keep == Keep()
    with CheckpointManager.from_config(path, directory=tmp_path, keep=Keep(last=1)) as manager:
        manager.save(0), manager.save(1)
    assert numbers(manager) == [1]
    monkeypatch.setenv("CKPTMGR_KEEP__LAST", "many")
    with pytest.raises(CheckpointError, match="with .*CKPTMGR_KEEP__LAST.*last='many'"):
        read_config(path)


def test_a_config_does_not_show_its_credentials():
    assert "hunter2" not in repr(CheckpointConfig(directory="r", storage_options={"k": "hunter2"}))


def test_the_workstation_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = REPO / "configs/workstation.toml"
    manager = CheckpointManager.from_config(path, model=Training().model)
    saved = [n for n in range(16) if manager.maybe_save(n, metrics={"val_loss": abs(n - 2)})]
    assert saved == [0, 1, 2, 4, 9, 14]
    assert numbers(manager) == [2, 9, 14]
    assert (tmp_path / "runs/workstation/checkpoint-2.pth").exists()


def test_the_cluster_example(s3):
    path = REPO / "configs/s3_cluster.yaml"
    assert read_config(path).every == Every(minutes=15)
    overrides = {"directory": s3.url, "storage_options": s3.options}
    with CheckpointManager.from_config(path, model=Training().model, **overrides) as manager:
        for step in range(9_999, 10_004):
            manager.save(step)
    assert numbers(manager) == [9_999, 10_001, 10_002, 10_003]
