"""What can be saved of a tensor, and how to get at its bytes."""

import ctypes
import sys

import torch

from ckptmgr import devices
from ckptmgr.index.shards import PLAIN_TENSORS, is_sharded

# Tensor.numpy() would do, but it marks the storage as not resizable for good.
_view_of_address = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int
)(("PyMemoryView_FromMemory", ctypes.pythonapi))
_READ_ONLY = 0x100
# A slice of this takes a tenth of the time of that call. A view cannot begin at address 0.
_ALL_MEMORY: memoryview = _view_of_address(1, sys.maxsize, _READ_ONLY)
_PACKED = {torch.quint4x2, torch.quint2x4}


def is_flattened(tensor: object) -> bool:
    """Tell whether `tensor` is this rank's shard of a parameter that FSDP1 has flattened."""
    return hasattr(tensor, "_fsdp_flattened") or hasattr(tensor, "_is_flat_param")


def why_unsavable(tensor: torch.Tensor) -> str | None:
    """Return why a tensor cannot be saved as it is, or None if it can."""
    kind = type(tensor)
    if kind is not torch.Tensor and is_flattened(tensor):
        return "it is one shard of a parameter, which only its FSDP wrapper can make whole"
    if kind not in PLAIN_TENSORS:
        if torch.nn.parameter.is_lazy(tensor):
            return "it belongs to a lazy layer that has not run yet"
        if is_sharded(tensor):
            return "it is sharded, and only a manager's shared state can gather it"
        if kind.__name__ == "ShardedTensor":
            return "it is a ShardedTensor, and only DTensors can be gathered"
        if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return f"a {kind.__name__} cannot be stored as plain bytes"
    if tensor.is_meta:
        return "it is on the meta device and has no data"
    if tensor.is_nested or tensor.is_mkldnn:
        return "nested and MKL-DNN tensors are not supported"
    if tensor.dtype in _PACKED:
        return f"{tensor.dtype} is not supported"
    if tensor.layout is not torch.strided or not (tensor.is_cpu or devices.has_address(tensor)):
        return None
    if not base_address(tensor) and tensor.numel():
        return "its storage has been freed"
    return None


def base_address(tensor: torch.Tensor) -> int:
    """Return where a tensor's storage begins."""
    offset = int(tensor.storage_offset())
    return tensor.data_ptr() - offset * tensor.itemsize if offset else tensor.data_ptr()


def tie_of(tensor: torch.Tensor) -> object:
    """Return a key that two tensors share only if they are the same view of the same memory."""
    if tensor.layout is not torch.strided or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def compact_on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Return a dense tensor's values as they read, in row-major order in host memory."""
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()


def host_bytes(tensor: torch.Tensor, size: int, at: int = 0) -> memoryview:
    """Return `size` of a host tensor's bytes, from `at` on. The caller keeps the tensor alive."""
    start = tensor.data_ptr() + at - 1
    return _ALL_MEMORY[start : start + size] if size else memoryview(b"")


def bytes_of(tensor: torch.Tensor) -> bytes:
    """Return a copy of a dense tensor's values, in row-major order."""
    values = compact_on_host(tensor)
    return bytes(host_bytes(values, values.nbytes))


def flat_view(tensor: torch.Tensor, length: int) -> torch.Tensor:
    """Return `length` elements of a tensor's storage, from its first element on."""
    return tensor.detach().as_strided((length,), (1,))


def flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return a dense tensor's bytes in row-major order, on its device, as a view if possible."""
    values = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return flat_view(values, values.numel()).view(torch.uint8)
