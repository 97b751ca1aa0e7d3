"""Loads what an export has published."""

import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from ckptmgr.config.export import Format
from ckptmgr.deploy import whole_files
from ckptmgr.deploy.artifact import Artifact
from ckptmgr.deploy.entries import Entry
from ckptmgr.deploy.errors import ModelLoadError, failing_as
from ckptmgr.deploy.huggingface import folder as huggingface
from ckptmgr.deploy.manifest import ArtifactFolder
from ckptmgr.deploy.targets import TARGETS
from ckptmgr.errors import DamagedError, NotFoundError
from ckptmgr.storage import Location, open_folder
from ckptmgr.storage.base import missing
from ckptmgr.storage.local import LocalFolder


def load(
    directory: Location, format: Format, *, storage_options: Mapping[str, object] | None = None
) -> Any:
    """Return what `Artifact.load` does, from a folder that an export wrote earlier.

    An artifact is a program, so load only from a folder that you trust.

    Raises:
        NotFoundError: If the folder has no such artifact.
        DamagedError: If a file does not match its digest in the manifest.
    """
    destination = ArtifactFolder(directory, storage_options)
    entries = destination.entries()
    if format not in entries:
        raise NotFoundError(
            f"{destination.folder.url} has no {format} artifact. It has {list(entries)}."
        )
    return load_entry(directory, storage_options, entries[format])


def artifact_of(
    directory: Location, options: Mapping[str, object] | None, entry: Entry
) -> Artifact:
    """Return the artifact that an entry of the folder's manifest stands for."""
    folder = open_folder(directory, options)
    return Artifact(
        format=entry["format"],
        path=folder.locate(entry["path"]),
        verified=entry["verified"],
        max_error=entry["max_error"],
        reason=entry.get("reason"),
        _load=partial(load_entry, folder.url, options, entry),
    )


def load_entry(directory: Location, options: Mapping[str, object] | None, entry: Entry) -> Any:
    """Check an artifact's files against their digests, and load it."""
    folder = open_folder(directory, options)
    is_local = isinstance(folder, LocalFolder)
    with (
        failing_as(ModelLoadError, f"Cannot load an artifact in {folder.url}"),
        tempfile.TemporaryDirectory(prefix="ckptmgr-load-") as temporary,
    ):
        root = Path(folder.url if is_local else temporary)
        for name, digest in entry["files"].items():
            if name.startswith("/") or ".." in PurePosixPath(name).parts:
                raise DamagedError(f"The manifest in {folder.url} lists {name!r}.")
            if not is_local:
                whole_files.download(folder, name, root / name)
            elif not (root / name).exists():
                raise missing(folder.locate(name))
            whole_files.check_digest(root / name, digest, folder.locate(name))
        if entry["format"] == "huggingface":
            return huggingface.load(root / entry["path"], entry)
        return TARGETS[entry["format"]].load(root / entry["path"], entry)
