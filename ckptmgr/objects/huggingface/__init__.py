"""What a checkpoint records of a transformers, PEFT or diffusers model, so that it can be served.

It is all plain data, and a resume ignores it. None of those libraries is imported unless a model
is theirs.
"""

import pickle
import sys
from typing import NamedTuple

from torch import nn

from ckptmgr.objects.huggingface.adapters import describe_adapter, has_adapter
from ckptmgr.objects.huggingface.models import describe_model, library_of
from ckptmgr.objects.huggingface.records import Description
from ckptmgr.objects.internals import own_children
from ckptmgr.objects.module_state import opened
from ckptmgr.objects.module_tree import all_parameters
from ckptmgr.objects.wrappers import unwrap
from ckptmgr.secrets import mask_text

__all__ = ["Description", "Descriptions", "describe", "is_pretrained"]

_LIBRARIES = ("transformers", "diffusers")  # PEFT imports the first


def is_pretrained(module: nn.Module) -> bool:
    """Tell whether a module is a transformers, PEFT or diffusers model, within any wrappers."""
    model = unwrap(module)
    return library_of(model) is not None or has_adapter(model)


def describe(model: nn.Module) -> Description:
    """Describe a bare model that `is_pretrained`. No tensor is read, and no other rank is asked."""
    if has_adapter(model):
        return describe_adapter(model)
    return describe_model(model)


class _Cached(NamedTuple):
    stamp: object
    descriptions: dict[str, Description]


class Descriptions:
    """Describes the pretrained models in one module at each save, and anew only if they changed."""

    def __init__(self) -> None:
        self._paths: list[tuple[str, ...]] | None = None
        self._cached = _Cached(None, {})

    def of(self, module: nn.Module) -> dict[str, Description]:
        """Return a description of each, under the prefix of its keys."""
        if self._paths is None:
            is_possible = any(name in sys.modules for name in _LIBRARIES)
            self._paths = _outermost(module, ()) if is_possible else []
        models = {}
        for path in self._paths:
            if (model := _pretrained_at(module, path)) is not None:
                models["".join(f"{name}." for name in path)] = model
        if not models:
            return {}
        stamp = {prefix: _stamp(model) for prefix, model in models.items()}
        if self._cached.stamp != stamp:
            with opened(module):
                found = {prefix: _try_to_describe(model) for prefix, model in models.items()}
            self._cached = _Cached(stamp, found)
        return self._cached.descriptions


def _outermost(module: nn.Module, path: tuple[str, ...]) -> list[tuple[str, ...]]:
    if is_pretrained(module):
        return [path]
    found = []
    for name, child in own_children(unwrap(module)).items():
        if child is not None:
            found += _outermost(child, (*path, name))
    return found


def _pretrained_at(module: nn.Module, path: tuple[str, ...]) -> nn.Module | None:
    part = unwrap(module)
    for name in path:
        child = dict(own_children(part).items()).get(name)
        if child is None:
            return None
        part = unwrap(child)
    return part if is_pretrained(part) else None


def _stamp(model: nn.Module) -> object:
    """Return something that changes when the model's description would, and costs far less."""
    settings = [getattr(model, name, None) for name in ("config", "generation_config")]
    if has_adapter(model):
        settings.append(model.peft_config)
        settings.append([parameter.requires_grad for parameter in all_parameters(model)])
    try:
        return pickle.dumps(settings)
    except Exception:  # a config may hold anything
        return object()


def _try_to_describe(model: nn.Module) -> Description:
    try:
        return describe(model)
    except Exception as error:  # a checkpoint that cannot be served is better than none
        return {"needs_model": f"its config could not be recorded ({mask_text(str(error))})"}
