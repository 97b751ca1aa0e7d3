"""One module for each format that is built from a `Job`. Each imports its toolchain on use."""

from pathlib import Path
from typing import Protocol

from ckptmgr.config.export import ExportConfig
from ckptmgr.deploy.entries import Entry
from ckptmgr.deploy.job import Built, Job
from ckptmgr.deploy.targets import onnx, pt2, safetensors, tensorrt, torchscript, tvm


class Target(Protocol):
    """What those modules have in common."""

    def build(self, job: Job) -> Built:
        """Write the artifact into a scratch folder of its own."""

    def verify(self, job: Job, path: Path, entry: Entry) -> Entry:
        """Return `verified`, `max_error` and how they were found, or raise `ParityError`."""

    def load(self, path: Path, entry: Entry) -> object:
        """Return what a user runs. It must outlive the files."""


TARGETS: dict[str, Target] = {
    "torchscript": torchscript,
    "onnx": onnx,
    "pt2": pt2,
    "tensorrt": tensorrt,
    "tvm": tvm,
    "safetensors": safetensors,
}


def main_names(config: ExportConfig) -> list[str]:
    """Return the name that each format's main file or folder will have."""
    names = {
        "torchscript": "model.pt",
        "onnx": "model.onnx",
        "pt2": "model.pt2",
        "tensorrt": "tensorrt",
        "tvm": "model.so" if config.tvm_compile else "model.relax.json",
        "safetensors": "model.safetensors",
        "huggingface": "huggingface",
    }
    return [names[format] for format in config.formats]
