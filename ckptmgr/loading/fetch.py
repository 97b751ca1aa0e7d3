"""Brings a checkpoint's tensors to the ranks that want them, in bounded memory.

The reading ranks verify the bytes first. Then every rank checks its objects, and only then do bytes
go into live tensors. A reader keeps its share in memory in between if it has the room, and
otherwise reads it twice.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch

from ckptmgr import devices
from ckptmgr.archive.buffers import allocate
from ckptmgr.archive.memory import available_bytes
from ckptmgr.archive.slices import Evidence, confirm
from ckptmgr.distributed import Coordinator, is_distributed
from ckptmgr.distributed.coordinator import Phase
from ckptmgr.distributed.transfers import Transfer, needs_relay, relay_device
from ckptmgr.errors import CheckpointError, DamagedError
from ckptmgr.index.boxes import Box
from ckptmgr.index.paths import KeyPath
from ckptmgr.index.shards import Shard, held_by, shards_of
from ckptmgr.index.tensors import tie_of
from ckptmgr.loading.plan import ChunkEntry, ChunkId, Needs, ReadPlan, Stage, plan_read
from ckptmgr.objects.metadata import Saved
from ckptmgr.objects.targets import Targets
from ckptmgr.serialization.lazy import (
    LazyTensor,
    StoredChunk,
    TensorReader,
    batches,
    fill,
    read,
    read_all,
)
from ckptmgr.serialization.walk import find, walk

_SPARE_BYTES = 256 << 20
_MAPPED_BYTES = 2 << 20


class Loader(Protocol):
    """Puts saved values into objects, in the steps that `Restore` describes."""

    def bind(self, found: Mapping[str, Saved], targets: Targets) -> dict[str, Saved]: ...
    def begin(self, found: Mapping[str, Saved]) -> None: ...
    def undo(self) -> None: ...
    def finish(self) -> None: ...


class _Wish(NamedTuple):
    needs: tuple[Needs, Needs]
    can_read: bool
    chunks: list[ChunkEntry] | None


class _InMemory(TensorReader):
    """The tensors that were read as the checkpoint was opened, as a trusted file's are."""

    def read(self, tensors: list[LazyTensor]) -> list[torch.Tensor]:
        return [tensor.address for tensor in tensors]


class Fetch:
    """One rank's part in loading one checkpoint, which the rank `leader` has opened."""

    def __init__(self, coordinator: Coordinator, device: torch.device | None) -> None:
        self._coordinator, self._device = coordinator, device
        self._stored: list[LazyTensor] | None = None
        self._chunks: dict[int, list[StoredChunk]] = {}
        self._held: dict[ChunkId, torch.Tensor] = {}
        self._whole: dict[int, LazyTensor] = {}
        self._targets = Targets()
        self._wishes: dict[int, _Wish] = {}
        self._relay: torch.device | None = None
        self._is_direct = False
        self.checks: dict[int, Callable[[torch.Tensor], object]] = {}
        """By tensor number, a function that may refuse the values while they are verified."""

    def number(self, tree: Any, size: int) -> Any:
        """On a rank that can read, return a checkpoint's tree in a form that all ranks can use.

        Its lazy tensors are numbered. A lone process on the CPU that can hold the checkpoint's
        `size` has nothing to plan, so it keeps the tree as it is.
        """
        self._is_direct = not (self._device or is_distributed()) and _has_room(size)
        if self._is_direct:
            return tree
        stored, numbered = list[LazyTensor](), dict[object, LazyTensor]()
        nowhere, memory = TensorReader(), _InMemory()

        def number(_: KeyPath, tensor: LazyTensor | torch.Tensor) -> object:
            key: object = tensor
            if isinstance(tensor, torch.Tensor):
                if type(tensor) is not torch.Tensor or tensor.requires_grad or tensor.is_quantized:
                    return tensor
                key, is_dense = tie_of(tensor), tensor.layout is torch.strided
                tensor = LazyTensor(tensor.shape, tensor.dtype, memory, tensor, is_dense)
            if not tensor.is_dense:  # these are rare, and travel inside the tree
                return read(tensor)
            if key not in numbered:
                numbered[key] = tensor.at(nowhere, len(stored))
                stored.append(tensor)
            return numbered[key]

        tree = walk(tree, (LazyTensor, torch.Tensor), number)  # type: ignore[arg-type]
        self._stored = stored
        return tree

    def plan(self, phase: Phase, leader: int, loader: Loader, found: Mapping[str, Saved]) -> None:
        """Tell rank 0 in `phase` which of the values `found` this rank needs, and get a plan."""
        coordinator, self._leader, self._loader = self._coordinator, leader, loader
        self._found = found if self._is_direct else loader.bind(found, self._targets)
        if self._is_direct:
            return
        if coordinator.size > 1 and needs_relay(coordinator):
            self._relay = relay_device(coordinator, self._device)
        self._whole = {each.address: each for each in find(_plain(self._found), LazyTensor)}
        early = _needs(self._targets.early)
        early |= {number: [Box.whole(tensor.shape)] for number, tensor in self._whole.items()}
        chunks = [*self._chunk_entries()] if coordinator.rank == leader else None
        wish = _Wish((early, _needs(self._targets.late)), self._stored is not None, chunks)
        self._plan = phase.scatter(wish, self._deal)

    def verify(self) -> None:
        """Read and check every byte that any rank wants.

        Raises:
            DamagedError: If the leader finds damage, and finds it again.
        """
        if self._is_direct:
            with self._coordinator.phase("verify"):
                self._found = _saved(read(_plain(self._found)))
            return
        if self._verify(is_last_try=False):
            return
        # Another rank may just be unable to read, so only the leader decides that it is damage.
        with self._coordinator.phase("plan for one reader") as phase:
            self._plan = phase.scatter(None, lambda _: self._plans([self._leader]))
        self._verify(is_last_try=True)

    def load(self, guard: Callable[[], AbstractContextManager[None]] = nullcontext) -> None:
        """Check the objects, then load them. `guard` encloses the part that cannot be undone."""
        coordinator, loader = self._coordinator, self._loader
        try:
            with coordinator.phase("check", has_collectives=True):
                if self._is_direct or self._fill_separate_tensors():
                    loader.begin(self._found)
        except BaseException:
            loader.undo()
            raise
        with guard(), _as_partly_restored(), coordinator.phase("load", has_collectives=True):
            if self._is_direct or self._fill_live_tensors():
                loader.finish()

    def _chunk_entries(self) -> Iterator[ChunkEntry]:
        for number in range(len(self._stored or ())):
            for index, (box, chunk) in enumerate(self._chunks_of(number)):
                yield ChunkEntry(chunk.reader.position(chunk), (number, index), box, chunk.dtype)

    def _chunks_of(self, number: int) -> list[StoredChunk]:
        if number not in self._chunks and self._stored is not None:
            self._chunks[number] = self._stored[number].reader.chunks(self._stored[number])
        return self._chunks[number]

    def _chunk(self, chunk: ChunkId) -> StoredChunk:
        return self._chunks_of(chunk[0])[chunk[1]]

    def _deal(self, wishes: dict[int, _Wish]) -> list[ReadPlan]:
        self._wishes = wishes
        return self._plans([rank for rank, wish in wishes.items() if wish.can_read])

    def _plans(self, readers: list[int]) -> list[ReadPlan]:
        needs = [wish.needs for wish in self._wishes.values()]
        return plan_read(self._wishes[self._leader].chunks or (), needs, readers)

    def _verify(self, is_last_try: bool) -> bool:
        """Tell whether all is sound. Until the last try, only the leader's failure is raised."""

        def judge(evidence: dict[int, list[Evidence] | bool]) -> bool:
            if False in evidence.values():
                return False
            try:
                confirm(each for some in evidence.values() for each in some)  # type: ignore[union-attr]
            except DamagedError:
                if is_last_try:
                    raise
                return False
            return True

        with self._coordinator.phase("verify") as phase:
            evidence: list[Evidence] | bool = False
            try:
                evidence = self._read_own_part()
            except CheckpointError:
                if self._coordinator.rank == self._leader:
                    raise
            is_sound = phase.reduce(evidence, judge)
        return is_sound.value

    def _read_own_part(self) -> list[Evidence]:
        plan, self._held = self._plan.value, {}
        supplied = {chunk for stage in plan.stages for step in stage.steps for chunk in step}
        size = sum(self._chunk(chunk).tensor.nbytes for chunk in supplied)
        whole = sum(tensor.nbytes for tensor in self._whole.values())
        kept = (
            supplied
            if supplied and _has_room((size + whole) * self._coordinator.ranks_on_host)
            else set()
        )
        stores = {self._chunk(chunk).tensor.reader for chunk in plan.chunks}
        for store in stores:
            store.forget()
        passing = (chunk for chunk in plan.chunks if chunk not in kept)
        for batch in batches(passing, lambda chunk: self._chunk(chunk).tensor.nbytes):
            self._read(batch)
        self._held = self._read([chunk for chunk in plan.chunks if chunk in kept])
        return [each for store in stores for each in store.evidence()]

    def _read(self, chunks: list[ChunkId]) -> dict[ChunkId, torch.Tensor]:
        tensors = [self._chunk(chunk).tensor for chunk in chunks]
        values = read_all(tensors)
        found = {chunk: values[t].detach() for chunk, t in zip(chunks, tensors, strict=True)}
        for (number, _), tensor in found.items() if self.checks else ():
            self.checks.get(number, id)(tensor)
        return found

    def _fill_separate_tensors(self) -> bool:
        """Give `_found` its real tensors. Return False if another rank has failed."""
        made: dict[int, torch.Tensor] = {}
        adopted: set[Hashable] = set()

        def adopt(number: int, shard: Shard) -> None:  # what this rank has read need not be copied
            if number in self._whole and shard.box.sizes == self._whole[number].shape:
                made[number] = shard.values
                adopted.add(number)

        def whole(number: int) -> torch.Tensor:
            if number not in made:
                made[number] = _allocate(self._whole[number])
            return made[number]

        def targets(number: Any) -> list[Shard]:
            is_wanted = number in self._whole and number not in adopted
            return separate[number] + ([Shard.whole(whole(number))] if is_wanted else [])

        def real(tensor: LazyTensor) -> torch.Tensor:
            return tensor.wrap(whole(tensor.address)) if tensor.wrap else whole(tensor.address)

        separate, (early, late) = _shards(self._targets.early), self._plan.value.stages
        if not self._move(early, targets, {chunk for step in late.steps for chunk in step}, adopt):
            return False
        self._found = _saved(fill(_plain(self._found), real))
        return True

    def _fill_live_tensors(self) -> bool:
        live = self._targets.late
        devices.synchronize(held_by(tensor for some in live.values() for tensor in some))
        return self._move(
            self._plan.value.stages[1], _shards(live).__getitem__, set(), lambda *_: None
        )

    def _move(
        self,
        stage: Stage,
        targets: Callable[[Any], list[Shard]],
        needed_later: set[ChunkId],
        on_read: Callable[[int, Shard], None],
    ) -> bool:
        transfer = Transfer(self._coordinator, stage.transfers, self._relay)
        with transfer.running():
            for step in range(len(stage.transfers.steps)):
                chunks = stage.steps[step] if step < len(stage.steps) else []
                values = self._read([chunk for chunk in chunks if chunk not in self._held])
                sources: dict[Hashable, list[Shard]] = defaultdict(list)
                for chunk in chunks:
                    if chunk in self._held:
                        values[chunk] = (
                            self._held[chunk] if chunk in needed_later else self._held.pop(chunk)
                        )
                    sources[chunk[0]].append(Shard(self._chunk(chunk).box, values[chunk]))
                    on_read(chunk[0], sources[chunk[0]][-1])
                transfer.step(sources.__getitem__, targets)
                del values, sources  # before the next step's are read
            transfer.finish(lambda _: ())
            return True
        return False


def _has_room(size: int) -> bool:
    return (room := available_bytes()) is None or size + _SPARE_BYTES <= 0.9 * room


def _plain(found: Mapping[str, Saved]) -> dict[str, tuple[object, ...]]:
    return {name: tuple(saved) for name, saved in found.items()}


def _saved(found: Mapping[str, tuple[Any, ...]]) -> dict[str, Saved]:
    return {name: Saved(*pair) for name, pair in found.items()}


def _shards(targets: Mapping[LazyTensor, list[torch.Tensor]]) -> dict[int, list[Shard]]:
    shards: dict[int, list[Shard]] = defaultdict(list)
    for lazy, tensors in targets.items():
        shards[lazy.address] += (shard for tensor in tensors for shard in shards_of(tensor))
    return shards


def _needs(targets: Mapping[LazyTensor, list[torch.Tensor]]) -> dict[int, list[Box]]:
    return {n: [*{shard.box: 0 for shard in some}] for n, some in _shards(targets).items()}


def _allocate(tensor: LazyTensor) -> torch.Tensor:
    """Return host memory for a tensor, in the order of axes that it was saved in."""
    shape, dtype = tensor.shape, tensor.dtype
    if tensor.stride is not None:
        saved = torch.empty_strided(shape, tensor.stride, dtype=dtype, device="meta")
        return torch.empty_like(saved, device="cpu")
    if tensor.nbytes < _MAPPED_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return devices.tensor_over(allocate(tensor.nbytes), shape, dtype).detach()


@contextmanager
def _as_partly_restored() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        if "partly restored" not in str(error):
            error.args = (f"{error} The objects are partly restored: load them again.",)
        raise
