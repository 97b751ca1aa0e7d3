"""Optimizers that wrap or hold other optimizers, as Lookahead and SAM do."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.optim import Optimizer

from ckptmgr.objects.walk import Found, Members, items_of, walk
from ckptmgr.objects.wrappers import unwrap

_HOOKS = (
    "_optimizer_state_dict_post_hooks",
    "_optimizer_load_state_dict_pre_hooks",
    "_optimizer_load_state_dict_post_hooks",
)


def has_own_load(optimizer: Optimizer) -> bool:
    """Tell whether code other than torch's decides what an optimizer saves and loads."""
    # One that never ran torch's constructor has no tables of hooks.
    if any(getattr(optimizer, hooks, True) for hooks in _HOOKS):
        return True
    return not (_is_torchs(optimizer, "state_dict") and _is_torchs(optimizer, "load_state_dict"))


def inner_optimizers(owner: object) -> list[Optimizer]:
    """Return the optimizers that an object holds at any depth, the outermost first."""
    found: list[Optimizer] = []
    holders = [owner]
    seen = {id(owner)}
    for holder in holders:  # it grows meanwhile
        for inner in _held_by(holder):
            if id(inner) not in seen:
                seen.add(id(inner))
                found.append(inner)
                holders.append(inner)
    return found


def optimizers_in(owner: object) -> list[Optimizer]:
    """Return an object's inner optimizers, after the object itself if it is one."""
    own = [owner] if isinstance(owner, Optimizer) else []
    return own + inner_optimizers(owner)


def state_of(optimizer: object) -> dict[object, object]:
    """Return an optimizer's own state. A wrapper may have none."""
    state = getattr(optimizer, "state", None)
    return state if isinstance(state, dict) else {}


def copies_kept(optimizer: object) -> int:
    """Estimate how many tensors like each parameter it keeps."""
    options = getattr(optimizer, "defaults", {})
    count = 2 if "betas" in options else 0
    for option in ("momentum", "amsgrad"):
        if options.get(option):
            count += 1
    return count


@contextmanager
def groups_kept(owner: object) -> Iterator[None]:
    """Put loaded groups back into the old list, dicts and tensors, which others may refer to."""
    before = []
    for each in optimizers_in(owner):
        groups = vars(each).get("param_groups")
        if groups is not None:
            before.append((each, groups, [(group, dict(group)) for group in groups]))
    yield
    filled: set[int] = set()
    for each, old_list, old_groups in before:
        loaded = [dict(group) for group in each.param_groups]
        if len(loaded) != len(old_groups):
            continue
        for (group, old), values in zip(old_groups, loaded, strict=True):
            group.clear()
            for key, value in values.items():
                group[key] = _in_old_tensor(old.get(key), value, filled)
        old_list[:] = [group for group, _ in old_groups]
        each.param_groups = old_list


def _in_old_tensor(old: object, new: object, filled: set[int]) -> object:
    """Keep an option's tensor, whose address a CUDA graph may have captured, with the new value."""
    if type(old) is tuple and type(new) is tuple and len(old) == len(new):  # such as `betas`
        return tuple(_in_old_tensor(*pair, filled) for pair in zip(old, new, strict=True))
    if old is new or type(old) is not torch.Tensor or old.numel() != 1 or old.is_meta:
        return new
    if isinstance(new, float) and old.is_floating_point():
        value = old.new_full(old.shape, new)
    elif type(new) is torch.Tensor and new.shape == old.shape and new.dtype == old.dtype:
        value = new.detach().to(old.device)
    else:
        return new
    if id(old) not in filled:
        filled.add(id(old))
        old.detach().copy_(value)
        return old
    return old if torch.equal(old, value) else value  # torch gives all groups one default


def _held_by(owner: object) -> Iterator[Optimizer]:
    """Yield the optimizers that are an object's attributes, or lie directly in such containers."""
    for found in walk(getattr(owner, "__dict__", {}), _towards_optimizers):
        if isinstance(found.value, Optimizer):
            yield unwrap(found.value)


def _towards_optimizers(found: Found) -> Members:
    if found.depth == 0:
        return items_of(found.value).items()
    if found.key in ("state", "param_groups") or not isinstance(found.value, dict | list | tuple):
        return ()
    items = items_of(found.value).items()
    return [(key, item) for key, item in items if isinstance(item, Optimizer)]


def _is_torchs(optimizer: object, method: str) -> bool:
    found = getattr(getattr(optimizer, method, None), "__func__", None)
    return found is getattr(Optimizer, method)
