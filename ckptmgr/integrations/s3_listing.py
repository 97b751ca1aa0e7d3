"""As much of an fsspec filesystem as a framework needs to look around an `s3://` folder.

Lightning lists its folder through fsspec even when a plugin does the saving, and s3fs, which
fsspec would ask for, does not install beside a current boto3.
"""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any, ClassVar

import fsspec

from ckptmgr.storage import open_folder


class S3Listing(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """Lists, and nothing else."""

    protocol = "s3"
    options: ClassVar[Mapping[str, Any] | None] = None
    """A framework passes none, so they are those of the plugin that was last given any."""

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        path = self._strip_protocol(path)
        found = [
            {
                "name": f"{path}/{name}",
                "size": item.size,
                "type": ("file", "directory")[item.is_folder],
            }
            for name, item in open_folder(f"s3://{path}", self.options).items().items()
        ]
        if not found and "/" in path:
            raise FileNotFoundError(path)
        return found if detail else [each["name"] for each in found]

    def exists(self, path: str, **_: Any) -> bool:
        """Unlike fsspec's own, this does not take a failure for absence."""
        folder, _slash, name = self._strip_protocol(path).rpartition("/")
        return not folder or name in open_folder(f"s3://{folder}", self.options).items()

    def _open(self, path: str, *arguments: Any, **keywords: Any) -> Any:
        raise ImportError(f"Install s3fs to open s3://{path} through fsspec.")


def stand_in_for_s3fs() -> None:
    """Serve `s3://` for fsspec, if nothing else can."""
    if find_spec("s3fs") is None and "s3" not in fsspec.registry:
        fsspec.register_implementation("s3", S3Listing)
