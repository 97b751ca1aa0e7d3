"""Moves a checkpoint's verified values to the ranks that want them, a bounded step at a time."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from ckptmgr import devices
from ckptmgr.archive.buffers import allocate
from ckptmgr.distributed import Coordinator
from ckptmgr.distributed.transfers import Transfer
from ckptmgr.index.shards import Shard, held_by, shards_of
from ckptmgr.loading.plan import ChunkId, ReadPlan, Stage
from ckptmgr.loading.stored import StoredTensors
from ckptmgr.objects.metadata import Saved
from ckptmgr.objects.targets import Targets
from ckptmgr.serialization.lazy import LazyTensor, fill
from ckptmgr.serialization.walk import find

_MAPPED_BYTES = 2 << 20

Values = Mapping[str, Saved]
"""What a checkpoint has for each object, by name."""


class Abandoned(Exception):
    """Another rank has failed in this phase. Leave it quietly, and its end raises that error."""


class Delivery(Protocol):
    """Hands one rank the values that have been verified. All ranks make both calls, in order."""

    def values(self) -> Values:
        """Return the values with real tensors. The live ones among them are not yet filled."""

    def fill_live_tensors(self) -> None:
        """Fill those. It cannot be undone."""


class InMemory(NamedTuple):
    """The values of a lone process that has read them all, and streams none."""

    read: Values

    def values(self) -> Values:
        return self.read

    def fill_live_tensors(self) -> None:
        pass


@dataclass(frozen=True)
class PlannedDelivery:
    """One rank's part in carrying out a `ReadPlan`."""

    coordinator: Coordinator
    relay: torch.device | None
    plan: ReadPlan
    stored: StoredTensors
    held: dict[ChunkId, torch.Tensor]
    """The chunks that were kept from the verification. Each is dropped after its last use."""
    wanted: Values
    targets: Targets
    whole: Mapping[int, LazyTensor]
    """The tensors in `wanted` that have no target, and get memory of their own, by number."""

    def values(self) -> Values:
        early, late = self.plan.stages
        separate = shards_by_number(self.targets.early)
        made: dict[int, torch.Tensor] = {}
        adopted: set[int] = set()

        def adopt(number: int, shard: Shard) -> None:  # what this rank has read need not be copied
            if number in self.whole and shard.box.sizes == self.whole[number].shape:
                made[number] = shard.values
                adopted.add(number)

        def whole(number: int) -> torch.Tensor:
            if number not in made:
                made[number] = _allocate(self.whole[number])
            return made[number]

        def targets(number: Any) -> list[Shard]:
            if number in self.whole and number not in adopted:
                return [*separate[number], Shard.whole(whole(number))]
            return separate[number]

        def real(tensor: LazyTensor) -> torch.Tensor:
            values = whole(tensor.address)
            return tensor.wrap(values) if tensor.wrap else values

        needed_later = {chunk for step in late.steps for chunk in step}
        self._move(early, targets, needed_later, adopt)
        return with_tensors(self.wanted, real)

    def fill_live_tensors(self) -> None:
        _, late = self.plan.stages
        live = self.targets.late
        devices.synchronize(held_by(tensor for tensors in live.values() for tensor in tensors))
        shards: Mapping[Any, list[Shard]] = shards_by_number(live)
        self._move(late, shards.__getitem__)

    def _move(
        self,
        stage: Stage,
        targets: Callable[[Any], list[Shard]],
        needed_later: Collection[ChunkId] = (),
        on_read: Callable[[int, Shard], None] | None = None,
    ) -> None:
        transfer = Transfer(self.coordinator, stage.transfers, self.relay)
        with transfer.running():
            for step in range(len(stage.transfers.steps)):
                chunks = stage.steps[step] if step < len(stage.steps) else []
                sources = self._sources(chunks, needed_later, on_read)
                transfer.step(sources.__getitem__, targets)
                del sources  # before the next step's are read
            transfer.finish(lambda _: ())
            return
        raise Abandoned

    def _sources(
        self,
        chunks: list[ChunkId],
        needed_later: Collection[ChunkId],
        on_read: Callable[[int, Shard], None] | None,
    ) -> dict[Hashable, list[Shard]]:
        """Return what this rank supplies in one step. What it has not kept, it reads again."""
        read = self.stored.read(chunk for chunk in chunks if chunk not in self.held)
        sources: dict[Hashable, list[Shard]] = defaultdict(list)
        for chunk in chunks:
            if chunk in read:
                values = read[chunk]
            elif chunk in needed_later:
                values = self.held[chunk]
            else:
                values = self.held.pop(chunk)
            number, _ = chunk
            shard = Shard(self.stored.chunk(chunk).box, values)
            sources[number].append(shard)
            if on_read is not None:
                on_read(number, shard)
        return sources


def lazy_tensors_in(values: Values) -> list[LazyTensor]:
    """Return each unread tensor in some values and their metadata, once."""
    return find(_as_plain_data(values), LazyTensor)


def with_tensors(values: Values, real: Callable[[LazyTensor], torch.Tensor]) -> Values:
    """Return some values with `real(tensor)` for each unread tensor."""
    filled = fill(_as_plain_data(values), real)
    return {name: Saved(*pair) for name, pair in filled.items()}


def shards_by_number(targets: Mapping[LazyTensor, list[torch.Tensor]]) -> dict[int, list[Shard]]:
    """Return this rank's shards of some targets, by the number of the tensor that fills them."""
    shards: dict[int, list[Shard]] = defaultdict(list)
    for saved, tensors in targets.items():
        shards[saved.address] += [shard for tensor in tensors for shard in shards_of(tensor)]
    return shards


def _as_plain_data(values: Values) -> dict[str, tuple[object, ...]]:
    return {name: tuple(saved) for name, saved in values.items()}


def _allocate(tensor: LazyTensor) -> torch.Tensor:
    """Return host memory for a tensor, in the order of axes that it was saved in."""
    if tensor.stride is not None:
        saved = torch.empty_strided(tensor.shape, tensor.stride, dtype=tensor.dtype, device="meta")
        return torch.empty_like(saved, device="cpu")
    if tensor.nbytes < _MAPPED_BYTES:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    return devices.tensor_over(allocate(tensor.nbytes), tensor.shape, tensor.dtype).detach()
