"""ONNX, checked in onnxruntime."""

import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ckptmgr.deploy import parity
from ckptmgr.deploy.entries import Entry
from ckptmgr.deploy.errors import ConversionError
from ckptmgr.deploy.job import Built, Job
from ckptmgr.deploy.targets.torchscript import is_scripted, trace
from ckptmgr.deploy.toolchains import require_modules

if TYPE_CHECKING:
    from onnx_ir import Graph
    from onnxruntime import InferenceSession

PACKAGES = ("onnx", "onnxscript")
_FIRST_DYNAMO_OPSET = 18


def build(job: Job) -> Built:
    """Write `model.onnx`. Weights that do not fit in it go into one side file."""
    import onnx_ir

    opset = job.config.opset
    path = job.scratch() / "model.onnx"
    if opset < _FIRST_DYNAMO_OPSET or is_scripted(job):
        _trace(job, path)
    else:
        _capture(job, path)
    model = onnx_ir.load(path)
    if (written := model.opset_imports.get("")) != opset:
        raise ConversionError(
            f"The exporter cannot write this model in opset {opset}, and wrote {written} instead. "
            f"Pass opset={written}."
        )
    if len([*path.parent.iterdir()]) > 1:
        # With a name of its own, the side file can be published beside an earlier export's.
        path = job.scratch() / path.name
        onnx_ir.save(model, path, external_data=f"{path.name}.{secrets.token_hex(8)}.data")
    return Built(path, {"opset": opset}, (*PACKAGES, "onnxruntime", "onnxruntime-gpu"))


def _names(job: Job) -> dict[str, Any]:
    inputs = [item.name for item in job.inputs]
    return {"input_names": inputs, "output_names": job.output_names}


def _capture(job: Job, path: Path) -> None:
    shapes = tuple(dict(item.axes) for item in job.inputs)
    program = torch.onnx.export(
        job.program,
        dynamo=True,
        opset_version=job.config.opset,
        dynamic_shapes=shapes,
        verbose=False,
        **_names(job),
    )
    assert program is not None
    _narrow_outputs(program.model.graph, job)
    program.save(path)


def _narrow_outputs(graph: "Graph", job: Job) -> None:
    """Cast back what the exporter leaves in fp32, as it does a half-precision sum."""
    import onnx_ir as ir

    narrow = {torch.float16: ir.DataType.FLOAT16, torch.bfloat16: ir.DataType.BFLOAT16}
    for index, tensor in enumerate(job.probes[0].outputs.values()):
        wide = graph.outputs[index]
        dtype = narrow.get(tensor.dtype)
        if dtype is not None and wide.dtype != dtype:
            output = ir.Value(name=wide.name, shape=wide.shape, type=ir.TensorType(dtype))
            wide.name += ".fp32"
            graph.append(ir.node("Cast", [wide], {"to": int(dtype)}, outputs=[output]))
            graph.outputs[index] = output


def _trace(job: Job, path: Path) -> None:
    axes = {}
    for port in (*job.signature["inputs"], *job.signature["outputs"]):
        sizes = enumerate(port["shape"])
        axes[port["name"]] = {axis: size for axis, size in sizes if isinstance(size, str)}
    torch.onnx.export(
        trace(job) if is_scripted(job) else job.module,
        job.example(),
        str(path),
        dynamo=False,
        opset_version=job.config.opset,
        dynamic_axes=axes,
        **_names(job),
    )


def verify(job: Job, path: Path, entry: Entry) -> Entry:
    """Compare it with the model, on CUDA if onnxruntime has it."""
    return parity.check(job, path, entry, load, _run, on_gpu=_has_cuda())


def load(path: Path, entry: Entry) -> "InferenceSession":
    """Return an `InferenceSession`."""
    require_modules("onnx", "onnxruntime")
    import onnxruntime

    providers: list[object] = ["CPUExecutionProvider"]
    if _has_cuda():
        index = torch.device(entry["device"]).index or 0
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": index}))
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # errors
    return onnxruntime.InferenceSession(path, options, providers)


def infer(
    session: "InferenceSession", feed: dict[str, torch.Tensor], outputs: Sequence[str]
) -> list[torch.Tensor]:
    """Run a session on tensors. An exporter may have dropped an input that the model ignores."""
    arrays = {item.name: feed[item.name].numpy(force=True) for item in session.get_inputs()}
    return [torch.from_numpy(array) for array in session.run(outputs, arrays)]


def _has_cuda() -> bool:
    if not torch.cuda.is_available():
        return False
    import onnxruntime

    return "CUDAExecutionProvider" in onnxruntime.get_available_providers()


def _run(
    session: "InferenceSession", entry: Entry, tensors: list[torch.Tensor]
) -> list[torch.Tensor]:
    feed = {item["name"]: tensor for item, tensor in zip(entry["inputs"], tensors, strict=True)}
    return infer(session, feed, [item["name"] for item in entry["outputs"]])
