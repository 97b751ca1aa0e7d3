"""Finds NaN and infinity in a tensor's bytes, so that a diverged run is not saved."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch

from ckptmgr.errors import DivergedError
from ckptmgr.index.arrays import Array
from ckptmgr.index.entries import Role, TensorEntry
from ckptmgr.index.paths import show_path

# Bit patterns of infinity. With the sign bit off, NaN is anything above.
_INFINITY = {
    torch.float16: 0x7C00,
    torch.bfloat16: 0x7F80,
    torch.float32: 0x7F80_0000,
    torch.float64: 0x7FF0_0000_0000_0000,
}
_BYTE_FLOATS = {v for k, v in vars(torch).items() if k.startswith("float8_")}

TensorRange = tuple[TensorEntry, int, int]
"""An entry, and where some of its bytes begin and end in a buffer."""


def check_finite(buffer: memoryview, pieces: Iterable[TensorRange]) -> None:
    """Raise `DivergedError` if a piece holds a value that its role rules out.

    The pieces are in order, and none is empty. Those of one kind are checked in one call of numpy.
    """
    kinds: dict[tuple[torch.dtype, Role], list[TensorRange]] = defaultdict(list)
    for piece in pieces:
        entry = piece[0]
        kinds[entry.dtype, entry.role].append(piece)
    for (dtype, role), alike in kinds.items():
        if role <= Role.BUFFER:  # a buffer may hold infinity, as masks do
            continue
        real = dtype.to_real()
        diverged = _diverged(buffer, alike, real, role == Role.OPTIMIZER_STATE)
        if not any(diverged):
            continue
        piece = alike[diverged.index(True)]
        found = "NaN" if any(_diverged(buffer, [piece], real, True)) else "infinity"
        name, *path = piece[0].path
        raise DivergedError(
            f"{show_path(name, tuple(path))} holds {found}, so training has diverged "
            "and this save was refused. Earlier checkpoints are untouched: fix the cause, then "
            "resume. If the value is meant to be there, pass check_finite=False."
        )


def _diverged(
    buffer: memoryview, pieces: list[TensorRange], dtype: torch.dtype, allow_inf: bool
) -> list[bool]:
    # This uses numpy. torch would start a thread pool for each of our threads, and slow training.
    if dtype in _BYTE_FLOATS:
        values = torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float()
        bad = (values.isnan() if allow_inf else ~values.isfinite()).nonzero().numpy()
        parts = (np.frombuffer(buffer[start:stop], np.uint8) for _, start, stop in pieces)
        return [any((part == byte).any() for byte in bad) for part in parts]
    if dtype not in _INFINITY:
        return []
    size = dtype.itemsize
    _, starts, stops = zip(*pieces, strict=True)
    data = buffer[: stops[-1]]
    # What lies between two pieces gets a maximum too, which is dropped.
    bounds = np.column_stack((starts, stops)).ravel()[:-1] // size

    def maxima(kind: str) -> Array:
        return np.maximum.reduceat(np.frombuffer(data, f"{kind}{size}"), bounds)[::2]

    if allow_inf and size >= 4:  # the maximum passes a NaN on, in one sweep
        diverged = np.isnan(maxima("f"))
    else:
        # Read as signed integers, the maximum is the largest positive float. Read as unsigned, it
        # is the negative float of the largest magnitude.
        first_bad = _INFINITY[dtype] + allow_inf
        first_bad_negative = np.uint64(first_bad + (1 << 8 * size - 1))
        diverged = (maxima("i") >= first_bad) | (maxima("u") >= first_bad_negative)
    return list(diverged.tolist())
