"""A hash of a whole tensor, which is the same on every device. It reads the tensor on the host."""

import torch
import xxhash

from ckptmgr.index.tensors import compact_on_host, host_bytes, why_unsavable


def digest(tensor: object) -> str | None:
    """Return a 128-bit hash of a dense tensor's type, shape and values. None for anything else."""
    if not (isinstance(tensor, torch.Tensor) and is_dense(tensor)):
        return None
    host = compact_on_host(tensor)
    hasher = xxhash.xxh3_128(f"{host.dtype}{tuple(host.shape)}".encode())
    hasher.update(host_bytes(host, host.nbytes))
    return hasher.hexdigest()


def is_dense(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor's type, shape and bytes are all that there is to it."""
    return not (why_unsavable(tensor) or tensor.layout is not torch.strided or tensor.is_quantized)
