"""Weights without the rest of a run: warm starts, safetensors files and averages."""

from ckptmgr.weights.averaging import average
from ckptmgr.weights.loading import load_weights
from ckptmgr.weights.report import WeightsReport
from ckptmgr.weights.safetensors_files import load_safetensors, save_safetensors

__all__ = ["WeightsReport", "average", "load_safetensors", "load_weights", "save_safetensors"]
