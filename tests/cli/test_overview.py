"""`ls` on a folder of runs, and the subfolders that rollbacks and damage leave."""

import os
import shutil
from collections import Counter

import pytest
from botocore.client import BaseClient

from ckptmgr import Keep, add_metrics
from ckptmgr.storage import open_folder
from ckptmgr.storage.s3 import client
from tests.helpers import counting, damage, numbers, put_bytes, write_run


def arm(directory, losses, keep=Keep(last=2, metric="loss"), **keywords):  # noqa: B008
    manager, _ = counting(directory, keep=keep, **keywords)
    for number, loss in enumerate(losses):
        manager.save(number, metrics={"loss": loss, "acc": loss})
    return manager


@pytest.fixture(params=["disk", "s3", "memory"])
def root(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("bucket")
    return f"{'memory://' * (request.param == 'memory')}{tmp_path}/sweep"


def test_ls_shows_a_row_for_each_run(cli, root):
    sharded = arm(f"{root}/arm-10", [1, 5, 4], sharded=True)
    add_metrics(arm(f"{root}/arm-9", [3, 2]).checkpoints()[0], {"loss": 0.5})
    write_run(f"{root}/plain", [7]).rollback(7)
    put_bytes(open_folder(f"{root}/broken"), "checkpoint-3.pth", b"half")
    put_bytes(open_folder(f"{root}/logs"), "out.txt", b"text")
    rows = cli.json("ls", root)
    assert [(row["name"], row["number"], row["metric"], row["best"]) for row in rows] == [
        ("arm-9", 1, "loss", 0.5),
        ("arm-10", 2, "loss", 1),
        ("broken", 3, None, None),
        ("plain", 7, None, None),
    ]
    assert rows[1]["size"] == sum(info.size for info in sharded.checkpoints())
    assert rows[1]["time"] == sharded.checkpoints()[-1].time.isoformat()
    assert rows[2]["problem"]
    header, first, *_ = cli("ls", root).splitlines()
    assert header.split() == ["run", "N", "age", "size", "best"]
    assert first.split()[:2] + first.split()[-2:] == ["arm-9", "1", "0.5", "loss"]
    by_accuracy = cli.json("ls", root, "--metric=acc", "--mode=max")
    assert [row["best"] for row in by_accuracy] == [3, 5, None, None]
    assert "--mode" in cli.error("ls", root, "--metric=acc")
    assert "They have acc, loss" in cli.error("ls", root, "--metric=los")


def test_ls_finds_runs_further_down_and_beside_other_files(cli, tmp_path):
    for name in ("lr-1/seed-0/checkpoints", "lr-2/seed-0/checkpoints", ".hidden"):
        write_run(tmp_path / name, [0])
    (tmp_path / "init.pth").touch()
    names = ["init.pth", "lr-1/seed-0/checkpoints", "lr-2/seed-0/checkpoints"]
    assert [row["name"] for row in cli.json("ls", tmp_path)] == names
    assert all(name in cli("ls", tmp_path) for name in names)


def test_a_run_costs_a_few_requests_at_any_age_and_no_client_of_its_own(cli, bucket, monkeypatch):
    for index in range(3):
        arm(f"{bucket}/{index}", range(1 + 4 * index), keep=Keep(metric="loss"))
    calls, call, connect = Counter(), BaseClient._make_api_call, client.connect

    def spy(boto, operation, arguments):
        calls[(arguments.get("Key") or arguments["Prefix"]).partition("*/")[2][:1]] += 1
        return call(boto, operation, arguments)

    monkeypatch.setattr(BaseClient, "_make_api_call", spy)
    monkeypatch.setattr(client, "connect", lambda *a: (calls.update(["client"]), connect(*a))[1])
    assert len(cli.json("ls", bucket)) == 3
    assert calls["0"] == calls["1"] == calls["2"] <= 4
    before = calls["client"]
    arm(f"{bucket}/3", [1])
    calls.clear()
    cli("ls", bucket)
    assert calls["client"] == before


def test_ls_shows_what_was_moved_aside_and_prune_frees_it_only_by_name(cli, root):
    manager = write_run(root, range(5), sharded=True, length=10_000)
    sizes = [info.size for info in manager.checkpoints()]
    manager.rollback(3)
    manager.rollback(2)
    folder = open_folder(root)
    damage(root, *folder.file_names(prefix=f"checkpoint-2.{manager.checkpoints()[2].write_id}"))
    manager.save(manager.resume())

    def asides():
        return {row["name"]: row for row in cli.json("ls", root) if row["number"] is None}

    found = asides()
    assert sorted((row["marks"], row["size"]) for row in found.values()) == sorted(
        [(["damaged"], sizes[2]), (["set-aside"], sizes[3]), (["set-aside"], sizes[4])]
    )
    assert all(name in cli("ls", root) for name in found)
    cli("prune", root, "--last=2", "--yes")
    assert "Would delete 2 subfolders" in cli("prune", root, "--free=set-aside")
    assert "has no subfolder" in cli.error("prune", root, "--free=checkpoint-1.pth", "--yes")
    assert asides() == found
    damaged, first, second = sorted(found)
    report = cli.json("prune", root, f"--free={root}/{first}/", "--yes")
    assert report["subfolders"] == [{"path": found[first]["path"], "size": found[first]["size"]}]
    assert sorted(asides()) == [damaged, second]
    cli("prune", root, "--free=set-aside-*", "--free=damaged", "--yes")
    assert not any(item.is_folder for item in folder.items().values())
    assert numbers(manager) == [1, 2]
    assert "Deleted 0 subfolders" in cli("prune", root, "--free=damaged", "--yes")


def test_freeing_leaves_the_users_own_files_and_a_configs_checkpoints(cli, tmp_path):
    manager = write_run(run := tmp_path / "run", range(3))
    manager.rollback(1)
    (aside,) = run.glob("set-aside-*")
    (aside / "notes.txt").touch()
    shutil.copytree(aside, run / "damaged-goods")
    (config := tmp_path / "a.toml").write_text(f"directory = '{run}'\nkeep.last = 1")
    cli("prune", config, "--free=*", "--yes")
    assert os.listdir(aside) == ["notes.txt"]
    assert len(os.listdir(run / "damaged-goods")) == 2
    assert numbers(manager) == [0, 1]
