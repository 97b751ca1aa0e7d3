"""Optimizers that wrap or hold other optimizers, as Lookahead and SAM do."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ckptmgr.objects.wrappers import unwrap
from ckptmgr.serialization.plain import tensors_in


def has_own_load(optimizer: torch.optim.Optimizer) -> bool:
    """Tell whether code other than torch's decides what an optimizer saves and loads."""
    hooks = ("state_dict_post", "load_state_dict_pre", "load_state_dict_post")
    return any(getattr(optimizer, f"_optimizer_{kind}_hooks", True) for kind in hooks) or not all(
        _is_torchs(optimizer, method) for method in ("state_dict", "load_state_dict")
    )


def nested(owner: object) -> list[Any]:
    """Return an object, and then the optimizers that it holds at any depth."""
    found = [owner]
    for each in found:
        found += [inner for _, inner in _held_by(each) if all(inner is not o for o in found)]
    return found


def left_out(owner: object, state: Any, registered: Collection[object]) -> list[str]:
    """Return the attributes with an optimizer whose state is neither in `state` nor registered."""
    own = state_of(owner)
    inners = [
        (path, inner)
        for path, inner in _held_by(owner)
        if state_of(inner) is not own and all(inner is not other for other in registered)
    ]
    if _is_torchs(owner, "state_dict"):
        return [path for path, inner in inners if _tensor_count(inner) or copies_kept(inner)]
    # Whatever its layout, a complete state has at least as many tensors as the optimizers.
    is_short = len(tensors_in(state)) < _tensor_count(owner, *(inner for _, inner in inners))
    return [path for path, inner in inners if is_short and _tensor_count(inner)]


def _held_by(owner: object) -> Iterator[tuple[str, torch.optim.Optimizer]]:
    for name, value in getattr(owner, "__dict__", {}).items():
        items = {name: value}
        if isinstance(value, dict | list | tuple) and name not in ("state", "param_groups"):
            pairs = value.items() if isinstance(value, dict) else enumerate(value)
            items = {f"{name}[{k!r}]": v for k, v in pairs if isinstance(v, torch.optim.Optimizer)}
        yield from (
            (k, unwrap(v)) for k, v in items.items() if isinstance(v, torch.optim.Optimizer)
        )


def _tensor_count(*optimizers: object) -> int:
    states = [state for each in optimizers for state in state_of(each).values()]
    return len({id(tensor) for _, tensor in tensors_in(states)})


def state_of(optimizer: object) -> dict[object, object]:
    """Return an optimizer's own state. A wrapper may have none."""
    state = getattr(optimizer, "state", None)
    return state if isinstance(state, dict) else {}


def copies_kept(optimizer: object) -> int:
    """Estimate how many tensors like each parameter it keeps."""
    options = getattr(optimizer, "defaults", {})
    return 2 * ("betas" in options) + sum(bool(options.get(k)) for k in ("momentum", "amsgrad"))


def _is_torchs(optimizer: object, method: str) -> bool:
    found = getattr(getattr(optimizer, method, None), "__func__", None)
    return found is getattr(torch.optim.Optimizer, method)


@contextmanager
def groups_kept(optimizer: object) -> Iterator[None]:
    """Put loaded groups back into the old list and dicts, which other objects may share."""
    held = [
        (each, groups, list(groups))
        for each in nested(optimizer)
        if (groups := vars(each).get("param_groups")) is not None
    ]
    yield
    for each, old, dicts in held:
        if len(new := list(each.param_groups)) == len(dicts):
            for group, values in zip(dicts, [*map(dict, new)], strict=True):
                group.clear()
                group.update(values)
            old[:] = dicts
            each.param_groups = old
