"""Makes arrays and bytes of the tensors that they are stored as.

Each function returns as it is whatever has not been read, or has its own type already.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from ckptmgr.index.arrays import Array, is_numeric
from ckptmgr.serialization.lazy import LazyTensor


@lru_cache(256)  # so that a buffer's many notes have one in common
def describe_dtype(dtype: np.dtype[Any]) -> object:
    """Return a dtype in the form that a `.npy` file has, or None if that would lose something."""
    if dtype.hasobject or not dtype.itemsize:
        return None
    try:
        description = dtype_to_descr(dtype)
        return description if descr_to_dtype(description) == dtype else None
    except (TypeError, ValueError):  # its fields overlap, or another library has defined it
        return None


def dtype_from(description: Any) -> np.dtype[Any]:
    """Undo `describe_dtype`."""
    dtype: np.dtype[Any] = descr_to_dtype(description)
    if dtype.hasobject:
        raise ValueError("an array's dtype is not one of plain data")
    return dtype


def as_array(value: object, description: object) -> object:
    """Return the array that a tensor or a list of text stands for."""
    if isinstance(value, LazyTensor | np.ndarray):
        return value
    dtype = dtype_from(description)
    if not isinstance(value, torch.Tensor):  # it is text
        return np.array(value, dtype)
    return array_over(value, dtype)


def array_over(tensor: torch.Tensor, dtype: np.dtype[Any]) -> Array:
    """Return an array over a tensor's own memory, unless its bytes have to be swapped."""
    array = tensor.numpy(force=True)
    if is_numeric(dtype):
        return array.astype(dtype, copy=False)
    return array.view(dtype)[..., 0]


def as_element(value: object) -> object:
    """Return the numpy scalar in an array without axes."""
    return value[()] if isinstance(value, np.ndarray) else value


def as_bytes(value: object, kind: type[bytes] | type[bytearray]) -> object:
    """Return a copy of a tensor's bytes."""
    return kind(value.numpy(force=True).data) if isinstance(value, torch.Tensor) else value
