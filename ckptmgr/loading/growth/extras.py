"""Lengthens the tensors and arrays outside the state dicts, and the gradients, that grew."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import torch

from ckptmgr.index.arrays import as_tensor
from ckptmgr.index.paths import KeyPath
from ckptmgr.index.patterns import KeyPatterns
from ckptmgr.loading.growth.gains import Gain
from ckptmgr.loading.growth.rows import first_rows, has_more_rows, laid_out_like
from ckptmgr.loading.growth.weights import lengthened
from ckptmgr.objects.extras.baseline import Node
from ckptmgr.objects.extras.changes import built_members
from ckptmgr.objects.extras.keys import FILLED, GRADIENT, is_gradient, name_of
from ckptmgr.objects.extras.putting import without_tag
from ckptmgr.objects.extras.tracking import Extras, Tracked
from ckptmgr.objects.metadata import Extra, Saved
from ckptmgr.objects.targets import Targets
from ckptmgr.serialization.lazy import LazyTensor


class Longer(NamedTuple):
    """An extra that has fewer rows than the script now builds there."""

    key: KeyPath
    live: torch.Tensor
    """For a gradient, its parameter."""


def longer_extras(
    extras: Extras, name: str, saved: Saved, gains: Collection[Gain], patterns: KeyPatterns
) -> Iterator[Longer]:
    """Yield those of one object's that a pattern names. A gradient goes with its parameter."""
    tracked = extras.tracked[name]
    grown = {gain.key for gain in gains if gain.name == name and gain.old_shape is not None}
    parameters = extras.parameters_of(tracked) if grown else {}
    for key, extra in saved.metadata.get("extras", {}).items():
        live: object = None
        if is_gradient(extra) and key[0] in grown:
            live = parameters.get(key[0])
        elif "shape" in extra and patterns.matches(name_of(name, key)):
            live = _built_at(tracked, key)
        if has_more_rows(live, without_tag(extra.get("value"))):
            yield Longer(key, live)


def fit_extras(saved: Saved, longer: Collection[Longer], targets: Targets) -> Saved:
    """Give each the script's values for its new rows, and each gradient zeros."""
    if not longer:
        return saved
    extras = dict(saved.metadata["extras"])
    for key, live in longer:
        extra: Extra = extras[key].copy()
        old = without_tag(extra["value"])
        assert isinstance(old, LazyTensor)
        if is_gradient(extra):
            extra["value"] = _zeros_for(live, extra["kind"], old.dtype)
            targets.read_into(old, first_rows(extra["value"], old))
        else:
            extra["value"] = lengthened(old, live, targets)
            del extra["shape"]
        extras[key] = extra
    return Saved(saved.value, {**saved.metadata, "extras": extras})


def _built_at(tracked: Tracked, key: KeyPath) -> object:
    holder = tracked.baseline.nodes[key[:-1]]
    node = holder if key[-1] == FILLED else built_members(holder).get(key[-1])
    value = node.get() if isinstance(node, Node) else None
    return as_tensor(value) if isinstance(value, np.ndarray) else value


def _zeros_for(parameter: torch.Tensor, kind: str, dtype: torch.dtype) -> torch.Tensor:
    if kind != GRADIENT:  # one that has yet to be reduced is whole on each rank
        return torch.zeros(parameter.shape, dtype=dtype, device="cpu")
    return laid_out_like(
        parameter, dtype, lambda values: torch.zeros(values.shape, dtype=dtype, device="cpu")
    )
