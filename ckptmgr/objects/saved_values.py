"""Turns a saved value into one that a live object can keep."""

from collections.abc import Collection
from typing import Any

import torch

from ckptmgr.errors import CheckpointError
from ckptmgr.index.shards import distributed_like, is_plain_dense, is_sharded
from ckptmgr.objects.containers import without
from ckptmgr.objects.homes import HomeOf, homes_of, like_live
from ckptmgr.objects.kinds import is_code_or_object
from ckptmgr.objects.loads import Mismatch
from ckptmgr.objects.metadata import Saved
from ckptmgr.objects.walk import contents
from ckptmgr.serialization.plain import Note, map_tensors, revive, to_plain
from ckptmgr.serialization.walk import replace_at


def revived(saved: Saved, live: object = None, owned: Collection[int] = ()) -> Any:
    """Return the value in its original types, with a copy of each tensor at its home."""
    value = own_copy(saved.value, live, owned, homes_of(saved))
    return revive(value, saved.metadata.get("types", []), live)


def as_plain_as_it_goes(state: object) -> tuple[Any, list[Note]]:
    """Like `to_plain`, for an undo. Functions and objects stay in it as they are."""
    try:
        return to_plain(state, "state", {})
    except CheckpointError:
        others = dict(contents(state, is_code_or_object, enters_wanted=False))
    plain, notes = to_plain(without(state, others), "state", {})
    return replace_at(plain, others.items()), notes


def own_copy(
    value: object, live: object = None, owned: Collection[int] = (), home_of: HomeOf = like_live
) -> Any:
    """Return plain data with one copy of each tensor, at its home or sharded as `live` has it.

    The tensors whose ids are in `owned` need no copy, unless they have to move.
    """
    copies: dict[object, torch.Tensor] = {}
    memories: dict[object, torch.Tensor] = {}

    def copy_of(tensor: torch.Tensor, like: object) -> torch.Tensor:
        if isinstance(like, torch.Tensor) and is_sharded(like):
            return tensor if like is tensor else _sharded_like(like, tensor)
        is_owned = like is tensor or id(tensor) in owned
        device = home_of(tensor, like) or tensor.device
        if is_owned and (device == tensor.device or not tensor.is_cpu):
            return tensor
        key = id(tensor), device
        if key in copies:
            return copies[key]
        if is_owned and is_plain_dense(tensor):
            copies[key] = _moved_with_its_memory(tensor, device, memories)
        else:
            copies[key] = tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)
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


def _sharded_like(live: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    if live.shape != tensor.shape:
        raise Mismatch(
            f"a sharded tensor is {tuple(live.shape)} here, and {tuple(tensor.shape)} in the file"
        )
    return distributed_like(live, tensor)


def _moved_with_its_memory(
    tensor: torch.Tensor, device: torch.device, memories: dict[object, torch.Tensor]
) -> torch.Tensor:
    """Move a tensor's whole storage, and only once, so that its views stay views."""
    storage = tensor.untyped_storage()
    key = storage.data_ptr(), tensor.dtype, device
    if key not in memories:
        memories[key] = tensor.detach().new_empty(0).set_(storage).to(device)
    moved = memories[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(moved, tensor.requires_grad)
    return moved.detach().requires_grad_(tensor.requires_grad)
