import pytest

from ckptmgr import CheckpointConfig, CheckpointError, CheckpointManager, Every, Keep
from ckptmgr.config import read_config
from tests.helpers import REPO, Training, numbers

TEXTS = {
    "toml": 'directory = "run"\n[keep]\nlast = 2\nmode = "MAX"\n',
    "yaml": "directory: run\nevery:\nkeep:\n  last: 2\n  mode: Max\n",
    "json": '{"directory": "run",\n"keep": {"last": 2, "mode": "max"}}',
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


def test_a_config_does_not_show_its_credentials():
    assert "hunter2" not in repr(CheckpointConfig(directory="r", storage_options={"k": "hunter2"}))


def test_the_workstation_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = REPO / "configs/workstation.toml"
    manager = CheckpointManager.from_config(path, model=Training().model)
    saved = [n for n in range(16) if manager.maybe_save(n, metrics={"val_loss": abs(n - 2)})]
    assert (saved, numbers(manager)) == ([0, 1, 2, 4, 9, 14], [2, 9, 14])
    assert (tmp_path / "runs/workstation/checkpoint-2.pth").exists()


def test_the_cluster_example(s3):
    path = REPO / "configs/s3_cluster.yaml"
    assert read_config(path).every == Every(minutes=15)
    overrides = {"directory": s3.url, "storage_options": s3.options}
    with CheckpointManager.from_config(path, model=Training().model, **overrides) as manager:
        for step in range(9_999, 10_004):
            manager.save(step)
    assert numbers(manager) == [9_999, 10_001, 10_002, 10_003]
