"""The files of `torch.save`: zip archives, ours included, and the format before torch 1.6."""

from collections.abc import Collection, Iterable
from functools import partial
from typing import NamedTuple

import torch

from ckptmgr.archive.limits import MAX_PICKLE_BYTES
from ckptmgr.archive.reader import PICKLE, ArchiveReader, damaged, twice
from ckptmgr.archive.slices import Evidence
from ckptmgr.archive.sniffing import fingerprint, read_bytes
from ckptmgr.archive.zipformat import STORED
from ckptmgr.devices import tensor_over
from ckptmgr.errors import CheckpointError, DamagedError
from ckptmgr.formats.reader import CheckpointReader, OpenFile
from ckptmgr.formats.shards import LAYOUT, ShardReader
from ckptmgr.serialization.lazy import LazyTensor, StoredChunk, TensorReader
from ckptmgr.serialization.pickle_scan import CUT_SHORT, scan_pickle
from ckptmgr.serialization.rebuilding import RecordView, assemble, records_for
from ckptmgr.serialization.unpickling import unpickle, unpickle_lazily

TYPES = "types.pkl"

_LEGACY_PICKLES = 5  # a magic number, a version, the machine, the data, the storages' keys
_COUNT_BYTES = 8


class _Slice(NamedTuple):
    record: str
    start: int


class _Zip(TensorReader):
    def __init__(self, file: OpenFile) -> None:
        self._file, self._location = file, file.location
        self._archive: ArchiveReader | None = None
        self._evidence: dict[_Slice, Evidence] = {}

    def open(self, trust: bool) -> CheckpointReader:
        location = self._location
        archive, records = twice(location, partial(self._read, None))
        metadata, size = archive.metadata, archive.size
        is_scripted = "constants.pkl" in archive.names
        is_plain_data = metadata and metadata.number is not None  # as a manager's file always is
        if trust and not is_scripted and not is_plain_data:
            records = twice(location, partial(self._read, archive.names))[1]
            tree, unknown = unpickle(records, location, trust=True), list[str]()
        else:
            tree, unknown, _ = unpickle_lazily(bytes(records[PICKLE]), location, self)
        if is_scripted and not (isinstance(tree, dict) and tree):
            raise CheckpointError(
                f"{location} is TorchScript with no named weights, as a frozen model is. Open it "
                "with torch.jit.load."
            )
        if metadata and metadata.shards:
            tree = ShardReader(self._file.folder, metadata, location).tree(
                tree, records.get(LAYOUT)
            )
            size += sum(metadata.shards.values())
        return CheckpointReader(
            location=location,
            format="zip",
            tree=tree,
            size=size,
            write_id=archive.write_id,
            metadata=metadata,
            notes=unpickle(records, location, root=TYPES) if TYPES in records else (),
            unknown=unknown,
        )

    def read(self, tensors: list[LazyTensor]) -> list[torch.Tensor]:
        slices = [tensor for tensor in tensors if type(tensor.address) is _Slice]
        if not slices:
            return self._whole(tensors)
        found = dict(zip(slices, twice(self._location, partial(self._slices, slices)), strict=True))
        rest = iter(self._whole([tensor for tensor in tensors if tensor not in found]))
        return [found[tensor] if tensor in found else next(rest) for tensor in tensors]

    def chunks(self, tensor: LazyTensor) -> list[StoredChunk]:
        window: RecordView = tensor.address
        entry = self._opened().entry(window.record)
        is_all = entry and entry.method == STORED and entry.size == tensor.nbytes
        is_plain = is_all and tensor.stride is None and not window.offset
        slabs = tensor.slabs(partial(_Slice, window.record)) if is_plain else []
        return slabs if len(slabs) > 1 else super().chunks(tensor)

    def position(self, tensor: LazyTensor) -> tuple[str, int]:
        entry = self._opened().entry(tensor.address.record)
        start = tensor.address.start if type(tensor.address) is _Slice else 0
        return self._location, entry.offset + start if entry else 0

    def evidence(self) -> Iterable[Evidence]:
        return self._evidence.values() if self._opened().has_crcs else ()

    def forget(self) -> None:
        self._evidence.clear()

    def _whole(self, tensors: list[LazyTensor]) -> list[torch.Tensor]:
        """Read tensors from whole records."""
        if not tensors:
            return []
        _, records = twice(self._location, partial(self._read, records_for(tensors)))
        return assemble(tensors, records, self._location)

    def _slices(self, tensors: list[LazyTensor]) -> list[torch.Tensor]:
        """Read parts of records. One that was read before must come out the same."""
        archive, values = self._opened(), []
        found = archive.read_slices(
            [(t.address.record, t.address.start, t.nbytes) for t in tensors]
        )
        for tensor, (data, crc) in zip(tensors, found, strict=True):
            (record, start), entry = tensor.address, archive.entry(tensor.address.record)
            evidence = Evidence(
                self._location, record, entry.crc if entry else 0, start, len(data), crc
            )
            if self._evidence.setdefault(tensor.address, evidence) != evidence:
                raise DamagedError(f"record {record!r} has changed since it was verified")
            values.append(tensor_over(data, tensor.shape, tensor.dtype))
        return values

    def _opened(self) -> ArchiveReader:
        file = self._file
        self._archive = self._archive or ArchiveReader(file.reader, file.folder, file.name)
        return self._archive

    def _read(self, names: Collection[str] | None) -> tuple[ArchiveReader, dict[str, memoryview]]:
        """Read the named records, or given None, all but the tensors'."""
        # After a failure the directory is read again too, since the fault may have been in that.
        archive, self._archive = self._opened(), None
        _ = archive.metadata  # first, since it may say that the format is a later one
        if names is None:
            names = [name for name in archive.names if not name.startswith("data/")]
        records = archive.read(names)
        self._archive = archive
        return archive, records


class _Legacy(TensorReader):
    def __init__(self, file: OpenFile) -> None:
        self._file = file
        self.places: dict[str, tuple[int, int]] = {}

    def read(self, tensors: list[LazyTensor]) -> list[torch.Tensor]:
        return assemble(tensors, self.records(records_for(tensors)), self._file.location)

    def position(self, tensor: LazyTensor) -> tuple[str, int]:
        return self._file.location, self.places[tensor.address.record][0]

    def records(self, names: Collection[str]) -> dict[str, memoryview]:
        return dict(zip(names, self._file.ranges(self.places[name] for name in names), strict=True))


def open_zip(file: OpenFile, trust: bool) -> CheckpointReader:
    """Open a zip archive, whose records are checked as they are read."""
    return _Zip(file).open(trust)


def open_legacy(file: OpenFile, trust: bool) -> CheckpointReader:
    """Open a row of pickles and then of storages, which has no checksums."""
    location, store = file.location, _Legacy(file)
    places = store.places
    pickles = twice(location, partial(_leading_pickles, file))
    tree, unknown, storages = unpickle_lazily(pickles[-2], location, store)
    keys = unpickle({PICKLE: memoryview(pickles[-1])}, location)
    names = [f"data/{key}" for key in keys if isinstance(key, str)] if type(keys) is list else []
    if sorted(names) != sorted(storages):
        raise damaged(location, "its list of storages does not match its pickle")
    end = sum(map(len, pickles))
    for name in names:
        places[name] = end + _COUNT_BYTES, storages[name].nbytes
        end = sum(places[name])
    if end > file.reader.size:
        raise damaged(location, f"it is cut short, at {file.reader.size:,} of {end:,} bytes")
    if trust:
        records = store.records(names) | {PICKLE: memoryview(pickles[-2])}
        tree, unknown = unpickle(records, location, trust=True), []
    return CheckpointReader(
        location=location,
        format="legacy",
        tree=tree,
        size=file.reader.size,
        write_id=fingerprint(file.reader),
        unknown=unknown,
    )


def _leading_pickles(file: OpenFile) -> list[bytes]:
    """Read the pickles at a file's start. Their lengths are not recorded, so scan for each end."""
    pickles: list[bytes] = []
    data, position = b"", 0
    while len(pickles) < _LEGACY_PICKLES:
        try:
            end = scan_pickle(data, file.location).end
            pickles.append(data[:end])
            data = data[end:]
        except (KeyError, *CUT_SHORT) as error:
            if isinstance(error, KeyError) or position >= min(file.reader.size, MAX_PICKLE_BYTES):
                raise DamagedError("its pickle is cut short or broken") from None
            more = read_bytes(file.reader, position, 2 * position + (16 << 10))
            data, position = data + more, position + len(more)
    return pickles
