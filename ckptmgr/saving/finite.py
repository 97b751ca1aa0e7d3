"""Finds NaN and infinity in a tensor's bytes, so that a diverged run is not saved."""

import numpy as np
import torch

from ckptmgr.errors import DivergedError
from ckptmgr.index.entries import Role, TensorEntry
from ckptmgr.index.paths import show_path

# Bit patterns of infinity. With the sign bit off, NaN is anything above.
_INFINITY = {
    torch.float16: 0x7C00,
    torch.bfloat16: 0x7F80,
    torch.float32: 0x7F80_0000,
    torch.float64: 0x7FF0_0000_0000_0000,
}
# The top bytes that infinity and NaN can have.
_SUSPECT_BYTES = {
    dtype: [byte for byte in range(256) if byte & 0x7F >= bits >> 8 * dtype.itemsize - 8]
    for dtype, bits in _INFINITY.items()
}
_SMALL_BYTES = 8192
_BYTE_FLOATS = {v for k, v in vars(torch).items() if k.startswith("float8_")}


def check_finite(entry: TensorEntry, piece: memoryview) -> None:
    """Raise `DivergedError` if these bytes of a tensor hold a value that its role rules out."""
    if entry.role <= Role.BUFFER:  # a buffer may hold infinity, as masks do
        return
    real = entry.dtype.to_real()
    allow_inf = entry.role == Role.OPTIMIZER_STATE
    if _diverged(piece, real, allow_inf):
        found = "NaN" if _diverged(piece, real, allow_inf=True) else "infinity"
        raise DivergedError(
            f"{show_path(entry.path[0], entry.path[1:])} holds {found}, so training has diverged "
            "and this save was refused. Earlier checkpoints are untouched: fix the cause, then "
            "resume. If the value is meant to be there, pass check_finite=False."
        )


def _diverged(piece: memoryview, dtype: torch.dtype, allow_inf: bool) -> bool:
    # This uses numpy. torch would start a thread pool for each of our threads, and slow training.
    if dtype in _BYTE_FLOATS:
        values = torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float()
        bad = values.isnan() if allow_inf else ~values.isfinite()
        return any((np.frombuffer(piece, np.uint8) == byte).any() for byte in bad.nonzero().numpy())
    if dtype not in _INFINITY:
        return False
    size = dtype.itemsize
    if len(piece) <= _SMALL_BYTES:  # numpy's overhead would dominate; look at the top bytes first
        tops = piece.tobytes()[size - 1 :: size]
        if not any(map(tops.__contains__, _SUSPECT_BYTES[dtype])):
            return False
    if allow_inf and size >= 4:  # max() passes a NaN on, in one sweep
        return bool(np.isnan(np.frombuffer(piece, f"f{size}").max()))
    first_bad = _INFINITY[dtype] + allow_inf
    # Read as signed integers, the maximum is the largest positive float. Read as unsigned, it is
    # the negative float of the largest magnitude.
    return int(np.frombuffer(piece, f"i{size}").max()) >= first_bad or int(
        np.frombuffer(piece, f"u{size}").max()
    ) >= first_bad + (1 << 8 * size - 1)
