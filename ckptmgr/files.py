"""`save` and `load`: atomic, verified replacements for `torch.save` and `torch.load`."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from ckptmgr import devices
from ckptmgr.archive.buffers import BufferPool
from ckptmgr.archive.metadata import Metadata
from ckptmgr.archive.reader import PICKLE
from ckptmgr.errors import MismatchError, join_truncated
from ckptmgr.formats import open_checkpoint
from ckptmgr.formats.reader import not_imported
from ckptmgr.formats.torch_save import TYPES
from ckptmgr.index.entries import Role, index_of
from ckptmgr.index.paths import KeyPath, show_path
from ckptmgr.index.variants import Alike, join_indexes, require_whole
from ckptmgr.logs import warn
from ckptmgr.provenance import commit_only
from ckptmgr.saving.layout import Layout, chunk_bytes_for
from ckptmgr.saving.plan import plan_write
from ckptmgr.saving.share import Share
from ckptmgr.saving.writer import FileWrite, NewFile
from ckptmgr.serialization.indexing import build_index
from ckptmgr.serialization.lazy import read
from ckptmgr.serialization.pickling import pickle_tree
from ckptmgr.serialization.plain import revive, tensors_in, to_plain
from ckptmgr.storage import Location, open_parent
from ckptmgr.versions import library_versions


class Saving:
    """One file that is ready to be written by this process alone.

    With `is_sharded`, `obj` may have sharded tensors. With `verbatim`, it is pickled as
    `torch.save` would. With `role_of`, NaN and infinity are refused where a role rules them out.
    """

    def __init__(
        self,
        obj: object,
        location: Location,
        options: Mapping[str, object] | None = None,
        *,
        pool: BufferPool | None = None,
        metadata: Metadata | None = None,
        is_sharded: bool = False,
        verbatim: bool = False,
        role_of: Callable[[KeyPath], Role] | None = None,
    ) -> None:
        self._folder, self._name = open_parent(location, options)
        self._metadata = metadata or Metadata(versions=library_versions(), launch=commit_only())
        self._pool = pool or BufferPool()
        if verbatim:  # tensors that cannot be stored as plain bytes are still refused
            to_plain({show_path("", path): tensor for path, tensor in tensors_in(obj)}, "obj")
        data, notes = (obj, []) if verbatim else to_plain(obj, "obj", {} if is_sharded else None)

        def role(path: KeyPath, tensor: object) -> Role:
            return role_of(path[1:]) if role_of else Role.OTHER

        indexed = build_index({"obj": data}, role)
        index = join_indexes([Alike(index_of(indexed.tensors, 0), range(1))])
        require_whole(index)
        plan = plan_write(index, Layout(), 0, chunk_bytes_for(index, self._folder.chunk_size))
        keys = {entry: str(number) for number, (entry, _) in enumerate(plan.file.records)}
        self._tail = {PICKLE: pickle_tree(indexed.tree["obj"], keys)}
        if notes:
            self._tail[TYPES] = pickle_tree(build_index(notes).tree, {})
        devices.synchronize(indexed.tensors.values())
        self._pool.use(devices.allocator_for(indexed.tensors.values()))
        self._share = Share(plan, indexed.tensors, self._pool)
        self._is_guarded = role_of is not None

    def try_snapshot(self) -> bool:
        """Copy the tensors if host memory can hold them, and tell whether it could."""
        has_room = self._share.snapshot_bytes <= self._pool.room()
        if has_room:
            self._share = self._share.snapshot()
        self._pool.clear()
        return has_room

    def write(self) -> None:
        """Write the file, and atomically replace any earlier one."""
        file = NewFile(
            tail=lambda: self._tail,
            metadata=self._metadata,
            create=partial(self._folder.create, self._name),
            commit=lambda upload, _: upload.commit(replace=True),
        )
        FileWrite(self._share, self._folder, file, is_guarded=self._is_guarded).write_alone()
        self._share.release()


def save(
    obj: object, location: Location, *, storage_options: Mapping[str, object] | None = None
) -> None:
    """Write `obj` to a path or URL, in a file that a default `torch.load` opens.

    The file is durable on return. It replaces any earlier one in one step, so a failure leaves that
    one as it was. Only this process takes part, even in a distributed job.

    Raises:
        CheckpointError: If `obj` holds something that is not plain data; it names the key path.
    """
    Saving(obj, location, storage_options).write()


def load(
    location: Location,
    *,
    keys: Iterable[Any] | None = None,
    trust: bool = False,
    storage_options: Mapping[str, object] | None = None,
) -> Any:
    """Return the data in a checkpoint, with tensors on the CPU.

    That may be a file from `save`, a manager or `torch.save`, safetensors, or a folder from DCP,
    Trainer or accelerate. All that is read is checked against its CRC-32, where it has one. No code
    in the file is run: an object of an unknown class comes back as a placeholder, with a warning.

    Args:
        location: A path or URL.
        keys: Return only these entries of the file's dict, and read only their tensors.
        trust: Unpickle in full, which runs whatever code the file names.
        storage_options: For the remote filesystem.
    """
    with open_checkpoint(location, storage_options, trust=trust) as source:
        wanted = source.tree
        if keys is not None:
            wanted = _select(wanted, [keys] if isinstance(keys, str) else [*keys], source.location)
        data = read(wanted)
    if source.unknown:
        warn("unknown-classes", not_imported(source.location, source.unknown))
    return revive(data, list(source.notes))


def _select(data: object, keys: list[object], location: str) -> dict[object, object]:
    if not isinstance(data, Mapping):
        raise MismatchError(f"{location} does not hold a dict. Load it without keys.")
    if lacking := [key for key in keys if key not in data]:
        raise MismatchError(
            f"{location} has no {join_truncated(lacking)}. It has {join_truncated(data, 12)}."
        )
    return {key: data[key] for key in keys}
