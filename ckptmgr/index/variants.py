"""Compares the ranks' copies of each tensor, and numbers the different values that they have."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ckptmgr.errors import CheckpointError
from ckptmgr.index.digests import DIGEST_BYTES
from ckptmgr.index.entries import JobIndex, TensorEntry, TensorIndex
from ckptmgr.index.holders import (
    WHOLE,
    Cell,
    GridHolders,
    Holders,
    ListedHolders,
    Part,
    Ranks,
    as_ranks,
    join_parts,
)
from ckptmgr.index.paths import show_path


@dataclass(frozen=True)
class Alike:
    """Ranks that have the same index."""

    index: TensorIndex
    ranks: Ranks


def join_indexes(groups: Sequence[Alike]) -> JobIndex:
    """Return every entry with its holders, as if all copies of a box were equal."""
    if len(groups) == 1 and all(part is WHOLE for part in groups[0].index.values()):
        return dict.fromkeys(groups[0].index, WHOLE.holders(groups[0].ranks))
    claims: dict[TensorEntry, list[tuple[Part, Ranks]]] = {}
    for group in groups:
        for entry, part in group.index.items():
            claims.setdefault(entry, []).append((part, group.ranks))
    joined: JobIndex = {}
    known: dict[object, Holders] = {}
    for entry, parts in claims.items():
        if len(parts) > 1:  # shards add nothing to a tensor that some rank has whole
            parts = [claim for claim in parts if claim[0] == WHOLE] or parts
        key = entry.shape, *parts
        holders = known.get(key)
        if holders is None:
            holders = known[key] = join_parts(entry.shape, parts)
        joined[entry] = holders
    return joined


def require_whole(index: JobIndex) -> None:
    """Raise unless the ranks, between them, hold each element of each entry in just one box."""
    checked = set()
    for entry, holders in index.items():
        key = id(holders), entry.shape
        if key in checked:
            continue
        checked.add(key)
        if not holders.is_tiling(entry.shape):
            held = sum(cell.box.numel for cell in holders.cells(entry.shape))
            raise CheckpointError(
                f"Cannot save {show_path(entry.path[0], entry.path[1:])}: the shards on this "
                f"manager's ranks do not make up whole tensors, and hold {held:,} of its "
                f"{entry.nbytes // entry.dtype.itemsize:,} elements. Give the manager every rank "
                "that the tensor is sharded over, and not solo=True."
            )


class Variants:
    """The different values of the entries whose copies differ.

    Args:
        index: From `join_indexes`.
        groups: What that was given.
        digests: By rank, a digest of what it holds of each entry, in the order of its index.
    """

    def __init__(
        self, index: JobIndex, groups: Sequence[Alike], digests: Mapping[int, bytes]
    ) -> None:
        self._digests = digests
        self._group_of = {rank: at for at, group in enumerate(groups) for rank in group.ranks}
        self._positions = [{entry: at for at, entry in enumerate(each.index)} for each in groups]
        self._joined = index
        self._variant_of: dict[TensorEntry, dict[int, int]] = {}
        self.index: JobIndex = {}
        """Each variant of each entry, with the ranks that hold that one."""
        for entry, holders in index.items():
            if self._is_contested(entry, holders):
                self._split(entry, holders)
            else:
                self.index[entry] = holders

    def any_differs(self, entries: Iterable[TensorEntry]) -> bool:
        """Tell whether any of some entries has several variants."""
        return any(entry in self._variant_of for entry in entries)

    def stored_for(self, entry: TensorEntry, rank: int) -> TensorEntry:
        """Return the variant of an entry that a rank has."""
        variant = self._variant_of.get(entry, {}).get(rank, 0)
        return entry._replace(variant=variant) if variant else entry

    def identity(self, entry: TensorEntry, rank: int) -> object:
        """Return something that is equal for two ranks' entries if their values are."""
        if self._joined[entry].of_whole:
            return self._digest(rank, self.position(entry, rank))
        return self.stored_for(entry, rank)

    def position(self, entry: TensorEntry, rank: int) -> int:
        """Return where an entry is in a rank's index."""
        return self._positions[self._group_of[rank]][entry]

    def _digest(self, rank: int, position: int) -> bytes:
        return self._digests[rank][position * DIGEST_BYTES : (position + 1) * DIGEST_BYTES]

    def _digests_of(self, entry: TensorEntry, ranks: Iterable[int]) -> list[bytes]:
        positions: dict[int, int] = {}
        digests = []
        for rank in ranks:
            group = self._group_of[rank]
            if group not in positions:
                positions[group] = self._positions[group][entry]
            digests.append(self._digest(rank, positions[group]))
        return digests

    def _is_contested(self, entry: TensorEntry, holders: Holders) -> bool:
        replicas = (ranks for ranks in holders.replica_groups() if len(ranks) > 1)
        return any(len(set(self._digests_of(entry, ranks))) > 1 for ranks in replicas)

    def _split(self, entry: TensorEntry, holders: Holders) -> None:
        """Make a whole copy of the first holders of all boxes, another of the second, and so on."""
        cells = holders.cells(entry.shape)
        copies: dict[tuple[bytes, ...], list[list[int]]] = {}
        for layer in range(max(len(cell.ranks) for cell in cells)):
            ranks = [cell.ranks[min(layer, len(cell.ranks) - 1)] for cell in cells]
            copies.setdefault(tuple(self._digests_of(entry, ranks)), []).append(ranks)
        self._variant_of[entry] = {}
        for variant, layers in enumerate(copies.values()):
            by_cell = [as_ranks(ranks) for ranks in zip(*layers, strict=True)]
            for ranks_of_cell in by_cell:
                for rank in ranks_of_cell:
                    self._variant_of[entry].setdefault(rank, variant)
            own: Holders = GridHolders(WHOLE, by_cell[0])
            if not holders.of_whole:
                boxes = (cell.box for cell in cells)
                own = ListedHolders(tuple(map(Cell, boxes, by_cell)))
            self.index[entry._replace(variant=variant)] = own
