"""A boto3 client from `storage_options`, and what its errors mean."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    EndpointConnectionError,
    NoCredentialsError,
)

from ckptmgr.errors import CheckpointError, StorageError
from ckptmgr.storage.base import reporting

OPTIONS = ("endpoint_url", "key", "secret", "token", "profile", "client_kwargs", "config_kwargs")

_CHECK_ACCESS = (
    "Check the credentials, and that they allow s3:ListBucket, s3:GetObject, s3:PutObject, "
    "s3:DeleteObject and s3:AbortMultipartUpload."
)
_ADVICE = {
    "NoSuchBucket": "Create the bucket, or correct its name or the endpoint.",
    "403": _CHECK_ACCESS,
    "AccessDenied": _CHECK_ACCESS,
    "InvalidAccessKeyId": _CHECK_ACCESS,
    "SignatureDoesNotMatch": _CHECK_ACCESS,
    "PreconditionFailed": "The file was replaced while it was being read; try again.",
    NoCredentialsError.__name__: "Set AWS's usual variables, or key and secret in storage_options.",
    EndpointConnectionError.__name__: "Check the network, and endpoint_url in storage_options.",
}


def check_options(options: Mapping[str, Any]) -> None:
    """Refuse options that would otherwise be ignored."""
    if unknown := sorted(set(options) - set(OPTIONS)):
        raise CheckpointError(
            f"S3 has no storage_options called {', '.join(unknown)}. Use {', '.join(OPTIONS)}."
        )


def connect(options: Mapping[str, Any], connections: int) -> Any:
    """Return a client of our own, so that no global session or `s3` protocol is touched."""
    session = boto3.Session(
        aws_access_key_id=options.get("key"),
        aws_secret_access_key=options.get("secret"),
        aws_session_token=options.get("token"),
        profile_name=options.get("profile"),
    )
    arguments = {"endpoint_url": options.get("endpoint_url"), **options.get("client_kwargs", {})}
    endpoint = (
        arguments["endpoint_url"]
        or os.environ.get("AWS_ENDPOINT_URL_S3")
        or os.environ.get("AWS_ENDPOINT_URL", "https:")
    )
    overrides = dict(options.get("config_kwargs", {}))
    # TLS and our CRC-32 protect the payload, so hashing it again for the signature is waste.
    s3 = {"payload_signing_enabled": not endpoint.startswith("https:"), **overrides.pop("s3", {})}
    config = Config(
        max_pool_connections=connections,
        retries={"mode": "standard", "total_max_attempts": 6},
        # boto3's own checksums use a framing that some compatible stores keep inside the object.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        tcp_keepalive=True,
        s3=s3,
    )
    return session.client("s3", config=config.merge(Config(**overrides)), **arguments)


def code_of(error: Exception) -> str:
    """Return S3's name for an error, or else the name of its class."""
    if isinstance(error, ClientError):
        return str(error.response.get("Error", {}).get("Code"))
    return type(error).__name__


@contextmanager
def reporting_s3(action: str, location: str) -> Iterator[None]:
    """Like `reporting`, with advice for the usual mistakes."""
    with reporting(action, location):
        try:
            yield
        except (ClientError, BotoCoreError) as error:
            advice = _ADVICE.get(code_of(error), "")
            message = f"Cannot {action} {location}: {str(error).rstrip('.')}. {advice}"
            raise StorageError(message.strip()) from error
