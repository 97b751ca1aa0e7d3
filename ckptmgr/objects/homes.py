"""Which device a saved tensor goes to. That is its home.

A live tensor in its place decides. Without one, a tensor that was saved from an accelerator goes to
this rank's own, and any other stays on the host. A parameter's optimizer state follows that
parameter instead, which `optimizer_state.py` sees to.
"""

from collections.abc import Callable

import torch

from ckptmgr import devices
from ckptmgr.index.arrays import ArrayTensor
from ckptmgr.index.paths import KeyPath
from ckptmgr.index.shards import held_by
from ckptmgr.objects.metadata import ObjectMetadata, Saved
from ckptmgr.objects.walk import item_at
from ckptmgr.serialization.lazy import LazyTensor
from ckptmgr.serialization.walk import find, leaves

HomeOf = Callable[[torch.Tensor | LazyTensor, object], torch.device | None]
"""Takes a saved tensor and what is live in its place. None leaves the tensor where it is."""


def where_saved(value: object) -> ObjectMetadata:
    """Return what a checkpoint records of the devices that some plain data's tensors are on."""
    if not devices.exist():
        return {}
    tensors = find(value, torch.Tensor)
    device = devices.holding(held_by(tensors))
    if device is None:
        return {}
    if not any(map(_is_on_host, tensors)):
        return {"device": device.type}
    return {"device": device.type, "on_host": host_paths(value)}


def host_paths(value: object) -> list[KeyPath]:
    """Return where plain data has tensors that are on the host."""
    return [path for path, tensor in leaves(value, torch.Tensor) if _is_on_host(tensor)]


def with_home(saved: Saved, own: torch.device | None) -> Saved:
    """Add which of this machine's devices stands for the saved one. This rank trains on `own`."""
    metadata = saved.metadata
    if "types" not in metadata and devices.exist():  # another tool has written it
        metadata = metadata | _where_torch_saved(saved.value)
    if "device" not in metadata:
        return saved
    return Saved(saved.value, {**metadata, "home": own or devices.own_of_kind(metadata["device"])})


def homes_of(saved: Saved) -> HomeOf:
    """Return the function that finds the home of each tensor in a saved value."""
    home = saved.metadata.get("home")
    if home is None:
        return like_live
    on_host = {id(item_at(saved.value, path)) for path in saved.metadata.get("on_host", ())}

    def home_of(tensor: torch.Tensor | LazyTensor, live: object) -> torch.device | None:
        if id(tensor) in on_host:
            return like_live(tensor, live)
        if isinstance(live, torch.Tensor) and live.is_cpu and live.shape != tensor.shape:
            return home  # the live one is a placeholder, such as `torch.empty(0)`
        return like_live(tensor, live) or home

    return home_of


def like_live(tensor: torch.Tensor | LazyTensor, live: object) -> torch.device | None:
    """Find a tensor's home when nothing is known of where it was saved from."""
    if isinstance(live, torch.Tensor) and not live.is_meta:
        return live.device
    return None


def _where_torch_saved(value: object) -> ObjectMetadata:
    """Return `where_saved` for a value in a file from `torch.save`, which notes each device."""
    found = leaves(value, LazyTensor)
    kind = next((tensor.saved_from for _, tensor in found if tensor.saved_from), None)
    if kind is None:
        return {}
    return {"device": kind, "on_host": [path for path, tensor in found if not tensor.saved_from]}


def _is_on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and not isinstance(tensor, ArrayTensor)
