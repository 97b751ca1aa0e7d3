"""`CheckpointReader`, and the helpers that the readers of all formats share."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from ckptmgr.archive.buffers import allocate
from ckptmgr.archive.limits import MAX_HEADER_BYTES, check_limit
from ckptmgr.archive.metadata import Metadata
from ckptmgr.archive.reader import twice
from ckptmgr.archive.sniffing import read_bytes
from ckptmgr.errors import DamagedError, join_truncated
from ckptmgr.progress import progress
from ckptmgr.serialization.plain import Note
from ckptmgr.storage import Folder, Reader
from ckptmgr.threads import run_parallel

_MAPPED_BYTES = 2 << 20
_GAP_BYTES = 64


@dataclass(frozen=True, kw_only=True)
class CheckpointReader:
    """An open checkpoint. `tree.lazy.read` gives any part of `tree` its real tensors.

    Attributes:
        location: The file or folder that it turned out to be.
        format: `zip`, `legacy`, `safetensors`, `dcp`, `trainer` or `accelerate`.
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
    format: str
    tree: Any
    size: int
    write_id: str
    metadata: Metadata | None = None
    header: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[Note] = ()
    unknown: Sequence[str] = ()
    is_pretrained: bool = False
    adapter_config: Mapping[str, object] = field(default_factory=dict)


def not_imported(location: str, unknown: Sequence[str], *, can_trust: bool = True) -> str:
    """Return the message that names the classes which a load left alone."""
    advice = " If you need that and trust the file, pass trust=True." if can_trust else ""
    names = join_truncated(unknown, 20)
    return f"{location} names {names}, which ckptmgr did not import or run.{advice}"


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
        check_limit(self.location, "its JSON's size", self.reader.size, MAX_HEADER_BYTES)
        return twice(
            self.location, lambda: parse_json(read_bytes(self.reader, 0, self.reader.size))
        )

    def ranges(self, ranges: Iterable[tuple[int, int]]) -> list[memoryview]:
        """Read each offset and size into memory of its own. Small neighbours share a request."""
        targets = [(offset, _room(size)) for offset, size in ranges]
        step = self.folder.chunk_size(0)
        pieces = [(at + i, v[i : i + step]) for at, v in targets for i in range(0, len(v), step)]
        requests: list[list[tuple[int, memoryview]]] = []
        start = end = -step
        for offset, view in sorted(pieces, key=lambda piece: piece[0]):
            if not 0 <= offset - end <= _GAP_BYTES or offset + len(view) - start > step:
                requests.append([])
                start = offset
            requests[-1].append((offset, view))
            end = offset + len(view)

        def read(request: list[tuple[int, memoryview]]) -> None:
            first, (last, view) = request[0][0], request[-1]
            whole = view if len(request) == 1 else _room(last + len(view) - first)
            self.reader.read_into(whole, first)
            for offset, view in request if len(request) > 1 else ():
                view[:] = whole[offset - first : offset - first + len(view)]
            advance(len(whole))

        with progress("Loading", sum(len(view) for _, view in targets)) as advance:
            run_parallel((partial(read, request) for request in requests), self.folder.workers)
        return [view for _, view in targets]


def parse_json(data: bytes) -> dict[str, Any]:
    """Return the JSON object in `data`."""
    try:
        if isinstance(values := json.loads(data), dict):
            return values
    except (ValueError, RecursionError):
        pass
    raise DamagedError("its JSON is cut short or broken")


def is_plain_name(name: object) -> bool:
    """Tell whether a name that one file gives for another stays inside their folder."""
    return isinstance(name, str) and name not in ("", ".", "..") and "/" not in name


def _room(size: int) -> memoryview:
    return allocate(size) if size >= _MAPPED_BYTES else memoryview(bytearray(size))
