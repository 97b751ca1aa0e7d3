"""What each format needs from this machine."""

import shutil
from importlib.util import find_spec

import torch

from ckptmgr.config.export import ExportConfig
from ckptmgr.errors import CheckpointError

# Later releases of apache-tvm-ffi crash when TVM 0.27 saves its IR.
_TVM = "'apache-tvm>=0.27,<0.28' 'apache-tvm-ffi<0.1.15'"
_PACKAGES = {"tvm": _TVM, "tensorrt_rtx": "tensorrt-rtx"}
_COMMON_OPSET = 18  # every supported release has it
_RTX_CAPABILITIES = {(7, 5), (8, 6), (8, 9), (12, 0)}  # from its support matrix
_COMPILERS = ("g++", "gcc", "clang++", "clang", "c++", "cc")
_MODULES = {
    "onnx": ["onnx", "onnxscript", "onnxruntime"],
    "tensorrt": ["onnx", "onnxscript"],
    "tvm": ["tvm", "onnx", "onnxscript", "onnxruntime"],
}


def require(config: ExportConfig) -> None:
    """Raise unless this machine can make every format, and say what to install."""
    if "torchscript" in config.formats:
        require_torchscript()
    device = torch.device(config.device)
    if device.type == "cuda":
        count = torch.cuda.device_count()
        if (device.index or 0) >= count:
            raise CheckpointError(f"Cannot export for {device}: torch sees {count} GPUs here.")
    if "tensorrt" in config.formats:
        require_covered_gpu(tensorrt_module(), device)
    for name in config.formats:
        modules = list(_MODULES.get(name, []))
        if name == "tensorrt":
            modules.append(tensorrt_module())
        require_modules(name, *modules)
    if {"onnx", "tensorrt"} & {*config.formats} and config.opset > _COMMON_OPSET:
        from onnx.defs import onnx_opset_version

        if config.opset > (newest := onnx_opset_version()):
            raise CheckpointError(f"This onnx has no opset {config.opset}. Its last is {newest}.")
    is_compiled = "tvm" in config.formats and config.tvm_compile
    if is_compiled and not any(map(shutil.which, _COMPILERS)):
        raise CheckpointError("TVM needs a C++ compiler to link its library. Install g++ or clang.")


def require_torchscript() -> None:
    """Raise if this torch is one of those that have dropped TorchScript."""
    if not hasattr(torch.jit, "trace"):
        raise CheckpointError(
            f"torch {torch.__version__} has no TorchScript. Use the format pt2, or an older torch "
            "such as 2.13."
        )


def require_modules(format: str, *modules: str) -> None:
    """Raise unless the modules are installed."""
    if lacking := [_PACKAGES.get(name, name) for name in modules if not find_spec(name)]:
        raise CheckpointError(
            f"The {format} format needs packages that are not installed. Run: "
            f"pip install {' '.join(lacking)}"
        )


def require_covered_gpu(module: str, device: torch.device) -> None:
    """Raise if an engine from TensorRT-RTX would have to run on a GPU that it does not cover."""
    if module != "tensorrt_rtx" or not torch.cuda.is_available():
        return
    capability = torch.cuda.get_device_capability(device.index or 0)
    if capability not in _RTX_CAPABILITIES and capability < max(_RTX_CAPABILITIES):
        raise CheckpointError(
            f"tensorrt-rtx does not cover this GPU, {torch.cuda.get_device_name(device.index or 0)}"
            ". It needs plain TensorRT: run pip install tensorrt, and export on such a GPU."
        )


def tensorrt_module() -> str:
    """Return which TensorRT to build with. Only TensorRT-RTX builds without a GPU."""
    return "tensorrt" if find_spec("tensorrt") and torch.cuda.is_available() else "tensorrt_rtx"
