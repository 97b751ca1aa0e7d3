"""On rank 0, puts the ranks' reports together as one checkpoint. No tensor's values are needed."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ckptmgr.errors import join_truncated
from ckptmgr.index.entries import JobIndex, Role, TensorEntry, TensorIndex
from ckptmgr.index.holders import WHOLE, GridHolders, Ranks
from ckptmgr.index.paths import KeyPath, show_path
from ckptmgr.index.variants import Alike, Variants, join_indexes, require_whole
from ckptmgr.logs import Notice
from ckptmgr.objects.metadata import RankState, Saved
from ckptmgr.ranks.joining import ABOUT, VALUE, Difference, Joined, join_object
from ckptmgr.ranks.naming import by_number, is_by_name
from ckptmgr.ranks.reports import Report, Summary, Tree, group_ranks, group_trees
from ckptmgr.serialization.indexing import entries_in, with_entries

_Trees = list[tuple[Ranks, Tree]]
"""Each different tree of one object, with the ranks that have it."""

_STATE_IN_METADATA = ("counters", "extras")


@dataclass(frozen=True)
class Compared:
    """All that a checkpoint holds of the ranks' state."""

    index: JobIndex
    objects: dict[str, Saved]
    ranks: list[RankState]
    carried: dict[TensorEntry, bytes]
    """The entries that are not in the index, with their values."""
    notice: Notice | None


class Comparison:
    """Compares the ranks at each save. It keeps their indexes, which rarely change."""

    def __init__(self) -> None:
        self._indexes: dict[bytes, TensorIndex] = {}
        self._groups: dict[bytes, Ranks] = {}
        self._joined: JobIndex = {}
        self._has_warned = False

    def known_indexes(self) -> set[bytes]:
        """Return the digests of the indexes that no rank needs to send."""
        return set(self._indexes)

    def compare(
        self,
        summaries: Mapping[int, Summary],
        reports: Mapping[int, Report],
        shard_shapes: Collection[tuple[int, ...]],
    ) -> Compared:
        """Join the ranks' state. `shard_shapes` are those of rank 0's shards of the parameters."""
        alike = self._take_indexes(summaries, reports)
        trees = {
            name: [(ranks, reports[ranks[0]].trees[name]) for ranks in groups]
            for name, groups in group_trees(summaries).items()
        }
        own = [report.own for report in reports.values()]
        if reports[0].versions is None:
            objects = {name: some[0][1].saved for name, some in trees.items()}
            index = dict(self._joined)
            notice = None
        else:
            differing = _Differing(self._joined, alike, reports, shard_shapes)
            objects, own, index, notice = differing.join(trees, own)
        carried: dict[TensorEntry, bytes] = {}
        for rank, report in reports.items():
            index |= dict.fromkeys(report.own_entries, GridHolders(WHOLE, range(rank, rank + 1)))
            carried |= report.carried
        require_whole(index)
        if self._has_warned:
            notice = None
        self._has_warned |= notice is not None
        numbered = {name: by_number(saved) for name, saved in objects.items()}
        return Compared(index, numbered, own, carried, notice)

    def _take_indexes(
        self, summaries: Mapping[int, Summary], reports: Mapping[int, Report]
    ) -> list[Alike]:
        groups = group_ranks({rank: summary.index for rank, summary in summaries.items()})
        indexes = {}
        for digest, ranks in groups.items():
            sent = reports[ranks[0]].index
            indexes[digest] = self._indexes[digest] if sent is None else sent
        alike = [Alike(indexes[digest], ranks) for digest, ranks in groups.items()]
        if groups != self._groups:
            self._joined = join_indexes(alike)
        self._indexes = indexes
        self._groups = groups
        return alike


class _Differing:
    """The comparison in detail, for ranks whose summaries are not all the same."""

    def __init__(
        self,
        index: JobIndex,
        alike: list[Alike],
        reports: Mapping[int, Report],
        shard_shapes: Collection[tuple[int, ...]],
    ) -> None:
        versions = {rank: each.versions for rank, each in reports.items() if each.versions}
        digests = {rank: each.digests for rank, each in versions.items()}
        self._variants = Variants(index, alike, digests)
        self._unchanged = {rank: each.unchanged for rank, each in versions.items()}
        self._shard_shapes = shard_shapes
        # These are about the objects that others follow, and go by names such as "model.0.weight".
        self._differing: set[str] = set()
        self._experts: set[str] = set()
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._has_own_weights = False
        self._has_stages = False

    def join(
        self, trees: Mapping[str, _Trees], own: list[RankState]
    ) -> tuple[dict[str, Saved], list[RankState], JobIndex, Notice | None]:
        """Return the objects, each rank's own state, the entries that those use, and a warning."""
        joined: dict[str, Joined] = {}
        for name in sorted(trees, key=lambda name: _follows_weights(trees[name][0][1])):
            joined[name] = self._join(name, trees[name])
            if not _follows_weights(trees[name][0][1]):
                self._note_weights(name, trees[name], joined[name])
        objects = {name: self._described(name, trees[name], joined[name]) for name in trees}
        ranks = [self._own_state(rank, state, joined) for rank, state in enumerate(own)]
        used = set(entries_in([[tuple(saved) for saved in objects.values()], ranks]))
        index = {entry: held for entry, held in self._variants.index.items() if entry in used}
        return objects, ranks, index, self._unreduced(trees, joined)

    def _join(self, name: str, trees: _Trees) -> Joined:
        saved, traits = trees[0][1]
        if len(trees) == 1 and not self._variants.any_differs(entries_in(tuple(saved))):
            return Joined(saved, {}, [])

        def may_be_stale(path: KeyPath) -> bool:
            """What follows a rank's own weights is its own, even if it has not changed."""
            if is_by_name(saved):
                parameter = _parameter_at(path)
                return isinstance(parameter, str) and parameter not in self._differing
            return traits.is_average and not (self._has_own_weights or self._has_stages)

        return join_object(trees, self._variants, self._unchanged, may_be_stale)

    def _note_weights(self, name: str, trees: _Trees, joined: Joined) -> None:
        declared = {key for _, tree in trees for key in tree.traits.declared}
        for path, versions in joined.differences:
            if path[0] == VALUE:
                self._differing.add(_dotted(name, path[1:]))
                self._has_own_weights |= _highest_role(versions) >= Role.FROZEN
                if path[1:2] and path[1] in declared:
                    self._experts.add(_dotted(name, path[1:2]))
        if trees[0][1].traits.is_module:
            state = joined.saved.value
            self._has_stages |= any(tree.saved.value.keys() != state.keys() for _, tree in trees)
            for key, value in state.items():
                for entry in entries_in(value):
                    self._shapes[f"{name}.{key}"] = getattr(value, "shape", entry.shape)

    def _described(self, name: str, trees: _Trees, joined: Joined) -> Saved:
        """Return an object with a record of what differs, and of what rank 0's cannot replace."""
        differences = [each for each in joined.differences if _is_state(each.path)]
        if not differences:
            return joined.saved
        metadata = joined.saved.metadata.copy()
        metadata["differs"] = [each.path for each in differences]
        local = {self._irreplaceable(name, trees, each) for each in differences}
        if names := sorted(each for each in local if each is not None):
            metadata["local"] = names
        return Saved(joined.saved.value, metadata)

    def _irreplaceable(self, name: str, trees: _Trees, difference: Difference) -> str | None:
        """Return a value's name if it is an expert's, or only a slice of a parameter's state."""
        path, versions = difference
        saved, traits = trees[0][1]
        if path[0] != VALUE:
            return None
        entries = [entry for entry in entries_in(versions) if entry.shape]
        label = ".".join(map(str, path[1:])) or name
        if traits.is_module:
            is_declared = any(path[1] in tree.traits.declared for _, tree in trees if path[1:])
            return str(path[1]) if is_declared else None
        if is_by_name(saved):
            parameter = _parameter_at(path)
            if parameter is None:
                return None
            whole = self._shapes.get(str(parameter))
            is_slice = whole is not None and any(entry.shape != whole for entry in entries)
            return str(parameter) if is_slice or parameter in self._experts else None
        if traits.is_optimizer:  # in a layout of its own, nothing tells a slice from a whole
            return label if entries else None
        floats = (entry for entry in entries if entry.dtype.is_floating_point)
        return label if any(entry.shape in self._shard_shapes for entry in floats) else None

    def _own_state(self, rank: int, state: RankState, joined: Mapping[str, Joined]) -> RankState:
        own = state
        if self._variants.any_differs(entries_in(state)):
            own = with_entries(state, lambda entry: self._variants.stored_for(entry, rank), {})
        changes = {
            name: each.changes[rank] for name, each in joined.items() if rank in each.changes
        }
        if changes:
            return {**own, "changes": changes}
        return own

    def _unreduced(
        self, trees: Mapping[str, _Trees], joined: Mapping[str, Joined]
    ) -> Notice | None:
        names = []
        extra: set[TensorEntry] = set()
        for name, each in joined.items():
            # A list of master weights differs because it follows a stage or an expert.
            follows = not trees[name][0][1].traits.is_module and (self._has_stages or self._experts)
            for path, versions in each.differences:
                extra |= set(entries_in(versions[1:])) - set(entries_in(versions[0]))
                is_expert = _dotted(name, path[1:2]) in self._experts
                if _highest_role(versions) == Role.TRAINED and not (is_expert or follows):
                    names.append(show_path(name, path[1:]))
        if not names:
            return None
        return Notice(
            "weights-differ",
            f"The ranks hold different values for {join_truncated(names)}. The checkpoint has each "
            f"rank's, which takes {sum(entry.nbytes for entry in extra) / 1e6:,.1f} MB more. If "
            "they are meant to be replicas, check that their gradients are reduced.",
        )


def _follows_weights(tree: Tree) -> bool:
    return tree.traits.is_optimizer or tree.traits.is_average


def _parameter_at(path: KeyPath) -> object:
    """Return the parameter whose state is at a path of an optimizer, or None."""
    return path[2] if len(path) == 3 and path[:2] == (VALUE, "state") else None


def _is_state(path: KeyPath) -> bool:
    """Tell whether a path leads to state, and not to a mere description of it."""
    return path[0] != ABOUT or path[1] in _STATE_IN_METADATA


def _dotted(name: str, path: KeyPath) -> str:
    return ".".join([name, *map(str, path)])


def _highest_role(node: object) -> Role:
    return max((entry.role for entry in entries_in(node)), default=Role.OTHER)
