"""Fails the Nth storage call of each operation, for every N."""

import errno
import itertools
import threading
from contextlib import suppress

import pytest
from botocore.client import BaseClient
from botocore.exceptions import ConnectionClosedError

from ckptmgr import Keep, StorageError, list_checkpoints
from ckptmgr.storage.s3 import client
from tests.helpers import counting
from tests.trials import SOAK, figure
from tests.trials.syscalls import intercept

pytestmark = pytest.mark.slow


class Fault:
    """Once armed, fails call N: once, for good, or once after the call has taken effect."""

    def __init__(self, manner, error):
        self.manner, self.error, self.lock = manner, error, threading.Lock()
        self.arm(None)

    def arm(self, nth):
        self.nth, self.calls, self.fired = nth, 0, False

    def __call__(self, name, call, *arguments):
        with self.lock:
            self.calls += 1
            later = self.manner == "for good" and self.fired
            hit = later or self.calls == self.nth
            self.fired |= hit
        if not hit:
            return call()
        if self.manner == "after the effect" and name not in ("open", "scandir"):
            call()
        raise self.error()


@pytest.fixture(params=["once", "for good", "after the effect"])
def manner(request):
    return request.param


@pytest.fixture(params=["local", "s3"])
def rig(request, tmp_path, monkeypatch, manner, no_retries):
    if request.param == "local":
        fault = Fault(manner, lambda: OSError(errno.EIO, "Input/output error"))
        intercept(monkeypatch, fault)
        return fault, str(tmp_path), {}
    place = request.getfixturevalue("s3")
    fault, real = (
        Fault(manner, lambda: ConnectionClosedError(endpoint_url="")),
        BaseClient._make_api_call,
    )
    monkeypatch.setattr(BaseClient, "_make_api_call", lambda *a: fault(a[1], lambda: real(*a)))
    shared = client.connect(place.options, 20)  # making one takes longer than a trial
    monkeypatch.setattr(client, "connect", lambda *arguments: shared)
    return fault, *place


def save(manager, box, number):
    box["value"] = number
    manager.save(number)
    manager.wait()


# What is done to a run at N=2, and where it stands if that succeeds.
OPERATIONS = {
    "save and prune": (lambda manager, box: save(manager, box, 3), 3),
    "multipart save": (lambda manager, box: save(manager, box, 3), 3),
    "mirror": (lambda manager, box: save(manager, box, 3), 3),
    "rollback": (lambda manager, box: manager.rollback(0), 0),
    "resume": (lambda manager, box: manager.resume(), 2),
    "resume with a mirror": (lambda manager, box: (manager.resume(), manager.wait()), 2),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_run_survives(rig, tmp_path, manner, name):
    (fault, root, options), (operate, goal) = rig, OPERATIONS[name]
    if options and name in ("rollback", "multipart save") and manner != "once" and not SOAK:
        pytest.skip("runs under make soak")
    keep = Keep(last=3 if name == "rollback" else 1)
    length = 2_200_000 if name == "multipart save" else 10

    def job(nth, disk="disk"):
        places = {"directory": f"{root}/{nth}"}
        if "mirror" in name:
            places = {"directory": tmp_path / f"{disk}-{nth}", "mirror": f"{root}/{nth}"}
        return counting(**places, length=length, storage_options=options, keep=keep)

    for nth in itertools.count(1):
        manager, box = job(nth)
        for number in range(3 - keep.last, 3):
            save(manager, box, number)
        allowed = set(range(min(2, goal), max(2, goal) + 1))
        fault.arm(nth)
        with suppress(StorageError):
            operate(manager, box)
            allowed = {goal}
        fired = fault.fired
        fault.arm(None)

        newcomer, found = job(nth, "empty disk")
        assert newcomer.resume() - 1 == found["value"] in allowed, nth
        if name == "rollback":
            manager.rollback(0)
        save(manager, box, 4)
        assert list_checkpoints(f"{root}/{nth}", storage_options=options)[-1].number == 4
        if not fired:
            break
    assert nth > 3
    figure(f"failed calls: {nth - 1} ({name}, {manner}, {'S3' if options else 'local'})")
