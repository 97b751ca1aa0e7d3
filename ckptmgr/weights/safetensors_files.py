"""`load_safetensors` and `save_safetensors`."""

import ast
import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch

from ckptmgr.archive.buffers import allocate, copy
from ckptmgr.errors import CheckpointError, MismatchError
from ckptmgr.formats import open_checkpoint
from ckptmgr.formats.safetensors import CODES, header_for
from ckptmgr.index.tensors import compact_on_host, tie_of, why_unsavable
from ckptmgr.objects.args import record_args
from ckptmgr.objects.module_state import captured_state
from ckptmgr.progress import progress
from ckptmgr.serialization.lazy import read
from ckptmgr.storage import Location, open_parent
from ckptmgr.threads import run_parallel
from ckptmgr.weights.finding import cast, module_of

_MOST_LITERAL_CHARACTERS = 1 << 20  # Python's parser takes hundreds of bytes for each


class SafetensorsMetadata(dict[str, Any]):
    """A file's metadata with JSON and Python literals parsed. `raw` has each value's own text."""

    def __init__(self, raw: Mapping[str, str]) -> None:
        super().__init__((key, _parse(text)) for key, text in raw.items())
        self.raw = dict(raw)


def load_safetensors(
    location: Location, *, storage_options: Mapping[str, object] | None = None
) -> tuple[dict[str, torch.Tensor], SafetensorsMetadata]:
    """Return the tensors and metadata of a safetensors file, or of its shards' index or folder.

    The metadata is a dict in which JSON and Python literals are parsed. That turns `"1.10"` into
    1.1, so `metadata.raw` keeps the text. The tensors are read straight into their own memory.
    """
    with open_checkpoint(location, storage_options) as source:
        if source.format != "safetensors":
            raise MismatchError(
                f"{source.location} is a {source.format} checkpoint, not safetensors alone. Open "
                "it with ckptmgr.load or load_weights."
            )
        return read(source.tree), SafetensorsMetadata(source.header)


def save_safetensors(
    weights: object,
    location: Location,
    *,
    metadata: object = None,
    dtype: torch.dtype | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> None:
    """Write weights as one safetensors file, which replaces any earlier one in one step.

    Args:
        weights: A module, bare or wrapped; an EMA wrapper; or a state dict. A tied weight is stored
            under its first name, and the metadata lists its other names.
        location: A path or URL.
        metadata: A config, of any kind that a manager's `args` may be. Strings are stored as they
            are and other values as JSON, with secrets masked.
        dtype: Cast the floating-point tensors to this.
        storage_options: For the remote filesystem.
    """
    if dtype is not None and not (dtype in CODES and dtype.is_floating_point):
        raise CheckpointError(f"dtype must be a floating-point torch.dtype, not {dtype!r}.")
    state = weights if isinstance(weights, Mapping) else captured_state(module_of(weights))
    tensors, ties = _untie(state)
    dtypes = {key: _stored_dtype(tensor, dtype) for key, tensor in tensors.items()}
    order = sorted(tensors, key=lambda key: -dtypes[key].itemsize)  # so that each is aligned
    text = {"format": "pt"} | _as_text(metadata) | ties  # transformers looks for `format`
    header = header_for({key: (dtypes[key], tensors[key].shape) for key in order}, text)
    size = len(header) + sum(tensors[key].numel() * dtypes[key].itemsize for key in order)
    values = (_bytes_of(key, tensors[key], dtypes[key]) for key in order)
    pieces = chain([memoryview(header)], values)
    folder, name = open_parent(location, storage_options)

    def write(chunk: memoryview, offset: int) -> None:
        upload.write(chunk, offset)
        advance(len(chunk))

    with folder.create(name, size) as upload, progress("Saving", size) as advance:
        chunks = _chunks(pieces, size, folder.chunk_size(size))
        run_parallel((partial(write, chunk, offset) for chunk, offset in chunks), folder.workers)
        upload.commit(replace=True)


def _stored_dtype(tensor: torch.Tensor, wanted: torch.dtype | None) -> torch.dtype:
    if wanted is not None and tensor.is_floating_point():
        return wanted
    return tensor.dtype


def _chunks(
    pieces: Iterator[memoryview], size: int, chunk_bytes: int
) -> Iterator[tuple[memoryview, int]]:
    """Copy `size` bytes from pieces of any length into chunks. Yield each with its offset."""
    piece = memoryview(b"")
    for offset in range(0, size, chunk_bytes):
        chunk = allocate(min(chunk_bytes, size - offset))
        unfilled = chunk
        while unfilled:
            piece = piece or next(pieces)
            count = min(len(unfilled), len(piece))
            copy(unfilled[:count], piece[:count])
            unfilled = unfilled[count:]
            piece = piece[count:]
        yield chunk, offset


def _untie(state: Mapping[Any, Any]) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Return the tensors to store, and for each other name the one that it is tied to."""
    tensors = {}
    ties = {}
    first_names: dict[object, str] = {}
    for key, value in state.items():
        reason = _why_unfit(key, value)
        if reason:
            raise CheckpointError(f"Cannot save {key!r} as safetensors: {reason}. Leave it out.")
        first = first_names.setdefault(tie_of(value), key) if value.numel() else key
        # A name without a dot could not be told from a setting in the metadata.
        if first != key and "." in key:
            ties[key] = first
        else:
            tensors[key] = value
    return tensors, ties


def _why_unfit(key: object, value: object) -> str | None:
    if not isinstance(key, str) or key == "__metadata__":
        return "the format does not allow that name"
    if not isinstance(value, torch.Tensor):
        return f"it is a {type(value).__name__}, not a tensor"
    if value.dtype not in CODES or value.layout is not torch.strided:
        return f"the format has no {value.dtype} tensors with the layout {value.layout}"
    return why_unsavable(value)


def _bytes_of(key: str, tensor: torch.Tensor, dtype: torch.dtype) -> memoryview:
    flat = cast(key, compact_on_host(tensor).view(-1), dtype)
    # Through DLPack, because Tensor.numpy() would mark a live storage as not resizable for good.
    return np.from_dlpack(flat.as_strided(flat.shape, (1,)).view(torch.uint8)).data


def _as_text(metadata: object) -> dict[str, str]:
    if metadata is None:
        return {}
    try:
        values = record_args(metadata)
    except CheckpointError:
        raise CheckpointError(
            "metadata must be a Namespace, mapping, dataclass or other config that a manager takes "
            f"as args, not a {type(metadata).__name__}."
        ) from None
    return {
        str(key): value if isinstance(value, str) else json.dumps(value, default=_as_json)
        for key, value in values.items()
    }


def _as_json(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.tolist()
    return list(value) if isinstance(value, set) else str(value)


def _parse(text: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if len(text) <= _MOST_LITERAL_CHARACTERS and text != "...":
        failures = ValueError, SyntaxError, TypeError, MemoryError, RecursionError
        with suppress(*failures), warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text)
    return text
