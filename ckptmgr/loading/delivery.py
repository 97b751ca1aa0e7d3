"""Moves a checkpoint's verified values to the ranks that want them, a bounded step at a time."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from ckptmgr import devices
from ckptmgr.archive.buffers import allocate
from ckptmgr.distributed.exchange import Exchange, Routes
from ckptmgr.distributed.steps import Key
from ckptmgr.index.shards import Shard, held_by, shards_of
from ckptmgr.loading.plan import ReadPlan
from ckptmgr.loading.stored import StoredTensors
from ckptmgr.objects.metadata import Saved
from ckptmgr.objects.targets import Targets
from ckptmgr.serialization.lazy import LazyTensor, fill
from ckptmgr.serialization.walk import find

_MAPPED_BYTES = 2 << 20
EARLY = 0
LATE = 1
"""The passes: one before the objects are checked, and one after."""

Values = Mapping[str, Saved]
"""What a checkpoint has for each object, by name."""


class Delivery(Protocol):
    """Hands one rank the values that have been verified, in two passes that all ranks make."""

    @property
    def routes(self) -> Sequence[Routes]:
        """Those that each pass takes."""

    def values(self, exchange: Exchange) -> Values:
        """Return the values with real tensors. The live ones among them are not yet filled."""

    def fill_live_tensors(self, exchange: Exchange) -> None:
        """Fill those. It cannot be undone."""


class DirectDelivery(NamedTuple):
    """The values of a lone process that has read them all."""

    read: Values
    late: dict[LazyTensor, torch.Tensor]
    """What the live tensors are to get."""
    targets: Targets
    routes: Sequence[Routes] = (Routes(), Routes())

    def values(self, exchange: Exchange) -> Values:
        return self.read

    def fill_live_tensors(self, exchange: Exchange) -> None:
        for saved, tensors in self.targets.late.items():
            fill_all(tensors, self.late.pop(saved))


@dataclass(frozen=True)
class PlannedDelivery:
    """One rank's part in carrying out a `ReadPlan`."""

    routes: Sequence[Routes]
    plan: ReadPlan
    stored: StoredTensors
    held: dict[Key, torch.Tensor]
    """The chunks that were kept from the verification. Each is dropped after its last use."""
    wanted: Values
    targets: Targets
    whole: Mapping[int, LazyTensor]
    """The tensors in `wanted` that have no target, and get memory of their own, by number."""

    def values(self, exchange: Exchange) -> Values:
        separate = _shards_by_number(self.targets.early)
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

        def targets(number: int) -> list[Shard]:
            if number in self.whole and number not in adopted:
                return [*separate[number], Shard.whole(whole(number))]
            return separate[number]

        def real(tensor: LazyTensor) -> torch.Tensor:
            values = whole(tensor.address)
            return tensor.wrap(values) if tensor.wrap else values

        self._move(exchange, EARLY, targets, self.plan.supplied(LATE), adopt)
        return with_tensors(self.wanted, real)

    def fill_live_tensors(self, exchange: Exchange) -> None:
        live = self.targets.late
        devices.synchronize(held_by(tensor for tensors in live.values() for tensor in tensors))
        self._move(exchange, LATE, _shards_by_number(live).__getitem__)

    def _move(
        self,
        exchange: Exchange,
        pass_number: int,
        targets: Callable[[int], list[Shard]],
        needed_later: Collection[Key] = (),
        on_read: Callable[[int, Shard], None] | None = None,
    ) -> None:
        with exchange.running():
            for chunks, step in self.plan.steps(pass_number):
                sources = self._sources(chunks, needed_later, on_read)
                exchange.step(step, sources.__getitem__, lambda key: targets(key[0]))
                del sources  # before the next step's are read
            exchange.wait_for_all()  # what follows may make collectives of its own

    def _sources(
        self,
        chunks: list[Key],
        needed_later: Collection[Key],
        on_read: Callable[[int, Shard], None] | None,
    ) -> dict[Key, list[Shard]]:
        """Return what this rank supplies in one step. What it has not kept, it reads again."""
        read = self.stored.read(chunk for chunk in chunks if chunk not in self.held)
        sources: dict[Key, list[Shard]] = {}
        for chunk in chunks:
            if chunk in read:
                values = read[chunk]
            elif chunk in needed_later:
                values = self.held[chunk]
            else:
                values = self.held.pop(chunk)
            number, _ = chunk
            shard = Shard(self.stored.chunk(chunk).box, values)
            sources[chunk] = [shard]
            if on_read is not None:
                on_read(number, shard)
        return sources


def fill_all(targets: Iterable[torch.Tensor], values: torch.Tensor) -> None:
    """Copy a whole tensor into some that are not sharded."""
    for target in targets:
        target.detach().copy_(values.detach())


def lazy_tensors_in(values: Values) -> list[LazyTensor]:
    """Return each unread tensor in some values and their metadata, once."""
    return find(_as_plain_data(values), LazyTensor)


def with_tensors(values: Values, real: Callable[[LazyTensor], torch.Tensor]) -> Values:
    """Return some values with `real(tensor)` for each unread tensor."""
    filled = fill(_as_plain_data(values), real)
    return {name: Saved(*pair) for name, pair in filled.items()}


def _shards_by_number(targets: Mapping[LazyTensor, list[torch.Tensor]]) -> dict[int, list[Shard]]:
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
