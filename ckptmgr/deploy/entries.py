"""What `manifest.json` holds."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import NotRequired, TypedDict

from ckptmgr.config.export import Format, ScriptMode
from ckptmgr.secrets import mask_urls
from ckptmgr.versions import installed, library_versions

Source = Mapping[str, str | None]
"""Where the weights came from."""


class FileDigest(TypedDict):
    """A file's size in bytes, and its hash."""

    size: int
    sha256: str


class Port(TypedDict):
    """An input or output. A dynamic axis has its name in place of a size."""

    name: str
    dtype: str
    shape: list[int | str]


class Checks(TypedDict):
    """How an artifact was compared with the model."""

    sizes: list[Mapping[str, int]]
    tolerance: float
    on_gpu: bool


class Entry(TypedDict, total=False):
    """One artifact. Building, checking and publishing it each add some of the keys."""

    format: Format
    source: Source
    time: str
    precision: str
    device: str
    inputs: list[Port]
    outputs: list[Port]
    versions: Mapping[str, str]

    verified: bool
    max_error: float | None
    reason: str
    checks: Checks

    path: str
    files: dict[str, FileDigest]

    # Each of the rest is for one or two formats.
    mode: ScriptMode
    keywords: list[str | None]
    opset: int
    builder: str
    profile: dict[str, dict[str, list[int]]]
    compiled: bool
    target: str
    library: str | None
    architecture: str
    adapter: str | None


class Manifest(TypedDict):
    """A folder's artifacts by format, and the names that an export has begun to publish."""

    ckptmgr_manifest: int
    artifacts: dict[str, Entry]
    begun: NotRequired[list[str]]


def new_entry(format: Format, source: Source, packages: Iterable[str]) -> Entry:
    """Begin the entry of an artifact that depends on these packages, and takes no inputs."""
    return {
        "format": format,
        "source": {key: value and mask_urls(value) for key, value in source.items()},
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "device": "cpu",
        "inputs": [],
        "outputs": [],
        "versions": library_versions() | installed(*packages),
    }
