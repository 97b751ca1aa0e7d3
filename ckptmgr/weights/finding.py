"""Finds the weights in a checkpoint, and in a live object."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ckptmgr.errors import CheckpointError, MismatchError, join_truncated
from ckptmgr.formats import CheckpointReader, keys
from ckptmgr.formats.contents import contents_of
from ckptmgr.formats.reader import not_imported
from ckptmgr.formats.recognizing import by_shape, is_weights, without_count
from ckptmgr.logs import log
from ckptmgr.objects.handlers.averages import COPY, SHADOWS, copy_in, has_shadows, only_match
from ckptmgr.objects.handlers.modules import ModuleHandler
from ckptmgr.objects.metadata import LOCAL, ObjectMetadata
from ckptmgr.objects.registry import EXTRAS
from ckptmgr.ranks.stored import only_rank_0s
from ckptmgr.serialization.lazy import is_tensor

_STATS = ("running_mean", "running_var", "num_batches_tracked")


class Weights(NamedTuple):
    """A state dict of lazy tensors, and the metadata that ckptmgr recorded for it."""

    values: Mapping[str, Any]
    about: ObjectMetadata


def find_weights(
    source: CheckpointReader,
    use_ema: bool,
    prefix: str | None = None,
    module: nn.Module | None = None,
) -> Weights:
    """Return the model's weights or their average. `prefix` may name another entry instead."""
    data = contents_of(source).data
    if use_ema and (average := _average(source, data)):
        return average
    entries = [key for key, value in data.items() if isinstance(key, str) and is_weights(value)]
    key = "model_ema" if use_ema else "model"
    main = keys.unwrapped(data[key]) if key in entries else {}
    entry = (prefix or "").partition(".")[0]
    if prefix and entry in entries and not use_ema and not keys.under(main, prefix):
        inside = keys.unwrapped(data[entry])
        return Weights({f"{entry}.{new}": data[entry][old] for old, new in inside.items()}, {})
    if key not in entries and len(found := by_shape(data, key, (), module)) == 1:
        name, values = found.popitem()
        if is_weights(values):
            return Weights(values, (data.get(EXTRAS) or {}).get("about", {}).get(name, {}))
    if key not in entries and len({id(data[each]) for each in entries}) == 1 and not use_ema:
        key = entries[0]
    if key in entries:
        values = data[key] if key == "model" else without_count(data[key])[0]
        return Weights(values, (data.get(EXTRAS) or {}).get("about", {}).get(key, {}))
    if use_ema:
        problem = f"has no EMA weights. It has {join_truncated(data, 12)}. Leave out use_ema."
    elif entries:
        problem = (
            f"has weights under {join_truncated(entries)}. Pick one, as in prefix={entries[0]!r}."
        )
    else:
        problem = f"has no state dict. It has {join_truncated(data, 12) or 'no dict at all'}."
    note = f" {not_imported('It', source.unknown)}" if source.unknown else ""
    raise MismatchError(f"{source.location} {problem}{note}")


def bare_weights(
    source: CheckpointReader, use_ema: bool, prefix: str | None = None
) -> dict[str, object]:
    """Return a checkpoint's weights as lazy tensors, under the bare model's keys."""
    values, about = find_weights(source, use_ema, prefix)
    if local := about.get(LOCAL):
        log.warning("%s", only_rank_0s(source.location, local))
    if frozen := about.get("frozen"):
        log.warning(
            "%s lacks the %d tensors that skip_frozen left out.", source.location, len(frozen)
        )
    return {
        new: values[old]
        for old, new in keys.selected(keys.unwrapped(values), prefix, source.location).items()
    }


def cast(key: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return a tensor in another dtype, unless that would make a weight infinite."""
    if dtype != tensor.dtype and tensor.numel():
        most, own_most = torch.finfo(dtype).max, torch.finfo(tensor.dtype).max
        largest = tensor.to_dense().nan_to_num(0, 0, 0).abs_().max() if most < own_most else 0
        # A mask that holds its dtype's lowest number stands for infinity, and may become it.
        if most < float(largest) < own_most:
            raise MismatchError(
                f"Cannot cast {key!r} to {dtype}: it holds {largest:g}, which is out of range. "
                "Use a wider dtype, such as torch.bfloat16."
            )
    return tensor.to(dtype)


def handler_for(model: object) -> ModuleHandler:
    """Return the handler of a module, or of the weights that an EMA wrapper has."""
    module: object = copy_in(model, None, is_sure=not isinstance(model, nn.Module))
    module = model if module is None else module
    if not isinstance(module, nn.Module):
        advice = " A list has no keys, so load the model before it is built." * has_shadows(model)
        raise CheckpointError(
            "Expected a torch.nn.Module or an EMA wrapper first, got a "
            f"{type(model).__name__}.{advice}"
        )
    return ModuleHandler(module)


def _average(source: CheckpointReader, data: Mapping[object, Any]) -> Weights | None:
    """Return a checkpoint's one moving average, under the model's keys."""
    about = (data.get(EXTRAS) or {}).get("about", {})
    found = {"model_ema": data["model_ema"]} if data.get("model_ema") else {}
    found = found or {name: data[name] for name in about if "counters" in about[name]}
    found = found or by_shape(data, "model_ema", (), None)
    if len(found) != 1:
        return None
    name, state = found.popitem()
    model = data["model"] if is_weights(data.get("model")) else {}
    if isinstance(state, Mapping) and SHADOWS in state and model:
        shadows = state[SHADOWS]
        names = about.get(name, {}).get("shadows") or _guess_names(shadows, model)
        if names is None:
            raise MismatchError(
                f"The average in {source.location} is a list, and its shapes do not show which of "
                "the model's weights each entry is. Resume it with a manager, and save it again."
            )
        averaged = {key: t for t, keys in zip(shadows, names, strict=True) for key in keys}
        return Weights({**model, **averaged}, about.get("model", {}))
    if not is_weights(state):
        return None
    inner = keys.under(keys.unwrapped(state), COPY)
    if inner and not keys.under(keys.unwrapped(model), COPY):
        return Weights({new: state[old] for old, new in inner.items()}, {})
    return Weights(without_count(state)[0], about.get(name, {}))


def _guess_names(shadows: list[Any], model: Mapping[str, Any]) -> list[list[str]] | None:
    """Match a list of parameters by shape with a state dict, which also has buffers."""
    names = [key for key, value in model.items() if is_tensor(value) and not key.endswith(_STATS)]
    places = only_match([tensor.shape for tensor in shadows], [model[key].shape for key in names])
    return None if places is None else [[names[place]] for place in places]
