"""Requests to S3: retries, features that a store may lack, and what errors mean."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from time import monotonic, sleep
from typing import Any, TypeVar

from botocore import exceptions
from botocore.client import BaseClient
from botocore.exceptions import BotoCoreError, ClientError
from botocore.parsers import ResponseParserError

from ckptmgr.errors import CheckpointError, StorageError
from ckptmgr.logs import warn
from ckptmgr.secrets import without_secrets
from ckptmgr.storage.base import UNREACHABLE, may_retry, reporting
from ckptmgr.storage.s3.options import Options, check_options, connect, secrets_in

T = TypeVar("T")
Reply = dict[str, Any]
"""What boto3 returns, whose fields differ by request."""

S3_ERRORS = (ClientError, BotoCoreError, ResponseParserError, ConnectionError)

RETRY_FOR_S = 60.0
_WARN_AFTER_S = 1.0
_FIRST_PAUSE_S = 0.2
_LONGEST_PAUSE_S = 5.0
_EXPIRED = {"ExpiredToken", "TokenRefreshRequired", "InvalidToken"}
_PASSING = {"SlowDown", "RequestTimeout", "IncompleteBody", "OperationAborted", "InternalError"}
_PASSING |= {"BadDigest", "XAmzContentChecksumMismatch", "XAmzContentSHA256Mismatch"}
_PASSING |= {"ConditionalRequestConflict", "ThrottlingException", "KMS.ThrottlingException"}
_BROKEN_LINE = (
    ConnectionError,
    ResponseParserError,
    exceptions.ConnectionError,
    exceptions.IncompleteReadError,
    exceptions.CredentialRetrievalError,
)
_jitter = random.SystemRandom()  # the global stream belongs to training

_CHECK_ACCESS = (
    "Check the credentials, and that they allow s3:ListBucket, s3:GetObject, s3:PutObject, "
    "s3:DeleteObject and s3:AbortMultipartUpload, and kms:GenerateDataKey and kms:Decrypt "
    "on a bucket with a KMS key."
)
_CHECK_ENDPOINT = "Check the network, and endpoint_url in storage_options."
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
    "EndpointConnectionError": _CHECK_ENDPOINT,
    "ConnectTimeoutError": _CHECK_ENDPOINT,
}


class Feature(Enum):
    """Something that AWS has and a compatible store may refuse. The value goes in a warning."""

    CHECKSUMS = "checksum headers, so uploads go without them. Reads still verify each tensor"
    CONDITIONAL_COPIES = "conditional copies, so parts and files are copied without the condition"
    CONDITIONAL_WRITES = (
        "conditional writes, so two jobs that commit the same file at once may both succeed"
    )


_refused: set[tuple[str, str, Feature]] = set()  # by endpoint and folder, for this process


class Client:
    """Makes the requests for the folder at `url`."""

    def __init__(self, url: str, options: Options, connections: int) -> None:
        check_options(options)
        self._url = url
        self._options = options
        self._connections = connections
        self._boto: BaseClient | None = None
        self._lock = threading.Lock()
        self._has_warned = False  # of the outage that is going on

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
        first_failure: float | None = None
        has_renewed = False
        pause_s = _FIRST_PAUSE_S
        while True:
            try:
                result = attempt(self.boto)
            except S3_ERRORS as error:
                # A reply to HEAD has no body to name the error in.
                if code_of(error) in {*_EXPIRED, "400"} and not has_renewed:
                    self._boto = None  # a new one reads the credentials again
                    has_renewed = True
                    continue
                if first_failure is None:
                    first_failure = monotonic()
                waited_s = monotonic() - first_failure
                if not _may_pass(error) or waited_s >= RETRY_FOR_S or not may_retry.get():
                    raise
                if waited_s >= _WARN_AFTER_S or isinstance(error, exceptions.ConnectTimeoutError):
                    self._warn_of_wait(error)
            else:
                self._has_warned = False
                return result
            sleep(_jitter.uniform(pause_s / 2, pause_s))
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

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
        with self._lock:  # of several threads, one warns
            is_news = key not in _refused
            _refused.add(key)
        if is_news:
            warn("store-lacks-feature", f"The store of {self._url} refuses {feature.value}.")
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
                message = f"Cannot {action} {location}: {self._explain(error)}"
                errno = UNREACHABLE if isinstance(error, exceptions.ConnectionError) else None
                raise StorageError(message, errno) from None

    def _explain(self, error: Exception) -> str:
        # A store or a header check may quote a credential.
        reason = without_secrets(str(error).rstrip("."), secrets_in(self._options))
        advice = _ADVICE.get(code_of(error), "")
        return f"{reason}. {advice}".strip()

    def _warn_of_wait(self, error: Exception) -> None:
        with self._lock:
            is_news = not self._has_warned
            self._has_warned = True
        if is_news:
            warn(
                "waiting-for-store",
                f"Waiting up to {RETRY_FOR_S:.0f} s for {self._url}: {self._explain(error)}",
            )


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


def _may_pass(error: Exception) -> bool:
    if isinstance(error, ClientError):
        return code_of(error) in _PASSING or _status_of(error) in (408, 429, 500, 502, 503, 504)
    if isinstance(error, exceptions.HTTPClientError):
        # It wraps a ValueError if a header cannot be sent, such as a token with a line break.
        return type(error.kwargs.get("error")) is not ValueError
    return isinstance(error, _BROKEN_LINE)


def _may_be_refusal(error: ClientError, feature: Feature) -> bool:
    code = code_of(error)
    status = _status_of(error)
    if status == 501 or code == "NotImplemented":
        return True
    if feature is Feature.CONDITIONAL_WRITES:  # this feature is too important to drop on a guess
        return False
    # Some stores answer a header that they do not know with a complaint about the signature.
    return code == "SignatureDoesNotMatch" or (status == 400 and code not in _PASSING | _EXPIRED)
