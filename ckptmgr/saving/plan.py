"""Decides which rank writes which bytes of which file, without any process or tensor."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache
from typing import Literal, NamedTuple

from ckptmgr.archive.limits import MAX_DIRECTORY_BYTES, MAX_PICKLE_BYTES
from ckptmgr.archive.writer import Place, end_of, lay_out, records_in
from ckptmgr.distributed.transfers import BUCKET_BYTES, Move, TransferPlan, plan_transfers
from ckptmgr.errors import CheckpointError
from ckptmgr.formats.shards import StoredShard
from ckptmgr.index.boxes import Box, Boxes
from ckptmgr.index.entries import SMALL_BYTES, Role, TensorEntry, TensorIndex
from ckptmgr.index.paths import show_path

Mode = Literal["main", "node", "all", "sharded"]

Holders = dict[Box, list[int]]
"""The boxes of one entry, each with the ranks that may supply it."""


class Layout(NamedTuple):
    """How the ranks are to write, and the chunk size that the store prefers."""

    chunk_size: Callable[[int], int]
    mode: Mode = "main"
    leaders: Sequence[int] = (0,)
    is_stable: bool = False
    """Whether tensors that are likely to stay the same should lie together."""


class FilePlan(NamedTuple):
    """One rank's share of a file. The pickle and the directory follow the records listed here."""

    records: list[tuple[TensorEntry, Box]]
    places: list[Place]
    span: range
    """The offsets of its chunks."""
    remote: Collection[int] = ()
    """The records whose values are sent by other ranks."""

    @property
    def nbytes(self) -> int:
        """The memory that a copy of all its chunks takes."""
        return len(self.span) * self.span.step

    @property
    def chunks_per_step(self) -> int:
        """How many chunks one step of the transfer fills."""
        return max(BUCKET_BYTES // self.span.step, 1)


class WritePlan(NamedTuple):
    """What one rank writes of `checkpoint-N.pth`, its shard file, and what it sends and gets."""

    file: FilePlan | None
    shard: FilePlan | None
    transfers: TransferPlan


class WritePlans(NamedTuple):
    """Every rank's plan, and where each entry will lie."""

    ranks: list[WritePlan]
    keys: dict[TensorEntry, str]
    stored: dict[TensorEntry, list[StoredShard]]


def plan_write(
    entries: Sequence[TensorEntry],
    indexes: Sequence[TensorIndex],
    layout: Layout,
    agreed: Collection[tuple[TensorEntry, Box | None]] = (),
) -> WritePlans:
    """Plan a checkpoint of `entries`, given each rank's index.

    A box that several ranks hold comes from the lowest, unless they are shown to have `agreed`.
    """
    world_size = len(indexes)
    is_alone = world_size == 1 and layout.mode != "sharded"  # then only shards need a look
    held = [e for e, boxes in indexes[0].items() if boxes is not None] if is_alone else entries
    holders = _holders(held, indexes if held else (), agreed)
    in_file = _in_order([entry for entry in entries if not entry.in_shards], layout)
    all_of = cache(Box.whole)
    whole = _file_plan([(entry, all_of(entry.shape)) for entry in in_file], layout)
    files: dict[int, FilePlan] = {}
    moves: list[Move] = []
    boxes: dict[TensorEntry, Boxes] = {}
    for span, writers in _spans(whole.span, layout, world_size):
        share = whole._replace(span=span)
        found = [*_moves(share, writers, holders, boxes)] if world_size > 1 else []
        moves += (move for _, move in found)
        files |= dict.fromkeys(writers, share._replace(remote={record for record, _ in found}))
    shards: list[FilePlan | None] = [None] * world_size
    stored: dict[TensorEntry, list[StoredShard]] = {}
    if layout.mode == "sharded":
        stored, records = _deal([e for e in entries if e.in_shards], holders, world_size)
        shards = [_file_plan(each, layout) for each in records]
    transfers = plan_transfers(moves, world_size)
    plans = [WritePlan(files.get(r), shards[r], transfers[r]) for r in range(world_size)]
    return WritePlans(plans, {entry: str(key) for key, entry in enumerate(in_file)}, stored)


def _holders(
    entries: Sequence[TensorEntry],
    indexes: Sequence[TensorIndex],
    agreed: Collection[tuple[TensorEntry, Box | None]],
) -> dict[TensorEntry, Holders]:
    found: dict[TensorEntry, dict[Box | None, list[int]]] = {entry: {} for entry in entries}
    for rank, index in enumerate(indexes):
        for entry, boxes in index.items():
            if (held := found.get(entry)) is not None:
                for box in (None,) if boxes is None else boxes:
                    held.setdefault(box, []).append(rank)
    holders = {}
    for entry, held in found.items():
        whole = Box.whole(entry.shape)
        if None in held:  # rank 0 is sent the small ones that it lacks, along with the tree
            held = {None: [0] if entry.nbytes < SMALL_BYTES else held[None]}
        holders[entry] = {
            box or whole: ranks if (entry, box) in agreed else ranks[:1]
            for box, ranks in held.items()
        }
        if None not in held:
            _require_whole(entry, holders[entry])
    return holders


def _require_whole(entry: TensorEntry, boxes: Collection[Box]) -> None:
    held, wanted = sum(box.numel for box in boxes), Box.whole(entry.shape).numel
    among = Boxes(boxes)
    if held != wanted or any(other != box for box in boxes for other, _ in among.overlaps(box)):
        raise CheckpointError(
            f"Cannot save {show_path(entry.path[0], entry.path[1:])}: the shards on this manager's "
            f"ranks do not make up whole tensors, and hold {held:,} of its {wanted:,} elements. "
            "Give the manager every rank that the tensor is sharded over, and not solo=True."
        )


def _in_order(entries: list[TensorEntry], layout: Layout) -> list[TensorEntry]:
    """Order the entries. An object's stay together, so a resume can free its memory at once."""
    if layout.is_stable:
        # Modules come first. An optimizer's state appears after its first step, and that shifts
        # everything behind it.
        names = (e.path[:1] for e in sorted(entries, key=lambda entry: entry.role < Role.FROZEN))
        objects = {name: at for at, name in enumerate(dict.fromkeys(names))}

        def stable_first(entry: TensorEntry) -> tuple[int, bool, int]:
            size = -entry.nbytes if entry.role not in (Role.OTHER, Role.OPTIMIZER_STATE) else 0
            return objects[entry.path[:1]], entry.role != Role.FROZEN, size

        entries = sorted(entries, key=stable_first)
    if layout.mode == "all":  # rank 0 has the small ones, and writes the end
        entries = sorted(entries, key=lambda entry: entry.nbytes < SMALL_BYTES)
    return entries


def _file_plan(records: list[tuple[TensorEntry, Box]], layout: Layout) -> FilePlan:
    places = lay_out(
        (f"data/{key}", math.prod(box.sizes) * entry.dtype.itemsize)
        for key, (entry, box) in enumerate(records)
    )
    chunk_size = layout.chunk_size(end_of(places) + MAX_PICKLE_BYTES + MAX_DIRECTORY_BYTES)
    return FilePlan(records, places, range(0, end_of(places) + 1, chunk_size))


def _spans(chunks: range, layout: Layout, world_size: int) -> list[tuple[range, Sequence[int]]]:
    if layout.mode != "all":
        return [(chunks, layout.leaders)]
    cuts = [len(chunks) * share // world_size for share in range(world_size + 1)]
    writers = [*range(1, world_size), 0]
    return [(chunks[cuts[at] : cuts[at + 1]], [rank]) for at, rank in enumerate(writers)]


def _moves(
    share: FilePlan,
    writers: Sequence[int],
    holders: Mapping[TensorEntry, Holders],
    boxes: dict[TensorEntry, Boxes],
) -> Iterator[tuple[int, Move]]:
    """Yield the moves that bring `writers` what they lack of a share, each with its record."""
    per_step = share.chunks_per_step
    for step, start in enumerate(share.span[::per_step]):
        end = min(start + per_step * share.span.step, share.span[-1] + share.span.step)
        for index in records_in(share.places, start, end):
            (entry, whole), place = share.records[index], share.places[index]
            if {*writers} <= {*holders[entry].get(whole, ())}:
                continue
            if entry not in boxes:
                boxes[entry] = Boxes(holders[entry])
            first, last = max(start - place.start, 0), min(end, place.end) - place.start
            for run in whole.runs(first // entry.dtype.itemsize, last // entry.dtype.itemsize):
                for box, shared in boxes[entry].overlaps(run):
                    ranks = holders[entry][box]
                    source = writers[0] if writers[0] in ranks else ranks[0]
                    yield index, Move(step, source, writers, entry, shared, entry.dtype)


def _deal(
    entries: Sequence[TensorEntry], holders: Mapping[TensorEntry, Holders], world_size: int
) -> tuple[dict[TensorEntry, list[StoredShard]], list[list[tuple[TensorEntry, Box]]]]:
    """Give each slab to the least busy rank that holds it, starting with those held only once."""
    slabs = [
        (entry, slab, ranks)
        for entry in entries
        for box, ranks in holders[entry].items()
        for slab in box.slabs(entry.dtype.itemsize)
    ]
    loads: dict[int, int] = defaultdict(int)
    writers = {}
    for at in sorted(
        range(len(slabs)), key=lambda at: (len(slabs[at][2]) > 1, -slabs[at][1].numel)
    ):
        entry, slab, ranks = slabs[at]
        writers[at] = min(ranks, key=loads.__getitem__)
        loads[writers[at]] += slab.numel * entry.dtype.itemsize
    stored: dict[TensorEntry, list[StoredShard]] = {entry: [] for entry in entries}
    records: list[list[tuple[TensorEntry, Box]]] = [[] for _ in range(world_size)]
    for at, (entry, slab, _) in enumerate(slabs):
        stored[entry].append(StoredShard(writers[at], len(records[writers[at]]), slab))
        records[writers[at]].append((entry, slab))
    return stored, records
