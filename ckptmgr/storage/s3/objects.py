"""One object in a bucket: its headers, and ranged reads of one version of it."""

from contextlib import closing
from typing import NamedTuple

from botocore.client import BaseClient
from botocore.exceptions import ClientError

from ckptmgr.storage.base import MIB, missing
from ckptmgr.storage.s3.client import Client, Feature, Reply, code_of


class Version(NamedTuple):
    """One version of an object in the bucket, and the upload that made it, if that was ours."""

    key: str
    etag: str
    upload_id: str = ""


class S3Object(NamedTuple):
    """A key, which may or may not exist."""

    client: Client
    bucket: str
    key: str

    @property
    def address(self) -> dict[str, str]:
        """The arguments that name it to boto3."""
        return {"Bucket": self.bucket, "Key": self.key}

    @property
    def url(self) -> str:
        """Its URL."""
        return f"s3://{self.bucket}/{self.key}"

    def head(self) -> Reply | None:
        """Return its headers, or None if it is not there."""
        try:
            return self.client.call("head_object", **self.address)
        except ClientError as error:
            if code_of(error) in ("404", "NoSuchKey"):
                return None
            raise

    def copy_from(self, source: Version, operation: str, **arguments: object) -> Reply:
        """Make a request that copies one version of an object in the same bucket to this key."""
        arguments |= {**self.address, "CopySource": {"Bucket": self.bucket, "Key": source.key}}

        def copy(on_condition: bool) -> Reply:
            condition = {"CopySourceIfMatch": source.etag} if on_condition else {}
            return self.client.call(operation, **arguments, **condition)

        return self.client.trying(Feature.CONDITIONAL_COPIES, copy)


class S3Reader:
    """Reads the version of an object that `head` describes."""

    def __init__(self, source: S3Object, head: Reply) -> None:
        self._source = source
        self._etag = head["ETag"]
        self.size = int(head["ContentLength"])

    def read_into(self, view: memoryview, offset: int) -> None:
        source = self._source
        end = offset + len(view)

        def read_the_rest(boto: BaseClient) -> None:
            nonlocal view
            if not view:
                return
            wanted = f"bytes={end - len(view)}-{end - 1}"
            reply = boto.get_object(**source.address, Range=wanted, IfMatch=self._etag)
            with closing(reply["Body"]) as body:
                while view:
                    data = body.read(min(len(view), MIB))
                    if not data:
                        raise ConnectionError(f"the reply ended {len(view)} bytes early")
                    view[: len(data)] = data
                    view = view[len(data) :]

        with source.client.reporting("read", source.url):
            try:
                source.client.retry(read_the_rest)
            except ClientError as error:
                if code_of(error) != "NoSuchKey":
                    raise
                raise missing(source.url) from None  # it was pruned while it was open
