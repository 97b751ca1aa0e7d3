"""One parameter's optimizer state: checks it before a load, and mends it after."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from ckptmgr.objects.loads import Mismatch
from ckptmgr.objects.optimizer_groups import Member
from ckptmgr.serialization.plain import map_tensors

_SHAPED_LIKE_PARAMETER = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum")
# Low-rank and factored optimizers reuse those keys, beside others that mark them.
_STOCK_KEYS = {*_SHAPED_LIKE_PARAMETER, "step", "max_exp_avg_sq"}


class ParameterState(NamedTuple):
    """A parameter and its state in a file."""

    member: Member
    state: Any
    keeps_dtypes: bool
    """False if the model's dtype has changed. The state is then cast with it, as torch does."""


def check_shapes(state: object, parameter: torch.Tensor, position: int, group: int) -> None:
    """Refuse moments of another shape than their parameter's, which torch's load would accept."""
    if not isinstance(state, Mapping) or is_lazy(parameter):
        return
    for key in _SHAPED_LIKE_PARAMETER:
        value = state.get(key)
        if value is None or not isinstance(value, torch.Tensor):
            continue
        if value.shape != parameter.shape and state.keys() <= _STOCK_KEYS:
            raise Mismatch(
                f"parameter {position} of group {group} is {tuple(parameter.shape)}, and its "
                f"{key} in the file is {tuple(value.shape)}"
            )


def mend(loaded: object, saved: object, parameter: torch.Tensor, keeps_dtypes: bool) -> None:
    """Undo the casts and layout changes that `load_state_dict` made to one parameter's state."""
    if not isinstance(loaded, dict):
        return
    if keeps_dtypes and isinstance(saved, dict):
        _undo_casts(loaded, saved, parameter.dtype)
    if not is_lazy(parameter) and parameter.ndim >= 2 and parameter.layout is torch.strided:
        _match_strides(loaded, parameter)


def _undo_casts(loaded: dict[object, Any], saved: dict[object, Any], dtype: torch.dtype) -> None:
    """Put back what torch cast to the parameter's dtype: fp32 master state, integers, strings."""
    for key, value in saved.items():
        current = loaded.get(key)
        if isinstance(value, torch.Tensor):
            # `step` is torch's to place: fused and capturable optimizers want it as they cast it.
            if key != "step" and value.dtype != dtype and _is_cast_of(value, current, dtype):
                loaded[key] = _on_device_of(value, current)
        elif type(current) is type(value) and isinstance(value, Iterable):
            loaded[key] = map_tensors(value, current, _on_device_of)


def _is_cast_of(value: torch.Tensor, current: object, dtype: torch.dtype) -> bool:
    if not isinstance(current, torch.Tensor):
        return False
    return current.dtype == dtype and current.shape == value.shape


def _on_device_of(value: torch.Tensor, current: object) -> torch.Tensor:
    return value.to(current.device) if isinstance(current, torch.Tensor) else value


def _match_strides(loaded: dict[object, Any], parameter: torch.Tensor) -> None:
    # A fused step pairs elements by their order in memory, which channels-last changes.
    for key, value in loaded.items():
        if type(value) is not torch.Tensor or value.layout is not torch.strided:
            continue
        if value.shape == parameter.shape and value.stride() != parameter.stride():
            like = torch.empty_like(parameter, dtype=value.dtype, device=value.device)
            loaded[key] = like.copy_(value)
