"""Takes the tensors out of plain data, and lists them in a `TensorIndex`."""

import codecs
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch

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
    for key, group in finder.groups.items():
        if (kind := key[0]) != "memory" or (len(group) == 1 and group[0].tensor.is_contiguous()):
            _add(tensors, group, group[0].tensor, kind)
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
        self._role_of, self._may_shard = role_of, may_shard
        self._made: dict[int, object] = {}
        self._found: dict[int, _Found] = {}
        self.groups: dict[tuple[object, ...], list[_Found]] = {}

    def replace(self, path: KeyPath, value: torch.Tensor | bytes, is_part: bool = False) -> object:
        if isinstance(value, bytes):  # pickle spells b"" as a call that torch.load does not allow
            return value or Rebuild(codecs.encode, ("", "latin1"))
        if (key := id(value)) in self._made:
            if found := self._found.get(key):
                found.role = max(found.role, self._role_of(path, value))
            return self._made[key]
        made: object
        is_parameter = type(value) is not torch.Tensor and isinstance(value, torch.nn.Parameter)
        if value.layout is not torch.strided:  # torch takes a sparse tensor apart into dense ones
            made = Rebuild(*self._taken_apart(path, value, slice(None)))
        elif value.is_quantized:
            (quantizer,) = self._taken_apart(path, value, slice(4, 5))[1]
            made = TensorRef(value.dtype, tuple(value.shape), False, quantizer)
            self._found[key] = self._note(path, value.int_repr(), made, is_plain=False)
        else:
            made = TensorRef(value.dtype, tuple(value.shape), value.requires_grad)
            is_plain = not (is_part or is_parameter or made.requires_grad)
            self._found[key] = self._note(path, value, made, is_plain)
        if is_parameter:
            arguments: tuple[object, ...] = made, value.requires_grad, OrderedDict()
            made = Rebuild(torch._utils._rebuild_parameter, arguments)
        self._made[key] = made
        return made

    def _taken_apart(self, path: KeyPath, tensor: torch.Tensor, wanted: slice) -> tuple[Any, Any]:
        function, parts = tensor.detach().__reduce_ex__(2)
        return function, walk(
            parts[wanted], torch.Tensor, partial(self.replace, is_part=True), path
        )

    def _note(self, path: KeyPath, tensor: torch.Tensor, ref: TensorRef, is_plain: bool) -> _Found:
        key: tuple[object, ...] = ()
        if isinstance(tensor, ShardedTensor):
            key = ("shards", id(tensor)) if self._may_shard else key
        elif (ref.dtype.is_complex and tensor.is_conj()) or tensor.is_neg():
            key = "unresolved", id(tensor)
        elif 0 not in ref.shape:
            may_shard = self._may_shard
            if may_shard and is_plain and tensor.nbytes >= SMALL_BYTES and may_shard(path):
                key = "shards", tie_of(tensor)
            elif (is_cpu := tensor.is_cpu) or tensor.is_cuda:
                key = "memory", base_address(tensor), ref.dtype, is_cpu or tensor.device
        found = _Found(path, tensor, ref, self._role_of(path, tensor))
        self.groups.setdefault(key or ("compact", id(tensor)), []).append(found)
        return found


def entries_in(tree: object) -> list[TensorEntry]:
    """Return the entries that any part of an indexed tree refers to."""
    found: list[TensorEntry] = []
    for node in find(tree, (TensorRef, Rebuild)):
        if isinstance(node, TensorRef):
            found += [node.entry, *entries_in(node.quantizer)]
        elif isinstance(node, Rebuild):
            found += entries_in(node.arguments)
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
    kind: object = "memory",
    views: tuple[object, ...] = (),
) -> None:
    first = members[0]
    role = first.role if len(members) == 1 else max(member.role for member in members)
    shape = tuple(values.shape) if views else first.ref.shape
    in_shards, is_unresolved = kind == "shards", kind == "unresolved"
    entry = TensorEntry(
        first.path, values.dtype, shape, values.nbytes, role, in_shards, views, is_unresolved
    )
    if tensors.setdefault(entry, values) is not values:  # a dict's keys have no paths of their own
        entry = entry._replace(views=(*views, len(tensors)))
        tensors[entry] = values
    for member in members:
        member.ref.entry = entry


def _add_cluster(tensors: Tensors, cluster: list[_Found]) -> None:
    start, end = _span(cluster[0])[0], max(_span(member)[1] for member in cluster)
    same: dict[object, list[_Found]] = defaultdict(list)
    for member in cluster:
        same[tie_of(member.tensor)].append(member)
    is_one = len(same) == 1 and cluster[0].tensor.is_contiguous()
    if is_one or end - start > sum(tied[0].tensor.numel() for tied in same.values()):
        for tied in same.values():
            _add(tensors, tied, tied[0].tensor)
        return
    for member in cluster:
        member.ref.offset, member.ref.stride = _span(member)[0] - start, member.tensor.stride()
    views = tuple((each.path, each.ref.shape, each.ref.offset, each.ref.stride) for each in cluster)
    _add(tensors, cluster, flat_view(cluster[0].tensor, end - start), views=views)


def _span(member: _Found) -> tuple[int, int]:
    tensor, start = member.tensor, int(member.tensor.storage_offset())
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + reach + 1


def _overlapping(group: list[_Found]) -> list[list[_Found]]:
    clusters: list[list[_Found]] = []
    end = 0
    for member in sorted(group, key=lambda member: member.tensor.storage_offset()):
        start, stop = _span(member)
        if start >= end:
            clusters.append([])
        clusters[-1].append(member)
        end = max(end, stop)
    return clusters
