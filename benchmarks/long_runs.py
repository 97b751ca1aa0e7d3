"""What a save and a resume cost once a run has many checkpoints."""

import itertools
import shutil
import time
from contextlib import contextmanager
from unittest.mock import patch

from botocore.client import BaseClient

from benchmarks.contenders import OURS
from benchmarks.measure import rounds
from benchmarks.remote import empty, minio
from ckptmgr import CheckpointManager, Keep
from tests.s3_server import BUCKET, client_for

YOUNG = 200
OLD = 2000
POLICIES = {"keeping all": Keep(), "with milestones": Keep(last=3, every=2)}
_SAVES_PER_ROUND = 10


def save_task(policy, count):
    return f"Mirrored save at {count:,} checkpoints, {policy}"


def resume_task(count):
    return f"S3 resume at {count:,} checkpoints"


def _manager(directory, **settings):
    return CheckpointManager(directory, state={"progress": {}}, **settings)


def long_runs(results, root, repeats):
    for policy, keep in POLICIES.items():
        _mirrored_saves(results, root / policy, repeats, policy, keep)
    with minio(root) as endpoint:
        for count in (YOUNG, OLD):
            _s3_requests(results, root / "keeping all" / str(count), count, endpoint)


def _mirrored_saves(results, root, repeats, policy, keep):
    runs = {}
    period = keep.every or 1
    for count in (YOUNG, OLD):
        settings = {"keep": keep, "mirror": root / f"{count}-mirror"}
        with _manager(root / str(count), keep=keep) as manager:
            for number in range(period - 1, count * period, period):
                manager.save(number)
        shutil.copytree(root / str(count), settings["mirror"])
        manager = _manager(root / str(count), **settings)
        runs[count] = manager, itertools.count(manager.resume())
        manager.wait()
    for count, (manager, numbers) in rounds(runs, repeats):
        for number in itertools.islice(numbers, _SAVES_PER_ROUND):
            start = time.perf_counter()
            manager.save(number)
            manager.wait()
            results.add(save_task(policy, count), OURS, seconds=time.perf_counter() - start)
    for manager, _ in runs.values():
        manager.close()


def _s3_requests(results, directory, count, endpoint):
    client = client_for(endpoint)
    options = {"endpoint_url": endpoint}
    for number in range(count):
        file = directory / f"checkpoint-{number}.pth"
        client.put_object(Bucket=BUCKET, Key=f"run/{file.name}", Body=file.read_bytes())
    # These rules keep every old checkpoint, but retention must still be worked out.
    manager = _manager(f"s3://{BUCKET}/run", keep=Keep(last=3, every=1), storage_options=options)
    with _counting_requests() as resuming:
        number = manager.resume()
    with _counting_requests() as saving:
        manager.save(number)
    results.add(resume_task(count), OURS, requests=len(resuming), first_save=len(saving))
    for _ in range(count // 1000 + 1):  # a page at a time
        empty(endpoint)


@contextmanager
def _counting_requests():
    requests = []
    call = BaseClient._make_api_call
    with patch.object(
        BaseClient, "_make_api_call", lambda *a: (requests.append(a[1]), call(*a))[1]
    ):
        yield requests
