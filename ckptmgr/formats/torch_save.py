"""The files of `torch.save`: zip archives, ours included, and the format before torch 1.6."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import NamedTuple

import torch

from ckptmgr.archive import sniffing
from ckptmgr.archive.limits import MAX_PICKLE_BYTES
from ckptmgr.archive.reader import PICKLE, ArchiveReader, Slice, damaged, twice
from ckptmgr.archive.slices import Evidence
from ckptmgr.archive.zipformat import STORED
from ckptmgr.devices import tensor_over
from ckptmgr.errors import CheckpointError, DamagedError
from ckptmgr.formats.reader import CheckpointReader, OpenFile
from ckptmgr.formats.shards import SHARD_MAP, ShardReader
from ckptmgr.serialization.lazy import LazyTensor, StoredChunk, TensorReader
from ckptmgr.serialization.pickle_scan import CUT_SHORT, scan_pickle
from ckptmgr.serialization.rebuilding import RecordView, assemble, records_for
from ckptmgr.serialization.unpickling import (
    Unpickled,
    unpickle_lazily,
    unpickle_plain,
    unpickle_trusted,
)

TYPES = "types.pkl"

_LEGACY_PICKLES = 5  # a magic number, a version, the machine, the data, the storages' keys
_COUNT_BYTES = 8
_TRAINING_FLAG = b"X\x08\0\0\0training"  # as a pickle spells that attribute of every module


def open_zip(file: OpenFile, trust: bool) -> CheckpointReader:
    """Open a zip archive, whose records are checked as they are read."""
    location = file.location
    reader = _ZipReader(file)
    records = reader.records(None)
    archive = reader.archive()
    metadata = archive.metadata
    is_scripted = "constants.pkl" in archive.names
    is_plain_data = metadata is not None and metadata.number is not None  # as a manager's file is
    unknown: list[str] = []
    if trust and not is_scripted and not is_plain_data:
        tree = unpickle_trusted(reader.records(archive.names), location)
    else:
        tree, unknown, _ = _unpickle_checked(bytes(records[PICKLE]), reader)
    if is_scripted:
        _require_all_weights(archive, records, tree)
    if tree is None and any(name.startswith("data/") for name in archive.names):
        raise CheckpointError(
            f"{location} is one rank's shard of a checkpoint. Name the .pth file beside it."
        )
    size = archive.size
    if metadata is not None and metadata.shards:
        tree = ShardReader(file.folder, metadata, location).tree(tree, records.get(SHARD_MAP))
        size += sum(metadata.shards.values())
    notes = []
    if TYPES in records:
        notes = unpickle_plain(bytes(records[TYPES]), location, TYPES)
    return CheckpointReader(
        location=location,
        format="zip",
        tree=tree,
        size=size,
        write_id=archive.write_id,
        metadata=metadata,
        notes=notes,
        unknown=unknown,
    )


def _unpickle_checked(data: bytes, reader: "_ZipReader") -> Unpickled:
    """Unpickle `data.pkl`. If it is as another tool wrote it, a failure does not show damage."""
    archive = reader.archive()
    try:
        return unpickle_lazily(data, archive.location, reader)
    except DamagedError as error:
        if archive.metadata is not None or not archive.has_crcs:
            raise
        raise CheckpointError(
            f"{archive.location} passes its checksums, but its {PICKLE} does not unpickle as plain "
            f"data ({error.__cause__!r}). If you trust the file, pass trust=True."
        ) from error.__cause__


def _require_all_weights(
    archive: ArchiveReader, records: Mapping[str, memoryview], tree: object
) -> None:
    """Refuse TorchScript that keeps weights elsewhere than in its modules' tensors."""
    has_constants = any(name.startswith("constants/") for name in archive.names)
    is_frozen = has_constants and _TRAINING_FLAG not in bytes(records[PICKLE])
    if is_frozen or not (isinstance(tree, dict) and tree):
        raise CheckpointError(
            f"{archive.location} is TorchScript with no named weights for some or all of its "
            "layers, as a frozen or quantized model is. Open it with torch.jit.load."
        )


class _InRecord(NamedTuple):
    """The address of a chunk that is only a part of its record."""

    record: str
    start: int


class _ZipReader(TensorReader):
    def __init__(self, file: OpenFile) -> None:
        self._file = file
        self._location = file.location
        self._archive: ArchiveReader | None = None
        self._evidence: dict[_InRecord, Evidence] = {}

    def archive(self) -> ArchiveReader:
        if self._archive is None:
            self._archive = ArchiveReader(self._file.reader, self._file.folder, self._file.name)
        return self._archive

    def records(self, names: Collection[str] | None) -> dict[str, memoryview]:
        """Read the named records, or given None, all but the tensors'."""
        return twice(self._location, partial(self._try_records, names))

    def read(self, tensors: list[LazyTensor]) -> list[torch.Tensor]:
        parts = [tensor for tensor in tensors if type(tensor.address) is _InRecord]
        if not parts:
            return self._read_wholes(tensors)
        values = twice(self._location, partial(self._try_parts, parts))
        found = dict(zip(parts, values, strict=True))
        wholes = [tensor for tensor in tensors if tensor not in found]
        found.update(zip(wholes, self._read_wholes(wholes), strict=True))
        return [found[tensor] for tensor in tensors]

    def chunks(self, tensor: LazyTensor) -> list[StoredChunk]:
        view: RecordView = tensor.address
        entry = self.archive().entry(view.record)
        is_all = entry is not None and entry.method == STORED and entry.size == tensor.nbytes
        if is_all and tensor.stride is None and not view.offset:
            slabs = tensor.slabs(partial(_InRecord, view.record))
            if len(slabs) > 1:
                return slabs
        return super().chunks(tensor)

    def position(self, tensor: LazyTensor) -> tuple[str, int]:
        address: RecordView | _InRecord = tensor.address
        entry = self.archive().entry(address.record)
        if entry is None:
            return self._location, 0
        start = address.start if isinstance(address, _InRecord) else 0
        return self._location, entry.offset + start

    def evidence(self) -> Iterable[Evidence]:
        return self._evidence.values() if self.archive().has_crcs else ()

    def forget(self) -> None:
        self._evidence.clear()

    def _read_wholes(self, tensors: list[LazyTensor]) -> list[torch.Tensor]:
        if not tensors:
            return []
        return assemble(tensors, self.records(records_for(tensors)), self._location)

    def _try_parts(self, tensors: list[LazyTensor]) -> list[torch.Tensor]:
        """Read parts of records. One that was read before must come out the same."""
        archive = self.archive()
        slices = [Slice(each.address.record, each.address.start, each.nbytes) for each in tensors]
        values = []
        for tensor, (data, crc) in zip(tensors, archive.read_slices(slices), strict=True):
            record, start = tensor.address
            entry = archive.entry(record)
            assert entry is not None
            evidence = Evidence(self._location, record, entry.crc, start, len(data), crc)
            if self._evidence.setdefault(tensor.address, evidence) != evidence:
                raise DamagedError(f"record {record!r} has changed since it was verified")
            values.append(tensor_over(data, tensor.shape, tensor.dtype))
        return values

    def _try_records(self, names: Collection[str] | None) -> dict[str, memoryview]:
        try:
            archive = self.archive()
            _ = archive.metadata  # first, since it may say that the format is a later one
            if names is None:
                names = [name for name in archive.names if not name.startswith("data/")]
            return archive.read(names)
        except DamagedError:
            self._archive = None  # the fault may have been in the directory
            raise


class _LegacyReader(TensorReader):
    def __init__(self, file: OpenFile) -> None:
        self._file = file
        self._ranges: dict[str, tuple[int, int]] = {}

    def lay_out(self, storages: Mapping[str, LazyTensor], start: int) -> int:
        """Note that the storages lie in this order from `start` on, and return where they end."""
        end = start
        for name, storage in storages.items():
            self._ranges[name] = end + _COUNT_BYTES, storage.nbytes
            end += _COUNT_BYTES + storage.nbytes
        return end

    def read(self, tensors: list[LazyTensor]) -> list[torch.Tensor]:
        return assemble(tensors, self.records(records_for(tensors)), self._file.location)

    def position(self, tensor: LazyTensor) -> tuple[str, int]:
        offset, _ = self._ranges[tensor.address.record]
        return self._file.location, offset

    def records(self, names: Collection[str]) -> dict[str, memoryview]:
        values = self._file.ranges(self._ranges[name] for name in names)
        return dict(zip(names, values, strict=True))


def open_legacy(file: OpenFile, trust: bool) -> CheckpointReader:
    """Open a row of pickles and then of storages, which has no checksums."""
    location = file.location
    size = file.reader.size
    reader = _LegacyReader(file)
    pickles = twice(location, partial(_leading_pickles, file))
    *_, data, pickled_keys = pickles
    tree, unknown, storages = unpickle_lazily(data, location, reader)
    keys = unpickle_plain(pickled_keys, location)
    names = []
    if type(keys) is list:
        names = [f"data/{key}" for key in keys if isinstance(key, str)]
    if sorted(names) != sorted(storages):
        raise damaged(location, "its list of storages does not match its pickle")
    end = reader.lay_out({name: storages[name] for name in names}, sum(map(len, pickles)))
    if end > size:
        raise damaged(location, f"it is cut short, at {size:,} of {end:,} bytes")
    if sniffing.format_of(sniffing.read_bytes(file.reader, end, end + sniffing.HEAD_BYTES)):
        raise CheckpointError(
            f"{location} holds several objects, saved one after the other. Call torch.load on the "
            "open file once for each, and save them again in one dict."
        )
    if trust:
        tree = unpickle_trusted(reader.records(names) | {PICKLE: memoryview(data)}, location)
        unknown = []
    return CheckpointReader(
        location=location,
        format="legacy",
        tree=tree,
        size=size,
        write_id=sniffing.sampled_id(file.reader),
        unknown=unknown,
    )


def _leading_pickles(file: OpenFile) -> list[bytes]:
    """Read the pickles at a file's start. Their lengths are not recorded, so scan for each end."""
    pickles: list[bytes] = []
    data = b""
    position = 0
    while len(pickles) < _LEGACY_PICKLES:
        try:
            end = scan_pickle(data, file.location).end
            pickles.append(data[:end])
            data = data[end:]
        except (KeyError, *CUT_SHORT) as error:
            if isinstance(error, KeyError) or position >= min(file.reader.size, MAX_PICKLE_BYTES):
                raise DamagedError("its pickle is cut short or broken") from None
            more = sniffing.read_bytes(file.reader, position, 2 * position + (16 << 10))
            data += more
            position += len(more)
    return pickles
