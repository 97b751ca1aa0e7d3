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
    quantizer: object
    entry: TensorEntry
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
class _DenseTensor:
    """A dense tensor. Its `ref` has the entry that it gets if it overlaps no other."""

    tensor: torch.Tensor
    ref: TensorRef
    start: int = 0
    stop: int = 0
    """With `start`, the addresses that it lies between, if it may share an entry."""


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
        cluster = clusters.get(found)
        if cluster is None:
            _add(tensors, [found], found.ref.entry, found.tensor)
        elif found is cluster[0]:
            _add_cluster(tensors, cluster)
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
        self._by_memory: dict[object, list[_DenseTensor]] = defaultdict(list)
        self._strided: list[_DenseTensor] = []
        self._shapes: dict[torch.Size, tuple[int, ...]] = {}
        self.found: dict[int, _DenseTensor] = {}

    def replace(self, path: KeyPath, value: torch.Tensor | bytes, is_part: bool = False) -> object:
        """Return a value's stand-in. `is_part` is for the tensors inside a sparse one, say."""
        if not isinstance(value, torch.Tensor):
            # pickle spells b"" as a call that torch.load does not allow
            return value or Rebuild(codecs.encode, ("", "latin1"))
        key = id(value)
        if key in self._made:
            if key in self.found:
                ref = self.found[key].ref
                role = self._role_of(path, value)
                if role > ref.entry.role:
                    ref.entry = ref.entry._replace(role=role)
            return self._made[key]
        made: object
        is_parameter = type(value) is not torch.Tensor and isinstance(value, torch.nn.Parameter)
        if value.layout is not torch.strided:  # torch takes a sparse tensor apart into dense ones
            function, arguments = value.detach().__reduce_ex__(2)
            made = Rebuild(function, self._replace_parts(path, arguments))
        elif value.is_quantized:
            _, arguments = value.detach().__reduce_ex__(2)
            quantizer = self._replace_parts(path, arguments[4])
            made = self._note(key, path, value.int_repr(), is_plain=False)
            made.dtype = value.dtype
            made.quantizer = quantizer
        else:
            made = self._note(key, path, value, not (is_part or is_parameter))
        if is_parameter:
            arguments = made, value.requires_grad, OrderedDict()
            made = Rebuild(torch._utils._rebuild_parameter, arguments)
        self._made[key] = made
        return made

    def clusters(self) -> Iterator[list[_DenseTensor]]:
        """Yield the groups of tensors that may be stored as views of one flat tensor.

        A tensor that is not row-major is one by itself, unless a later group has it.
        """
        for found in self._strided:
            yield [found]
        for in_one_memory in self._by_memory.values():
            for cluster in overlapping(in_one_memory):
                alike: dict[object, list[_DenseTensor]] = defaultdict(list)
                for member in cluster:
                    dtype = member.ref.dtype
                    alike[dtype, member.start % dtype.itemsize].append(member)
                for members in alike.values():
                    yield from overlapping(members)

    def _replace_parts(self, path: KeyPath, parts: object) -> Any:
        return walk(parts, torch.Tensor, partial(self.replace, is_part=True), path)

    def _note(self, key: int, path: KeyPath, tensor: torch.Tensor, is_plain: bool) -> TensorRef:
        size = tensor.shape
        if size not in self._shapes:  # a shape that is one object is pickled once
            self._shapes[size] = tuple(size)
        shape = self._shapes[size]
        dtype = tensor.dtype
        nbytes = tensor.nbytes
        requires_grad = tensor.requires_grad
        is_special = type(tensor) is not torch.Tensor
        is_sharded = is_special and isinstance(tensor, ShardedTensor)
        is_unresolved = (dtype.is_complex and tensor.is_conj()) or tensor.is_neg()
        in_shards = False
        if self._may_shard is not None:
            is_worth_it = (
                is_plain and nbytes >= SMALL_BYTES and not (requires_grad or is_unresolved)
            )
            in_shards = is_sharded or (is_worth_it and self._may_shard(path))
        role = self._role_of(path, tensor)
        entry = TensorEntry(path, dtype, shape, nbytes, role, in_shards, b"", is_unresolved)
        ref = TensorRef(dtype, shape, requires_grad, None, entry)
        found = _DenseTensor(tensor, ref)
        self.found[key] = found
        is_in_memory = not (is_sharded or (is_special and isinstance(tensor, ArrayTensor)))
        if nbytes and is_in_memory and not is_unresolved:
            self._locate(found, nbytes)
        return ref

    def _locate(self, found: _DenseTensor, nbytes: int) -> None:
        tensor = found.tensor
        if tensor.is_cpu:  # tensors that were made of arrays overlap without having one storage
            self._by_memory[None].append(found)
        elif devices.has_address(tensor):
            self._by_memory[tensor.device, base_address(tensor)].append(found)
        else:
            return
        if not tensor.is_contiguous():
            self._strided.append(found)
            nbytes = (reach(tensor.shape, tensor.stride()) + 1) * tensor.itemsize
        found.start = tensor.data_ptr()
        found.stop = found.start + nbytes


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
    tensors: Tensors, members: Sequence[_DenseTensor], entry: TensorEntry, values: torch.Tensor
) -> None:
    """Give some tensors one entry, which stores `values`."""
    if tensors.setdefault(entry, values) is not values:  # a dict's keys have no paths of their own
        entry = entry._replace(views=_digest_of([entry.views, len(tensors)]))
        tensors[entry] = values
    for member in members:
        member.ref.entry = entry


def _add_tied(tensors: Tensors, tied: Sequence[_DenseTensor]) -> None:
    """Store one tensor, under any number of names, in row-major order."""
    entries = [member.ref.entry for member in tied]
    role = max(entry.role for entry in entries)
    in_shards = all(entry.in_shards for entry in entries)
    _add(tensors, tied, entries[0]._replace(role=role, in_shards=in_shards), tied[0].tensor)


def _add_cluster(tensors: Tensors, cluster: list[_DenseTensor]) -> None:
    """Store overlapping tensors as views of one run of memory, unless that run is the larger."""
    first = cluster[0]
    path, dtype, *_ = first.ref.entry
    in_shards = first.ref.entry.in_shards
    roles = {member.ref.entry.role for member in cluster}
    nbytes = max(member.stop for member in cluster) - first.start
    ties: dict[object, list[_DenseTensor]] = defaultdict(list)
    for member in cluster:
        ties[tie_of(member.tensor)].append(member)
    is_one_tensor = len(ties) == 1 and (in_shards or first.tensor.is_contiguous())
    # A shard file has no views, and a module or optimizer makes its own when it is built.
    is_split = in_shards and Role.OTHER not in roles
    if is_one_tensor or is_split or nbytes > sum(tied[0].tensor.nbytes for tied in ties.values()):
        for tied in ties.values():
            _add_tied(tensors, tied)
        return
    views: list[object] = []
    for member in cluster:
        ref = member.ref
        ref.offset = (member.start - first.start) // dtype.itemsize
        ref.stride = member.tensor.stride()
        views.append((ref.entry.path, ref.shape, ref.offset, ref.stride))
    length = nbytes // dtype.itemsize
    entry = TensorEntry(path, dtype, (length,), nbytes, max(roles), views=_digest_of(views))
    _add(tensors, cluster, entry, run_over([member.tensor for member in cluster], length))


def _digest_of(views: list[object]) -> bytes:
    """An entry is hashed for each of its views, so it cannot list them."""
    return xxhash.xxh3_128_digest(repr(views).encode())
