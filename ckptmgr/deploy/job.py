"""What the formats of one export share: the model, its outputs and its captured graph."""

import logging
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ckptmgr.config.export import ExportConfig
from ckptmgr.deploy.child import Child
from ckptmgr.deploy.entries import Entry, Port
from ckptmgr.deploy.errors import failing_as
from ckptmgr.deploy.inputs import BATCH, DTYPES, Inputs, call
from ckptmgr.deploy.outputs import flatten, plain_module
from ckptmgr.errors import CheckpointError
from ckptmgr.index.shards import is_a
from ckptmgr.objects.module_tree import all_parameters
from ckptmgr.objects.random_streams import streams_kept


class Built(NamedTuple):
    """An artifact on local disk, not yet checked. Its side files lie beside it."""

    path: Path
    details: Entry = Entry()
    packages: tuple[str, ...] = ()
    """The tools whose versions matter to it."""


class Probe(NamedTuple):
    """Inputs, and what the eager model makes of them. All are on the CPU."""

    sizes: Mapping[str, int]
    inputs: list[torch.Tensor]
    outputs: dict[str, torch.Tensor]


class Job:
    """One export of a private copy of the model."""

    def __init__(
        self,
        model: nn.Module,
        inputs: Inputs,
        config: ExportConfig,
        root: Path,
        header: Mapping[str, str],
    ) -> None:
        self.header = header
        """Metadata for a safetensors file."""
        self.model = model
        self.inputs = inputs
        self.config = config
        self._root = root
        self.child = Child()
        self.device = torch.device(config.device)

    def scratch(self) -> Path:
        """Return a new folder that lasts as long as the job."""
        return Path(tempfile.mkdtemp(dir=self._root))

    def example(self) -> tuple[torch.Tensor, ...]:
        """Return a copy of the example inputs, on the target device."""
        return tuple(tensor.to(self.device, copy=True) for tensor in self.probes[0].inputs)

    @cached_property
    def probes(self) -> list[Probe]:
        """The example; fresh values, with every dynamic axis resized; and a batch of one."""
        sizes = self.inputs.sizes
        generator = torch.Generator().manual_seed(1)
        example = self._probe(sizes, [item.resized(sizes) for item in self.inputs])
        probes = [example, self._resized_probe(generator)]
        if BATCH not in sizes:
            return probes
        try:
            single = self._first_that_runs(sizes, BATCH, [1], generator)
        except CheckpointError:  # the model itself takes no such batch
            return probes
        # Where `squeeze()` drops the batch axis, no graph can follow.
        if _ranks(single) == _ranks(example):
            probes.append(single)
        return probes

    @cached_property
    def output_names(self) -> list[str]:
        """What the artifacts call the outputs."""
        own = list(self.probes[0].outputs)
        names = list(self.config.output_names or own)
        if len(names) != len(own):
            raise CheckpointError(f"The outputs {own} need one name each, not {names}.")
        if clashes := {*names} & {item.name for item in self.inputs}:
            raise CheckpointError(
                f"{min(clashes)!r} names an input and an output. Set input_names or output_names."
            )
        return names

    @cached_property
    def signature(self) -> Entry:
        """The inputs and outputs. A dynamic axis has its name in place of a size."""
        inputs = [_describe(item.name, item.example, item.axes) for item in self.inputs]
        outputs = []
        if self.inputs:
            for position, name in enumerate(self.output_names):
                outputs.append(self._describe_output(position, name))
        return {"inputs": inputs, "outputs": outputs}

    @cached_property
    def module(self) -> nn.Module:
        """The model as exporters should see it."""
        return plain_module(self.model, self.inputs, self.output_names)

    @cached_property
    def program(self) -> "torch.export.ExportedProgram":
        """The model as `torch.export` captures it."""
        shapes = [dict.fromkeys(item.axes, torch.export.Dim.DYNAMIC) for item in self.inputs]
        return torch.export.export(self.module, self.example(), dynamic_shapes=shapes, strict=False)

    def _describe_output(self, position: int, name: str) -> Port:
        """Name each axis that varies from probe to probe, after an input's if it follows that."""
        tensors = [list(probe.outputs.values())[position] for probe in self.probes]
        input_axes = {}
        for axis in self.inputs.sizes:
            input_axes[tuple(probe.sizes[axis] for probe in self.probes)] = axis
        axes = {}
        for index, sizes in enumerate(zip(*(tensor.shape for tensor in tensors), strict=False)):
            if len(set(sizes)) > 1:
                axes[index] = input_axes.get(sizes, f"{name}_{index}")
        return _describe(name, tensors[0], axes)

    def _resized_probe(self, generator: torch.Generator) -> Probe:
        """Return a probe of fresh values, with every dynamic axis at another size."""
        sizes: Mapping[str, int] = self.inputs.sizes
        if not sizes:
            return self._fresh_probe(sizes, generator)
        for name, size in self.inputs.sizes.items():
            # The model may have a limit or a stride, and a size of 1 may only broadcast.
            choices = [n for n in (size + 1, size * 2, size - 1, size // 2) if n > 1]
            # Axes of equal size would hide a graph that mixes them up, so those go last.
            unused = [n for n in choices if n not in sizes.values()]
            used = [n for n in choices if n in sizes.values()]
            probe = self._first_that_runs(sizes, name, unused + used, generator)
            sizes = probe.sizes
        return probe

    def _first_that_runs(
        self, sizes: Mapping[str, int], name: str, choices: list[int], generator: torch.Generator
    ) -> Probe:
        low, high = self.inputs.ranges.get(name, (1, max(choices)))
        failure = CheckpointError(f"The range of {name!r} leaves no other size to check.")
        for size in choices:
            if low <= size <= high:
                try:
                    return self._fresh_probe({**sizes, name: size}, generator)
                except CheckpointError as error:
                    failure = error
        raise failure

    def _fresh_probe(self, sizes: Mapping[str, int], generator: torch.Generator) -> Probe:
        return self._probe(sizes, [item.fresh(sizes, generator) for item in self.inputs])

    def _probe(self, sizes: Mapping[str, int], tensors: list[torch.Tensor]) -> Probe:
        shapes = {item.name: tuple(item.shape(sizes)) for item in self.inputs}
        advice = "Check inputs, precision and dynamic_axes."
        with failing_as(CheckpointError, f"The model does not run on inputs {shapes}", advice):
            copies = [tensor.to(self.device, copy=True) for tensor in tensors]
            outputs = flatten(call(self.model, [item.keyword for item in self.inputs], copies))
        return Probe(sizes, tensors, {k: v.to("cpu", copy=True) for k, v in outputs.items()})


@contextmanager
def open_job(
    model: nn.Module, inputs: Inputs, config: ExportConfig, header: Mapping[str, str] | None = None
) -> Iterator[Job]:
    """Cast a private copy, and try it on the inputs."""
    device = torch.device(config.device)
    with undisturbed(device), scratch_folder() as root:
        with failing_as(CheckpointError, f"Cannot cast the model to {config.precision}, {device}"):
            _cast(model, device, DTYPES[config.precision])
        model.eval()
        if inputs:
            _ready_to_run(model)
        job = Job(model, inputs, config, root, header or {})
        try:
            _ = job.signature  # fail now if the model does not run, and blame no format
            yield job
        finally:
            job.child.stop()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a folder on local disk, which is deleted afterwards."""
    with tempfile.TemporaryDirectory(prefix="ckptmgr-export-") as folder:
        yield Path(folder)


@contextmanager
def undisturbed(device: torch.device) -> Iterator[None]:
    """Set torch's global state for an export to `device`, and put it back, random streams too."""
    with ExitStack() as stack:
        stack.enter_context(streams_kept(device if device.type == "cuda" else None))
        # The fused attention kernel has no counterpart in any target.
        mha = torch.backends.mha
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        # Exporters warn of what may go wrong, and the parity check finds out whether it has.
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        if torch.get_default_device().type != "cpu":  # which may not be the artifact's
            stack.enter_context(device)
        yield


def _cast(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    def convert(tensor: torch.Tensor) -> torch.Tensor:
        place = tensor.device if tensor.is_meta else device
        if tensor.is_floating_point():
            return tensor.to(place, dtype)
        return tensor.to(place)

    model._apply(convert)  # `to` would make complex tensors real
    for part in model.modules():
        loose = {k: convert(v) for k, v in vars(part).items() if isinstance(v, torch.Tensor)}
        vars(part).update(loose)


def _ready_to_run(model: nn.Module) -> None:
    for parameter in all_parameters(model):
        parameter.requires_grad_(False)
    for part in model.modules():
        # An artifact takes no cache of keys and values, so the graph need not build one.
        config: Any = vars(part).get("config")
        if is_a(config, "PreTrainedConfig", "PretrainedConfig") and "use_cache" in vars(config):
            config.use_cache = False


def _ranks(probe: Probe) -> list[int]:
    return [tensor.ndim for tensor in probe.outputs.values()]


def _describe(name: str, tensor: torch.Tensor, axes: Mapping[int, str]) -> Port:
    shape: list[int | str] = [axes.get(axis, size) for axis, size in enumerate(tensor.shape)]
    return {"name": name, "dtype": str(tensor.dtype).removeprefix("torch."), "shape": shape}
