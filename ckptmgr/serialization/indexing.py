"""Takes the tensors out of plain data, and gives each an entry."""

import codecs
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

from ckptmgr import devices
from ckptmgr.index.entries import SMALL_BYTES, Role, TensorEntry, Tensors
from ckptmgr.index.paths import KeyPath
from ckptmgr.index.shards import ShardedTensor
from ckptmgr.index.tensors import base_address, flat_view, tie_of
from ckptmgr.serialization.walk import find, walk


@dataclass(slots=True, eq=False)
class TensorRef:
    """Stands in a tree for a dense tensor: a view of an entry, in elements."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    requires_grad: bool
    quantizer: object = None
    entry: TensorEntry = None  # type: ignore[assignment]  # set once all tensors are known
    offset: int = 0
    stride: tuple[int, ...] | None = None
    """None for row-major."""


@dataclass(slots=True, eq=False)
class Rebuild:
    """Stands in a tree for what a load gets from `function(*arguments)`."""

    function: Callable[..., object]
    arguments: tuple[object, ...]


class Indexed(NamedTuple):
    """Plain data with a `TensorRef` for each tensor, and each entry's live values."""

    tree: Any
    tensors: Tensors


_Kind = Literal["memory", "shards", "unresolved", "alone"]
"""How a group of tensors is stored: as they lie in one storage, in shard files, with a conjugate
or negative view resolved, or as one tensor by itself."""

_GroupKey = tuple[_Kind, object, torch.dtype | None]
"""A kind, what identifies the tensor or its memory, and for memory the dtype."""


@dataclass(slots=True)
class _Found:
    path: KeyPath
    tensor: torch.Tensor
    ref: TensorRef
    role: Role


def build_index(
    data: object,
    role_of: Callable[[KeyPath, torch.Tensor], Role] = lambda path, tensor: Role.OTHER,
    may_shard: Callable[[KeyPath], bool] | None = None,
) -> Indexed:
    """Index the output of `to_plain`, without copying a tensor.

    Tensors that overlap in memory share one entry, so ties survive. No entry is larger than the
    tensors in it, so a small view never drags in its whole storage. Where `may_shard` allows it, a
    large tensor gets an entry of its own that shard files can hold.
    """
    finder = _Finder(role_of, may_shard)
    tree = walk(data, (torch.Tensor, bytes), finder.replace)  # type: ignore[arg-type]
    tensors: Tensors = {}
    for (kind, _, _), group in finder.groups.items():
        first = group[0].tensor
        if kind != "memory" or (len(group) == 1 and first.is_contiguous()):
            _add(tensors, group, first, kind)
        else:
            for cluster in _overlapping(group):
                _add_cluster(tensors, cluster)
    return Indexed(tree, tensors)


class _Finder:
    """Replaces each tensor, and groups those that may share an entry."""

    def __init__(
        self,
        role_of: Callable[[KeyPath, torch.Tensor], Role],
        may_shard: Callable[[KeyPath], bool] | None,
    ) -> None:
        self._role_of = role_of
        self._may_shard = may_shard
        self._made: dict[int, object] = {}
        self._found: dict[int, _Found] = {}
        self.groups: dict[_GroupKey, list[_Found]] = defaultdict(list)

    def replace(self, path: KeyPath, value: torch.Tensor | bytes, is_part: bool = False) -> object:
        """Return a value's stand-in. `is_part` is for the tensors inside a sparse one, say."""
        if not isinstance(value, torch.Tensor):
            # pickle spells b"" as a call that torch.load does not allow
            return value or Rebuild(codecs.encode, ("", "latin1"))
        key = id(value)
        if key in self._made:
            if key in self._found:
                found = self._found[key]
                found.role = max(found.role, self._role_of(path, value))
            return self._made[key]
        made: object
        is_parameter = type(value) is not torch.Tensor and isinstance(value, torch.nn.Parameter)
        if value.layout is not torch.strided:  # torch takes a sparse tensor apart into dense ones
            function, arguments = value.detach().__reduce_ex__(2)
            made = Rebuild(function, self._replace_parts(path, arguments))
        elif value.is_quantized:
            _, arguments = value.detach().__reduce_ex__(2)
            quantizer = self._replace_parts(path, arguments[4])
            made = TensorRef(value.dtype, tuple(value.shape), False, quantizer)
            self._found[key] = self._note(path, value.int_repr(), made, is_plain=False)
        else:
            made = TensorRef(value.dtype, tuple(value.shape), value.requires_grad)
            is_plain = not (is_part or is_parameter or made.requires_grad)
            self._found[key] = self._note(path, value, made, is_plain)
        if is_parameter:
            arguments = made, value.requires_grad, OrderedDict()
            made = Rebuild(torch._utils._rebuild_parameter, arguments)
        self._made[key] = made
        return made

    def _replace_parts(self, path: KeyPath, parts: object) -> Any:
        return walk(parts, torch.Tensor, partial(self.replace, is_part=True), path)

    def _note(self, path: KeyPath, tensor: torch.Tensor, ref: TensorRef, is_plain: bool) -> _Found:
        may_shard = self._may_shard
        key: _GroupKey
        if type(tensor) is not torch.Tensor and isinstance(tensor, ShardedTensor):
            key = ("shards" if may_shard else "alone"), id(tensor), None
        elif (ref.dtype.is_complex and tensor.is_conj()) or tensor.is_neg():
            key = "unresolved", id(tensor), None
        elif 0 in ref.shape:
            key = "alone", id(tensor), None
        elif may_shard and is_plain and tensor.nbytes >= SMALL_BYTES and may_shard(path):
            key = "shards", tie_of(tensor), None
        elif tensor.is_cpu:
            key = "memory", base_address(tensor), ref.dtype
        elif devices.has_address(tensor):
            key = "memory", (tensor.device, base_address(tensor)), ref.dtype
        else:
            key = "alone", id(tensor), None
        found = _Found(path, tensor, ref, self._role_of(path, tensor))
        self.groups[key].append(found)
        return found


def entries_in(tree: object) -> list[TensorEntry]:
    """Return the entries that any part of an indexed tree refers to."""
    found: list[TensorEntry] = []
    for node in find(tree, (TensorRef, Rebuild)):
        if isinstance(node, Rebuild):
            found += entries_in(node.arguments)
        elif isinstance(node, TensorRef):
            found.append(node.entry)
            if node.quantizer is not None:
                found += entries_in(node.quantizer)
    return found


def with_entries(
    tree: object, entry_for: Callable[[TensorEntry], Any], copies: dict[object, object]
) -> Any:
    """Return any part of an indexed tree with other entries. `copies` keeps tied tensors tied."""

    def replaced(_: KeyPath, node: TensorRef | Rebuild) -> object:
        key = id(node), *map(entry_for, entries_in(node))
        if key not in copies:
            if isinstance(node, Rebuild):
                copies[key] = Rebuild(
                    node.function, with_entries(node.arguments, entry_for, copies)
                )
            else:
                quantizer = with_entries(node.quantizer, entry_for, copies)
                copies[key] = replace(node, entry=entry_for(node.entry), quantizer=quantizer)
        return copies[key]

    return walk(tree, (TensorRef, Rebuild), replaced)  # type: ignore[arg-type]


def _add(
    tensors: Tensors,
    members: Sequence[_Found],
    values: torch.Tensor,
    kind: _Kind = "memory",
    views: tuple[object, ...] = (),
) -> None:
    """Give some tensors one entry, which stores `values`."""
    first = members[0]
    role = first.role if len(members) == 1 else max(member.role for member in members)
    shape = tuple(values.shape) if views else first.ref.shape
    in_shards = kind == "shards"
    is_unresolved = kind == "unresolved"
    entry = TensorEntry(
        first.path, values.dtype, shape, values.nbytes, role, in_shards, views, is_unresolved
    )
    if tensors.setdefault(entry, values) is not values:  # a dict's keys have no paths of their own
        entry = entry._replace(views=(*views, len(tensors)))
        tensors[entry] = values
    for member in members:
        member.ref.entry = entry


def _add_cluster(tensors: Tensors, cluster: list[_Found]) -> None:
    """Store overlapping tensors as views of one run of memory, unless that run is the larger."""
    start = _span(cluster[0]).start
    length = max(_span(member).stop for member in cluster) - start
    ties: dict[object, list[_Found]] = defaultdict(list)
    for member in cluster:
        ties[tie_of(member.tensor)].append(member)
    is_one_tensor = len(ties) == 1 and cluster[0].tensor.is_contiguous()
    if is_one_tensor or length > sum(tied[0].tensor.numel() for tied in ties.values()):
        for tied in ties.values():
            _add(tensors, tied, tied[0].tensor)
        return
    views = []
    for member in cluster:
        ref = member.ref
        ref.offset = _span(member).start - start
        ref.stride = member.tensor.stride()
        views.append((member.path, ref.shape, ref.offset, ref.stride))
    _add(tensors, cluster, flat_view(cluster[0].tensor, length), views=tuple(views))


def _span(member: _Found) -> range:
    """Return the elements of its storage between a tensor's first and its last."""
    tensor = member.tensor
    start = int(tensor.storage_offset())
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(start, start + reach + 1)


def _overlapping(group: list[_Found]) -> list[list[_Found]]:
    clusters: list[list[_Found]] = []
    end = 0
    for member in sorted(group, key=lambda member: member.tensor.storage_offset()):
        span = _span(member)
        if span.start >= end:
            clusters.append([])
        clusters[-1].append(member)
        end = max(end, span.stop)
    return clusters
