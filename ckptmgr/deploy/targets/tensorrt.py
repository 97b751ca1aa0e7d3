"""A TensorRT engine, built from the ONNX graph."""

from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from ckptmgr.deploy import parity
from ckptmgr.deploy.engine import Engine
from ckptmgr.deploy.entries import Entry
from ckptmgr.deploy.errors import ModelLoadError
from ckptmgr.deploy.inputs import BATCH
from ckptmgr.deploy.job import Built, Job
from ckptmgr.deploy.runner import Runner
from ckptmgr.deploy.targets import onnx
from ckptmgr.deploy.toolchains import require_covered_gpu, require_modules, tensorrt_module

_MOST_BATCH = 32


def build(job: Job) -> Built:
    """Write an engine folder of one rank."""
    module = tensorrt_module()
    path = job.scratch() / "tensorrt"
    settings: Entry = {"builder": module, "opset": job.config.opset, "profile": _profile(job)}
    about: Entry = {"architecture": type(job.model).__name__, "precision": job.config.precision}
    graph = onnx.build(job).path
    job.child.call(_build, graph, path, job.device, about | job.signature, settings)
    return Built(path, settings, (*onnx.PACKAGES, module))


def _profile(job: Job) -> dict[str, dict[str, list[int]]]:
    """Return the least, usual and greatest shape of each input that has a dynamic axis."""
    sizes = job.inputs.sizes
    ranges = dict(job.inputs.ranges)
    if BATCH in sizes:
        ranges.setdefault(BATCH, (1, max(_MOST_BATCH, 2 * sizes[BATCH])))
    least = {name: low for name, (low, _) in ranges.items()}
    most = {name: high for name, (_, high) in ranges.items()}
    return {
        item.name: {"min": item.shape(least), "opt": item.shape(sizes), "max": item.shape(most)}
        for item in job.inputs
        if item.axes
    }


def verify(job: Job, path: Path, entry: Entry) -> Entry:
    """Compare it with the model, if there is a GPU to run it."""
    if not torch.cuda.is_available():
        reason = "an engine runs only on an NVIDIA GPU, and torch sees none here"
        return {"verified": False, "max_error": None, "reason": reason}
    return parity.check(job, path, entry, load, on_gpu=True)


def load(path: Path, entry: Entry) -> Runner:
    """Return a callable that runs the engine."""
    if not torch.cuda.is_available():
        raise ModelLoadError(
            "An engine runs only on an NVIDIA GPU, and torch sees none here. For its bytes, use "
            "ckptmgr.deploy.Engine.load."
        )
    require_covered_gpu(entry["builder"], torch.device(entry["device"]))
    require_modules("tensorrt", entry["builder"])
    return _Context(Engine.load(path), entry)


@cache
def _library(module: str) -> tuple[Any, Any, list[str]]:
    """Return TensorRT, the one logger that it allows a process, and the errors logged so far."""
    trt = import_module(module)
    errors = []

    class Logger(trt.ILogger):  # type: ignore[misc, name-defined]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                errors.append(message)

    return trt, Logger(), errors


def _build(graph: Path, path: Path, device: torch.device, about: Entry, settings: Entry) -> None:
    trt, logger, errors = _library(settings["builder"])
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    builder = trt.Builder(logger)
    # A strongly typed network takes its precision from the graph.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    config = builder.create_builder_config()
    data = None
    if parser.parse_from_file(str(graph)):
        profile = builder.create_optimization_profile()
        for index in range(network.num_inputs):
            name = network.get_input(index).name
            if shapes := settings["profile"].get(name):
                profile.set_shape(name, shapes["min"], shapes["opt"], shapes["max"])
        if settings["profile"]:
            config.add_optimization_profile(profile)
        data = builder.build_serialized_network(network, config)
    if data is None:
        raise RuntimeError(" ".join(errors) or "TensorRT gave no engine, and no reason")
    Engine.save(path, data, version=trt.__version__, pretrained_config=about, build_config=settings)


class _Context(Runner):
    def __init__(self, engine: Engine, entry: Entry) -> None:
        super().__init__(entry, torch.device("cuda", torch.device(entry["device"]).index or 0))
        trt, logger, self._errors = _library(entry["builder"])
        with torch.cuda.device(self._device):
            self._runtime = trt.Runtime(logger)
            self._engine = self._need(self._runtime.deserialize_cuda_engine(engine.data))
            self._context = self._need(self._engine.create_execution_context())
        self._bound = {*map(self._engine.get_tensor_name, range(self._engine.num_io_tensors))}
        self._output_dtypes = [getattr(torch, item["dtype"]) for item in entry["outputs"]]
        for name, dtype in zip(self._outputs, self._output_dtypes, strict=True):
            if self._engine.get_tensor_dtype(name).itemsize != dtype.itemsize:
                raise RuntimeError(f"the engine's {name} is not {dtype}")

    def _need(self, result: object) -> Any:
        if result is None or result is False:
            raise RuntimeError(f"TensorRT failed: {' '.join(self._errors[-3:])}")
        return result

    def _execute(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        context = self._context
        outputs = []
        for name, tensor in zip(self._inputs, tensors, strict=True):
            if name in self._bound:
                self._need(context.set_input_shape(name, tuple(tensor.shape)))
                context.set_tensor_address(name, tensor.data_ptr())
        for name, dtype in zip(self._outputs, self._output_dtypes, strict=True):
            shape = tuple(context.get_tensor_shape(name))
            outputs.append(torch.empty(shape, dtype=dtype, device=self._device))
            context.set_tensor_address(name, outputs[-1].data_ptr())
        with torch.cuda.device(self._device):
            stream = torch.cuda.current_stream()
            self._need(context.execute_async_v3(stream.cuda_stream))
            stream.synchronize()
        return outputs
