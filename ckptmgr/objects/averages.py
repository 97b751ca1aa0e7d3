"""Finds the weights of a moving average, in each form that libraries give them.

An average is a copy of the model, an object that holds such a copy, or an object with a list of
`shadow_params`. `copy_in` shows any of them as a module with the model's keys.
"""

from collections.abc import Sequence

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from ckptmgr.errors import CheckpointError
from ckptmgr.index.shards import is_sharded
from ckptmgr.objects.internals import own_buffers, own_children
from ckptmgr.objects.module_tree import all_parameters, named_parameters
from ckptmgr.objects.wrappers import bare, unwrap

SHADOWS = "shadow_params"
COPY = "ema_model"
"""Where a module keeps the copy, if it may hold the live model beside it."""


class Shadows(nn.Module):
    """A list of averaged parameters, under the keys that the model has for them."""

    def __init__(self, tensors: Sequence[torch.Tensor], names: list[list[str]]) -> None:
        super().__init__()
        for tensor, keys in zip(tensors, names, strict=True):
            own_buffers(self).update(dict.fromkeys(keys, tensor))

    def require_whole(self) -> None:
        """Raise if this rank has only a part of them."""
        if any(map(is_sharded, self.buffers())):
            raise CheckpointError(
                "An average that is a list of sharded tensors cannot be exported from the ranks. "
                "Put it into a whole model with load_weights(use_ema=True), and export that."
            )


class PartialAverage(nn.Module):
    """An average of one of a model's modules, under the keys that the whole model has for it."""

    def __init__(self, prefix: str, average: nn.Module) -> None:
        super().__init__()
        own_children(self)[prefix.removesuffix(".")] = average


def has_shadows(value: object) -> bool:
    """Tell whether `value` keeps an average as a list, as torch_ema and diffusers do."""
    return isinstance(getattr(value, SHADOWS, None), list) and not isinstance(value, nn.Module)


def looks_like_average(value: object) -> bool:
    """Tell whether `copy_in` may find an average in an object that was not passed as one."""
    value = unwrap(value)
    return has_shadows(value) or _looks_like_wrapper(value) or hasattr(value, "online_model")


def average_in(wrapper: object, model: object) -> str | None:
    """Return where a timm-style wrapper holds its copy of the model, if `wrapper` is one."""
    if isinstance(model, nn.Module) and type(wrapper) is type(unwrap(model)):
        return None
    for attribute in ("ema", "module"):
        inner = getattr(wrapper, attribute, None)
        if not isinstance(inner, nn.Module):
            continue
        # A module with weights outside that child is a model in its own right.
        if not isinstance(wrapper, nn.Module) or _ids_of(wrapper) <= _ids_of(inner):
            return attribute
    return None


def copy_in(given: object, model: object, *, is_sure: bool) -> nn.Module | None:
    """Return the module that has an average's weights under the keys of `model`.

    `is_sure` says that the user passed it as an average. Otherwise it must look like one.
    """
    average = unwrap(given)
    if has_shadows(average):
        names = shadow_names(average, model)
        return None if names is None else Shadows(getattr(average, SHADOWS), names)
    if is_sure or _looks_like_wrapper(average):
        attribute = average_in(average, model)
        if attribute is not None:
            found: nn.Module = getattr(average, attribute)
            return found
    if is_sure or hasattr(average, "online_model"):
        inner = getattr(average, COPY, None)
        if isinstance(inner, nn.Module) and type(average) is not type(unwrap(model)):
            return inner
    if is_sure and isinstance(given, nn.Module):
        return given
    return None


def may_follow(average: object, model: nn.Module) -> bool:
    """Tell whether an average refers to this model, or to no model at all."""
    references = getattr(average, "_params_refs", None)
    if references:
        return {id(reference()) for reference in references} <= _ids_of(model)
    online = getattr(average, "online_model", None)
    if online is None:
        return True
    if isinstance(online, list):  # which keeps it out of the state dict
        online = online[0]
    return _ids_of(online) <= _ids_of(model)


def shadow_names(average: object, model: object) -> list[list[str]] | None:
    """Return the keys that `model` has for each parameter in the list. Tied ones have several."""
    if not isinstance(model, nn.Module) or not may_follow(average, model):
        return None
    keys: dict[torch.Tensor, list[str]] = {}
    with bare(model) as root:
        for key, tensor in named_parameters(root):
            keys.setdefault(tensor, []).append(key)
    references = getattr(average, "_params_refs", None)
    if references:
        return [keys[reference()] for reference in references]
    wanted = [tensor.shape for tensor in getattr(average, SHADOWS)]
    parameters = list(keys)
    trained = [tensor for tensor in parameters if tensor.requires_grad]
    for tensors in (parameters, trained):
        if wanted == [tensor.shape for tensor in tensors]:
            return [keys[tensor] for tensor in tensors]
    places = only_match(wanted, [tensor.shape for tensor in parameters])
    if places is None:
        return None
    return [keys[parameters[place]] for place in places]


def only_match(wanted: Sequence[object], given: Sequence[object]) -> list[int] | None:
    """Return the positions of `wanted` as a subsequence of `given`, if there is only one match."""
    earliest = _earliest_match(wanted, given)
    backwards = _earliest_match(wanted[::-1], given[::-1])
    latest = [len(given) - 1 - place for place in reversed(backwards)]
    if len(earliest) == len(wanted) and earliest == latest:
        return earliest
    return None


def _earliest_match(wanted: Sequence[object], given: Sequence[object]) -> list[int]:
    places: list[int] = []
    for place, item in enumerate(given):
        if len(places) < len(wanted) and item == wanted[len(places)]:
            places.append(place)
    return places


def _looks_like_wrapper(value: object) -> bool:
    return isinstance(value, AveragedModel) or hasattr(value, "decay")


def _ids_of(module: nn.Module) -> set[int]:
    return {id(tensor) for tensor in all_parameters(module)}
