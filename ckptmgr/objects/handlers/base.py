"""What every kind of registered object has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, cast

import torch

from ckptmgr.index.shards import Shard, ShardedTensor, as_sharded, distributed_like, is_sharded
from ckptmgr.objects.loads import Mismatch
from ckptmgr.objects.metadata import ObjectMetadata
from ckptmgr.objects.targets import Targets
from ckptmgr.serialization.lazy import LazyTensor
from ckptmgr.serialization.plain import Note, map_tensors, revive, to_plain
from ckptmgr.serialization.walk import find


class Handler(ABC):
    """Saves and restores one object, in the way that its type needs."""

    checked = True
    """Whether `prepare` finds all mismatches. If not, the load comes early and may be undone."""

    is_optional = False
    """Whether a checkpoint may lack it, because it has no state."""

    is_partial = False
    """Whether each rank captures only some of the entries under `"state"`."""

    @abstractmethod
    def capture(self) -> Any:
        """Return the object's state, without changing the object."""

    @abstractmethod
    def prepare(self, saved: object, metadata: ObjectMetadata) -> Callable[[], object]:
        """Raise `Mismatch` if `saved` does not fit. Otherwise return the function that loads it."""

    def bind(self, saved: object, metadata: ObjectMetadata, targets: Targets) -> object:
        """Return `saved` with each lazy tensor replaced by its target on this rank, if it has one.

        A lone process that can hold the whole checkpoint skips this step. `Targets.stream` returns
        the live tensor, which keeps its old values until the load. So `prepare` must not copy or
        check those values.
        """
        live = None
        if find(saved, LazyTensor):
            with suppress(Exception):  # some objects have no state until they are used or loaded
                live = self.capture()
        return map_tensors(saved, live, partial(bind_shards, targets), LazyTensor)

    def is_checked(self) -> bool:
        """Tell whether `prepare` finds all mismatches of the object in its present state."""
        return self.checked

    def snapshot(self) -> Callable[[], object]:
        """Return a function that puts the object back as it is now."""
        state, notes = to_plain(self.capture(), "state", {})
        return self.prepare(state, {"types": notes, **self.describe()})

    def note_built(self) -> None:  # noqa: B027
        """Note how the script builds the object, which is how the next launch will find it."""

    def check(self, captured: Any) -> None:  # noqa: B027
        """Raise `Mismatch` if the next launch would refuse this state. Load and copy nothing."""

    def warnings(self, name: str, state: object, metadata: ObjectMetadata) -> list[str]:
        """Return a warning for each thing that a checkpoint with this state cannot restore."""
        return []

    def describe(self) -> ObjectMetadata:
        """Return what `prepare` will want to find in `metadata`."""
        return {}

    def settings(self) -> dict[str, object]:
        """Return the values that a script chooses and a load overwrites."""
        return {}

    def parameters(self) -> Iterable[tuple[str, torch.Tensor]]:
        """Return the tensors that an optimizer may hold, by name."""
        return ()


def bind_shards(targets: Targets, saved: LazyTensor, live: Any) -> object:
    """If `live` is sharded, plan to read only this rank's shards, into a separate tensor."""
    if not is_sharded(live):
        return saved
    if live.shape != saved.shape:  # `prepare` says so
        return targets.leave(saved)
    shards = [
        Shard(box, torch.empty(box.sizes, dtype=saved.dtype, device="cpu"))
        for box, _ in as_sharded(live).shards
    ]
    return targets.separate(saved, ShardedTensor.of(saved.shape, saved.dtype, shards))


def own_copy(saved: Any, notes: list[Note], live: Any) -> Any:
    """Revive `saved` with copies of its tensors, placed as `live` has them."""

    def place(tensor: torch.Tensor, current: Any) -> torch.Tensor:
        if tensor is current:  # it is filled in place
            return cast(torch.Tensor, tensor)
        if is_sharded(current):
            if current.shape != tensor.shape:
                raise Mismatch(
                    f"a sharded tensor is {tuple(current.shape)} here, and {tuple(tensor.shape)} "
                    "in the file"
                )
            return distributed_like(current, tensor)
        device = current.device if isinstance(current, torch.Tensor) else tensor.device
        return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)

    return revive(map_tensors(saved, live, place), notes, live)


def check_stock_class(module: object, name: str, saved_name: str | None) -> None:
    """Refuse the state of one of torch's classes for another. A user's may just be renamed."""
    names = {name, saved_name or name}
    if len(names) > 1 and names != {"Adam", "AdamW"} and all(hasattr(module, n) for n in names):
        raise Mismatch(f"it was saved by {saved_name}, and this is {name}")
