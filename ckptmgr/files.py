"""`save` and `load`: atomic, verified stand-ins for `torch.save` and `torch.load`."""

from collections.abc import Iterable, Mapping
from typing import Any

from ckptmgr.archive.buffers import BufferPool
from ckptmgr.archive.metadata import Metadata
from ckptmgr.archive.reader import PICKLE, ArchiveReader, read_archive
from ckptmgr.archive.writer import ArchiveWriter
from ckptmgr.errors import MismatchError
from ckptmgr.saving import library_versions
from ckptmgr.state.holder import listing
from ckptmgr.state.pickling import pickle_data
from ckptmgr.state.plain import revive, to_plain
from ckptmgr.state.unpickling import records_needed, unpickle
from ckptmgr.storage import Location, open_parent

_TYPES = "types.pkl"


def save(obj: Any, location: Location, *, storage_options: Mapping[str, Any] | None = None) -> None:
    """Write `obj` to a path or URL, in a file that a default `torch.load` opens.

    The file is durable on return. It replaces any earlier one in one step, so a failure leaves that
    one as it was. Only this process takes part, even in a distributed job.

    Raises:
        CheckpointError: If `obj` holds something that is not plain data; it names the key path.
    """
    folder, name = open_parent(location, storage_options)
    data, notes = to_plain(obj, "obj")
    records, allocator = pickle_data(data)
    if notes:
        records.append(pickle_data(notes).records[0]._replace(name=_TYPES))
    metadata = Metadata(versions=library_versions())
    writer = ArchiveWriter(records, metadata, folder, BufferPool(), allocator)
    with folder.create(name, writer.size) as upload:
        writer.write(upload)
        upload.commit(replace=True)


def load(
    location: Location,
    *,
    keys: Iterable[Any] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Return the data in a file from `save`, a manager or `torch.save`, with tensors on the CPU.

    All that is read is checked against its CRC-32, and no code in the file is run.

    Args:
        location: A path or URL.
        keys: Return only these entries of the file's dict, and read only their tensors.
        storage_options: For the remote filesystem.
    """
    wanted = keys if keys is None else [keys] if isinstance(keys, str) else list(keys)

    def read(archive: ArchiveReader) -> tuple[dict[str, memoryview], str]:
        if wanted is None:
            return archive.read().records(), archive.location
        records = archive.read({PICKLE, _TYPES}).records()
        outline = _select(
            unpickle(records, archive.location, partial=True), wanted, archive.location
        )
        return records | archive.read(records_needed(outline)).records(), archive.location

    records, path = read_archive(*open_parent(location, storage_options), read)
    data = unpickle(records, path, partial=wanted is not None)
    if wanted is not None:
        data = _select(data, wanted, path)
    return revive(data, unpickle(records, path, root=_TYPES)) if _TYPES in records else data


def _select(data: Any, keys: list[Any], location: str) -> dict[Any, Any]:
    if not isinstance(data, Mapping):
        raise MismatchError(f"{location} does not hold a dict. Load it without keys.")
    if lacking := [key for key in keys if key not in data]:
        raise MismatchError(f"{location} has no {listing(lacking)}. It has {listing(data, 12)}.")
    return {key: data[key] for key in keys}
