"""Starts a moving average from its model's weights, where a checkpoint has none for it."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import nn

from ckptmgr.errors import join_truncated
from ckptmgr.loading.misfits import Misfits, noting_misfit
from ckptmgr.objects.averages import (
    PartialAverage,
    copy_in,
    has_shadows,
    looks_like_average,
    may_follow,
)
from ckptmgr.objects.handlers.modules import ModuleHandler
from ckptmgr.objects.loads import LoadContext, Mismatch
from ckptmgr.objects.metadata import Saved
from ckptmgr.objects.module_state import has_shards, live_state
from ckptmgr.objects.registry import Registry
from ckptmgr.objects.wrappers import parts, unwrap


class Average(NamedTuple):
    """An average's own weights, under the keys of the registered module that it follows."""

    weights: nn.Module
    model_name: str
    model: nn.Module

    def start(self) -> None:
        """Set it to the weights that its model has now."""
        current = live_state(self.model)
        state = live_state(self.weights)
        state.update({key: current[key] for key in state})
        ModuleHandler.of(self.weights).prepare(Saved(state, {}), LoadContext()).apply()


class AverageStarts(NamedTuple):
    """The averages to start after a resume, by name, and those that cannot be started."""

    averages: dict[str, Average]
    misfits: Misfits


def plan_starts(
    registry: Registry, loaded: Collection[str], skip: Collection[str]
) -> AverageStarts:
    """Find the averages that are not `loaded`, though their models are."""
    averages = {}
    misfits: Misfits = {}
    for name in registry.objects:
        if name in loaded or name in skip:
            continue
        with noting_misfit(misfits, name):
            average = find_average(registry, name)
            if average is None or average.model_name not in loaded:
                continue
            if has_shards(average.model) and not has_shards(average.weights):
                raise Mismatch(
                    f"it cannot start from {average.model_name}, of which this rank has a shard"
                )
            averages[name] = average
    return AverageStarts(averages, misfits)


def find_average(registry: Registry, name: str) -> Average | None:
    """Return None if an object is no average, or one of a module that is not registered.

    Raises:
        Mismatch: If `model_ema` fits no registered module.
    """
    value = registry.objects[name]
    is_sure = registry.handlers[name].keyword == "model_ema"
    if isinstance(value, Mapping) or not (is_sure or looks_like_average(value)):
        return None
    of_wholes: list[Average] = []
    of_parts: list[Average] = []
    reasons: list[str] = []
    for model_name, model in registry.objects.items():
        if model_name == name or not isinstance(model, nn.Module):
            continue
        if registry.is_average(model_name):
            continue
        weights = copy_in(value, model, is_sure=is_sure)
        if weights is None and has_shadows(value):
            reasons.append(f"its list is not of the parameters of {model_name}")
        if weights is None or not may_follow(value, model):
            continue
        unfit = _unfit(live_state(weights), live_state(model))
        if unfit:
            reasons.append(f"it differs from {model_name} in {join_truncated(unfit)}")
            of_parts += [Average(each, model_name, model) for each in _parts(value, weights, model)]
        else:
            of_wholes.append(Average(weights, model_name, model))

    if of_wholes:
        first = of_wholes[0]
        return first if len(of_wholes) == 1 or first.model_name == "model" else None
    if len(of_parts) == 1:
        return of_parts[0]
    if name == "model_ema" and reasons:
        raise Mismatch(reasons[0])
    return None


def _parts(average: object, weights: nn.Module, model: nn.Module) -> list[PartialAverage]:
    """Return each way to place an average inside a model, as a GAN averages its generator alone."""
    own = live_state(weights)
    whole = live_state(model)
    found = []
    for prefix, part in parts(model):
        if type(part) is not type(unwrap(weights)) or not may_follow(average, part):
            continue
        if not _unfit({prefix + key: value for key, value in own.items()}, whole):
            found.append(PartialAverage(prefix, weights))
    return found


def _unfit(average: Mapping[str, object], model: Mapping[str, object]) -> list[str]:
    return [key for key in average if key not in model or _form(average[key]) != _form(model[key])]


def _form(value: object) -> object:
    if isinstance(value, torch.Tensor) and nn.parameter.is_lazy(value):
        return None
    return getattr(value, "shape", None)
