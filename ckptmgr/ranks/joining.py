"""Joins the ranks' trees of one object into one, and notes where each rank's differs from that."""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ckptmgr.index.entries import Role, TensorEntry
from ckptmgr.index.holders import Ranks, includes
from ckptmgr.index.paths import KeyPath
from ckptmgr.index.variants import Variants
from ckptmgr.objects.internals import versions_of, with_versions
from ckptmgr.objects.metadata import Changes, Saved
from ckptmgr.ranks.naming import is_by_name
from ckptmgr.ranks.reports import Tree, digest_of
from ckptmgr.serialization.indexing import entries_in, with_entries
from ckptmgr.serialization.plain import Note
from ckptmgr.serialization.walk import only_scalars, walk, without_repeats

VALUE = "value"
ABOUT = "about"
"""With `VALUE`, the first keys of the paths that lead into an object's state and its metadata."""

_MOST_COMPARED = 1000  # items that are compared one by one, and not as a whole


class Held(NamedTuple):
    """A node that some ranks have, apart from the values of its tensors."""

    ranks: Ranks
    node: Any


class Difference(NamedTuple):
    """A value of which the ranks have several versions."""

    path: KeyPath
    versions: list[object]
    """The one in the joined tree is first."""


class Joined(NamedTuple):
    """One object's state on all ranks."""

    saved: Saved
    """It has every key that any rank has, with the value of the lowest such rank."""
    changes: dict[int, Changes]
    """By rank, what turns that into the rank's own."""
    differences: list[Difference]


def join_object(
    trees: Sequence[tuple[Ranks, Tree]],
    variants: Variants,
    unchanged: Mapping[int, Collection[int]],
    may_be_stale: Callable[[KeyPath], bool],
) -> Joined:
    """Join one object.

    Args:
        trees: Each different tree, with the ranks that have it.
        variants: How the tensors' values differ.
        unchanged: By rank, the positions of the entries that are as they were built or loaded.
        may_be_stale: Tells where such a copy counts as not held, if another rank has changed its.
    """
    first = trees[0][1]
    held = []
    for ranks, tree in trees:
        about = {key: item for key, item in tree.saved.metadata.items() if key != "types"}
        held.append(Held(ranks, {VALUE: tree.saved.value, ABOUT: about}))
    knots = {path for _, node in held for path in _knots(node)}
    join = _Join(first, variants, unchanged, may_be_stale, knots)
    root = join.visit((), held)
    notes = join.notes([Held(ranks, tree.saved.metadata["types"]) for ranks, tree in trees])
    value = _with_all_versions(root[VALUE], [tree.saved.value for _, tree in trees])
    return Joined(Saved(value, root[ABOUT] | {"types": notes}), join.changes, join.differences)


class _Join:
    def __init__(
        self,
        first: Tree,
        variants: Variants,
        unchanged: Mapping[int, Collection[int]],
        may_be_stale: Callable[[KeyPath], bool],
        knots: Collection[KeyPath],
    ) -> None:
        self._knots = knots
        self._is_module = first.traits.is_module
        self._is_by_name = is_by_name(first.saved)
        self._is_partial = first.traits.is_partial
        self._variants = variants
        self._unchanged = unchanged
        self._may_be_stale = may_be_stale
        self._origins: dict[KeyPath, int] = {}
        self._stale: dict[KeyPath, set[int]] = {}
        self._copies: dict[object, object] = {}
        self.changes: dict[int, Changes] = defaultdict(lambda: {"values": [], "keys": []})
        self.differences: list[Difference] = []

    def visit(self, path: KeyPath, held: Sequence[Held]) -> Any:
        """Return the joined node."""
        self._origins[path] = held[0].ranks[0]
        if not self._is_branch(path, [node for _, node in held]):
            return self._join_values(path, held)
        first = held[0].node
        if isinstance(first, dict):
            return self._join_dicts(path, held)
        return type(first)(
            self.visit((*path, at), [Held(ranks, node[at]) for ranks, node in held])
            for at in range(len(first))
        )

    def notes(self, held: Sequence[Held]) -> list[Note]:
        """Return the notes of the joined value. Each comes from the rank that its node is from."""
        joined = [
            note
            for ranks, notes in held
            for note in notes
            if includes(ranks, self._origin_of((VALUE, *note[0])))
        ]
        for ranks, notes in held:
            if not self._is_partial and _in_order(notes) != _in_order(joined):
                for rank in ranks:
                    self.changes[rank]["types"] = notes
        return joined

    def _origin_of(self, path: KeyPath) -> int:
        while path not in self._origins:
            path = path[:-1]
        return self._origins[path]

    def _is_branch(self, path: KeyPath, nodes: list[Any]) -> bool:
        first = nodes[0]
        if self._is_parameters_state(path) or any(type(node) is not type(first) for node in nodes):
            return False
        if is_extra(path) or (path in self._knots and not self._is_union(path)):
            return False
        if isinstance(first, dict):
            return self._is_by_name or path[:1] != (VALUE,) or not any(map(_is_table, nodes))
        if type(first) in (list, tuple):
            is_table = only_scalars(first) or (path[0] == VALUE and len(first) > _MOST_COMPARED)
            return not is_table and all(len(node) == len(first) for node in nodes)
        return False

    def _is_union(self, path: KeyPath) -> bool:
        """Tell whether a dict must get every rank's keys, whatever its values share."""
        if self._is_by_name and path[:2] in ((VALUE, "state"), (VALUE, "param_groups")):
            return len(path) <= 3
        if path == (VALUE,):
            return self._is_by_name or self._is_module
        return path in ((), (ABOUT,), (ABOUT, "extras"))

    def _is_parameters_state(self, path: KeyPath) -> bool:
        """One parameter's state is never a mixture of several ranks'."""
        return self._is_by_name and len(path) == 3 and path[:2] == (VALUE, "state")

    def _join_dicts(self, path: KeyPath, held: Sequence[Held]) -> dict[object, object]:
        children: dict[object, list[Held]] = defaultdict(list)
        for ranks, node in held:
            for key, child in node.items():
                children[key].append(Held(ranks, child))
        joined: dict[object, object] = copy.copy(held[0].node)
        for key, some in children.items():
            joined[key] = self.visit((*path, key), some)
        if not self._is_partial:
            self._note_keys(path, held, list(joined))
        return joined

    def _note_keys(self, path: KeyPath, held: Sequence[Held], joined: list[object]) -> None:
        """Record the keys of each rank that lacks some of the joined ones, or orders them anew."""
        dropped = {}
        if self._is_parameters_state((*path, None)):
            dropped = {each[-1]: ranks for each, ranks in self._stale.items()}
        for ranks, node in held:
            keys = list(node)
            if keys == joined and not dropped:
                continue
            for rank in ranks:
                own = [key for key in keys if rank not in dropped.get(key, ())] if dropped else keys
                if own != joined:
                    self.changes[rank]["keys"].append((path, own))

    def _join_values(self, path: KeyPath, held: Sequence[Held]) -> object:
        versions = self._versions(held)
        if len(versions) > 1 and self._may_be_stale(path):
            versions = self._without_stale(path, versions)
        self._origins[path] = versions[0][0].ranks[0]
        values = [self._stored(some[0].node, some[0].ranks[0]) for some in versions]
        for value, some in zip(values[1:], versions[1:], strict=True):
            change = path, value
            for ranks, _ in some:
                for rank in ranks:
                    self.changes[rank]["values"].append(change)
        if len(values) > 1:
            self.differences.append(Difference(path, values))
        return values[0]

    def _versions(self, held: Sequence[Held]) -> list[list[Held]]:
        """Group the ranks by their value. The lowest rank's group comes first."""
        if len(held) == 1 and not self._variants.any_differs(entries_in(held[0].node)):
            return [list(held)]
        groups: dict[object, list[Held]] = defaultdict(list)
        for ranks, node in held:
            entries = entries_in(node)
            # Two tensors are tied if they have one entry, so in a script's data that counts too.
            outline = _outline(node), *(entry for entry in entries if entry.role == Role.OTHER)
            parts = [ranks]
            if self._variants.any_differs(entries):
                parts = [(rank,) for rank in ranks]
            for part in parts:
                values = tuple(self._variants.identity(entry, part[0]) for entry in entries)
                groups[outline, values].append(Held(part, node))
        return sorted(groups.values(), key=lambda some: min(ranks[0] for ranks, _ in some))

    def _without_stale(self, path: KeyPath, versions: list[list[Held]]) -> list[list[Held]]:
        current = []
        stale: set[int] = set()
        for some in versions:
            if all(self._is_unchanged(node, rank) for ranks, node in some for rank in ranks):
                stale.update(rank for ranks, _ in some for rank in ranks)
            else:
                current.append(some)
        if not current:
            return versions
        self._stale[path] = stale
        return current

    def _is_unchanged(self, node: object, rank: int) -> bool:
        positions = [self._variants.position(entry, rank) for entry in entries_in(node)]
        return bool(positions) and all(each in self._unchanged[rank] for each in positions)

    def _stored(self, node: object, rank: int) -> object:
        """Return a node whose tensors refer to a rank's own variants."""

        def stored_for(entry: TensorEntry) -> TensorEntry:
            return self._variants.stored_for(entry, rank)

        if not self._variants.any_differs(entries_in(node)):
            return node
        return with_entries(node, stored_for, self._copies)


def _knots(node: object) -> Iterator[KeyPath]:
    """Yield the paths of the shared containers, and of the least ones that hold all their uses.

    A rank gets each of those whole, since a mixture of several ranks' would share nothing.
    """
    _, repeats = without_repeats(node)
    for first, later in repeats:
        yield first
        yield later
        common = 0
        while common < min(len(first), len(later)) and first[common] == later[common]:
            common += 1
        yield first[:common]


def _in_order(notes: list[Note]) -> list[str]:
    """Spell out some notes, but not those that they nest, which could be exponentially many."""
    spelled = []
    for path, kind, detail in notes:
        if kind == "again":  # it has the notes of its first occurrence
            detail = None
        elif kind == "items":
            detail = digest_of(detail)
        spelled.append(repr((path, kind, detail)))
    return sorted(spelled)


def is_extra(path: KeyPath) -> bool:
    """Tell whether a path leads to one extra, which is never a mixture of several ranks'."""
    return len(path) == 3 and path[:2] == (ABOUT, "extras")


def _is_table(node: dict[object, object]) -> bool:
    return len(node) > _MOST_COMPARED and only_scalars(node.values())


def _outline(node: object) -> bytes:
    """Return a digest of all but the tensors' values, and the entries that those lie in."""

    def in_order(_: KeyPath, members: set[object]) -> object:
        return set, sorted(map(repr, members))

    return digest_of(walk(with_entries(node, lambda entry: None, {}), set, in_order))


def _with_all_versions(joined: object, values: Sequence[object]) -> Any:
    """Give a joined state dict the versions of every stage's modules."""
    found = [versions for value in values if (versions := versions_of(value))]
    if len(found) < 2 or not isinstance(joined, dict):
        return joined
    every: dict[str, Mapping[str, object]] = {}
    for versions in found:
        every = dict(versions) | every
    return with_versions(joined, every)
