"""Turns a saved value into one that a live object can keep."""

from typing import Any

import torch

from ckptmgr.index.shards import distributed_like, is_sharded
from ckptmgr.objects.loads import Mismatch
from ckptmgr.objects.metadata import Saved
from ckptmgr.serialization.plain import map_tensors, revive


def revived(saved: Saved, live: object = None) -> Any:
    """Return the value in its original types, with copies of its tensors placed as in `live`."""
    return revive(own_copy(saved.value, live), saved.metadata.get("types", []), live)


def own_copy(value: object, live: object = None) -> Any:
    """Return plain data with copies of its tensors, each placed as `live` has it."""
    return map_tensors(value, live, _placed)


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
    if live is tensor:  # it is filled in place
        return tensor
    if isinstance(live, torch.Tensor) and is_sharded(live):
        if live.shape != tensor.shape:
            raise Mismatch(
                f"a sharded tensor is {tuple(live.shape)} here, and {tuple(tensor.shape)} in the "
                "file"
            )
        return distributed_like(live, tensor)
    device = live.device if isinstance(live, torch.Tensor) else tensor.device
    return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)
