"""What the ranks tell rank 0 of their state in a save.

Each first sends a few digests. Rank 0 then asks for details only where those differ, and only from
one of the ranks that have the same digest.
"""

import io
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import xxhash

from ckptmgr.index.entries import TensorEntry, TensorIndex
from ckptmgr.index.holders import Ranks, as_ranks
from ckptmgr.objects.metadata import RankState, Saved
from ckptmgr.serialization.indexing import TensorRef
from ckptmgr.serialization.walk import without_repeats


class Traits(NamedTuple):
    """What the comparison must know of an object, beside its values."""

    is_module: bool = False
    is_optimizer: bool = False
    is_average: bool = False
    is_partial: bool = False
    """Whether it is built to hold only some of its state on each rank, as under ZeRO."""
    declared: tuple[str, ...] = ()
    """The keys that DDP or FSDP was told to leave to each rank."""


class Tree(NamedTuple):
    """One rank's state of one object, with a `TensorRef` for each tensor."""

    saved: Saved
    traits: Traits


@dataclass(frozen=True)
class Summary:
    """The digests that every rank sends at each save."""

    index: bytes
    trees: dict[str, bytes]
    """By object. These cover everything except the tensors' values."""
    values: bytes
    """Of all the tensors that it holds whole."""
    has_replicated_shards: bool


class Requests(NamedTuple):
    """What rank 0 asks for, once it has every `Summary`."""

    index_from: set[int]
    trees_from: dict[int, list[str]]
    wants_versions: bool


class Versions(NamedTuple):
    """A digest for each entry of a rank's index, in that order."""

    digests: bytes
    unchanged: frozenset[int]
    """The positions of the entries that are as they were built or loaded."""


@dataclass(frozen=True)
class Report:
    """One rank's answer to the `Requests`."""

    index: TensorIndex | None
    trees: dict[str, Tree]
    versions: Versions | None
    own: RankState
    """What is registered as this rank's own."""
    own_entries: list[TensorEntry]
    """The tensors of that, apart from those that are carried."""
    carried: dict[TensorEntry, bytes]
    """The values of its small tensors, which are not worth a transfer."""


def digest_of(data: object) -> bytes:
    """Return a digest of plain data, and of which containers in it are shared.

    Equal data has an equal one, unless it holds a set.
    """
    kinds: dict[object, str] = {}

    def in_brief(leaf: object) -> object:
        """A large tree is mostly tensors of a few kinds, whose classes are slow to pickle."""
        if type(leaf) is not TensorRef or leaf.quantizer is not None or leaf.entry is None:
            return leaf
        kind = leaf.dtype, leaf.shape, leaf.requires_grad, leaf.offset, leaf.stride, leaf.entry[1:]
        if kind not in kinds:
            kinds[kind] = repr(kind)
        return leaf.entry.path, kinds[kind]

    tree, _ = without_repeats(data, in_brief)
    file = io.BytesIO()
    pickler = pickle.Pickler(file)
    pickler.fast = True  # or it would matter which equal strings are one object
    pickler.dump(tree)
    return xxhash.xxh3_128_digest(file.getbuffer())


def requests_for(summaries: Mapping[int, Summary], known_indexes: set[bytes]) -> Requests:
    """Decide which ranks are to send what."""
    by_index = group_ranks({rank: summary.index for rank, summary in summaries.items()})
    index_from = {ranks[0] for digest, ranks in by_index.items() if digest not in known_indexes}
    trees_from: dict[int, list[str]] = {}
    for name, groups in group_trees(summaries).items():
        for ranks in groups:
            trees_from.setdefault(ranks[0], []).append(name)
    first = summaries[0]
    are_alike = all(summary == first for summary in summaries.values())
    return Requests(index_from, trees_from, not are_alike or first.has_replicated_shards)


def group_trees(summaries: Mapping[int, Summary]) -> dict[str, list[Ranks]]:
    """Return, for each object, the groups of ranks whose trees are equal."""
    digests: dict[str, dict[int, bytes]] = {}
    for rank, summary in summaries.items():
        for name, digest in summary.trees.items():
            digests.setdefault(name, {})[rank] = digest
    return {name: list(group_ranks(by_rank).values()) for name, by_rank in digests.items()}


def group_ranks(digests: Mapping[int, bytes]) -> dict[bytes, Ranks]:
    """Return the ranks that have each digest."""
    groups: dict[bytes, list[int]] = {}
    for rank, digest in digests.items():
        groups.setdefault(digest, []).append(rank)
    return {digest: as_ranks(ranks) for digest, ranks in groups.items()}
