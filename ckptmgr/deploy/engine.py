"""Engine folders: `rank{R}.engine` for each rank, and `config.json` to say that all are there."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from ckptmgr.deploy import whole_files
from ckptmgr.deploy.entries import FileDigest
from ckptmgr.deploy.errors import failing_as
from ckptmgr.distributed import Coordinator
from ckptmgr.errors import CheckpointError, NotFoundError
from ckptmgr.storage import Folder, Location, open_folder

CONFIG = "config.json"
_ENGINE = re.compile(r"rank[0-9]+\.engine")


@dataclass(frozen=True, kw_only=True)
class Engine:
    """One rank of an engine folder. Reading and writing these needs neither TensorRT nor a GPU.

    Attributes:
        data: The serialized engine.
        rank: The rank that it is for.
        version: The version of the tool that built it, or None if the folder does not say.
        pretrained_config: What the folder says of the model.
        build_config: What it says of the build.
    """

    data: bytes = field(repr=False)
    rank: int
    version: str | None
    pretrained_config: dict[str, Any]
    build_config: dict[str, Any]

    @staticmethod
    def save(
        directory: Location,
        data: bytes | Sequence[bytes],
        *,
        version: str | None = None,
        pretrained_config: Mapping[str, Any] | None = None,
        build_config: Mapping[str, Any] | None = None,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        storage_options: Mapping[str, object] | None = None,
    ) -> None:
        """Write an engine folder, in place of any that is there.

        `data` is one engine, or a list with each rank's. With `process_group`, every rank calls
        this with its own engine, and rank 0 writes `config.json` once all have written theirs.
        """
        folder = open_folder(directory, storage_options)
        coordinator = Coordinator(process_group, solo=process_group is None)
        config = {
            "version": version,
            "pretrained_config": dict(pretrained_config or {}),
            "build_config": dict(build_config or {}),
        }
        with coordinator.call("Engine.save()"):
            with ExitStack() as stack:
                with coordinator.phase("upload") as phase:
                    _require_json(config)
                    files = _files(data, coordinator)
                    commit = stack.enter_context(whole_files.uploading(folder, files))
                    own = {name: whole_files.digest_of(engine) for name, engine in files.items()}
                    sent = phase.gather(own)
                with coordinator.phase("withdraw the old config"):
                    if coordinator.rank == 0:
                        folder.delete(CONFIG)
                with coordinator.phase("commit"):
                    commit()
            with coordinator.phase("write the config"):
                if coordinator.rank == 0:
                    _conclude(folder, config, sent.value.values())

    @classmethod
    def load(
        cls,
        directory: Location,
        *,
        rank: int = 0,
        storage_options: Mapping[str, object] | None = None,
    ) -> Self:
        """Read one rank's engine, and check it if the folder has digests.

        Raises:
            NotFoundError: If the folder is unfinished, or has no such rank.
            DamagedError: If the engine does not match its digest.
        """
        folder = open_folder(directory, storage_options)
        name = f"rank{rank}.engine"
        config = _read_config(folder)
        digests = config.get("digests")
        if digests and name not in digests:
            raise NotFoundError(f"{folder.url} has no rank {rank}. It has {', '.join(digests)}.")
        data = whole_files.read_bytes(folder, name)
        if digests:
            whole_files.check_digest(data, digests[name], folder.locate(name))
        return cls(
            data=data,
            rank=rank,
            version=config.get("version"),
            pretrained_config=config.get("pretrained_config") or {},
            build_config=config.get("build_config") or {},
        )

    @staticmethod
    def read_version(
        directory: Location, *, storage_options: Mapping[str, object] | None = None
    ) -> str | None:
        """Return a folder's version, or None if it has none, and read no engine."""
        return _read_config(open_folder(directory, storage_options)).get("version")


def _require_json(config: Mapping[str, object]) -> None:
    with failing_as(CheckpointError, "An engine's settings must be serializable as JSON"):
        whole_files.to_json(config)


def _files(data: bytes | Sequence[bytes], coordinator: Coordinator) -> dict[str, bytes]:
    """Return this rank's engines by the names of their files."""
    given = data if isinstance(data, list | tuple) else [data]
    with failing_as(CheckpointError, "An engine must be bytes"):
        engines = [_as_bytes(engine) for engine in given]
    has_too_many = coordinator.size > 1 and len(engines) > 1
    if has_too_many or not engines or not all(engines):
        raise CheckpointError("Each rank needs one engine, which is not empty.")
    return {f"rank{rank}.engine": engine for rank, engine in enumerate(engines, coordinator.rank)}


def _as_bytes(engine: Any) -> bytes:
    if isinstance(engine, bytes):
        return engine
    return bytes(memoryview(engine))  # as TensorRT's own buffer is


def _conclude(
    folder: Folder, config: Mapping[str, object], by_rank: Iterable[Mapping[str, FileDigest]]
) -> None:
    """Delete the engines of ranks that there no longer are, and write the config."""
    digests: dict[str, FileDigest] = {}
    for own in by_rank:
        digests.update(own)
    for name in folder.sizes():
        if _ENGINE.fullmatch(name) and name not in digests:
            folder.delete(name)
    text = whole_files.to_json({**config, "digests": digests})
    with whole_files.uploading(folder, {CONFIG: text}) as commit:
        commit()


def _read_config(folder: Folder) -> dict[str, Any]:
    try:
        return whole_files.read_json(folder, CONFIG)
    except NotFoundError:
        raise NotFoundError(
            f"{folder.url} has no {CONFIG}, so it is not an engine folder, or not a finished one."
        ) from None
