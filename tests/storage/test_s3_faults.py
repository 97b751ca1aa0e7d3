import json
import logging
import os
import random
import socket
import traceback
from collections import Counter

import pytest
import torch
import urllib3
from click.testing import CliRunner

from ckptmgr import ConflictError, Keep, StorageError, add_metrics
from ckptmgr.cli.commands import main
from ckptmgr.storage import open_folder
from ckptmgr.storage.s3 import client
from tests.helpers import codes, counting, get_bytes, numbers, put_bytes, write_run
from tests.s3_server import KEY, MINIO, SECRET
from tests.storage.flaky_proxy import flaky_proxy


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The pauses between attempts, which take no real time."""
    taken = []
    monkeypatch.setattr(client, "sleep", taken.append)
    monkeypatch.setattr(client, "monotonic", lambda: 1 + sum(taken))
    return taken


@pytest.mark.parametrize("length", [1000, 2_500_000])
@pytest.mark.parametrize(
    "fault",
    [
        *("throttle", "too many", "internal", "gateway", "error in a 200", "reset", "stall"),
        *("short body", "lost reply", "expired", "conflict", "kms throttle"),
        pytest.param("garbled", marks=pytest.mark.skipif(not MINIO, reason="moto checks nothing")),
    ],
)
@pytest.mark.sampled
def test_a_run_gets_through_when_each_kind_of_request_first_fails(s3, s3_endpoint, fault, length):
    seen = Counter()

    def choose(request):
        path, _, query = request.path.partition("?")
        kind = request.command, path, query.partition("=")[0], request.headers["If-None-Match"]
        seen[kind] += 1
        can_hide_an_error = request.command == "POST" and "uploadId" in query
        if fault == "error in a 200" and not can_hide_an_error:
            return None
        if fault == "conflict" and not request.headers["If-None-Match"]:
            return None
        return fault if seen[kind] == 1 and (fault != "stall" or len(seen) % 4 == 0) else None

    with flaky_proxy(s3_endpoint, choose) as endpoint:
        config = {"read_timeout": 0.5} if fault == "stall" else {}
        options = s3.options | {"endpoint_url": endpoint, "config_kwargs": config}
        manager, box = counting(s3.url, length, storage_options=options, keep=Keep(last=2))
        streams = random.getstate()
        for box["value"] in range(3):
            manager.save(box["value"])
        assert random.getstate() == streams
        box["payload"].zero_()
        assert manager.rollback(1) == 2
        assert box["value"] == 1
        assert numbers(manager) == [1]
    assert torch.equal(box["payload"], torch.arange(float(length)))


def test_retries_back_off_with_jitter_and_end_in_time(s3, s3_endpoint, pauses):
    with flaky_proxy(s3_endpoint, lambda request: "throttle") as endpoint:
        folder = open_folder(s3.url, s3.options | {"endpoint_url": endpoint})
        with pytest.raises(StorageError, match="SlowDown"):
            folder.sizes()
    assert pauses[0] <= 0.2 < 2.5 <= pauses[-1] <= 5
    assert len(set(pauses)) == len(pauses)
    assert 60 <= sum(pauses) <= 66


def test_a_mistyped_endpoint_is_named_at_once_and_waited_for_once(
    s3, pauses, caplog, monkeypatch, tmp_path
):
    with socket.socket() as unheard:  # bound, and not listening
        unheard.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        config = {"directory": s3.url, "storage_options": s3.options | {"endpoint_url": endpoint}}
        (tmp_path / "run.json").write_text(json.dumps(config))
        warned_after = []
        monkeypatch.setattr(caplog.handler, "emit", lambda _: warned_after.append(sum(pauses)))
        result = CliRunner().invoke(main, ["ls", str(tmp_path / "run.json")])
    warning, error = result.stderr.splitlines()
    assert endpoint in warning
    assert warning.endswith("[waiting-for-store]")
    assert "endpoint_url" in error
    assert warned_after[0] < 3
    assert 60 <= sum(pauses) <= 66


@pytest.mark.parametrize("is_used", [False, True])
def test_a_job_that_starts_while_its_mirror_restarts_waits_for_it(
    s3, tmp_path, pauses, monkeypatch, caplog, is_used
):
    keywords = {"mirror": s3.url, "storage_options": s3.options}
    write_run(tmp_path / "stale", [0], **keywords)
    with counting(tmp_path / "other", **keywords)[0] as other:
        path = other.save(other.resume())
    manager, _ = counting(tmp_path / "stale", **keywords)
    if is_used:
        manager.checkpoints()
    connect = urllib3.connection.HTTPConnection.request

    def refuse_for_10_s(*arguments, **options):
        if sum(pauses) < 10:
            raise urllib3.exceptions.NewConnectionError(None, "Connection refused")
        return connect(*arguments, **options)

    monkeypatch.setattr(urllib3.connection.HTTPConnection, "request", refuse_for_10_s)
    assert manager.resume() == 2
    manager.close()
    pauses.clear()
    add_metrics(f"{s3.url}/{os.path.basename(path)}", {"fid": 1}, storage_options=s3.options)
    assert codes(caplog) == ["waiting-for-store"] * 2


def test_expired_credentials_are_read_again(s3, s3_endpoint, tmp_path, monkeypatch):
    def rotate(key):
        text = f"[job]\naws_access_key_id = {key}\naws_secret_access_key = {SECRET}\n"
        (tmp_path / "credentials").write_text(text)

    def choose(request):
        return "expired" if "stale-key" in request.headers["Authorization"] else None

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    with flaky_proxy(s3_endpoint, choose) as endpoint:
        rotate("stale-key")
        folder = open_folder(s3.url, {"endpoint_url": endpoint, "profile": "job"})
        with pytest.raises(StorageError, match="Use credentials that renew"):
            folder.sizes()
        rotate(KEY)
        put_bytes(folder, "a", b"1")
        assert folder.sizes() == {"a": 1}


@pytest.mark.parametrize("size", [10, 9 << 20])
def test_a_store_without_conditional_writes_still_refuses_a_taken_name(s3, s3_endpoint, size):
    def choose(request):
        return "unsupported" if request.headers["If-None-Match"] else None

    with flaky_proxy(s3_endpoint, choose) as endpoint:
        folder = open_folder(s3.url, s3.options | {"endpoint_url": endpoint})
        put_bytes(folder, "a", bytes(size), replace=False)
        with pytest.raises(ConflictError):
            put_bytes(folder, "a", b"x" * size, replace=False)
        assert get_bytes(folder, "a") == bytes(size)


@pytest.mark.parametrize("token", ["hunter2-token", "hunter2-token\nbroken"])
def test_credentials_reach_no_error_log_or_file(s3, s3_endpoint, tmp_path, caplog, token):
    caplog.set_level(logging.DEBUG, "ckptmgr")
    with flaky_proxy(s3_endpoint, lambda request: "internal") as endpoint:  # it quotes the headers
        options = {
            "endpoint_url": endpoint,
            "key": "hunter2-key",
            "secret": "hunter2",
            "token": token,
        }
        keywords = {"mirror": s3.url, "storage_options": options}
        manager, _ = counting(tmp_path, args=keywords, **keywords)
        manager.save(0)
        with pytest.raises(StorageError) as caught:
            manager.close()
    assert "mirror-behind" in codes(caplog)
    assert "hunter2" not in caplog.text + "".join(traceback.format_exception(caught.value))
    assert b"hunter2" not in (tmp_path / "checkpoint-0.pth").read_bytes()
