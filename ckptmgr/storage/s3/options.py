"""Turns `storage_options`, spelt as for s3fs, into a boto3 client."""

import base64
import os
from collections.abc import Mapping
from difflib import get_close_matches
from functools import cache, partial
from typing import Any

import boto3
from botocore import UNSIGNED
from botocore.client import BaseClient
from botocore.config import Config
from botocore.loaders import create_loader
from botocore.model import OperationModel
from botocore.session import get_session

from ckptmgr.errors import CheckpointError

Options = Mapping[str, Any]

_NAMES = (
    "endpoint_url",
    "key",
    "secret",
    "token",
    "profile",
    "anon",
    "use_ssl",
    "requester_pays",
    "s3_additional_kwargs",
    "client_kwargs",
    "config_kwargs",
)
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_OUR_ARGUMENTS = ("Bucket", "Key", "Body", "CopySource", "ContentLength", "ContentMD5")
# Parsing the description of S3's API takes longer than most requests, so all clients share it.
_shared_loader = cache(create_loader)


def check_options(options: Options) -> None:
    """Refuse a key that S3 does not take, without connecting."""
    if unknown := sorted(set(options) - set(_NAMES)):
        raise CheckpointError(
            f"S3 has no storage_options called {', '.join(unknown)}. Use {', '.join(_NAMES)}."
        )


def secrets_in(options: Options) -> list[str]:
    """Return the credentials that a client with these options may send."""
    names = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
    values = [options.get(name) for name in ("key", "secret", "token")]
    values += [_table(options, "client_kwargs").get(name) for name in names]
    values += [os.environ.get(name.upper()) for name in names]
    for key, value in _table(options, "s3_additional_kwargs").items():
        if value and key.lower().endswith("customerkey"):  # which is sent in base64
            raw = value if isinstance(value, bytes) else str(value).encode()
            values += [value, base64.b64encode(raw).decode()]
    return [str(value).strip() for value in values if value]


def connect(options: Options, connections: int) -> BaseClient:
    """Return a client of our own, so that no global session is touched."""
    core = get_session()
    session = boto3.Session(
        aws_access_key_id=options.get("key"),
        aws_secret_access_key=options.get("secret"),
        aws_session_token=options.get("token"),
        profile_name=options.get("profile"),
        botocore_session=core,
    )
    # This comes second, because each boto3 session adds a search path to the loader that it finds.
    core.register_component("data_loader", _shared_loader(core.get_config_variable("data_path")))
    arguments = {
        "endpoint_url": options.get("endpoint_url"),
        "use_ssl": _flag(options, "use_ssl", default=True),
        **_table(options, "client_kwargs"),
    }
    default_scheme = "https:" if arguments["use_ssl"] else "http:"
    endpoint = (
        arguments["endpoint_url"]
        or os.environ.get("AWS_ENDPOINT_URL_S3")
        or os.environ.get("AWS_ENDPOINT_URL", default_scheme)
    )
    overrides = dict(_table(options, "config_kwargs"))
    if _flag(options, "anon", default=False):
        overrides["signature_version"] = UNSIGNED
    # TLS and our CRC-32 protect the payload, so hashing it again for the signature is waste.
    s3 = {"payload_signing_enabled": not endpoint.startswith("https:"), **overrides.pop("s3", {})}
    config = Config(
        max_pool_connections=connections,
        connect_timeout=20,  # which also bounds a stall while sending
        read_timeout=30,
        # botocore's retries are bounded in count, not in time, and do not cover a reply's body.
        retries={"mode": "standard", "total_max_attempts": 1},
        # boto3's own checksums use a framing that some compatible stores keep inside the object.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        tcp_keepalive=True,
        s3=s3,
    )
    client = session.client("s3", config=config.merge(Config(**overrides)), **arguments)
    if extras := _extra_arguments(options, client):
        client.meta.events.register("provide-client-params.s3", partial(_add_arguments, extras))
    return client


def _extra_arguments(options: Options, client: BaseClient) -> Options:
    """Return what to add to each request that takes it, in S3's own spelling."""
    extras = {"RequestPayer": "requester"} if _flag(options, "requester_pays", False) else {}
    for key, value in _table(options, "s3_additional_kwargs").items():
        name = _argument_called(key, client)
        if value is None:
            continue
        extras[name] = value
        if name.startswith("SSECustomer"):  # we copy only our own objects
            extras.setdefault(f"CopySource{name}", value)
    return extras


def _argument_called(key: str, client: BaseClient) -> str:
    """Match in any case, since variables have none. A typo must not leave a file unencrypted."""
    model = client.meta.service_model
    shapes = [model.operation_model(each).input_shape for each in ("PutObject", "CopyObject")]
    names: dict[str, str] = {name.lower(): name for shape in shapes for name in shape.members}
    name = names.get(key.lower())
    if name is None:
        near = get_close_matches(key.lower(), names, n=1)
        fix = f"Did you mean {names[near[0]]}?" if near else "Remove it."
        raise CheckpointError(
            f"s3_additional_kwargs has {key}, which neither PutObject nor CopyObject takes. {fix}"
        )
    if name in _OUR_ARGUMENTS or name.startswith(("Checksum", "If", "CopySourceIf")):
        raise CheckpointError(
            f"Remove {key} from s3_additional_kwargs: ckptmgr sets the address, conditions and "
            "checksum of each request itself."
        )
    return name


def _add_arguments(
    extras: Options, params: dict[str, Any], model: OperationModel, **_: object
) -> None:
    for name in extras.keys() & model.input_shape.members:
        if isinstance(extras[name], Mapping):  # Metadata, which has our own key too
            params[name] = {**extras[name], **params.get(name, {})}
        else:
            params[name] = extras[name]


def _table(options: Options, name: str) -> Options:
    table = options.get(name) or {}
    if not isinstance(table, Mapping):
        raise CheckpointError(f"{name} in storage_options must be a dict of keys and values.")
    return table


def _flag(options: Options, name: str, default: bool) -> bool:
    """A variable gives text, and the text "false" must not count as true."""
    value = options.get(name)
    if value is None:
        return default
    flag = _FLAGS.get(str(value).strip().lower())
    if flag is None:
        raise CheckpointError(f"{name} in storage_options must be true or false, not {value!r}.")
    return flag
