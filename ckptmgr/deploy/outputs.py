"""A model's outputs as named tensors, and the plain module that exporters are shown."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import nn

from ckptmgr.deploy.inputs import Inputs, call
from ckptmgr.errors import CheckpointError


def flatten(output: object) -> dict[str, torch.Tensor]:
    """Return the tensors in what a model returned, by key or position.

    `None` is left out, and so is a transformers model's cache of keys and values.
    """
    leaves = list(_leaves(output, ()))
    named = {_name(path): tensor for path, tensor in leaves}
    if not leaves or len(named) < len(leaves):
        raise CheckpointError("The model must return one or more tensors, under distinct names.")
    return named


def _name(path: tuple[str, ...]) -> str:
    name = "_".join(path) or "output"
    return f"output_{name}" if name[0].isdigit() else name


def _is_cache(value: object) -> bool:
    kinds = (f"{kind.__module__}.{kind.__name__}" for kind in type(value).__mro__)
    return "transformers.cache_utils.Cache" in kinds


def _fields(value: object) -> Mapping[object, object] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "_asdict"):
        return dict(value._asdict())
    return dict(enumerate(value)) if isinstance(value, list | tuple) else None


def _leaves(value: object, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path, value
    elif (fields := _fields(value)) is not None:
        for key, item in fields.items():
            yield from _leaves(item, (*path, str(key)))
    elif value is not None and not _is_cache(value):
        raise CheckpointError(
            f"The model's output {'.'.join(path)} is a {type(value).__name__}, and an artifact "
            "returns only tensors. Turn it off, or wrap the model in a module that drops it."
        )


def plain_module(model: nn.Module, inputs: Inputs, output_names: Sequence[str]) -> nn.Module:
    """Wrap `model` to take just `inputs`, and to return a tensor, a flat tuple or a flat dict."""
    names = [item.name for item in inputs]
    keywords = [item.keyword for item in inputs]

    class Exported(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *tensors: torch.Tensor) -> object:
            output = call(self.model, keywords, tensors)
            if isinstance(output, torch.Tensor):
                return output
            values = tuple(flatten(output).values())
            if isinstance(output, list | tuple):
                return values
            return dict(zip(output_names, values, strict=True))

    # Exporters name an artifact's inputs after this.
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(name, kind) for name in ("self", *names)])
    vars(Exported.forward)["__signature__"] = signature
    wrapper = Exported()
    wrapper.training = False
    return wrapper
