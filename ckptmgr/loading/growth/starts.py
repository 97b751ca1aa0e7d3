"""Finds the values that an optimizer's state has for rows which have never had a gradient."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from ckptmgr.objects.inner_optimizers import state_of
from ckptmgr.objects.optimizer_groups import Group
from ckptmgr.objects.overrides import accepts
from ckptmgr.objects.random_streams import streams_kept
from ckptmgr.objects.settings.replay import detached
from ckptmgr.objects.settings.values import argument_names

Start = Callable[[torch.Tensor], torch.Tensor]
"""Returns one tensor of the state, given the weights that it is for."""

MOMENTS: dict[object, Start] = dict.fromkeys(
    ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer"), torch.zeros_like
)
_LEFT_OUT = {"params", "weight_decay", "fused", "foreach", "capturable"}


def starts_of(optimizer: object, group: Group, ndim: int) -> dict[object, Start]:
    """Return how each tensor starts that is shaped like its parameter, where that can be told.

    A name is no guide: one optimizer's `z` is a sum, and another's a copy of the weights. So this
    builds another of its class for a tiny parameter, and has that take a step without a gradient.
    """
    weights = torch.linspace(1, 4, 2**ndim, device="cpu").reshape((2,) * ndim)
    probe = torch.nn.Parameter(weights.clone())
    probe.grad = torch.zeros_like(probe)
    kind: Any = type(optimizer)
    accepted = [name for name in argument_names(kind) - _LEFT_OUT if accepts(kind, name)]
    options = {name: detached(value) for name, value in group.items() if name in accepted}
    starts = dict(MOMENTS)
    with suppress(Exception), streams_kept(), warnings.catch_warnings(action="ignore"):
        twin = kind([probe], **options)
        for each in twin.param_groups:
            each["weight_decay"] = 0
        if hasattr(twin, "train"):  # a schedule-free optimizer will not step before that
            twin.train()
        twin.step()
        state: Any = state_of(twin)[probe]
        for key, value in state.items():
            start = _start_like(value, weights)
            if start is not None:
                starts[key] = start
    return starts


def _start_like(value: object, weights: torch.Tensor) -> Start | None:
    if not isinstance(value, torch.Tensor) or value.shape != weights.shape:
        return None
    if torch.allclose(value.float(), weights.float(), rtol=0.01):
        return torch.clone
    first = value.flatten()[0]
    if first.isfinite() and value.eq(first).all():
        return partial(torch.full_like, fill_value=first.item())
    return None
