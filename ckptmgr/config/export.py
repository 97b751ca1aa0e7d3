"""What to export, and how. No torch is needed to read or check these settings."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ckptmgr.config.base import AnyCase, ConfigModel, Count, NotBool, OneOrMany, PathAsText

Format = Literal["torchscript", "onnx", "pt2", "tensorrt", "tvm", "safetensors", "huggingface"]
Precision = Literal["fp32", "fp16", "bf16"]
ScriptMode = Literal["trace", "script"]
Dtype = Literal[
    "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"
]
Size = Annotated[Count, Field(ge=1)]
Name = Annotated[str, Field(min_length=1)]


class InputSpec(ConfigModel):
    """One input, described in place of an example.

    Attributes:
        name: Its name in `forward`. If no spec has such a name, all are passed in order.
        shape: An example shape, batch included.
        dtype: A torch dtype, or its name. Floats are cast to the export's precision.
        range: Its least value, and one past its greatest. Integers must have it.
    """

    name: Name
    shape: tuple[Size, ...]
    dtype: Dtype = "float32"
    range: tuple[Count, Count] | None = None

    @field_validator("dtype", mode="before")
    @classmethod
    def _dtype_to_name(cls, value: object) -> str:
        return str(value).lower().removeprefix("torch.")

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.range is None and "int" in self.dtype:
            raise ValueError(f"{self.name} is {self.dtype}, so it needs a range, as in (0, 1000)")
        if self.range and self.range[0] >= self.range[1]:
            raise ValueError(f"the range of {self.name} is empty, since its end is excluded")
        return self


class ExportConfig(ConfigModel):
    """What a manager's `finish()` exports. `export` takes the same settings as keywords.

    Attributes:
        formats: The artifacts to make.
        inputs: A tensor, a tuple of them, or a dict of them by keyword; the location of a file that
            holds one of those; a list of `InputSpec`; or a dict of float inputs' shapes.
        directory: Where the artifacts go. By default, `export` inside the run's folder.
        weights: `"live"`, `"ema"`, or `"best"` for the model in the best checkpoint.
        precision: What weights and float inputs are cast to. For `"huggingface"`, the default
            leaves the model's own dtype.
        device: The device that the artifacts are for.
        input_names: Names for the inputs, in place of those in `forward`.
        output_names: Names for the outputs, in place of their keys or positions.
        dynamic_axes: For each input, the names of the axes that may vary, as in
            `{"ids": {0: "batch", 1: "tokens"}}`. By default the first axis, as `batch`.
        axis_ranges: The least and greatest size of each named axis. TensorRT builds for these, and
            checks stay inside them.
        tolerance: The largest error to accept, relative to the size of each output's values.
        mode: How TorchScript is made: `"trace"` or `"script"`.
        opset: The ONNX operator set.
        tvm_compile: False leaves TVM's IR and parameters uncompiled, for tuning.
    """

    formats: Annotated[tuple[Annotated[Format, AnyCase], ...], OneOrMany]
    inputs: Annotated[Any, PathAsText] = Field(default=None, repr=False)
    directory: Annotated[Name | None, PathAsText] = None
    weights: Annotated[Literal["live", "ema", "best"], AnyCase] = "live"
    precision: Annotated[Precision, AnyCase] = "fp32"
    device: str = "cpu"
    input_names: Annotated[tuple[Name, ...] | None, OneOrMany] = None
    output_names: Annotated[tuple[Name, ...] | None, OneOrMany] = None
    dynamic_axes: dict[str, dict[Count, Name]] | None = None
    axis_ranges: dict[str, tuple[Size, Size]] | None = None
    tolerance: Annotated[float, NotBool, Field(ge=0, allow_inf_nan=False)] | None = None
    mode: Annotated[ScriptMode, AnyCase] = "trace"
    opset: Count = Field(default=18, ge=7)
    tvm_compile: bool = True

    @field_validator("formats", "input_names", "output_names")
    @classmethod
    def _distinct(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if names is not None and not 0 < len(names) == len(set(names)):
            raise ValueError("give one or more, and each only once")
        return names

    @field_validator("inputs")
    @classmethod
    def _read_specs(cls, value: object) -> object:
        if isinstance(value, Mapping) and all(map(_is_shape, value.values())):
            return tuple(InputSpec(name=name, shape=shape) for name, shape in value.items())
        items = value if isinstance(value, list | tuple) else [value]
        if all(map(_is_spec, items)):
            return tuple(map(InputSpec.model_validate, items))
        return value

    @field_validator("device", mode="before")
    @classmethod
    def _device_to_text(cls, value: object) -> str:
        text = str(value).lower()
        if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", text):
            raise ValueError("expected 'cpu', 'cuda' or the like of 'cuda:1'")
        return text

    @model_validator(mode="after")
    def _check_formats(self) -> Self:
        if self.inputs is None and not {*self.formats} <= {"safetensors", "huggingface"}:
            raise ValueError("inputs is required: give example tensors, a file of them, or specs")
        unable = sorted({"onnx", "tvm"} & {*self.formats})
        if self.precision == "bf16" and unable:
            raise ValueError(f"{unable[0]} cannot be run in bf16: use fp16, or another format")
        return self


def _is_shape(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(size, int) for size in value)


def _is_spec(value: object) -> bool:
    if isinstance(value, Mapping):
        return isinstance(value.get("name"), str) or _is_shape(value.get("shape"))
    return isinstance(value, InputSpec)
