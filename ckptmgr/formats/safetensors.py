"""The safetensors format: a length, a JSON header, then bytes. It has no checksums.

The library reads local files only and writes whole ones, so it cannot go through our storage.
"""

import json
from collections.abc import Mapping
from functools import partial

import torch

from ckptmgr.archive.limits import MAX_HEADER_BYTES, check_limit
from ckptmgr.archive.reader import twice
from ckptmgr.archive.sniffing import read_bytes, sampled_id
from ckptmgr.devices import tensor_over
from ckptmgr.errors import CheckpointError, DamagedError
from ckptmgr.formats.reader import CheckpointReader, OpenFile, parse_json
from ckptmgr.serialization.lazy import LazyTensor, StoredChunk, TensorReader

_TORCH_NAMES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_DTYPES: dict[str, torch.dtype] = {code: getattr(torch, n) for code, n in _TORCH_NAMES.items()}
CODES = {dtype: code for code, dtype in _DTYPES.items()}

_METADATA = "__metadata__"
_LENGTH_BYTES = 8


def open_safetensors(file: OpenFile) -> CheckpointReader:
    """Open one file. A tied weight that its metadata names comes back under both names."""
    tensors, header = twice(file.location, partial(_parse, file))
    ties = {}
    for name, twin in header.items():
        if twin in tensors and name not in tensors and "." in name:  # unlike a setting's name
            ties[name] = tensors[twin]
    return CheckpointReader(
        location=file.location,
        format="safetensors",
        tree=tensors | ties,
        size=file.reader.size,
        write_id=sampled_id(file.reader),
        header=header,
    )


def header_for(
    tensors: Mapping[str, tuple[torch.dtype, torch.Size]], metadata: Mapping[str, str]
) -> bytes:
    """Return all that precedes the bytes of tensors with these dtypes and shapes, in this order."""
    entries: dict[str, object] = {_METADATA: metadata}
    end = 0
    for name, (dtype, shape) in tensors.items():
        start = end
        end += shape.numel() * dtype.itemsize
        entries[name] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    check_limit("The file to be saved", "its header's size", len(text), MAX_HEADER_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def _parse(file: OpenFile) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    size = file.reader.size
    header_bytes = int.from_bytes(read_bytes(file.reader, 0, _LENGTH_BYTES), "little")
    base = _LENGTH_BYTES + header_bytes
    if base > size:
        raise DamagedError("it is cut short, inside its header")
    check_limit(file.location, "its header's size", header_bytes, MAX_HEADER_BYTES)
    entries = parse_json(read_bytes(file.reader, _LENGTH_BYTES, base))
    header = entries.pop(_METADATA, None) or {}
    reader = _SafetensorsReader(file)
    tensors = {}
    end = base
    try:
        if not all(isinstance(text, str) for text in header.values()):
            raise ValueError("its metadata is not text")
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            if entry["dtype"] not in _DTYPES:
                raise CheckpointError(
                    f"{name} in {file.location} has the dtype {entry['dtype']}, which ckptmgr does "
                    "not read. Open the file with the safetensors library."
                )
            start = end
            tensors[name] = LazyTensor(entry["shape"], _DTYPES[entry["dtype"]], reader, start)
            end += tensors[name].nbytes
            if entry["data_offsets"] != [start - base, end - base]:
                raise ValueError(f"the bytes of {name} are out of place")
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise DamagedError(f"its header is broken ({error!r})") from None
    if end != size:
        how = "cut short" if size < end else "too long"
        raise DamagedError(f"it is {how}, with {size:,} bytes where its header says {end:,}")
    return tensors, header


class _SafetensorsReader(TensorReader):
    """A tensor's address is the offset of its bytes."""

    def __init__(self, file: OpenFile) -> None:
        self._file = file

    def read(self, tensors: list[LazyTensor]) -> list[torch.Tensor]:
        buffers = self._file.ranges((tensor.address, tensor.nbytes) for tensor in tensors)
        pairs = zip(buffers, tensors, strict=True)
        return [tensor_over(data, tensor.shape, tensor.dtype) for data, tensor in pairs]

    def chunks(self, tensor: LazyTensor) -> list[StoredChunk]:
        return tensor.slabs(lambda offset: tensor.address + offset)

    def position(self, tensor: LazyTensor) -> tuple[str, int]:
        return self._file.location, tensor.address
