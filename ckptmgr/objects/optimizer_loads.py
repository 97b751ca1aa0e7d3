"""Puts state into an optimizer so that it ends on the right devices, with no second copy there."""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from ckptmgr import devices
from ckptmgr.index.shards import is_plain_dense
from ckptmgr.objects.claims import memory_of
from ckptmgr.objects.inner_optimizers import groups_kept, has_own_load, optimizers_in, state_of
from ckptmgr.objects.optimizer_groups import parameter_keys, searchable
from ckptmgr.objects.optimizer_state import mend
from ckptmgr.objects.saved_values import with_new_containers
from ckptmgr.serialization.plain import map_tensors
from ckptmgr.serialization.walk import find

KeysOnHost = Collection[str] | None
"""The keys of the state that was on the host for every parameter on a device, such as `step`.

None if no such parameter had state, or if the file does not say.
"""

_State = dict[object, Any]


def keys_on_host(optimizer: Optimizer) -> list[str] | None:
    """Return an optimizer's `KeysOnHost`."""
    on_host: set[str] = set()
    on_device: set[object] = set()
    for parameter, state in state_of(optimizer).items():
        if not (devices.is_on_a_device(parameter) and isinstance(state, dict)):
            continue
        for key, value in state.items():
            if devices.is_on_a_device(value):
                on_device.add(key)
            elif isinstance(value, torch.Tensor) and isinstance(key, str):
                on_host.add(key)
    if not (on_host or on_device):
        return None
    return sorted(on_host - on_device)


def has_stock_step(optimizer: Optimizer) -> bool:
    """Tell whether an optimizer's state is that of one of torch's own."""
    return type(optimizer).step.__module__.startswith("torch.optim.")


def load_optimizer(
    optimizer: Optimizer,
    state_dict: Mapping[str, Any],
    keeps_dtypes: Sequence[bool],
    on_host: KeysOnHost,
) -> None:
    """Load a state dict in torch's layout, whose parameters are in the live order.

    `keeps_dtypes` has an item for each parameter, as `ParameterState` describes it.
    """
    keys = parameter_keys(state_dict)
    parameters = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    members = list(zip(keys, parameters, keeps_dtypes, strict=True))
    states = _refilled_states(optimizer, state_dict["state"], keys)
    withheld: dict[object, _State] = {}
    if has_own_load(optimizer):  # it may change what it is given
        given = lent(with_new_containers({**state_dict, "state": states}))
    else:
        for key, parameter, keeps in members:
            withheld[key] = _to_withhold(states.get(key), parameter, keeps, on_host or ())
        groups = [searchable(group) for group in state_dict["param_groups"]]
        given = {**state_dict, "state": _without(states, withheld), "param_groups": groups}
    with groups_kept(optimizer):
        optimizer.load_state_dict(given)

    staying = {"step"} if on_host is None else on_host
    all_loaded = state_of(optimizer)
    for key, parameter, keeps in members:
        loaded = all_loaded.get(parameter)
        if states.get(key) and isinstance(loaded, dict):
            loaded.update(withheld.get(key, {}))
            mend(loaded, states[key], parameter, keeps)
            _follow(loaded, parameter, staying)


def refilled(value: object, live: object, owner: object) -> Any:
    """Copy saved tensors into the live optimizer state in their places, and return them so.

    That takes no more memory, and keeps the addresses that a CUDA graph has captured. `owner` is
    the optimizer, or holds it.
    """
    fillable = _state_memory(owner)
    if not fillable:
        return value
    sources: dict[object, torch.Tensor] = {}

    def refill(saved: torch.Tensor, like: object) -> torch.Tensor:
        if not (is_plain_dense(saved) and is_plain_dense(like) and memory_of(like) in fillable):
            return saved
        if like.shape != saved.shape or like.dtype != saved.dtype or 0 in like.stride():
            return saved
        if sources.setdefault((like.device, like.data_ptr()), saved) is not saved:
            return saved  # one live tensor cannot take two values
        if like is not saved:
            like.detach().copy_(saved.detach())
        return like

    return map_tensors(value, live, refill)


def lent(state: object) -> Any:
    """Return a state dict whose deep copies share its device tensors, if it has any."""
    if type(state) is dict and _device_tensors(state):
        return _Lent(state)
    return state


class _Lent(dict[object, object]):
    def __deepcopy__(self, memo: dict[int, object]) -> dict[object, object]:
        items = dict(self)
        memo.update({id(tensor): tensor for tensor in _device_tensors(items)})
        return copy.deepcopy(items, memo)


def _device_tensors(value: object) -> list[torch.Tensor]:
    return [tensor for tensor in find(value, torch.Tensor) if devices.is_on_a_device(tensor)]


def _refilled_states(optimizer: Optimizer, states: _State, keys: list[object]) -> _State:
    if not any(map(state_of, optimizers_in(optimizer))):
        return states
    live = optimizer.state_dict()
    by_saved_key = dict(live["state"])
    for saved_key, live_key in zip(keys, parameter_keys(live), strict=True):
        by_saved_key[saved_key] = live["state"].get(live_key)
    filled: _State = refilled(states, by_saved_key, optimizer)
    return filled


def _state_memory(owner: object) -> set[object]:
    """Return the memory of some optimizers' state, apart from any that is a parameter's too."""
    optimizers = optimizers_in(owner)
    states = [state for each in optimizers for state in state_of(each).values()]
    memory = {memory_of(tensor) for tensor in find(states, torch.Tensor) if not tensor.is_meta}
    if not memory:
        return memory
    for optimizer in optimizers:
        for group in getattr(optimizer, "param_groups", ()):
            memory.difference_update(map(memory_of, group["params"]))
    return memory


def _to_withhold(
    state: object, parameter: torch.Tensor, keeps_dtypes: bool, on_host: Collection[str]
) -> _State:
    """Return the tensors that torch's load would move or cast, only for that to be undone."""
    if not (devices.is_on_a_device(parameter) and isinstance(state, dict)):
        return {}
    withheld = {}
    for key, value in state.items():
        if key == "step" or not is_plain_dense(value):
            continue
        would_be_cast = parameter.is_floating_point() and value.dtype != parameter.dtype
        if key in on_host or (would_be_cast and keeps_dtypes):
            withheld[key] = value
    return withheld


def _without(states: _State, withheld: Mapping[object, _State]) -> _State:
    """Return the states with empty tensors for the withheld ones, unless those are scalars."""
    result = dict(states)
    for key, tensors in withheld.items():
        blanks = {name: tensor.new_empty(0) for name, tensor in tensors.items() if tensor.ndim}
        if blanks:
            result[key] = states[key] | blanks
    return result


def _follow(state: _State, parameter: torch.Tensor, staying: Collection[str]) -> None:
    """Move what a load has left on the host to its parameter's device."""
    if not devices.is_on_a_device(parameter):
        return
    for key, value in state.items():
        if key not in staying and any(tensor.is_cpu for tensor in find(value, torch.Tensor)):
            state[key] = map_tensors(value, None, lambda tensor, _: tensor.to(parameter.device))
