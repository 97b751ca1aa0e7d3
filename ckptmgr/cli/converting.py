"""`ckptmgr convert` and `ckptmgr average`."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch

from ckptmgr import weights as library
from ckptmgr.archive.metadata import Metadata
from ckptmgr.cli import output
from ckptmgr.cli.runs import Best, config_of, files_of, is_file, is_folder, one_checkpoint
from ckptmgr.errors import CheckpointError, ConflictError, MismatchError
from ckptmgr.files import Saving, save
from ckptmgr.formats import CheckpointReader
from ckptmgr.formats.contents import contents_of
from ckptmgr.formats.numbering import next_number
from ckptmgr.formats.reader import not_imported
from ckptmgr.index.boxes import Box
from ckptmgr.index.shards import Shard, ShardedTensor
from ckptmgr.index.tensors import tie_of
from ckptmgr.logs import log
from ckptmgr.serialization.lazy import LazyTensor, fill, read, read_each
from ckptmgr.serialization.plain import revive
from ckptmgr.serialization.walk import find
from ckptmgr.weights.finding import bare_weights, cast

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
    with one_checkpoint(source, best) as opened:
        if weights_only or ema or dtype or prefix or destination.lower().endswith(_SAFETENSORS):
            state = _weights_of(opened, ema, prefix)
            _write_weights(
                _cast(state, getattr(torch, dtype)) if dtype else state, destination, opened.header
            )
        else:
            _write_whole(opened, destination)
    output.show(f"Wrote {destination} from {opened.location}")


def average(sources: tuple[str, ...], ema: bool, weights: tuple[float, ...], **rest: Any) -> None:
    """Write the mean of some checkpoints' weights."""
    _require_free(destination := rest.pop("output"))
    given: Any = sources
    if len(sources) == 1 and not is_file((config := config_of(sources[0])).directory):
        given, rest["storage_options"] = config.directory, config.storage_options
        if config.mirror and rest["best"]:  # an evaluator may have added its scores there
            given = [file.info(file.age()[0]) for file in files_of(config)]
    log.setLevel("INFO")  # which names those that were taken
    mean = library.average(given, weights=weights or None, use_ema=ema, **rest)
    _write_weights(mean, destination, {})
    output.show(f"Wrote {destination}")


def _require_free(destination: str) -> None:
    if is_file(destination) or is_folder(destination):
        raise ConflictError(f"{destination} exists, and was left as it is. Pick another name.")


def _weights_of(source: CheckpointReader, ema: bool, prefix: str | None) -> dict[str, object]:
    try:
        return dict(read(bare_weights(source, ema, prefix)))
    except MismatchError as error:
        raise MismatchError(
            str(error).replace("use_ema", "--ema").replace("prefix=", "--prefix ")
        ) from None


def _cast(state: dict[str, object], dtype: torch.dtype) -> dict[str, object]:
    floats = {k: v for k, v in state.items() if torch.is_tensor(v) and v.is_floating_point()}
    once = {tie_of(tensor): (key, tensor) for key, tensor in floats.items()}  # so that ties hold
    done = {tie: cast(key, tensor, dtype) for tie, (key, tensor) in once.items()}
    return state | {key: done[tie_of(tensor)] for key, tensor in floats.items()}


def _write_weights(
    state: Mapping[str, object], destination: str, header: Mapping[str, str]
) -> None:
    if destination.lower().endswith(_SAFETENSORS):
        library.save_safetensors(state, destination, metadata=header)
    else:
        save(state, destination)


def _write_whole(source: CheckpointReader, destination: str) -> None:
    if source.unknown:
        reason = not_imported(source.location, source.unknown, can_trust=False)
        raise CheckpointError(f"{reason} So it cannot be written whole: add --weights-only.")
    if source.format in ("trainer", "accelerate", "dcp"):  # N may be only in the folder's name
        number, doubt = next_number(source, layout := contents_of(source))
        if doubt and number is not None:
            log.warning("It will resume at N=%d, unless start= says otherwise: %s.", number, doubt)
        data = read(layout.data)
        if number is not None:  # beside `state_dict`, a resume reads `epoch` as the next N
            data.setdefault("epoch", number if "state_dict" in data else number - 1)
        return save(data, destination)
    metadata = source.metadata
    if metadata is None or metadata.number is None:
        return save(revive(read(source.tree), list(source.notes)), destination)
    # The copy gets a new write id, and keeps the original's run, N and time.
    metadata = metadata.model_copy(update={"write_id": Metadata().write_id, "shards": {}})
    if not (source.metadata and source.metadata.shards):
        return Saving(read(source.tree), destination, metadata=metadata).write()
    # A sharded checkpoint may not fit in memory, so it is copied a few tensors at a time.
    tensors = find(source.tree, LazyTensor)
    stream = read_each({tensor: tensor for tensor in tensors if tensor.is_dense and tensor.nbytes})
    current: dict[LazyTensor, torch.Tensor] = {}

    def values_of(tensor: LazyTensor) -> torch.Tensor:
        while tensor not in current:
            current.clear()
            current.update([next(stream)])
        return current[tensor].detach()

    def stand_in(tensor: LazyTensor) -> torch.Tensor:
        if tensor.wrap or not (tensor.is_dense and tensor.nbytes):
            return read(tensor)  # type: ignore[no-any-return]
        unread = _Unread.of(tensor.shape, tensor.dtype)
        unread.read = partial(values_of, tensor)
        return unread

    data = fill(source.tree, cache(stand_in))
    return Saving(data, destination, metadata=metadata, is_sharded=True).write()


class _Unread(ShardedTensor):
    """A tensor that is read when its turn to be written has come."""

    read: Callable[[], torch.Tensor]

    def boxes(self) -> tuple[Box, ...]:
        return (Box.whole(self.shape),)

    def held(self) -> list[Shard]:
        return [Shard.whole(self.read())]
