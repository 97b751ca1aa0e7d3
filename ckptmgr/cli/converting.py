"""`ckptmgr convert` and `ckptmgr average`."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Self

import torch

from ckptmgr.archive.metadata import Metadata, WeightsSource
from ckptmgr.catalog import CheckpointInfo
from ckptmgr.cli import output
from ckptmgr.cli.runs import Best, config_of, files_of, is_file, is_folder, one_checkpoint
from ckptmgr.config.policy import Mode
from ckptmgr.errors import CheckpointError, ConflictError
from ckptmgr.files import Saving
from ckptmgr.formats import CheckpointReader
from ckptmgr.formats.contents import contents_of
from ckptmgr.formats.numbering import next_number
from ckptmgr.formats.reader import not_imported
from ckptmgr.index.boxes import Box
from ckptmgr.index.shards import Shard, ShardedTensor
from ckptmgr.index.tensors import tie_of
from ckptmgr.logs import log, warn
from ckptmgr.provenance import header_of, sources_of
from ckptmgr.serialization.lazy import LazyTensor, fill, read, read_each
from ckptmgr.serialization.plain import revive
from ckptmgr.serialization.walk import find
from ckptmgr.versions import library_versions
from ckptmgr.weights import save_safetensors
from ckptmgr.weights.averaging import average_with_sources
from ckptmgr.weights.finding import ON_COMMAND_LINE, bare_weights, cast

_SAFETENSORS = ".safetensors"


def convert(
    source: str,
    destination: str,
    best: Best | None,
    weights_only: bool,
    ema: bool,
    dtype: str | None,
    prefix: str | None,
) -> None:
    """Write a checkpoint again, whole or as weights."""
    _require_free(destination)
    is_safetensors = destination.lower().endswith(_SAFETENSORS)
    with one_checkpoint(source, best) as opened:
        if weights_only or ema or dtype or prefix or is_safetensors:
            state = _weights_of(opened, ema, prefix)
            if dtype:
                state = _cast(state, getattr(torch, dtype))
            sources = sources_of(opened.metadata, opened.header)
            _write_weights(state, destination, opened.header, sources)
        else:
            _write_whole(opened, destination)
    output.show(f"Wrote {destination} from {opened.location}")


def average(
    sources: tuple[str, ...],
    destination: str,
    last: int | None,
    best: int | None,
    metric: str | None,
    mode: Mode | None,
    weights: tuple[float, ...],
    ema: bool,
) -> None:
    """Write the mean of some checkpoints' weights."""
    _require_free(destination)
    given: str | Sequence[str | CheckpointInfo] = sources
    options = None
    config = config_of(sources[0]) if len(sources) == 1 else None
    if config and not is_file(config.directory, config.storage_options):
        given = config.directory
        options = config.storage_options
        if config.mirror and best:  # an evaluator may have added its scores there
            given = [file.info(file.number or 0) for file in files_of(config)]
    log.setLevel("INFO")  # which names those that were taken
    mean = average_with_sources(given, last, best, metric, mode, weights or None, ema, options)
    _write_weights(mean.state, destination, {}, mean.sources)
    output.show(f"Wrote {destination}")


def _require_free(destination: str) -> None:
    if is_file(destination) or is_folder(destination):
        raise ConflictError(f"{destination} exists, and was left as it is. Pick another name.")


def _weights_of(source: CheckpointReader, ema: bool, prefix: str | None) -> dict[str, object]:
    return dict(read(bare_weights(source, ema, prefix, option_names=ON_COMMAND_LINE)))


def _cast(state: dict[str, object], dtype: torch.dtype) -> dict[str, object]:
    result = dict(state)
    by_tie = {}  # each is cast once, so that ties hold
    for key, value in state.items():
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            tie = tie_of(value)
            if tie not in by_tie:
                by_tie[tie] = cast(key, value, dtype)
            result[key] = by_tie[tie]
    return result


def _write_weights(
    state: Mapping[str, object],
    destination: str,
    header: Mapping[str, str],
    sources: list[WeightsSource],
) -> None:
    if destination.lower().endswith(_SAFETENSORS):
        save_safetensors(state, destination, metadata={**header, **header_of(sources)})
    else:
        Saving(state, destination, metadata=_new_metadata(sources)).write()


def _new_metadata(sources: list[WeightsSource]) -> Metadata:
    """Return metadata without a launch, which would be this command's and not the training's."""
    return Metadata(versions=library_versions(), sources=sources)


def _write_whole(source: CheckpointReader, destination: str) -> None:
    if source.unknown:
        reason = not_imported(source.location, source.unknown, can_trust=False)
        raise CheckpointError(f"{reason} So it cannot be written whole: add --weights-only.")
    original = source.metadata
    if original is None or original.number is None:
        metadata = _new_metadata(sources_of(original, source.header))
        Saving(_data_of(source), destination, metadata=metadata).write()
        return
    # The copy gets a new write id, and keeps the original's run, N and time.
    metadata = original.model_copy(update={"write_id": Metadata().write_id, "shards": {}})
    if original.shards:
        Saving(_streamed(source.tree), destination, metadata=metadata, is_sharded=True).write()
    else:
        Saving(read(source.tree), destination, metadata=metadata).write()


def _data_of(source: CheckpointReader) -> object:
    """Return all that is in a checkpoint that no manager wrote."""
    if source.format not in ("trainer", "accelerate", "diffusers", "dcp"):
        return revive(read(source.tree), list(source.notes))
    contents = contents_of(source)
    number, doubt = next_number(source, contents)  # N may be only in the folder's name
    data = read(contents.data)
    if number is None:
        return data
    if doubt:
        warn("guessed-n", f"It will resume at N={number}, unless start= says otherwise: {doubt}.")
    # Beside `state_dict`, a resume reads `epoch` as the next N.
    data.setdefault("epoch", number if "state_dict" in data else number - 1)
    return data


def _streamed(tree: object) -> object:
    """Return a tree whose tensors are read a few at a time, since all may not fit in memory."""
    tensors = find(tree, LazyTensor)
    stream = read_each({tensor: tensor for tensor in tensors if tensor.is_dense and tensor.nbytes})
    current: dict[LazyTensor, torch.Tensor] = {}

    def values_of(tensor: LazyTensor) -> torch.Tensor:
        while tensor not in current:
            current.clear()
            current.update([next(stream)])
        return current[tensor].detach()

    def stand_in(tensor: LazyTensor) -> torch.Tensor:
        if tensor.wrap or not (tensor.is_dense and tensor.nbytes):
            values: torch.Tensor = read(tensor)
            return values
        return _Unread.reading(tensor, partial(values_of, tensor))

    return fill(tree, cache(stand_in))


class _Unread(ShardedTensor):
    """A tensor that is read when its turn to be written has come."""

    _read: Callable[[], torch.Tensor]

    @classmethod
    def reading(cls, tensor: LazyTensor, read_values: Callable[[], torch.Tensor]) -> Self:
        unread = cls.of(tensor.shape, tensor.dtype)
        unread._read = read_values
        return unread

    def boxes(self) -> tuple[Box, ...]:
        return (Box.whole(self.shape),)

    def held(self) -> list[Shard]:
        return [Shard.whole(self._read())]
