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
from ckptmgr.frozen.checking import incomplete_warnings
from ckptmgr.logs import warn
from ckptmgr.objects.averages import COPY, SHADOWS, copy_in, has_shadows, only_match
from ckptmgr.objects.metadata import LOCAL, ObjectMetadata
from ckptmgr.objects.registry import OWN_KEY
from ckptmgr.ranks.stored import only_rank_0s
from ckptmgr.serialization.lazy import is_tensor

_STATS = ("running_mean", "running_var", "num_batches_tracked")

_Data = Mapping[Any, Any]
"""A checkpoint's entries, under our keys."""


class Weights(NamedTuple):
    """A state dict of lazy tensors, and the metadata that ckptmgr recorded for it."""

    values: Mapping[str, Any]
    about: ObjectMetadata


class OptionNames(NamedTuple):
    """How the caller's user spells the options that an error suggests."""

    use_ema: str
    prefix: str
    """What comes before its value."""


IN_PYTHON = OptionNames("use_ema", "prefix=")
ON_COMMAND_LINE = OptionNames("--ema", "--prefix ")


def find_weights(
    source: CheckpointReader,
    use_ema: bool,
    prefix: str | None = None,
    module: nn.Module | None = None,
    *,
    option_names: OptionNames = IN_PYTHON,
) -> Weights:
    """Return the model's weights or their average. `prefix` may name another entry instead."""
    data = contents_of(source).data
    entries = [key for key, value in data.items() if isinstance(key, str) and is_weights(value)]
    if use_ema:
        found = _average(source, data) or _entry(data, entries, "model_ema", module)
    else:
        found = (
            _entry_at(data, entries, prefix)
            or _entry(data, entries, "model", module)
            or _only_entry(data, entries)
        )
    if found is not None:
        return found
    if use_ema:
        advice = f"Leave out {option_names.use_ema}"
        problem = f"has no EMA weights. It has {join_truncated(data, 12)}. {advice}."
    elif entries:
        advice = f"Pick one, as in {option_names.prefix}{entries[0]!r}"
        problem = f"has weights under {join_truncated(entries)}. {advice}."
    else:
        problem = f"has no state dict. It has {join_truncated(data, 12) or 'no dict at all'}."
    note = f" {not_imported('It', source.unknown)}" if source.unknown else ""
    raise MismatchError(f"{source.location} {problem}{note}")


def bare_weights(
    source: CheckpointReader,
    use_ema: bool,
    prefix: str | None = None,
    *,
    option_names: OptionNames = IN_PYTHON,
) -> dict[str, object]:
    """Return a checkpoint's weights as lazy tensors, under the bare model's keys."""
    values, about = find_weights(source, use_ema, prefix, option_names=option_names)
    if about.get(LOCAL):
        warn("rank-0-weights", only_rank_0s(source.location, about[LOCAL]))
    for notice in incomplete_warnings(source.location, about):
        warn(*notice)
    names = keys.selected(keys.unwrapped(values), prefix, source.location)
    return {new: values[old] for old, new in names.items()}


def cast(key: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return a tensor in another dtype, unless that would make a weight infinite."""
    if dtype == tensor.dtype or not tensor.numel():
        return tensor.to(dtype)
    limit = torch.finfo(dtype).max
    own_limit = torch.finfo(tensor.dtype).max
    if limit < own_limit:
        largest = float(tensor.detach().to_dense().nan_to_num(0, 0, 0).abs_().max())
        # A mask that holds its dtype's lowest number stands for infinity, and may become it.
        if limit < largest < own_limit:
            raise MismatchError(
                f"Cannot cast {key!r} to {dtype}: it holds {largest:g}, which is out of range. "
                "Use a wider dtype, such as torch.bfloat16."
            )
    return tensor.to(dtype)


def module_of(model: object) -> nn.Module:
    """Return a module as it is, or the weights that an EMA wrapper has."""
    inner = copy_in(model, None, is_sure=not isinstance(model, nn.Module))
    if inner is not None:
        return inner
    if isinstance(model, nn.Module):
        return model
    message = f"Expected a torch.nn.Module or an EMA wrapper first, got a {type(model).__name__}."
    if has_shadows(model):
        message += " A list has no keys, so load the model before it is built."
    raise CheckpointError(message)


def _about(data: _Data) -> Mapping[str, ObjectMetadata]:
    about: Mapping[str, ObjectMetadata] = (data.get(OWN_KEY) or {}).get("about", {})
    return about


def _entry_at(data: _Data, entries: list[str], prefix: str | None) -> Weights | None:
    """Return the entry that `prefix` begins with, unless the model has keys under that prefix."""
    if not prefix:
        return None
    entry = prefix.partition(".")[0]
    model = keys.unwrapped(data["model"]) if "model" in entries else {}
    if entry not in entries or keys.under(model, prefix):
        return None
    inside = keys.unwrapped(data[entry])
    return Weights({f"{entry}.{new}": data[entry][old] for old, new in inside.items()}, {})


def _entry(data: _Data, entries: list[str], key: str, module: nn.Module | None) -> Weights | None:
    """Return the entry with this key, or else the only one that looks like it."""
    if key in entries:
        return _weights_under(data, key)
    found = by_shape(data, key, (), module)
    if len(found) != 1:
        return None
    name, values = found.popitem()
    return Weights(values, _about(data).get(name, {})) if is_weights(values) else None


def _only_entry(data: _Data, entries: list[str]) -> Weights | None:
    is_one = len({id(data[key]) for key in entries}) == 1  # it may have several names
    return _weights_under(data, entries[0]) if is_one else None


def _weights_under(data: _Data, key: str) -> Weights:
    values = data[key]
    if key != "model":
        values, _ = without_count(values)
    return Weights(values, _about(data).get(key, {}))


def _average(source: CheckpointReader, data: _Data) -> Weights | None:
    """Return a checkpoint's one moving average, under the model's keys."""
    about = _about(data)
    found = _averages_in(data)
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
        values = dict(model)
        for tensor, tied_keys in zip(shadows, names, strict=True):
            values.update(dict.fromkeys(tied_keys, tensor))
        return Weights(values, about.get("model", {}))
    if not is_weights(state):
        return None
    inner = keys.under(keys.unwrapped(state), COPY)
    if inner and not keys.under(keys.unwrapped(model), COPY):
        return Weights({new: state[old] for old, new in inner.items()}, {})
    weights, _ = without_count(state)
    return Weights(weights, about.get(name, {}))


def _averages_in(data: _Data) -> dict[str, Any]:
    """Return the entries that may be an average, by the best evidence that there is."""
    if data.get("model_ema"):
        return {"model_ema": data["model_ema"]}
    counted = {name: data[name] for name, about in _about(data).items() if "counters" in about}
    return counted or by_shape(data, "model_ema", (), None)


def _guess_names(shadows: list[Any], model: Mapping[str, Any]) -> list[list[str]] | None:
    """Match a list of parameters by shape with a state dict, which also has buffers."""
    names = [key for key, value in model.items() if is_tensor(value) and not key.endswith(_STATS)]
    places = only_match([tensor.shape for tensor in shadows], [model[key].shape for key in names])
    if places is None:
        return None
    return [[names[place]] for place in places]
