"""Streams a `Servable` into safetensors files, and reads each one back before it is published."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import torch
import xxhash
from safetensors import safe_open

from ckptmgr.deploy.errors import ParityError, failing_as
from ckptmgr.deploy.huggingface.conversions import TensorGroup, TensorSpec
from ckptmgr.deploy.huggingface.servable import Servable
from ckptmgr.deploy.whole_files import to_json
from ckptmgr.errors import join_truncated
from ckptmgr.formats.safetensors import header_for
from ckptmgr.index.tensors import compact_on_host, host_bytes
from ckptmgr.serialization.lazy import batches, read_each
from ckptmgr.storage.base import reporting
from ckptmgr.weights.finding import cast

FILE_BYTES = 2 * 10**9
"""The most that goes into one file, unless a single part is larger."""


def write_weights(servable: Servable, dtype: torch.dtype | None, folder: Path) -> Iterator[Path]:
    """Write the weights' files, and an index if there are several. Yield each once it is checked.

    The caller may delete one before it asks for the next.
    """
    runs = [servable.parts]
    if "adapter" not in servable.description:  # PEFT reads a single file
        runs = _split(servable.parts, dtype)
    if len(runs) == 1:
        yield _write_file(folder / f"{servable.stem}.safetensors", runs[0], dtype, servable.header)
        return

    file_by_key = {}
    for number, parts in enumerate(runs, 1):
        name = f"{servable.stem}-{number:05}-of-{len(runs):05}.safetensors"
        file_by_key.update({key: name for part in parts for key in part.outputs})
        yield _write_file(folder / name, parts, dtype, servable.header)
    total_size = sum(_size(part, dtype) for part in servable.parts)
    index = folder / f"{servable.stem}.safetensors.index.json"
    with reporting("write", str(index)):
        index.write_bytes(
            to_json({"metadata": {"total_size": total_size}, "weight_map": file_by_key})
        )
    yield index


def _size(part: TensorGroup, dtype: torch.dtype | None) -> int:
    return sum(form.nbytes for form in part.layout(dtype).values())


def _split(parts: Sequence[TensorGroup], dtype: torch.dtype | None) -> list[list[TensorGroup]]:
    runs: list[list[TensorGroup]] = [[]]
    used = 0
    for part in parts:
        size = _size(part, dtype)
        if runs[-1] and used + size > FILE_BYTES:
            runs.append([])
            used = 0
        runs[-1].append(part)
        used += size
    return runs


def _write_file(
    path: Path, parts: Sequence[TensorGroup], dtype: torch.dtype | None, metadata: Mapping[str, str]
) -> Path:
    def width(part: TensorGroup) -> int:
        return max(form.dtype.itemsize for form in part.layout(dtype).values())

    ordered = sorted(parts, key=width, reverse=True)  # so that each tensor is aligned
    layout = {key: form for part in ordered for key, form in part.layout(dtype).items()}
    hashes = {}
    with reporting("write", str(path)):
        file = path.open("wb")
    with file:
        _append(file, header_for(layout, {**metadata, "format": "pt"}))
        for key, tensor in _tensors(ordered, dtype):
            hashes[key] = _hash(tensor)
            _append(file, host_bytes(tensor, tensor.nbytes))
    _check_file(path, layout, hashes)
    return path


def _append(file: BinaryIO, data: bytes | memoryview) -> None:
    with reporting("write", file.name):
        file.write(data)
        file.flush()


def _tensors(
    parts: Sequence[TensorGroup], dtype: torch.dtype | None
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the parts' outputs in order, reading only a few inputs at a time."""
    for position, inputs in read_each(dict(enumerate(part.inputs for part in parts))):
        part = parts[position]
        outputs = part.convert({key: tensor.detach() for key, tensor in inputs.items()})
        for key, form in part.layout(dtype).items():
            yield key, cast(key, compact_on_host(outputs[key]), form.dtype)


def _hash(tensor: torch.Tensor) -> tuple[TensorSpec, bytes]:
    values = host_bytes(tensor, tensor.nbytes)
    return TensorSpec(tensor.dtype, tensor.shape), xxhash.xxh3_128_digest(values)


def _check_file(path: Path, layout: Mapping[str, TensorSpec], hashes: Mapping[str, object]) -> None:
    wrong = []
    with failing_as(ParityError, "The huggingface artifact does not load"):
        for keys in batches(layout, lambda key: layout[key].nbytes):
            # The library maps the file, and what it has touched stays in memory until it closes.
            with safe_open(path, "pt") as file:
                wrong += [key for key in keys if _hash(file.get_tensor(key)) != hashes[key]]
    if wrong:
        raise ParityError(
            f"The huggingface artifact, read again, differs from the model in "
            f"{join_truncated(wrong)}."
        )
