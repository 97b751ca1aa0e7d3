"""Gives a saved module, average or container the script's values for what it has gained."""

import copy
from collections.abc import Collection, Mapping

import torch

from ckptmgr.index.paths import KeyPath
from ckptmgr.loading.growth.gains import Gain
from ckptmgr.loading.growth.rows import first_rows, has_more_rows, laid_out_like
from ckptmgr.objects.averages import SHADOWS
from ckptmgr.objects.handler import Handler
from ckptmgr.objects.metadata import Saved
from ckptmgr.objects.targets import Targets
from ckptmgr.objects.walk import item_at
from ckptmgr.serialization.lazy import LazyTensor
from ckptmgr.serialization.walk import walk


def fit_module(handler: Handler, saved: Saved, gains: Collection[Gain], targets: Targets) -> Saved:
    """Put the live tensors into a state dict. Their old rows are filled in place, with the rest."""
    live = handler.capture()
    masters = handler.masters()
    state = copy.copy(saved.value)
    filled: dict[tuple[object, ...], torch.Tensor] = {}
    for gain in gains:
        if gain.old_shape is None:
            continue
        old = saved.value[gain.key]
        if (gain.ties, old) not in filled:
            tensor = live[gain.key]
            filled[gain.ties, old] = targets.stream_part(old, tensor, first_rows(tensor, old))
            if gain.key in masters:
                targets.stream_part(old, masters[gain.key], first_rows(masters[gain.key], old))
        state[gain.key] = filled[gain.ties, old]
    for gain in gains:
        if gain.old_shape is None:  # a new head may be tied to an old embedding
            tied = (state[key] for key in gain.ties if key in state)
            state[gain.key] = next(tied, live[gain.key])
    return Saved(state, saved.metadata)


def fit_container(
    handler: Handler, saved: Saved, gains: Collection[Gain], targets: Targets
) -> Saved:
    """Lengthen the saved values of the parameters in a container."""
    keys = {gain.key for gain in gains}

    def fit(path: KeyPath, old: LazyTensor) -> object:
        if ".".join(map(str, path)) not in keys:
            return old
        return lengthened(old, item_at(handler.bare, path), targets)

    return Saved(walk(saved.value, LazyTensor, fit), saved.metadata)


def fit_shadows(handler: Handler, saved: Saved, gains: Collection[Gain], targets: Targets) -> Saved:
    """Fit an average that is a list of the parameters of `model`, which has `gains`."""
    names = handler.describe().get("shadows")
    value = saved.value
    if not (names and isinstance(value, Mapping) and isinstance(value.get(SHADOWS), list)):
        return saved
    new = {gain.key for gain in gains if gain.old_shape is None}
    longer = {gain.key for gain in gains} - new
    old_names = saved.metadata.get("shadows") or [keys for keys in names if not new >= set(keys)]
    if len(old_names) != len(value[SHADOWS]):
        return saved
    in_file = {
        key: old for keys, old in zip(old_names, value[SHADOWS], strict=True) for key in keys
    }

    shadows: list[object] = []
    for keys, live in zip(names, getattr(handler.bare, SHADOWS), strict=True):
        old = next((in_file[key] for key in keys if key in in_file), None)
        if old is None and new.isdisjoint(keys):
            return saved  # its load says that it does not fit
        if old is None:
            shadows.append(live)
        elif longer.intersection(keys) and has_more_rows(live, old):
            shadows.append(lengthened(old, live, targets))
        else:
            shadows.append(old)
    fitted = {**value, SHADOWS: shadows}
    if "collected_params" in fitted:  # torch_ema's copy of the weights during an evaluation
        fitted["collected_params"] = None
    return Saved(fitted, saved.metadata)


def lengthened(old: LazyTensor, live: torch.Tensor, targets: Targets) -> torch.Tensor:
    """Return a copy of a live tensor, which has the saved rows by the time of the checks."""
    longer = laid_out_like(live, live.dtype, lambda values: values.to("cpu", copy=True))
    targets.read_into(old, first_rows(longer, old))
    return longer
