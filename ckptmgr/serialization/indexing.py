"""Takes the tensors out of plain data, and gives each an entry."""

import codecs
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import xxhash

from ckptmgr import devices
from ckptmgr.index.arrays import ArrayTensor, run_over
from ckptmgr.index.entries import SMALL_BYTES, Role, TensorEntry, Tensors
from ckptmgr.index.paths import KeyPath
from ckptmgr.index.shards import ShardedTensor
from ckptmgr.index.spans import overlapping, reach
from ckptmgr.index.tensors import base_address, tie_of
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


@dataclass(slots=True, eq=False)
class _Found:
    """A dense tensor, and what decides which entry it gets."""

    path: KeyPath
    tensor: torch.Tensor
    ref: TensorRef
    role: Role
    in_shards: bool
    is_unresolved: bool = False
    start: int = 0
    stop: int = 0
    """With `start`, the addresses that it lies between, if it may share an entry."""
    is_contiguous: bool = True


def build_index(
    data: object,
    role_of: Callable[[KeyPath, torch.Tensor], Role] = lambda path, tensor: Role.OTHER,
    may_shard: Callable[[KeyPath], bool] | None = None,
) -> Indexed:
    """Index the output of `to_plain`, without copying a tensor.

    Tensors that overlap in memory share one entry, so ties and views survive. No entry is larger
    than the tensors in it, so a small view never drags in its whole storage. Where `may_shard`
    allows it, a large tensor gets an entry that shard files can hold.
    """
    finder = _Finder(role_of, may_shard)
    tree = walk(data, (torch.Tensor, bytes), finder.replace)  # type: ignore[arg-type]
    clusters = {member: cluster for cluster in finder.clusters() for member in cluster}
    tensors: Tensors = {}
    for found in finder.found.values():
        if found in clusters:
            if found is clusters[found][0]:
                _add_cluster(tensors, clusters[found])
        elif found.is_contiguous:
            _add_tied(tensors, [found])
        else:
            _add_cluster(tensors, [found])
    return Indexed(tree, tensors)


class _Finder:
    """Replaces each tensor, and notes where it lies."""

    def __init__(
        self,
        role_of: Callable[[KeyPath, torch.Tensor], Role],
        may_shard: Callable[[KeyPath], bool] | None,
    ) -> None:
        self._role_of = role_of
        self._may_shard = may_shard
        self._made: dict[int, object] = {}
        self._by_memory: dict[object, list[_Found]] = defaultdict(list)
        self.found: dict[int, _Found] = {}

    def replace(self, path: KeyPath, value: torch.Tensor | bytes, is_part: bool = False) -> object:
        """Return a value's stand-in. `is_part` is for the tensors inside a sparse one, say."""
        if not isinstance(value, torch.Tensor):
            # pickle spells b"" as a call that torch.load does not allow
            return value or Rebuild(codecs.encode, ("", "latin1"))
        key = id(value)
        if key in self._made:
            if key in self.found:
                found = self.found[key]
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
            self.found[key] = self._note(path, value.int_repr(), made, is_plain=False)
        else:
            made = TensorRef(value.dtype, tuple(value.shape), value.requires_grad)
            is_plain = not (is_part or is_parameter or made.requires_grad)
            self.found[key] = self._note(path, value, made, is_plain)
        if is_parameter:
            arguments = made, value.requires_grad, OrderedDict()
            made = Rebuild(torch._utils._rebuild_parameter, arguments)
        self._made[key] = made
        return made

    def clusters(self) -> Iterator[list[_Found]]:
        """Yield each group of tensors that overlap, and that one flat tensor has as its views."""
        for in_one_memory in self._by_memory.values():
            for cluster in overlapping(in_one_memory):
                alike: dict[object, list[_Found]] = defaultdict(list)
                for member in cluster:
                    dtype = member.ref.dtype
                    alike[dtype, member.start % dtype.itemsize].append(member)
                for members in alike.values():
                    yield from overlapping(members)

    def _replace_parts(self, path: KeyPath, parts: object) -> Any:
        return walk(parts, torch.Tensor, partial(self.replace, is_part=True), path)

    def _note(self, path: KeyPath, tensor: torch.Tensor, ref: TensorRef, is_plain: bool) -> _Found:
        role = self._role_of(path, tensor)
        may_shard = self._may_shard
        if isinstance(tensor, ShardedTensor):
            return _Found(path, tensor, ref, role, in_shards=may_shard is not None)
        if (ref.dtype.is_complex and tensor.is_conj()) or tensor.is_neg():
            return _Found(path, tensor, ref, role, in_shards=False, is_unresolved=True)
        nbytes = tensor.nbytes
        in_shards = False
        if may_shard and is_plain and nbytes >= SMALL_BYTES:
            in_shards = may_shard(path)
        found = _Found(path, tensor, ref, role, in_shards)
        has_address = devices.has_address(tensor) and not isinstance(tensor, ArrayTensor)
        if not (nbytes and has_address):
            return found
        found.is_contiguous = tensor.is_contiguous()
        if not found.is_contiguous:
            nbytes = (reach(ref.shape, tensor.stride()) + 1) * ref.dtype.itemsize
        found.start = tensor.data_ptr()
        found.stop = found.start + nbytes
        # On the host, tensors that were made of arrays overlap without having one storage.
        memory = None if tensor.is_cpu else (tensor.device, base_address(tensor))
        self._by_memory[memory].append(found)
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
    tensors: Tensors, members: Sequence[_Found], entry: TensorEntry, values: torch.Tensor
) -> None:
    """Give some tensors one entry, which stores `values`."""
    if tensors.setdefault(entry, values) is not values:  # a dict's keys have no paths of their own
        entry = entry._replace(views=_digest_of([entry.views, len(tensors)]))
        tensors[entry] = values
    for member in members:
        member.ref.entry = entry


def _add_tied(tensors: Tensors, tied: Sequence[_Found]) -> None:
    """Store one tensor, under any number of names, in row-major order."""
    first = tied[0]
    values = first.tensor
    entry = TensorEntry(
        first.path,
        values.dtype,
        first.ref.shape,
        values.nbytes,
        role=max(member.role for member in tied),
        in_shards=all(member.in_shards for member in tied),
        is_unresolved=first.is_unresolved,
    )
    _add(tensors, tied, entry, values)


def _add_cluster(tensors: Tensors, cluster: list[_Found]) -> None:
    """Store overlapping tensors as views of one run of memory, unless that run is the larger."""
    first = cluster[0]
    dtype = first.tensor.dtype
    nbytes = max(member.stop for member in cluster) - first.start
    ties: dict[object, list[_Found]] = defaultdict(list)
    for member in cluster:
        ties[tie_of(member.tensor)].append(member)
    is_one_tensor = len(ties) == 1 and (first.is_contiguous or first.in_shards)
    # A shard file has no views, and a module or optimizer makes its own when it is built.
    is_split = first.in_shards and all(member.role != Role.OTHER for member in cluster)
    if is_one_tensor or is_split or nbytes > sum(tied[0].tensor.nbytes for tied in ties.values()):
        for tied in ties.values():
            _add_tied(tensors, tied)
        return
    views: list[object] = []
    for member in cluster:
        ref = member.ref
        ref.offset = (member.start - first.start) // dtype.itemsize
        ref.stride = member.tensor.stride()
        views.append((member.path, ref.shape, ref.offset, ref.stride))
    length = nbytes // dtype.itemsize
    role = max(member.role for member in cluster)
    entry = TensorEntry(first.path, dtype, (length,), nbytes, role, views=_digest_of(views))
    _add(tensors, cluster, entry, run_over([member.tensor for member in cluster], length))


def _digest_of(views: list[object]) -> bytes:
    """An entry is hashed for each of its views, so it cannot list them."""
    return xxhash.xxh3_128_digest(repr(views).encode())
