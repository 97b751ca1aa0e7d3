"""A model's inputs: their names, how `forward` takes them, and fresh ones of any size."""

import inspect
import keyword
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from ckptmgr.config.export import ExportConfig, InputSpec
from ckptmgr.errors import CheckpointError, join_truncated
from ckptmgr.files import load
from ckptmgr.objects.wrappers import unwrap

BATCH = "batch"
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Input:
    """One input. `keyword` is how `forward` takes it, or None for by position."""

    name: str
    keyword: str | None
    example: torch.Tensor
    range: tuple[int, int] | None = None
    axes: Mapping[int, str] = field(default_factory=dict)

    def shape(self, sizes: Mapping[str, int]) -> list[int]:
        """Return its shape when the named axes have these sizes."""
        shape = list(self.example.shape)
        for axis, name in self.axes.items():
            shape[axis] = sizes[name]
        return shape

    def resized(self, sizes: Mapping[str, int]) -> torch.Tensor:
        """Return the example, cut or repeated to these sizes."""
        tensor = self.example
        for axis, name in self.axes.items():
            indices = torch.arange(sizes[name], device="cpu") % tensor.shape[axis]
            tensor = tensor.index_select(axis, indices)
        return tensor

    def fresh(self, sizes: Mapping[str, int], generator: torch.Generator) -> torch.Tensor:
        """Return new values from the range that the spec or the example has."""
        example = self.example
        if example.is_complex() or not example.numel() or not example.isfinite().all():
            return self.resized(sizes)  # such as an additive mask, which has no range to draw from
        low, high = self.range or (example.min().item(), example.max().item())
        if not self.range and (low == high or not example.is_floating_point()):
            high += 1
        return _draw(self.shape(sizes), example.dtype, low, high, generator)


class Inputs(list[Input]):
    """The inputs that `config` gives, in the order of `forward`. Weights alone need none."""

    def __init__(
        self, model: nn.Module, config: ExportConfig, options: Mapping[str, object] | None
    ) -> None:
        self.sizes: dict[str, int] = {}
        """The size of each named axis in the example that exporters see."""
        self.ranges = dict(config.axis_ranges or {})
        if config.inputs is None:
            return
        given = config.inputs
        if isinstance(given, str):
            given = load(given, storage_options=options)
        inputs = _rename(_bind(given, *parameters_of(model)), config.input_names)
        for item, axes in zip(inputs, _axes(inputs, config.dynamic_axes), strict=True):
            dtype = DTYPES[config.precision] if item.example.is_floating_point() else None
            example = item.example.detach().to("cpu", dtype, copy=True).contiguous()
            self.append(replace(item, example=example, axes=axes))
        self._measure_axes()
        free = self.sizes.keys() - {BATCH, *self.ranges}
        if free and "tensorrt" in config.formats:
            raise CheckpointError(
                "TensorRT must know the least and greatest size of an axis. Give them, as in "
                f"axis_ranges={{{min(free)!r}: (1, 512)}}."
            )

    def _measure_axes(self) -> None:
        found: dict[str, int] = {}
        for item in self:
            for axis, name in item.axes.items():
                size = item.example.shape[axis]
                if size == 0 or found.setdefault(name, size) != size:
                    raise CheckpointError(
                        f"The axis {name!r} has size {size} in {item.name}. It must have one size "
                        "in all inputs, and not 0: change the examples or dynamic_axes."
                    )
        # Exporters take an axis of size 1 for a constant.
        self.sizes = {name: max(size, 2) for name, size in found.items()}
        for name, (low, high) in self.ranges.items():
            if name not in found:
                raise CheckpointError(
                    f"axis_ranges names {name!r}, but the dynamic axes are {list(found)}."
                )
            if not low <= self.sizes[name] <= high or low == high:
                raise CheckpointError(
                    f"The range of {name!r} must hold the example's size, {self.sizes[name]}, and "
                    f"at least one more, which ({low}, {high}) does not."
                )


def parameters_of(model: nn.Module) -> tuple[list[str], bool]:
    """Return the names of `forward`'s parameters, and whether it takes any other keyword."""
    forward = unwrap(model).forward
    if hasattr(forward, "schema"):  # TorchScript
        return [argument.name for argument in forward.schema.arguments[1:]], False
    found = inspect.signature(forward).parameters.values()
    names = [p.name for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return names, any(p.kind is p.VAR_KEYWORD for p in found)


def call(
    function: Callable[..., object], keywords: Sequence[str | None], tensors: Sequence[torch.Tensor]
) -> object:
    """Call `function` with each tensor by its keyword, or by position if it has none."""
    by_position = []
    by_keyword = {}
    for name, tensor in zip(keywords, tensors, strict=True):
        if name is None:
            by_position.append(tensor)
        else:
            by_keyword[name] = tensor
    return function(*by_position, **by_keyword)


def _from_specs(specs: Sequence[InputSpec], parameters: list[str], takes_any: bool) -> list[Input]:
    takes_only_keywords = takes_any and not parameters
    is_named = takes_only_keywords or any(spec.name in parameters for spec in specs)
    generator = torch.Generator().manual_seed(0)
    inputs = []
    for spec in specs:
        name = spec.name if is_named else None
        inputs.append(Input(spec.name, name, _example(spec, generator), spec.range))
    return inputs


def _by_position(values: Sequence[Any], parameters: list[str]) -> list[Input]:
    inputs = []
    for position, value in enumerate(values):
        name = parameters[position] if position < len(parameters) else f"input_{position}"
        inputs.append(Input(name, None, value))
    return inputs


def _bind(given: object, parameters: list[str], takes_any: bool) -> list[Input]:
    if isinstance(given, Mapping):
        inputs = [Input(str(name), str(name), value) for name, value in given.items()]
    elif isinstance(given, tuple) and all(isinstance(item, InputSpec) for item in given):
        inputs = _from_specs(given, parameters, takes_any)
    elif isinstance(given, list | tuple):
        inputs = _by_position(given, parameters)
    else:
        inputs = _by_position([given], parameters)
    if not inputs:
        raise CheckpointError("inputs is empty. Give example tensors, a file of them, or specs.")
    for item in inputs:
        if not isinstance(item.example, torch.Tensor):
            raise CheckpointError(
                f"The input {item.name} is a {type(item.example).__name__}, and an artifact takes "
                "only tensors. Wrap the model in a module that supplies or packs the rest."
            )
        if item.keyword and item.keyword not in parameters and not takes_any:
            raise CheckpointError(
                f"The model has no input {item.name!r}. It takes {join_truncated(parameters, 12)}."
            )
    order: dict[str | None, int] = {name: index for index, name in enumerate(parameters)}
    return sorted(inputs, key=lambda item: order.get(item.keyword, len(order)))


def _rename(inputs: list[Input], names: Sequence[str] | None) -> list[Input]:
    own = [item.name for item in inputs]
    names = names or own
    if len(set(names)) != len(inputs):
        raise CheckpointError(f"The inputs {own} need one name each, not {list(names)}.")
    for name in names:
        if not name.isidentifier() or keyword.iskeyword(name) or name == "self":
            raise CheckpointError(f"{name!r} cannot name an input: use a Python identifier.")
    return [replace(item, name=name) for item, name in zip(inputs, names, strict=True)]


def _axes(
    inputs: list[Input], given: Mapping[str, Mapping[int, str]] | None
) -> list[dict[int, str]]:
    if given is None:
        return _batch_axes(inputs)
    ranks = {item.name: item.example.ndim for item in inputs}
    for name, axes in given.items():
        if name not in ranks:
            raise CheckpointError(
                f"dynamic_axes names {name!r}, but the inputs are {list(ranks)}. The axes of "
                "outputs follow from those."
            )
        if not all(-ranks[name] <= axis < ranks[name] for axis in axes):
            raise CheckpointError(f"{name} has {ranks[name]} axes, so it lacks one of {[*axes]}.")
    found = []
    for name, rank in ranks.items():
        axes = given.get(name, {})
        found.append({axis % rank: label for axis, label in axes.items()})
    return found


def _batch_axes(inputs: list[Input]) -> list[dict[int, str]]:
    """Name the first axis of each input in which it is as long as in the first that has one."""
    firsts = [item.example.shape[:1] for item in inputs]
    batch = next(filter(None, firsts), None)
    return [{0: BATCH} if first == batch else {} for first in firsts]


def _example(spec: InputSpec, generator: torch.Generator) -> torch.Tensor:
    dtype = getattr(torch, spec.dtype)
    default = (0, 2) if dtype is torch.bool else (-1, 1)
    low, high = spec.range or default
    try:
        return _draw(spec.shape, dtype, low, high, generator)
    except RuntimeError as error:
        raise CheckpointError(f"Cannot make an example of {spec.name}: {error}.") from None


def _draw(
    shape: Sequence[int], dtype: torch.dtype, low: float, high: float, generator: torch.Generator
) -> torch.Tensor:
    if dtype.is_floating_point:
        values = torch.rand(shape, dtype=torch.float32, device="cpu", generator=generator)
        return values.mul(high - low).add(low).to(dtype)
    values = torch.randint(
        int(low), int(high), shape, dtype=dtype, device="cpu", generator=generator
    )
    if (low, high) == (0, 2) and len(shape) > 1 and shape[-1] > 1:
        values[..., 0] = 1  # a mask that hides a whole row has no one answer
        values[..., -1] = 0
    return values
