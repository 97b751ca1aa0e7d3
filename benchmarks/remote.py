"""The trials against MinIO on loopback."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import boto3
import torch
from botocore.config import Config
from s3torchconnector import S3Checkpoint, S3ClientConfig

from benchmarks import workloads
from benchmarks.contenders import CHUNK, OURS, fill
from benchmarks.measure import rounds
from benchmarks.proxy import proxy
from tests.s3_server import BUCKET, KEY, MINIO, SECRET, client_for, s3_server

SIGNED = "ckptmgr, signed payload"
UPLOAD_FILE = "torch.save + upload_file"
BARE = "limit: bare upload_part"
ONE = "one connection"
UNSIGNED = {"s3": {"payload_signing_enabled": False}}
SAMPLE_BYTES = 64 << 20


@contextmanager
def minio(root):
    assert MINIO, "The S3 trials need MinIO."
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=SECRET)
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_DEFAULT_REGION="us-east-1")
    (root / "minio").mkdir(exist_ok=True)
    with s3_server(root / "minio") as endpoint:
        yield endpoint
        empty(endpoint)
        client_for(endpoint).delete_bucket(Bucket=BUCKET)


def empty(endpoint):
    client = client_for(endpoint)
    for item in client.list_objects_v2(Bucket=BUCKET).get("Contents", ()):
        client.delete_object(Bucket=BUCKET, Key=item["Key"])


def manager(state, endpoint, config=UNSIGNED, **policy):
    options = {"endpoint_url": endpoint, "config_kwargs": config}
    return state.manager(f"s3://{BUCKET}/run", storage_options=options, **policy)


def bare_client(endpoint):
    checksums = {"request_checksum_calculation": "when_required"}
    config = Config(max_pool_connections=16, **checksums, **UNSIGNED)
    return boto3.client("s3", endpoint_url=endpoint, config=config)


def bare_upload(endpoint, size):
    client = bare_client(endpoint)
    part = os.urandom(1 << 16) * (CHUNK >> 16)
    target = {"Bucket": BUCKET, "Key": "bare"}
    target["UploadId"] = client.create_multipart_upload(**target)["UploadId"]

    def send(number):
        reply = client.upload_part(**target, PartNumber=number, Body=part)
        return {"PartNumber": number, "ETag": reply["ETag"]}

    with ThreadPoolExecutor(16) as pool:
        parts = list(pool.map(send, range(1, -(-size // CHUNK) + 1)))
    client.complete_multipart_upload(**target, MultipartUpload={"Parts": parts})


def s3(results, root, repeats):
    state = workloads.gpt2()
    file = root / "staged.pth"

    def upload():
        torch.save(state.tensors(), file)
        boto3.client("s3", endpoint_url=endpoint).upload_file(str(file), BUCKET, "file")
        file.unlink()

    def download():
        boto3.client("s3", endpoint_url=endpoint).download_file(BUCKET, "file", str(file))
        fill(state, torch.load(file, mmap=True))
        file.unlink()

    def connector():
        config = S3ClientConfig(force_path_style=True)
        return S3Checkpoint("us-east-1", endpoint=endpoint, s3client_config=config)

    def connector_save():
        with connector().writer(f"s3://{BUCKET}/file") as writer:
            torch.save(state.tensors(), writer)

    def connector_load():
        with connector().reader(f"s3://{BUCKET}/file") as reader:
            fill(state, torch.load(reader))

    contenders = {
        OURS: (
            lambda: manager(state, endpoint).save(0),
            lambda: manager(state, endpoint).resume(0),
        ),
        SIGNED: (lambda: manager(state, endpoint, config={}).save(0), None),
        UPLOAD_FILE: (upload, download),
        "s3torchconnector": (connector_save, connector_load),
        BARE: (lambda: bare_upload(endpoint, state.size), None),
    }
    with minio(root) as endpoint:
        for name, (save, load) in rounds(contenders, repeats):
            with results.timing("S3 save, 2 GB", name):
                save()
            if load:
                with results.timing("S3 load, 2 GB", name):
                    load()
            empty(endpoint)


def far_s3(results, root, repeats):
    state = workloads.gpt2()
    sample = os.urandom(SAMPLE_BYTES)
    results.add("sizes", "2 GB", bytes=state.size)
    with minio(root) as near, proxy(near, 0.030, 20e6) as (endpoint, _):
        client = bare_client(endpoint)
        target = {"Bucket": BUCKET, "Key": "sample"}
        for _ in range(repeats):
            with results.timing("Far S3 save", f"{ONE}, 64 MiB"):
                client.put_object(**target, Body=sample)
            with results.timing("Far S3 save", f"{OURS}, 2 GB"):
                manager(state, endpoint).save(0)
            with results.timing("Far S3 load", f"{ONE}, 64 MiB"):
                client.get_object(**target)["Body"].read()
            with results.timing("Far S3 load", f"{OURS}, 2 GB"):
                manager(state, endpoint).resume(0)
            empty(near)


def frozen(results, root, repeats):
    state = workloads.lora()
    with minio(root) as near, proxy(near) as (endpoint, sent):
        saver = manager(state, endpoint, keep={"last": 1})
        for number in range(repeats + 1):
            state.change()
            before = sent.value
            name = f"{OURS}, {'later saves' if number else 'first save'}"
            with results.timing("S3 save, 2 GB that is 99% frozen", name):
                saver.save(number)
            results.add("S3 save, 2 GB that is 99% frozen", name, sent=sent.value - before)
