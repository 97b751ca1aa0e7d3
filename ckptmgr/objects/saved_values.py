"""Turns a saved value into one that a live object can keep."""

from collections.abc import Collection
from typing import Any

import torch

from ckptmgr.index.shards import distributed_like, is_sharded
from ckptmgr.objects.loads import Mismatch
from ckptmgr.objects.metadata import Saved
from ckptmgr.serialization.plain import map_tensors, revive


def revived(saved: Saved, live: object = None, owned: Collection[int] = ()) -> Any:
    """Return the value in its original types, with copies of its tensors placed as in `live`."""
    return revive(own_copy(saved.value, live, owned), saved.metadata.get("types", []), live)


def own_copy(value: object, live: object = None, owned: Collection[int] = ()) -> Any:
    """Return plain data with one copy of each tensor, placed as `live` has it.

    The tensors whose ids are in `owned` need no copy.
    """
    copies: dict[object, torch.Tensor] = {}

    def copy_of(tensor: torch.Tensor, like: object) -> torch.Tensor:
        if id(tensor) in owned or like is tensor:
            return tensor
        if is_sharded(like):
            return _placed(tensor, like)
        key = id(tensor), like.device if isinstance(like, torch.Tensor) else tensor.device
        if key not in copies:
            copies[key] = _placed(tensor, like)
        return copies[key]

    return map_tensors(value, live, copy_of)


def with_new_containers(value: object) -> Any:
    """Return plain data with the same tensors, for a load that may take its containers apart."""
    return map_tensors(value, None, lambda tensor, _: tensor)


def check_stock_class(package: object, name: str, saved_name: str | None) -> None:
    """Refuse the state of one of torch's classes for another. A user's may just be renamed."""
    if saved_name is None or saved_name == name or {name, saved_name} == {"Adam", "AdamW"}:
        return
    if hasattr(package, name) and hasattr(package, saved_name):
        raise Mismatch(f"it was saved by {saved_name}, and this is {name}")


def _placed(tensor: torch.Tensor, live: object) -> torch.Tensor:
    if isinstance(live, torch.Tensor) and is_sharded(live):
        if live.shape != tensor.shape:
            raise Mismatch(
                f"a sharded tensor is {tuple(live.shape)} here, and {tuple(tensor.shape)} in the "
                "file"
            )
        return distributed_like(live, tensor)
    device = live.device if isinstance(live, torch.Tensor) else tensor.device
    return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)
