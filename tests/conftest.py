import gc
import logging
import os
import shutil
import signal
import uuid
from collections import Counter
from typing import NamedTuple

import pytest
import torch
from hypothesis import settings

from tests import second_device
from tests.helpers import one_read, seed_all
from tests.s3_server import BUCKET, KEY, MINIO, SECRET, client_for, s3_server
from tests.trials import SOAK

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# No test may reach a real account, whatever this machine is set up for.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
)

# The tensors are tiny, so torch's threads would only take cores from the other workers.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

# A shell starts its background jobs with Ctrl-C ignored, and some tests send one.
signal.signal(signal.SIGINT, signal.default_int_handler)


class Place(NamedTuple):
    """A folder that does not exist yet."""

    url: str
    options: dict


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        default="cpu",
        choices=["cpu", "cuda", second_device.NAME],
        help="where the state tests keep their tensors",
    )


def pytest_configure(config):
    device = config.option.device
    if device == second_device.NAME and second_device.IS_POSSIBLE:
        second_device.install()
    if device != "cpu" and torch.accelerator.is_available():
        torch.set_default_device(device)  # before any module makes its constants


def pytest_itemcollected(item):
    if "s3_endpoint" in item.fixturenames or "s3" in _parameters(item).values():
        item.add_marker("server")
    if item.get_closest_marker("soak") and not SOAK:
        item.add_marker(pytest.mark.skip(reason="runs under make soak"))


def pytest_collection_modifyitems(config, items):
    if not SOAK:
        _take_samples(items)
    if config.option.device != "cpu":
        _leave_out_host_tests(config, items)


def pytest_collection_finish():
    gc.freeze()  # or each collection would go through all the libraries that were imported


def _take_samples(items):
    """Keep every third case of each test that is marked `sampled`."""
    counts = Counter()
    for item in items:
        if item.get_closest_marker("sampled"):
            if counts[item.function] % 3:
                item.add_marker(pytest.mark.skip(reason="runs under make soak"))
            counts[item.function] += 1


def _leave_out_host_tests(config, items):
    left_out = [item for item in items if _is_for_the_host(item)]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if not _is_for_the_host(item)]
    if not torch.accelerator.is_available():
        for item in items:
            item.add_marker(pytest.mark.skip(reason="this torch has no such device"))


def _is_for_the_host(item):
    if item.get_closest_marker("host_only"):
        return True
    # A device always reads by a plan, so the two forms of a test would be the same.
    is_direct = _parameters(item).get("either_read") == "direct"
    return is_direct and one_read.mark not in item.own_markers


def _parameters(item):
    """Return the values of a parametrized test that are text."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return {name: value for name, value in parameters.items() if isinstance(value, str)}


def pytest_report_header():
    return f"S3 server: {'MinIO' if MINIO else 'moto, since MinIO was not found'}"


@pytest.fixture(autouse=True)
def _seed():
    seed_all(0)


@pytest.fixture
def caplog(caplog):
    """Captures our own log alone, since other libraries warn as they are imported."""
    caplog.handler.addFilter(ours := logging.Filter("ckptmgr"))
    yield caplog
    caplog.handler.removeFilter(ours)


@pytest.fixture(params=["direct", "planned"])
def either_read(request, monkeypatch):
    """Has a load read directly, as a lone process on the CPU does, or by a plan, as any other."""
    if request.param == "planned":
        monkeypatch.setattr("ckptmgr.loading.fetch.is_distributed", lambda: True)


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("s3")
    with s3_server(directory) as endpoint:
        yield endpoint
    shutil.rmtree(directory, ignore_errors=True)


@pytest.fixture
def s3(s3_endpoint):
    options = {"endpoint_url": s3_endpoint, "key": KEY, "secret": SECRET}
    return Place(f"s3://{BUCKET}/{uuid.uuid4().hex}/run [1]*", options)


@pytest.fixture
def no_retries(monkeypatch):
    monkeypatch.setattr("ckptmgr.storage.s3.client.RETRY_FOR_S", 0)


@pytest.fixture
def s3_client(s3_endpoint):
    return client_for(s3_endpoint)


@pytest.fixture(params=["local", "s3", "memory"])
def place(request, tmp_path):
    """Each kind of store, with characters in the path that are special to glob."""
    if request.param == "s3":
        return request.getfixturevalue("s3")
    root = tmp_path if request.param == "local" else f"memory://{uuid.uuid4().hex}"
    return Place(f"{root}/new/run [1]*", {})
