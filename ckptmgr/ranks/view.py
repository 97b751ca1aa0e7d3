"""One rank's captured state, in the form in which the ranks compare it."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
import xxhash

from ckptmgr.index.digests import DIGEST_BYTES, digests
from ckptmgr.index.entries import SMALL_BYTES, Role, TensorEntry, TensorIndex, Tensors, index_of
from ckptmgr.index.holders import WHOLE, Part, Rule
from ckptmgr.index.shards import ShardedTensor, held_by
from ckptmgr.index.tensors import bytes_of
from ckptmgr.objects.capture import Capture
from ckptmgr.objects.metadata import Saved
from ckptmgr.objects.registry import OWN_KEY, Registry
from ckptmgr.ranks.declared import broadcast_keys, ignored_keys
from ckptmgr.ranks.naming import by_name
from ckptmgr.ranks.reports import Report, Requests, Summary, Traits, Tree, Versions, digest_of
from ckptmgr.ranks.stale import Originals, is_average
from ckptmgr.serialization.indexing import TensorRef, entries_in

_NOT_COMPARED = bytes(DIGEST_BYTES)
_MOST_CARRIED_BYTES = 1 << 20  # a rank's own replay buffer may have gigabytes of small arrays


class RankView:
    """Indexes what a rank has captured. Its tensors are still the live ones.

    Args:
        capture: The state.
        registry: The objects that it is from.
        rank: This rank.
        world_size: How many ranks there are. One alone compares nothing.
        for_shards: Whether large tensors go into shard files.
    """

    def __init__(
        self, capture: Capture, registry: Registry, rank: int, world_size: int, for_shards: bool
    ) -> None:
        self._rank = rank
        self._world_size = world_size
        objects = {
            name: Saved(capture.values[name], capture.about[name]) for name in capture.values
        }
        if world_size > 1:
            objects = {name: by_name(saved) for name, saved in objects.items()}
        indexed = capture.index(objects, for_shards)
        self.tree: dict[str, Any] = indexed.tree
        self.tensors: Tensors = indexed.tensors
        self._own_entries = _own_entries(self.tree, self.tensors)
        self._shared = dict(self.tensors)  # a copy hashes no entry again
        for entry in self._own_entries:
            del self._shared[entry]
        self._sharded = {
            entry: tensor
            for entry, tensor in self._shared.items()
            if isinstance(tensor, ShardedTensor)
        }
        self.index: TensorIndex = dict.fromkeys(self._shared, WHOLE) | index_of(self._sharded, rank)
        about = self.tree[OWN_KEY]["about"]
        traits = _traits(capture, registry) if world_size > 1 else {}
        self._trees = {
            name: Tree(Saved(self.tree[name], about[name]), traits.get(name, Traits()))
            for name in objects
        }
        self._overwritten = self._overwritten_by_ddp(capture) if world_size > 1 else set()
        if rank != 0:
            self.index.update(dict.fromkeys(self._overwritten, ()))

    def measure(self, threads: int) -> dict[TensorEntry, bytes]:
        """Return a digest of each entry that another rank may have a copy of."""
        if self._world_size == 1:
            return {}
        has_copies = any(0 < tensor.span < self._world_size for tensor in self._sharded.values())
        entries = []
        ends = []
        parts: list[torch.Tensor] = []
        for entry, tensor in self._shared.items():
            if self._overwritten and entry in self._overwritten:
                continue
            if not isinstance(tensor, ShardedTensor):
                parts.append(tensor)
            elif self._may_be_replicated(self.index[entry], has_copies):
                parts += held_by([tensor])
            else:
                continue
            entries.append(entry)
            ends.append(len(parts))
        found = digests(parts, threads)
        joined = (_joined(found[start:end]) for start, end in pairwise([0, *ends]))
        return dict(zip(entries, joined, strict=True))

    def summary(self, measured: Mapping[TensorEntry, bytes], index_digest: bytes) -> Summary:
        """Return the digests that say whether this rank differs from another."""
        if self._world_size == 1:
            return Summary(index_digest, dict.fromkeys(self._trees, b""), b"", False)
        whole = list(measured.values())
        if self._sharded:
            whole = [digest for entry, digest in measured.items() if entry not in self._sharded]
        trees = {name: digest_of([*tree.saved, tree.traits]) for name, tree in self._trees.items()}
        return Summary(index_digest, trees, _joined(whole), len(whole) < len(measured))

    def report(
        self, requests: Requests, measured: Mapping[TensorEntry, bytes], originals: Originals
    ) -> Report:
        """Return what rank 0 has asked for, and what is this rank's own."""
        carried = self._carried() if self._rank != 0 else {}
        return Report(
            index=self.index if self._rank in requests.index_from else None,
            trees={name: self._trees[name] for name in requests.trees_from.get(self._rank, ())},
            versions=self._versions(measured, originals) if requests.wants_versions else None,
            own=self.tree[OWN_KEY]["ranks"][self._rank],
            own_entries=[entry for entry in self._own_entries if entry not in carried],
            carried=carried,
        )

    def shard_shapes(self) -> set[tuple[int, ...]]:
        """Return the shapes that a plain copy of one of this rank's parameter shards would have."""
        return {
            tuple(shape)
            for entry, tensor in self._sharded.items()
            if entry.role >= Role.FROZEN
            for shape in tensor.shard_shapes()
        }

    def _carried(self) -> dict[TensorEntry, bytes]:
        carried = {}
        room = _MOST_CARRIED_BYTES
        for entry in self._own_entries:
            if entry.nbytes < min(SMALL_BYTES, room):
                carried[entry] = bytes_of(self.tensors[entry])
                room -= entry.nbytes
        return carried

    def _may_be_replicated(self, part: Part, has_copies: bool) -> bool:
        if isinstance(part, Rule):
            return part.cell_count < self._world_size
        return has_copies

    def _overwritten_by_ddp(self, capture: Capture) -> set[TensorEntry]:
        entries = set()
        for name, module in capture.modules.items():
            for key in broadcast_keys(module, self._world_size):
                ref = self.tree[name].get(key)
                is_alone = isinstance(ref, TensorRef) and not ref.entry.views
                if is_alone and ref.entry.role == Role.BUFFER:
                    entries.add(ref.entry)
        return entries

    def _versions(self, measured: Mapping[TensorEntry, bytes], originals: Originals) -> Versions:
        unchanged = (
            position
            for position, entry in enumerate(self.index)
            if entry in measured and not isinstance(self.tensors[entry], ShardedTensor)
            if originals.is_unchanged(self.tensors[entry], measured[entry])
        )
        in_order = b"".join(measured.get(entry, _NOT_COMPARED) for entry in self.index)
        return Versions(in_order, frozenset(unchanged))


def _own_entries(tree: dict[str, Any], tensors: Tensors) -> dict[TensorEntry, None]:
    """Return the entries that only a rank's own state, or rank 0's `args`, refers to."""
    own = [e for e in tensors if e.path[0] == "args" or e.path[:2] == (OWN_KEY, "ranks")]
    if any(entry.views for entry in own):  # shared tensors may lie in the same memory
        objects = [tree[name] for name in tree if name not in (OWN_KEY, "args")]
        shared = set(entries_in([objects, tree[OWN_KEY]["about"]]))
        own = [entry for entry in own if entry not in shared]
    return dict.fromkeys(own)


def _traits(capture: Capture, registry: Registry) -> dict[str, Traits]:
    declared = {name: ignored_keys(module) for name, module in capture.modules.items()}
    traits = {}
    for name in capture.values:
        keys = declared.get(name, set())
        follows_model = is_average(registry, name)
        if follows_model:
            keys = keys | declared.get("model", set())
        traits[name] = Traits(
            is_module=name in capture.modules,
            is_optimizer=name in capture.optimizers,
            is_average=follows_model,
            is_partial=name in capture.partial,
            declared=tuple(sorted(keys)),
        )
    return traits


def _joined(parts: list[bytes]) -> bytes:
    return parts[0] if len(parts) == 1 else xxhash.xxh3_128_digest(b"".join(parts))
