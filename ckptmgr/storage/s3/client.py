"""Requests to S3: retries, features that a store may lack, and what errors mean."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from itertools import count
from time import monotonic, sleep
from typing import Any, TypeVar

from botocore import exceptions
from botocore.client import BaseClient
from botocore.exceptions import BotoCoreError, ClientError
from botocore.parsers import ResponseParserError

from ckptmgr.errors import CheckpointError, StorageError
from ckptmgr.logs import log
from ckptmgr.secrets import MASK
from ckptmgr.storage.base import reporting
from ckptmgr.storage.s3.options import Options, check_options, connect, secrets_in

T = TypeVar("T")
Reply = dict[str, Any]
"""What boto3 returns, whose fields differ by request."""

S3_ERRORS = (ClientError, BotoCoreError, ResponseParserError, ConnectionError)

RETRY_FOR_S = 60.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 5.0
_ATTEMPTS_TO_FIND = 5  # for an endpoint that has never answered, and so is probably mistyped
_EXPIRED = {"ExpiredToken", "TokenRefreshRequired", "InvalidToken"}
_PASSING = {"SlowDown", "RequestTimeout", "IncompleteBody", "OperationAborted", "InternalError"}
_PASSING |= {"BadDigest", "XAmzContentChecksumMismatch", "XAmzContentSHA256Mismatch"}
_PASSING |= {"ConditionalRequestConflict", "ThrottlingException", "KMS.ThrottlingException"}
_BROKEN_LINE = (
    ConnectionError,
    ResponseParserError,
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.CredentialRetrievalError,
)
_jitter = random.SystemRandom()  # the global stream belongs to training

_CHECK_ACCESS = (
    "Check the credentials, and that they allow s3:ListBucket, s3:GetObject, s3:PutObject, "
    "s3:DeleteObject and s3:AbortMultipartUpload, and kms:GenerateDataKey and kms:Decrypt "
    "on a bucket with a KMS key."
)
_ADVICE = {
    "NoSuchBucket": "Create the bucket, or correct its name or the endpoint.",
    "NoSuchUpload": (
        'The upload was aborted, or is elsewhere: with write_on="all", all ranks must share the '
        "folder and the endpoint."
    ),
    "403": _CHECK_ACCESS,
    "AccessDenied": _CHECK_ACCESS,
    "InvalidAccessKeyId": _CHECK_ACCESS,
    "SignatureDoesNotMatch": _CHECK_ACCESS,
    "ExpiredToken": "Use credentials that renew: a role, or a profile whose file is refreshed.",
    "PreconditionFailed": "The file was replaced while it was being read; try again.",
    "NoCredentialsError": (
        "Set AWS's usual variables, or key and secret in storage_options, or anon for a public "
        "bucket."
    ),
    "EndpointConnectionError": "Check the network, and endpoint_url in storage_options.",
}


class Feature(Enum):
    """Something that AWS has and a compatible store may refuse. The value goes in a warning."""

    CHECKSUMS = "checksum headers, so uploads go without them. Reads still verify each tensor"
    CONDITIONAL_COPIES = "conditional copies, so parts and files are copied without the condition"
    CONDITIONAL_WRITES = (
        "conditional writes, so two jobs that commit the same file at once may both succeed"
    )


_refused: dict[tuple[str, str, Feature], object] = {}  # by endpoint and folder, for this process


class Client:
    """Makes the requests for the folder at `url`."""

    def __init__(self, url: str, options: Options, connections: int) -> None:
        check_options(options)
        self._url, self._options, self._connections = url, options, connections
        self._boto: BaseClient | None = None
        self._lock = threading.Lock()
        self._has_answered = False

    @property
    def boto(self) -> BaseClient:
        """The client itself, made on first use: most ranks never need one."""
        with self._lock:
            if self._boto is None:
                self._boto = connect(self._options, self._connections)
            return self._boto

    def call(self, operation: str, **arguments: object) -> Reply:
        """Make one request, with retries."""
        return self.retry(lambda boto: dict(getattr(boto, operation)(**arguments)))

    def retry(self, attempt: Callable[[BaseClient], T]) -> T:
        """Repeat `attempt` on a boto3 client, with backoff and jitter, while its fault may pass."""
        deadline, renewed = None, False
        for failures in count(1):
            try:
                result = attempt(self.boto)
            except S3_ERRORS as error:
                # A reply to HEAD has no body to name the error in.
                if code_of(error) in {*_EXPIRED, "400"} and not renewed:
                    self._boto, renewed = None, True  # a new one reads the credentials again
                    continue
                deadline = deadline or monotonic() + RETRY_FOR_S
                if not self._may_pass(error, failures) or monotonic() >= deadline:
                    raise
            else:
                self._has_answered = True
                return result
            longest = min(_FIRST_PAUSE_S * 2 ** min(failures, 20), _LONGEST_PAUSE_S)
            sleep(_jitter.uniform(longest / 2, longest))
        raise AssertionError

    def trying(self, feature: Feature, request: Callable[[bool], T]) -> T:
        """Return `request(True)`, or `request(False)` on a store that refuses the feature.

        Stores word a refusal in many ways. Only success without the feature shows that it was
        the cause, and from then on it is left out.
        """
        key = (self.boto.meta.endpoint_url, self._url, feature)
        if key in _refused:
            return request(False)
        try:
            return request(True)
        except ClientError as error:
            if not _may_be_refusal(error, feature):
                raise
        result = request(False)
        if _refused.setdefault(key, first := object()) is first:  # of several threads, one warns
            log.warning("The store of %s refuses %s.", self._url, feature.value)
        return result

    @contextmanager
    def reporting(self, action: str, location: str) -> Iterator[None]:
        """Turn an error into ours, with advice for the usual mistakes and no credentials."""
        with reporting(action, location):
            try:
                yield
            except CheckpointError:
                raise
            except Exception as error:
                reason = str(error).rstrip(".")
                for secret in secrets_in(self._options):  # a store or a header check may quote one
                    reason = reason.replace(secret, MASK)
                advice = _ADVICE.get(code_of(error), "")
                raise StorageError(
                    f"Cannot {action} {location}: {reason}. {advice}".strip()
                ) from None

    def _may_pass(self, error: Exception, failures: int) -> bool:
        if isinstance(error, ClientError):
            return code_of(error) in _PASSING or _status_of(error) in (408, 429, 500, 502, 503, 504)
        if isinstance(error, exceptions.ConnectionError) and not self._has_answered:
            return failures < _ATTEMPTS_TO_FIND
        return isinstance(error, _BROKEN_LINE) and "Invalid header" not in str(error)


def code_of(error: Exception) -> str:
    """Return S3's name for an error, or else the name of its class."""
    if isinstance(error, ClientError):
        return str(error.response.get("Error", {}).get("Code"))
    return type(error).__name__


def header_of(reply: Reply, name: str) -> str:
    """Return an HTTP header of a reply, or an empty string."""
    return str(reply.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get(name, ""))


def _status_of(error: ClientError) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


def _may_be_refusal(error: ClientError, feature: Feature) -> bool:
    code, status = code_of(error), _status_of(error)
    if status == 501 or code == "NotImplemented":
        return True
    if feature is Feature.CONDITIONAL_WRITES:  # this feature is too important to drop on a guess
        return False
    # Some stores answer a header that they do not know with a complaint about the signature.
    return code == "SignatureDoesNotMatch" or (status == 400 and code not in _PASSING | _EXPIRED)
