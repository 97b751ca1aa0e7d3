"""What every kind of registered object has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from ckptmgr.state.plain import Note, map_tensors, revive

About = Mapping[str, Any]
"""What a file records of an object beside its value. Empty in a file from another writer."""


class Misfit(Exception):
    """Why a saved value does not fit its object."""


class Holder(ABC):
    """Saves and restores one object, in the way that its type needs."""

    checked = True
    """Whether `prepare` finds all misfits. If not, the load comes early and may be undone."""

    @abstractmethod
    def capture(self) -> Any:
        """Return the object's state, without changing the object."""

    @abstractmethod
    def prepare(self, saved: Any, about: About) -> Callable[[], object]:
        """Raise `Misfit` if `saved` does not fit. Otherwise return the function that loads it."""

    def describe(self) -> dict[str, Any]:
        """Return what `prepare` will want to find in `about`."""
        return {}

    def settings(self) -> dict[str, Any]:
        """Return the values that a script chooses and a load overwrites."""
        return {}

    def parameters(self) -> Iterable[tuple[str, torch.Tensor]]:
        """Return the tensors that an optimizer may hold, by name."""
        return ()


def own_copy(saved: Any, notes: list[Note], live: Any) -> Any:
    """Revive `saved` with copies of its tensors, on the devices that `live` has them on."""

    def place(tensor: torch.Tensor, current: Any) -> torch.Tensor:
        device = current.device if isinstance(current, torch.Tensor) else tensor.device
        return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)

    return revive(map_tensors(saved, live, place), notes, live)


def check_stock_class(module: object, name: str, saved_name: str | None) -> None:
    """Refuse the state of one of torch's classes for another. A user's may just be renamed."""
    names = {name, saved_name or name}
    if len(names) > 1 and names != {"Adam", "AdamW"} and all(hasattr(module, n) for n in names):
        raise Misfit(f"it was saved by {saved_name}, and this is {name}")


def listing(items: Iterable[object], most: int = 5) -> str:
    """Return the first few items, and how many more there are."""
    texts = [str(item) for item in items]
    more = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + more
