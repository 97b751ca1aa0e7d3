"""Moving averages of a model's weights, in each form that libraries give them.

An average is a copy of the model, an object that holds such a copy, or an object with a list of
`shadow_params`. `copy_in` shows any of them as a module with the model's keys.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from ckptmgr.errors import CheckpointError
from ckptmgr.index.shards import is_sharded
from ckptmgr.objects.handlers.base import own_copy
from ckptmgr.objects.handlers.modules import ModuleHandler
from ckptmgr.objects.handlers.objects import StatefulHandler
from ckptmgr.objects.internals import MODULE_INTERNALS, own_buffers, own_children
from ckptmgr.objects.loads import Mismatch
from ckptmgr.objects.metadata import ObjectMetadata
from ckptmgr.objects.wrappers import bare, unwrap

SHADOWS = "shadow_params"
COPY = "ema_model"
"""Where a module keeps the copy, if it may hold the live model beside it."""


class Shadows(nn.Module):
    """A list of averaged parameters, under the keys that the model has for them."""

    def __init__(self, tensors: Sequence[torch.Tensor], names: list[list[str]]) -> None:
        super().__init__()
        pairs = zip(tensors, names, strict=True)
        own_buffers(self).update({key: tensor for tensor, keys in pairs for key in keys})

    def require_whole(self) -> None:
        """Raise if this rank has only a part of them."""
        if any(map(is_sharded, self.buffers())):
            raise CheckpointError(
                "An average that is a list of sharded tensors cannot be exported from the ranks. "
                "Put it into a whole model with load_weights(use_ema=True), and export that."
            )


class Part(nn.Module):
    """An average of one of a model's modules, under the keys that the whole model has for it."""

    def __init__(self, prefix: str, average: nn.Module) -> None:
        super().__init__()
        own_children(self)[prefix.removesuffix(".")] = average


class AverageHandler(ModuleHandler):
    """An `AveragedModel` or timm-style wrapper: its copy of the model, and its own numbers."""

    def __init__(self, wrapper: object, attribute: str) -> None:
        super().__init__(getattr(wrapper, attribute))
        self._wrapper, self._attribute = wrapper, attribute

    def _find(self) -> nn.Module:
        module: nn.Module = getattr(self._wrapper, self._attribute)  # a warm-up may replace it
        return module

    def describe(self) -> ObjectMetadata:
        return {**super().describe(), "counters": self._counters()}

    def settings(self) -> dict[str, object]:
        return {k: v for k, v in self._counters().items() if not isinstance(v, torch.Tensor)}

    def prepare(self, saved: object, metadata: ObjectMetadata) -> Callable[[], object]:
        load_weights = super().prepare(saved, metadata)
        load_counters = self._counter_loader(metadata.get("counters", {}))
        return lambda: (load_weights(), load_counters())

    def snapshot(self) -> Callable[[], object]:
        weights, counters = super().snapshot(), self._counter_loader(self._counters(), copy=True)
        return lambda: (weights(), counters())

    def _counter_loader(
        self, saved: Mapping[str, object], copy: bool = False
    ) -> Callable[[], None]:
        live = self._counters()
        counters = {name: saved[name] for name in saved if hasattr(self._wrapper, name)}
        counters = own_copy(counters, [], None if copy else live)

        def load() -> None:
            for name, value in counters.items():
                if isinstance(value, torch.Tensor) and isinstance(live.get(name), torch.Tensor):
                    live[name].detach().copy_(value)
                else:
                    setattr(self._wrapper, name, value)

        return load

    def _counters(self) -> dict[str, Any]:
        wrapper = self._wrapper
        found = {
            **vars(wrapper),
            **(own_buffers(wrapper) if isinstance(wrapper, nn.Module) else {}),
        }
        kinds = (int, float, np.number, torch.Tensor)
        return {
            k: v for k, v in found.items() if isinstance(v, kinds) and k not in MODULE_INTERNALS
        }


class ShadowsHandler(StatefulHandler):
    """An average that is a list. Its own load may take a list of any length and shapes."""

    def __init__(self, target: object, model: object) -> None:
        super().__init__(target)
        self._model = model
        self._names: list[list[str]] | None = None

    def note_built(self) -> None:
        self._names = _shadow_names(self._target, self._model)

    def describe(self) -> ObjectMetadata:
        return {"shadows": self._names}

    def prepare(self, saved: object, metadata: ObjectMetadata) -> Callable[[], object]:
        if not isinstance(saved, Mapping) or not isinstance(saved.get(SHADOWS), list | tuple):
            raise Mismatch(f"the file has no list of {SHADOWS}")
        found, live = saved[SHADOWS], getattr(self._target, SHADOWS)
        if len(found) != len(live):
            raise Mismatch(f"it averages {len(found)} parameters in the file and {len(live)} here")
        for index, (one, other) in enumerate(zip(found, live, strict=True)):
            if one.shape != other.shape:
                raise Mismatch(
                    f"{SHADOWS}[{index}] is {tuple(one.shape)} in the file and "
                    f"{tuple(other.shape)} here"
                )
        return super().prepare(saved, metadata)


def has_shadows(value: object) -> bool:
    """Tell whether `value` keeps an average as a list, as torch_ema and diffusers do."""
    return isinstance(getattr(value, SHADOWS, None), list) and not isinstance(value, nn.Module)


def average_in(wrapper: object, model: object) -> str | None:
    """Return where a timm-style wrapper holds its copy of the model, if `wrapper` is one."""
    if isinstance(model, nn.Module) and type(wrapper) is type(unwrap(model)):
        return None
    for attribute in ("ema", "module"):
        if isinstance(inner := getattr(wrapper, attribute, None), nn.Module):
            # A module with weights outside that child is a model in its own right.
            inside = set(inner.parameters())
            if not isinstance(wrapper, nn.Module) or inside.issuperset(wrapper.parameters()):
                return attribute
    return None


def copy_in(average: object, model: object, *, is_sure: bool) -> nn.Module | None:
    """Return the module that has an average's weights under the keys of `model`.

    `is_sure` says that the user passed it as an average. Otherwise it must look like one.
    """
    given, average = average, unwrap(average)
    if has_shadows(average):
        names = _shadow_names(average, model)
        return None if names is None else Shadows(getattr(average, SHADOWS), names)
    is_wrapper = is_sure or isinstance(average, AveragedModel) or hasattr(average, "decay")
    if is_wrapper and (attribute := average_in(average, model)):
        found: nn.Module = getattr(average, attribute)
        return found
    is_model = type(average) is type(unwrap(model))
    inner = getattr(average, COPY, None)
    if (
        isinstance(inner, nn.Module)
        and not is_model
        and (is_sure or hasattr(average, "online_model"))
    ):
        return inner
    return given if is_sure and isinstance(given, nn.Module) else None


def follows(average: object, model: nn.Module) -> bool | None:
    """Tell whether an average refers to this model. None if it refers to no model."""
    if references := getattr(average, "_params_refs", None):
        held = {id(reference()) for reference in references}
    elif (online := getattr(average, "online_model", None)) is not None:
        held = set(map(id, (online[0] if isinstance(online, list) else online).parameters()))
    else:
        return None
    return held <= set(map(id, model.parameters()))


def _shadow_names(average: object, model: object) -> list[list[str]] | None:
    """Return the keys that `model` has for each parameter in the list. Tied ones have several."""
    if not isinstance(model, nn.Module) or follows(average, model) is False:
        return None
    names: dict[torch.Tensor, list[str]] = {}
    with bare(model) as root:
        for key, tensor in root.named_parameters(remove_duplicate=False):
            names.setdefault(tensor, []).append(key)
    if references := getattr(average, "_params_refs", None):
        return [names[reference()] for reference in references]
    wanted = [tensor.shape for tensor in getattr(average, SHADOWS)]
    for tensors in (list(names), [tensor for tensor in names if tensor.requires_grad]):
        if wanted == [tensor.shape for tensor in tensors]:
            return [names[tensor] for tensor in tensors]
    places = only_match(wanted, [tensor.shape for tensor in names])
    return None if places is None else [[*names.values()][place] for place in places]


def only_match(wanted: Sequence[object], given: Sequence[object]) -> list[int] | None:
    """Return the positions of `wanted` as a subsequence of `given`, if there is only one match."""

    def first(wanted: Sequence[object], places: range) -> list[int | None]:
        rest = iter(places)
        return [next((at for at in rest if given[at] == item), None) for item in wanted]

    places = first(wanted, range(len(given)))
    is_one = places == first(wanted[::-1], range(len(given))[::-1])[::-1]
    found = [at for at in places if at is not None]
    return found if is_one and len(found) == len(wanted) else None
