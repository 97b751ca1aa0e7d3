"""TVM: a compiled Relax library, or the IR and its parameters."""

import secrets
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from ckptmgr.deploy import parity
from ckptmgr.deploy.entries import Entry
from ckptmgr.deploy.job import Built, Job
from ckptmgr.deploy.runner import Runner
from ckptmgr.deploy.targets import onnx, pt2
from ckptmgr.deploy.targets.torchscript import is_scripted
from ckptmgr.deploy.toolchains import require_modules

Shapes = dict[str, list[int]]


def build(job: Job, graph: Path | None = None, shapes: Shapes | None = None) -> Built:
    """Write `model.so`, or `model.relax.json` and its parameters.

    `graph` is an ONNX file to start from, and `shapes` are to be fixed in it.
    """
    if graph is None:
        # TVM's torch importer takes more models than its ONNX one, but mixes up fp16 and fp32.
        if job.config.precision != "fp32" or is_scripted(job):
            graph = onnx.build(job).path
        else:
            graph = pt2.build(job).path
    compiled = job.config.tvm_compile
    path = job.scratch() / ("model.so" if compiled else "model.relax.json")
    target = job.child.call(_convert, graph, shapes, path, job.device)
    return Built(path, {"compiled": compiled, "target": target}, ("apache-tvm", "apache-tvm-ffi"))


def verify(job: Job, path: Path, entry: Entry) -> Entry:
    """Compare it with the model. The IR is compiled for the purpose."""
    return parity.check(job, path, entry, load)


def load(path: Path, entry: Entry) -> Runner:
    """Return a callable that runs the library, or the IR compiled without tuning."""
    require_modules("tvm", "tvm")
    import tvm

    device = torch.device(entry["device"])
    if entry["compiled"]:
        # Given a path that it has loaded before, dlopen returns the old library.
        with tempfile.TemporaryDirectory() as folder:
            return _Machine(tvm.runtime.load_module(shutil.copy(path, folder)), [], entry)
    module = tvm.ir.load_json(path.read_text())
    stored = tvm.runtime.load_param_dict_from_file(f"{path.parent}/{module.attrs['params']}")
    parameters = [stored[str(index)].copyto(_device(device)) for index in range(len(stored))]
    return _Machine(_compile(module, device), parameters, entry)


def _convert(graph: Path, shapes: Shapes | None, path: Path, device: torch.device) -> str:
    import tvm
    from tvm.relax.frontend import detach_params

    compiled = path.suffix == ".so"
    if graph.suffix == ".pt2":
        from tvm.relax.frontend.torch import from_exported_program

        module = from_exported_program(pt2.read(graph), keep_params_as_input=not compiled)
    else:
        from onnx import load as read_onnx
        from tvm.relax.frontend.onnx import from_onnx

        module = from_onnx(read_onnx(graph), shapes, keep_params_in_input=not compiled)
    if compiled:
        _compile(module, device).export_library(str(path))
    else:
        module, parameters = detach_params(module)
        # With a name of its own, the side file can be published beside an earlier export's.
        side = path.with_name(f"model.relax.{secrets.token_hex(8)}.params")
        numbered = {str(index): value for index, value in enumerate(parameters.get("main", ()))}
        tvm.runtime.save_param_dict_to_file(numbered, str(side))
        path.write_text(tvm.ir.save_json(module.with_attr("params", side.name)))
    return str(_target(device))


def _device(device: torch.device) -> object:
    import tvm

    return tvm.device(device.type, device.index or 0)


def _target(device: torch.device) -> object:
    from tvm.target import Target

    # Plain LLVM leaves out this machine's vector extensions, which a server may lack.
    return Target("llvm") if device.type == "cpu" else Target.from_device(_device(device))


def _compile(module: object, device: torch.device) -> Any:
    import tvm

    return tvm.compile(module, _target(device))


class _Machine(Runner):
    def __init__(self, library: object, parameters: list[object], entry: Entry) -> None:
        import tvm.relax

        super().__init__(entry, torch.device(entry["device"]))
        self._machine = tvm.relax.VirtualMachine(library, _device(self._device))
        self._parameters = parameters

    def _execute(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        import tvm

        # TVM needs 64-byte alignment, which a slice of a batch may lack.
        arguments = [tvm.runtime.from_dlpack(tensor.clone()) for tensor in tensors]
        result = self._machine["main"](*arguments, *self._parameters)
        results = [result] if isinstance(result, tvm.runtime.Tensor) else result
        return [from_dlpack(item) for item in results]
