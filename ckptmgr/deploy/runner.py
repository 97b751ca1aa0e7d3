"""Makes a compiled artifact callable as a module is: with torch tensors, by position or name."""

from abc import ABC, abstractmethod

import torch

from ckptmgr.deploy.entries import Entry
from ckptmgr.errors import CheckpointError


class Runner(ABC):
    """Returns a tensor if the model has one output, and otherwise a dict of them by name."""

    def __init__(self, entry: Entry, device: torch.device) -> None:
        self._inputs = [item["name"] for item in entry["inputs"]]
        self._outputs = [item["name"] for item in entry["outputs"]]
        self._dtypes = [getattr(torch, item["dtype"]) for item in entry["inputs"]]
        self._device = device

    def __call__(
        self, *args: torch.Tensor, **kwargs: torch.Tensor
    ) -> torch.Tensor | dict[str, torch.Tensor]:
        given = dict(zip(self._inputs, args, strict=False)) | kwargs
        if given.keys() != {*self._inputs} or len(args) + len(kwargs) != len(given):
            raise CheckpointError(f"This model takes one tensor for each of {self._inputs}.")
        tensors = [given[name].detach().to(self._device).contiguous() for name in self._inputs]
        found = [tensor.dtype for tensor in tensors]
        if found != self._dtypes:
            raise CheckpointError(f"The inputs {self._inputs} must be {self._dtypes}, not {found}.")
        outputs = self._execute(tensors)
        if len(outputs) == 1:
            return outputs[0]
        return dict(zip(self._outputs, outputs, strict=True))

    @abstractmethod
    def _execute(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]: ...
