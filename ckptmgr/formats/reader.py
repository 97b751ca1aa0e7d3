"""`CheckpointReader`, and the helpers that the readers of all formats share."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any, Literal, NamedTuple, Self

from ckptmgr.archive.buffers import allocate
from ckptmgr.archive.limits import MAX_HEADER_BYTES, check_limit
from ckptmgr.archive.metadata import Metadata
from ckptmgr.archive.reader import twice
from ckptmgr.archive.sniffing import read_bytes, short_digest
from ckptmgr.errors import DamagedError, join_truncated
from ckptmgr.progress import progress
from ckptmgr.serialization.plain import Note
from ckptmgr.storage import Folder, Item, Location, Reader, open_folder
from ckptmgr.threads import run_parallel

_MAPPED_BYTES = 2 << 20
_GAP_BYTES = 64

Format = Literal["zip", "legacy", "safetensors", "dcp", "trainer", "accelerate", "diffusers"]
Options = Mapping[str, object] | None


@dataclass(frozen=True, kw_only=True)
class CheckpointReader:
    """An open checkpoint. `serialization.lazy.read` gives any part of `tree` its real tensors.

    Attributes:
        location: The file or folder that it turned out to be.
        format: The kind of file, or the tool whose folder it is.
        tree: Its data, with a `LazyTensor` for each tensor.
        size: The bytes in its files.
        write_id: An id that distinguishes it from other checkpoints.
        metadata: Our own record, in a file that ckptmgr wrote.
        header: The text in a safetensors file's `__metadata__`.
        notes: The conversions that `revive` undoes, in a file from the free `save`.
        unknown: The classes that it names, and that were not imported.
        is_pretrained: Whether it is a folder with a `config.json`, as `save_pretrained` writes.
        adapter_config: The settings of the PEFT adapter that it is the folder of.
    """

    location: str
    format: Format
    tree: Any
    size: int
    write_id: str
    metadata: Metadata | None = None
    header: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[Note] = ()
    unknown: Sequence[str] = ()
    is_pretrained: bool = False
    adapter_config: Mapping[str, object] = field(default_factory=dict)


def joined(
    location: str, kind: Format, tree: object, parts: Sequence[CheckpointReader]
) -> CheckpointReader:
    """Return a checkpoint whose `tree` was put together from those of several files."""
    return CheckpointReader(
        location=location,
        format=kind,
        tree=tree,
        size=sum(part.size for part in parts),
        write_id=short_digest(*(part.write_id for part in parts)),
        unknown=sorted({name for part in parts for name in part.unknown}),
    )


def not_imported(location: str, unknown: Sequence[str], *, can_trust: bool = True) -> str:
    """Return the message that names the classes which a load left alone."""
    advice = " If you need that and trust the file, pass trust=True." if can_trust else ""
    names = join_truncated(unknown, 20)
    return f"{location} names {names}, which ckptmgr did not import or run.{advice}"


class ListedFolder(NamedTuple):
    """A folder and what is in it. `sizes` has only its files."""

    folder: Folder
    options: Options
    items: dict[str, Item]
    sizes: dict[str, int]

    @classmethod
    def of(cls, location: Location, options: Options) -> Self:
        """List a folder."""
        folder = open_folder(location, options)
        items = folder.items()
        sizes = {name: item.size for name, item in items.items() if not item.is_folder}
        return cls(folder, options, items, sizes)

    def below(self, name: str) -> Self:
        """List a subfolder."""
        return self.of(self.folder.locate(name), self.options)


class _Receiver(NamedTuple):
    """Memory that is to receive a file's bytes from `offset` on."""

    offset: int
    view: memoryview

    @property
    def end(self) -> int:
        return self.offset + len(self.view)


class OpenFile(NamedTuple):
    """One version of a file, and where it lies."""

    folder: Folder
    name: str
    reader: Reader

    @property
    def location(self) -> str:
        """Its path or URL."""
        return self.folder.locate(self.name)

    def json(self) -> dict[str, object]:
        """Return the JSON object that it is."""
        size = self.reader.size
        check_limit(self.location, "its JSON's size", size, MAX_HEADER_BYTES)
        return twice(self.location, lambda: parse_json(read_bytes(self.reader, 0, size)))

    def ranges(self, ranges: Iterable[tuple[int, int]]) -> list[memoryview]:
        """Read each offset and size into memory of its own. Small neighbours share a request."""
        targets = [_Receiver(offset, _room(size)) for offset, size in ranges]
        requests = _requests(targets, self.folder.chunk_size(0))

        def read(request: list[_Receiver]) -> None:
            first = request[0].offset
            size = request[-1].end - first
            if len(request) == 1:
                self.reader.read_into(request[0].view, first)
            else:
                whole = _room(size)
                self.reader.read_into(whole, first)
                for piece in request:
                    piece.view[:] = whole[piece.offset - first : piece.end - first]
            advance(size)

        with progress("Loading", sum(len(target.view) for target in targets)) as advance:
            run_parallel((partial(read, request) for request in requests), self.folder.workers)
        return [target.view for target in targets]


def _requests(targets: list[_Receiver], most_bytes: int) -> list[list[_Receiver]]:
    """Cut large targets up, and group neighbours, so that no request is over `most_bytes`."""
    pieces = []
    for offset, view in targets:
        for start in range(0, len(view), most_bytes):
            pieces.append(_Receiver(offset + start, view[start : start + most_bytes]))
    requests: list[list[_Receiver]] = []
    for piece in sorted(pieces, key=attrgetter("offset")):
        if requests and _can_join(requests[-1], piece, most_bytes):
            requests[-1].append(piece)
        else:
            requests.append([piece])
    return requests


def _can_join(request: list[_Receiver], piece: _Receiver, most_bytes: int) -> bool:
    gap = piece.offset - request[-1].end
    return 0 <= gap <= _GAP_BYTES and piece.end - request[0].offset <= most_bytes


def parse_json(data: bytes) -> dict[str, Any]:
    """Return the JSON object in `data`."""
    try:
        values = json.loads(data)
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        raise DamagedError("its JSON is cut short or broken")
    return values


def is_plain_name(name: object) -> bool:
    """Tell whether a name that one file gives for another stays inside their folder."""
    return isinstance(name, str) and name not in ("", ".", "..") and "/" not in name


def _room(size: int) -> memoryview:
    return allocate(size) if size >= _MAPPED_BYTES else memoryview(bytearray(size))
