"""s3fs's options, and compatible stores that refuse some of what AWS takes."""

import json
import random
import uuid

import pytest
from botocore.loaders import JSONFileLoader

from ckptmgr import CheckpointError, ConflictError, StorageError
from ckptmgr.storage import open_folder
from ckptmgr.storage.s3.objects import Version
from tests.helpers import codes, counting, get_bytes, put_bytes, write_run
from tests.s3_server import BUCKET, KMS_KEY, MINIO
from tests.storage.flaky_proxy import flaky_proxy
from tests.storage.test_shares import write_together

MIB = 1 << 20
DATA = random.Random(0).randbytes(9 * MIB)
needs_minio = pytest.mark.skipif(not MINIO, reason="moto does not check this")


def use_every_request(folder, monkeypatch):
    """Put, upload in parts and in shares, copy parts, and move in one request and in several."""
    put_bytes(folder, "small", b"data", replace=False)
    put_bytes(folder, "first", DATA, replace=False)
    put_bytes(folder, "same", DATA, replace=False)
    write_together([folder], "shared", DATA[::-1])
    folder.sweep("")
    folder.move("small", "aside")
    monkeypatch.setattr("ckptmgr.storage.s3.folder._COPY_PART_BYTES", 5 * MIB)
    folder.move("first", "aside")
    return {"aside/small": b"data", "aside/first": DATA, "same": DATA, "shared": DATA[::-1]}


@needs_minio
def test_every_object_gets_the_additional_arguments(s3, s3_client, monkeypatch):
    extras = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": KMS_KEY, "acl": "private"}
    extras |= {"StorageClass": "REDUCED_REDUNDANCY", "Tagging": "team=a", "Metadata": {"by": "b"}}
    folder = open_folder(s3.url, s3.options | {"s3_additional_kwargs": extras})
    for name, data in use_every_request(folder, monkeypatch).items():
        head = s3_client.head_object(**folder.object(name).address)
        tags = s3_client.get_object_tagging(**folder.object(name).address)["TagSet"]
        assert head["SSEKMSKeyId"].endswith(KMS_KEY)
        assert head["StorageClass"] == "REDUCED_REDUNDANCY"
        assert head["Metadata"]["by"] == "b"
        assert tags == [{"Key": "team", "Value": "a"}]
        assert get_bytes(folder, name) == data


def test_the_requester_pays_for_every_request(s3, s3_endpoint, monkeypatch):
    payers = set()

    def choose(request):
        payers.add(request.headers["x-amz-request-payer"])

    with flaky_proxy(s3_endpoint, choose) as endpoint:
        folder = open_folder(
            s3.url, s3.options | {"endpoint_url": endpoint, "requester_pays": True}
        )
        use_every_request(folder, monkeypatch)
        assert get_bytes(folder, "same") == DATA
        assert "same" in folder.sizes()
    assert payers == {"requester"}


def test_a_customers_key_goes_with_both_ends_of_a_copy_and_into_no_error(s3, s3_endpoint):
    seen = []

    def choose(request):
        seen.append(request.headers)
        return "denied"

    extras = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "hunter2!" * 4}
    with flaky_proxy(s3_endpoint, choose) as endpoint:
        options = s3.options | {"endpoint_url": endpoint, "s3_additional_kwargs": extras}
        folder = open_folder(s3.url, options)
        with pytest.raises(StorageError) as caught, folder.client.reporting("copy", "a"):
            folder.object("b").copy_from(Version("a", "etag"), "copy_object")
    sent = seen[0]["x-amz-server-side-encryption-customer-key"]
    assert seen[0]["x-amz-copy-source-server-side-encryption-customer-key"] == sent
    assert sent not in str(caught.value)


@needs_minio
def test_anon_reads_a_public_bucket_without_credentials(s3, s3_client, s3_endpoint):
    s3_client.create_bucket(Bucket=(bucket := uuid.uuid4().hex))
    rule = {"Effect": "Allow", "Principal": "*", "Action": ["s3:ListBucket", "s3:GetObject"]}
    rule["Resource"] = [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"]
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    s3_client.put_bucket_policy(Bucket=bucket, Policy=policy)
    write_run(url := f"s3://{bucket}/run", [0], storage_options=s3.options)
    options = {"endpoint_url": s3_endpoint, "anon": "false"}
    with pytest.raises(StorageError, match="or anon for a public bucket"):
        counting(url, storage_options=options)[0].resume()
    assert counting(url, storage_options=options | {"anon": True})[0].resume() == 1


@pytest.mark.parametrize(("use_ssl", "scheme"), [(None, "https:"), (False, "http:")])
def test_use_ssl_chooses_the_scheme(use_ssl, scheme):
    folder = open_folder(f"s3://{BUCKET}", {"key": "dummy", "secret": "dummy", "use_ssl": use_ssl})
    assert folder.client.boto.meta.endpoint_url.startswith(scheme)  # which sends no request


def test_a_later_client_has_its_own_credentials_and_parses_no_api_description(monkeypatch):
    def signed_url(key):
        options = {"key": key, "secret": "dummy", "endpoint_url": "http://127.0.0.1:1"}
        client = open_folder(f"s3://{BUCKET}", options).client.boto
        return client.generate_presigned_url("list_buckets")  # which sends no request

    assert "first-key" in signed_url("first-key")
    monkeypatch.delattr(JSONFileLoader, "load_file")
    assert "second-key" in signed_url("second-key")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"s3_additional_kwargs": {"SSEKMSKey": "a"}}, "Did you mean SSEKMSKeyId"),
        ({"s3_additional_kwargs": {"ChecksumAlgorithm": "SHA256"}}, "Remove ChecksumAlgorithm"),
        ({"s3_additional_kwargs": "ACL=private"}, "must be a dict"),
        ({"anon": "perhaps"}, "must be true or false"),
    ],
)
def test_a_bad_option_is_refused(s3, options, message):
    with pytest.raises(CheckpointError, match=message):
        put_bytes(open_folder(s3.url, s3.options | options), "a", b"1")


@pytest.mark.parametrize("refusal", ["unsupported", "invalid", "bad signature"])
@pytest.mark.parametrize(
    ("header", "feature"),
    [("x-amz-checksum-", "checksum headers"), ("x-amz-copy-source-if-", "conditional copies")],
)
def test_a_refused_feature_is_dropped_for_good_with_one_warning(
    s3, s3_endpoint, monkeypatch, caplog, header, feature, refusal
):
    refused = []

    def choose(request):
        if any(name.lower().startswith(header) for name in request.headers):
            refused.append(request.path)
            return refusal
        return None

    with flaky_proxy(s3_endpoint, choose) as endpoint:
        options = s3.options | {"endpoint_url": endpoint}
        folder = open_folder(s3.url, options)
        put_bytes(folder, "zeros", bytes(len(DATA)))
        files = use_every_request(folder, monkeypatch)
        put_bytes(open_folder(s3.url, options), "later", b"data")
        assert {name: get_bytes(folder, name) for name in files} == files
    assert len(refused) == 1
    assert len(caplog.messages) == 1
    assert set(codes(caplog)) == {"store-lacks-feature"}
    assert feature in caplog.text


def test_a_store_that_refuses_checksums_keeps_its_conditional_writes(s3, s3_endpoint, caplog):
    def choose(request):
        return "unsupported" if request.headers["x-amz-checksum-crc32"] else None

    with flaky_proxy(s3_endpoint, choose) as endpoint:
        folder = open_folder(s3.url, s3.options | {"endpoint_url": endpoint})
        put_bytes(folder, "a", b"first", replace=False)
        with pytest.raises(ConflictError):
            put_bytes(folder, "a", b"second", replace=False)
    assert "conditional" not in caplog.text


def test_a_failure_that_has_another_cause_drops_no_feature(s3, s3_endpoint, caplog):
    faults, checksums = ["invalid", "invalid"], []

    def choose(request):
        if request.command == "PUT":
            checksums.append(bool(request.headers["x-amz-checksum-crc32"]))
        return faults.pop() if faults else None

    with flaky_proxy(s3_endpoint, choose) as endpoint:
        folder = open_folder(s3.url, s3.options | {"endpoint_url": endpoint})
        with pytest.raises(StorageError, match="InvalidArgument"):
            put_bytes(folder, "a", b"1")
        put_bytes(folder, "a", b"1")
    assert checksums == [True, False, True]
    assert caplog.messages == []
