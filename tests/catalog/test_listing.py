"""Listings that race a prune, and what they cost in an old run."""

import os
import tempfile
import uuid
from collections import Counter

import pytest
from botocore.client import BaseClient
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import ckptmgr
from ckptmgr import Keep
from ckptmgr.catalog import names
from ckptmgr.catalog.history import History
from ckptmgr.catalog.listing import describe
from ckptmgr.catalog.scores import write_scores
from ckptmgr.cli.commands import main
from ckptmgr.config.policy import retained
from ckptmgr.storage import local, open_folder
from tests.helpers import counting, numbers, write_run

READERS = {
    "resume": lambda run: counting(run)[0].resume() - 1,
    "list": lambda run: ckptmgr.list_checkpoints(run)[-1].number,
    "find": lambda run: ckptmgr.find_checkpoint(run).number,
    "verify": lambda run: verified(run)[-1],
}


def verified(run):
    result = CliRunner().invoke(main, ["verify", str(run)])
    assert result.exit_code == 0, result.output
    return [
        int(line.rpartition("-")[2].removesuffix(".pth")) for line in result.output.splitlines()
    ]


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("keep", [Keep(last=1), Keep(last=1, every=10)], ids=["alone", "older"])
@pytest.mark.parametrize("misses_both", [False, True])
@pytest.mark.parametrize("nth", [1, 2])
def test_a_listing_that_races_a_prune_shows_no_empty_or_older_run(
    disk, monkeypatch, reader, keep, misses_both, nth
):
    trainer, items, calls = write_run(disk, [9, 15], keep=keep), local.LocalFolder.items, []

    def racing(folder):
        found = items(folder)
        calls.append(folder)
        if len(calls) == nth:
            trainer.save(16)
            if misses_both:
                del found["checkpoint-15.pth"]
        return found

    monkeypatch.setattr(local.LocalFolder, "items", racing)
    assert READERS[reader](disk) == 16


@pytest.mark.parametrize("reader", READERS)
def test_a_file_that_goes_while_it_is_read_is_not_damaged(s3, monkeypatch, reader):
    for option, variable in [("endpoint_url", "ENDPOINT_URL"), ("key", "ACCESS_KEY_ID")]:
        monkeypatch.setenv(f"AWS_{variable}", s3.options[option])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3.options["secret"])
    trainer, call, saves = write_run(s3.url, [0], keep=Keep(last=1)), BaseClient._make_api_call, [1]

    def racing(client, operation, arguments):
        if operation == "GetObject" and saves:
            trainer.save(saves.pop())
        return call(client, operation, arguments)

    monkeypatch.setattr(BaseClient, "_make_api_call", racing)
    assert READERS[reader](s3.url) == 1


def test_a_name_that_stays_listed_but_never_opens_is_reported(disk, monkeypatch):
    write_run(disk, [0])
    items = local.LocalFolder.items
    ghost = {"checkpoint-1.pth": local.Item(9)}
    monkeypatch.setattr(local.LocalFolder, "items", lambda folder: items(folder) | ghost)
    assert "cannot be opened" in ckptmgr.list_checkpoints(disk)[1].problem


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("keep", [Keep(), Keep(last=2, every=2)], ids=["all", "milestones"])
def test_an_old_run_reads_no_more_files_than_a_young_one(tmp_path, monkeypatch, keep, mirrored):
    opened, open_file = Counter(), local.LocalFolder.open

    def spy(folder, name):
        opened[age] += 1
        return open_file(folder, name)

    for age in (8, 40):
        policy = {"keep": keep, "mirror": tmp_path / f"mirror-{age}" if mirrored else None}
        write_run(tmp_path / str(age), range(age), **policy).close()
        with (
            monkeypatch.context() as patch,
            counting(tmp_path / str(age), **policy)[0] as manager,
        ):
            patch.setattr(local.LocalFolder, "open", spy)
            manager.resume()
            for number in range(age, age + 3):
                manager.wait()
                manager.save(number)
    assert opened[40] == opened[8]


def test_an_s3_resume_makes_as_many_requests_at_any_age(s3, monkeypatch):
    requests, call = Counter(), BaseClient._make_api_call

    def spy(*arguments):
        requests[age] += 1
        return call(*arguments)

    for age in (2, 12):
        write_run(f"{s3.url}/{age}", range(age), storage_options=s3.options)
        with monkeypatch.context() as patch:
            patch.setattr(BaseClient, "_make_api_call", spy)
            counting(f"{s3.url}/{age}", storage_options=s3.options)[0].resume()
    assert requests[12] == requests[2]


def test_a_file_that_proves_unreadable_late_stands_in_for_no_other(disk):
    write_run(disk, [9, 10, 11, 12, 13, 14])
    for number in (9, 13):
        os.truncate(disk / f"checkpoint-{number}.pth", 99)
    manager, _ = counting(disk, keep=Keep(last=3, every=10))
    manager.save(manager.resume())
    assert numbers(manager) == [9, 10, 12, 13, 14, 15]


def test_a_file_that_proves_another_runs_late_is_left_alone(tmp_path, disk):
    write_run(disk, [1, 2])
    write_run(tmp_path / "other", [0])
    os.rename(tmp_path / "other/checkpoint-0.pth", disk / "checkpoint-0.pth")
    manager, _ = counting(disk, keep=Keep(last=1))
    manager.save(manager.resume())
    assert numbers(manager) == [0, 3]


RULE = st.builds(
    Keep,
    last=st.none() | st.integers(1, 3),
    best=st.none() | st.integers(1, 2),
    pending=st.none() | st.integers(1, 2),
    every=st.integers(1, 4),
    metric=st.just("m"),
)
STEP = st.tuples(
    st.sampled_from(["save"] * 6 + ["score", "score", "delete", "backfill"]),
    st.integers(0, 40),
    st.none() | st.integers(0, 9),
)


@pytest.mark.slow
@settings(max_examples=200 if os.environ.get("CKPTMGR_SOAK") else 15)
@given(st.lists(RULE, min_size=1, max_size=2), st.lists(STEP, min_size=15, max_size=40))
def test_each_prune_keeps_what_the_rules_give_for_the_whole_folder(rules, steps):
    folder = open_folder(f"memory://{uuid.uuid4().hex}")
    history, run, head = History(folder), {}, -1
    for action, index, score in steps:
        metrics = {} if score is None else {"m": float(score)}
        some = sorted(run)[index % len(run)] if run else None
        if action == "score" and run and metrics:
            run[some] = metrics
            write_scores(
                folder, name := f"checkpoint-{some}.pth", history.files[name].write_id, metrics
            )
        elif action == "delete" and some not in (None, head):
            folder.delete(f"checkpoint-{some}.pth")
            del run[some]
        number = index if action == "backfill" and index < head else head + 1 + index % 2
        head, run[number] = max(head, number), metrics
        with tempfile.TemporaryDirectory() as scratch:
            name = counting(scratch, 1)[0].save(number, metrics=metrics).rpartition("/")[2]
            history.copy_from(source := open_folder(scratch), describe(source, name), str)
        history.prune(tuple(rules))
        run = {n: run[n] for n, why in retained(tuple(rules), run).items() if why}
        assert [n for n, _ in names.numbered(folder.sizes())] == sorted(run)
