from argparse import Namespace

import torch

from ckptmgr import CheckpointManager
from ckptmgr.loading import resume
from tests.helpers import codes


def report(root, caplog, before, after):
    CheckpointManager(root, args=before).save(0)
    CheckpointManager(root, args=after).resume()
    assert set(codes(caplog)) <= {"changed-since-save"}
    return [changes_in(message) for message in caplog.messages]


def changes_in(message):
    return message.partition("have changed: ")[2].removesuffix(" [changed-since-save]")


def test_changed_added_and_removed_args_are_named(tmp_path, caplog):
    before = Namespace(lr=0.1, data={"crop": 224, "root": "a"}, old=1, lora={"rank": 8})
    after = {"lr": 0.2, "data": {"crop": 192, "root": "a"}, "new": "x", "lora": {"rank": 4}}
    assert report(tmp_path, caplog, before, after) == [
        "args.lr was 0.1 and is 0.2, args.data.crop was 224 and is 192, args.old was 1 and is "
        "unset, args.lora.rank was 8 and is 4, args.new was unset and is 'x'."
    ]


def test_the_launch_secrets_and_spelling_are_no_drift(tmp_path, caplog):
    def args(n, sequence):
        launch = {"rank": n, "local_rank": n, "gpu": n, "dist_url": f"tcp://host{n}", "resume": n}
        same = {"betas": sequence((0.9, 0.99)), "clip": float("nan"), "mean": torch.ones(2)}
        return launch | same | {"distributed": {"rank": n}, "api_key": f"k{n}"}

    assert report(tmp_path, caplog, args(0, tuple), args(1, list)) == []


def test_a_library_version_is_named(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(resume, "library_versions", lambda: {"torch": "9.0", "other": "1"})
    assert report(tmp_path, caplog, None, {"lr": 1}) == [
        f"torch was {torch.__version__} and is 9.0."
    ]


def test_the_namespace_of_another_writer_is_compared(tmp_path, caplog):
    torch.save({"epoch": 0, "args": Namespace(lr=1, rank=0)}, tmp_path / "checkpoint-0.pth")
    CheckpointManager(tmp_path, args=Namespace(lr=2, rank=1)).resume(skip=["rng"])
    assert changes_in(caplog.messages[-1]) == "args.lr was 1 and is 2."
